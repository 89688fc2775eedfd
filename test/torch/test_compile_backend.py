"""torch.compile(backend="gpuops"): what it rewrites, what it leaves, and Inductor behind it."""

import itertools
import math
from collections import Counter
from functools import partial

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.processes import run_python
from support.tensors import small_integers
from torch._dynamo import lookup_backend
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torch_gpuops._compile import backend

NODES, EDGES, WIDTH = 9, 23, 16


@pytest.fixture(autouse=True)
def _new_graphs(small_calls_too):
    torch._dynamo.reset()


@pytest.fixture
def without_inductor(monkeypatch):
    """Generating code takes seconds for each graph."""
    monkeypatch.setattr(backend, "inductor", lambda *_: lookup_backend("aot_eager"))


def inputs(device="cpu", nodes=NODES, edges=EDGES):
    shapes = (nodes, WIDTH), (WIDTH, WIDTH), (WIDTH,), (edges,)
    values = [torch.randn(shape).div(4).to(device).requires_grad_() for shape in shapes]
    return *values, *torch.randint(nodes, (2, edges), device=device)


def outcome(function, arguments):
    result = function(*arguments)
    leaves = [each for each in arguments if each.requires_grad]
    return result, torch.autograd.grad(result, leaves, result.detach(), materialize_grads=True)


def kernels_of(function, arguments, compiled=None, **tolerance):
    """Checks the compiled function against the plain one."""
    compiled = compiled or torch.compile(function, backend="gpuops", fullgraph=True)
    found, kernels = traced(outcome, compiled, arguments)
    torch.testing.assert_close(found, outcome(function, arguments), **tolerance)
    return {"matmul" if name.startswith(("matmul", "sm80", "sm90")) else name for name in kernels}


def like_pyg(x, w, b, e, s, t):
    messages = e.view(-1, 1) * x.index_select(-2, s)
    places = t.view(-1, 1).expand_as(messages)
    return messages.new_zeros((x.size(0), messages.size(1))).scatter_add_(0, places, messages)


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


PRODUCT, ACTIVATED = {"matmul"}, {"matmul", "activation"}
SUM, WATCHED = {"segment_reduce"}, {"matmul", "activation", "segment_reduce", "grouped_rows"}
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
    "in_place": (lambda x, w, *_: functional.relu(x @ w, inplace=True), PRODUCT),
    "gate": (lambda x, w, *_: functional.silu(x @ w) * x, PRODUCT),
    "checkpoint": (lambda x, w, *_: checkpoint(lambda x: x @ w, x, use_reentrant=False), PRODUCT),
    "from_the_end": (lambda x, w, b, e, s, t: x.index_add(0, t, x[s - 4] * e[:, None]), SUM),
    "like_pyg": (like_pyg, SUM),
    "heads": (with_heads, SUM),
    "later_writes": (with_later_writes, SUM),
    "modes": (partly_without_gradient, PRODUCT),
    "residual_in_place": (with_a_residual_in_place, PRODUCT),
    "folded_rows": (with_a_write_to_folded_rows, PRODUCT),
    "reshaped_later": (with_weights_reshaped_later, set()),
    "long_table": (from_a_long_table, set()),
    "used_twice": (messages_used_twice, set()),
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
    "max_with_gradient": (lambda x, w, b, e, s, t: largest(x[s], t), set()),
    "product": (lambda x, w, b, e, s, t: x * largest(x.detach()[s], t, "prod"), set()),
    "gather": (lambda x, w, b, e, s, t: x[s] + 1, set()),
}


