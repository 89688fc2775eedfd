"""A top-k mixture-of-experts layer, forward and backward, checked against plain PyTorch.

python examples/moe.py
"""

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops


class MixtureOfExperts(nn.Module):
    """Each token goes through the SwiGLU networks of the `top_k` experts that its router picks."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = self.router(x).topk(self.top_k)
        return scores.softmax(-1), ids

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        return gpuops.moe(x, self.up, self.down, ids, weights, transpose_weight=True)

    def forward_in_plain_pytorch(self, x: Tensor) -> Tensor:
        """Every expert on every token, most with a weight of zero."""
        weights, ids = self.route(x)
        shares = weights.new_zeros(len(x), len(self.up)).scatter(1, ids, weights)
        gate, value = (x @ self.up.mT).chunk(2, -1)
        return ((nn.functional.silu(gate) * value) @ self.down.mT * shares.T[:, :, None]).sum(0)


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
