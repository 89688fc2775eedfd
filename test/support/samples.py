"""One list of calls for each operator. Every kind of test draws on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_gpuops import Quantized

from . import reference
from .tensors import COPIED, FLOATS, SUMMED, manual_seed, moved, normal


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def last(tensor):
    """The same values in channels-last order."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _layer(t, columns):
    return t(3, 4), t(3, 4, columns), t(3, 2, 4), ints([[2, 0], [1, 1], [0, 2]]), t(3, 2)


def _head(t, x, target, reduction, ignore_index=-100):
    """Its classes lie so far apart that each softmax is exact."""
    bias = (torch.arange(4) / 4).to(x.dtype)
    return x, t(4, 2), target, bias, reduction, ignore_index, 0.0, 4096.0


def _mxfp4(*shape):
    """Its values, and then what follows a product's activation. No part of it has a gradient."""
    values = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    return values, torch.randint(126, 128, (*shape, 1), dtype=torch.uint8), "mxfp4"


def _packed(weight, before, after):
    return *before, weight[0], *after, *weight[1:]


# Each entry makes the arguments from t(*shape), which gives a tensor of the dtype under test.
_CALLS = {
    "split": {
        "rows": lambda t: (t(6, 4), [1, 2, 3]),
        "columns": lambda t: (t(3, 7), [4, 0, 3], -1),
        "rest": lambda t: (t(2, 6, 3), [2, -1, 1], 1),
        "one_piece": lambda t: (t(5), [5]),
        "transposed": lambda t: (t(9, 5).T, [4, 5], 1),
        "stepped": lambda t: (t(7, 9)[1::2, 1::3], [1, 2], 1),
        "broadcast": lambda t: (t(1, 4).expand(3, 4), [1, 2]),
        "channels_last": lambda t: (last(t(2, 5, 2, 3)), [2, 3], 1),
        "channels_last_3d": lambda t: (last(t(2, 3, 2, 2, 2)), [1, 1], 3),
        "empty": lambda t: (t(0, 4), [1, 3], 1),
    },
    "split_equal": {
        "rows": lambda t: (t(6, 2), 3),
        "last": lambda t: (t(2, 3, 4), 4, -1),
        "channels_last": lambda t: (last(t(2, 4, 4, 2))[:, :, ::2], 2, 1),
        "empty": lambda t: (t(3, 0), 2, 1),
    },
    "concat": {
        "rows": lambda t: ([t(2, 3), t(1, 3), t(3, 3)],),
        "columns": lambda t: ([t(3, 2), t(3, 0), t(3, 5)], -1),
        "one_input": lambda t: ([t(4)],),
        "mixed_layouts": lambda t: ([t(4, 3).T, t(6, 4)[::2], t(1, 4).expand(3, 4)], 1),
        "skipped_vector": lambda t: ([t(0), t(2, 3), t(0), t(2, 1)], 1),
        "only_skipped": lambda t: ([t(0), t(0)], 0),
        "channels_last": lambda t: ([last(t(2, 3, 2, 2)), last(t(2, 2, 2, 2))], 1),
        "half_channels_last": lambda t: ([last(t(2, 3, 2, 2)), t(2, 2, 2, 2)], 1),
        "six_dims": lambda t: ([t(2, 1, 2, 2, 1, 3).transpose(0, 3), t(2, 1, 1, 2, 1, 3)], 2),
    },
    "vstack": {
        "vectors": lambda t: ([t(4), t(8)[::2], t(4)],),
        "scalars": lambda t: ([t(), t(1), t(2, 1)],),
        "mixed": lambda t: ([t(3), t(3, 2).T, t(0, 3)],),
        "three_dims": lambda t: ([t(1, 2, 3), t(2, 2, 3)],),
        "empty_vectors": lambda t: ([t(0), t(0)],),
    },
    "gather": {
        "rows": lambda t: (t(5, 3), ints([4, 0, 4, -1, -5])),
        "middle": lambda t: (t(2, 4, 3), ints([[3, 0], [1, 1]], torch.int32), 1),
        "last": lambda t: (t(3, 5), ints([1, 9, 4, 9, 0, 9])[::2], -1),
        "scalar_index": lambda t: (t(3, 4), ints(2), 1),
        "batched": lambda t: (t(2, 4, 3), ints([[3, 0, 3], [1, 2, -1]]), 1, 1),
        "batched_apart": lambda t: (t(2, 3, 4), ints([[3, 0], [1, 2]]).T, 2, -1),
        "only_batches": lambda t: (t(2, 2, 3), ints([[2, 0], [1, 1]]), 2, 2),
        "zero": lambda t: (t(3, 2), ints([3, -1, -4, 0, 2**32 + 1]), 0, 0, "zero"),
        "pad": lambda t: (t(3, 2), ints([-1, 2, 3, 0, -(2**63)]), 0, 0, "pad"),
        "strict": lambda t: (t(3, 2), ints([2, 0, 2]), 0, 0, "strict"),
        "transposed": lambda t: (t(4, 5).T, ints([2]).expand(3)),
        "no_index": lambda t: (t(3, 2), ints([])),
        "no_rows": lambda t: (t(0, 2), ints([0, -1]), 0, 0, "zero"),
        "no_columns": lambda t: (t(3, 0), ints([2, -3])),
    },
    "scatter_sum": {
        "rows": lambda t: (t(5, 3), ints([3, 0, 3, -1, -4]), 4),
        "middle": lambda t: (t(2, 2, 2, 3), ints([[2, 0], [1, 2]], torch.int32), 4, 1),
        "last": lambda t: (t(3, 4), ints([1, 1, 0, 1]), 2, -1),
        "scalar_index": lambda t: (t(3), ints(2), 4, 1),
        "batched": lambda t: (t(2, 3, 2), ints([[3, 0, 3], [1, 2, -1]]), 4, 1, 1),
        "batched_apart": lambda t: (t(2, 3, 2), ints([[3, 0], [3, 2]]).T, 4, 2, -1),
        "zero": lambda t: (t(5, 2), ints([3, -1, -4, 0, 2**32 + 1]), 3, 0, 0, "zero"),
        "pad": lambda t: (t(4), ints([-1, 2, 3, 2]), 3, 0, 0, "pad"),
        "transposed": lambda t: (t(3, 4).T, ints([1, 0, 1, 1]), 2),
        "broadcast": lambda t: (t(1, 1).expand(4, 3), ints([2, 0, 2, 2]), 3),
        "no_index": lambda t: (t(0, 2), ints([]), 3),
        "no_rows": lambda t: (t(2, 2), ints([0, -1]), 0, 0, 0, "pad"),
    },
    "matmul": {
        "plain": lambda t: (t(5, 3), t(3, 6)),
        "transpose_a": lambda t: (t(3, 5), t(3, 2), t(2), True),
        "transpose_b": lambda t: (t(2, 3), t(4, 3), t(2, 1), False, True),
        "transpose_both": lambda t: (t(3, 3), t(3, 3), t(3, 3), True, True),
        "dot": lambda t: (t(4), t(4), t(), True, True),
        "vector_left": lambda t: (t(3), t(2, 3, 4), t(2, 1), True),
        "vector_right": lambda t: (t(2, 3, 4), t(3), t(4), True, True),
        "batched": lambda t: (t(2, 3, 4), t(2, 4, 2), t(2, 1, 2)),
        "shared_right": lambda t: (t(2, 3, 4), t(5, 4), t(5), False, True),
        "shared_left": lambda t: (t(4, 3), t(2, 4, 2), t(), True),
        "broadcast_batches": lambda t: (t(2, 1, 2, 2, 3), t(3, 1, 3, 2), t(3, 1, 1, 2)),
        "one_batch_shared": lambda t: (t(3, 1, 4), t(1, 4, 2), t(1)),
        "middle_batch_shared": lambda t: (t(2, 1, 4, 3), t(2, 3, 2, 4), t(1), True, True),
        "strided": lambda t: (t(6, 6)[::2, 1::2], t(1, 4).expand(3, 4), t(8)[::2]),
        "no_rows": lambda t: (t(0, 4), t(4, 3), t(3)),
        "no_depth": lambda t: (t(2, 0), t(0, 3), t(3)),
        "no_depth_or_bias": lambda t: (t(2, 0), t(0, 3)),
        "relu": lambda t: (t(3), t(2, 3, 4), t(4), False, False, "relu"),
        "packed": lambda t: _packed(_mxfp4(4), [t(2, 32)], (t(4), False, True, "relu")),
        "packed_stack": lambda t: _packed(_mxfp4(2, 3), [t(3, 2)], (None, True, False, "none")),
    },
    "grouped_matmul": {
        "plain": lambda t: (t(6, 3), t(2, 3, 4), ints([2, 6])),
        "index": lambda t: (
            t(4, 3),
            t(3, 3, 2),
            ints([1, 4, 6]),
            ints([3, 0, 0, -1, 2, 3]),
            t(3, 2),
        ),
        "transposed": lambda t: (
            t(3, 5).T,
            t(2, 4, 3),
            ints([3, 5], torch.int32),
            None,
            t(2, 4),
            True,
        ),
        "empty_groups": lambda t: (t(4, 2), t(5, 2, 3), ints([0, 3, 3, 4, 4]), None, t(5, 3)),
        "one_group": lambda t: (t(3, 1), t(1, 1, 1), ints([7]), ints([1], torch.int32).expand(7)),
        "spare_rows": lambda t: (
            t(3, 2),
            t(2, 2, 3),
            ints([1, 9, 2])[::2],
            ints([2, 1, 0, 1]),
            t(2, 3),
        ),
        "pad": lambda t: (
            t(3, 2),
            t(2, 3, 2),
            ints([2, 4]),
            ints([-1, 2, 3, 0]),
            t(2, 3),
            True,
            "pad",
        ),
        "zero": lambda t: (
            t(3, 2),
            t(1, 2, 3).expand(2, 2, 3),
            ints([2, 4]),
            ints([-1, -4, 3, 0]),
            None,
            False,
            "zero",
        ),
        "no_rows": lambda t: (t(0, 2), t(2, 2, 3), ints([0, 0]), None, t(2, 3)),
        "no_groups": lambda t: (t(2, 2), t(0, 2, 3), ints([])),
        "packed": lambda t: _packed(
            _mxfp4(2, 2),
            [t(2, 32)],
            (ints([1, 3]), ints([1, 0, 1]), t(2, 2), True, "raise", "relu"),
        ),
        "no_depth": lambda t: (t(3, 0), t(2, 0, 3), ints([1, 2]), None, t(2, 3)),
        "relu": lambda t: (
            t(4, 3),
            t(2, 3, 2),
            ints([1, 3]),
            None,
            t(2, 2),
            False,
            "raise",
            "relu",
        ),
    },
    "moe": {
        "plain": lambda t: (*_layer(t, 2), None, None, False, "relu"),
        "absent_experts": lambda t: (
            *(t(3, 2).T, t(3, 2, 3), t(3, 3, 2)),
            *(ints([[2, -1], [0, 3], [9, 0]], torch.int32).T, t(3, 2).T),
            *(t(3, 2), t(3, 3), True, "none"),
        ),
        "no_tokens": lambda t: (t(0, 2), t(2, 2, 2), t(2, 1, 2), ints([]).view(0, 2), t(0, 2)),
    },
    "sort_index": {
        "plain": lambda t: (ints([2, 0, -1, 2, 0]), 4),
        "pad": lambda t: (ints([[1, -1, 0], [3, 1, 0]], torch.int32).T, 3, "pad"),
        "no_index": lambda t: (ints([]), 2),
    },
    # A mean or a tie is exact among 1, 2 or 4 entries.
    "gather_reduce": {
        "plain": lambda t: (t(4, 3), ints([2, 2, 5]), ints([3, 0, -1, 2, 2, 1]), t(6)),
        "segments": lambda t: (t(2, 6).T, ints([0, 4, 5], torch.int32), None, None, "mean"),
        "heads": lambda t: (t(3, 2, 2), ints([2, 3]), ints([2, 0, 2]), t(2, 3).T, "mean", "strict"),
        "max": lambda t: (t(3, 4)[:, ::2], ints([2, 2, 4]), ints([0, 2, 1, -1]), t(4), "max"),
        "min": lambda t: (t(5), ints([1, 9, 3])[::2], None, None, "min"),
        "pad": lambda t: (t(3, 2), ints([2, 4]), ints([-1, 2, 3, 0]), None, "mean", "pad"),
        "zero": lambda t: (t(3, 2), ints([2, 3]), ints([-1, 1, -4]), t(3, 2), "min", "zero"),
        "no_entries": lambda t: (t(3, 2), ints([0, 0]), ints([]), None, "max"),
        "no_groups": lambda t: (t(3, 2), ints([])),
        "no_columns": lambda t: (t(3, 0), ints([2]), ints([2, 0]), t(2)),
    },
    "segment_softmax": {
        "single_entries": lambda t: (t(3, 3).T, ints([1, 1, 2])),
        "no_rows": lambda t: (t(0, 2), ints([0], torch.int32)),
    },
    "embedding_bags": {
        "plain": lambda t: ([t(4, 3), t(4, 2)], ints([2, 2, 3, 5]), ints([3, 0, 2, 2, 1]), t(5)),
        "mean": lambda t: (
            [t(2, 3).T, t(3, 4)[:, ::2]],
            *(ints([4, 9, 6], torch.int32)[::2], ints([2, 0, 2, 1, 1, 0], torch.int32)),
            *(None, "mean"),
        ),
        "no_rows_or_columns": lambda t: (
            [t(0, 2), t(3, 0), t(3, 1)],
            *(ints([0, 2, 3]), ints([2, 0, 1]), t(3)),
        ),
        "no_entries": lambda t: ([t(3, 2)], ints([0, 0]), ints([])),
        "no_samples": lambda t: ([t(3, 2), t(1, 1)], ints([]), ints([])),
    },
    "linear_cross_entropy": {
        "sum": lambda t: _head(t, t(5, 2), ints([3, 0, -100, 1, 3]), "sum"),
        "mean": lambda t: _head(t, t(2, 5).T, ints([3, 0, 2, 1, 3], torch.int32), "mean", 2),
        "none": lambda t: _head(t, t(2, 3, 2), ints([[3, 0], [2, -100], [1, 1]]).T, "none"),
        "one_token": lambda t: _head(t, t(2), ints(1), "mean"),
        "no_tokens": lambda t: _head(t, t(0, 2), ints([]), "sum"),
    },
    "_grouped_outer": {
        "plain": lambda t: (t(6, 3), t(6, 2), ints([2, 2, 5])),
        "index": lambda t: (t(3, 4), t(2, 5).T, ints([3, 5]), ints([2, 2, -1, 0, 1]), True),
        "pad": lambda t: (t(3, 2), t(4, 3), ints([1, 4]), ints([-1, 2, 3, 0]), False, "pad"),
        "no_rows": lambda t: (t(0, 2), t(0, 3), ints([0, 0])),
    },
}

