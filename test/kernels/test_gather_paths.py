"""The edges of each gather kernel."""

import pytest
import torch
from support import reference
from support.kernels import assert_ran, cap_features, traced
from support.tensors import WORDS, assert_same_bits, each_word, moved, name_of, offset, random_bits

STAGING = {"gather_staged", "gather_pipelined"}


def check(device, *arguments):
    result, kernels = traced(torch.ops.gpuops.gather, *moved(arguments, device))
    assert_same_bits(result, reference.gather(*arguments))
    return kernels


@pytest.mark.parametrize("dtype", WORDS[:3], ids=name_of)
@pytest.mark.parametrize("start", [0, 1, 2, 4, 7, 8, 15])
def test_every_row_width_at_every_offset(dtype, start, device):
    index = torch.randint(-12, 12, (37,))
    for width in [*range(1, 18), 31, 32, 33, 63, 64, 65, 100, 129, 1025]:
        x = offset(random_bits((9, width), dtype), start)
        check(device, x, index, 0, 0, "zero")


@pytest.mark.parametrize("count", [1, 255, 256, 257, 1023, 1024, 1025, 2049, 70_000])
def test_counts_of_indices_around_a_block(count, device):
    index = torch.randint(-50, 50, (count,), dtype=torch.int32)
    assert_ran(
        check(device, random_bits((50, 4), torch.float32), index), device, gpu="gather_words"
    )
    check(device, random_bits((50,), torch.uint8), index)


def test_odd_rows_are_written_in_whole_slots(device):
    kernels = check(device, random_bits((40, 101), torch.float16), torch.randint(40, (300,)))
    assert_ran(kernels, device, "gather_runs", "gather_slots")


def test_rows_too_many_for_the_cache_are_prefetched(device):
    x = random_bits((20_000, 16), torch.float32)
    check(device, x, torch.randint(-30_000, 30_000, (3000,)), 0, 0, "pad")


@pytest.mark.parametrize("dtype", WORDS[:3], ids=name_of)
@pytest.mark.parametrize("line_bytes", [512, 516, 4096, 14 << 10, (14 << 10) - 8, (28 << 10) - 32])
@pytest.mark.parametrize("count", [900, 4097])
def test_lines_that_share_their_indices(dtype, line_bytes, count, device):
    length = line_bytes // dtype.itemsize
    x = random_bits((2, 7, length), dtype)
    index = torch.randint(-length, length, (2, count))
    kernels = check(device, x, index[0], 2)
    assert kernels <= ({"gather_columns"} if device == "cpu" else STAGING)
    check(device, offset(x, 1)[:, 1:], index.int() * 2, 2, 1, "pad")


def test_a_block_stages_one_tile_after_another(gpu):
    """A tile holds one of these lines, and there are more lines than even an H100 gets blocks."""
    x = random_bits((2200, 3600), torch.float32)
    cap_features("portable")
    assert_ran(check(gpu, x, torch.randint(3600, (500,)), 1), gpu, gpu="gather_staged")


@pytest.mark.parametrize("dtype", WORDS[:3], ids=name_of)
@pytest.mark.parametrize("line_bytes", [14_340, 30_004, 44_000])
@pytest.mark.parametrize("count", [1501, 16_385])
def test_long_lines_are_pipelined(dtype, line_bytes, count, cuda_twins):
    length = line_bytes // dtype.itemsize - 1
    x, index = offset(random_bits((2, 700, length), dtype), 1), torch.randint(length, (2, count))
    assert check(cuda_twins, x, index[0], 2) == {"gather_pipelined"}
    assert check(cuda_twins, x[:, :5], index.int() - 9, 2, 1, "pad") == {"gather_pipelined"}


def test_rows_that_are_picked_often_go_in_slabs(cuda):
    rows = torch.cuda.get_device_properties(cuda).L2_cache_size // 4096
    x = random_bits((rows, 640), torch.float32)
    check(cuda, x, torch.randint(-1, rows + 1, (4 * rows + 3,)), 0, 0, "pad")


@each_word
def test_lines_too_long_to_stage(dtype, device):
    x = random_bits((5, 30_000), dtype)
    check(device, x, torch.randint(30_000, (2100,)), 1)
    check(device, x.T, torch.randint(30_000, (2100,)), 0)


@each_word
def test_middle_and_batched_axes(dtype, device):
    x = random_bits((3, 4, 50, 24), dtype)
    check(device, x, torch.randint(50, (5, 7)), 2)
    check(device, x[..., 1:], torch.randint(50, (3, 33)), 2, 1)
    check(device, x.transpose(0, 1), torch.randint(50, (3, 4, 9)).transpose(0, 1), 2, 2)


def test_indices_of_an_empty_result_are_still_read(device):
    kernels = check(device, torch.empty(3, 0), torch.randint(3, (40, 30))[::2, :20])
    assert_ran(kernels, device, gpu="check_indices")
