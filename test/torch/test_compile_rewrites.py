"""What the gpuops backend rewrites, and what it leaves."""

import math
from functools import partial

import pytest
import torch
from support.backend import (
    ACTIVATED,
    NODES,
    PRODUCT,
    SUM,
    WATCHED,
    WIDTH,
    families_of,
    inputs,
    kernels_of,
    like_pyg,
    network,
)
from support.compiling import calls_in
from support.devices import only
from support.kernels import traced
from support.tensors import small_integers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torch_gpuops._core.operator import operators

pytestmark = pytest.mark.usefixtures("new_graphs")


def with_heads(x, w, b, e, s, t):
    h, shares = x.view(-1, 4, 4), torch.stack([e, -e, e * e, e + 1], 1)
    return torch.index_add(h, 0, t, h[s] * shares.unsqueeze(-1))


def with_later_writes(x, w, b, e, s, t):
    h, source, sums = x * 2, s.clone(), x.clone()
    rows = h[source]
    h.zero_()
    sums.index_add_(0, t, rows)
    return sums + h


def partly_without_gradient(x, w, b, e, s, t):
    product, rows = x @ w, x[s]
    with torch.no_grad():
        activated, messages = product.relu(), rows * e[:, None]
    return activated + x.index_add(0, t, messages)


def with_a_residual_in_place(x, w, *_):
    h = x.view(3, 3, -1) * 2
    h += w[:3, :3] @ h
    return h


def with_a_write_to_folded_rows(x, w, *_):
    h = (x.view(3, 3, -1) * 2).transpose(0, 1)
    return functional.linear(h, w.clone()) + h.mul_(2)


def with_weights_reshaped_later(x, w, b, e, s, t):
    by_column = e.detach()[:WIDTH].clone()
    sums = x.index_add(0, t[:WIDTH], x.detach()[s[:WIDTH]] * by_column)
    by_column.unsqueeze_(1)
    return sums


def from_a_long_table(x, w, b, e, s, t):
    return x.index_add(0, t[:4], x[s[:4]] * e[:4, None])


def messages_used_twice(x, w, b, e, s, t):
    messages = x[s]
    return x.index_add(0, t, messages) + messages.sum(0)


def largest(values, t, reduce="amax", base=None):
    places = t.view(-1, 1).expand_as(values)
    if base is not None:
        return base.scatter_reduce(0, places, values, reduce)
    twos = values.new_full((NODES, values.size(1)), 2)
    return twos.scatter_reduce_(0, places, values, reduce=reduce, include_self=False)


def like_gpt2(h, cubic=0.044715):
    return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + cubic * torch.pow(h, 3.0))))


def with_a_second_reader(x, w, *_):
    h = x @ w
    return like_gpt2(h) + h


