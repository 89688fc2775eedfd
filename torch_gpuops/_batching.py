"""Rules for vmap. Each turns a batch of calls into one call, and returns where the batch went."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from . import _decompositions

_ops = torch.ops.gpuops
_Rule = TypeVar("_Rule", bound=Callable[..., tuple[Any, int]])
_library = torch.library.Library("gpuops", "FRAGMENT")


class _Operand:
    """A tensor argument. `tensor` has the batch in front if it is batched; `shape` never has."""

    def __init__(self, tensor: Tensor, batch_dim: int | None, batch: int) -> None:
        self.is_batched, self.batch = batch_dim is not None, batch
        self.tensor = tensor if batch_dim is None else tensor.movedim(batch_dim, 0)
        self.shape = self.tensor.shape[int(self.is_batched) :]
        self.rank = len(self.shape)

    def batched(self, position: int = 0) -> Tensor:
        """With the batch at `position`, repeated without a copy if there was none."""
        return self.tensor.expand(self.batch, *self.shape).movedim(0, position)

    def padded(self, shape: Sequence[int], rank: int) -> Tensor:
        """As `shape`, which adds only 1s. A batch goes before `rank` dimensions, to broadcast."""
        front = [self.batch, *[1] * (rank - len(shape))] if self.is_batched else []
        return self.tensor.reshape((*front, *shape))

    def stand_in(self) -> Tensor:
        # Autocast, which comes later, may yet give mixed operands one dtype.
        may_be_cast = self.tensor.is_floating_point() and torch._C._is_any_autocast_enabled()
        dtype = torch.float32 if may_be_cast else self.tensor.dtype
        return torch.empty(self.shape, dtype=dtype, device="meta")


def _rule_for(op: torch._ops.OpOverloadPacket) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        def checked_rule(info: Any, batch_dims: Any, *arguments: Any) -> Any:
            def wrap(value: Any, batch_dim: int | None) -> Any:
                is_tensor = isinstance(value, Tensor)
                return _Operand(value, batch_dim, info.batch_size) if is_tensor else value

            operands = tree_map(wrap, arguments, batch_dims)
            # One sample goes through the operator's own checks, unseen by any tracer. A dim or a
            # bias that is wrong for it might otherwise fit the batch.
            with _disable_current_modes(), torch._C._DisableFuncTorch():
                op.default(*tree_map_only(_Operand, _Operand.stand_in, operands))
            return rule(*operands)

        torch.library.register_vmap(op.default, checked_rule, lib=_library)
        return rule

    return register


@_rule_for(_ops.split)
def _split(x: _Operand, sizes: list[int], dim: int = 0) -> tuple[list[Tensor], int]:
    return _ops.split.default(x.tensor, sizes, dim % x.rank + 1), 0


@_rule_for(_ops.split_equal)
def _split_equal(x: _Operand, count: int, dim: int = 0) -> tuple[list[Tensor], int]:
    return _ops.split_equal.default(x.tensor, count, dim % x.rank + 1), 0


@_rule_for(_ops.concat)
def _concat(tensors: list[_Operand], dim: int = 0) -> tuple[Tensor, int]:
    rank = max(each.rank for each in tensors)
    # A vector among larger tensors is an empty one. It is skipped, but its dtype counts.
    pieces = [each.batched() if each.rank == rank else each.tensor.flatten() for each in tensors]
    return _ops.concat.default(pieces, dim % rank + 1), 0


@_rule_for(_ops.vstack)
def _vstack(tensors: list[_Operand]) -> tuple[Tensor, int]:
    pieces = [each.batched()[(slice(None), *[None] * (2 - each.rank))] for each in tensors]
    return _ops.concat.default(pieces, 1), 0


@_rule_for(_ops.gather)
def _gather(
    x: _Operand, index: _Operand, dim: int = 0, batch_dims: int = 0, mode: str = "raise"
) -> tuple[Tensor, int]:
    dim %= x.rank
    batch_dims += index.rank if batch_dims < 0 else 0
    if not index.is_batched:
        picked = _ops.gather.default(x.batched(batch_dims), index.tensor, dim + 1, batch_dims, mode)
        return picked, batch_dims
    if not x.is_batched:
        return _ops.gather.default(x.tensor, index.batched(batch_dims), dim, batch_dims, mode), dim
    return _ops.gather.default(x.tensor, index.tensor, dim + 1, batch_dims + 1, mode), 0


@_rule_for(_ops.scatter_sum)
def _scatter_sum(
    src: _Operand,
    index: _Operand,
    size: int,
    dim: int = 0,
    batch_dims: int = 0,
    mode: str = "raise",
) -> tuple[Tensor, int]:
    batch_dims += index.rank if batch_dims < 0 else 0
    dim %= src.rank - (index.rank - batch_dims) + 1
    position = 0 if index.is_batched else batch_dims
    sums = _ops.scatter_sum.default(
        src.batched(position), index.tensor, size, dim + 1, batch_dims + index.is_batched, mode
    )
    return sums, position


@_rule_for(_ops.matmul)
def _matmul(
    a: _Operand,
    b: _Operand,
    bias: _Operand | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> tuple[Tensor, int]:
    # A vector counts as one row of a, or one row of a transposed b.
    rank = max(a.rank, b.rank, 2)
    if not (a.is_batched or b.is_batched):
        a = _Operand(a.batched(), 0, a.batch)
    left, right = (x.padded((1, *x.shape) if x.rank == 1 else x.shape, rank) for x in (a, b))
    addend = None
    if bias is not None:
        shape = [*bias.shape, 1] if b.rank == 1 else list(bias.shape)
        addend = bias.padded([*shape[:-1], 1, *shape[-1:]] if a.rank == 1 else shape, rank)
    product = _ops.matmul.default(
        left, right, addend, transpose_a and a.rank > 1, transpose_b or b.rank == 1
    )
    product = product.squeeze(-2) if a.rank == 1 else product
    return product.squeeze(-1) if b.rank == 1 else product, 0


def _picked_rows(x: _Operand, index: _Operand | None, mode: str) -> _Operand:
    if index is None:
        return x
    if x.is_batched or index.is_batched:
        return _Operand(*_gather(x, index, 0, 0, mode), x.batch)
    return _Operand(_ops.gather.default(x.tensor, index.tensor, 0, 0, mode), None, x.batch)


def _bounded(offsets: Tensor, rows: int) -> Tensor:
    """With -1 for an offset out of range, which no arithmetic here turns into a valid one."""
    offsets = offsets.long()
    return offsets.masked_fill((offsets < 0) | (offsets > rows), -1)


class _ChainedGroups:
    """The samples' rows and groups, end to end. Spare rows join the next group, as zeros."""

    def __init__(self, offsets: _Operand, rows: int) -> None:
        ends = _bounded(offsets.batched(), rows)
        starts = torch.arange(offsets.batch, device=ends.device).unsqueeze(1) * rows
        self.offsets = torch.where(ends < 0, ends, ends + starts).flatten()
        last = ends[:, -1:].sum(1, keepdim=True)
        self._is_spare = (torch.arange(rows, device=ends.device) >= last).unsqueeze(2)

    def chain(self, rows: _Operand) -> Tensor:
        return rows.batched().masked_fill(self._is_spare, 0).flatten(0, 1)

    def unchain(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self._is_spare.shape[:2]).masked_fill(self._is_spare, 0)


