"""Every outcome of a test in the emulated card's process reaches the first process."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from .installation import ROOT, why_unavailable

TESTS = """
import os, pytest, torch
from musa import test_emulator as faults

def test_passes(musa):
    assert torch.accelerator.current_accelerator().type == "musa"

def test_is_left_alone():
    assert not hasattr(torch, "musa")

def test_fails(musa):
    assert torch.ones(1, device=musa).item() == 2

def test_skips(musa):
    pytest.skip("for a reason")

def test_leaves_a_failed_device(musa):
    torch.ops.gpuops.gather(torch.ones(1, device=musa), torch.tensor([1], device=musa))

def test_gets_a_healthy_device(musa):
    torch.musa.synchronize()

def test_hangs(emulator):
    emulator.runtime.emulator_set_patience(1)
    faults.start("spin", 0)

def test_crashes(musa):
    os.abort()

def test_passes_after_a_crash(musa):
    assert torch.ones(1, device=musa).item() == 1
"""


@pytest.mark.skipif(
    bool(importlib.util.find_spec("torch_musa") or why_unavailable()), reason="nothing is delegated"
)
def test_outcomes_are_passed_on(tmp_path):
    (tmp_path / "test_outcomes.py").write_text(TESTS)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "test"), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-v", "-rs"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert dict(re.findall(r"::test_(\w+) ([A-Z]{6,})", done.stdout)) == {
        "passes": "PASSED",
        "is_left_alone": "PASSED",
        "fails": "FAILED",
        "skips": "SKIPPED",
        "leaves_a_failed_device": "FAILED",
        "gets_a_healthy_device": "PASSED",
        "hangs": "FAILED",
        "crashes": "FAILED",
        "passes_after_a_crash": "PASSED",
    }, done.stdout + done.stderr
    for detail in ("assert 1.0 == 2", "for a reason", "trapped", "did not finish", "status -6"):
        assert detail in done.stdout
