"""gather, and what the operators that take an index share."""

import math
from collections.abc import Sequence

import torch
from torch import Size, Tensor

from .._core.arguments import Index, Mode, index_beside, not_a_tensor
from .._core.batching import Operand
from .._core.labels import Labelling, Labels, all_but
from .._core.operator import Operator

GATHER = Operator("gather", lambda t: (t(96, 64), torch.randint(96, (96,))))
PADDED_GATHER = Operator("_padded_gather", lambda t: (*GATHER.example(t), 0))

GIVING_ZEROS = ("zero", "pad")


def gather(
    x: Tensor,
    index: Index,
    dim: int = 0,
    batch_dims: int = 0,
    mode: Mode = "raise",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Picks slices of ``x`` along ``dim``, as ``numpy.take`` does. This is not ``torch.gather``.

    The result has shape ``x.shape[:dim] + index.shape[batch_dims:] + x.shape[dim + 1:]``. The first
    ``batch_dims`` dimensions of ``x`` and ``index`` are paired. An index that is out of range is an
    error under ``"raise"`` and ``"strict"``, and gives zeros under ``"zero"`` and ``"pad"``. A
    negative one counts from the end under ``"raise"`` and ``"zero"``, and else is out of range.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("gather", "x", x)
    if isinstance(index, int) and hasattr(dim, "__len__"):
        raise TypeError(
            f"gpuops::gather: the order is (x, index, dim), unlike index_select's, but index is "
            f"{index} and dim is a {type(dim).__name__}"
        )
    if out is None:
        return GATHER(x, index_beside(index, x), dim, batch_dims, mode)
    GATHER.into(x, index_beside(index, x), dim, batch_dims, mode, out)
    return out


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def flat_rows(index: Tensor, length: int, batch_dims: int, mode: str) -> Tensor:
    """Positions among all batches' rows, laid end to end; just past them where none is named."""
    rows = index.long()
    if mode in ("raise", "zero"):
        rows = torch.where(rows < 0, rows + length, rows)
    is_named, batches = (rows >= 0) & (rows < length), math.prod(index.shape[:batch_dims])
    if batch_dims:
        shape = (*index.shape[:batch_dims], *[1] * (index.dim() - batch_dims))
        rows = rows + count_to(batches, index).reshape(shape) * length
    return torch.where(is_named, rows, batches * length).flatten()


def merge_rows(tensor: Tensor, batch_dims: int, start: int, end: int) -> Tensor:
    """Makes one dimension, at `start - batch_dims`, of the batches and dimensions start to end."""
    shape = tensor.shape
    for _ in range(batch_dims):
        tensor = tensor.movedim(0, start - 1)
    rows = math.prod((*shape[:batch_dims], *shape[start:end]))
    return tensor.reshape((*shape[batch_dims:start], rows, *shape[end:]))


def unmerge_rows(merged: Tensor, batch_dims: int, start: int, rows: Sequence[int]) -> Tensor:
    """The reverse, where `rows` has the lengths of the batches and of the other dimensions."""
    axis = start - batch_dims
    tensor = merged.reshape((*merged.shape[:axis], *rows, *merged.shape[axis + 1 :]))
    for _ in range(batch_dims):
        tensor = tensor.movedim(start - 1, 0)
    return tensor.contiguous()


def zero_rows(like: Tensor, axis: int, count: int) -> Tensor:
    return like.new_zeros((*like.shape[:axis], count, *like.shape[axis + 1 :]))


@GATHER.decomposition
def decompose_gather(
    x: Tensor, index: Tensor, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> Tensor:
    dim %= x.dim()
    batch_dims += index.dim() if batch_dims < 0 else 0
    rows, axis = merge_rows(x, batch_dims, dim, dim + 1), dim - batch_dims
    if mode in GIVING_ZEROS:
        rows = torch.cat([rows, zero_rows(rows, axis, 1)], axis)
    picked = rows.index_select(axis, flat_rows(index, x.shape[dim], batch_dims, mode))
    return unmerge_rows(picked, batch_dims, dim, index.shape)


@PADDED_GATHER.composition
def compose_padded_gather(x: Tensor, index: Tensor, padding_index: int) -> Tensor:
    rows = GATHER.overload(x, index, 0, 0, "strict")
    return torch.where((index == padding_index).unsqueeze(-1), rows.detach(), rows)


@GATHER.vmap
def batch_gather(
    x: Operand, index: Operand, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> tuple[Tensor, int]:
    dim %= x.rank
    batch_dims += index.rank if batch_dims < 0 else 0
    if not index.is_batched:
        picked = GATHER.overload(x.batched(batch_dims), index.tensor, dim + 1, batch_dims, mode)
        return picked, batch_dims
    if not x.is_batched:
        return GATHER.overload(x.tensor, index.batched(batch_dims), dim, batch_dims, mode), dim
    return GATHER.overload(x.tensor, index.tensor, dim + 1, batch_dims + 1, mode), 0


def label_indexing(rank: int, index: Size, dim: int, batch_dims: int) -> list[Labels]:
    """Labels for the tensor that is indexed, for the index, and for the slices that it picks."""
    indexed, dim = all_but(dim, rank), dim % rank
    picking = [f"pick {d}" for d in range(len(index))][batch_dims:]
    batches = indexed[: len(index) - len(picking)]
    return [indexed, [*batches, *picking], [*indexed[:dim], *picking, *indexed[dim + 1 :]]]


@GATHER.sharding
def label_gather(x: Size, index: Size, dim: int = 0, batch_dims: int = 0, *_: str) -> Labelling:
    indexed, positions, picked = label_indexing(len(x), index, dim, batch_dims)
    return Labelling(picked, [indexed, positions])