# No input makes these exact, so test_smooth_samples.py has tests of its own for them.
_SMOOTH_CALLS = {
    "matmul": {
        "gelu": lambda t: (t(3), t(2, 3, 4), t(4), False, False, "gelu"),
        "silu": lambda t: (t(2, 3, 4), t(4), t(), False, False, "silu"),
        "swiglu": lambda t: (t(2, 3, 4), t(6, 4), t(3, 1), False, True, "swiglu"),
    },
    "grouped_matmul": {
        "geglu_tanh": lambda t: (
            *(t(3, 2), t(2, 4, 2), ints([2, 3]), ints([-1, 2, 0, 1])),
            *(t(2, 4), True, "pad", "geglu_tanh"),
        ),
    },
    "moe": {
        "swiglu": lambda t: (*_layer(t, 4), t(3, 4), t(3, 4)),
        "gelu_tanh": lambda t: (*_layer(t, 2), None, t(3, 4), False, "gelu_tanh"),
        "swiglu_oai": lambda t: (*_layer(t, 4), t(3, 4), None, False, "swiglu_oai", 1.1),
        "relu2": lambda t: (t(3, 4) / 4, *_layer(t, 2)[1:], None, None, False, "relu2"),
    },
    "gather_reduce": {
        "thirds": lambda t: (t(3, 2), ints([3, 4]), ints([2, 0, 2, 1]), t(4), "mean"),
    },
    "segment_softmax": {
        "columns": lambda t: (t(7, 2), ints([3, 3, 6])),
    },
    "linear_cross_entropy": {
        "plain": lambda t: (t(5, 3), t(7, 3), ints([6, 0, -100, 2, 2])),
        "capped": lambda t: (t(3, 2), t(2, 5).T, ints([4, 0, 1]), t(5), "none", 1, 0.25, 0.5, 2.0),
        "smoothed": lambda t: (t(2, 2, 3), t(3, 3), ints([[2, 0], [1, 1]]), t(3), "sum", -1, 0.1),
    },
}

