"""accelerate on PyTorch Geometric's layers, against the same layers as they were."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced

import torch_gpuops as gpuops

pyg = pytest.importorskip("torch_geometric.nn")

pytestmark = pytest.mark.usefixtures("small_calls_too")
NODES, EDGES, WIDTH = 30, 200, 6


def nothing():
    return ()


def weights():
    return (torch.rand(EDGES, dtype=torch.float64),)


def relations(count):
    return lambda: (torch.randint(count, (EDGES,)),)


# Each has a layer, and its arguments after x and edge_index.
LAYERS = {
    "gcn": (lambda: pyg.GCNConv(WIDTH, 4), nothing),
    "gcn_weighted": (lambda: pyg.GCNConv(WIDTH, 4, improved=True), weights),
    "gcn_cached": (lambda: pyg.GCNConv(WIDTH, 4, cached=True, bias=False), nothing),
    "gcn_no_loops": (lambda: pyg.GCNConv(WIDTH, 4, add_self_loops=False), nothing),
    "gcn_plain": (lambda: pyg.GCNConv(WIDTH, 4, normalize=False), weights),
    "sage": (lambda: pyg.SAGEConv(WIDTH, 4), nothing),
    "sage_sum": (lambda: pyg.SAGEConv(WIDTH, 4, "sum", project=True), nothing),
    "gin": (lambda: pyg.GINConv(torch.nn.Linear(WIDTH, 4), train_eps=True), nothing),
    "graph": (lambda: pyg.GraphConv(WIDTH, 4, "mean"), weights),
    "gat": (lambda: pyg.GATConv(WIDTH, 4, heads=3, dropout=0.3), nothing),
    "gat_other": (
        lambda: pyg.GATConv(WIDTH, 4, 2, False, add_self_loops=False, residual=True),
        nothing,
    ),
    "rgcn_few": (lambda: pyg.RGCNConv(WIDTH, 4, 3, num_bases=2), relations(3)),
    "rgcn_many": (lambda: pyg.RGCNConv(WIDTH, 4, 8), relations(8)),
    "rgcn_sum": (lambda: pyg.RGCNConv(WIDTH, 4, 8, aggr="add"), relations(8)),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def twins(layer, device="cpu", dtype=torch.float64):
    plain = layer.to(device, dtype)
    return gpuops.accelerate(copy.deepcopy(plain)), plain


def inputs(rest=nothing, device="cpu", dtype=torch.float64):
    """The last node has no edges, and some have self-loops."""
    made = torch.randn(NODES, WIDTH), torch.randint(NODES - 1, (2, EDGES)), *rest()
    return [
        each.to(device, dtype).requires_grad_() if each.is_floating_point() else each.to(device)
        for each in made
    ]


def outcome(layer, *arguments):
    torch.manual_seed(1)  # for dropout
    result = layer(*arguments)
    given = torch.utils._pytree.tree_leaves(arguments)
    leaves = [*layer.parameters(), *(each for each in given if each.requires_grad)]
    return result, *torch.autograd.grad(result, leaves, result.detach())


def assert_alike(ours, plain, *arguments, **tolerance):
    """Returns whether it aggregated, and whether it sorted."""
    found, kernels = traced(outcome, ours, *arguments)
    torch.testing.assert_close(found, outcome(plain, *arguments), **tolerance)
    return "segment_reduce" in kernels, any("sort" in name for name in kernels)


@each_layer
@only("cpu", "cuda")
def test_layers_match_and_sort_once(name, device):
    make, rest = LAYERS[name]
    layers, arguments = twins(make(), device), inputs(rest, device)
    assert assert_alike(*layers, *arguments) == (True, True)
    assert assert_alike(*layers, *arguments) == (True, False)


@each_layer
@only("cpu", "cuda")
def test_autocast_gives_the_same_dtype(name, device):
    make, rest = LAYERS[name]
    arguments = inputs(rest, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = [layer.eval()(*arguments) for layer in twins(make(), device, torch.float32)]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.1)


@each_layer
def test_copies_pickles_and_restore(name):
    make, rest = LAYERS[name]
    ours, plain = twins(make())
    pickled = pickle.dumps(ours)
    assert b"torch_gpuops._switch.pyg" in pickled
    arguments = inputs(rest)
    for twin in (copy.deepcopy(ours), pickle.loads(pickled)):
        assert assert_alike(twin, plain, *arguments)[0]
    assert [type(each) for each in gpuops.restore(ours).modules()] == [*map(type, plain.modules())]


@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "rgcn_few", "rgcn_many"])
def test_edges_that_are_overwritten_are_sorted_again(name):
    make, rest = LAYERS[name]
    layers, arguments = twins(make()), inputs(rest)
    assert_alike(*layers, *arguments)
    for lists in arguments[1:]:
        lists[..., :50] = 1
        assert assert_alike(*layers, *arguments) == (True, True)


def test_inference_tensors_are_sorted_every_time():
    ours, plain = twins(LAYERS["gcn"][0]())
    x, edge_index = inputs()
    with torch.inference_mode():
        ours(x, edge_index)
        unwatched = edge_index.clone()
        ours(x, unwatched)
        unwatched[0] = 3
        torch.testing.assert_close(ours(x, unwatched), plain(x, unwatched))
    assert_alike(ours, plain, x, edge_index)


@pytest.mark.parametrize("name", ["gcn_no_loops", "sage", "rgcn_many"])
def test_a_sorted_graph_dies_with_its_edges(name):
    from torch_gpuops._switch.graph_cache import _kept

    make, rest = LAYERS[name]
    ours, arguments = twins(make())[0], inputs(rest)
    gc.collect()
    before = len(_kept)
    ours(*arguments)
    edges = weakref.ref(arguments[1])
    assert len(_kept) == before + 1
    del arguments
    assert edges() is None and len(_kept) == before


def test_two_kinds_of_nodes():
    x, edge_index = inputs()
    other = torch.randn(NODES + 3, WIDTH, dtype=x.dtype)
    assert assert_alike(*twins(pyg.SAGEConv(WIDTH, 4)), (x, other), edge_index)[0]


@pytest.mark.parametrize("name", ["rgcn_few", "rgcn_many"])
@pytest.mark.parametrize("relation", [-1, 8])
def test_an_unknown_relation_is_an_error(name, relation):
    make, rest = LAYERS[name]
    x, edge_index, kinds = inputs(rest)
    kinds[5] = relation
    with pytest.raises(IndexError, match=f"index {relation} is out of range"):
        twins(make())[0](x, edge_index, kinds)


def test_what_we_cannot_match_is_pygs(capsys):
    x, edge_index = inputs()
    adjacency = torch.sparse_coo_tensor(edge_index, x.new_ones(EDGES), (NODES, NODES)).coalesce()
    assert not assert_alike(*twins(pyg.GCNConv(WIDTH, 4)), x, adjacency)[0]
    assert not assert_alike(*twins(pyg.GCNConv(WIDTH, 4)), torch.stack([x, x]), edge_index)[0]
    assert not assert_alike(*twins(pyg.GATConv(WIDTH, 4, edge_dim=1)), x, edge_index, *weights())[0]
    assert not assert_alike(*twins(pyg.GCNConv(WIDTH, 4, flow="target_to_source")), x, edge_index)[
        0
    ]
    hooked = twins(pyg.SAGEConv(WIDTH, 4))
    for layer in hooked:
        layer.register_message_forward_hook(lambda _, __, messages: 2 * messages)
    assert not assert_alike(*hooked, x, edge_index)[0]
    gpuops.accelerate(pyg.SAGEConv(WIDTH, 4, "max"), verbose=True)
    assert "SAGEConv (the model): left, because it aggregates by max" in capsys.readouterr().out


def test_explanations_see_the_messages():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    layers, (x, edge_index), (mask,) = twins(pyg.SAGEConv(WIDTH, 4)), inputs(), weights()
    for layer in layers:
        set_masks(layer, mask, edge_index)
    torch.testing.assert_close(*(layer(x, edge_index) for layer in layers))
    for layer in layers:
        clear_masks(layer)
    assert_alike(*layers, x, edge_index)


def test_a_lazy_layer():
    ours, arguments = gpuops.accelerate(pyg.GCNConv(-1, 4)), inputs(dtype=torch.float32)
    result = ours(*arguments)
    torch.testing.assert_close(result, gpuops.restore(ours)(*arguments))


@pytest.mark.parametrize("name", ["gcn_no_loops", "sage", "rgcn_few", "rgcn_many"])
@fresh_compiler()
def test_compiled_layers_follow_new_edges(name):
    make, rest = LAYERS[name]
    ours, plain = twins(make())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert assert_alike(compiled, plain, *inputs(rest)) == (True, True)
