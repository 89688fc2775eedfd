"""What every operator promises on a GPU: streams, graphs, memory, and how bad indices fail."""

import subprocess
import sys

import pytest
import torch
from support import reference
from support.errors import starts_for_ends
from support.samples import OPS
from support.tensors import as_list, assert_equal, small_integers
from torch.utils._pytree import tree_leaves

ops = torch.ops.gpuops


def calls(dtype=torch.bfloat16):
    def t(*shape):
        return small_integers(shape, dtype, most=2).cuda()

    def index(count, bound):
        return torch.randint(bound, (count,), device="cuda")

    def offsets():
        return index(6, 3000).sort().values

    def layer(tokens):
        # Each hidden value is one value of x, so the result is exact.
        up = torch.eye(256, dtype=dtype, device="cuda")[index(6 * 64, 256)].view(6, 64, 256)
        routing = index(2 * tokens, 7).view(-1, 2), t(tokens, 2)
        return "moe", t(tokens, 256), up, t(6, 256, 64), *routing, None, None, True, "relu"

    return {
        "moe": lambda: layer(3000),
        "decoding_moe": lambda: layer(5),
        "sort_index": lambda: ("sort_index", index(30_000, 900), 900),
        "gather_reduce": lambda: ("gather_reduce", t(500, 64), offsets(), index(3000, 500)),
        "embedding_bags": lambda: (
            *("embedding_bags", [t(500, 64), t(500, 24)]),
            *(torch.arange(30, 3001, 30, device="cuda"), index(3000, 500)),
        ),
        "linear_cross_entropy": lambda: (
            "linear_cross_entropy",
            t(9000, 16),
            t(1001, 16),
            index(9000, 1001),
            None,
            "none",
        ),
        "segment_softmax": lambda: ("segment_softmax", t(3000, 8), index(9000, 2).cumsum(0) // 2),
        "split": lambda: ("split", t(3000, 500), [1, 2, 497], 1),
        "split_equal": lambda: ("split_equal", t(5000, 16), 5000),
        "concat": lambda: ("concat", [t(4, 1 + i % 5) for i in range(1000)], 1),
        "vstack": lambda: ("vstack", [t(256, 512).T, t(256)]),
        "gather": lambda: ("gather", t(500, 512), index(3000, 500)),
        "scatter_sum": lambda: ("scatter_sum", t(3000, 64), index(3000, 50), 50),
        "sorted_scatter_sum": lambda: ("scatter_sum", t(140_000, 32), index(140_000, 50), 50),
        "narrow_scatter_sum": lambda: ("scatter_sum", t(140_000), index(140_000, 50), 50),
        "matmul": lambda: ("matmul", t(700, 256), t(256, 512), t(512)),
        "deep_matmul": lambda: ("matmul", t(63, 9001), t(9001, 65)),
        "grouped_matmul": lambda: (
            "grouped_matmul",
            t(500, 256),
            t(6, 256, 512),
            offsets(),
            index(3000, 500),
        ),
        "_grouped_outer": lambda: (
            "_grouped_outer",
            t(500, 256),
            t(3000, 128),
            offsets(),
            index(3000, 500),
        ),
    }


each_call = pytest.mark.parametrize(
    "name", [*OPS, "sorted_scatter_sum", "narrow_scatter_sum", "deep_matmul", "decoding_moe"]
)
each_route = pytest.mark.parametrize(
    ("dtype", "multiplier"),
    [(torch.bfloat16, "native"), (torch.float32, "native"), (torch.float32, "torch")],
    ids=["bfloat16", "float32", "aten"],
)


def refill(arguments, fresh):
    for old, new in zip(tree_leaves(arguments), tree_leaves(fresh), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)


def check(result, op, arguments):
    expected = getattr(reference, op)(*arguments)
    if op == "linear_cross_entropy":
        # A logarithm is not exact, so the bits to match are those of an ordinary call.
        torch.testing.assert_close(result, expected, check_device=False)
        expected = ops.linear_cross_entropy(*arguments)
    assert_equal(as_list(result), as_list(expected))


@each_call
@each_route
def test_a_graph_replays_on_new_values(name, dtype, multiplier, cuda, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    make = calls(dtype)[name]
    op, *arguments = make()
    getattr(ops, op)(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which also fails on any wait for the device
        result = getattr(ops, op)(*arguments)
    for _ in range(2):
        _, *fresh = make()
        getattr(ops, op)(*fresh)
        refill(arguments, fresh)
        graph.replay()
        check(result, op, fresh)


@each_call
def test_work_goes_to_the_current_stream(name, cuda):
    make = calls()[name]
    (op, *arguments), (_, *fresh) = make(), make()
    getattr(ops, op)(*arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        refill(arguments, fresh)
        result = getattr(ops, op)(*arguments)
    torch.cuda.synchronize()
    check(result, op, fresh)


def workspace_bytes(op, *arguments):
    torch.cuda.reset_peak_memory_stats()
    result = getattr(ops, op)(*arguments)
    spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return spare


@pytest.mark.parametrize("name", ["split", "split_equal", "concat", "vstack", "gather"])
def test_copies_allocate_only_their_results(name, cuda):
    assert workspace_bytes(*calls()[name]()) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("count", "width", "size"),
    [
        (3_000_000, 1, 5),
        (40_000, 2, 500_000),
        (200_000, 512, 10**5),
        (30_000, 64, 60_000),
        (100_000, 270, 9),
    ],
)
def test_the_workspace_of_scatter_sum(count, width, size, dtype, cuda):
    src = torch.ones(count, width, dtype=dtype, device=cuda)
    spare = workspace_bytes("scatter_sum", src, torch.randint(size, (count,), device=cuda), size)
    assert spare <= 48 * count + 8 * size + src.nbytes / 8 + 16e6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(4095, 4097, 4099), (256, 256, 131_072), (3, 3, 9_000_001), (9_000_001, 3, 3)],
    ids=str,
)
def test_the_workspace_of_matmul(sizes, dtype, cuda):
    m, n, k = sizes
    a, b = torch.ones(m, k, dtype=dtype, device=cuda), torch.ones(k, n, dtype=dtype, device=cuda)
    assert workspace_bytes("matmul", a, b) <= 2 * (a.nbytes + b.nbytes) + 64e6


@pytest.mark.parametrize(
    "sizes",
    [(30_001, 700, 6000), (700, 30_001, 6000), (9001, 700, 20_000), (701, 9001, 22_001)],
    ids=str,
)
def test_a_large_float32_product_is_made_a_slab_at_a_time(sizes, sm90, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "native")
    m, n, k = sizes
    a, b, bias = (torch.randint(-3, 4, s, device=sm90).float() for s in ((m, k), (k, n), (m, n)))
    # Their parts overflow, in the first slab and in the last.
    a[0], a[-1] = 0, 0
    a[0, 0] = a[-1, -1] = 2.0**120
    exact = a.double() @ b.double() + bias
    assert torch.equal(torch.ops.gpuops.matmul(a, b, bias), exact.float())
    assert workspace_bytes("matmul", a, b) < 0.4 * max(a.nbytes, b.nbytes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_workspace_for_narrow_rows(dtype, cuda):
    x, offsets = torch.ones(2**24, 1, dtype=dtype, device=cuda), torch.tensor([2**24], device=cuda)
    assert workspace_bytes("grouped_matmul", x, x[:8].T[None], offsets) <= 2 * x.nbytes + 64e6
    assert workspace_bytes("_grouped_outer", x, x, offsets) <= 4 * x.nbytes + 64e6
    assert workspace_bytes("matmul", x[..., None], x[..., None]) <= 4 * x.nbytes + 64e6


def test_gathered_rows_are_never_stored(cuda):
    assert workspace_bytes(*calls()["grouped_matmul"]()) < 4096


FAILING = """
import torch, torch_gpuops
ops, x = torch.ops.gpuops, torch.ones(8, 64, dtype=torch.bfloat16, device="cuda")
ints = lambda values: torch.tensor(values, device="cuda")
{call}
torch.cuda.synchronize()
"""
OUTSIDE = "index {} is out of range for a dimension of length 8"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ops.gather(x, ints([0] + [2**32] * 9999))", "gather: " + OUTSIDE.format(2**32)),
        ("ops.gather(x, ints([-1]), mode='strict')", "gather: " + OUTSIDE.format(-1)),
        ("ops.gather(x[:, :0], ints([-9]))", "gather: " + OUTSIDE.format(-9)),
        ("ops.scatter_sum(x, ints([8] * 8), 8)", "scatter_sum: " + OUTSIDE.format(8)),
        (
            "ops.scatter_sum(x[0, :1].expand(140_000), ints([9] * 140_000), 8)",
            "scatter_sum: " + OUTSIDE.format(9),
        ),
        (
            "ops.scatter_sum(x[:1].expand(140_000, 64), ints([9] * 140_000), 8)",
            "scatter_sum: " + OUTSIDE.format(9),
        ),
        (
            "ops.grouped_matmul(x, x.T[None], ints([1]), ints([0, 8]))",
            "grouped_matmul: " + OUTSIDE.format(8),
        ),
        (
            "ops.grouped_matmul(x, x.T.expand(3, 64, 8), ints([5, 4, 2**40]))",
            "grouped_matmul: offsets must rise from 0 to at most 8, the number of rows, "
            "but offset 1 is 4 after 5",
        ),
        (
            "ops.gather_reduce(x, ints([9000]), ints([8] * 9000))",
            "gather_reduce: " + OUTSIDE.format(8),
        ),
        (
            "ops.gather_reduce(x, ints([0, 2]), None, None, 'sum', 'raise', False)",
            "gather_reduce: " + starts_for_ends(8, 2),
        ),
    ],
    ids=[
        "gather",
        "strict",
        "empty_gather",
        "filter",
        "fixed_point",
        "sorted",
        "spare_row",
        "offsets",
        "bags",
        "starts",
    ],
)
def test_a_bad_index_is_printed_once_and_fails_the_stream(call, message, cuda):
    script = FAILING.format(call=call)
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert run.stdout == f"gpuops::{message}\n"
    assert "device-side assert triggered" in run.stderr
