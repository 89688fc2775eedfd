"""gather_reduce, scatter_reduce and segment_softmax: hard cases, order of sums, and errors."""

import time

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from support import reference
from support.errors import Transcript, endless, t
from support.kernels import instruction_sets
from support.samples import ints
from support.tensors import assert_equal, assert_near, assert_same_bits, each_float, moved

import torch_gpuops as gpuops

REDUCTIONS = ["sum", "mean", "max", "min"]
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)
INF, NAN = torch.inf, torch.nan


def with_gradient(function, values, device):
    x = torch.tensor(values, dtype=torch.float32).to(device).requires_grad_()
    result = function(x)
    result.sum().backward()
    return result.tolist(), x.grad.tolist()


@pytest.mark.parametrize(
    ("reduce", "result", "gradient"),
    [("sum", 6, [1, 1]), ("mean", 3, [0.5, 0.5]), ("max", 4, [0, 1]), ("min", 2, [1, 0])],
)
@pytest.mark.parametrize("index", [None, [0, 1, 2]], ids=["plain", "indexed"])
@pytest.mark.parametrize("spare", [100, NAN])
def test_entries_past_the_last_group_are_ignored(reduce, result, gradient, index, spare, device):
    found = with_gradient(
        lambda x: gpuops.gather_reduce(x, [2], index, reduce=reduce, padded=True),
        [2, 4, spare],
        device,
    )
    assert found == ([result], [*gradient, 0])


def test_empty_groups_give_zeros(device):
    x = torch.tensor([2.0, 4]).to(device)
    found = [gpuops.gather_reduce(x, [0, 2, 2], reduce=each).tolist() for each in REDUCTIONS]
    assert found == [[0, 6, 0], [0, 3, 0], [0, 4, 0], [0, 2, 0]]


def test_a_max_does_not_start_from_zero(device):
    x = torch.tensor([-5.0, -2, -7, -INF]).to(device)
    assert gpuops.scatter_reduce(x, [0, 1, 0, 3], 4, "max").tolist() == [-5, -2, 0, -INF]


def test_ties_share_the_gradient(device):
    found = with_gradient(lambda x: gpuops.gather_reduce(x, [3], reduce="max"), [3, 3, 1], device)
    assert found == ([3], [0.5, 0.5, 0])


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("place", [0, 1500, 2999])
def test_nan_wins_and_takes_the_gradient(reduce, place, device):
    values = [NAN if i == place else i for i in range(3000)]
    (result,), gradient = with_gradient(
        lambda x: gpuops.gather_reduce(x, [3000], reduce=reduce), values, device
    )
    assert result != result
    assert gradient == [float(i == place) for i in range(3000)]


def test_padding_does_not_count(device):
    x = torch.tensor([-3.0, -8]).to(device)
    found = [gpuops.gather_reduce(x, [3], [0, -1, 1], None, r, "pad").item() for r in REDUCTIONS]
    assert found == [-11, -5.5, -3, -8]


def test_the_weight_of_padding_is_not_used(device):
    x = torch.tensor([3.0, INF]).to(device)
    found = with_gradient(
        lambda w: gpuops.gather_reduce(x, [2], [-1, 0], w, mode="pad"), [NAN, 2], device
    )
    assert found == ([6], [0, 3])


def test_counts_and_sums_are_not_kept_in_16_bits(device):
    ones = torch.ones(70_000, dtype=torch.float16).to(device)
    assert gpuops.gather_reduce(ones, [70_000], reduce="mean").item() == 1
    assert gpuops.gather_reduce(ones[:4096], [4096]).item() == 4096
    assert gpuops.gather_reduce(ones[:65_536].bfloat16(), [65_536]).item() == 65_536


