"""The tensor-core kernels of matmul, in both families."""

import itertools
import threading

import pytest
import torch
from support import reference
from support.kernels import SM80_TILES, SM90_TILES, TALL_TILE, forced_plan, traced
from support.products import LAYOUTS, check_exact, operands
from support.tensors import FLOATS, assert_equal, assert_same_bits, moved, name_of, normal, offset

matmul = torch.ops.gpuops.matmul
each_type = pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)

SIZES = [
    (9, 8, 8),
    (16, 4104, 1032),
    (60, 9000, 520),
    (72, 72, 20_008),
    (136, 264, 200),
    (1000, 1016, 136),
    (1416, 1400, 264),
    (1160, 2504, 1096),
    (2056, 4104, 1032),
    (4096, 4096, 1024),
    (523, 461, 1411),
    (1031, 2053, 259),
]


@each_type
@each_layout
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_exact_at_ragged_edges(sizes, layout, dtype, family):
    check_exact("cuda", *operands(*sizes, dtype, layout, bias=sizes[1:2]))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@each_layout
@pytest.mark.parametrize("tile", SM90_TILES)
@pytest.mark.parametrize("swapped", [False, True])
def test_every_plan(swapped, tile, layout, dtype, sm90):
    for sizes, splits, cluster in (
        ((2573, 5296, 72), 1, (1, 1)),
        *(((648, 2040, 1288), 1, each) for each in ((2, 1), (1, 2), (2, 2), (4, 1), (2, 4))),
        ((3001, 4104, 200), 1, (2, 2)),
        ((17, 56, 1288), 7, (1, 1)),
        ((331, 1400, 1288), 3, (1, 2)),
        ((331, 1400, 1288), 2, (2, 2)),
    ):
        with forced_plan(tile, splits, 0, swapped, cluster):
            kernels = check_exact(sm90, *operands(*sizes, dtype, layout, bias=sizes[1:2]))
        if swapped and layout[0]:
            continue
        split = "swapped_split_k" if swapped else "split_k"
        assert tile in kernels
        assert ["clustered" in kernels, split in kernels] == [max(cluster) > 1, splits > 1]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@each_layout
@pytest.mark.parametrize("tile", [*SM90_TILES, TALL_TILE])
def test_every_width(tile, layout, dtype, sm90):
    arguments = moved(operands(601, 584, 200, dtype, layout, bias=(584,), batch=(2,)), sm90)
    expected = reference.matmul(*arguments)
    for columns, swapped in itertools.product(range(8, 257, 8), (False, True)):
        with forced_plan(tile, 1, columns, swapped):
            assert torch.equal(matmul(*arguments), expected), (columns, swapped)


@pytest.mark.parametrize("columns", [72, 160, 192])
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_the_tall_tile_over_several_waves(layout, columns, sm90):
    for cluster in ((1, 1), (2, 2)):
        with forced_plan(TALL_TILE, 1, columns, True, cluster):
            arguments = operands(3001, 4104, 264, torch.bfloat16, layout, bias=(4104,))
            assert TALL_TILE in check_exact(sm90, *arguments)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
@pytest.mark.parametrize("tile", SM90_TILES)
def test_a_swapped_product_with_an_activation(tile, layout, activation, sm90):
    for sizes, splits, cluster in (
        ((203, 1040, 264), 1, (1, 2)),
        ((1501, 8208, 72), 1, (2, 1)),
        ((5, 48, 520), 4, (1, 1)),
        ((99, 1040, 520), 3, (2, 1)),
    ):
        arguments = *operands(*sizes, torch.float16, layout, bias=sizes[1:2]), activation
        on_device = moved(arguments, sm90)
        with forced_plan(tile, splits, 0, True, cluster):
            results, kernels = traced(torch.ops.gpuops._matmul_forward, *on_device)
            assert_same_bits(matmul(*on_device), results[0])
        assert_equal(results[1], reference.matmul(*on_device[:-1]))
        reference.assert_agrees("matmul", on_device, results[0])
        if layout[1] or activation == "gelu" or tile == SM90_TILES[0]:
            assert {tile, "sm90_activation", "swapped" + "_split_k" * (splits > 1)} <= kernels


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@each_layout
@pytest.mark.parametrize("tile", SM80_TILES)
def test_every_sm80_plan(tile, layout, dtype, sm80):
    for sizes, splits in (((2573, 1296, 72), 1), ((648, 2043, 1283), 1), ((17, 56, 1288), 5)):
        with forced_plan(tile, splits=splits):
            kernels = check_exact(sm80, *operands(*sizes, dtype, layout, bias=sizes[1:2]))
        assert tile in kernels
        assert ("split_k" in kernels) == (splits > 1)


@each_type
@pytest.mark.parametrize("bias", [None, (), (300, 1), (300, 520), (3, 1, 520)], ids=str)
@pytest.mark.parametrize("depth", [136, 4096])
def test_every_shape_of_bias_in_a_batch(bias, depth, dtype, family):
    check_exact("cuda", *operands(300, 520, depth, dtype, LAYOUTS[1], bias, batch=(3,)))


@each_type
@each_layout
def test_batches_that_share_an_operand(layout, dtype, family):
    a, b, _, *flags = operands(328, 392, 520, dtype, layout, batch=(3, 4))
    check_exact("cuda", a[:, :1], b[0], None, *flags)
    check_exact("cuda", offset(a[0, 0], 1), b.transpose(0, 1), None, *flags)


@each_type
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8])
def test_gemv(rows, dtype, sm90):
    for n, k in ((1, 256), (33, 7176), (201, 520)):
        a, b, bias, *flags = operands(rows, n, k, dtype, LAYOUTS[1], bias=(n,), batch=(2,))
        assert "sm90_gemv" in check_exact(sm90, a, b, bias, *flags)
        assert "sm90_gemv" in check_exact(sm90, b, a, None, *flags)


