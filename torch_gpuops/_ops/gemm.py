"""matmul."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Size, Tensor

from .._core.batching import Operand
from .._core.labels import Labelling, Labels
from .._core.operator import Operator
from .activation import Activation, activate, activated, count_products
from .quantized import Packing, Quantized, parts_of

MATMUL = Operator("matmul", lambda t: (t(96, 64), t(64, 128), t(128)))
MATMUL_FORWARD = Operator("_matmul_forward", lambda t: (*MATMUL.example(t), False, False, "relu"))
_PACKING = Packing(weights=(1,), scales=6)


def matmul(
    a: Tensor,
    b: Tensor | Quantized,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: Activation = "none",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """``activation(a @ b + bias)``, where each flag swaps its operand's last two dimensions first.

    Ranks and batches follow ``torch.matmul``, and ``bias`` broadcasts to the product. ``"swiglu"``
    and ``"geglu_tanh"`` are gated: the result is ``f(first half) * second half`` of the columns.
    """
    values, scales, format = parts_of(b)
    if out is None:
        return MATMUL(a, values, bias, transpose_a, transpose_b, activation, scales, format)
    MATMUL.into(a, values, bias, transpose_a, transpose_b, out, activation, scales, format)
    return out


@MATMUL.decomposition
@_PACKING.decomposing
def decompose_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
) -> Tensor:
    # ONNX Runtime gets a transposed matrix times a vector wrong, so vectors become matrices.
    left = a.unsqueeze(0) if a.dim() == 1 else a.transpose(-2, -1) if transpose_a else a
    right = b.unsqueeze(1) if b.dim() == 1 else b.transpose(-2, -1) if transpose_b else b
    product = (left @ right).squeeze(-2) if a.dim() == 1 else left @ right
    product = product.squeeze(-1) if b.dim() == 1 else product
    product = (product if bias is None else product + bias).contiguous()
    return product if activation == "none" else activate(product, activation)


@MATMUL_FORWARD.composition
def compose_matmul_forward(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
    *packing: Any,
) -> tuple[Tensor, Tensor]:
    product = MATMUL.overload(a, b, bias, transpose_a, transpose_b, "none", *packing)
    return activate(product, activation), product


@MATMUL.vmap
@_PACKING.batching
def batch_matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
) -> tuple[Tensor, int]:
    # A vector counts as one row of a, or one row of a transposed b.
    rank = max(a.rank, b.rank, 2)
    if not (a.is_batched or b.is_batched):
        a = Operand(a.batched(), 0, a.batch)
    left, right = (x.padded((1, *x.shape) if x.rank == 1 else x.shape, rank) for x in (a, b))
    addend = None
    if bias is not None:
        shape = [*bias.shape, 1] if b.rank == 1 else list(bias.shape)
        addend = bias.padded([*shape[:-1], 1, *shape[-1:]] if a.rank == 1 else shape, rank)
    product = MATMUL.overload(
        left, right, addend, transpose_a and a.rank > 1, transpose_b or b.rank == 1, activation
    )
    product = product.squeeze(-2) if a.rank == 1 else product
    return product.squeeze(-1) if b.rank == 1 else product, 0


def _broadcast(labels: Labels, shape: Sequence[int]) -> list[Hashable]:
    """The last of `labels` that `shape` has, without those that it is repeated along."""
    own = labels[len(labels) - len(shape) :]
    return [None if length == 1 else label for label, length in zip(own, shape, strict=True)]


@MATMUL.sharding
@_PACKING.labelling
def label_matmul(
    a: Size,
    b: Size,
    bias: Size | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
) -> Labelling:
    batch = list(range(max(len(a), len(b)) - 2))

    def factor(shape: Size, sides: str) -> Labels:
        return ["k"] if len(shape) == 1 else [*_broadcast(batch, shape[:-2]), *sides]

    result = [*batch, *"m" * (len(a) > 1), *"n" * (len(b) > 1)]
    inputs = [factor(a, "km" if transpose_a else "mk"), factor(b, "nk" if transpose_b else "kn")]
    addend = None if bias is None else _broadcast(result, bias)
    return activated(Labelling(result, inputs, addend), activation)


@MATMUL_FORWARD.sharding
def label_matmul_forward(*shapes: Any) -> Labelling:
    return label_matmul(*shapes)._replace(pieces=2)


@MATMUL.flops
@MATMUL_FORWARD.flops
@_PACKING.counting
def count_matmul(
    a: Size,
    b: Size,
    bias: Size | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "none",
    *,
    out_shape: Any,
) -> int:
    depth = a[-2 if transpose_a and len(a) > 1 else -1]
    return 2 * count_products(out_shape, activation) * depth
