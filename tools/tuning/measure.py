"""Times every candidate plan on seeded random shapes, as the benchmark times a graph."""

import math
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
from benchmarks import timing
from benchmarks.case import Case, Data
from benchmarks.expert_cases import linear
from benchmarks.product_cases import matmul

from .model import ACTIVATIONS, CUBLAS, Planner, Product

# The fewest and the most multiplications, for the SIMT kernel and for tensor cores.
_SIZES = {False: (1e3, 3e8), True: (1e6, 1e11)}
# The plans that are predicted to be best are timed, and a few of the rest, to keep the fit honest.
_BEST_PLANS, _OTHER_PLANS, _HOPELESS = 16, 8, 2.5
_TURNS, _TURN_MICROSECONDS = 3, 150


def _products(is_for_tensor_cores: bool, count: int) -> Iterator[Product]:
    generator = random.Random(0)
    fewest, most = _SIZES[is_for_tensor_cores]
    while count:
        unit = generator.choice([8, 64, 128]) if is_for_tensor_cores else 1
        m, n, k = (unit * round((16384 / unit) ** generator.random()) for _ in range(3))
        batch = generator.choice([1, 1, 1, 1, round(256 ** generator.random())])
        if fewest < batch * m * n * k < most and batch * (m * k + k * n + m * n) < 2e8:
            count -= 1
            value_bytes = 2 if is_for_tensor_cores else generator.choice([2, 4, 4])
            flags = generator.random() < 0.2, generator.random() < 0.5
            yield Product(is_for_tensor_cores, value_bytes, m, n, k, batch, *flags)


def _layer_products(count: int) -> Iterator[Product]:
    """Any number of tokens against a round weight: forward, and now and then a gradient."""
    generator = random.Random(0)
    while count:
        tokens = round(12_000 ** (generator.random() ** 0.7))
        n, k = (256 * round(2 * most ** generator.random()) for most in (48, 28))
        if n * k < 1.2e8 and tokens * n * k < 4e11:
            count -= 1
            forward = Product(True, 2, tokens, n, k, 1, False, True)
            gradients = (
                forward._replace(transposes_b=False),
                Product(True, 2, n, k, tokens, 1, True, False),
            )
            activated = [forward._replace(activation=each) for each in (1, 2)]
            yield generator.choices([forward, *gradients, *activated], [12, 2, 1, 2, 2])[0]


def _extreme_products(count: int) -> Iterator[Product]:
    """Attention's short K in a long batch, and a small weight's gradient over very many rows."""
    generator = random.Random(0)
    for number in range(count):
        m, n = (64 * round(20 ** generator.random()) for _ in range(2))
        size = round(1e8 / 30 ** generator.random())
        if number % 2:
            yield Product(True, 2, m, n, 64 * (size // (m + n) // 64 + 1), 1, True, False)
        else:
            yield Product(
                True, 2, m, n, generator.choice([64, 128]), size // (m * n) + 1, False, True
            )


def _case(product: Product) -> Case:
    data = Data("cuda", torch.bfloat16 if product.value_bytes == 2 else torch.float32)
    if product.activation:
        return linear(data, product.m, product.n, product.k, ACTIVATIONS[product.activation])
    layout = "nt"[product.transposes_a] + "nt"[product.transposes_b]
    batch = (product.batch,) * (product.batch > 1)
    return matmul(data, product.m, product.n, product.k, layout, batch=batch)


def time_plans(planner: Planner, product: Product, sm_count: int) -> dict[str, Any]:
    plans = planner.plans(product, sm_count)
    times = planner.predict([product] * len(plans), plans, sm_count, planner.present_constants)
    ranked = [plans[i] for i in times.argsort() if times[i] < _HOPELESS * times.min()]
    others = ranked[_BEST_PLANS:]
    plans = ranked[:_BEST_PLANS] + random.Random(0).sample(others, min(_OTHER_PLANS, len(others)))
    plans.append(CUBLAS)

    case, pool = _case(product), torch.cuda.graph_pool_handle()
    sets = timing.rotating_inputs(case)
    repeats = math.ceil(_TURN_MICROSECONDS / times.min() / len(sets)) * len(sets)
    turns = {}
    for number, plan in enumerate(plans):
        torch.ops.gpuops._force_gemm_plan(plan)
        function = next(iter(case.peers.values())) if plan == CUBLAS else case.ours
        function(*sets[0])
        turns[str(number)] = timing.capture(function, sets, repeats, pool)
    return {"product": product, "plans": plans, "times": [*timing.medians(_TURNS, turns).values()]}


def time_every_plan(planner: Planner, count: int) -> dict[str, Any]:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("Measuring needs an sm_90 GPU.")
    os.environ["GPUOPS_MATMUL"] = "native"
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    card, rows = torch.cuda.get_device_properties(0), []
    for product in (
        *_layer_products(count),
        *_products(True, count // 2),
        *_extreme_products(count // 8),
        *_products(False, count),
    ):
        rows.append(time_plans(planner, product, card.multi_processor_count))
        torch.cuda.empty_cache()
    return {"device": card.name, "sm_count": card.multi_processor_count, "rows": rows}
