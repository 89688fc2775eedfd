"""torch.func and the other batched derivatives, against plain PyTorch."""

import itertools

import pytest
import torch
from support import reference
from support.compiling import fresh_compiler
from support.devices import only
from support.models import EveryOperator, model_inputs
from support.samples import DIFFERENTIABLE_OPS, SEGMENT_OPS, each_sample, ints, over_values
from support.tensors import as_list, assert_equal, assert_near, moved, small_integers
from torch import func
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import torch_gpuops as gpuops

BATCH = 3


@pytest.fixture(autouse=True)
def _no_fallback_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def on_cpu(values):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, values)


def variants(tensor, is_offsets, keeps_last):
    """A batch of valid arguments that differ."""
    if tensor.is_floating_point():
        return [small_integers(tensor.shape, tensor.dtype) for _ in range(BATCH)]
    if is_offsets:
        is_kept = (tensor == tensor[-1:]) & keeps_last
        return [torch.where(is_kept, tensor, tensor // (i + 1)) for i in range(BATCH)]
    return [tensor.flatten().roll(i).view(tensor.shape) for i in range(BATCH)]


@each_sample()
def test_vmap_over_any_arguments(sample, device):
    flat, structure = tree_flatten(sample.arguments(fill=small_integers))
    places = [i for i, value in enumerate(flat) if isinstance(value, torch.Tensor)]
    offsets_at = 1 if sample.op in SEGMENT_OPS else 2 if "grouped" in sample.op else None
    if has_tables := sample.op == "embedding_bags":
        offsets_at = len(sample.arguments()[0])
    batches = {i: variants(flat[i], i == offsets_at, has_tables) for i in places}

    def call(op, fixed, replaced):
        values = [replaced.get(i, value) for i, value in enumerate(fixed)]
        return as_list(op(*tree_unflatten(values, structure)))

    there = moved(flat, device)
    subsets = (itertools.combinations(places, count + 1) for count in range(len(places)))
    for turn, chosen in enumerate(itertools.chain(*subsets)):
        singles = [
            call(sample.reference, flat, {i: batches[i][b] for i in chosen}) for b in range(BATCH)
        ]
        dims = {i: (turn + i) % (flat[i].dim() + 1) for i in chosen}
        stacked = {i: torch.stack(batches[i], dims[i]).to(device) for i in chosen}
        results = torch.vmap(lambda each: call(sample.ours, there, each), (dims,))(stacked)
        # With another bias, classes may tie.
        compare = assert_near if sample.op == "linear_cross_entropy" else assert_equal
        compare(on_cpu(results), [torch.stack(each) for each in zip(*singles, strict=True)])


def derivatives(op, arguments):
    values, bind = over_values(arguments)
    values = tuple(value.detach().clone() for value in values)
    everything = tuple(range(len(values)))

    def function(*inputs):
        return torch.cat([each.flatten() for each in as_list(bind(op)(*inputs))])

    def loss(*inputs):
        return function(*inputs).square().sum()

    result, pull_back = func.vjp(function, *values)
    found = [
        pull_back(result),
        func.jvp(function, values, values),
        func.grad(loss, everything)(*values),
    ]
    if result.numel() and all(value.numel() for value in values):  # as for ATen's operators
        found += [
            func.jacrev(function, everything)(*values),
            func.jacfwd(function, everything)(*values),
            func.hessian(loss, everything)(*values),
        ]
    return on_cpu(found)


@each_sample(*DIFFERENTIABLE_OPS)
def test_every_transform_equals_the_reference(sample, device):
    ours = derivatives(sample.ours, sample.arguments(torch.float64, device, small_integers))
    torch._C._functorch._set_vmap_fallback_enabled(True)
    assert_equal(
        ours, derivatives(sample.reference, sample.arguments(torch.float64, fill=small_integers))
    )


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobians_of_autograd(strategy):
    x, index, offsets = model_inputs(5)
    ours, plain = EveryOperator(), EveryOperator(reference)
    jacobian = torch.autograd.functional.jacobian
    assert_equal(
        jacobian(lambda x: ours(x, index, offsets), x, vectorize=True, strategy=strategy),
        jacobian(lambda x: plain(x, index, offsets), x),
    )


def batch_of_inputs():
    samples = [model_inputs(6) for _ in range(BATCH)]
    return [(x, index, offsets // (i + 1)) for i, (x, index, offsets) in enumerate(samples)]


def stacked(samples):
    return [torch.stack(each) for each in zip(*samples, strict=True)]


def assert_per_sample_gradients(device, wrap):
    model, plain = EveryOperator().to(device), EveryOperator(reference)

    def loss(parameters, *inputs):
        return func.functional_call(model, parameters, inputs).square().sum()

    samples = batch_of_inputs()
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    per_sample = wrap(torch.vmap(func.grad(loss), (None, 0, 0, 0)))
    found = per_sample(parameters, *moved(stacked(samples), device))
    expected = [torch.autograd.grad(plain(*s).square().sum(), plain.parameters()) for s in samples]
    assert_equal(on_cpu(list(found.values())), stacked(expected))


def test_per_sample_gradients(device):
    assert_per_sample_gradients(device, lambda function: function)


@only("cpu", "cuda")
@fresh_compiler()
def test_compiled_per_sample_gradients(device):
    assert_per_sample_gradients(device, torch.compile(backend="aot_eager", fullgraph=True))


def test_nested_vmap_with_backward(device):
    model, plain = EveryOperator().to(device), EveryOperator(reference)
    samples = batch_of_inputs()
    x, index, offsets = moved(stacked(samples), device)
    result = torch.vmap(torch.vmap(model, (None, 0, 0)), (0, None, None))(x, index, offsets)
    expected = torch.stack([torch.stack([plain(a[0], *b[1:]) for b in samples]) for a in samples])
    gradients = torch.autograd.grad(result.sum(), model.parameters())
    assert_equal(on_cpu(result), expected)
    assert_equal(on_cpu(gradients), torch.autograd.grad(expected.sum(), plain.parameters()))


def test_spare_rows_stay_zero_beside_infinite_values(device):
    x, weight = torch.full((2, 3, 1), torch.inf), torch.full((2, 1, 1, 1), torch.inf)
    result = torch.vmap(gpuops.grouped_matmul)(*moved([x, weight, ints([[1], [2]])], device))
    assert result.flatten().tolist() == [torch.inf, 0, 0, torch.inf, torch.inf, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gpuops.split(x, [1, 2], -3),
        lambda x: gpuops.concat([x, x], -3),
        lambda x: gpuops.concat([x[0, 0]]),
        lambda x: gpuops.gather(x, [0], 2),
        lambda x: gpuops.scatter_sum(x, [0, 1, 2], 3, -3),
        lambda x: gpuops.matmul(x[0, 0], x),
        lambda x: gpuops.matmul(x[0], x, x),
        lambda x: gpuops.grouped_matmul(x, x[None], ints([3]), mode="clip"),
    ],
)
def test_a_call_that_is_wrong_for_one_sample_is_wrong_for_the_batch(function):
    batch = torch.ones(3, 3, 3)
    with pytest.raises((IndexError, RuntimeError), match="gpuops::") as single:
        function(batch[0])
    with pytest.raises(single.type) as mapped:
        torch.vmap(function)(batch)
    assert str(mapped.value) == str(single.value)


@pytest.mark.parametrize("bad", [[-1, 3], [2, 1], [1, 4], [1, 2**63 - 1]])
def test_bad_offsets_in_one_sample_are_noticed(bad):
    x, weight = torch.ones(3, 3, 2), torch.ones(2, 2, 2)
    for offsets, dim in ((ints([[0, 0], bad, [3, 3]]), 0), (ints(bad), None)):
        with pytest.raises(IndexError, match="offsets must rise"):
            torch.vmap(gpuops.grouped_matmul, (0, None, dim))(x, weight, offsets)


def test_vmap_refuses_out():
    with pytest.raises(RuntimeError, match=r"gpuops::_concat_out"):
        torch.vmap(lambda x, out: gpuops.concat([x], out=out))(torch.ones(2, 2), torch.ones(2, 2))
