"""Rewrites the graph that Dynamo traced, and hands it to Inductor.

That graph comes before autograd, so our operators bring their own backward. Inductor's hooks stay
free for other people's passes, and its caches are keyed on the rewritten graph.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from torch.fx import GraphModule

from .. import __version__
from .._core.torch_compat import inductor, register_backend
from .embeddings import rewrite_embedding
from .experts import rewrite_grouped_product
from .nodes import mark_reshaped
from .products import rewrite_batched_product, rewrite_product
from .scatters import rewrite_scatter
from .sorts import SharedSorts


def _rewrite(module: GraphModule) -> None:
    """The graph is valid after each step, so one that fails does no harm."""
    mark_reshaped(module.graph)
    products = rewrite_product, rewrite_batched_product, rewrite_grouped_product
    scatters = partial(rewrite_scatter, sorts=SharedSorts(module.graph))
    rewrites = *products, rewrite_embedding, scatters
    try:
        for node in list(module.graph.nodes):
            any(rewrite(node) for rewrite in rewrites)
    finally:
        module.recompile()


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    compile_with_inductor = inductor(mode, options)
    try:
        # Checkpointed regions are graphs of their own.
        for each in list(module.modules()):
            if isinstance(each, GraphModule):
                _rewrite(each)
    except Exception as error:
        warnings.warn(
            f"torch_gpuops cannot rewrite a graph of torch {torch.__version__}, and leaves it to "
            f"Inductor: {error!r}",
            stacklevel=2,
        )
    # The cached backward is traced through our derivatives, which a version may change.
    tag = f"{torch.compiler.config.cache_key_tag} gpuops {__version__}"
    with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        return compile_with_inductor(module, inputs)


# An installed package has an entry point, and torch refuses a name that comes twice.
if not entry_points(group="torch_dynamo_backends", name="gpuops"):
    register_backend("gpuops", compile_graph)
