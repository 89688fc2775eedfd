"""The edges of the matmul kernels that every backend has."""

import itertools

import pytest
import torch
from support import reference
from support.kernels import assert_ran, forced_plan, instruction_sets, traced
from support.products import LAYOUTS, check_exact, operands
from support.tensors import (
    FLOATS,
    assert_equal,
    assert_same_bits,
    each_float,
    moved,
    name_of,
    normal,
    offset,
    small_integers,
)

matmul = torch.ops.gpuops.matmul


@each_float
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (13, 33, 7),
        (25, 17, 257),
        (64, 64, 64),
        (65, 129, 31),
        (101, 5, 1031),
        (500, 40, 3),
    ],
    ids=str,
)
def test_ragged_edges_in_every_layout(sizes, dtype, device):
    for _, layout in itertools.product(instruction_sets(device), LAYOUTS):
        check_exact(device, *operands(*sizes, dtype, layout, bias=sizes[1:2]))


@each_float
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 24])
def test_few_rows(rows, dtype, device):
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    for name, layout in itertools.product(instruction_sets(device), LAYOUTS):
        for n, k in ((4200, 5), (37, 70), (27, 4203)):
            kernels = check_exact(device, *operands(rows, n, k, dtype, layout, bias=(rows, 1)))
        if rows < 8 or (layout[1] and dtype.itemsize > 2):
            assert_ran(kernels, device, cpu="matmul_skinny")
        elif layout[1] and dtype == torch.float16 and device == "cpu":
            # Only AVX-512 has the registers to widen b for so many rows.
            assert ("matmul_skinny" in kernels) == (name == "best" and has_avx512), kernels


@each_float
def test_blocks_wider_than_the_cache(dtype, device):
    for layout in LAYOUTS:
        check_exact(device, *operands(14, 1100, 9, dtype, layout, bias=(14, 1100)))


@each_float
@pytest.mark.parametrize("sizes", [(9, 11, 2500), (15, 9, 40_001), (19, 31, 3001)], ids=str)
@forced_plan(16, splits=19)
def test_a_deep_product_with_few_tiles(sizes, dtype, device):
    for layout in LAYOUTS[1:3]:
        kernels = check_exact(
            device, *operands(*sizes, dtype, layout, (2, 1, sizes[1]), batch=(2,))
        )
        assert_ran(kernels, device, gpu="split_k")


@each_float
def test_no_depth_gives_even_a_subnormal_bias(dtype, device):
    bias, empty = (
        torch.full((40, 40), torch.finfo(dtype).tiny / 4, dtype=dtype),
        torch.ones(40, 0, dtype=dtype),
    )
    assert_same_bits(matmul(*moved([empty, empty.T, bias], device)).cpu(), bias)


def test_enough_tiles_to_fill_a_gpu(device):
    check_exact(device, *operands(120, 126, 9, torch.float16, LAYOUTS[1], bias=(), batch=(140,)))


@each_float
def test_misaligned_and_stepped_operands(dtype, device):
    a, b = small_integers((40, 144), dtype), small_integers((144, 48), dtype)
    check_exact(device, offset(a, 1), b, offset(b[0], 3))
    check_exact(device, a, offset(b, 5))
    check_exact(device, a[:, ::2], b[::2, ::3], b[:16, 0])
    check_exact(device, a[:1].expand(40, -1), b[:, :1].expand(-1, 48))


@each_float
def test_more_batch_axes_than_a_kernel_takes(dtype, device):
    a, b = small_integers((2, 1, 3, 1, 5, 8), dtype), small_integers((2, 1, 2, 8, 6), dtype)
    check_exact(device, a, b, small_integers((3, 1, 5, 1), dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
def test_half_types_round_once_after_the_bias(dtype, device):
    # The product, 4097, is no half-type number. Rounded before the bias, the 1 would be lost.
    a, b = torch.ones(20, 4104, dtype=dtype), torch.ones(4104, 24, dtype=dtype)
    a[:, :7] = 0
    result = matmul(*moved([a, b, torch.tensor(-4096, dtype=dtype)], device))
    assert_equal(result.cpu(), torch.ones(20, 24, dtype=dtype))


@each_float
def test_infinities_and_nan_stay_in_their_rows_and_columns(dtype, device):
    a, b, *_ = operands(21, 35, 131, dtype, LAYOUTS[0])
    a[3, 130], a[20, 0], b[5, 34] = float("inf"), float("nan"), float("-inf")
    for _ in instruction_sets(device):
        check_exact(device, a, b)


@each_float
def test_the_same_bits_on_every_run_and_thread_count(dtype, device):
    arguments = moved(operands(70, 90, 700, dtype, LAYOUTS[0], fill=normal), device)
    first, threads = matmul(*arguments), torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_same_bits(matmul(*arguments), first)
    finally:
        torch.set_num_threads(threads)


def test_float32_is_as_exact_as_a_plain_sum(device):
    a, b = torch.rand(16, 3000), torch.rand(3000, 24)
    plain = torch.zeros(16, 24)
    for k in range(3000):
        plain += a[:, k, None] * b[k]
    exact = reference.matmul(a.double(), b.double())
    result, kernels = traced(matmul, *moved([a, b], device))
    assert "aten" not in kernels
    # A large tile of the portable GPU kernel is that plain sum, but for its fused additions.
    assert (result.cpu() - exact).norm() <= 1.1 * (plain - exact).norm()
