"""Which folder of csrc may include what."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
TORCH = r"ATen/|c10/|torch/"
VENDOR = r"cuda(_\w+|Typedefs)?\.h|musa_\w+\.h|cub/|torch_musa/"
DEVICE_CODE = r".*\.cuh?$|kernels/(vendor|overlap)\.h"

FORBIDDEN = {
    "core": f"{TORCH}|{VENDOR}|(?!core/|sys/)\\w+/",
    "kernels": f"{TORCH}|(?!core/|kernels/)\\w+/",
    "kernels/portable": f"{VENDOR}|kernels/sm90/",
    "ops": f"{VENDOR}|Python|(cpu|gpu|cuda|musa|kernels)/|(ATen|c10)/cuda/",
    "cpu": f"{VENDOR}|(gpu|cuda|musa|kernels)/",
    "cpu/simd": TORCH,
    "python": f"{VENDOR}|pybind|torch/csrc/|(cpu|gpu|cuda|musa|kernels)/|ops/(?!dispatch)",
    "gpu": f"{VENDOR}|{DEVICE_CODE}|(cpu|cuda|musa)/|(ATen|c10)/cuda/",
}


def files_in(folder):
    files = sorted(path for path in (SOURCES / folder).rglob("*") if path.is_file())
    assert files
    return files


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_includes(folder):
    for path in files_in(folder):
        for header in re.findall(r'^#\s*include\s*[<"](.+)[>"]', path.read_text(), re.MULTILINE):
            assert not re.match(FORBIDDEN[folder], header), f"{path} includes {header}"


def test_portable_kernels_assume_nothing_of_warps():
    unportable = r"\basm\b|__shfl|__ballot|__syncwarp|warpSize|extern __shared__|<<<"
    for path in files_in("kernels/portable"):
        assert not re.search(unportable, path.read_text()), path
