"""What the shared tests cannot see: registration, devices, streams and reports of bad indices."""

import subprocess
import sys

import pytest
import torch
from support.errors import starts_for_ends
from support.kernels import traced
from support.samples import OPS, each_sample, ints, over_values
from support.tensors import as_list, assert_equal, moved, small_integers

ops = torch.ops.gpuops


@pytest.mark.parametrize("op", OPS)
def test_every_operator_has_a_kernel_of_its_own(musa, op):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"gpuops::{op}", "PrivateUse1")


def places_of(record):
    return {(launch.device, launch.stream) for launch in record.launches}


@pytest.fixture
def side_stream(emulator):
    """The current stream of the second device, while the first device is the current one."""
    stream = torch.musa.Stream("musa:1")
    with torch.musa.stream(stream), torch.musa.device(0):
        yield stream


@each_sample()
def test_work_goes_to_the_tensors_device_and_its_current_stream(sample, emulator, side_stream):
    values, bind = over_values(sample.arguments(device="musa:1", fill=small_integers))
    with emulator.recording() as forward:
        results = as_list(bind(sample.ours)(*values))
    with emulator.recording() as backward:
        gradients = (
            torch.autograd.grad(results, values, results, allow_unused=True) if values else []
        )

    assert forward.launches or not all(each.numel() for each in (*values, *results))
    assert places_of(forward) | places_of(backward) <= {(1, side_stream.stream_id)}
    assert forward.synchronizations == backward.synchronizations == 0
    assert torch.musa.current_device() == 0
    made = [each for each in (*results, *gradients) if each is not None]
    assert {each.device for each in made} == {torch.device("musa:1")}
    assert_equal(results, as_list(sample.reference(*sample.arguments(fill=small_integers))))


def test_the_sort_is_stable_and_stays_on_the_stream(emulator, side_stream):
    # In float32, 2^24 + 1 rounds back to 2^24, so each row's sum shows the order of its terms.
    rows, width = 100_000, 12  # narrower rows would be summed in fixed point
    terms = torch.tensor([2.0**24, 1.0, -(2.0**24), 3.0]).repeat_interleave(rows)
    terms = terms[:, None].repeat(1, width)
    index = torch.cat([torch.randperm(rows) for _ in range(4)])
    arguments = moved((terms, index, rows), "musa:1")
    with emulator.recording() as record:
        result, kernels = traced(ops.scatter_sum, *arguments)
    assert kernels >= {"sort_radix", "segment_reduce"}
    assert places_of(record) == {(1, side_stream.stream_id)}
    assert record.synchronizations == 0
    assert_equal(result, torch.full((rows, width), 3.0))


def test_many_tensors_take_several_launches_with_small_arguments(emulator):
    pieces = [small_integers((1 + i % 7, 3), torch.float32) for i in range(1000)]
    on_card = moved(pieces, "musa")
    with emulator.recording() as record:
        result = ops.concat(on_card)
    assert len(record.launches) > 1
    assert 2048 < max(launch.argument_bytes for launch in record.launches) < 3072
    assert_equal(result, torch.cat(pieces))


def test_tensors_on_two_devices_are_refused(musa):
    x = torch.ones(2, 2, device="musa:0")
    for other in ["cpu", "musa:1"][: torch.musa.device_count()]:
        with pytest.raises(RuntimeError, match=f"one device, but found musa:0 and {other}"):
            ops.matmul(x, x.to(other))


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [(torch.float16, "aten"), (torch.float32, "matmul_simt"), (torch.float64, "matmul_simt")],
    ids=str,
)
def test_auto_hands_only_half_types_to_the_vendors_library(musa, dtype, kernel, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "auto")
    x = torch.ones(8, 8, dtype=dtype).to(musa)
    assert traced(ops.matmul, x, x)[1] == {kernel}


