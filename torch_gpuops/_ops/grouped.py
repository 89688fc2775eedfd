"""grouped_matmul, and _grouped_outer, its weight gradient."""

import math
from typing import Any

import torch
from torch import Size, Tensor

from .._core.arguments import Index, Mode, index_beside, not_a_tensor
from .._core.batching import Operand
from .._core.labels import Labelling, Labels
from .._core.operator import Operator
from .activation import Activation, activate, activated, count_products
from .gemm import decompose_matmul
from .index import GATHER, batch_gather, count_to, decompose_gather
from .quantized import Packing, Quantized, parts_of
from .reduce import decompose_scatter_sum

_ACTIVATION = 7
_PACKING = Packing(weights=(1,), scales=8)


def _activation_in(arguments: tuple[Any, ...]) -> str:
    return arguments[_ACTIVATION] if len(arguments) > _ACTIVATION else "none"


def _ends_and_index() -> tuple[Tensor, Tensor]:
    return torch.tensor([40, 96]), torch.randint(96, (96,))


GROUPED_MATMUL = Operator(
    "grouped_matmul", lambda t: (t(96, 64), t(2, 64, 128), *_ends_and_index())
)
GROUPED_MATMUL_FORWARD = Operator(
    "_grouped_matmul_forward", lambda t: (*GROUPED_MATMUL.example(t), None, False, "raise", "relu")
)
GROUPED_OUTER = Operator("_grouped_outer", lambda t: (t(96, 64), t(96, 64), *_ends_and_index()))


def grouped_matmul(
    x: Tensor,
    weight: Tensor | Quantized,
    offsets: Index,
    index: "Index | None" = None,
    bias: Tensor | None = None,
    transpose_weight: bool = False,
    mode: Mode = "raise",
    activation: Activation = "none",
) -> Tensor:
    """Multiplies each group of rows by its own weight, without storing the gathered rows.

    ``offsets`` holds where each group ends, so a CSR ``ptr`` is passed as ``ptr[1:]``.
    With ``rows = gather(x, index, mode=mode)``, or ``x`` itself if there is no index, result rows
    ``offsets[g - 1]:offsets[g]`` are those rows ``@ weight[g] + bias[g]``. ``weight`` is [G, K, N],
    or [G, N, K] if flagged. Rows past the last offset are zeros. ``activation`` is matmul's.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("grouped_matmul", "x", x)
    ends, picks = index_beside(offsets, x), None if index is None else index_beside(index, x)
    values, *packing = parts_of(weight)
    return GROUPED_MATMUL(
        x, values, ends, picks, bias, transpose_weight, mode, activation, *packing
    )


class _Bands:
    """Groups cut into bands a little taller than the mean group, for one batched product.

    Whatever the offsets are, twice as many bands as groups are enough.
    """

    def __init__(self, offsets: Tensor, rows: int) -> None:
        groups = offsets.shape[0]
        self._count, self._height = 2 * groups, rows // torch.sym_max(groups, 1) + 1
        edges = torch.cat([offsets.new_zeros(1), offsets]).long()
        is_valid = (edges[:-1] <= edges[1:]) & (edges[1:] <= rows)
        ends = edges.index_select(0, torch.where(is_valid, count_to(groups, edges), groups) + 1)
        lengths = ends - edges[:-1]
        bands = (lengths + (self._height - 1)) // self._height
        band_ends = bands.cumsum(0)
        # Past the last group for a spare band.
        self.group = (count_to(self._count, edges).unsqueeze(1) >= band_ends).sum(1)

        row = count_to(rows, edges)
        row_group = (row.unsqueeze(1) >= ends).sum(1)
        shifts = (band_ends - bands) * self._height - edges[:-1]
        places = row + decompose_gather(shifts, row_group, mode="pad")
        self._places = torch.where(row_group < groups, places, -1)

    def cut(self, rows: Tensor) -> Tensor:
        placed = decompose_scatter_sum(rows, self._places, self._count * self._height, mode="pad")
        return placed.reshape(self._count, self._height, rows.shape[1])

    def join(self, bands: Tensor) -> Tensor:
        return decompose_gather(bands.flatten(0, 1), self._places, mode="pad")


@GROUPED_MATMUL.decomposition
@_PACKING.decomposing
def decompose_grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    bias: Tensor | None = None,
    transpose_weight: bool = False,
    mode: str = "raise",
    activation: str = "none",
) -> Tensor:
    rows = x if index is None else decompose_gather(x, index, mode=mode)
    bands = _Bands(offsets, rows.shape[0])
    biases = None if bias is None else decompose_gather(bias, bands.group, mode="pad").unsqueeze(1)
    weights = decompose_gather(weight, bands.group, mode="pad")
    return bands.join(
        decompose_matmul(bands.cut(rows), weights, biases, False, transpose_weight, activation)
    )


@GROUPED_MATMUL_FORWARD.composition
def compose_grouped_matmul_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    packing = ("none", *arguments[_ACTIVATION + 1 :]) if len(arguments) > _ACTIVATION else ()
    product = GROUPED_MATMUL.overload(*arguments[:_ACTIVATION], *packing)
    return activate(product, _activation_in(arguments)), product


def _picked_rows(x: Operand, index: Operand | None, mode: str) -> Operand:
    if index is None:
        return x
    if x.is_batched or index.is_batched:
        return Operand(*batch_gather(x, index, 0, 0, mode), x.batch)
    return Operand(GATHER.overload(x.tensor, index.tensor, 0, 0, mode), None, x.batch)


def _bounded(offsets: Tensor, rows: int) -> Tensor:
    """With -1 for an offset out of range, which no arithmetic here turns into a valid one."""
    offsets = offsets.long()
    return offsets.masked_fill((offsets < 0) | (offsets > rows), -1)


class _ChainedGroups:
    """The samples' rows and groups, end to end. Spare rows join the next group, as zeros."""

    def __init__(self, offsets: Operand, rows: int) -> None:
        ends = _bounded(offsets.batched(), rows)
        starts = torch.arange(offsets.batch, device=ends.device).unsqueeze(1) * rows
        self.offsets = torch.where(ends < 0, ends, ends + starts).flatten()
        last = ends[:, -1:].sum(1, keepdim=True)
        self._is_spare = (torch.arange(rows, device=ends.device) >= last).unsqueeze(2)

    def chain(self, rows: Operand) -> Tensor:
        return rows.batched().masked_fill(self._is_spare, 0).flatten(0, 1)

    def unchain(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self._is_spare.shape[:2]).masked_fill(self._is_spare, 0)


