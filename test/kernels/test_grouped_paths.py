"""The edges of grouped_matmul and its weight gradient."""

import itertools

import pytest
import torch
from support import reference
from support.devices import only
from support.kernels import (
    SM80_TILES,
    SQUARE_TILE,
    assert_ran,
    forced_plan,
    instruction_sets,
    traced,
)
from support.products import check_exact
from support.tensors import (
    FLOATS,
    assert_equal,
    assert_near,
    assert_same_bits,
    each_float,
    moved,
    name_of,
    normal,
    offset,
    small_integers,
)

ops = torch.ops.gpuops


def make(lengths, k, n, dtype, transposed=False, stored=None, spare=0, fill=small_integers):
    """The arguments of grouped_matmul. With `stored` rows, a padded index picks among them."""
    rows, groups = sum(lengths) + spare, len(lengths)
    index = None if stored is None else torch.randint(-1, stored + 1, (rows,))
    x = fill((stored or rows, k), dtype)
    weight = fill((groups, n, k) if transposed else (groups, k, n), dtype)
    offsets = torch.tensor(lengths).cumsum(0)
    return [x, weight, offsets, index, fill((groups, n), dtype), transposed, "pad"]


def check_both(device, x, weight, offsets, index, bias, transposed, mode):
    kernels = check_exact(
        device, x, weight, offsets, index, bias, transposed, mode, op="grouped_matmul"
    )
    y = small_integers((len(x if index is None else index), bias.shape[1]), x.dtype)
    return kernels | check_exact(
        device, x, y, offsets, index, transposed, mode, op="_grouped_outer"
    )


@each_float
@pytest.mark.parametrize("widths", [(1, 1), (8, 16), (33, 7), (136, 72)], ids=str)
def test_ragged_groups(widths, dtype, device):
    lengths = [0, 1, 1, 63, 0, 0, 65, 130, 5, 0]
    for _, transposed, stored in itertools.product(
        instruction_sets(device), (False, True), (None, 50)
    ):
        check_both(device, *make(lengths, *widths, dtype, transposed, stored, spare=3))


@each_float
def test_long_groups_are_summed_in_parts(dtype, device):
    arguments = make([513, 2, 0, 1500, 512, 1100], 16, 9, dtype, stored=70, spare=600)
    assert_ran(check_both(device, *arguments), device, "grouped_outer", "group_partials")


def test_groups_and_widths_that_fill_large_tiles(device):
    check_both(device, *make([300, 420], 70, 130, torch.float32, stored=99))


def test_ten_thousand_groups(device):
    lengths = torch.randint(3, (10_000,)).tolist()
    check_both(device, *make(lengths, 2, 3, torch.bfloat16, stored=40))


@each_float
@pytest.mark.parametrize("stored", [30, 2000])
def test_misaligned_and_strided_operands(stored, dtype, device):
    x, weight, offsets, index, bias, *flags = make([150, 0, 141], 136, 24, dtype, stored=stored)
    index = index.int().repeat_interleave(2)[::2]
    for rows in (offset(x, 1), x.T.contiguous().T, x.repeat(1, 2)[:, ::2], x.repeat(1, 2)[:, :136]):
        check_both(
            device, rows, offset(weight, 3), offsets.int(), index, bias.T.contiguous().T, *flags
        )


