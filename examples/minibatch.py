"""Trains a PyG model on sampled neighbourhoods, plain and accelerated, to the same loss.

python examples/minibatch.py [--steps 30]
"""

import argparse
import copy
import time

import torch
from torch import Tensor, nn
from torch_geometric.nn import GATv2Conv, SAGEConv

import torch_gpuops as gpuops

NODES, CLASSES, WIDTH, DEGREE = 20_000, 10, 128, 40
SEEDS, FAN_OUT = 512, 10


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = SAGEConv(WIDTH, WIDTH, "max")
        self.second = GATv2Conv((WIDTH, WIDTH), WIDTH // 4, heads=4, add_self_loops=False)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, blocks: list[tuple[Tensor, Tensor]]) -> Tensor:
        for layer, (edge_index, targets) in zip((self.first, self.second), blocks, strict=True):
            x = layer((x, x[targets]), edge_index).relu()
        return self.head(x)


def sample(neighbours: Tensor, seeds: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The nodes of two hops, and each hop's edges with its targets' places among its sources."""
    nodes = seeds
    blocks: list[tuple[Tensor, Tensor]] = []
    for _ in range(2):
        count = len(nodes)
        picked = neighbours[nodes].gather(1, torch.randint(DEGREE, (count, FAN_OUT))).flatten()
        nodes, places = torch.cat([nodes, picked]).unique(return_inverse=True)
        target = torch.arange(count).repeat_interleave(FAN_OUT)
        blocks.insert(0, (torch.stack([places[count:], target]), places[:count]))
    return nodes, blocks


def train(model: Model, steps: int) -> tuple[float, float]:
    """The mean loss of the last five steps, and the seconds that all took."""
    torch.manual_seed(1)
    labels = torch.arange(NODES) % CLASSES
    x = torch.randn(NODES, WIDTH) + 0.5 * torch.randn(CLASSES, WIDTH)[labels]
    # Each node's neighbours are of its own class.
    neighbours = torch.randint(NODES // CLASSES, (NODES, DEGREE)) * CLASSES + labels.unsqueeze(1)
    optimizer, losses, start = torch.optim.SGD(model.parameters(), 0.05), [], time.perf_counter()
    for _ in range(steps):
        seeds = torch.randperm(NODES)[:SEEDS]
        nodes, blocks = sample(neighbours, seeds)
        loss = nn.functional.cross_entropy(model(x[nodes], blocks), labels[seeds])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses[-5:]) / 5, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    plain = Model()
    ours = gpuops.accelerate(copy.deepcopy(plain))  # the one line
    for name, model in (("plain", plain), ("accelerated", ours)):
        train(copy.deepcopy(model), 2)  # to warm up
        loss, seconds = train(model, steps)
        print(f"{name}: loss {loss:.4f}, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
