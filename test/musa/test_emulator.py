"""The emulator catches what it claims to catch."""

import ctypes
import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch

from .compiling import run
from .installation import ROOT

THREADS = 64


@functools.cache
def faulty_kernels():
    sdk, source = Path(os.environ["MUSA_HOME"]), Path(__file__).with_name("faulty_kernels.mu")
    with tempfile.TemporaryDirectory() as folder:
        compiled, library = f"{folder}/kernels.o", f"{folder}/kernels.so"
        flags = ["-std=c++17", "-O2", "-fPIC", "-fvisibility-inlines-hidden", f"-I{ROOT}/csrc"]
        run([sdk / "bin" / "mcc", *flags, "-c", source, "-o", compiled])
        run(["c++", "-shared", compiled, f"-L{sdk}/lib", "-lmusart", "-o", library])
        start_kernel = ctypes.CDLL(library).start_kernel
    start_kernel.restype = ctypes.c_char_p
    return start_kernel


def start(name, value, length=THREADS):
    data = torch.arange(length, dtype=torch.int32).to("musa")
    if error := faulty_kernels()(name.encode(), ctypes.c_void_p(data.data_ptr()), value):
        raise RuntimeError(error.decode())
    return data


def test_a_barrier_orders_threads(emulator):
    for _ in range(20):
        assert start("reverse", True).tolist() == list(reversed(range(THREADS)))
        assert start("broadcast", True).tolist() == [0] * THREADS


def test_a_missing_barrier_reads_poison(emulator):
    start("reverse", True)  # leaves the right values in shared memory
    assert start("reverse", False).tolist().count(-1) == THREADS // 2


def test_the_order_of_threads_varies_and_can_be_repeated(emulator):
    def outcomes():
        emulator.reset(seed=1)
        return [start("broadcast", False).tolist().count(-1) for _ in range(40)]

    first = outcomes()
    assert {0, THREADS - 1} < set(first)
    assert outcomes() == first


@pytest.mark.parametrize(
    ("name", "allowed", "refused", "message"),
    [
        ("shared", 28672, 28676, "28676 bytes of shared memory"),
        ("arguments", 3064, 3072, "3072 bytes of arguments"),
        ("threads", 1024, 1025, "a block of 1025 threads"),
        ("blocks", 1, 0, "a grid of 0 blocks"),
        ("stream_of", 0, 1, "another device's stream"),
        ("leave_early", THREADS, THREADS - 1, "only 63 of 64 threads reached the barrier"),
        ("write_at_byte", 4, 2, "misaligned address"),
    ],
)
def test_a_broken_rule_fails_the_launch(emulator, name, allowed, refused, message):
    with pytest.raises(RuntimeError, match=message):
        start(name, refused)
    start(name, allowed)


@pytest.mark.parametrize(("length", "at"), [(8, 8), (8, -1), (5, 5), (1024, 1024)])
def test_every_write_just_outside_a_tensor_is_caught(emulator, length, at):
    for seed in range(20):
        emulator.reset(seed)
        with pytest.raises(
            RuntimeError, match=f"at byte {4 * at} of an allocation of {4 * length}"
        ):
            start("write_at", at, length).cpu()
            emulator.check()
    emulator.reset()


@pytest.mark.parametrize("at", [8, -1])
def test_a_read_just_outside_a_tensor_is_soon_caught(emulator, at):
    with pytest.raises(RuntimeError, match=f"illegal access at byte {4 * at} of an allocation"):
        for _ in range(20):
            start("read_at", at, 8)


def test_new_memory_is_poisoned(emulator):
    for _ in range(2):
        memory = torch.empty(100, device="musa")
        assert memory.cpu().isnan().all()
        memory.zero_()
        del memory


def test_only_aten_falls_back_to_the_cpu(emulator):
    # It stays defined, because torch 2.11 cannot compile once an operator has been removed.
    torch.library.define("only_on_cpu::twice", "(Tensor x) -> Tensor")
    torch.library.impl("only_on_cpu::twice", "cpu", lambda x: 2 * x)
    x = torch.ones(2, device="musa")
    assert (2 * x).tolist() == [2, 2]
    # torch 2.9 has no fallback for this device's autograd.
    with torch.inference_mode(), pytest.raises(NotImplementedError, match="only ATen may use"):
        torch.ops.only_on_cpu.twice(x)


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.tolist])
def test_reading_a_value_counts_as_a_synchronization(emulator, read):
    x = torch.ones(1, device="musa")
    with emulator.recording() as record:
        read(x + 1)
    assert record.synchronizations == 1
