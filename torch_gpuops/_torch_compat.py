"""Every use of torch's undocumented Python internals."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import SequenceKey, register_pytree_node, tree_map, tree_map_only

__all__ = ["OpOverload", "suggest_memory_format", "tree_map", "tree_map_only"]

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_without_waiting = torch._assert_async
privateuse1_name = torch._C._get_privateuse1_backend_name


@contextmanager
def unseen_by_tracers() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def register_container(
    kind: type, contents: Callable[[Any], list[Any]], rebuild: Callable[[list[Any]], Any]
) -> None:
    """Lets torch.export and torch.func see the tensors in an object."""
    register_pytree_node(
        kind,
        lambda each: (contents(each), None),
        lambda values, _: rebuild(list(values)),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda each: (
            [(SequenceKey(i), value) for i, value in enumerate(contents(each))],
            None,
        ),
    )


def position_of_out(op: OpOverload) -> int:
    return next(i for i, each in enumerate(op._schema.arguments) if each.alias_info)


def count_results(op: OpOverload) -> int:
    return len(op._schema.returns)


def register_sharding(
    op: OpOverload, choose: Callable[..., tuple[Sequence[Any], int | None]]
) -> None:
    """`choose(*shapes)` gives the choices of placements, and the length of a list of results.

    DTensor's own register_sharding cannot describe an operator that returns a list.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def shapes_in(argument: Any) -> Any:
        if isinstance(argument, TupleStrategy):
            return [shapes_in(child) for child in argument.children]
        return argument.shape if isinstance(argument, OpStrategy) else argument

    def strategy(call: Any) -> OpStrategy:
        choices, pieces = choose(*map(shapes_in, call.args_schema))
        options = expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, list(choices))
        if pieces is not None:
            for option in options.strategies:
                option.output_specs = tuple(copy(option.output_spec) for _ in range(pieces))
        return options

    # Every argument after the first may change the answer, so all are in the cache's key.
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        op, strategy, RuntimeSchemaInfo(static_argnum=1, needs_pytree=True)
    )
