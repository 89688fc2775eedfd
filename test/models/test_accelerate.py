"""accelerate and restore: what is switched, and what keeps working."""

import copy
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from support.compiling import fresh_compiler
from support.devices import only
from support.errors import assert_same_error
from support.kernels import traced
from support.processes import run_python
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import torch_gpuops as gpuops

pytestmark = pytest.mark.usefixtures("small_calls_too")
TOKENS = torch.tensor([[3, 1, 4], [1, 5, 0]])


def language_model():
    model = nn.Sequential(nn.Embedding(7, 8, 0), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 7, False))
    model[3].weight = model[0].weight
    return model


def twins(device="cpu"):
    plain = language_model().to(device)
    return gpuops.accelerate(copy.deepcopy(plain)), plain


def outcome(model, call=lambda model, tokens: model(tokens)):
    leaves = list(model.parameters())
    result = call(model, TOKENS.to(leaves[0].device))
    return [each.cpu() for each in (result, *torch.autograd.grad(result, leaves, result.detach()))]


def assert_runs_ours_and_matches(ours, plain, *call, **tolerance):
    found, kernels = traced(outcome, ours, *call)
    assert any(name.startswith(("matmul", "sm80", "sm90")) for name in kernels)
    torch.testing.assert_close(found, outcome(plain, *call), **tolerance)


def test_results_and_gradients_match(device):
    assert_runs_ours_and_matches(*twins(device))


def test_only_the_classes_of_that_model_change():
    model, other = language_model(), language_model()
    before = list(model.parameters()), list(model.state_dict()), repr(model)
    kinds, fields = [type(each) for each in model], [dict(vars(each)) for each in model]
    assert gpuops.accelerate(gpuops.accelerate(model)) is model
    assert [type(each) for each in model[:2]] == [gpuops.nn.Embedding, gpuops.nn.Linear]
    assert all(old is new for old, new in zip(before[0], model.parameters(), strict=True))
    assert (list(model.state_dict()), repr(model)) == before[1:]
    assert not traced(other, TOKENS)[1]
    assert gpuops.restore(gpuops.restore(model)) is model
    assert ([type(each) for each in model], [vars(each) for each in model]) == (kinds, fields)


def test_hooks_still_run():
    model, seen = language_model(), []
    model[1].register_forward_hook(lambda *_: seen.append("forward"))
    gpuops.accelerate(model)[1].register_full_backward_hook(lambda *_: seen.append("backward"))
    outcome(model)
    assert seen == ["forward", "backward"]


def test_copies_and_pickles_stay_switched():
    ours, plain = twins()
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert twin[3].weight is twin[0].weight
        assert_runs_ours_and_matches(twin, plain)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@only("cpu", "cuda")
def test_autocast_gives_the_same_dtypes(half, device):
    def call(model, tokens):
        with torch.autocast(device, half):
            return model(tokens)

    most = 100 * torch.finfo(half).eps
    assert_runs_ours_and_matches(*twins(device), call, rtol=most, atol=most)


def test_checkpointing():
    assert_runs_ours_and_matches(*twins(), lambda *call: checkpoint(*call, use_reentrant=False))


@only("cpu", "cuda")
@fresh_compiler()
def test_a_switched_model_compiles_whole(device):
    ours, plain = twins(device)
    assert_runs_ours_and_matches(torch.compile(ours, backend="aot_eager", fullgraph=True), plain)


def test_a_parametrisation_that_is_added_later():
    class LowRank(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = nn.Parameter(torch.linspace(0, 0.3, 16).view(8, 2))

        def forward(self, weight):
            return weight + self.factor @ self.factor.T

    models = twins()
    for model in models:
        parametrize.register_parametrization(model[1], "weight", LowRank())
    assert_runs_ours_and_matches(*models)


def test_inputs_without_a_last_size():
    plain = nn.Linear(4, 3)
    ours = gpuops.accelerate(copy.deepcopy(plain))
    nested = torch.nested.nested_tensor([torch.ones(20, 4), torch.ones(3, 4)])
    torch.testing.assert_close(ours(nested).unbind(), plain(nested).unbind(), rtol=0, atol=0)
    assert_same_error(ours, plain, torch.tensor(1.0))


def test_calls_that_we_do_not_take_are_pytorchs():
    ours = gpuops.accelerate(nn.Linear(4, 3))
    nested = torch.nested.nested_tensor([torch.ones(2, 4)], layout=torch.jagged)
    assert not traced(ours, nested)[1]
    assert ours.to(torch.complex64)(torch.ones(4, dtype=torch.complex64)).is_complex()
    for model in (twins()[0], nn.Sequential(gpuops.nn.EmbeddingBag(2, 2))):
        assert "gpuops" not in torch.fx.symbolic_trace(model).code
    assert ours.to("meta", torch.float32)(torch.ones(4, device="meta")).is_meta
    with pytest.raises(RuntimeError, match="same dtype"):
        gpuops.nn.Linear(4, 3)(torch.ones(2, 4, dtype=torch.float64))


def test_the_report(capsys):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    wrapped, quantised = nn.Linear(2, 2), nn.Linear(2, 2)
    wrapped.forward = torch.relu
    quantised.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    others = (
        nn.Embedding(2, 2, max_norm=1),
        nn.EmbeddingBag(2, 2, mode="max"),
        nn.EmbeddingBag(2, 2),
    )
    model = nn.ModuleList([language_model(), Scaled(2, 2), wrapped, quantised, *others])
    for each in (model, model[-1], nn.ReLU()):
        gpuops.accelerate(each, verbose=True)
    assert_expected_inline(
        capsys.readouterr().out,
        """\
Embedding (0.0): switched
Linear (0.1 and 1 more): switched
Scaled (1): left, because it is a subclass
Linear (2): left, because its forward has been replaced
Linear (3): left, because its weight is quantised, or is not a plain floating tensor
Embedding (4): left, because it has max_norm or scale_grad_by_freq
EmbeddingBag (5): left, because its max does not share ties
EmbeddingBag (6): switched
EmbeddingBag (the model): already switched
The model has no module that can be switched.
""",
    )
    assert [type(each) for each in model[1:4]] == [Scaled, nn.Linear, nn.Linear]


@pytest.mark.parametrize("function", [gpuops.accelerate, gpuops.restore, gpuops.explain])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"gpuops::\w+: model must be a torch.nn.Module, not dict"):
        function({})


def test_no_other_library_is_imported():
    program = """
import sys, torch, torch_gpuops
torch_gpuops.accelerate(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))(torch.ones(2))
print({"transformers", "torch_geometric", "torch._dynamo"} & set(sys.modules))
"""
    assert run_python("-c", program) == "set()\n"
