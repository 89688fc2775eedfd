"""The usual call of a layer that only sums its neighbours, without PyG's `propagate`.

On a mini-batch, finding each step's arguments takes the host longer than the sum takes a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core.arguments import FLOATS
from ..._ops.edges import EDGE_REDUCE
from ..choice import is_plain, repays_groups
from ..steps import attempt, why_replaced
from .aggregation import REDUCTIONS, why_other_aggregation
from .common import PYG

_STEPS = "message", "update", "_check_input", "_set_size"


def sum_directly(layer: Any, edge_index: Any, named: dict[str, Any]) -> Tensor | None:
    """None leaves the call, and any error or reason, to the general way."""
    if not layer._gpuops_traits().only_sums or is_dynamo_compiling():
        return None
    x, reduce = named.get("x"), REDUCTIONS.get(type(layer._modules.get("aggr_module")))
    if not (
        (type(x) is tuple and len(x) == len(named) == 2 and named.get("size", 0) is None)
        and (is_plain(x[0], FLOATS) and type(x[1]) is Tensor and x[0].dim() == x[1].dim() == 2)
        and (type(edge_index) is Tensor and edge_index.layout == torch.strided)
        and (edge_index.dim() == 2 and edge_index.shape[0] == 2 and reduce in ("sum", "mean"))
        and (layer.flow == "source_to_target" and layer.node_dim in (0, -2))
        and repays_groups(edge_index.shape[1], x[1].shape[0], x[0].shape[1])
    ) or (why_replaced(layer, _STEPS, PYG) or why_other_aggregation(layer)):
        return None
    call = x[0], edge_index[0], edge_index[1], None, x[1].shape[0], reduce
    results = attempt(None, EDGE_REDUCE, *call, None, None, None, None)
    return None if results is None else results[0]
