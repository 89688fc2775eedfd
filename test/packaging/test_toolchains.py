"""What setup.py builds, and says, with each torch, toolkit, card and compiler."""

import os
import runpy
import shutil
import sys

import pytest
import torch
from support.processes import ROOT, run
from torch.torch_version import TorchVersion

NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {version}, V{version}.1" ;;
  --list-gpu-arch) printf 'compute_%s\\n' {known} ;;
  --dryrun) ;;
  *) {compiling} ;;
esac
"""
KNOWN = {"12.4": "50 60 70 75 80 86 89 90", "13.0": "75 80 86 89 90 100 120"}


@pytest.fixture
def configure(tmp_path, monkeypatch, capsys):
    """Plans the main library on a described machine. Returns its CUDA targets, and what it said."""
    from torch.utils import cpp_extension

    setup = runpy.run_path(str(ROOT / "setup.py"))
    capsys.readouterr()  # torch may warn as it is first imported
    for name in ("GPUOPS_BUILD_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))

    def plan(nvcc="13.0", cuda="13.0", cards=(), hip=None, compiling="true"):
        if nvcc:
            (tmp_path / "bin").mkdir()
            script = tmp_path / "bin" / "nvcc"
            script.write_text(NVCC.format(version=nvcc, known=KNOWN[nvcc], compiling=compiling))
            script.chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
        info = {"cuda": []}
        extension = setup["main_extension"](info)
        assert any(name.endswith(".cu") for name in extension.sources) == bool(info["cuda"])
        said = capsys.readouterr().err
        assert said.count("\n") <= 1
        return info["cuda"], said

    return plan


MISSING = [
    ({"nvcc": "12.4"}, "nvcc is 12.4, but torch has CUDA 13.0; install a CUDA 13 toolkit"),
    ({"nvcc": None}, "nvcc was not found; install a CUDA 13 toolkit"),
    ({"cuda": None}, "is not a CUDA build"),
    ({"cuda": None, "hip": "7.0"}, "ROCm is not supported"),
    ({"cards": [(6, 1)]}, "sm_61 is left out: the kernels need sm_70"),
    ({"compiling": "echo 'error: unsupported GNU version'; false"}, "unsupported GNU version"),
]


@pytest.mark.parametrize(("machine", "reason"), MISSING)
def test_without_cuda_the_rest_is_built(machine, reason, configure):
    architectures, said = configure(**machine)
    assert architectures == []
    assert reason in said


@pytest.mark.parametrize(("machine", "reason"), MISSING)
def test_cuda_can_be_required(machine, reason, configure, monkeypatch):
    monkeypatch.setenv("GPUOPS_BUILD_CUDA", "1")
    with pytest.raises(SystemExit, match=reason):
        configure(**machine)


def test_cuda_can_be_left_out(configure, monkeypatch):
    monkeypatch.setenv("GPUOPS_BUILD_CUDA", "0")
    assert configure()[0] == []


@pytest.mark.parametrize(
    ("machine", "built", "note"),
    [
        ({}, ["80+PTX", "90"], ""),
        ({"nvcc": "12.4", "cuda": "12.8", "cards": [(7, 0), (8, 6)]}, ["70", "86"], ""),
        ({"cards": [(6, 1), (8, 6)]}, ["86"], "sm_61 is left out"),
        ({"cards": [(7, 0), (9, 0)]}, ["90"], "sm_70 is left out: nvcc 13.0 has dropped it"),
        ({"nvcc": "12.4", "cuda": "12.8", "cards": [(12, 0)]}, ["90+PTX"], "sm_120 gets PTX"),
    ],
)
def test_each_card_gets_what_the_toolkit_can_make(machine, built, note, configure):
    architectures, said = configure(**machine)
    assert architectures == built
    assert note in said and bool(said) == bool(note)


@pytest.mark.parametrize("version", ["2.8.0+cu128", "2.9.0a0+git1234567", "1.13.1"])
def test_an_older_torch_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with pytest.raises(SystemExit, match=r"needs torch 2\.9 or newer, but this is torch"):
        runpy.run_path(str(ROOT / "setup.py"))["configuration"]()


@pytest.mark.large
def test_clang_builds_without_openmp(tmp_path):
    clang = shutil.which("clang++-14") or shutil.which("clang++") or pytest.skip("needs clang")
    variables = os.environ | {"CXX": clang, "GPUOPS_BUILD_CUDA": "0", "PYTHONPATH": str(tmp_path)}
    places = ["--build-base", tmp_path / "build", "--build-lib", tmp_path]
    run(sys.executable, "setup.py", "build", *places, cwd=ROOT, env=variables, timeout=3600)
    chosen = "as_many_threads or (small_integers_are_exact and cpu)"
    run(sys.executable, "-m", "pytest", ROOT / "test", "-k", chosen, cwd=tmp_path, env=variables)
