"""scatter_sum."""

import math

import torch
from torch import Size, Tensor

from .._core import tracing
from .._core.arguments import Index, Mode, index_beside, not_a_tensor, size_in
from .._core.batching import Operand
from .._core.labels import Labelling
from .._core.operator import Operator
from .index import GIVING_ZEROS, flat_rows, label_indexing, merge_rows, unmerge_rows, zero_rows

SCATTER_SUM = Operator("scatter_sum", lambda t: (t(96, 64), torch.randint(96, (96,)), 96))


def scatter_sum(
    src: Tensor,
    index: Index,
    size: int | Tensor,
    dim: int = 0,
    batch_dims: int = 0,
    mode: Mode = "raise",
) -> Tensor:
    """Sums slices of ``src`` into a result of length ``size`` at ``dim``: the adjoint of gather.

    Every run gives the same bits. Half types are summed in float32 or finer, and rounded once.
    """
    if not isinstance(src, Tensor):
        raise not_a_tensor("scatter_sum", "src", src)
    index = index_beside(index, src)
    if isinstance(size, Tensor):
        if torch.jit.is_tracing():
            return tracing.scatter_sum(src, index, size, dim, batch_dims, mode)
        size = size_in("scatter_sum", "size", size)
    return SCATTER_SUM(src, index, size, dim, batch_dims, mode)


@SCATTER_SUM.decomposition
def decompose_scatter_sum(
    src: Tensor, index: Tensor, size: int, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> Tensor:
    batch_dims += index.dim() if batch_dims < 0 else 0
    picking = index.dim() - batch_dims
    dim %= src.dim() - picking + 1
    terms, axis = merge_rows(src, batch_dims, dim, dim + picking), dim - batch_dims
    if src.dtype in (torch.float16, torch.bfloat16):
        terms = terms.float()
    rows = (*index.shape[:batch_dims], size)
    places = flat_rows(index, size, batch_dims, mode)
    places = places.reshape((index.numel(), *[1] * (terms.dim() - axis - 1))).expand(terms.shape)
    # Not index_add, which ONNX spells as a ScatterND whose repeated rows may race.
    sums = zero_rows(terms, axis, math.prod(rows) + int(mode in GIVING_ZEROS))
    sums = sums.scatter_add(axis, places, terms).narrow(axis, 0, math.prod(rows))
    return unmerge_rows(sums.to(src.dtype), batch_dims, dim, rows)


@SCATTER_SUM.vmap
def batch_scatter_sum(
    src: Operand,
    index: Operand,
    size: int,
    dim: int = 0,
    batch_dims: int = 0,
    mode: str = "raise",
) -> tuple[Tensor, int]:
    batch_dims += index.rank if batch_dims < 0 else 0
    dim %= src.rank - (index.rank - batch_dims) + 1
    position = 0 if index.is_batched else batch_dims
    sums = SCATTER_SUM.overload(
        src.batched(position), index.tensor, size, dim + 1, batch_dims + index.is_batched, mode
    )
    return sums, position


@SCATTER_SUM.sharding
def label_scatter_sum(
    src: Size, index: Size, size: int, dim: int = 0, batch_dims: int = 0, *_: str
) -> Labelling:
    rank = len(src) - len(index[batch_dims:]) + 1
    indexed, positions, picked = label_indexing(rank, index, dim, batch_dims)
    return Labelling(indexed, [picked, positions])
