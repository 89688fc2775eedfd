"""torch.compile: no breaks, no recompiling for new sizes, and the values of eager mode."""

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.samples import each_sample, ints, last, over_values
from support.tensors import as_list, assert_equal, moved, small_integers
from torch._dynamo.testing import CompileCounterWithBackend

ops = torch.ops.gpuops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    with fresh_compiler():
        yield


def values_and_gradients(function, inputs):
    results = as_list(function(*inputs))
    leaves = [each for each in inputs if each.requires_grad]
    loss = sum((result * result).sum() for result in results)
    gradients = torch.autograd.grad(loss, leaves) if leaves else []
    return [each.cpu() for each in (*results, *gradients)]


def leaf(device, *shape):
    return small_integers(shape, torch.float32).to(device).requires_grad_()


@each_sample()
def test_samples_compile_whole(sample, device):
    values, bind = over_values(sample.arguments(device=device, fill=small_integers))
    counter = CompileCounterWithBackend("aot_eager")
    arguments = bind(lambda *arguments: arguments)
    op = sample.ours
    compiled = torch.compile(lambda *a: op(*a), backend=counter, fullgraph=True, dynamic=True)
    assert_equal(
        values_and_gradients(lambda *v: compiled(*arguments(*v)), values),
        values_and_gradients(bind(op), values),
    )
    # Dynamo starts again once it finds that a float must be a constant.
    assert 1 <= counter.frame_count <= 1 + any(type(each) is float for each in arguments(*values))


def every_operator(x, weights, index, offsets):
    head, rest = ops.split(x, [x.shape[0] // 2, -1])
    left, right = ops.split_equal(ops.vstack([rest, x[0], head]), 2, 1)
    rows = ops.gather(ops.concat([right, left], 1), index)
    mixed = ops.matmul(rows, weights[0], weights[1, 0], False, True)
    routed = ops.grouped_matmul(mixed, weights, offsets, index, weights[:, 0])
    return ops.scatter_sum(routed, index, x.shape[0] + 1)


def assert_one_graph_for_every_length(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(every_operator, backend=counter, fullgraph=True, dynamic=True)
    for length in (7, 9, 13):
        inputs = [leaf(device, length, 4), leaf(device, 3, 4, 4)]
        inputs += moved([torch.randint(length, (length + 3,)), ints([2, 4, length])], device)
        torch.testing.assert_close(
            values_and_gradients(compiled, inputs), values_and_gradients(every_operator, inputs)
        )
    assert counter.frame_count == 1


def test_new_lengths_reuse_one_graph(device):
    assert_one_graph_for_every_length(device, "aot_eager")


@only("cpu", "cuda")
def test_inductor_reuses_one_graph(device):
    assert_one_graph_for_every_length(device, "inductor")


@pytest.mark.parametrize("layout", [torch.clone, last])
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_sizes_may_come_from_data(device, layout):
    def split_twice(x, rows, columns):
        first, second = ops.split(x, rows.tolist(), 0)
        return [*ops.split(first, columns.tolist(), 1), second]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(split_twice, backend=counter, fullgraph=True)
    x = layout(small_integers((5, 6, 2, 3), torch.float32)).to(device).requires_grad_()
    for rows, columns in (([2, 3], [4, 2]), ([1, 4], [0, 6]), ([0, 5], [5, 1])):
        inputs = [x, ints(rows), ints(columns)]
        assert_equal(
            values_and_gradients(compiled, inputs), values_and_gradients(split_twice, inputs)
        )
    assert counter.frame_count == 1
    for rows in ([6, -1], [2, 2]):
        with pytest.raises(RuntimeError):
            compiled(x, ints(rows), ints([3, 3]))
