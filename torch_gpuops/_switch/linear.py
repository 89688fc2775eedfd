"""What the modules that multiply by a weight share."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._ops.gemm import MATMUL
from .choice import (
    FLOATS,
    dtype_in_product,
    is_plain,
    is_plainly_no_win,
    wins_decoding,
    wins_product,
)


def linear_if_faster(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor | None:
    """None for a call that is PyTorch's. Most are, so the quick checks come first."""
    if type(x) is not Tensor:
        return None
    if transposed and wins_decoding(x, weight, bias):
        return MATMUL(x, weight, bias, False, True, "none")
    if weight.dim() != 2:
        return None
    n, k = weight.shape if transposed else weight.shape[::-1]
    if is_plainly_no_win(x, n, k):
        return None
    dtype = dtype_in_product(x)
    if k == 0 or not wins_product(
        x.device,
        dtype,
        (x.numel() // k, n, k),
        transposed=transposed,
        trains=torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad),
        compiled=is_compiling(),
    ):
        return None
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not all(is_plain(each, FLOATS) and dtype_in_product(each) == dtype for each in operands):
        return None
    return MATMUL(x, weight, bias, False, transposed, "none")
