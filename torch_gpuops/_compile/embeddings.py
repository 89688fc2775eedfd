"""The rewrite of an embedding. A plain gather stays with Inductor, which fuses it."""

from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .._core.arguments import FLOATS, IDS
from .._ops.index import GATHER
from .._switch.choice import wins_lookup
from .nodes import arguments_of, count_values, insert_before, replace, tensor_at


def rewrite_embedding(node: Node) -> bool:
    """For the sake of its backward."""
    options = {"max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False}
    found = arguments_of(
        node, (functional.embedding,), input=None, weight=None, padding_idx=None, **options
    )
    if found is None:
        return False
    ids, weight, padding, max_norm, _, *flags = found
    table, result = tensor_at(weight, FLOATS, 2), tensor_at(node, FLOATS)
    if (
        (max_norm is not None or any(flags) or isinstance(padding, Node))
        or (table is None or result is None or tensor_at(ids, IDS) is None)
        or not (result.requires_grad and wins_lookup(count_values(result)))
    ):
        return False

    def look_up(weight: Any, ids: Any) -> Any:
        rows = GATHER.overload(weight, ids, 0, 0, "strict")
        if padding is None:
            return rows
        is_padding = ids == (padding if padding >= 0 else weight.size(0) + padding)
        return torch.where(is_padding.unsqueeze(-1), rows.detach(), rows)

    return replace(node, insert_before(node, look_up, weight, ids))
