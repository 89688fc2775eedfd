"""Pairs of cases, the second with ten times the bytes, the pieces or the indices of the first."""

from collections.abc import Callable
from functools import partial

import torch

from .case import Case, Data
from .copy_cases import concat, gather, scatter_sum, split, vstack
from .graph_cases import aggregate
from .rows import Rows


def growth_rows(device: str) -> Rows:
    f16, f32 = Data(device, torch.float16), Data(device, torch.float32)
    # The smaller case is already too large for the caches, which would flatter it.
    unit = 2 if device == "cuda" else 1
    families: dict[str, Callable[[int], Case]] = {
        "split bytes": lambda n: split(lambda: f16(4096 * unit * n, 6144), [4096, 1024, 1024]),
        "split pieces": lambda n: split(lambda: f32(64, 2000 * n), [2] * (1000 * n)),
        "concat pieces": lambda n: concat(lambda: [f16(64, 1 + i % 9) for i in range(1000 * n)]),
        "vstack pieces": lambda n: vstack(lambda: [f32(64) for _ in range(2000 * n)]),
        "gather indices": lambda n: gather(f32, (2_000_000, 32), 400_000 * unit * n),
        "scatter indices": lambda n: scatter_sum(f32, 200_000 * unit * n, 64, 50_000 * n, "skewed"),
        "scatter narrow": lambda n: scatter_sum(f32, 400_000 * n, 1, 50_000 * n),
        "graph edges": lambda n: aggregate(f32, 85_000 * unit, 700_000 * unit * n, 64),
    }
    return {f"{name} x{n}": partial(make, n) for name, make in families.items() for n in (1, 10)}
