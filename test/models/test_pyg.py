"""accelerate on PyTorch Geometric's layers, against the same layers as they were."""

import copy
import functools
import inspect
import itertools
import pickle

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.errors import assert_same_error
from support.graph_layers import EDGES, NODES, WIDTH, assert_alike, inputs, nothing, twins
from support.kernels import traced
from support.memory import allocations

import torch_gpuops as gpuops

pyg = pytest.importorskip("torch_geometric.nn")

pytestmark = pytest.mark.usefixtures("small_calls_too")
RESIDUAL = {"residual": True} if "residual" in inspect.signature(pyg.GATConv).parameters else {}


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
    "gat_other": (lambda: pyg.GATConv(WIDTH, 4, 2, False, add_self_loops=False), nothing),
    "gat_residual": (lambda: pyg.GATConv(WIDTH, 4, 2, **RESIDUAL), nothing),
    "gat_edges": (lambda: pyg.GATConv(WIDTH, 4, edge_dim=1), weights),
    "rgcn_few": (lambda: pyg.RGCNConv(WIDTH, 4, 3, num_bases=2), relations(3)),
    "rgcn_many": (lambda: pyg.RGCNConv(WIDTH, 4, 8), relations(8)),
    "rgcn_sum": (lambda: pyg.RGCNConv(WIDTH, 4, 8, aggr="add"), relations(8)),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@each_layer
@only("cpu", "cuda")
def test_layers_match(name, device):
    make, rest = LAYERS[name]
    layers, arguments = twins(make(), device), inputs(rest, device)
    for _ in range(2):
        assert assert_alike(*layers, *arguments) == (True, True)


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
        lists.numpy()[..., :50] = 1  # which PyTorch does not see
        assert assert_alike(*layers, *arguments) == (True, True)


@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "rgcn_many"])
def test_nothing_outlives_a_call(name):
    if name in ("gcn", "gat") and not RESIDUAL:
        pytest.skip("PyG 2.5 cannot add self-loops under a dispatch mode")
    make, rest = LAYERS[name]
    ours, arguments = twins(make())[0], inputs(rest)
    with allocations() as made:
        ours(*arguments)
    assert made and not any(each.is_alive() for each in made)


@pytest.mark.parametrize("name", ["sage", "graph", "gat_other"])
@pytest.mark.parametrize("form", ["pair", "size", "only_sources"])
def test_two_kinds_of_nodes(name, form):
    make, rest = LAYERS[name]
    x, *edges = inputs(rest)
    other = torch.randn(NODES + 3, WIDTH, dtype=x.dtype)
    size = {} if form == "pair" else {"size": (NODES, NODES + 3)}
    pair = x, None if form == "only_sources" else other
    ours, plain = twins(make())
    found, kernels = traced(ours, pair, *edges, **size)
    assert "segment_reduce" in kernels
    torch.testing.assert_close(found, plain(pair, *edges, **size))
    assert_same_error(ours, plain, pair, *edges, size=(NODES + 1, NODES + 3))


def test_attention_can_be_returned():
    ours, plain = twins(LAYERS["gat_other"][0]())
    arguments = *inputs(), None, None, True
    found, kernels = traced(ours, *arguments)
    assert "segment_reduce" in kernels
    torch.testing.assert_close(found, plain(*arguments))


@torch.no_grad()
def test_inference_makes_nothing_for_each_source():
    sources = torch.randn(1, WIDTH).expand(10**6, WIDTH)
    x, edge_index = inputs(dtype=torch.float32)
    with allocations() as made:
        gpuops.accelerate(pyg.SAGEConv(WIDTH, 4))((sources, x), edge_index)
    assert max(each.bytes for each in made) < 10**4


def test_many_relations_make_nothing_for_each_pair():
    layers = twins(pyg.RGCNConv(WIDTH, 4, 100))
    x, edge_index, kinds = inputs(relations(100))
    x = torch.cat([x, x.new_zeros(3000, WIDTH)])
    with allocations() as made:
        layers[0](x, edge_index, kinds)
    assert max(each.bytes for each in made) <= x.nbytes
    assert assert_alike(*layers, x, edge_index, kinds)[0]


@pytest.mark.parametrize("name", ["rgcn_few", "rgcn_many"])
@pytest.mark.parametrize("relation", [-1, 8])
def test_an_unknown_relation_is_an_error(name, relation):
    make, rest = LAYERS[name]
    x, edge_index, kinds = inputs(rest)
    kinds[5] = relation
    assert_same_error(*twins(make()), x, edge_index, kinds)


@pytest.mark.parametrize("name", ["gcn_plain", "sage", "gat_other"])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES])
def test_an_unknown_node_is_pygs_error(name, end, node):
    make, rest = LAYERS[name]
    arguments = inputs(rest)
    arguments[1][end, 5] = node
    assert_same_error(*twins(make()), *arguments)


