"""Whether a call that was written for PyTorch is one that we match exactly, and make faster.

docs/performance has the figures behind these rules.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.arguments import FLOATS, HALVES
from .._core.loader import devices_with_kernels
from .._core.torch_compat import (
    constant_when_compiled,
    cpu_has_instructions_for,
    hinted,
    is_any_autocast_enabled,
    read_environment,
    traced_size,
)

_DEVICES = devices_with_kernels()
_IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_EMULATED_ON_CPU = tuple(each for each in HALVES if _IS_X86 and not cpu_has_instructions_for(each))

# In multiplications. Below these, the host's time decides, or there are too few tiles to gain.
_LARGE_PRODUCT = 2**30
# Splitting float32 values takes the host longer, and takes a pass over each operand. So shorter
# sides need a larger product, and backward doubles the size: (shortest side, multiplications).
_FLOAT32_WINS = (384, 2**30), (128, 2**32)
# With TF32, cuBLAS is faster on an expert's product from this size, which hides the host's loop.
_LARGE_TF32_EXPERT = 2**29
# Shorter sides do not repay splitting float32 values, and may be attention, which Inductor fuses.
_MIN_BATCHED_SIDE = 512
# With more rows, MKL's float32 kernels are up to a fifth faster than ours on Intel's processors.
_MAX_CPU_ROWS, _MIN_CPU_WEIGHT = 16, 2**16
# In gathered values.
_LARGE_LOOKUP, _LARGE_EXPERT_LOOKUP = 2**17, 2**25
# Storing gathered rows is cheaper once each is multiplied by so many columns.
_WIDE_EXPERT = 4096
# Up to here, a GPU is done with PyTorch's bags before the host is done with ours.
_LARGE_GPU_BAGS = 2**25
# Up to here the host decides, and PyG's three launches take it less time than our sort does.
_LARGE_GPU_MESSAGES = 2**21
# From here, a block for each row takes longer than our Python does.
_MANY_GPU_ROWS = 2**16
# Up to here, Inductor's atomic additions take less than our launches do.
_LARGE_GPU_SCATTER = 2**24
# A gather or a scatter alone gains less than the two fused, and repays our Python only from here.
_LARGE_CPU_SCATTER = 2**19
# MKL sums narrower rows faster.
_MIN_CPU_SUM_WIDTH = 32
_MAX_DECODED_ROWS = 8
_MIN_SPARSE_WIDTH = 16
# Narrower rows do not repay a sort.
_MIN_MESSAGE_WIDTH = 8
# PyG's softmax takes some twenty operators with its backward, as long as rows of these widths do.
_CPU_WIDTH_OF_SOFTMAX, _GPU_WIDTH_OF_SOFTMAX = 32, 128

_PLAIN_TYPES = Tensor, torch.nn.Parameter
_Fact = TypeVar("_Fact")


def _once_per_device(ask: Callable[[torch.device], _Fact]) -> Callable[[torch.device], _Fact]:
    """Asking torch takes microseconds. Dynamo would warn of the cache."""
    cached = functools.cache(ask)
    return lambda device: ask(device) if is_dynamo_compiling() else cached(device)


@_once_per_device
def has_kernels(device: torch.device) -> bool:
    return device.type in _DEVICES


@_once_per_device
def _generation(device: torch.device) -> int:
    """The major number of a card's capability, or 0 if our CUDA kernels do not run there."""
    is_ours = device.type == "cuda" and "cuda" in _DEVICES
    return torch.cuda.get_device_capability(device)[0] if is_ours else 0


