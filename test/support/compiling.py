"""Compiling from scratch."""

from contextlib import contextmanager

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
