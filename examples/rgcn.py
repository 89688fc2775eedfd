"""A relational graph network that trains to the same bits on every run.

python examples/rgcn.py
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops


class Graph(NamedTuple):
    """Edges are sorted by relation, and `offsets` says where each relation's end."""

    features: Tensor
    labels: Tensor
    sources: Tensor
    targets: Tensor
    offsets: Tensor
    scales: Tensor  # one over the root of each node's number of incoming edges
    lengths: list[int]


def generate_graph(
    nodes: int,
    edges: int,
    relations: int,
    width: int,
    device: str,
    dtype: torch.dtype = torch.float32,
) -> Graph:
    """A node's label is the sign of its neighbours' first feature, flipped along odd relations."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(nodes, width, generator=generator)
    sources, targets = torch.randint(nodes, (2, edges), generator=generator)
    kinds = torch.randint(relations, (edges,), generator=generator).sort().values
    votes = torch.bincount(targets, features[sources, 0] * (1 - kinds % 2 * 2), nodes)
    lengths = torch.bincount(kinds, minlength=relations)
    scales = torch.bincount(targets, minlength=nodes).clamp(min=1).rsqrt()[:, None]
    return Graph(
        features.to(device, dtype),
        (votes > 0).long().to(device),
        sources.to(device),
        targets.to(device),
        lengths.cumsum(0).to(device, torch.int32),
        scales.to(device, dtype),
        lengths.tolist(),
    )


def sum_messages(h: Tensor, weight: Tensor, graph: Graph) -> Tensor:
    messages = gpuops.grouped_matmul(h, weight, graph.offsets, graph.sources)
    return gpuops.scatter_sum(messages, graph.targets, h.shape[0])


def sum_messages_in_plain_pytorch(h: Tensor, weight: Tensor, graph: Graph) -> Tensor:
    rows = h.index_select(0, graph.sources)
    if h.is_cuda and h.dtype == torch.bfloat16:
        messages = torch._grouped_mm(rows, weight, graph.offsets)
    else:
        groups = zip(rows.split(graph.lengths), weight.unbind(), strict=True)
        messages = torch.cat([group @ w for group, w in groups])
    return torch.zeros_like(h).index_add(0, graph.targets, messages)


class RelationalNetwork(nn.Module):
    def __init__(self, relations: int, width: int, layers: int = 2) -> None:
        super().__init__()
        self.along_edges = nn.ParameterList(
            torch.randn(relations, width, width) / width for _ in range(layers)
        )
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.classify = nn.Linear(width, 2)

    def forward(
        self, graph: Graph, aggregate: Callable[[Tensor, Tensor, Graph], Tensor] = sum_messages
    ) -> Tensor:
        h = graph.features
        for weight, own in zip(self.along_edges, self.own, strict=True):
            h = nn.functional.gelu(own(h) + aggregate(h, weight, graph) * graph.scales)
        return self.classify(h)


def loss_of(logits: Tensor, graph: Graph) -> Tensor:
    # On a GPU, cross_entropy's own mean is not promised to be deterministic.
    return nn.functional.cross_entropy(logits.float(), graph.labels, reduction="none").mean()


def train(
    graph: Graph, aggregate: Callable[[Tensor, Tensor, Graph], Tensor]
) -> tuple[list[float], str]:
    """The loss at each step, and a digest of the final weights."""
    torch.manual_seed(0)
    network = RelationalNetwork(len(graph.lengths), graph.features.shape[1]).to(graph.labels.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    losses = []
    for _ in range(30):
        loss = loss_of(network(graph, aggregate), graph)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = nn.utils.parameters_to_vector(network.parameters()).detach().view(torch.uint8)
    return losses, hashlib.sha256(bytes(weights.tolist())).hexdigest()[:16]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graph = generate_graph(nodes=5000, edges=40_000, relations=8, width=32, device=device)
    (losses, digest), (_, again) = train(graph, sum_messages), train(graph, sum_messages)
    plain_losses, _ = train(graph, sum_messages_in_plain_pytorch)
    for step in (0, 9, 19, 29):
        print(f"step {step + 1:2}: loss {losses[step]:.5f}, plain PyTorch {plain_losses[step]:.5f}")
    print(f"weights of two runs: {digest} and {again}")
    torch.testing.assert_close(losses, plain_losses, rtol=1e-3, atol=0)
    if digest != again or losses[-1] > losses[0] / 2:
        raise SystemExit("The runs differ, or the network did not learn.")


if __name__ == "__main__":
    main()
