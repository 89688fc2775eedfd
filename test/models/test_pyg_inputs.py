"""Switched layers of PyG, with each aggregation and each form of edges."""

import copy

import pytest
import torch
from support.devices import only
from support.errors import assert_same_error
from support.graph_layers import EDGES, NODES, WIDTH, inputs, share_of_ours, twins
from support.kernels import traced
from support.memory import allocations

import torch_gpuops as gpuops

geometric = pytest.importorskip("torch_geometric")
pyg = geometric.nn
# PyG writes a class's propagate for its first instance, without a sparse product if that has none.
pyg.SAGEConv(1, 1)

IS_PYG_2_5 = geometric.__version__.startswith("2.5.")
pytestmark = pytest.mark.usefixtures("small_calls_too")
ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
AGGREGATIONS = ["sum", "mean", "max", "min", ["mean", "max", "min"]]
each_aggregation = pytest.mark.parametrize("aggr", AGGREGATIONS, ids=str)


def weights():
    return (torch.randint(1, 3, (EDGES,)).double(),)


def without_loops(name, *arguments, **options):
    loops = {} if name == "TransformerConv" else {"add_self_loops": False}
    return getattr(pyg, name)(*arguments, **loops, **options)


@only("cpu", "cuda")
@each_aggregation
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_aggregations_share_ties_as_pyg_does(aggr, flow, is_weighted, device):
    x, *edges = inputs(weights, device)
    x = x.round().clamp(max=0) if aggr == "max" else x.round().relu()
    layers = twins(pyg.SimpleConv(aggr, flow=flow), device)
    assert share_of_ours(*layers, x, *edges[: 1 + is_weighted]) == "fused"


@only("cpu", "cuda")
@each_aggregation
def test_aggregations_of_computed_messages(aggr, device):
    layers = twins(pyg.EdgeConv(torch.nn.ReLU(), aggr), device)
    assert share_of_ours(*layers, *inputs(device=device)) == "partly"


def test_a_list_is_combined_by_its_own_weights():
    options = {"mode": "proj", "mode_kwargs": {"in_channels": WIDTH, "out_channels": WIDTH}}
    layers = twins(pyg.SAGEConv(WIDTH, 4, ["sum", "max"], aggr_kwargs=options))
    assert share_of_ours(*layers, *inputs()) == "fused"


def test_rounded_products_decide_the_ties():
    x, edge_index, factors = inputs(lambda: (1 + torch.rand(EDGES) / 50,), dtype=torch.bfloat16)
    layers = twins(pyg.SimpleConv("max"), dtype=torch.bfloat16)
    assert share_of_ours(*layers, x.sign() * 1.9 + 0 * x, edge_index, factors, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("aggr", ["std", "softmax", ["sum", "median"]], ids=str)
def test_other_aggregations_are_pygs(aggr):
    ours, plain = twins(pyg.SAGEConv(WIDTH, 4, aggr))
    assert share_of_ours(ours, plain, *inputs()) == "partly"
    assert "it aggregates by" in repr(gpuops.explain(ours, *inputs()))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_pairs_in_either_flow(flow):
    x, edge_index = inputs()
    layers = twins(pyg.SAGEConv(WIDTH, 4, flow=flow))
    assert share_of_ours(*layers, (x, inputs()[0]), edge_index) == "fused"


@only("cpu", "cuda")
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_a_batch_of_features_on_one_graph(aggr, device):
    x, *edges = inputs(weights, device)
    layers = twins(pyg.GraphConv(WIDTH, 4, aggr), device)
    assert share_of_ours(*layers, torch.stack([x, x.sin(), x.relu()]), *edges) == "fused"


@only("cpu", "cuda")
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_bipartite_attention(name, edge_dim, device):
    x, edge_index, attributes = inputs(lambda: (torch.randn(EDGES, 3),), device)
    layer = without_loops(name, (WIDTH, 2), 4, 2, dropout=0.2, edge_dim=edge_dim)
    arguments = (x, torch.cat([x, x])[:, :2]), edge_index, attributes if edge_dim else None
    share = "partly" if edge_dim and name == "TransformerConv" else "fused"
    assert share_of_ours(*twins(layer, device), *arguments) == share


@only("cpu", "cuda")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_under_autocast(name, device):
    layers = twins(without_loops(name, WIDTH, 4, 2), device, torch.float32)
    arguments = inputs(device=device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = [layer(*arguments, return_attention_weights=True) for layer in layers]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.1)


@pytest.mark.skipif(IS_PYG_2_5, reason="its own to_hetero fails on this torch")
@pytest.mark.parametrize("name", ["SAGEConv", *ATTENTION])
@pytest.mark.parametrize("is_switched_first", [False, True])
def test_to_hetero(name, is_switched_first):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            make = pyg.SAGEConv if name == "SAGEConv" else lambda *a: without_loops(name, *a)
            self.conv = make((WIDTH, WIDTH), 4)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    kinds = ["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
    plain = pyg.to_hetero(Model(), kinds).double()
    if is_switched_first:
        ours = pyg.to_hetero(gpuops.accelerate(Model()), kinds).double()
        ours.load_state_dict(plain.state_dict())
    else:
        ours = gpuops.accelerate(copy.deepcopy(plain))
    x, edges = {kind: inputs()[0] for kind in kinds[0]}, {kind: inputs()[1] for kind in kinds[1]}
    assert share_of_ours(ours, plain, x, edges) == "fused"


def edges_as(form, edge_index):
    size = NODES, NODES
    if form in ("unsorted", "row", "col"):
        edges = geometric.EdgeIndex(edge_index, sparse_size=size)
        return edges if form == "unsorted" else edges.sort_by(form)[0]
    values = torch.rand(EDGES, dtype=torch.float64, device=edge_index.device)
    adjacency = torch.sparse_coo_tensor(edge_index.flip(0), values, size).coalesce()
    return adjacency if form == "coo" else adjacency.to_sparse_csr()


LAYERS = {
    "sage": lambda: pyg.SAGEConv(WIDTH, 4),
    "gin": lambda: pyg.GINConv(torch.nn.Tanh()),
    "gcn": lambda: pyg.GCNConv(WIDTH, 4, normalize=False),
    "gat": lambda: without_loops("GATConv", WIDTH, 4, 2),
    "transformer": lambda: pyg.TransformerConv(WIDTH, 4, 2),
}


@only("cpu", "cuda")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("form", ["unsorted", "row", "col", "csr", "coo"])
def test_other_forms_of_edges(name, form, device):
    x, edge_index = inputs(device=device)
    layers, edges = twins(LAYERS[name](), device), edges_as(form, edge_index)
    assert share_of_ours(*layers, x, edges) == "fused"
    if form == "csr" or (form == "col" and not IS_PYG_2_5):  # which keeps that order to itself
        assert not any("sort" in kernel for kernel in traced(layers[0], x.detach(), edges)[1])


def test_what_a_sparse_product_does_otherwise_is_pytorchs():
    x, edge_index = inputs()
    adjacency = edges_as("csr", edge_index)
    assert share_of_ours(*twins(pyg.SAGEConv(WIDTH, 4, "max")), x.relu(), adjacency) == "left"
    assert share_of_ours(*twins(pyg.SAGEConv(WIDTH, 4)), x, adjacency.requires_grad_()) == "left"


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(64, 64, "max"),
        lambda: pyg.APPNP(3, 0.1, add_self_loops=False),
        lambda: without_loops("GATConv", 64, 32, 2),
        lambda: pyg.TransformerConv(64, 32, 2),
    ],
)
def test_no_row_is_stored_for_an_edge(make):
    x, edge_index = torch.randn(NODES, 64, requires_grad=True), torch.randint(NODES, (2, 5000))
    with allocations() as made:
        gpuops.accelerate(make())(x, edge_index).sum().backward()
    assert max(each.bytes for each in made) <= 5000 * 8


