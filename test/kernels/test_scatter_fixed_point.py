"""scatter_sum of many narrow rows, which a GPU adds in fixed point."""

import math

import pytest
import torch
from support.kernels import traced
from support.tensors import FLOATS, assert_same_bits, moved, name_of

COUNT = 140_000
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


def summed(gpu, src, index, size):
    result, kernels = traced(torch.ops.gpuops.scatter_sum, *moved([src, index], gpu), size)
    assert kernels == {"scatter_fixed_point"}
    return result.cpu()


def sums_of(rows, dtype, gpu):
    """Each list's sum, with its terms far apart among those of a last row of ones."""
    src, index = torch.ones(COUNT, dtype=dtype), torch.full((COUNT,), len(rows))
    places = torch.randperm(COUNT)[: sum(map(len, rows))]
    src[places] = torch.tensor([term for row in rows for term in row], dtype=dtype)
    index[places] = torch.tensor([number for number, row in enumerate(rows) for _ in row])
    return summed(gpu, src, index, len(rows) + 1)[:-1]


@each_float
def test_values_that_are_not_finite(dtype, gpu):
    inf, nan, most = math.inf, math.nan, torch.finfo(dtype).max
    rows = [[inf, 1], [-inf, most, -inf], [inf, -inf], [nan, 1], [nan, inf], [most, most], [2, 3]]
    wanted = torch.tensor([inf, -inf, nan, nan, nan, inf, 5], dtype=dtype)
    torch.testing.assert_close(sums_of(rows, dtype, gpu), wanted, rtol=0, atol=0, equal_nan=True)


@each_float
def test_the_ends_of_the_range(dtype, gpu):
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    rows = [[least] * 3, [info.tiny, -least], [info.max], [-info.max, info.max / 2], [-0.0], []]
    wanted = torch.tensor([math.fsum(row) + 0.0 for row in rows], dtype=dtype)
    assert_same_bits(sums_of(rows, dtype, gpu), wanted)


def widely_scaled(dtype):
    reach = math.log2(torch.finfo(dtype).max) - 12
    powers = 2 ** ((2 * torch.rand(COUNT, dtype=torch.float64) - 1) * reach)
    return (torch.randn(COUNT, dtype=torch.float64) * powers).to(dtype)


@each_float
def test_a_lone_term_is_kept_whole(dtype, gpu):
    src, index = widely_scaled(dtype), torch.randperm(COUNT)
    assert torch.equal(summed(gpu, src, index, COUNT)[index], src)


@each_float
@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("kind", ["normal", "positive", "scaled"])
def test_a_sum_is_within_one_rounding(kind, size, dtype, gpu):
    src = widely_scaled(dtype) if kind == "scaled" else torch.randn(COUNT, dtype=dtype)
    src, index = src.abs() if kind == "positive" else src, torch.randint(size, (COUNT,))
    rows = src[index.argsort()].split(index.bincount(minlength=size).tolist())
    exact = torch.tensor([math.fsum(row.tolist()) for row in rows], dtype=torch.float64)
    info = torch.finfo(dtype)
    torch.testing.assert_close(
        summed(gpu, src, index, size).double(), exact, rtol=info.eps, atol=info.tiny * info.eps
    )


@each_float
def test_the_order_of_the_terms_changes_no_bit(dtype, gpu):
    src, index = torch.randn(COUNT, 2, dtype=dtype), (3000 ** torch.rand(COUNT)).long()
    order = torch.randperm(COUNT)
    assert_same_bits(summed(gpu, src[order], index[order], 3000), summed(gpu, src, index, 3000))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=name_of)
def test_integers_wrap(dtype, gpu):
    info = torch.iinfo(dtype)
    src = torch.randint(info.min, info.max, (COUNT,), dtype=dtype)
    index = (3000 ** torch.rand(COUNT)).long()
    assert torch.equal(summed(gpu, src, index, 3000), src.new_zeros(3000).index_add_(0, index, src))
