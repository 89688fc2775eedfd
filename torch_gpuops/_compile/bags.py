"""The rewrite of embedding_bag's backward."""

import operator
from typing import Any

from .._core.arguments import FLOATS, IDS
from .._core.inductor import BAGS_BACKWARD, are_equal, count_values
from .._ops.segments import REDUCE_BACKWARD
from .._switch.choice import wins_lookup
from .nodes import Builder, aten, calls, tensor_at


def rewrite_bags_backward(node: Any) -> bool:
    if not calls(node, BAGS_BACKWARD) or node.kwargs:
        return False
    gradient, ids, starts, _, _, _, rows, by_frequency, mode, is_sparse, weights = node.args[:11]
    padding = node.args[11] if len(node.args) > 11 else -1
    bags = tensor_at(gradient, FLOATS, 2)
    entries, offsets = tensor_at(ids, IDS, 1), tensor_at(starts, IDS, 1)
    if (
        (bags is None or entries is None or offsets is None)
        or (by_frequency or is_sparse or mode not in (0, 1) or not isinstance(padding, int))
        # With include_last_offset, devices differ on ids past the last one.
        or not are_equal(offsets.shape, bags.shape[:1])
        or not wins_lookup(count_values([*entries.shape, bags.shape[1]]))
    ):
        return False
    build = Builder(node)
    last = build.full([1], build.size(ids), starts)
    ends = build(aten.cat.default, [build(aten.slice.Tensor, starts, 0, 1, 2**63 - 1), last])
    if padding >= 0:
        is_padding = build(aten.eq.Scalar, ids, padding)
        ids = build(aten.where.self, is_padding, build.full([], -1, ids), ids)
    reduction = ("sum", "mean")[mode], "pad" if padding >= 0 else "strict"
    call = gradient, None, ends, ids, weights, *reduction, None, None, None, None, rows, 0b01
    return build.replace(build(operator.getitem, build(REDUCE_BACKWARD.overload, *call), 0))
