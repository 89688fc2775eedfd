"""Arguments as users write them, in the form that the operators take."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_compat import hinted

if TYPE_CHECKING:
    import numpy

Index: TypeAlias = "Tensor | numpy.ndarray[Any, Any] | Sequence[Any] | int"
Mode: TypeAlias = Literal["raise", "strict", "zero", "pad"]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
IDS = (torch.int32, torch.int64)

_WIDENED = {
    **dict.fromkeys([torch.int8, torch.uint8, torch.int16, torch.uint16], torch.int32),
    **dict.fromkeys([torch.uint32, torch.uint64], torch.int64),
}


def not_a_tensor(op: str, name: str, value: object) -> TypeError:
    return TypeError(
        f"gpuops::{op}: the first argument, {name}, must be a tensor, not {type(value).__name__}"
    )


def index_beside(index: Index, values: Tensor) -> Tensor:
    if not isinstance(index, Tensor) or index.dtype in _WIDENED:
        index = as_index(index, values.device)
    return index.to(values.device) if index.is_cpu and not values.is_cpu else index


def as_index(index: Index, device: torch.device | None = None) -> Tensor:
    """An int32 or int64 tensor. The operator refuses anything else."""
    if not isinstance(index, Tensor):
        index = _tensor_of(index, device)
    if index.dtype in _WIDENED:
        wide = index.to(_WIDENED[index.dtype])
        # Past 2^63, an index must stay out of range, and not come to count from the end.
        index = wide.masked_fill(wide < 0, 2**63 - 1) if index.dtype == torch.uint64 else wide
    return index


def _plain_array(index: Any) -> Any:
    """A copy in the machine's byte order. Tensors cannot share every array, nor take each dtype."""
    if is_dynamo_compiling():
        return index.copy()
    array = index.__array__()
    return array.astype(array.dtype.str[1:])


def _python_numbers(index: Any) -> Any:
    """torch.tensor does not take NumPy's unsigned scalars, or its arrays of every dtype."""
    if isinstance(index, (list, tuple)):
        return [_python_numbers(each) for each in index]
    if hasattr(index, "tolist"):
        return _python_numbers(index.tolist())
    return min(index, 2**63 - 1) if type(index) is int else index  # which is out of range too


def _tensor_of(index: Any, device: torch.device | None) -> Tensor:
    if not isinstance(index, (int, list, tuple)) and hasattr(index, "__array__"):
        tensor = torch.as_tensor(_plain_array(index), device="cpu")
    elif torch.jit.is_tracing() and isinstance(index, (list, tuple)) and index:
        # Lengths are tensors there, and torch.tensor would record their present values.
        items = [
            each.to(device) if isinstance(each, Tensor) else _tensor_of(each, device)
            for each in index
        ]
        tensor = torch.stack(items)
    else:
        try:
            # Unlike as_tensor, this keeps symbolic ints symbolic.
            tensor = torch.tensor(index, device=device)
        except (TypeError, ValueError, RuntimeError):
            tensor = torch.tensor(_python_numbers(index), device=device)
    return tensor.long() if tensor.numel() == 0 else tensor  # an empty list has no dtype


def size_in(op: str, name: str, size: Tensor) -> Any:
    """The int that a tensor holds, which is symbolic in a compiled graph."""
    if size.numel() != 1 or size.is_floating_point() or size.is_complex():
        raise TypeError(
            f"gpuops::{op}: {name} must be an int, or a tensor that holds one, but is a "
            f"{str(size.dtype).removeprefix('torch.')} tensor of shape {list(size.shape)}"
        )
    return size.item()


def checked_count(op: str, name: str, count: Any) -> Any:
    """A number of rows for kernels that count in 32 bits, as an int. A tensor may hold it."""
    if torch.jit.is_tracing() and isinstance(count, Tensor):
        return count
    if isinstance(count, Tensor):
        count = size_in(op, name, count)
    if isinstance(count, torch.SymInt):
        return count
    if not isinstance(count, int):
        if not hasattr(count, "__index__"):
            raise TypeError(f"gpuops::{op}: {name} must be an int, not {type(count).__name__}")
        count = operator.index(count)
    if not 0 <= hinted(count) < 2**31:
        raise RuntimeError(f"gpuops::{op}: {name} must be 0 or more and under 2^31, not {count}")
    return count


def trains(*operands: object) -> bool:
    """Whether a call on them needs a gradient. What is no tensor, such as torch.fx's stand-in for a
    weight, has none."""
    return torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in operands
    )
