"""A small DLRM whose 26 tables are looked up in one call, and updated in another.

python examples/recommender.py
"""

import time

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

ROWS = [20 + 15 * table**3 for table in range(26)]
WIDTHS = [(16, 6, 16, 1, 48)[table % 5] for table in range(26)]
BATCH, STEPS, DENSE_FEATURES, SHARED_WIDTH = 512, 60, 13, 16


class LoopedBags(nn.ModuleList):
    """What gpuops.nn.EmbeddingBags replaces."""

    def forward(self, ids: list[Tensor], starts: list[Tensor]) -> Tensor:
        return torch.cat([bag(*own) for bag, *own in zip(self, ids, starts, strict=True)], 1)


class DLRM(nn.Module):
    def __init__(self, join: type[nn.ModuleList]) -> None:
        super().__init__()
        sizes = zip(ROWS, WIDTHS, strict=True)
        self.tables = join(nn.EmbeddingBag(*size, mode="sum", sparse=True) for size in sizes)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.01)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, SHARED_WIDTH), nn.ReLU())
        # Features of mixed widths interact through projections of one width.
        self.project = nn.Linear(sum(WIDTHS), 7 * SHARED_WIDTH, bias=False)
        width = SHARED_WIDTH + sum(WIDTHS) + 8 * 8
        self.top = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, ids: list[Tensor], starts: list[Tensor]) -> Tensor:
        bottom, bags = self.bottom(dense), self.tables(ids, starts)
        features = torch.cat([bottom, self.project(bags)], 1).view(-1, 8, SHARED_WIDTH)
        pairs = (features @ features.mT).flatten(1)
        return self.top(torch.cat([bottom, bags, pairs], 1)).squeeze(1)


def random_batch(device: str) -> tuple[Tensor, list[Tensor], list[Tensor], Tensor]:
    """Dense features, each table's ids and starts, and clicks, which the first table decides."""
    lengths = torch.randint(0, 8, (len(ROWS), BATCH))
    lengths[0] = 1
    counts = zip(ROWS, lengths.sum(1).tolist(), strict=True)
    ids = [(rows ** torch.rand(count) - 1).long().to(device) for rows, count in counts]
    starts = list((lengths.cumsum(1) - lengths).to(device))
    return torch.randn(BATCH, DENSE_FEATURES).to(device), ids, starts, (ids[0] % 2).float()


def train(is_ours: bool, device: str) -> tuple[list[float], float]:
    """The losses, and the seconds that the steps took."""
    torch.manual_seed(0)
    model = DLRM(gpuops.nn.EmbeddingBags if is_ours else LoopedBags).to(device)
    adagrad = gpuops.optim.Adagrad if is_ours else torch.optim.Adagrad
    optimizer = adagrad(model.parameters(), lr=0.02, eps=1e-3)
    batches, losses = [random_batch(device) for _ in range(STEPS)], []
    start = time.perf_counter()
    for *inputs, clicks in batches:
        loss = nn.functional.binary_cross_entropy_with_logits(model(*inputs), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.sparse.check_sparse_tensor_invariants.disable()  # or PyTorch's Adagrad warns
    (first, _), (losses, seconds), (plain, plain_seconds) = (
        train(is_ours, device) for is_ours in (True, True, False)
    )
    for step in (0, STEPS // 2 - 1, STEPS - 1):
        print(f"step {step + 1:3}: loss {losses[step]:.5f}, plain PyTorch {plain[step]:.5f}")
    print(f"{STEPS} steps took {seconds:.2f} s, and {plain_seconds:.2f} s in plain PyTorch.")
    torch.testing.assert_close(losses, plain, rtol=0, atol=1e-3)
    if losses != first:
        raise SystemExit("Two runs gave different losses.")
    print("Two runs gave the same bits.")


if __name__ == "__main__":
    main()
