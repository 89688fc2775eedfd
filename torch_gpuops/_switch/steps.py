"""Whether the steps that we would replace are still their library's own.

A function here, or elsewhere in this package, whose name starts with `why` returns the reason to
leave a call alone, or None. `accelerate` and `explain` print those reasons.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .._core import torch_compat

# A call of `explain` that is under way adds a function, which hears why a call is not ours.
listeners: list[Callable[[str], None]] = []
HOOKS_PER_LISTENER = 2
LEFT_TO_LOSS = "left its product to the loss"
_Result = TypeVar("_Result")
# By their owner and their names: how to read some functions, and those that were last found there.
_verified: dict[tuple[Any, tuple[str, ...]], tuple[Any, Any]] = {}


@torch_compat.constant_when_compiled
def is_own(function: object, library: str) -> bool:
    """Whether it was written there. `functools.wraps` copies a name, but not the globals."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__", "").startswith(library)
    return type(function) is BuiltinFunctionType


@functools.cache
def _belongs_to(owner: type | ModuleType, name: str, function: Any, library: str) -> bool:
    holder, _, own_name = function.__qualname__.rpartition(".")
    if not isinstance(owner, type):
        return own_name == name and is_own(function, library)
    return holder in ("", *(each.__name__ for each in owner.__mro__)) and is_own(function, library)


@torch_compat.constant_when_compiled
def is_unpatched(owner: type | ModuleType, name: str, library: str) -> bool:
    """For a method or a module's function, which another of the library's may also stand in for."""
    function = getattr(owner, name)
    is_function = type(function) in (FunctionType, BuiltinFunctionType)
    return is_function and _belongs_to(owner, name, function, library)


def _are_as_verified(owner: type | ModuleType, names: tuple[str, ...]) -> bool:
    """One comparison, in place of several calls for each name."""
    read, functions = _verified.get((owner, names), (None, None))
    return read is not None and read(owner) == functions


def _first_patched(owner: type | ModuleType, names: tuple[str, ...], library: str) -> str | None:
    for name in names:
        if not is_unpatched(owner, name, library):
            return name
    if not is_dynamo_compiling():
        read = attrgetter(*names)
        _verified[owner, names] = read, read(owner)
    return None


def why_patched(owner: ModuleType, names: tuple[str, ...], library: str) -> str | None:
    if not is_dynamo_compiling() and _are_as_verified(owner, names):
        return None
    name = _first_patched(owner, names, library)
    return name and f"{owner.__name__}.{name} has been patched"


def why_replaced(module: Module, names: tuple[str, ...], library: str) -> str | None:
    """For methods, which an attribute of the instance or a patch of a class may have replaced."""
    kind, attributes, is_compiled = type(module), module.__dict__, is_dynamo_compiling()
    for name in names:
        if name in attributes:
            return f"its {name} has been replaced"
        if is_compiled:
            getattr(module, name)  # Dynamo guards on an attribute only once it is read
    if not is_compiled and _are_as_verified(kind, names):
        return None
    patched = _first_patched(kind, names, library)
    return patched and f"its {patched} has been replaced"


def only_moves_inputs(module: Any) -> bool:
    """Whether its own `forward` is what `device_map` puts around the class's."""
    return (
        type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
        and is_own(getattr(module.forward, "func", None), "accelerate.hooks")
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )


def why_class_not_skipped(kind: type, name: str, library: str) -> str | None:
    if torch_compat.count_global_hooks() > HOOKS_PER_LISTENER * len(listeners):
        return f"a hook for all modules would miss its {name}"
    is_own_forward = is_unpatched(kind, "forward", library)
    return None if is_own_forward else f"the forward of its {name} has been replaced"


def why_instance_not_skipped(child: Module, name: str) -> str | None:
    if torch_compat.has_hooks(child):
        return f"its {name} has a hook"
    is_wrapped = "forward" in child.__dict__ and not only_moves_inputs(child)
    return f"the forward of its {name} has been replaced" if is_wrapped else None


def why_not_skipped(child: Module, name: str, library: str) -> str | None:
    """For a submodule whose work we would do without calling it."""
    reason = why_instance_not_skipped(child, name)
    return reason or why_class_not_skipped(type(child), name, library)


def why_intercepted() -> str | None:
    if torch.jit.is_tracing():
        return "torch.jit is tracing it"
    return "a TorchFunctionMode is active" if torch_compat.has_function_mode() else None


def why_parametrised(module: Module) -> str | None:
    """We read a weight to decide, and the original would then compute it a second time."""
    return "its weight is parametrised" if "parametrizations" in module._modules else None


def report(reason: str) -> None:
    for listener in listeners:
        listener(reason)


def attempt(reason: str | None, compute: Callable[..., _Result], *arguments: Any) -> _Result | None:
    """Computes, unless there is a reason not to. None means that the original must run."""
    if reason is None:
        try:
            return compute(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError) as error:
            # The original then raises its own error, or gives the result that it always gave.
            reason = f"our operator refused it: {error}"
    report(reason)
    return None
