"""Training steps of PyG's layers, on whole graphs and on mini-batches with new edges each time."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.utils import dropout_edge, to_torch_csr_tensor

from .case import Data
from .steps import Training

_ATOMS, _BONDS = 26, 56
_BATCHES = 4


def _edges(data: Data, sources: int, targets: int, count: int) -> Tensor:
    return torch.stack([data.index(sources, count), data.index(targets, count)])


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))


class _Stack(nn.Module):
    def __init__(self, make: Callable[[], nn.Module], depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(make() for _ in range(depth))

    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *edges).relu()
        return x


class _Molecules(nn.Module):
    def __init__(self, make: Callable[[], nn.Module], width: int, has_forces: bool) -> None:
        super().__init__()
        self.embed, self.stack = nn.Linear(3, width), _Stack(make, 4)
        self.head, self.has_forces = nn.Linear(width, 1), has_forces

    def forward(self, positions: Tensor, molecule: Tensor, *edges: Tensor) -> Tensor:
        positions = positions.detach().requires_grad_(self.has_forces)
        atoms = self.stack(self.embed(positions), *edges)
        energy = self.head(pyg.global_mean_pool(atoms, molecule, len(molecule) // _ATOMS))
        if self.has_forces:
            return torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]
        return energy


def _molecule_batch(data: Data, count: int) -> tuple[Tensor, Tensor, Tensor]:
    numbers = torch.arange(count, device=data.device)
    bonds = (
        _edges(data, _ATOMS, _ATOMS, count * _BONDS) + numbers.repeat_interleave(_BONDS) * _ATOMS
    )
    return data(count * _ATOMS, 3), numbers.repeat_interleave(_ATOMS), bonds


def _molecules(kind: str, count: int, width: int, data: Data) -> Training:
    degrees = torch.tensor([12, 25, 27, 19, 10, 7])
    towers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    make = {
        "GCN": lambda: pyg.GCNConv(width, width),
        "GINE": lambda: pyg.GINEConv(_mlp(width)),
        "PNA": lambda: pyg.PNAConv(width, width, *towers, degrees, towers=5, divide_input=True),
    }.get(kind, lambda: pyg.GINConv(_mlp(width)))
    attributes = [data(count * _BONDS, width)] * (kind == "GINE")
    batches = [(*_molecule_batch(data, count), *attributes) for _ in range(_BATCHES)]
    return Training(_Molecules(make, width, kind == "forces"), batches)


def _all_pairs(positions: Tensor, molecule: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for SchNet's radius graph, which needs another library."""
    target = torch.arange(len(molecule), device=molecule.device).repeat_interleave(_ATOMS // 2)
    steps = torch.arange(len(target), device=molecule.device) % (_ATOMS // 2) + 1
    source = molecule[target] * _ATOMS + (target + steps) % _ATOMS
    return torch.stack([source, target]), (positions[source] - positions[target]).norm(dim=1)


def _schnet(count: int, data: Data) -> Training:
    batches = [_molecule_batch(data, count)[:2] for _ in range(_BATCHES)]
    elements = data.index(9, count * _ATOMS) + 1
    return Training(pyg.SchNet(interaction_graph=_all_pairs), [(elements, *b) for b in batches])


class _Blocks(_Stack):
    def forward(self, x: Tensor, *blocks: Any) -> Tensor:
        for layer, (edges, targets) in zip(self.layers, blocks, strict=True):
            x = layer((x, x[:targets]), edges).relu()
        return x


def _sampled(make: Callable[[], nn.Module], seeds: int, data: Data) -> Training:
    fan_outs = 15, 10, 5
    # About half of the sampled neighbours are new.
    nodes = list(accumulate(fan_outs, lambda count, fan: count * (1 + fan // 2), initial=seeds))

    def block(hop: int) -> tuple[Tensor, int]:
        return _edges(data, nodes[hop + 1], nodes[hop], nodes[hop] * fan_outs[hop]), nodes[hop]

    batches = [(data(nodes[3], 128), block(2), block(1), block(0)) for _ in range(_BATCHES)]
    return Training(_Blocks(make, 3), batches)


class _Heterogeneous(nn.Module):
    def __init__(self, kinds: list[Any]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            pyg.HeteroConv({k: pyg.GATConv((64, 64), 64, add_self_loops=False) for k in kinds})
            for _ in range(2)
        )

    def forward(self, x: dict[str, Tensor], edges: dict[Any, Tensor]) -> Tensor:
        for layer in self.layers:
            x = {name: rows.relu() for name, rows in layer(x, edges).items()}
        return torch.cat(list(x.values()))


def _heterogeneous(nodes: int, edges: int, data: Data) -> Training:
    kinds = [(a, "to", b) for a, b in product("abcd", repeat=2) if a != b]
    x = {name: data(nodes, 64) for name in "abcd"}
    batches = [(x, {k: _edges(data, nodes, nodes, edges) for k in kinds}) for _ in range(2)]
    return Training(_Heterogeneous(kinds), batches)


class _OwnLayer(pyg.MessagePassing):
    """As a user would write one."""

    def __init__(self) -> None:
        super().__init__("mean")
        self.linear = nn.Linear(128, 128)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.linear(x))

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return (x_j - x_i).tanh()


class _Dropping(_Stack):
    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        torch.manual_seed(0)  # so that the rivals' results can be compared
        return super().forward(x, dropout_edge(edges[0], 0.1)[0])


class _Autocasting(_Stack):
    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x, *edges)


class _Propagating(_Stack):
    def __init__(self, make: Callable[[], nn.Module], depth: int) -> None:
        super().__init__(make, depth)
        self.linear = nn.Linear(64, 64)

    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        return super().forward(self.linear(x), *edges)


def _whole(
    make: Callable[[], nn.Module],
    sizes: tuple[int, int, int],
    data: Data,
    form: str = "plain",
    stack: type[_Stack] = _Stack,
    depth: int = 3,
) -> Training:
    nodes, count, width = sizes
    edges: Any = _edges(data, nodes, nodes, count)
    if form == "sorted":
        edges = torch_geometric.EdgeIndex(edges, sparse_size=(nodes, nodes)).sort_by("col")[0]
    elif form == "csr":
        edges = to_torch_csr_tensor(edges.flip(0), size=(nodes, nodes))
    error = 0.05 if stack is _Autocasting else 1e-3
    return Training(stack(make, depth), [(data(nodes, width), edges)], max_error=error)


def graph_steps(device: str) -> dict[str, Callable[[Data], Training]]:
    """A CPU gets a quarter of the molecules, and a tenth of the other graphs."""
    few, part = (1, 1) if device == "cuda" else (4, 10)
    middle, narrow, large = (
        (nodes // part, edges // part, width)
        for nodes, edges, width in (
            (100_000, 10**6, 128),
            (70_000, 2 * 10**6, 64),
            (170_000, 2_300_000, 128),
        )
    )
    sage, gcn = partial(pyg.SAGEConv, 128, 128), partial(pyg.GCNConv, 128, 128)
    gat = partial(pyg.GATConv, 128, 32, 4)
    return {
        "molecules GIN": partial(_molecules, "GIN", 128 // few, 64),
        "molecules GCN": partial(_molecules, "GCN", 128 // few, 128),
        "molecules GIN forces": partial(_molecules, "forces", 128 // few, 64),
        "molecules GINE": partial(_molecules, "GINE", 512 // few, 300),
        "molecules PNA": partial(_molecules, "PNA", 512 // few, 80),
        "molecules SchNet": partial(_schnet, 512 // few**2),
        "sampled SAGE": partial(_sampled, sage, 1024 // part),
        "sampled GAT": partial(_sampled, gat, 1024 // part),
        "heterogeneous GAT": partial(_heterogeneous, 20_000 // part, 200_000 // part),
        "SAGE": partial(_whole, sage, middle),
        "SAGE EdgeIndex": partial(_whole, sage, middle, form="sorted"),
        "SAGE CSR": partial(_whole, sage, middle, form="csr"),
        "SAGE max": partial(_whole, partial(sage, "max"), middle),
        "GCN dropout_edge": partial(_whole, gcn, middle, stack=_Dropping),
        "GAT autocast": partial(_whole, gat, middle, stack=_Autocasting),
        "GATv2": partial(_whole, partial(pyg.GATv2Conv, 128, 32, 4), middle),
        "TransformerConv": partial(_whole, partial(pyg.TransformerConv, 128, 32, 4), middle),
        "own layer": partial(_whole, _OwnLayer, middle),
        "LGConv": partial(_whole, pyg.LGConv, narrow, stack=_Propagating),
        "APPNP": partial(_whole, partial(pyg.APPNP, 10, 0.1), narrow, stack=_Propagating, depth=1),
        "GCN large": partial(_whole, gcn, large),
        "GCN cached CSR": partial(_whole, partial(gcn, cached=True), large, form="csr"),
    }
