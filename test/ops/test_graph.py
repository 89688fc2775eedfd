"""Graph, against a stored row for each edge."""

import copy
import io
import pickle

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from support import reference
from support.compiling import fresh_compiler
from support.devices import opcheck_tests
from support.errors import Transcript, t
from support.kernels import traced
from support.memory import allocations
from support.tensors import assert_near, assert_same_bits, each_float, moved
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend

import torch_gpuops as gpuops

SIZE = 7, 5


class PlainGraph:
    def __init__(self, source, target, size):
        self.source, self.target = source, target
        self.order, self.ends = reference.sort_index(target, size[1])

    def aggregate(self, x, weights=None, reduce="sum"):
        weights = None if weights is None else weights[self.order]
        return reference.gather_reduce(x, self.ends, self.source[self.order], weights, reduce)

    def reduce(self, rows, reduce="sum"):
        return reference.gather_reduce(rows, self.ends, self.order, None, reduce)

    def dot(self, at_sources, at_targets):
        return (at_sources[self.source] * at_targets[self.target]).sum(-1)

    def at_source(self, x):
        return x[self.source]

    def at_target(self, x):
        return x[self.target]

    def softmax(self, scores):
        return reference.segment_softmax(scores[self.order], self.ends)[self.order.argsort()]


def edges(count=30, size=SIZE):
    """The last target has none."""
    return torch.randint(size[0], (count,)), torch.randint(size[1] - 1, (count,)), size


def attention(graph, x, keys, reduce="sum"):
    scores = graph.at_source(x).sum(-1) * graph.at_target(keys)
    neighbours = graph.aggregate(x, None, reduce)
    shares = graph.softmax(scores + graph.dot(x, neighbours).sin())
    return graph.aggregate(x, shares, reduce) + neighbours * graph.reduce(scores, reduce)[..., None]


def features(size=SIZE):
    shapes = (size[0], 2, 3), (size[1], 2)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def with_gradients(function, graph, inputs, *rest, device="cpu"):
    result = function(graph, *(each.to(device) for each in inputs), *rest).cpu()
    return [result, *torch.autograd.grad(result, inputs, result.detach())]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("count", [0, 30, 5000])
def test_values_and_gradients(reduce, count, device):
    lists, inputs = edges(count), features()
    graph = gpuops.Graph(*moved(lists, device))
    found, kernels = traced(with_gradients, attention, graph, inputs, reduce, device=device)
    assert_near(found, with_gradients(attention, PlainGraph(*lists), inputs, reduce), 100)
    assert not any("sort" in name or "scatter" in name for name in kernels)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_higher_derivatives_and_vmap(reduce):
    lists, (x, keys) = edges(), features()

    def transformed(graph):
        def loss(x, keys):
            return attention(graph, x, keys, reduce).square().sum()

        (first,) = torch.autograd.grad(loss(x, keys), x, create_graph=True)
        return [
            *torch.autograd.grad(first.square().sum(), [x, keys]),
            func.hessian(loss, 1)(x, keys),
            torch.vmap(func.grad(loss), (0, None))(torch.stack([x, -x]), keys),
        ]

    assert_near(transformed(gpuops.Graph(*lists)), transformed(PlainGraph(*lists)), 1000)


@each_float
@pytest.mark.parametrize("row", [(1,), (47,), (3, 16), (2, 2, 5), (0,), (0, 4)], ids=str)
def test_dots_of_any_layout(row, dtype, device):
    lists = edges(300)
    tables = [torch.randn(*row[::-1], count).to(dtype).requires_grad_() for count in SIZE]

    def dots(graph, *tables):
        return graph.dot(*(each.permute(*range(each.dim())[::-1]) for each in tables))

    def in_float64(graph, *tables):
        return dots(graph, *(each.double() for each in tables)).to(dtype)

    found = with_gradients(dots, gpuops.Graph(*moved(lists, device)), tables, device=device)
    assert_near(found, with_gradients(in_float64, PlainGraph(*lists), tables), 8)


def test_no_order_of_a_dots_gradient_stores_a_row_for_each_edge():
    graph = gpuops.Graph(*edges(1000))
    tables = [torch.randn(count, 64, requires_grad=True) for count in SIZE]
    with allocations() as made:
        first = torch.autograd.grad(graph.dot(*tables).square().sum(), tables, create_graph=True)
        sum(each.square().sum() for each in first).backward()
    assert max(each.bytes for each in made) == 4 * 1000


def test_opcheck_of_the_private_operators(device):
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op, types, arguments=(), options=None):
            if "gpuops._" in str(op):
                calls.append((op, arguments))
            return op(*arguments, **(options or {}))

    graph = gpuops.Graph(*moved(edges(), device))
    with Recorder():
        attention(graph, *(each.to(device) for each in features()), "max")
    assert len({op for op, _ in calls}) == 4
    for op, arguments in calls:
        leaves = [
            each.detach().requires_grad_() if getattr(each, "requires_grad", False) else each
            for each in arguments
        ]
        torch.library.opcheck(op, tuple(leaves), test_utils=opcheck_tests(device))


def test_edges_as_users_write_them(device):
    source, target, _ = edges(size=(7, 7))
    x = torch.randn(7, 3).to(device)
    clean = gpuops.Graph(source.to(device), target.to(device), (7, 7)).aggregate(x)
    for arguments in (
        (source.tolist(), target.tolist(), 7),
        (source.numpy().astype(numpy.uint8), target.int(), [7, 7]),
        (*torch.stack([source, target], 1).T, torch.tensor(7)),
    ):
        assert_same_bits(gpuops.Graph(*arguments).to(device).aggregate(x), clean)