@each_float
def test_a_softmax_of_infinities(dtype, device):
    scores = torch.tensor([-INF] * 4096 + [0, 0], dtype=dtype).to(device)
    for ends in ([4096, 4098], [4098]):
        assert gpuops.segment_softmax(scores, ends).tolist() == [0] * 4096 + [0.5, 0.5]
    scores = torch.tensor([INF, 1, NAN, 1, 60_000, -60_000, NAN], dtype=dtype)
    expected = torch.tensor([NAN] * 4 + [1, 0, 0], dtype=dtype)
    assert_equal(gpuops.segment_softmax(scores.to(device), [2, 4, 6], padded=True).cpu(), expected)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 1), (torch.float32, 12), (torch.float64, 3), (torch.float16, 72)],
)
def test_a_softmax_of_groups_that_span_subwarps_and_tiles(dtype, width, device):
    lengths = torch.randint(20, (300,))
    lengths[[0, 40, 41, 42, 200]] = torch.tensor([0, 2500, 64, 700, 256])
    lengths[100:170] = 0
    ends = lengths.cumsum(0)
    # The last 300 rows are in no group.
    scores, gradient = torch.randn(2, int(ends[-1]) + 300, width).mul(3).to(dtype)
    scores[torch.rand(scores.shape) < 0.3] = -INF
    scores[ends[41] : ends[42], 0] = -INF
    result = gpuops.segment_softmax(*moved([scores, ends], device), padded=True)
    assert_near(result.cpu(), reference.segment_softmax(scores, ends))
    arguments = gradient, result.cpu(), ends, None
    found = torch.ops.gpuops._segment_softmax_backward(*moved(arguments, device))
    assert_near(found.cpu(), reference._segment_softmax_backward(*arguments))

    shuffle = torch.randperm(int(ends[-1]))
    targets = torch.repeat_interleave(lengths)[shuffle].to(device)
    result = gpuops.Graph(targets, targets, len(ends)).softmax(scores[shuffle].to(device))
    assert_near(result.cpu(), reference.segment_softmax(scores, ends)[shuffle])


@each_reduction
def test_a_hub_among_many_empty_groups(reduce, device):
    lengths = torch.zeros(30_000, dtype=torch.int64)
    lengths[[3, 17_000, 17_001, 29_000]] = torch.tensor([5, 50_000, 1, 3000])
    x, index = torch.randn(100, 3), torch.randint(100, (int(lengths.sum()),))
    result = gpuops.gather_reduce(
        *moved([x, lengths.cumsum(0), index], device), reduce=reduce
    ).cpu()
    expected = reference.gather_reduce(x, lengths[lengths > 0].cumsum(0), index, None, reduce)
    assert_near(result[lengths > 0], expected, 4)
    assert not result[lengths == 0].any()


@each_reduction
@each_float
def test_every_width_and_alignment(reduce, dtype, device):
    ends, index = ints([2, 2, 6]), torch.randint(5, (6,))
    weights = torch.randint(-2, 3, (6,)).to(dtype)
    for _ in instruction_sets(device):
        for width in [*range(1, 19), 31, 64, 100, 129, 136, 200, 256, 257]:
            x = torch.randint(-4, 5, (5, width + width % 3)).to(dtype)[:, width % 3 :]
            arguments = x, ends, index, weights, reduce
            result = gpuops.gather_reduce(*moved(arguments, device))
            assert_equal(result.cpu(), reference.gather_reduce(*arguments))


@each_reduction
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_padding_in_short_and_long_groups(reduce, dtype, device):
    lengths = torch.randint(6, (1500,))
    lengths[[200, 700, 701, 1300]] = torch.tensor([1024, 1025, 3000, 2048])
    ends = lengths.cumsum(0)
    index = torch.randint(-20, 50, (int(ends[-1]),)).clamp(min=-1)
    index[ends[700] : ends[700] + 2048] = -1
    x, weights = torch.randint(-4, 5, (50, 3)).double(), torch.randint(-2, 3, index.shape).double()
    arguments = x, ends.to(dtype), index.to(dtype), weights, reduce, "pad"
    result = gpuops.gather_reduce(*moved(arguments, device))
    assert_near(result.cpu(), reference.gather_reduce(*arguments))


def test_edges_that_are_nearly_sorted_keep_their_weights(device):
    target = torch.arange(4000) // 5
    target[[2500, 2507]] = target[[2507, 2500]]
    x, weights = torch.ones(800), torch.arange(4000.0)
    graph = gpuops.Graph(target.flip(0), target, 800).to(device)
    result = graph.aggregate(*moved([x, weights], device))
    assert_equal(result.cpu(), torch.zeros(800).index_add(0, target, weights))


