"""Rewrites of scatters of whole rows, which become a sort and a reduction of each group."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._core.arguments import FLOATS, IDS
from .._core.inductor import (
    CAST,
    MASKED_INDEX_PUT,
    are_equal,
    count_values,
    is_view,
    stream_of,
    traced_value,
)
from .._ops.reduce import SCATTER_SUM
from .._ops.segments import GRAPH_REDUCE, REDUCE_BACKWARD
from .._switch.choice import wins_traced_scatter
from .nodes import Builder, Lookup, aten, calls, is_rows, is_short, is_zeros, lookup_at, tensor_at
from .sorts import SharedSorts

# For narrower rows, a sort costs more than atomic additions do. An extreme, or a sum whose sort is
# shared, gains sooner.
_MIN_SUM_WIDTH, _MIN_SORTED_WIDTH = 16, 4
_STORED = aten.mm.default, aten.addmm.default, aten.bmm.default


class _Scatter(NamedTuple):
    groups: Lookup  # its table is the base
    messages: Any
    reduce: str = "sum"
    includes_base: bool = True
    mask: Any = None  # of the messages that count


def _spelled(node: Any) -> _Scatter | None:
    args = node.args
    if calls(node, aten.index_put.default) and args[3:] == (True,) and len(args[1]) == 1:
        return _Scatter(Lookup(args[0], args[1][0], "raise"), args[2])
    if calls(node, MASKED_INDEX_PUT) and len(args[2]) == 1:  # an embedding's backward
        return _Scatter(Lookup(args[0], args[2][0], "zero"), args[3], mask=args[1])
    kinds = aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two
    if not calls(node, *kinds) or args[1] not in (0, -traced_value(node).dim()):
        return None
    reduce = {"sum": "sum", "amax": "max", "amin": "min"}.get((*args, "sum")[4])
    includes_base = node.kwargs.get("include_self", True)
    if reduce is None or "alpha" in node.kwargs or (reduce == "sum" and not includes_base):
        return None
    return _Scatter(Lookup(args[0], args[2], "strict"), args[3], reduce, includes_base)


def _scatter_at(node: Node) -> _Scatter | None:
    """None unless each message is a whole row."""
    scatter, result = _spelled(node), tensor_at(node, FLOATS)
    if scatter is None or result is None or result.dim() == 0:
        return None
    ids, terms = tensor_at(scatter.groups.ids, IDS), tensor_at(scatter.messages, (result.dtype,))
    if ids is None or terms is None or ids.dim() == 0 or ids.device != result.device:
        return None
    if calls(node, aten.scatter_add.default, aten.scatter_reduce.two):
        if not is_rows(scatter.groups.ids, terms.shape):
            return None
        ids = ids.new_empty(ids.shape[:1])
    by_row = [*ids.shape, *[1] * (result.dim() - 1)]
    if scatter.mask is not None and not are_equal(traced_value(scatter.mask).shape, by_row):
        return None
    return scatter if are_equal(terms.shape, [*ids.shape, *result.shape[1:]]) else None


def _gathered(scatter: _Scatter, node: Node) -> tuple[Lookup, Node | None, int] | None:
    """Messages as looked-up rows, their weights, and how many dimensions the weights run along.

    Backward finds an extreme's winners by comparing, so those messages must keep every bit.
    """
    messages, is_sum = scatter.messages, scatter.reduce == "sum"
    if lookup := lookup_at(messages, node, through_casts=is_sum):
        return lookup, None, 0
    messages = messages.args[0] if calls(messages, CAST) else messages
    if not (is_sum and calls(messages, aten.mul.Tensor) and stream_of(messages) == stream_of(node)):
        return None
    shape = traced_value(messages).shape
    for rows, weights in (messages.args, messages.args[::-1]):
        lookup, scales = lookup_at(rows, node, True), tensor_at(weights, FLOATS, len(shape))
        if lookup is None or scales is None or not are_equal(traced_value(rows).shape, shape):
            continue
        for rank in range(1, len(shape)):
            if are_equal(scales.shape, [*shape[:rank], *[1] * (len(shape) - rank)]):
                return lookup, weights, rank
    return None


def _is_stored(node: Any, count: int) -> bool:
    """Whether memory holds that many values of it in any case. Inductor would fuse the others."""
    value = tensor_at(node, FLOATS)
    if value is None or count_values(value.shape) < count:
        return False
    mask = traced_value(node.args[0]) if calls(node, aten.where.self) else None
    is_masked = mask is not None and count_values(mask.shape) < count
    if is_view(node) or is_masked:  # as an embedding's backward is, up to torch 2.11
        return _is_stored(node.args[2 * is_masked], count)
    if node.op == "placeholder" or calls(node, *_STORED) or "gpuops" in str(node.target):
        return True
    return any(each.op == "output" or calls(each, *_STORED) for each in node.users)


def _halves_of(messages: Any, node: Node, build: Builder) -> Node | None:
    """The messages before their cast to float32, if the sum is only cast back. We round so too."""
    (user, *others), mask = node.users, None
    if calls(messages, aten.where.self) and is_zeros(messages.args[1]):
        mask, _, messages = messages.args
    if others or not (calls(user, CAST) and calls(messages, CAST)):
        return None
    halves = messages.args[0]
    if tensor_at(halves, FLOATS[:2]) is None or traced_value(halves).dtype != user.args[1]:
        return None
    zero = build.full([], 0, halves)
    return halves if mask is None else build(aten.where.self, mask, zero, halves)


def _sum_stored(scatter: _Scatter, build: Builder) -> bool:
    """scatter_sum picks its own way, and needs no sort for a short index."""
    (base, index, mode), node = scatter.groups, build.place
    result, count = traced_value(node), count_values(traced_value(scatter.messages).shape)
    halves = _halves_of(scatter.messages, node, build) if is_zeros(base) else None
    # With halves, Inductor would also fill a float32 table, and then round it.
    saved = count + (count_values(result.shape) if halves else 0)
    # With several threads, Inductor's CPU code stores the messages for ATen's scatter.
    falls_back = result.is_cpu and mode == "strict" and torch.get_num_threads() > 1
    is_free = falls_back or saved > 1.5 * count or _is_stored(halves or scatter.messages, count)
    if not (is_free and wins_traced_scatter(result.device, saved)):
        return False
    picking = traced_value(scatter.messages).dim() - result.dim() + 1
    index, size = build.leading(index, picking), build.size(base)
    if scatter.mask is not None:
        outside = build.full([], size, index)
        index = build(aten.where.self, build.leading(scatter.mask, picking), index, outside)
    sums = build(SCATTER_SUM.overload, halves or scatter.messages, index, size, 0, 0, mode)
    if halves:
        return build.replace(sums, next(iter(node.users)))
    return build.replace(sums if is_zeros(base) else build(aten.add.Tensor, base, sums))


def _joined(scatter: _Scatter, groups: Node, offsets: Node, build: Builder) -> Node:
    base = scatter.groups.table
    if is_zeros(base) and (scatter.reduce == "sum" or not scatter.includes_base):
        return groups
    if scatter.reduce == "sum":
        return build(aten.add.Tensor, base, groups)
    if scatter.includes_base:
        extreme = aten.maximum if scatter.reduce == "max" else aten.minimum
        groups = build(extreme.default, base, groups)
    starts = build(aten.constant_pad_nd.default, offsets, [1, -1], 0)
    is_empty = build(aten.eq.Tensor, offsets, starts)
    for _ in traced_value(base).shape[1:]:
        is_empty = build(aten.unsqueeze.default, is_empty, -1)
    return build(aten.where.self, is_empty, base, groups)


def rewrite_scatter(node: Node, sorts: SharedSorts) -> bool:
    """base.index_add(0, target, x[source] * weights), its gradient, and other kinds of scatter."""
    if not node.users or (scatter := _scatter_at(node)) is None:
        return False
    result, terms, build = traced_value(node), traced_value(scatter.messages), Builder(node)
    width, count = count_values(result.shape[1:]), count_values(terms.shape)
    # Inductor adds a few rows to a long base in place.
    if not (is_zeros(scatter.groups.table) or is_short(scatter.groups.table, terms.shape[0])):
        return False
    is_list = terms.dim() == result.dim() and scatter.mask is None
    gathered = _gathered(scatter, node) if is_list else None
    is_sorted = is_list and sorts.has(scatter.groups, node)
    if width < (_MIN_SORTED_WIDTH if is_sorted or scatter.reduce != "sum" else _MIN_SUM_WIDTH):
        return False
    if not (gathered or scatter.reduce != "sum" or (is_sorted and width < _MIN_SUM_WIDTH)):
        return _sum_stored(scatter, build)
    # ATen's extremes are four times as slow as Inductor's sums.
    gain = 4 if scatter.reduce != "sum" or is_sorted else 1
    if not wins_traced_scatter(result.device, count * gain):
        return False

    target, order, offsets = sort = sorts.make(scatter.groups, build)
    x, index, mode, weights = scatter.messages, order, "strict", None
    if gathered:
        (x, source, mode), weights, rank = gathered
        x = build.cast(x, torch.promote_types(traced_value(x).dtype, result.dtype))
        index = sorts.neighbours(sort, source, build)
        if weights is not None:
            is_taken = traced_value(weights).dtype in (traced_value(x).dtype, torch.float32)
            dtype = traced_value(weights if is_taken else x).dtype
            weights = build.cast(build.leading(weights, rank), dtype)
    call = x, offsets, index, weights, scatter.reduce, mode, order, None, target, None
    groups = build.cast(build(GRAPH_REDUCE.overload, *call), result.dtype)
    return build.replace(_joined(scatter, groups, offsets, build))


def rewrite_edge_dots(node: Node, sorts: SharedSorts) -> bool:
    """(a[source] * b[target]).sum(-1, keepdim=True), the gradient of the edges' weights."""
    product: Any = node.args[0] if calls(node, aten.sum.dim_IntList) else None
    terms = tensor_at(product, FLOATS) if calls(product, aten.mul.Tensor) else None
    if terms is None or terms.dim() < 2 or node.args[1:] != ([terms.dim() - 1], True):
        return False
    # The rows that nothing else reads are those of x, by whose index its gradient will sort too.
    factors = sorted(product.all_input_nodes, key=lambda each: len(each.users))
    own, other = lookup_at(factors[0], node), lookup_at(factors[-1], node)
    if (
        (own is None or other is None or len(factors) < 2)
        or not is_short(own.table, terms.shape[0])
        or not all(are_equal(traced_value(each).shape, terms.shape) for each in factors)
        or any(tensor_at(each, (terms.dtype,)) is None for each in factors)
        or count_values(terms.shape[-1:]) < _MIN_SUM_WIDTH
        or not wins_traced_scatter(terms.device, count_values(terms.shape))
    ):
        return False
    build = Builder(node)
    sort = sorts.make(own, build)
    heads = (build.size(own.table, d) for d in range(1, terms.dim() - 1))
    weights = build.full([build.size(sort.order), *heads], 0, product)  # only its shape counts
    entries = other.table, sort.offsets, sorts.neighbours(sort, other.ids, build), weights
    call = own.table, *entries, "sum", other.mode, sort.order, None, None, None
    both = build(REDUCE_BACKWARD.overload, *call, build.size(other.table), 0b10)
    return build.replace(build(aten.unsqueeze.default, build(operator.getitem, both, 1), -1))
