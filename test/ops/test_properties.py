"""Random shapes, layouts, dtypes and indices against NumPy or float64. `--long` tries far more."""

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies
from support import random_calls, reference
from support.kernels import cap_features, traced
from support.tensors import as_list, assert_equal, assert_same_bits, bytes_of, moved
from torch.utils._pytree import tree_leaves

import torch_gpuops as gpuops

# A kind of call: its share of the cases, and the kernels that it must reach on a CPU and on a GPU.
KINDS = {
    ("pieces", "small"): (10, "copy_runs", "copy_runs"),
    ("pieces", "narrow"): (2, "copy_interleave copy_planes", "copy_interleave"),
    ("pieces", "square"): (2, "copy_transposed", "copy_transposed"),
    ("gather", "small"): (6, "gather_runs gather_columns", "gather_words check_indices"),
    ("gather", "rows"): (2, "gather_runs", "gather_slots"),
    ("gather", "lines"): (2, "gather_columns", "gather_staged"),
    ("scatter_sum", "small"): (6, "scatter_in_place", "scatter_filter"),
    ("scatter_sum", "rows"): (2, "scatter_by_row", "scatter_filter"),
    ("scatter_sum", "many"): (
        2,
        "scatter_in_place",
        "scatter_combine scatter_sorted scatter_fixed_point",
    ),
    ("matmul", "small"): (6, "matmul_portable matmul_skinny", "matmul_simt"),
    ("matmul", "thin"): (3, "matmul_skinny", "split_k"),
    ("matmul", "tiles"): (2, "matmul_portable", "matmul_simt"),
    ("grouped", "small"): (4, "grouped_rows grouped_outer", "grouped_simt"),
    ("grouped", "long"): (2, "grouped_outer", "group_partials"),
}
# Cases per share: 53 shares make over 100,000 long cases on a CPU, and 20,000 on a GPU.
CASES = {"cpu": (30, 1900), "cuda": (30, 380), "musa": (20, 100)}
TENSOR_CORE_KERNELS = {
    ("gather", "long_lines"): "gather_pipelined",
    ("matmul", "thin"): "sm90_gemv sm90_64x64",
    ("matmul", "large"): "sm90_128x128 sm90_128x64 clustered split_k split_bf16x3",
    ("matmul", "wide"): "sm90_128x192 sm90_64x128",
    ("matmul", "few_tiles"): "sm90_64x32",
    ("grouped", "large"): "sm90_grouped_rows sm90_grouped_outer sm90_128x256 split_bf16x3",
}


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
        assert_equal(results[0].to(where), getattr(reference, op)(*moved(arguments, where)))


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
    getattr(gpuops, op)(*arguments, out=outs if op.startswith("split") else outs[0])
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
        op, *arguments = getattr(random_calls, maker)(random, kind)
        before, there = buffers_of(arguments), moved(arguments, device)
        results, kernels = traced(getattr(torch.ops.gpuops, op), *there)
        seen.update(kernels)
        check_values(op, arguments, as_list(results), device)
        if op.startswith(("split", "concat", "vstack", "gather", "matmul")):
            check_out(random, op, there, as_list(results), device)
        assert_same_bits(buffers_of(there), before)

    check()
    return seen


@pytest.mark.parametrize(("maker", "kind"), KINDS)
def test_random_calls_are_right_and_reach_their_kernels(maker, kind, device, request):
    share, on_cpu, on_gpu = KINDS[maker, kind]
    seen = search(maker, kind, device, share * CASES[device][request.config.getoption("--long")])
    assert seen >= set((on_cpu if device == "cpu" else on_gpu).split())


@pytest.mark.parametrize(("maker", "kind"), TENSOR_CORE_KERNELS)
def test_random_products_on_tensor_cores(maker, kind, sm90, request):
    seen = search(maker, kind, sm90, 400 if request.config.getoption("--long") else 120)
    assert seen >= set(TENSOR_CORE_KERNELS[maker, kind].split())
