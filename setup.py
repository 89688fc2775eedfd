"""Builds the main library (operators, CPU, CUDA), its entry from Python, and the MUSA library."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
sys.path.append(str(ROOT))  # for build_support
OLDEST_TORCH = "2.9"
MAIN_LIBRARY = "_C"
ENTRY_LIBRARY = "_C_entry"
MUSA_LIBRARY = "_C_musa"

# Never -march=native: csrc/cpu/simd picks the instruction set at run time. Kernels reinterpret
# memory as words, hence no strict aliasing.
CXX_FLAGS = [
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
    "-fopenmp-simd",
]
NVCC_FLAGS = ["-O3", "-Xcompiler=-fvisibility=hidden,-fno-strict-aliasing"]
# wgmma exists only in sm_90a code, which runs on no other chip.
SM90_FLAGS = ["-gencode=arch=compute_90a,code=sm_90a"]
CUDA_FOLDERS = ("cuda", "sm80", "sm90")

# Parsing torch's headers is most of what these files cost, so each group compiles as one. A file
# joins the first group whose patterns match its path and its text.
MERGED_SOURCES = {
    "derivatives": (r"csrc/ops/.+", r"(record|autocast|decomposed|activation_derivatives)\.h"),
    "operators": (r"csrc/ops/.+", ""),
    "backends": (r"csrc/(cpu/backend|gpu/.+|vendor/cuda/.+)\.cpp", ""),
}


def find_torch() -> bool:
    """Makes the user's torch importable, which pip's isolated build hides."""
    script = "import json, site, sys; print(json.dumps([*sys.path, site.getusersitepackages()]))"
    if importlib.util.find_spec("torch") is None:
        outside = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
        sys.path += json.loads(outside.splitlines()[-1])
    return importlib.util.find_spec("torch") is not None


def sources(*patterns: str, without: tuple[str, ...] = ()) -> list[str]:
    """The files that match, but for those in a folder with one of the names in `without`."""
    found = (path for pattern in patterns for path in (ROOT / "csrc").glob(pattern))
    paths = (path.relative_to(ROOT) for path in found)
    return sorted(str(path) for path in paths if set(path.parts).isdisjoint(without))


def write_wrapper(path: Path, files: list[str]) -> str:
    """A source that only includes others. It keeps its date unless its text changes."""
    text = "".join(f'#include "{file.removeprefix("csrc/")}"\n' for file in files)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


def merge_sources(files: list[str], folder: Path) -> list[str]:
    merged = []
    for name, (path, text) in MERGED_SOURCES.items():
        members = [
            f for f in files if re.match(path, f) and re.search(text, (ROOT / f).read_text())
        ]
        files = [file for file in files if file not in members]
        merged.append(write_wrapper(folder / f"{name}.cpp", members))
    return merged + files


def portable_kernels_for_mcc(folder: Path) -> list[str]:
    """mcc compiles only files named .mu."""
    return [
        write_wrapper(folder / Path(file).relative_to("csrc").with_suffix(".mu"), [file])
        for file in sources("kernels/**/*.cu", without=CUDA_FOLDERS)
    ]


def note(info: dict[str, Any], part: str, line: str) -> None:
    """pip hides a build's output, so `python -m torch_gpuops` repeats it."""
    info.setdefault("notes", {}).setdefault(part, []).append(line)
    print(f"gpuops: {line}", file=sys.stderr)


def main_extension(info: dict[str, Any]) -> Extension:
    from torch.utils import cpp_extension

    from build_support import cuda

    name = f"torch_gpuops.{MAIN_LIBRARY}"
    common = sources("plan/**/*.cpp", "ops/**/*.cpp", "cpu/**/*.cpp")
    flags = {"cxx": list(CXX_FLAGS)}
    options: dict[str, Any] = {
        "include_dirs": [str(ROOT / "csrc")],
        "depends": sources("**/*.h", "**/*.cuh", "**/*.cu"),
        "extra_compile_args": flags,
        # The MUSA library finds this one by its name.
        "extra_link_args": [f"-Wl,-soname,{MAIN_LIBRARY}.so"],
        "py_limited_api": True,  # no Python in the library, so it loads under any version
    }
    try:
        build = cuda.plan_build(cpp_extension.CUDA_HOME)
    except cuda.Unavailable as reason:
        note(info, "cuda", f"building without the CUDA kernels, because {reason}")
        return cpp_extension.CppExtension(name, common, **options)

    for line in build.notes:
        note(info, "cuda", line)
    cpp_extension.CUDA_HOME = build.home
    info["cuda"], info["sm90"] = build.architectures, build.includes_sm90
    flags["cxx"] += ["-DGPUOPS_CUDA", f"-DGPUOPS_SM90={int(build.includes_sm90)}"]
    flags["nvcc"] = NVCC_FLAGS + build.gencode_flags()
    own = sources("vendor/cuda/*.c*", "kernels/**/*.cu", without=("sm90",))
    own += sources("gpu/**/*.cpp", without=() if build.includes_sm90 else ("sm90",))
    return cpp_extension.CUDAExtension(name, common + own, **options)