def test_any_number_of_threads_gives_the_same_bits():
    x, weights = torch.randn(500, 4, 6, requires_grad=True), torch.randn(100_000, 4)
    index, ends = torch.randint(500, (100_000,)), ints([7, 30_000, 30_001, 100_000])

    def results(threads):
        torch.set_num_threads(threads)
        scores = weights.clone().requires_grad_()
        shares = gpuops.segment_softmax(scores, ends)
        found = [gpuops.gather_reduce(x, ends, index, shares, each) for each in REDUCTIONS]
        return [*found, *torch.autograd.grad(found, [x, scores], found)]

    before = torch.get_num_threads()
    try:
        for threads in (2, 3, 7):
            assert_same_bits(results(threads), results(1))
    finally:
        torch.set_num_threads(before)


def test_a_gpu_gives_the_same_bits_on_every_run(gpu):
    x, index = torch.randn(20_000, 5).to(gpu), torch.randint(4, (20_000,)).to(gpu)
    first, *rest = (gpuops.scatter_reduce(x, index, 4, "sum") for _ in range(5))
    assert_same_bits(rest, [first] * 4)


@each_reduction
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("mode", ["raise", "pad"])
def test_scatter_reduce_along_any_dimension(reduce, dim, mode, device):
    src = torch.randn(6, 6, 6, dtype=torch.float64, requires_grad=True)
    index = ints([3, 0, -1, 3, 0, 3])
    order, ends = reference.sort_index(index, 5, mode)
    expected = reference.gather_reduce(src.movedim(dim, 0), ends, order, None, reduce).movedim(
        0, dim
    )
    result = gpuops.scatter_reduce(src.to(device), index, 5, reduce, dim, mode)
    assert result.is_contiguous()
    found = [[each, *torch.autograd.grad(each, src, expected)] for each in (result.cpu(), expected)]
    assert_near(*found)


def test_input_as_users_write_it(device):
    x = torch.randn(4, 3).to(device)
    clean = gpuops.gather_reduce(x, *moved([ints([1, 3]), ints([3, 0, 2])], device))
    for ends, index in (
        ([1, 3], (3, 0, 2)),
        (numpy.array([0, 1, 3])[1:], numpy.array([3, 0, 2], numpy.uint16)),
        (ints([1, 3], torch.uint8), ints([3, 0, 2], torch.int16)),
    ):
        assert_same_bits(gpuops.gather_reduce(x, ends, index), clean)
    assert_same_bits(
        gpuops.scatter_reduce(x, [0, 1, 1, 0], torch.tensor(2), "max"),
        gpuops.scatter_reduce(x, ints([0, 1, 1, 0]), 2, "max"),
    )


def test_a_sum_keeps_no_table_for_backward():
    kept = []
    x = torch.randn(9, 50, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each), lambda each: each
    ):
        gpuops.gather_reduce(x, [3], [0, 1, 2], torch.ones(3))
    assert max(each.numel() for each in kept) == 3


@each_reduction
@pytest.mark.parametrize("mode", ["raise", "zero", "pad"])
@pytest.mark.parametrize("trains", ["table", "weights"])
def test_a_few_rows_of_a_transposed_table(reduce, mode, trains, device):
    x, weights = torch.randn(3, 50, dtype=torch.float64).T, torch.randn(6, dtype=torch.float64)
    leaf = (x if trains == "table" else weights).requires_grad_()
    index = ints([49, 0, -2, 7, 7, 3 if mode == "raise" else 50])
    arguments = x, ints([2, 2, 6]), index, weights, reduce, mode
    there = [each.to(device) if torch.is_tensor(each) else each for each in arguments]
    results = gpuops.gather_reduce(*there).cpu(), reference.gather_reduce(*arguments)
    assert_near(*([each, *torch.autograd.grad(each, leaf, results[1])] for each in results))


def test_a_strided_table_is_not_copied_whole(device):
    table = torch.arange(2.0**15 + 2**16).to(device).as_strided((2**16, 2**14), (1, 2))
    start = time.process_time()
    assert gpuops.gather_reduce(table, [2], [5, -1])[0, :2].tolist() == [2**16 + 4, 2**16 + 8]
    assert device != "cpu" or time.process_time() - start < 0.5  # a copy is 4 GB


