"""Whether a layer's aggregation is one of the reductions that we match, or a list of them."""

from typing import Any

from torch_geometric import nn as pyg
from torch_geometric import typing as optional_kernels
from torch_geometric.nn.aggr import base, fused

from ..steps import is_own, why_not_skipped, why_replaced
from .common import PYG

# As _edge_reduce names them.
REDUCTIONS: dict[type, str] = {
    pyg.SumAggregation: "sum",
    pyg.MeanAggregation: "mean",
    pyg.MaxAggregation: "amax",
    pyg.MinAggregation: "amin",
}


def parts_of(aggregation: Any) -> list[Any]:
    return list(aggregation.aggrs) if type(aggregation) is pyg.MultiAggregation else [aggregation]


def has_extreme(layer: Any) -> bool:
    parts = parts_of(layer.aggr_module)
    return any(REDUCTIONS.get(type(part)) in ("amax", "amin") for part in parts)


def why_other_aggregation(layer: Any, is_sorted: bool = False) -> str | None:
    if reason := why_replaced(layer, ("aggregate",), PYG):
        return reason
    if layer._gpuops_original.aggregate is not pyg.MessagePassing.aggregate:
        return "it has an aggregate of its own"
    whole = layer.aggr_module
    skipped = parts = parts_of(whole)
    for part in parts:
        if type(part) not in REDUCTIONS:
            return f"it aggregates by {layer.aggr}"
        # These kernels share the gradient among ties in other ways.
        is_by_segments = is_sorted and getattr(part, "_deterministic", True)
        if REDUCTIONS[type(part)][0] == "a" and (
            is_by_segments or optional_kernels.WITH_TORCH_SCATTER
        ):
            return "PyG would take its extremes from torch_scatter or segment_reduce"
    if type(whole) is pyg.MultiAggregation:
        skipped = [whole, *parts] + ([] if whole.fused_aggr is None else [whole.fused_aggr])
    if not (is_own(base.scatter, PYG) and is_own(fused.scatter, PYG)):
        return "PyG's scatter has been patched"
    for module in skipped:
        reason = why_not_skipped(module, "aggr_module", PYG)
        if reason := reason or why_replaced(module, ("reduce", "__call__"), PYG):
            return reason
    return None
