"""One piece of work, our way and PyTorch's ways."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]

# The relative error of a result, beyond which it is wrong: two roundings, or a long float sum.
_MAX_ERROR = {
    torch.bfloat16: 2**-8,
    torch.float16: 2**-11,
    torch.float32: 1e-5,
    torch.float64: 1e-13,
}


@dataclass
class Case:
    make_inputs: Callable[[], tuple[Any, ...]]
    ours: Function
    # The first is the one that torch.compile is given, unless there is a `to_compile`.
    peers: dict[str, Function]
    moved_bytes: int
    # For sums: the result in a wider type. Copies must equal the first peer's result.
    reference: Function | None = None
    products: int = 0
    compiles: bool = True
    to_compile: Function | None = None
    # Reports every rival's peak memory, results included.
    compares_memory: bool = False
    # For a whole model, all of whose memory counts: gives ours and the peer, both compiled.
    compile_model: Callable[[], tuple[Function, Function]] | None = None
    # It is timed as a model is, though it is never compiled.
    is_step: bool = False
    max_error: float | None = None
    # How many of the first inputs get a gradient, in the row with backward.
    leaves: int = 2
    # Peers that have no backward, and peers that a graph cannot capture.
    without_backward: tuple[str, ...] = ()
    without_graph: tuple[str, ...] = ()
    # With backward: compiles the first peer's forward, and gives the whole step.
    compile_step: Callable[[], Function] | None = None
    # The class of rows that it is summed up with, and the value that GPUOPS_MATMUL has for it.
    group: str = ""
    multiplier: str | None = None

    @property
    def is_model(self) -> bool:
        return self.is_step or self.compile_model is not None

    def check(self, result: Any, inputs: tuple[Any, ...]) -> None:
        expected = (self.reference or next(iter(self.peers.values())))(*inputs)
        for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            if self.reference is None:
                is_right = torch.equal(got, wanted)
            else:
                most = self.max_error or _MAX_ERROR[got.dtype]
                is_right = (
                    got.shape == wanted.shape and (got - wanted).norm() <= most * wanted.norm()
                )
            if not is_right:
                raise AssertionError("our result differs from the reference")


@dataclass(frozen=True)
class Data:
    """Makes random inputs on a device."""

    device: str
    dtype: torch.dtype

    def __call__(self, *shape: int, offset: int = 0) -> Tensor:
        count = torch.Size(shape).numel() + offset
        flat = torch.empty(count, dtype=self.dtype, device=self.device)
        flat = flat.normal_() if self.dtype.is_floating_point else flat.random_(1, 127)
        return flat[offset:].view(shape)

    def index(self, bound: int, *shape: int, pattern: str = "uniform") -> Tensor:
        """`pattern` is uniform, skewed (P(i) falls as 1/i) or hot (half go to one row)."""
        uniform = torch.randint(bound, shape, device=self.device)
        chance = torch.rand(shape, dtype=torch.float64, device=self.device)
        if pattern == "skewed":
            return ((bound + 1) ** chance).long().sub(1).clamp(max=bound - 1)
        return torch.where(chance < 0.5, bound // 2, uniform) if pattern == "hot" else uniform