def entry_extension() -> Extension | None:
    from torch.utils.cpp_extension import CppExtension

    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not has_headers or sysconfig.get_config_var("Py_GIL_DISABLED"):
        reason = "this Python is free-threaded" if has_headers else "Python.h is not installed"
        print(f"gpuops: building without the short entry, because {reason}", file=sys.stderr)
        return None
    return CppExtension(
        f"torch_gpuops.{ENTRY_LIBRARY}",
        sources("python/*.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": list(CXX_FLAGS)},
        libraries=["torch_python"],
        py_limited_api=True,
    )


def musa_home() -> Path:
    named = os.environ.get("MUSA_HOME") or os.environ.get("MUSA_PATH")
    mcc = shutil.which("mcc")
    return Path(named) if named else Path(mcc).parents[1] if mcc else Path("/usr/local/musa")


def musa_extension(info: dict[str, Any]) -> Extension | None:
    if importlib.util.find_spec("torch_musa") is None:
        return None
    home = musa_home()
    if not (home / "bin" / "mcc").exists():
        reason = "mcc was not found; install the MUSA SDK, and name it in MUSA_HOME"
        note(info, "musa", f"building without the MUSA kernels, because {reason}")
        return None
    from torch_musa.utils.musa_extension import MUSAExtension

    # MUSAExtension reads this itself, and takes the visible cards if it is unset.
    info["musa"] = (os.environ.get("TORCH_MUSA_ARCH_LIST") or "visible cards").split(";")
    generated = Path(os.path.relpath(ROOT / "build" / "musa"))
    host = sources("gpu/**/*.cpp", "vendor/musa/*.cpp", without=CUDA_FOLDERS)
    return MUSAExtension(
        f"torch_gpuops.{MUSA_LIBRARY}",
        [
            *sources("plan/**/*.cpp"),
            write_wrapper(generated / "backend.cpp", host),
            *portable_kernels_for_mcc(generated),
        ],
        include_dirs=[str(ROOT / "csrc")],
        depends=sources("**/*.h", "**/*.cuh", "**/*.cu"),
        # mcc optimises nothing unless told to.
        extra_compile_args={
            "cxx": list(CXX_FLAGS),
            "mcc": ["-O2", "-fvisibility=hidden", "-fno-strict-aliasing"],
        },
        libraries=["musart"],
        library_dirs=[str(home / lib) for lib in ("lib", "lib64") if (home / lib).is_dir()],
        extra_link_args=[f"-l:{MAIN_LIBRARY}.so", "-Wl,-rpath,$ORIGIN"],
    )


def build_command(base: Any, info: dict[str, Any]) -> Any:
    class Build(base):
        def get_ext_filename(self, name: str) -> str:
            return os.path.join(*name.split(".")) + ".so"

        def finalize_options(self) -> None:
            super().finalize_options()
            self.force = True  # ninja knows better than timestamps what is out of date

        def build_extension(self, extension: Extension) -> None:
            folder = Path(self.get_ext_fullpath(extension.name)).parent
            if extension.name.endswith(MUSA_LIBRARY):
                extension.library_dirs.append(str(folder))
            if not extension.name.endswith(MAIN_LIBRARY):
                return super().build_extension(extension)
            extension.sources = merge_sources(extension.sources, Path(self.build_temp).parent)
            if info.get("sm90"):
                extension.extra_objects += self.compiler.compile(
                    sources("kernels/**/sm90/*.cu"),
                    output_dir=os.path.join(self.build_temp, "sm90"),
                    include_dirs=[str(ROOT / "csrc")],
                    extra_postargs={"cxx": [], "nvcc": NVCC_FLAGS + SM90_FLAGS},
                )
            super().build_extension(extension)

        def run(self) -> None:
            super().run()
            in_place = self.inplace or getattr(self, "editable_mode", False)
            folder = (ROOT if in_place else Path(self.build_lib)) / "torch_gpuops"
            (folder / "_build_info.json").write_text(json.dumps(info))

    return Build


def configuration() -> dict[str, Any]:
    if not find_torch():
        # pip installs it, and runs this file again.
        return {"setup_requires": [f"torch>={OLDEST_TORCH}"]}
    import torch

    # Stopping here also keeps pip from putting a newer torch in its place.
    if torch.__version__ < OLDEST_TORCH:
        raise SystemExit(
            f"gpuops: needs torch {OLDEST_TORCH} or newer, but this is torch {torch.__version__}"
        )
    info: dict[str, Any] = {"torch": torch.__version__, "cuda": [], "musa": [], "notes": {}}
    main, entry, musa = main_extension(info), entry_extension(), musa_extension(info)
    if musa:
        from torch_musa.utils.musa_extension import BuildExtension
    else:
        from torch.utils.cpp_extension import BuildExtension
    return {
        "ext_modules": [each for each in (main, entry, musa) if each],
        "cmdclass": {"build_ext": build_command(BuildExtension, info)},
        # Objects built against one torch must never be linked into a build for another.
        "options": {"build": {"build_base": f"build/torch-{torch.__version__}"}},
    }


if __name__ == "__main__":
    setup(**configuration())
