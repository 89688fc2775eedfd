"""torch.compile(backend="gpuops"): its name, its options, its cache, and Inductor behind it."""

import pytest
import torch
from support.backend import EDGES, NODES, SUM, WIDTH, inputs, kernels_of, like_pyg, network
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.processes import run_python
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from torch_gpuops._compile import backend

pytestmark = pytest.mark.usefixtures("new_graphs")


@only("cpu", "cuda")
@fresh_compiler()
def test_inductor_takes_any_size_with_its_options_and_other_passes(device):
    seen = []
    options = {"post_grad_custom_pre_pass": seen.append}
    compiled = torch.compile(network, backend="gpuops", dynamic=True, options=options)
    for sizes in ((NODES, EDGES), (12, 40)):
        assert kernels_of(network, inputs(device, *sizes), compiled) >= SUM
    assert len(seen) == 2  # forward and backward


@only("cpu", "cuda")
@pytest.mark.parametrize(
    ("dynamic", "loops_each", "expected"), [(False, 1, SUM), (True, 1, SUM), (False, 0, set())]
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@fresh_compiler()
def test_a_size_that_depends_on_data_counts_as_its_least(
    device, dynamic, loops_each, expected, monkeypatch
):
    def with_new_loops(x, w, b, e, s, t):
        """As GCNConv has them."""
        loops = torch.arange(x.shape[0] * loops_each, device=x.device)
        s, t = torch.cat([torch.stack([s, t])[:, s != t], loops.expand(2, -1)], 1)
        return like_pyg(x, w, b, 1 / (t + 1), s, t)

    monkeypatch.setattr("torch_gpuops._switch.choice._LARGE_LOOKUP", NODES * WIDTH)
    compiled = torch.compile(with_new_loops, backend="gpuops", fullgraph=True, dynamic=dynamic)
    x, w, b, e, s, t = inputs(device)
    for targets in (t, s):
        assert kernels_of(with_new_loops, (x, w, b, e, s, targets), compiled) & SUM == expected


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

    class Theirs(CustomGraphPass):
        def __init__(self, identity):
            self.identity = identity

        def __call__(self, graph):
            seen.append(self.identity)

        def uuid(self):
            return self.identity

    seen = []
    for identity, is_cached in (
        ("a", False),
        ("a", True),
        ("b", False),
        (None, False),
        (None, False),
    ):
        with config.patch(post_grad_custom_pre_pass=Theirs(identity)):
            assert compile_anew() == (True, is_cached)
    assert seen == ["a", "b", None, None]


@pytest.mark.parametrize("broken", ["POST_GRAD_HOOK", "nodes_before_writes"])
def test_a_torch_whose_hooks_differ_gets_plain_inductor(broken, rewritten, monkeypatch):
    monkeypatch.setattr(backend.inductor, broken, "moved_away")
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
