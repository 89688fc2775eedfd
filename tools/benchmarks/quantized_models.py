"""Whole models on quantised weights, beside the same ones expanded to bfloat16."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import torch_gpuops as gpuops

from .case import Case, Data, Function
from .loss_models import random_model, train

_CACHED_TOKENS = 512
_LLAMA_8B = {"intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256}


def _packed_twin(plain: Any, format: Any) -> Any:
    """As load_quantized would leave it. The plain model gets the weights that it stands for."""
    from torch_gpuops._loading.schemes import new_scheme
    from torch_gpuops._loading.slots import finish, slots_of

    twin = copy.deepcopy(plain, {id(each): each for each in plain.parameters()})
    scheme = new_scheme(format, 32 if format == "mxfp4" else 128, plain.config.model_type)
    wanted = "experts" if format == "mxfp4" else "layers"
    slots = (slot for slot in slots_of(twin) if wanted in slot.path)
    for _, group in itertools.groupby(slots, lambda slot: slot.path):
        own = list(group)
        for slot in own:
            weight = getattr(slot.module, slot.name).data
            weight = weight.mT if slot.is_transposed else weight
            packed = gpuops.quantize(weight, format)
            weight.copy_(packed.dequantize(weight.dtype))
            slot.store(packed, scheme)
        finish(own, scheme)
    return twin


def _decoding(count: int, data: Data) -> Case:
    """So many greedy tokens. The host waits for the device only after the last."""
    from transformers import StaticCache

    plain = random_model("llama", data, **_LLAMA_8B).eval()
    packed, token = _packed_twin(plain, "int4"), data.index(1000, 1, 1)

    def stepper(model: Any, mode: str | None = None) -> Function:
        cache, turns = StaticCache(model.config, _CACHED_TOKENS), itertools.count(1)
        forward = torch.compile(model.forward, mode=mode, fullgraph=True) if mode else model

        def logits_after(last: Tensor) -> Tensor:
            turn = next(turns)
            if turn % _CACHED_TOKENS == 0:
                cache.reset()
            # As in generate, an eager call makes the cache's tensors.
            return (model if turn == 1 else forward)(last, past_key_values=cache).logits.float()

        @torch.no_grad()
        def step() -> Tensor:
            first = logits = logits_after(token)
            for _ in range(count - 1):
                logits = logits_after(logits.argmax(-1))
            return first

        return step

    peer = stepper(plain)
    return Case(
        tuple,
        stepper(packed),
        {"plain": peer},
        0,
        peer,
        compile_model=lambda: (
            stepper(packed, "reduce-overhead"),
            stepper(plain, "reduce-overhead"),
        ),
        max_error=0.1,
    )


def _lora(data: Data) -> Case:
    import peft

    plain = random_model(
        "gpt_oss", data, num_hidden_layers=6, num_local_experts=32, use_cache=False
    )
    settings = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    peft.inject_adapter_in_model(settings, plain)
    packed, tokens = _packed_twin(plain, "mxfp4"), data.index(plain.config.vocab_size, 4, 1024)
    peer = partial(train, plain, tokens)
    ours = partial(train, packed, tokens)
    return Case(tuple, ours, {"plain": peer}, 0, peer, compiles=False, is_step=True, max_error=1e-2)


def quantized_model_rows(data: Data) -> dict[str, Callable[[], Case]]:
    if data.device != "cuda" or not find_spec("transformers"):
        return {}
    rows: dict[str, Callable[[], Case]] = {
        "Llama 3 8B int4, a token": partial(_decoding, 1, data),
        "Llama 3 8B int4, 16 tokens": partial(_decoding, 16, data),
    }
    if find_spec("peft"):
        rows["gpt-oss-20b, 6 layers, LoRA"] = partial(_lora, data)
    return rows
