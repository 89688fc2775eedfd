"""The gpuops backend on grouped products."""

from functools import partial

import pytest
import torch
from support.backend import (
    EDGES,
    NODES,
    WIDTH,
    kernels_of,
)
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.tensors import small_integers
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("new_graphs")


def like_transformers(rows, mask):
    rows.masked_fill_(mask, 0.0)
    return rows.to(rows.dtype)


def with_an_unused_fill(rows, mask):
    rows.masked_fill(mask, 0)
    return rows


def with_a_fill_through_its_result(rows, mask):
    rows.masked_fill_(mask, 0).add_(1)
    return rows


def with_a_fill_without_gradient(rows, mask):
    with torch.no_grad():
        rows.masked_fill_(mask, 0)
    return rows


# What happens to the gathered rows, given a mask of them, and whether the product is then ours.
PREPARATIONS = {
    "plain": (lambda rows, mask: rows, True),
    "like_transformers": (like_transformers, True),
    "filled": (lambda rows, mask: torch.masked_fill(rows, mask, value=0), True),
    "chained": (lambda rows, mask: rows.masked_fill_(mask, 0), True),
    "one_mark": (lambda rows, mask: rows.masked_fill(mask[1:2], 0), True),
    "ones": (lambda rows, mask: rows.masked_fill(mask, 1), False),
    "columns": (lambda rows, mask: rows.masked_fill(mask[:WIDTH].T, 0), False),
    "twice": (lambda rows, mask: rows.masked_fill_(mask, 0).masked_fill_(mask.roll(1), 0), False),
    "unused_fill": (with_an_unused_fill, True),
    "fill_and_write": (with_a_fill_through_its_result, False),
    "fill_without_gradient": (with_a_fill_without_gradient, True),
}


def experts(prepare, x, w, source):
    offsets = torch.tensor([5, EDGES], dtype=torch.int32, device=x.device)
    rows = prepare(x[source], (source % 3 == 0)[:, None])
    return functional.grouped_mm(rows, w.mT, offs=offsets)


def inputs_of_experts(device="cpu"):
    if not hasattr(functional, "grouped_mm"):
        pytest.skip("this torch has no grouped product on the CPU")
    x, w = (small_integers(shape, torch.bfloat16, 1) for shape in ((NODES, WIDTH), (2, 8, WIDTH)))
    source = torch.arange(EDGES) % (2 * NODES) - NODES
    return x.to(device).requires_grad_(), torch.nn.Parameter(w.to(device)), source.to(device)


def is_rewritten(function, arguments, **options):
    """In inference. In training, backward saves the gathered rows, so there is nothing to gain."""
    compiled = torch.compile(function, backend="gpuops", fullgraph=True, **options)
    kernels_of(function, arguments, compiled, rtol=0, atol=0)
    with torch.no_grad():
        found, kernels = traced(compiled, *arguments)
        assert torch.equal(found, function(*arguments))
    return any("grouped" in name for name in kernels)


@pytest.mark.parametrize("name", PREPARATIONS)
def test_a_grouped_product_takes_in_its_gather(name, rewritten):
    prepare, is_ours = PREPARATIONS[name]
    assert is_rewritten(partial(experts, prepare), inputs_of_experts()) == is_ours


def test_a_mask_counts_as_it_was_at_the_fill(rewritten):
    def prepare(rows, mask):
        rows.masked_fill_(mask, 0)
        mask.logical_not_()
        return rows

    function, arguments = partial(experts, prepare), inputs_of_experts()
    with torch.no_grad():
        found, kernels = traced(torch.compile(function, backend="gpuops"), *arguments)
        assert torch.equal(found, function(*arguments)) and "grouped_rows" in kernels


def test_masked_rows_are_still_checked(rewritten):
    x, w, source = inputs_of_experts()
    compiled = torch.compile(partial(experts, like_transformers), backend="gpuops")
    with pytest.raises(IndexError, match="out of bounds"), torch.no_grad():
        compiled(x, w, source + NODES)


@only("cpu", "cuda")
@fresh_compiler()
def test_with_generated_code(device):
    assert is_rewritten(
        partial(experts, like_transformers), inputs_of_experts(device), dynamic=True
    )


@pytest.mark.parametrize(("least", "is_ours"), [(EDGES * WIDTH, True), (EDGES * WIDTH + 1, False)])
def test_hopper_leaves_short_gathers_of_experts(least, is_ours, sm90, rewritten, monkeypatch):
    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setattr("torch_gpuops._switch.choice._LARGE_EXPERT_LOOKUP", least)
    assert is_rewritten(partial(experts, like_transformers), inputs_of_experts(sm90)) == is_ours
