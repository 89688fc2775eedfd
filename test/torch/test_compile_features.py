"""torch.compile through the Python face, with the features that it is used with."""

from functools import partial

import numpy
import pytest
import torch
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from support import reference
from support.compiling import fresh_compiler
from support.devices import only
from support.models import EveryOperator, model_inputs
from support.samples import ints
from support.tensors import assert_equal, moved, small_integers
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torch_gpuops as gpuops


@pytest.fixture(autouse=True)
def _from_scratch():
    counters.clear()
    with fresh_compiler():
        yield


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def step(function, model, inputs):
    model.zero_grad()
    x = inputs[0].detach().requires_grad_()
    result = function(x, *inputs[1:])
    result.sum().backward()
    return [each.cpu() for each in (result, x.grad, model.weight.grad, model.bias.grad)]


def assert_trains_as_plain(function, model, device, lengths):
    plain = EveryOperator(reference)
    for inputs in map(model_inputs, lengths):
        assert_equal(step(function, model, moved(inputs, device)), step(plain, plain, inputs))


def test_the_python_face_compiles_to_one_graph_for_any_length(device):
    model, counter = EveryOperator().to(device), CompileCounterWithBackend("aot_eager")
    assert_trains_as_plain(whole(model, counter, dynamic=True), model, device, [7, 9, 13])
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_habits_of_the_python_face_break_no_graph(device, dynamic):
    def habits(x, array, on_cpu):
        return [
            *gpuops.split(x, 2),
            *gpuops.split(x, x.shape[1] // 2, 1),
            gpuops.gather(x, [[2, 0], [-1, 1]]),
            gpuops.gather(x, []),
            gpuops.gather(x, 1, 1),
            gpuops.gather(x, array),
            gpuops.gather(x, on_cpu, mode="pad"),
            gpuops.scatter_sum(x[:2], (1, 1), x.shape[0]),
        ]

    compiled = whole(habits, dynamic=dynamic)
    for shape in ((5, 4), (6, 7)):
        inputs = small_integers(shape, torch.float32).to(device), numpy.array([4, 1]), ints([-1, 3])
        assert_equal(*([each.cpu() for each in f(*inputs)] for f in (compiled, habits)))


@only("cpu", "cuda")
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_every_length_may_come_from_data(device):
    def route(ops, x, weight, keep, counts):
        index = keep.nonzero()[:, 0]
        offsets = counts.cumsum(0)
        routed = ops.grouped_matmul(x, weight, offsets, index)
        first, second = ops.split(ops.matmul(routed, weight[0]), counts.tolist())
        joined = ops.concat([second, first])
        left, right = ops.split_equal(ops.vstack([joined, ops.gather(x, index)]), 2, 1)
        return ops.scatter_sum(left * right, torch.cat([index, index]), x.shape[0])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = whole(route, counter)
    x, weight = (small_integers(shape, torch.float32, 1) for shape in ((5, 4), (2, 4, 4)))
    for keep, counts in (([1, 0, 1, 1, 1], [1, 3]), ([0, 0, 1, 0, 0], [1, 0]), ([0] * 5, [0, 0])):
        outcomes = []
        for function, ops, where in ((compiled, gpuops, device), (route, reference, "cpu")):
            leaves = [each.to(where, copy=True).requires_grad_() for each in (x, weight)]
            result = function(ops, *leaves, *moved([ints(keep), ints(counts)], where))
            outcomes.append([result, *torch.autograd.grad(result.sum(), leaves)])
        assert_equal(*outcomes)
    assert counter.frame_count == 1


@only("cpu", "cuda")
def test_compiled_autograd_captures_an_eager_forward(device):
    model, plain = EveryOperator().to(device), EveryOperator(reference)
    counter = CompileCounterWithBackend("aot_eager")
    for inputs in map(model_inputs, [7, 9, 13]):
        with compiled_autograd._enable(whole(None, counter)):
            found = step(model, model, moved(inputs, device))
        assert_equal(found, step(plain, plain, inputs))
    # Lengths are fixed in the first graph, and symbolic in the second.
    assert 1 <= counter.frame_count <= 2


@only("cpu", "cuda")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_activation_checkpointing(device, kind, compiles):
    model = EveryOperator().to(device)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.gpuops.matmul.default, torch.ops.gpuops.split.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def function(*inputs):
        return checkpoint(model, *inputs, **options)

    assert_trains_as_plain(whole(function) if compiles else function, model, device, [6])


@pytest.mark.parametrize("compiles", [False, True])
def test_inference_mode(device, compiles):
    model, plain = EveryOperator().to(device), EveryOperator(reference)
    with torch.inference_mode():
        inputs = model_inputs(6)
        result = (whole(model) if compiles else model)(*moved(inputs, device))
        assert result.is_inference() and not result.requires_grad
        assert_equal(result.cpu(), plain(*inputs))


@pytest.mark.parametrize("multiplier", ["native", "torch"])
def test_reduce_overhead_replays_forward_and_backward(cuda, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    model = EveryOperator().to(cuda)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    assert_trains_as_plain(compiled, model, cuda, [9] * 5)
    assert not counters["inductor"]["cudagraph_skips"]
    # A replay starts the kernels without running our host code.
    torch.ops.gpuops._take_kernel_names()
    assert_trains_as_plain(compiled, model, cuda, [9])
    assert torch.ops.gpuops._take_kernel_names() == []


@pytest.mark.skipif(
    not hasattr(functorch_config, "is_non_builtin_to_include"),
    reason="this torch has no such setting",
)
def test_a_memory_budget_can_count_our_products_as_expensive():
    weights = [torch.randn(256, 256, requires_grad=True) for _ in range(6)]

    def products_in_backward(multiply):
        def layers(x, weights):
            for weight in weights:
                x = multiply(x, weight).sin()
            return x

        def count(graph, _inputs):
            targets = (torch.ops.aten.mm.default, torch.ops.gpuops.matmul.default)
            counts.append(sum(node.target in targets for node in graph.graph.nodes))
            return make_boxed_func(graph)

        counts = []
        compiled = aot_function(layers, count, partition_fn=min_cut_rematerialization_partition)
        compiled(torch.randn(512, 256, requires_grad=True), weights).sum().backward()
        return counts[1]

    with functorch_config.patch(activation_memory_budget=0.5, is_non_builtin_to_include=True):
        assert products_in_backward(gpuops.matmul) == products_in_backward(torch.matmul) < 18
