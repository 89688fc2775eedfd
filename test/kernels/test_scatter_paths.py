"""The edges of each scatter_sum kernel, and the order of its sums."""

import pytest
import torch
from support import reference
from support.kernels import assert_ran, instruction_sets, traced
from support.tensors import (
    SUMMED,
    assert_equal,
    assert_same_bits,
    moved,
    name_of,
    offset,
    small_integers,
)

scatter_sum = torch.ops.gpuops.scatter_sum
# A GPU filters up to this many indices in each block, and sorts any more...
MAX_FILTERED = 128 << 10
# ...but adds narrow rows in fixed point from here on.
MIN_FIXED = 8193


def check(device, *arguments):
    result, kernels = traced(scatter_sum, *moved(arguments, device))
    assert_equal(result.cpu(), reference.scatter_sum(*arguments))
    return kernels


def indices(pattern, count, size):
    uniform = torch.randint(size, (count,))
    return {
        "uniform": uniform,
        "skewed": (size ** torch.rand(count)).long() - 1,
        "hot": torch.where(torch.rand(count) < 0.5, size // 2, uniform),
        "one_row": torch.full((count,), -1),
        "outside": torch.randint(-3 * size, 3 * size, (count,)),
    }[pattern]


def unevenly_spaced(src, index):
    """The same sums from a transposed index, which on a GPU only sorting takes."""
    return src.unflatten(0, (-1, 2)), index.view(-1, 2).T.contiguous().T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "hot", "one_row", "outside"])
@pytest.mark.parametrize("count", [1, 33, 257, 1500, 4096, 4097, MIN_FIXED - 1, MIN_FIXED, 140_000])
def test_counts_and_patterns(count, pattern, dtype, device):
    src, index = small_integers((count, 8), dtype), indices(pattern, count, 37)
    kernels = check(device, src, index, 37, 0, 0, "zero")
    assert_ran(
        kernels, device, gpu="scatter_filter" if count < MIN_FIXED else "scatter_fixed_point"
    )
    if count % 2 == 0:
        kernels = check(device, *unevenly_spaced(src, index), 37, 0, 0, "zero")
        assert_ran(kernels, device, gpu="scatter_sorted")


@pytest.mark.parametrize("pattern", ["skewed", "one_row"])
@pytest.mark.parametrize("count", [MAX_FILTERED, MAX_FILTERED + 1])
def test_the_most_that_are_filtered(count, pattern, device):
    kernels = check(
        device, small_integers((count, 26), torch.float32), indices(pattern, count, 37), 37
    )
    assert_ran(kernels, device, gpu="scatter_filter" if count <= MAX_FILTERED else "segment_reduce")


@pytest.mark.parametrize("mode", ["zero", "pad"])
def test_batches_of_sorted_rows(mode, device):
    src, index = small_integers((2, 135_000, 16), torch.float16), indices("outside", 270_000, 900)
    kernels = check(device, src, index.view(2, -1), 900, 1, 1, mode)
    assert_ran(kernels, device, gpu="segment_reduce")


@pytest.mark.parametrize("dtype", SUMMED, ids=name_of)
@pytest.mark.parametrize("count", [150, 4100, 8200])
def test_widths_and_alignments(count, dtype, device):
    index = indices("skewed", count, 11)
    sources = [small_integers((count, width), dtype) for width in (1, 2, 3, 8, 17, 40, 131)]
    for _ in instruction_sets(device):
        for src in (*sources, offset(sources[3], 1)):
            check(device, src, index, 11)
            check(device, *unevenly_spaced(src, index), 11)


@pytest.mark.parametrize("count", [60, 2700, 5000, 50_000])
def test_batches_outer_axes_and_strides(count, device):
    src = small_integers((3, 2, count, 4), torch.float16)
    index = torch.randint(-9, 9, (3, count))
    check(device, src, index, 9, 2, 1)
    check(device, src, index[0], 9, 2)
    check(device, src.mT, index, 9, 3, 1, "pad")
    check(device, src[..., ::2].transpose(0, 1), index.T.contiguous().T, 9, 1)
    check(device, src.permute(2, 3, 1, 0), index[1], 9)
    check(device, src.transpose(0, 1).contiguous().transpose(0, 1), index, 9, 2, 1)


