"""A small, ragged call for each GPU kernel. tools/sanitize_gpu.sh runs these under its tools."""

import itertools
import os
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import reference
from support.kernels import (
    PACKED_TILES,
    PING_PONG_TILES,
    SIMT_TILES,
    SKINNY_COLUMNS,
    SM80_TILES,
    SM90_TILES,
    SQUARE_TILE,
    TALL_TILE,
    cap_features,
    forced_plan,
    traced,
)
from support.products import LAYOUTS, operands
from support.random_calls import backward_of, reduce_backward_of
from support.random_kinds import KINDS, SM80_KINDS, SM90_KINDS
from support.random_quantized import FORMATS, packed
from support.random_tables import RULES, check_update
from support.tensors import FLOATS, WORDS, as_list, dense_on_cpu, moved, offset, small_integers

t = small_integers
HALF, FLOAT, DOUBLE = FLOATS[1:]


def index(count, bound):
    return torch.randint(-1, bound + 1, (count,))


def copies():
    for dtype in WORDS:
        widths = [1, 3, 2, 1] * 10
        yield "copy_runs", "split", offset(t((5, 150), dtype), 1), [1, 70, 79], 1
        yield "copy_interleave", "split", t((901, 73), dtype)[:, 1:-2], widths, 1
        yield "copy_interleave", "concat", [t((901, width), dtype) for width in widths], 1
        yield "copy_transposed", "concat", [t((70, 131), dtype).T, t((70, 64), dtype).T]
    for count in (30, 400, 2000):
        yield "copy_runs", "vstack", list(t((count, 3), HALF))


def gathers():
    for dtype in WORDS:
        yield "gather_words", "gather", t((9, 3), dtype), index(500, 9), 0, 0, "pad"
    for dtype in WORDS[:2]:
        yield "gather_slots", "gather", t((9, 101), dtype), index(50, 9), 0, 0, "pad"
    for dtype in WORDS[:3]:
        yield "gather_staged", "gather", t((7, 701), dtype), index(300, 701), 1, 0, "pad"
    yield "check_indices", "gather", t((3, 0), HALF), torch.tensor([2, 0, 1])


def scatters():
    for dtype, width in ((HALF, 8), (HALF, 5), (FLOAT, 6), (DOUBLE, 2)):
        for kernel, count in (
            ("filter", 200),
            ("filter", 1100),
            ("combine", 4200),
            ("fixed_point", 8500),
        ):
            arguments = t((count, width), dtype), index(count, 3), 3, 0, 0, "pad"
            yield f"scatter_{kernel}", "scatter_sum", *arguments
        # Only sorting takes indices that are not evenly spaced.
        picks = index(70_000, 3).view(2, -1).T
        yield (
            "scatter_sorted",
            "scatter_sum",
            t((*picks.shape, width), dtype),
            picks,
            3,
            0,
            0,
            "pad",
        )
    for dtype in (FLOAT, torch.int32):
        arguments = t((2, 8500), dtype), index(8500, 3000), 3000, 1, 0, "pad"
        yield "scatter_fixed_point", "scatter_sum", *arguments


def grouped(rows, k, n, dtype):
    """Both operators, with an index and without."""
    offsets = torch.tensor([1, 1, rows - 70, rows - 3])
    for x, picks in ((t((50, k), dtype), index(rows, 50)), (t((rows, k), dtype), None)):
        flag = picks is None
        weight = t((4, n, k) if flag else (4, k, n), dtype)
        yield "grouped_matmul", x, weight, offsets, picks, t((4, n), dtype), flag, "pad"
        yield "_grouped_outer", x, t((rows, n), dtype), offsets, picks, flag, "pad"


def portable_products():
    for tile, dtype in itertools.product(SIMT_TILES, (FLOAT, DOUBLE)):
        with forced_plan(tile):
            yield "matmul_simt", "matmul", *operands(150, 141, 131, dtype, LAYOUTS[1], bias=(141,))
    for dtype in (HALF, DOUBLE):
        with forced_plan(16, splits=20):
            yield "split_k", "matmul", *operands(17, 15, 2501, dtype, LAYOUTS[2], bias=(15,))
    for call in grouped(700, 9, 70, DOUBLE):
        yield "grouped_simt" if call[0] == "grouped_matmul" else "group_partials", *call


def layer(tokens, h, i, dtype, flag):
    up, down = (t((5, *sides[:: -1 if flag else 1]), dtype) / 16 for sides in ((h, 2 * i), (i, h)))
    routing = index(3 * tokens, 5).view(-1, 3), t((tokens, 3), FLOAT)
    biases = t((5, 2 * i), dtype), t((5, h), dtype)
    # Larger values would give pre-activations that bfloat16 rounds.
    return t((tokens, h), dtype, 2), up, down, *routing, *biases, flag, "swiglu"


