"""The samples that no input makes exact, with float64 as the judge."""

import pytest
import torch
from support import reference
from support.compiling import fresh_compiler
from support.devices import opcheck_tests
from support.samples import SMOOTH_SAMPLES, over_values
from support.tensors import FLOATS, assert_near
from torch import func

import torch_gpuops as gpuops

each_smooth = pytest.mark.parametrize("sample", SMOOTH_SAMPLES, ids=str)
each_multiplier = pytest.mark.parametrize("multiplier", ["native", "auto", "torch"])


@each_smooth
@each_multiplier
def test_values_and_gradients(sample, device, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    for dtype in FLOATS:
        values, bind = over_values(sample.arguments(dtype, device))
        plain, bind_plain = over_values(sample.arguments(dtype))
        result = bind(sample.ours)(*values)
        assert_near(result.cpu(), bind_plain(sample.reference)(*plain), 2)
        gradient = torch.randn(result.shape, dtype=dtype)
        found = torch.autograd.grad(result, values, gradient.to(device))
        expected = reference.gradients(bind_plain(sample.reference), gradient, *plain)
        assert_near([each.cpu() for each in found], expected, 4)


@each_smooth
def test_gradcheck_and_gradgradcheck(sample, device):
    values, bind = over_values(sample.arguments(torch.float64, device))
    function = bind(sample.ours)
    assert torch.autograd.gradcheck(function, values, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values, check_fwd_over_rev=True, fast_mode=True)


@each_smooth
def test_transforms_equal_the_reference(sample):
    values, bind = over_values(sample.arguments(torch.float64))

    def transformed(op):
        def loss(*inputs):
            return bind(op)(*inputs).square().sum()

        batch = torch.stack([values[0], -values[0]])
        dims = (0, *[None] * (len(values) - 1))
        return [
            torch.vmap(bind(op), dims)(batch, *values[1:]),
            torch.vmap(func.grad(loss, min(1, len(values) - 1)), dims)(batch, *values[1:]),
            func.hessian(loss)(*values),
        ]

    assert_near(transformed(sample.ours), transformed(sample.reference), 100)


@each_smooth
def test_opcheck(sample, device):
    values, bind = over_values(sample.arguments(device=device))
    arguments = bind(lambda *arguments: arguments)(*values)
    torch.library.opcheck(sample.ours, arguments, test_utils=opcheck_tests(device))


@each_smooth
def test_a_compiled_graph_decomposes_whole(sample):
    values, bind = over_values(sample.arguments(torch.float64))

    def backend(graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        def check(graph, _):
            assert "gpuops" not in graph.code
            return graph

        table = gpuops.decomposition_table()
        return aot_autograd(fw_compiler=check, decompositions=table)(graph, inputs)

    op, arguments = sample.ours, bind(lambda *arguments: arguments)(*values)
    with fresh_compiler():
        result = torch.compile(lambda *a: op(*a), backend=backend, fullgraph=True)(*arguments)
        found = torch.autograd.grad(result, values, torch.ones_like(result))
    assert_near(result, sample.reference(*arguments), 100)
    expected = reference.gradients(bind(sample.reference), torch.ones_like(result), *values)
    assert_near(found, expected, 100)