def test_a_hook_on_a_step_sees_stored_messages():
    hooked = twins(pyg.SAGEConv(WIDTH, 4))
    for layer in hooked:
        layer.register_message_forward_hook(lambda _, __, messages: 2 * messages)
    assert not assert_alike(*hooked, *inputs())[0]


def test_explanations_see_the_messages():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    layers, (x, edge_index), (mask,) = twins(pyg.SAGEConv(WIDTH, 4)), inputs(), weights()
    for layer in layers:
        set_masks(layer, mask, edge_index)
    torch.testing.assert_close(*(layer(x, edge_index) for layer in layers))
    for layer in layers:
        clear_masks(layer)
    assert assert_alike(*layers, x, edge_index)[0]
    assert assert_alike(gpuops.accelerate(layers[1]), gpuops.restore(layers[0]), x, edge_index)[0]


STEPS = ["message", "aggregate", "update", "propagate"]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *itertools.product(["gcn", "sage", "gat", "rgcn_many"], STEPS),
        *[("gat", "edge_update"), ("gcn", "forward"), ("gat", "forward"), ("rgcn_few", "forward")],
    ],
)
@pytest.mark.parametrize("place", ["instance", "class"])
def test_a_replaced_step_runs(name, step, place, monkeypatch):
    make, rest = LAYERS[name]
    layers, arguments = twins(make()), inputs(rest)
    for owner in layers if place == "instance" else [type(layers[1])]:
        own = getattr(owner, step)
        doubled = functools.wraps(own)(lambda *a, own=own, **k: 2 * own(*a, **k))
        monkeypatch.setattr(owner, step, doubled)
    assert_alike(*layers, *arguments)


@pytest.mark.parametrize(
    ("layer", "step", "stand_in"),
    [
        ("GCNConv", "nn.conv.gcn_conv.add_remaining_self_loops", lambda *given: given[:2]),
        ("GATConv", "utils._softmax.scatter", lambda src, *_, dim_size, **__: src[:dim_size]),
    ],
)
def test_a_patched_step_of_a_function_that_we_replace_runs(layer, step, stand_in, monkeypatch):
    monkeypatch.setattr(f"torch_geometric.{step}", stand_in)
    assert_alike(*twins(getattr(pyg, layer)(WIDTH, 4)), *inputs())


def test_a_step_of_another_of_pygs_classes_runs(monkeypatch):
    layers = twins(pyg.SAGEConv(WIDTH, 4))
    monkeypatch.setattr(pyg.MeanAggregation, "forward", pyg.MaxAggregation.forward)
    assert not assert_alike(*layers, *inputs())[0]


@fresh_compiler()
def test_a_step_that_is_replaced_after_compiling_runs():
    layers, arguments = twins(pyg.SAGEConv(WIDTH, 4)), inputs()
    compiled = torch.compile(layers[0], backend="aot_eager")
    assert assert_alike(compiled, layers[1], *arguments)[0]
    for layer in layers:
        layer.message = lambda x_j: 2 * x_j
    assert_alike(compiled, layers[1], *arguments)


@pytest.mark.parametrize(("name", "step"), [("sage", "propagate"), ("gat", "edge_updater")])
def test_a_wrapper_that_holds_our_step_outlives_restore(name, step):
    ours, plain = twins(LAYERS[name][0]())
    held = getattr(ours, step)
    setattr(ours, step, lambda *a, **k: held(*a, **k))
    assert_alike(gpuops.restore(ours), plain, *inputs())


@fresh_compiler()
def test_a_compiled_layer_makes_nothing_for_each_pair_of_a_larger_graph():
    layer = twins(pyg.RGCNConv(WIDTH, 4, 6))[0]
    compiled = torch.compile(layer, backend="aot_eager", dynamic=True)
    x, *edges = (each.detach() for each in inputs(relations(6)))
    compiled(x, *edges)
    x = torch.cat([x, x.new_zeros(3000, WIDTH)])
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(x, *edges)
    assert 0 < max(each.self_cpu_memory_usage for each in profile.events()) <= x.nbytes


def test_an_old_release_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr("torch_geometric.__version__", "2.4.0")
    assert type(gpuops.accelerate(pyg.SAGEConv(WIDTH, 4), verbose=True)) is pyg.SAGEConv
    assert "left, because torch_geometric 2.4.0 is older than 2.5" in capsys.readouterr().out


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


@only("cuda")
def test_many_narrow_scores_are_gathered_by_us_without_a_gradient(device):
    ours, plain = twins(pyg.GATConv(WIDTH, 8, heads=4), device, torch.float32)
    x, edges = torch.randn(999, WIDTH).to(device), torch.randint(999, (2, 2**16)).to(device)
    with torch.no_grad(), torch.profiler.profile() as profile:
        found = ours(x, edges)
    assert "aten::index_select" not in {each.name for each in profile.events()}
    torch.testing.assert_close(found, plain(x, edges), rtol=1e-4, atol=1e-5)
