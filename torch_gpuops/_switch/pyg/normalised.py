"""GCN's normalisation of unweighted edges, with no filter, so the host never waits for the device.

PyG removes the self-loops that exist, and adds one for each node. Here the old ones stay, and the
sort leaves them out. That sort also gives the degrees, and serves every step of the layer's call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import gcn_conv

from ..._core.arguments import FLOATS, IDS, trains
from ..._core.torch_compat import hinted
from ..._ops.index import GATHER
from ..._ops.segments import GATHER_REDUCE, GRAPH_REDUCE
from ..._ops.sort import SORT_INDEX
from ..choice import is_plain
from ..steps import attempt, is_own, why_patched, why_replaced
from .aggregation import why_other_aggregation
from .common import PYG

# Their forward gives what gcn_norm returns to nothing but propagate, which weighs and sums rows.
NORMALISING_LAYERS = (
    *(pyg.APPNP, pyg.GCN2Conv, pyg.GCNConv, pyg.LGConv),
    *(pyg.MixHopConv, pyg.SGConv, pyg.SSGConv, pyg.TAGConv),
)
_gcn_norm = gcn_conv.gcn_norm
_STEPS = "add_remaining_self_loops", "scatter"


class NormalisedEdges:
    """Stands for both results of `gcn_norm`, which `redo` computes in PyG's way."""

    def __init__(
        self,
        edges: Tensor,
        nodes: int,
        adds_loops: bool,
        dtype: torch.dtype,
        redo: Callable[[], Any],
    ) -> None:
        self._nodes, self.redo = nodes, redo
        if adds_loops:
            is_loop, loops = edges[0] == edges[1], torch.arange(nodes, device=edges.device)
            edges = torch.cat([edges.masked_fill(is_loop, 0), loops.expand(2, nodes)], 1)
        self._ends = edges.to(torch.int32, copy=True)
        if adds_loops:
            self._ends[:, : is_loop.shape[0]].masked_fill_(is_loop, -1)
        self._by_target = self._sorted_by(1)
        self._by_source: tuple[Tensor, ...] | None = None

        offsets = self._by_target[0]
        degrees = offsets.diff(prepend=offsets.new_zeros(1))
        scales = degrees.to(torch.promote_types(dtype, torch.float32)).rsqrt_()
        scales = scales if adds_loops else scales.nan_to_num_(posinf=0)
        at_sources, at_targets = GATHER(scales, edges, 0, 0, "strict")  # which checks the ids
        self._weights, self._dtype = at_sources * at_targets, dtype

    def _sorted_by(self, end: int) -> tuple[Tensor, Tensor, Tensor]:
        order, offsets = SORT_INDEX(self._ends[end], self._nodes, "pad")
        return offsets, GATHER(self._ends[1 - end], order, 0, 0, "strict"), order

    def sum(self, x: Any) -> Tensor | None:
        if not (is_plain(x, FLOATS, self._weights) and x.dim() == 2 and x.shape[0] == self._nodes):
            return None
        x = x.to(torch.promote_types(x.dtype, self._dtype))
        (offsets, neighbours, order), weights = self._by_target, self._weights
        if not trains(x):
            weights = GATHER(weights, order, 0, 0, "strict")
            return GATHER_REDUCE(x, offsets, neighbours, weights, "sum", "strict", True)
        self._by_source = self._by_source or self._sorted_by(0)
        return GRAPH_REDUCE(
            x, offsets, neighbours, weights, "sum", "strict", order, *self._by_source
        )


class Normaliser:
    """What a rewritten `forward` calls in place of `gcn_norm`."""

    def __init__(self, layer: Any, x: Any) -> None:
        self._layer, self._x = layer, x

    def _suits(self, edges: Any) -> bool:
        """If not, the reason is heard when `propagate` asks again."""
        layer, x, settings = self._layer, self._x, self._layer.__dict__
        if not (is_plain(x, FLOATS) and x.dim() == 2 and is_plain(edges, IDS, x)):
            return False
        width = layer._gpuops_traits().known_width(layer) or hinted(x.shape[1])
        return (
            (not layer._why_not("propagate", edges, width, True) and "propagate" not in settings)
            and (edges.dim() == 2 and edges.shape[0] == 2 and layer.node_dim in (0, -2))
            and not (settings.get("cached") or (settings.get("dropout") and layer.training))
            and type(layer.aggr_module) is pyg.SumAggregation
            and not (
                why_replaced(layer, ("message", "update"), PYG) or why_other_aggregation(layer)
            )
        )

    def gcn_norm(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        def redo() -> Any:
            return function(*arguments, **options)

        edges = None
        if (
            function is _gcn_norm
            and is_own(function, PYG)
            and not why_patched(gcn_conv, _STEPS, PYG)
        ):
            edges = self._pygs_norm(redo, *arguments, **options)
        return redo() if edges is None else (edges, None)

    def _pygs_norm(
        self,
        redo: Callable[[], Any],
        edge_index: Any,
        edge_weight: Any = None,
        num_nodes: Any = None,
        improved: bool = False,
        add_self_loops: bool = True,
        flow: str = "source_to_target",
        dtype: Any = None,
    ) -> NormalisedEdges | None:
        if edge_weight is not None or improved or num_nodes is None or not self._suits(edge_index):
            return None
        edges = edge_index if flow == "source_to_target" else edge_index.flip(0)
        dtype = dtype or torch.get_default_dtype()
        return attempt(None, NormalisedEdges, edges, num_nodes, add_self_loops, dtype, redo)
