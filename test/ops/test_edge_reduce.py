"""_edge_reduce, on which switched graph layers run, against stored messages in float64."""

import pytest
import torch
from support import reference
from support.devices import only, opcheck_tests
from support.memory import allocations, saved_bytes
from support.tensors import assert_near, each_float, moved

edge_reduce = torch.ops.gpuops._edge_reduce.default
SOURCES, TARGETS = 7, 5
each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
each_weighting = pytest.mark.parametrize("heads", [None, (), (2,)], ids=str)


def stored_messages(x, source, target, weights, size, reduce):
    messages = x.double() if source is None else x.double()[source]
    if weights is not None:
        messages = messages * weights.double().view(len(source), -1, 1)
    zeros, places = (
        messages.new_zeros(size, *x.shape[1:]),
        target.view(-1, 1, 1).expand_as(messages),
    )
    return zeros.scatter_reduce(0, places, messages, reduce, include_self=False).to(x.dtype)


def arguments_of(edges, heads, reduce, dtype=torch.float64):
    """The last target has no edges."""
    x = torch.randn(SOURCES, 2, 3).to(dtype).requires_grad_()
    weights = None if heads is None else torch.randn(edges, *heads).to(dtype).requires_grad_()
    source, target = torch.randint(SOURCES, (edges,)), torch.randint(TARGETS - 1, (edges, 2))[:, 0]
    return x, source.int(), target, weights, TARGETS, reduce


@each_reduction
@each_weighting
@each_float
@pytest.mark.parametrize("edges", [1, 300])
def test_results_and_gradients(edges, heads, reduce, dtype, device):
    arguments = arguments_of(edges, heads, reduce, dtype)
    leaves = [each for each in (arguments[0], arguments[3]) if each is not None]
    result, offsets, order = edge_reduce(
        *(a.to(device) if torch.is_tensor(a) else a for a in arguments)
    )
    assert offsets.tolist() == arguments[2].bincount(minlength=TARGETS).cumsum(0).tolist()
    assert order.tolist() == arguments[2].argsort(stable=True).tolist()
    expected = stored_messages(*arguments)
    found = [
        [each, *torch.autograd.grad(each, leaves, expected)] for each in (result.cpu(), expected)
    ]
    assert_near(*found, 4)


@each_reduction
@pytest.mark.parametrize("rows", ["stored", "gathered", "weighted"])
@pytest.mark.parametrize("known", ["nothing", "one sort", "both sorts", "in order"])
@pytest.mark.parametrize("differentiable", [False, True])
def test_ties_and_known_sorts(differentiable, known, rows, reduce, device):
    """Most extremes are tied, and many of them are zero."""
    _, source, target, *_ = arguments_of(3000, None, reduce)
    target = target.sort().values if known == "in order" else target
    x = torch.randint(-1, 2, (3000 if rows == "stored" else SOURCES, 2, 3)).double()
    x[:, 0, 0].clamp_(min=0), x[:, 0, 1].clamp_(max=0)
    weights = torch.randint(1, 3, (3000,)).double().requires_grad_() if rows == "weighted" else None
    arguments = (
        x.requires_grad_(),
        None if rows == "stored" else source,
        target,
        weights,
        TARGETS,
        reduce,
    )
    sorts = [*reference.sort_index(target, TARGETS)[::-1]]
    if known == "both sorts" and rows != "stored":
        sorts += reference.sort_index(source, SOURCES)[::-1]
    sorts = sorts[: {"nothing": 0, "in order": 1}.get(known, 4)]
    there = (a.to(device) if torch.is_tensor(a) else a for a in (*arguments, *sorts))
    leaves, gradient = [x] + [weights] * (rows == "weighted"), torch.randn(TARGETS, 2, 3).double()
    found = [
        [each, *torch.autograd.grad(each, leaves, gradient, create_graph=differentiable)]
        for each in (edge_reduce(*there)[0].cpu(), stored_messages(*arguments))
    ]
    assert_near(*found, 1000)


@only("cpu", "cuda")
@each_reduction
@each_weighting
def test_derivatives_of_higher_order(heads, reduce, device):
    x, source, target, weights, *rest = moved(arguments_of(12, heads, reduce), device)

    def function(x, weights=None):
        return edge_reduce(x, source, target, weights, *rest)[0]

    leaves = [each.detach().requires_grad_() for each in (x, weights) if each is not None]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True)


@each_reduction
@pytest.mark.parametrize("edges", [0, 12])
def test_opcheck(edges, reduce, device):
    arguments = moved(arguments_of(edges, (2,), reduce), device)
    arguments = [
        a.detach().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
        for a in arguments
    ]
    results = torch.library.opcheck(edge_reduce, tuple(arguments), test_utils=opcheck_tests(device))
    assert set(results.values()) == {"SUCCESS"}


def test_a_sum_keeps_only_its_arguments():
    arguments = arguments_of(300, (), "sum")
    arguments[3].requires_grad_(False)
    assert saved_bytes(edge_reduce, *arguments) == 0


def test_double_backward_stores_no_row_for_each_edge():
    x, source, target, weights, *rest = arguments_of(300, (), "mean")
    with allocations() as made:
        loss = edge_reduce(x, source, target, weights, *rest)[0].square().sum()
        first = torch.autograd.grad(loss, [x, weights], create_graph=True)
        sum(each.square().sum() for each in first).backward()
    assert max(each.bytes for each in made) == weights.nbytes


def test_the_gradient_of_a_long_mean_is_not_counted_in_16_bits():
    x, ids = torch.ones(1, 1, dtype=torch.float16, requires_grad=True), torch.zeros(2**17).long()
    edge_reduce(x, ids, ids, None, 1, "mean")[0].mul(2**10).sum().backward()
    assert x.grad.item() == 2**10
