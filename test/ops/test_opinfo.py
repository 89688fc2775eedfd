"""PyTorch's own sample and error inputs, through our operators wherever the meaning is the same."""

import functools

import pytest
import torch
from support.devices import only
from support.kernels import traced
from support.tensors import assert_equal

import torch_gpuops as gpuops

ops = torch.ops.gpuops


class DifferentMeaning(Exception):
    pass


def require(condition):
    if not condition:
        raise DifferentMeaning


def split_with_sizes(x, sizes, dim=0):
    require(-1 not in sizes and len(sizes) > 0)  # for us, -1 is the rest
    return tuple(ops.split(x, sizes, dim))


def index_select(x, dim, index):
    require(x.dim() > 0 and index.dim() <= 1)
    return ops.gather(x, index.reshape(-1), dim)


def index_add(x, dim, index, source, alpha=1):
    require(x.dim() > 0 and index.dim() == 1)
    return x + ops.scatter_sum(source * alpha, index, x.shape[dim], dim)


REDUCTIONS = {
    "sum": "sum",
    "mean": "mean",
    "max": "max",
    "min": "min",
    "amax": "max",
    "amin": "min",
}


def index_reduce(x, dim, index, source, reduce, include_self=True):
    require(x.dim() > 0 and index.dim() == 1 and reduce in REDUCTIONS)
    # A row that no index names keeps its value, so it is an entry of its own group.
    own = torch.arange(x.shape[dim], device=x.device)
    if not include_self:
        own[index] = -1
    entries = torch.cat([source, x], dim), torch.cat([index, own])
    return gpuops.scatter_reduce(*entries, x.shape[dim], REDUCTIONS[reduce], dim, "pad")


def segment_reduce(data, reduce, lengths=None, offsets=None, axis=0, unsafe=False, initial=None):
    ends = lengths.cumsum(0) if offsets is None else offsets[1:]
    require(ends.dim() == 1 and axis == 0 and reduce in REDUCTIONS)
    result = ops.gather_reduce(data, ends, reduce=reduce)
    is_empty = ends.diff(prepend=ends.new_zeros(1)).view(-1, *[1] * (data.dim() - 1)) == 0
    # We have no initial value.
    require(reduce != "mean" or initial == 0)
    join = {"max": torch.maximum, "min": torch.minimum}.get(reduce, torch.add)
    return join(result, result.new_full((), initial)).masked_fill(is_empty, initial)


def embedding_bag(weight, ids, offsets=None, per_sample_weights=None, **options):
    require(options.get("max_norm") is None)
    # Without a gradient, the module would leave a small call to PyTorch.
    module = gpuops.nn.EmbeddingBag.from_pretrained(weight, freeze=False, **options)
    if module.mode != "max":
        bags, kernels = traced(module, ids, offsets, per_sample_weights)
        require("segment_reduce" in kernels)
        return bags.detach()
    require(ids.dim() == 2 and module.padding_idx is None)
    ends = torch.arange(1, len(ids) + 1, device=ids.device) * ids.shape[1]
    return ops.gather_reduce(weight, ends, ids.flatten(), reduce="max")


REDUCING = {
    "index_reduce": index_reduce,
    "_segment_reduce": segment_reduce,
    "nn.functional.embedding_bag": embedding_bag,
}
OURS = {
    "cat": ops.concat,
    "vstack": ops.vstack,
    "split_with_sizes": split_with_sizes,
    "index_select": index_select,
    "index_add": index_add,
    "matmul": ops.matmul,
    "addmm": lambda bias, a, b: ops.matmul(a, b, bias),
}


@functools.cache
def infos():
    # Importing PyTorch's test library would freeze the flags that other tests set.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return {name: [info for info in op_db if info.name == name] for name in OURS | REDUCING}


def to_whole_numbers(value):
    """Their sums are exact in any order."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.real.round().add(value.imag.round() * 1j) if value.is_complex() else value.round()


@only("cpu", "cuda")
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.complex64], ids=str
)
def test_samples(name, dtype, device):
    if name in ("matmul", "addmm") and not dtype.is_floating_point:
        pytest.skip("matmul takes floating-point types")
    compared = 0
    for info in infos()[name]:
        for dense in info.reference_inputs(device, dtype):
            if name in ("matmul", "addmm", "index_add"):
                dense = dense.transform(to_whole_numbers)
            if name == "addmm":
                dense.kwargs = {}  # we have no alpha or beta
            for sample in (dense, dense.noncontiguous()):
                try:
                    actual = OURS[name](sample.input, *sample.args, **sample.kwargs)
                except DifferentMeaning:
                    continue
                assert_equal(actual, info(sample.input, *sample.args, **sample.kwargs))
                compared += 1
    assert compared >= 2


@only("cpu", "cuda")
@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_samples_of_reductions(name, dtype, device):
    compared = 0
    for info in infos()[name]:
        for dense in info.reference_inputs(device, dtype):
            for sample in (dense, dense.noncontiguous()):
                try:
                    actual = REDUCING[name](sample.input, *sample.args, **sample.kwargs)
                except DifferentMeaning:
                    continue
                expected = info(sample.input, *sample.args, **sample.kwargs)
                torch.testing.assert_close(actual, expected)
                compared += 1
    assert compared >= 20


@pytest.mark.parametrize("name", ["cat", "vstack", "index_select", "index_add"])
def test_errors(name):
    faces = {"cat": gpuops.concat, "vstack": gpuops.vstack}
    refused = 0
    for error in infos()[name][0].error_inputs("cpu"):
        sample = error.sample_input
        arguments, options = (sample.input, *sample.args), sample.kwargs
        if name == "index_select":
            x, dim, index = arguments
            call = functools.partial(gpuops.gather, x, index, dim, **options)
        else:
            call = functools.partial(faces.get(name, OURS[name]), *arguments, **options)
        # torch.ops itself reports an argument of the wrong type, and as a RuntimeError.
        expected = (TypeError, RuntimeError) if error.error_type is TypeError else error.error_type
        with pytest.raises(expected):
            call()
        refused += 1
    assert refused > 0
