"""The MUSA library is loaded for MUSA, in any order of imports, and for no other vendor."""

import os
import subprocess
import sys

import pytest
from support.samples import OPS


def output_of(program, **variables):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [
        ("torch_gpuops", "1"),
        ("torch_gpuops", "0"),
        ("torch_musa, torch_gpuops", "1"),
        ("torch_musa, torch_gpuops", "0"),
    ],
)
def test_either_package_may_be_imported_first(musa, imports, autoload):
    program = f"""
import {imports}, torch
print(torch.ops.gpuops.concat([torch.arange(2).to("musa")] * 2).tolist())
"""
    assert output_of(program, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)[-1] == "[0, 1, 0, 1]"


def test_a_musa_build_serves_the_cpu_without_torch_musa(musa):
    program = """
import sys
sys.modules["torch_musa"] = None
import torch, torch_gpuops
print(torch_gpuops.concat([torch.arange(2)] * 2).tolist())
print(any("musa.so" in name for name in torch.ops.loaded_libraries))
"""
    assert output_of(program, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == ["[0, 1, 0, 1]", "False"]


def test_another_vendors_tensors_never_reach_the_kernels(emulator):
    program = """
import os, torch, torch_gpuops
from support.samples import OPS, SAMPLES
from torch_musa.emulator import recording

def print_errors():
    for op in OPS:
        sample = next(each for each in SAMPLES if each.op == op)
        try:
            sample.ours(*sample.arguments(device="npu"))
        except NotImplementedError as error:
            print(error)

print(any(name.endswith("_C_musa.so") for name in torch.ops.loaded_libraries))
with recording() as record:
    print_errors()
    torch.ops.load_library(os.path.join(torch_gpuops.__path__[0], "_C_musa.so"))
    print_errors()
print(len(record.launches))
"""
    error = "gpuops: the operators run on cpu, cuda and musa, not on npu"
    expected = ["False", *[error] * 2 * len(OPS), "0"]
    assert output_of(program, EMULATED_DEVICE_NAME="npu") == expected
