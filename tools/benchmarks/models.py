"""The examples as whole models, beside their twins in plain PyTorch."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .case import Case, Function
from .expert_cases import plain_experts

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import gpt2
import moe
import rgcn

# Whole models in bfloat16 round differently at every step, so only gross errors show here.
_MAX_ERROR = {torch.bfloat16: 0.05, torch.float32: 1e-3}


def _case(ours: Function, plain: Function, drive: Function, dtype: torch.dtype) -> Case:
    """drive(forward) takes one step. torch.compile gets only the forward function."""
    return Case(
        tuple,
        partial(drive, ours),
        {"plain": partial(drive, plain)},
        moved_bytes=0,
        reference=partial(drive, plain),
        max_error=_MAX_ERROR[dtype],
        compile_model=lambda: (
            partial(drive, torch.compile(ours)),
            partial(drive, torch.compile(plain)),
        ),
    )


def _experts(device: str, dtype: torch.dtype, tokens: int, *sizes: int) -> Case:
    with torch.device(device):
        layer = moe.MixtureOfExperts(*sizes).to(dtype)
    x = torch.randn(tokens, sizes[0], device=device, dtype=dtype, requires_grad=True)
    gradient = torch.randn_like(x)

    def step(forward: Function) -> Any:
        return torch.autograd.grad(forward(x), [x, *layer.parameters()], gradient)

    def plain(x: Tensor) -> Tensor:
        return plain_experts()(x, layer.up, layer.down, *layer.route(x))

    return _case(layer.forward, plain, step, dtype)


def _qwen3_block(device: str, dtype: torch.dtype, tokens: int) -> Case:
    """transformers' block beside its default: one token is inference, and more a training step."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    import_module("torch_gpuops.transformers")

    def under(implementation: str) -> torch.nn.Module:
        config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)
        config._experts_implementation = implementation
        with torch.device(device):
            return Qwen3MoeSparseMoeBlock(config).to(dtype)

    block, plain = under("gpuops"), under("grouped_mm" if tokens > 1 else "batched_mm")
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    plain.load_state_dict(dict(block.named_parameters()), assign=True)
    x = torch.randn(1, tokens, 2048, device=device, dtype=dtype, requires_grad=True)
    gradient = torch.randn_like(x)

    def step(forward: Function) -> Any:
        if tokens > 1:
            return torch.autograd.grad(forward(x), [x, *block.parameters()], gradient)
        with torch.no_grad():
            return forward(x)

    return _case(block, plain, step, dtype)


def _graph_network(device: str, dtype: torch.dtype, nodes: int, edges: int) -> Case:
    graph = rgcn.generate_graph(nodes, edges, 100, 128, device, dtype)
    network = rgcn.RelationalNetwork(100, 128).to(device, dtype)

    def step(forward: Function) -> Any:
        return torch.autograd.grad(rgcn.loss_of(forward(), graph), list(network.parameters()))

    return _case(
        lambda: network(graph),
        lambda: network(graph, rgcn.sum_messages_in_plain_pytorch),
        step,
        dtype,
    )


def _language_model(device: str, dtype: torch.dtype, batch: int, length: int, steps: int) -> Case:
    """Reads the prompts, then `steps` more tokens one at a time."""
    with torch.device(device):
        ours, plain = (gpt2.GPT2(gpt2.Config(), plain).to(dtype) for plain in (False, True))
    plain.load_state_dict(ours.state_dict())
    prompts = torch.randint(50257, (batch, length), device=device)
    token = prompts[:, :1].clone()

    @torch.no_grad()
    def step(forward: Function) -> Tensor:
        logits, cache = forward(prompts)
        for _ in range(steps):
            logits, cache = forward(token, cache)
        return logits[:, -1].clone()

    return _case(ours, plain, step, dtype)


def model_rows(device: str) -> dict[str, Callable[[], Case]]:
    if device == "cpu":
        where = device, torch.float32
        return {
            "moe step": lambda: _experts(*where, 2048, 512, 256, 32, 4),
            "rgcn step": lambda: _graph_network(*where, 25_000, 100_000),
            "gpt2 32 tokens": lambda: _language_model(*where, 1, 1, 31),
            "gpt2 prompts": lambda: _language_model(*where, 2, 256, 0),
        }
    where = device, torch.bfloat16
    blocks = (
        {"qwen3 block step": 8192, "qwen3 block 1 token": 1} if find_spec("transformers") else {}
    )
    return {
        **{name: partial(_qwen3_block, *where, tokens) for name, tokens in blocks.items()},
        "moe step": lambda: _experts(*where, 8192, 2048, 768, 128, 8),
        "rgcn step": lambda: _graph_network(*where, 500_000, 2_000_000),
        "gpt2 32 tokens": lambda: _language_model(*where, 1, 1, 31),
        "gpt2 prompts": lambda: _language_model(*where, 8, 1024, 0),
    }
