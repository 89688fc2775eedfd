"""Quantised weights: each format's bits, its rounding, its errors and its hard cases."""

import io
import itertools
import math

import pytest
import torch
from expecttest import assert_expected_inline
from support import reference
from support.compiling import fresh_compiler
from support.devices import only
from support.errors import t
from support.kernels import instruction_sets, traced
from support.memory import saved_bytes
from support.random_quantized import FORMATS
from support.samples import ints
from support.tensors import assert_equal, assert_near, assert_same_bits, each_float, moved
from torch.utils.flop_counter import FlopCounterMode

import torch_gpuops as gpuops
from torch_gpuops._ops.quantized import decompose_dequantize

each_format = pytest.mark.parametrize("format", FORMATS)
FP8 = torch.float8_e4m3fn


def on(device, weight):
    return gpuops.Quantized(*moved((weight.values, weight.scales), device), weight.format)


def exact(weight, dtype=torch.float32):
    return reference.dequantize(weight.values, weight.scales, weight.format, dtype)


def linear(x, weight, **options):
    return gpuops.matmul(x, weight, transpose_b=True, **options)


def every_code(format):
    """Row r has code r in one place after another, and zeros elsewhere."""
    count, zero = {"fp8": (256, 0), "int4": (16, 8), "mxfp4": (16, 0)}[format]
    rows = torch.arange(count * 160)
    codes = torch.full((len(rows), 160), zero, dtype=torch.uint8)
    codes[rows, rows % 160] = (rows // 160).to(torch.uint8)
    if format == "fp8":
        return gpuops.Quantized(codes.view(FP8), torch.ones(1, 1), format)
    scales = (
        torch.ones(len(rows), 5) if format == "int4" else torch.full((len(rows), 5), 127).byte()
    )
    return gpuops.Quantized(codes[:, ::2] | codes[:, 1::2] << 4, scales, format)


@each_format
def test_every_code_in_each_place(format, device):
    weight = every_code(format)
    if device == "musa":
        weight = gpuops.Quantized(weight.values[::7], weight.scales[::7], format)
    expected = exact(weight)
    assert expected.isnan().any() == (format == "fp8")
    for _ in instruction_sets(device):
        assert_equal(on(device, weight).dequantize(torch.float32), expected)
        assert_equal(linear(torch.ones(160).to(device), on(device, weight)), expected.sum(1))
    assert_equal(
        decompose_dequantize(weight.values, weight.scales, format, torch.float32), expected
    )


@each_float
@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("mxfp4", torch.tensor([0, 1, 254, 255, 127], dtype=torch.uint8)),
        ("int4", torch.tensor([-0.3, 0, math.inf, 1e38, 1e-40])),
        ("fp8", torch.tensor([0, -2, math.nan, 1e38, 1e-40])),
        ("fp8", torch.tensor([0, 1, 254, 255, 127], dtype=torch.uint8).view(torch.float8_e8m0fnu)),
    ],
    ids=["mxfp4", "int4", "fp8", "fp8 with e8m0"],
)
def test_extreme_scales(format, scales, dtype, device):
    values = torch.randint(127, (5, 32 if format == "fp8" else 16), dtype=torch.uint8)
    weight = gpuops.Quantized(
        values.view(FP8) if format == "fp8" else values, scales[:, None], format
    )
    expected = exact(weight, dtype)
    for _ in instruction_sets(device):
        assert_equal(on(device, weight).dequantize(dtype), expected)
        is_finite, x = expected.isfinite().all(1), torch.eye(32, dtype=dtype)[:3]
        found = linear(x.to(device), on(device, weight)).cpu()
        torch.testing.assert_close(
            found[:, is_finite], expected[is_finite, :3].T, atol=1e-30, rtol=2**-7
        )


@each_format
@pytest.mark.parametrize("rows", [1, 2, 17])
def test_huge_inputs_against_tiny_weights(rows, format, device):
    weight, x = gpuops.quantize(torch.full((3, 64), 1e-6), format), torch.full((rows, 64), 3e38)
    for _ in instruction_sets(device):
        assert_near(
            linear(x.to(device), on(device, weight)).cpu(), x.double() @ exact(weight).double().T
        )


@only("cpu", "cuda")
@pytest.mark.parametrize("rows", [1, 7, 50])
@pytest.mark.parametrize(
    ("format", "shape"),
    [("fp8", (576, 7168)), ("fp8", (200, 300)), ("mxfp4", (70, 2880)), ("int4", (2100, 2880))],
)
def test_ragged_blocks_and_long_rows_both_ways(format, shape, rows, device):
    weight = gpuops.quantize(torch.randn(shape) * torch.rand(shape[0], 1), format)
    x, seed = torch.randn(rows, shape[1]), torch.randn(rows, shape[0])
    leaf = x.to(device).requires_grad_()
    result = linear(leaf, on(device, weight))
    found = result, *torch.autograd.grad(result, leaf, seed.to(device))
    matrix = exact(weight).double()
    assert_near([each.cpu() for each in found], [x.double() @ matrix.T, seed.double() @ matrix], 2)