@GROUPED_MATMUL.vmap
@_PACKING.batching
def batch_grouped_matmul(
    x: Operand,
    weight: Operand,
    offsets: Operand,
    index: Operand | None = None,
    bias: Operand | None = None,
    transpose_weight: bool = False,
    mode: str = "raise",
    activation: str = "none",
) -> tuple[Tensor, int]:
    rows = _picked_rows(x, index, mode)
    count, options = rows.shape[0], (transpose_weight, mode, activation)
    if not any(each.is_batched for each in (weight, offsets, bias) if each is not None):
        # The samples' rows take turns, so each group grows and no weight is copied.
        ends = _bounded(offsets.tensor, count) * x.batch
        addend = None if bias is None else bias.tensor
        product = GROUPED_MATMUL.overload(
            rows.batched(1).flatten(0, 1), weight.tensor, ends, None, addend, *options
        )
        return product.unflatten(0, (count, x.batch)), 1
    groups = _ChainedGroups(offsets, count)
    weights = weight.batched().flatten(0, 1)
    addend = None if bias is None else bias.batched().flatten(0, 1)
    product = GROUPED_MATMUL.overload(
        groups.chain(rows), weights, groups.offsets, None, addend, *options
    )
    return groups.unchain(product), 0


def _grouping(index: Size | None) -> list[Labels]:
    """Offsets count all rows, so neither they, the index, the rows nor the groups are sharded."""
    return [[None]] * (1 if index is None else 2)


@GROUPED_MATMUL.sharding
@_PACKING.labelling
def label_grouped_matmul(
    x: Size,
    weight: Size,
    offsets: Size,
    index: Size | None = None,
    bias: Size | None = None,
    transpose_weight: bool = False,
    mode: str = "raise",
    activation: str = "none",
) -> Labelling:
    inputs = [[None, "k"], [None, *("nk" if transpose_weight else "kn")], *_grouping(index)]
    product = Labelling([None, "n"], inputs, None if bias is None else [None, "n"])
    return activated(product, activation)


@GROUPED_MATMUL_FORWARD.sharding
def label_grouped_matmul_forward(*shapes: Any) -> Labelling:
    return label_grouped_matmul(*shapes)._replace(pieces=2)


# Offsets are data, so every row counts, even one past the last offset.
@GROUPED_MATMUL.flops
@GROUPED_MATMUL_FORWARD.flops
def count_grouped_matmul(*shapes: Any, out_shape: Any) -> int:
    return 2 * count_products(out_shape, _activation_in(shapes)) * shapes[0][1]


@GROUPED_OUTER.decomposition
def decompose_grouped_outer(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    transpose: bool = False,
    mode: str = "raise",
) -> Tensor:
    bands = _Bands(offsets, y.shape[0])
    left, right = (
        bands.cut(x if index is None else decompose_gather(x, index, mode=mode)),
        bands.cut(y),
    )
    if transpose:
        left, right = right, left
    products = decompose_matmul(left, right, transpose_a=True)
    return decompose_scatter_sum(products, bands.group, offsets.shape[0], mode="pad")


@GROUPED_OUTER.vmap
def batch_grouped_outer(
    x: Operand,
    y: Operand,
    offsets: Operand,
    index: Operand | None = None,
    transpose: bool = False,
    mode: str = "raise",
) -> tuple[Tensor, int]:
    groups = _ChainedGroups(offsets, y.shape[0])
    rows = groups.chain(_picked_rows(x, index, mode))
    products = GROUPED_OUTER.overload(rows, groups.chain(y), groups.offsets, None, transpose)
    return products.unflatten(0, (x.batch, offsets.shape[0])), 0


@GROUPED_OUTER.sharding
def label_grouped_outer(
    x: Size,
    y: Size,
    offsets: Size,
    index: Size | None = None,
    transpose: bool = False,
    *_: str,
) -> Labelling:
    result = [None, *("nk" if transpose else "kn")]
    return Labelling(result, [[None, "k"], [None, "n"], *_grouping(index)])


@GROUPED_OUTER.flops
def count_grouped_outer(x: Size, y: Size, *_: Any, **_options: Any) -> int:
    return 2 * math.prod(y) * x[1]
