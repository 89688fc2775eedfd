"""torch_gpuops.nn against the classes that it stands in for."""

import copy
import functools
import pickle

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.errors import assert_same_error
from support.kernels import traced
from support.samples import ints
from support.tensors import assert_equal, moved, small_integers
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.nn.utils import parametrize

import torch_gpuops as gpuops

ROWS, WIDTH = 9, 4
IDS = ints([[2, 8, 2, 0], [5, 5, 1, 8], [2, 2, 2, 2]])
FLAT, STARTS = IDS.flatten(), ints([0, 4, 4, 6, 8])
on_pytorchs_devices = only("cpu", "cuda")


def pair(name, device="cpu", **options):
    """Our module on the device, and PyTorch's on the CPU with the same state."""
    ours, theirs = (getattr(each, name)(ROWS, WIDTH, **options) for each in (gpuops.nn, torch.nn))
    theirs.weight.data = small_integers(theirs.weight.shape, torch.float32)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs


def outcome(module, arguments):
    arguments = [
        each.detach().requires_grad_() if each is not None and each.is_floating_point() else each
        for each in moved(arguments, module.weight.device.type)
    ]
    leaves = [
        module.weight,
        *(each for each in arguments if each is not None and each.requires_grad),
    ]
    result = module(*arguments)
    found = [result, *torch.autograd.grad(result, leaves, result.detach() + 1)]
    return [each.cpu() for each in found]


def assert_alike(ours, theirs, *arguments):
    found, kernels = traced(outcome, ours, arguments)
    expected = outcome(theirs, arguments)
    assert [each.layout for each in found] == [each.layout for each in expected]
    torch.testing.assert_close(*([each.to_dense() for each in side] for side in (found, expected)))
    assert not found[1].is_sparse or found[1]._nnz() <= arguments[0].numel()
    return kernels


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_embedding(padding_idx, device):
    modules = pair("Embedding", device, padding_idx=padding_idx)
    for ids in (IDS, IDS.T.int(), IDS[0, :1]):
        assert assert_alike(*modules, ids)


@on_pytorchs_devices
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("has_last", [False, True])
def test_embedding_bag(mode, padding_idx, has_last, device):
    modules = pair("EmbeddingBag", device, mode=mode, padding_idx=padding_idx)
    starts = torch.cat([STARTS, ints([len(FLAT)] * has_last)])
    for ids, offsets in ((IDS, None), (IDS.T, None), (FLAT, starts), (FLAT.int(), starts.int())):
        for each in modules:
            each.include_last_offset = has_last and offsets is not None
        assert "segment_reduce" in assert_alike(*modules, ids, offsets)
        if mode == "sum":
            assert_alike(*modules, ids, offsets, small_integers(ids.shape, torch.float32))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Embedding", {"max_norm": 1.0}),
        ("Embedding", {"scale_grad_by_freq": True}),
        ("Embedding", {"sparse": True}),
        ("EmbeddingBag", {"sparse": True}),
        ("EmbeddingBag", {"mode": "max"}),
        ("EmbeddingBag", {"max_norm": 1.0}),
    ],
    ids=str,
)
def test_other_options_go_to_the_parent(name, options):
    assert not assert_alike(*pair(name, **options), IDS)


@on_pytorchs_devices
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("trains", [False, True])
def test_ids_past_the_last_offset(mode, trains, device, small_calls_too):
    """What PyTorch makes of them depends on the device."""
    ours, theirs = pair("EmbeddingBag", device, mode=mode, include_last_offset=True)
    arguments = moved((FLAT[:8], ints([0, 3, 5])), device)
    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(ours(*arguments), theirs.to(device)(*arguments))


def test_cuda_takes_the_first_offset_to_be_0(cuda):
    ours, theirs = pair("EmbeddingBag", cuda)
    arguments = moved((FLAT, ints([2, 5])), cuda)
    torch.testing.assert_close(ours(*arguments), theirs.to(cuda)(*arguments))


