"""Logits that are made only if something other than the loss reads them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.torch_compat import tree_map_only

_METADATA = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim),
)
_PRODUCTS, _QUOTIENTS = ("mul", "__mul__", "__rmul__"), ("div", "__truediv__")


class Recipe(NamedTuple):
    """The arguments of linear_cross_entropy that stand for the logits."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None

    def times(self, factor: float) -> "Recipe | None":
        if not 0 < factor < math.inf:
            return None
        softcap = None if self.softcap is None else self.softcap * factor
        return self._replace(scale=self.scale * factor, softcap=softcap)

    def then(self, name: str, arguments: tuple[Any, ...]) -> "Recipe | None":
        """After one more step, or None for a step that the operator cannot follow."""
        if name in ("float", "contiguous") or (name == "to" and arguments == (torch.float32,)):
            return self if name == "to" or not arguments else None
        if name == "tanh":
            return self._replace(softcap=1.0) if self.softcap is None else None
        if len(arguments) != 1 or type(arguments[0]) not in (int, float) or not arguments[0]:
            return None
        factor = arguments[0] if name in _PRODUCTS else 1 / arguments[0]
        return self.times(factor) if name in _PRODUCTS + _QUOTIENTS else None


class DeferredLogits(Tensor):
    """It has the logits' shape. Its one stored value is NaN, which nothing should ever read."""

    recipe: Recipe
    compute: Callable[[], Tensor]  # by the model's own steps
    value: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, arguments, options)
        first, *rest = arguments or [None]
        if is_deferred(first) and not options and not any(isinstance(x, Tensor) for x in rest):
            name = getattr(function, "__name__", "")
            if recipe := first.recipe.then(name, tuple(rest)):
                dtype = torch.float32 if name in ("float", "to") else first.dtype
                return defer(recipe, dtype, lambda: function(first.compute(), *rest))
        arguments, options = tree_map_only(cls, real, (arguments, options or {}))
        return function(*arguments, **options)


def defer(recipe: Recipe, dtype: torch.dtype, compute: Callable[[], Tensor]) -> DeferredLogits:
    shape = *recipe.x.shape[:-1], recipe.weight.shape[0]
    logits = recipe.x.new_full((), math.nan, dtype=dtype).expand(shape).as_subclass(DeferredLogits)
    # Whoever reads them first may have turned gradients off.
    logits.compute = torch.set_grad_enabled(torch.is_grad_enabled())(compute)
    logits.recipe, logits.value = recipe, None
    return logits


def is_deferred(value: Any) -> bool:
    """Someone may write to logits that have been made, so then their recipe no longer holds."""
    return type(value) is DeferredLogits and value.value is None


def real(value: Any) -> Any:
    if is_deferred(value):
        value.value = value.compute()
    return value.value if type(value) is DeferredLogits else value
