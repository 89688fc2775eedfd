"""Which folder of csrc may include what."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
TORCH = r"ATen/|c10/|torch/"
VENDOR = r"cuda(_\w+|Typedefs)?\.h|musa_\w+\.h|cub/|torch_musa/"
DEVICE_CODE = r".*\.cuh?$|kernels/common/"
BACKENDS = r"(cpu|gpu|vendor|kernels)/"

FORBIDDEN = {
    "base": f"{TORCH}|{VENDOR}|(?!base/)\\w+/",
    "plan": f"{TORCH}|{VENDOR}|(?!base/|plan/)\\w+/",
    "kernels": f"{TORCH}|(?!base/|plan/|kernels/)\\w+/",
    "ops": f"{VENDOR}|Python|{BACKENDS}|(ATen|c10)/cuda/",
    "torch_compat": f"{VENDOR}|{BACKENDS}|(ops|plan)/",
    "cpu": f"{VENDOR}|(gpu|vendor|kernels)/",
    "python": f"{VENDOR}|pybind|{BACKENDS}|ops/(?!operators)",
    "gpu": f"{VENDOR}|{DEVICE_CODE}|(cpu|vendor)/|(ATen|c10)/cuda/",
}


def files_in(folder, without=()):
    files = sorted(path for path in (SOURCES / folder).rglob("*.*") if path.suffix != ".pyc")
    files = [
        path for path in files if set(path.relative_to(SOURCES.parent).parts).isdisjoint(without)
    ]
    assert files
    return files


def assert_includes_none(forbidden, files):
    for path in files:
        for header in re.findall(r'^#\s*include\s*[<"](.+)[>"]', path.read_text(), re.MULTILINE):
            assert not re.match(forbidden, header), f"{path} includes {header}"


def assert_mentions_none(forbidden, files):
    for path in files:
        found = re.search(forbidden, path.read_text())
        assert not found, f"{path} has {found[0]}"


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_includes(folder):
    assert_includes_none(FORBIDDEN[folder], files_in(folder))


def test_only_one_file_of_the_cpu_kernels_sees_torch():
    assert_includes_none(f"{TORCH}|torch_compat/", files_in("cpu", without=["backend.cpp"]))


def test_portable_kernels_assume_nothing_of_cuda():
    portable = files_in(
        "kernels", without=["cuda", "sm80", "sm90", "vendor.h", "pdl.h", "group.cuh", "math.cuh"]
    )
    assert_includes_none(f"{VENDOR}|.*/(cuda|sm80|sm90)/", portable)
    assert_mentions_none(
        r"\basm\b|__shfl|__ballot|__syncwarp|warpSize|extern __shared__|<<<", portable
    )


def test_the_internals_of_torch_are_used_in_one_place():
    internals = r"torch/csrc/|::detail::|::impl::|unsafeGet|_fw_grad|autocast::"
    assert_mentions_none(internals, files_in(".", without=["torch_compat"]))
    python = files_in("../torch_gpuops", without=["torch_compat.py", "inductor.py"])
    assert_mentions_none(
        r"\btorch\.(?!ops\.gpuops)(\w+\.)*_[A-Za-z]", [p for p in python if p.suffix == ".py"]
    )


def test_the_plans_know_no_operators_name():
    assert_mentions_none(r'"\w*(gather|scatter_sum|matmul|grouped_outer)"', files_in("plan"))
