"""Quantized, dequantize, and how the products' rules see a quantised weight."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Size, Tensor
from torch.types import Device

from .._core.arguments import not_a_tensor
from .._core.batching import Operand
from .._core.labels import Labelling
from .._core.operator import Operator, Rule
from .._core.torch_compat import register_container

Format: TypeAlias = Literal["fp8", "int4", "mxfp4"]
FORMATS = "fp8", "int4", "mxfp4"
FP8_BLOCK, SCALE_UNIT = 128, 32


def _example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    return torch.randint(256, (5, 32), dtype=torch.uint8), t(5, 2), "int4", torch.float32


DEQUANTIZE = Operator("dequantize", _example)


def _shape_of(values: Size, format: str) -> Size:
    return Size((*values[:-1], values[-1] * (1 if format == "fp8" else 2)))


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stands for a matrix [N, K], or a stack [G, N, K], as checkpoints store it.

    ``matmul``, ``grouped_matmul`` and ``moe`` take one in place of a weight, and check it.
    """

    values: Tensor
    scales: Tensor
    format: Format

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(
                f"gpuops::Quantized: format must be 'fp8', 'int4' or 'mxfp4', not {self.format!r}"
            )

    @property
    def shape(self) -> Size:
        """Of what it stands for."""
        return _shape_of(self.values.shape, self.format)

    @property
    def device(self) -> torch.device:
        """Of its values and scales."""
        return self.values.device

    def to(self, device: Device) -> "Quantized":
        """The same bits on another device."""
        return Quantized(self.values.to(device=device), self.scales.to(device=device), self.format)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each value times its scale in float32, rounded once to ``dtype``."""
        return DEQUANTIZE.overload(self.values, self.scales, self.format, dtype)


def dequantize(values: Tensor, scales: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """The matrices that quantised values stand for, computed in float32 and rounded once."""
    if not isinstance(values, Tensor):
        raise not_a_tensor("dequantize", "values", values)
    return DEQUANTIZE(values, scales, format, dtype)


def parts_of(weight: "Tensor | Quantized") -> tuple[Tensor, Tensor | None, str]:
    """As the operators take a weight: its values, scales and format."""
    if isinstance(weight, Quantized):
        return weight.values, weight.scales, weight.format
    return weight, None, "none"


def from_e2m1(codes: Tensor) -> Tensor:
    steps = codes % 8
    sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    return torch.where(codes < 8, sizes, -sizes)


def _from_e8m0(scales: Tensor) -> Tensor:
    return (2 ** (scales.double() - 127)).masked_fill(scales == 255, torch.nan).float()


@DEQUANTIZE.decomposition
def decompose_dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    factors = _from_e8m0(scales) if scales.dtype == torch.uint8 else scales.float()
    if format == "fp8":
        unscaled, block = values.float(), FP8_BLOCK
    else:
        stored = values.int()
        codes = torch.stack([stored % 16, stored // 16], -1).flatten(-2).float()
        unscaled = codes - 8 if format == "int4" else from_e2m1(codes)
        block = codes.shape[-1] // max(scales.shape[-1], 1)
    for dim, repeats in ((-2, FP8_BLOCK), (-1, block)):
        if factors.shape[dim] not in (1, unscaled.shape[dim]):
            places = torch.arange(unscaled.shape[dim], device=values.device) // repeats
            factors = factors.index_select(dim, places)
    return (unscaled * factors).to(dtype).contiguous()


@DEQUANTIZE.vmap
def batch_dequantize(
    values: Operand, scales: Operand, format: str, dtype: torch.dtype
) -> tuple[Tensor, int]:
    return DEQUANTIZE.overload(values.batched(), scales.batched(), format, dtype), 0


class Packing(NamedTuple):
    """Where a product has its weights. Its last arguments are their scales and the format.

    The decorators let a rule for plain weights serve quantised ones.
    """

    weights: tuple[int, ...]
    scales: int

    def format_in(self, arguments: tuple[Any, ...]) -> str:
        place = self.scales + len(self.weights)
        return arguments[place] if len(arguments) > place else "none"

    def _replacing(self, expand: Rule, rule: Rule) -> Rule:
        @functools.wraps(rule)
        def plain_rule(*arguments: Any, **options: Any) -> Any:
            plain, format = list(arguments[: self.scales]), self.format_in(arguments)
            for i, place in enumerate(self.weights if format != "none" else ()):
                plain[place] = expand(plain[place], arguments[self.scales + i], format, plain[0])
            return rule(*plain, **options)

        return plain_rule

    def decomposing(self, rule: Rule) -> Rule:
        def expand(values: Tensor, scales: Tensor, format: str, x: Tensor) -> Tensor:
            return decompose_dequantize(values, scales, format, x.dtype)

        return self._replacing(expand, rule)

    def counting(self, rule: Rule) -> Rule:
        return self._replacing(lambda values, _, format, __: _shape_of(values, format), rule)

    def batching(self, rule: Rule) -> Rule:
        def expand(values: Operand, scales: Operand, format: str, x: Operand) -> Operand:
            if values.is_batched or scales.is_batched:
                return Operand(*batch_dequantize(values, scales, format, x.dtype), x.batch)
            return Operand(
                DEQUANTIZE.overload(values.tensor, scales.tensor, format, x.dtype), None, x.batch
            )

        return self._replacing(expand, rule)

    def labelling(self, rule: Rule) -> Rule:
        """Of one weight. Its stored rows may be sharded, if each has its own scales."""

        def packed_rule(*arguments: Any) -> Labelling:
            plain = self.counting(rule)(*arguments)
            if self.format_in(arguments) == "none":
                return plain
            (place,), scales = self.weights, arguments[self.scales]
            *stack, row, column = plain.inputs[place]
            is_free = scales[-2] == arguments[place][-2] and row in plain.result
            fixed = {*stack, column, *[row] * (not is_free)}
            tensors = [plain.result, *plain.inputs, *([] if plain.bias is None else [plain.bias])]
            result, *inputs = ([None if x in fixed else x for x in labels] for labels in tensors)
            return Labelling(result, [*inputs, inputs[place]], pieces=plain.pieces)

        return packed_rule


def _quantized_of(parts: list[Tensor], format: Format) -> Quantized:
    return Quantized(parts[0], parts[1], format)


# Pickles embed this path.
Quantized.__module__ = "torch_gpuops"
torch.serialization.add_safe_globals([Quantized])
register_container(
    Quantized, lambda each: [each.values, each.scales], _quantized_of, lambda each: each.format
)
