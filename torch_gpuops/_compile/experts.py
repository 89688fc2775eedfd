"""The rewrite of PyTorch's grouped product, which then takes in the gather of its rows."""

from typing import Any

import torch
from torch.fx import Node

from .._core.arguments import FLOATS, IDS
from .._core.torch_compat import grouped_mm_functions, traced_size, traced_value
from .._ops.grouped import GROUPED_MATMUL
from .._ops.index import GATHER
from .._switch.choice import wins_gathering_experts
from .copies import as_read_by, as_saved_by, can_save
from .nodes import (
    are_equal,
    arguments_of,
    count_values,
    gathered_rows,
    insert_before,
    may_be_cast,
    replace,
    share_a_mode,
    tensor_at,
)

# Storing gathered rows is cheaper once each is multiplied by so many columns.
_WIDE_EXPERT = 4096
_FILLS = torch.masked_fill, "masked_fill", "masked_fill_"


def _zeroed_rows(node: Node) -> tuple[Node, Node] | None:
    """The matrix and the mask, if the node sets whole rows to zero."""
    found = arguments_of(node, _FILLS, input=None, mask=None, value=None)
    if found is None or isinstance(found[2], Node) or found[2] != 0:
        return None
    rows, mask = tensor_at(found[0], FLOATS, 2), tensor_at(found[1], (torch.bool,), 2)
    is_by_row = rows is not None and mask is not None and are_equal(mask.shape[1], 1)
    return (found[0], found[1]) if is_by_row else None


def _source_of(product: Node, rows: Node) -> tuple[Node, Node | None] | None:
    """What only the product reads, and the fill on the way. transformers masks, and then casts."""
    reader = product
    cast = arguments_of(rows, ("to",), input=None, dtype=None)
    if cast and isinstance(cast[1], torch.dtype) and len(rows.users) == 1:
        reader, rows = rows, cast[0]
    others = [user for user in rows.users if user is not reader]
    if not others:
        if zeroed := _zeroed_rows(rows):
            return (zeroed[0], rows) if len(zeroed[0].users) == 1 else None
        return rows, None
    fill, *more = others
    is_in_place = fill.target == "masked_fill_" and not fill.users and fill < product
    return (rows, fill) if is_in_place and not more and _zeroed_rows(fill) else None


def rewrite_grouped_product(node: Node) -> bool:
    """PyTorch's leaves the spare rows unwritten, so our zeros there change nothing."""
    names = dict.fromkeys(("a", "b", "offs", "bias", "out_dtype"))
    found = arguments_of(node, grouped_mm_functions(), **names)
    if found is None or (source := _source_of(node, found[0])) is None:
        return False
    (_, weight, offsets, bias, dtype), (rows, fill) = found, source
    matrices, result = tensor_at(weight, FLOATS, 3), tensor_at(node, FLOATS, 2)
    if (
        (gathered := gathered_rows(rows)) is None
        or (matrices is None or result is None)
        or (bias is not None or dtype not in (None, matrices.dtype))
        or tensor_at(offsets, IDS, 1) is None
        or tensor_at(rows, (matrices.dtype,), 2) is None
        or not share_a_mode(rows, node)
        or traced_size(matrices.shape[2]) >= _WIDE_EXPERT
        or not wins_gathering_experts(result.device, result.dtype, count_values(traced_value(rows)))
        # Autocast would cast for ours, and does not for PyTorch's.
        or may_be_cast(node, result)
        # PyTorch pads the rows of its result to 16 bytes.
        or not are_equal(result.stride(0), result.shape[1])
    ):
        return False
    x, index, mode = gathered
    # The weight's gradient gathers again, where PyTorch's reads the rows that it stored.
    saves = result.requires_grad and matrices.requires_grad
    if saves and not can_save(x, rows):
        return False
    # With the flag, the gradient of a transposed weight lies as the weight does.
    transposed = are_equal(matrices.stride(1), 1)

    def multiply(x: Any, weight: Any, offsets: Any, index: Any, mask: Any) -> Any:
        if mask is not None:
            # "pad" leaves out -1, but objects to no index. This gather does.
            numbers = torch.arange(x.size(0), device=result.device)
            index = GATHER.overload(numbers, index, 0, 0, mode).masked_fill(mask.flatten(), -1)
        weight = weight.transpose(1, 2) if transposed else weight
        call = x, weight, offsets, index, None, transposed, mode if mask is None else "pad"
        return GROUPED_MATMUL.overload(*call)

    mask = fill and as_read_by(fill, _zeroed_rows(fill)[1])  # type: ignore[index]
    x = (as_saved_by if saves else as_read_by)(rows, x)
    index = (as_saved_by if saves and not fill else as_read_by)(rows, index)
    call = x, weight, offsets, index, mask
    return replace(node, insert_before(node, multiply, *call))