@each_type
@pytest.mark.parametrize("sizes", [(2048, 2048, 512), (64, 64, 30_000), (2, 512, 4096)], ids=str)
def test_the_same_bits_on_every_run(sizes, dtype, family):
    arguments = moved(operands(*sizes, dtype, LAYOUTS[1], fill=normal), "cuda")
    first = matmul(*arguments)
    assert all(torch.equal(matmul(*arguments), first) for _ in range(30))


def test_each_product_waits_for_the_one_before(family):
    shift = torch.eye(512, device="cuda", dtype=torch.float16).roll(1, 1)
    for rows in (1, 64, 2048):
        x = start = torch.randn(rows, 512, device="cuda", dtype=torch.float16)
        for _ in range(100):
            x = matmul(x, shift, None, False, True)
        assert_equal(x, start.roll(-100, 1))


def test_from_a_thread_that_has_not_used_the_gpu(family):
    arguments = moved(operands(128, 128, 128, torch.bfloat16, LAYOUTS[0]), "cuda")
    matmul(*arguments)  # leaves memory in the cache, so the thread calls nothing before our code
    results = []
    thread = threading.Thread(target=lambda: results.append(matmul(*arguments)))
    thread.start()
    thread.join()
    assert_equal(results, [reference.matmul(*arguments)])


DISTRIBUTIONS = {
    "normal": torch.randn,
    "positive": torch.rand,
    "scaled": lambda *shape: torch.randn(shape) * 2 ** (torch.rand(shape) * 40 - 20),
}


@pytest.mark.parametrize("data", DISTRIBUTIONS)
@pytest.mark.parametrize("depth", [128, 768, 4096])
@forced_plan("sm90_128x128")
def test_float32_errs_no_more_than_cublas(data, depth, sm90):
    a, b = (DISTRIBUTIONS[data](*shape).to(sm90) for shape in ((2048, depth), (depth, 2048)))
    result, kernels = traced(matmul, a, b)
    exact = a.double() @ b.double()
    assert "split_bf16x3" in kernels
    assert (result - exact).norm() <= (a @ b - exact).norm()


@pytest.mark.parametrize(
    "value", [float("inf"), float("nan"), 3.4028234e38, 1.1754945e-38, 1.2345678e-34, 1e-42]
)
@pytest.mark.parametrize("depth", [1500, 20_000])
@forced_plan("sm90_128x128")
def test_float32_extremes_come_out_as_in_plain_arithmetic(value, depth, sm90):
    a, b = torch.zeros(600, depth, device=sm90), torch.eye(depth, 600, device=sm90)
    a[7, 3], a[9, 5] = value, 1.2345678
    result, kernels = traced(matmul, a, b)
    assert "split_bf16x3" in kernels
    assert_equal(result, reference.matmul(a, b))


@pytest.mark.parametrize(
    "scales", [(1e-35, 1), (1e-41, 1e20), (1e-19, 1e-19), (1e15, 1e15)], ids=str
)
@forced_plan("sm90_128x128")
def test_float32_is_exact_near_both_ends_of_the_range(scales, sm90):
    a, b = (torch.randn(1024, 1024, device=sm90) * scale for scale in scales)
    exact = a.double() @ b.double()
    # Where our scaled sums overflow, both are the same plain arithmetic.
    assert (matmul(a, b) - exact).norm() <= (1.5 if scales[0] > 1 else 1) * (a @ b - exact).norm()


@pytest.mark.parametrize("value", [1e-35, 1e-44, 3e38, float("inf"), float("nan")])
@pytest.mark.parametrize("depth", [1024, 20_000])
@forced_plan("sm90_128x128", splits=3)
def test_no_value_changes_the_bits_of_another_row_or_column(value, depth, sm90):
    a, b = torch.randn(600, depth, device=sm90), torch.randn(depth, 520, device=sm90)
    clean = matmul(a, b)
    a[7, 3] = b[5, 300] = value
    changed = matmul(a, b)
    torch.testing.assert_close(
        changed[8:, 300].isfinite(), reference.matmul(a, b)[8:, 300].isfinite()
    )
    for result in (clean, changed):
        result[7] = result[:, 300] = 0
    assert_same_bits(changed, clean)


@pytest.mark.parametrize("value", [1e-35, 1e33, float("inf"), float("nan")])
def test_no_value_changes_the_bits_of_another_group(value, sm90):
    ops, offsets = torch.ops.gpuops, torch.tensor([300, 2500, 3000], device=sm90)
    x, weight = torch.randn(3000, 256, device=sm90), torch.randn(3, 256, 192, device=sm90)
    y = torch.randn(3000, 192, device=sm90)
    clean = ops.grouped_matmul(x, weight, offsets), ops._grouped_outer(x, y, offsets)
    x[301, 5] = value
    changed = ops.grouped_matmul(x, weight, offsets), ops._grouped_outer(x, y, offsets)
    expected = reference.grouped_matmul(x, weight, offsets), reference._grouped_outer(x, y, offsets)
    torch.testing.assert_close(changed, expected, rtol=1e-4, atol=1e-3, equal_nan=True)
    for rows, outer in (clean, changed):
        rows[301] = outer[1, 5] = 0
    assert_same_bits(changed, clean)


def test_tf32_goes_to_pytorch(sm90, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "auto")
    a = torch.randn(2048, 2048, device=sm90)
    assert "aten" not in traced(matmul, a, a)[1]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    result, kernels = traced(matmul, a, a)
    assert kernels == {"aten"}
    assert_same_bits(result, a @ a)
