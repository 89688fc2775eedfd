"""Threads, forks, exhausted memory and long runs."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support.devices import only
from support.processes import run_python
from support.tensors import assert_equal, small_integers

ops = torch.ops.gpuops


def every_operator(x, weight, index, offsets):
    top, bottom = ops.split(x, [1, -1])
    left, right = ops.split_equal(ops.vstack([bottom, top]), 2, 1)
    rows = ops.matmul(ops.gather(ops.concat([right, left], 1), index), weight[0])
    return ops.scatter_sum(ops.grouped_matmul(rows, weight, offsets, index), index, len(x))


def inputs(device, rows=300, width=64, dtype=torch.float32):
    x, weight = (small_integers(shape, dtype, 1) for shape in ((rows, width), (2, width, width)))
    index, offsets = torch.randint(rows, (rows,)), torch.tensor([rows // 3, rows])
    return [each.to(device) for each in (x, weight, index, offsets)]


def step(x, weight, *rest):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    result = every_operator(*leaves, *rest)
    return [result.detach(), *torch.autograd.grad(result.sum(), leaves)]


@only("cpu", "cuda")
def test_eight_threads_each_on_its_own_stream(device):
    dtypes = [torch.float32, torch.bfloat16]
    work = [inputs(device, 200 + 100 * i, dtype=dtypes[i % 2]) for i in range(8)]
    expected = [[each.cpu() for each in step(*arguments)] for arguments in work]

    def repeat(arguments, wanted):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            for results in [step(*arguments) for _ in range(20)]:
                assert_equal([each.cpu() for each in results], wanted)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(repeat, work, expected))


def call_with_first(batch):
    return every_operator(*batch[0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_forked_data_loader_worker():
    work = [inputs("cpu", 2000) for _ in range(3)]
    expected = [every_operator(*arguments) for arguments in work]  # starts the parent's threads
    loader = torch.utils.data.DataLoader(
        work, num_workers=1, collate_fn=call_with_first, multiprocessing_context="fork", timeout=60
    )
    assert_equal(list(loader), expected)


@only("cpu", "cuda")
def test_the_next_call_works_after_running_out_of_memory(device):
    arguments = inputs(device)
    expected = step(*arguments)
    one, zero = torch.ones(1, 1, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    tall, wide = one.expand(2**24, 1), one.expand(1, 2**24)
    for exhaust in (
        lambda: ops.split(one.expand(2**24, 2**24), [1, -1]),
        lambda: ops.concat([one.expand(2**24, 2**24)]),
        lambda: ops.gather(wide, zero.expand(2**24)),
        lambda: ops.scatter_sum(wide, zero, 2**24),
        lambda: ops.matmul(tall, wide),
        lambda: ops.grouped_matmul(tall, wide[None], zero),
    ):
        with pytest.raises(RuntimeError, match="memory"):
            exhaust()
        assert_equal(step(*arguments), expected)


def resident_bytes():
    gc.collect()
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@only("cpu", "cuda")
def test_memory_does_not_grow_over_100_000_calls(device):
    arguments = inputs(device, rows=4, width=2)
    device_bytes = torch.cuda.memory_allocated if device == "cuda" else lambda: 0

    def repeat(steps):
        # Autograd's own thread may still hold the last gradients when they are counted.
        with torch.autograd.set_multithreading_enabled(False):
            for _ in range(steps):
                step(*arguments)

    repeat(500)
    resident, on_device = resident_bytes(), device_bytes()
    repeat(100_000 // 8)
    # The smallest leak, of one allocation in one operator, would be 400 KB.
    assert resident_bytes() - resident < 300e3
    assert device_bytes() == on_device


COUNT_THREADS = """
import os, torch, torch_gpuops
x = torch.empty(1 << 24)
for count in (1, 3):
    torch.set_num_threads(count)
    before = len(os.listdir("/proc/self/task"))
    torch_gpuops.concat([x, x])
    print(len(os.listdir("/proc/self/task")) - before)
"""


def test_the_kernels_start_as_many_threads_as_torch_is_set_to():
    assert run_python("-c", COUNT_THREADS).split() == ["0", "2"]
