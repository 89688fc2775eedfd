"""Scatters by the same index share one sort. Inductor merges equal calls only for training."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .._core.arguments import FLOATS, IDS
from .._core.torch_compat import traced_value
from .._ops.sort import SORT_INDEX
from .nodes import are_equal, insert_before, tensor_at

ADDING_ROWS = torch.index_add, "index_add", "index_add_"
ADDING_VALUES = torch.scatter_add, "scatter_add", "scatter_add_"
REDUCING_VALUES = torch.scatter_reduce, "scatter_reduce", "scatter_reduce_"
_BROADCASTING = "view", "unsqueeze", "expand", "expand_as"
_READING = *_BROADCASTING, "size", operator.getitem, "index_select", torch.index_select


def _may_write_an_index(node: Node) -> bool:
    is_scatter = node.target in (*ADDING_ROWS, *ADDING_VALUES, *REDUCING_VALUES)
    if node.target in _READING or (is_scatter and tensor_at(node, FLOATS) is not None):
        return False
    values = map(traced_value, node.all_input_nodes)
    return any(isinstance(each, torch.Tensor) and each.dtype not in FLOATS for each in values)


def _origin(index: Node) -> Any:
    """The same for each spelling of a list, such as edges[1] and edges[1].view(-1, 1)."""
    ids = index
    while ids.target in _BROADCASTING and isinstance(ids.args[0], Node):
        ids = ids.args[0]
    values = tensor_at(ids, IDS, 1)
    if values is None or not are_equal(values.shape[0], traced_value(index).shape[0]):
        return index
    return ids.args if ids.target is operator.getitem and type(ids.args[1]) is int else ids


class SharedSorts:
    """Made before any rewrite, while the graph still shows what each call takes."""

    def __init__(self, graph: Graph) -> None:
        self._writes_before: dict[Node, int] = {}
        writes = 0
        for node in graph.nodes:
            self._writes_before[node] = writes
            writes += _may_write_an_index(node)
        self._sorts: dict[Any, tuple[Node, Node, Node]] = {}

    def _key(self, scatter: Node, base: Node, index: Node) -> Any:
        groups = str(traced_value(base).shape[0])  # a symbolic size has no hash
        return _origin(index), groups, self._writes_before[scatter]

    def has(self, scatter: Node, base: Node, index: Node) -> bool:
        return self._key(scatter, base, index) in self._sorts

    def before(self, scatter: Node, base: Node, index: Node) -> tuple[Node, Node, Node]:
        """The scatter's targets, their order, and the offsets."""
        key = self._key(scatter, base, index)
        if key not in self._sorts:
            first_column = (slice(None), *[0] * (traced_value(index).dim() - 1))
            target = insert_before(scatter, operator.getitem, index, first_column)
            sort = insert_before(
                scatter, lambda t, b: SORT_INDEX.overload(t, b.size(0), "strict"), target, base
            )
            order, offsets = (insert_before(scatter, operator.getitem, sort, i) for i in range(2))
            self._sorts[key] = target, order, offsets
        return self._sorts[key]
