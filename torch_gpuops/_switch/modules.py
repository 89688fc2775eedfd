"""Switches the classes of a model's modules, and back."""

import sys
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter, UninitializedParameter

from .. import nn
from .choice import FLOATS

_Model = TypeVar("_Model", bound=Module)
_CLASSES = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
_OUR_PACKAGE = __name__.partition(".")[0]


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _switched_class(kind: type) -> type | None:
    """Imports a library's subclasses only for a class that comes from it."""
    if _package_of(kind) == "torch_geometric":
        from . import pyg

        return pyg.switched_class(kind)
    # A model with its own code may use transformers' interface for its experts.
    if _package_of(kind).startswith("transformers") and "transformers" in sys.modules:
        from . import transformers

        return transformers.switched_class(kind)
    return _CLASSES.get(kind)


def _why_unmatched(module: Any) -> str | None:
    if "forward" in vars(module):
        return "its forward has been replaced"
    for weight in module.parameters(recurse=False):
        if type(weight) not in (Parameter, UninitializedParameter) or weight.dtype not in FLOATS:
            return "its weight is quantised, or is not a plain floating tensor"
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        if module.max_norm is not None or module.scale_grad_by_freq:
            return "it has max_norm or scale_grad_by_freq"
        return "its max does not share ties" if getattr(module, "mode", None) == "max" else None
    if _package_of(type(module)) == "torch_geometric":
        from . import pyg

        return pyg.why_unmatched(module)
    return None


def _switch(module: Module) -> str | None:
    """What became of it, or None for a kind of module that we have nothing for."""
    kind = type(module)
    if _package_of(kind) == _OUR_PACKAGE:
        return "already switched"
    switched = _switched_class(kind)
    if switched is None:
        is_subclass = any(_switched_class(base) for base in kind.__mro__[1:])
        return "left, because it is a subclass" if is_subclass else None
    if reason := _why_unmatched(module):
        return f"left, because {reason}"
    module.__class__ = switched
    return "switched"


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"gpuops::{function}: model must be a torch.nn.Module, not {type(model).__name__}"
        )


def accelerate(model: _Model, verbose: bool = False) -> _Model:
    """Switches the model's linear layers, embeddings, experts and graph convolutions, in place.

    Only the modules' classes change. Each call then runs on our operators if they match it exactly
    and are faster, and otherwise on PyTorch's. ``verbose`` prints what was switched, what was left,
    and why.
    """
    _check_model("accelerate", model)
    outcomes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        if outcome := _switch(module):
            outcomes[type(module).__name__, outcome].append(name or "the model")
    if verbose:
        lines = [
            f"{kind} ({names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}): {outcome}"
            for (kind, outcome), names in outcomes.items()
        ]
        print("\n".join(lines) or "The model has no module that can be switched.")
    return model


def restore(model: _Model) -> _Model:
    """Undoes ``accelerate``, in place."""
    _check_model("restore", model)
    for module in model.modules():
        if _package_of(type(module)) == _OUR_PACKAGE:
            module.__class__ = type(module).__bases__[-1]
    return model
