"""split, concat, vstack, gather and scatter_sum against their peers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import torch_gpuops as gpuops

from .case import Case, Data, Function

# torch.compile takes minutes over more pieces than this.
_MAX_COMPILED_PIECES = 101


def _stored_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def split(make: Callable[[], Tensor], sizes: list[int], dim: int = -1) -> Case:
    x = make()
    shapes = [piece.shape for piece in x.split(sizes, dim)]

    def fused(x: Tensor) -> list[Tensor]:
        pieces = [x.new_empty(shape) for shape in shapes]
        torch.split_with_sizes_copy(x, sizes, dim, out=pieces)
        return pieces

    peers: dict[str, Function] = {
        "split+clone": lambda x: [
            piece.clone(memory_format=torch.contiguous_format) for piece in x.split(sizes, dim)
        ],
        "split_copy": lambda x: torch.split_with_sizes_copy(x, sizes, dim),
    }
    # On a GPU the fused split reads outside a transposed input, and fails to launch on millions of
    # tiny rows.
    has_tiny_rows = math.prod(x.shape[:dim]) > 1 << 23 and x.shape[dim] < 8
    if x.is_cpu or (x.is_contiguous() and not has_tiny_rows):
        peers["split_copy out="] = fused
    return Case(
        lambda: (make(),),
        lambda x: gpuops.split(x, sizes, dim),
        peers,
        _stored_bytes(x) + x.nbytes,
        compiles=len(sizes) <= _MAX_COMPILED_PIECES,
    )


def _join(make: Callable[[], list[Tensor]], ours: Function, peers: dict[str, Function]) -> Case:
    pieces = make()
    moved = sum(_stored_bytes(piece) + piece.nbytes for piece in pieces)
    return Case(lambda: (make(),), ours, peers, moved, compiles=len(pieces) <= _MAX_COMPILED_PIECES)


def concat(make: Callable[[], list[Tensor]], dim: int = -1) -> Case:
    return _join(
        make, lambda pieces: gpuops.concat(pieces, dim), {"cat": lambda p: torch.cat(p, dim)}
    )


def vstack(make: Callable[[], list[Tensor]]) -> Case:
    return _join(make, gpuops.vstack, {"stack": torch.stack, "vstack": torch.vstack})


def gather(data: Data, shape: tuple[int, ...], count: int, dim: int = 0, offset: int = 0) -> Case:
    picked = math.prod(shape) // shape[dim] * data.dtype.itemsize
    sides = [-1 if d == dim else 1 for d in range(len(shape))]
    result_shape = (*shape[:dim], count, *shape[dim + 1 :])
    # A row that is picked twice need be read only once.
    distinct = round(shape[dim] * -math.expm1(-count / shape[dim]))
    x = data(*shape, offset=offset)
    # A table far larger than any cache need not be copied for each set of inputs.
    return Case(
        lambda: (
            x if x.nbytes > 200e6 else data(*shape, offset=offset),
            data.index(shape[dim], count),
        ),
        lambda x, index: gpuops.gather(x, index, dim),
        {
            "index_select": lambda x, index: x.index_select(dim, index),
            "indexing": lambda x, index: x[(slice(None),) * dim + (index,)],
            "gather": lambda x, index: x.gather(dim, index.view(sides).expand(result_shape)),
        },
        picked * (count + distinct) + 8 * count,
    )


def batched_gather(data: Data, batches: int, length: int, width: int, count: int) -> Case:
    rows = torch.arange(batches, device=data.device)[:, None]
    distinct = round(length * -math.expm1(-count / length))
    return Case(
        lambda: (data(batches, length, width), data.index(length, batches, count)),
        lambda x, index: gpuops.gather(x, index, 1, 1),
        {
            "indexing": lambda x, index: x[rows, index],
            "gather": lambda x, index: x.gather(1, index[..., None].expand(-1, -1, width)),
        },
        batches * (width * data.dtype.itemsize * (count + distinct) + 8 * count),
    )


def scatter_sum(data: Data, count: int, width: int, size: int, pattern: str = "uniform") -> Case:
    def index_add(src: Tensor, index: Tensor) -> Tensor:
        return src.new_zeros(size, width).index_add_(0, index, src)

    peers: dict[str, Function] = {"index_add_": index_add}
    others: dict[str, Function] = {
        "index_put_": lambda src, index: src.new_zeros(size, width).index_put_((index,), src, True),
        "embedding": lambda src, index: torch.ops.aten.embedding_dense_backward(
            src, index, size, -1, False
        ),
    }
    # index_put_ walks a row's duplicates one by one: seconds, where the others take milliseconds.
    if count * {"uniform": 1 / size, "skewed": 0.1, "hot": 0.5}[pattern] > 20_000:
        del others["index_put_"]
    return Case(
        lambda: (data(count, width), data.index(size, count, pattern=pattern)),
        lambda src, index: gpuops.scatter_sum(src, index, size),
        peers | others,
        (count + size) * width * data.dtype.itemsize + 8 * count,
        lambda src, index: index_add(src.double(), index),
    )
