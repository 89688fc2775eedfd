"""Making tensors in any layout, and comparing them."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map_only

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# One dtype for each width that copies move.
WORDS = [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128]
SUMMED = [*FLOATS, torch.complex64, torch.complex128, torch.int32, torch.int64]
COPIED = [*SUMMED, torch.bool, torch.uint8, torch.int16, torch.uint32, torch.float8_e4m3fn]


def name_of(value):
    return str(value).removeprefix("torch.")


each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
each_word = pytest.mark.parametrize("dtype", WORDS, ids=name_of)


def random_bits(shape, dtype):
    """Every bit pattern, NaN payloads included, which a copy must keep."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    words = torch.empty(-(-math.prod(shape) * dtype.itemsize // 16) * 2, dtype=torch.int64)
    return words.random_(-(2**63), 2**63 - 1).view(dtype)[: math.prod(shape)].view(shape)


def manual_seed(seed):
    """torch's takes milliseconds, to format a traceback for each kind of device that is absent."""
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


def small_integers(shape, dtype, most=3):
    """Values whose sums and products are exact in float32, in any order."""
    values = torch.randint(-most, most + 1, shape, dtype=torch.int8).to(dtype)
    return values + 1j * values.roll(1) if dtype.is_complex else values


def normal(shape, dtype):
    return torch.randn(shape, dtype=dtype)


def offset(tensor, elements):
    """The same values, dense, starting `elements` into their storage."""
    storage = tensor.new_empty(tensor.numel() + elements)
    return storage[elements:].view(tensor.shape).copy_(tensor)


def moved(values, device):
    """Tensors in `values` on the device, with their strides, storage offsets and lazy bits."""

    def move(tensor):
        if tensor.device.type == device:
            return tensor
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device)
        result = torch.empty(0, dtype=tensor.dtype, device=device)
        result.set_(raw.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        result = result.conj() if tensor.is_conj() else result
        return torch._neg_view(result) if tensor.is_neg() else result

    return tree_map_only(torch.Tensor, move, values)


def as_list(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


def dense_on_cpu(tensor):
    """The emulated card can only take a sparse tensor apart."""
    if not tensor.is_sparse:
        return tensor.cpu()
    values = tensor._values().cpu()
    return values.new_zeros(tensor.shape).index_add_(0, tensor._indices()[0].cpu(), values)


def bytes_of(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    for got, wanted in zip(as_list(actual), as_list(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        wrong = bytes_of(got) != bytes_of(wanted)
        assert not wrong.any(), f"first wrong byte: {wrong.nonzero()[0].item()} of {len(wrong)}"


def assert_equal(actual, expected):
    """Equal as numbers: the sign of a zero, and the payload of a NaN, may differ."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_near(actual, expected, roundings=1):
    """Within so many roundings of the largest value, for results that no input makes exact."""
    for got, wanted in zip(as_list(actual), as_list(expected), strict=True):
        largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        # Wide types are held to their own arithmetic, in which every step rounds.
        unit = torch.finfo(got.dtype).eps * (1 if got.itemsize == 2 else 8)
        most = roundings * unit * max(largest, 1)
        torch.testing.assert_close(
            got, wanted.to(got.dtype), rtol=0, atol=most, equal_nan=True, check_device=False
        )
