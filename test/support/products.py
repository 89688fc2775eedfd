"""Operands for matmul in each layout, and an exact check of their product."""

import torch

from . import reference
from .kernels import traced
from .tensors import assert_equal, moved, small_integers

LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]


def operands(m, n, k, dtype, layout, bias=None, batch=(), fill=small_integers):
    transpose_a, transpose_b = layout
    a = fill((*batch, k, m) if transpose_a else (*batch, m, k), dtype)
    b = fill((*batch, n, k) if transpose_b else (*batch, k, n), dtype)
    return a, b, None if bias is None else fill(bias, dtype), transpose_a, transpose_b


def check_exact(device, *arguments, op="matmul"):
    """Returns the names of the kernels that ran."""
    on_device = moved(arguments, device)
    result, kernels = traced(getattr(torch.ops.gpuops, op), *on_device)
    expected = getattr(reference, op)(*(on_device if device == "cuda" else arguments))
    assert_equal(result.to(expected.device), expected)
    return kernels
