"""Activations, in products and in moe. No input makes them exact, so float64 is the judge."""

import pytest
import torch
from support import reference
from support.kernels import instruction_sets
from support.reference import ACTIVATIONS, GATED
from support.samples import ints
from support.tensors import assert_equal, assert_same_bits, each_float, moved
from torch.utils.flop_counter import FlopCounterMode

import torch_gpuops as gpuops

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS[1:])
each_multiplier = pytest.mark.parametrize("multiplier", ["native", "auto", "torch"])


@each_activation
@each_float
def test_each_value_is_rounded_once(activation, dtype, device):
    """The pre-activation x + bias is not a value of the dtype, so rounding it first would show."""
    x = torch.linspace(-12, 12, 2048, dtype=dtype).view(-1, 16)
    arguments = x, torch.eye(16, dtype=dtype), torch.full((16,), 0.0123, dtype=dtype)
    expected = reference.matmul(*(each.double() for each in arguments), activation=activation)
    slack = 1e-13 if dtype == torch.float64 else 2e-6 * (12 if activation in GATED else 1)
    for _ in instruction_sets(device):
        result = gpuops.matmul(*moved(arguments, device), activation=activation).cpu()
        most = torch.finfo(dtype).eps / 2 + slack / 10
        torch.testing.assert_close(result.double(), expected, rtol=most, atol=slack)


@each_activation
@each_float
def test_nan_and_extremes_are_as_in_torch(activation, dtype, device):
    column = torch.tensor([torch.nan, 200, -200, 0, -torch.inf], dtype=dtype)[:, None]
    arguments = column, torch.ones(1, 16, dtype=dtype)
    result = gpuops.matmul(*moved(arguments, device), activation=activation)
    torch.testing.assert_close(
        result.cpu(), reference.matmul(*arguments, activation=activation), equal_nan=True
    )


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@each_multiplier
@each_float
def test_a_gradient_changes_no_bit(activation, dtype, device, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    x, weight = (torch.randn(shape).to(device, dtype) for shape in ((150, 72), (2, 72, 144)))
    for call in (
        lambda x: gpuops.matmul(x, weight[0], activation=activation),
        lambda x: gpuops.grouped_matmul(x, weight, [70, 149], activation=activation),
    ):
        assert_same_bits(call(x.clone().requires_grad_()), call(x))


@each_activation
def test_rows_past_the_last_offset_stay_zeros(activation, device):
    x, weight, bias = torch.full((9, 8), torch.nan), torch.ones(1, 8, 16), torch.ones(1, 16)
    for dtype in (torch.bfloat16, torch.float32):
        a, b, c = (each.to(device, dtype) for each in (x, weight, bias))
        result = gpuops.grouped_matmul(a, b, [2], None, c, activation=activation)
        assert not result.cpu()[2:].any()


def test_a_gate_counts_every_column_of_its_product():
    x, up, down = torch.ones(5, 4), torch.ones(3, 4, 6), torch.ones(3, 3, 4)
    ids, weights = ints([[0, 1]] * 5), torch.ones(5, 2)

    def flops(function):
        with FlopCounterMode(display=False) as forward:
            result = function()
        with FlopCounterMode(display=False) as backward:
            if result.requires_grad:
                result.sum().backward()
        return forward.get_total_flops(), backward.get_total_flops()

    product, layer = 2 * 5 * 4 * 6, 2 * 10 * (24 + 12)
    out = torch.empty(5, 3)
    assert flops(lambda: gpuops.matmul(x, up[0], activation="swiglu", out=out)) == (product, 0)
    for share in (0, 2):
        for each in (x, up, down):
            each.requires_grad_(share > 0)
        counts = [
            flops(lambda: gpuops.matmul(x, up[0], activation="swiglu")),
            flops(lambda: gpuops.grouped_matmul(x, up, [1, 2, 5], activation="swiglu")),
            flops(lambda: gpuops.moe(x, up, down, ids, weights)),
        ]
        assert_equal(counts, [(each, share * each) for each in (product, product, layer)])
