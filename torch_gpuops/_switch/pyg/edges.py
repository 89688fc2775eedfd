"""The work on one call's edges. Each piece is ours where that matches PyG and is faster."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import utils
from torch_geometric.utils import _softmax as softmax_module
from torch_geometric.utils.num_nodes import maybe_num_nodes

from ..._core.arguments import FLOATS, HALVES, IDS, trains
from ..._core.torch_compat import hinted, is_any_autocast_enabled
from ..._ops.edges import EDGE_DOT, EDGE_REDUCE
from ..._ops.index import GATHER
from ..._ops.segments import GRAPH_GATHER, GRAPH_SOFTMAX, SEGMENT_SOFTMAX
from ..._ops.sort import SORT_INDEX
from ..choice import (
    is_plain,
    repays_groups,
    repays_sort_in_backward,
    wins_messages,
    wins_narrow_gather,
    wins_stored_messages,
)
from ..linear import NO_GAIN, NOT_PLAIN
from ..steps import attempt, is_own, why_patched
from .adjacency import spmm
from .common import OTHER_ARGUMENTS, PYG
from .rows import Rows, add_rows, dot_with_row, is_ungathered, real, times, view

_EXTREMES = "amax", "amin"
_softmax = utils.softmax


def plain_index(index: Any) -> Any:
    """The rows of an `EdgeIndex` have a class of their own."""
    is_pygs = type(index).__name__ == "Index" and type(index).__module__.startswith(PYG)
    return index.as_tensor() if is_pygs else index


def _sizes(rows: Any) -> tuple[int, int]:
    """The number of edges, and the width of a row."""
    if type(rows) is Rows:
        return hinted(rows.index.shape[0]), hinted(math.prod(rows.table.shape[1:]))
    return hinted(rows.shape[0]), hinted(math.prod(rows.shape[1:]))


def _dtype_after(step: Callable[[Tensor], Tensor], values: Tensor) -> torch.dtype:
    """Autocast takes some of PyG's steps to float32."""
    may_be_cast = values.dtype in HALVES and is_any_autocast_enabled()
    return step(values.detach()[:0]).dtype if may_be_cast else values.dtype


def _sums_in_float32(rows: Tensor) -> bool:
    return _dtype_after(lambda each: each.sum(-1), rows) == torch.float32


def _wins_stored(rows: Any) -> bool:
    return not is_dynamo_compiling() and wins_stored_messages(rows.device, *_sizes(rows))


def _is_one_row_for(row: Any, rows: Any) -> bool:
    is_like = is_plain(row, (rows.dtype,)) and row.device == rows.device
    return is_like and row.shape == (1, *rows.shape[1:])