@each_format
@each_float
def test_quantize_rounds_to_the_nearest_value(format, dtype):
    weight = (torch.randn(2, 130, 192) * torch.logspace(-3, 1, 130)[:, None]).to(dtype)
    weight[0, 5] = 0
    found = gpuops.quantize(weight.mT.contiguous().mT, format)
    assert found.shape == weight.shape
    assert found.scales.shape[1:] == {"fp8": (2, 2), "int4": (130, 3), "mxfp4": (130, 6)}[format]
    error = (exact(found) - weight.float()).abs()
    for code in range(0, 256, 1 if format == "fp8" else 17):
        values = torch.full(found.values.shape, code, dtype=torch.uint8).view(found.values.dtype)
        other = (exact(gpuops.Quantized(values, found.scales, format)) - weight.float()).abs()
        assert not (other < error - 1e-6 * weight.float().abs()).any()
    assert error.norm() < (0.03 if format == "fp8" else 0.13) * weight.float().norm()


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_weights_stay_finite(format, dtype):
    weight = (torch.finfo(dtype).max * torch.linspace(-1, 1, 32)[None]).to(dtype)
    assert gpuops.quantize(weight, format).dequantize(dtype).isfinite().all()


@each_format
def test_quantize_in_parts_gives_the_same_bits(format, monkeypatch):
    weight = torch.randn(300, 64)
    whole = gpuops.quantize(weight, format)
    monkeypatch.setattr("torch_gpuops._ops.rounding._VALUES_AT_ONCE", 1)
    parts = gpuops.quantize(weight, format)
    assert_same_bits([parts.values, parts.scales], [whole.values, whole.scales])
    for empty in (weight.to("meta"), weight[:0], weight[:, :0]):
        assert gpuops.quantize(empty, format).dequantize(torch.half).shape == empty.shape


def test_the_formats_own_libraries_read_the_same_bits():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    packing = pytest.importorskip("compressed_tensors.compressors")
    weight = gpuops.quantize(torch.randn(2, 6, 64), "mxfp4")
    theirs = mxfp4.convert_moe_packed_tensors(weight.values.view(2, 6, 2, 16), weight.scales)
    assert_same_bits(weight.dequantize(torch.bfloat16), theirs.mT)
    weight = gpuops.quantize(torch.randn(6, 64), "int4", 32)
    codes = packing.unpack_from_int32(weight.values.view(torch.int32), 4, weight.shape)
    assert_same_bits(
        weight.dequantize(torch.float32), codes * weight.scales.repeat_interleave(32, 1)
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_are_expanded_a_bounded_part_at_a_time(transposed, monkeypatch):
    values = torch.randint(256, (4, 3072, 1536), dtype=torch.uint8)
    weight = gpuops.Quantized(values, torch.randint(118, 122, (4, 3072, 96)).byte(), "mxfp4")
    call = (
        t(5, 3072) // 50,
        weight,
        [1, 1, 3, 4],
        None,
        t(4, 3072),
        transposed,
        "raise",
        "swiglu",
    )
    expected = gpuops.grouped_matmul(*call)
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    with torch.profiler.profile(profile_memory=True) as profile:
        found = gpuops.grouped_matmul(*call)
    assert_equal(found, expected)
    assert max(each.self_cpu_memory_usage for each in profile.events()) < 4 * values.numel() * 2


@each_format
def test_nothing_expanded_is_kept_for_backward(format, device):
    up, down = (on(device, gpuops.quantize(torch.randn(4, n, 128), format)) for n in (256, 128))
    x, routing = (
        torch.randn(2, 128).to(device).requires_grad_(),
        moved((ints([[0], [3]]), torch.ones(2, 1)), device),
    )
    stored = sum(each.nbytes for weight in (up, down) for each in (weight.values, weight.scales))
    assert (
        saved_bytes(lambda: gpuops.moe(x, up, down, *routing, transpose_weight=True))
        < stored + 8000
    )


@each_format
def test_a_row_has_the_same_bits_in_any_batch(format, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "invariant")
    weight, x = (
        on(device, gpuops.quantize(torch.randn(70, 320), format)),
        torch.randn(40, 320).to(device),
    )
    for rows in (1, 5):
        assert_same_bits(linear(x[:rows], weight).cpu(), linear(x, weight)[:rows].cpu())


@each_format
def test_autocast_leaves_values_and_scales(format):
    x, weight = torch.randn(3, 64), gpuops.quantize(torch.randn(2, 64, 64), format)
    calls = (
        lambda x: linear(x, weight),
        lambda x: gpuops.grouped_matmul(x, weight, [1, 3]),
        lambda x: gpuops.moe(
            x, weight, weight, [[0], [1], [1]], torch.ones(3, 1), activation="relu"
        ),
    )
    for call in calls:
        with torch.autocast("cpu"):
            found = call(x)
        assert_same_bits(found, call(x.bfloat16()))


@each_format
@fresh_compiler()
def test_it_pickles_compiles_exports_and_counts(format):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return linear(x, weight, activation="relu2")

    x, weight = torch.randn(3, 64, requires_grad=True), gpuops.quantize(torch.randn(5, 64), format)
    torch.save(weight, stream := io.BytesIO())
    stream.seek(0)
    loaded, expected = torch.load(stream).to("cpu"), Layer()(x, exact(weight))
    program = torch.export.export(Layer(), (x, weight))
    plain = program.run_decompositions(gpuops.decomposition_table())
    for layer in (
        torch.compile(Layer(), fullgraph=True, backend="aot_eager"),
        program.module(),
        plain.module(),
    ):
        outcomes = (
            (each, torch.autograd.grad(each.sum(), x, retain_graph=True))
            for each in (layer(x, loaded), expected)
        )
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-3)
    with FlopCounterMode(display=False) as counter:
        Layer()(x, weight).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 3 * 5 * 64


