"""split, split_equal, concat and vstack."""

import functools
from collections.abc import Sequence

import torch
from torch import Size, Tensor

from .._core import torch_compat, tracing
from .._core.arguments import not_a_tensor, size_in
from .._core.batching import Operand
from .._core.labels import Labelling, all_but
from .._core.operator import Operator

SPLIT = Operator("split", lambda t: (t(96, 64), [3, -1], 1))
SPLIT_EQUAL = Operator("split_equal", lambda t: (t(96, 64), 4))
CONCAT = Operator("concat", lambda t: ([t(96, 64), t(96, 5)], 1))
VSTACK = Operator("vstack", lambda t: ([t(96, 64), t(64)],))

_MAX_PIECES = 1 << 20


def _sizes_of_pieces(x: Tensor, size: int, dim: int) -> list[int]:
    if not isinstance(x, Tensor):
        raise not_a_tensor("split", "x", x)
    if x.is_nested or not -x.dim() <= dim < x.dim():
        return [size]  # the operator says what is wrong
    length = x.shape[dim]
    if isinstance(length, Tensor):  # under torch.jit.trace
        length = int(length)
    if size < 0 or (size == 0 and length != 0):
        raise RuntimeError(
            f"gpuops::split: a piece size must be positive, but is {size} "
            f"for dim {dim} of shape {list(x.shape)}"
        )
    full_pieces = (length - 1) // size if length else 0
    if full_pieces >= _MAX_PIECES:
        raise RuntimeError(
            f"gpuops::split: one call makes 1 to {_MAX_PIECES} pieces, not {full_pieces + 1}"
        )
    return [size] * full_pieces + [length - size * full_pieces]


def split(
    x: Tensor,
    sizes: int | Sequence[int] | Tensor,
    dim: int = 0,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Copies ``x`` into pieces along ``dim``. Unlike ``torch.split``, each piece owns its memory.

    ``sizes`` lists the lengths, one of which may be -1 for the rest. An int is the length of every
    piece but the last, which may be shorter.
    """
    if torch.jit.is_tracing() and out is None:
        return tuple(tracing.split(x, sizes, dim))
    if isinstance(sizes, Tensor):
        sizes = sizes.tolist() if sizes.dim() else size_in("split", "a piece size", sizes)
    if isinstance(sizes, (int, torch.SymInt)):
        sizes = _sizes_of_pieces(x, sizes, dim)
    if out is None:
        return tuple(SPLIT(x, sizes, dim))
    SPLIT.into(x, sizes, dim, out)
    return tuple(out)


@SPLIT.decomposition
def decompose_split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    is_rest = [isinstance(size, int) and size == -1 for size in sizes]
    rest = x.shape[dim] - sum(sizes) - 1
    lengths = [rest if takes else size for size, takes in zip(sizes, is_rest, strict=True)]
    layout = torch_compat.suggest_memory_format(x)
    return [piece.clone(memory_format=layout) for piece in x.split_with_sizes(lengths, dim)]


@SPLIT.vmap
def batch_split(x: Operand, sizes: list[int], dim: int = 0) -> tuple[list[Tensor], int]:
    return SPLIT.overload(x.tensor, sizes, dim % x.rank + 1), 0


@SPLIT.sharding
def label_split(x: Size, sizes: Sequence[int], dim: int = 0) -> Labelling:
    return Labelling(all_but(dim, len(x)), [all_but(dim, len(x))], pieces=len(sizes))


def split_equal(
    x: Tensor, count: int, dim: int = 0, *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Copies ``x`` into ``count`` equal pieces along ``dim``, whose length must divide."""
    if out is None:
        return tuple(SPLIT_EQUAL(x, count, dim))
    SPLIT_EQUAL.into(x, count, dim, out)
    return tuple(out)


@SPLIT_EQUAL.decomposition
def decompose_split_equal(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    return decompose_split(x, [x.shape[dim] // count] * count, dim)


@SPLIT_EQUAL.vmap
def batch_split_equal(x: Operand, count: int, dim: int = 0) -> tuple[list[Tensor], int]:
    return SPLIT_EQUAL.overload(x.tensor, count, dim % x.rank + 1), 0


@SPLIT_EQUAL.sharding
def label_split_equal(x: Size, count: int, dim: int = 0) -> Labelling:
    return Labelling(all_but(dim, len(x)), [all_but(dim, len(x))], pieces=count)


def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins ``tensors`` along ``dim``, as ``torch.cat`` does."""
    if out is None:
        return CONCAT(tensors, dim)
    CONCAT.into(tensors, dim, out)
    return out


@CONCAT.decomposition
def decompose_concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    rank = max(tensor.dim() for tensor in tensors)
    kept = [tensor for tensor in tensors if tensor.dim() == rank]
    if len(kept) == len(tensors):
        return torch.cat(kept, dim)
    # The others are empty vectors. ONNX cannot skip them, and only their dtypes count.
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.cat([tensor.to(dtype) for tensor in kept], dim).contiguous()


@CONCAT.vmap
def batch_concat(tensors: list[Operand], dim: int = 0) -> tuple[Tensor, int]:
    rank = max(each.rank for each in tensors)
    # A vector among larger tensors is an empty one. It is skipped, but its dtype counts.
    pieces = [each.batched() if each.rank == rank else each.tensor.flatten() for each in tensors]
    return CONCAT.overload(pieces, dim % rank + 1), 0


@CONCAT.sharding
def label_concat(tensors: list[Size], dim: int = 0) -> Labelling:
    labels = all_but(dim, max(map(len, tensors)))
    return Labelling(labels, [labels if len(each) == len(labels) else [] for each in tensors])


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Stacks ``tensors`` as rows, as ``torch.vstack`` does."""
    if out is None:
        return VSTACK(tensors)
    VSTACK.into(tensors, out)
    return out


@VSTACK.decomposition
def decompose_vstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [tensor.reshape(1, tensor.numel()) if tensor.dim() < 2 else tensor for tensor in tensors]
    )


@VSTACK.vmap
def batch_vstack(tensors: list[Operand]) -> tuple[Tensor, int]:
    pieces = [each.batched()[(slice(None), *[None] * (2 - each.rank))] for each in tensors]
    return CONCAT.overload(pieces, 1), 0


@VSTACK.sharding
def label_vstack(tensors: list[Size]) -> Labelling:
    labels = all_but(0, max(2, *map(len, tensors)))
    if not all(tensors):  # a scalar has no dimension to shard
        labels = [None, None]
    return Labelling(labels, [labels[len(labels) - len(each) :] for each in tensors])


# is_grads_batched and vectorize=True use an older vmap, whose fallback loop takes no lists.
for _each in (SPLIT, SPLIT_EQUAL, CONCAT, VSTACK):
    _each.decompose_at("Batched")
