"""What users stored with a release still opens and runs."""

from pathlib import Path

import pytest
import torch
from support.tensors import assert_equal

import torch_gpuops as gpuops

STORED = Path(__file__).with_name("released")
WITH_TWINS = ["split", "split_equal", "concat", "vstack", "gather", "matmul"]
FIRST = {*WITH_TWINS, "scatter_sum", "grouped_matmul", "_grouped_outer"}
FIRST |= {f"_{name}_out" for name in WITH_TWINS}
LAYERS = {"moe", "_moe_forward", "_moe_backward", "sort_index", "gather_reduce", "segment_softmax"}
LAYERS |= {"_matmul_forward", "_grouped_matmul_forward", "_activation_backward"}
LAYERS |= {"_gather_reduce_backward", "_segment_softmax_backward"}
LAYERS |= {"_graph_gather", "_graph_reduce", "_graph_softmax"}
OPERATORS = {"fcc43f5": FIRST, "0.2.0": FIRST | LAYERS}


@pytest.mark.parametrize("release", OPERATORS)
def test_the_program_holds_every_operator_and_twin(release):
    program = torch.export.load(STORED / f"{release}.pt2")
    targets = {str(node.target) for node in program.graph.nodes if "gpuops" in str(node.target)}
    assert targets == {f"gpuops.{name}.default" for name in OPERATORS[release]}


@pytest.mark.parametrize("decomposes", [False, True])
@pytest.mark.parametrize("release", OPERATORS)
def test_it_gives_its_stored_result(release, decomposes):
    program = torch.export.load(STORED / f"{release}.pt2")
    inputs, expected = torch.load(STORED / f"{release}.pt")
    if decomposes:
        program = program.run_decompositions(gpuops.decomposition_table())
    # Only the results of a softmax, which come last, are rounded.
    found, exact = program.module()(*inputs), len(expected) - 3 * (release != "fcc43f5")
    assert_equal(found[:exact], expected[:exact])
    torch.testing.assert_close(found, expected)


def test_pickled_modules_and_graphs():
    model, lookup, graph, ids, expected = torch.load(
        STORED / "0.2.0-objects.pt", weights_only=False
    )
    assert [type(each) for each in model] == [gpuops.nn.EmbeddingBag, gpuops.nn.Linear]
    torch.testing.assert_close((model(ids.view(2, 3)), graph.aggregate(lookup(ids))), expected)
    assert type(gpuops.restore(model)[1]) is torch.nn.Linear
