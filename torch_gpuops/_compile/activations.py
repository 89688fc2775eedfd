"""Finds the activation that follows a product, which Inductor has spelled out by then."""

import math
from collections import Counter
from typing import Any, NamedTuple

from torch.fx import Node

from .._core.arguments import FLOATS
from .._core.inductor import CAST, stream_of, traced_value
from .nodes import RESHAPES, aten, calls, tensor_at

_X: Any = "x"
_FUNCTIONS = {
    getattr(aten, name).default: name for name in ("relu", "erf", "tanh", "exp", "neg", "sigmoid")
}


def _joined(kind: str, *parts: Any) -> Any:
    """A sum or a product, in no order and with no brackets."""
    operands: Counter[Any] = Counter()
    for part in parts:
        operands.update(dict(part[1]) if isinstance(part, tuple) and part[0] == kind else [part])
    return kind, frozenset(operands.items())


_CUBIC = _joined("+", _X, _joined("*", 0.044715, _X, _X, _X))
_TANH = "tanh", _joined("*", math.sqrt(2 / math.pi), _CUBIC)
_NAMES = {
    ("relu", _X): "relu",
    _joined("*", 0.5, _X, _joined("+", 1, ("erf", _joined("*", _X, math.sqrt(0.5))))): "gelu",
    _joined("*", 0.5, _X, _joined("+", 1, _TANH)): "gelu_tanh",
    _joined("*", _X, ("sigmoid", _X)): "silu",
    ("/", _X, _joined("+", 1, ("exp", ("neg", _X)))): "silu",
}


class Activation(NamedTuple):
    name: str
    source: Node  # the product, or a view of it
    result: Node


def _formula(node: Node, known: dict[Node, Any]) -> Any:
    """In terms of the product, or None if it reads anything else."""
    if node.kwargs or any(each not in known for each in node.all_input_nodes):
        return None
    parts = [known[each] if isinstance(each, Node) else each for each in node.args]
    if node.target is CAST:
        return parts[0]
    if node.target in _FUNCTIONS:
        return _FUNCTIONS[node.target], parts[0]
    if node.target is aten.pow.Tensor_Scalar and parts[1] == 3:
        return _joined("*", *[parts[0]] * 3)
    if node.target in (aten.mul.Tensor, aten.add.Tensor):
        return _joined("*" if node.target is aten.mul.Tensor else "+", *parts)
    return ("/", *parts) if node.target is aten.div.Tensor else None


def activation_after(product: Node) -> Activation | None:
    """If nothing else reads a step of it. Not a gate, which Inductor applies as it multiplies."""
    users = list(product.users)
    x = users[0] if len(users) == 1 and calls(users[0], *RESHAPES) else product
    dtype, known, unread = traced_value(x).dtype, {x: _X}, set(x.users)
    while unread:
        node = min(unread)
        is_finer = tensor_at(node, FLOATS) is not None and traced_value(node).dtype in (
            dtype,
            *FLOATS[2:],
        )
        known[node] = _formula(node, known) if is_finer else None
        if known[node] is None or stream_of(node) != stream_of(product):
            return None
        unread.remove(node)
        if not unread and known[node] in _NAMES and traced_value(node).dtype == dtype:
            is_gate = any(calls(each, aten.mul.Tensor) for each in node.users)
            return None if is_gate else Activation(_NAMES[known[node]], x, node)
        unread.update(node.users)
    return None
