"""sort_index."""

import torch
from torch import Tensor

from .._core import tracing
from .._core.arguments import Index, Mode, as_index, size_in
from .._core.batching import Operand
from .._core.operator import Operator
from .index import GIVING_ZEROS, count_to, flat_rows

SORT_INDEX = Operator("sort_index", lambda t: (torch.randint(9, (96,)), 9))


def sort_index(index: Index, size: int | Tensor, mode: Mode = "raise") -> tuple[Tensor, Tensor]:
    """A stable sort of the flattened ``index`` into ``size`` groups: ``(order, offsets)``.

    ``order`` lists the positions group by group, and ``offsets`` holds where each group ends. Modes
    are gather's, and a position that the mode would turn into zeros comes after the last offset.
    """
    index = as_index(index)
    if isinstance(size, Tensor):
        if torch.jit.is_tracing():
            return tracing.sort_index(index, size, mode)
        size = size_in("sort_index", "size", size)
    return SORT_INDEX(index, size, mode)


@SORT_INDEX.decomposition
def decompose_sort_index(index: Tensor, size: int, mode: str = "raise") -> tuple[Tensor, Tensor]:
    groups, count = flat_rows(index, size, 0, mode), index.numel()
    # ONNX has no stable sort, so the keys are made to differ.
    order = (groups * count + count_to(count, index)).sort().indices
    counts = groups.new_zeros(size + int(mode in GIVING_ZEROS))
    counts = counts.scatter_add(0, groups, torch.ones_like(groups)).narrow(0, 0, size)
    return order.to(index.dtype), counts.cumsum(0).to(index.dtype)


@SORT_INDEX.vmap
def batch_sort_index(
    index: Operand, size: int, mode: str = "raise"
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    """Each sample gets its own groups, and one more for the positions that name none."""
    batch, count, dtype = index.batch, index.shape.numel(), index.dtype
    groups = flat_rows(index.tensor, size, 0, mode).view(batch, count)
    samples = count_to(batch, groups).unsqueeze(1)
    keys = groups + samples * (size + 1)
    keys = keys if mode in GIVING_ZEROS else keys.masked_fill(groups == size, -1)
    order, ends = SORT_INDEX.overload(keys, batch * (size + 1), "strict")
    order, ends = order.view(batch, count), ends.view(batch, size + 1)[:, :size]
    return ((order - samples * count).to(dtype), (ends - samples * count).to(dtype)), (0, 0)