def layers():
    cap_features("portable")
    for count, size in ((70, 5), (9000, 300), (9000, 600), (5000, 70_000), (270_000, 3)):
        yield (
            "sort_radix" if size > 511 else "sort_counting",
            "sort_index",
            index(count, size),
            size,
            "pad",
        )
    for dtype, width in ((HALF, 21), (FLOAT, 8)):
        call = layer(70, width, width, dtype, False)
        yield "combine", "moe", *call
        yield "activation_gradient", "_moe_backward", *backward_of(call[0], *call)
    yield "activation", "matmul", *operands(37, 14, 5, DOUBLE, LAYOUTS[0]), "geglu_tanh"


def segments():
    # The hub spans enough tiles for a whole block to join it.
    ends = torch.tensor([0, 1, 70, 70, 2900, 2990])
    for dtype, row in (
        (HALF, (2, 24)),
        (HALF, (5,)),
        (FLOAT, (132,)),
        (FLOAT, (1, 47)),
        (DOUBLE, ()),
    ):
        x, weights, gradient = t((50, *row), dtype), t((3000, *row[:1]), FLOAT), t((6, *row), dtype)
        for reduce in ("sum", "max"):
            call = x, ends, index(3000, 50), weights, reduce, "pad"
            yield "segment_join", "gather_reduce", *call
            kernel = "entry_dots" if reduce == "sum" else "entry_groups"
            yield kernel, "_gather_reduce_backward", *reduce_backward_of(gradient, *call)
        scores = t((3000, *row), dtype)
        yield "segment_softmax", "segment_softmax", scores, ends
        yield "segment_softmax", "_segment_softmax_backward", scores.flip(0), scores, ends, None
    # So many tiles are cut by a kernel of their own.
    ends, picks = torch.randint(2_300_000, (40,)).sort().values, index(2_300_000, 50)
    yield "segment_reduce", "gather_reduce", t((50,), FLOAT), ends, picks, None, "sum", "pad"


def tables():
    # A row of the second table is hot, so that whole stretches of its terms are summed apart.
    ends, ids = torch.tensor([0, 9, 70, 100, 100, 690, 690, 695, 700]), torch.randint(2, (700,))
    for dtype, widths in ((HALF, [8, 520, 16]), (FLOAT, [1, 70, 0]), (DOUBLE, [2, 4, 6])):
        rows, gradient = [5, 3, 600], t((3, sum(widths)), dtype)
        given, lists = [t(shape, dtype) for shape in zip(rows, widths, strict=True)], (ends, ids)
        yield "table_bags", "embedding_bags", given, *lists, t((700,), dtype)
        yield "table_dots", "_embedding_bags_dot", gradient, given, *lists, "sum"
        for sparse in (False, True):
            call = gradient, rows, widths, *lists, t((700,), dtype), "sum", sparse
            yield "table_sums", "_embedding_bags_backward", *call


def losses():
    target = torch.tensor([0, 4, -100, 2, 1])
    for dtype, classes in ((HALF, 20_001), (FLOAT, 2100), (DOUBLE, 5)):
        logits, weights = offset(t((5, classes), dtype), dtype == FLOAT), t((5,), FLOAT)
        yield "cross_entropy", "_cross_entropy_backward", weights, logits, target, "none", -100
        for softcap in (None, 3.0):
            head = t((5, 2), dtype), t((classes, 2), dtype) / 4, target, t((classes,), dtype)
            options = "mean", -100, 0.1, 0.5, softcap, None, 0b111
            yield "cross_entropy", "_linear_cross_entropy_gradients", *head, *options


def quantized():
    for format, (dtype, k) in itertools.product(FORMATS, ((HALF, 96), (FLOAT, 160), (DOUBLE, 32))):
        ragged = k + 3 * (format == "fp8" and dtype == FLOAT)
        yield (
            "dequantize",
            "dequantize",
            *packed(random.Random(k), format, 2, 131, ragged),
            format,
            dtype,
        )
    for gate, limit in (("swiglu_oai", 1.3), ("swiglu", 1.3)):
        call = *layer(70, 21, 21, FLOAT, False)[:-1], gate, limit
        yield "activation", "moe", *call
        yield "activation_gradient", "_moe_backward", *backward_of(call[0], *call)


