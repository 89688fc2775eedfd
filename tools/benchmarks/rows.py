"""The named workloads. Each stands for a class of shapes."""

import random
from collections.abc import Callable
from functools import partial

import torch

from .case import Case, Data
from .copy_cases import batched_gather, concat, gather, scatter_sum, split, vstack
from .expert_cases import experts, linear, sort_index
from .graph_cases import aggregate, aggregate_heads, bags, edge_softmax
from .product_cases import grouped_matmul, matmul, with_backward

Rows = dict[str, Callable[[], Case]]
_DTYPES = torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64
_RAGGED = random.Random(0).choices(range(1, 97), k=400)
_QKV = [4096, 1024, 1024]


def _with_backward_rows(rows: Rows) -> Rows:
    def both(make: Callable[[], Case]) -> Case:
        return with_backward(make())

    return rows | {f"{name} + backward": partial(both, make) for name, make in rows.items()}


def gpu_rows(device: str) -> Rows:
    u8, f16, bf16, f32, _ = (Data(device, dtype) for dtype in _DTYPES)
    return {
        "split qkv": lambda: split(lambda: bf16(16384, 6144), _QKV),
        "split halves": lambda: split(lambda: bf16(8192, 28672), [14336] * 2),
        "split 400 ragged": lambda: split(lambda: f16(4096, sum(_RAGGED)), _RAGGED),
        "split rgb": lambda: split(lambda: u8(64, 512, 512, 3), [1, 1, 1]),
        "split yolo": lambda: split(lambda: f16(64, 25200, 85), [2, 2, 1, 80]),
        "split 1000 rows": lambda: split(lambda: f32(64000, 256), [64] * 1000, 0),
        "split decode": lambda: split(lambda: bf16(8, 6144), _QKV),
        "concat 2 large": lambda: concat(lambda: [bf16(8192, 8192) for _ in range(2)], 0),
        "concat kv step": lambda: concat(lambda: [bf16(16, 32, n, 128) for n in (2047, 1)], 2),
        "concat 400 ragged": lambda: concat(lambda: [f16(4096, width) for width in _RAGGED]),
        "concat skewed": lambda: concat(lambda: [f32(n) for n in [2**25] + [1000] * 100]),
        "concat mla strided": lambda: concat(
            lambda: [bf16(8192, 64, 192)[..., :128] for _ in range(2)]
        ),
        "concat mla broadcast": lambda: concat(
            lambda: [bf16(8192, 128, 256)[..., :128], bf16(8192, 1, 64).expand(-1, 128, -1)]
        ),
        "concat transposed": lambda: concat(lambda: [bf16(4096, 2048).mT for _ in range(8)], 0),
        "concat xyz": lambda: concat(lambda: [f32(2**24, 1) for _ in range(3)]),
        "vstack 4096x1024": lambda: vstack(lambda: [f32(1024) for _ in range(4096)]),
        "vstack 512 strided": lambda: vstack(lambda: [f32(32768)[::2] for _ in range(512)]),
        "gather embedding": lambda: gather(bf16, (128256, 4096), 16384),
        "gather 16 wide": lambda: gather(f32, (10_000_000, 16), 2_000_000),
        "gather 100 wide f16": lambda: gather(f16, (2449029, 100), 1_000_000),
        "gather 602 wide": lambda: gather(f32, (232965, 602), 100_000),
        "gather middle": lambda: gather(bf16, (256, 4096, 128), 2048, 1),
        "gather last": lambda: gather(f16, (8192, 8192), 4096, 1),
        "gather batched": lambda: batched_gather(bf16, 256, 1024, 768, 256),
        "gather decode": lambda: gather(bf16, (128256, 4096), 8),
        "scatter tokens": lambda: scatter_sum(bf16, 65536, 768, 50257, "skewed"),
        "scatter few rows": lambda: scatter_sum(f32, 1_000_000, 256, 16),
        "scatter graph": lambda: scatter_sum(f32, 1166243, 128, 169343, "skewed"),
        "scatter hot row": lambda: scatter_sum(bf16, 7_770_000, 128, 1_720_000, "hot"),
        "scatter moe": lambda: scatter_sum(bf16, 131072, 4096, 16384),
        "matmul 4096 nt": lambda: matmul(bf16, 4096, 4096, 4096, "nt"),
        "matmul 4096 nn": lambda: matmul(bf16, 4096, 4096, 4096, "nn"),
        "matmul 4096 tn": lambda: matmul(bf16, 4096, 4096, 4096, "tn"),
        "matmul 4096 tt": lambda: matmul(f16, 4096, 4096, 4096, "tt"),
        "matmul 8192 nt": lambda: matmul(bf16, 8192, 8192, 8192, "nt"),
        "matmul mlp bias": lambda: matmul(bf16, 8192, 14336, 4096, "nt", bias=True),
        "matmul bert bias": lambda: matmul(f16, 4096, 3072, 768, "nt", bias=True),
        "matmul 1024": lambda: matmul(bf16, 1024, 1024, 1024),
        "matmul m1": lambda: matmul(bf16, 1, 4096, 4096, "nt"),
        "matmul router": lambda: matmul(bf16, 4, 256, 7168, "nt"),
        "matmul m16": lambda: matmul(bf16, 16, 14336, 4096, "nt"),
        "matmul m128": lambda: matmul(bf16, 128, 4096, 14336, "nt"),
        "matmul vocab 50257": lambda: matmul(bf16, 8192, 50257, 768, "nt"),
        "matmul odd": lambda: matmul(bf16, 4095, 4097, 4099),
        "matmul deep k": lambda: matmul(bf16, 256, 256, 131072, "tn"),
        "matmul batched": lambda: matmul(bf16, 512, 512, 64, "nt", batch=(384,)),
        "matmul f32 4096": lambda: matmul(f32, 4096, 4096, 4096),
        "matmul f32 bias": lambda: matmul(f32, 8192, 3072, 768, "nt", bias=True),
        "matmul f32 batched": lambda: matmul(f32, 512, 512, 512, batch=(64,)),
        "sort experts": lambda: sort_index(f32, 131072, 128),
        "sort edges": lambda: sort_index(f32, 2_300_000, 170_000),
        "moe 256 tokens": lambda: experts(bf16, 256, 2048, 768, 128, 8),
        "moe 16 tokens": lambda: experts(bf16, 16, 2048, 768, 128, 8),
        "moe 1 token": lambda: experts(bf16, 1, 2048, 768, 128, 8),
    } | _with_backward_rows(
        {
            "moe fine": lambda: experts(bf16, 24576, 1536, 256, 128, 8),
            "moe qwen": lambda: experts(bf16, 16384, 2048, 768, 128, 8),
            "moe mixtral": lambda: experts(bf16, 8192, 4096, 14336, 8, 2),
            "linear gelu": lambda: linear(bf16, 16384, 3072, 768, "gelu"),
            "linear gelu_tanh": lambda: linear(bf16, 8192, 4096, 1024, "gelu_tanh"),
            "linear swiglu": lambda: linear(bf16, 16384, 6144, 1024, "swiglu"),
            "grouped mixtral": lambda: grouped_matmul(bf16, 8192, 4096, 8, 4096, 14336),
            "grouped qwen": lambda: grouped_matmul(bf16, 65536, 8192, 128, 2048, 1536),
            "grouped rgcn": lambda: grouped_matmul(bf16, 2_000_000, 500_000, 100, 128, 128),
            "grouped rgcn f32": lambda: grouped_matmul(f32, 1_000_000, 500_000, 100, 128, 128),
            "graph arxiv": lambda: aggregate(f32, 170_000, 2_300_000, 128, "weighted"),
            "graph dense": lambda: aggregate(f32, 233_000, 50_000_000, 128),
            "graph products": lambda: aggregate(f32, 2_450_000, 60_000_000, 100, "mean"),
            "graph bf16": lambda: aggregate(bf16, 500_000, 10_000_000, 256, "weighted"),
            "graph max": lambda: aggregate(f32, 170_000, 2_300_000, 128, "max"),
            "graph heads": lambda: aggregate_heads(f32, 170_000, 2_300_000, 8, 32),
            "softmax edges": lambda: edge_softmax(f32, 170_000, 2_300_000, 8),
            "bags wide": lambda: bags(f32, 2_000_000, 128, 106_496, 39, 1.05),
            "bags narrow": lambda: bags(f16, 10_000_000, 32, 1_000_000, 9),
        }
    )