@pytest.mark.parametrize("name", ["Linear", "Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("patched", ["forward", "function"])
def test_a_patch_runs(name, patched, monkeypatch, small_calls_too):
    function = {"Linear": "linear", "Embedding": "embedding", "EmbeddingBag": "embedding_bag"}[name]
    place = (getattr(torch.nn, name), "forward") if patched == "forward" else (functional, function)
    own = getattr(*place)
    monkeypatch.setattr(*place, functools.wraps(own)(lambda *a, **k: 2 * own(*a, **k)))
    assert not assert_alike(*pair(name), torch.randn(3, ROWS) if name == "Linear" else IDS)


@pytest.mark.parametrize("name", ["Linear", "Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_parametrisation_runs_once(name, trains):
    ours, calls = getattr(gpuops.nn, name)(ROWS, WIDTH), []
    parametrize.register_parametrization(ours, "weight", torch.nn.Identity())
    ours.parametrizations.weight[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.set_grad_enabled(trains):
        ours(torch.randn(3, ROWS) if name == "Linear" else IDS)
    assert calls == [1]


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("bad", [-1, ROWS])
def test_bad_ids_fail(name, padding_idx, bad):
    assert_same_error(*pair(name, padding_idx=padding_idx), ints([[0, bad]]))


@pytest.mark.parametrize(
    "arguments",
    [(FLAT,), (IDS, STARTS), (FLAT, STARTS + 1), (FLAT, STARTS, FLAT[1:].float()), (IDS.float(),)],
)
def test_what_the_parent_refuses_is_refused(arguments):
    assert_same_error(*pair("EmbeddingBag", mode="sum"), *arguments)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@torch.no_grad()
def test_without_a_gradient_only_large_bags_are_ours(name):
    ours, theirs = pair(name)
    for ids, is_ours in ((IDS, False), (IDS.repeat(3000, 1), name == "EmbeddingBag")):
        result, kernels = traced(ours, ids)
        assert bool(kernels) == is_ours
        assert_equal(result, theirs(ids))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4)], ids=str)
def test_linear(has_bias, shape, device, small_calls_too):
    ours, theirs = (each.Linear(4, 5, has_bias) for each in (gpuops.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    kernels = assert_alike(ours.to(device), theirs, torch.randn(shape))
    assert kernels or 0 in shape


@pytest.mark.parametrize(
    ("rows", "trains", "is_ours"), [(4, False, True), (4, True, False), (64, False, False)]
)
def test_linear_leaves_most_float32_calls_on_a_cpu_to_pytorch(rows, trains, is_ours, monkeypatch):
    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setattr("torch_gpuops._switch.choice._IS_X86", True)
    with torch.set_grad_enabled(trains):
        assert bool(traced(gpuops.nn.Linear(256, 256), torch.randn(rows, 256))[1]) == is_ours


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("shape", "trains", "casts", "is_ours"),
    [
        ((256,), False, False, True),
        ((2, 4, 256), False, False, True),
        ((9, 256), False, False, False),
        ((1, 256), True, False, False),
        ((1, 256), False, True, False),
    ],
)
def test_linear_decodes_on_hopper(has_bias, shape, trains, casts, is_ours, sm90):
    ours = gpuops.nn.Linear(256, 24, has_bias, sm90, torch.float16)
    for parameter in ours.parameters():
        parameter.data = small_integers(parameter.shape, torch.float16, 1).to(sm90)
    x = small_integers(shape, torch.float16, 1).to(sm90)
    with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.bfloat16, casts):
        result, kernels = traced(ours, x)
        assert_equal(result, torch.nn.Linear.forward(ours, x))
    assert bool(kernels) == is_ours


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_pickles_and_copies(name):
    ours, _ = pair(name)
    assert b"torch_gpuops.nn" in pickle.dumps(ours)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin) is type(ours)
        assert_equal(twin(IDS), ours(IDS))


@on_pytorchs_devices
@pytest.mark.parametrize(
    ("name", "arguments"), [("Embedding", [IDS]), ("EmbeddingBag", [FLAT, STARTS])], ids=["", "bag"]
)
@fresh_compiler()
def test_modules_compile_whole(name, arguments, device):
    ours, theirs = pair(name, device, padding_idx=2)
    assert_alike(torch.compile(ours, backend="aot_eager", fullgraph=True), theirs, *arguments)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_modules_export_as_their_parents(name):
    ours, theirs = pair(name)
    program = torch.export.export(ours, (IDS,))
    assert "gpuops" not in str(program.graph)
    assert_equal(program.module()(IDS), theirs(IDS))


@pytest.mark.parametrize("name", ["Linear", "EmbeddingBag"])
@fresh_compiler()
def test_our_thresholds_add_no_guards(name, monkeypatch):
    monkeypatch.delenv("GPUOPS_MATMUL")
    ours, counter = getattr(gpuops.nn, name)(256, 256).requires_grad_(False), CompileCounter()
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    for length in (4, 40, 4000):
        x = torch.randn(length, 256) if name == "Linear" else torch.randint(256, (length, 3))
        torch.testing.assert_close(compiled(x), getattr(torch.nn, name).forward(ours, x))
    assert counter.frame_count == 1
