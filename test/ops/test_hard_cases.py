"""Kinds of fault that users have met in other implementations, each with its right value."""

import pytest
import torch
from support.devices import only
from support.samples import each_sample
from support.tensors import assert_equal, moved, random_bits
from torch.utils._pytree import tree_leaves

import torch_gpuops as gpuops

ops = torch.ops.gpuops
large = pytest.mark.large
on_real_memory = only("cpu", "cuda")


def tensor(values, device, **options):
    return torch.tensor(values, device=device, **options)


def is_all(values, number):
    return values.amin().item() == number == values.amax().item()


def test_column_major_input(device):
    columns = tensor([[1.0, 3], [2, 4]], device).T
    assert ops.vstack([columns, tensor([5.0, 6], device)]).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_broadcast_and_transposed_gradients(device):
    x = torch.ones(3, device=device, requires_grad=True)
    ops.gather(x, tensor([2, 0], device)).sum().backward()
    assert x.grad.tolist() == [1, 0, 1]
    x = torch.ones(3, 2, device=device, requires_grad=True)
    ops.gather(x, tensor([2, 0], device)).backward(tensor([[1.0, 2], [3, 4]], device).T)
    assert x.grad.tolist() == [[2, 4], [0, 0], [1, 3]]


def test_channels_last_strides(device):
    image = torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
    assert ops.concat([image, image], 1).stride() == (120, 1, 30, 6)


def test_products_with_a_zero_dimension(device):
    b = torch.ones(4, 3, device=device, requires_grad=True)
    result = ops.matmul(torch.ones(0, 4, device=device), b)
    result.sum().backward()
    assert result.shape == (0, 3)
    assert is_all(b.grad, 0)
    empty = torch.ones(1, 0, device=device), torch.ones(0, 2, device=device)
    assert ops.matmul(*empty, tensor([1.0, 2], device)).tolist() == [[1, 2]]


def test_an_empty_result_still_checks_its_index():
    assert ops.gather(torch.ones(3, 2), torch.zeros(0, dtype=torch.int64)).shape == (0, 2)
    with pytest.raises(IndexError, match="index 7 is out of range"):
        ops.gather(torch.ones(3, 0), torch.tensor([7]))


def test_negative_indices_in_backward(device):
    x = tensor([10.0, 20, 30], device, requires_grad=True)
    result = ops.gather(x, tensor([-1, 2, 0], device))
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == ([30, 30, 10], [1, 0, 2])


@pytest.mark.parametrize("sizes", [[8, -2], [-1, -1]], ids=str)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_sizes_that_only_add_up(sizes, where):
    with pytest.raises(RuntimeError, match="gpuops::split"):
        ops.split(torch.ones(6, device=where), sizes)


def test_square_shapes_hide_no_swap(device):
    a, b, bias = (tensor(v, device) for v in ([[1.0, 2], [3, 4]], [[1.0, 0], [1, 1]], [10.0, 20]))
    assert ops.matmul(a, b, bias, True).tolist() == [[14, 23], [16, 24]]
    grouped = ops.grouped_matmul(a.T, b.T[None], tensor([2], device), None, bias[None], True)
    assert grouped.tolist() == [[14, 23], [16, 24]]


@on_real_memory
@each_sample()
def test_a_tensor_whose_storage_has_shrunk(sample, device):
    for place, each in enumerate(tree_leaves(sample.arguments())):
        if not isinstance(each, torch.Tensor) or each.numel() == 0:
            continue
        arguments = sample.arguments(device=device)
        shrunk = tree_leaves(arguments)[place]
        shrunk.untyped_storage().resize_(shrunk.itemsize - 1)
        with pytest.raises(RuntimeError, match=f"gpuops::{sample.op}: .* into its storage"):
            sample.ours(*arguments)


def test_an_out_tensor_whose_storage_was_freed():
    out = torch.ones(3)
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="reaches 12 bytes into its storage, which has only 0"):
        gpuops.concat([torch.ones(3)], out=out)