@pytest.mark.parametrize("count", [1, 128, 129, 5000])
def test_starts_are_refused_in_every_form(count):
    x, starts = torch.ones(2 * count), torch.arange(count) * 2
    for function in (gpuops.gather_reduce, gpuops.segment_softmax):
        with pytest.raises(IndexError, match=f"last offset must be {2 * count}.*embedding_bag"):
            function(x, starts)
        with pytest.raises(IndexError):
            torch.vmap(function, (0, None))(x[None], starts)
        raw = getattr(torch.ops.gpuops, function.__name__)
        assert_same_bits(raw(x, starts), function(x, starts, padded=True))


def test_bad_arguments(refused):
    x, ends, index = t(4, 2, 3), ints([1, 2]), ints([0, 1])
    refused(gpuops.gather_reduce, t(), ends)
    refused(gpuops.gather_reduce, x.long(), ends)
    refused(gpuops.gather_reduce, x, ends[None])
    refused(gpuops.gather_reduce, x, ends.float())
    refused(gpuops.gather_reduce, x, ends, index[None])
    refused(gpuops.gather_reduce, x[:0], ends, index)
    refused(gpuops.gather_reduce, x, ends, index, t(4))
    refused(gpuops.gather_reduce, x, ends, index, t(2, 3))
    refused(gpuops.gather_reduce, x, ends, index, t(2, dtype=torch.float64))
    refused(gpuops.gather_reduce, x, ends, reduce="amax")
    refused(gpuops.gather_reduce, x, ends, mode="clip")
    refused(gpuops.gather_reduce, endless(2**31), ends)
    refused(gpuops.gather_reduce, endless(2, 2**14, 2**14), ends)
    refused(gpuops.gather_reduce, [1.0], [1])
    refused(gpuops.segment_softmax, ends, ends)
    refused(gpuops.segment_softmax, x, ints(2))
    refused(gpuops.scatter_reduce, x, index, 2, "sum")
    refused(gpuops.scatter_reduce, x, index, 2, "sum", 3)
    refused(gpuops.scatter_reduce, x, index, 2, "prod", 1)
    refused(gpuops.scatter_reduce, x.long(), index, 2, "sum", 1)
    refused(gpuops.scatter_reduce, x, index, -1, "sum", 1)
    refused(gpuops.scatter_reduce, x, index, 2**31, "sum", 1)
    refused(gpuops.scatter_reduce, x, index, numpy.int64(2**40), "sum", 1)
    refused(gpuops.scatter_reduce, x, index, 2**31 - 1, "mena", 1)
    refused(gpuops.gather_reduce, x, ends[:0])
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::gather_reduce: x must have a dimension of rows, but has shape []
RuntimeError: gpuops::gather_reduce: x must be float16, bfloat16, float32 or float64, not int64
RuntimeError: gpuops::gather_reduce: offsets must have one dimension, but has shape [1, 2]
RuntimeError: gpuops::gather_reduce: offsets must be int32 or int64, not float32
RuntimeError: gpuops::gather_reduce: index must have one dimension, but has shape [1, 2]
IndexError: gpuops::gather_reduce: dim 0 has length 0, so every index is out of range, and index has shape [2]
RuntimeError: gpuops::gather_reduce: weights must be [entries, leading dimensions of a row] = [2], but has shape [4]
RuntimeError: gpuops::gather_reduce: weights must be [entries, leading dimensions of a row] = [2, 2], but has shape [2, 3]
RuntimeError: gpuops::gather_reduce: weights must be float32 or have the dtype of x, float32, but are float64
RuntimeError: gpuops::gather_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not 'amax'
RuntimeError: gpuops::gather_reduce: mode must be 'raise', 'strict', 'zero' or 'pad', not 'clip'
RuntimeError: gpuops::gather_reduce: rows, groups and entries must each be under 2^31, but this call has 2147483648, 2 and 2147483648
RuntimeError: gpuops::gather_reduce: a row must have under 2^28 values, but x has shape [2, 16384, 16384]
TypeError: gpuops::gather_reduce: the first argument, x, must be a tensor, not list
RuntimeError: gpuops::segment_softmax: x must be float16, bfloat16, float32 or float64, not int64
RuntimeError: gpuops::segment_softmax: offsets must have one dimension, but has shape []
RuntimeError: gpuops::scatter_reduce: index must have one entry for each slice along dim 0 of shape [4, 2, 3], but has shape [2]
IndexError: gpuops::scatter_reduce: dim 3 is out of range for shape [4, 2, 3]
RuntimeError: gpuops::scatter_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not 'prod'
RuntimeError: gpuops::scatter_reduce: src must be float16, bfloat16, float32 or float64, not int64
RuntimeError: gpuops::scatter_reduce: size must be 0 or more and under 2^31, not -1
RuntimeError: gpuops::scatter_reduce: size must be 0 or more and under 2^31, not 2147483648
RuntimeError: gpuops::scatter_reduce: size must be 0 or more and under 2^31, not 1099511627776
RuntimeError: gpuops::scatter_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not 'mena'
IndexError: gpuops::gather_reduce: the last offset must be 4, the number of entries, but there is none. Offsets are where groups end, and not where they start as in embedding_bag. If the rest is padding, pass padded=True""",
    )


def test_bad_offsets_and_indices():
    refused, x = Transcript([]), t(4, 3)
    for ends in ([-1, 2], [3, 2], [2, 5], [2**32]):
        refused(gpuops.gather_reduce, x, ends)
    refused(gpuops.gather_reduce, x[:, :0], [5])
    refused(gpuops.gather_reduce, x, [2], [0, 4])
    refused(gpuops.gather_reduce, x, [2], [0, -1], mode="strict")
    refused(gpuops.gather_reduce, torch.tensor([1.0, 3, 9, 27]), [0, 2])
    refused(gpuops.gather_reduce, x, [0, 2], [0, 1, 1])
    refused(gpuops.segment_softmax, x, [0, 2])
    refused(gpuops.segment_softmax, x, [2, 1])
    refused(gpuops.scatter_reduce, x, [0, 1, 2, 3], 3, "max")
    assert_expected_inline(
        str(refused),
        """\
