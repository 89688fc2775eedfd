"""The edges of each copy kernel: alignment, tails and the sizes of tables."""

import pytest
import torch
from support.kernels import assert_ran, instruction_sets, traced
from support.tensors import WORDS, assert_same_bits, each_word, moved, name_of, offset, random_bits

ops = torch.ops.gpuops


def check_concat(pieces, dim, device):
    result, kernels = traced(ops.concat, moved(pieces, device), dim)
    assert_same_bits(result, torch.cat(pieces, dim))
    return kernels


def check_split(whole, sizes, dim, device):
    result, kernels = traced(ops.split, moved(whole, device), sizes, dim)
    assert_same_bits(result, whole.split(sizes, dim))
    return kernels


@pytest.mark.parametrize("dtype", WORDS[:3], ids=name_of)
@pytest.mark.parametrize("start", range(16))
def test_every_width_at_every_offset(dtype, start, device):
    widths = [*range(1, 18), 63, 64, 65, 130]
    check_split(offset(random_bits((3, sum(widths)), dtype), start), widths, 1, device)
    for width in widths:
        aligned = random_bits((3, width), dtype)
        shifted = offset(random_bits((3, width), dtype), start)
        check_concat([aligned, shifted, aligned], 1, device)
        check_concat([shifted, aligned], 0, device)


# Pointers fill the four sizes of table at 36, 340, 1268 and 4068 pieces.
@pytest.mark.parametrize("middle", [36, 340, 680, 1268, 4068])
def test_alike_pieces_around_the_size_of_a_table(middle, device):
    for count in range(middle - 3, middle + 4):
        numbers = torch.arange(count, dtype=torch.float32)[:, None].repeat(1, 2)
        rows = [row.requires_grad_() for row in numbers.to(device).unbind()]
        stacked = ops.vstack(rows)
        assert_same_bits(stacked, numbers)
        assert_same_bits(ops.concat(ops.split_equal(stacked, count)), numbers)
        assert_same_bits(torch.stack(torch.autograd.grad(stacked, rows, stacked)), numbers)


@pytest.mark.parametrize("count", [3, 4, 5, 26, 27, 28, 98, 99, 313, 314, 315, 700])
def test_unlike_pieces_around_the_size_of_a_table(count, device):
    widths = [1 + i % 7 for i in range(count)]
    check_split(random_bits((2, sum(widths)), torch.int16), widths, 1, device)
    check_concat([random_bits((2, width), torch.int16) for width in widths], 1, device)


WOVEN_WIDTHS = {
    "two": [1, 1],
    "three": [1, 1, 1],
    "four": [1, 1, 1, 1],
    "boxes": [2, 2, 1, 30],
    "around_a_wide_one": [1, 3] * 20 + [600] + [2, 5] * 20,
    "ragged": [1 + i * 7 % 31 for i in range(90)],
    "many_planes": [1] * 301,
    "more_than_a_table": [1 + i % 2 for i in range(2201)],
}


@each_word
@pytest.mark.parametrize("name", WOVEN_WIDTHS)
def test_narrow_pieces(name, dtype, device):
    widths = WOVEN_WIDTHS[name]
    rows = max(67_000 // len(widths), 33) | 1
    whole = random_bits((rows, sum(widths) + 3), dtype)
    dense = whole[:, 3:].contiguous()
    is_planes = name in ("two", "three", "four") and dtype.itemsize <= 8
    expected = {"cpu": "copy_planes" if is_planes else "copy_interleave", "gpu": "copy_interleave"}
    for _ in instruction_sets(device if is_planes else None):
        assert_ran(check_split(dense, widths, 1, device), device, **expected)
        pieces = [piece.contiguous() for piece in dense.split(widths, 1)]
        assert_ran(check_concat(pieces, 1, device), device, **expected)
    check_split(offset(dense, 1), widths, 1, device)
    check_split(whole[:, 1:-2], widths, 1, device)
    check_concat([offset(piece, i % 3) for i, piece in enumerate(pieces)], 1, device)
    check_concat([pieces[0][:1].expand(rows, -1), dense[:, :1], *pieces[1:]], 1, device)


@each_word
@pytest.mark.parametrize(
    "shape", [(128, 256), (65, 131), (17, 31_000), (700, 16), (3, 80, 48)], ids=str
)
def test_transposed_pieces(shape, dtype, device):
    piece = random_bits(shape, dtype)
    for _ in instruction_sets(device):
        for dim in (0, -1):
            kernels = check_concat([piece.mT, offset(piece, 1).mT, piece.mT], dim, device)
            assert_ran(kernels, device, "copy_transposed", "copy_transposed")
            check_split(piece.mT, [1, piece.mT.shape[dim] - 1], dim, device)


@each_word
def test_layouts_that_differ_between_images(dtype, device):
    planar, packed = random_bits((2, 40, 9, 11), dtype), random_bits((2, 9, 11, 24), dtype)
    check_concat([planar, packed.permute(0, 3, 1, 2)], 1, device)
    check_concat([packed.permute(0, 3, 1, 2)[:, 1:20], packed.permute(0, 3, 1, 2)], 1, device)


@each_word
def test_one_long_piece_among_short_ones(dtype, device):
    lengths = [3, 70_001, 1, 0, 16, 140_000, 5]
    check_concat([random_bits((length,), dtype) for length in lengths], 0, device)
    check_split(random_bits((2 * sum(lengths),), dtype)[::2], lengths, 0, device)


@each_word
@pytest.mark.parametrize("length", [63, 64, 65, 300])
def test_stepped_and_broadcast_lines(length, dtype, device):
    stepped = random_bits((3, 2 * length - 1), dtype)[:, ::2]
    for _ in instruction_sets(device):
        check_concat([stepped, stepped[:, :1].expand(3, length), stepped[:, 1:]], 1, device)


def test_axes_that_cannot_merge(device):
    whole = random_bits((3,) * 9, torch.int16)[(slice(None, None, 2),) * 9]
    whole = whole.permute(4, 8, 0, 3, 7, 1, 5, 2, 6)
    check_split(whole, [1, 1], 5, device)
    check_concat([whole, whole.transpose(0, 8)], 3, device)
