"""torch.export, AOTInductor, the decomposition table and ONNX."""

import pytest
import torch
from support import reference
from support.compiling import fresh_compiler
from support.devices import only
from support.models import EveryOperator, model_inputs
from support.processes import run_python
from support.samples import OPS, SAMPLES, each_sample, ints
from support.tensors import as_list, assert_equal, moved, small_integers
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_gpuops as gpuops

LENGTHS = [4, 7, 30]


def export_model(device="cpu", strict=False):
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None)
    model = EveryOperator().to(device)
    return torch.export.export(model, model_inputs(9, device), dynamic_shapes=shapes, strict=strict)


@pytest.fixture(scope="module")
def program():
    return export_model()


@pytest.fixture(scope="module")
def decomposed(program):
    return program.run_decompositions(gpuops.decomposition_table())


def our_operators(program):
    return {str(node.target) for node in program.graph.nodes if "gpuops" in str(node.target)}


def cases():
    """Inputs of several lengths, each with what the plain model makes of them."""
    plain = EveryOperator(reference)
    return [(inputs, plain(*inputs).detach()) for inputs in map(model_inputs, LENGTHS)]


def assert_runs_every_length(function, device="cpu"):
    for inputs, expected in cases():
        assert_equal(function(*moved(inputs, device)).cpu(), expected)


@only("cpu", "cuda")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_our_operators_and_takes_any_length(device, strict):
    program = export_model(device, strict).run_decompositions()
    assert {name.split(".")[1] for name in our_operators(program)} == set(OPS)
    assert_runs_every_length(program.module(), device)


RUN_SAVED_PROGRAMS = """
import sys, torch
folder = sys.argv[1]

def check(name):
    model = torch.export.load(f"{folder}/{name}.pt2").module()
    for inputs, expected in torch.load(f"{folder}/cases.pt"):
        assert torch.equal(model(*inputs), expected)
    print(name, "torch_gpuops" in sys.modules)

check("decomposed")
import torch_gpuops
check("ours")
"""


def test_saved_programs_run_in_a_new_process(program, decomposed, tmp_path):
    torch.export.save(program, tmp_path / "ours.pt2")
    torch.export.save(decomposed, tmp_path / "decomposed.pt2")
    torch.save(cases(), tmp_path / "cases.pt")
    printed = run_python("-c", RUN_SAVED_PROGRAMS, tmp_path)
    assert printed.splitlines() == ["decomposed False", "ours True"]


@only("cpu", "cuda")
@fresh_compiler()
def test_an_aot_inductor_package_runs(device, tmp_path):
    path = torch._inductor.aoti_compile_and_package(
        export_model(device), package_path=str(tmp_path / "model.pt2")
    )
    assert_runs_every_length(torch._inductor.aoti_load_package(path), device)


@each_sample()
def test_decompositions_equal_the_reference(sample, device):
    rule = gpuops.decomposition_table()[sample.ours]
    for dtype in (torch.float32, torch.bfloat16):
        arguments = sample.arguments(dtype, device, small_integers)
        results = as_list(rule(*arguments))
        expected = as_list(sample.reference(*sample.arguments(dtype, fill=small_integers)))
        assert_equal([result.cpu() for result in results], expected)
        # A graph may go on to view a result, as the operator's own layout allowed.
        for result, ours in zip(results, as_list(sample.ours(*arguments)), strict=True):
            torch._prims_common.compare_tensor_meta(result, ours, check_strides=True)


def test_decomposed_sums_of_half_types_do_not_stall():
    rule = gpuops.decomposition_table()[torch.ops.gpuops.scatter_sum.default]
    assert rule(torch.ones(4096, dtype=torch.bfloat16), ints([0]).expand(4096), 1).item() == 4096


def test_a_skipped_vector_still_promotes_a_decomposed_concat():
    tensors = [torch.ones(2, 2), torch.ones(0, dtype=torch.float64)]
    rule = gpuops.decomposition_table()[torch.ops.gpuops.concat.default]
    assert_equal(rule(tensors, 1), torch.cat(tensors, 1))


def test_a_decomposed_program_takes_any_length(decomposed):
    assert not our_operators(decomposed)
    assert_runs_every_length(decomposed.module())


def bad_inputs():
    x, index, offsets = model_inputs(6)
    for position in (7, -8, 2**32):
        yield x, index.index_fill(0, ints(1), position), offsets
    for ends in ([-1, 2, 3], [3, 2, 4], [1, 2, 10]):
        yield x, index, ints(ends)


def test_a_decomposed_program_refuses_bad_indices_and_offsets(decomposed):
    model = decomposed.module()
    for inputs in bad_inputs():
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds|bounds)"):
            model(*inputs)


def test_out_exports_and_decomposes():
    class Writer(torch.nn.Module):
        def forward(self, x, cache):
            return gpuops.gather(x, [1, 0], out=cache[1:3]) * 2

    x, cache = torch.tensor([1.0, 2.0]), torch.zeros(4)
    program = torch.export.export(Writer(), (x, cache.clone()))
    plain = program.run_decompositions(gpuops.decomposition_table())
    assert not our_operators(plain)
    for each in (program, plain):
        assert each.module()(x, cache.zero_()).tolist() == [4, 2]
        assert cache.tolist() == [0, 2, 1, 0]


def onnx_function(program):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = runtime.InferenceSession(model.SerializeToString())

    def function(*inputs):
        feed = {s.name: t.numpy() for s, t in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return function


def test_onnx_runtime_takes_any_length_and_refuses_bad_input(decomposed):
    function = onnx_function(decomposed)
    assert_runs_every_length(lambda *inputs: function(*inputs)[0])
    for inputs in bad_inputs():
        with pytest.raises(Exception, match="out of data bounds"):
            function(*inputs)


# The exporter fails on these empty tensors, as it does in the same ATen calls.
NOT_FOR_ONNX = {"concat-only_skipped", "grouped_matmul-no_depth", "gather_reduce-no_columns"}
SLOW_TO_EXPORT = {"grouped_matmul", "_grouped_outer", "moe", "gather_reduce"}


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[pytest.mark.large] * (op in SLOW_TO_EXPORT)) for op in OPS],
)
def test_samples_run_in_onnx_runtime(op):
    """All of an operator's samples make one model, since each export takes seconds."""
    samples = [sample for sample in SAMPLES if sample.op == op and str(sample) not in NOT_FOR_ONNX]
    flat, structure = tree_flatten([sample.arguments(fill=small_integers) for sample in samples])
    tensors = [value.contiguous() for value in flat if isinstance(value, torch.Tensor)]

    def call_all(kind, inputs):
        inputs = iter(inputs)
        values = [next(inputs) if isinstance(old, torch.Tensor) else old for old in flat]
        calls = zip(samples, tree_unflatten(values, structure), strict=True)
        return [each for s, arguments in calls for each in as_list(getattr(s, kind)(*arguments))]

    class Samples(torch.nn.Module):
        def forward(self, *inputs):
            return call_all("ours", inputs)

    program = torch.export.export(Samples(), tuple(tensors))
    function = onnx_function(program.run_decompositions(gpuops.decomposition_table()))
    assert_equal(function(*tensors), call_all("reference", tensors))
