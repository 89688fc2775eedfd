"""A click model whose 26 tables are looked up in one call.

python examples/recommender.py
"""

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

TABLE_ROWS = [20 + 15 * table**2 for table in range(26)]
WIDTH, BATCH = 16, 512


class ClickModel(nn.Module):
    """The tables lie end to end in one EmbeddingBag, and each sample has a bag for each."""

    def __init__(self, bags: type[nn.EmbeddingBag]) -> None:
        super().__init__()
        self.tables = bags(sum(TABLE_ROWS), WIDTH, mode="mean")
        nn.init.normal_(self.tables.weight, std=0.05)
        self.top = nn.Sequential(
            nn.Linear(len(TABLE_ROWS) * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor, starts: Tensor) -> Tensor:
        return self.top(self.tables(ids, starts).view(-1, len(TABLE_ROWS) * WIDTH)).squeeze(1)


def random_batch() -> tuple[Tensor, Tensor, Tensor]:
    """Ids, where each bag starts, and clicks. An even first id in the first table makes a click."""
    rows = torch.tensor(TABLE_ROWS)
    lengths = torch.randint(0, 4, (BATCH, len(rows)))
    lengths[:, 0] = 1
    tables = torch.repeat_interleave(lengths.flatten()) % len(rows)
    own_ids = (rows[tables] ** torch.rand(len(tables))).long() - 1
    starts = lengths.flatten().cumsum(0) - lengths.flatten()
    clicks = own_ids[starts[:: len(rows)]] % 2 == 0
    return own_ids + (rows.cumsum(0) - rows)[tables], starts, clicks.float()


def train(bags: type[nn.EmbeddingBag], device: str) -> list[float]:
    torch.manual_seed(0)
    model = ClickModel(bags).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    losses = []
    for _ in range(100):
        ids, starts, clicks = (each.to(device) for each in random_batch())
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids, starts), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    losses, plain_losses = train(gpuops.nn.EmbeddingBag, device), train(nn.EmbeddingBag, device)
    for step in (0, 49, 99):
        print(f"step {step + 1:3}: loss {losses[step]:.5f}, plain PyTorch {plain_losses[step]:.5f}")
    torch.testing.assert_close(losses, plain_losses, rtol=0, atol=0.01)
    if losses[-1] > losses[0] / 2:
        raise SystemExit("The model did not learn.")


if __name__ == "__main__":
    main()
