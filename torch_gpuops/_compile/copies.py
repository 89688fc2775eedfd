"""Our operators read a tensor later than the code that they replace, or keep it for backward."""

from torch.fx import Node

from .._core.torch_compat import count_writes, is_fake_of_plain_tensor, traced_value
from .._ops.copy import CONCAT
from .nodes import count_values, insert_before


def as_read_by(reader: Node, value: Node) -> Node:
    """The graph may write to a tensor before we come to read it. Inductor drops a needless copy."""
    return insert_before(reader, lambda each: each.clone(), value)


def is_written(value: Node) -> bool:
    """Anywhere in the graph, through any view."""
    return not traced_value(value).is_inference() and count_writes(traced_value(value)) > 0


def _is_shared(value: Node) -> bool:
    """Whether its memory is that of an input or a result, which may change before backward."""
    graph, memory = value.graph, traced_value(value).untyped_storage()
    ends = *graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes
    tensors = filter(is_fake_of_plain_tensor, map(traced_value, ends))
    return any(each.untyped_storage() is memory for each in tensors)


def can_save(table: Node, rows: Node) -> bool:
    """Not if that takes a copy of more than the rows that are gathered from it."""
    is_small = count_values(traced_value(table)) <= count_values(traced_value(rows))
    return is_small or not _is_shared(table)


def as_saved_by(reader: Node, value: Node) -> Node:
    """For backward. Inductor would drop a clone of a shared tensor, and save the tensor itself."""
    if _is_shared(value):
        return insert_before(reader, lambda each: CONCAT.overload([each], 0), value)
    return as_read_by(reader, value)
