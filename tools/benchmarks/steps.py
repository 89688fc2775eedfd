"""Whole float32 training steps, with their optimizers: accelerate beside the same plain model."""

import copy
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

from .case import Case, Data, Function


def _adam(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.Adam(model.parameters(), fused=True)]


@dataclass
class Training:
    model: nn.Module
    batches: list[Any]
    make_optimizers: Callable[[Any], Iterable[torch.optim.Optimizer]] = _adam
    max_error: float = 1e-3

    def stepper(self, wrap: Callable[[nn.Module], Any]) -> Function:
        """Each trains a copy of its own, on the same batches in the same order."""
        model = copy.deepcopy(self.model)
        call, optimizers = wrap(model), self.make_optimizers(model)
        batches = itertools.cycle(self.batches)

        def step() -> Tensor:
            model.zero_grad()
            result = call(*next(batches))
            result.square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            return result.detach()

        return step


class _Recommender(nn.Module):
    def __init__(self, rows: list[int], is_sparse: bool) -> None:
        super().__init__()
        widths = [(16, 32, 64, 128)[i % 4] for i in range(len(rows))]
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(*each, mode="sum", sparse=is_sparse)
            for each in zip(rows, widths, strict=True)
        )
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(64 + sum(widths), 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense: Tensor, ids: list[Tensor], offsets: Tensor) -> Tensor:
        bags = [bag(each, offsets) for bag, each in zip(self.bags, ids, strict=True)]
        return self.top(torch.cat([self.bottom(dense), *bags], 1))


def _recommender(batch: int, bag: int, gradients: str, data: Data) -> Training:
    largest = 500_000 if data.device == "cuda" else 50_000
    rows = [(largest, largest // 5, 10_000, 1000, 20)[i % 5] for i in range(26)]
    offsets = torch.arange(batch, device=data.device) * bag
    batches = [
        (data(batch, 13), [data.index(n, batch * bag, pattern="skewed") for n in rows], offsets)
        for _ in range(2)
    ]

    def optimizers(model: _Recommender) -> list[torch.optim.Optimizer]:
        others = _adam(nn.ModuleList([model.bottom, model.top]))
        is_left_out = gradients == "sparse, no optimizer"
        return others if is_left_out else [*others, torch.optim.Adagrad(model.bags.parameters())]

    return Training(_Recommender(rows, gradients != "dense"), batches, optimizers)


def _case(make: Callable[[Data], Training], device: str) -> Case:
    training = make(Data(device, torch.float32))
    training.model.to(device)
    plain = training.stepper(lambda model: model)
    return Case(
        tuple,
        training.stepper(gpuops.accelerate),
        {"plain": plain},
        moved_bytes=0,
        reference=plain,
        max_error=training.max_error,
        compile_model=lambda: (
            training.stepper(partial(torch.compile, backend="gpuops")),
            training.stepper(torch.compile),
        ),
    )


def step_rows(device: str) -> dict[str, Callable[[], Case]]:
    part = 1 if device == "cuda" else 8
    steps: dict[str, Callable[[Data], Training]] = {
        f"recommender {batch // part}x{bag} {kind}": partial(_recommender, batch // part, bag, kind)
        for batch, bag in ((2048, 1), (8192, 20))
        for kind in ("sparse", "dense", "sparse, no optimizer")
    }
    if find_spec("torch_geometric"):
        from .graph_steps import graph_steps

        steps |= graph_steps(device)
    return {name: partial(_case, make, device) for name, make in steps.items()}
