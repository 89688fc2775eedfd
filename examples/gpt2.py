"""GPT-2 on torch_gpuops, with a twin in plain PyTorch.

    python examples/gpt2.py "The meaning of life is" --model distilbert/distilgpt2

gather looks up the embeddings, matmul does every projection and the head, split separates queries,
keys and values, and concat grows the cache. Only published weights and text need transformers.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_gpuops

# Each layer's keys and values so far, as [batch, positions, width].
Cache: TypeAlias = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Config:
    """The defaults are those of the smallest GPT-2."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    epsilon: float = 1e-5


class Operators:
    """The four operators, on our kernels."""

    def gather(self, table: Tensor, index: Tensor) -> Tensor:
        return torch_gpuops.gather(table, index)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch_gpuops.matmul(x, weight, bias, transpose_b=True)

    def split(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return torch_gpuops.split_equal(x, count, -1)

    def concat(self, tensors: list[Tensor], dim: int) -> Tensor:
        return torch_gpuops.concat(tensors, dim)


class PlainOperators(Operators):
    """The same, as they are usually written in PyTorch."""

    def gather(self, table: Tensor, index: Tensor) -> Tensor:
        return functional.embedding(index, table)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def split(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return x.chunk(count, -1)

    def concat(self, tensors: list[Tensor], dim: int) -> Tensor:
        return torch.cat(tensors, dim)


class Projection(nn.Linear):
    def __init__(self, inputs: int, outputs: int, ops: Operators) -> None:
        super().__init__(inputs, outputs)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, config: Config, ops: Operators) -> None:
        super().__init__()
        self.ops, self.heads, width = ops, config.heads, config.width
        self.attention_norm = nn.LayerNorm(width, config.epsilon)
        self.attention_in = Projection(width, 3 * width, ops)
        self.attention_out = Projection(width, width, ops)
        self.mlp_norm = nn.LayerNorm(width, config.epsilon)
        self.mlp_in = Projection(width, 4 * width, ops)
        self.mlp_out = Projection(4 * width, width, ops)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        new, total = queries.shape[1], keys.shape[1]
        q, k, v = (
            t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in (queries, keys, values)
        )
        if new == 1:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        elif new == total:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return mixed.transpose(1, 2).flatten(2)

    def forward(
        self, x: Tensor, past: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        queries, keys, values = self.ops.split(self.attention_in(self.attention_norm(x)), 3)
        if past is not None:
            keys = self.ops.concat([past[0], keys], 1)
            values = self.ops.concat([past[1], values], 1)
        x = x + self.attention_out(self.attend(queries, keys, values))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return x + self.mlp_out(hidden), (keys, values)


class GPT2(nn.Module):
    """With random weights. `plain` gives the twin, which takes the same state_dict."""

    def __init__(self, config: Config, plain: bool = False) -> None:
        super().__init__()
        self.config, self.ops = config, PlainOperators() if plain else Operators()
        self.token_table = nn.Parameter(torch.randn(config.vocabulary, config.width) * 0.02)
        self.position_table = nn.Parameter(torch.randn(config.positions, config.width) * 0.02)
        self.blocks = nn.ModuleList(Block(config, self.ops) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width, config.epsilon)

    def forward(
        self, tokens: Tensor, cache: Cache | None = None, last_only: bool = False
    ) -> tuple[Tensor, Cache]:
        """The logits after each of `tokens` [batch, length], or the last, and the longer cache."""
        start = cache[0][0].shape[1] if cache else 0
        end = start + tokens.shape[1]
        if end > self.config.positions:
            raise ValueError(f"the model takes {self.config.positions} tokens, not {end}")
        x = self.ops.gather(self.token_table, tokens) + self.position_table[start:end]
        longer = []
        for layer, block in enumerate(self.blocks):
            x, present = block(x, cache[layer] if cache else None)
            longer.append(present)
        x = self.final_norm(x[:, -1:] if last_only else x)
        return self.ops.linear(x, self.token_table), longer


@torch.no_grad()
def generate(model: Callable[..., tuple[Tensor, Cache]], prompt: Tensor, count: int) -> Tensor:
    """`prompt` [batch, length] and its `count` likeliest next tokens. `model` may be compiled."""
    pieces, cache = [prompt], None
    for _ in range(count):
        logits, cache = model(pieces[-1], cache, last_only=True)
        pieces.append(logits.argmax(-1))
    return torch.cat(pieces, 1)


PUBLISHED_NAMES = {
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


def load_pretrained(name_or_folder: str, plain: bool = False) -> GPT2:
    """Published weights, by their name on Hugging Face or from a folder."""
    from transformers import GPT2Model

    published = GPT2Model.from_pretrained(name_or_folder)
    given, theirs = published.config, published.state_dict()
    weights = {"token_table": theirs["wte.weight"], "position_table": theirs["wpe.weight"]}
    for kind in ("weight", "bias"):
        weights[f"final_norm.{kind}"] = theirs[f"ln_f.{kind}"]
        for layer in range(given.n_layer):
            for name, their_name in PUBLISHED_NAMES.items():
                # Their matrices are [inputs, outputs], the transpose of nn.Linear's.
                weights[f"blocks.{layer}.{name}.{kind}"] = theirs[
                    f"h.{layer}.{their_name}.{kind}"
                ].t()
    sizes = (given.vocab_size, given.n_positions, given.n_embd, given.n_layer, given.n_head)
    model = GPT2(Config(*sizes, given.layer_norm_epsilon), plain)
    model.load_state_dict(weights)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Continues a text with GPT-2, greedily.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode(options.prompt) or [tokenizer.bos_token_id]
    model = load_pretrained(options.model).to(options.device)
    text = generate(model, torch.tensor([tokens], device=options.device), options.tokens)
    print(tokenizer.decode(text[0].tolist()))


if __name__ == "__main__":
    main()
