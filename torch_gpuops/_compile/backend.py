"""Inductor, with rewrites of forward and backward after they are split.

By then PyTorch has fixed the derivatives and what backward saves, writes are copies at the end, and
no mode changes. So a rewrite need only give one node the same values and strides.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import __version__
from .._core import inductor
from .._switch.choice import is_invariant
from .bags import rewrite_bags_backward
from .experts import rewrite_grouped_product
from .products import rewrite_product
from .saved import mark_recomputed
from .scatters import rewrite_edge_dots, rewrite_scatter
from .sorts import SharedSorts


def _warn(error: Exception) -> None:
    warnings.warn(
        f"torch_gpuops cannot rewrite a graph of torch {torch.__version__}, and leaves it to "
        f"Inductor: {error!r}",
        stacklevel=2,
    )


def _run(rewrites: list[Callable[[Node], Any]], graph: Graph) -> None:
    """The graph is valid after each step, so one that fails does no harm."""
    try:
        for node in inductor.nodes_before_writes(graph):
            any(rewrite(node) for rewrite in rewrites)
    except Exception as error:
        _warn(error)


def _rewrite(graph: Graph) -> None:
    sorts = SharedSorts()
    scatters = [partial(each, sorts=sorts) for each in (rewrite_scatter, rewrite_edge_dots)]
    _run([rewrite_product, rewrite_grouped_product, rewrite_bags_backward, *scatters], graph)
    graph.eliminate_dead_code()


@cache
def _hash_of_sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def _identity() -> str:
    """All that changes the rewrites, for Inductor's caches."""
    settings = os.environ.get("GPUOPS_MATMUL"), torch.backends.cuda.matmul.fp32_precision
    return f"gpuops {__version__} {_hash_of_sources()} {settings}"


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    compiler, before_split = inductor.compiler(mode, options), partial(_run, [mark_recomputed])
    before_padding = partial(_run, [partial(rewrite_product, only_misaligned=True)])
    try:
        inductor.add_pass(compiler, inductor.POST_GRAD_HOOK, _rewrite, _identity())
        inductor.add_pass(compiler, inductor.JOINT_HOOK, before_split, _identity())
        inductor.add_pass(compiler, inductor.UNPADDED_HOOK, before_padding, _identity())
    except Exception as error:
        _warn(error)
    return inductor.compile_with(compiler, module, inputs, keeps_products=is_invariant())


# An installed package has an entry point, and torch refuses a name that comes twice.
if not entry_points(group="torch_dynamo_backends", name="gpuops"):
    inductor.register_backend("gpuops", compile_graph)