@each_format
def test_the_layer_keeps_its_bits_through_casts_and_state(format):
    weight, bias, x = (
        gpuops.quantize(torch.randn(5, 64), format),
        torch.randn(5),
        torch.randn(2, 3, 64),
    )
    layer = gpuops.nn.QuantizedLinear(weight, bias)
    torch.testing.assert_close(layer(x), x @ exact(weight).T + bias)
    for dtype in (torch.half, torch.bfloat16, torch.float64):
        state = gpuops.restore(gpuops.accelerate(layer.to(dtype))).state_dict()
        assert_same_bits([state["values"], state["scales"]], [weight.values, weight.scales])
        assert layer(x.to(dtype)).dtype == layer.weight.dtype == state["bias"].dtype == dtype
    other = gpuops.nn.QuantizedLinear(gpuops.quantize(torch.zeros(5, 64), format), bias.double())
    other.load_state_dict(state)
    (result, kernels), expected = traced(other, x.double()), layer(x.double())
    assert torch.equal(result, expected) and "packed_slabs" in kernels
    with pytest.raises(
        RuntimeError, match=r"values must be torch.\w+, but the state_dict has torch.float32"
    ):
        other.load_state_dict(state | {"values": state["values"].float()})


def test_values_and_scales_cannot_train():
    weight = gpuops.quantize(torch.randn(2, 32, 32), "fp8")
    x, routing = torch.ones(1, 32), ([[0]], torch.ones(1, 1))
    calls = {
        "matmul": lambda: linear(x, weight),
        "grouped_matmul": lambda: gpuops.grouped_matmul(x, weight, [0, 1]),
        "moe": lambda: gpuops.moe(x, weight, weight, *routing, activation="relu"),
        "dequantize": lambda: weight.dequantize(torch.half),
    }
    for part, (name, call) in itertools.product((weight.values, weight.scales), calls.items()):
        part.requires_grad_()
        with pytest.raises(
            RuntimeError, match=f"gpuops::{name}: quantised values and scales have no gradient"
        ):
            call()
        with torch.no_grad():
            call()
        part.requires_grad_(False)


