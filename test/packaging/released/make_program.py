"""Made the files beside it, under the release that they are named after: make_program.py NAME."""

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
        ]


torch.manual_seed(0)
x, weight = (torch.randint(-3, 4, shape).float() for shape in ((6, 4), (2, 4, 4)))
inputs, stem = (
    (x, weight, torch.randint(6, (6,)), torch.tensor([2, 5])),
    Path(__file__).with_name(sys.argv[1]),
)
program = torch.export.export(EveryOperatorAndTwin(), inputs)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, stem.with_suffix(".pt2"))
torch.save((inputs, EveryOperatorAndTwin()(*inputs)), stem.with_suffix(".pt"))
