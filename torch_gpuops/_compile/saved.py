"""Before the split: backward would save zeros and gathered rows, which hides them from us."""

from torch.fx import Node

from .._core.inductor import count_values, is_in_backward, recompute, saved, traced_value
from .._ops.copy import CONCAT
from .._switch.choice import wins_traced_scatter
from .nodes import SCATTERS, Builder, aten, calls, is_short, is_zeros, lookup_at


def mark_recomputed(node: Node) -> None:
    if is_zeros(node) and any(calls(each, *SCATTERS) for each in node.users):
        recompute(node)
    uses = [(calls(each, aten.mul.Tensor), is_in_backward(each)) for each in sorted(node.users)]
    lookup = lookup_at(node, node) if uses == [(True, False), (True, True)] else None
    if lookup is None or lookup.table is not node.args[0]:
        return
    rows, ids, nodes = traced_value(node), lookup.ids, node.graph.nodes
    twin = next(n for n in nodes if (n.target, n.args) == (ids.target, ids.args))
    # Inductor recomputes the rows itself, unless their ids were also read before a scatter.
    is_saved = any(calls(n, *SCATTERS) and min([*twin.users, node]) < n < node for n in nodes)
    gains = is_saved and wins_traced_scatter(rows.device, count_values(rows.shape))
    if gains and is_short(lookup.table, rows.shape[0] // 8) and recompute(node):
        # Backward must not come to read an input or a result, and Inductor would drop a clone.
        node.update_arg(0, saved(Builder(node)(CONCAT.overload, [lookup.table])))
