"""The rewrite of PyTorch's grouped product, which then takes in the gather of its rows."""

from typing import Any

import torch

from .._core.arguments import FLOATS
from .._core.inductor import GROUPED_MM, IOTA, are_equal, count_values, traced_value
from .._core.torch_compat import traced_size
from .._ops.grouped import GROUPED_MATMUL
from .._switch.choice import is_invariant, wins_gathering_experts
from .nodes import Builder, aten, calls, is_zeros, lookup_at, tensor_at


def rewrite_grouped_product(node: Any) -> bool:
    """PyTorch's leaves the spare rows unwritten, so our zeros there change nothing."""
    if not calls(node, GROUPED_MM) or len(node.args) != 3 or node.kwargs:
        return False
    (rows, weight, offsets), result = node.args, tensor_at(node, FLOATS, 2)
    matrices = None if result is None else tensor_at(weight, (result.dtype,), 3)
    if matrices is None or tensor_at(rows, (result.dtype,), 2) is None:
        return False
    if is_invariant():
        return Builder(node).replace(Builder(node)(GROUPED_MATMUL.overload, *node.args))
    values, mask, n = traced_value(rows), None, traced_size(matrices.shape[2])
    if calls(rows, aten.where.self) and is_zeros(rows.args[1]):  # transformers masks some rows
        mask, _, rows = rows.args
    lookup = lookup_at(rows, node)
    if (
        # Rows that backward saves are stored in any case.
        (lookup is None or len(node.args[0].users) > 1)
        or tensor_at(lookup.table, (result.dtype,), 2) is None
        or not are_equal(traced_value(rows).shape, values.shape)
        or (mask is not None and not are_equal(traced_value(mask).shape[1:], [1]))
        or not wins_gathering_experts(result.device, result.dtype, count_values(values.shape), n)
    ):
        return False
    build = Builder(node)
    index, mode = build.leading(lookup.ids), lookup.mode
    if mask is not None:
        # "pad" leaves out -1, but objects to no index. Looking each up first does.
        options = {"start": 0, "step": 1, "dtype": torch.int64, "device": result.device}
        numbers = build(IOTA, build.size(lookup.table), requires_grad=False, **options)
        index, mode = build(aten.index.Tensor, numbers, [index]), "pad"
        index = build(aten.where.self, build.leading(mask), build.full([], -1, index), index)
    call = lookup.table, weight, offsets, index, None, False, mode
    return build.replace(build(GROUPED_MATMUL.overload, *call))
