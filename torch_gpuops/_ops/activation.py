"""The activations of matmul, grouped_matmul and moe, and _activation_backward, their derivative."""

import math
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Size, Tensor
from torch.nn import functional

from .._core.labels import Labelling
from .._core.operator import Operator, Rule

Activation: TypeAlias = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu_tanh"]

ACTIVATION_BACKWARD = Operator("_activation_backward", lambda t: (t(96, 64), t(96, 64), "relu"))

# The function of each gated activation's first half.
GATES = {"swiglu": "silu", "geglu_tanh": "gelu_tanh"}


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()  # ATen's own silu_backward has no derivative
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


_FUNCTIONS: dict[str, tuple[Rule, Rule]] = {
    "none": (Tensor.clone, lambda gradient, x: gradient.clone()),
    "relu": (functional.relu, lambda gradient, x: gradient.masked_fill(x <= 0, 0)),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (functional.silu, _silu_backward),
}


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1] // 2
    return x.narrow(-1, 0, width), x.narrow(-1, width, width)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def activate(preactivation: Tensor, activation: str) -> Tensor:
    function, _ = _FUNCTIONS[GATES.get(activation, activation)]
    if activation not in GATES:
        return function(preactivation)
    gate, value = _halves(widened(preactivation))
    return (function(gate) * value).to(preactivation.dtype)


@ACTIVATION_BACKWARD.composition
def compose_activation_backward(gradient: Tensor, preactivation: Tensor, activation: str) -> Tensor:
    function, backward = _FUNCTIONS[GATES.get(activation, activation)]
    wide, x = widened(gradient), widened(preactivation)
    if activation not in GATES:
        return backward(wide, x).to(gradient.dtype).contiguous()
    gate, value = _halves(x)
    halves = backward(wide * value, gate), wide * function(gate)
    return torch.cat(halves, -1).to(gradient.dtype).contiguous()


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
