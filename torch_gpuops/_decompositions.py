"""The operators in ATen alone, for exported programs that must run without this package.

Every shape follows from the inputs' shapes, and only operators that ONNX has are used. An index or
an offset that is an error becomes a position past the end, which every runtime refuses.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

_GIVING_ZEROS = ("zero", "pad")


def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    is_rest = [isinstance(size, int) and size == -1 for size in sizes]
    rest = x.shape[dim] - sum(sizes) - 1
    lengths = [rest if takes else size for size, takes in zip(sizes, is_rest, strict=True)]
    layout = suggest_memory_format(x)
    return [piece.clone(memory_format=layout) for piece in x.split_with_sizes(lengths, dim)]


def split_equal(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    return split(x, [x.shape[dim] // count] * count, dim)


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    rank = max(tensor.dim() for tensor in tensors)
    kept = [tensor for tensor in tensors if tensor.dim() == rank]
    if len(kept) == len(tensors):
        return torch.cat(kept, dim)
    # The others are empty vectors. ONNX cannot skip them, and only their dtypes count.
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.cat([tensor.to(dtype) for tensor in kept], dim).contiguous()


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [tensor.reshape(1, tensor.numel()) if tensor.dim() < 2 else tensor for tensor in tensors]
    )


def _count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def _flat_rows(index: Tensor, length: int, batch_dims: int, mode: str) -> Tensor:
    """Positions among all batches' rows, laid end to end; just past them where none is named."""
    rows = index.long()
    if mode in ("raise", "zero"):
        rows = torch.where(rows < 0, rows + length, rows)
    is_named, batches = (rows >= 0) & (rows < length), math.prod(index.shape[:batch_dims])
    if batch_dims:
        shape = (*index.shape[:batch_dims], *[1] * (index.dim() - batch_dims))
        rows = rows + _count_to(batches, index).reshape(shape) * length
    return torch.where(is_named, rows, batches * length).flatten()


def _merge_rows(tensor: Tensor, batch_dims: int, start: int, end: int) -> Tensor:
    """Makes one dimension, at `start - batch_dims`, of the batches and dimensions start to end."""
    shape = tensor.shape
    for _ in range(batch_dims):
        tensor = tensor.movedim(0, start - 1)
    rows = math.prod((*shape[:batch_dims], *shape[start:end]))
    return tensor.reshape((*shape[batch_dims:start], rows, *shape[end:]))


def _unmerge_rows(merged: Tensor, batch_dims: int, start: int, rows: Sequence[int]) -> Tensor:
    """The reverse, where `rows` has the lengths of the batches and of the other dimensions."""
    axis = start - batch_dims
    tensor = merged.reshape((*merged.shape[:axis], *rows, *merged.shape[axis + 1 :]))
    for _ in range(batch_dims):
        tensor = tensor.movedim(start - 1, 0)
    return tensor.contiguous()


def _zero_rows(like: Tensor, axis: int, count: int) -> Tensor:
    return like.new_zeros((*like.shape[:axis], count, *like.shape[axis + 1 :]))


