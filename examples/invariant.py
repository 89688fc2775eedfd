"""A switched Qwen3's MLP and experts give one token the same bits in any batch.

The MLP's SiLU is PyTorch's, which on a CPU keeps that only for a width of whole vectors, as here.

python examples/invariant.py
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeMLP

import torch_gpuops as gpuops

TOKENS, WIDTH, EXPERTS = 1000, 1024, 16


def count_versions(layer: Callable[..., Tensor], *inputs: Tensor) -> int:
    """How many different results the first token gets, as the last of batches of many lengths."""
    batches = ([each[:length].flip(0) for each in inputs] for length in (1, 2, 7, 33, 250, TOKENS))
    return len({tuple(layer(*batch)[-1].tolist()) for batch in batches})


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.set_default_dtype(torch.bfloat16 if on_gpu else torch.float32)
    sizes = {"intermediate_size": 4096, "moe_intermediate_size": 512, "num_experts": EXPERTS}
    config = Qwen3MoeConfig(hidden_size=WIDTH, experts_implementation="eager", **sizes)
    model = torch.nn.ModuleDict({"MLP": Qwen3MoeMLP(config), "experts": Qwen3MoeExperts(config)})
    for weight in model.parameters():
        weight.normal_(std=WIDTH**-0.5)
    x = torch.randn(TOKENS, WIDTH)
    weights, ids = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(4)

    def report(label: str) -> None:
        mlp, experts = (
            count_versions(model["MLP"], x),
            count_versions(model["experts"], x, ids, weights),
        )
        print(f"{label}: one token has {mlp} MLP results and {experts} experts' results")

    report("PyTorch")
    os.environ["GPUOPS_MATMUL"] = "invariant"
    gpuops.accelerate(model)
    report("invariant")


if __name__ == "__main__":
    main()
