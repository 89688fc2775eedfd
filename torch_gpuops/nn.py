"""Subclasses of PyTorch's modules, with the same arguments, state and results."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._core.torch_compat import assert_without_waiting
from ._ops.index import GATHER, count_to
from ._ops.reduce import SCATTER_SUM
from ._ops.segments import GATHER_REDUCE
from ._switch.choice import FLOATS, IDS, is_plain, wins_lookup
from ._switch.linear import linear_if_faster

__all__ = ["Embedding", "EmbeddingBag", "Linear"]


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` on matmul, for the calls that it makes faster."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        result = linear_if_faster(input, weight, bias, True)
        return torch.nn.functional.linear(input, weight, bias) if result is None else result


def _is_ours(
    module: torch.nn.Embedding | torch.nn.EmbeddingBag, weight: Tensor, ids: Tensor
) -> bool:
    """The parent class takes every other call, and words the errors."""
    return (
        (module.max_norm is None and not module.scale_grad_by_freq)
        and (is_plain(weight, FLOATS) and is_plain(ids, IDS, weight))
        and (weight.dim() == 2 and unpack_dual(weight).tangent is None)
    )


def _trains(weight: Tensor) -> bool:
    """torch.fx's stand-in for a weight has no answer."""
    return isinstance(weight, Tensor) and weight.requires_grad and torch.is_grad_enabled()


def _sparse_gradient(rows: Tensor, ids: Tensor, length: int, may_pad: bool) -> Tensor:
    """A row for each lookup, but for those of -1."""
    if may_pad:
        rows, ids = rows[ids >= 0], ids[ids >= 0]
    shape = (length, rows.shape[1])
    return torch.sparse_coo_tensor(ids.long().unsqueeze(0), rows, shape, check_invariants=False)


class _Lookup(torch.autograd.Function):
    """gather, with a gradient that is sparse or that leaves out a row."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, ids: Tensor, padding_idx: int | None, sparse: bool) -> Tensor:
        return GATHER(weight, ids, 0, 0, "strict")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, ids, ctx.padding_idx, ctx.sparse = inputs
        ctx.length = weight.shape[0]
        ctx.save_for_backward(ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), pads = ctx.saved_tensors, ctx.padding_idx is not None
        if pads:
            ids = ids.masked_fill(ids == ctx.padding_idx % ctx.length, -1)
        if ctx.sparse:
            rows = gradient.reshape(ids.numel(), gradient.shape[-1])
            return _sparse_gradient(rows, ids.flatten(), ctx.length, pads), None, None, None
        return SCATTER_SUM(gradient, ids, ctx.length, 0, 0, "pad"), None, None, None


class Embedding(torch.nn.Embedding):
    """``torch.nn.Embedding`` on gather, with a dense gradient that has the same bits every run."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        # Forward alone is no faster than PyTorch's.
        if not (_trains(weight) and _is_ours(self, weight, input)):
            return super().forward(input)
        if self.sparse or self.padding_idx is not None:
            return _Lookup.apply(weight, input, self.padding_idx, self.sparse)
        return GATHER(weight, input, 0, 0, "strict")


class _SparseBags(torch.autograd.Function):
    """Passes on bags that were reduced from a detached table, and gives that a sparse gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        bags: Tensor,
        weight: Tensor,
        ends: Tensor,
        ids: Tensor,
        factors: Tensor | None,
        reduce: str,
        may_pad: bool,
    ) -> Tensor:
        ctx.length, ctx.reduce, ctx.may_pad = weight.shape[0], reduce, may_pad
        ctx.save_for_backward(ends, ids, factors)
        ctx.mark_dirty(bags)
        return bags

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ends, ids, factors = ctx.saved_tensors
        bags = torch.searchsorted(ends, count_to(ids.shape[0], ids), right=True)
        shares = gradient
        if ctx.reduce == "mean":
            counts = SCATTER_SUM((ids >= 0).int(), bags, ends.shape[0], 0, 0, "pad")
            shares = gradient / counts.clamp(min=1).unsqueeze(1)
        rows = GATHER(shares, bags, 0, 0, "pad")
        rows = rows if factors is None else rows * factors.unsqueeze(1)
        return gradient, _sparse_gradient(rows, ids, ctx.length, ctx.may_pad), *[None] * 5


class EmbeddingBag(torch.nn.EmbeddingBag):
    """``torch.nn.EmbeddingBag`` on gather_reduce.

    ``mode="max"`` is PyTorch's own, which gives a tie's whole gradient to its first entry.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight = self.weight
        ends = self._ends(weight, input, offsets, per_sample_weights)
        if ends is None:
            return super().forward(input, offsets, per_sample_weights)
        ids, pads = input.flatten(), self.padding_idx is not None
        factors = None if per_sample_weights is None else per_sample_weights.flatten()
        if self.padding_idx is not None:
            # "pad" leaves out -1, but objects to no id. This gather does.
            marks = GATHER(ids.new_full((), -1).expand(weight.shape[0]), ids, 0, 0, "strict")
            ids = torch.where(ids == self.padding_idx % weight.shape[0], marks, ids)
        is_sparse = self.sparse and _trains(weight)
        table = weight.detach() if is_sparse else weight
        bags = GATHER_REDUCE(table, ends, ids, factors, self.mode, "pad" if pads else "strict")
        return (
            _SparseBags.apply(bags, weight, ends, ids, factors, self.mode, pads)
            if is_sparse
            else bags
        )

    def _ends(
        self, weight: Tensor, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
    ) -> Tensor | None:
        """Where each bag ends, or None for a call that is the parent's."""
        if self.mode not in ("sum", "mean") or not _is_ours(self, weight, ids):
            return None
        # Forward alone, PyTorch's sums on a CPU are as fast as ours.
        is_level = weight.is_cpu and self.mode == "sum"
        if not _trains(weight) and (is_level or not wins_lookup(ids.numel() * weight.shape[1])):
            return None
        if factors is not None and not (
            self.mode == "sum"
            and is_plain(factors, (weight.dtype,), weight)
            and factors.shape == ids.shape
        ):
            return None
        if offsets is None:
            if ids.dim() != 2 or ids.numel() == 0:
                return None
            return torch.arange(ids.shape[1], ids.numel() + 1, ids.shape[1], device=ids.device)
        if not (
            ids.dim() == 1
            and is_plain(offsets, IDS, weight)
            and offsets.dim() == 1
            and offsets.numel()
        ):
            return None
        assert_without_waiting(offsets[0] == 0, "gpuops::EmbeddingBag: offsets must start with 0")
        if self.include_last_offset:
            return offsets[1:].contiguous()
        return torch.cat([offsets[1:], offsets.new_full((1,), ids.shape[0])])
