"""Importing this module registers ``experts_implementation="gpuops"`` with transformers."""

from os import PathLike
from typing import Any

import transformers
from torch.torch_version import TorchVersion
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ._ops.quantized import Format
from ._switch.experts import run_experts

__all__ = ["load_quantized"]

ALL_EXPERTS_FUNCTIONS.register("gpuops", run_experts)

_OLDEST_LOADER = "5.27"


def load_quantized(
    name_or_path: str | PathLike[str],
    format: Format | None = None,
    group_size: int | None = None,
    **options: Any,
) -> Any:
    """``AutoModelForCausalLM.from_pretrained``, with quantised weights kept as they are stored.

    With a ``format``, it quantises a plain checkpoint's linear layers and experts as they load, but
    not the head or the routers.
    """
    if TorchVersion(".".join(transformers.__version__.split(".")[:2])) < _OLDEST_LOADER:
        raise ImportError(
            f"gpuops::load_quantized: it needs transformers {_OLDEST_LOADER} or newer, but this is "
            f"{transformers.__version__}"
        )
    from ._loading.quantizer import load

    return load(name_or_path, format, group_size, options)
