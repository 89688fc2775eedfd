"""transformers' experts on moe."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe as integration

from .._core.arguments import trains
from .._core.torch_compat import constant_when_compiled, hinted
from .._ops.activation import OAI_ALPHA, Activation, Gate
from .._ops.grouped import grouped_matmul
from .._ops.index import gather
from .._ops.moe import moe
from .._ops.sort import sort_index
from .choice import dtype_in_product, is_invariant
from .steps import is_own, is_unpatched, why_not_skipped

# Exact types, since a subclass may compute something else.
_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_GATED: dict[Activation, Activation] = {"silu": "swiglu", "gelu_tanh": "geglu_tanh"}
# From so many tokens for each expert, autocast's faster products repay casting every expert.
_MIN_ROWS_TO_CAST = 64


def _has_gate(experts: Any) -> bool:
    return getattr(experts, "has_gate", True)  # before 5.3, all have one


def up_name(experts: Any) -> str:
    return "gate_up_proj" if _has_gate(experts) else "up_proj"


def up_weight(experts: Any) -> Tensor:
    return getattr(experts, up_name(experts))


def why_not_own(name: str, child: nn.Module) -> str | None:
    is_torchs = type(child).__module__.startswith("torch.nn")
    return why_not_skipped(child, name, "torch.nn" if is_torchs else "transformers")


def _calls_torchs_gelu(act_fn: nn.Module, function: Activation) -> bool:
    """transformers' GELUs keep the function that they call as `act`."""
    act, options = act_fn.act, {"approximate": "tanh"} if function == "gelu_tanh" else {}
    if isinstance(act, functools.partial):
        return act.func is nn.functional.gelu and act.keywords == options and not act.args
    return act is nn.functional.gelu and not options


def _function_of(act_fn: Any) -> Activation | None:
    function: Activation | None = "silu" if act_fn is nn.functional.silu else None
    if isinstance(act_fn, nn.Module) and not why_not_own("act_fn", act_fn):
        function = _ACTIVATIONS.get(type(act_fn))
    if function is None or (hasattr(act_fn, "act") and not _calls_torchs_gelu(act_fn, function)):
        return None
    is_torchs = is_unpatched(
        nn.functional, function.removesuffix("_tanh").removesuffix("2"), "torch.nn"
    )
    return function if is_torchs else None


@constant_when_compiled
def _owner_of(gate: Any) -> str:
    """The class of transformers that it was written in, or nothing."""
    return gate.__qualname__.removesuffix("._apply_gate") if is_own(gate, "transformers.") else ""


def _fused_gate(experts: Any) -> tuple[Gate | None, float | None]:
    """With its limit. None if moe cannot do exactly what the model does between and after the
    products."""
    function = _function_of(getattr(experts, "act_fn", None))
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in experts.__dict__:
        return None, None
    if not _has_gate(experts):
        return function, None
    gate, gated = type(experts)._apply_gate, _GATED.get(function or "none")
    if gate is integration._default_apply_gate:
        return gated if getattr(experts, "is_concatenated", True) else None, None
    limit = getattr(experts, "limit", None)
    if not (isinstance(limit, (int, float)) and limit > 0):
        return None, None
    if _owner_of(gate) == "GptOssExperts":
        return "swiglu_oai" if experts.alpha == OAI_ALPHA else None, float(limit)
    return gated if _owner_of(gate) == "DeepseekV4Experts" else None, float(limit)


def dtype_of_products(experts: Any, up: Tensor, ids: Tensor) -> torch.dtype:
    """Autocast would cast every expert in every call, and backward would keep the copy.

    transformers' `grouped_mm` ignores autocast. Its other ways cast just the experts that are
    picked, so for a few tokens it is quicker, and no less exact, to read the weights as they are.
    """
    cast = dtype_in_product(up)
    if cast == up.dtype or experts.config._experts_implementation in ("grouped_mm", "auto"):
        return up.dtype
    is_long = hinted(ids.numel()) >= _MIN_ROWS_TO_CAST * up.shape[0]
    return cast if is_long or is_invariant() else up.dtype


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, up = hidden_states, up_weight(experts)
    layer = experts, up, experts.down_proj, not experts.is_transposed
    if dtype_in_product(up) == dtype_of_products(experts, up, top_k_index):
        result = run_weights(*layer, x, top_k_index, top_k_weights)
    else:
        with torch.autocast(x.device.type, enabled=False):
            result = run_weights(*layer, x.to(up.dtype), top_k_index, top_k_weights)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def run_weights(
    experts: Any, up: Any, down: Any, transposed: bool, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The weights are tensors, or quantised ones that have a dtype."""
    up_bias = down_bias = None
    if experts.has_bias:
        up_bias = experts.gate_up_proj_bias if _has_gate(experts) else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    weights = weights if weights.dtype == up.dtype == x.dtype else weights.float()
    # The original's backward reads gathered copies, so the caller may write to these before it.
    if trains(x, weights, up, down, up_bias, down_bias):
        x, weights = x.clone(), weights.clone()
    activation, limit = _fused_gate(experts)
    if activation:
        return moe(x, up, down, ids, weights, up_bias, down_bias, transposed, activation, limit)

    order, offsets = sort_index(ids, up.shape[0], "pad")
    hidden = grouped_matmul(x, up, offsets, order // ids.shape[1], up_bias, transposed)
    hidden = experts._apply_gate(hidden) if _has_gate(experts) else experts.act_fn(hidden)
    outputs = grouped_matmul(hidden, down, offsets, None, down_bias, transposed)
    if getattr(experts, "has_post_expert_norm", False):
        sorted_ids = gather(ids.flatten(), order).clamp(0, up.shape[0] - 1)
        outputs = experts._apply_post_expert_norm(outputs, sorted_ids)
    inverse_order, _ = sort_index(order, order.shape[0])
    weights = weights.masked_fill((ids < 0) | (ids >= up.shape[0]), 0)
    return (gather(outputs, inverse_order.view_as(ids)) * weights.unsqueeze(2)).sum(1)
