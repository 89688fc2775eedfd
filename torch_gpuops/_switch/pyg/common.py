"""What the parts of this adapter share."""

import torch
from torch import Tensor

PYG = "torch_geometric"
OTHER_ARGUMENTS = "its arguments have a form that we do not take"


def trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