def packed_products(format, n, lengths, tokens):
    """Dense products, a grouped one, and an expert layer."""

    def aligned(*shape):
        values, scales = packed(random.Random(0), format, *shape)
        return values.clone(memory_format=torch.contiguous_format), scales

    x, flags = torch.eye(lengths[-1], 1120, dtype=HALF), (False, True, "none")
    for rows in lengths:
        values, scales = aligned(n, 1120)
        yield "matmul", x[:rows], values, None, *flags, scales, format
    (up, scales), (down, down_scales) = aligned(3, 192, 1120), aligned(3, 1120, 96)
    rows = torch.tensor([0, 30, 37]), index(39, 40), t((3, 192), HALF)
    yield "grouped_matmul", x, up, *rows, True, "pad", "none", scales, format
    routing = index(2 * tokens, 3).view(-1, 2), t((tokens, 2), HALF)
    call = x[:tokens], up, down, *routing, None, None, True
    yield "moe", *call, "swiglu_oai", 1.3, scales, down_scales, format


def skinny_products():
    for format in FORMATS:
        for call in packed_products(format, 77, (3, 11, 40), 7):
            yield "sm80_decode" if call[0] == "moe" else "sm80_packed", *call
    for number, (rows, widths) in enumerate(SKINNY_COLUMNS.items()):
        for columns in widths:
            with forced_plan("skinny", columns=columns):
                yield "sm80_packed", *next(packed_products(FORMATS[number], 104, (rows - 1,), 0))


def sm90_packed():
    for format, tile in itertools.product(FORMATS, PACKED_TILES):
        with forced_plan(tile):
            for call in packed_products(format, 142, (3, 300), 70):
                yield tile if call[0] == "matmul" else "sm90_packed", *call


def sm90_stream_k():
    # No stage takes sums twice: racecheck does not see that one lane releases it for the warp.
    for format, tile in zip(FORMATS, PACKED_TILES, strict=True):
        for rows, splits in ((3, 3), (300, 2)):
            with forced_plan(tile, splits):
                yield "stream_k", *next(packed_products(format, 142, (rows,), 0))
    with forced_plan(PACKED_TILES[0], splits=2):  # a block then gives and takes
        yield "stream_k", *next(packed_products("int4", 9002, (5,), 0))


def sm80_kernels():
    for flag in (False, True):
        yield "sm80_decode", "moe", *layer(7, 136, 200, HALF, flag)
    for tile in SM80_TILES:
        with forced_plan(tile):
            for layout, bias in zip(LAYOUTS, [(296,), (216, 1)] * 2, strict=True):
                yield tile, "matmul", *operands(216, 296, 264, HALF, layout, bias)
            for call in grouped(700, 136, 72, HALF):
                yield "sm80_grouped_" + ("rows" if call[0] == "grouped_matmul" else "outer"), *call
            call = layer(300, 136, 200, HALF, True)
            yield "sm80_activation", "moe", *call
            # A bias's gradient is a product with one column, which is padded.
            call = *call[:5], None, None, *call[7:]
            yield "sm80_activation_gradient", "_moe_backward", *backward_of(call[0], *call)
    with forced_plan(SM80_TILES[2], splits=3):
        yield "split_k", "matmul", *operands(17, 57, 1288, HALF, LAYOUTS[1], bias=(57,))


def decoding_in_order():
    with mock.patch.dict(os.environ, GPUOPS_MATMUL="invariant"):
        for flag in (False, True):
            yield "sm80_decode", "moe", *layer(7, 328, 200, HALF, flag)


def sm80_padded():
    for tile in SM80_TILES:
        with forced_plan(tile):
            for layout in LAYOUTS:
                yield tile, "matmul", *operands(213, 161, 129, HALF, layout, bias=(161,))
            for call in grouped(700, 131, 67, HALF):
                yield tile, *call
            call = layer(300, 136, 200, HALF, True)
            yield "sm80_grouped_outer", "_moe_backward", *backward_of(call[0], *call)


