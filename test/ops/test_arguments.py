"""The Python functions take arguments as users write them: eager, compiled, exported and traced."""

import numpy
import pytest
import torch
from support import reference
from support.compiling import fresh_compiler
from support.samples import ints
from support.tensors import assert_equal, name_of, small_integers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import torch_gpuops as gpuops

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    with fresh_compiler():
        yield


def rows(count, width=6):
    return small_integers((count, width), torch.float32)


def with_every_index(ops, x, weight, index, offsets):
    found = ops.gather(x, index), ops.scatter_sum(x[:3], index, 5)
    return [*found, ops.grouped_matmul(x, weight, offsets, index)]


@pytest.mark.parametrize("form", ["tensor", "array", "list"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_ids_and_offsets_of_any_integer_type(dtype, form, device):
    x, weight, clean = rows(4), rows(12).view(2, 6, 6), [ints([3, 0, 3]), ints([1, 3])]
    write = {"tensor": torch.clone, "array": torch.Tensor.numpy, "list": torch.Tensor.tolist}[form]
    written = [write(each.to(dtype)) for each in clean]
    found = with_every_index(gpuops, x.to(device), weight.to(device), *written)
    assert_equal([each.cpu() for each in found], with_every_index(reference, x, weight, *clean))


@pytest.mark.parametrize(
    "index",
    [
        *(numpy.array([3, 0], dtype) for dtype in (">i8", ">u2", numpy.ulonglong, numpy.longlong)),
        [numpy.uint64(3), numpy.uint64(0)],
        (numpy.ulonglong(3), 0),
        [numpy.uint32(3), numpy.int8(0)],
        [numpy.uint16(3), numpy.uint16(0)],
        [numpy.array([3, 0], ">u8")],
        range(3, -1, -3),
    ],
    ids=repr,
)
def test_every_form_of_numpys_ids(index):
    x = torch.arange(4.0)
    assert gpuops.gather(x, index).flatten().tolist() == [3, 0]
    assert gpuops.gather(x, numpy.ulonglong(3)).item() == 3


def test_a_gpu_refuses_a_size_before_it_allocates(gpu):
    x, index = torch.ones(1).to(gpu), ints([0]).to(gpu)
    for call in (
        lambda: gpuops.sort_index(index, 2**40),
        lambda: gpuops.scatter_sum(x, index, 2**40),
    ):
        with pytest.raises(RuntimeError, match=r"gpuops::\w+: a GPU .* under 2\^31"):
            call()


def test_the_largest_uint64_does_not_count_from_the_end():
    index = numpy.array([2**64 - 1], dtype=numpy.uint64)
    for form in (index, list(index)):
        assert gpuops.gather(torch.ones(3), form, mode="zero").tolist() == [0]
    with pytest.raises(IndexError, match="gpuops::gather"):
        gpuops.gather(torch.ones(3), index)


@pytest.mark.parametrize("form", [list, numpy.array])
def test_an_index_follows_its_tensor_whatever_the_default_device(form):
    x, weight, index, offsets = rows(4), rows(12).view(2, 6, 6), [3, 0, 3], [1, 3]
    with torch.device("meta"):
        found = with_every_index(gpuops, x, weight, form(index), form(offsets))
        on_meta = gpuops.gather(torch.empty(4), form(index))
    assert_equal(found, with_every_index(reference, x, weight, ints(index), ints(offsets)))
    assert on_meta.is_meta


class UsesLengths(torch.nn.Module):
    def forward(self, x):
        last = x.shape[0] - 1
        return gpuops.gather(x, last), gpuops.gather(x, [[0, last], [last - 1, -1]])


def assert_takes_any_length(function):
    for x in map(rows, (5, 7, 9)):
        assert_equal(function(x), (x[-1], x[ints([[0, -1], [-2, -1]])]))


def test_symbolic_indices_compile_to_one_graph():
    counter = CompileCounterWithBackend("aot_eager")
    assert_takes_any_length(
        torch.compile(UsesLengths(), backend=counter, fullgraph=True, dynamic=True)
    )
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_symbolic_indices_export(strict):
    shapes = ({0: Dim.DYNAMIC},)
    program = torch.export.export(UsesLengths(), (rows(4),), dynamic_shapes=shapes, strict=strict)
    assert_takes_any_length(program.module())


@pytest.mark.parametrize("whole", [False, True])
def test_a_size_in_a_tensor_compiles(whole, device):
    def sums(src, index):
        return gpuops.scatter_sum(src, index, index.max() + 1)

    with torch._dynamo.config.patch(capture_scalar_outputs=whole):
        compiled = torch.compile(sums, backend="aot_eager", fullgraph=whole)
        for index in (ints([0, 3, 3]), ints([6, 1, 0])):
            src = rows(3)
            expected = reference.scatter_sum(src, index, int(index.max()) + 1)
            for function in (sums, compiled):
                assert_equal(function(src.to(device), index.to(device)).cpu(), expected)


def test_split_takes_its_sizes_in_a_tensor():
    x = rows(5)
    assert_equal(gpuops.split(x, torch.tensor(2)), x.split(2))
    assert_equal(gpuops.split(x, ints([1, 4])), x.split([1, 4]))


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
class TestTracing:
    def test_the_size_of_a_scatter_follows_the_input(self):
        def sums(x, src, index):
            return gpuops.scatter_sum(src, index, x.size(0))

        traced, src = torch.jit.trace(sums, (rows(4), rows(2), ints([0, 3]))), rows(3)
        index = ints([6, 0, 6])
        assert_equal(traced(rows(7), src, index), reference.scatter_sum(src, index, 7))

    def test_indices_follow_the_input(self):
        assert_takes_any_length(torch.jit.trace(UsesLengths(), rows(4)))

    @pytest.mark.parametrize(
        ("sizes", "width"),
        [(lambda x: 3, 5), (lambda x: x.size(1) // 2, 10), (lambda x: [1, x.size(1) - 1], 9)],
        ids=["constant", "half", "list"],
    )
    def test_split_is_traced_as_torch_split_is(self, sizes, width):
        traced, x = torch.jit.trace(lambda x: gpuops.split(x, sizes(x), 1), rows(2)), rows(3, width)
        assert_equal(traced(x), x.split(sizes(x), 1))
