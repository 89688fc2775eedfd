"""The skinny kernels, which read quantised weights in place on cards from 8.0 on."""

import pytest
import torch
from support import reference
from support.kernels import traced
from support.random_quantized import FORMATS
from support.tensors import FLOATS, assert_equal, assert_near, moved, name_of, offset

import torch_gpuops as gpuops

each_format = pytest.mark.parametrize("format", FORMATS)
each_half = pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)


def parts(weight):
    return weight.values, weight.scales


def linear(device, x, values, scales, format, **options):
    x, values, scales = moved((x, values, scales), device)
    weight = gpuops.Quantized(values, scales, format)
    result, kernels = traced(gpuops.matmul, x, weight, transpose_b=True, **options)
    return result.cpu(), kernels


@each_half
@pytest.mark.parametrize(
    ("format", "scale_type"),
    [
        ("mxfp4", torch.uint8),
        *((format, each) for format in FORMATS[:2] for each in FLOATS[:3]),
        ("fp8", torch.float8_e8m0fnu),
    ],
    ids=name_of,
)
def test_each_weight_has_the_bits_that_dequantize_gives(format, scale_type, dtype, sm80):
    """A row of the identity picks a column of the weight, which has every code and small scales."""
    values = torch.randint(256, (512, 64 if format == "fp8" else 32), dtype=torch.uint8)
    shape = 512, 1 if format == "fp8" else 2
    if format == "fp8":
        values = values.masked_fill(values % 128 == 127, 0).view(torch.float8_e4m3fn)
    if scale_type.itemsize == 1:
        scales = torch.randint(100, 134, shape, dtype=torch.uint8).view(scale_type)
    else:
        scales = (torch.randn(shape) * torch.logspace(-8, 1, 512)[:, None]).to(scale_type)
    found, kernels = linear(sm80, torch.eye(64, dtype=dtype), values, scales, format)
    assert kernels == {"sm80_packed"}
    assert_equal(found.T, reference.dequantize(values, scales, format, dtype))


@each_half
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_nan_reaches_only_its_own_column(format, dtype, sm80):
    values, scales = parts(gpuops.quantize(torch.randn(40, 160), format))
    if format == "fp8":
        values.view(torch.uint8)[[3, 39], [158, 1]] = torch.tensor([127, 255], dtype=torch.uint8)
    else:
        scales[[3, 39], [4, 0]] = 255
    found, _ = linear(sm80, torch.randn(2, 160).to(dtype), values, scales, format)
    assert found.isnan().nonzero()[:, 1].tolist() == [3, 39] * 2


@each_format
@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33, 64])
@pytest.mark.parametrize(("n", "k"), [(1, 32), (47, 2880), (130, 4224)])
def test_any_number_of_rows_and_a_ragged_weight(n, k, rows, format, sm80):
    x, bias = torch.randn(rows, k).bfloat16(), torch.randn(n).bfloat16()
    stored = parts(gpuops.quantize((torch.randn(n, k) * torch.rand(n, 1)).bfloat16(), format))
    found, kernels = linear(sm80, x, *stored, format, bias=bias.to(sm80))
    assert kernels == {"sm80_packed"}
    assert_near(found, reference.matmul(x, stored[0], bias, False, True, "none", stored[1], format))


def test_what_the_kernel_cannot_load_is_expanded(sm80, monkeypatch):
    values, scales = parts(gpuops.quantize(torch.randn(5, 64), "int4"))
    x, matrix = torch.randn(65, 64).half(), reference.dequantize(values, scales, "int4", torch.half)

    def check(rows, stored=values):
        found, kernels = linear(sm80, rows, stored, scales, "int4")
        assert "dequantize" in kernels and "sm80_packed" not in kernels
        assert_near(found, rows.double() @ matrix.double().T)

    check(x)
    check(offset(x[:3], 1))
    check(x[:3].T.contiguous().T)
    check(x[:12].view(3, 4, 64)[:, :3])
    check(x[:3], offset(values, 4))
    monkeypatch.setenv("GPUOPS_MATMUL", "invariant")
    check(x[:3])


@each_format
@pytest.mark.parametrize("lengths", [[0, 3, 1], [19, 0, 2], [1, 70, 33]])
@pytest.mark.parametrize("activation", ["none", "swiglu"])
def test_uneven_groups_of_picked_rows(activation, lengths, format, sm80):
    values, scales = parts(gpuops.quantize(torch.randn(3, 74, 288).bfloat16() / 16, format))
    x, bias = torch.randn(9, 288).bfloat16(), torch.randn(3, 74).bfloat16()
    rows = torch.tensor(lengths).cumsum(0), torch.randint(-1, 9, (sum(lengths) + 2,))
    call = x, values, *rows, bias, True, "pad", activation, scales, format
    found, kernels = traced(torch.ops.gpuops.grouped_matmul, *moved(call, sm80))
    assert "sm80_packed" in kernels and "dequantize" not in kernels
    assert_near(found.cpu(), reference.grouped_matmul(*call), 2)


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "sm80_decode"), (8, "sm80_decode"), (40, "")])
@pytest.mark.parametrize(
    ("gate", "limit"),
    [("swiglu", None), ("swiglu", 0.7), ("swiglu_oai", None), ("swiglu_oai", 0.7), ("relu2", None)],
)
@pytest.mark.parametrize(
    ("format", "flag"), [*((each, True) for each in FORMATS), ("none", True), ("none", False)]
)
def test_an_expert_layer_with_each_gate(format, flag, gate, limit, tokens, kernel, sm80):
    def stack(n, k):
        weight = (torch.randn(3, n, k) / k**0.5).bfloat16()
        if format != "none":
            return parts(gpuops.quantize(weight, format))
        return weight if flag else weight.mT.contiguous(), None

    h, inner = 160, 96
    n = inner if gate == "relu2" else 2 * inner
    (up, up_scales), (down, down_scales) = stack(n, h), stack(h, inner)
    x, up_bias, down_bias = (torch.randn(each).bfloat16() for each in ((tokens, h), (3, n), (3, h)))
    ids = torch.tensor([-1, 0, 2, 2, 2])[torch.randint(5, (tokens, 2))]
    call = x, up, down, ids, torch.rand(tokens, 2), up_bias, down_bias, flag, gate, limit
    call = *call, up_scales, down_scales, format

    def step(moe, x, *rest):
        result = moe(x.requires_grad_(), *rest)
        return [each.detach().cpu() for each in (result, *torch.autograd.grad(result.sum(), x))]

    with torch.no_grad():
        found, kernels = traced(torch.ops.gpuops.moe, *moved(call, sm80))
    assert "dequantize" not in kernels and (not kernel or kernels == {kernel, "combine"})
    trained, expected = step(torch.ops.gpuops.moe, *moved(call, sm80)), step(reference.moe, *call)
    assert_equal(found.cpu(), trained[0])
    assert_near(trained[0], expected[0], 2)
    if limit is None:  # the gradient jumps there, so the rounding of a pre-activation decides it
        assert_near(trained[1], expected[1], 3)
