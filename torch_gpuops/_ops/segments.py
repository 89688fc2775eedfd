"""gather_reduce, scatter_reduce and segment_softmax, and the private operators behind them."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Size, Tensor

from .._core.arguments import FLOATS, Index, Mode, checked_count, index_beside, not_a_tensor
from .._core.labels import Labelling, all_but
from .._core.operator import Operator
from .activation import widened
from .index import GATHER, GIVING_ZEROS, count_to, flat_rows
from .reduce import SCATTER_SUM
from .sort import SORT_INDEX, sort_index

Reduce: TypeAlias = Literal["sum", "mean", "max", "min"]
_Make: TypeAlias = Callable[..., Tensor]


def _ends() -> Tensor:
    return torch.tensor([1, 1, 33, 97])


def _picks() -> Tensor:
    return torch.randint(9, (97,))


def _graph_example(t: _Make) -> tuple[Any, ...]:
    index = torch.randint(9, (97,))
    order, offsets = SORT_INDEX.overload(index, 9)
    return t(97, 8), offsets, order, None, "max", "strict", None, None, index, None


def _backward_example(t: _Make) -> tuple[Any, ...]:
    return t(4, 8), t(9, 8), _ends(), _picks(), t(97), "sum", "raise", *[None] * 4, 9, 0b11


def _gather_example(t: _Make) -> tuple[Any, ...]:
    index = _picks()
    return t(9, 8), index, *SORT_INDEX.overload(index, 9)


# A softmax is exact where the values are equal, and their number is a power of two.
GATHER_REDUCE = Operator("gather_reduce", lambda t: (t(9, 8), _ends(), _picks(), t(97)))
GRAPH_REDUCE = Operator("_graph_reduce", _graph_example)
REDUCE_BACKWARD = Operator("_gather_reduce_backward", _backward_example)
GRAPH_GATHER = Operator("_graph_gather", _gather_example)
SEGMENT_SOFTMAX = Operator("segment_softmax", lambda t: (t(8).expand(97, 8), _ends()))
GRAPH_SOFTMAX = Operator(
    "_graph_softmax", lambda t: (t(8).expand(97, 8), _ends(), torch.randperm(97))
)
SOFTMAX_BACKWARD = Operator(
    "_segment_softmax_backward", lambda t: (t(97, 8), t(97, 8), _ends(), None)
)


def gather_reduce(
    x: Tensor,
    offsets: Index,
    index: "Index | None" = None,
    weights: Tensor | None = None,
    reduce: Reduce = "sum",
    mode: Mode = "raise",
    *,
    padded: bool = False,
) -> Tensor:
    """``offsets`` holds where each group **ends**: pass a CSR ``ptr`` as ``ptr[1:]``, and
    ``embedding_bag``'s starts without their first and with the total.

    Result row g reduces ``weights[j] * x[index[j]]`` over j in ``offsets[g - 1]:offsets[g]``,
    without storing those rows. Without an index, entry j is ``x[j]``. ``weights`` is [E], or [E]
    and leading dimensions of a row. Modes are gather's, and an entry that the mode would turn into
    zeros is left out. An empty group gives zeros. The last offset must be the number of entries,
    unless ``padded`` says to ignore those past it.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("gather_reduce", "x", x)
    picks = None if index is None else index_beside(index, x)
    return GATHER_REDUCE(x, index_beside(offsets, x), picks, weights, reduce, mode, padded)


def scatter_reduce(
    src: Tensor,
    index: Index,
    size: int | Tensor,
    reduce: Reduce,
    dim: int = 0,
    mode: Mode = "raise",
) -> Tensor:
    """Reduces the slices of ``src`` along ``dim`` into ``size`` rows, by an unsorted 1-D index.

    The reductions are gather_reduce's, so a row that no index names is zeros.
    """
    if not isinstance(src, Tensor):
        raise not_a_tensor("scatter_reduce", "src", src)
    index = index_beside(index, src)
    if not -src.dim() <= dim < src.dim():
        raise IndexError(
            f"gpuops::scatter_reduce: dim {dim} is out of range for shape {list(src.shape)}"
        )
    if index.dim() != 1 or index.shape[0] != src.shape[dim]:
        raise RuntimeError(
            f"gpuops::scatter_reduce: index must have one entry for each slice along dim {dim} of "
            f"shape {list(src.shape)}, but has shape {list(index.shape)}"
        )
    # The sort would allocate for each row of the result before the reduction refused these.
    if reduce not in get_args(Reduce):
        raise RuntimeError(
            f"gpuops::scatter_reduce: reduce must be 'sum', 'mean', 'max' or 'min', not {reduce!r}"
        )
    if src.dtype not in FLOATS:
        raise RuntimeError(
            "gpuops::scatter_reduce: src must be float16, bfloat16, float32 or float64, not "
            + str(src.dtype).removeprefix("torch.")
        )
    size = checked_count("scatter_reduce", "size", size)
    checked_count("scatter_reduce", "the length of index", index.shape[0])
    order, offsets = sort_index(index, size, mode)
    rows = src.movedim(dim, 0)
    result = GRAPH_REDUCE(rows, offsets, order, None, reduce, mode, None, None, index, None)
    return result if dim % src.dim() == 0 else result.movedim(0, dim).contiguous()


