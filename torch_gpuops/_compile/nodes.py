"""Reading and replacing the nodes of a functional graph of ATen's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._core import inductor
from .._core.arguments import FLOATS, IDS
from .._core.inductor import CAST, are_equal, guarded, insert_before, stream_of, traced_value
from .._switch.choice import has_kernels

aten = torch.ops.aten
RESHAPES = aten.reshape.default, aten.view.default
SCATTERS = aten.index_put.default, aten.scatter_add.default, aten.scatter_reduce.two
# A pass over a table may cost this many times the rows that are looked up in it.
_MAX_ROWS_PER_LOOKUP = 2


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def tensor_at(node: Any, dtypes: tuple[torch.dtype, ...], rank: int | None = None) -> Any:
    """The traced tensor, if it is a plain one that our operators take. Otherwise None."""
    value = traced_value(node)
    fits = inductor.is_plain_fake(value) and value.dtype in dtypes and has_kernels(value.device)
    return value if fits and rank in (None, value.dim()) else None


def is_zeros(node: Any) -> bool:
    if calls(node, aten.scalar_tensor.default):
        return node.args[0] == 0
    return calls(node, aten.full.default) and node.args[1] == 0


def is_short(table: Node, lookups: Any) -> bool:
    return guarded(traced_value(table).shape[0] <= _MAX_ROWS_PER_LOOKUP * lookups)


def is_rows(index: Any, shape: Sequence[Any]) -> bool:
    """Whether it is a list of rows, broadcast to that shape, as gather and scatter take one."""
    ids = tensor_at(index, IDS)
    if ids is None or ids.dim() == 0 or not are_equal(ids.shape, shape):
        return False
    sides = zip(ids.shape[1:], ids.stride()[1:], strict=True)
    return all(are_equal([size], [1]) or are_equal([stride], [0]) for size, stride in sides)


class Lookup(NamedTuple):
    table: Node
    ids: Node  # 1-D, or broadcast along the rows
    mode: str


def lookup_at(node: Any, reader: Node, through_casts: bool = False) -> Lookup | None:
    """If the node picks rows that `reader` could pick itself, with no pass over a long table."""
    while isinstance(node, Node) and stream_of(node) == stream_of(reader):
        rows = tensor_at(node, FLOATS)
        if rows is None or not calls(node, aten.expand.default, CAST):
            break
        inner = tensor_at(node.args[0], FLOATS if through_casts else (rows.dtype,))
        if inner is None or not are_equal(inner.shape, rows.shape):
            return None
        node = node.args[0]
    if calls(node, aten.index.Tensor) and len(node.args[1]) == 1:
        found = Lookup(node.args[0], node.args[1][0], "raise")
        fits = tensor_at(found.ids, IDS, 1) is not None
    elif calls(node, aten.embedding.default):
        found = Lookup(node.args[0], node.args[1], "raise")
        fits = tensor_at(found.ids, IDS, 1) is not None
    elif calls(node, aten.gather.default) and node.args[1] in (0, -traced_value(node).dim()):
        found = Lookup(node.args[0], node.args[2], "strict")
        shape = *traced_value(node).shape[:1], *traced_value(found.table).shape[1:]
        fits = is_rows(found.ids, shape)
    else:
        return None
    table, ids = tensor_at(found.table, FLOATS), traced_value(found.ids)
    if not fits or table is None or ids.device != table.device:
        return None
    # Inductor computes only the rows that it picks. Our operators need the table in memory.
    is_at_hand = found.table.op == "placeholder" and table.dtype == traced_value(reader).dtype
    is_cheap = is_at_hand or is_short(found.table, ids.shape[0])
    return found if is_cheap and stream_of(node) == stream_of(reader) else None


class Builder:
    """Calling it inserts a call before one node, which it may then replace."""

    def __init__(self, place: Node) -> None:
        self.place = place

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return insert_before(self.place, target, *args, **kwargs)

    def size(self, node: Node, dim: int = 0) -> Node | int:
        size = traced_value(node).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, dim)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if traced_value(node).dtype == dtype else self(CAST, node, dtype)

    def leading(self, node: Node, rank: int = 1) -> Node:
        """Without the last dimensions, along which it does not vary."""
        while traced_value(node).dim() > rank:
            node = self(aten.select.int, node, -1, 0)
        return node

    def full(self, shape: list[Any], value: Any, like: Node) -> Node:
        dtype, device = traced_value(like).dtype, traced_value(like).device
        return self(aten.full.default, shape, value, dtype=dtype, device=device)

    def replace(self, new: Node, old: Node | None = None) -> bool:
        """Unless its layout differs, which views and the caller rely on. Dead nodes go later."""
        old = old or self.place
        ours, theirs = traced_value(new), traced_value(old)
        sides = [d for d, size in enumerate(theirs.shape) if not are_equal([size], [1])]
        if ours.dtype != theirs.dtype or not are_equal(ours.shape, theirs.shape):
            return False
        if not are_equal([ours.stride(d) for d in sides], [theirs.stride(d) for d in sides]):
            return False
        old.replace_all_uses_with(new)
        return True
