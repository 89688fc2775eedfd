"""Comparing a switched layer of PyG with the same layer as it was."""

import copy
import random

import torch
from torch.utils._pytree import tree_leaves

import torch_gpuops as gpuops
from torch_gpuops._core.operator import observed

from .kernels import traced

NODES, EDGES, WIDTH = 30, 200, 6


def nothing():
    return ()


def twins(layer, device="cpu", dtype=torch.float64):
    plain = layer.to(device, dtype)
    return gpuops.accelerate(copy.deepcopy(plain)), plain


def inputs(rest=nothing, device="cpu", dtype=torch.float64):
    """The last node has no edges, and some have self-loops."""
    made = torch.randn(NODES, WIDTH), torch.randint(NODES - 1, (2, EDGES)), *rest()
    return [
        each.to(device, dtype).requires_grad_() if each.is_floating_point() else each.to(device)
        for each in made
    ]


def _floats_in(values):
    tensors = (each for each in tree_leaves(values) if torch.is_tensor(each))
    return [each for each in tensors if each.is_floating_point() and each.layout == torch.strided]


def outcome(layer, *arguments):
    """The results, their strides, and every gradient."""
    torch.manual_seed(1)  # for dropout
    random.seed(1)
    results = _floats_in(layer(*arguments))
    leaves = [each for each in (*layer.parameters(), *_floats_in(arguments)) if each.requires_grad]
    seeds = [each.detach().cos() for each in results]
    gradients = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
    return results, [each.stride() for each in results], gradients


def assert_alike(ours, plain, *arguments, **tolerance):
    """Returns whether it aggregated, and whether it sorted."""
    found, kernels = traced(outcome, ours, *arguments)
    torch.testing.assert_close(found, outcome(plain, *arguments), **tolerance)
    return "segment_reduce" in kernels, any("sort" in name for name in kernels)


def share_of_ours(ours, plain, *arguments, **tolerance):
    """Compares them. "fused" means that a reduction read the nodes' rows itself."""
    calls = set()

    def note(name, call, *given):
        result = call(*given)
        is_fused = (name == "_edge_reduce" and given[1] is not None) or (
            name in ("gather_reduce", "_graph_reduce") and given[3] is not None
        )
        calls.add("fused" if is_fused or name == "grouped_matmul" else name)
        return result

    with observed(note):
        assert_alike(ours, plain, *arguments, **tolerance)
    return "fused" if "fused" in calls else "partly" if calls - {"matmul"} else "left"
