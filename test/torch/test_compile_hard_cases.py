"""Programs with writes, modes and odd layouts. Our backend must give what plain Inductor gives."""

import pytest
import torch
from support.compiling import calls_in, fresh_compiler
from support.devices import only
from support.kernels import traced
from support.tensors import small_integers
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

NODES, EDGES, WIDTH = 300, 4500, 32
CASES = {}


def case(rewrites=True):
    """Registers run(compiled, x, w, s, t), in which compiled(f) compiles a function."""
    return lambda run: CASES.update({run.__name__: (run, rewrites)})


def inputs(device):
    torch.manual_seed(0)
    values = (small_integers(shape, torch.float32, 2) for shape in ((NODES, WIDTH), (EDGES, 1)))
    return *(each.to(device).requires_grad_() for each in values), *torch.randint(
        NODES, (2, EDGES)
    ).to(device)


def summed(x, w, s, t):
    return torch.zeros_like(x).index_add(0, t, x[s] * w)


def largest(x, s, t):
    places = t[:, None].expand(EDGES, WIDTH)
    return torch.zeros_like(x).scatter_reduce(0, places, x[s], "amax", include_self=False)


def with_gradients(result, *leaves):
    return result, *torch.autograd.grad(result, leaves, result.detach())


@case()
def a_write_to_the_weights_before_backward(compiled, x, w, s, t):
    w = w.detach()
    result = compiled(summed)(x, w, s, t)
    w.mul_(2)
    return with_gradients(result, x)


@case()
def a_write_to_the_table_before_backward(compiled, x, w, s, t):
    x = x.detach()
    result = compiled(summed)(x, w, s, t)
    x.zero_()
    return with_gradients(result, w)


@case(rewrites=False)
def a_write_to_the_rows_of_experts(compiled, x, w, s, t):
    x, ends = x.detach().bfloat16(), torch.tensor([900, EDGES], dtype=torch.int32, device=x.device)
    weight = x[: 2 * WIDTH].reshape(2, WIDTH, WIDTH).clone().requires_grad_()
    result = compiled(lambda x, weight: torch._grouped_mm(x.clone()[s], weight, ends))(x, weight)
    x.zero_()
    return with_gradients(result, weight)


@case(rewrites=False)
def ties_in_forward_mode(compiled, x, w, s, t):
    def with_tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(largest(forward_ad.make_dual(x, x + 5), s, t))

    return tuple(compiled(with_tangent)(x.detach()))


@case()
def ties_with_a_later_detach(compiled, x, w, s, t):
    def function(x):
        result = largest(x, s, t)
        doubled = 2 * result
        result.detach_()
        return doubled

    return with_gradients(compiled(function)(x), x)


def between_two_scatters(write):
    def run(compiled, x, w, s, t):
        def function(x, t):
            first = summed(x, w, s, t)
            write(t)
            return first - summed(x, w, s, t)

        return compiled(function)(x.detach(), t), t

    return torch.no_grad()(run)


CASES["an_index_written_by_out"] = (
    between_two_scatters(lambda t: torch.floor_divide(t, 2, out=t)),
    True,
)
CASES["an_index_written_as_floats"] = (
    between_two_scatters(lambda t: t.view(torch.float64).zero_()),
    True,
)


@case()
def inference_mode_on_the_function(compiled, *arguments):
    return compiled(torch.inference_mode()(summed))(*(each.detach() for each in arguments))


@case()
def inference_mode_on_a_step(compiled, x, w, s, t):
    def function(x, w):
        with torch.inference_mode():
            sums = summed(x, w, s, t)
        return sums + x

    return compiled(function)(x.detach(), w.detach())


@case(rewrites=False)
def a_transposed_base(compiled, x, w, s, t):
    return compiled(lambda x: x.T.contiguous().T.index_add(0, t, x[s]).T.view(-1))(x)


@case(rewrites=torch.__version__ >= "2.13")  # before, Inductor copies the gradient as it sums
def permuted_ids(compiled, x, w, s, t):
    embed = compiled(lambda x: functional.embedding(s.view(9, 10, 50).permute(2, 0, 1), x))
    return with_gradients(embed(x), x)


@case()
def a_vector_with_a_row_of_biases(compiled, x, w, s, t):
    return with_gradients(compiled(lambda x: functional.linear(x[0], x[:8], x[:1, :8]))(x), x)


@case(rewrites=False)
def a_bias_of_another_dtype(compiled, x, w, s, t):
    return compiled(lambda x: functional.linear(x[0], x[:8], x[0, :8].double()))(x)


@case()
def checkpointing(compiled, x, w, s, t):
    function = compiled(lambda x, w: checkpoint(summed, x, w, s, t, use_reentrant=False).square())
    return with_gradients(function(x, w), x, w)


@only("cpu", "cuda")
@pytest.mark.parametrize("name", CASES)
@fresh_compiler()
def test_as_under_inductor(name, device):
    run, rewrites = CASES[name]

    def outcome(backend):
        torch._dynamo.reset()
        try:
            found = run(lambda function: torch.compile(function, backend=backend), *inputs(device))
        except RuntimeError as error:
            return type(error).__name__, []
        found = found if isinstance(found, tuple) else (found,)
        return [each.stride() for each in found], found

    (ours, kernels), theirs = traced(outcome, "gpuops"), outcome("inductor")
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1])
    # On a GPU, another thread runs the kernels of backward.
    assert kernels or not rewrites or device != "cpu"


