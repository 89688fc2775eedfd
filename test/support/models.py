"""One small model that uses every operator, on our kernels or on the plain references."""

import torch

import torch_gpuops

from .tensors import small_integers

WIDTH, GROUPS = 4, 3


class EveryOperator(torch.nn.Module):
    """Its values are small integers, so results are exact in any order of summing."""

    def __init__(self, ops=torch_gpuops):
        super().__init__()
        self.is_ours = ops is torch_gpuops
        self.ops = ops
        torch.manual_seed(0)
        self.weight = torch.nn.Parameter(small_integers((GROUPS, WIDTH, WIDTH), torch.float32, 1))
        self.bias = torch.nn.Parameter(small_integers((GROUPS, WIDTH), torch.float32, 1))
        self.register_buffer("quarters", torch.arange(WIDTH) / WIDTH)

    def forward(self, x, index, offsets):
        ops = self.ops
        head, rest = ops.split(x, [2, -1])
        left, right = ops.split_equal(ops.vstack([rest, x[0], head]), 2, 1)
        rows = ops.gather(ops.concat([right, left], 1), index)
        mixed = ops.matmul(rows, self.weight[0], self.bias[1], False, True)
        routed = ops.grouped_matmul(mixed, self.weight, offsets, index, self.bias)
        outer = torch.ops.gpuops._grouped_outer if self.is_ours else ops._grouped_outer
        summary = outer(rows, rows, offsets)[0]
        order, _ = ops.sort_index(index, x.shape[0])
        ids, scales = (order % (GROUPS + 1))[:, None], rows[:, :1]
        routed = routed + ops.moe(
            rows, self.weight, self.weight, ids, scales, None, None, True, "relu"
        )
        ones = ops.segment_softmax(rows[:, 1], torch.ones_like(index).cumsum(0))
        bags = ops.gather_reduce(x, offsets, index, ones, padded=True)
        classes = index.abs().clamp(max=WIDTH - 1)
        ends = torch.stack([offsets[0], torch.ones_like(index).sum()])
        pooled = ops.embedding_bags([left, right], ends, classes)
        # Classes lie so far apart that the softmax is exact.
        head = rows, self.weight[2], classes, self.bias[2] + self.quarters
        loss = ops.linear_cross_entropy(*head, "sum", 0, 0.0, 4096.0).to(x.dtype) / 1024
        return ops.scatter_sum(routed, index, x.shape[0] + 1) + summary[0] + bags[2] + pooled + loss


def model_inputs(length, device="cpu"):
    """For a length of 4 or more. Some indices count from the end, and the last row is spare."""
    x = small_integers((length, WIDTH), torch.float32, 1)
    index = torch.randint(-length, length, (length + 3,))
    offsets = torch.tensor([length // 3, length // 2, length + 2])
    return tuple(each.to(device) for each in (x, index, offsets))
