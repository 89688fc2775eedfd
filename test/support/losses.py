"""Heads with their targets, and comparing the gradients of their losses."""

import math

import torch
from torch.nn import functional


def eager(x, weight, target, bias=None, reduction="mean", logit_scale=1, softcap=None, **options):
    """As a model writes it."""
    z = functional.linear(x, weight, bias) * logit_scale
    z = z if softcap is None else softcap * (z / softcap).tanh()
    wide = z.to(torch.promote_types(z.dtype, torch.float32))
    return functional.cross_entropy(wide, target, reduction=reduction, **options)


def head(tokens, width, classes, dtype=torch.float32):
    """A fifth of the targets are ignored."""
    target = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, -100)
    weight = torch.randn(classes, width) * 2 / math.sqrt(width)
    return [
        torch.randn(tokens, width).to(dtype),
        weight.to(dtype),
        target,
        torch.randn(classes).to(dtype),
    ]


def leaves(call, device, dtype=None):
    return [
        each.detach().to(device, dtype).requires_grad_()
        if each.is_floating_point()
        else each.to(device)
        for each in call
    ]


def outcome(function, call, seed=1.0, **options):
    loss = function(*call, **options)
    wanted = [each for each in call if each.requires_grad]
    found = torch.autograd.grad(loss, wanted, torch.as_tensor(seed).to(loss).expand_as(loss))
    return [each.cpu() for each in (loss.detach(), *found)]


def errors(found, exact):
    return [((a.double() - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]
