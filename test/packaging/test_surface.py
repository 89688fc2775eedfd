"""The public surface. Programs are written against it, so a failure here is a breaking change."""

import inspect
import re

import torch
from expecttest import assert_expected_inline
from support.processes import ROOT

import torch_gpuops


def test_schemas():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if "gpuops::" in name)
    # Saved programs embed the private operators too, all but these hooks for tests.
    hooks = ["gpuops::_cap_features", "gpuops::_force_gemm_plan", "gpuops::_take_kernel_names"]
    schemas = [str(torch._C._get_schema(name, "")) for name in names if name not in hooks]
    assert_expected_inline(
        "\n".join(schemas),
        """\
gpuops::_activation_backward(Tensor gradient, Tensor preactivation, str activation) -> Tensor
gpuops::_concat_out(Tensor[] tensors, int dim, Tensor(a!) result) -> ()
gpuops::_cross_entropy(Tensor logits, Tensor target, str reduction, int ignore_index) -> Tensor
gpuops::_cross_entropy_backward(Tensor gradient, Tensor logits, Tensor target, str reduction, int ignore_index) -> Tensor
gpuops::_edge_dot(Tensor at_sources, Tensor at_targets, Tensor source, Tensor target, int rank, bool in_float32, Tensor offsets, Tensor? order=None, Tensor? source_offsets=None, Tensor? source_order=None) -> Tensor
gpuops::_edge_reduce(Tensor x, Tensor? source, Tensor target, Tensor? weights, SymInt size, str reduce, Tensor? offsets=None, Tensor? order=None, Tensor? source_offsets=None, Tensor? source_order=None) -> (Tensor, Tensor, Tensor)
gpuops::_embedding_bags_backward(Tensor gradient, SymInt[] rows, SymInt[] widths, Tensor offsets, Tensor index, Tensor? weights, str reduce, bool sparse) -> Tensor[]
gpuops::_embedding_bags_dot(Tensor gradient, Tensor[] tables, Tensor offsets, Tensor index, str reduce) -> Tensor
gpuops::_gather_out(Tensor x, Tensor index, int dim, int batch_dims, str mode, Tensor(a!) result) -> ()
gpuops::_gather_reduce_backward(Tensor gradient, Tensor? x, Tensor offsets, Tensor? index, Tensor? weights, str reduce, str mode, Tensor? order, Tensor? inverse_offsets, Tensor? inverse_index, Tensor? inverse_order, SymInt rows, int wanted) -> (Tensor, Tensor)
gpuops::_graph_gather(Tensor x, Tensor index, Tensor order, Tensor offsets) -> Tensor
gpuops::_graph_reduce(Tensor x, Tensor offsets, Tensor index, Tensor? weights, str reduce, str mode, Tensor? order, Tensor? inverse_offsets, Tensor inverse_index, Tensor? inverse_order) -> Tensor
gpuops::_graph_softmax(Tensor x, Tensor offsets, Tensor order) -> Tensor
gpuops::_grouped_matmul_forward(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, Tensor? bias=None, bool transpose_weight=False, str mode="raise", str activation="none", Tensor? weight_scales=None, str format="none") -> (Tensor result, Tensor preactivation)
gpuops::_grouped_outer(Tensor x, Tensor y, Tensor offsets, Tensor? index=None, bool transpose=False, str mode="raise") -> Tensor
gpuops::_linear_cross_entropy_gradients(Tensor x, Tensor weight, Tensor target, Tensor? bias, str reduction, int ignore_index, float label_smoothing, float logit_scale, float? softcap, Tensor? gradient, int wanted) -> (Tensor, Tensor, Tensor, Tensor)
gpuops::_linear_cross_entropy_keeping(Tensor x, Tensor weight, Tensor target, Tensor? bias, str reduction, int ignore_index, float label_smoothing, float logit_scale, float? softcap, Tensor? gradient, int wanted, Tensor(a!) logits) -> (Tensor, Tensor, Tensor, Tensor)
gpuops::_matmul_forward(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, bool transpose_b=False, str activation="none", Tensor? b_scales=None, str format="none") -> (Tensor result, Tensor preactivation)
gpuops::_matmul_out(Tensor a, Tensor b, Tensor? bias, bool transpose_a, bool transpose_b, Tensor(a!) result, str activation="none", Tensor? b_scales=None, str format="none") -> ()
gpuops::_moe_backward(Tensor gradient, Tensor x, Tensor up, Tensor down, Tensor expert_weights, Tensor? up_bias, Tensor? down_bias, Tensor preactivation, Tensor routes, Tensor offsets, bool transpose_weight, str activation, int wanted, float? limit=None, Tensor? up_scales=None, Tensor? down_scales=None, str format="none") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
gpuops::_moe_forward(Tensor x, Tensor up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? up_bias=None, Tensor? down_bias=None, bool transpose_weight=False, str activation="swiglu", float? limit=None, Tensor? up_scales=None, Tensor? down_scales=None, str format="none") -> (Tensor result, Tensor preactivation, Tensor routes, Tensor offsets)
gpuops::_padded_gather(Tensor x, Tensor index, int padding_index) -> Tensor
gpuops::_segment_softmax_backward(Tensor gradient, Tensor result, Tensor offsets, Tensor? order) -> Tensor
gpuops::_split_equal_out(Tensor x, int count, int dim, Tensor(a!)[] results) -> ()
gpuops::_split_out(Tensor x, SymInt[] sizes, int dim, Tensor(a!)[] results) -> ()
gpuops::_update_rows(Tensor(a!)[] tables, Tensor(b!)[] states, Tensor[] ids, Tensor[] gradients, str rule, float[] rates, float eps, float beta1, float beta2, bool maximize) -> ()
gpuops::_vstack_out(Tensor[] tensors, Tensor(a!) result) -> ()
gpuops::concat(Tensor[] tensors, int dim=0) -> Tensor
gpuops::dequantize(Tensor values, Tensor scales, str format, ScalarType dtype) -> Tensor
gpuops::embedding_bags(Tensor[] tables, Tensor offsets, Tensor index, Tensor? weights=None, str reduce="sum", bool sparse=False) -> Tensor
gpuops::gather(Tensor x, Tensor index, int dim=0, int batch_dims=0, str mode="raise") -> Tensor
gpuops::gather_reduce(Tensor x, Tensor offsets, Tensor? index=None, Tensor? weights=None, str reduce="sum", str mode="raise", bool padded=True) -> Tensor
gpuops::grouped_matmul(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, Tensor? bias=None, bool transpose_weight=False, str mode="raise", str activation="none", Tensor? weight_scales=None, str format="none") -> Tensor
gpuops::linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, str reduction="mean", int ignore_index=-100, float label_smoothing=0., float logit_scale=1., float? softcap=None) -> Tensor
gpuops::matmul(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, bool transpose_b=False, str activation="none", Tensor? b_scales=None, str format="none") -> Tensor
gpuops::moe(Tensor x, Tensor up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? up_bias=None, Tensor? down_bias=None, bool transpose_weight=False, str activation="swiglu", float? limit=None, Tensor? up_scales=None, Tensor? down_scales=None, str format="none") -> Tensor
gpuops::scatter_sum(Tensor src, Tensor index, SymInt size, int dim=0, int batch_dims=0, str mode="raise") -> Tensor
gpuops::segment_softmax(Tensor x, Tensor offsets, bool padded=True) -> Tensor
gpuops::sort_index(Tensor index, SymInt size, str mode="raise") -> (Tensor order, Tensor offsets)
gpuops::split(Tensor x, SymInt[] sizes, int dim=0) -> Tensor[]
gpuops::split_equal(Tensor x, int count, int dim=0) -> Tensor[]
gpuops::vstack(Tensor[] tensors) -> Tensor""",
    )


