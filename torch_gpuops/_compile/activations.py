"""Finds the activation that follows a product."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from .._core.arguments import FLOATS
from .nodes import arguments_of, share_a_mode, tensor_at

_TIMES, _PLUS = (operator.mul, torch.mul, "mul"), (operator.add, torch.add, "add")
_POWER, _TANH = (operator.pow, torch.pow, "pow"), (torch.tanh, "tanh")
_X = object()
# As GPT-2 spells it. A formula is _X, a number, or the targets of a call and then its operands.
_CUBIC = _PLUS, _X, (_TIMES, 0.044715, (_POWER, _X, 3))
_GELU_TANH = (
    _TIMES,
    (_TIMES, 0.5, _X),
    (_PLUS, 1, (_TANH, (_TIMES, math.sqrt(2 / math.pi), _CUBIC))),
)


class Activation(NamedTuple):
    name: str
    source: Node  # the product, or a view of it
    result: Node


def _spells(node: Any, formula: Any, x: Node, is_last: bool = False) -> bool:
    """Nothing else may read or write a step of it."""
    if not isinstance(formula, tuple):
        return node is x if formula is _X else not isinstance(node, Node) and node == formula
    targets, *parts = formula
    operands = arguments_of(node, targets, **dict.fromkeys(("input", "other")[: len(parts)]))
    if operands is None or not (is_last or len(node.users) == 1):
        return False
    orders = [operands] if targets is _POWER else [operands, operands[::-1]]
    return any(all(map(_spells, order, parts, [x] * 2)) for order in orders)


def _spelled_out(x: Node) -> Activation | None:
    for last in (each for user in x.users for each in user.users):
        if len(x.users) == 3 and _spells(last, _GELU_TANH, x, is_last=True):
            return Activation("gelu_tanh", x, last)
    return None


def _called(x: Node) -> Activation | None:
    if len(x.users) != 1:
        return None
    (user,) = x.users
    if found := arguments_of(user, (functional.gelu,), input=None, approximate="none"):
        return Activation("gelu_tanh" if found[1] == "tanh" else "gelu", x, user)
    for name, targets in (
        ("relu", (functional.relu, torch.relu, "relu")),
        ("silu", (functional.silu,)),
    ):
        found = arguments_of(user, targets, input=None, inplace=False)
        if found and not found[1]:
            return Activation(name, x, user)
    return None


def activation_after(product: Node) -> Activation | None:
    """Not a gate, which Inductor applies in the pass that multiplies by it."""
    dtype, users = tensor_at(product, FLOATS).dtype, list(product.users)
    is_viewed = len(users) == 1 and users[0].target in ("view", "reshape")
    x = users[0] if is_viewed else product
    found = _called(x) or _spelled_out(x)
    if (
        found is None
        # A view may change the dtype, and so does autocast in a power.
        or any(tensor_at(each, (dtype,)) is None for each in (x, found.result))
        or not share_a_mode(product, found.result)
        or any(each.target in _TIMES for each in found.result.users)
    ):
        return None
    return found
