"""A language model's head with its loss, forward and backward."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_gpuops as gpuops

from .case import Case, Data, Function
from .loss_models import training_rows

# Tokens, width, words, and the share of targets that is ignored.
_HEADS = {
    "cuda": [
        (4096, 4096, 128_256, 0),
        (8192, 2048, 128_256, 0),
        (8192, 1024, 151_936, 0),
        (8192, 768, 50_257, 0),
        (8192, 2048, 128_256, 0.5),
    ],
    "cpu": [
        (1024, 256, 32_000, 0),
        (700, 384, 50_257, 0),
        (1024, 256, 32_000, 0.5),
        (4096, 64, 8000, 0),
        (100, 256, 1000, 0),
    ],
}


def _eager(x: Tensor, weight: Tensor, target: Tensor, reduction: Any = "mean") -> Tensor:
    return functional.cross_entropy(
        functional.linear(x, weight).float(), target, reduction=reduction
    )


def _peers(device: str) -> dict[str, Function]:
    peers: dict[str, Function] = {"eager": _eager}
    if options := getattr(torch.nn, "LinearCrossEntropyOptions", None):
        peers["chunked"] = partial(functional.linear_cross_entropy, options=options())
    if device == "cuda" and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers["Liger"] = liger_fused_linear_cross_entropy
        peers["Liger, large"] = partial(liger_fused_linear_cross_entropy, chunk_mem_const=32)
    return peers


def _head(tokens: int, width: int, words: int, ignored: float, reduction: str, data: Data) -> Case:
    x, weight = data(tokens, width), data(words, width).div_(math.sqrt(width))
    target = data.index(words, tokens)
    # As in fine-tuning, each sequence starts with a prompt.
    target[torch.arange(tokens) % 512 < 512 * ignored] = -100
    leaves = x.requires_grad_(), weight.requires_grad_()

    def stepper(loss_of: Function) -> Function:
        options = {} if reduction == "mean" else {"reduction": reduction}
        return lambda: torch.autograd.grad(loss_of(x, weight, target, **options).mean(), leaves)

    # Liger's gradients are made in forward, so it has no loss for each token.
    rivals = _peers(data.device).items()
    peers = {
        key: stepper(each) for key, each in rivals if reduction == "mean" or "Liger" not in key
    }
    return Case(
        tuple,
        stepper(gpuops.linear_cross_entropy),
        peers,
        moved_bytes=0,
        reference=peers["eager"],
        products=int(3 * tokens * (1 - ignored)) * width * words,
        max_error=max(4 * torch.finfo(data.dtype).eps, 1e-5),
        compile_model=lambda: (
            stepper(torch.compile(gpuops.linear_cross_entropy)),
            stepper(torch.compile(_eager)),
        ),
    )


def loss_rows(device: str) -> dict[str, Callable[[], Case]]:
    data = Data(device, torch.bfloat16 if device == "cuda" else torch.float32)
    rows: dict[str, Callable[[], Case]] = {}
    for sizes in _HEADS[device]:
        name = "head " + "x".join(map(str, sizes[:3])) + " half ignored" * bool(sizes[3])
        rows[name] = partial(_head, *sizes, "mean", data)
    rows["head, a loss for each token"] = partial(_head, *_HEADS[device][0], "none", data)
    return rows | (training_rows(data) if find_spec("transformers") else {})
