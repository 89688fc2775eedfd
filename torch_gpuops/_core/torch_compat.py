"""Every use of torch's undocumented Python internals, but for Inductor's."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import SequenceKey, register_pytree_node, tree_map, tree_map_only

__all__ = ["FakeTensor", "OpOverload", "suggest_memory_format", "tree_map", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_without_waiting = torch._assert_async
add_to_each = torch._foreach_add
privateuse1_name = torch._C._get_privateuse1_backend_name
# The module that holds the names of torch.compile's backends.
BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def cpu_has_instructions_for(half: torch.dtype) -> bool:
    if half == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def read_environment(name: str) -> str | None:
    """`os.environ.get` raises and catches an error for a missing name, which small layers feel."""
    if is_dynamo_compiling() or name.encode() in os.environ._data:  # type: ignore[attr-defined]
        return os.environ.get(name)
    return None


def count_stored(tensor: torch.Tensor) -> int:
    return tensor.numel() if tensor.layout == torch.strided else tensor._nnz()


def stored_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values, coalesced or not."""
    return sparse._indices(), sparse._values()


def add_one_to_each(counts: list[torch.Tensor]) -> None:
    # A Python number would be made a tensor again for each of them.
    torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=1)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """The first instance of a class wraps its `step` in the one that runs the hooks."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


@constant_when_compiled
def count_global_hooks() -> int:
    """Those for all modules."""
    forward = len(_modules._global_forward_hooks) + len(_modules._global_forward_pre_hooks)
    return forward + len(_modules._global_backward_hooks) + len(_modules._global_backward_pre_hooks)


def has_function_mode() -> bool:
    """Other than the one that sets a default device. Dynamo applies modes itself."""
    if is_dynamo_compiling() or not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


@contextmanager
def dtypes_of_products() -> Iterator[set[torch.dtype]]:
    """Collects the dtype of every matrix product that runs."""
    dtypes: set[torch.dtype] = set()

    class Collector(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "matmul", "linear"):
                dtypes.add(args[1].dtype)
            return op(*args, **kwargs or {})

    with Collector():
        yield dtypes


_hint = threading.local()


def _note_hint(context: Any) -> None:
    size = context.get_local("size")
    is_fixed = size.is_python_constant()
    _hint.size = size.as_python_constant() if is_fixed else traced_size(size.as_fake())


@constant_when_compiled
def _noted_hint() -> int:
    return _hint.size


def hinted(size: int) -> int:
    """A size to choose a route by. Under Dynamo it is `traced_size`, which adds no guard."""
    if not is_dynamo_compiling():
        return size
    from torch._dynamo.comptime import comptime

    comptime(_note_hint)
    return _noted_hint()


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


@contextmanager
def unseen_by_tracers() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def register_container(
    kind: type,
    contents: Callable[[Any], list[Any]],
    rebuild: Callable[[list[Any], Any], Any],
    setting: Callable[[Any], Any] = lambda _: None,
) -> None:
    """Lets torch.export and torch.func see the tensors in an object. `rebuild` gets its setting."""
    register_pytree_node(
        kind,
        lambda each: (contents(each), setting(each)),
        lambda values, saved: rebuild(list(values), saved),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda each: (
            [(SequenceKey(i), value) for i, value in enumerate(contents(each))],
            setting(each),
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
