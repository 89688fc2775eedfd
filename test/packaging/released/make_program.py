"""Stores a program of this release, and its results, beside this file: make_program.py NAME."""

import sys
from pathlib import Path

import torch

import torch_gpuops as gpuops


class EveryOperatorAndTwin(torch.nn.Module):
    def forward(self, x, weight, index, offsets):
        calls = [
            (gpuops.split, x, [2, -1], 1),
            (gpuops.split_equal, x, 2),
            (gpuops.concat, [x, x[:, :1]], 1),
            (gpuops.vstack, [x, x[0]]),
            (gpuops.gather, x, index - 2, 0, 0, "pad"),
            (gpuops.matmul, x, weight[0], weight[1, 0], False, True),
        ]
        results = []
        for function, *arguments in calls:
            result = function(*arguments)
            is_list = isinstance(result, tuple)
            outs = [torch.zeros_like(each) for each in (result if is_list else [result])]
            function(*arguments, out=outs if is_list else outs[0])
            results += [*(result if is_list else [result]), *outs]
        return [
            *results,
            gpuops.scatter_sum(x, index, 7),
            gpuops.grouped_matmul(x, weight, offsets, index, weight[:, 0], True),
            torch.ops.gpuops._grouped_outer(x, x, offsets, index),
            *self.layers(x, weight, index, offsets),
        ]

    def tables(self, x, index):
        ops, lists = torch.ops.gpuops, (torch.tensor([2, 6]), index)
        return [
            gpuops.embedding_bags([x[:, :1], x[:, 1:]], *lists),
            *ops._embedding_bags_backward(x[:1], [6, 6], [1, 3], *lists, None, "sum", False),
            ops._embedding_bags_dot(x[:1], [x[:, :1], x[:, 1:]], *lists, "sum"),
        ]

    def losses(self, x, index):
        """So large a scale makes each softmax exact."""
        ops, bias = torch.ops.gpuops, torch.arange(6) / 8
        call, logits = (x, x, index, bias, "sum", 0, 0.0, 1024.0, None), (x @ x.T + bias) * 1024
        return [
            gpuops.linear_cross_entropy(*call),
            *ops._linear_cross_entropy_gradients(*call, None, 7),
            ops._cross_entropy(logits, index, "sum", 0),
            ops._cross_entropy_backward(x[0, 0], logits, index, "sum", 0),
        ]

    def quantized(self, x):
        weight = gpuops.Quantized((x.repeat(1, 4) + 90).byte(), x[:, :1], "int4")
        return [weight.dequantize(torch.float32), gpuops.matmul(x.T, weight)]

    def layers(self, x, weight, index, offsets):
        """With the private operators that training and Graph put into a program."""
        ops, graph = torch.ops.gpuops, gpuops.Graph(index, index.flip(0), 6)
        experts = x, weight, weight, index.view(6, 1) % 2, x[:, :1], None, None, True, "relu"
        result, *kept = ops._moe_forward(*experts)
        bags = offsets, index, x[:, 0], "max", "raise"
        shares = gpuops.segment_softmax(x, offsets, padded=True)
        return [
            gpuops.moe(*experts),
            *ops._moe_backward(result, *experts[:3], *experts[4:7], *kept, True, "relu", 15)[:4],
            *ops._matmul_forward(x, weight[0], activation="relu"),
            *ops._grouped_matmul_forward(x, weight, offsets, activation="relu"),
            ops._activation_backward(x, x, "relu"),
            *gpuops.sort_index(index, 6),
            gpuops.gather_reduce(x, *bags, padded=True),
            *self.tables(x, index),
            *self.losses(x, index),
            *self.quantized(x),
            *ops._gather_reduce_backward(x[:2], x, *bags, None, None, None, None, 6, 3),
            shares,
            ops._segment_softmax_backward(x, shares, offsets, None),
            graph.aggregate(graph.at_source(x), graph.softmax(x[:, 0])),
        ]


torch.manual_seed(0)
x, weight = (torch.randint(-3, 4, shape).float() for shape in ((6, 4), (2, 4, 4)))
inputs = x, weight, torch.randint(6, (6,)), torch.tensor([2, 5])
stem = Path(__file__).with_name(sys.argv[1])
program = torch.export.export(EveryOperatorAndTwin(), inputs)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, f"{stem}.pt2")
torch.save((inputs, EveryOperatorAndTwin()(*inputs)), f"{stem}.pt")

model = gpuops.accelerate(torch.nn.Sequential(torch.nn.EmbeddingBag(6, 4), torch.nn.Linear(4, 2)))
lookup, graph = gpuops.nn.Embedding(6, 4), gpuops.Graph(inputs[2], inputs[2].flip(0), 6)
with torch.no_grad():
    results = model(inputs[2].view(2, 3)), graph.aggregate(lookup(inputs[2]))
torch.save((model, lookup, graph, inputs[2], results), f"{stem}-objects.pt")
