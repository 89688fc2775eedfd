"""Subclasses of PyTorch Geometric's layers. A call that one does not match is its parent's.

They take over `propagate` and `edge_updater`, so each layer's own `forward` still runs. Nothing is
kept between calls: edges are sorted by target in each, and by source only in backward.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric import typing as optional_kernels
from torch_geometric.nn.aggr import base as aggregations
from torch_geometric.nn.conv import gat_conv

from .._core.arguments import FLOATS, IDS
from .._core.torch_compat import hinted, is_any_autocast_enabled
from .._ops.index import GATHER
from .._ops.segments import EDGE_REDUCE, GRAPH_GATHER, GRAPH_SOFTMAX, Reduce
from .._ops.sort import SORT_INDEX
from . import linear
from .choice import dtype_in_product, is_plain, repays_groups, wins_grouped, wins_messages
from .relations import sum_relations
from .steps import attempt, is_own, why_intercepted, why_not_skipped, why_replaced

_PYG = "torch_geometric"
# PyG's max and min give a share of the gradient to the zeros that they start from.
_REDUCTIONS: dict[type, Reduce] = {pyg.SumAggregation: "sum", pyg.MeanAggregation: "mean"}
# Narrower rows do not repay a sort.
_MIN_ROW_WIDTH = 4
_STEPS = "message", "aggregate", "update", "edge_update", "_index_select", "_lift", "_collect"
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
_OTHER_ARGUMENTS = "its arguments have a form that we do not take"


class Linear(pyg.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear.linear(self, x, pyg.Linear, _PYG)

    def _reasons_at_best(self) -> list[str | None]:
        return linear.reasons_at_best(self, True)


def _is_generated(method: object, conv: Any) -> bool:
    """Whether it is the `propagate` that PyG wrote for the layer's class."""
    generated = getattr(conv._original, "_jinja_propagate", None)
    return generated is not None and getattr(method, "__func__", None) is generated


class _Switched(pyg.MessagePassing):
    _original: Any

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls._original = cls.__bases__[-1]

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """When it is copied or unpickled, PyG would write a new propagate into our class."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "propagate":
            self._drop_generated_propagate()

    def _drop_generated_propagate(self) -> None:
        """An explainer leaves the class's own on the instance, where it would hide ours."""
        if _is_generated(vars(self).get("propagate"), self):
            del self.propagate

    def _why_unmatched(self) -> str | None:
        aggregation = self.aggr_module
        if type(aggregation) not in _REDUCTIONS:
            return f"it aggregates by {self.aggr}"
        # PyG's two forms of propagate disagree on which of a pair is then the source.
        if self.flow != "source_to_target":
            return "its messages flow from target to source"
        if self.node_dim not in (0, -2) or self._decomposed_layers != 1:
            return "it has another node_dim, or decomposed_layers"
        return "it has blocks" if self.__dict__.get("num_blocks") is not None else None

    def _why_changed(self) -> str | None:
        if self._explain:
            return "it is being explained"
        attributes, aggregation = self.__dict__, self.aggr_module
        for name in _HOOKS:
            if attributes[name]:
                return "a step of its message passing has a hook"
        original = self._original
        if not (is_own(original.propagate, _PYG) and is_own(original.edge_updater, _PYG)):
            return "its class's propagate or edge_updater has been patched"
        if not is_own(aggregations.scatter, _PYG):
            return "PyG's scatter has been patched"
        return (
            why_replaced(self, _STEPS, _PYG)
            or why_not_skipped(aggregation, "aggr_module", _PYG)
            or why_replaced(aggregation, ("reduce", "__call__"), _PYG)
            or why_intercepted()
        )

    def _why_not(self, x: Any, edge_index: Any, width: int | None = None) -> str | None:
        """`x` has a row for each source, and `width` is that of a message, if it is another."""
        if type(edge_index) is not Tensor or edge_index.layout != torch.strided:
            return "its edges are not a plain edge_index"
        if not isinstance(x, Tensor) or x.dim() < 2 or edge_index.dim() != 2:
            return _OTHER_ARGUMENTS
        width = hinted(width or x.shape[1:].numel())
        if width < _MIN_ROW_WIDTH or not wins_messages(
            x.device, hinted(edge_index.shape[1]) * width
        ):
            return linear.NO_GAIN
        if not (is_plain(x, FLOATS) and is_plain(edge_index, IDS, x) and edge_index.shape[0] == 2):
            return linear.NOT_PLAIN
        return self._why_unmatched() or self._why_changed()

    def _reasons_at_best(self) -> list[str | None]:
        like = next(self.parameters(), torch.empty(0))
        edges = like.new_empty(1, dtype=torch.int64).expand(2, 2**24)
        return [self._why_not(like.new_empty(1, self._known_width() or 64).detach(), edges)]

    def _known_width(self) -> int | None:
        """Of a message, if the layer's settings fix it."""
        width = getattr(self, "in_channels", None)
        return width if isinstance(width, int) and width > 0 else None


def _count_targets(sources: Tensor, targets: Any, size: Any) -> int | None:
    """As PyG counts them. None where it would raise, or where we cannot tell."""
    given = (None, None) if size is None else size
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        return None
    if given[0] is not None and given[0] != sources.shape[0]:
        return None
    if targets is None:
        return sources.shape[0] if given[1] is None else given[1]
    if not isinstance(targets, Tensor) or targets.dim() != sources.dim():
        return None
    return targets.shape[0] if given[1] is None or given[1] == targets.shape[0] else None


def _pair(values: Any) -> Any:
    return values if isinstance(values, (tuple, list)) and len(values) == 2 else (values, values)


