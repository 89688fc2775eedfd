"""The kernels that read quantised weights in place: skinny ones from 8.0 on, and Hopper's tiles."""

import pytest
import torch
from support import reference
from support.kernels import PACKED_TILES, SKINNY_COLUMNS, forced_plan, traced
from support.random_quantized import FORMATS
from support.tensors import FLOATS, assert_equal, assert_near, moved, name_of, offset

import torch_gpuops as gpuops

each_format = pytest.mark.parametrize("format", FORMATS)
each_half = pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)


@pytest.fixture(params=["skinny", *PACKED_TILES])
def reader(request):
    """The name of the kernel that a dense or grouped product then runs."""
    is_skinny = request.param == "skinny"
    request.getfixturevalue("sm80" if is_skinny else "sm90")
    with forced_plan(None if is_skinny else request.param):
        yield "sm80_packed" if is_skinny else "sm90_packed"


def parts(weight):
    return weight.values, weight.scales


def linear(x, values, scales, format, **options):
    x, values, scales = moved((x, values, scales), "cuda")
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
def test_each_weight_has_the_bits_that_dequantize_gives(format, scale_type, dtype, reader):
    """A row of the identity picks a column of the weight, which has every code and small scales."""
    values = torch.randint(256, (512, 64 if format == "fp8" else 32), dtype=torch.uint8)
    shape = 512, 1 if format == "fp8" else 2
    if format == "fp8":
        values = values.masked_fill(values % 128 == 127, 0).view(torch.float8_e4m3fn)
    if scale_type.itemsize == 1:
        scales = torch.randint(100, 134, shape, dtype=torch.uint8).view(scale_type)
    else:
        scales = (torch.randn(shape) * torch.logspace(-8, 1, 512)[:, None]).to(scale_type)
    found, kernels = linear(torch.eye(64, dtype=dtype), values, scales, format)
    assert reader in kernels
    assert_equal(found.T, reference.dequantize(values, scales, format, dtype))


@each_half
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_nan_reaches_only_its_own_column(format, dtype, reader):
    values, scales = parts(gpuops.quantize(torch.randn(40, 160), format))
    if format == "fp8":
        values.view(torch.uint8)[[3, 39], [158, 1]] = torch.tensor([127, 255], dtype=torch.uint8)
    else:
        scales[[3, 39], [4, 0]] = 255
    found, _ = linear(torch.randn(2, 160).to(dtype), values, scales, format)
    assert found.isnan().nonzero()[:, 1].tolist() == [3, 39] * 2


@each_format
@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33, 64])
@pytest.mark.parametrize(("n", "k"), [(1, 32), (2, 96), (47, 2880), (130, 4224)])
def test_any_number_of_rows_and_a_ragged_weight(n, k, rows, format, reader):
    x, bias = torch.randn(rows, k).bfloat16(), torch.randn(n).bfloat16()
    stored = parts(gpuops.quantize((torch.randn(n, k) * torch.rand(n, 1)).bfloat16(), format))
    found, kernels = linear(x, *stored, format, bias=bias.cuda())
    assert reader in kernels or (n % 2 and "sm80_packed" in kernels)
    assert_near(found, reference.matmul(x, stored[0], bias, False, True, "none", stored[1], format))


@each_half
@each_format
@pytest.mark.parametrize("scale_type", FLOATS[1:3], ids=name_of)
@pytest.mark.parametrize(("n", "k"), [(203, 96), (328, 4256)])
def test_each_shape_of_the_skinny_blocks(n, k, scale_type, format, dtype, sm80):
    values, scales = parts(gpuops.quantize((torch.randn(n, k) * torch.rand(n, 1)) / 8, format))
    scales, bias = scales if format == "mxfp4" else scales.to(scale_type), torch.randn(n).to(dtype)
    for rows, widths in SKINNY_COLUMNS.items():
        x = torch.randn(rows - 1, k).to(dtype)
        expected = reference.matmul(x, values, bias, False, True, "none", scales, format)
        for columns in widths:
            with forced_plan("skinny", columns=columns):
                found, kernels = linear(x, values, scales, format, bias=bias.cuda())
            assert kernels == {"sm80_packed"}
            assert_near(found, expected)


@each_format
@pytest.mark.parametrize("rows", [17, 40, 100, 190])
def test_a_small_weight_takes_its_rows_in_several_parts(rows, format, sm90):
    x, weight, expected = exact_product(format, rows, 250, 896)
    found, kernels = traced(gpuops.matmul, x, weight, transpose_b=True)
    assert kernels == {"sm80_packed"}
    assert_equal(found, expected)


