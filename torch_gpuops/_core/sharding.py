"""Registers the rules for DTensor, once a program has imported it."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Size
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from . import torch_compat
from .labels import Labelling, Labels
from .operator import Rule, operators


def _place(labels: Labels, label: Hashable, otherwise: Placement) -> Placement:
    return Shard(labels.index(label)) if label in labels else otherwise


def _choices(rule: Rule, *shapes: Any) -> tuple[list[list[Placement]], int | None]:
    """For one dimension of the mesh: the placement of the result, then of each input."""
    result, inputs, bias, pieces = rule(*shapes)
    biases = [] if bias is None else [bias]
    choices: list[list[Placement]] = [[Replicate()] * (1 + len(inputs + biases))]
    for label in dict.fromkeys(x for labels in inputs for x in labels if x is not None):
        lacking = Replicate() if label in result else Partial()
        choices.append(
            [
                _place(result, label, lacking),
                *(_place(labels, label, Replicate()) for labels in inputs),
                *(_place(labels, label, lacking) for labels in biases),
            ]
        )
    return choices, pieces


def _whole(results: int, *arguments: Any) -> Labelling:
    inputs: list[Labels] = [[] for each in arguments if isinstance(each, Size)]
    return Labelling([], inputs, pieces=results if results > 1 else None)


for _each in operators:
    _label = _each.label or partial(_whole, torch_compat.count_results(_each.overload))
    torch_compat.register_sharding(_each.overload, partial(_choices, _label))
