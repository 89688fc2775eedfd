"""Every kind of module that accelerate switches, each with inputs. Tests take them from here."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torch_gpuops as gpuops

NODES, EDGES, WIDTH = 30, 200, 8
SMALL_EXPERTS = {
    **{"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8},
    **{"num_local_experts": 4, "num_experts": 4, "num_attention_heads": 2},
}


class Holder(nn.Module):
    """Wrappers expect a model around the layer. LoRA needs a layer that it knows."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Conv1d(1, 1, 1)

    def forward(self, *inputs):
        result = self.layer(*inputs)
        return result + result * self.head.weight.sum() + self.head.bias


@dataclass(frozen=True)
class Kind:
    make: Callable
    make_inputs: Callable
    # The operator that its calls run on in training, or None if they are its library's.
    operator: str | None
    # The inputs that have the same length, which may vary, and along which dimension.
    lengths: tuple = (0,)

    def twins(self, device="cpu"):
        """A switched model and a plain one."""
        torch.manual_seed(0)
        plain = Holder(self.make()).to(device)
        return gpuops.accelerate(copy.deepcopy(plain)), plain

    def inputs(self, device="cpu", length=EDGES):
        made = (each.to(device) for each in self.make_inputs(length))
        return tuple(each.requires_grad_(each.is_floating_point()) for each in made)


def pyg(name, *arguments, **options):
    return lambda: getattr(pytest.importorskip("torch_geometric.nn"), name)(*arguments, **options)


def make_experts(model, name, implementation="eager", config=None):
    transformers = pytest.importorskip("transformers")
    source = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    config = transformers.AutoConfig.for_model(config or model, **SMALL_EXPERTS)
    config._experts_implementation = implementation
    layer = getattr(source, name)(config)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


def _conv1d():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(5, WIDTH)


def rows(length):
    return (torch.randn(length, WIDTH),)


def ids(length):
    return (torch.randint(9, (length, 3)),)


def bags(length):
    return torch.randint(9, (length,)), torch.tensor([0, 3, 3, 10])


def tokens(length):
    return torch.randn(length, 16), torch.rand(length, 4).topk(2)[1], torch.rand(length, 2)


def graph(length):
    return torch.randn(NODES, WIDTH), torch.randint(NODES, (2, length))


def weighted_graph(length):
    return *graph(length), torch.rand(length)


def typed_graph(length):
    return *graph(length), torch.randint(8, (length,))


_OF_TOKENS, _OF_EDGES = (0, 0, 0), (None, 1, 0)
KINDS = {
    "linear": Kind(lambda: nn.Linear(WIDTH, 5), rows, "matmul"),
    "conv1d": Kind(_conv1d, rows, "matmul"),
    "pyg_linear": Kind(pyg("Linear", WIDTH, 5), rows, "matmul"),
    "embedding": Kind(lambda: nn.Embedding(9, 4), ids, "gather"),
    "padded_embedding": Kind(lambda: nn.Embedding(9, 4, 2), ids, "gather"),
    "sparse_embedding": Kind(lambda: nn.Embedding(9, 4, sparse=True), ids, None),
    "bag": Kind(lambda: nn.EmbeddingBag(9, 4, padding_idx=2), bags, "gather_reduce", (0, None)),
    "sparse_bag": Kind(lambda: nn.EmbeddingBag(9, 4, sparse=True), ids, None),
    "mixtral": Kind(
        lambda: make_experts("mixtral", "MixtralExperts", "batched_mm"), tokens, "moe", _OF_TOKENS
    ),
    "lfm2": Kind(lambda: make_experts("lfm2_moe", "Lfm2MoeExperts"), tokens, "moe", _OF_TOKENS),
    "gpt_oss": Kind(
        lambda: make_experts("gpt_oss", "GptOssExperts", "batched_mm"),
        tokens,
        "moe",
        _OF_TOKENS,
    ),
    "gcn": Kind(pyg("GCNConv", WIDTH, 4), graph, "gather_reduce", _OF_EDGES),
    "sage": Kind(pyg("SAGEConv", WIDTH, 4), graph, "gather_reduce", _OF_EDGES),
    "gin": Kind(pyg("GINConv", nn.Tanh()), graph, "gather_reduce", _OF_EDGES),
    "graph": Kind(pyg("GraphConv", WIDTH, 4), weighted_graph, "gather_reduce", _OF_EDGES),
    "gat": Kind(
        pyg("GATConv", WIDTH, 4, 2, add_self_loops=False), graph, "gather_reduce", _OF_EDGES
    ),
    "max": Kind(pyg("SAGEConv", WIDTH, 4, ["max", "mean"]), graph, "gather_reduce", _OF_EDGES),
    "gatv2": Kind(
        pyg("GATv2Conv", WIDTH, 4, 2, add_self_loops=False), graph, "gather_reduce", _OF_EDGES
    ),
    # The gradient of the keys' bias would be zero, and so nothing but rounding.
    "transformer": Kind(
        pyg("TransformerConv", WIDTH, 4, 2, bias=False), graph, "gather_reduce", _OF_EDGES
    ),
    "rgcn": Kind(pyg("RGCNConv", WIDTH, 4, 8), typed_graph, "gather_reduce", _OF_EDGES),
}
_KERNELS = {
    "matmul": ("matmul", "sm80", "sm90"),
    "gather": ("gather",),
    "gather_reduce": ("segment_reduce",),
    "moe": ("combine",),
    "grouped_matmul": ("grouped", "sm80", "sm90"),
}


def ran(operator, kernels):
    """Whether these kernels are that operator's, or for None, whether there are none."""
    if operator is None:
        return not kernels
    return any(part in name for name in kernels for part in _KERNELS[operator])


def trained(model, inputs, call=None):
    """The result, and the gradients of the parameters and the inputs."""
    result = (model if call is None else call)(*inputs)
    leaves = [each for each in (*model.parameters(), *inputs) if each.requires_grad]
    result.float().sin().sum().backward()
    gradients = [each.grad for each in leaves]
    for each in leaves:
        each.grad = None
    layouts = [each.is_sparse for each in gradients if each is not None]
    return (
        result,
        torch.tensor(layouts),
        [each if each is None else each.to_dense() for each in gradients],
    )
