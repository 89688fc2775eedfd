"""Hopper's products for linear_cross_entropy: their totals, and the tokens that they leave out."""

import math

import pytest
import torch
from support.kernels import traced
from support.losses import eager, errors, head, leaves, outcome
from support.tensors import FLOATS, assert_equal, name_of

import torch_gpuops as gpuops

# Kept for backward; and in two chunks, whose weight gradients are added.
each_length = pytest.mark.parametrize("tokens", [1, 333, 8500])


def assert_as_accurate_as_eager(call, seed=1.0, **options):
    found, kernels = traced(
        outcome, gpuops.linear_cross_entropy, leaves(call, "cuda"), seed, **options
    )
    assert "sm90_head" in kernels
    call[0] = call[0].nan_to_num()
    exact = outcome(eager, leaves(call, "cuda", torch.float64), seed, **options)
    ours, theirs = (
        errors(found, exact),
        errors(outcome(eager, leaves(call, "cuda"), seed, **options), exact),
    )
    # The errors of a few tokens vary by chance.
    slack = 1.1 if (call[2] >= 0).sum() > 200 else 2
    assert ours[0] < torch.finfo(call[0].dtype).eps
    assert all(a <= slack * b for a, b in zip(ours[1:], theirs[1:], strict=True)), (ours, theirs)


@each_length
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@pytest.mark.parametrize(("width", "classes"), [(8, 256), (328, 1001)])
@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 5.0}, {"reduction": "none"}],
    ids=str,
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_option(has_bias, options, width, classes, dtype, tokens, sm90):
    call = head(tokens, width, classes, dtype)[: 3 + has_bias]
    call[2][0] = classes - 1
    assert_as_accurate_as_eager(
        call, torch.rand(tokens) if "reduction" in options else 1.0, **options
    )


@pytest.mark.parametrize("tokens", [4000, 8500])
@pytest.mark.parametrize("live", [1, 64, 65, 257, 3999])
def test_any_number_of_tokens_counts(live, tokens, sm90):
    """What the others would have written is NaN beforehand, in memory that is used again."""
    call = head(tokens, 64, 4000, torch.bfloat16)[:3]
    is_ignored = torch.randperm(tokens) >= live
    call[2] = call[2].clamp(min=0).masked_fill(is_ignored, -100)
    call[0][is_ignored] = math.nan
    torch.cuda.empty_cache()
    torch.full((1 << 26,), math.nan, device=sm90)
    assert_as_accurate_as_eager(call)


@each_length
@pytest.mark.parametrize("has_bias", [False, True])
def test_no_token_counts(has_bias, tokens, sm90):
    call = head(tokens, 16, 300, torch.bfloat16)[: 3 + has_bias]
    call[2].fill_(-100)
    loss, *found = outcome(gpuops.linear_cross_entropy, leaves(call, sm90), math.inf)
    assert loss.isnan() and not any(each.any() for each in found)


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_a_whole_tile_of_logits_that_are_not_finite(value, sm90):
    call = head(6, 8, 700, torch.bfloat16)
    call[2], call[3][:600] = torch.randint(600, 700, (6,)), value
    found, expected = (
        outcome(each, leaves(call, sm90)) for each in (gpuops.linear_cross_entropy, eager)
    )
    torch.testing.assert_close(found, expected, equal_nan=True, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("tokens", [600, 8500])
@pytest.mark.parametrize("shift", [-300, -33, 38, 300])
def test_logits_too_far_from_zero_for_their_exponentials(shift, tokens, sm90):
    """In some tiles of some rows, or in all."""
    x, weight, target, _ = head(tokens, 16, 900, torch.bfloat16)
    x[:, :2], weight[:, :2] = torch.randint(2, (tokens, 2)), 0
    weight[:, 0], weight[256:512, 1] = shift, shift
    assert_as_accurate_as_eager([x, weight, target], logit_scale=-1.0 if shift == 300 else 1.0)


@pytest.mark.parametrize("tokens", [600, 8500])
def test_a_flat_softmax_with_one_common_target(tokens, sm90):
    """PyTorch then rounds nothing but the result, so the targets' terms must be exact."""
    x, weight, target, _ = head(tokens, 64, 20_000, torch.bfloat16)
    target[::2] = 7
    assert_as_accurate_as_eager([x, weight / 8, target], reduction="sum")


def test_a_confident_token_keeps_its_small_loss_and_gradient(sm90):
    x, weight = torch.ones(1, 8), torch.zeros(300, 8)
    weight[299] = 3
    call = [x.bfloat16(), weight.bfloat16(), torch.tensor([299])]
    found = outcome(gpuops.linear_cross_entropy, leaves(call, sm90))
    assert max(errors(found, outcome(eager, leaves(call, "cpu", torch.float64)))) < 2**-7


@pytest.mark.parametrize("has_bias", [False, True])
def test_kept_logits_serve_each_backward(has_bias, sm90):
    call = leaves(head(300, 32, 500, torch.bfloat16)[: 3 + has_bias], sm90)
    loss, wanted = gpuops.linear_cross_entropy(*call), [*call[:2], *call[3:]]
    kept = [torch.autograd.grad(3 * loss, wanted, retain_graph=True) for _ in range(2)]
    last = torch.autograd.grad(3 * loss, wanted)
    assert_equal(kept, [last, last])


@pytest.mark.parametrize("has_bias", [False, True])
def test_without_a_gradient_no_logits_are_stored(has_bias, sm90):
    x, weight, target, bias = leaves(head(2000, 32, 50_000, torch.bfloat16), sm90)
    bias = bias if has_bias else None
    expected = gpuops.linear_cross_entropy(x, weight, target, bias, "none").detach()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        assert_equal(gpuops.linear_cross_entropy(x, weight, target, bias, "none"), expected)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2000 * 50_000 / 10
