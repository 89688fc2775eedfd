"""sort_index on the CPU, where many groups are sorted in two passes."""

import pytest
import torch
from support import reference
from support.kernels import traced
from support.tensors import assert_equal

import torch_gpuops as gpuops


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("count", "size"), [(600_000, 2**15), (600_000, 2**17 - 1), (5, 10**6)])
@pytest.mark.parametrize("has_hub", [False, True])
def test_buckets(count, size, dtype, has_hub):
    index = torch.randint(-5, size + 5, (count,), dtype=dtype)
    index[:: 2 if has_hub else count] = size - 1
    found, kernels = traced(gpuops.sort_index, index, size, "pad")
    assert "sort_buckets" in kernels
    assert_equal(list(found), list(reference.sort_index(index, size, "pad")))


def test_int32_with_few_bits_to_spare():
    index = torch.randint(2**21, (2**21 + 1,), dtype=torch.int32)
    assert_equal(list(gpuops.sort_index(index, 2**21)), list(reference.sort_index(index, 2**21)))


def test_the_gradient_of_a_long_table():
    x, index = torch.zeros(10**6, requires_grad=True), torch.randint(10**6, (1000,))
    gradient, kernels = traced(torch.autograd.grad, gpuops.gather_reduce(x, [1000], index), x)
    assert "sort_buckets" in kernels
    assert_equal(gradient[0], index.bincount(minlength=10**6).float())
