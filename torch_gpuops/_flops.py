"""Formulas for FlopCounterMode. As in ATen, only products count, and a bias is free."""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

_ops = torch.ops.gpuops


def _matmul(
    a: Size,
    b: Size,
    bias: Size | None = None,
    transpose_a: bool = False,
    *_: Any,
    out_shape: Size,
    **_options: Any,
) -> int:
    return 2 * math.prod(out_shape) * a[-2 if transpose_a and len(a) > 1 else -1]


def _matmul_out(*arguments: Any, out_shape: None) -> int:
    return _matmul(*arguments, out_shape=arguments[-1])


# Offsets are data, so these two count every row, even one past the last offset.
def _grouped_matmul(x: Size, *_: Any, out_shape: Size, **_options: Any) -> int:
    return 2 * math.prod(out_shape) * x[1]


def _grouped_outer(x: Size, y: Size, *_: Any, **_options: Any) -> int:
    return 2 * math.prod(y) * x[1]


register_flop_formula(_ops.matmul)(_matmul)
register_flop_formula(_ops._matmul_out)(_matmul_out)
register_flop_formula(_ops.grouped_matmul)(_grouped_matmul)
register_flop_formula(_ops._grouped_outer)(_grouped_outer)