def test_an_infinite_input_at_the_end_of_a_ragged_k_stays_infinite(reader):
    x = torch.ones(2, 160).bfloat16()
    x[0, -1] = torch.inf
    found, _ = linear(x, *parts(gpuops.quantize(torch.ones(6, 160).bfloat16(), "int4")), "int4")
    assert found[0].isposinf().all() and found[1].isfinite().all()


def test_what_the_kernel_cannot_load_is_expanded(sm80, monkeypatch):
    values, scales = parts(gpuops.quantize(torch.randn(5, 64), "int4"))
    x, matrix = torch.randn(65, 64).half(), reference.dequantize(values, scales, "int4", torch.half)

    def check(rows, stored=values):
        found, kernels = linear(rows, stored, scales, "int4")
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
def test_uneven_groups_of_picked_rows(activation, lengths, format, reader):
    values, scales = parts(gpuops.quantize(torch.randn(3, 74, 288).bfloat16() / 16, format))
    x, bias = torch.randn(9, 288).bfloat16(), torch.randn(3, 74).bfloat16()
    rows = torch.tensor(lengths).cumsum(0), torch.randint(-1, 9, (sum(lengths) + 2,))
    call = x, values, *rows, bias, True, "pad", activation, scales, format
    found, kernels = traced(torch.ops.gpuops.grouped_matmul, *moved(call, "cuda"))
    assert reader in kernels and "dequantize" not in kernels
    assert_near(found.cpu(), reference.grouped_matmul(*call), 2)


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "sm80_decode"), (8, "sm80_decode"), (40, "")])
@pytest.mark.parametrize(
    ("gate", "limit"),
    [("swiglu", None), ("swiglu", 0.7), ("swiglu_oai", None), ("swiglu_oai", 0.7), ("relu2", None)],
)
@pytest.mark.parametrize(
    ("format", "flag"), [*((each, True) for each in FORMATS), ("none", True), ("none", False)]
)
def test_an_expert_layer_with_each_gate(format, flag, gate, limit, tokens, kernel, family):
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
        found, kernels = traced(torch.ops.gpuops.moe, *moved(call, "cuda"))
    assert "dequantize" not in kernels and (not kernel or kernels == {kernel, "combine"})
    trained, expected = step(torch.ops.gpuops.moe, *moved(call, "cuda")), step(reference.moe, *call)
    assert_equal(found.cpu(), trained[0])
    assert_near(trained[0], expected[0], 2)
    if limit is None:  # the gradient jumps there, so the rounding of a pre-activation decides it
        assert_near(trained[1], expected[1], 3)


def on_cpu(call):
    return [each.cpu() if torch.is_tensor(each) else each for each in call]


def on_cuda(format, *shape, dtype=torch.bfloat16):
    weight = torch.randn(shape, device="cuda") * torch.rand(*shape[:-1], 1, device="cuda")
    return gpuops.quantize((weight / shape[-1] ** 0.5).to(dtype), format)


@each_half
@each_format
@pytest.mark.parametrize("activation", ["none", "gelu", "relu2", "swiglu"])
@pytest.mark.parametrize("tile", [*PACKED_TILES, None])
def test_tiles_of_each_width_have_the_expanded_bits(
    tile, activation, format, dtype, sm90, monkeypatch
):
    """Several tiles for each block, with a last step and a last tile that are cut short."""
    monkeypatch.setenv("GPUOPS_MATMUL", "invariant")
    weight, bias = on_cuda(format, 1600, 352, dtype=dtype), torch.randn(1600).to(sm90, dtype)
    x = torch.randn(3000, 352).to(sm90, dtype)
    options = {"bias": bias, "transpose_b": True, "activation": activation}
    expected = gpuops.matmul(x, weight.dequantize(dtype), **options)
    for rows in (*range(1, 290, 16), 3000):
        with forced_plan(tile):
            found, kernels = traced(gpuops.matmul, x[:rows], weight, **options)
        assert ("sm90_packed" if tile or rows < 3000 else "dequantize") in kernels
        assert "activation" not in kernels or "dequantize" in kernels
        assert_equal(found, expected[:rows])


@each_format
@pytest.mark.parametrize("tile", PACKED_TILES)
@pytest.mark.parametrize("activation", ["none", "swiglu"])
def test_tiles_split_a_long_k(activation, tile, format, sm90):
    weight, x = on_cuda(format, 260, 2880), torch.randn(70, 2880).bfloat16().cuda()
    call = x, weight.values, torch.randn(260).bfloat16().cuda(), False, True, activation
    call = *call, weight.scales, format
    with forced_plan(tile, splits=5):
        found, kernels = traced(torch.ops.gpuops.matmul, *call)
    assert {"sm90_packed", "stream_k"} <= kernels
    assert_near(found.cpu(), reference.matmul(*on_cpu(call)))


