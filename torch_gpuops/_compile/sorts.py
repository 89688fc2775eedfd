"""Scatters by the same index share one sort, and those from the same sources one gather."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from .._core.arguments import IDS
from .._core.inductor import are_equal, stream_of, traced_value
from .._ops.sort import SORT_INDEX
from .nodes import RESHAPES, Builder, Lookup, aten, calls, tensor_at


class Sort(NamedTuple):
    target: Node
    order: Node
    offsets: Node


def _origin(index: Node) -> Any:
    """The same for each spelling of a list, such as edges[1] and edges[1].view(-1, 1)."""
    ids: Any = index
    while calls(ids, *RESHAPES, aten.unsqueeze.default, aten.expand.default):
        ids = ids.args[0]
    values = tensor_at(ids, IDS, 1)
    if values is None or not are_equal(values.shape, traced_value(index).shape[:1]):
        return index
    return ids.args if calls(ids, aten.select.int) else ids


def _narrowed(ids: Node, build: Builder) -> Node:
    """A sort's lists then take half the memory. An id that names no row still names none."""
    ids = build(aten.clamp_max.default, build(aten.clamp_min.default, ids, -(2**31)), 2**31 - 1)
    return build.cast(ids, IDS[0])


class SharedSorts:
    def __init__(self) -> None:
        self._sorts: dict[Any, Sort] = {}
        self._neighbours: dict[Any, Node] = {}

    def _key(self, groups: Lookup, place: Node) -> Any:
        count = str(traced_value(groups.table).shape[0])  # a symbolic size has no hash
        key = _origin(groups.ids), count, stream_of(place)
        # Ids that have passed the strict check mean the same in every mode.
        return (key, "strict") if (key, "strict") in self._sorts else (key, groups.mode)

    def has(self, groups: Lookup, place: Node) -> bool:
        return self._key(groups, place) in self._sorts

    def make(self, groups: Lookup, build: Builder) -> Sort:
        key = self._key(groups, build.place)
        if key not in self._sorts:
            target = build.leading(groups.ids)
            call = _narrowed(target, build), build.size(groups.table), groups.mode
            both = build(SORT_INDEX.overload, *call)
            self._sorts[key] = Sort(target, *(build(operator.getitem, both, i) for i in range(2)))
        return self._sorts[key]

    def neighbours(self, sort: Sort, source: Node, build: Builder) -> Node:
        """The other ends of the edges, in sorted order."""
        key = sort, _origin(source)
        if key not in self._neighbours:
            ids = build(aten.index.Tensor, build.leading(source), [sort.order])
            self._neighbours[key] = _narrowed(ids, build)
        return self._neighbours[key]
