"""Subclasses of transformers' modules."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import pytorch_utils

from .choice import FLOATS, IDS, dtype_in_product, is_plain, wins_grouped
from .linear import linear_if_faster

_EXPERTS_INTERFACE = "transformers.integrations.moe"


class Conv1D(pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        result = linear_if_faster(x, self.weight, self.bias, False)
        return super().forward(x) if result is None else result


def _is_ours(experts: Any, arguments: tuple[Any, ...]) -> bool:
    if len(arguments) != 3:
        return False
    (x, ids, weights), down = arguments, experts.down_proj
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    if not (
        (is_plain(x, FLOATS) and is_plain(ids, IDS, x) and is_plain(weights, FLOATS, x))
        and (is_plain(up, FLOATS, x) and is_plain(down, FLOATS, x) and x.dim() == ids.dim() == 2)
    ):
        return False
    dtype = dtype_in_product(x)
    return dtype == dtype_in_product(up) and wins_grouped(x.device, dtype)


@functools.cache
def _experts_class(original: Any) -> type:
    """Each model has a class of its own for its experts."""
    from .experts import run_experts

    def forward(self: Any, *arguments: Any, **options: Any) -> Tensor:
        if options or not _is_ours(self, arguments):
            return original.forward(self, *arguments, **options)
        return run_experts(self, *arguments)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_experts, (original,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    return type(original.__name__, (original,), members)


def new_experts(original: type) -> Any:
    return object.__new__(_experts_class(original))


def switched_class(kind: Any) -> type | None:
    if kind is pytorch_utils.Conv1D:
        return Conv1D
    # The decorator that gives a class this interface wraps its forward.
    forward = vars(kind).get("forward")
    is_experts = getattr(forward, "__globals__", {}).get("__name__") == _EXPERTS_INTERFACE
    return _experts_class(kind) if is_experts else None
