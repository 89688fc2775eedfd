"""Fast split, concat, gather, scatter and matmul operators for PyTorch.

Importing this package registers the operators under ``torch.ops.gpuops``. The functions here call
them, and follow the habits of PyTorch's own.
"""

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

__all__ = [
    "concat",
    "gather",
    "grouped_matmul",
    "matmul",
    "scatter_sum",
    "split",
    "split_equal",
    "vstack",
]
