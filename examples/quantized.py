"""Quantises a published model as it loads, and prints its perplexity, size and speed.

python examples/quantized.py
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_gpuops.transformers import load_quantized

WINDOW, NEW_TOKENS = 512, 32


@torch.no_grad()
def describe(model: Any, tokens: Tensor) -> str:
    losses = [model(row[None], labels=row[None]).loss for row in tokens.split(WINDOW)]
    start = time.perf_counter()
    model.generate(tokens[None, :8], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    rate = NEW_TOKENS / (time.perf_counter() - start)
    perplexity, megabytes = torch.stack(losses).mean().exp(), model.get_memory_footprint() / 1e6
    return f"perplexity {perplexity:6.2f}, {megabytes:4.0f} MB, {rate:3.0f} tokens a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192, help="of Python's language reference")
    parser.add_argument("--formats", nargs="+", default=["fp8", "int4", "mxfp4"])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = "\n".join(topics.values())[: 8 * options.tokens]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, truncation=True, max_length=options.tokens).input_ids)
    plain = AutoModelForCausalLM.from_pretrained(options.model, device_map=device)
    print(f"plain  {describe(plain, tokens.to(device))}")
    del plain
    for format in options.formats:
        model = load_quantized(options.model, format, device_map=device)
        print(f"{format:6} {describe(model, tokens.to(device))}")


if __name__ == "__main__":
    main()
