"""Subclasses of transformers' modules."""

import copy
import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

from .._core.arguments import FLOATS, IDS
from .._core.torch_compat import dtypes_of_products, hinted
from .._ops.gemm import MATMUL
from . import linear
from .choice import dtype_in_product, is_plain, wins_experts
from .steps import attempt, is_own, why_intercepted, why_parametrised, why_patched, why_replaced

_EXPERTS_INTERFACE = "transformers.integrations.moe"
# These compute what we do, and `generate` switches among them.
_OWN_IMPLEMENTATIONS = (None, "eager", "grouped_mm", "batched_mm", "auto")
# What those ways call, in one release or another.
_HELPERS = "_batched_linear", "_grouped_linear", "_grouped_mm", "_unsort", "_weighted_sum"
_UPCASTS = "it multiplies in float32 on purpose"
# Whether each class of experts multiplies in float32 on purpose.
_upcasts: dict[type, bool] = {}


class Conv1D(pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        result = None
        if reason := Conv1D._why_unmatched(self):
            attempt(reason, MATMUL)
        else:
            call = x, self.weight, self.bias, False
            result = attempt(
                linear.why_not_product(*call), MATMUL, *call, False, "none", None, "none"
            )
        return pytorch_utils.Conv1D.forward(self, x) if result is None else result

    def _why_unmatched(self) -> str | None:
        is_patched = not is_own(pytorch_utils.Conv1D.forward, "transformers")
        return linear.PATCHED if is_patched else why_parametrised(self)

    def _reasons_at_best(self) -> list[str | None]:
        return linear.reasons_at_best(self, False)


def _multiplies_in_float32(experts: Any, original: Any) -> bool:
    """Runs the class's own loop for one bfloat16 token, on weights that have no data."""
    meta: dict[str, Any] = {"dtype": torch.bfloat16, "device": "meta"}
    stand_in = object.__new__(original)
    vars(stand_in).update(copy.copy(vars(experts)))
    for name, weight in experts.named_parameters(recurse=False):
        vars(stand_in)[name] = torch.empty(weight.shape, **meta)
    for name, child in experts.named_children():
        vars(stand_in)[name] = functools.partial(type(child).forward, child)  # without its hooks
    width = stand_in.down_proj.shape[2 if experts.is_transposed else 1]
    ids = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    # Its last steps may need data, but the products have run by then.
    with dtypes_of_products() as dtypes, suppress(Exception):
        loop = original.forward.__wrapped__
        loop(stand_in, torch.empty(1, width, **meta), ids, torch.empty(1, 1, **meta))
    return torch.float32 in dtypes


@functools.cache
def _experts_class(original: Any) -> type:
    """Each model has a class of its own for its experts."""
    from transformers.integrations import moe as integration

    from .experts import dtype_of_products, run_experts, up_weight, why_not_own

    gate = ("_apply_gate",) + ("_apply_post_expert_norm",) * hasattr(
        original, "_apply_post_expert_norm"
    )

    functions = integration.ALL_EXPERTS_FUNCTIONS
    helpers = tuple(name for name in _HELPERS if hasattr(integration, name))

    def why_changed(self: Any) -> str | None:
        if not is_own(original.forward, _EXPERTS_INTERFACE):
            return linear.PATCHED
        if _upcasts.get(original, True):
            return _UPCASTS
        for name, child in self._modules.items():
            if child is not None and (reason := why_not_own(name, child)):
                return reason
        if self.config._experts_implementation in (None, "eager"):
            reason = why_patched(nn.functional, ("linear",), "torch.nn")
        else:
            reason = why_patched(integration, helpers, _EXPERTS_INTERFACE)
        return reason or why_replaced(self, gate, "transformers")

    def why_unmatched(self: Any) -> str | None:
        if original not in _upcasts and is_own(original.forward, _EXPERTS_INTERFACE):
            _upcasts[original] = _multiplies_in_float32(self, original)
        return _UPCASTS if _upcasts.get(original) else None

    def why_not(self: Any, arguments: tuple[Any, ...]) -> str | None:
        name = self.config._experts_implementation
        if name not in _OWN_IMPLEMENTATIONS or not (
            name in (None, "eager") or is_own(functions[name], _EXPERTS_INTERFACE)
        ):
            return f"its experts implementation is {name}"
        if len(arguments) != 3:
            return "it was not called with three positional arguments"
        if reason := why_changed(self):
            return reason
        (x, ids, weights), up = arguments, up_weight(self)
        if not (
            (is_plain(x, FLOATS) and is_plain(ids, IDS, x) and is_plain(weights, FLOATS, x))
            and (is_plain(up, FLOATS, x) and is_plain(self.down_proj, FLOATS, x))
            and up.dim() == 3
            and dtype_in_product(x) == dtype_in_product(up)
        ):
            return linear.NOT_PLAIN
        per_expert = hinted(ids.numel() * up.shape[1] * up.shape[2]) // max(hinted(up.shape[0]), 1)
        if not wins_experts(x.device, dtype_of_products(self, up, ids), per_expert):
            return linear.NO_GAIN
        return why_intercepted()

    def forward(self: Any, *arguments: Any, **options: Any) -> Tensor:
        reason = why_not(self, () if options else arguments)
        result = attempt(reason, run_experts, self, *arguments)
        return original.forward(self, *arguments, **options) if result is None else result

    def reasons_at_best(self: Any) -> list[str | None]:
        x = self.down_proj.new_empty(1, 1)
        return [why_not(self, (x, x.long(), x))]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_experts, (original,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        why_unmatched(self)  # a new process has not tried the class yet

    members = {
        "forward": forward,
        "_why_unmatched": why_unmatched,
        "_reasons_at_best": reasons_at_best,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__module__": __name__,
    }
    return type(original.__name__, (original,), members)


def new_experts(original: type) -> Any:
    return object.__new__(_experts_class(original))


def has_experts_interface(kind: type) -> bool:
    """The decorator that gives a class this interface wraps its forward."""
    return is_own(vars(kind).get("forward"), _EXPERTS_INTERFACE)


def switched_class(kind: Any) -> type | None:
    if kind is pytorch_utils.Conv1D:
        return Conv1D
    return _experts_class(kind) if has_experts_interface(kind) else None
