"""Times every candidate plan on seeded random shapes, as the benchmark times a graph."""

import math
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
from benchmarks import timing
from benchmarks.case import Data
from benchmarks.product_cases import matmul

from .model import CUBLAS, Planner, Product

# The fewest and the most multiplications, for the SIMT kernel and for tensor cores.
_SIZES = {False: (1e3, 3e8), True: (1e6, 1e11)}
# A plan that is predicted to be this many times slower than the best is not worth its timing.
_HOPELESS = 4
_TURNS, _TURN_MICROSECONDS = 3, 200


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


def _decoding_products(count: int) -> Iterator[Product]:
    """A few rows against a large weight, which a spread over all shapes seldom draws."""
    generator = random.Random(0)
    for _ in range(count):
        m = 16 * round(24 ** generator.random())
        n, k = (1024 * round(2 * 8 ** generator.random()) for _ in range(2))
        yield Product(True, 2, m, n, k, 1, False, generator.random() < 0.8)


def _time_plans(product: Product, rows: list[list[float]], pool: Any) -> list[float | None]:
    data = Data("cuda", torch.bfloat16 if product.value_bytes == 2 else torch.float32)
    layout = "nt"[product.transposes_a] + "nt"[product.transposes_b]
    batch = (product.batch,) * (product.batch > 1)
    case = matmul(data, product.m, product.n, product.k, layout, batch=batch)
    sets, best = timing.rotating_inputs(case), min(row[-1] for row in rows if row[0] != CUBLAS)
    repeats = math.ceil(_TURN_MICROSECONDS / best / len(sets)) * len(sets)
    turns = {}
    for number, (*plan, predicted) in enumerate(rows):
        if predicted < _HOPELESS * best or plan[0] == CUBLAS:
            torch.ops.gpuops._force_gemm_plan([int(each) for each in plan])
            function = case.peers["torch"] if plan[0] == CUBLAS else case.ours
            function(*sets[0])
            turns[str(number)] = timing.capture(function, sets, repeats, pool)
    torch.ops.gpuops._force_gemm_plan([])
    times = timing.medians(_TURNS, turns)
    return [times.get(str(number)) for number in range(len(rows))]


def time_every_plan(planner: Planner, count: int) -> dict[str, Any]:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("Measuring needs an sm_90 GPU.")
    os.environ["GPUOPS_MATMUL"] = "native"
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    card, rows = torch.cuda.get_device_properties(0), []
    for product in (
        *_products(True, count),
        *_products(False, count),
        *_decoding_products(count // 5),
    ):
        plans = planner.predict(product, card.multi_processor_count, planner.present_constants)
        times = _time_plans(product, plans.tolist(), torch.cuda.graph_pool_handle())
        rows.append({"product": product, "times": times})
        torch.cuda.empty_cache()
    return {"device": card.name, "sm_count": card.multi_processor_count, "rows": rows}
