"""How work is planned for each card, checked without one."""

import os
import random
import statistics
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PORTABLE_TABLE, LARGE_TABLE = 2816, 32640
SIMT, SM80, SM90 = range(3)
# Capability, SMs, and KiB of shared memory for a block.
CARDS = {
    "A100": (80, 108, 163),
    "RTX 4090": (89, 128, 99),
    "H20": (90, 78, 227),
    "B200": (100, 148, 227),
    "RTX 5090": (120, 170, 99),
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    program = tmp_path_factory.mktemp("planners") / "planners"
    sources = [ROOT / "test/kernels/planners.cpp", *ROOT.glob("csrc/plan/**/*.cpp")]
    # Planning for huge shapes must not overflow.
    flags = [
        "-std=c++17",
        "-fsanitize=signed-integer-overflow",
        "-fsanitize-undefined-trap-on-error",
    ]
    command = [os.environ.get("CXX", "c++"), *flags, f"-I{ROOT}/csrc", *sources, "-o", program]
    subprocess.run(command, check=True)
    with subprocess.Popen(
        program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def ask(*words):
            print(*words, file=process.stdin, flush=True)
            pairs = (pair.split("=") for pair in process.stdout.readline().split())
            return {name: int(value) for name, value in pairs}

        yield ask


def spread(generator, most):
    return round(most ** generator.random())


def test_thousands_of_pieces_take_few_launches(plan):
    assert plan("concat", LARGE_TABLE, 4, 1, 4000, 1024, 1024)["launches"] == 1
    assert plan("concat", LARGE_TABLE, 4, 1, 40_000, 1024, 1024)["launches"] == 10


@pytest.mark.parametrize("table", [PORTABLE_TABLE, LARGE_TABLE])
@pytest.mark.parametrize("rows", [2, 4096])
def test_no_table_is_too_large(table, rows, plan):
    for count in (27, 314, 5000):
        assert plan("concat", table, 2, rows, count, 1, 96)["largest_table"] <= table


def test_only_many_untidy_narrow_pieces_are_interleaved(plan):
    assert plan("concat", LARGE_TABLE, 2, 4096, 400, 1, 96)["interleaved"] == 1
    assert plan("concat", LARGE_TABLE, 2, 20, 400, 1, 96)["interleaved"] == 0
    assert plan("concat", LARGE_TABLE, 2, 4096, 400, 64, 64)["interleaved"] == 0
    assert plan("concat", LARGE_TABLE, 2, 4096, 40, 301, 399)["interleaved"] == 0


def test_a_gather_moves_the_widest_word_that_fits(plan):
    assert [plan("gather", row, 99, 5)["word"] for row in (64, 200, 2404, 6, 3)] == [16, 8, 4, 2, 1]


@pytest.mark.parametrize(("row", "count"), [(8192, 10**6), (1, 5 * 10**9), (5 * 10**9, 3)])
def test_a_huge_gather_is_cut_into_parts_that_cover_it(row, count, plan):
    found = plan("gather", row, 2, count)
    assert found["launches"] > 1
    assert found["bytes"] == row * count


def test_small_scatters_take_one_launch_or_two(plan):
    found = [plan("scatter", count, 128, 5000) for count in (4096, 100_000, 200_000)]
    assert [(each["filters"], each["combines"]) for each in found] == [(1, 0), (1, 1), (0, 0)]


def test_only_many_narrow_rows_are_summed_in_fixed_point(plan):
    shapes = [(400_000, 1), (20_000, 16), (4000, 1), (400_000, 64), (20_000_000, 1)]
    assert [plan("scatter", *shape, 5000)["fixed"] for shape in shapes] == [1, 1, 0, 0, 0]


def test_the_workspace_of_any_scatter(plan):
    generator = random.Random(0)
    for _ in range(2000):
        count, width, size = (spread(generator, most) for most in (10**8, 10**5, 10**8))
        allowed = 48 * count + 8 * size + 2 * count * width / 8 + 15e6
        assert plan("scatter", count, width, size)["workspace"] <= allowed


def test_any_product_gets_a_plan_that_can_run(plan):
    generator = random.Random(0)
    for _ in range(2000):
        m, n, k = (spread(generator, 10**6) for _ in range(3))
        found = plan("matmul", generator.choice([2, 4]), m, n, k)
        splits, depth = found["simt_splits"], found["simt_k"]
        assert (splits - 1) * depth < k <= splits * depth
        assert splits == 1 or 4 * splits * m * n <= 32e6
        if not found["tensor_cores"]:
            continue
        steps, splits = -(-k // 64), found["splits"]
        assert 0 < found["blocks"] <= 132 * (2 if found["rows"] == 64 else 1)
        assert found["blocks"] % found["cluster"] == 0
        assert (splits - 1) * -(-steps // splits) < steps, "a split has no work"
        assert splits == 1 or 4 * splits * m * n <= 32e6


def test_classes_of_product(plan):
    large = plan("matmul", 2, 8192, 8192, 8192)
    assert large["rows"] * large["columns"] >= 128 * 240 and large["splits"] == 1
    assert plan("matmul", 2, 256, 256, 131_072)["splits"] > 1
    assert plan("matmul", 2, 1, 4096, 4096)["gemv"]
    assert plan("matmul", 2, 8192, 50_257, 768)["beats_cublas"]
    assert plan("matmul", 4, 4096, 4096, 4096)["beats_cublas"]
    assert plan("matmul", 2, 48, 4096, 4096)["beats_cublas"]
    assert not plan("matmul", 2, 1536, 1408, 6848)["beats_cublas"]
    deep = plan("matmul", 4, 64, 64, 4096)
    assert deep["simt"] and deep["simt_splits"] > 1 and deep["beats_cublas"]
    assert not plan("matmul", 4, 4096, 4096, 64)["tensor_cores"]
    assert not plan("matmul", 8, 4096, 4096, 4096)["tensor_cores"]


def test_waves_are_full_at_any_length(plan):
    generator, fills = random.Random(0), []
    for _ in range(500):
        m = round(600 * 20 ** generator.random())
        n, k = (1024 * generator.randint(4, 14) for _ in range(2))
        found = plan("matmul", 2, m, n, k)
        waves = -(-found["tiles"] * found["splits"] // 132)
        fills.append(m * n * found["splits"] / (waves * 132 * found["rows"] * found["columns"]))
    assert min(fills) > 0.8 and statistics.mean(fills) > 0.96


def test_stream_k_takes_each_turn_once_and_gives_before_it_takes(plan):
    generator = random.Random(0)
    sizes = (
        (32 + spread(generator, 6000), 2 * spread(generator, 10**5), 16 * spread(generator, 10**6))
        for _ in range(2000)
    )
    shared = [found for each in sizes if (found := plan("packed", 2, *each))["blocks"]]
    assert len(shared) > 500
    for found in shared:
        assert found["faults"] == 0 and found["spread"] <= 1
        assert found["blocks"] <= 132 and found["workspace"] <= 20e6


def test_a_chip_of_another_class_keeps_only_products_that_memory_bounds(plan):
    assert plan("matmul", 2, 1, 4096, 4096)["beats_cublas_on_h20"]
    for element_bytes in (2, 4):
        assert not plan("matmul", element_bytes, 4096, 4096, 4096)["beats_cublas_on_h20"]


def test_long_groups_are_cut_only_when_tiles_are_few(plan):
    assert plan("outer", 2, 128, 128, 2_000_000, 100)["part_rows"] < 20_000
    assert plan("outer", 2, 14336, 4096, 8192, 8) == {"part_rows": 8192, "workspace": 0}
    generator = random.Random(0)
    for _ in range(500):
        sizes = [spread(generator, most) for most in (10**4, 10**4, 10**8, 10**4)]
        assert plan("outer", 2, *sizes)["workspace"] <= 60e6


@pytest.mark.parametrize("card", CARDS)
def test_no_plan_asks_for_more_than_a_card_has(card, plan):
    capability, sm_count, shared = CARDS[card]
    generator = random.Random(0)
    for _ in range(500):
        m, n, k, groups = (spread(generator, most) + 3 for most in (10**6, 10**5, 10**5, 10**4))
        found = plan("card", *CARDS[card], capability, 2, m, n, k, groups)
        assert (found["family"], found["measured"]) == (SM90 if card == "H20" else SM80, 0)
        splits, depth = found["splits"], found["k_per_split"]
        assert (splits - 1) * depth < k <= splits * depth
        assert splits == 1 or 4 * splits * m * n <= 32e6
        assert found["shared"] < shared * 1024
        assert found["sm90_blocks"] <= 2 * sm_count


@pytest.mark.parametrize(
    ("card", "built_for", "family"),
    [((90, 132, 227), 80, SM80), ((80, 108, 163), 75, SIMT), ((75, 40, 64), 75, SIMT)],
)
def test_a_card_gets_the_best_family_that_the_build_has_for_it(card, built_for, family, plan):
    found = plan("card", *card, built_for, 2, 64, 64, 64, 2)
    assert (found["family"], found["measured"]) == (family, 0)


def test_classes_of_grouped_product_on_an_a100(plan):
    def tile(*sizes):
        found = plan("card", *CARDS["A100"], 80, 2, *sizes)
        return found["grouped_rows"], found["grouped_columns"]

    assert tile(8192, 14336, 4096, 8) == (128, 256)
    assert tile(2_000_000, 128, 128, 100) == (128, 128)
    assert tile(2048, 1536, 2048, 128) == (64, 128)


def test_where_aten_has_a_grouped_kernel(plan):
    def has(card, *sizes):
        return plan("card", *CARDS[card], 80, *sizes)["grouped_mm"]

    assert [card for card in CARDS if has(card, 2, 900, 64, 64, 8)] == ["H20", "B200"]
    for sizes in (
        (4, 900, 64, 64, 8),
        (2, 900, 63, 64, 8),
        (2, 900, 64, 63, 8),
        (2, 900, 64, 64, 1024),
    ):
        assert not has("B200", *sizes)
