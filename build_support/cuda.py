"""Decides whether the CUDA kernels are built, with which toolkit, and for which architectures."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

# __grid_constant__ and large kernel arguments start with Volta.
OLDEST_ARCHITECTURE = 70
DEFAULT_ARCHITECTURES = "8.0+PTX;9.0"
# The names that torch.utils.cpp_extension accepts in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHITECTURES = {
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
}


class Unavailable(Exception):
    """Why the CUDA kernels cannot be built, and how to get them."""


@dataclass
class CudaBuild:
    home: str
    # Spellings such as "90", "90a" and "80+PTX".
    architectures: list[str]
    # A line for each architecture that was asked for, and is left out or gets only PTX.
    notes: list[str]

    @property
    def includes_sm90(self) -> bool:
        return any(number_of(each) == 90 for each in self.architectures)

    def gencode_flags(self) -> list[str]:
        flags = set()
        for architecture in self.architectures:
            name = architecture.removesuffix("+PTX")
            flags.add(f"-gencode=arch=compute_{name},code=sm_{name}")
            if name != architecture:
                flags.add(f"-gencode=arch=compute_{name},code=compute_{name}")
        return sorted(flags)


def number_of(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))


def wanted_architectures(listed: str | None, visible: list[tuple[int, int]]) -> list[str]:
    """From the user's list, or else the visible GPUs."""
    if not listed or listed == "native":
        listed = ";".join(f"{major}.{minor}" for major, minor in visible) or DEFAULT_ARCHITECTURES
    for name, numbers in NAMED_ARCHITECTURES.items():
        listed = listed.replace(name, numbers)
    architectures = set()
    for entry in filter(None, re.split(r"[;,\s]+", listed)):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d[af]?)(\+PTX)*", entry)
        if match is None:
            raise SystemExit(f"gpuops: TORCH_CUDA_ARCH_LIST needs entries like 9.0, not {entry!r}")
        architectures.add("".join(match.groups("")))
    return sorted(architectures)


def fit_to_toolkit(
    wanted: list[str], known: list[int], version: str
) -> tuple[list[str], list[str]]:
    """The architectures to build, and a note on each that is not built as it was asked for."""
    built, notes = set(), []
    for architecture in wanted:
        number = number_of(architecture)
        older = [each for each in known if OLDEST_ARCHITECTURE <= each <= number]
        if number < OLDEST_ARCHITECTURE:
            notes.append(f"sm_{number} is left out: the kernels need sm_{OLDEST_ARCHITECTURE}")
        elif not older:
            notes.append(f"sm_{number} is left out: nvcc {version} has dropped it; use CUDA 12")
        elif number in known:
            built.add(architecture)
        else:
            built.add(f"{max(older)}+PTX")
            notes.append(
                f"sm_{number} gets PTX for sm_{max(older)}: nvcc {version} does not know it; "
                "use a newer CUDA for native code"
            )
    return sorted(built), notes


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _toolkit_of(nvcc: Path) -> str:
    """torch looks for headers beside nvcc, but that may be a link or a wrapper. nvcc knows."""
    here = re.search(r"_HERE_=(.+)", _run(nvcc, "--dryrun", "-c", "any.cu").stdout)
    is_whole = (nvcc.parents[1] / "include" / "cuda_runtime.h").exists()
    return str(
        nvcc.parents[1] if is_whole or not here else Path(here[1], "nvcc").resolve().parents[1]
    )


def _check_that_it_compiles(nvcc: Path, version: str) -> None:
    """An nvcc may refuse the host's compiler, or lack its headers."""
    host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text("#include <cuda_fp16.h>\n__global__ void probe() {}\n")
        done = _run(nvcc, *host, "-c", source, "-o", source.with_suffix(".o"))
    if done.returncode:
        lines = done.stdout.splitlines() or ["no message"]
        error = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"nvcc {version} cannot compile an empty kernel: {error.strip()}")


def _find(home: str | None) -> CudaBuild:
    if torch.version.hip:
        raise Unavailable("ROCm is not supported; the operators run on the CPU there")
    if torch.version.cuda is None:
        raise Unavailable(f"torch {torch.__version__} is not a CUDA build")
    major = torch.version.cuda.partition(".")[0]
    remedy = f"install a CUDA {major} toolkit, and put its nvcc on PATH or name it in CUDA_HOME"
    if home is None or not (nvcc := Path(home, "bin", "nvcc")).exists():
        raise Unavailable(f"nvcc was not found; {remedy}")
    release = re.search(r"release (\d+\.\d+)", _run(nvcc, "--version").stdout)
    version = release[1] if release else "of an unknown version"
    if version.partition(".")[0] != major:
        raise Unavailable(f"nvcc is {version}, but torch has CUDA {torch.version.cuda}; {remedy}")
    _check_that_it_compiles(nvcc, version)

    visible = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    wanted = wanted_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST"), visible)
    known = [number_of(each) for each in _run(nvcc, "--list-gpu-arch").stdout.split()]
    architectures, notes = fit_to_toolkit(wanted, known, version)
    if not architectures:
        raise Unavailable("; ".join(notes))
    return CudaBuild(_toolkit_of(nvcc), architectures, notes)


def plan_build(home: str | None) -> CudaBuild:
    """Raises Unavailable if the build is to go on without CUDA. `home` is where nvcc may be."""
    setting = os.environ.get("GPUOPS_BUILD_CUDA", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"gpuops: GPUOPS_BUILD_CUDA must be '0' or '1', not {setting!r}")
    if setting == "0":
        raise Unavailable("GPUOPS_BUILD_CUDA is 0")
    try:
        return _find(home)
    except Unavailable as reason:
        if setting == "1":
            raise SystemExit(f"gpuops: GPUOPS_BUILD_CUDA is 1, but {reason}") from None
        raise
