"""Builds a folder that holds what the owner of a card would have installed.

sdk/    mcc, headers and libmusart.so
site/   torch_musa, and the torch_gpuops under test with _C_musa.so added by the real setup.py
"""

import fcntl
import functools
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

import torch

from .compiling import compile_stale, digest, run

ROOT = Path(__file__).resolve().parents[2]
STAND_INS = Path(__file__).resolve().parent / "stand_ins"
FOLDER = Path(
    os.environ.get("GPUOPS_EMULATOR_FOLDER")
    or ROOT / "build" / f"emulator-torch-{torch.__version__}"
).resolve()
SDK, SITE = FOLDER / "sdk", FOLDER / "site"
_TORCH = Path(torch.__file__).parent

# The main library is the one under test, and is not built again.
_BUILD_MUSA_LIBRARY = """
import setup
configuration = setup.configuration()
configuration["ext_modules"] = configuration["ext_modules"][-1:]
setup.setup(**configuration)
"""


def why_unavailable():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "needs a MUSA card, or x86-64 Linux to emulate one"
    return None if shutil.which("c++") else "needs a MUSA card, or a C++ compiler to emulate one"


@functools.cache
def environment():
    """The variables under which Python finds the card. Builds whatever is out of date."""
    paths = [SITE, ROOT / "test", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "MUSA_HOME": str(SDK),
        "TORCH_MUSA_ARCH_LIST": "21;22;31",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        package = Path(importlib.util.find_spec("torch_gpuops").origin).parent
        stamp, wanted = FOLDER / "stamp", _fingerprint(package)
        if not (stamp.exists() and stamp.read_text() == wanted):
            stamp.unlink(missing_ok=True)
            _install_sdk()
            _install_torch_musa()
            _install_package(package, variables)
            stamp.write_text(wanted)
    return variables


def _fingerprint(package):
    files = [*ROOT.glob("csrc/**/*"), *STAND_INS.rglob("*"), ROOT / "setup.py", Path(__file__)]
    sources = digest(sorted(file for file in files if "__pycache__" not in file.parts))
    return repr([sources, _package_files(package), sys.executable, os.environ.get("CXX")])


def _package_files(package):
    made_here = ("__pycache__", "_C_musa.so", "_build_info.json")
    return sorted(path for path in package.iterdir() if path.name not in made_here)


def _replace(copy, original):
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("__pycache__"))


def _build_library(library, sources, flags, link_flags=()):
    """Like a vendor's binaries, these owe nothing to the user's CXX."""
    command = ["c++", "-std=c++20", "-fPIC", "-fvisibility=hidden", f"-I{SDK}/include", *flags]
    objects = compile_stale(dict.fromkeys(sources, command), FOLDER / "objects" / library.stem)
    library.parent.mkdir()
    link = ["c++", "-shared", *objects, f"-Wl,-soname,{library.name}", *link_flags, "-o", library]
    run(link)


def _install_sdk():
    _replace(SDK, STAND_INS / "sdk")
    mcc = SDK / "bin" / "mcc"
    mcc.write_text("#!/usr/bin/env python3\n" + mcc.with_suffix(".py").read_text())
    mcc.chmod(0o755)
    # Fibers switch stacks behind the back of a hardware shadow stack.
    flags = ["-O2", "-fcf-protection=none"]
    _build_library(SDK / "lib" / "libmusart.so", sorted(SDK.glob("src/*.cpp")), flags)


def _install_torch_musa():
    package = SITE / "torch_musa"
    _replace(package, STAND_INS / "torch_musa")
    headers = package / "share" / "generated_cuda_compatible" / "include"
    headers.parent.mkdir(parents=True)
    headers.symlink_to(_TORCH / "include")
    _build_library(
        package / "lib" / "libmusa_python.so",
        sorted(package.glob("csrc/*.cpp")),
        ["-O0", "-isystem", _TORCH / "include"],
        [f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", f"-L{SDK}/lib", "-lmusart"],
    )
    metadata = SITE / "torch_musa-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_musa\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nmusa = torch_musa:_autoload\n")


def _install_package(package, variables):
    copy = SITE / "torch_gpuops"
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for path in _package_files(package):
        (copy / path.name).symlink_to(path)
    shutil.copy(STAND_INS / "sitecustomize.py", SITE)
    places = ["--build-lib", SITE, "--build-temp", FOLDER / "objects" / "torch_gpuops"]
    command = [sys.executable, "-c", _BUILD_MUSA_LIBRARY, "--quiet", "build_ext", *places]
    run(command, cwd=ROOT, env=variables)
