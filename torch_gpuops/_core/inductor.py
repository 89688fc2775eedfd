"""Every use of the undocumented internals of Inductor and its graphs."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

_HOOK = "post_grad_custom_pre_pass"  # before Inductor's own patterns take addmm apart
_aten = torch.ops.aten
GROUPED_MM = _aten._grouped_mm.default
BAGS_BACKWARD = _aten._embedding_bag_backward.default
MASKED_INDEX_PUT = _aten._unsafe_masked_index_put_accumulate.default


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends.registry import register_backend

    register_backend(backend, name)


def compiler(mode: str | None, options: dict[str, Any] | None) -> Any:
    """The backend that torch.compile would make of these arguments."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def add_post_grad_pass(backend: Any, rewrite: Callable[[Graph], None], identity: str) -> None:
    """For this backend alone. Passes that its options or Inductor's settings hold run first."""
    from torch._inductor import config, custom_graph_pass

    given = backend.config.get(_HOOK, getattr(config, _HOOK))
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

    backend.config[_HOOK] = Pass()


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


def is_fake_of_plain_tensor(value: object) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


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


def stream_of(node: Node) -> Any:
    return node.meta.get("custom", {}).get("stream")
