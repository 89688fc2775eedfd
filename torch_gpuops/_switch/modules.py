"""Switches the classes of a model's modules, and back.

A class of ours has the original as its last base, and may have two methods:
    _why_unmatched    what in the module's settings keeps every call from us
    _reasons_at_best  the reasons, or None, for the calls that suit us best
One with `_stands_alone` has no original, and is never switched.
"""

import sys
import warnings
from collections import defaultdict
from importlib import import_module
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter, UninitializedParameter
from torch.torch_version import TorchVersion

from .. import nn
from .._core.arguments import FLOATS
from .steps import is_own

_Model = TypeVar("_Model", bound=Module)
_CLASSES = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if hasattr(torch.nn, name)
}
_OUR_PACKAGE = __name__.partition(".")[0]
# Each library's adapter, and the oldest release that it is tested with.
_LIBRARIES = {"torch_geometric": (".pyg", "2.5"), "transformers": (".transformers", "5.0")}
_MESSAGE_PASSING = "torch_geometric.nn.conv.message_passing"
_PRETRAINED = "transformers.modeling_utils"
_NO_ADAPTER = "we have no adapter for it"
_KEEPS_LOGITS = (
    "gpuops::accelerate: keep_logits=False has no effect here. It needs a causal language model of "
    "transformers that calls its loss_function, and whose forward has not been wrapped yet."
)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _library_of(kind: type) -> str:
    """Users write graph layers of their own, and experts on transformers' interface."""
    if any(each.__module__ == _MESSAGE_PASSING for each in kind.__mro__):
        return "torch_geometric"
    return _package_of(kind).removesuffix("_modules")


def _why_too_old(library: str) -> str | None:
    release, oldest = sys.modules[library].__version__, _LIBRARIES[library][1]
    is_old = TorchVersion(".".join(release.split(".")[:2])) < oldest
    return f"{library} {release} is older than {oldest}" if is_old else None


def _switched_class(kind: type) -> type | None:
    """Imports a library's adapter only for a class that comes from it."""
    library = _library_of(kind)
    if library not in _LIBRARIES or library not in sys.modules or _why_too_old(library):
        return _CLASSES.get(kind)
    return import_module(_LIBRARIES[library][0], __package__).switched_class(kind)


def is_switched(module: Module) -> bool:
    return any(_package_of(kind) == _OUR_PACKAGE for kind in type(module).__mro__)


def is_of_interest(module: Module) -> bool:
    """Whether a user would expect us to have something for it."""
    if hasattr(module, "_stands_alone"):
        return False
    kinds = type(module).__mro__
    return kinds[0].__name__.endswith("Experts") or any(
        each.__name__ in ("MessagePassing", "Conv1D") or _switched_class(each) for each in kinds
    )


def _holders_of_forward(module: Module) -> list[str]:
    """The instance's attributes that hold its class's bound forward, as wrappers keep it."""
    return [
        name
        for name, value in vars(module).items()
        if type(value) is MethodType
        and (value.__self__ is module and value.__func__ is type(module).forward)
    ]


def _has_foreign_forward(module: Module) -> bool:
    """`device_map` wraps forward, but calls the one that it keeps as `_old_forward`."""
    holders, forward = _holders_of_forward(module), vars(module).get("forward")
    if is_own(getattr(forward, "func", None), "accelerate.hooks"):
        return "_old_forward" not in holders
    return forward is not None and "forward" not in holders


def why_left(module: Module) -> str | None:
    """For a module of interest, switched or not: what keeps every call from us."""
    kind = type(module)
    switched: Any = kind if is_switched(module) else _switched_class(kind)
    if switched is None:
        if _library_of(kind) in _LIBRARIES and (reason := _why_too_old(_library_of(kind))):
            return reason
        return "it is a subclass" if any(map(_switched_class, kind.__mro__)) else _NO_ADAPTER
    if _has_foreign_forward(module):
        return "its forward has been replaced"
    for weight in module.parameters(recurse=False):
        if type(weight) not in (Parameter, UninitializedParameter) or weight.dtype not in FLOATS:
            return "its weight is quantised, or is not a plain floating tensor"
    return switched._why_unmatched(module) if hasattr(switched, "_why_unmatched") else None


def _why_never_now(module: Any) -> str | None:
    """Asks the code that decides about our best calls. A later `.to()` may change its answer."""
    if any(type(each) is UninitializedParameter or each.is_meta for each in module.parameters()):
        return None
    reasons = []
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            reasons += module._reasons_at_best()
    return reasons[-1] if all(reasons) else None


def change_class(module: Module, kind: type[Module]) -> None:
    holders = _holders_of_forward(module)
    module.__class__ = kind
    for name in holders:
        vars(module)[name] = MethodType(kind.forward, module)
    if hasattr(module, "_drop_generated_propagate"):
        module._drop_generated_propagate()  # type: ignore[operator]


def _switch(module: Module) -> str:
    if reason := why_left(module):
        return f"left, because {reason}"
    if is_switched(module):
        return "already switched"
    change_class(module, _switched_class(type(module)))  # type: ignore[arg-type]
    return "switched"


def _causal_lm_adapter(module: Module) -> Any:
    """None unless the module is one of transformers' causal language models."""
    if not any(kind.__module__ == _PRETRAINED for kind in type(module).__mro__):
        return None
    if _why_too_old("transformers"):
        return None
    adapter = import_module(".causal_lm", __package__)
    return adapter if adapter.is_language_model(module) else None


def check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"gpuops::{function}: model must be a torch.nn.Module, not {type(model).__name__}"
        )


def accelerate(model: _Model, verbose: bool = False, keep_logits: bool = True) -> _Model:
    """Switches the model's linear layers, embeddings, experts, graph layers and loss, in place.

    No parameter changes. Each call then runs on our operators if they match it exactly and are
    faster, and otherwise on PyTorch's. ``verbose`` prints what was switched, what was left, and
    why. ``explain`` says the same of each call. With ``keep_logits=False``, a language model of
    transformers that is given labels returns ``logits=None``, and never makes them.
    """
    check_model("accelerate", model)
    outcomes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        if not is_of_interest(module):
            continue
        outcome = _switch(module)
        if verbose and outcome.endswith("switched") and (reason := _why_never_now(module)):
            outcome = f"no call is ours as the module is now, because {reason}"
        outcomes[type(module).__name__, outcome].append(name or "the model")
    drops_logits = False
    for name, module in model.named_modules():
        if adapter := _causal_lm_adapter(module):
            drops = not (keep_logits or _has_foreign_forward(module))
            for change in adapter.classes_for(module, not drops):
                change_class(*change)
            outcome = (
                adapter.switch_loss(module) + ", and given labels it returns no logits" * drops
            )
            outcomes[type(module).__name__, outcome].append(name or "the model")
            drops_logits |= drops
    if not (keep_logits or drops_logits):
        warnings.warn(_KEEPS_LOGITS, stacklevel=2)
    if verbose:
        lines = [
            f"{kind} ({names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}): {outcome}"
            for (kind, outcome), names in outcomes.items()
        ]
        print("\n".join(lines) or "The model has no module that can be switched.")
    return model


def restore(model: _Model) -> _Model:
    """Undoes ``accelerate``, in place."""
    check_model("restore", model)
    for module in model.modules():
        if adapter := _causal_lm_adapter(module):
            for change in adapter.classes_for(module, keep_logits=True):
                change_class(*change)
            adapter.restore_loss(module)
        if _package_of(type(module)) == _OUR_PACKAGE and not hasattr(module, "_stands_alone"):
            change_class(module, type(module).__bases__[-1])
    return model
