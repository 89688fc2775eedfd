"""The activations of matmul, grouped_matmul and moe, and _activation_backward, their derivative."""

import math
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Size, Tensor
from torch.nn import functional

from .._core.labels import Labelling
from .._core.operator import Operator, Rule

Activation: TypeAlias = Literal[
    "none", "relu", "relu2", "gelu", "gelu_tanh", "silu", "swiglu", "geglu_tanh"
]
Gate: TypeAlias = Activation | Literal["swiglu_oai"]

ACTIVATION_BACKWARD = Operator("_activation_backward", lambda t: (t(96, 64), t(96, 64), "relu"))

# The function of each gated activation's gates.
GATES = {"swiglu": "silu", "geglu_tanh": "gelu_tanh", "swiglu_oai": "swish_oai"}
OAI_ALPHA = 1.702


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()  # ATen's own silu_backward has no derivative
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


_FUNCTIONS: dict[str, tuple[Rule, Rule]] = {
    "none": (Tensor.clone, lambda gradient, x: gradient.clone()),
    "relu": (functional.relu, lambda gradient, x: gradient.masked_fill(x <= 0, 0)),
    "relu2": (
        lambda x: x.relu().square(),
        lambda gradient, x: (gradient * 2 * x).masked_fill(x <= 0, 0),
    ),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (functional.silu, _silu_backward),
    "swish_oai": (
        lambda x: x * (OAI_ALPHA * x).sigmoid(),
        lambda gradient, x: _silu_backward(gradient, OAI_ALPHA * x),
    ),
}


def _gates_and_values(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    width = x.shape[-1] // 2
    if activation == "swiglu_oai":
        return x[..., ::2], x[..., 1::2]
    return x.narrow(-1, 0, width), x.narrow(-1, width, width)


def _limited(
    gate: Tensor, value: Tensor, activation: str, limit: float | None
) -> tuple[Tensor, Tensor]:
    if limit is not None:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate, value + 1 if activation == "swiglu_oai" else value


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def activate(preactivation: Tensor, activation: str, limit: float | None = None) -> Tensor:
    function, _ = _FUNCTIONS[GATES.get(activation, activation)]
    if activation not in GATES:
        return function(preactivation)
    gate, value = _limited(
        *_gates_and_values(widened(preactivation), activation), activation, limit
    )
    return (function(gate) * value).to(preactivation.dtype)


@ACTIVATION_BACKWARD.composition
def compose_activation_backward(
    gradient: Tensor, preactivation: Tensor, activation: str, limit: float | None = None
) -> Tensor:
    function, backward = _FUNCTIONS[GATES.get(activation, activation)]
    wide, x = widened(gradient), widened(preactivation)
    if activation not in GATES:
        return backward(wide, x).to(gradient.dtype).contiguous()
    given = _gates_and_values(x, activation)
    gate, value = _limited(*given, activation, limit)
    halves = [backward(wide * value, gate), wide * function(gate)]
    if limit is not None:
        halves = [
            each.where(size <= limit, 0)
            for each, size in zip(halves, (given[0], given[1].abs()), strict=True)
        ]
    joined = (
        torch.stack(halves, -1).flatten(-2) if activation == "swiglu_oai" else torch.cat(halves, -1)
    )
    return joined.to(gradient.dtype).contiguous()


@ACTIVATION_BACKWARD.sharding
def label_activation_backward(gradient: Size, preactivation: Size, activation: str) -> Labelling:
    labels = list(range(len(gradient)))
    return activated(Labelling(labels, [labels, labels]), activation)


def activated(product: Labelling, activation: str) -> Labelling:
    """An activation needs whole sums, and a gate needs whole rows."""
    if activation == "none":
        return product
    kept = product.result[:-1] if activation in GATES else product.result
    result, *inputs = (
        [label if label in kept else None for label in labels]
        for labels in (product.result, *product.inputs, product.bias or [])
    )
    return Labelling(result, [*inputs[:-1]], None if product.bias is None else inputs[-1])


def count_products(out_shape: Size | tuple[Size, Size], activation: str) -> int:
    """The elements of the product behind a result, which may come with its pre-activation."""
    shape = out_shape if isinstance(out_shape, Size) else out_shape[0]
    return math.prod(shape) * (2 if activation in GATES else 1)