# Each takes rows, a matrix, a bias, and the edges' weights, sources and targets.
CASES = {
    "linear": (lambda x, w, b, *_: functional.linear(x.view(3, 3, -1), w, bias=b), PRODUCT),
    "addmm": (lambda x, w, b, *_: torch.addmm(b, x, w.T), PRODUCT),
    "scaled_addmm": (lambda x, w, b, *_: torch.addmm(b, x, w, alpha=2), set()),
    "broadcast": (lambda x, w, *_: x @ w.expand(2, -1, -1), PRODUCT),
    "bmm": (lambda x, w, *_: torch.bmm(x.view(3, 3, -1), mat2=x.view(3, 3, -1).mT), PRODUCT),
    "two_batches": (lambda x, w, *_: x.view(3, 1, 3, -1).matmul(w.view(2, WIDTH, -1)), PRODUCT),
    "vector_by_batch": (lambda x, w, b, *_: b @ w.view(2, WIDTH, -1), set()),
    "gelu": (lambda x, w, b, *_: functional.gelu(functional.linear(x, w, b)), ACTIVATED),
    "tanh": (lambda x, w, *_: functional.gelu(x @ w, approximate="tanh"), ACTIVATED),
    "spelled_out": (lambda x, w, b, *_: like_gpt2(torch.addmm(b, x, w).view(3, 3, -1)), ACTIVATED),
    "another_formula": (lambda x, w, *_: like_gpt2(x @ w, 0.05), PRODUCT),
    "second_reader": (with_a_second_reader, PRODUCT),
    "relu": (lambda x, w, *_: x.mm(w).relu(), ACTIVATED),
    "in_place": (lambda x, w, *_: functional.relu(x @ w, inplace=True), ACTIVATED),
    "silu": (lambda x, w, *_: functional.silu(x @ w), ACTIVATED),
    "gate": (lambda x, w, *_: functional.silu(x @ w) * x, PRODUCT),
    "checkpoint": (lambda x, w, *_: checkpoint(lambda x: x @ w, x, use_reentrant=False), PRODUCT),
    "from_the_end": (lambda x, w, b, e, s, t: x.index_add(0, t, x[s - 4] * e[:, None]), SUM),
    "like_pyg": (like_pyg, SUM),
    "heads": (with_heads, SUM),
    "later_writes": (with_later_writes, SUM),
    "modes": (partly_without_gradient, ACTIVATED | SUM),
    "residual_in_place": (with_a_residual_in_place, PRODUCT),
    "folded_rows": (with_a_write_to_folded_rows, PRODUCT),
    "reshaped_later": (with_weights_reshaped_later, set()),
    "long_table": (from_a_long_table, set()),
    "used_twice": (messages_used_twice, SUM),
    "by_column": (lambda x, w, b, e, s, t: x.index_add(0, t, x[s] * b[None]), set()),
    "alpha": (lambda x, w, b, e, s, t: x.index_add(0, t, x[s], alpha=2), set()),
    "any_places": (
        lambda x, w, b, e, s, t: x.scatter_add(0, (t[:, None] + b.argsort()) % NODES, x[s]),
        set(),
    ),
    "max": (lambda x, w, b, e, s, t: x * largest(x.detach()[s], t // 2), SUM),
    "min": (lambda x, w, b, e, s, t: x * largest(x.detach()[s] + 1, t // 2, "amin"), SUM),
    "max_with_base": (
        lambda x, w, b, e, s, t: x * largest(x[s].detach(), t // 2, base=x.detach()),
        SUM,
    ),
    "min_with_base": (
        lambda x, w, b, e, s, t: x * largest(x[s].detach(), t // 2, "amin", x.detach()),
        SUM,
    ),
    "max_with_gradient": (lambda x, w, b, e, s, t: largest(x[s], t), SUM),
    "product": (lambda x, w, b, e, s, t: x * largest(x.detach()[s], t, "prod"), set()),
    "gather": (lambda x, w, b, e, s, t: x[s] + 1, set()),
}


@pytest.mark.parametrize("name", CASES)
def test_rewrites(name, rewritten):
    function, expected = CASES[name]
    arguments, compiled = inputs(), torch.compile(function, backend="gpuops", fullgraph=True)
    kernels_of(function, arguments, compiled)
    with torch.no_grad():
        found, kernels = traced(compiled, *arguments)
        torch.testing.assert_close(found, function(*arguments))
    assert families_of(kernels) & WATCHED == expected


def attention(x, w, b, e, s, t, between=lambda edges: None, spare=0):
    """As PyG spells it."""
    edges, h = torch.stack([s, t]), x.view(-1, 4, 4)
    scores = h[:, 0].index_select(0, edges[0])
    powers = (scores - largest(scores.detach(), edges[1])[edges[1]]).exp()
    between(edges)
    places = edges[1].view(-1, 1).expand_as(powers)
    sums = powers.new_zeros(NODES + spare, 4).scatter_add_(0, places, powers)
    messages = (powers / sums[edges[1]]).unsqueeze(-1) * h[edges[0]]
    return h.index_add(0, edges[1], messages)


def reverse_targets(edges):
    edges[1] = edges[1].flip(0)


@pytest.mark.parametrize(
    ("options", "sorts", "reductions"),
    [
        ({}, 1, 3),
        ({"spare": 1}, 1, 2),
        ({"between": reverse_targets}, 2, 2),
        ({"between": lambda edges: edges.data.floor_divide_(2)}, 2, 2),
    ],
)
def test_scatters_share_the_sort_of_an_unchanged_index(options, sorts, reductions, rewritten):
    function, arguments = partial(attention, **options), inputs()
    compiled = torch.compile(function, backend="gpuops", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    calls = calls_in(rewritten)
    assert (calls["sort_index"], calls["_graph_reduce"]) == (sorts, reductions)
    if "between" not in options:
        kernels_of(function, arguments, compiled)


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_the_backward_of_an_embedding(padding, rewritten):
    def embed(x, w, b, e, s, t):
        return functional.embedding(torch.stack([s, t]), x, padding) + 1

    assert any("scatter" in name for name in kernels_of(embed, inputs()))
    with torch.no_grad():
        assert not traced(torch.compile(embed, backend="gpuops"), *inputs())[1]


def test_autocast(rewritten):
    compiled = torch.compile(network, backend="gpuops", fullgraph=True)

    def casting(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    kernels = kernels_of(casting(network), inputs(), casting(compiled), rtol=0.05, atol=0.05)
    assert kernels >= PRODUCT | SUM


def test_products_that_we_would_not_speed_up_stay(rewritten, monkeypatch):
    monkeypatch.delenv("GPUOPS_MATMUL")
    assert kernels_of(network, inputs(nodes=17)) & WATCHED == SUM


@pytest.mark.parametrize(("columns", "is_ours"), [(51, True), (64, False)])
@torch._inductor.config.patch(force_shape_pad=True)
def test_hopper_takes_misaligned_products_before_inductor_pads_them(
    columns, is_ours, sm90, rewritten, monkeypatch
):
    monkeypatch.delenv("GPUOPS_MATMUL")
    x, w = (small_integers(shape, torch.float16, 1).to(sm90) for shape in ((41, 64), (columns, 64)))

    def step(function):
        leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, result.detach().sign())

    found, kernels = traced(step, torch.compile(lambda x, w: x @ w.T, backend="gpuops"))
    assert all(map(torch.equal, found, step(lambda x, w: x @ w.T))) and bool(kernels) == is_ours
    assert found[0].is_contiguous()


@pytest.mark.parametrize(
    ("k", "dtype", "tf32", "is_ours"),
    [
        (512, torch.float32, False, True),
        (512, torch.float32, True, False),
        (512, torch.float16, False, False),
        (256, torch.float32, False, False),
    ],
)
def test_hopper_takes_batches_of_large_float32_products(
    k, dtype, tf32, is_ours, sm90, rewritten, monkeypatch
):
    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
    a, b = (small_integers(shape, dtype, 1).to(sm90) for shape in ((8, 1024, k), (8, k, 1024)))
    result, kernels = traced(torch.compile(lambda a, b: a @ b, backend="gpuops"), a, b)
    assert torch.equal(result, a @ b) and bool(kernels) == is_ours


def bags(x, w, b, e, s, t, weighs=False, **options):
    starts = torch.tensor([0, 5, 5, 20], device=x.device)
    return functional.embedding_bag(
        s, x, starts, per_sample_weights=e if weighs else None, **options
    )


def pooled(x, w, b, e, s, t):
    return x.new_zeros(3, WIDTH).index_add(0, t[:NODES].sort()[0] % 3, (x @ w).tanh())


def computed_for_each_edge(x, w, b, e, s, t):
    return torch.zeros_like(x).index_add(0, t, (x[s] - x[t]).relu() @ w)


# The calls of ours in forward and backward together, but for products.
TRAINED = {
    "weighted": (like_pyg, {"sort_index": 2, "_graph_reduce": 2, "_gather_reduce_backward": 1}),
    "heads": (with_heads, {"sort_index": 2, "_graph_reduce": 2}),
    "mean_bags": (partial(bags, padding_idx=2), {"_gather_reduce_backward": 1}),
    "weighted_bags": (partial(bags, weighs=True, mode="sum"), {"_gather_reduce_backward": 1}),
    "max_bags": (partial(bags, mode="max"), {}),
    "pooled": (pooled, {"scatter_sum": 1}),
    "computed": (computed_for_each_edge, {"scatter_sum": 1}),
}


@only("cpu", "cuda")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TRAINED)
def test_forward_and_backward_are_rewritten_alike(name, dynamic, device, rewritten):
    function, expected = TRAINED[name]
    compiled = torch.compile(function, backend="gpuops", fullgraph=True, dynamic=dynamic)
    kernels_of(function, inputs(device), compiled)
    calls = calls_in(rewritten)
    ours = {each.name: calls[each.name] for each in operators if calls[each.name]}
    assert ours | {"matmul": 0} == expected | {"matmul": 0}


@only("cpu", "cuda")
@pytest.mark.parametrize("padding", [None, 2])
def test_a_half_embeddings_gradient_needs_no_float32_table(padding, device, rewritten):
    x, *_, s, t = inputs(device)
    x = small_integers(x.shape, torch.bfloat16).to(device).requires_grad_()
    kernels_of(lambda x, ids: functional.embedding(ids, x, padding), (x, torch.stack([s, t])))
    values = (node.meta.get("val") for node in rewritten[-1].nodes)
    assert torch.float32 not in {each.dtype for each in values if torch.is_tensor(each)}
