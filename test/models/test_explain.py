"""explain, and what accelerate says of layers that can never be ours."""

import pytest
import torch
from expecttest import assert_expected_inline
from support.switched import KINDS, make_experts
from torch import nn

import torch_gpuops as gpuops


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 256, mode=each) for each in ("sum", "max"))
        self.wide, self.narrow = nn.Linear(256, 256), nn.Linear(256, 1)

    def forward(self, ids, scale=1):
        rows = self.bags[0](ids) + self.bags[1](ids) + self.bags[1](ids)
        return self.narrow(self.wide(gpuops.vstack([rows, rows]))) * scale


def test_the_report():
    model, ids = Tower(), torch.randint(9, (4, 3))
    assert_expected_inline(
        str(gpuops.explain(model, ids)),
        """\
EmbeddingBag: 3 calls
  2 not ours, because its max does not share ties
  1 not ours, because accelerate has not switched it
Linear: 2 calls
  2 not ours, because accelerate has not switched it
Tower: 1 call
  1 on vstack""",
    )
    assert_expected_inline(
        str(gpuops.explain(gpuops.accelerate(model), ids, scale=2)),
        """\
EmbeddingBag: 3 calls
  2 not ours, because its max does not share ties
  1 on gather_reduce
Linear: 2 calls
  1 on matmul
  1 not ours, because PyTorch is as fast for this size, dtype and device
Tower: 1 call
  1 on vstack""",
    )
    assert str(gpuops.explain(nn.ReLU(), ids)) == "No module ran that we have anything for."


@pytest.mark.parametrize("name", KINDS)
def test_it_names_the_operator_that_ran(name, small_calls_too):
    kind = KINDS[name]
    model = kind.twins()[0]
    lines = str(gpuops.explain(torch.compile(model), *kind.inputs())).splitlines()
    outcome = lines[lines.index(f"{type(model.layer).__name__}: 1 call") + 1]
    assert (kind.operator or "not ours, because its gradient is sparse") in outcome


def test_hooks_on_a_compiled_model_run():
    compiled = torch.compile(gpuops.accelerate(torch.nn.Linear(2, 2)))
    compiled.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    assert "This call was eager" in str(gpuops.explain(compiled, torch.ones(2).double()))


def test_it_says_when_aten_multiplied(small_calls_too, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    model = make_experts("mixtral", "MixtralExperts", "gpuops")
    pytest.importorskip("torch_gpuops.transformers")
    assert "moe (which handed it to ATen)" in str(gpuops.explain(model, *KINDS["mixtral"].inputs()))


def test_it_leaves_nothing_behind_after_an_error():
    model = gpuops.accelerate(Tower())
    with pytest.raises(RuntimeError):
        gpuops.explain(model, torch.full((2, 2), 9))
    assert not torch.nn.modules.module._global_forward_hooks
    assert not gpuops._switch.steps.listeners


def test_layers_without_an_adapter_are_named(capsys):
    experts = make_experts("llama4", "Llama4TextExperts", config="llama4_text")
    gpuops.accelerate(nn.ModuleList([experts]), verbose=True)
    assert (
        "Llama4TextExperts (0): left, because we have no adapter for it" in capsys.readouterr().out
    )
    assert "1 not ours, because we have no adapter" in str(
        gpuops.explain(experts, torch.randn(8, 16))
    )


def test_a_layer_that_can_never_be_ours_is_not_called_switched(capsys, monkeypatch):
    pyg = pytest.importorskip("torch_geometric.nn")
    monkeypatch.delenv("GPUOPS_MATMUL")
    frozen = nn.Embedding(2, 2).requires_grad_(False)
    layers = nn.Linear(256, 256).double(), frozen, pyg.GCNConv(8, 2), pyg.GCNConv(8, 8)
    gpuops.accelerate(nn.ModuleList(layers), verbose=True)
    assert_expected_inline(
        capsys.readouterr().out,
        """\
Linear (0 and 2 more): no call is ours as the module is now, because PyTorch is as fast for this size, dtype and device
Embedding (1): no call is ours as the module is now, because only its backward would be faster
GCNConv (2): no call is ours as the module is now, because PyTorch is as fast for this size, dtype and device
GCNConv (3): switched
""",
    )
