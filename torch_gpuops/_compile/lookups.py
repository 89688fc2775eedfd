"""Rewrites of sums of gathered rows. Each returns whether it replaced the node.

A plain gather stays with Inductor, which fuses it into its neighbours.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .._choice import FLOATS, IDS, wins_lookup
from .._ops.index import GATHER
from .._ops.segments import GRAPH_REDUCE
from .._ops.sort import SORT_INDEX
from .._torch_compat import traced_size
from .nodes import (
    are_equal,
    arguments_of,
    as_read_by,
    gathered_rows,
    insert_before,
    replace,
    share_a_mode,
    tensor_at,
)

# For narrower rows, two sorts cost more than Inductor's atomic additions.
_NARROWEST_ROW = 16
# These read only a tensor's shape and dtype.
_DESCRIBING = "size", "dim", "new_zeros", "new_ones", torch.zeros_like
_ADDING_ROWS = torch.index_add, "index_add", "index_add_"
_ADDING_VALUES = torch.scatter_add, "scatter_add", "scatter_add_"


def _count_values(tensor: Any) -> int:
    return math.prod(map(traced_size, tensor.shape))


def rewrite_embedding(node: Node) -> bool:
    """For the sake of its backward."""
    options = {"max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False}
    found = arguments_of(
        node, (functional.embedding,), input=None, weight=None, padding_idx=None, **options
    )
    if found is None:
        return False
    ids, weight, padding, max_norm, _, *flags = found
    table, result = tensor_at(weight, FLOATS, 2), tensor_at(node, FLOATS)
    if (
        (max_norm is not None or any(flags) or isinstance(padding, Node))
        or (table is None or result is None or tensor_at(ids, IDS) is None)
        or not (result.requires_grad and wins_lookup(_count_values(result)))
    ):
        return False

    def look_up(weight: Any, ids: Any) -> Any:
        rows = GATHER.overload(weight, ids, 0, 0, "strict")
        if padding is None:
            return rows
        is_padding = ids == (padding if padding >= 0 else weight.size(0) + padding)
        return torch.where(is_padding.unsqueeze(-1), rows.detach(), rows)

    return replace(node, insert_before(node, look_up, weight, ids))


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


def _sum_by_target(base: Any, x: Any, source: Any, target: Any, weights: Any, mode: str) -> Any:
    """As Graph.aggregate. Inference drops the second sort, and layers share both."""
    by_target = SORT_INDEX.overload(target, base.size(0), "strict")
    by_source = SORT_INDEX.overload(source, x.size(0), mode)
    sources, targets = GATHER.overload(source, by_target[0]), GATHER.overload(target, by_source[0])
    inverse = by_source[1], targets, by_source[0]
    return GRAPH_REDUCE.overload(
        x, by_target[1], sources, weights, "sum", mode, by_target[0], *inverse
    )


def rewrite_gathered_sum(node: Node) -> bool:
    """base.index_add(0, target, x[source] * weights), and the same through scatter_add."""
    by_rows = arguments_of(node, _ADDING_ROWS, input=None, dim=0, index=None, source=None)
    found = by_rows or arguments_of(node, _ADDING_VALUES, input=None, dim=0, index=None, src=None)
    if found is None:
        return False
    base, dim, index, messages = found
    result, places = tensor_at(base, FLOATS), tensor_at(index, IDS)
    if (
        result is None
        or places is None
        or not isinstance(dim, int)
        or dim not in (0, -result.dim())
    ):
        return False
    terms = tensor_at(messages, (result.dtype,), result.dim())
    if terms is None or not _has_one_reader(messages) or not (match := _weighted_rows(messages)):
        return False
    if by_rows:
        names_rows = places.dim() == 1
    else:
        names_rows = all(map(are_equal, places.shape, terms.shape)) and all(
            are_equal(size, 1) or are_equal(stride, 0)
            for size, stride in zip(places.shape[1:], places.stride()[1:], strict=True)
        )
    rows, weights, rank = match
    if not (
        (names_rows and all(map(are_equal, terms.shape[1:], result.shape[1:])))
        and math.prod(map(traced_size, terms.shape[1:])) >= _NARROWEST_ROW
        and (wins_lookup(_count_values(terms)) and share_a_mode(rows, node))
    ):
        return False

    x, source, mode = gathered_rows(rows)  # type: ignore[misc]
    first_column = (slice(None), *[0] * (places.dim() - 1))

    def add(base: Any, x: Any, source: Any, index: Any, weights: Any) -> Any:
        if weights is not None:
            weights = weights.flatten(rank - 1).to(result.dtype)
        sums = _sum_by_target(base, x.to(result.dtype), source, index[first_column], weights, mode)
        return base.add_(sums) if str(node.target).endswith("_") else base + sums

    inputs = as_read_by(rows, x), as_read_by(rows, source), index
    replace(
        node, insert_before(node, add, base, *inputs, weights and as_read_by(messages, weights))
    )
    node.graph.erase_node(node)  # it may write to its base
    return True