@on_real_memory
def test_more_than_65535_of_anything(device):
    count = 70_000
    numbers = torch.arange(count, dtype=torch.float32, device=device)
    pairs, ones = torch.stack([numbers, -numbers], 1), torch.ones_like(numbers, dtype=torch.int64)
    assert_equal(ops.vstack(ops.split_equal(pairs, count)), pairs)
    assert_equal(ops.gather(pairs, ones, 1, 1), -numbers)
    assert_equal(ops.scatter_sum(numbers, ones, 2, 1, 1), pairs.abs() * tensor([0, 1], device))
    for dtype in (torch.float16, torch.float32):
        column = (numbers % 30).to(dtype)[:, None]
        squares = column * column
        assert_equal(ops.matmul(column[..., None], column[..., None])[..., 0], squares)
        assert_equal(ops.grouped_matmul(column, column[..., None], ones.cumsum(0)), squares)


@on_real_memory
def test_planes_of_many_images(device):
    images = moved(random_bits((64, 512, 512, 3), torch.uint8), device)
    planes = ops.split_equal(images, 3, -1)
    assert all(map(torch.equal, planes, images.split(1, -1)))
    assert torch.equal(ops.concat(planes, -1), images)


@on_real_memory
@pytest.mark.parametrize("dtype", [torch.int8, pytest.param(torch.bfloat16, marks=large)], ids=str)
def test_a_small_result_from_past_2_to_the_31(dtype, device):
    x = torch.empty(262_144, 8960, dtype=dtype, device=device)  # untouched pages cost nothing
    x[0], x[-1] = 1, 7
    ends, last = x[::262_143], tensor([-1], device)
    assert is_all(ops.gather(x, last), 7)
    assert is_all(ops.gather(x.T, last, 1), 7)
    assert ops.gather(ends, last, 1).tolist() == [[1], [7]]
    assert ops.split(ends, [1, -1], 1)[0].tolist() == [[1], [7]]
    assert_equal(ops.concat([ends.T, ends.T], 1), ends.T.repeat(1, 2))
    if dtype.is_floating_point:
        weight = torch.eye(8960, 16, dtype=dtype, device=device)
        assert is_all(ops.scatter_sum(ends, last.expand(2), 1), 8)
        assert_equal(ops.matmul(ends, weight), ends[:, :16])
        assert is_all(ops.grouped_matmul(x, weight[None], -last, last), 7)
        assert is_all(ops._grouped_outer(x, ends[:1, :8], -last, last), 7)


@large
@on_real_memory
def test_copies_past_2_to_the_31_elements(device):
    halves = [torch.full((32_769, 32_768), n, dtype=torch.int8, device=device) for n in (1, 2)]
    whole = ops.concat(halves, 1)
    assert is_all(whole[:, :32_768], 1)
    assert is_all(whole[:, 32_768:], 2)
    del halves
    for piece, number in zip(ops.split_equal(whole, 2, 1), (1, 2), strict=True):
        assert is_all(piece, number)
    whole[-1] = 3
    for piece in (ops.vstack([whole.T]).T, ops.gather(whole, torch.arange(32_769, device=device))):
        assert is_all(piece[-1], 3)
        assert is_all(piece[:-1, 32_768:], 2)
    whole[:, 1::2] = 4
    odd = ops.split_equal(whole.view(-1, 2), 2, 1)[1]
    assert is_all(odd, 4)


@large
@on_real_memory
@pytest.mark.parametrize("length", [600_000_000, 2**31 + 5])
def test_one_very_long_row(length, device):
    x = torch.ones(2, length, dtype=torch.uint8, device=device)
    x[1], x[1, -1] = 2, 3
    for row in (ops.gather(x, tensor(1, device)), ops.split(x, [1, 1])[1][0]):
        assert is_all(row[:-1], 2)
        assert row[-1] == 3


@large
@on_real_memory
def test_sums_past_2_to_the_31_elements(device):
    rows, options = 2**21 + 3, {"dtype": torch.bfloat16, "device": device}
    summed = ops.scatter_sum(torch.ones(2, 1024, **options), tensor([-1, -1], device), rows)
    assert is_all(summed[-1], 2)
    assert is_all(summed[:-1], 0)
    assert is_all(ops.scatter_sum(summed, tensor([0], device).expand(rows), 1), 2)
    del summed
    a, b = torch.ones(rows, 8, **options), torch.ones(8, 1024, **options)
    a[-1] = 2
    for multiply in (
        ops.matmul,
        lambda a, b: ops.grouped_matmul(a, b[None], tensor([rows], device)),
    ):
        product = multiply(a, b)
        assert is_all(product[:-1], 8)
        assert is_all(product[-1], 16)
        del product