def segment_softmax(x: Tensor, offsets: Index, *, padded: bool = False) -> Tensor:
    """``offsets`` holds where each group of rows **ends**: pass a CSR ``ptr`` as ``ptr[1:]``.

    The result is a softmax over dimension 0 within each group, for each column. A group that is
    all ``-inf`` gives zeros. The last offset must be the number of rows, unless ``padded`` says
    that those past it give zeros.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor("segment_softmax", "x", x)
    return SEGMENT_SOFTMAX(x, index_beside(offsets, x), padded)


def against(values: Tensor, rows: Tensor) -> Tensor:
    """With dimensions of length 1 added at the end, to broadcast along the rows."""
    return values.reshape((*values.shape, *[1] * (rows.dim() - values.dim())))


class _Entries:
    """A stored row for each entry, which the kernels never make. Left-out ones are zeros."""

    def __init__(
        self, offsets: Tensor, index: Tensor | None, rows: int, mode: str, padded: bool = True
    ) -> None:
        self._groups, self._rows, self._mode = offsets.shape[0], rows, mode
        count = rows if index is None else index.shape[0]
        ends = offsets.long()
        starts = torch.cat([ends.new_zeros(1), ends])[:-1]
        ends = ends.masked_fill((ends < starts) | (ends < 0), count + 1)
        if not padded:
            is_last = count_to(self._groups, ends) == self._groups - 1
            ends = ends.masked_fill(is_last & (ends != count), count + 1)
        ended = SCATTER_SUM.overload(torch.ones_like(ends), ends, count + 1).cumsum(0)
        self._group, self._index = ended[:count], index
        self._counts = self._group < self._groups
        if index is not None:
            named = flat_rows(index, rows, 0, mode)
            if mode in GIVING_ZEROS:
                self._counts = self._counts & (named < rows)
            # Those that do not count take a spare row. A bad index must miss it too.
            self._index = torch.where(self._counts, named + (named == rows).long(), rows)
            self._group = self._group.masked_fill(~self._counts, self._groups)

    def counted(self, values: Tensor) -> Tensor:
        return torch.where(against(self._counts, values), values, 0)

    def gather(self, x: Tensor) -> Tensor:
        if self._index is None:
            return self.counted(widened(x))
        padded = torch.cat([widened(x), widened(x).new_zeros((1, *x.shape[1:]))])
        return GATHER.overload(padded, self._index)

    def scatter(self, values: Tensor) -> Tensor:
        if self._index is None:
            return values
        return SCATTER_SUM.overload(values, self._index, self._rows, 0, 0, "pad")

    def weights(self, weights: Tensor, order: Tensor | None, rows: Tensor) -> Tensor:
        weights = weights if order is None else GATHER.overload(weights, order)
        return against(self.counted(weights.to(rows.dtype)), rows)

    def spread(self, grad_groups: Tensor) -> Tensor:
        return GATHER.overload(grad_groups, self._group, 0, 0, "pad")

    def sum(self, values: Tensor) -> Tensor:
        return SCATTER_SUM.overload(values, self._group, self._groups, 0, 0, "pad")

    def sizes(self, rows: Tensor) -> Tensor:
        return against(self.sum(self._counts.long()), rows)

    def largest(self, values: Tensor) -> Tensor:
        least = values.new_full((self._groups + 1, *values.shape[1:]), -math.inf)
        places = against(self._group, values).expand(values.shape)
        return least.scatter_reduce(0, places, values, "amax")[:-1]


@GATHER_REDUCE.composition
def compose_gather_reduce(
    x: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    weights: Tensor | None = None,
    reduce: str = "sum",
    mode: str = "raise",
    padded: bool = True,
    *,
    order: Tensor | None = None,
) -> Tensor:
    entries = _Entries(offsets, index, x.shape[0], mode, padded)
    terms = entries.gather(x)
    if weights is not None:
        terms = terms * entries.weights(weights, order, terms)
    if reduce == "sum":
        result = entries.sum(terms)
    elif reduce == "mean":
        result = entries.sum(terms) / entries.sizes(x).clamp(min=1)
    else:
        extremes = entries.largest(terms) if reduce == "max" else -entries.largest(-terms)
        result = torch.where(entries.sizes(x) > 0, extremes, 0)
    return result.to(x.dtype).contiguous()


@GRAPH_REDUCE.composition
def compose_graph_reduce(*arguments: Any) -> Tensor:
    return compose_gather_reduce(*arguments[:6], order=arguments[6])


@REDUCE_BACKWARD.composition
def compose_reduce_backward(
    gradient: Tensor,
    x: Tensor | None,
    offsets: Tensor,
    index: Tensor | None,
    weights: Tensor | None,
    reduce: str,
    mode: str,
    order: Tensor | None,
    _inverse_offsets: Tensor | None,
    _inverse_index: Tensor | None,
    _inverse_order: Tensor | None,
    rows: int,
    wanted: int,
) -> tuple[Tensor, Tensor]:
    entries = _Entries(offsets, index, rows, mode)
    grad_groups = widened(gradient)
    if reduce == "mean":
        grad_groups = grad_groups / entries.sizes(gradient).clamp(min=1)
    grad_terms = entries.spread(grad_groups)
    factors = 1 if weights is None else entries.weights(weights, order, grad_terms)
    if reduce.endswith(("max", "min")) and x is not None:
        terms = (entries.gather(x) * factors * (1 if reduce.endswith("max") else -1)).detach()
        wins = (terms == entries.spread(entries.largest(terms))) | terms.isnan()
        ties = entries.spread(entries.sum(wins.long())).clamp(min=1)
        ties = ties + (terms == 0) if reduce in ("amax", "amin") else ties
        grad_terms = torch.where(wins, grad_terms / ties, 0)

    grad_x, grad_weights = gradient.new_empty(0), gradient.new_empty(0)
    if wanted & 1:
        grad_x = entries.scatter(grad_terms * factors).to(gradient.dtype)
    if wanted & 2 and weights is not None and x is not None:
        dots = (grad_terms * entries.gather(x)).unsqueeze(-1).flatten(weights.dim()).sum(-1)
        dots = dots if order is None else SCATTER_SUM.overload(dots, order, weights.shape[0])
        grad_weights = dots.to(weights.dtype)
    return grad_x.contiguous(), grad_weights.contiguous()


@GRAPH_GATHER.composition
def compose_graph_gather(x: Tensor, index: Tensor, *_sorted: Tensor) -> Tensor:
    return GATHER.overload(x, index, 0, 0, "strict")


@SEGMENT_SOFTMAX.composition
def compose_segment_softmax(x: Tensor, offsets: Tensor, padded: bool = True) -> Tensor:
    return compose_softmax(x, offsets, None, padded)


@GRAPH_SOFTMAX.composition
def compose_softmax(
    x: Tensor, offsets: Tensor, order: Tensor | None, padded: bool = True
) -> Tensor:
    entries = _Entries(offsets, order, x.shape[0], "strict", padded)
    scores = entries.gather(x)
    largest = entries.largest(scores.detach())
    powers = (scores - entries.spread(largest.masked_fill(largest == -math.inf, 0))).exp()
    sums = entries.spread(entries.sum(powers))
    shares = entries.counted(powers / sums.masked_fill(sums == 0, 1))
    return entries.scatter(shares).to(x.dtype).contiguous()


@SOFTMAX_BACKWARD.composition
def compose_softmax_backward(
    gradient: Tensor, result: Tensor, offsets: Tensor, order: Tensor | None
) -> Tensor:
    entries = _Entries(offsets, order, result.shape[0], "strict")
    shares, grad_shares = entries.gather(result), entries.gather(gradient)
    grad_scores = shares * (grad_shares - entries.spread(entries.sum(shares * grad_shares)))
    return entries.scatter(grad_scores).to(result.dtype).contiguous()


@GATHER_REDUCE.sharding
def label_gather_reduce(
    x: Size, offsets: Size, index: Size | None = None, weights: Size | None = None, *_: Any
) -> Labelling:
    """Columns may be shared out."""
    rows = all_but(0, len(x))
    lists: list[Any] = [[]] if index is None else [[], []]
    return Labelling(rows, [rows, *lists, *([] if weights is None else [rows[: len(weights)]])])


@SEGMENT_SOFTMAX.sharding
def label_softmax(x: Size, offsets: Size, *_: bool) -> Labelling:
    return label_gather_reduce(x, offsets)


@GRAPH_REDUCE.flops
@GATHER_REDUCE.flops
def count_gather_reduce(
    x: Size,
    offsets: Size,
    index: Size | None = None,
    weights: Size | None = None,
    *_: Any,
    **__: Any,
) -> int:
    return 0 if weights is None else 2 * weights[0] * math.prod(x[1:])


@REDUCE_BACKWARD.flops
def count_reduce_backward(gradient: Size, x: Size | None, *rest: Any, **_: Any) -> int:
    return count_gather_reduce(gradient, *rest[:3]) * rest[-1].bit_count()
