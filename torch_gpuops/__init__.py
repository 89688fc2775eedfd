"""Fast split, concat, gather, scatter, matmul, expert and graph operators for PyTorch.

Importing this package registers the operators under ``torch.ops.gpuops``. The functions here call
them, and follow the habits of PyTorch's own.

A function that takes ``out=`` writes there and returns it. ``out`` has the result's shape, dtype
and device, and any strides. It may share no byte with an input or with itself, and such a call has
no gradient.
"""

from . import nn, optim
from ._core.deferred import import_after as _import_after
from ._core.operator import decomposition_table
from ._core.torch_compat import BACKEND_REGISTRY as _BACKEND_REGISTRY
from ._ops.copy import concat, split, split_equal, vstack
from ._ops.gemm import matmul
from ._ops.graph import Graph
from ._ops.grouped import grouped_matmul
from ._ops.index import gather
from ._ops.loss import linear_cross_entropy
from ._ops.moe import moe
from ._ops.quantized import Quantized, dequantize
from ._ops.reduce import scatter_sum
from ._ops.rounding import quantize
from ._ops.segments import gather_reduce, scatter_reduce, segment_softmax
from ._ops.sort import sort_index
from ._ops.tables import embedding_bags
from ._switch.explain import explain
from ._switch.modules import accelerate, restore

__version__ = "0.2.0"

_import_after("torch.utils.flop_counter", "._core.flops")
_import_after("torch.distributed.tensor", "._core.sharding")
_import_after(_BACKEND_REGISTRY, "._compile.backend")

__all__ = [
    "Graph",
    "Quantized",
    "accelerate",
    "concat",
    "decomposition_table",
    "dequantize",
    "embedding_bags",
    "explain",
    "gather",
    "gather_reduce",
    "grouped_matmul",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "nn",
    "optim",
    "quantize",
    "restore",
    "scatter_reduce",
    "scatter_sum",
    "segment_softmax",
    "sort_index",
    "split",
    "split_equal",
    "vstack",
]
