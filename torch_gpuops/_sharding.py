"""Rules for DTensor.

A rule labels dimensions, as einsum does. A label may be sharded on every tensor that has it,
with the others whole. If the result lacks it, each device holds a partial sum. None is not a label.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import (
    OpSchema,
    OpStrategy,
    RuntimeSchemaInfo,
    TupleStrategy,
)
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

_ops = torch.ops.gpuops
_Labels: TypeAlias = Sequence[Hashable]
_Shape: TypeAlias = torch.Size


class _Labelling(NamedTuple):
    result: _Labels
    inputs: list[_Labels]
    # The last input, if there is a bias. It must count once in a sum over devices.
    bias: _Labels | None = None
    # How many results there are, if they come as a list.
    pieces: int | None = None

    def choices(self) -> list[list[Placement | None]]:
        """For one dimension of the mesh: the placement of the result, then of each input."""

        def place(labels: _Labels, label: Hashable, otherwise: Placement) -> Placement:
            return Shard(labels.index(label)) if label in labels else otherwise

        biases = [] if self.bias is None else [self.bias]
        choices: list[list[Placement | None]] = [[Replicate()] * (1 + len(self.inputs + biases))]
        for label in dict.fromkeys(x for labels in self.inputs for x in labels if x is not None):
            lacking = Replicate() if label in self.result else Partial()
            choices.append(
                [
                    place(self.result, label, lacking),
                    *(place(labels, label, Replicate()) for labels in self.inputs),
                    *(place(labels, label, lacking) for labels in biases),
                ]
            )
        return choices


def _shapes_in(argument: Any) -> Any:
    if isinstance(argument, TupleStrategy):
        return [_shapes_in(child) for child in argument.children]
    return argument.shape if isinstance(argument, OpStrategy) else argument


def _rule_for(op: torch._ops.OpOverloadPacket) -> Callable[[Callable[..., _Labelling]], None]:
    def register(rule: Callable[..., _Labelling]) -> None:
        def strategy(call: OpSchema) -> OpStrategy:
            labelling = rule(*map(_shapes_in, call.args_schema))
            mesh = call.get_mesh_from_args()
            options = expand_to_full_mesh_op_strategy(mesh, call, labelling.choices())
            if labelling.pieces is not None:
                for option in options.strategies:
                    spec = option.output_spec
                    option.output_specs = tuple(copy.copy(spec) for _ in range(labelling.pieces))
            return options

        # Every argument after the first may change the answer, so all are in the cache's key.
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            op.default, strategy, RuntimeSchemaInfo(static_argnum=1, needs_pytree=True)
        )

    return register


def _all_but(dim: int, rank: int) -> list[Hashable]:
    return [None if d == dim % rank else d for d in range(rank)]


@_rule_for(_ops.split)
def _split(x: _Shape, sizes: Sequence[int], dim: int = 0) -> _Labelling:
    return _Labelling(_all_but(dim, len(x)), [_all_but(dim, len(x))], pieces=len(sizes))


@_rule_for(_ops.split_equal)
def _split_equal(x: _Shape, count: int, dim: int = 0) -> _Labelling:
    return _Labelling(_all_but(dim, len(x)), [_all_but(dim, len(x))], pieces=count)


@_rule_for(_ops.concat)
def _concat(tensors: list[_Shape], dim: int = 0) -> _Labelling:
    labels = _all_but(dim, max(map(len, tensors)))
    return _Labelling(labels, [labels if len(each) == len(labels) else [] for each in tensors])


@_rule_for(_ops.vstack)
def _vstack(tensors: list[_Shape]) -> _Labelling:
    labels = _all_but(0, max(2, *map(len, tensors)))
    if not all(tensors):  # a scalar has no dimension to shard
        labels = [None, None]
    return _Labelling(labels, [labels[len(labels) - len(each) :] for each in tensors])


def _indexing(rank: int, index: _Shape, dim: int, batch_dims: int) -> list[_Labels]:
    """Labels for the tensor that is indexed, for the index, and for the slices that it picks."""
    indexed, dim = _all_but(dim, rank), dim % rank
    picking = [f"pick {d}" for d in range(len(index))][batch_dims:]
    batches = indexed[: len(index) - len(picking)]
    return [indexed, [*batches, *picking], [*indexed[:dim], *picking, *indexed[dim + 1 :]]]


@_rule_for(_ops.gather)
def _gather(x: _Shape, index: _Shape, dim: int = 0, batch_dims: int = 0, *_: str) -> _Labelling:
    indexed, positions, picked = _indexing(len(x), index, dim, batch_dims)
    return _Labelling(picked, [indexed, positions])


@_rule_for(_ops.scatter_sum)
def _scatter_sum(
    src: _Shape, index: _Shape, size: int, dim: int = 0, batch_dims: int = 0, *_: str
) -> _Labelling:
    rank = len(src) - len(index[batch_dims:]) + 1
    indexed, positions, picked = _indexing(rank, index, dim, batch_dims)
    return _Labelling(indexed, [picked, positions])


def _broadcast(labels: _Labels, shape: Sequence[int]) -> list[Hashable]:
    """The last of `labels` that `shape` has, without those that it is repeated along."""
    own = labels[len(labels) - len(shape) :]
    return [None if length == 1 else label for label, length in zip(own, shape, strict=True)]


@_rule_for(_ops.matmul)
def _matmul(
    a: _Shape,
    b: _Shape,
    bias: _Shape | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> _Labelling:
    batch = list(range(max(len(a), len(b)) - 2))

    def factor(shape: _Shape, sides: str) -> _Labels:
        return ["k"] if len(shape) == 1 else [*_broadcast(batch, shape[:-2]), *sides]

    result = [*batch, *"m" * (len(a) > 1), *"n" * (len(b) > 1)]
    inputs = [factor(a, "km" if transpose_a else "mk"), factor(b, "nk" if transpose_b else "kn")]
    return _Labelling(result, inputs, None if bias is None else _broadcast(result, bias))


def _grouping(index: _Shape | None) -> list[_Labels]:
    """Offsets count all rows, so neither they, the index, the rows nor the groups are sharded."""
    return [[None]] * (1 if index is None else 2)


@_rule_for(_ops.grouped_matmul)
def _grouped_matmul(
    x: _Shape,
    weight: _Shape,
    offsets: _Shape,
    index: _Shape | None = None,
    bias: _Shape | None = None,
    transpose_weight: bool = False,
    *_: str,
) -> _Labelling:
    inputs = [[None, "k"], [None, *("nk" if transpose_weight else "kn")], *_grouping(index)]
    return _Labelling([None, "n"], inputs, None if bias is None else [None, "n"])


@_rule_for(_ops._grouped_outer)
def _grouped_outer(
    x: _Shape,
    y: _Shape,
    offsets: _Shape,
    index: _Shape | None = None,
    transpose: bool = False,
    *_: str,
) -> _Labelling:
    result = [None, *("nk" if transpose else "kn")]
    return _Labelling(result, [[None, "k"], [None, "n"], *_grouping(index)])
