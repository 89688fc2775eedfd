"""Measures a case. Rivals take turns, because the speed of a machine drifts."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import machine
from .case import Case, Function

OURS = "ours"
# Sets of inputs rotate until this many bytes have passed, which no cache holds.
_ROTATED_BYTES, _MAX_SETS = 256e6, 16
_TURN_MICROSECONDS = {"cuda": 3e3, "cpu": 15e3}
_MAX_CALLS_PER_TURN = 200
_TURNS = 7
# Large products make a card throttle by fits and starts, which takes more turns to even out.
_UNSTEADY_TURNS, _THROTTLING_PRODUCTS = 25, 1e10
# A long step evens that out by itself. A short one is bound by the host, whose speed varies most.
_MODEL_MICROSECONDS, _MIN_TURNS, _MAX_TURNS = (
    {"cuda": 1.5e6, "cpu": 8e6},
    {"cuda": 3, "cpu": 11},
    100,
)
# A peer that starts this many times slower than the best eager one is left out.
_HOPELESS = 4

Turn = Callable[[], float]


@dataclass
class Result:
    """Times are in microseconds, by rival."""

    name: str
    kernels: list[str]
    calls: dict[str, float]
    graphs: dict[str, float]
    floor: float
    products: int
    extra_bytes: dict[str, int]
    kept_bytes: dict[str, int]
    group: str
    is_handed_over: bool

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


class Timer:
    def __init__(self, device: str, compiled: bool) -> None:
        self.device, self.compiled = device, compiled
        self.wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        source = torch.rand(1 << (28 if device == "cuda" else 25), device=device)
        target = source.clone()
        times = [self._call(target.copy_, [(source,)], 2) for _ in range(_TURNS)]
        self.bytes_per_us = 2 * source.nbytes / statistics.median(times)

    def measure(self, name: str, case: Case) -> Result:
        if case.multiplier:
            os.environ["GPUOPS_MATMUL"] = case.multiplier
        sets = rotating_inputs(case)
        torch.ops.gpuops._take_kernel_names()
        result = case.ours(*sets[0])
        kernels = torch.ops.gpuops._take_kernel_names()
        case.check(result, sets[0])
        del result

        rivals = self._rivals(case)
        first = {
            key: min(self._call(run, sets, 1) for _ in range(3)) for key, run in rivals.items()
        }
        repeats = {key: self._repeats(time, len(sets)) for key, time in first.items()}
        turns = _UNSTEADY_TURNS if case.products > _THROTTLING_PRODUCTS else _TURNS
        if case.is_model:
            turns = int(_MODEL_MICROSECONDS[self.device] / sum(first.values()))
            turns = max(min(turns, _MAX_TURNS), _MIN_TURNS[self.device])
        graphs = {}
        if self.device == "cuda" and not case.is_model:
            torch.cuda.empty_cache()  # a capture cannot free the pools of earlier graphs
            pool = torch.cuda.graph_pool_handle()
            captured = {
                key: capture(run, sets, repeats[key], pool)
                for key, run in rivals.items()
                if key not in case.without_graph
            }
            graphs = medians(turns, captured)
        best = min(first[key] for key in case.peers)
        calls = medians(
            turns,
            {
                key: lambda run=run, key=key: self._call(run, sets, repeats[key])  # type: ignore[misc]
                for key, run in rivals.items()
                if key in (OURS, "compiled") or case.is_model or first[key] < _HOPELESS * best
            },
        )
        compares = case.is_model or case.compares_memory
        memory = {
            key: machine.peak_bytes(partial(rivals[key], *sets[0]), self.device)[not compares]
            for key in (calls if compares else [OURS])
        }
        return Result(
            name,
            kernels,
            calls,
            graphs,
            case.moved_bytes / self.bytes_per_us,
            case.products,
            memory,
            {
                key: kept_bytes(run, sets[0])
                for key, run in rivals.items()
                if case.compile_step and key in (OURS, "composed")
            },
            case.group,
            is_handed_over="aten" in kernels and not case.is_model,
        )

    def _rivals(self, case: Case) -> dict[str, Function]:
        rivals = {OURS: case.ours} | case.peers
        if self.compiled and case.compiles:
            torch._dynamo.reset()
            if case.compile_model:
                rivals[f"{OURS} compiled"], rivals["compiled"] = case.compile_model()
            elif case.compile_step:
                rivals["compiled"] = case.compile_step()
            else:
                plain = case.to_compile or next(iter(case.peers.values()))
                rivals["compiled"] = torch.compile(plain, dynamic=False)
        return rivals

    def _repeats(self, microseconds: float, sets: int) -> int:
        wanted = min(_TURN_MICROSECONDS[self.device] / microseconds, _MAX_CALLS_PER_TURN)
        return math.ceil(wanted / sets) * sets

    def _call(self, function: Function, sets: list[Any], repeats: int) -> float:
        """Wall time per call, host included."""
        inputs = list(itertools.islice(itertools.cycle(sets), repeats))
        if self.device == "cpu" and repeats > 1:
            function(*inputs[-1])  # wakes this rival's threads
        self.wait()
        start = time.perf_counter()
        for each in inputs:
            function(*each)
        self.wait()
        return (time.perf_counter() - start) * 1e6 / repeats


def kept_bytes(step: Function, inputs: tuple[Any, ...]) -> int:
    """What forward saves for backward, beside its inputs."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(*inputs)
    given = {each.untyped_storage().data_ptr() for each in inputs if isinstance(each, Tensor)}
    return sum(size for address, size in sizes.items() if address not in given)


def rotating_inputs(case: Case) -> list[Any]:
    count = 1 if case.is_model else min(math.ceil(_ROTATED_BYTES / case.moved_bytes), _MAX_SETS)
    return [case.make_inputs() for _ in range(count)]


def capture(function: Function, sets: list[Any], repeats: int, pool: Any) -> Turn:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    for each in itertools.islice(itertools.cycle(sets), repeats):
        function(*each)
    graph.capture_end()

    def turn() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / repeats

    return turn


def medians(count: int, turns: dict[str, Turn]) -> dict[str, float]:
    times: dict[str, list[float]] = {key: [] for key in turns}
    for number in range(count):
        for key in list(turns)[:: -1 if number % 2 else 1]:
            times[key].append(turns[key]())
    return {key: statistics.median(each) for key, each in times.items()}
