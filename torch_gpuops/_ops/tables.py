"""embedding_bags, and the private operators for its gradients."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Size, Tensor

from .._core.arguments import Index, index_beside
from .._core.labels import Labelling
from .._core.operator import Operator
from .activation import widened
from .index import count_to
from .segments import GATHER_REDUCE, REDUCE_BACKWARD


def _lists() -> tuple[Tensor, Tensor]:
    return torch.tensor([1, 1, 33, 40, 41, 97]), torch.randint(5, (97,))


def _backward_example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    return t(3, 11), [9, 5], [8, 3], *_lists(), t(97), "sum", False


EMBEDDING_BAGS = Operator("embedding_bags", lambda t: ([t(9, 8), t(5, 3)], *_lists(), t(97)))
BAGS_BACKWARD = Operator("_embedding_bags_backward", _backward_example)
BAGS_DOT = Operator(
    "_embedding_bags_dot", lambda t: (t(3, 11), [t(9, 8), t(5, 3)], *_lists(), "sum")
)


def embedding_bags(
    tables: Sequence[Tensor],
    offsets: Index,
    index: Index,
    weights: Tensor | None = None,
    reduce: Literal["sum", "mean"] = "sum",
    sparse: bool = False,
) -> Tensor:
    """A bag from each of F tables for each of B samples, side by side: [B, sum of the widths].

    ``offsets`` holds where each of the F * B bags **ends**, table by table. An id counts from the
    start of its own table. With ``sparse``, a table's gradient is a sparse COO tensor with one row
    for each distinct id.
    """
    # A tensor would pass for a list of its rows.
    tables = [None] if isinstance(tables, Tensor) else list(tables)  # type: ignore[list-item]
    if not (tables and isinstance(tables[0], Tensor)):
        raise TypeError("gpuops::embedding_bags: tables must be a list of one or more tensors")
    lists = index_beside(offsets, tables[0]), index_beside(index, tables[0])
    return EMBEDDING_BAGS(tables, *lists, weights, reduce, sparse)


def _by_table(
    count: int, offsets: Tensor, index: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each table's ends and ids, and which entries are its own.

    No shape may depend on the offsets. So every table takes every entry: earlier tables' make one
    more bag at the front, and later ones' are padding. They name row 0, and have no weight.
    """
    starts, entries = torch.cat([offsets.new_zeros(1), offsets]), count_to(index.shape[0], index)
    batch = offsets.shape[0] // count
    for f in range(count):
        ends = starts.narrow(0, f * batch, batch + 1)
        is_own = (entries >= ends[0]) & (entries < ends[-1])
        yield ends, torch.where(is_own, index, 0), is_own


def _own(weights: Tensor | None, is_own: Tensor) -> Tensor | None:
    return None if weights is None else torch.where(is_own, weights, 0)


def _with_a_row(table: Tensor) -> Tensor:
    return table if table.shape[0] else torch.cat([table, table.new_zeros((1, table.shape[1]))])


def _by_columns(gradient: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """With zeros for the bag at the front."""
    return torch.cat([gradient.new_zeros((1, gradient.shape[1])), gradient]).split(list(widths), 1)


@EMBEDDING_BAGS.composition
def compose_embedding_bags(
    tables: list[Tensor],
    offsets: Tensor,
    index: Tensor,
    weights: Tensor | None = None,
    reduce: str = "sum",
    sparse: bool = False,
) -> Tensor:
    bags = []
    for f, (ends, ids, is_own) in enumerate(_by_table(len(tables), offsets, index)):
        call = ends, ids, _own(weights, is_own), reduce, "strict", f + 1 < len(tables)
        bags.append(GATHER_REDUCE.overload(_with_a_row(tables[f]), *call)[1:])
    return torch.cat(bags, 1).contiguous()


@BAGS_BACKWARD.composition
def compose_bags_backward(
    gradient: Tensor,
    rows: list[int],
    widths: list[int],
    offsets: Tensor,
    index: Tensor,
    weights: Tensor | None,
    reduce: str,
    _sparse: bool,
) -> list[Tensor]:
    """These are dense, since a sparse tensor has no batches or tangents."""
    found, lists = [], _by_table(len(rows), offsets, index)
    for count, columns, (ends, ids, is_own) in zip(
        rows, _by_columns(gradient, widths), lists, strict=True
    ):
        call = ends, ids, _own(weights, is_own), reduce, "pad", *[None] * 4, count, 0b01
        found.append(REDUCE_BACKWARD.overload(columns, None, *call)[0])
    return found


@BAGS_DOT.composition
def compose_bags_dot(
    gradient: Tensor, tables: list[Tensor], offsets: Tensor, index: Tensor, reduce: str
) -> Tensor:
    dots = ones = widened(gradient).new_ones(index.shape)
    pieces = _by_columns(gradient, [table.shape[1] for table in tables])
    for table, columns, (ends, ids, is_own) in zip(
        tables, pieces, _by_table(len(tables), offsets, index), strict=True
    ):
        call = ends, ids, ones, reduce, "pad", *[None] * 4, table.shape[0], 0b10
        dots = torch.where(is_own, REDUCE_BACKWARD.overload(columns, table, *call)[1], dots)
    return dots


def _whole(*arguments: Any) -> list[Any]:
    shapes = (each for given in arguments for each in (given if type(given) is list else [given]))
    return [[] for each in shapes if isinstance(each, Size)]


@EMBEDDING_BAGS.sharding
@BAGS_DOT.sharding
def label_embedding_bags(*arguments: Any) -> Labelling:
    return Labelling([], _whole(*arguments))


@BAGS_BACKWARD.sharding
def label_bags_backward(gradient: Size, rows: list[int], *rest: Any) -> Labelling:
    return Labelling([], _whole(gradient, *rest), pieces=len(rows))


# is_grads_batched and vectorize=True use an older vmap, whose fallback loop takes no lists.
for _each in (EMBEDDING_BAGS, BAGS_BACKWARD, BAGS_DOT):
    _each.decompose_at("Batched")