def test_bad_arguments(refused):
    op, bytes, x = gpuops.dequantize, t(4, 32, dtype=torch.uint8), t(3, 64)
    refused(op, bytes, t(4, 2), "int3", torch.half)
    refused(op, bytes, t(4, 2), "none", torch.half)
    refused(op, bytes, t(4, 2), "int4", torch.int8)
    refused(op, bytes, t(4, 2), "fp8", torch.half)
    refused(op, bytes, t(4, 2), "mxfp4", torch.half)
    refused(op, bytes, bytes[:, :2], "int4", torch.half)
    refused(op, bytes, t(4, 4), "int4", torch.half)
    refused(op, bytes, bytes[:, :1], "mxfp4", torch.half)
    refused(op, bytes.view(FP8), t(2, 1), "fp8", torch.half)
    refused(op, bytes[0], t(2), "int4", torch.half)
    refused(torch.ops.gpuops.matmul, x, bytes, None, False, True, "none", None, "int4")
    refused(torch.ops.gpuops.matmul, x, bytes, None, False, False, "none", t(4, 2), "int4")
    layer = x, t(1, 64, 64), t(1, 64, 64), ints([[0]] * 3), t(3, 1)
    refused(gpuops.moe, *layer, activation="relu", limit=7.0)
    refused(gpuops.moe, *layer, limit=0.0)
    refused(gpuops.matmul, x, x.T, activation="swiglu_oai")
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::dequantize: format must be 'fp8', 'int4' or 'mxfp4', not 'int3'
RuntimeError: gpuops::dequantize: values has scales, but the format is 'none'
RuntimeError: gpuops::dequantize: dtype must be float16, bfloat16, float32 or float64, not int8
RuntimeError: gpuops::dequantize: values must be float8_e4m3fn in format 'fp8', not uint8
RuntimeError: gpuops::dequantize: scales must be uint8 in format 'mxfp4', not float32
RuntimeError: gpuops::dequantize: scales must be floating in format 'int4', not uint8
RuntimeError: gpuops::dequantize: in format 'int4', values must be [N, K/2], with scales [N, K/g] for a multiple g of 32, but they have shapes [4, 32] and [4, 4]
RuntimeError: gpuops::dequantize: in format 'mxfp4', values must be [N, K/2], with scales [N, K/32], but they have shapes [4, 32] and [4, 1]
RuntimeError: gpuops::dequantize: in format 'fp8', values must be [N, K], with scales [1, 1], [N, 1] or one for each block of 128 x 128, but they have shapes [4, 32] and [2, 1]
RuntimeError: gpuops::dequantize: in format 'int4', values must be [N, K/2], with scales [N, K/g] for a multiple g of 32, but they have shapes [32] and [2]
RuntimeError: gpuops::matmul: b has no scales, but the format is 'int4'
RuntimeError: gpuops::matmul: the inner lengths must be equal, but are 64 and 4: a has shape [3, 64] and b has shape [4, 64]
RuntimeError: gpuops::moe: limit needs a gated activation, not 'relu'
RuntimeError: gpuops::moe: limit must be None or above 0, not 0
RuntimeError: gpuops::matmul: activation must be 'none', 'relu', 'relu2', 'gelu', 'gelu_tanh', 'silu', 'swiglu' or 'geglu_tanh', not 'swiglu_oai'""",
    )


def test_a_weight_that_was_left_on_the_cpu(gpu):
    weight, stack = (gpuops.quantize(torch.ones(*each, 32, 32), "int4") for each in ((), (1,)))
    x, routing = t(1, 32), ([[0]], t(1, 1).to(gpu))
    for call in (
        lambda: gpuops.nn.QuantizedLinear(weight)(x.to(gpu)),
        lambda: gpuops.matmul(x, weight, t(32).to(gpu)),
        lambda: gpuops.grouped_matmul(x.to(gpu), stack, [1]),
        lambda: gpuops.moe(x.to(gpu), stack, stack, *routing, activation="relu"),
    ):
        with pytest.raises(RuntimeError, match=r"gpuops::\w+: all tensors must be on one device"):
            call()


def test_bad_arguments_in_python():
    weight, stack = (
        gpuops.quantize(torch.ones(2, 32), "int4"),
        gpuops.quantize(torch.ones(1, 32, 32), "fp8"),
    )
    for call, message in [
        (lambda: gpuops.quantize(torch.ones(2, 48), "int4"), "divides K, but they are 32 and 48"),
        (lambda: gpuops.quantize(torch.ones(2, 64), "int4", 16), "they are 16 and 64"),
        (lambda: gpuops.quantize(torch.ones(2, 64), "mxfp4", 64), "group_size is for 'int4'"),
        (lambda: gpuops.quantize(torch.ones(2, 64), "nf4"), "not 'nf4'"),
        (lambda: gpuops.quantize(torch.ones(64), "fp8"), r"with shape \[64\]"),
        (lambda: gpuops.quantize(torch.full((1, 4), math.inf), "fp8"), "must be finite"),
        (lambda: gpuops.Quantized(weight.values, weight.scales, "none"), "not 'none'"),
        (lambda: gpuops.moe(t(1, 32), stack, t(1, 32, 32), [[0]], t(1, 1)), "'fp8' and 'none'"),
        (lambda: gpuops.nn.QuantizedLinear(stack), r"not \[1, 32, 32\]"),
        (lambda: gpuops.nn.QuantizedLinear(weight, torch.ones(3)), "bias must broadcast"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=f"gpuops::.*{message}"):
            call()
