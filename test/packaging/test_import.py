"""What importing the package costs and does, and `python -m torch_gpuops`."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import python_environment, run_python

import torch_gpuops
from torch_gpuops._core import deferred
from torch_gpuops._ops.copy import VSTACK

IMPORT_US_FIRST = """
import json, sys, time
import torch
sys.dont_write_bytecode, sys.pycache_prefix = False, sys.argv[1]
before, start = set(sys.modules), time.thread_time()
import torch_gpuops
seconds, added = time.thread_time() - start, set(sys.modules) - before
from torch.utils.flop_counter import flop_registry
print(json.dumps([seconds, sorted(added), torch.ops.gpuops.matmul in flop_registry]))
"""


def test_importing_is_quick_and_leaves_heavy_parts_for_later(tmp_path):
    run_python("-c", IMPORT_US_FIRST, str(tmp_path))  # writes the bytecode, as installing does
    seconds, modules, counts_flops = json.loads(run_python("-c", IMPORT_US_FIRST, str(tmp_path)))
    assert seconds < 0.1
    packages = {name.partition(".")[0] for name in modules}
    assert packages - sys.stdlib_module_names <= {"torch_gpuops", "torch_musa"}
    assert counts_flops


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A folder in which to write the modules `theirs` and `ours`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "theirs.py").write_text("joined = []")
    yield tmp_path
    for name in ("theirs", "ours"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("theirs_first", [False, True])
def test_an_integration_joins_once_in_either_order(modules, theirs_first):
    (modules / "ours.py").write_text("import theirs; theirs.joined.append(1)")
    if theirs_first:
        __import__("theirs")
    deferred.import_after("theirs", "ours")
    deferred.import_after("theirs", "ours")
    assert ("ours" in sys.modules) == theirs_first
    assert __import__("theirs").joined == [1]


def test_a_broken_integration_does_not_break_the_import_of_pytorchs_part(modules):
    (modules / "ours.py").write_text("from theirs import moved_away")
    deferred.import_after("theirs", "ours")
    with pytest.warns(UserWarning, match="cannot register with theirs.*moved_away"):
        assert __import__("theirs").joined == []


def test_a_build_for_another_torch_says_how_to_rebuild(tmp_path):
    copy = shutil.copytree(Path(torch_gpuops.__file__).parent, tmp_path / "torch_gpuops")
    (copy / "_C.so").write_text("never loaded")
    info = json.loads((copy / "_build_info.json").read_text())
    (copy / "_build_info.json").write_text(json.dumps({**info, "torch": "2.10.0+cpu"}))
    command = [sys.executable, "-c", "import torch_gpuops"]
    done = subprocess.run(
        command, cwd=tmp_path, env=python_environment(), capture_output=True, text=True
    )
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError: torch_gpuops was built against torch 2.10.0+cpu")
    assert torch.__version__ in error and "pip install --force-reinstall" in error


def report(capsys):
    with pytest.raises(SystemExit) as leaving:
        runpy.run_module("torch_gpuops", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    return leaving.value.code, {line[:14].strip(): line[14:] for line in lines}


def test_the_report_checks_each_device(device, capsys):
    status, facts = report(capsys)
    assert status == 0, facts
    assert facts["torch"].startswith(torch.__version__)
    assert facts[f"{device} kernels"].startswith("built")
    kernels = facts["cpu" if device == "cpu" else f"{device}:0"].split("self-check passed with")[1]
    assert {"copy_runs", "combine"} <= set(kernels.split())


def test_the_report_fails_on_a_wrong_result(capsys, monkeypatch):
    def vstack(tensors):
        return torch.vstack(tensors) + 1

    monkeypatch.setattr(VSTACK, "decompose", vstack)
    status, facts = report(capsys)
    assert status == 1
    assert "FAILED: vstack gave a wrong torch.float32 result" in facts["cpu"]
