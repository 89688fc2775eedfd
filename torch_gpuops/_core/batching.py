"""What the rules for vmap share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_compat import (
    OpOverload,
    is_any_autocast_enabled,
    tree_map,
    tree_map_only,
    unseen_by_tracers,
)


class Operand:
    """A tensor argument. `tensor` has the batch in front if it is batched; `shape` never has."""

    def __init__(self, tensor: Tensor, batch_dim: int | None, batch: int) -> None:
        self.is_batched, self.batch = batch_dim is not None, batch
        self.tensor = tensor if batch_dim is None else tensor.movedim(batch_dim, 0)
        self.shape = self.tensor.shape[int(self.is_batched) :]
        self.rank, self.dtype = len(self.shape), tensor.dtype

    def batched(self, position: int = 0) -> Tensor:
        """With the batch at `position`, repeated without a copy if there was none."""
        return self.tensor.expand(self.batch, *self.shape).movedim(0, position)

    def padded(self, shape: Sequence[int], rank: int) -> Tensor:
        """As `shape`, which adds only 1s. A batch goes before `rank` dimensions, to broadcast."""
        front = [self.batch, *[1] * (rank - len(shape))] if self.is_batched else []
        return self.tensor.reshape((*front, *shape))


def _check_one_sample(op: OpOverload, arguments: Any, kind: type) -> None:
    """Runs the operator's own checks. A dim or a bias that is wrong might else fit the batch."""

    def stand_in(each: Any) -> Tensor:
        # Autocast, which comes later, may yet give mixed operands one dtype.
        may_be_cast = each.dtype.is_floating_point and is_any_autocast_enabled()
        dtype = torch.float32 if may_be_cast else each.dtype
        return torch.empty(each.shape, dtype=dtype, device="meta")

    with unseen_by_tracers():
        op(*tree_map_only(kind, stand_in, arguments))


def checked(rule: Callable[..., Any], op: OpOverload) -> Callable[..., Any]:
    def checked_rule(*arguments: Any) -> Any:
        _check_one_sample(op, arguments, Tensor)
        return rule(*arguments)

    return checked_rule


def with_operands(rule: Callable[..., Any], op: OpOverload) -> Callable[..., Any]:
    def checked_rule(info: Any, batch_dims: Any, *arguments: Any) -> Any:
        def wrap(value: Any, batch_dim: int | None) -> Any:
            is_tensor = isinstance(value, Tensor)
            return Operand(value, batch_dim, info.batch_size) if is_tensor else value

        operands = tree_map(wrap, arguments, batch_dims)
        _check_one_sample(op, operands, Operand)
        return rule(*operands)

    return checked_rule
