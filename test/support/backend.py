"""Small graphs for the gpuops backend, and its results beside eager ones."""

import torch
from torch.nn import functional

from .kernels import traced

NODES, EDGES, WIDTH = 9, 23, 16
PRODUCT, ACTIVATED = {"matmul"}, {"matmul", "activation"}
SUM, WATCHED = {"segment_reduce"}, {"matmul", "activation", "segment_reduce", "grouped_rows"}


def inputs(device="cpu", nodes=NODES, edges=EDGES):
    shapes = (nodes, WIDTH), (WIDTH, WIDTH), (WIDTH,), (edges,)
    values = [torch.randn(shape).div(4).to(device).requires_grad_() for shape in shapes]
    return *values, *torch.randint(nodes, (2, edges), device=device)


def outcome(function, arguments):
    result = function(*arguments)
    leaves = [each for each in arguments if each.requires_grad]
    return result, torch.autograd.grad(result, leaves, result.detach(), materialize_grads=True)


def kernels_of(function, arguments, compiled=None, **tolerance):
    """Checks the compiled function against the plain one."""
    compiled = compiled or torch.compile(function, backend="gpuops", fullgraph=True)
    found, kernels = traced(outcome, compiled, arguments)
    torch.testing.assert_close(found, outcome(function, arguments), **tolerance)
    return families_of(kernels)


def families_of(kernels):
    return {"matmul" if name.startswith(("matmul", "sm80", "sm90")) else name for name in kernels}


def like_pyg(x, w, b, e, s, t):
    messages = e.view(-1, 1) * x.index_select(-2, s)
    places = t.view(-1, 1).expand_as(messages)
    return messages.new_zeros((x.size(0), messages.size(1))).scatter_add_(0, places, messages)


def network(x, w, b, e, s, t):
    return like_pyg(functional.gelu(functional.linear(x, w, b)), w, b, e, s, t).tanh()
