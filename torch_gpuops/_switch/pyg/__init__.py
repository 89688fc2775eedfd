"""Subclasses of PyTorch Geometric's layers, and of any other `MessagePassing`.

They take over `propagate` and `edge_updater`, so each layer's own `forward` still runs. Nothing is
kept between calls: edges are sorted by target in each, and by source only in backward.
"""

import dis
import functools
from collections.abc import Callable
from itertools import pairwise
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

from ..._core.torch_compat import constant_when_compiled, count_stored, hinted
from .. import linear
from ..choice import (
    least_messages,
    wins_at_any_size,
    wins_messages,
    wins_softmax,
    wins_stored_messages,
)
from ..steps import attempt, is_own, listeners, report, why_intercepted, why_replaced
from .aggregation import has_extreme
from .common import PYG
from .direct import sum_directly
from .normalised import NORMALISING_LAYERS, NormalisedEdges, Normaliser
from .relations import convolve_relations, why_not_relations
from .rewrite import with_our_gcn_norm
from .stand_in import StandIn
from .traits import REWRITTEN_STEPS, Traits

_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "aggregate", *REWRITTEN_STEPS)
    for kind in ("pre_hooks", "hooks")
)


class Linear(pyg.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear.linear(self, x, pyg.Linear, PYG)

    def _reasons_at_best(self) -> list[str | None]:
        return linear.reasons_at_best(self, True)


@constant_when_compiled
def _is_pygs(method: Any) -> bool:
    """PyG writes a `propagate` and an `edge_updater` for each class, in modules of their own."""
    return is_own(method, PYG) or "CollectArgs" in getattr(method, "__globals__", ())


def _width_of(values: Any, node_dim: int) -> int:
    """That of the widest rows among them. A pair has its sources first."""
    widest, least_rank = 0, max(1, node_dim, -node_dim - 1)
    for value in values:
        rows = value[0] if type(value) in (tuple, list) and value else value
        if isinstance(rows, Tensor) and rows.dim() > least_rank:
            widest = max(widest, hinted(rows.numel()) // max(hinted(rows.shape[node_dim]), 1))
    return widest


class _Switched(pyg.MessagePassing):
    # These would hide a layer's submodules of the same names.
    _gpuops_original: Any
    _gpuops_traits: Callable[[], Traits]

    def propagate(self, edge_index: Any, *arguments: Any, **named: Any) -> Any:
        if type(edge_index) is NormalisedEdges:
            if (result := attempt(None, edge_index.sum, named["x"])) is not None:
                return result
            edge_index, named["edge_weight"] = edge_index.redo()
        elif isinstance(self, _Switched) and self._is_plainly_small(edge_index, named.get("x")):
            return self._gpuops_original.propagate(self, edge_index, *arguments, **named)
        return _pass_along("propagate", self, edge_index, arguments, named)

    def edge_updater(self, edge_index: Any, *arguments: Any, **named: Any) -> Any:
        return _pass_along("edge_updater", self, edge_index, arguments, named)

    def _is_plainly_small(self, edge_index: Any, x: Any) -> bool:
        """The usual sums that stay with PyG. Each call of a function shows in a mini-batch."""
        rows, traits = x[0] if type(x) is tuple and x else x, self._gpuops_traits()
        if not (type(rows) is type(edge_index) is Tensor and self.aggr in ("add", "sum")):
            return False
        return (
            (traits.is_pygs and not (traits.attends or listeners or is_dynamo_compiling()))
            and rows.dim() == 2
            and edge_index.numel() * rows.shape[1]
            < 2 * least_messages(edge_index.is_cpu, traits.stores_messages)
        )

    def _why_not(
        self, method: str, edge_index: Any, width: int, spares_steps: bool = False
    ) -> str | None:
        if type(edge_index) is Tensor and edge_index.layout == torch.strided:
            edges = edge_index.numel() // 2
        elif is_dynamo_compiling() or type(edge_index) not in (Tensor, EdgeIndex):
            return "its edges have a form that we do not take"
        else:
            edges = count_stored(edge_index) // (2 if type(edge_index) is EdgeIndex else 1)
        device, edges, traits = edge_index.device, hinted(edges), self._gpuops_traits()
        if traits.stores_messages and method == "propagate" and edge_index.layout == torch.strided:
            is_win = wins_stored_messages(device, edges, width) or (
                wins_messages(device, edges, width) and has_extreme(self)
            )
        else:
            is_win = wins_messages(device, edges, width) or (
                traits.has_softmax[method]
                and wins_softmax(device, edges, width if method == "propagate" else None)
            )
        if not (is_win or (spares_steps and wins_at_any_size(device, width))):
            return linear.NO_GAIN
        if self._explain:
            return "it is being explained"
        attributes = self.__dict__
        for name in _HOOKS:
            if attributes[name]:
                return "a step of its message passing has a hook"
        if not _is_pygs(getattr(self._gpuops_original, method)):
            return f"its class has a {method} of its own"
        if self._decomposed_layers != 1:
            return "it has decomposed_layers"
        return why_replaced(self, ("_index_select", "_lift", "_collect"), PYG) or why_intercepted()

    def _reasons_at_best(self) -> list[str | None]:
        like = next(self.parameters(), torch.empty(0))
        edges = like.new_empty(1, dtype=torch.int64).expand(2, 2**24)
        return [self._why_not("propagate", edges, self._gpuops_traits().known_width(self) or 64)]

    def _set_jittable_templates(self, *arguments: Any, **named: Any) -> None:
        """When it is copied or unpickled, PyG would write a new propagate into our class."""
        kind = type(self)
        object.__setattr__(self, "__class__", self._gpuops_original)
        try:
            self._set_jittable_templates(*arguments, **named)
        finally:
            object.__setattr__(self, "__class__", kind)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "propagate":
            self._drop_generated_propagate()

    def _drop_generated_propagate(self) -> None:
        """An explainer leaves the class's own on the instance, where it would hide ours."""
        generated = getattr(self._gpuops_original, "_jinja_propagate", None)
        if generated and getattr(vars(self).get("propagate"), "__func__", None) is generated:
            del self.propagate

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_layer, (self._gpuops_original,), self.__getstate__()


def _pass_along(
    method: str, layer: Any, edge_index: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    if not isinstance(layer, _Switched):  # a wrapper holds our method, and `restore` has run
        return getattr(type(layer), method)(layer, edge_index, *arguments, **named)
    width = _width_of((*arguments, *named.values()), layer.node_dim)
    is_mean = layer.aggr == "mean" and layer._gpuops_traits().only_sums
    reason = layer._why_not(method, edge_index, width, is_mean and not is_dynamo_compiling())
    if reason:
        report(reason)
    elif not arguments and (result := sum_directly(layer, edge_index, named)) is not None:
        return result
    owner = layer if reason else StandIn(layer)
    return getattr(layer._gpuops_original, method)(owner, edge_index, *arguments, **named)


def _convolve(self: Any, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
    """RGCNConv's forward, since PyG's loops over the relations."""
    call = self, x, edge_index, edge_type
    reason = why_not_relations(*call) if isinstance(self, _Switched) else "it has been restored"
    result = attempt(reason, convolve_relations, *call)
    return pyg.RGCNConv.forward(*call) if result is None else result


def _normalising_forward(original: Any) -> Any:
    written = original.forward
    rewritten = with_our_gcn_norm(written) if is_own(written, PYG) else None

    @functools.wraps(written)
    def forward(self: Any, x: Any, *arguments: Any, **named: Any) -> Any:
        if rewritten is None or original.forward is not written or not isinstance(self, _Switched):
            return original.forward(self, x, *arguments, **named)
        return rewritten(self, x, *arguments, **named, _gpuops=Normaliser(self, x))

    return forward


@functools.cache
def _layer_class(original: Any) -> type:
    traits = Traits(original)
    members = {
        "_gpuops_original": original,
        "_gpuops_traits": lambda _: traits,  # torch 2.9 exports no other object of a class
        "__module__": __name__,
    }
    if original is pyg.RGCNConv:
        members["forward"] = _convolve
    elif original in NORMALISING_LAYERS:
        members["forward"] = _normalising_forward(original)
    return type(original)(original.__name__, (_Switched, original), members)


def new_layer(original: type) -> Any:
    return object.__new__(_layer_class(original))


def __getattr__(name: str) -> type:
    """Pickles of release 0.2.0 name a switched layer's class here."""
    if not name.endswith("Conv"):
        raise AttributeError(name)
    return _layer_class(getattr(pyg, name))


def _starts_super_from_its_type(member: Any) -> bool:
    """In a subclass, `super(type(self), self)` leads back to the same method."""
    if type(member) is not FunctionType or "super" not in member.__code__.co_names:
        return False
    names = (each.argval for each in dis.get_instructions(member) if each.opcode in dis.hasname)
    return not {("super", "type"), ("super", "__class__")}.isdisjoint(pairwise(names))


def _can_be_subclassed(kind: type) -> bool:
    """FSDP2 and parametrize make classes that they must find again. Others may watch subclasses."""
    special = "__init_subclass__", "__reduce__", "__reduce_ex__"
    return not kind.__module__.startswith("torch.") and not any(
        name in special or _starts_super_from_its_type(member)
        for base in kind.__mro__[:-1]
        for name, member in vars(base).items()
    )


def switched_class(kind: type) -> type | None:
    if kind is pyg.Linear:
        return Linear
    is_layer = issubclass(kind, pyg.MessagePassing) and kind is not pyg.MessagePassing
    return _layer_class(kind) if is_layer and _can_be_subclassed(kind) else None