LONG = 2_000_000
LOOKUPS = {
    "float32_weights": lambda table, w, s, t: w.new_zeros(NODES, WIDTH).index_add(
        0, t, table[s] * w
    ),
    "computed": lambda table, w, s, t: table.new_zeros(NODES, WIDTH).index_add(
        0, t, table.sin()[s]
    ),
    "transposed": lambda table, w, s, t: table.new_zeros(NODES, WIDTH).index_add(0, t, table[s]),
    "in_place": lambda table, w, s, t: table.index_add_(0, s, table[:NODES].sin()[t]).dim(),
}


@pytest.mark.parametrize("name", LOOKUPS)
@torch.no_grad()
def test_no_rewrite_passes_over_a_long_table(name, rewritten):
    table = torch.zeros(WIDTH, LONG, dtype=torch.bfloat16)
    table = table.T if name == "transposed" else table.view(LONG, WIDTH)
    for backend in ("inductor", "gpuops"):
        torch._dynamo.reset()
        torch.compile(LOOKUPS[name], backend=backend)(table, *inputs("cpu")[1:])

    def is_long(node):
        return getattr(node.meta.get("val"), "shape", (0,))[:1] == (LONG,)

    theirs, ours = (
        [str(node.target) for node in each.nodes if is_long(node)] for each in rewritten
    )
    assert ours == theirs
    # Our operators read a transposed table in place.
    calls = [node for node in rewritten[1].nodes if "gpuops" in str(node.target)]
    assert any(is_long(each) for node in calls for each in node.all_input_nodes) == (
        name == "transposed"
    )


@pytest.mark.parametrize("name", ["computed", "in_place"])
@torch.no_grad()
def test_a_graph_for_any_size_passes_over_no_longer_table(name, rewritten):
    compiled = torch.compile(LOOKUPS[name], backend="gpuops")
    short, long = (torch.zeros(rows, WIDTH) for rows in (NODES + 1, LONG))
    _, w, s, t = inputs("cpu")
    for each in (short, s, t):
        torch._dynamo.maybe_mark_dynamic(each, 0)
    assert traced(compiled, short, w, s, t)[1]
    assert not traced(compiled, long, w, s, t)[1]


@torch.no_grad()
def test_a_marked_range_gets_no_guard(rewritten):
    table = torch.zeros(NODES + 1, WIDTH)
    torch._dynamo.mark_dynamic(table, 0, min=NODES + 1, max=LONG)
    compiled = torch.compile(LOOKUPS["computed"], backend="gpuops")
    assert not traced(compiled, table, *inputs("cpu")[1:])[1]


@torch.no_grad()
def test_messages_that_inductor_fuses_are_not_stored(rewritten):
    def differences(x, w, s, t):
        return torch.zeros_like(x).index_add(0, t, (x[s] - x[t]).relu())

    assert not traced(torch.compile(differences, backend="gpuops"), *inputs("cpu"))[1]


@pytest.mark.parametrize("error", [RuntimeError, IndexError])
@pytest.mark.parametrize("index", [NODES, 2**32 + 1, -(2**32)])
@pytest.mark.parametrize("is_source", [True, False])
def test_a_bad_index_is_inductors_error_and_eager_pytorchs(error, index, is_source, rewritten):
    x, w, s, t = inputs("cpu")
    (s if is_source else t)[3] = index
    with pytest.raises(error, match="gpuops::"):
        torch.compile(summed, backend="gpuops")(x, w, s, t)


def test_backward_saves_no_row_for_each_edge(rewritten):
    def attend(x, w, s, t):
        edges, index = torch.stack([s, t]), t[:, None]
        scores = w.abs() + 1 + x[:, :1].abs()[edges[0]]
        shares = w / torch.zeros_like(w[:NODES]).scatter_add(0, index, scores)[t]
        return torch.zeros_like(x).scatter_add(0, index.expand(-1, WIDTH), x[edges[0]] * shares)

    x, w, s, t = inputs("cpu")
    expected, given = with_gradients(attend(x, w, s, t), x, w), x.clone()
    result = torch.compile(attend, backend="gpuops")(given, w, s, t)
    torch.testing.assert_close(with_gradients(result, x, w), expected, rtol=1e-4, atol=1e-4)
    kept = [node.meta["val"].shape for node in rewritten[1].find_nodes(op="placeholder")]
    assert (EDGES, WIDTH) not in kept and calls_in(rewritten)["concat"] == 1


def test_new_nodes_keep_the_stream_and_the_tags(rewritten):
    tags = {"custom": {"stream": 1}, "recompute": "a policy", "partitioner_tag": "a side"}

    def tag(graph):
        for node in graph.nodes:
            node.meta.update(tags)

    torch.compile(summed, backend="gpuops", options={"post_grad_custom_pre_pass": tag})(
        *inputs("cpu")
    )
    assert calls_in(rewritten)["_graph_reduce"] == 1
    calls = [node for node in rewritten[0].nodes if node.op == "call_function"]
    assert all(node.meta.items() >= tags.items() for node in calls if "gpuops" in str(node.target))


@fresh_compiler()
def test_a_scatter_on_another_stream(cuda):
    arguments, stream = [each.detach() for each in inputs(cuda)], torch.cuda.Stream()

    def function(*arguments):
        with torch.cuda.stream(stream):
            return summed(*arguments)

    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.extend(graph.nodes)}
    torch.cuda.synchronize()
    found = torch.compile(function, backend="gpuops", options=options)(*arguments)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, summed(*arguments))
    streams = {
        n.meta.get("custom", {}).get("stream")
        for n in seen
        if (n.op == "call_function" and "aten" in str(n.target)) or "gpuops" in str(n.target)
    }
    assert len(streams) == 1
