"""Random shapes, layouts, dtypes and indices against NumPy or float64. `--long` tries far more."""

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies
from support import random_calls, random_losses, random_quantized, random_tables, reference
from support.kernels import cap_features, forced_plan, traced
from support.random_kinds import KINDS, SM80_KINDS, SM90_KINDS, plan
from support.samples import COPYING_OPS, for_python
from support.tensors import as_list, assert_same_bits, bytes_of, moved
from torch.utils._pytree import tree_leaves

import torch_gpuops as gpuops

# Cases per share: These shares make over 100,000 long cases on a CPU, and 20,000 on a GPU.
CASES = {"cpu": (30, 1900), "cuda": (30, 380), "musa": (20, 100)}
MAKERS = vars(random_calls) | vars(random_losses) | vars(random_quantized) | vars(random_tables)


def with_numpy(op, values, *rest):
    """Copies, on arrays whose elements are opaque bytes."""

    def opaque(tensor):
        return bytes_of(tensor).numpy().view(f"V{tensor.itemsize}").reshape(tensor.shape)

    if op == "concat":
        return [numpy.concatenate([opaque(each) for each in values], *rest)]
    if op == "vstack":
        return [numpy.vstack([opaque(each) for each in values])]
    cuts = rest[0] if op == "split_equal" else numpy.cumsum(rest[0])[:-1]
    return numpy.split(opaque(values), cuts, rest[1])


def check_values(op, arguments, results, device):
    if op in ("split", "split_equal", "concat", "vstack"):
        for result, wanted in zip(results, with_numpy(op, *arguments), strict=True):
            assert result.shape == wanted.shape
            assert bytes_of(result).numpy().tobytes() == wanted.tobytes()
    elif op == "gather":
        assert_same_bits(results, reference.gather(*arguments))
    else:
        where = "cuda" if device == "cuda" else "cpu"
        reference.assert_agrees(op, moved(arguments, where), results)


def buffers_of(values):
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [
        each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()).cpu().clone()
        for each in tensors
    ]


def check_out(random, op, arguments, results, device):
    expected = [random_calls.arrange(random, each.cpu(), False) for each in results]
    outs = moved(expected, device)
    wanted = buffers_of(expected)
    for out in outs:
        out.copy_(torch.ones(out.shape).to(out.dtype))
    getattr(gpuops, op)(*for_python(op, arguments), out=outs if op.startswith("split") else outs[0])
    assert_same_bits(buffers_of(outs), wanted)


def search(maker, kind, device, count):
    """Returns the names of the kernels that ran."""
    seen = set()

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.randoms(use_true_random=True))
    def check(random):
        torch.manual_seed(random.randrange(1 << 30))
        if device == "cpu":
            cap_features(random.choice(["best", "avx2", "portable"]))
        op, *arguments = MAKERS[maker](random, kind)
        before, there = buffers_of(arguments), moved(arguments, device)
        with forced_plan(*plan(random, maker)):
            results, kernels = traced(getattr(torch.ops.gpuops, op), *there)
        seen.update(kernels)
        check_values(op, arguments, as_list(results), device)
        if op in (*COPYING_OPS, "matmul"):
            check_out(random, op, there, as_list(results), device)
        assert_same_bits(buffers_of(there), before)

    check()
    return seen


@pytest.mark.parametrize(("maker", "kind"), KINDS)
def test_random_calls_are_right_and_reach_their_kernels(maker, kind, device, request):
    share, on_cpu, on_gpu = KINDS[maker, kind]
    seen = search(maker, kind, device, share * CASES[device][request.config.getoption("--long")])
    assert seen >= set((on_cpu if device == "cpu" else on_gpu).split())


@pytest.mark.parametrize(("maker", "kind"), SM80_KINDS)
def test_random_calls_of_the_kernels_that_ampere_adds(maker, kind, sm80, request):
    seen = search(maker, kind, sm80, 400 if request.config.getoption("--long") else 120)
    assert seen >= set(SM80_KINDS[maker, kind].split())


@pytest.mark.parametrize(("maker", "kind"), SM90_KINDS)
def test_random_calls_of_the_kernels_that_an_h100_adds(maker, kind, sm90, request):
    seen = search(maker, kind, sm90, 400 if request.config.getoption("--long") else 120)
    assert seen >= set(SM90_KINDS[maker, kind].split())