def gather(
    x: Tensor, index: Tensor, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> Tensor:
    dim %= x.dim()
    batch_dims += index.dim() if batch_dims < 0 else 0
    rows, axis = _merge_rows(x, batch_dims, dim, dim + 1), dim - batch_dims
    if mode in _GIVING_ZEROS:
        rows = torch.cat([rows, _zero_rows(rows, axis, 1)], axis)
    picked = rows.index_select(axis, _flat_rows(index, x.shape[dim], batch_dims, mode))
    return _unmerge_rows(picked, batch_dims, dim, index.shape)


def scatter_sum(
    src: Tensor, index: Tensor, size: int, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> Tensor:
    batch_dims += index.dim() if batch_dims < 0 else 0
    picking = index.dim() - batch_dims
    dim %= src.dim() - picking + 1
    terms, axis = _merge_rows(src, batch_dims, dim, dim + picking), dim - batch_dims
    if src.dtype in (torch.float16, torch.bfloat16):
        terms = terms.float()
    rows = (*index.shape[:batch_dims], size)
    places = _flat_rows(index, size, batch_dims, mode)
    places = places.reshape((index.numel(), *[1] * (terms.dim() - axis - 1))).expand(terms.shape)
    # Not index_add, which ONNX spells as a ScatterND whose repeated rows may race.
    sums = _zero_rows(terms, axis, math.prod(rows) + int(mode in _GIVING_ZEROS))
    sums = sums.scatter_add(axis, places, terms).narrow(axis, 0, math.prod(rows))
    return _unmerge_rows(sums.to(src.dtype), batch_dims, dim, rows)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    # ONNX Runtime gets a transposed matrix times a vector wrong, so vectors become matrices.
    left = a.unsqueeze(0) if a.dim() == 1 else a.transpose(-2, -1) if transpose_a else a
    right = b.unsqueeze(1) if b.dim() == 1 else b.transpose(-2, -1) if transpose_b else b
    product = (left @ right).squeeze(-2) if a.dim() == 1 else left @ right
    product = product.squeeze(-1) if b.dim() == 1 else product
    return (product if bias is None else product + bias).contiguous()


class _Bands:
    """Groups cut into bands a little taller than the mean group, for one batched product.

    Whatever the offsets are, twice as many bands as groups are enough.
    """

    def __init__(self, offsets: Tensor, rows: int) -> None:
        groups = offsets.shape[0]
        self._count, self._height = 2 * groups, rows // torch.sym_max(groups, 1) + 1
        edges = torch.cat([offsets.new_zeros(1), offsets]).long()
        is_valid = (edges[:-1] <= edges[1:]) & (edges[1:] <= rows)
        ends = edges.index_select(0, torch.where(is_valid, _count_to(groups, edges), groups) + 1)
        lengths = ends - edges[:-1]
        bands = (lengths + (self._height - 1)) // self._height
        band_ends = bands.cumsum(0)
        # Past the last group for a spare band.
        self.group = (_count_to(self._count, edges).unsqueeze(1) >= band_ends).sum(1)

        row = _count_to(rows, edges)
        row_group = (row.unsqueeze(1) >= ends).sum(1)
        shifts = (band_ends - bands) * self._height - edges[:-1]
        places = row + gather(shifts, row_group, mode="pad")
        self._places = torch.where(row_group < groups, places, -1)

    def cut(self, rows: Tensor) -> Tensor:
        placed = scatter_sum(rows, self._places, self._count * self._height, mode="pad")
        return placed.reshape(self._count, self._height, rows.shape[1])

    def join(self, bands: Tensor) -> Tensor:
        return gather(bands.flatten(0, 1), self._places, mode="pad")


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    bias: Tensor | None = None,
    transpose_weight: bool = False,
    mode: str = "raise",
) -> Tensor:
    rows = x if index is None else gather(x, index, mode=mode)
    bands = _Bands(offsets, rows.shape[0])
    biases = None if bias is None else gather(bias, bands.group, mode="pad").unsqueeze(1)
    weights = gather(weight, bands.group, mode="pad")
    return bands.join(matmul(bands.cut(rows), weights, biases, transpose_b=transpose_weight))


def _grouped_outer(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    transpose: bool = False,
    mode: str = "raise",
) -> Tensor:
    bands = _Bands(offsets, y.shape[0])
    left, right = bands.cut(x if index is None else gather(x, index, mode=mode)), bands.cut(y)
    if transpose:
        left, right = right, left
    products = matmul(left, right, transpose_a=True)
    return scatter_sum(products, bands.group, offsets.shape[0], mode="pad")


def decomposition_table() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """A new table that turns every operator of this package into ATen's.

    After ``program.run_decompositions(decomposition_table())``, an exported program runs without
    this package, and ``torch.onnx.export`` takes it.
    """
    rules: list[Callable[..., object]] = [split, split_equal, concat, vstack, gather, scatter_sum]
    rules += [matmul, grouped_matmul, _grouped_outer]
    return {getattr(torch.ops.gpuops, rule.__name__).default: rule for rule in rules}
