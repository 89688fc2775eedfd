"""moe, sort_index and products with an activation, against their peers."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_gpuops as gpuops

from .case import Case, Data, Function

# A layer rounds its activation and its answers on the way.
_MAX_LAYER_ERROR = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-5}


def swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, -1)
    return functional.silu(gate) * value


def _torch_sort(ids: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    keys, order = ids.flatten().int().sort(stable=True)
    numbers = torch.arange(groups, dtype=torch.int32, device=ids.device)
    return order, torch.searchsorted(keys, numbers, right=True, out_int32=True)


def _looped(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    groups = rows.tensor_split(offsets[:-1].tolist())
    return torch.cat([group @ w.mT for group, w in zip(groups, weight.unbind(), strict=True)])


def _grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weight.mT, offsets)


def plain_experts(multiply: Function = _grouped_mm) -> Function:
    def layer(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        order, offsets = _torch_sort(ids, len(up))
        tokens, scales = order // ids.shape[1], weights.flatten().gather(0, order)[:, None]
        hidden = swiglu(multiply(x.index_select(0, tokens), up, offsets)) * scales
        return torch.zeros_like(x).index_add(0, tokens, multiply(hidden, down, offsets))

    return layer


def _composed(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """The layer on our single operators, with PyTorch's sort and activation."""
    order, offsets = _torch_sort(ids, len(up))
    tokens, scales = order // ids.shape[1], weights.flatten().gather(0, order)[:, None]
    hidden = swiglu(gpuops.grouped_matmul(x, up, offsets, tokens, None, True)) * scales
    answers = gpuops.grouped_matmul(hidden, down, offsets, None, None, True)
    return gpuops.scatter_sum(answers, tokens, x.shape[0])


def _liger(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, up, down, ids.int(), weights)


def _sonic(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    tokens = torch.arange(ids.numel(), dtype=torch.int32, device=x.device) // ids.shape[1]
    routing = weights.flatten(), tokens, ids.flatten().int()
    layer = up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    options = {"activation_type": ActivationType.SWIGLU, "concat_layout": True, "stream_id": None}
    return moe_general_routing_inputs(
        x, *routing, *layer, E=len(up), is_inference_mode_enabled=not x.requires_grad, **options
    )[0]


def _vllm(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe import fused_experts

    return fused_experts(x, up, down, weights.float(), ids.int())


def experts(data: Data, tokens: int, h: int, i: int, e: int, k: int) -> Case:
    """SwiGLU, with weights as transformers stores them. The sort is timed, and no router is."""

    def make_inputs() -> tuple[Any, ...]:
        weights, ids = data(tokens, e).softmax(-1).topk(k)
        return data(tokens, h), data(e, 2 * i, h) / h**0.5, data(e, h, i) / i**0.5, weights, ids

    def reference(*inputs: Tensor) -> Tensor:
        wide = torch.float32 if data.dtype.itemsize == 2 else torch.float64
        return plain_experts(_looped)(*(each.to(wide) for each in inputs[:4]), inputs[4])

    peers: dict[str, Function] = {"torch": plain_experts()}
    if data.device == "cpu":
        peers["loop"] = plain_experts(_looped)
    else:
        optional = {"liger_kernel": _liger, "sonicmoe": _sonic, "vllm": _vllm}
        peers["composed"] = _composed
        peers |= {name: peer for name, peer in optional.items() if find_spec(name)}
    touched = e * (1 - (1 - k / e) ** tokens)
    return Case(
        make_inputs,
        lambda x, up, down, weights, ids: gpuops.moe(x, up, down, ids, weights, None, None, True),
        peers,
        int((2 * tokens * h + 3 * touched * h * i) * data.dtype.itemsize),
        reference,
        3 * tokens * k * h * i,
        max_error=_MAX_LAYER_ERROR[data.dtype],
        leaves=4,
        without_backward=("vllm",),
        without_graph=("liger_kernel",),
    )


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "swiglu": swiglu,
}


def linear(data: Data, m: int, n: int, k: int, activation: Any) -> Case:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](functional.linear(x, weight, bias))

    peers: dict[str, Function] = {"torch": plain}
    if activation == "gelu_tanh":
        peers["cuBLASLt"] = lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True)
    return Case(
        lambda: (data(m, k), data(n, k) / k**0.5, data(n)),
        lambda x, weight, bias: gpuops.matmul(x, weight, bias, False, True, activation),
        peers,
        (m * k + n * k + m * n // (2 if activation == "swiglu" else 1)) * data.dtype.itemsize,
        lambda *inputs: plain(*(each.float() for each in inputs)),
        m * n * k,
        max_error=_MAX_LAYER_ERROR[data.dtype],
        leaves=3,
        without_backward=("cuBLASLt",),
    )


def sort_index(data: Data, count: int, groups: int) -> Case:
    return Case(
        lambda: (data.index(groups, count).int(),),
        lambda index: gpuops.sort_index(index, groups),
        {"sort": lambda index: _torch_sort(index, groups)},
        4 * (2 * count + groups),
    )