def cpu_rows(device: str) -> Rows:
    u8, f16, bf16, f32, f64 = (Data(device, dtype) for dtype in _DTYPES)
    return {
        "split qkv": lambda: split(lambda: f32(1024, 6144), _QKV),
        "split 400 ragged": lambda: split(lambda: f32(512, sum(_RAGGED)), _RAGGED),
        "split rgb": lambda: split(lambda: u8(8, 512, 512, 3), [1, 1, 1]),
        "split decode": lambda: split(lambda: f32(8, 6144), _QKV),
        "concat 2 large": lambda: concat(lambda: [f32(2048, 4096) for _ in range(2)], 0),
        "concat 400 ragged": lambda: concat(lambda: [f32(512, width) for width in _RAGGED]),
        "concat transposed": lambda: concat(lambda: [f32(1024, 512).mT for _ in range(8)], 0),
        "concat xyz": lambda: concat(lambda: [f32(2**20, 1) for _ in range(3)]),
        "vstack 4096x256": lambda: vstack(lambda: [f32(256) for _ in range(4096)]),
        "gather embedding": lambda: gather(f32, (50257, 768), 8192),
        "gather 16 wide": lambda: gather(f32, (2_000_000, 16), 200_000),
        "gather last": lambda: gather(f32, (1024, 4096), 2048, 1),
        "scatter tokens": lambda: scatter_sum(f32, 8192, 768, 8192, "skewed"),
        "scatter graph": lambda: scatter_sum(f32, 400_000, 64, 50_000, "skewed"),
        "matmul 1024": lambda: matmul(f32, 1024, 1024, 1024),
        "matmul tn": lambda: matmul(f32, 768, 768, 2048, "tn"),
        "matmul bert bias": lambda: matmul(f32, 512, 3072, 768, "nt", bias=True),
        "matmul m1": lambda: matmul(f32, 1, 4096, 4096, "nt"),
        "matmul 64": lambda: matmul(f32, 64, 64, 64),
        "matmul f64 1024": lambda: matmul(f64, 1024, 1024, 1024),
        "matmul bf16 1024": lambda: matmul(bf16, 1024, 1024, 1024, "nt"),
        "matmul f16 512": lambda: matmul(f16, 512, 512, 512),
    } | _with_backward_rows(
        {
            "grouped rgcn": lambda: grouped_matmul(f32, 100_000, 50_000, 100, 128, 128),
            "moe small": lambda: experts(f32, 2048, 256, 128, 16, 2),
            "graph small": lambda: aggregate(f32, 50_000, 700_000, 128, "weighted"),
            "graph max": lambda: aggregate(f32, 50_000, 700_000, 64, "max"),
            "softmax edges": lambda: edge_softmax(f32, 50_000, 700_000, 8),
            "bags wide": lambda: bags(f32, 200_000, 128, 8192, 39, 1.05),
        }
    )
