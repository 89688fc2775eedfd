"""What PyG's own `propagate` and `edge_updater` get in place of the layer.

So PyG still checks sizes, takes pairs apart and finds each step's arguments. The stand-in gives it
ungathered rows, and takes them back at each step.
"""

from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing, MultiAggregation

from ..._core.arguments import FLOATS, IDS
from ..choice import is_plain
from ..steps import attempt
from .aggregation import REDUCTIONS, parts_of, why_other_aggregation
from .common import OTHER_ARGUMENTS
from .edges import Edges, plain_index
from .rows import Rows, real


def _all_real(named: dict[str, Any]) -> dict[str, Any]:
    return {name: real(value) for name, value in named.items()}


class StandIn:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._edges = Edges(layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def collect(self, *arguments: Any) -> Any:
        return self._layer._gpuops_original.collect(self, *arguments)

    def edge_collect(self, *arguments: Any) -> Any:
        return self._layer._gpuops_original.edge_collect(self, *arguments)

    def _collect(self, *arguments: Any) -> Any:
        return MessagePassing._collect(self, *arguments)

    def _lift(self, *arguments: Any) -> Any:
        return MessagePassing._lift(self, *arguments)

    def _has_rows_first(self, values: Any) -> bool:
        return values.dim() > 0 and self._layer.node_dim in (0, -values.dim())

    def _index_select(self, table: Tensor, index: Tensor) -> Any:
        is_ours = is_plain(table, FLOATS) and is_plain(plain_index(index), IDS, table)
        is_batch = table.dim() == 3 and self._layer.node_dim in (1, -2)
        if is_ours and (is_batch or self._has_rows_first(table)):
            return self._edges.rows(table, index, is_batch)
        return self._layer._index_select(table, index)

    def _run(self, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The layer's own step. Only a rewritten one can take ungathered rows."""
        layer = self._layer
        self._edges.note(named.get("index", named.get("edge_index_i")), named.get("ptr"))
        for key, value in named.items():
            if type(value) is Rows:
                value.are_at_targets = key.endswith("_i")
        step, (function, rewritten) = getattr(layer, name), layer._gpuops_traits().steps[name]
        if (
            rewritten is None
            or name in layer.__dict__
            or getattr(type(layer), name) is not function
        ):
            return step(*arguments, **_all_real(named))
        return rewritten(layer, *arguments, **named, _gpuops=self._edges)

    def message(self, /, **named: Any) -> Any:
        return self._run("message", (), named)

    def edge_update(self, /, **named: Any) -> Any:
        return real(self._run("edge_update", (), named))

    def message_and_aggregate(self, /, *arguments: Any, **named: Any) -> Any:
        return real(self._run("message_and_aggregate", arguments, named))

    def update(self, inputs: Any, /, **named: Any) -> Any:
        return self._layer.update(inputs, **_all_real(named))

    def aggregate(self, messages: Any, /, **named: Any) -> Any:
        layer, edges = self._layer, self._edges
        targets, ptr, count = (
            plain_index(named.get("index")),
            named.get("ptr"),
            named.get("dim_size"),
        )
        reason, reduces = why_other_aggregation(layer, ptr is not None), []
        if reason is None:
            reduces = [REDUCTIONS[type(part)] for part in parts_of(layer.aggr_module)]
            is_stored = is_plain(messages, FLOATS) and self._has_rows_first(messages)
            is_rows = type(messages) is Rows and (
                messages.is_batch or self._has_rows_first(messages)
            )
            if ((is_rows or is_stored) and is_plain(targets, IDS)) and (
                count is not None and (ptr is None or ptr.shape[0] == count + 1)
            ):
                edges.note(named["index"], ptr)
                reason = edges.why_not_reduced(messages, count, reduces)
            else:
                reason = OTHER_ARGUMENTS
        results = attempt(reason, edges.reduce, messages, targets, count, reduces)
        if results is None:
            return layer.aggregate(real(messages), **_all_real(named))
        is_list = type(layer.aggr_module) is MultiAggregation
        return layer.aggr_module.combine(results) if is_list else results[0]
