"""Fast split, concat, gather, scatter and matmul operators for PyTorch.

Importing this package registers the operators under ``torch.ops.gpuops``. The functions here call
them, and follow the habits of PyTorch's own.

A function that takes ``out=`` writes there and returns it. ``out`` has the result's shape, dtype
and device, and any strides. It may share no byte with an input or with itself, and such a call has
no gradient.
"""

from . import _deferred
from ._decompositions import decomposition_table
from ._functions import (
    concat,
    gather,
    grouped_matmul,
    matmul,
    scatter_sum,
    split,
    split_equal,
    vstack,
)

# Only now do the operators exist.
from . import _batching  # noqa: F401  # isort: skip

_deferred.import_after("torch.utils.flop_counter", "._flops")
_deferred.import_after("torch.distributed.tensor", "._sharding")

__version__ = "0.2.0"

__all__ = [
    "concat",
    "decomposition_table",
    "gather",
    "grouped_matmul",
    "matmul",
    "scatter_sum",
    "split",
    "split_equal",
    "vstack",
]
