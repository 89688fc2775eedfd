"""moe, and the two operators that it runs as when it needs a gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from .._core.arguments import Index, index_beside, not_a_tensor
from .._core.labels import Labelling, Labels
from .._core.operator import Operator
from .activation import Gate, activate, compose_activation_backward, widened
from .grouped import GROUPED_MATMUL, GROUPED_OUTER
from .index import GATHER, count_to
from .quantized import Packing, Quantized, parts_of
from .reduce import SCATTER_SUM
from .sort import SORT_INDEX


def _example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    layer = t(24, 32), t(4, 32, 16), t(4, 16, 32)
    return *layer, torch.randint(4, (24, 2)), t(24, 2), None, None, False, "relu"


def _backward_example(t: Callable[..., Tensor]) -> tuple[Any, ...]:
    x, up, down, _, weights, *_ = arguments = _example(t)
    _, *saved = MOE_FORWARD.overload(*arguments)
    return t(24, 32), x, up, down, weights, None, None, *saved, False, "relu", 0b1111


MOE = Operator("moe", _example)
MOE_FORWARD = Operator("_moe_forward", _example)
MOE_BACKWARD = Operator("_moe_backward", _backward_example)


def moe(
    x: Tensor,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    expert_ids: Index,
    expert_weights: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transpose_weight: bool = False,
    activation: Gate = "swiglu",
    limit: float | None = None,
) -> Tensor:
    """The experts of a mixture-of-experts layer, after its router.

    ``x`` is [T, H], and ``expert_ids`` and ``expert_weights`` are [T, k]. Result row t is the
    weighted sum, over its experts e, of
    ``activation(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e]``. ``up`` is [E, H, 2I] for a
    gated activation, else [E, H, I], and ``down`` is [E, I, H]. The flag swaps the last two
    dimensions of both. An id outside 0..E-1 adds nothing, whatever its weight. ``limit`` first caps
    a gate, and its value on both sides. Quantised weights must both have one format.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("moe", "x", x)
    ids = index_beside(expert_ids, x)
    (first, up_scales, format), (second, down_scales, other) = parts_of(up), parts_of(down)
    if format != other:
        raise ValueError(
            f"gpuops::moe: up and down must have one format, but have {format!r} and {other!r}"
        )
    options = transpose_weight, activation, limit, up_scales, down_scales, format
    return MOE(x, first, second, ids, expert_weights, up_bias, down_bias, *options)


