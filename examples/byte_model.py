"""Trains a small byte-level transformer on a text file, and checks it against plain PyTorch.

python examples/byte_model.py TEXT_FILE
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

CONTEXT, WIDTH, HEADS, BATCH = 48, 96, 4, 32

# The same five functions in plain PyTorch.
PLAIN = SimpleNamespace(
    gather=lambda x, index: x[index],
    concat=torch.cat,
    vstack=torch.vstack,
    split=torch.split,
    matmul=lambda a, b, bias=None: a @ b if bias is None else a @ b + bias,
)


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape) * 0.05)

        self.letters, self.start = weight(256, WIDTH - 16), weight(WIDTH - 16)
        self.places = weight(CONTEXT, 16)
        self.attend, self.mix = weight(WIDTH, 3 * WIDTH), weight(WIDTH, WIDTH)
        self.up, self.down = weight(WIDTH, 4 * WIDTH), weight(2 * WIDTH, WIDTH)
        self.head, self.head_bias = weight(WIDTH, 256), weight(256)

    def forward(self, text: Tensor, ops: Any = gpuops) -> Tensor:
        """The scores of each byte of `text`, given those before it."""
        table = ops.vstack([self.letters, self.start])
        before = nn.functional.pad(text[:, :-1], (1, 0), value=256)
        places = self.places[: text.shape[1]].expand(text.shape[0], -1, -1)
        x = ops.concat([ops.gather(table, before), places], -1)

        def normal(values: Tensor) -> Tensor:
            return nn.functional.rms_norm(values, [WIDTH])

        pieces = ops.split(ops.matmul(normal(x), self.attend), WIDTH, -1)
        query, key, value = (piece.unflatten(-1, (HEADS, -1)).transpose(1, 2) for piece in pieces)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = ops.matmul(seen.transpose(1, 2).flatten(2), self.mix, x)
        gate, hidden = ops.split(ops.matmul(normal(x), self.up), 2 * WIDTH, -1)
        x = ops.matmul(nn.functional.silu(gate) * hidden, self.down, x)
        return ops.matmul(normal(x), self.head, self.head_bias)

    def loss(self, text: Tensor, ops: Any = gpuops) -> Tensor:
        return nn.functional.cross_entropy(self(text, ops).flatten(0, 1), text.flatten())


def check_against_plain_pytorch(model: ByteModel, loss: Tensor, batch: Tensor) -> None:
    plain = model.loss(batch, PLAIN)
    ours, theirs = (
        nn.utils.parameters_to_vector(torch.autograd.grad(each, list(model.parameters())))
        for each in (loss, plain)
    )
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    print(f"loss {loss:.6f}, in plain PyTorch {plain:.6f}; gradients differ by {difference:.1e}")
    if not (difference < 1e-4 and torch.isclose(loss, plain, rtol=1e-4)):
        raise SystemExit("That is more than rounding.")


@torch.no_grad()
def continue_text(model: ByteModel, text: Tensor, length: int) -> str:
    for _ in range(length):
        window = nn.functional.pad(text[1 - CONTEXT :], (0, 1))
        chances = (model(window[None])[0, -1] * 2).softmax(0)
        text = gpuops.concat([text, chances.cpu().multinomial(1).to(text.device)])
    return bytes(text.tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a byte-level language model.")
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    try:
        raw = options.text_file.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {options.text_file}: {error.strerror}")
    if len(raw) < CONTEXT:
        parser.error(f"the text needs at least {CONTEXT} bytes, but has {len(raw)}")

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    windows = torch.frombuffer(bytearray(raw), dtype=torch.uint8).to(device).unfold(0, CONTEXT, 1)
    model = ByteModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    compiled_loss = torch.compile(model.loss, fullgraph=True)

    def next_batch() -> Tensor:
        return gpuops.gather(windows, torch.randint(len(windows), (BATCH,))).long()

    print(f"Training on {len(raw):,} bytes, on {device}. The first step compiles.", flush=True)
    started = time.monotonic()
    for step in range(1, options.steps + 1):
        loss = compiled_loss(next_batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0:
            print(
                f"step {step:4}  loss {loss:.3f}  {time.monotonic() - started:5.1f} s", flush=True
            )

    batch = next_batch()
    check_against_plain_pytorch(model, compiled_loss(batch), batch)
    print(f"It goes on: {continue_text(model, batch[0, :24], 100)!r}")


if __name__ == "__main__":
    main()
