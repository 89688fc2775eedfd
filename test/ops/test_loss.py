"""linear_cross_entropy: its precision, its memory, its errors and its hard cases."""

import math

import pytest
import torch
from expecttest import assert_expected_inline
from support.devices import only
from support.errors import endless, t
from support.kernels import instruction_sets
from support.losses import eager, errors, head, leaves, outcome
from support.samples import ints
from support.tensors import FLOATS, assert_equal, assert_near, assert_same_bits, each_float, name_of
from torch.nn import functional

import torch_gpuops as gpuops

HALVES = FLOATS[:2]
each_multiplier = pytest.mark.parametrize("multiplier", ["native", "torch"])


@each_multiplier
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_chunks_and_slabs(reduction, multiplier, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    sizes = {"cpu": (2700, 300, 4001), "cuda": (8300, 2048, 9001), "musa": (8200, 3, 5)}[device]
    call, seed = head(*sizes), torch.randn(sizes[0] if reduction == "none" else ())
    found = outcome(gpuops.linear_cross_entropy, leaves(call, device), seed, reduction=reduction)
    where = "cuda" if device == "cuda" else "cpu"
    exact = outcome(eager, leaves(call, where, torch.float64), seed, reduction=reduction)
    assert max(errors(found, exact)) < 3e-6


@only("cpu", "cuda")
@each_multiplier
@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 5.0}, {"reduction": "none"}],
    ids=str,
)
def test_no_gradient_is_less_accurate_than_eagers(options, dtype, multiplier, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    call = head(2700, 32, 501, dtype)
    seed = torch.rand(2700) if "reduction" in options else 1024.0 * 3
    exact = outcome(eager, leaves(call, "cpu", torch.float64), seed, **options)
    ours, theirs = (
        errors(outcome(function, leaves(call, device), seed, **options), exact)
        for function in (gpuops.linear_cross_entropy, eager)
    )
    # Both round the logits and their gradient, so the two are level, but for chance.
    assert all(a <= 1.1 * b for a, b in zip(ours[1:], theirs[1:], strict=True)), (ours, theirs)


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
def test_an_odd_width_and_vocabulary(dtype, device):
    call = head(150, 131, 203, dtype)
    found = outcome(gpuops.linear_cross_entropy, leaves(call, device), 100.0)
    exact = outcome(eager, leaves(call, "cpu", torch.float64), 100.0)
    assert max(errors(found, exact)) < torch.finfo(dtype).eps


@only("cpu", "cuda")
def test_equal_tokens_are_not_rounded_again_and_again(device):
    x, weight, *_ = head(1, 16, 40, torch.bfloat16)
    # The logits are exact, so only sums can err.
    one = [x.round(), weight.mul(4).round().div(4), ints([3])]
    many = [one[0].expand(65_536, 16), one[1], one[2].expand(65_536)]
    found = outcome(gpuops.linear_cross_entropy, leaves(many, device))[2]
    torch.testing.assert_close(
        found.double(), outcome(eager, leaves(one, "cpu", torch.float64))[2], rtol=2**-7, atol=0
    )


@each_float
@pytest.mark.parametrize("gap", [30, -30])
def test_a_token_that_the_model_is_sure_of(gap, dtype, device):
    call = [torch.ones(1, 1, dtype=dtype), torch.tensor([[0], [gap]], dtype=dtype), ints([1])]
    found = outcome(gpuops.linear_cross_entropy, leaves(call, device))
    assert found[0].item() == pytest.approx(max(-gap, 0), abs=1e-6)
    assert_near(found[1:], outcome(eager, leaves(call, "cpu", torch.float64))[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=name_of)
def test_a_scaled_backward_twice(dtype, device):
    call = leaves(head(9, 8, 20, dtype), device)
    loss, wanted = gpuops.linear_cross_entropy(*call), [call[0], call[1], call[3]]
    kept = [torch.autograd.grad(3 * loss, wanted, retain_graph=True) for _ in range(2)]
    last = torch.autograd.grad(3 * loss, wanted)
    assert_equal(kept, [last, last])
    assert_near(
        [each.cpu() for each in last],
        outcome(eager, leaves(call, "cpu", torch.float64), 3.0)[1:],
        2,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_under_a_loss_scale(reduction, device):
    """Unscaled, nearly all of these logits' gradients would round to zero."""
    call = head(64, 4, 3000, torch.float16)
    call[3][:100] += 12
    call[2] = call[2].clamp(max=99)
    seed = 65_536.0 if reduction == "mean" else 1024.0
    found = outcome(gpuops.linear_cross_entropy, leaves(call, device), seed, reduction=reduction)
    exact = outcome(eager, leaves(call, "cpu", torch.float64), seed, reduction=reduction)
    assert max(errors([found[2][100:], found[3][100:]], [exact[2][100:], exact[3][100:]])) < 0.01


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_overflowed_loss_scale_shows_in_the_gradients(reduction, device):
    call = leaves(head(5, 4, 7, torch.float16), device)
    found = outcome(gpuops.linear_cross_entropy, call, math.inf, reduction=reduction)
    assert not any(each.isfinite().all() for each in found[1:])


@each_float
@pytest.mark.parametrize("seed", [1.0, math.inf])
def test_every_target_is_ignored(seed, dtype, device):
    call = head(5, 4, 7, dtype)
    call[2].fill_(-100)
    loss, *found = outcome(gpuops.linear_cross_entropy, leaves(call, device), seed)
    assert loss.isnan() and not any(each.any() for each in found)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_rows(reduction, create_graph, device):
    call = head(20, 4, 7)
    expected = outcome(eager, leaves(call, "cpu"), reduction=reduction)
    call[0][call[2] == -100] = math.nan
    x, weight, target, bias = leaves(call, device)
    loss = gpuops.linear_cross_entropy(x, weight, target, bias, reduction)
    found = torch.autograd.grad(loss.sum(), (x, weight, bias), create_graph=create_graph)
    torch.testing.assert_close([each.cpu() for each in (loss, *found)], expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_logits_that_are_not_finite(value, smoothing, device):
    call = head(6, 4, 70)
    call[2], call[3][:40] = torch.randint(40, 70, (6,)), value
    expected = outcome(eager, leaves(call, "cpu"), label_smoothing=smoothing)
    for _ in instruction_sets(device):
        found = outcome(
            gpuops.linear_cross_entropy, leaves(call, device), label_smoothing=smoothing
        )
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_tied_head(device):
    def through(function, table, ids):
        return function(gpuops.gather(table, ids), table, ids.flip(0))

    call = [torch.randn(7, 4), torch.randint(7, (9,))]
    found = outcome(lambda *call: through(gpuops.linear_cross_entropy, *call), leaves(call, device))
    torch.testing.assert_close(
        found, outcome(lambda *call: through(eager, *call), leaves(call, "cpu"))
    )


def products_in(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    shapes = (each.input_shapes for each in profile.events() if each.name == "aten::mm")
    return sum(math.prod(a) * b[1] for a, b, *_ in shapes)


@pytest.mark.parametrize(
    ("trained", "reduction", "count"),
    [(0, "mean", 1), (1, "mean", 2), (2, "sum", 3), (2, "none", 4)],
)
def test_ignored_tokens_and_a_frozen_head_cost_no_products(trained, reduction, count, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    x, weight, target, _ = head(50, 8, 30)
    for each in (x, weight)[:trained]:
        each.requires_grad_()

    def step():
        loss = gpuops.linear_cross_entropy(x, weight, target, None, reduction).sum()
        return loss.backward() if trained else None

    assert products_in(step) == count * (target != -100).sum() * 8 * 30


def test_nothing_as_large_as_the_logits_is_made():
    call = leaves(head(9000, 4, 500), "cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        gpuops.linear_cross_entropy(*call).backward()
    assert max(each.cpu_memory_usage for each in profile.events()) <= 2048 * 512 * 4


def test_the_bits_do_not_depend_on_the_threads():
    call, before, results = head(70_000, 4, 9), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(outcome(gpuops.linear_cross_entropy, leaves(call, "cpu")))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@pytest.mark.large
@only("cuda")
def test_logits_past_2_to_the_31(device):
    x, weight, _, _ = (each.to(device) for each in head(20_000, 64, 128_256, torch.bfloat16))
    target = torch.randint(128_000, 128_256, (20_000,), device=device)
    logits = functional.linear(x, weight).requires_grad_()
    stored = torch.ops.gpuops._cross_entropy(logits, target, "none", -100)
    (gradient,) = torch.autograd.grad(stored.sum(), logits)
    last = logits[-9:].detach().double().requires_grad_()
    expected = functional.cross_entropy(last, target[-9:], reduction="none")
    assert_near(gradient[-9:], torch.autograd.grad(expected.sum(), last))
    for found in (stored, gpuops.linear_cross_entropy(x, weight, target, reduction="none")):
        torch.testing.assert_close(found[-9:].double(), expected, rtol=0.01, atol=0)


def test_targets_and_numbers_as_users_write_them():
    x, weight, target, bias = head(6, 4, 7)
    expected = gpuops.linear_cross_entropy(x, weight, target, bias, logit_scale=2.0, softcap=3.0)
    for given in (target.tolist(), target.numpy(), target.short()):
        assert_equal(
            gpuops.linear_cross_entropy(x, weight, given, bias, logit_scale=2, softcap=3), expected
        )
    far = gpuops.linear_cross_entropy(x, weight, ints([1] * 6, torch.int32), ignore_index=2**32 + 1)
    assert far.isfinite()


@pytest.mark.parametrize("bad", [7, -1, 2**32])
def test_a_bad_target(bad):
    with pytest.raises(
        IndexError,
        match=f"gpuops::linear_cross_entropy: target {bad} is out of range for 7 classes",
    ):
        gpuops.linear_cross_entropy(torch.ones(2, 4), torch.ones(7, 4), [0, bad])


def test_bad_arguments(refused):
    op, x, weight, target = gpuops.linear_cross_entropy, t(2, 4), t(7, 4), ints([0, 1])
    refused(op, x, weight.T, target)
    refused(op, t(), weight, ints(0))
    refused(op, x, weight.half(), target)
    refused(op, x, weight, target[:1])
    refused(op, x, weight, t(2, 7))
    refused(op, x, weight, target, t(2, 7))
    refused(op, x, weight, target, reduction="batchmean")
    refused(op, x, weight, target, label_smoothing=1.5)
    refused(op, x, weight, target, logit_scale=math.nan)
    refused(op, x, weight, target, softcap=0.0)
    refused(op, x, endless(2**28, 4), target)
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::linear_cross_entropy: x must be [..., H] and weight [V, H], but they have shapes [2, 4] and [4, 7]
RuntimeError: gpuops::linear_cross_entropy: x must be [..., H] and weight [V, H], but they have shapes [] and [7, 4]
RuntimeError: gpuops::linear_cross_entropy: all operands must have one dtype, but found float32, and float16 in weight
RuntimeError: gpuops::linear_cross_entropy: target must be [...] = [2], but has shape [1]
RuntimeError: gpuops::linear_cross_entropy: target must be int32 or int64, not float32
RuntimeError: gpuops::linear_cross_entropy: bias must be [V] = [7], but has shape [2, 7]
RuntimeError: gpuops::linear_cross_entropy: reduction must be 'mean', 'sum' or 'none', not 'batchmean'
RuntimeError: gpuops::linear_cross_entropy: label_smoothing must be from 0 to 1, not 1.5
RuntimeError: gpuops::linear_cross_entropy: logit_scale must be finite, not nan
RuntimeError: gpuops::linear_cross_entropy: softcap must be None, or finite and above 0, not 0
RuntimeError: gpuops::linear_cross_entropy: there must be under 2^31 tokens and 2^28 classes, but there are 2 and 268435456""",
    )


def test_a_quantised_head_is_refused():
    weight = gpuops.quantize(torch.randn(11, 32), "int4")
    with pytest.raises(TypeError, match="linear_cross_entropy: weight must be a tensor, not Quant"):
        gpuops.linear_cross_entropy(torch.randn(2, 32), weight, [0, 1])