class Edges:
    """It lives for one `propagate` or `edge_updater` of a switched layer, whose pieces share one
    sort by target."""

    real, times, view = staticmethod(real), staticmethod(times), staticmethod(view)
    spmm = staticmethod(spmm)

    def __init__(self, layer: Any) -> None:
        self._select, self._traits = layer._index_select, layer._gpuops_traits()
        self._offsets: Any = None
        self._order: Tensor | None = None  # none beside offsets, if the edges are in that order
        self._targets: Any = None
        self._ptr: Any = None
        self._copied: Any = None
        self._copy: Any = None

    def note(self, targets: Any, ptr: Any) -> None:
        """What PyG gives a step as `index` and `ptr`, if it asks for them."""
        self._targets = targets
        if is_plain(plain_index(ptr), IDS):
            self._ptr, self._offsets, self._order = ptr, plain_index(ptr)[1:], None

    def _known_sort(self, count: int) -> tuple[Any, Tensor | None]:
        is_known = self._offsets is not None and self._offsets.shape[0] == count
        return (self._offsets, self._order) if is_known else (None, None)

    def _sort(self, targets: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        if self._known_sort(count)[0] is None:
            self._order, self._offsets = SORT_INDEX(targets, count, "strict")
        return self._offsets, self._order

    def rows(self, table: Tensor, index: Tensor, is_batch: bool) -> Rows:
        by_node = table.transpose(0, 1) if is_batch else table
        return Rows(by_node, plain_index(index), self._gathered, is_batch)

    def _gathered(self, rows: Rows) -> Tensor:
        if rows.is_batch:
            return self._select(rows.table.transpose(0, 1), rows.index)
        edges, width = _sizes(rows)
        shares_sort = rows.are_at_targets and trains(rows.table)
        # Any other narrow gather pays only in backward, beside a sort or a softmax of ours.
        pays = wins_narrow_gather(rows.device, edges, width * rows.table.element_size()) or (
            trains(rows.table)
            and (self._traits.attends or (shares_sort and repays_sort_in_backward(width)))
        )
        result = None
        if _wins_stored(rows) or (pays and not is_dynamo_compiling()):
            result = attempt(None, self._gather, rows, shares_sort)
        return self._select(rows.table, rows.index) if result is None else result

    def _gather(self, rows: Rows, shares_sort: bool) -> Tensor:
        if shares_sort:
            offsets, order = self._sort(rows.index, rows.table.shape[0])
            if order is not None:
                return GRAPH_GATHER(rows.table, rows.index, order, offsets)
        return GATHER(rows.table, rows.index, 0, 0, "strict")

    def _for_backward(self, rows: Rows, is_read: bool) -> Tensor:
        """PyG's backward reads its own copy of the rows, so the caller may write to the table."""
        if not is_read or self._traits.has_own_tables or rows.dtype != rows.table.dtype:
            return rows.table.to(rows.dtype)
        if self._copied is not rows.table:
            self._copied, self._copy = rows.table, rows.table.clone()
        return self._copy

    @staticmethod
    def _repays_table(rows: Rows, is_read: bool) -> bool:
        """A table that is copied, or kept for backward, must be no longer than the rows."""
        is_stored = is_read or rows.dtype != rows.table.dtype
        return not is_stored or hinted(rows.table.shape[0]) <= hinted(rows.index.shape[0])

    def _are_a_pair(self, left: Any, right: Any) -> bool:
        """Whether both are plain rows of one shape, and their tables are no longer than they."""
        return (
            (is_ungathered(left) and is_ungathered(right) and not left.is_batch)
            and (left.weights is None and right.weights is None)
            and (left.shape == right.shape and left.dtype == right.dtype)
            and (self._repays_table(left, True) and self._repays_table(right, True))
        )

    def add(self, left: Any, right: Any, subtracts: bool) -> Any:
        result = None
        if self._are_a_pair(left, right) and _wins_stored(left):
            result = attempt(None, add_rows, left, right, subtracts)
        if result is None:
            return real(left) - real(right) if subtracts else real(left) + real(right)
        return result

    def sum_product(self, left: Any, right: Any, /, *arguments: Any, **options: Any) -> Any:
        result, dim = None, arguments[0] if len(arguments) == 1 else options.get("dim")
        is_plain_sum = len(arguments) < 2 and all(name in ("dim", "keepdim") for name in options)
        rank = left.dim() if type(left) is Rows or is_plain(left, FLOATS) else 0
        if is_plain_sum and rank > 1 and type(dim) is int and dim in (-1, rank - 1):
            if self._are_a_pair(left, right) and left.are_at_targets != right.are_at_targets:
                ends = (right, left) if left.are_at_targets else (left, right)
                result = attempt(None, self._dot, *ends)
            elif _is_one_row_for(right, left) and _wins_stored(left):
                result = attempt(None, dot_with_row, real(left), right, _sums_in_float32(right))
        if result is None:
            return (real(left) * real(right)).sum(*arguments, **options)
        return result.unsqueeze(-1) if options.get("keepdim") else result

    def _dot(self, at_sources: Rows, at_targets: Rows) -> Tensor:
        return EDGE_DOT(
            self._for_backward(at_sources, trains(at_targets.table)),
            self._for_backward(at_targets, trains(at_sources.table)),
            at_sources.index,
            at_targets.index,
            at_sources.dim() - 1,
            _sums_in_float32(at_sources.table),
            *self._sort(at_targets.index, at_targets.table.shape[0]),
            None,
            None,
        )

    def softmax(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        result = None
        if function is _softmax and is_own(function, PYG):
            result = self._pygs_softmax(*arguments, **options)
        return function(*arguments, **options) if result is None else result

    def _pygs_softmax(
        self, src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
    ) -> Tensor | None:
        targets, reason = plain_index(index), None
        if not (is_plain(src, FLOATS) and is_plain(targets, IDS, src)):
            reason = NOT_PLAIN
        elif index is not self._targets or not (ptr is None or ptr is self._ptr):
            reason = "its softmax is not over each target's edges"
        elif src.dim() == 0 or dim not in (0, -src.dim()):
            reason = OTHER_ARGUMENTS
        reason = reason or why_patched(softmax_module, ("scatter", "segment"), PYG)
        count = num_nodes if ptr is None or reason else ptr.shape[0] - 1
        return attempt(reason, self._normalise, src, targets, count)

    def _normalise(self, scores: Tensor, targets: Tensor, count: int | None) -> Tensor:
        count = maybe_num_nodes(targets) if count is None else count
        offsets, order = self._sort(targets, count)
        scores = scores.to(_dtype_after(torch.exp, scores))
        if order is None:
            shares = SEGMENT_SOFTMAX(scores, offsets, False)
        else:
            shares = GRAPH_SOFTMAX(scores, offsets, order)
        if self._traits.is_pygs:
            return shares
        # A target whose edges are all masked by -inf gets NaN from PyG, and zeros from us.
        call = None, targets, None, count, "sum", offsets, order, None, None
        are_masked = EDGE_REDUCE(shares.detach(), *call)[0] == 0
        return shares.masked_fill(GATHER(are_masked, targets, 0, 0, "strict"), math.nan)

    def why_not_reduced(self, messages: Any, count: int, reduces: list[str]) -> str | None:
        """Gathers the messages, if their reduction is then quicker or closer to PyG's."""
        (edges, width), has_extreme = _sizes(messages), any(each in _EXTREMES for each in reduces)
        if is_ungathered(messages):
            # PyG rounds each product, which decides the ties.
            is_rounded = has_extreme and messages.weights is not None and messages.dtype in HALVES
            is_read = self._is_read(messages, has_extreme)
            if is_rounded or not self._repays_table(messages, is_read):
                real(messages)
        if not (
            wins_messages(messages.device, edges, width)
            and repays_groups(edges, hinted(count), width)
        ):
            return NO_GAIN
        if is_ungathered(messages):
            return None
        if type(messages) is Rows and messages.is_batch:
            return OTHER_ARGUMENTS
        if is_dynamo_compiling():
            return "the compiler fuses the steps of stored messages"
        return None if has_extreme or _wins_stored(messages) else NO_GAIN

    @staticmethod
    def _is_read(rows: Rows, has_extreme: bool) -> bool:
        return trains(rows.weights, rows.table if has_extreme else None)

    def reduce(
        self, messages: Any, targets: Tensor, count: int, reduces: list[str]
    ) -> list[Tensor]:
        if is_ungathered(messages):
            has_extreme = any(each in _EXTREMES for each in reduces)
            x = self._for_backward(messages, self._is_read(messages, has_extreme))
            source, weights = messages.index, messages.weights
            if weights is not None and weights.dtype not in (x.dtype, torch.float32):
                weights = weights.to(x.dtype)
        else:
            x, source, weights = real(messages), None, None
        results = []
        for reduce in reduces:
            known = self._known_sort(count)
            result, *sort = EDGE_REDUCE(
                x, source, targets, weights, count, reduce, *known, None, None
            )
            if known[0] is None:
                self._offsets, self._order = sort
            if source is not None and messages.is_batch:
                result = result.transpose(0, 1).contiguous()
            elif result.shape[1:] != messages.shape[1:]:
                result = result.view(count, *messages.shape[1:])
            results.append(result)
        return results
