"""Reading and replacing the nodes of Dynamo's graph, where one call has several spellings."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from .._core.torch_compat import is_fake_of_plain_tensor, traced_size, traced_value
from .._switch.choice import dtype_in_product, has_kernels

_RESHAPING_IN_PLACE = {
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "set_"),
}
_IS_RESHAPED = "gpuops_is_reshaped"


def arguments_of(node: Any, targets: tuple[Any, ...], /, **defaults: Any) -> list[Any] | None:
    """In the order of `defaults`, if the node calls one of the targets with no others."""
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    if not is_call or node.target not in targets or len(node.args) > len(defaults):
        return None
    given = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    return list(given.values()) if len(given) == len(defaults) else None


def mark_reshaped(graph: Graph) -> None:
    """A traced tensor shows only its last shape, so tensor_at refuses one whose shape changes."""
    changes = (node for node in graph.nodes if node.target in _RESHAPING_IN_PLACE and node.args)
    reshaped = {id(traced_value(node.args[0])) for node in changes}
    for node in graph.nodes:
        if id(traced_value(node)) in reshaped:
            node.meta[_IS_RESHAPED] = True


def tensor_at(node: Any, dtypes: tuple[torch.dtype, ...], rank: int | None = None) -> Any:
    """The traced tensor, if it is a plain one that our operators take. Otherwise None."""
    value = traced_value(node)
    fits = is_fake_of_plain_tensor(value) and value.dtype in dtypes and has_kernels(value.device)
    return value if fits and rank in (None, value.dim()) and _IS_RESHAPED not in node.meta else None


def count_values(tensor: Any) -> int:
    return math.prod(map(traced_size, tensor.shape))


def are_equal(first: Any, second: Any) -> bool:
    """For every size that the graph may get."""
    return statically_known_true(first == second)


def gathered_rows(node: Any) -> tuple[Node, Node, str] | None:
    """The table, the 1-D index and the mode, if the node picks rows."""
    if found := arguments_of(
        node, (torch.index_select, "index_select"), input=None, dim=0, index=None
    ):
        (table, dim, index), mode = found, "strict"
    elif found := arguments_of(node, (operator.getitem,), table=None, index=None):
        (table, index), dim, mode = found, 0, "raise"
    else:
        return None
    rows, ids = traced_value(table), tensor_at(index, (torch.int32, torch.int64), 1)
    if not is_fake_of_plain_tensor(rows) or ids is None or ids.device != rows.device:
        return None
    return (table, index, mode) if isinstance(dim, int) and dim in (0, -rows.dim()) else None


def share_a_mode(first: Node, last: Node) -> bool:
    """Whether nothing between them may switch autocast or autograd on or off."""
    while first is not last:
        if first.op == "call_function" and first.is_impure(impure_random=False):
            return False
        first = first.next
    return True


def may_be_cast(node: Node, result: torch.Tensor) -> bool:
    """Whether autocast may be on at the node, for another dtype than that of its result."""
    return dtype_in_product(result) != result.dtype or any(
        "autocast" in each.name for each in node.graph.nodes
    )


def insert_before(place: Node, make: Callable[..., Any], *inputs: Any) -> Node:
    """Traces make(*inputs), in which nodes stand for tensors."""
    tracer = GraphAppendingTracer(place.graph)
    with place.graph.inserting_before(place):
        return make(
            *(Proxy(each, tracer) if isinstance(each, Node) else each for each in inputs)
        ).node


def replace(old: Node, new: Node) -> bool:
    """The old node stays, for Inductor to drop with whatever only it needed."""
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new, lambda user: user is not new)
    return True