@pytest.mark.parametrize("dtype", SUMMED, ids=name_of)
@pytest.mark.parametrize("count", [512, 513, 1024, 30_001])
def test_the_cpu_reads_indices_in_stretches(count, dtype):
    src, index = small_integers((3, count, 2), dtype), torch.randint(-7, 7, (3, count))
    assert_ran(check("cpu", src, index, 7, 1, 1), "cpu", cpu="scatter_in_place")
    index[-1, -1] = 7
    with pytest.raises(IndexError, match=r"scatter_sum.* 7"):
        scatter_sum(src, index, 7, 1, 1)


def test_more_axes_than_a_kernel_takes(device):
    src = small_integers((3,) * 9, torch.float32)[(slice(None, None, 2),) * 9]
    check(device, src, torch.tensor([2, 0]), 3)
    check(device, src, torch.randint(5, (2,) * 8), 5)


def test_rows_wider_than_the_sums_held_at_once(device):
    kernels = check(device, small_integers((40, 9001), torch.bfloat16), indices("hot", 40, 70), 70)
    assert_ran(kernels, device, cpu="scatter_by_row")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=name_of)
def test_more_keys_than_a_block_can_list(dtype, device):
    # With this many batches, one block owns all the rows of each.
    batches = 70 if device == "cuda" else 4
    src = small_integers((batches, 9000, 1 if device == "cuda" else 12), dtype)
    kernels = check(device, src, torch.randint(-700, 700, (batches, 9000)), 700, 1, 1)
    assert_ran(kernels, device, gpu="scatter_combine")


def test_indices_crowded_into_a_few_of_many_rows(device):
    src = small_integers((4, 40_000, 20), torch.float32)
    kernels = check(device, src, torch.randint(64, (4, 40_000)), 40_000, 1, 1)
    assert device != "cuda" or "scatter_combine" in kernels


def test_far_more_rows_than_indices(device):
    check(device, small_integers((5, 2), torch.float32), indices("uniform", 5, 99_999), 99_999)


@pytest.mark.parametrize("count", [4000, 65_536, 262_144])
def test_half_sums_do_not_stall(count, device):
    ones, index = torch.ones(count, 2, dtype=torch.bfloat16), torch.zeros(count, dtype=torch.int32)
    result = scatter_sum(*moved([ones, index], device), 1)
    assert_equal(result.cpu(), torch.full((1, 2), count, dtype=torch.bfloat16))


def test_integers_wrap(device):
    src = torch.tensor([2**31 - 1, 1], dtype=torch.int32, device=device)
    assert scatter_sum(src, torch.zeros_like(src), 1).tolist() == [-(2**31)]


@pytest.mark.parametrize("count", [3000, 100_000, 140_000])
def test_the_same_bits_on_every_run_and_thread_count(count, device):
    arguments = moved([torch.randn(count, 28), torch.randint(4, (count,))], device)
    first, threads = scatter_sum(*arguments, 4), torch.get_num_threads()
    try:
        for run in range(20 if device != "musa" else 2):
            torch.set_num_threads(1 + run % 2)
            assert_same_bits(scatter_sum(*arguments, 4), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name_of)
@pytest.mark.parametrize("width", [1, 3])
def test_the_cpu_sums_narrow_rows_of_a_long_result_in_bands(width, dtype):
    src, size = small_integers((2, 2, 3000, width), dtype), 700_001
    index = torch.randint(-size - 999, size, (2, 3000))
    index[:, :4] = torch.tensor([0, 0, -1, -1])
    assert_ran(check("cpu", src, index, size, 2, 1, "zero"), "cpu", cpu="scatter_in_place")


@pytest.mark.parametrize("dtype", SUMMED, ids=name_of)
@pytest.mark.parametrize("size", [7, 20_000])
def test_the_cpu_sums_a_column_major_source_in_panels(size, dtype):
    src, index = small_integers((70, 900), dtype).T, indices("outside", 900, size)
    assert_ran(check("cpu", src, index, size, 0, 0, "pad"), "cpu", cpu="scatter_in_place")
