"""FlopCounterMode counts what it counts for the same work in plain PyTorch."""

import pytest
import torch
from support import reference
from support.samples import COPYING_OPS, each_sample, for_python, ints
from torch.utils.flop_counter import FlopCounterMode

import torch_gpuops as gpuops


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@each_sample("matmul")
def test_matmul_counts_as_torch_matmul(sample, device):
    given = for_python("matmul", sample.arguments())
    a, b = (torch.empty(each.shape) for each in given[:2])
    transpose_a, transpose_b = (len(given) > i and given[i] for i in (3, 4))
    # PyTorch has no formula for a product with a vector, so those become matrices.
    left = a[None] if a.dim() == 1 else a.mT if transpose_a else a
    right = b[:, None] if b.dim() == 1 else b.mT if transpose_b else b
    arguments = for_python("matmul", sample.arguments(device=device))
    assert flops(gpuops.matmul, *arguments) == flops(torch.matmul, left, right)
    out = gpuops.matmul(*arguments)
    assert flops(gpuops.matmul, *arguments, out=out) == flops(torch.matmul, left, right)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("index", [None, ints([0, 1, 1, 4, 2, 0, 3])])
def test_forward_and_backward_count_as_the_reference(index, transposed):
    def step(ops):
        x, dense = torch.ones(5, 3, requires_grad=True), torch.ones(3, 4, requires_grad=True)
        weight = torch.ones((2, 6, 4) if transposed else (2, 4, 6), requires_grad=True)
        offsets = ints([2, 5 if index is None else 7])
        hidden = ops.matmul(x, dense)
        ops.grouped_matmul(hidden, weight, offsets, index, None, transposed).sum().backward()

    assert flops(step, gpuops) == flops(step, reference) > 0


def test_a_batch_counts_each_sample_once():
    x = torch.ones(5, 3, 3)
    assert flops(torch.vmap(gpuops.matmul), x, x) == flops(torch.bmm, x, x)


@each_sample(*COPYING_OPS, "scatter_sum")
def test_moving_data_is_free(sample):
    arguments = sample.arguments()
    assert flops(sample.ours, *arguments) == flops(sample.reference, *arguments) == 0