def test_python_names():
    # Importing the submodule adds its name.
    public = {name for name in vars(torch_gpuops) if not name.startswith("_")} - {"transformers"}
    assert public == set(torch_gpuops.__all__)
    files = (ROOT / "torch_gpuops").glob("*.py")
    assert {file.stem for file in files if not file.name.startswith("_")} == {
        "nn",
        "optim",
        "transformers",
    }
    assert torch_gpuops.nn.__all__ == [
        "Embedding",
        "EmbeddingBag",
        "EmbeddingBags",
        "Linear",
        "QuantizedLinear",
    ]
    assert torch_gpuops.optim.__all__ == ["Adagrad", "SparseAdam"]


def without_types(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def test_python_signatures():
    names, graph = (
        sorted(set(torch_gpuops.__all__) - {"Graph", "Quantized", "nn", "optim"}),
        torch_gpuops.Graph,
    )
    functions = [getattr(torch_gpuops, name) for name in names]
    functions += [graph.__init__, *(f for name, f in vars(graph).items() if name[0] != "_")]
    assert_expected_inline(
        "\n".join(f"{f.__qualname__}{without_types(f)}" for f in functions),
        """\
accelerate(model, verbose=False, keep_logits=True)
concat(tensors, dim=0, *, out=None)
decomposition_table()
dequantize(values, scales, format, dtype)
embedding_bags(tables, offsets, index, weights=None, reduce='sum', sparse=False)
explain(model, /, *args, **kwargs)
gather(x, index, dim=0, batch_dims=0, mode='raise', *, out=None)
gather_reduce(x, offsets, index=None, weights=None, reduce='sum', mode='raise', *, padded=False)
grouped_matmul(x, weight, offsets, index=None, bias=None, transpose_weight=False, mode='raise', activation='none')
linear_cross_entropy(x, weight, target, bias=None, reduction='mean', ignore_index=-100, label_smoothing=0.0, logit_scale=1.0, softcap=None)
matmul(a, b, bias=None, transpose_a=False, transpose_b=False, activation='none', *, out=None)
moe(x, up, down, expert_ids, expert_weights, up_bias=None, down_bias=None, transpose_weight=False, activation='swiglu', limit=None)
quantize(weight, format, group_size=None)
restore(model)
scatter_reduce(src, index, size, reduce, dim=0, mode='raise')
scatter_sum(src, index, size, dim=0, batch_dims=0, mode='raise')
segment_softmax(x, offsets, *, padded=False)
sort_index(index, size, mode='raise')
split(x, sizes, dim=0, *, out=None)
split_equal(x, count, dim=0, *, out=None)
vstack(tensors, *, out=None)
Graph.__init__(self, source, target, size)
Graph.aggregate(self, x, weights=None, reduce='sum')
Graph.reduce(self, rows, reduce='sum')
Graph.dot(self, at_sources, at_targets)
Graph.at_source(self, x)
Graph.at_target(self, x)
Graph.softmax(self, scores)
Graph.to(self, device)""",
    )
    for function in functions:
        assert function.__doc__ or function.__name__ == "__init__"
        parameters = {*inspect.signature(function).parameters} - {"self"}
        assert set(function.__annotations__) == {*parameters, "return"}


def test_environment_variables():
    sources = [*(ROOT / "csrc").rglob("*.*"), *(ROOT / "torch_gpuops").rglob("*.py")]
    text = "".join(source.read_text() for source in sources)
    read = re.findall(
        r'\b(?:getenv|get_env|environ|read_environment)(?:\.get)?[(\[]\s*"(\w+)', text
    )
    assert set(read) == {"GPUOPS_MATMUL", "GPUOPS_HUGE_PAGES"}


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", torch_gpuops.__version__)
