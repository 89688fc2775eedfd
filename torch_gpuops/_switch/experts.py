"""transformers' experts on moe."""

from typing import Any

from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe as integration

from .. import gather, grouped_matmul, moe, sort_index
from .._ops.activation import Activation

# Exact types, since a subclass may compute something else.
_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_GATED: dict[Activation, Activation] = {"silu": "swiglu", "gelu_tanh": "geglu_tanh"}


def _fused_activation(experts: Any) -> Activation | None:
    """None if moe cannot do exactly what the model does between and after the products."""
    function = _ACTIVATIONS.get(type(getattr(experts, "act_fn", None)))
    if function is None or getattr(experts, "has_post_expert_norm", False):
        return None
    if not experts.has_gate:
        return function
    gate = getattr(experts._apply_gate, "__func__", None)
    is_plain = gate is integration._default_apply_gate and getattr(experts, "is_concatenated", True)
    return _GATED.get(function) if is_plain else None


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down, transposed = getattr(experts, name), experts.down_proj, not experts.is_transposed
    up_bias, down_bias = (
        (getattr(experts, f"{name}_bias"), experts.down_proj_bias)
        if experts.has_bias
        else (None, None)
    )
    x, ids = hidden_states, top_k_index
    weights = top_k_weights if top_k_weights.dtype == up.dtype == x.dtype else top_k_weights.float()
    if activation := _fused_activation(experts):
        result = moe(x, up, down, ids, weights, up_bias, down_bias, transposed, activation)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    order, offsets = sort_index(ids, up.shape[0], "pad")
    hidden = grouped_matmul(x, up, offsets, order // ids.shape[1], up_bias, transposed)
    hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
    outputs = grouped_matmul(hidden, down, offsets, None, down_bias, transposed)
    if getattr(experts, "has_post_expert_norm", False):
        sorted_ids = gather(ids.flatten(), order).clamp(0, up.shape[0] - 1)
        outputs = experts._apply_post_expert_norm(outputs, sorted_ids)
    inverse_order, _ = sort_index(order, order.shape[0])
    weights = weights.masked_fill((ids < 0) | (ids >= up.shape[0]), 0)
    return (gather(outputs, inverse_order.view_as(ids)) * weights.unsqueeze(2)).sum(1).to(x.dtype)
