"""Graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import Index, as_index, checked_count, index_beside
from .._core.torch_compat import register_container
from .edges import EDGE_DOT
from .index import GATHER
from .segments import GRAPH_GATHER, GRAPH_REDUCE, GRAPH_SOFTMAX, Reduce
from .sort import sort_index


class _Ends(NamedTuple):
    """The sources or the targets of all edges, in int32."""

    nodes: Tensor  # in the caller's order
    order: Tensor  # the edges, node by node
    offsets: Tensor
    neighbours: Tensor  # the other end of each edge in `order`


def _sorted_ends(nodes: Tensor, others: Tensor, size: int | Tensor) -> _Ends:
    order, offsets = sort_index(nodes, size, "strict")
    # A copy, since the caller's later writes would not reach the sorted lists.
    nodes = nodes.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    return _Ends(nodes, order.int(), offsets.int(), GATHER(others, order, 0, 0, "strict").int())


class Graph:
    """Edges from ``source`` to ``target``, sorted once, so that no layer or backward sorts again.

    ``size`` is the number of nodes, or a pair (sources, targets). A negative id is an error.
    Weights, scores and rows of edges are always in the order in which the edges were given.
    """

    def __init__(self, source: Index, target: Index, size: int | Tensor | tuple[int, int]) -> None:
        if isinstance(target, Tensor):
            source = index_beside(source, target)
        source = as_index(source)
        target = index_beside(target, source)
        if source.dim() != 1 or source.shape != target.shape:
            raise RuntimeError(
                "gpuops::Graph: source and target must be [edges], but have shapes "
                f"{list(source.shape)} and {list(target.shape)}"
            )
        sizes = size if isinstance(size, (tuple, list)) else (size, size)
        if len(sizes) != 2:
            raise TypeError(f"gpuops::Graph: size must be an int or a pair of them, not {size}")
        sources, targets = (checked_count("Graph", "the number of nodes", each) for each in sizes)
        checked_count("Graph", "the number of edges", source.shape[0])
        self._sources = _sorted_ends(source, target, sources)
        self._targets = _sorted_ends(target, source, targets)

    def aggregate(self, x: Tensor, weights: Tensor | None = None, reduce: Reduce = "sum") -> Tensor:
        """For each target, gather_reduce over the rows of ``x`` at its edges' sources."""
        by_target, by_source = self._targets, self._sources
        _check_rows("aggregate", "x", x, by_source.offsets, "source")
        return GRAPH_REDUCE(
            x,
            by_target.offsets,
            by_target.neighbours,
            weights,
            reduce,
            "strict",
            by_target.order,
            by_source.offsets,
            by_source.neighbours,
            by_source.order,
        )

    def reduce(self, rows: Tensor, reduce: Reduce = "sum") -> Tensor:
        """For each target, the reduction of ``rows`` at its edges. It has a row for each edge."""
        target, order, offsets = self._targets[:3]
        _check_rows("reduce", "rows", rows, target, "edge")
        return GRAPH_REDUCE(rows, offsets, order, None, reduce, "strict", None, None, target, None)

    def dot(self, at_sources: Tensor, at_targets: Tensor) -> Tensor:
        """For each edge, the dot product of its two ends' rows over the last dimension (SDDMM).

        [nodes, heads, D] gives [edges, heads]. No row is stored for an edge, in backward either.
        """
        by_target, by_source = self._targets, self._sources
        _check_rows("dot", "at_sources", at_sources, by_source.offsets, "source")
        _check_rows("dot", "at_targets", at_targets, by_target.offsets, "target")
        if at_sources.dim() < 2 or at_sources.shape[1:] != at_targets.shape[1:]:
            raise RuntimeError(
                "gpuops::Graph.dot: at_sources and at_targets must be [nodes, ..., D] with rows of "
                f"one shape, but have shapes {list(at_sources.shape)} and {list(at_targets.shape)}"
            )
        return EDGE_DOT(
            at_sources,
            at_targets,
            by_source.nodes,
            by_target.nodes,
            at_sources.dim() - 1,
            False,
            by_target.offsets,
            by_target.order,
            by_source.offsets,
            by_source.order,
        )

    def at_source(self, x: Tensor) -> Tensor:
        """For each edge, the row of ``x`` at its source."""
        _check_rows("at_source", "x", x, self._sources.offsets, "source")
        return GRAPH_GATHER(x, *self._sources[:3])

    def at_target(self, x: Tensor) -> Tensor:
        """For each edge, the row of ``x`` at its target."""
        _check_rows("at_target", "x", x, self._targets.offsets, "target")
        return GRAPH_GATHER(x, *self._targets[:3])

    def softmax(self, scores: Tensor) -> Tensor:
        """A softmax over the edges of each target, for each column of ``scores``."""
        _check_rows("softmax", "scores", scores, self._targets.order, "edge")
        return GRAPH_SOFTMAX(scores, self._targets.offsets, self._targets.order)

    def to(self, device: torch.device | str | int) -> "Graph":
        """The same graph on ``device``, without sorting again."""
        return _graph_of([each.to(device=device) for each in _lists_of(self)])

    def __repr__(self) -> str:
        edges = self._sources.nodes
        return f"Graph(edges={edges.shape[0]}, size={self._size()}, device='{edges.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the arguments are stored, so the sorted form is free to change.
        return Graph, (self._sources.nodes, self._targets.nodes, self._size())

    def _size(self) -> tuple[int, int]:
        return self._sources.offsets.shape[0], self._targets.offsets.shape[0]


def _check_rows(method: str, name: str, values: Tensor, each_of: Tensor, noun: str) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(
            f"gpuops::Graph.{method}: {name} must be a tensor, not {type(values).__name__}"
        )
    if values.dim() == 0 or values.shape[0] != each_of.shape[0]:
        raise RuntimeError(
            f"gpuops::Graph.{method}: {name} must have a row for each {noun}, of which there are "
            f"{each_of.shape[0]}, but has shape {list(values.shape)}"
        )


# An exported program that takes a Graph takes these eight tensors, so their order never changes.
def _lists_of(graph: Graph) -> list[Tensor]:
    return [*graph._sources, *graph._targets]


def _graph_of(lists: list[Tensor], _: None = None) -> Graph:
    graph = object.__new__(Graph)
    graph._sources, graph._targets = _Ends(*lists[:4]), _Ends(*lists[4:])
    return graph


# Pickles embed this path.
Graph.__module__ = "torch_gpuops"
torch.serialization.add_safe_globals([Graph])
register_container(Graph, _lists_of, _graph_of)
