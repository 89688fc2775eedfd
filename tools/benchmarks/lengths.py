"""Any number of tokens against the weights of real models, in four classes."""

from dataclasses import replace
from functools import partial

import torch

from .case import Case, Data
from .expert_cases import linear
from .product_cases import matmul
from .sweeps import Entry, Sweep

# As [N, K]: attention's projections, and both of the MLP's.
_WEIGHTS = {
    "Llama 3 8B": [(6144, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)],
    "Llama 3.2 1B": [(3072, 2048), (2048, 2048), (8192, 2048), (2048, 8192)],
    "Qwen3 8B": [(12288, 4096), (4096, 12288)],
    "Qwen3 0.6B": [(2048, 1024), (1024, 2048), (3072, 1024), (1024, 3072)],
    "BERT": [(768, 768), (2304, 768), (3072, 768), (768, 3072)],
    "ViT-L": [(1024, 1024), (4096, 1024), (1024, 4096)],
}
# The fewest and the most rows, and GPUOPS_MATMUL.
_CLASSES = {
    "few": (1, 64, "native"),
    "many": (65, 12_000, "native"),
    "activated": (33, 2300, "auto"),
    "invariant": (1, 12_000, "invariant"),
}


def _case(data: Data, group: str, sizes: tuple[int, int, int], activation: str | None) -> Case:
    case = linear(data, *sizes, activation) if activation else matmul(data, *sizes, "nt")
    return replace(case, group=group, multiplier=_CLASSES[group][2])


def length_rows(device: str, seed: int, count: int) -> list[Entry]:
    sweep, data = Sweep(seed), Data(device, torch.bfloat16)
    rows: list[Entry] = []
    weights = [each for model in _WEIGHTS.values() for each in model]
    for number in range(count):
        group = ["few", "many", "activated", "invariant", "many"][number % 5]
        activation = sweep.choice(["gelu", "swiglu"]) if group == "activated" else None
        n, k = sweep.choice([each for each in weights if each[0] > each[1] or not activation])
        sizes = sweep.spread(*_CLASSES[group][:2]), n * (1 + (activation == "swiglu")), k
        name = " ".join([group, *map(str, sizes), *filter(None, [activation])])
        rows.append((name, partial(_case, data, group, sizes, activation)))
    return rows
