"""Seeing and steering which kernels run."""

import torch


def cap_features(name):
    torch.ops.gpuops._cap_features(name)


def traced(function, *arguments, **options):
    """The function's result, and the names of the kernels that it ran on this thread."""
    torch.ops.gpuops._take_kernel_names()
    result = function(*arguments, **options)
    return result, set(torch.ops.gpuops._take_kernel_names())
