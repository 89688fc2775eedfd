import gc
import os
from collections import Counter

import pytest
import torch
from musa import plugin as musa_plugin
from support import devices
from support.compiling import fresh_compiler, interpreted_inductor
from support.errors import Transcript
from support.kernels import cap_features
from support.tensors import manual_seed

import torch_gpuops  # noqa: F401

# On a GPU, transformers would download kernels for its norms.
os.environ["USE_HUB_KERNELS"] = "NO"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the large cases and long searches")
    parser.addoption("--portable", action="store_true", help="allow only the portable kernels")
    parser.addoption("--sm80", action="store_true", help="multiply as cards other than Hopper do")


def pytest_configure(config):
    musa_plugin.register(config)


def pytest_generate_tests(metafunc):
    """Runs a test that takes `device` on every backend, and one that takes `gpu` on every GPU."""
    for name, kinds in (("device", devices.ALL), ("gpu", devices.GPUS)):
        if name in metafunc.fixturenames and not _sets_parameter(metafunc, name):
            metafunc.parametrize(name, kinds, indirect=True)
    if "any_multiplier" in metafunc.fixturenames and _sets_parameter(metafunc, "sample"):
        metafunc.parametrize("any_multiplier", ["native", "auto"], indirect=True)


def _sets_parameter(metafunc, name):
    return any(mark.args[0] == name for mark in metafunc.definition.iter_markers("parametrize"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("--long"):
        pytest.skip("needs many gigabytes or minutes; run with --long")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} {reason}")


@pytest.fixture
def device(request):
    return devices.require(request.param)


@pytest.fixture
def refused(device):
    return Transcript(["meta", device])


@pytest.fixture
def gpu(request):
    return devices.require(request.param)


@pytest.fixture
def cuda():
    return devices.require("cuda")


@pytest.fixture
def musa():
    return devices.require("musa")


@pytest.fixture
def emulator(musa):
    return pytest.importorskip("torch_musa.emulator", reason="needs the emulated card")


@pytest.fixture
def cuda_twins(cuda, request):
    if request.config.getoption("--portable"):
        pytest.skip("needs the kernels that only CUDA has")
    return cuda


def _cap_of(config):
    return next((name for name in ("portable", "sm80") if config.getoption(name)), "best")


@pytest.fixture
def sm80(cuda_twins, _our_own_kernels):
    """An H100 runs these tests too, with the kernels that other cards get."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a card of 8.0 or later")
    cap_features("sm80")
    return cuda_twins


@pytest.fixture
def sm90(cuda, request):
    if not devices.has_sm90_kernels() or _cap_of(request.config) != "best":
        pytest.skip("needs the Hopper kernels")
    return cuda


@pytest.fixture(params=["sm80", "sm90"])
def family(request):
    """Runs a test on each family of tensor-core kernels."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _our_own_kernels(request, monkeypatch):
    """Left on auto, many products would test ATen."""
    monkeypatch.setenv("GPUOPS_MATMUL", "native")
    cap_features(_cap_of(request.config))
    manual_seed(0)


@pytest.fixture
def small_calls_too(monkeypatch):
    """Modules and the compiler's backend leave small calls to PyTorch."""
    for name in (
        "LARGE_LOOKUP",
        "LARGE_GPU_BAGS",
        "LARGE_GPU_MESSAGES",
        "LARGE_CPU_SCATTER",
        "LARGE_GPU_SCATTER",
        "LARGE_PRODUCT",
        "MIN_CPU_SUM_WIDTH",
        "MIN_CPU_WEIGHT",
        "MIN_MESSAGE_WIDTH",
        "MIN_SPARSE_WIDTH",
    ):
        monkeypatch.setattr(f"torch_gpuops._switch.choice._{name}", 1)


@pytest.fixture
def new_graphs(small_calls_too):
    torch._dynamo.reset()


@pytest.fixture
def rewritten():
    """The graphs that Inductor's passes have left. They run without its code generation."""
    with fresh_compiler(), interpreted_inductor() as graphs:
        yield graphs


@pytest.fixture
def any_multiplier(_our_own_kernels, request, monkeypatch):
    """Runs a test of the shared samples under the shipped default too."""
    monkeypatch.setenv("GPUOPS_MATMUL", getattr(request, "param", "native"))


def pytest_collection_modifyitems(items):
    def is_repeat(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        changes = "multiplier" not in given and getattr(given.get("sample"), "multiplies", False)
        return given.get("any_multiplier") == "auto" and not changes

    items[:] = [item for item in items if not is_repeat(item)]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch and every test again
