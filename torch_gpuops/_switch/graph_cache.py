"""Keeps what was sorted from an edge_index, for as long as that tensor lives and is unchanged."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core.torch_compat import count_writes, is_inside_torch_func

_Sorted = TypeVar("_Sorted")
# An edge_index has one place for each kind of layer, so what is kept stays bounded.
_kept: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _may_be_kept(tensors: tuple[Tensor, ...]) -> bool:
    if torch.compiler.is_compiling() or is_inside_torch_func():
        return False
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not any(each.is_inference() for each in tensors)  # their writes are not counted


def sorted_once(
    kind: str, tensors: tuple[Tensor, ...], options: Hashable, sort: Callable[[], _Sorted]
) -> _Sorted:
    """`sort` depends only on `tensors` and `options`. Its result must not refer to the tensors."""
    if not _may_be_kept(tensors):
        return sort()
    stamp = (
        options,
        [(count_writes(each), each.data_ptr(), each.shape, each.stride()) for each in tensors],
        # Backward cannot use inference tensors, and another stream might not wait for the sort.
        torch.is_inference_mode_enabled(),
        None if tensors[0].is_cpu else torch.accelerator.current_stream(tensors[0].device),
    )
    places: dict[str, Any] = _kept.setdefault(tensors[0], {})
    old_stamp, sources, result = places.get(kind, (None, (), None))
    if old_stamp != stamp or any(
        old() is not new for old, new in zip(sources, tensors, strict=True)
    ):
        result = sort()
        places[kind] = stamp, [weakref.ref(each) for each in tensors], result
    return result
