"""Other people's models with random weights: accelerate and our backend, beside plain PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

from .case import Case, Data
from .graph_cases import power_law, random_edges

Model = tuple[nn.Module, tuple[Any, ...]]
# Whole models round differently at every step, so only gross errors show here.
_MAX_ERROR = {torch.bfloat16: 0.05, torch.float32: 1e-3}
_LLAMA = {"hidden_size": 2048, "num_attention_heads": 32, "vocab_size": 32_000}
_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": {},
    "gpt2": {},
    "llama": _LLAMA | {"intermediate_size": 8192, "num_hidden_layers": 8},
    "qwen3_moe": _LLAMA
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 4},
}


def _transformer(kind: str, batch: int, length: int, changes: dict[str, int], data: Data) -> Model:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    config = AutoConfig.for_model(kind, use_cache=False, **_CONFIGS[kind] | changes)
    auto: Any = AutoModelForMaskedLM if kind == "bert" else AutoModelForCausalLM
    return auto.from_config(config), (data.index(config.vocab_size, batch, length),)


def _graph_network(kind: str, nodes: int, edges: int, data: Data) -> Model:
    from torch_geometric.nn import models

    model = getattr(models, kind)(128, 128, 3, **({"heads": 4} if kind == "GAT" else {}))
    return model, (data(nodes, 128), torch.stack(random_edges(data, nodes, edges)))


def _densenet(data: Data) -> Model:
    from torchvision.models import densenet121

    return densenet121(), (data(64, 3, 224, 224),)


def _recommender(batch: int, data: Data) -> Model:
    """It needs only torch."""
    model = nn.Sequential(
        nn.EmbeddingBag(50_000, 64),
        nn.Unflatten(0, (-1, 26)),
        nn.Flatten(),
        nn.Linear(26 * 64, 256),
        nn.GELU(),
        nn.Linear(256, 1),
    )
    return model, (power_law(data, 50_000, batch * 26 * 20, 1.05).view(-1, 20),)


def _case(make: Callable[[Data], Model], data: Data, step_kind: str) -> Case:
    with torch.device(data.device):
        plain, inputs = make(data)
    # Without dropout, so that results can be compared.
    plain = plain.to(data.dtype).eval()
    ours = gpuops.accelerate(copy.deepcopy(plain))

    def step(model: Any) -> Tensor:
        if step_kind == "generate":
            options = {"min_new_tokens": 32, "max_new_tokens": 32, "use_cache": True}
            # With random weights, rounding soon changes the text. Only the prompt is compared.
            return model.generate(inputs[0][:1, :32], **options)[:, :32].float()
        with torch.set_grad_enabled(step_kind == "training"):
            output = model(*inputs)
            result = getattr(output, "logits", output)
            if step_kind == "training":
                torch.autograd.grad(result, list(model.parameters()), result.detach())
        return result.detach()[:1].float()

    return Case(
        tuple,
        partial(step, ours),
        {"plain": partial(step, plain)},
        moved_bytes=0,
        reference=partial(step, plain),
        max_error=_MAX_ERROR[data.dtype],
        compiles=step_kind != "generate",
        compile_model=lambda: (
            partial(step, torch.compile(plain, backend="gpuops")),
            partial(step, torch.compile(plain)),
        ),
    )


def unmodified_rows(device: str) -> dict[str, Callable[[], Case]]:
    """A model whose library is not installed is left out."""
    on_gpu = device == "cuda"
    f32, bf16 = Data(device, torch.float32), Data(device, torch.bfloat16)
    models: list[tuple[str, Callable[[Data], Model], list[Data]]] = [
        ("recommender", partial(_recommender, 8192 if on_gpu else 512), [f32])
    ]
    if find_spec("transformers"):
        batches = {"bert": (32, 256), "gpt2": (8, 1024), "llama": (8, 1024), "qwen3_moe": (8, 1024)}
        small = {"num_hidden_layers": 2}
        for kind in batches if on_gpu else ["bert", "gpt2"]:
            sizes, changes = (batches[kind], {}) if on_gpu else ((1, 64), small)
            dtypes = [bf16] if kind == "qwen3_moe" else [f32, bf16]
            models.append((kind, partial(_transformer, kind, *sizes, changes), dtypes))
    if find_spec("torch_geometric"):
        sizes = (170_000, 2_300_000) if on_gpu else (10_000, 140_000)
        for kind in ("GCN", "GraphSAGE", "GAT"):
            models.append((kind, partial(_graph_network, kind, *sizes), [f32]))
    if find_spec("torchvision") and on_gpu:
        models.append(("densenet", _densenet, [f32, bf16]))
    return {
        f"{name} {str(data.dtype).removeprefix('torch.')} {step}": partial(_case, make, data, step)
        for name, make, dtypes in models
        for data in dtypes
        for step in ["inference", "training", "generate"][: 2 + (name == "qwen3_moe")]
    }