@_rule_for(_ops.grouped_matmul)
def _grouped_matmul(
    x: _Operand,
    weight: _Operand,
    offsets: _Operand,
    index: _Operand | None = None,
    bias: _Operand | None = None,
    transpose_weight: bool = False,
    mode: str = "raise",
) -> tuple[Tensor, int]:
    rows = _picked_rows(x, index, mode)
    count = rows.shape[0]
    if not any(each.is_batched for each in (weight, offsets, bias) if each is not None):
        # The samples' rows take turns, so each group grows and no weight is copied.
        ends = _bounded(offsets.tensor, count) * x.batch
        addend = None if bias is None else bias.tensor
        product = _ops.grouped_matmul.default(
            rows.batched(1).flatten(0, 1), weight.tensor, ends, None, addend, transpose_weight
        )
        return product.unflatten(0, (count, x.batch)), 1
    groups = _ChainedGroups(offsets, count)
    weights = weight.batched().flatten(0, 1)
    addend = None if bias is None else bias.batched().flatten(0, 1)
    product = _ops.grouped_matmul.default(
        groups.chain(rows), weights, groups.offsets, None, addend, transpose_weight
    )
    return groups.unchain(product), 0


@_rule_for(_ops._grouped_outer)
def _grouped_outer(
    x: _Operand,
    y: _Operand,
    offsets: _Operand,
    index: _Operand | None = None,
    transpose: bool = False,
    mode: str = "raise",
) -> tuple[Tensor, int]:
    groups = _ChainedGroups(offsets, y.shape[0])
    rows = groups.chain(_picked_rows(x, index, mode))
    products = _ops._grouped_outer.default(rows, groups.chain(y), groups.offsets, None, transpose)
    return products.unflatten(0, (x.batch, offsets.shape[0])), 0


# is_grads_batched and vectorize=True use an older vmap, whose fallback loop takes no lists.
for _name in ("split", "split_equal", "concat", "vstack"):
    _library.impl(_name, getattr(_decompositions, _name), "Batched")