def is_plain(tensor: Any, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> bool:
    """A strided tensor of no subclass, on the device of `beside`, or else on one of ours."""
    return (
        type(tensor) in _PLAIN_TYPES
        and (tensor.dtype in dtypes and tensor.layout == torch.strided and not tensor.is_nested)
        and (has_kernels(tensor.device) if beside is None else tensor.device == beside.device)
    )


def dtype_in_product(tensor: Tensor) -> torch.dtype:
    """What autocast makes of it."""
    if not is_any_autocast_enabled() or tensor.dtype not in FLOATS[:3]:
        return tensor.dtype
    kind = tensor.device.type
    is_cast = kind in _DEVICES and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def _multiplier() -> str | None:
    """Checked here too, or a misspelt "invariant" would leave products to PyTorch unnoticed."""
    name = read_environment("GPUOPS_MATMUL")
    if name and name not in ("auto", "native", "invariant", "torch"):
        raise ValueError(
            f"gpuops: GPUOPS_MATMUL must be 'auto', 'native', 'invariant' or 'torch', not '{name}'"
        )
    return name


def is_native() -> bool:
    return _multiplier() in ("native", "invariant")


def is_invariant() -> bool:
    """Then no size may decide who multiplies, or in which dtype."""
    return _multiplier() == "invariant"


@constant_when_compiled
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _is_hopper(device: torch.device) -> bool:
    return _generation(device) == 9


def wins_decoding(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A few rows against an [N, K] weight. The host's time decides, and the checks count in it."""
    return (
        (x.is_cuda and not torch.is_grad_enabled())
        and (x.dtype is weight.dtype and x.dtype in HALVES and weight.dim() == 2)
        and x.numel() <= _MAX_DECODED_ROWS * weight.shape[1]
        and (_is_hopper(x.device) and not is_any_autocast_enabled())
        and (type(weight) is torch.nn.Parameter and weight.layout == x.layout == torch.strided)
        and (not x.is_nested and (bias is None or is_plain(bias, (x.dtype,), x)))
    )


def is_plainly_no_win(x: Tensor, weight: Tensor, transposed: bool) -> bool:
    """The usual products that stay with PyTorch. Each call of a function shows in a step that is
    bound by the host, so this is asked before anything else."""
    if type(x) is not Tensor or weight.dim() != 2:
        return False
    (n, k), values = weight.shape if transposed else weight.shape[::-1], x.numel()
    if is_compiled := is_dynamo_compiling():
        n, k, values = hinted(n), hinted(k), hinted(values)
    products, is_float32 = values * n, x.dtype is torch.float32 and not is_any_autocast_enabled()
    setting = _multiplier()
    if x.is_cpu:
        is_small, is_level = products < _MIN_CPU_WEIGHT, is_float32 and values > _MAX_CPU_ROWS * k
    elif values <= _MAX_DECODED_ROWS * k and not (
        is_compiled or torch.is_grad_enabled() or is_any_autocast_enabled()
    ):
        return False
    else:
        (long_side, _), (_, larger_product) = _FLOAT32_WINS
        is_small = products < _LARGE_PRODUCT
        if is_float32:
            is_level = min(n, k) < long_side and products < larger_product
        else:
            is_level = x.dtype is not torch.float32 and n % 8 == k % 8 == 0
    return setting != "invariant" and (is_small or (is_level and setting != "native"))


def wins_product(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int],
    *,
    transposed: bool,
    trains: bool,
    compiled: bool,
) -> bool:
    """`sizes` is M, N and K. `transposed` is for a weight that is stored as [N, K]."""
    m, n, k = sizes
    if is_native():
        return True
    if device.type == "cpu":
        if dtype != torch.float32:
            return dtype in _EMULATED_ON_CPU
        is_skinny = n * k >= _MIN_CPU_WEIGHT and m <= _MAX_CPU_ROWS
        return _IS_X86 and transposed and not trains and is_skinny
    if dtype == torch.float32:
        side, size = min(sizes), m * n * k >> trains
        is_large = any(side >= least[0] and size >= least[1] for least in _FLOAT32_WINS)
        return is_large and _is_hopper(device) and not _allows_tf32()
    # cuBLAS is slow on sides that are not aligned. Inductor pads all but the rows of a result,
    # which for a weight's gradient are the weight's.
    sides = (n, k) if not compiled else (n if transposed else k,) if trains else ()
    is_odd = any(side % 8 != 0 for side in sides)
    return is_odd and dtype in HALVES and m * n * k >= _LARGE_PRODUCT and _is_hopper(device)


def wins_batched(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int]) -> bool:
    """Over Inductor. `sizes` is M, N and K of each product in the batch."""
    is_large = dtype == torch.float32 and min(sizes) >= _MIN_BATCHED_SIDE
    return is_native() or (is_large and _is_hopper(device) and not _allows_tf32())


def wins_misaligned(sizes: tuple[int, int, int], *matrices: Tensor) -> bool:
    """Over Inductor, which would pad the operands and then slice the result."""
    is_odd = any(max(map(traced_size, each.stride())) % 8 for each in matrices)
    is_large = matrices[0].dtype in HALVES and math.prod(sizes) >= _LARGE_PRODUCT
    return is_odd and is_large and _is_hopper(matrices[0].device)


def wins_with_activation(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int]
) -> bool:
    """Over Inductor. Only Hopper's half types have an epilogue."""
    m, n, k = sizes
    is_large = m * n * k >= _LARGE_PRODUCT and n % 8 == 0 and k % 8 == 0
    return is_native() or (is_large and dtype in HALVES and _is_hopper(device))


