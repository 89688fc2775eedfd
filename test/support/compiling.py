"""Compiling from scratch."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def fresh_compiler():
    """PyTorch's caches on disk do not notice a change in our rules, and would hide one."""
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    torch._dynamo.reset()
    with (
        inductor.patch(fx_graph_cache=False),
        functorch.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def interpreted_inductor():
    """Runs all of Inductor's graph passes, but generates no code, which takes seconds a graph."""
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import compile_fx as inductor

    graphs = []

    def interpret(module, inputs, is_inference=False, **_):
        inductor.view_to_reshape(module)
        with torch.no_grad():
            fake_mode = inductor.fake_tensor_prop(module, inputs)
        with inductor.V.set_fake_mode(fake_mode):
            inductor._recursive_post_grad_passes(module, is_inference=is_inference)
        module.graph.lint()
        graphs.append(module.graph)

        def run(*inputs):
            # Autograd does not see the views that generated code returns.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return module.forward(*inputs)

        return make_boxed_func(run)

    whole = inductor.compile_fx

    def compile_fx(module, inputs, inner_compile=interpret, **options):
        return whole(module, inputs, inner_compile=inner_compile, **options)

    with mock.patch.object(inductor, "compile_fx", compile_fx):
        yield graphs


def calls_in(graphs):
    """How often each operator is called, by its name alone: "sort_index", or "index_put"."""
    nodes = (node for graph in graphs for node in graph.nodes)
    return Counter(each.target._opname for each in nodes if hasattr(each.target, "_opname"))
