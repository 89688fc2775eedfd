"""An operator as Python sees it: the way to call it, and its rules for PyTorch's features."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import batching, loader
from .torch_compat import OpOverload

Rule: TypeAlias = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)


def _import_short_entry() -> ModuleType | None:
    """csrc/python/entry.cpp, which saves about 2 microseconds a call."""
    if "t" in sys.abiflags:  # a free-threaded Python has no stable ABI
        return None
    try:
        return importlib.import_module(".._C_entry", __package__)
    except ImportError:
        return None


loader.load()
short_entry = _import_short_entry()
operators: list["Operator"] = []
_library = torch.library.Library("gpuops", "FRAGMENT")


class Operator:
    """Calling one takes every argument by position. Its decorators register its rules."""

    decompose: Rule

    def __init__(self, name: str, example: Rule) -> None:
        """`example(t)` makes arguments for the self-check, where `t(*shape)` makes a tensor."""
        self.name, self.example = name, example
        self.packet = getattr(torch.ops.gpuops, name)
        self.overload: OpOverload = self.packet.default
        self.out_twin = getattr(torch.ops.gpuops, f"_{name}_out", None)
        self.label: Rule | None = None
        self.count_flops: Rule | None = None
        self._entry = short_entry.bind(name, self.overload) if short_entry else self.overload
        operators.append(self)

    def __call__(self, *arguments: Any) -> Any:
        return (self.overload if is_dynamo_compiling() else self._entry)(*arguments)

    def into(self, *arguments: Any) -> None:
        """Calls the out= twin."""
        self.out_twin.default(*arguments)  # type: ignore[union-attr]

    def decomposition(self, rule: _Rule) -> _Rule:
        self.decompose = rule
        return rule

    def composition(self, rule: _Rule) -> _Rule:
        """A fused operator's decomposition into simpler ones of ours, which have their own.

        vmap runs it, and so do forward mode and double backward: see csrc/ops/decomposed.h.
        """
        self.decompose = rule
        _library.impl(self.name, batching.checked(rule, self.overload), "FuncTorchBatched")
        return rule

    def decompose_at(self, dispatch_key: str) -> None:
        _library.impl(self.name, self.decompose, dispatch_key)

    def vmap(self, rule: _Rule) -> _Rule:
        """The rule makes one call of a batch of them, and also returns where the batch went."""
        checked = batching.with_operands(rule, self.overload)
        torch.library.register_vmap(self.overload, checked, lib=_library)
        return rule

    def sharding(self, rule: _Rule) -> _Rule:
        """The rule takes shapes in place of tensors, and returns a Labelling.

        Without one, every device gets the whole of each input.
        """
        self.label = rule
        return rule

    def flops(self, rule: _Rule) -> _Rule:
        """The rule takes shapes, and `out_shape`. As in ATen, only products count."""
        self.count_flops = rule
        return rule


@contextmanager
def observed(observe: Rule) -> Iterator[None]:
    """Eager calls go through `observe(name, call, *arguments)`, and cost no more at other times."""
    entries = [each._entry for each in operators]
    for each in operators:
        each._entry = partial(observe, each.name, each._entry)
    try:
        yield
    finally:
        for each, entry in zip(operators, entries, strict=True):
            each._entry = entry


def decomposition_table() -> dict[Any, Callable[..., object]]:
    """A new table that turns every operator of this package into ATen's.

    After ``program.run_decompositions(decomposition_table())``, an exported program runs without
    this package, and ``torch.onnx.export`` takes it.
    """
    return {each.overload: each.decompose for each in operators}