def exact_product(format, m, n, k):
    """Rows, a weight, and their product, whose sums are exact in any order."""
    x = torch.randint(-1, 2, (m, k), device="cuda").bfloat16()
    weight = on_cuda(format, n, k)
    one = 127 if format == "mxfp4" else 1
    values = weight.values.float().round().to(weight.values.dtype)
    weight = gpuops.Quantized(values, torch.full_like(weight.scales, one), format)
    return x, weight, (x.double() @ weight.dequantize(x.dtype).double().T).bfloat16()


@each_format
@pytest.mark.parametrize("tile", PACKED_TILES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(5, 390, 352), (250, 130, 2880), (250, 9002, 1120), (70, 30_002, 160), (1700, 17_002, 608)],
)
def test_blocks_share_out_tiles_of_any_count(m, n, k, tile, format, sm90):
    x, weight, expected = exact_product(format, m, n, k)
    with forced_plan(tile, splits=7):
        found, kernels = traced(gpuops.matmul, x, weight, transpose_b=True)
    assert "stream_k" in kernels
    assert_equal(found, expected)


@pytest.mark.parametrize("activation", ["none", "swiglu"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(512, 2880, 4096), (989, 2050, 2880), (931, 28_672, 2048)]
)
def test_shared_tiles_that_overlap_give_the_same_bits_on_every_run(m, n, k, activation, sm90):
    weight, x = on_cuda("int4", n, k), torch.randn(m, k).bfloat16().cuda()
    options = {"transpose_b": True, "activation": activation}
    first, kernels = traced(gpuops.matmul, x, weight, **options)
    assert "stream_k" in kernels
    for _ in range(20):
        assert_equal(gpuops.matmul(x, weight, **options), first)


def test_shared_tiles_on_several_streams_and_in_a_graph(sm90):
    """Sums that an earlier launch left in the workspace are never taken for this one's."""
    x, weight, expected = exact_product("int4", 200, 2048, 4096)
    assert "stream_k" in traced(gpuops.matmul, x, weight, transpose_b=True)[1]
    rows, graph, streams = x.clone(), torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in "abc"]
    with torch.cuda.graph(graph):
        result = gpuops.matmul(rows, weight, transpose_b=True)
    torch.cuda.synchronize()
    found = []
    for shift in range(50):
        for stream in streams:
            with torch.cuda.stream(stream):
                found.append((shift, gpuops.matmul(x.roll(shift, 0), weight, transpose_b=True)))
        rows.copy_(x.roll(shift, 0))
        graph.replay()
        found.append((shift, result.clone()))
    torch.cuda.synchronize()
    for shift, each in found:
        assert_equal(each, expected.roll(shift, 0))


@pytest.mark.parametrize("tile", PACKED_TILES)
def test_tiles_take_any_layout_of_the_rows_and_the_result(tile, sm90):
    weight, x = on_cuda("int4", 130, 96), torch.randn(70, 96).bfloat16().cuda()
    with forced_plan(tile):
        expected = gpuops.matmul(x, weight, transpose_b=True)
        assert_near(expected, x.double() @ weight.dequantize(x.dtype).double().T)
        for change in (lambda each: offset(each, 1), lambda each: each.T.contiguous().T):
            out = change(torch.zeros_like(expected))
            _, kernels = traced(gpuops.matmul, change(x), weight, transpose_b=True, out=out)
            assert "sm90_packed" in kernels
            assert_equal(out, expected)


@each_format
@pytest.mark.parametrize("gate", ["swiglu", "swiglu_oai"])
@pytest.mark.parametrize("tokens", [100, 1500])
def test_a_long_expert_layer_expands_nothing_in_forward(tokens, gate, format, sm90):
    up, down = on_cuda(format, 5, 320, 224), on_cuda(format, 5, 224, 160)
    x, ids = torch.randn(tokens, 224).bfloat16().cuda(), torch.randint(-1, 5, (tokens, 2)).cuda()
    call = x, up.values, down.values, ids, torch.rand(tokens, 2).cuda(), None, None, True, gate, 2.0
    call = *call, up.scales, down.scales, format
    found, kernels = traced(torch.ops.gpuops.moe, *call)
    assert "sm90_packed" in kernels and not kernels & {"dequantize", "activation"}
    assert_near(found.cpu(), reference.moe(*on_cpu(call)), 2)
