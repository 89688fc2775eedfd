"""Every sample, in every dtype, against the reference."""

import pytest
import torch
from support import reference
from support.kernels import traced
from support.samples import COPYING_OPS, MULTIPLYING_OPS, SEGMENT_OPS, each_sample
from support.tensors import (
    as_list,
    assert_equal,
    assert_same_bits,
    moved,
    random_bits,
    small_integers,
)
from torch.utils._pytree import tree_leaves, tree_map_only

ops = torch.ops.gpuops
pytestmark = pytest.mark.usefixtures("any_multiplier")
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@each_sample(*COPYING_OPS)
def test_copies_keep_every_bit(sample, device):
    for dtype in sample.dtypes:
        results = as_list(sample.ours(*sample.arguments(dtype, device, random_bits)))
        words = dtype if dtype == torch.bool else SAME_WIDTH[dtype.itemsize]
        expected = as_list(sample.reference(*sample.arguments(words, fill=random_bits)))
        assert_same_bits(results, [each.resolve_conj().view(dtype) for each in expected])


@each_sample("scatter_sum", *MULTIPLYING_OPS, *SEGMENT_OPS)
def test_sums_of_small_integers_are_exact(sample, device):
    for dtype in sample.dtypes:
        result = sample.ours(*sample.arguments(dtype, device, small_integers))
        assert_equal(result.cpu(), sample.reference(*sample.arguments(dtype, fill=small_integers)))


@each_sample("sort_index")
def test_sorts_are_stable(sample, device):
    assert_same_bits(
        sample.ours(*sample.arguments(device=device)), sample.reference(*sample.arguments())
    )


# The loss's samples magnify any rounding on purpose. It has smooth ones for such values.
@each_sample("scatter_sum", *{*MULTIPLYING_OPS} - {"linear_cross_entropy"}, *SEGMENT_OPS)
def test_sums_of_normal_values_are_close(sample, device):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        result = sample.ours(*sample.arguments(dtype, device))
        torch.testing.assert_close(result.cpu(), sample.reference(*sample.arguments(dtype)))


@each_sample(*MULTIPLYING_OPS)
@pytest.mark.parametrize("multiplier", ["torch"])
def test_products_handed_to_aten_agree(sample, device, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    for dtype in (torch.bfloat16, torch.float32):
        result, kernels = traced(sample.ours, *sample.arguments(dtype, device, small_integers))
        assert_equal(result.cpu(), sample.reference(*sample.arguments(dtype, fill=small_integers)))
        assert result.is_contiguous()
        assert "aten" in kernels or sample.name.startswith("no_")


@each_sample()
def test_results_own_their_memory(sample, device):
    arguments = sample.arguments(device=device)
    results = as_list(sample.ours(*arguments))
    for result in results:
        assert result._base is None
        assert result.untyped_storage().nbytes() == result.nbytes
        result.fill_(7)
    for after, before in zip(tree_leaves(arguments), tree_leaves(sample.arguments()), strict=True):
        if isinstance(after, torch.Tensor):
            assert_same_bits(after, before)


@each_sample()
def test_every_value_of_a_result_is_written(sample, device):
    arguments = sample.arguments(device=device)
    torch.use_deterministic_algorithms(True)  # new memory is then filled with NaN
    try:
        results = as_list(sample.ours(*arguments))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(result.cpu().isnan().any() for result in results)


@each_sample()
def test_lazy_bits_are_applied(sample, device):
    dtype = torch.complex64 if torch.complex64 in sample.dtypes else torch.float32
    for mark in (torch.conj, torch._neg_view):
        arguments = tree_map_only(
            torch.Tensor,
            lambda t, mark=mark: mark(t) if t.dtype == dtype else t,
            sample.arguments(dtype, fill=small_integers),
        )
        results = as_list(sample.ours(*moved(arguments, device)))
        assert_equal([result.cpu() for result in results], as_list(sample.reference(*arguments)))


@pytest.mark.parametrize("op", ["concat", "vstack"])
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.int32, torch.float16),
        (torch.bool, torch.uint8, torch.int8),
        (torch.float16, torch.bfloat16),
        (torch.float64, torch.complex64),
    ],
    ids=str,
)
def test_dtypes_promote_as_in_torch(op, dtypes, device):
    pieces = [small_integers((2, 3), dtype) for dtype in dtypes]
    assert_same_bits(getattr(ops, op)(moved(pieces, device)), getattr(reference, op)(pieces))