class _Routed:
    """A layer's rows, sorted by expert. csrc/ops/moe/operators.h describes `routes`."""

    def __init__(self, routes: Tensor, offsets: Tensor, weights: Tensor) -> None:
        self.order, self.tokens, inverse_order = routes.unbind()
        self.offsets, self._inverse_order = offsets, inverse_order.reshape(weights.shape)
        self.weights = widened(weights).masked_fill(self._inverse_order < 0, 0)

    def multiply(
        self, rows: Tensor, weight: tuple[Any, ...], bias: Tensor | None, transposed: bool
    ) -> Tensor:
        """`weight` is its values, scales and format."""
        call = rows, weight[0], self.offsets, None, bias, transposed, "raise", "none", *weight[1:]
        return GROUPED_MATMUL.overload(*call)

    def outer(self, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        return GROUPED_OUTER.overload(left, right, self.offsets, None, transposed)

    def sum_groups(self, rows: Tensor) -> Tensor:
        return self.outer(rows, rows.new_ones(rows.shape[0], 1), False).squeeze(2)

    def sort(self, values: Tensor) -> Tensor:
        return GATHER.overload(values, self.tokens, 0, 0, "pad")

    def unsort(self, rows: Tensor) -> Tensor:
        return GATHER.overload(rows, self._inverse_order, 0, 0, "pad")


def _route(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    order, offsets = (each.int() for each in SORT_INDEX.overload(expert_ids, experts, "pad"))
    rows = count_to(expert_ids.numel(), order).int()
    inverse_order = SCATTER_SUM.overload(rows, order, expert_ids.numel())
    inverse_order = inverse_order.masked_fill(inverse_order >= offsets[-1:].sum(), -1)
    return torch.stack(
        [order, order // torch.sym_max(expert_ids.shape[1], 1), inverse_order]
    ), offsets


@MOE_FORWARD.composition
def compose_moe_forward(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transpose_weight: bool = False,
    activation: str = "swiglu",
    limit: float | None = None,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    format: str = "none",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    first, second = (up, up_scales, format), (down, down_scales, format)
    routes, offsets = _route(expert_ids, up.shape[0])
    routed = _Routed(routes, offsets, expert_weights)
    preactivation = routed.multiply(routed.sort(x), first, up_bias, transpose_weight)
    hidden = activate(preactivation, activation, limit)
    outputs = routed.unsort(routed.multiply(hidden, second, down_bias, transpose_weight))
    result = (outputs * routed.weights.unsqueeze(2)).sum(1).to(outputs.dtype)
    return result, preactivation.detach(), routes, offsets


@MOE.composition
def compose_moe(*arguments: Any, **options: Any) -> Tensor:
    return compose_moe_forward(*arguments, **options)[0]


@MOE_BACKWARD.composition
def compose_moe_backward(
    gradient: Tensor,
    x: Tensor,
    up: Tensor,
    down: Tensor,
    expert_weights: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    preactivation: Tensor,
    routes: Tensor,
    offsets: Tensor,
    transpose_weight: bool,
    activation: str,
    wanted: int,
    limit: float | None = None,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    format: str = "none",
) -> tuple[Tensor, ...]:
    first, second = (up, up_scales, format), (down, down_scales, format)
    routed = _Routed(routes, offsets, expert_weights)
    rows, grad_result = routed.sort(x), routed.sort(gradient)
    # The one that was kept has no derivatives.
    preactivation = routed.multiply(rows, first, up_bias, transpose_weight)
    hidden = activate(preactivation, activation, limit)
    scales = GATHER.overload(routed.weights.flatten(), routed.order).unsqueeze(1)
    grad_outputs = (grad_result * scales).to(x.dtype)
    grad_hidden = routed.multiply(grad_outputs, second, None, not transpose_weight)
    grad_preactivation = compose_activation_backward(grad_hidden, preactivation, activation, limit)

    def grad_weights() -> Tensor:
        outputs = routed.multiply(hidden, second, down_bias, transpose_weight)
        return routed.unsort((widened(outputs) * grad_result).sum(1)).to(expert_weights.dtype)

    gradients = (
        lambda: routed.unsort(
            routed.multiply(grad_preactivation, first, None, not transpose_weight)
        ).sum(1),
        lambda: routed.outer(rows, grad_preactivation, transpose_weight),
        lambda: routed.outer(hidden, grad_outputs, transpose_weight),
        grad_weights,
        up_bias is not None and (lambda: routed.sum_groups(grad_preactivation)),
        down_bias is not None and (lambda: routed.sum_groups(grad_outputs)),
    )
    return tuple(
        compute() if compute and wanted >> bit & 1 else x.new_empty(0)
        for bit, compute in enumerate(gradients)
    )


@MOE.sharding
def label_moe(*arguments: Any) -> Labelling:
    """Tokens may be shared out. With a gradient, every device gets all of them."""
    shapes = [each for each in arguments if isinstance(each, Size)]
    inputs: list[Labels] = [["t"] if i in (0, 3, 4) else [] for i in range(len(shapes))]
    return Labelling(["t"], inputs)


# Ids are data, so every assignment counts, even one to an expert that is not here.
@MOE.flops
@MOE_FORWARD.flops
@Packing(weights=(1, 2), scales=10).counting
def count_moe(x: Size, up: Size, down: Size, expert_ids: Size, *_: Any, **_options: Any) -> int:
    return 2 * math.prod(expert_ids) * (math.prod(up[1:]) + math.prod(down[1:]))


@MOE_BACKWARD.flops
@Packing(weights=(2, 3), scales=14).counting
def count_moe_backward(
    gradient: Size, x: Size, up: Size, down: Size, expert_weights: Size, *rest: Any, **_: Any
) -> int:
    wanted = rest[7]
    grad_x, grad_up, grad_down = (wanted >> bit & 1 for bit in range(3))
    per_row = math.prod(up[1:]) * (grad_x + grad_up) + math.prod(down[1:]) * (1 + grad_down)
    return 2 * math.prod(expert_weights) * per_row