NORMALISING = {
    "APPNP": (3, 0.1),
    "GCNConv": (WIDTH, 4),
    "LGConv": (),
    "MixHopConv": (WIDTH, 4),
    "SGConv": (WIDTH, 4, 2),
    "SSGConv": (WIDTH, 4, 0.1, 2),
    "TAGConv": (WIDTH, 4),
}


@only("cpu", "cuda")
@pytest.mark.parametrize("name", NORMALISING)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_normalising_filters_nothing_and_sorts_once_each_way(name, flow, device):
    layers = twins(getattr(pyg, name)(*NORMALISING[name], flow=flow), device)
    arguments = inputs(device=device)
    arguments[1][:, :3] = 4  # one self-loop, three times
    assert share_of_ours(*layers, *arguments) == "fused"
    for trains in (False, True):
        with torch.set_grad_enabled(trains), torch.profiler.profile() as profile:
            result = layers[0](*arguments)
            if trains:
                result.sum().backward()
        calls = [each.name for each in profile.events()]
        assert calls.count("gpuops::sort_index") == 1 + trains and "aten::nonzero" not in calls


@only("cpu", "cuda")
@torch.no_grad()
def test_self_loops_that_pyg_removes_count_for_nothing(device):
    x, edge_index = inputs(device=device)
    edge_index[:, :4] = torch.tensor([0, 5, -1, NODES])
    x[0], x[5] = torch.inf, torch.inf
    torch.testing.assert_close(*(each(x, edge_index) for each in twins(pyg.APPNP(1, 0.1), device)))


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES, 2**32])
def test_normalising_checks_the_ids(end, node):
    x, edge_index = inputs()
    edge_index[end, 5] = node
    assert_same_error(*twins(pyg.GCNConv(WIDTH, 4)), x, edge_index)


def test_normalised_edges_that_meet_a_batch_are_made_again():
    layers = twins(pyg.GCNConv(WIDTH, 4))
    for layer in layers:
        layer.lin.register_forward_hook(lambda _, __, rows: torch.stack([rows, rows.cos()]))
    assert share_of_ours(*layers, *inputs()) == "fused"


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_double_backward_stores_no_row_for_an_edge(name):
    x, edge_index = torch.randn(NODES, 64, requires_grad=True), torch.randint(NODES, (2, 5000))
    layer = gpuops.accelerate(getattr(pyg, name)(64, 64))
    with allocations() as made:
        (forces,) = torch.autograd.grad(layer(x, edge_index).square().sum(), x, create_graph=True)
        forces.square().sum().backward()
    assert max(each.bytes for each in made) < 5000 * 17


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_the_input_may_be_overwritten_before_backward(aggr):
    def run(layer, x, *edges):
        hidden = x * 2
        return hidden.add_(layer(hidden, *edges))

    arguments = inputs(weights)
    results = [run(layer, *arguments).square().sum() for layer in twins(pyg.SimpleConv(aggr))]
    torch.testing.assert_close(*(torch.autograd.grad(each, arguments[::2]) for each in results))
