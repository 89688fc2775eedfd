"""Graph, segment_softmax and EmbeddingBag, against their peers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_gpuops as gpuops

from .case import Case, Data, Function

# A peer that stores more than this for the edges runs only compiled.
_MAX_STORED_BYTES = 4e9


def power_law(data: Data, bound: int, count: int, skew: float) -> Tensor:
    """P(i) falls as i^-skew, over shuffled ids."""
    mass = torch.arange(1, bound + 1, dtype=torch.float64, device=data.device).pow(-skew).cumsum(0)
    draws = torch.rand(count, dtype=torch.float64, device=data.device) * mass[-1]
    ranks = torch.searchsorted(mass, draws).clamp(max=bound - 1)
    return torch.randperm(bound, device=data.device)[ranks]


def random_edges(data: Data, nodes: int, edges: int, skew: float = 0.67) -> tuple[Tensor, Tensor]:
    """Sorted by target."""
    return power_law(data, nodes, edges, skew), power_law(data, nodes, edges, skew).sort().values


def _csr(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Tensor:
    order = (rows * size + columns).argsort()
    starts = torch.searchsorted(rows[order], torch.arange(size + 1, device=rows.device))
    parts = starts.int(), columns[order].int(), values[order]
    return torch.sparse_csr_tensor(*parts, (size, size), check_invariants=False)


class _SparseProduct(torch.autograd.Function):
    """With the transpose ready for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return torch.sparse.mm(matrix, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.sparse.mm(ctx.transpose, gradient), None, None


def _sparse_product(source: Tensor, target: Tensor, values: Tensor, size: int) -> Function:
    matrices = _csr(target, source, values, size), _csr(source, target, values, size)
    return lambda x: _SparseProduct.apply(x.to(values.dtype), *matrices)


def _stored_rows(
    source: Tensor, target: Tensor, reduce: str, x: Tensor, weights: Tensor | None
) -> Tensor:
    rows = x.index_select(0, source)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    if reduce != "max":
        return torch.zeros_like(x).index_add(0, target, rows)
    places = target[:, None].expand_as(rows)
    return torch.zeros_like(x).scatter_reduce(0, places, rows, "amax", include_self=False)


def _largest_rows(source: Tensor, target: Tensor, x: Tensor) -> Tensor:
    """PyTorch's gradient counts the base among the ties, so here that is not zeros."""
    rows = x.index_select(0, source)
    places = target[:, None].expand_as(rows)
    largest = torch.full_like(x, -math.inf).scatter_reduce(0, places, rows, "amax")
    return largest.masked_fill(largest.isinf(), 0)


def aggregate(
    data: Data, nodes: int, edges: int, width: int, reduce: Any = "sum", skew: float = 0.67
) -> Case:
    """`reduce` may also be "weighted". Every rival prepares the graph beforehand."""
    source, target = random_edges(data, nodes, edges, skew)
    graph = gpuops.Graph(source, target, nodes)
    counts = target.bincount(minlength=nodes)
    weights = data(edges) if reduce == "weighted" else None
    factors = counts[target].reciprocal().to(data.dtype) if reduce == "mean" else weights
    plain = partial(_stored_rows, source, target, reduce, weights=factors)
    fits = edges * width * data.dtype.itemsize < _MAX_STORED_BYTES
    peers: dict[str, Function] = {"stored rows": plain} if fits else {}
    reference: Function = partial(_largest_rows, source, target)
    if reduce != "max":
        values = source.new_ones(edges, dtype=data.dtype) if factors is None else factors
        wide = counts[target].double().reciprocal() if reduce == "mean" else values.double()
        reference = _sparse_product(source, target, wide, nodes)
        peers["sparse.mm"] = _sparse_product(source, target, values, nodes)
        starts = counts.cumsum(0) - counts
        peers["embedding_bag"] = lambda x: functional.embedding_bag(
            source, x, starts, mode="sum", per_sample_weights=factors
        )
    return Case(
        # A hub adds one row so often that larger values would overflow float16.
        lambda: (data(nodes, width) / 64,),
        lambda x: graph.aggregate(x, weights, "sum" if reduce == "weighted" else reduce),
        peers,
        2 * nodes * width * data.dtype.itemsize + 4 * (edges + nodes),
        reference,
        to_compile=plain,
        compares_memory=True,
        leaves=1,
        without_graph=("embedding_bag",),
    )


def aggregate_heads(data: Data, nodes: int, edges: int, heads: int, width: int) -> Case:
    source, target = random_edges(data, nodes, edges)
    plain = partial(_stored_rows, source, target, "sum")
    return Case(
        lambda: (data(nodes, heads, width), data(edges, heads)),
        gpuops.Graph(source, target, nodes).aggregate,
        {"stored rows": plain},
        (2 * nodes * width + edges) * heads * data.dtype.itemsize + 4 * (edges + nodes),
        lambda x, weights: plain(x.double(), weights.double()),
        compares_memory=True,
    )


def edge_softmax(data: Data, nodes: int, edges: int, heads: int) -> Case:
    source, target = random_edges(data, nodes, edges)

    def plain(scores: Tensor) -> Tensor:
        least = scores.new_full((nodes, heads), -math.inf)
        largest = least.scatter_reduce(
            0, target[:, None].expand_as(scores), scores.detach(), "amax"
        )
        powers = (scores - largest.index_select(0, target)).exp()
        return powers / torch.zeros_like(least).index_add(0, target, powers).index_select(0, target)

    return Case(
        lambda: (data(edges, heads),),
        gpuops.Graph(source, target, nodes).softmax,
        {"scatter_reduce": plain},
        2 * edges * heads * data.dtype.itemsize + 4 * nodes,
        lambda scores: plain(scores.double()),
        compares_memory=True,
        leaves=1,
    )


def bags(data: Data, rows: int, width: int, count: int, longest: int, skew: float = 0) -> Case:
    """Nothing is prepared, so backward includes its sort. The gradient is dense."""
    table = data(rows, width)

    def make_inputs() -> tuple[Any, ...]:
        lengths = data.index(longest, count) + 1
        ends = lengths.cumsum(0)
        ids = power_law(data, rows, int(ends[-1]), skew)
        return table, ids, ends, ends - lengths, torch.repeat_interleave(lengths)

    def stored_rows(table: Tensor, ids: Tensor, ends: Tensor, _: Tensor, bag: Tensor) -> Tensor:
        return table.new_zeros(count, width).index_add(0, bag, table.index_select(0, ids))

    def embedding_bag(table: Tensor, ids: Tensor, _: Tensor, starts: Tensor, __: Tensor) -> Tensor:
        return functional.embedding_bag(ids, table, starts, mode="sum")

    entries = count * (longest + 1) // 2
    return Case(
        make_inputs,
        lambda table, ids, ends, *_: gpuops.gather_reduce(table, ends, ids, None, "sum", "strict"),
        {"stored rows": stored_rows, "embedding_bag": embedding_bag},
        (min(entries, rows) + count) * width * data.dtype.itemsize + 8 * (entries + count),
        lambda table, *lists: stored_rows(table.double(), *lists),
        compares_memory=True,
        leaves=1,
        without_graph=("embedding_bag",),
    )
