"""Autocast: products behave as torch.matmul does, and the other operators as torch.cat does."""

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.samples import MULTIPLYING_OPS, OPS, each_sample, over_values
from support.tensors import as_list, assert_equal, name_of, small_integers
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gpuops as gpuops

each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=name_of)


@each_half
@each_sample(*MULTIPLYING_OPS)
def test_products_run_in_the_chosen_dtype(sample, device, half):
    values, bind = over_values(sample.arguments(device=device))
    with torch.autocast(device, half):
        result = bind(sample.ours)(*values)
    spared = 3 if sample.op == "moe" else None  # expert_weights
    expected = bind(sample.ours)(*(v if i == spared else v.to(half) for i, v in enumerate(values)))
    assert result.dtype == (torch.float32 if sample.op == "linear_cross_entropy" else half)
    assert_equal(result.cpu(), expected.cpu())
    gradients, wanted = (torch.autograd.grad(each.sum(), values) for each in (result, expected))
    assert_equal([each.cpu() for each in gradients], [each.cpu() for each in wanted])


@each_sample(*(op for op in OPS if op not in MULTIPLYING_OPS))
def test_other_operators_keep_their_dtype(sample, device):
    with torch.autocast(device, torch.bfloat16):
        results = as_list(sample.ours(*sample.arguments(device=device, fill=small_integers)))
    expected = as_list(sample.reference(*sample.arguments(fill=small_integers)))
    assert_equal([result.cpu() for result in results], expected)


@each_half
@pytest.mark.parametrize("multiplier", ["native", "torch"])
def test_dtypes_are_those_of_pytorch(device, half, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    single = small_integers((3, 3), torch.float32).to(device)
    low, double = single.to(half), single.double()
    with torch.autocast(device, half):
        ours = [gpuops.matmul(single, low, single), gpuops.matmul(double, double)]
        joined = [gpuops.concat([low, single]), gpuops.vstack([low, low])]
        out = gpuops.matmul(single, single, out=torch.empty_like(single))
        with torch.autocast(device, enabled=False):
            disabled = gpuops.matmul(single, single)
    single, low, double = single.cpu(), low.cpu(), double.cpu()
    with torch.autocast("cpu", half):
        assert_equal(ours, [torch.addmm(single, single, low), double @ double])
        assert_equal(joined, [torch.cat([low, single]), torch.vstack([low, low])])
        assert_equal(out, torch.mm(single, single, out=torch.empty_like(single)))
    assert_equal(disabled, single @ single)


def test_autocast_of_another_device_changes_nothing(gpu):
    x = torch.ones(2, 2)
    with torch.autocast(gpu, torch.float16):
        assert gpuops.matmul(x, x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert gpuops.matmul(x.to(gpu), x.to(gpu)).dtype == torch.float32


def test_a_weight_is_cast_once_in_a_region():
    casts = []

    class CastRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op is torch.ops.aten._to_copy.default:
                casts.append(arguments[0])
            return op(*arguments, **(options or {}))

    x, weight = torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), CastRecorder():
        gpuops.matmul(gpuops.matmul(x, weight), weight)
    assert len(casts) == 1


@only("cpu", "cuda")
@each_half
@fresh_compiler()
def test_compiled_code_and_vmap_cast_as_eager_code_does(device, half):
    def layers(x, weights, offsets):
        with torch.autocast(device, half):
            return gpuops.grouped_matmul(gpuops.matmul(x, weights[0]), weights, offsets)

    x, weights = (small_integers(s, torch.float32).to(device) for s in ((2, 5, 3), (2, 3, 3)))
    offsets = torch.tensor([2, 5], device=device)
    expected = torch.stack([layers(each, weights, offsets) for each in x])
    assert expected.dtype == half
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(x[0], weights, offsets), expected[0])
    assert_equal(torch.vmap(layers, (0, None, None))(x, weights, offsets), expected)
