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


def adam(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.Adam(model.parameters(), fused=True)]


@dataclass
class Training:
    model: nn.Module
    batches: list[Any]
    make_optimizers: Callable[[Any], Iterable[torch.optim.Optimizer]] = adam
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
    from .recommender import recommender_steps

    steps = recommender_steps(device)
    if find_spec("torch_geometric"):
        from .graph_steps import graph_steps

        steps |= graph_steps(device)
    return {name: partial(_case, make, device) for name, make in steps.items()}
