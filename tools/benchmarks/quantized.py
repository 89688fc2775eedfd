"""Products and experts on quantised weights, beside the same calls on plain ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_gpuops as gpuops

from .case import Case, Data, Function
from .quantized_models import quantized_model_rows

_FORMATS = "fp8", "int4", "mxfp4"
_GROUP = 128


def _pytorchs_int4(weight: gpuops.Quantized) -> tuple[Tensor, Tensor]:
    """The same weight, as PyTorch's kernel needs it repacked."""
    scales = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], -1).contiguous()
    if weight.values.is_cuda:
        high_first = weight.values << 4 | weight.values >> 4
        return torch._convert_weight_to_int4pack(high_first, 8), scales
    codes = torch.stack([weight.values & 15, weight.values >> 4], -1).flatten(1)
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), scales


def _dense(format: Any, rows: int, n: int, k: int, data: Data) -> Case:
    has_int4_peer = format == "int4" and data.dtype == torch.bfloat16 and rows <= 64
    kernel = (
        torch._weight_int4pack_mm if data.device == "cuda" else torch._weight_int4pack_mm_for_cpu
    )

    def make_inputs() -> tuple[Any, ...]:
        weight = gpuops.quantize(data(n, k), format)
        repacked = _pytorchs_int4(weight) if has_int4_peer else None
        return data(rows, k), weight, weight.dequantize(data.dtype), repacked

    peers: dict[str, Function] = {
        "plain": lambda x, _, plain, __: functional.linear(x, plain),
        "plain, ours": lambda x, _, plain, __: gpuops.matmul(x, plain, transpose_b=True),
    }
    if has_int4_peer:
        peers["int4pack"] = lambda x, _, __, repacked: kernel(x, repacked[0], _GROUP, repacked[1])
    return Case(
        make_inputs,
        lambda x, weight, *_: gpuops.matmul(x, weight, transpose_b=True),
        peers,
        moved_bytes=n * k // (1 if format == "fp8" else 2),
        reference=lambda x, weight, *_: x.float() @ weight.dequantize(torch.float32).T,
        products=rows * n * k,
        compiles=False,
    )


def _experts(format: Any, tokens: int, sizes: tuple[int, int, int, int], data: Data) -> Case:
    h, i, experts, picked = sizes
    packed = [
        gpuops.quantize(data(experts, n, k) / math.sqrt(k), format) for n, k in ((2 * i, h), (h, i))
    ]
    plain = [each.dequantize(data.dtype) for each in packed]

    def make_inputs() -> tuple[Any, ...]:
        weights, ids = data(tokens, experts).softmax(-1).topk(picked)
        return data(tokens, h), ids, weights

    def layer(weights: list[Any], x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return gpuops.moe(x, weights[0], weights[1], ids, shares, transpose_weight=True)

    return Case(
        make_inputs,
        partial(layer, packed),
        {"plain, ours": partial(layer, plain)},
        moved_bytes=3 * h * i * min(experts, tokens * picked) // (1 if format == "fp8" else 2),
        reference=partial(layer, plain),
        products=3 * h * i * tokens * picked,
        compiles=False,
        max_error=2**-6,
    )


def quantized_rows(device: str) -> dict[str, Callable[[], Case]]:
    data, on_gpu = Data(device, torch.bfloat16), device == "cuda"
    n, k = (12_288, 4096) if on_gpu else (4096, 14_336)
    rows: dict[str, Callable[[], Case]] = {}
    for format, count in (
        (f, m) for f in _FORMATS for m in ((1, 16, 64, 256, 4096) if on_gpu else (1, 4, 16, 256))
    ):
        rows[f"{format} {count} rows"] = partial(_dense, format, count, n, k, data)
    if not on_gpu:
        rows["int4 1 row, float32"] = partial(_dense, "int4", 1, n, k, Data(device, torch.float32))
    layers = [
        ("fp8", (2048, 768, 128 if on_gpu else 32, 8), 16_384),
        ("mxfp4", (2880, 2880, 32 if on_gpu else 8, 4), 8192),
    ]
    for format, sizes, many in layers:
        for tokens in (1, 16, 256, many)[: 4 if on_gpu else 3]:
            rows[f"{format} experts, {tokens} tokens"] = partial(
                _experts, format, tokens, sizes, data
            )
    return rows | quantized_model_rows(data)
