"""Seeing and steering which kernels run."""

import torch


def cap_features(name):
    torch.ops.gpuops._cap_features(name)


def traced(function, *arguments, **options):
    """The function's result, and the names of the kernels that it ran on this thread."""
    torch.ops.gpuops._take_kernel_names()
    result = function(*arguments, **options)
    return result, set(torch.ops.gpuops._take_kernel_names())


def assert_ran(kernels, device, cpu=None, gpu=None):
    """A test of a path is worth nothing if the planner chose another one."""
    wanted = cpu if device == "cpu" else gpu
    assert wanted is None or wanted in kernels, f"{wanted} is not among {kernels}"


def instruction_sets(device):
    """Steps through the kernels of each instruction set. A GPU has only one pass."""
    for name in ("portable", "avx2", "best") if device == "cpu" else (None,):
        if name:
            cap_features(name)
        yield name