def test_later_writes_to_the_edges_do_not_reach_the_graph():
    source, target, size = edges()
    source, x = source.int(), torch.randn(7)
    graph, expected = gpuops.Graph(source, target, size), x[source]
    source.zero_()
    assert_same_bits(graph.at_source(x), expected)


def test_pickles_and_copies():
    graph, inputs, file = gpuops.Graph(*edges()), features(), io.BytesIO()
    torch.save(graph, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert b"torch_gpuops._" not in pickle.dumps(graph)
    for twin in (loaded, pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert repr(twin) == "Graph(edges=30, size=(7, 5), device='cpu')"
        assert_same_bits(attention(twin, *inputs), attention(graph, *inputs))


@pytest.mark.parametrize("is_built_inside", [False, True])
@fresh_compiler()
def test_graphs_of_any_size_share_one_compiled_graph(is_built_inside, device):
    def build_and_attend(lists, x, keys):
        return attention(gpuops.Graph(*lists, (len(x), len(keys))), x, keys)

    counter = CompileCounterWithBackend("aot_eager")
    function = build_and_attend if is_built_inside else attention
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for count, size in ((30, SIZE), (41, (9, 6))):
        lists, inputs = edges(count, size), features(size)
        there = moved(lists, device)
        graph = there[:2] if is_built_inside else gpuops.Graph(*there)
        found = with_gradients(compiled, graph, inputs, device=device)
        assert_near(found, with_gradients(attention, PlainGraph(*lists), inputs), 100)
    assert counter.frame_count == 1


def test_an_exported_program_takes_a_graph(tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, graph, x, keys):
            return attention(graph, x, keys)

    program = torch.export.export(Attention(), (gpuops.Graph(*edges()), *features()))
    torch.export.save(program, tmp_path / "attention.pt2")
    plain = program.run_decompositions(gpuops.decomposition_table())
    assert "gpuops" not in str(plain.graph)
    lists, inputs = edges(), features()
    for each in (torch.export.load(tmp_path / "attention.pt2"), plain):
        result = each.module()(gpuops.Graph(*lists), *inputs)
        assert_near(result, attention(PlainGraph(*lists), *inputs), 100)


def test_errors():
    refused, graph = Transcript([]), gpuops.Graph(*edges())
    refused(gpuops.Graph, [0, 1], [0], 2)
    refused(gpuops.Graph, [[0]], [[0]], 2)
    refused(gpuops.Graph, [0.5], [0], 2)
    refused(gpuops.Graph, [0, -1], [0, 1], 2)
    refused(gpuops.Graph, [0, 1], [0, 2], (3, 2))
    refused(gpuops.Graph, [0], [0], (1, 1, 1))
    refused(gpuops.Graph, [0], [0], 2**31)
    refused(gpuops.Graph, [0], [0], torch.tensor(2**31))
    refused(gpuops.Graph, [0], [0], (1, numpy.int64(2**40)))
    refused(graph.aggregate, t(5, 2))
    refused(graph.aggregate, t(7, 2), t(29))
    refused(graph.aggregate, t(7, 2), None, "add")
    refused(graph.at_source, [1.0])
    refused(graph.at_target, t(7))
    refused(graph.softmax, t(7))
    refused(graph.reduce, t(7, 2))
    refused(graph.reduce, t(30), "add")
    refused(graph.dot, t(7, 2), t(7, 2))
    refused(graph.dot, t(7, 2), t(5, 3))
    refused(graph.dot, t(7), t(5))
    refused(graph.dot, t(7, 2), t(5, 2).double())
    refused(graph.dot, t(7, 2).long(), t(5, 2).long())
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::Graph: source and target must be [edges], but have shapes [2] and [1]
RuntimeError: gpuops::Graph: source and target must be [edges], but have shapes [1, 1] and [1, 1]
RuntimeError: gpuops::sort_index: index must be int32 or int64, not float32
IndexError: gpuops::sort_index: index -1 is out of range for a dimension of length 2
IndexError: gpuops::sort_index: index 2 is out of range for a dimension of length 2
TypeError: gpuops::Graph: size must be an int or a pair of them, not (1, 1, 1)
RuntimeError: gpuops::Graph: the number of nodes must be 0 or more and under 2^31, not 2147483648
RuntimeError: gpuops::Graph: the number of nodes must be 0 or more and under 2^31, not 2147483648
RuntimeError: gpuops::Graph: the number of nodes must be 0 or more and under 2^31, not 1099511627776
RuntimeError: gpuops::Graph.aggregate: x must have a row for each source, of which there are 7, but has shape [5, 2]
RuntimeError: gpuops::gather_reduce: weights must be [entries, leading dimensions of a row] = [30], but has shape [29]
RuntimeError: gpuops::gather_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not 'add'
TypeError: gpuops::Graph.at_source: x must be a tensor, not list
RuntimeError: gpuops::Graph.at_target: x must have a row for each target, of which there are 5, but has shape [7]
RuntimeError: gpuops::Graph.softmax: scores must have a row for each edge, of which there are 30, but has shape [7]
RuntimeError: gpuops::Graph.reduce: rows must have a row for each edge, of which there are 30, but has shape [7, 2]
RuntimeError: gpuops::gather_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not 'add'
RuntimeError: gpuops::Graph.dot: at_targets must have a row for each target, of which there are 5, but has shape [7, 2]
RuntimeError: gpuops::Graph.dot: at_sources and at_targets must be [nodes, ..., D] with rows of one shape, but have shapes [7, 2] and [5, 3]
RuntimeError: gpuops::Graph.dot: at_sources and at_targets must be [nodes, ..., D] with rows of one shape, but have shapes [7] and [5]
RuntimeError: gpuops::Graph.dot: at_targets must be float32, not float64
RuntimeError: gpuops::Graph.dot: at_sources must be float16, bfloat16, float32 or float64, not int64""",
    )
