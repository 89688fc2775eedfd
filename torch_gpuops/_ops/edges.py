"""The private operators on edges that come in any order. csrc/ops/reduce/operators.h has both."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from .._core.operator import Operator
from .activation import widened
from .index import GATHER, flat_rows
from .reduce import SCATTER_SUM
from .segments import against, count_gather_reduce
from .sort import SORT_INDEX


def _reduce_example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    return t(9, 8), *torch.randint(9, (2, 97)), t(97), 9, "sum", None, None, None, None


def _dot_example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    source, target = torch.randint(9, (2, 97))
    order, offsets = SORT_INDEX.overload(target, 9)
    return t(9, 8), t(9, 8), source, target, 1, False, offsets, order, None, None


EDGE_REDUCE = Operator("_edge_reduce", _reduce_example)
EDGE_DOT = Operator("_edge_dot", _dot_example)


def _gathered(x: Tensor, nodes: Tensor) -> Tensor:
    return GATHER.overload(widened(x), nodes, 0, 0, "strict")


@EDGE_REDUCE.composition
def compose_edge_reduce(
    x: Tensor,
    source: Tensor | None,
    target: Tensor,
    weights: Tensor | None,
    size: int,
    reduce: str,
    offsets: Tensor | None = None,
    *_sorted: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    terms = widened(x) if source is None else _gathered(x, source)
    if weights is not None:
        terms = terms * against(weights.to(terms.dtype), terms)
    if reduce in ("amax", "amin"):
        places = against(flat_rows(target, size, 0, "strict"), terms).expand(terms.shape)
        zeros = terms.new_zeros((size, *terms.shape[1:]))
        result = zeros.scatter_reduce(0, places, terms, reduce, include_self=False)
    else:
        result = SCATTER_SUM.overload(terms, target, size, 0, 0, "strict")
    if reduce == "mean":
        counts = SCATTER_SUM.overload(torch.ones_like(target), target, size, 0, 0, "strict")
        result = result / against(counts, x).clamp(min=1)
    if offsets is None:
        order, offsets = SORT_INDEX.overload(target, size, "strict")
    else:
        order, offsets = target.new_empty(0), target.new_empty(0)
    return result.to(x.dtype).contiguous(), offsets.int(), order.int()


@EDGE_DOT.composition
def compose_edge_dot(
    at_sources: Tensor,
    at_targets: Tensor,
    source: Tensor,
    target: Tensor,
    rank: int,
    in_float32: bool,
    *_sorted: Tensor | None,
) -> Tensor:
    products = _gathered(at_sources, source) * _gathered(at_targets, target)
    dots = products.unsqueeze(-1).flatten(rank).sum(-1)
    return dots.to(torch.float32 if in_float32 else at_sources.dtype)


EDGE_REDUCE.flops(count_gather_reduce)


@EDGE_DOT.flops
def count_edge_dot(at_sources: Size, at_targets: Size, source: Size, *_: Any, **__: Any) -> int:
    return 2 * source[0] * math.prod(at_sources[1:])
