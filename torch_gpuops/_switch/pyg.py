"""Subclasses of PyTorch Geometric's layers. A call that one does not match is its parent's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric import typing as optional_kernels
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from .._ops.graph import Graph
from .._ops.grouped import grouped_matmul
from .._ops.index import gather
from .._ops.reduce import scatter_sum
from .._ops.segments import Reduce
from .._ops.sort import sort_index
from .choice import FLOATS, IDS, is_plain, wins_grouped, wins_lookup
from .graph_cache import sorted_once
from .linear import linear_if_faster

# PyG's max and min give a share of the gradient to the zeros that they start from.
_REDUCTIONS: dict[type, Reduce] = {pyg.SumAggregation: "sum", pyg.MeanAggregation: "mean"}
# Narrower rows do not repay a sort.
_MIN_ROW_WIDTH = 4
_HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]


class Linear(pyg.Linear):
    def forward(self, x: Tensor) -> Tensor:
        result = linear_if_faster(x, self.weight, self.bias, True)
        return super().forward(x) if result is None else result


def _is_ours(conv: Any, x: Any, edge_index: Any, width: int | None = None) -> bool:
    return (
        (is_plain(x, FLOATS) and is_plain(edge_index, IDS, x))
        and (x.dim() == edge_index.dim() == 2 and edge_index.shape[0] == 2)
        and (width or x.shape[1]) >= _MIN_ROW_WIDTH
        and wins_lookup(edge_index.shape[1] * (width or x.shape[1]))
        and why_unmatched(conv) is None
        and (conv.node_dim in (0, -2) and conv.decomposed_layers == 1 and not conv.explain)
        and not any(getattr(conv, name) for name in _HOOKS)
        and not torch.jit.is_tracing()
    )


def _are_weights(weights: Any, edge_index: Tensor) -> bool:
    return weights is None or (
        is_plain(weights, FLOATS, edge_index) and weights.shape == edge_index.shape[1:]
    )


def _graph_of(edge_index: Tensor, size: int | tuple[int, int]) -> Graph:
    return Graph(edge_index[0], edge_index[1], size)


def _aggregate(conv: Any, graph: Graph, x: Tensor, weights: Tensor | None) -> Tensor:
    """PyG's messages are products, whose dtypes promote."""
    if weights is not None and weights.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, weights.dtype)
        x, weights = x.to(dtype), weights.to(dtype)
    return graph.aggregate(x, weights, _REDUCTIONS[type(conv.aggr_module)])


class _Switched(pyg.MessagePassing):
    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """When it is copied or unpickled, PyG would write a new propagate into our class."""


class _SumsNeighbours(_Switched):
    """For the layers whose message is the source's row, times an optional weight."""

    def propagate(self, edge_index: Any, *arguments: Any, **named: Any) -> Any:
        x, weights = named.get("x"), named.get("edge_weight")
        sources, targets = x if isinstance(x, (tuple, list)) else (x, x)
        if (
            not arguments
            and named.get("size") is None
            and _is_ours(self, sources, edge_index)
            and (isinstance(targets, Tensor) and targets.dim() == 2)
            and _are_weights(weights, edge_index)
        ):
            size = sources.shape[0], targets.shape[0]
            graph = sorted_once("edges", (edge_index,), size, lambda: _graph_of(edge_index, size))
            return _aggregate(self, graph, sources, weights)
        return super().propagate(edge_index, *arguments, **named)


class SAGEConv(_SumsNeighbours, pyg.SAGEConv):
    pass


class GINConv(_SumsNeighbours, pyg.GINConv):
    pass


class GraphConv(_SumsNeighbours, pyg.GraphConv):
    pass


class GCNConv(_SumsNeighbours, pyg.GCNConv):
    """Unless it is cached, PyG's makes a new edge_index in every call, to add self-loops."""

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if not (
            (self.normalize and not self.cached and self._cached_edge_index is None)
            and _is_ours(self, x, edge_index, self.out_channels)
            and _are_weights(edge_weight, edge_index)
        ):
            return super().forward(x, edge_index, edge_weight)
        options = x.shape[0], self.improved, self.add_self_loops, self.flow, x.dtype

        def sort() -> tuple[Graph, Tensor]:
            edges, weights = gcn_norm(edge_index, None, *options)
            return _graph_of(edges, x.shape[0]), weights

        graph, weights = sorted_once("normalised", (edge_index,), options, sort)
        if edge_weight is not None:
            _, weights = gcn_norm(edge_index, edge_weight, *options)
        result = _aggregate(self, graph, self.lin(x), weights)
        return result if self.bias is None else result + self.bias


