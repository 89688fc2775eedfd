"""Rewrites of scatters, which become a sort and a reduction of each group."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._core.arguments import FLOATS, IDS
from .._core.torch_compat import traced_size, traced_value
from .._ops.index import GATHER
from .._ops.segments import GRAPH_REDUCE
from .._ops.sort import SORT_INDEX
from .._switch.choice import wins_lookup
from .copies import as_read_by, as_saved_by, can_save
from .nodes import (
    are_equal,
    arguments_of,
    count_values,
    gathered_rows,
    insert_before,
    replace,
    share_a_mode,
    tensor_at,
)
from .sorts import ADDING_ROWS, ADDING_VALUES, REDUCING_VALUES, SharedSorts

# For narrower rows, a sort costs more than atomic additions do, or than atomic comparisons.
_MIN_SUM_WIDTH, _MIN_EXTREME_WIDTH = 16, 4
# These read only a tensor's shape and dtype.
_DESCRIBING = "size", "dim", "new_zeros", "new_ones", torch.zeros_like


class _Scatter(NamedTuple):
    base: Node
    places: Node
    messages: Node
    reduce: str
    includes_base: bool


def _scatter_at(node: Node) -> _Scatter | None:
    """None unless each message is a whole row."""
    reduce, includes_base = "sum", True
    by_rows = arguments_of(node, ADDING_ROWS, input=None, dim=0, index=None, source=None)
    found = by_rows or arguments_of(node, ADDING_VALUES, input=None, dim=0, index=None, src=None)
    options = {"reduce": None, "include_self": True}
    if other := arguments_of(
        node, REDUCING_VALUES, input=None, dim=0, index=None, src=None, **options
    ):
        *found, name, includes_base = other
        # PyTorch's gradient counts the base among the ties, so ours would differ.
        if name not in ("amax", "amin") or traced_value(node).requires_grad:
            return None
        reduce = name[1:]
    if found is None:
        return None
    base, dim, index, messages = found
    result, places = tensor_at(base, FLOATS), tensor_at(index, IDS)
    if result is None or places is None or not isinstance(dim, int):
        return None
    terms = tensor_at(messages, (result.dtype,), result.dim())
    if terms is None or result.dim() == 0 or dim not in (0, -result.dim()):
        return None
    if by_rows:
        names_rows = places.dim() == 1
    else:
        names_rows = all(map(are_equal, places.shape, terms.shape)) and all(
            are_equal(size, 1) or are_equal(stride, 0)
            for size, stride in zip(places.shape[1:], places.stride()[1:], strict=True)
        )
    is_whole = names_rows and all(map(are_equal, terms.shape[1:], result.shape[1:]))
    return _Scatter(base, index, messages, reduce, includes_base) if is_whole else None


def _has_one_reader(node: Node) -> bool:
    def describes(user: Node) -> bool:
        is_pattern = user.target == "expand_as" and user.args[0] is not node
        return is_pattern or user.target in _DESCRIBING

    return sum(not describes(user) for user in node.users) == 1


def _weighted_rows(messages: Node) -> tuple[Node, Node | None, int] | None:
    """The gathered rows, their weights, and how many dimensions the weights run along."""
    if gathered_rows(messages):
        return messages, None, 0
    factors = arguments_of(messages, (operator.mul, torch.mul, "mul"), input=None, other=None)
    product = tensor_at(messages, FLOATS)
    for rows, weights in (factors, factors[::-1]) if factors else ():
        values, scales = (tensor_at(each, FLOATS, product.dim()) for each in (rows, weights))
        if values is None or scales is None or not (gathered_rows(rows) and _has_one_reader(rows)):
            continue
        rank = scales.dim()
        while rank > 1 and are_equal(scales.shape[rank - 1], 1):
            rank -= 1
        if rank < scales.dim() and all(map(are_equal, scales.shape[:rank], values.shape)):
            return rows, weights, rank
    return None


def rewrite_scatter(node: Node, sorts: SharedSorts) -> bool:
    """base.index_add(0, target, x[source] * weights), and scatters of other spellings and kinds."""
    if (scatter := _scatter_at(node)) is None:
        return False
    base, index, messages, reduce, includes_base = scatter
    terms = traced_value(messages)
    match = _weighted_rows(messages) if _has_one_reader(messages) else None
    if match and not share_a_mode(match[0], node):
        match = None
    # The weights' gradient gathers again, where PyTorch's reads the rows that it stored.
    saves = bool(
        match and match[1] and terms.requires_grad and traced_value(match[1]).requires_grad
    )
    if saves and not can_save(gathered_rows(match[0])[0], match[0]):  # type: ignore[index]
        match = None
    width = math.prod(map(traced_size, terms.shape[1:]))
    if reduce == "sum":
        repays_sort = match is not None and width >= _MIN_SUM_WIDTH
    else:
        repays_sort = width >= _MIN_EXTREME_WIDTH
    # The backward of a gathered sum would sort the sources too.
    is_sorted = sorts.has(node, base, index) and not (match and terms.requires_grad)
    if not (wins_lookup(count_values(terms)) and (repays_sort or is_sorted)):
        return False
    target, order, offsets = sorts.before(node, base, index)

    def reduce_gathered(x: Any, source: Any, weights: Any, *by_target: Any) -> Any:
        """As Graph.aggregate. Only backward reads the transposed graph."""
        target, order, offsets = by_target
        if weights is not None:
            weights = weights.flatten(rank - 1).to(terms.dtype)
        inverse = None, target, None
        if terms.requires_grad:
            by_source = SORT_INDEX.overload(source, x.size(0), mode)
            inverse = by_source[1], GATHER.overload(target, by_source[0]), by_source[0]
        call = x.to(terms.dtype), offsets, GATHER.overload(source, order), weights, reduce, mode
        return GRAPH_REDUCE.overload(*call, order, *inverse)

    if match:
        rows, weights, rank = match
        x, source, mode = gathered_rows(rows)  # type: ignore[misc]
        inputs = (as_saved_by if saves else as_read_by)(rows, x), as_read_by(rows, source)
        weights = weights and as_read_by(messages, weights)
        groups = insert_before(node, reduce_gathered, *inputs, weights, target, order, offsets)
    else:
        call = messages, offsets, order, None, reduce, "strict", None, None, target, None
        groups = insert_before(node, GRAPH_REDUCE.overload, *call)

    def join(base: Any, groups: Any, offsets: Any) -> Any:
        is_in_place = str(node.target).endswith("_")
        if reduce == "sum":
            return base.add_(groups) if is_in_place else base + groups
        if includes_base:
            groups = groups.maximum(base) if reduce == "max" else groups.minimum(base)
        is_empty = offsets.diff(prepend=offsets.new_zeros(1)) == 0
        result = torch.where(is_empty[(..., *[None] * (terms.dim() - 1))], base, groups)
        return base.copy_(result) if is_in_place else result

    replace(node, insert_before(node, join, base, groups, offsets))
    node.graph.erase_node(node)  # it may write to its base
    return True
