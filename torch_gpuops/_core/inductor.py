"""Every use of the undocumented internals of Inductor and its graphs."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import takewhile
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .torch_compat import traced_size

UNPADDED_HOOK = "joint_custom_pre_pass"  # before Inductor pads misaligned products
JOINT_HOOK = "joint_custom_post_pass"
POST_GRAD_HOOK = "post_grad_custom_pre_pass"  # before Inductor's own patterns take addmm apart
_aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
IOTA = torch.ops.prims.iota.default
GROUPED_MM = _aten._grouped_mm.default
BAGS_BACKWARD = _aten._embedding_bag_backward.default
MASKED_INDEX_PUT = _aten._unsafe_masked_index_put_accumulate.default


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends.registry import register_backend

    register_backend(backend, name)


def compiler(mode: str | None, options: dict[str, Any] | None) -> Any:
    """The backend that torch.compile would make of these arguments."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


class BadIndexError(IndexError, RuntimeError):
    """Our operators raise the first where Inductor's kernels raise the second."""


def _decompositions_that_keep_products() -> dict[Any, Callable[..., Any]]:
    """Inductor's own turn small products into sums."""
    from torch._inductor.decomposition import select_decomp_table

    kept = _aten.mm.default, _aten.addmm.default, _aten.bmm.default
    table = {op: each for op, each in select_decomp_table().items() if op not in kept}
    table[_aten.mv.default] = lambda a, b: (a @ b.unsqueeze(1)).squeeze(1)
    table[_aten.dot.default] = lambda a, b: (a.unsqueeze(0) @ b.unsqueeze(1)).view(())
    return table


def compile_with(
    backend: Any, module: GraphModule, inputs: Sequence[Any], keeps_products: bool
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    if keeps_products:
        table = _decompositions_that_keep_products()
        compiled: Any = compile_fx(
            module, inputs, config_patches=backend.config, decompositions=table
        )
    else:
        compiled = backend(module, inputs)

    @wraps(compiled)
    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except IndexError as error:
            raise BadIndexError(*error.args) from None

    vars(run).pop("_torchdynamo_orig_callable", None)  # by which Dynamo would unwrap it
    return run


def add_pass(backend: Any, hook: str, rewrite: Callable[[Graph], None], identity: str) -> None:
    """For this backend alone. Passes that its options or Inductor's settings hold run first."""
    from torch._inductor import config, custom_graph_pass

    given = backend.config.get(hook, getattr(config, hook))
    others = [*given] if isinstance(given, (list, tuple)) else [given] * (given is not None)
    aware = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)  # from torch 2.12
    base: Any = aware or custom_graph_pass.CustomGraphPass

    class Pass(base):
        def __call__(self, graph: Graph, is_inference: bool = False) -> None:
            for each in others:
                each(graph, is_inference) if aware and isinstance(each, aware) else each(graph)
            rewrite(graph)

        def uuid(self) -> str | None:
            """None turns the caches off, as another pass without an identity would have."""
            theirs = [each.uuid() if hasattr(each, "uuid") else None for each in others]
            return f"{identity} {theirs}" if all(theirs) else None

        def __reduce__(self) -> tuple[Any, ...]:
            return str, (self.uuid(),)  # Inductor pickles and copies its settings for its logs

        def __deepcopy__(self, _: Any) -> Any:
            return self

    backend.config[hook] = Pass()


def nodes_before_writes(graph: Graph) -> list[Node]:
    """Nearly all: writes end a functional graph, but for those of FSDP's own operators."""

    def is_pure(node: Node) -> bool:
        return not (
            isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        )

    return list(takewhile(is_pure, graph.nodes))


def traced_value(node: object) -> Any:
    """The fake tensor or the size that a node stands for, or None."""
    return node.meta.get("val") if isinstance(node, Node) else None


def is_plain_fake(value: object) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def count_values(shape: Sequence[Any]) -> int:
    return math.prod(map(traced_size, shape))


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For every size that the graph may get."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def guarded(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for the traced sizes. If so, the graph runs only for sizes where it does."""
    if isinstance(condition, bool) or statically_known_true(condition):
        return bool(condition)
    ranges = [
        condition.node.shape_env.var_to_range[each] for each in condition.node.expr.free_symbols
    ]
    # A guard that narrows a range which the user has marked is an error.
    is_marked = any(
        each.upper < sys.maxsize - 1 or (each.lower > 2 and len(ranges) == 1) for each in ranges
    )
    return not is_marked and bool(condition.node.hint) and bool(condition)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def insert_before(place: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """The new node takes the place's stream, its tags for recomputation and its source line."""
    values, options = map_arg((args, kwargs), traced_value)
    fake_mode: Any = detect_fake_mode(traced_value(place))
    with fake_mode, enable_python_dispatcher():
        value = target(*values, **options)
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    of_values = "tensor_meta", "eager_input_vals", "unbacked_bindings", "original_aten"
    node.meta = {key: each for key, each in place.meta.items() if key not in of_values}
    node.meta["val"] = value
    return node


def is_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def recompute(node: Node) -> bool:
    """Has backward compute it again. False if the user's checkpointing has decided already."""
    if "recompute" in node.meta:
        return False
    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
    return True


def saved(node: Node) -> Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node


def stream_of(node: Node) -> Any:
    return node.meta.get("custom", {}).get("stream")
