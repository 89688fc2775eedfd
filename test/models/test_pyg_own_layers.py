"""Layers that a user wrote. Each `message` here is a way to be misread."""

import copy
import importlib
import math
import pickle
import traceback

import pytest
import torch
from support.compiling import fresh_compiler
from support.errors import assert_same_error
from support.graph_layers import EDGES, NODES, WIDTH, assert_alike, inputs, share_of_ours, twins
from torch.nn import functional

import torch_gpuops as gpuops

geometric = pytest.importorskip("torch_geometric")
softmax, spmm = geometric.utils.softmax, geometric.utils.spmm

pytestmark = pytest.mark.usefixtures("small_calls_too")
LAYERS = {}


def expect(share):
    def register(kind):
        LAYERS[kind.__name__] = kind, share
        return kind

    return register


class Layer(geometric.nn.MessagePassing):
    def __init__(self):
        super().__init__("mean", node_dim=0)
        self.relu, self.norm = torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(WIDTH)
        self.__scale = 2

    def forward(self, x, edge_index, w):
        return self.propagate(edge_index, x=x, w=w - 0.5, degree=x[:, 0].exp())

    def message(self, x_j, w):
        return x_j * (self.__scale * w).unsqueeze(-1)


expect("fused")(Layer)


@expect("fused")
class Renamed(Layer):
    def message(self, x_j, w):
        rows = x_j
        if w is not None and rows.size(-1) == WIDTH:
            rows = w[:, None] * rows
        return rows


@expect("fused")
class TwoFactors(Layer):
    def message(self, x_j, degree_i, degree_j):
        return degree_i.view(-1, 1) * x_j * degree_j.view(-1, 1)


@expect("fused")
class Heads(Layer):
    def message(self, x_i, x_j, index, size_i):
        scores = (x_j.view(-1, 2, 3) * x_i.view(-1, 2, 3)).sum(-1, keepdim=True)
        shares = functional.dropout(softmax(scores, index, num_nodes=size_i), 0.3, inplace=True)
        return (x_j.view(-1, 2, 3) * shares).view(-1, WIDTH)


@expect("fused")
class Masked(Layer):
    def message(self, x_j, w, edge_index_i):
        shares = geometric.utils.softmax(w.detach().masked_fill(w < 0.4, -math.inf), edge_index_i)
        return x_j * shares.nan_to_num(7.0).view(-1, 1)


@expect("fused")
class OtherSoftmax(Layer):
    def message(self, x_j, w, edge_index_j):
        return x_j * (softmax(w, edge_index_j) + functional.softmax(w, 0)).view(-1, 1)


@expect("fused")
class AtTargets(Layer):
    def message(self, x_i, w):
        return x_i * w.view(-1, 1)

    def update(self, sums, x_j):
        return sums + x_j.mean()


@expect("partly")
class ClaimsToSum(Layer):
    def message(self, x_j):
        return x_j.tanh()

    def message_and_aggregate(self, adj_t, x):
        return spmm(adj_t, x, "mean")


@expect("partly")
class Differences(Layer):
    def message(self, x_i, x_j):
        scores = ((x_j - x_i).view(-1, 2, 3).tanh() * self.norm.weight.view(1, 2, 3)).sum(dim=2)
        return scores.repeat(1, 3) + (x_i + x_j)


@expect("partly")
class ByColumn(Layer):
    def message(self, x_j, w):
        return x_j * w[:WIDTH]


@expect("partly")
class Squares(Layer):
    def message(self, x_j):
        return x_j * x_j


@expect("partly")
class WritesToItsRows(Layer):
    def message(self, x_j, w):
        alias = x_j.view(-1, WIDTH)
        self.relu(x_j)
        return alias * w.view(-1, 1)


@expect("partly")
class WritesToAFactor(Layer):
    def message(self, x_j, w):
        factor = w.detach().view(-1, 1).clone()
        product = x_j.detach() * factor
        self.relu(factor)
        return product * x_j


@expect("partly")
class AddsInPlace(Layer):
    def message(self, x_i, x_j):
        x_j += x_i
        return x_j


@expect("partly")
class ChangesMode(Layer):
    def message(self, x_j):
        with torch.no_grad():
            lengths = x_j.norm(dim=1, keepdim=True)
        return x_j * lengths


@expect("partly")
class Decorated(Layer):
    @torch.enable_grad()
    def message(self, x_j):
        return x_j


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, rows):
        return rows.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


@expect("partly")
class CallsAFunction(Layer):
    def message(self, x_j):
        assert isinstance(x_j, torch.Tensor)
        return Reversal.apply(x_j)


@expect("partly")
class CallsItsParent(Layer):
    def message(self, x_j, w):
        return super().message(self.norm(x_j), w)


@expect("partly")
class Keeps(Layer):
    def forward(self, *arguments):
        x, edge_index, w = arguments
        return self.propagate(edge_index, x=x, w=w), self.__dict__.pop("kept")

    def message(self, x_j, w):
        self.kept = product = x_j * w.view(-1, 1)
        return product


@expect("partly")
class OwnAggregate(Layer):
    def message(self, x_i, x_j):
        return x_i, x_j

    def aggregate(self, inputs, index, dim_size):
        return geometric.utils.scatter(inputs[0] * inputs[1], index, 0, dim_size)


