"""setup.py's MUSA extension, and the kernels as mcc's nearest relative reads them.

The emulated card's own library is built by setup.py too, so every other test also checks that.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .compiling import run
from .installation import ROOT, STAND_INS

KERNEL_FILES = sorted(
    path
    for path in ROOT.glob("csrc/kernels/**/*.cu")
    if path.parent.name not in ("cuda", "sm80", "sm90")
)


def musa_extension():
    """The extension, or None, and what setup.py records of it."""
    info = {"musa": []}
    return runpy.run_path(str(ROOT / "setup.py"))["musa_extension"](info), info["musa"]


@pytest.fixture
def sdk(emulator, tmp_path, monkeypatch):
    """An SDK that nothing points to yet."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "mcc").touch(0o755)
    monkeypatch.delenv("MUSA_HOME")
    monkeypatch.delenv("MUSA_PATH", raising=False)
    return tmp_path


def included_by(suffix):
    files = [Path(name).resolve() for name in musa_extension()[0].sources if name.endswith(suffix)]
    wrappers = [file for file in files if file.is_relative_to(ROOT / "build" / "musa")]
    lines = [line for file in wrappers for line in file.read_text().split()]
    return [ROOT / "csrc" / line.strip('"') for line in lines if line != "#include"]


def test_each_portable_kernel_is_compiled_from_its_one_source(emulator):
    assert sorted(included_by(".mu")) == KERNEL_FILES


def test_nothing_of_cuda_is_compiled(emulator):
    names = [*musa_extension()[0].sources, *map(str, included_by(".cpp"))]
    assert any(name.endswith("vendor/musa/vendor.cpp") for name in names)
    assert not [name for name in names if {"cuda", "sm80", "sm90"} & set(name.split("/"))]


def test_mcc_optimises_for_each_listed_architecture(emulator, monkeypatch):
    from torch_musa.utils.musa_extension import compile_command

    monkeypatch.setenv("TORCH_MUSA_ARCH_LIST", "22;31")
    extension, recorded = musa_extension()
    command = compile_command("any.mu", extension.extra_compile_args)
    assert recorded == ["22", "31"]
    assert {"-O2", "-std=c++17"} < set(command)
    assert command[-2:] == ["--offload-arch=mp_22", "--offload-arch=mp_31"]


def test_a_build_for_the_visible_cards_is_recorded(emulator, monkeypatch):
    monkeypatch.delenv("TORCH_MUSA_ARCH_LIST")
    assert musa_extension()[1] == ["visible cards"]
    monkeypatch.setenv("TORCH_MUSA_ARCH_LIST", "")
    assert musa_extension()[1] == ["visible cards"]


@pytest.mark.parametrize("libraries", ["lib", "lib64"])
@pytest.mark.parametrize("variable", ["MUSA_HOME", "MUSA_PATH", "PATH"])
def test_the_sdk_is_found_and_its_runtime_linked(sdk, variable, libraries, monkeypatch):
    (sdk / libraries).mkdir()
    monkeypatch.setenv(variable, str(sdk / "bin" if variable == "PATH" else sdk))
    extension, _ = musa_extension()
    assert "musart" in extension.libraries
    assert str(sdk / libraries) in extension.library_dirs


def test_without_mcc_the_build_goes_on_and_says_why(sdk, monkeypatch, capsys):
    monkeypatch.setenv("MUSA_HOME", str(sdk / "elsewhere"))
    assert musa_extension() == (None, [])
    assert "without the MUSA kernels, because" in capsys.readouterr().err


def test_without_torch_musa_the_build_goes_on_quietly(emulator, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_musa", None)
    assert musa_extension() == (None, [])
    assert capsys.readouterr().err == ""


def test_pip_builds_and_installs_both_libraries(emulator, tmp_path, request):
    if not request.config.getoption("--long"):
        pytest.skip("builds the whole package; run with --long")
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("build_support", "csrc", "torch_gpuops"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    install = ["install", "--no-build-isolation", "--no-deps", "--target", site, source]
    run([sys.executable, "-m", "pip", *install], env=os.environ | {"CUDA_HOME": "/nowhere"})
    program = """
import sys
del sys.meta_path[0]  # the finder of the package that the other tests use
import torch, torch_gpuops
print(torch_gpuops.__path__[0], torch_gpuops.concat([torch.arange(2).to("musa")] * 2).tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert output == f"{site / 'torch_gpuops'} [0, 1, 0, 1]\n"


def clang_errors(source):
    """Checks the host's pass and the device's. mcc is a fork of clang 14."""
    clang = shutil.which("clang++-14") or shutil.which("clang++") or pytest.skip("needs clang")
    command = [clang, "-x", "cuda", "-nocudainc", "-nocudalib", "-fsyntax-only", "-std=c++17"]
    command += ["-Wall", "-Werror", "-Wno-unknown-cuda-version", "-D__MUSACC__=", "-D__MUSA__=1"]
    command += [f"-I{STAND_INS}/sdk/include", "-include", "musa_runtime.h", f"-I{ROOT}/csrc"]
    done = subprocess.run([*command, source], capture_output=True, text=True)
    return done.stderr if done.returncode else None


@pytest.mark.parametrize("source", KERNEL_FILES, ids=lambda file: file.stem)
def test_clang_accepts_the_kernels(source):
    errors = clang_errors(source)
    assert errors is None, errors


def test_clang_refuses_a_host_call_in_a_kernel(tmp_path):
    source = tmp_path / "wrong.mu"
    source.write_text("int on_host();\n__global__ void kernel(int* x) { *x = on_host(); }\n")
    assert "call to __host__ function from __global__ function" in clang_errors(source)
