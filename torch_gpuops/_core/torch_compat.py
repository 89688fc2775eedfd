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
is_inside_torch_func = torch._C._are_functorch_transforms_active
# The module that holds the names of torch.compile's backends.
BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def cpu_has_instructions_for(half: torch.dtype) -> bool:
    if half == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def count_writes(tensor: torch.Tensor) -> int:
    return tensor._version


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends.registry import register_backend

    register_backend(backend, name)


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The backend that torch.compile would make of these arguments."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def traced_value(node: object) -> Any:
    """The fake tensor that Dynamo saw at a node of its graph, or None."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def traced_size(size: int | torch.SymInt) -> int:
    """The size in the traced call, without adding a guard. If it depends on data, its least."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    shapes = size.node.shape_env
    # torch 2.9 has only the old name, which later ones warn about.
    known = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    return int(max(shapes.bound_sympy(size.node.expr.xreplace(known)).lower, 0))


def is_fake_of_plain_tensor(value: object) -> bool:
    from torch._subclasses import FakeTensor

    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def grouped_mm_functions() -> tuple[Any, ...]:
    return torch._grouped_mm, getattr(torch.nn.functional, "grouped_mm", torch._grouped_mm)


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