IndexError: gpuops::gather_reduce: offsets must rise from 0 to at most 4, the number of rows, but offset 0 is -1 after 0
IndexError: gpuops::gather_reduce: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 2 after 3
IndexError: gpuops::gather_reduce: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 5 after 2
IndexError: gpuops::gather_reduce: offsets must rise from 0 to at most 4, the number of rows, but offset 0 is 4294967296 after 0
IndexError: gpuops::gather_reduce: offsets must rise from 0 to at most 4, the number of rows, but offset 0 is 5 after 0
IndexError: gpuops::gather_reduce: index 4 is out of range for a dimension of length 4
IndexError: gpuops::gather_reduce: index -1 is out of range for a dimension of length 4
IndexError: gpuops::gather_reduce: the last offset must be 4, the number of entries, but is 2. Offsets are where groups end, and not where they start as in embedding_bag. If the rest is padding, pass padded=True
IndexError: gpuops::gather_reduce: the last offset must be 3, the number of entries, but is 2. Offsets are where groups end, and not where they start as in embedding_bag. If the rest is padding, pass padded=True
IndexError: gpuops::segment_softmax: the last offset must be 4, the number of entries, but is 2. Offsets are where groups end, and not where they start as in embedding_bag. If the rest is padding, pass padded=True
IndexError: gpuops::segment_softmax: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 1 after 2
IndexError: gpuops::sort_index: index 3 is out of range for a dimension of length 3""",
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("place", [127, 128, 200, 255, 256, 399])
@pytest.mark.parametrize("change", [-2, 1000, 2**30])
def test_a_bad_offset_is_found_among_many(dtype, place, change):
    ends = torch.arange(1, 401, dtype=dtype)
    ends[place:] += change
    with pytest.raises(IndexError, match=f"offset {place} is {ends[place]} after {place}$"):
        gpuops.gather_reduce(torch.ones(400), ends)
