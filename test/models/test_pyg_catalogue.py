"""Every layer in torch_geometric.nn.conv, switched, against the plain one and the manual."""

import re
from pathlib import Path

import pytest
import torch
from support.devices import only
from support.graph_layers import EDGES, NODES, share_of_ours, twins
from torch.nn import Linear
from torch.utils._pytree import tree_map_only

conv = pytest.importorskip("torch_geometric.nn.conv")

pytestmark = pytest.mark.usefixtures("small_calls_too")
D = 8
KINDS = ["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
# Each has a layer's arguments, and the names of its inputs.
LAYERS = {
    "AGNNConv": ((), "x edges"),
    "APPNP": ((3, 0.1, 0.2), "x edges weights"),
    "ARMAConv": ((D, D, 2, 2), "x edges weights"),
    "AntiSymmetricConv": ((D,), "x edges"),
    "CGConv": ((D, 3), "x edges attributes"),
    "ChebConv": ((D, D, 3), "x edges"),
    "ClusterGCNConv": ((D, D), "x edges"),
    "DNAConv": ((D, 2), "history edges"),
    "DirGNNConv": (lambda: (conv.SAGEConv(D, D),), "x edges"),
    "EGConv": ((D, D, ["symnorm", "max"], 2), "x edges"),
    "EdgeConv": (lambda: (Linear(2 * D, D),), "x edges"),
    "FAConv": ((D, 0.1, 0.2), "x x edges"),
    "FastRGCNConv": ((D, D, 3), "x edges relations"),
    "FeaStConv": ((D, D, 2), "x edges"),
    "FiLMConv": ((D, D, 3), "x edges relations"),
    "GATConv": ((D, D, 2), "x edges"),
    "GATv2Conv": ((D, D, 2), "x edges"),
    "GCN2Conv": ((D, 0.1), "x x edges weights"),
    "GCNConv": ((D, D), "x edges weights"),
    "GENConv": ((D, D), "x edges"),
    "GINConv": (lambda: (Linear(D, D),), "x edges"),
    "GINEConv": (lambda: (Linear(D, D), 0.0, False, 3), "x edges attributes"),
    "GMMConv": ((D, D, 3, 2), "x edges attributes"),
    "GPSConv": (lambda: (D, conv.GCNConv(D, D)), "x edges"),
    "GatedGraphConv": ((D, 2), "x edges weights"),
    "GeneralConv": ((D, D, 3, "add", False, True, 2, True), "x edges attributes"),
    "GraphConv": ((D, D), "x edges weights"),
    "HANConv": ((D, D, KINDS, 2), "x_of_kinds edges_of_kinds"),
    "HEATConv": ((D, D, 3, 3, 2, 3, 2, 2), "x edges node_kinds relations attributes"),
    "HGTConv": ((D, D, KINDS, 2), "x_of_kinds edges_of_kinds"),
    "HeteroConv": (
        lambda: ({kind: conv.GATv2Conv((D, D), D, add_self_loops=False) for kind in KINDS[1]},),
        "x_of_kinds edges_of_kinds",
    ),
    "HypergraphConv": ((D, D), "x edges"),
    "LEConv": ((D, D), "x edges weights"),
    "LGConv": ((), "x edges weights"),
    "MFConv": ((D, D), "x edges"),
    "MeshCNNConv": ((D, D), "x mesh"),
    "MixHopConv": ((D, D), "x edges weights"),
    "NNConv": (lambda: (D, D, Linear(3, D * D)), "x edges attributes"),
    "PDNConv": ((D, D, 3, 4), "x edges attributes"),
    "PNAConv": ((D, D, ["mean", "std"], ["attenuation"], torch.arange(9)), "x edges"),
    "PPFConv": ((), "x points points edges"),
    "PointGNNConv": (lambda: (Linear(D, 3), Linear(D + 3, D), Linear(D, D)), "x points edges"),
    "PointNetConv": ((), "x points edges"),
    "PointTransformerConv": ((D, D), "x points edges"),
    "RGATConv": ((D, D, 3), "x edges relations"),
    "RGCNConv": ((D, D, 3), "x edges relations"),
    "ResGatedGraphConv": ((D, D), "x edges"),
    "SAGEConv": ((D, D), "x edges"),
    "SGConv": ((D, D, 2), "x edges weights"),
    "SSGConv": ((D, D, 0.1, 2), "x edges weights"),
    "SignedConv": ((D, D, True), "x edges edges"),
    "SimpleConv": ((), "x edges weights"),
    "SuperGATConv": ((D, D, 2), "x edges"),
    "TAGConv": ((D, D), "x edges weights"),
    "TransformerConv": ((D, D, 2), "x edges"),
    "WLConvContinuous": ((), "x edges weights"),
}
NEED_A_PACKAGE = {
    *("CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv", "DynamicEdgeConv", "FusedGATConv"),
    *("GravNetConv", "PANConv", "SplineConv", "XConv"),
}
PASS_NO_MESSAGES = {"MessagePassing", "WLConv"}


def make_input(name):
    def edges():
        return torch.randint(NODES - 1, (2, EDGES))

    ring = torch.arange(NODES).repeat_interleave(4)
    return {
        "x": lambda: torch.randn(NODES, D),
        "history": lambda: torch.randn(NODES, 3, D),
        "points": lambda: torch.randn(NODES, 3),
        "node_kinds": lambda: torch.randint(3, (NODES,)),
        "edges": edges,
        "mesh": lambda: torch.stack([torch.randint_like(ring, NODES), ring]),
        "weights": lambda: torch.rand(EDGES),
        "attributes": lambda: torch.rand(EDGES, 3),
        "relations": lambda: torch.randint(3, (EDGES,)),
        "x_of_kinds": lambda: {"a": torch.randn(NODES, D), "b": torch.randn(NODES + 2, D)},
        "edges_of_kinds": lambda: {kind: edges() for kind in KINDS[1]},
    }[name]()


def promised_shares():
    manual = (Path(__file__).parents[2] / "docs/pyg.md").read_text()
    return {
        name: share.lower()
        for share, names in re.findall(r"^\| (Fused|Partly|Left)\b.*\|(.*)\|$", manual, re.M)
        for name in re.findall(r"`(\w+)`", names)
    }


def test_no_layer_is_missing():
    names = {getattr(conv, name).__name__ for name in conv.classes}
    assert names - NEED_A_PACKAGE - PASS_NO_MESSAGES <= LAYERS.keys() == promised_shares().keys()


@only("cpu", "cuda")
@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_and_runs_as_the_manual_says(name, device):
    if not hasattr(conv, name) or (name, device) == ("MeshCNNConv", "cuda"):
        pytest.skip("this PyG has no such layer, or none for this device")
    (arguments, names), kind = LAYERS[name], getattr(conv, name)
    dtype = torch.float32 if name == "MeshCNNConv" else torch.float64  # it knows no other

    def moved(each):
        return (
            each.to(device, dtype).requires_grad_() if each.is_floating_point() else each.to(device)
        )

    layers = twins(kind(*(arguments() if callable(arguments) else arguments)), device, dtype)
    given = tree_map_only(torch.Tensor, moved, [*map(make_input, names.split())])
    # On torch 2.9, the angle of a self-loop has NaN for a gradient.
    has_nan = name == "PPFConv" and torch.__version__ < "2.10"
    assert share_of_ours(*layers, *given, equal_nan=has_nan) == promised_shares()[name]
