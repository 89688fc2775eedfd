"""RGCNConv's forward, in memory that follows the number of edges."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch_geometric import nn as pyg
from torch_geometric import typing as optional_kernels

from ..._core.arguments import FLOATS, IDS
from ..._core.torch_compat import hinted
from ..._ops.edges import EDGE_REDUCE
from ..._ops.grouped import grouped_matmul
from ..._ops.index import count_to, gather
from ..._ops.segments import GRAPH_REDUCE
from ..._ops.sort import sort_index
from .. import linear
from ..choice import dtype_in_product, is_plain, wins_grouped
from ..steps import is_own, why_replaced
from .aggregation import REDUCTIONS, why_other_aggregation
from .common import OTHER_ARGUMENTS, PYG


def why_not_relations(conv: Any, x: Any, edge_index: Any, edge_type: Any) -> str | None:
    if not (
        (is_plain(x, FLOATS) and is_plain(edge_index, IDS, x) and is_plain(edge_type, IDS, x))
        and (x.dim() == 2 and edge_type.dim() == 1 and edge_index.shape == (2, edge_type.shape[0]))
    ):
        return OTHER_ARGUMENTS
    if reason := conv._why_not("propagate", edge_index, hinted(x.shape[1])):
        return reason
    if REDUCTIONS.get(type(conv.aggr_module)) not in ("sum", "mean"):
        return f"it aggregates by {conv.aggr}"
    if conv.flow != "source_to_target" or conv.node_dim not in (0, -2) or conv.num_blocks:
        return "it has blocks, or another flow or node_dim"
    if not wins_grouped(x.device, dtype_in_product(x)):
        return linear.NO_GAIN
    if optional_kernels.WITH_SEGMM:
        return "with pyg-lib, PyG may take a path that leaves out the mean over each relation"
    if not is_own(pyg.RGCNConv.forward, PYG):
        return linear.PATCHED
    if "propagate" in conv.__dict__:
        return "its propagate has been replaced"
    return why_replaced(conv, ("message", "update"), PYG) or why_other_aggregation(conv)


def convolve_relations(conv: Any, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
    weight, root, bias = conv.weight, conv.root, conv.bias
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).view(conv.num_relations, *weight.shape[1:])
    reduce = REDUCTIONS[type(conv.aggr_module)]
    result = _sum_relations(x, weight, edge_index[0], edge_index[1], edge_type, reduce)
    # PyG adds them to zeros of the default dtype.
    result = result.to(torch.promote_types(result.dtype, torch.get_default_dtype()))
    result = result if root is None else result + x @ root
    return result if bias is None else result + bias


def _sum_relations(
    x: Tensor, weight: Tensor, source: Tensor, target: Tensor, relation: Tensor, reduce: str
) -> Tensor:
    """For each node, the sum over relations r of `reduce(its sources' rows in r) @ weight[r]`."""
    nodes, relations = x.shape[0], weight.shape[0]
    # Multiply whichever are fewer: the sums for each pair of node and relation, or the edges' rows.
    # A compiled graph must not make the pairs for sizes that it has not seen.
    if statically_known_true(nodes * relations <= relation.shape[0]):
        checked = gather(count_to(relations, x), relation, mode="strict")
        pairs = target.long() * relations + checked
        sums = EDGE_REDUCE(x, source, pairs, None, nodes * relations, reduce, *[None] * 4)[0]
        return sums.view(nodes, -1) @ weight.flatten(0, 1)

    by_relation, ends = sort_index(relation, relations, "strict")
    messages = grouped_matmul(x, weight, ends, gather(source, by_relation), mode="strict")
    target = gather(target, by_relation)
    order, offsets = sort_index(target, nodes, "strict")
    shares = None
    if reduce == "mean":
        # Both sorts are stable, so equal pairs are now side by side.
        pairs = gather(target.long() * relations + gather(relation, by_relation), order)
        counts = torch.searchsorted(pairs, pairs, right=True) - torch.searchsorted(pairs, pairs)
        shares = counts.to(torch.promote_types(messages.dtype, torch.float32)).reciprocal()
        shares = shares.index_copy(0, order.long(), shares)
    return GRAPH_REDUCE(
        messages, offsets, order, shares, "sum", "strict", order, None, target, None
    )
