"""Which calls of Embedding and EmbeddingBag are ours, and how they run."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.nn import functional

from .._core.arguments import FLOATS, IDS, trains
from .._core.torch_compat import assert_without_waiting, hinted
from .._ops.index import GATHER, PADDED_GATHER
from .._ops.segments import GATHER_REDUCE
from .choice import is_plain, repays_groups, wins_bags_forward
from .linear import NO_GAIN, NOT_PLAIN, PATCHED
from .steps import is_own, why_intercepted, why_parametrised

_SPARSE = "its gradient is sparse, which PyTorch makes as fast"
# Up to this release, PyTorch's CUDA kernel is known to end the last bag with the last id.
_CUDA_IGNORES_LAST_OFFSET = torch.__version__ < "2.17"


def why_unmatched(module: Any) -> str | None:
    is_bag = isinstance(module, torch.nn.EmbeddingBag)
    if module.sparse and not is_bag:
        return _SPARSE
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    if is_bag and module.mode not in ("sum", "mean"):
        return "its max does not share ties"
    return why_parametrised(module)


def _why_not_table(weight: Tensor, ids: Tensor, forward: object, function: object) -> str | None:
    if not (is_plain(weight, FLOATS) and is_plain(ids, IDS, weight) and weight.dim() == 2):
        return NOT_PLAIN
    if unpack_dual(weight).tangent is not None:
        return "its weight has a tangent"
    if not is_own(forward, "torch.nn"):
        return PATCHED
    if not is_own(function, "torch.nn"):
        return "its function in torch.nn.functional has been patched"
    return why_intercepted()


def why_not_lookup(module: Any, ids: Tensor) -> str | None:
    if reason := why_unmatched(module):
        return reason
    weight = module.weight
    if not trains(weight):
        return "only its backward would be faster"
    return _why_not_table(weight, ids, torch.nn.Embedding.forward, functional.embedding)


def look_up(module: Any, ids: Tensor) -> Tensor:
    weight, padding = module.weight, module.padding_idx
    if padding is None:
        return GATHER(weight, ids, 0, 0, "strict")
    return PADDED_GATHER(weight, ids, padding if padding >= 0 else padding + weight.shape[0])


def why_not_bags(
    module: Any, ids: Tensor, offsets: Tensor | None = None, factors: Tensor | None = None
) -> str | None:
    if module.sparse and torch.is_grad_enabled():
        return _SPARSE
    if reason := why_unmatched(module):
        return reason
    weight = module.weight
    original = torch.nn.EmbeddingBag.forward, functional.embedding_bag
    if reason := _why_not_table(weight, ids, *original):
        return reason
    entries, rows, width = map(hinted, (ids.numel(), *weight.shape))
    if not (
        repays_groups(entries, rows, width)
        if trains(weight)
        else wins_bags_forward(weight.device, module.mode, entries * width)
    ):
        return NO_GAIN
    if factors is not None and not (
        module.mode == "sum"
        and is_plain(factors, (weight.dtype,), weight)
        and factors.shape == ids.shape
    ):
        return "its per_sample_weights do not fit"
    if offsets is None:
        # With the flag, torch 2.9 drops the last row's bag.
        fits = ids.dim() == 2 and hinted(ids.numel()) > 0 and not module.include_last_offset
    else:
        fits = ids.dim() == 1 and is_plain(offsets, IDS, weight) and offsets.dim() == 1
        fits = fits and hinted(offsets.numel()) > module.include_last_offset
    if not fits:
        return "its ids and offsets have a form that we do not take"
    return _why_not_last_offset(weight) if module.include_last_offset else None


def _why_not_last_offset(weight: Tensor) -> str | None:
    """What PyTorch makes of ids past the last offset varies with the device and the mode.

    On a CPU our operator refuses such a call, which is then PyTorch's. A compiled graph cannot
    change course that late.
    """
    if not is_compiling() if weight.is_cpu else weight.is_cuda and _CUDA_IGNORES_LAST_OFFSET:
        return None
    return "it has include_last_offset, and the last offset cannot be read here"


def ends_at_the_last_id(ids: Tensor, offsets: Tensor) -> bool:
    """Whether PyTorch's last bag is known to, under include_last_offset."""
    return not _why_not_last_offset(ids) and (ids.is_cuda or bool(offsets[-1] == ids.shape[0]))


def reduce_bags(module: Any, ids: Tensor, offsets: Tensor | None, factors: Tensor | None) -> Tensor:
    weight = module.weight
    if offsets is None:
        ends = torch.arange(ids.shape[1], ids.numel() + 1, ids.shape[1], device=ids.device)
    else:
        if not weight.is_cuda:  # where PyTorch takes it to be 0
            assert_without_waiting(offsets[0] == 0, "gpuops::EmbeddingBag: offsets must start at 0")
        if module.include_last_offset and weight.is_cpu:
            ends = offsets[1:]
        else:
            inner = offsets[1:-1] if module.include_last_offset else offsets[1:]
            ends = torch.cat([inner, offsets.new_full((1,), ids.shape[0])])
    ids, mode = ids.flatten(), "strict"
    if module.padding_idx is not None:
        # "pad" leaves out -1, but objects to no id. This gather does.
        marks = GATHER(ids.new_full((), -1).expand(weight.shape[0]), ids, 0, 0, "strict")
        ids, mode = torch.where(ids == module.padding_idx % weight.shape[0], marks, ids), "pad"
    factors = None if factors is None else factors.flatten()
    return GATHER_REDUCE(weight, ends, ids, factors, module.mode, mode, False)


def reasons_at_best(module: Any) -> list[str | None]:
    ids = module.weight.new_empty(1, dtype=torch.int64).expand(2**24)
    if isinstance(module, torch.nn.EmbeddingBag):
        return [why_not_bags(module, ids, ids)]
    return [why_not_lookup(module, ids)]
