"""A top-k mixture-of-experts layer, forward and backward, checked against plain PyTorch.

python examples/moe.py
"""

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops


def plain_grouped_matmul(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """PyTorch's fastest way to multiply each group of rows by its own [N, K] weight."""
    if rows.is_cuda and rows.dtype == torch.bfloat16:
        return torch._grouped_mm(rows, weight.mT, offsets)
    groups = rows.tensor_split(offsets[:-1].tolist())
    return torch.cat([group @ w.T for group, w in zip(groups, weight.unbind(), strict=True)])


class MixtureOfExperts(nn.Module):
    """Each token goes through the SwiGLU networks of the `top_k` experts that its router picks."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The choices sorted by expert: their order, their weights, and where each expert's end."""
        scores, experts = self.router(x).topk(self.top_k)
        experts, order = experts.flatten().sort(stable=True)
        numbers = torch.arange(len(self.up), device=x.device)
        offsets = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return order, scores.softmax(-1).flatten().gather(0, order)[:, None], offsets

    @staticmethod
    def activate(hidden: Tensor, weights: Tensor) -> Tensor:
        gate, value = hidden.chunk(2, -1)
        return nn.functional.silu(gate) * value * weights

    def forward(self, x: Tensor) -> Tensor:
        order, weights, offsets = self.route(x)
        tokens = order // self.top_k
        hidden = gpuops.grouped_matmul(x, self.up, offsets, tokens, transpose_weight=True)
        hidden = self.activate(hidden, weights)
        answers = gpuops.grouped_matmul(hidden, self.down, offsets, transpose_weight=True)
        return gpuops.scatter_sum(answers, tokens, x.shape[0])

    def forward_in_plain_pytorch(self, x: Tensor) -> Tensor:
        order, weights, offsets = self.route(x)
        tokens = order // self.top_k
        hidden = plain_grouped_matmul(x.index_select(0, tokens), self.up, offsets)
        answers = plain_grouped_matmul(self.activate(hidden, weights), self.down, offsets)
        return torch.zeros_like(x).index_add(0, tokens, answers)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = MixtureOfExperts(width=256, hidden=128, experts=16, top_k=2).to(device)
    x = torch.randn(2048, 256, device=device, requires_grad=True)
    gradient = torch.randn_like(x)
    leaves = {"input": x, **dict(layer.named_parameters())}

    def results(y: Tensor) -> list[Tensor]:
        return [y, *torch.autograd.grad(y, list(leaves.values()), gradient)]

    names = ["output", *(f"gradient of {name}" for name in leaves)]
    pairs = zip(names, results(layer(x)), results(layer.forward_in_plain_pytorch(x)), strict=True)
    for name, ours, plain in pairs:
        difference = ((ours - plain).norm() / plain.norm()).item()
        print(f"{name:26} differs from plain PyTorch by {difference:.1e}")
        if not difference < 1e-5:
            raise SystemExit("That is more than rounding.")


if __name__ == "__main__":
    main()
