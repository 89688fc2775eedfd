"""quantize, which rounds a weight to the nearest values of a format."""

import torch
from torch import Tensor

from .._core.arguments import FLOATS, not_a_tensor
from .quantized import FP8_BLOCK, SCALE_UNIT, Format, Quantized, from_e2m1

_NAME = "gpuops::quantize"
_LARGEST_FP8, _LARGEST_E2M1 = 448.0, 6.0
# So many values are rounded at a time, which bounds the float32 copies.
_VALUES_AT_ONCE = 2**22


def _fp8(rows: Tensor, _group: int, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    n, k = rows.shape
    blocks = rows.new_zeros(-(-n // FP8_BLOCK), FP8_BLOCK, -(-k // FP8_BLOCK), FP8_BLOCK)
    padded = blocks.flatten(2).flatten(0, 1)
    padded[:n, :k] = rows
    scales = (blocks.abs().amax((1, 3), True) / _LARGEST_FP8).clamp(
        min=torch.finfo(torch.float32).tiny
    )
    scaled = (blocks / scales).clamp(-_LARGEST_FP8, _LARGEST_FP8).view_as(padded)[:n, :k]
    return scaled.to(torch.float8_e4m3fn), scales[:, 0, :, 0]


def _packed(codes: Tensor) -> Tensor:
    nibbles = codes.flatten(1).to(torch.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _int4(rows: Tensor, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Sixteen steps span the group, as in compressed-tensors."""
    groups = rows.unflatten(1, (rows.shape[1] // group, group))
    least = torch.finfo(dtype).tiny * (torch.finfo(dtype).eps if dtype == torch.float16 else 1)
    scales = (groups.abs().amax(2, True) / 7.5).clamp(min=least).to(dtype)
    steps = (groups / scales).round().clamp(-8, 7)
    # No value may round to one that is infinite in the weight's dtype.
    steps += steps * scales < -torch.finfo(dtype).max
    return _packed(steps + 8), scales[..., 0]


def _mxfp4(rows: Tensor, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scale is rounded up to a power of two, as gpt-oss's is, so that nothing is clipped."""
    groups = rows.unflatten(1, (rows.shape[1] // group, group))
    needed = (groups.abs().amax(2, True) / _LARGEST_E2M1).view(torch.int32)
    exponents = ((needed + 0x7FFFFF) >> 23).clamp(min=1)
    scales = (exponents << 23).view(torch.float32)
    sizes = groups.abs() / scales
    # Steps are 1/2 up to 2, 1 up to 4, and then 2. Ties go to the even code.
    codes = torch.where(
        sizes < 2, sizes * 2, torch.where(sizes < 4, sizes + 2, sizes / 2 + 4)
    ).round()
    codes -= (from_e2m1(codes) * scales > torch.finfo(dtype).max).float()
    return _packed(codes + 8 * groups.signbit()), exponents[..., 0].to(torch.uint8)


_ROUNDINGS = {"fp8": _fp8, "int4": _int4, "mxfp4": _mxfp4}


def group_size_for(k: int, format: str, group_size: int | None) -> int:
    """Checks the format, and that it can hold rows of `k` values."""
    if format not in _ROUNDINGS:
        raise ValueError(f"{_NAME}: format must be 'fp8', 'int4' or 'mxfp4', not {format!r}")
    if format != "int4" and group_size not in (None, FP8_BLOCK if format == "fp8" else SCALE_UNIT):
        raise ValueError(f"{_NAME}: group_size is for 'int4', but is {group_size} for {format!r}")
    if format == "fp8":
        return FP8_BLOCK
    if group_size is None:
        sizes = (128, 64) if format == "int4" else ()
        group_size = next((each for each in sizes if k % each == 0), SCALE_UNIT)
    if group_size <= 0 or group_size % SCALE_UNIT or k % group_size:
        raise ValueError(
            f"{_NAME}: the group size must be a multiple of 32 that divides K, but they are "
            f"{group_size} and {k}"
        )
    return group_size


@torch.no_grad()
def quantize(weight: Tensor, format: Format, group_size: int | None = None) -> Quantized:
    """Rounds a weight [N, K], or a stack [G, N, K], to the nearest values of a format.

    ``"fp8"`` gets blocks of 128 x 128. The group size is for ``"int4"``, and defaults to the
    largest of 128, 64 and 32 that divides K.
    """
    if not isinstance(weight, Tensor):
        raise not_a_tensor("quantize", "weight", weight)
    if weight.dtype not in FLOATS or weight.dim() not in (2, 3):
        raise ValueError(
            f"{_NAME}: weight must be floating, and [N, K] or [G, N, K], but is {weight.dtype} "
            f"with shape {list(weight.shape)}"
        )
    group = group_size_for(weight.shape[-1], format, group_size)
    rounding, dtype = (
        _ROUNDINGS[format],
        torch.float32 if weight.dtype == torch.float64 else weight.dtype,
    )
    # The results' shapes and dtypes, without any work.
    forms = rounding(
        torch.empty(weight.shape[-2:], dtype=torch.float32, device="meta"), group, dtype
    )
    results = [weight.new_empty(weight.shape[:-2] + each.shape, dtype=each.dtype) for each in forms]
    height = max(_VALUES_AT_ONCE // max(weight.shape[-1], 1) // FP8_BLOCK, 1) * FP8_BLOCK
    stacks = [each if weight.dim() == 3 else each[None] for each in (weight, *results)]
    for matrix, values, scales in (
        () if weight.is_meta or not weight.numel() else zip(*stacks, strict=True)
    ):
        scale_rows = scales.split(height // FP8_BLOCK if format == "fp8" else height)
        for rows, *targets in zip(
            matrix.split(height), values.split(height), scale_rows, strict=True
        ):
            wide = rows.float()
            if not wide.isfinite().all():
                raise ValueError(
                    f"{_NAME}: weight must be finite in float32, but holds an infinity or NaN"
                )
            for target, part in zip(targets, rounding(wide, group, dtype), strict=True):
                target.copy_(part)
    return Quantized(results[0], results[1], format)