@only("cpu", "musa")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_aten_rounds_a_long_groups_weight_gradient_once(dtype, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    y = torch.tensor([[2048], [1], [-2048], [0]], dtype=dtype)
    x, y, offsets = moved([torch.ones_like(y), y, torch.tensor([4, 4])], device)
    assert ops._grouped_outer(x, y, offsets, None, False, "raise").flatten().tolist() == [1, 0]


@each_float
@pytest.mark.parametrize("multiplier", ["native", "torch"])
@pytest.mark.parametrize("has_index", [False, True])
def test_nan_stays_in_its_group(has_index, multiplier, dtype, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    x, weight, offsets, _, bias, *_ = make([130, 200, 170], 136, 16, dtype, spare=2)
    gradient = small_integers((502, 16), dtype)

    def run():
        leaves = [each.detach().to(device).requires_grad_() for each in (x, weight, bias)]
        index = torch.arange(502).to(device) if has_index else None
        result = ops.grouped_matmul(*leaves[:2], offsets.to(device), index, leaves[2])
        found = [result, *torch.autograd.grad(result, leaves, gradient.to(device))]
        return [each.cpu() for each in found]

    clean = run()
    for poisoned in (x[130:330], x[500:], gradient[130:330], gradient[500:], weight[1], bias[1]):
        poisoned.fill_(float("nan"))
    for actual, expected in zip(run(), clean, strict=True):
        expected.detach()[slice(130, 330) if len(expected) == 502 else 1] = float("nan")
        assert_equal(actual, expected)


@each_float
def test_the_same_bits_on_every_run(dtype, device):
    x, weight, offsets, index, *_ = moved(
        make([900, 40, 700], 136, 16, dtype, stored=64, fill=normal), device
    )

    def run():
        result = ops.grouped_matmul(x, weight, offsets, index, mode="pad")
        return [result, ops._grouped_outer(x, result, offsets, index, mode="pad")]

    first = run()
    for _ in range(3):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stored", [None, 3000])
@pytest.mark.parametrize("widths", [(128, 128), (520, 760), (1032, 392), (131, 259)], ids=str)
@pytest.mark.parametrize("longest", [40, 1500])
def test_tensor_cores_over_many_tiles(longest, widths, stored, transposed, dtype, family):
    lengths = torch.randint(longest, (50,)).tolist()
    # Left to itself, the planner keeps a few float32 rows off the tensor cores.
    with forced_plan(SQUARE_TILE if dtype == torch.float32 else None):
        kernels = check_both("cuda", *make(lengths, *widths, dtype, transposed, stored, spare=77))
    if (family, dtype) == ("sm80", torch.float32):
        assert "grouped_simt" in kernels
        return
    assert f"{family}_grouped_rows" in kernels
    assert f"{family}_grouped_outer" in kernels or (dtype == torch.float32 and longest < 128)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stored", [None, 300])
@pytest.mark.parametrize("tile", SM80_TILES)
def test_every_sm80_tile(tile, stored, transposed, sm80):
    with forced_plan(tile):
        for widths in ((264, 520), (35, 301)):
            arguments = make([0, 1, 3000, 129, 31, 0], *widths, FLOATS[1], transposed, stored, 9)
            assert {tile, "group_partials"} <= check_both(sm80, *arguments)


def test_other_cards_keep_grouped_products_and_hand_over_dense_ones(sm80, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "auto")
    x, weight, *rest = make([100, 300], 64, 64, torch.float16)
    assert "aten" not in check_both(sm80, x, weight, *rest)
    assert check_exact(sm80, x, weight[0]) == {"aten"}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stored", [None, 300])
def test_atens_grouped_kernel(stored, transposed, cuda_twins, monkeypatch):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a card for which ATen has a grouped kernel")
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    arguments = make([0, 1, 515, 0, 77], 136, 72, torch.bfloat16, transposed, stored, spare=40)
    x, weight, offsets, index, _, *flags = arguments
    y = small_integers((633, 72), x.dtype)
    y[593:] = float("nan")
    torch.full((1 << 18,), float("nan"), device=cuda_twins)  # what a new result then holds
    for op, given in (
        ("grouped_matmul", (x, weight, offsets, index, None, *flags)),
        ("_grouped_outer", (x, y, offsets, index, *flags)),
    ):
        assert "grouped_mm" in check_exact(cuda_twins, *given, op=op)
        given = moved(given, cuda_twins)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # which fails if anything waits
            getattr(ops, op)(*given)


def test_a_few_float32_rows_do_not_split_every_weight(sm90):
    x, weight, ends = torch.randn(5, 512), torch.randn(20, 512, 512), torch.arange(20) // 4
    found, kernels = traced(torch.ops.gpuops.grouped_matmul, *moved((x, weight, ends), sm90))
    assert "grouped_simt" in kernels
    assert_near(found.cpu(), reference.grouped_matmul(x, weight, ends), 4)
