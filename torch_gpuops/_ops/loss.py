"""linear_cross_entropy, and the private operators for its gradients and for logits that exist."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Size, Tensor

from .._core.arguments import Index, index_beside, not_a_tensor
from .._core.operator import Operator
from .activation import widened
from .gemm import MATMUL
from .index import GATHER, count_to


def _logits_example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Classes lie so far apart that each softmax is exact."""
    return t(9, 31) * 4096 + torch.arange(31) * 128, torch.randint(31, (9,)), "sum", 3


def _example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    bias = t(31) + torch.arange(31) / 32
    return (
        t(9, 4),
        t(31, 4),
        torch.randint(31, (9,)),
        bias.to(t().dtype),
        "sum",
        3,
        0.0,
        4096.0,
        None,
    )


LINEAR_CROSS_ENTROPY = Operator("linear_cross_entropy", _example)
LOSS_GRADIENTS = Operator("_linear_cross_entropy_gradients", lambda t: (*_example(t), None, 0b111))
CROSS_ENTROPY = Operator("_cross_entropy", _logits_example)
CROSS_ENTROPY_BACKWARD = Operator("_cross_entropy_backward", lambda t: (t(), *_logits_example(t)))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Index,
    bias: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """``F.cross_entropy`` of ``logit_scale * (x @ weight.T + bias)``, without storing those logits.

    ``x`` is [..., H], ``weight`` [V, H] and ``target`` [...]. With ``softcap``, the logits become
    ``softcap * tanh(logits / softcap)``. The result is float32, or float64 for float64 operands.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("linear_cross_entropy", "x", x)
    if not isinstance(weight, Tensor):
        raise TypeError(
            f"gpuops::linear_cross_entropy: weight must be a tensor, not {type(weight).__name__}"
        )
    options = reduction, ignore_index, label_smoothing, logit_scale, softcap
    return LINEAR_CROSS_ENTROPY(x, weight, index_beside(target, x), bias, *options)


class _Tokens:
    """Targets, and what follows from them. Other tensors have one more dimension."""

    def __init__(self, target: Tensor, reduction: str, ignore_index: int, smoothing: float) -> None:
        self.is_ignored = target.long() == ignore_index
        self.classes = target.masked_fill(self.is_ignored, 0)
        self.reduction, self.smoothing = reduction, smoothing

    def cleared(self, rows: Tensor) -> Tensor:
        """An ignored token's row may hold NaN."""
        return rows.masked_fill(self.is_ignored.unsqueeze(-1), 0)

    def _divided(self, values: Tensor, least: int) -> Tensor:
        is_mean = self.reduction == "mean"
        return values / (~self.is_ignored).sum().clamp(min=least) if is_mean else values

    def loss(self, z: Tensor) -> Tensor:
        logs, last = z.log_softmax(-1), z.dim() - 1
        losses = -GATHER.overload(logs, self.classes, last, last, "strict")
        if self.smoothing:
            losses = (1 - self.smoothing) * losses - self.smoothing * logs.mean(-1)
        losses = losses.masked_fill(self.is_ignored, 0)
        return losses if self.reduction == "none" else self._divided(losses.sum(), 0)

    def gradient_of(self, z: Tensor, gradient: Tensor | None) -> Tensor:
        weights = self._divided(z.new_ones(()) if gradient is None else gradient.to(z.dtype), 1)
        is_target = (count_to(z.shape[-1], z) == self.classes.unsqueeze(-1)).to(z.dtype)
        wanted = (1 - self.smoothing) * is_target
        if self.smoothing:
            wanted = wanted + self.smoothing / z.shape[-1]
        return self.cleared((z.softmax(-1) - wanted) * weights.unsqueeze(-1))


def _scaled_logits(
    rows: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    z = widened(MATMUL.overload(rows, weight, bias, False, True)) * scale
    return z if softcap is None else softcap * (z / softcap).tanh()


@LINEAR_CROSS_ENTROPY.composition
def compose_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    tokens = _Tokens(target, reduction, ignore_index, label_smoothing)
    return tokens.loss(_scaled_logits(tokens.cleared(x), weight, bias, logit_scale, softcap))


@LOSS_GRADIENTS.composition
def compose_loss_gradients(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    gradient: Tensor | None,
    wanted: int,
) -> tuple[Tensor, ...]:
    tokens = _Tokens(target, reduction, ignore_index, label_smoothing)
    rows = tokens.cleared(x)
    z = _scaled_logits(rows, weight, bias, logit_scale, softcap)
    slopes = tokens.gradient_of(z, gradient) * logit_scale
    if softcap is not None:
        slopes = slopes * (1 - (z / softcap).square())
    flat, flat_rows = (each.reshape(target.numel(), each.shape[-1]) for each in (slopes, rows))
    gradients = (
        lambda: MATMUL.overload(slopes, widened(weight)),
        lambda: MATMUL.overload(flat, widened(flat_rows), None, True),
        bias is not None and (lambda: flat.sum(0)),
    )
    return tokens.loss(z), *(
        compute() if compute and wanted >> bit & 1 else z.new_empty(0)
        for bit, compute in enumerate(gradients)
    )


@CROSS_ENTROPY.composition
def compose_cross_entropy(
    logits: Tensor, target: Tensor, reduction: str, ignore_index: int
) -> Tensor:
    tokens = _Tokens(target, reduction, ignore_index, 0)
    return tokens.loss(widened(tokens.cleared(logits)))


@CROSS_ENTROPY_BACKWARD.composition
def compose_cross_entropy_backward(
    gradient: Tensor, logits: Tensor, target: Tensor, reduction: str, ignore_index: int
) -> Tensor:
    tokens = _Tokens(target, reduction, ignore_index, 0)
    return tokens.gradient_of(widened(tokens.cleared(logits)), gradient).to(logits.dtype)


# Targets are data, so every token counts, even one that is ignored.
@LINEAR_CROSS_ENTROPY.flops
def count_loss(x: Size, weight: Size, *_: Any, **_options: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@LOSS_GRADIENTS.flops
def count_loss_gradients(x: Size, weight: Size, *rest: Any, **_: Any) -> int:
    return count_loss(x, weight) * (1 + (rest[-1] & 0b11).bit_count())
