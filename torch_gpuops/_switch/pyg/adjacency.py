"""PyG's `spmm`, which a layer's `message_and_aggregate` calls on a sparse adjacency."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import utils

from ..._core.arguments import trains
from ..._core.torch_compat import is_any_autocast_enabled
from ..._ops.edges import EDGE_REDUCE
from ..._ops.segments import GATHER_REDUCE
from ..choice import is_plain, wins_sparse_product
from ..linear import NO_GAIN
from ..steps import attempt, is_own
from .common import OTHER_ARGUMENTS, PYG

_spmm = utils.spmm


def spmm(function: Any, /, *arguments: Any, **options: Any) -> Any:
    result = None
    if function is _spmm and is_own(function, PYG):
        result = _pygs_spmm(*arguments, **options)
    return function(*arguments, **options) if result is None else result


def _pygs_spmm(src: Any, other: Any, reduce: Any = "sum") -> Tensor | None:
    reason = None
    if reduce not in ("add", "sum", "mean"):
        reason = f"PyTorch's sparse product gives a tie's whole gradient to one edge, for {reduce}"
    elif type(src) is not Tensor or src.layout not in (torch.sparse_csr, torch.sparse_coo):
        reason = "its adjacency is neither CSR nor COO"
    elif src.requires_grad or is_any_autocast_enabled():
        reason = "its adjacency has a gradient, or autocast is on"
    elif not (
        (is_plain(other, (src.dtype,), src) and other.dim() == src.dim() == 2)
        and (other.shape[0] == src.shape[1] and src.dense_dim() == 0)
    ):
        reason = OTHER_ARGUMENTS
    elif not wins_sparse_product(other.device, other.shape[1], reduce == "mean" or trains(other)):
        reason = NO_GAIN
    return attempt(reason, _multiply, src, other, "mean" if reduce == "mean" else "sum")


def _multiply(adjacency: Tensor, x: Tensor, reduce: str) -> Tensor:
    if adjacency.layout == torch.sparse_csr:
        ends, source = adjacency.crow_indices()[1:], adjacency.col_indices()
        return GATHER_REDUCE(x, ends, source, adjacency.values(), reduce, "strict", False)
    adjacency = adjacency.coalesce()
    (target, source), count = adjacency.indices(), adjacency.shape[0]
    return EDGE_REDUCE(x, source, target, adjacency.values(), count, reduce, *[None] * 4)[0]
