"""torch_musa's builder of extensions, by the rules of its releases 2.7 and 2.11.

Where the real one would build something broken, or fail obscurely, this one raises.
"""

import os
import shlex
import shutil
from pathlib import Path

import setuptools
import torch
from musa.compiling import compile_stale
from setuptools.command.build_ext import build_ext

_PACKAGE = Path(__file__).parents[1]
_TORCH = Path(torch.__file__).parent
_ARCHITECTURES = ("10", "21", "22", "31", "32")
# No torch_musa exists for a torch that refuses C++17. One would have to follow torch.
_HOST_STANDARD = "-std=c++20" if torch.__version__ >= (2, 14) else "-std=c++17"


def _musa_home():
    named = os.environ.get("MUSA_HOME") or os.environ.get("MUSA_PATH")
    mcc = shutil.which("mcc")
    return Path(named) if named else Path(mcc).parents[1] if mcc else Path("/usr/local/musa")


def architecture_flags():
    listed = os.environ.get("TORCH_MUSA_ARCH_LIST") or "21"  # the emulated card
    for entry in listed.split(";"):
        if entry not in _ARCHITECTURES:
            raise ValueError(f"unknown MUSA architecture {entry!r}")
    return [f"--offload-arch=mp_{entry}" for entry in listed.split(";")]


def MUSAExtension(name, sources, **options):
    for source in map(Path, sources):
        if source.suffix not in (".cpp", ".mu"):
            raise ValueError(f"{source} is neither .cpp nor .mu")
    if len({Path(source).with_suffix("") for source in sources}) < len(sources):
        raise ValueError("two sources would share one object file")
    flags = options.get("extra_compile_args")
    if not isinstance(flags, dict) or not set(flags) <= {"cxx", "mcc", "mcc_dlink"}:
        raise TypeError("extra_compile_args must be a dict with the keys cxx and mcc")
    if any(Path(each).is_relative_to(_TORCH) for each in options.get("include_dirs", [])):
        raise ValueError("torch's own headers would hide torch_musa's copy of them")
    if options.get("py_limited_api"):
        raise ValueError("torch_musa's headers need all of Python's API")

    home, headers = _musa_home(), _PACKAGE / "share" / "generated_cuda_compatible" / "include"
    added = {
        "include_dirs": [_PACKAGE.parent, headers, home / "include"],
        "library_dirs": [_TORCH / "lib", _PACKAGE / "lib"]
        + [home / "lib"] * (not (home / "lib64").exists()),
        "runtime_library_dirs": [_TORCH / "lib", _PACKAGE / "lib"],
        "libraries": ["c10", "torch", "torch_cpu", "torch_python", "musa_python"],
        # A symbol that only loading would find missing.
        "extra_link_args": ["-Wl,--no-undefined"],
    }
    for key, values in added.items():
        options[key] = [*options.get(key, []), *map(str, values)]
    return setuptools.Extension(name, sources, language="c++", **options)


def _with_standard(flags, standard):
    """Changes the caller's list, as the real builder does."""
    if not any(flag.startswith("-std=") for flag in flags):
        flags.append(standard)
    return flags


def compile_command(source, flags):
    if Path(source).suffix == ".mu":
        mcc = _with_standard(flags.get("mcc", []), "-std=c++17")
        return [str(_musa_home() / "bin" / "mcc"), "-fPIC", *mcc, *architecture_flags()]
    cxx = _with_standard(flags.get("cxx", []), _HOST_STANDARD)
    return [*shlex.split(os.environ.get("CXX", "c++")), "-fPIC", *cxx]


class BuildExtension(build_ext):
    def build_extensions(self):
        self.compiler.compile = self._compile
        super().build_extensions()

    def _compile(self, sources, output_dir, macros, include_dirs, extra_postargs, **_):
        shared = [f"-I{folder}" for folder in include_dirs]
        shared += [f"-D{name}={value or 1}" for name, value in macros]
        commands = {source: compile_command(source, extra_postargs) for source in sources}
        return compile_stale({key: each + shared for key, each in commands.items()}, output_dir)
