"""A graph attention network that trains to the same bits on every run.

python examples/gat.py
"""

import hashlib
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops


class GraphAttention(nn.Module):
    """PyG's GATConv without self-loops, with the same state_dict. It stores no row for an edge."""

    def __init__(self, features: int, width: int, heads: int) -> None:
        super().__init__()
        self.lin = nn.Linear(features, heads * width, bias=False)
        self.att_src = nn.Parameter(torch.randn(1, heads, width) / width)
        self.att_dst = nn.Parameter(torch.randn(1, heads, width) / width)
        self.bias = nn.Parameter(torch.zeros(heads * width))

    def forward(self, x: Tensor, graph: gpuops.Graph) -> Tensor:
        h = self.lin(x).unflatten(1, self.att_src.shape[1:])
        scores = graph.at_source((h * self.att_src).sum(2))
        scores = scores + graph.at_target((h * self.att_dst).sum(2))
        attention = graph.softmax(nn.functional.leaky_relu(scores, 0.2))
        return graph.aggregate(h, attention).flatten(1) + self.bias


def communities(nodes: int, edges: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy features, edges that mostly stay within a class, and the classes."""
    source, target = torch.randint(nodes, (2, edges))
    near = source - source % classes + target % classes
    source = torch.where(torch.rand(edges) < 0.8, near, source)
    labels = torch.arange(nodes) % classes
    return (
        torch.eye(classes, 16)[labels] + torch.randn(nodes, 16),
        torch.stack([source, target]),
        labels,
    )


def train(x: Tensor, graph: gpuops.Graph, labels: Tensor) -> tuple[float, str]:
    """The final accuracy, and a digest of the weights."""
    torch.manual_seed(0)
    layers = nn.ModuleList([GraphAttention(16, 8, 4), GraphAttention(32, 4, 1)]).to(x.device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.02)
    for _ in range(30):
        logits = layers[1](nn.functional.elu(layers[0](x, graph)), graph)
        optimizer.zero_grad()
        # On a GPU, cross_entropy's own mean is not promised to be deterministic.
        nn.functional.cross_entropy(logits, labels, reduction="none").mean().backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(layers.parameters()).detach().view(torch.uint8)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    return accuracy, hashlib.sha256(bytes(weights.tolist())).hexdigest()[:16]


def compare_with_pyg(x: Tensor, edge_index: Tensor, graph: gpuops.Graph) -> None:
    from torch_geometric.nn import GATConv

    ours = GraphAttention(16, 8, 4).to(x.device)
    theirs = GATConv(16, 8, 4, add_self_loops=False).to(x.device)
    theirs.load_state_dict(ours.state_dict())
    outcomes = []
    for layer, edges in ((ours, graph), (theirs, edge_index)):
        result = layer(x, edges)
        result.square().mean().backward()
        outcomes.append([result, {name: each.grad for name, each in layer.named_parameters()}])
    torch.testing.assert_close(*outcomes)
    print("results and gradients match PyG's GATConv")


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, edge_index, labels = (each.to(device) for each in communities(4000, 50_000, 4))
    graph = gpuops.Graph(edge_index[0], edge_index[1], len(x))
    (accuracy, digest), (_, again) = train(x, graph, labels), train(x, graph, labels)
    print(f"accuracy {accuracy:.3f}; weights of two runs: {digest} and {again}")
    if digest != again or accuracy < 0.9:
        raise SystemExit("The runs differ, or the network did not learn.")
    if find_spec("torch_geometric"):
        compare_with_pyg(x, edge_index, graph)


if __name__ == "__main__":
    main()
