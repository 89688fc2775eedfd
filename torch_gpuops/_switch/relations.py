"""The messages of a relational graph convolution, in memory that follows the number of edges."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._ops.grouped import grouped_matmul
from .._ops.index import count_to, gather
from .._ops.segments import EDGE_REDUCE, GRAPH_REDUCE, Reduce
from .._ops.sort import sort_index


def sum_relations(
    x: Tensor, weight: Tensor, source: Tensor, target: Tensor, relation: Tensor, reduce: Reduce
) -> Tensor:
    """For each node, the sum over relations r of `reduce(its sources' rows in r) @ weight[r]`."""
    nodes, relations = x.shape[0], weight.shape[0]
    # Multiply whichever are fewer: the sums for each pair of node and relation, or the edges' rows.
    # A compiled graph must not make the pairs for sizes that it has not seen.
    if statically_known_true(nodes * relations <= relation.shape[0]):
        checked = gather(count_to(relations, x), relation, mode="strict")
        pairs = target.long() * relations + checked
        sums, _ = EDGE_REDUCE(x, source, pairs, None, nodes * relations, reduce)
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
