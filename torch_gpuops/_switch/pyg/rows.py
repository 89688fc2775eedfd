"""Rows for each edge that are gathered only if something reads them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from ..._core.arguments import FLOATS
from ..._ops.activation import widened
from ..._ops.edges import EDGE_DOT
from ..._ops.index import GATHER
from ..._ops.segments import GATHER_REDUCE, against
from ..choice import is_plain


class Rows:
    """Stands for `weights[j] * table[index[j]]`, viewed as `shape`, in `dtype`.

    `compute` gives that tensor by the layer's own steps. Someone may write to it, so once it has
    been made, nothing else here is used. For a batch of features on one graph, the table is
    [nodes, batch, D] and the shape [batch, edges, D].
    """

    def __init__(
        self, table: Tensor, index: Tensor, compute: Callable[..., Tensor], is_batch: bool
    ) -> None:
        self.table, self.index, self.compute, self.is_batch = table, index, compute, is_batch
        edges, (_, *row) = index.shape[0], table.shape
        self.shape = Size((row[0], edges, row[1]) if is_batch else (edges, *row))
        self.dtype, self.device = table.dtype, table.device
        self.weights: Tensor | None = None  # as gather_reduce takes them
        self.value: Tensor | None = None
        self.base: Rows | None = None  # of a view
        self.are_at_targets = False

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def then(self, table: Tensor, compute: Callable[..., Tensor]) -> "Rows":
        rows = Rows(table, self.index, compute, self.is_batch)
        rows.dtype, rows.weights, rows.are_at_targets = (
            self.dtype,
            self.weights,
            self.are_at_targets,
        )
        return rows


def is_ungathered(value: Any) -> bool:
    if type(value) is not Rows or value.value is not None:
        return False
    return value.base is None or is_ungathered(value.base)


def real(value: Any) -> Any:
    if type(value) is not Rows:
        return value
    if value.value is None:
        value.value = value.compute(value)
    return value.value


def _as_weights(factor: Any, rows: Rows) -> Tensor | None:
    """If it has one value for each edge, or for each of its heads."""
    if not is_plain(factor, FLOATS, rows.table):
        return None
    if rows.is_batch:
        return factor[:, 0] if factor.shape == (rows.shape[1], 1) else None
    if factor.dim() == rows.dim() and rows.shape[1:] == rows.table.shape[1:]:
        for rank in range(1, factor.dim()):
            if factor.shape == (*rows.shape[:rank], *[1] * (factor.dim() - rank)):
                return factor.view(rows.shape[:rank])
    return None


def times(left: Any, right: Any) -> Any:
    rows, factor = left, right
    if not is_ungathered(left) or (is_ungathered(right) and right.shape[-1] > left.shape[-1]):
        rows, factor = right, left
    weights = _as_weights(real(factor), rows) if is_ungathered(rows) else None
    if weights is None or not is_ungathered(rows):
        return real(left) * real(right)
    product = rows.then(rows.table, lambda _: real(left) * real(right))
    product.dtype = torch.promote_types(rows.dtype, weights.dtype)
    if rows.weights is not None:  # two half-type factors could underflow
        weights = against(widened(rows.weights), weights) * against(weights, rows.weights)
    product.weights = weights
    return product


def view(rows: Any, method: str, *sizes: Any) -> Any:
    def compute(_: Any = None) -> Any:
        return getattr(real(rows), method)(*sizes)

    if not (is_ungathered(rows) and sizes and all(type(each) is int for each in sizes)):
        return compute()
    (count, *row), edges = sizes, rows.shape[0]
    if not (count == -1 or count == edges) or min(row, default=1) < 1:
        return compute()
    if rows.is_batch or math.prod(row) != math.prod(rows.shape[1:]):
        return compute()
    table = rows.table
    viewed = rows.then(
        table.reshape(table.shape[0], *row) if rows.weights is None else table, compute
    )
    viewed.shape, viewed.base = Size((edges, *row)), rows
    return viewed


def add_rows(left: Rows, right: Rows, subtracts: bool) -> Tensor:
    """One pass in place of three: each edge is a group of two rows, from both tables joined."""
    first, edges = left.table.shape[0], left.index.shape[0]
    both = torch.cat([left.table, -right.table if subtracts else right.table])
    rows = torch.arange(both.shape[0], dtype=torch.int32, device=both.device)
    # Gathering an id's place checks it against its own table.
    places = (
        GATHER(own, each.index, 0, 0, "strict")
        for own, each in ((rows[:first], left), (rows[first:], right))
    )
    ends = torch.arange(2, 2 * edges + 1, 2, dtype=torch.int32, device=both.device)
    return GATHER_REDUCE(
        both, ends, torch.stack([*places], 1).flatten(), None, "sum", "strict", False
    )


def dot_with_row(rows: Tensor, row: Tensor, in_float32: bool) -> Tensor:
    """Without the stored products: it is a graph's dot, where all edges have one target."""
    numbers = torch.arange(rows.shape[0] + 1, dtype=torch.int32, device=rows.device)
    ends = numbers[:-1], numbers[:1].expand(rows.shape[0])
    return EDGE_DOT(
        rows, row, *ends, rows.dim() - 1, in_float32, numbers[-1:], None, numbers[1:], None
    )
