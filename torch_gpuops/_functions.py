"""The typed Python face of the operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _entry, _loader, _tracing
from ._arguments import Index, Mode, index_beside, not_a_tensor, size_in

_loader.load()
_entry.install()
_ops = torch.ops.gpuops

_MOST_PIECES = 1 << 20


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
    if full_pieces >= _MOST_PIECES:
        raise RuntimeError(
            f"gpuops::split: one call makes 1 to {_MOST_PIECES} pieces, not {full_pieces + 1}"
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
        return tuple(_tracing.split(x, sizes, dim))
    if isinstance(sizes, Tensor):
        sizes = sizes.tolist() if sizes.dim() else size_in("split", "a piece size", sizes)
    if isinstance(sizes, (int, torch.SymInt)):
        sizes = _sizes_of_pieces(x, sizes, dim)
    if out is None:
        return tuple(_ops.split.default(x, sizes, dim))
    _ops._split_out.default(x, sizes, dim, out)
    return tuple(out)


def split_equal(
    x: Tensor, count: int, dim: int = 0, *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Copies ``x`` into ``count`` equal pieces along ``dim``, whose length must divide."""
    if out is None:
        return tuple(_ops.split_equal.default(x, count, dim))
    _ops._split_equal_out.default(x, count, dim, out)
    return tuple(out)


def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins ``tensors`` along ``dim``, as ``torch.cat`` does."""
    if out is None:
        return _ops.concat.default(tensors, dim)
    _ops._concat_out.default(tensors, dim, out)
    return out


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Stacks ``tensors`` as rows, as ``torch.vstack`` does."""
    if out is None:
        return _ops.vstack.default(tensors)
    _ops._vstack_out.default(tensors, out)
    return out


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
        return _ops.gather.default(x, index_beside(index, x), dim, batch_dims, mode)
    _ops._gather_out.default(x, index_beside(index, x), dim, batch_dims, mode, out)
    return out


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
            return _tracing.scatter_sum(src, index, size, dim, batch_dims, mode)
        size = size_in("scatter_sum", "size", size)
    return _ops.scatter_sum.default(src, index, size, dim, batch_dims, mode)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """``a @ b + bias``, where each flag swaps the last two dimensions of its operand first.

    Ranks and batches follow ``torch.matmul``, and ``bias`` broadcasts to the result.
    """
    if out is None:
        return _ops.matmul.default(a, b, bias, transpose_a, transpose_b)
    _ops._matmul_out.default(a, b, bias, transpose_a, transpose_b, out)
    return out


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Index,
    index: "Index | None" = None,
    bias: Tensor | None = None,
    transpose_weight: bool = False,
    mode: Mode = "raise",
) -> Tensor:
    """Multiplies each group of rows by its own weight, without storing the gathered rows.

    ``offsets`` holds where each group ends, so a CSR ``ptr`` is passed as ``ptr[1:]``.
    With ``rows = gather(x, index, mode=mode)``, or ``x`` itself if there is no index, result rows
    ``offsets[g - 1]:offsets[g]`` are those rows ``@ weight[g] + bias[g]``. ``weight`` is [G, K, N],
    or [G, N, K] if flagged. Rows past the last offset are zeros.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("grouped_matmul", "x", x)
    ends, picks = index_beside(offsets, x), None if index is None else index_beside(index, x)
    return _ops.grouped_matmul.default(x, weight, ends, picks, bias, transpose_weight, mode)
