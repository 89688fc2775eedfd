"""Rewrites of products. Each returns whether it replaced the node."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .._core.arguments import FLOATS
from .._core.torch_compat import traced_size, traced_value
from .._ops.gemm import MATMUL
from .._switch.choice import wins_batched, wins_product, wins_with_activation
from .activations import activation_after
from .copies import as_saved_by, is_written
from .nodes import arguments_of, insert_before, replace, tensor_at

_PRODUCTS = torch.matmul, torch.mm, operator.matmul, "matmul", "mm"


def _operands(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """x, the weight, the bias, and whether the weight is transposed."""
    if found := arguments_of(node, (functional.linear,), input=None, weight=None, bias=None):
        return found[0], found[1], found[2], True
    if found := arguments_of(node, (torch.addmm, "addmm"), input=None, mat1=None, mat2=None):
        return found[1], found[2], found[0], False
    found = arguments_of(node, _PRODUCTS, input=None, other=None)
    return (found[0], found[1], None, False) if found else None


def _factors(product: Node, *operands: Node) -> list[Node]:
    """PyTorch saves a copy of an operand that it must reshape, which may then be written to."""
    trains = traced_value(product).requires_grad
    return [
        as_saved_by(product, each) if trains and is_written(each) else each for each in operands
    ]


def rewrite_product(node: Node) -> bool:
    found, result = _operands(node), tensor_at(node, FLOATS)
    if found is None or result is None:
        return False
    x, weight, bias, transposed = found
    rows, matrix = tensor_at(x, FLOATS), tensor_at(weight, FLOATS, 2)
    if rows is None or matrix is None or (bias is not None and tensor_at(bias, FLOATS) is None):
        return False
    m = math.prod(map(traced_size, rows.shape[:-1]))
    sizes = m, traced_size(result.shape[-1]), traced_size(rows.shape[-1])
    setting, trains = (result.device, result.dtype, sizes), result.requires_grad
    after = activation_after(node) if wins_with_activation(*setting, trains) else None
    if not (after or wins_product(*setting, transposed=transposed, trains=trains, compiled=True)):
        return False
    call = *_factors(node, x, weight), bias, False, transposed, after.name if after else "none"
    product = insert_before(node, MATMUL.overload, *call)
    if after:
        after.result.replace_all_uses_with(after.source)
    return replace(node, product)


def rewrite_batched_product(node: Node) -> bool:
    found = arguments_of(node, _PRODUCTS, input=None, other=None)
    found = found or arguments_of(node, (torch.bmm, "bmm"), input=None, mat2=None)
    if found is None or (result := tensor_at(node, FLOATS)) is None:
        return False
    a, b = (tensor_at(each, FLOATS) for each in found)
    if a is None or b is None or a.dim() < 2 or b.dim() < 3:
        return False
    sizes = traced_size(a.shape[-2]), traced_size(b.shape[-1]), traced_size(a.shape[-1])
    if not wins_batched(result.device, result.dtype, sizes):
        return False
    return replace(node, insert_before(node, MATMUL.overload, *_factors(node, *found)))