class GATConv(_Switched, pyg.GATConv):
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if not (
            (edge_attr is None and size is None and return_attention_weights is None)
            and self.lin is not None
            and _is_ours(self, x, edge_index, self.heads * self.out_channels)
        ):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        def sort() -> Graph:
            edges = edge_index
            if self.add_self_loops:
                edges, _ = add_self_loops(remove_self_loops(edges)[0], num_nodes=x.shape[0])
            return _graph_of(edges, x.shape[0])

        options = x.shape[0], self.add_self_loops
        graph = sorted_once("attended", (edge_index,), options, sort)
        residual = None if self.res is None else self.res(x)
        h = self.lin(x).view(-1, self.heads, self.out_channels)
        scores = graph.at_source((h * self.att_src).sum(-1))
        scores = scores + graph.at_target((h * self.att_dst).sum(-1))
        attention = graph.softmax(functional.leaky_relu(scores, self.negative_slope))
        attention = functional.dropout(attention, self.dropout, self.training)
        result = _aggregate(self, graph, h, attention)
        result = result.flatten(1) if self.concat else result.mean(1)
        result = result if residual is None else result + residual
        return result if self.bias is None else result + self.bias


class RGCNConv(_Switched, pyg.RGCNConv):
    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        if not (
            # With pyg-lib, PyG may take a path that leaves out the mean over each relation.
            not optional_kernels.WITH_SEGMM
            and _is_ours(self, x, edge_index)
            and (edge_type is not None and is_plain(edge_type, IDS, x))
            and edge_type.shape == edge_index.shape[1:]
            and wins_grouped(x.device, x.dtype)
        ):
            return super().forward(x, edge_index, edge_type)
        weight = self.weight
        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).view(self.num_relations, *weight.shape[1:])
        result = self._sum_messages(x, weight, edge_index, edge_type)
        # PyG adds them to zeros of the default dtype.
        result = result.to(torch.promote_types(result.dtype, torch.get_default_dtype()))
        result = result if self.root is None else result + x @ self.root
        return result if self.bias is None else result + self.bias

    def _sum_messages(self, x: Tensor, weight: Tensor, edge_index: Tensor, kinds: Tensor) -> Tensor:
        nodes, relations = x.shape[0], self.num_relations
        reduce = _REDUCTIONS[type(self.aggr_module)]
        options = nodes, relations, reduce

        def pairs() -> Tensor:
            """Each edge's target and relation, as one number. The gather checks the relation."""
            numbers = torch.arange(relations, device=x.device)
            return edge_index[1].long() * relations + gather(numbers, kinds, mode="strict")

        # Multiply whichever are fewer: the sums for each pair, or the edges' own rows.
        if nodes * relations <= kinds.shape[0]:
            size = nodes, nodes * relations
            graph = sorted_once(
                "pairs", (edge_index, kinds), options, lambda: Graph(edge_index[0], pairs(), size)
            )
            return graph.aggregate(x, None, reduce).view(nodes, -1) @ weight.flatten(0, 1)

        def sort() -> tuple[Tensor, Tensor, Graph, Tensor | None]:
            order, ends = sort_index(kinds, relations, "strict")
            places = torch.arange(order.shape[0], device=x.device)
            graph, counts = (
                Graph(places, gather(edge_index[1], order), (order.shape[0], nodes)),
                None,
            )
            if reduce == "mean":
                keys = gather(pairs(), order)
                ones = torch.ones_like(keys, dtype=torch.int32)
                counts = gather(scatter_sum(ones, keys, nodes * relations), keys)
            return gather(edge_index[0], order), ends, graph, counts

        picks, ends, graph, counts = sorted_once("relations", (edge_index, kinds), options, sort)
        messages = grouped_matmul(x, weight, ends, picks, mode="strict")
        accumulator = torch.promote_types(messages.dtype, torch.float32)
        return graph.aggregate(
            messages, None if counts is None else counts.to(accumulator).reciprocal()
        )


_CLASSES = {
    getattr(pyg, each.__name__): each
    for each in (Linear, SAGEConv, GINConv, GraphConv, GCNConv, GATConv, RGCNConv)
}


def switched_class(kind: type) -> type | None:
    return _CLASSES.get(kind)


def why_unmatched(module: Any) -> str | None:
    if not isinstance(module, pyg.MessagePassing):
        return None
    if type(module.aggr_module) not in _REDUCTIONS:
        return f"it aggregates by {module.aggr}"
    # PyG's two forms of propagate disagree on which of a pair is then the source.
    if module.flow != "source_to_target":
        return "its messages flow from target to source"
    return "it has blocks" if getattr(module, "num_blocks", None) is not None else None