@pytest.mark.parametrize("name", CASES)
def test_rewrites(name, without_inductor):
    function, expected = CASES[name]
    assert kernels_of(function, inputs()) & WATCHED == expected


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
def test_scatters_share_the_sort_of_an_unchanged_index(options, sorts, reductions, monkeypatch):
    calls = Counter()

    def count_calls(module, _):
        calls.update(str(node.target) for node in module.graph.nodes)
        return make_boxed_func(module)

    function, arguments = partial(attention, **options), inputs()
    monkeypatch.setattr(backend, "inductor", lambda *_: aot_autograd(fw_compiler=count_calls))
    compiled = torch.compile(function, backend="gpuops", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    assert calls["gpuops.sort_index.default"] == sorts
    assert calls["gpuops._graph_reduce.default"] == reductions
    if "between" not in options:
        kernels_of(function, arguments, compiled)


def like_transformers(rows, mask):
    rows.masked_fill_(mask, 0.0)
    return rows.to(rows.dtype)


def with_an_unused_fill(rows, mask):
    rows.masked_fill(mask, 0)
    return rows


def with_a_fill_through_its_result(rows, mask):
    rows.masked_fill_(mask, 0).add_(1)
    return rows


def with_a_fill_without_gradient(rows, mask):
    with torch.no_grad():
        rows.masked_fill_(mask, 0)
    return rows


# What happens to the gathered rows, given a mask of them, and whether the product is then ours.
PREPARATIONS = {
    "plain": (lambda rows, mask: rows, True),
    "like_transformers": (like_transformers, True),
    "filled": (lambda rows, mask: torch.masked_fill(rows, mask, value=0), True),
    "chained": (lambda rows, mask: rows.masked_fill_(mask, 0), True),
    "one_mark": (lambda rows, mask: rows.masked_fill(mask[1:2], 0), True),
    "ones": (lambda rows, mask: rows.masked_fill(mask, 1), False),
    "columns": (lambda rows, mask: rows.masked_fill(mask[:WIDTH].T, 0), False),
    "twice": (lambda rows, mask: rows.masked_fill_(mask, 0).masked_fill_(mask.roll(1), 0), False),
    "rounded": (lambda rows, mask: rows.to(torch.float16).to(rows.dtype), False),
    "unused_fill": (with_an_unused_fill, False),
    "fill_and_write": (with_a_fill_through_its_result, False),
    "fill_without_gradient": (with_a_fill_without_gradient, False),
}


def experts(prepare, x, w, source):
    offsets = torch.tensor([5, EDGES], dtype=torch.int32, device=x.device)
    rows = prepare(x[source], (source % 3 == 0)[:, None])
    return functional.grouped_mm(rows, w.mT, offs=offsets)


def inputs_of_experts(device="cpu"):
    if not hasattr(functional, "grouped_mm"):
        pytest.skip("this torch has no grouped product on the CPU")
    x, w = (small_integers(shape, torch.bfloat16, 1) for shape in ((NODES, WIDTH), (2, 8, WIDTH)))
    source = torch.arange(EDGES) % (2 * NODES) - NODES
    return x.to(device).requires_grad_(), torch.nn.Parameter(w.to(device)), source.to(device)


@pytest.mark.parametrize("name", PREPARATIONS)
def test_a_grouped_product_takes_in_its_gather(name, without_inductor):
    prepare, is_ours = PREPARATIONS[name]
    kernels = kernels_of(partial(experts, prepare), inputs_of_experts(), rtol=0, atol=0)
    assert ("grouped_rows" in kernels) == is_ours


def test_a_mask_counts_as_it_was_at_the_fill(without_inductor):
    def prepare(rows, mask):
        rows.masked_fill_(mask, 0)
        mask.logical_not_()
        return rows

    function, arguments = partial(experts, prepare), inputs_of_experts()
    with torch.no_grad():
        found, kernels = traced(torch.compile(function, backend="gpuops"), *arguments)
        assert torch.equal(found, function(*arguments)) and "grouped_rows" in kernels


def test_masked_rows_are_still_checked(without_inductor):
    x, w, source = inputs_of_experts()
    compiled = torch.compile(partial(experts, like_transformers), backend="gpuops")
    with pytest.raises(IndexError, match="gpuops::gather"):
        compiled(x, w, source + NODES)


@only("cpu", "cuda")
@fresh_compiler()
def test_inductor_gives_a_transposed_weight_a_gradient_that_lies_like_it(device):
    function, arguments = partial(experts, like_transformers), inputs_of_experts(device)
    compiled = torch.compile(function, backend="gpuops", dynamic=True, fullgraph=True)
    kernels_of(function, arguments, compiled)
    (_, (_, gradient)), kernels = traced(outcome, compiled, arguments)
    assert gradient.is_contiguous() and any("grouped" in name for name in kernels)


def sum_of_weighted_rows(x, w, source):
    return torch.zeros_like(x).index_add(0, source.flip(0), x[source] * w.flatten()[:EDGES, None])


def folded_product(x, w, source):
    return x.view(3, 3, -1).transpose(0, 1) @ w[0].T


@only("cpu", "cuda")
@pytest.mark.parametrize(
    ("function", "is_inside"),
    [
        *itertools.product(
            [partial(experts, PREPARATIONS["plain"][0]), sum_of_weighted_rows], [False, True]
        ),
        (folded_product, True),
    ],
)
@fresh_compiler()
def test_a_write_to_an_input_does_not_reach_its_weights_gradient(function, is_inside, device):
    def overwrite(x, source):
        x.add_(1)
        source.zero_()

    def forward(x, w, source):
        result = function(x, w, source)
        if is_inside:
            overwrite(x, source)
        return result

    def gradient_of(forward):
        given = x.detach().clone(), w, source.abs() % NODES
        result = forward(*given)
        if not is_inside:
            overwrite(given[0], given[2])
        return torch.autograd.grad(result, w, torch.ones_like(result))

    x, w, source = inputs_of_experts(device)
    found, kernels = traced(gradient_of, torch.compile(forward, backend="gpuops", fullgraph=True))
    assert kernels
    torch.testing.assert_close(found, gradient_of(forward))


@pytest.mark.parametrize(("least", "is_ours"), [(EDGES * WIDTH, True), (EDGES * WIDTH + 1, False)])
def test_hopper_leaves_short_gathers_of_experts(
    least, is_ours, sm90, without_inductor, monkeypatch
):
    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setattr("torch_gpuops._choice._LARGE_EXPERT_LOOKUP", least)
    kernels = kernels_of(partial(experts, like_transformers), inputs_of_experts(sm90))
    assert bool(kernels) == is_ours


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_the_backward_of_an_embedding(padding, without_inductor):
    def embed(x, w, b, e, s, t):
        return functional.embedding(torch.stack([s, t]), x, padding) + 1

    assert any("scatter" in name for name in kernels_of(embed, inputs()))
    with torch.no_grad():
        assert not traced(torch.compile(embed, backend="gpuops"), *inputs())[1]


def network(x, w, b, e, s, t):
    return like_pyg(functional.gelu(functional.linear(x, w, b)), w, b, e, s, t).tanh()


def test_autocast(without_inductor):
    compiled = torch.compile(network, backend="gpuops", fullgraph=True)

    def casting(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    kernels = kernels_of(casting(network), inputs(), casting(compiled), rtol=0.05, atol=0.05)
    assert kernels >= ACTIVATED | SUM


def test_products_that_we_would_not_speed_up_stay(without_inductor, monkeypatch):
    monkeypatch.delenv("GPUOPS_MATMUL")
    assert kernels_of(network, inputs()) & WATCHED == SUM


@pytest.mark.parametrize(
    ("weight", "trains", "is_ours"),
    [((51, 64), True, True), ((51, 64), False, False), ((64, 51), True, False)],
)
def test_hopper_takes_the_odd_products_that_inductor_leaves_unpadded(
    weight, trains, is_ours, sm90, without_inductor, monkeypatch
):
    monkeypatch.delenv("GPUOPS_MATMUL")
    x, w = (small_integers(shape, torch.float16, 1).to(sm90) for shape in ((40, weight[1]), weight))
    compiled = torch.compile(lambda x, w: functional.linear(x, w), backend="gpuops")
    result, kernels = traced(compiled, x, w.requires_grad_(trains))
    assert torch.equal(result, functional.linear(x, w)) and bool(kernels) == is_ours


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
    k, dtype, tf32, is_ours, sm90, without_inductor, monkeypatch
):
    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
    a, b = (small_integers(shape, dtype, 1).to(sm90) for shape in ((8, 1024, k), (8, k, 1024)))
    result, kernels = traced(torch.compile(lambda a, b: a @ b, backend="gpuops"), a, b)
    assert torch.equal(result, a @ b) and bool(kernels) == is_ours


@only("cpu", "cuda")
@fresh_compiler()
def test_inductor_takes_any_size_with_its_options_and_other_passes(device):
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    compiled = torch.compile(network, backend="gpuops", dynamic=True, options=options)
    for sizes in ((NODES, EDGES), (12, 40)):
        assert kernels_of(network, inputs(device, *sizes), compiled) >= SUM
    assert len(seen) == 2  # forward and backward
    assert "gpuops._graph_reduce" in str(seen[0]) and "scatter" not in str(seen[0])


def test_weights_and_inner_tensors_are_not_copied(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        backend, "inductor", lambda *_: lambda module, _: graphs.append(module) or module
    )
    layer, (x, _, _, e, s, t) = torch.nn.Linear(WIDTH, WIDTH), inputs()

    def forward(x):
        h = layer(layer(x).relu_())
        return x.index_add(0, t, h[s] * e[:, None])

    torch.compile(forward, backend="gpuops", fullgraph=True)((x * 2).add_(1))
    assert "_graph_reduce" in graphs[0].code and "concat" not in graphs[0].code


def test_unknown_modes_and_options_are_refused():
    for settings in ({"mode": "fastest"}, {"options": {"fastest": True}}):
        with pytest.raises(RuntimeError, match="fastest"):
            torch.compile(network, backend="gpuops", **settings)(*inputs())


def test_each_setting_and_version_gets_its_own_cached_code(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def compile_anew(name="gpuops"):
        """Whether our kernels ran, and whether the cache had the code."""
        torch._dynamo.reset()
        counters.clear()
        x, w, *_ = inputs()
        _, kernels = traced(torch.compile(lambda x, w: x @ w, backend=name), x.detach(), w.detach())
        return bool(kernels), counters["aot_autograd"]["autograd_cache_hit"] > 0

    assert [compile_anew(), compile_anew()] == [(True, False), (True, True)]
    monkeypatch.setattr(backend, "__version__", "99.0.0")
    assert compile_anew() == (True, False)
    monkeypatch.setenv("GPUOPS_MATMUL", "auto")
    assert compile_anew() == (False, False)
    monkeypatch.setenv("GPUOPS_MATMUL", "native")
    assert compile_anew("inductor") == (False, False)


def test_a_torch_whose_graphs_differ_gets_plain_inductor(without_inductor, monkeypatch):
    monkeypatch.delattr(torch.fx.Node, "replace_all_uses_with")
    monkeypatch.setattr(backend, "inductor", lambda *_: lookup_backend("eager"))
    with pytest.warns(UserWarning, match="cannot rewrite a graph .* leaves it to Inductor"):
        torch.testing.assert_close(
            torch.compile(network, backend="gpuops")(*(arguments := inputs())), network(*arguments)
        )


@pytest.mark.parametrize("first", ["torch_gpuops", "torch._dynamo", "the entry point"])
def test_the_name_is_known_whatever_comes_first(first, tmp_path):
    imports = f"import {first}, torch_gpuops"
    if first == "the entry point":
        (tmp_path / "ours-1.dist-info").mkdir()
        (tmp_path / "ours-1.dist-info/METADATA").write_text("Name: ours")
        (tmp_path / "ours-1.dist-info/entry_points.txt").write_text(
            f"[torch_dynamo_backends]\ngpuops = {backend.__name__}:compile_graph"
        )
        imports = f"import sys; sys.path.append({str(tmp_path)!r})"
    program = f"{imports}\nimport torch\nprint(torch._dynamo.lookup_backend('gpuops').__name__)"
    assert run_python("-c", program) == "compile_graph\n"