@expect("left")
class OwnPropagate(Layer):
    def propagate(self, edge_index, **named):
        return 2 * super().propagate(edge_index, **named)


@expect("left")
class OwnGather(Layer):
    def _index_select(self, src, index):
        return src[index] + 1


@expect("left")
class NamesItsOwnClass(Layer):
    def forward(self, *arguments):
        return super(self.__class__, self).forward(*arguments)


@expect("fused")
class KeepsAnOriginal(Layer):
    def __init__(self):
        super().__init__()
        self._original = torch.nn.Linear(WIDTH, WIDTH)

    def update(self, sums):
        return self._original(sums)


@expect("fused")
class WritesToItsAttention(geometric.nn.GATConv):
    def __init__(self):
        super().__init__(WIDTH, 3, heads=2)

    def forward(self, x, edge_index, w):
        rows = self.lin(x).view(-1, 2, 3)
        scores = (rows * self.att_src).sum(-1), (rows * self.att_dst).sum(-1)
        shares = self.edge_updater(edge_index, alpha=scores, edge_attr=None, size=None)
        shares *= w.view(-1, 1)
        return self.propagate(edge_index, x=rows, alpha=shares, size=None)


def arguments():
    return inputs(lambda: (torch.rand(EDGES),))


@pytest.mark.parametrize("name", LAYERS)
def test_it_matches(name):
    kind, share = LAYERS[name]
    ours, plain = twins(kind())
    assert share_of_ours(ours, plain, *arguments()) == share
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["Renamed", "TwoFactors", "Heads", "Masked", "Squares"])
@fresh_compiler()
def test_it_matches_when_compiled(name):
    layers = (torch.compile(each, backend="aot_eager") for each in twins(LAYERS[name][0]()))
    assert assert_alike(*layers, *arguments())[0] == (LAYERS[name][1] == "fused")


def test_copies_pickles_new_instances_and_restore():
    ours, plain = twins(Renamed())
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), type(ours)().double()):
        assert share_of_ours(twin, plain, *arguments()) == "fused"
    assert type(gpuops.restore(ours)) is Renamed


@pytest.mark.parametrize("name", ["Differences", "Heads", "AtTargets"])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES])
def test_an_unknown_node_is_pygs_error(name, end, node):
    given = arguments()
    given[1][end, 5] = node
    assert_same_error(*twins(LAYERS[name][0]()), *given)


def test_messages_without_their_edges_at_node_dim_are_pygs_error():
    class Split(Layer):
        def message(self, x_j):
            return x_j.view(-1, 2, 3)

    layer = Split()
    layer.node_dim = -2
    assert_same_error(*twins(layer), *arguments())


def bytes_kept_by(layer, *given):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = layer(*given)
    assert result.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("nodes", [300, 3000])
@pytest.mark.parametrize("name", ["TransformerConv", "GATv2Conv", "AGNNConv"])
def test_attention_keeps_no_more_than_pygs_when_edges_are_few(name, nodes):
    options = {} if name == "TransformerConv" else {"add_self_loops": False}
    sizes = () if name == "AGNNConv" else (64, 64)
    layers = twins(getattr(geometric.nn, name)(*sizes, **options))
    given = torch.randn(nodes, 64).double().requires_grad_(), torch.randint(nodes, (2, 300))
    ours, plain = (bytes_kept_by(each, *given) for each in layers)
    assert ours <= 1.05 * plain


def test_an_error_is_raised_at_its_own_line():
    ours, plain = twins(Renamed())
    x, edge_index, w = arguments()
    assert_same_error(ours, plain, x, edge_index, w[1:])
    with pytest.raises(RuntimeError) as caught:
        ours(x, edge_index, w[1:])
    assert "rows = w[:, None] * rows" in "".join(traceback.format_tb(caught.tb))


SOURCE = """
from torch_geometric.nn import MessagePassing

class Edited(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return x_j.sin()
"""


@pytest.mark.parametrize("later", [SOURCE.replace(".sin()", ""), "def (", ""], ids=len)
def test_a_file_that_has_changed_is_not_believed(later, tmp_path, monkeypatch):
    file = tmp_path / f"edited_{len(later)}.py"
    file.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    layer = importlib.import_module(file.stem).Edited()
    file.write_text(later)
    traceback.linecache.clearcache()
    assert share_of_ours(*twins(layer), *inputs()) == "partly"


def test_a_layer_without_a_file():
    names = {"__name__": "__main__"}
    exec(SOURCE, names)
    assert share_of_ours(*twins(names["Edited"]()), *inputs()) == "partly"


def test_a_patched_softmax_runs(monkeypatch):
    layers = twins(Heads())
    monkeypatch.setitem(globals(), "softmax", lambda scores, *_, **__: scores.sigmoid() + 0)
    assert share_of_ours(*layers, *arguments()) == "fused"


def test_a_parametrised_layer_keeps_its_class():
    layer = geometric.nn.GatedGraphConv(WIDTH, 1)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    torch.nn.utils.parametrize.remove_parametrizations(gpuops.accelerate(layer), "weight")
    assert type(layer) is geometric.nn.GatedGraphConv
