"""Calls under torch.jit.trace, where a length is a tensor.

The tracer would record a size that is passed to an operator as a constant. It keeps a scripted
function whole, so these read their sizes on every run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import index_beside


@torch.jit.script_if_tracing
def _split_by_sizes(x: Tensor, sizes: Tensor, dim: int) -> list[Tensor]:
    lengths: list[int] = sizes.tolist()
    return torch.ops.gpuops.split(x, lengths, dim)


@torch.jit.script_if_tracing
def _split_by_size(x: Tensor, size: Tensor, dim: int) -> list[Tensor]:
    return torch.ops.gpuops.split(x, [view.size(dim) for view in x.split(int(size), dim)], dim)


def split(x: Tensor, sizes: "int | Tensor | Sequence[int]", dim: int) -> list[Tensor]:
    held = index_beside(sizes, torch.empty(0, device="cpu")).long()
    return (_split_by_sizes if held.dim() else _split_by_size)(x, held, dim)


@torch.jit.script_if_tracing
def scatter_sum(
    src: Tensor, index: Tensor, size: Tensor, dim: int, batch_dims: int, mode: str
) -> Tensor:
    return torch.ops.gpuops.scatter_sum(src, index, int(size), dim, batch_dims, mode)


@torch.jit.script_if_tracing
def sort_index(index: Tensor, size: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    return torch.ops.gpuops.sort_index(index, int(size), mode)