@pytest.mark.parametrize(("card", "kernel"), [("musa:0", "aten"), ("musa:1", "matmul_simt")])
def test_auto_keeps_bfloat16_on_a_card_that_lacks_it(emulator, card, kernel, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "auto")
    x = torch.ones(8, 8, dtype=torch.bfloat16).to(card)
    assert traced(ops.matmul, x, x)[1] == {kernel}


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_bias_that_the_vendors_library_refuses(emulator, batch, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    x, bias = moved([torch.ones(*batch, 3, 3), torch.ones(1)], "musa")
    with pytest.raises(RuntimeError, match="a value for each column"):
        (torch.baddbmm if batch else torch.addmm)(bias, x, x)
    assert_equal(ops.matmul(x, x, bias).cpu(), torch.full(x.shape, 4.0))


def out_of_range(op, index, bound):
    return f"gpuops::{op}: index {index} is out of range for a dimension of length {bound}\n"


def bad_offset(op, group, end, start):
    return (
        f"gpuops::{op}: offsets must rise from 0 to at most 3, the number of rows, "
        f"but offset {group} is {end} after {start}\n"
    )


X, WEIGHT = torch.ones(3, 2), torch.ones(2, 2, 2)
BAD_CALLS = {
    "one_past": ("gather", (X, ints([0, 3])), out_of_range("gather", 3, 3)),
    "one_before": ("gather", (X, ints([-4, 0])), out_of_range("gather", -4, 3)),
    "strict": ("gather", (X, ints([0, -1]), 0, 0, "strict"), out_of_range("gather", -1, 3)),
    "strict_sum": (
        "scatter_sum",
        (X, ints([0, -1, 1]), 4, 0, 0, "strict"),
        out_of_range("scatter_sum", -1, 4),
    ),
    "strict_pick": (
        "grouped_matmul",
        (X, WEIGHT, ints([1, 2]), ints([0, -1]), None, False, "strict"),
        out_of_range("grouped_matmul", -1, 3),
    ),
    "past_32_bits": ("gather", (X, ints([2**32])), out_of_range("gather", 2**32, 3)),
    "in_many_blocks": ("gather", (X, ints([9] * 5000)), out_of_range("gather", 9, 3)),
    "empty_result": ("gather", (X[:, :0], ints([3])), out_of_range("gather", 3, 3)),
    "filtered": ("scatter_sum", (X, ints([0, 4, 1]), 4), out_of_range("scatter_sum", 4, 4)),
    "sorted": (
        "scatter_sum",
        (torch.ones(400_000), torch.arange(400_000), 399_999),
        out_of_range("scatter_sum", 399_999, 399_999),
    ),
    "picked_row": (
        "grouped_matmul",
        (X, WEIGHT, ints([1, 2]), ints([0, 7])),
        out_of_range("grouped_matmul", 7, 3),
    ),
    "falling": ("grouped_matmul", (X, WEIGHT, ints([2, 1])), bad_offset("grouped_matmul", 1, 1, 2)),
    "bag_index": (
        "gather_reduce",
        (X, ints([5000]), ints([0] * 4000 + [3] * 1000)),
        out_of_range("gather_reduce", 3, 3),
    ),
    "table_id": (
        "embedding_bags",
        ([X, X[:2]], ints([1, 3000]), ints([2] * 3000)),
        "gpuops::embedding_bags: id 2 is out of range for table 1, which has 2 rows\n",
    ),
    "summed_id": (
        "_embedding_bags_backward",
        (X[:1, :2], [3, 2], [1, 1], ints([1, 2]), ints([2, 2]), None, "sum", False),
        "gpuops::embedding_bags: id 2 is out of range for table 1, which has 2 rows\n",
    ),
    "table_ends": (
        "embedding_bags",
        ([X, X], ints([2, 1, 3, 3]), ints([0, 0, 0])),
        bad_offset("embedding_bags", 1, 1, 2),
    ),
    "target": (
        "linear_cross_entropy",
        (X, X, ints([0, 3, 3])),
        "gpuops::linear_cross_entropy: target 3 is out of range for 3 classes\n",
    ),
    "bag_ends": ("gather_reduce", (X, ints([2, 1, 3])), bad_offset("gather_reduce", 1, 1, 2)),
    "scores": (
        "segment_softmax",
        (X, ints([1, 2**40])),
        bad_offset("segment_softmax", 1, 2**40, 1),
    ),
    "bag_starts": (
        "gather_reduce",
        (X, ints([0, 2]), None, None, "sum", "raise", False),
        f"gpuops::gather_reduce: {starts_for_ends(3, 2)}\n",
    ),
    "score_starts": (
        "segment_softmax",
        (X, ints([0, 2]), False),
        f"gpuops::segment_softmax: {starts_for_ends(3, 2)}\n",
    ),
    "too_far": ("_grouped_outer", (X, X, ints([1, 4])), bad_offset("_grouped_outer", 1, 4, 1)),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_index_is_printed_once_and_fails_the_device(emulator, case, capfd):
    op, arguments, message = BAD_CALLS[case]
    for order in range(8):
        with pytest.raises(RuntimeError, match="a kernel trapped"):
            getattr(ops, op)(*moved(arguments, "musa"))
            torch.musa.synchronize()
        assert capfd.readouterr().out == message
        with pytest.raises(RuntimeError, match="a kernel trapped"):
            torch.musa.synchronize()
        emulator.reset(seed=order + 1)


def test_a_bad_index_stops_a_program(musa):
    """In a process of its own, because a real card does not recover."""
    program = """
import torch, torch_musa, torch_gpuops
result = torch_gpuops.gather(torch.ones(3).to("musa"), torch.tensor([5]).to("musa"))
print("result", result.cpu())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert out_of_range("gather", 5, 3) in done.stdout
    assert "result" not in done.stdout
