"""A language model's training step without its optimizer: accelerate beside Liger and Inductor."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_gpuops as gpuops

from .case import Case, Data, Function

_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_MODELS = {
    "cuda": {
        "Llama 3.2 1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128_256),
        "Qwen3 0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936),
        # The experts' sizes are the configuration's defaults.
        "Qwen3-30B-A3B, 4 layers": ("qwen3_moe", 2048, 6144, 4, 32, 4, 128, 151_936),
    },
    "cpu": {"SmolLM2-135M, 2 layers": ("llama", 576, 1536, 2, 9, 3, 64, 49_152)},
}


def random_model(kind: str, data: Data, **settings: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(data.device):
        config = AutoConfig.for_model(kind, **settings)
        return AutoModelForCausalLM.from_config(config, dtype=data.dtype)


def train(model: Any, tokens: Tensor) -> Tensor:
    # As in a training loop, the output lives until backward is done.
    output = model(tokens, labels=tokens)
    output.loss.backward()
    model.zero_grad()
    return output.loss.detach()


def _with_liger(kind: str, model: Any, tokens: Tensor) -> Function:
    """Liger patches the model's module too, which the rivals must not see."""
    import liger_kernel.transformers as liger

    names = vars(importlib.import_module(type(model).__module__))
    with mock.patch.dict(names):
        getattr(liger, f"apply_liger_kernel_to_{kind}")(model=model, swiglu="moe" not in kind)
        rotary = {"apply_rotary_pos_emb": names["apply_rotary_pos_emb"]}
    return mock.patch.dict(names, rotary)(lambda: train(model, tokens))


def _with_compiled_layers(model: Any) -> Any:
    for layer in model.model.layers:
        layer.compile()
    return model


def _case(kind: Any, *sizes: int, keep_logits: bool, data: Data) -> Case:
    settings = dict(zip(_NAMES, sizes, strict=True))
    plain = random_model(
        kind, data, **settings, tie_word_embeddings="moe" not in kind, use_cache=False
    )
    tokens = data.index(sizes[-1], *((8, 1024) if data.device == "cuda" else (2, 512)))

    def twin() -> Any:
        return copy.deepcopy(plain, {id(each): each for each in plain.parameters()})

    def ours() -> Any:
        return gpuops.accelerate(twin(), keep_logits=keep_logits)

    def compile_both() -> tuple[Function, Function]:
        models = _with_compiled_layers(ours()), _with_compiled_layers(twin())
        models[1].loss_function = torch.compile(models[1].loss_function)
        return partial(train, models[0], tokens), partial(train, models[1], tokens)

    peers: dict[str, Function] = {"plain": partial(train, plain, tokens)}
    if data.device == "cuda" and find_spec("liger_kernel") and not keep_logits:
        peers["Liger"] = _with_liger(kind, twin(), tokens)
    return Case(
        tuple,
        partial(train, ours(), tokens),
        peers,
        0,
        peers["plain"],
        compiles=not keep_logits,
        compile_model=compile_both,
        max_error=1e-2,
    )


def training_rows(data: Data) -> dict[str, Callable[[], Case]]:
    return {
        name + suffix: partial(_case, *sizes, keep_logits=not suffix, data=data)
        for name, sizes in _MODELS[data.device].items()
        for suffix in ("", ", no logits")
    }