OPS = list(_CALLS)
DIFFERENTIABLE_OPS = [op for op in OPS if op != "sort_index"]
COPYING_OPS = ["split", "split_equal", "concat", "vstack", "gather"]
MULTIPLYING_OPS = ["matmul", "grouped_matmul", "_grouped_outer", "moe", "linear_cross_entropy"]
SEGMENT_OPS = ["gather_reduce", "segment_softmax"]


@dataclass(frozen=True)
class Sample:
    op: str
    name: str
    build: Callable

    def __str__(self):
        return f"{self.op}-{self.name}"

    @property
    def ours(self):
        return getattr(torch.ops.gpuops, self.op).default

    @property
    def reference(self):
        return getattr(reference, self.op)

    @property
    def multiplies(self):
        return self.op in MULTIPLYING_OPS

    @property
    def dtypes(self):
        return COPIED if self.op in COPYING_OPS else SUMMED if self.op == "scatter_sum" else FLOATS

    def arguments(self, dtype=torch.float32, device="cpu", fill=normal):
        """The same values on every call and device."""
        manual_seed(0)
        return moved(self.build(lambda *shape: fill(shape, dtype)), device)


SAMPLES, SMOOTH_SAMPLES = (
    [Sample(op, *call) for op, calls in table.items() for call in calls.items()]
    for table in (_CALLS, _SMOOTH_CALLS)
)


def for_python(op, arguments):
    """The function of `matmul` takes a quantised weight as one object."""
    if op != "matmul" or not arguments[7:]:
        return arguments
    return arguments[0], Quantized(arguments[1], *arguments[6:]), *arguments[2:6]


def each_sample(*ops):
    chosen = [sample for sample in SAMPLES if not ops or sample.op in ops]
    return pytest.mark.parametrize("sample", chosen, ids=str)


def over_values(arguments):
    """The differentiable tensors among `arguments`, as leaves, and bind(op), which takes them."""
    flat, structure = tree_flatten(arguments)
    places = [
        i
        for i, value in enumerate(flat)
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    ]

    def call(op, *values):
        replaced = dict(zip(places, values, strict=True))
        return op(*tree_unflatten([replaced.get(i, old) for i, old in enumerate(flat)], structure))

    return [flat[i].detach().requires_grad_() for i in places], lambda op: partial(call, op)