def sm90_layers():
    for tile in (SM90_TILES[0], SM90_TILES[2], *PING_PONG_TILES):
        with forced_plan(tile):
            call = operands(413, 400, 264, HALF, LAYOUTS[1], bias=(400,))
            yield tile, "matmul", *call, "relu" if "192" in tile else "swiglu"
            call = layer(300, 136, 200, HALF, True)
            yield "sm90_activation", "moe", *call
            yield "sm90_activation_gradient", "_moe_backward", *backward_of(call[0], *call)
    for tile, (kernel, splits) in itertools.product(
        SM90_TILES, {"swapped": 1, "swapped_split_k": 2}.items()
    ):
        with forced_plan(tile, splits, 72, True):
            yield kernel, "matmul", *operands(93, 400, 264, HALF, LAYOUTS[1], bias=(400,)), "swiglu"
    # The longer one takes two chunks.
    for tokens, options in ((300, (0.1, 0.5, 3.0)), (8300, (0.0, 8.0, None))):
        target = torch.randint(301, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
        call = t((tokens, 8), HALF, 2) / 2, t((301, 8), HALF, 2) / 2, target, None, "sum", -100
        yield "sm90_head", "linear_cross_entropy", *call, *options
        yield "sm90_head", "_linear_cross_entropy_gradients", *call, *options, None, 0b11


def sm90_kernels():
    for dtype in WORDS[:3]:
        x = t((600, 15_001), dtype)
        yield "gather_pipelined", "gather", x, index(2000, 15_001), 1, 0, "pad"
    plans = {tile: (tile,) for tile in SM90_TILES}
    plans |= {"clustered": (SM90_TILES[0], 1, 80, False, (2, 2)), "split_k": (SM90_TILES[2], 2, 48)}
    plans[TALL_TILE] = TALL_TILE, 1, 88, True
    plans["swapped"] = SM90_TILES[0], 1, 104, True, (1, 2)
    for kernel, plan in plans.items():
        with forced_plan(*plan):
            yield kernel, "matmul", *operands(413, 296, 264, HALF, LAYOUTS[1], bias=(296,))
    with forced_plan(SM90_TILES[1], 1, 96, True):  # more tiles than blocks
        yield "swapped", "matmul", *operands(1100, 2400, 64, HALF, LAYOUTS[0])
    with forced_plan(SQUARE_TILE):
        yield SQUARE_TILE, "matmul", *operands(223, 161, 211, FLOAT, LAYOUTS[1])
        for layout in LAYOUTS:
            yield "copy_runs", "matmul", *operands(223, 161, 211, HALF, layout, bias=(223, 1))
            a, *rest = operands(223, 161, 211, FLOAT, layout)
            a[5, 7] = float("inf")  # so that the repair runs
            yield "split_bf16x3", "matmul", a, *rest
    yield "sm90_gemv", "matmul", *operands(3, 33, 520, HALF, LAYOUTS[1], bias=())
    for sizes in ((700, 136, 72, HALF), (700, 131, 67, FLOAT), (2300, 72, 1016, HALF)):
        for call in grouped(*sizes):
            yield "sm90_grouped_" + ("rows" if call[0] == "grouped_matmul" else "outer"), *call


def check(calls, device):
    for kernel, op, *arguments in calls():
        results, kernels = traced(getattr(torch.ops.gpuops, op), *moved(arguments, device))
        assert kernel in kernels
        reference.assert_agrees(op, arguments, [*map(dense_on_cpu, as_list(results))])


PORTABLE = [
    copies,
    gathers,
    scatters,
    portable_products,
    layers,
    segments,
    tables,
    losses,
    quantized,
]


@pytest.mark.parametrize("calls", PORTABLE, ids=lambda calls: calls.__name__)
def test_portable_kernels(calls, gpu):
    check(calls, gpu)


@pytest.mark.parametrize("rule", RULES)
def test_the_optimizers(rule, gpu):
    for dtype, widths in ((HALF, [8, 520]), (FLOAT, [1, 70])):
        check_update(rule, [(600, widths[0]), (3, widths[1])], [90, 700], dtype, gpu)


@pytest.mark.parametrize(
    "calls",
    [sm80_kernels, sm80_padded, skinny_products, decoding_in_order],
    ids=lambda calls: calls.__name__,
)
def test_the_kernels_that_ampere_adds(calls, sm80):
    check(calls, sm80)


@pytest.mark.parametrize(
    "calls",
    [sm90_kernels, sm90_layers, sm90_packed, sm90_stream_k],
    ids=lambda calls: calls.__name__,
)
def test_the_kernels_that_an_h100_adds(calls, sm90):
    check(calls, sm90)


def names_in(*folders):
    paths = (p for f in folders for p in (Path(__file__).parents[2] / "csrc" / f).rglob("*.[ch]*"))
    calls = r"(?:note_kernel\(|make_table\(|kNames\[\w*\] = |kSm90Tiles\[\] = )[^;]*;"
    found = "".join(call for path in paths for call in re.findall(calls, path.read_text()))
    return set(re.findall(r'"(\w+)"', found))


def test_no_gpu_kernel_is_left_out():
    lists = *PORTABLE, sm80_kernels, skinny_products, sm90_kernels, sm90_layers, sm90_packed
    listed = {call[0] for calls in (*lists, sm90_stream_k) for call in calls()}
    assert listed == names_in("gpu", "plan")


def test_the_random_calls_must_reach_every_kernel():
    def required(lists):
        return set(" ".join(lists).split())

    # Which of these a processor has is not up to the tests.
    optional = {"matmul_avx2", "matmul_avx512", "matmul_avx512_bf16"}
    assert required(kind[1] for kind in KINDS.values()) == names_in("cpu") - optional
    on_gpu = [*(kind[2] for kind in KINDS.values()), *SM80_KINDS.values(), *SM90_KINDS.values()]
    assert required(on_gpu) == names_in("gpu", "plan")