class _SumsNeighbours(_Switched):
    """For the layers whose message is the source's row, times an optional weight."""

    _weights_name, _rank = "edge_weight", 2

    def propagate(self, edge_index: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(self, _Switched):  # a wrapper holds this method, and `restore` has run
            return type(self).propagate(self, edge_index, *arguments, **named)
        (sources, targets), weights = _pair(named.get("x")), named.get(self._weights_name)
        count = None
        reason = self._why_not(sources, edge_index)
        if reason is None:
            count = _count_targets(sources, targets, named.get("size"))
            fits = weights is None or (
                is_plain(weights, FLOATS, sources)
                and weights.shape == (edge_index.shape[1], *sources.shape[1:-1])
            )
            if arguments or count is None or not fits or sources.dim() != self._rank:
                reason = _OTHER_ARGUMENTS
            elif not repays_groups(
                *map(hinted, (edge_index.shape[1], count, sources.shape[1:].numel()))
            ):
                reason = linear.NO_GAIN
        result = attempt(reason, _sum_neighbours, self, sources, edge_index, weights, count)
        if result is None:
            return self._original.propagate(self, edge_index, *arguments, **named)
        return result


def _sum_neighbours(
    conv: Any, x: Tensor, edge_index: Tensor, weights: Tensor | None, targets: int
) -> Tensor:
    if weights is not None and weights.dtype != x.dtype:
        # PyG's messages are products, whose dtypes promote.
        dtype = torch.promote_types(x.dtype, weights.dtype)
        x, weights = x.to(dtype), weights.to(dtype)
    source, target = edge_index.unbind()
    return EDGE_REDUCE(x, source, target, weights, targets, _REDUCTIONS[type(conv.aggr_module)])[0]


class SAGEConv(_SumsNeighbours, pyg.SAGEConv):
    pass


class GINConv(_SumsNeighbours, pyg.GINConv):
    pass


class GraphConv(_SumsNeighbours, pyg.GraphConv):
    pass


class GCNConv(_SumsNeighbours, pyg.GCNConv):
    def _known_width(self) -> int:
        return self.out_channels


class GATConv(_SumsNeighbours, pyg.GATConv):
    _weights_name, _rank = "alpha", 3

    def _known_width(self) -> int:
        return self.heads * self.out_channels

    def edge_updater(self, edge_index: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(self, _Switched):
            return pyg.GATConv.edge_updater(self, edge_index, *arguments, **named)
        at_sources, at_targets = _pair(named.get("alpha"))
        reason = self._why_not(at_sources, edge_index, self._known_width())
        if reason is None:
            if named.get("edge_attr") is not None and self.lin_edge is not None:
                reason = "its attention reads edge attributes"
            elif not is_own(gat_conv.softmax, _PYG):
                reason = "PyG's softmax has been patched"
            elif (
                (arguments or not is_plain(at_targets, (at_sources.dtype,), at_sources))
                or _count_targets(at_sources, at_targets, named.get("size")) is None
                # Autocast would take PyG's softmax to float32.
                or (at_sources.element_size() < 4 and is_any_autocast_enabled())
            ):
                reason = _OTHER_ARGUMENTS
        attention = attempt(reason, _attend, self, at_sources, at_targets, edge_index)
        if attention is None:
            return pyg.GATConv.edge_updater(self, edge_index, *arguments, **named)
        return attention


def _attend(conv: Any, at_sources: Tensor, at_targets: Tensor, edge_index: Tensor) -> Tensor:
    source, target = edge_index.unbind()
    order, offsets = SORT_INDEX(target, at_targets.shape[0], "strict")
    scores = GATHER(at_sources, source, 0, 0, "strict")
    scores = scores + GRAPH_GATHER(at_targets, target, order, offsets)
    attention = GRAPH_SOFTMAX(functional.leaky_relu(scores, conv.negative_slope), offsets, order)
    return functional.dropout(attention, conv.dropout, conv.training)


class RGCNConv(_Switched, pyg.RGCNConv):
    """PyG's forward loops over the relations, so this one replaces it."""

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        call = self, x, edge_index, edge_type
        result = attempt(_why_not_relations(*call), _convolve_relations, *call)
        return pyg.RGCNConv.forward(*call) if result is None else result


def _why_not_relations(conv: Any, x: Any, edge_index: Any, edge_type: Any) -> str | None:
    if not isinstance(conv, RGCNConv):
        return "it has been restored"
    if reason := conv._why_not(x, edge_index):
        return reason
    if not (
        x.dim() == 2 and is_plain(edge_type, IDS, x) and edge_type.shape == edge_index.shape[1:]
    ):
        return _OTHER_ARGUMENTS
    if not wins_grouped(x.device, dtype_in_product(x)):
        return linear.NO_GAIN
    if optional_kernels.WITH_SEGMM:
        return "with pyg-lib, PyG may take a path that leaves out the mean over each relation"
    if not is_own(pyg.RGCNConv.forward, _PYG):
        return linear.PATCHED
    return why_replaced(conv, ("propagate",), _PYG)


def _convolve_relations(conv: Any, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
    weight, root, bias = conv.weight, conv.root, conv.bias
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).view(conv.num_relations, *weight.shape[1:])
    reduce = _REDUCTIONS[type(conv.aggr_module)]
    result = sum_relations(x, weight, edge_index[0], edge_index[1], edge_type, reduce)
    # PyG adds them to zeros of the default dtype.
    result = result.to(torch.promote_types(result.dtype, torch.get_default_dtype()))
    result = result if root is None else result + x @ root
    return result if bias is None else result + bias


_CLASSES = {
    getattr(pyg, each.__name__): each
    for each in (Linear, SAGEConv, GINConv, GraphConv, GCNConv, GATConv, RGCNConv)
}


def switched_class(kind: type) -> type | None:
    return _CLASSES.get(kind)
