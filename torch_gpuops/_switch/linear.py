"""What the modules that multiply by a weight share."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .._core.arguments import FLOATS
from .._core.torch_compat import hinted
from .._ops.gemm import MATMUL
from .choice import (
    dtype_in_product,
    is_plain,
    is_plainly_no_win,
    wins_decoding,
    wins_product,
)
from .steps import attempt, is_own, listeners, why_intercepted, why_parametrised

NO_GAIN = "PyTorch is as fast for this size, dtype and device"
NOT_PLAIN = "an operand is not a plain tensor of a dtype and device that we take"
PATCHED = "its class's forward has been patched"


def why_not_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> str | None:
    if is_plainly_no_win(x, weight, transposed):
        return NO_GAIN
    if type(x) is not Tensor or weight.dim() != 2:
        return NOT_PLAIN
    compiled = is_compiling()
    if compiled or not (transposed and wins_decoding(x, weight, bias)):
        n, k = weight.shape if transposed else weight.shape[::-1]
        values = x.numel()
        if compiled:
            n, k, values = hinted(n), hinted(k), hinted(values)
        dtype = dtype_in_product(x)
        trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        sizes = values // max(k, 1), n, k
        if not wins_product(
            x.device, dtype, sizes, transposed=transposed, trains=trains, compiled=compiled
        ):
            return NO_GAIN
        for each in (x, weight) if bias is None else (x, weight, bias):
            if not (is_plain(each, FLOATS) and dtype_in_product(each) == dtype):
                return NOT_PLAIN
    if transposed and not is_own(functional.linear, "torch.nn"):
        return "torch.nn.functional.linear has been patched"
    return why_intercepted()


def reasons_at_best(module: Any, transposed: bool) -> list[str | None]:
    """For a few rows and for very many, of which one is our best case."""
    if why_parametrised(module):
        return [None]
    weight = module.weight
    rows = (weight.new_empty(1).expand(m, weight.shape[transposed]) for m in (1, 16, 2**24))
    return [why_not_product(x.detach(), weight, None, transposed) for x in rows]


def linear(module: Any, x: Tensor, original: Any, library: str) -> Tensor:
    """For a class whose own forward is `functional.linear` alone."""
    if not is_own(original.forward, library):
        attempt(PATCHED, MATMUL)
        return original.forward(module, x)
    # Module.__getattr__ takes as long as our checks do. A parametrised weight is computed once.
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
    else:
        weight, bias = module.weight, module.bias
    if is_plainly_no_win(x, weight, True) and not listeners:
        return functional.linear(x, weight, bias)
    return product(x, weight, bias)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    reason = why_not_product(x, weight, bias, True)
    if reason is None or listeners:
        result = attempt(reason, MATMUL, x, weight, bias, False, True, "none", None, "none")
        if result is not None:
            return result
    return functional.linear(x, weight, bias)
