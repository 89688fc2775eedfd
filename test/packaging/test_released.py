"""What users stored with a release still opens and runs."""

from pathlib import Path

import pytest
import torch
from support.tensors import assert_equal

import torch_gpuops as gpuops

STORED = Path(__file__).with_name("released") / "fcc43f5"
WITH_TWINS = ["split", "split_equal", "concat", "vstack", "gather", "matmul"]
OPERATORS = [*WITH_TWINS, "scatter_sum", "grouped_matmul", "_grouped_outer"]


@pytest.fixture
def program():
    return torch.export.load(STORED.with_suffix(".pt2"))


def test_the_program_holds_every_operator_and_twin(program):
    targets = {str(node.target) for node in program.graph.nodes if "gpuops" in str(node.target)}
    names = [*OPERATORS, *(f"_{name}_out" for name in WITH_TWINS)]
    assert targets == {f"gpuops.{name}.default" for name in names}


@pytest.mark.parametrize("decomposes", [False, True])
def test_it_gives_its_stored_result(program, decomposes):
    inputs, expected = torch.load(STORED.with_suffix(".pt"))
    if decomposes:
        program = program.run_decompositions(gpuops.decomposition_table())
    assert_equal(program.module()(*inputs), expected)
