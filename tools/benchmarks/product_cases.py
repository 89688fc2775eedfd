"""matmul and grouped_matmul against their peers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import torch_gpuops as gpuops

from .case import Case, Data, Function


def _wider(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.float() if tensor.itemsize == 2 else tensor.double()


def matmul(
    data: Data,
    m: int,
    n: int,
    k: int,
    layout: str = "nn",
    bias: bool = False,
    batch: tuple[int, ...] = (),
    offset: int = 0,
) -> Case:
    """Each letter of `layout` is t if that operand is stored transposed."""
    transpose_a, transpose_b = (letter == "t" for letter in layout)

    def make_inputs() -> tuple[Any, ...]:
        a = data(*batch, *((k, m) if transpose_a else (m, k)), offset=offset)
        b = data(*batch, *((n, k) if transpose_b else (k, n)))
        # The peers get their transposed views for free.
        return (
            a,
            b,
            data(n) if bias else None,
            a.mT if transpose_a else a,
            b.mT if transpose_b else b,
        )

    def plain(_a: Any, _b: Any, addend: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        if addend is None:
            return torch.matmul(left, right)
        return (torch.baddbmm if batch else torch.addmm)(addend, left, right)

    def with_numpy(_a: Any, _b: Any, addend: Tensor | None, left: Tensor, right: Tensor) -> Any:
        product = left.numpy() @ right.numpy()
        return product if addend is None else product.__iadd__(addend.numpy())

    peers: dict[str, Function] = {"torch": plain}
    if data.device == "cpu" and data.dtype.itemsize >= 4:
        peers["numpy"] = with_numpy
    count = torch.Size(batch).numel()
    return Case(
        make_inputs,
        lambda a, b, addend, *_: gpuops.matmul(a, b, addend, transpose_a, transpose_b),
        peers,
        count * (m * k + k * n + m * n) * data.dtype.itemsize,
        lambda _a, _b, *rest: plain(None, None, *map(_wider, rest)),
        count * m * n * k,
    )


def grouped_matmul(data: Data, rows: int, stored: int, groups: int, k: int, n: int) -> Case:
    """Weights are [G, N, K], and the lengths of groups differ up to sixfold."""
    shares = 1 + 5 * torch.rand(groups, generator=torch.Generator().manual_seed(0))
    ends = (shares.cumsum(0) / shares.sum() * rows).round().int()
    lengths = ends.diff(prepend=ends.new_zeros(1)).tolist()

    def loop(x: Tensor, weight: Tensor, _offsets: Tensor, index: Tensor) -> Tensor:
        pieces = x.index_select(0, index).split(lengths)
        return torch.cat([p @ w.T for p, w in zip(pieces, weight.unbind(), strict=True)])

    def fused(x: Tensor, weight: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
        return torch._grouped_mm(x.index_select(0, index), weight.mT, offsets)

    has_fused = data.device == "cuda" and data.dtype == torch.bfloat16
    return Case(
        lambda: (
            data(stored, k),
            data(groups, n, k),
            ends.to(data.device),
            data.index(stored, rows),
        ),
        lambda x, weight, offsets, index: gpuops.grouped_matmul(
            x, weight, offsets, index, None, True
        ),
        {"_grouped_mm": fused, "loop": loop} if has_fused else {"loop": loop},
        (min(rows, stored) * k + groups * k * n + rows * n) * data.dtype.itemsize,
        lambda x, weight, *rest: loop(_wider(x), _wider(weight), *rest),
        rows * k * n,
    )


def with_backward(case: Case) -> Case:
    """Forward, and then the gradients of the first inputs."""

    def make_inputs() -> tuple[Any, ...]:
        inputs = case.make_inputs()
        return torch.randn_like(case.ours(*inputs)), *inputs

    def both_ways(function: Function) -> Function:
        def run(gradient: Tensor, *inputs: Any) -> Any:
            leaves = [each.detach().requires_grad_() for each in inputs[: case.leaves]]
            result = function(*leaves, *inputs[case.leaves :])
            return torch.autograd.grad(result, leaves, gradient.to(result.dtype))

        return run

    assert case.reference
    peers = {name: peer for name, peer in case.peers.items() if name not in case.without_backward}
    first = case.to_compile or next(iter(peers.values()))
    return replace(
        case,
        make_inputs=make_inputs,
        ours=both_ways(case.ours),
        peers={name: both_ways(peer) for name, peer in peers.items()},
        reference=both_ways(case.reference),
        moved_bytes=3 * case.moved_bytes,
        products=3 * case.products,
        compile_step=lambda: both_ways(torch.compile(first, dynamic=False)),
    )