def wins_grouped(device: torch.device, dtype: torch.dtype) -> bool:
    # PyTorch has a grouped kernel for 10.x, and elsewhere a loop that waits for the device.
    major = _generation(device)
    if major == 9 or (major >= 8 and major != 10 and dtype in HALVES) or is_native():
        return True
    return device.type == "cpu" and _IS_X86 and (dtype not in HALVES or dtype in _EMULATED_ON_CPU)


def wins_experts(device: torch.device, dtype: torch.dtype, per_expert: int) -> bool:
    """`per_expert` counts the multiplications of a mean expert's first product."""
    is_large = device.type == "cuda" and dtype == torch.float32 and per_expert >= _LARGE_TF32_EXPERT
    return wins_grouped(device, dtype) and (not (is_large and _allows_tf32()) or is_native())


def wins_gathering_experts(device: torch.device, dtype: torch.dtype, values: int, n: int) -> bool:
    """Over Inductor. PyTorch has a kernel for Hopper, where short calls are bound by the host."""
    is_short = _is_hopper(device) and values < _LARGE_EXPERT_LOOKUP
    return n < _WIDE_EXPERT and (is_native() or (wins_grouped(device, dtype) and not is_short))


def wins_lookup(values: int) -> bool:
    """Whether gathering or summing so many values repays our Python, and a sort."""
    return values >= _LARGE_LOOKUP


def least_messages(is_cpu: bool, are_stored: bool) -> int:
    """In values. A row for each edge is stored if the layer computes its messages."""
    if are_stored:
        return _LARGE_CPU_SCATTER if is_cpu else _LARGE_GPU_SCATTER
    return _LARGE_LOOKUP if is_cpu else _LARGE_GPU_MESSAGES


def wins_messages(device: torch.device, edges: int, width: int) -> bool:
    """Over PyG's gather and scatter."""
    least = least_messages(device.type == "cpu", False)
    return width >= _MIN_MESSAGE_WIDTH and edges * width >= least


def wins_at_any_size(device: torch.device, width: int) -> bool:
    """For a mean or a normalised sum, whose many steps take the host longer than our sort does."""
    return width >= _MIN_MESSAGE_WIDTH and device.type != "cpu"


def wins_softmax(device: torch.device, edges: int, width: int | None) -> bool:
    """As wins_messages, for a step that calls PyG's softmax. One that gives scores has no width."""
    least = _CPU_WIDTH_OF_SOFTMAX if device.type == "cpu" else _GPU_WIDTH_OF_SOFTMAX
    is_wide = width is None or width >= _MIN_MESSAGE_WIDTH
    return is_wide and wins_messages(device, edges, max(width or 0, least))


def repays_sort_in_backward(width: int) -> bool:
    """Of a gather at the targets. Its sort then serves the aggregation, which is ours if these
    rows are wide, or are only factors."""
    return width == 1 or width >= _MIN_SPARSE_WIDTH


def wins_narrow_gather(device: torch.device, edges: int, row_bytes: int) -> bool:
    """For rows of whole vectors, such as four heads' scores, PyTorch starts a block for each."""
    return device.type == "cuda" and row_bytes % 16 == 0 and edges >= _MANY_GPU_ROWS


def wins_stored_messages(device: torch.device, edges: int, width: int) -> bool:
    """Over one of the two, where a row for each edge is stored either way."""
    least = least_messages(device.type == "cpu", True)
    return width >= _MIN_SPARSE_WIDTH and edges * width >= least


def wins_sparse_product(device: torch.device, width: int, is_more_than_a_sum: bool) -> bool:
    """Over torch.sparse.mm. A mean, or a backward, is more than a sum."""
    return is_more_than_a_sum or device.type != "cpu" or width >= _MIN_CPU_SUM_WIDTH


def repays_groups(entries: int, groups: int, width: int) -> bool:
    """A sort writes an offset for each group, which outweighs narrow rows that are mostly empty."""
    return width >= _MIN_SPARSE_WIDTH or entries >= groups


def wins_bags_forward(device: torch.device, mode: str, values: int) -> bool:
    """Without a backward. PyTorch's sums on a CPU are then as fast as ours."""
    if device.type == "cpu":
        return mode != "sum" and wins_lookup(values)
    return values >= _LARGE_GPU_BAGS


def wins_traced_scatter(device: torch.device, values: int) -> bool:
    """Over Inductor."""
    return (
        wins_lookup(values) if device.type == "cpu" or is_native() else values >= _LARGE_GPU_SCATTER
    )
