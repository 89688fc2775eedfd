"""embedding_bags: its sparse gradients, its errors and its hard cases."""

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from support import reference
from support.compiling import fresh_compiler
from support.devices import only
from support.errors import endless, t
from support.kernels import traced
from support.samples import ints
from support.tensors import (
    assert_equal,
    assert_same_bits,
    dense_on_cpu,
    each_float,
    moved,
    small_integers,
)
from torch.nn import functional

import torch_gpuops as gpuops

with_sparse_tensors = only("cpu", "cuda")


def call(shapes, dtype=torch.float32, device="cpu", batch=5):
    """Tables that train, with ends and ids for them."""
    lengths = torch.randint(4, (len(shapes), batch))
    ids = [
        torch.randint(rows, (n,))
        for (rows, _), n in zip(shapes, lengths.sum(1).tolist(), strict=True)
    ]
    tables = [small_integers(shape, dtype).to(device).requires_grad_() for shape in shapes]
    return tables, lengths.flatten().cumsum(0).to(device), torch.cat(ids).to(device)


def outcome(function, tables, *rest):
    result = function(tables, *rest)
    torch.manual_seed(1)
    seed = small_integers(result.shape, result.dtype).to(result.device)
    leaves = [each for each in (*tables, *rest) if getattr(each, "requires_grad", False)]
    return [result, *torch.autograd.grad(result, leaves, seed)]


def expected_of(tables, *rest):
    on_cpu = [each.detach().cpu().requires_grad_(each.requires_grad) for each in tables]
    return outcome(reference.embedding_bags, on_cpu, *(each.cpu() for each in rest))


@each_float
def test_widths_at_the_edges(dtype, device):
    given = call([(9, 1), (4, 6), (7, 1280), (3, 4100)], dtype, device)
    assert_equal(outcome(gpuops.embedding_bags, *given), expected_of(*given))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_it_is_pytorchs_bags_side_by_side(reduce):
    tables, ends, ids = call([(9, 5), (4, 8)], torch.float64)
    starts = torch.cat([ints([0]), ends])

    def looped(tables):
        pieces = (
            (ids[starts[5 * f] : starts[5 * f + 5]], starts[5 * f : 5 * f + 5]) for f in (0, 1)
        )
        return torch.cat(
            [
                functional.embedding_bag(own, table, firsts - firsts[0], mode=reduce)
                for table, (own, firsts) in zip(tables, pieces, strict=True)
            ],
            1,
        )

    found = outcome(gpuops.embedding_bags, tables, ends, ids, None, reduce)
    torch.testing.assert_close(found, outcome(looped, tables))


@pytest.mark.parametrize("batch", [0, 1, 300])
def test_a_sparse_gradient_has_one_row_for_each_distinct_id(batch, device):
    tables, ends, ids = call([(900, 5), (4, 8), (50, 0), (70, 3)], device=device, batch=batch)
    weights = small_integers(ids.shape, torch.float32).to(device)
    _, *found = outcome(gpuops.embedding_bags, tables, ends, ids, weights, "sum", True)
    assert_equal([*map(dense_on_cpu, found)], expected_of(tables, ends, ids, weights)[1:])
    owners = torch.searchsorted(ends.cpu(), torch.arange(len(ids)), right=True)
    for f, gradient in enumerate(found):
        assert gradient.is_sparse and gradient.is_coalesced()
        assert_equal(gradient._indices()[0], ids.cpu()[owners // max(batch, 1) == f].unique())


@with_sparse_tensors
@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_that_is_listed_twice_and_one_that_is_frozen(sparse, device):
    (first, frozen, _), *lists = call([(9, 5), (4, 8), (9, 5)], device=device)
    tables = [first, frozen.requires_grad_(False), first]
    found = outcome(gpuops.embedding_bags, tables, *lists, None, "sum", sparse)
    assert_equal(
        [each.to_dense() for each in found], outcome(reference.embedding_bags, tables, *lists)
    )


def test_a_hot_row_is_summed_in_float32_to_the_same_bits(device):
    count = 3000 if device == "musa" else 100_000
    table = torch.ones(3, 8, dtype=torch.bfloat16).to(device).requires_grad_()
    lists = moved((torch.arange(1, count + 1), torch.ones(count, dtype=torch.int64)), device)
    seed = (torch.rand(count, 8) + 0.5).bfloat16()
    first, second = (
        torch.autograd.grad(gpuops.embedding_bags([table], *lists), table, seed.to(device))[0].cpu()
        for _ in range(2)
    )
    assert_same_bits(first, second)
    torch.testing.assert_close(first[1].double(), seed.double().sum(0), rtol=2**-8, atol=0)


@pytest.mark.large
@with_sparse_tensors
def test_tables_past_2_to_the_31_values_together(device):
    tables = [torch.zeros(2**20 + 9, 1024, dtype=torch.bfloat16, device=device) for _ in range(2)]
    tables.append(torch.zeros(2**21 + 9, 1024, dtype=torch.bfloat16, device=device))
    for f, table in enumerate(tables):
        table[-1] = f + 1
    lists = moved((ints([1, 2, 3]), ints([len(table) - 1 for table in tables])), device)
    result = gpuops.embedding_bags([each.requires_grad_() for each in tables], *lists, sparse=True)
    assert result.view(3, -1).float().mean(1).tolist() == [1, 2, 3]
    result.backward(result.detach())
    gpuops.optim.Adagrad(tables, lr=0.5, rowwise=True).step()
    assert [table[-2:].float().mean(1).tolist() for table in tables] == [
        [0, 0.5],
        [0, 1.5],
        [0, 2.5],
    ]


def test_backward_sorts_once(gpu):
    given = call([(900, 8)] * 6, device=gpu)
    result = gpuops.embedding_bags(*given)
    with torch.autograd.set_multithreading_enabled(False):
        _, kernels = traced(result.backward, torch.ones_like(result))
    assert kernels == {"entry_groups", "sort_radix", "table_sums"}


def test_ids_as_users_write_them():
    tables, ends, ids = call([(9, 5), (4, 8)])
    expected = gpuops.embedding_bags(tables, ends, ids)
    for convert in (
        torch.Tensor.tolist,
        torch.Tensor.short,
        lambda x: x.numpy().astype(numpy.uint32),
    ):
        assert_equal(gpuops.embedding_bags(iter(tables), convert(ends), convert(ids)), expected)
    assert_equal(gpuops.embedding_bags(torch.nn.ParameterList(tables), ends, ids), expected)


def test_autocast_leaves_the_dtype_of_the_tables():
    given = call([(9, 5), (4, 8)])
    with torch.autocast("cpu"):
        assert_equal(outcome(gpuops.embedding_bags, *given), expected_of(*given))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@fresh_compiler()
def test_sparse_gradients_when_compiled(backend):
    def function(*given):
        return gpuops.embedding_bags(*given, sparse=True).relu()

    given = call([(9, 5), (4, 8)])
    found = outcome(torch.compile(function, backend=backend), *given)
    assert found[1].is_sparse
    assert_equal(found, outcome(function, *given))


@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize("bad", [4, -1, 2**32])
def test_an_id_is_checked_against_its_own_table(bad, width):
    tables = [torch.ones(100, 2), torch.ones(4, width), torch.ones(100, 2)]
    message = f"gpuops::embedding_bags: id {bad} is out of range for table 1, which has 4 rows"
    with pytest.raises(IndexError, match=message):
        gpuops.embedding_bags(tables, [1, 2, 3], [99, bad, 99])


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([0, 2], "the last offset must be 3"),
        ([2, 1, 3, 3], "offset"),
        ([1, 4], "offset"),
        ([], "offset"),
    ],
)
def test_bad_offsets(ends, message):
    with pytest.raises((IndexError, RuntimeError), match=f"gpuops::embedding_bags: .*{message}"):
        gpuops.embedding_bags([torch.ones(4, 2)] * 2, ints(ends), [0, 1, 2])


def test_bad_arguments(refused):
    op, table, ends, ids = gpuops.embedding_bags, t(4, 2), ints([1, 2]), ints([0, 1])
    refused(op, [table] * 3, ints([2] * 8), ids)
    refused(op, table, ends, ids)
    refused(op, [], ends, ids)
    refused(op, [table, table.double()], ends, ids)
    refused(op, [table, t(4)], ends, ids)
    refused(op, [table.long()], ends, ids)
    refused(op, [table], ends.view(1, 2), ids)
    refused(op, [table], ends, ids, t(3))
    refused(op, [table], ends, ids, t(2, dtype=torch.float16))
    refused(op, [table], ends, ids, None, "max")
    refused(op, [endless(2**30, 1)] * 2, ends, ids)
    refused(op, [endless(1, 2**27)] * 2, ends, ids)
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::embedding_bags: offsets must hold one end for each of 3 tables and each sample, but has 8. If they start from 0, as FBGEMM's do, pass offsets[1:]
TypeError: gpuops::embedding_bags: tables must be a list of one or more tensors
TypeError: gpuops::embedding_bags: tables must be a list of one or more tensors
RuntimeError: gpuops::embedding_bags: each table must be float32, not float64
RuntimeError: gpuops::embedding_bags: each table must be [rows, width], but table 1 has shape [4]
RuntimeError: gpuops::embedding_bags: each table must be float16, bfloat16, float32 or float64, not int64
RuntimeError: gpuops::embedding_bags: offsets must have one dimension, but has shape [1, 2]
RuntimeError: gpuops::embedding_bags: weights must be [ids] = [2], but has shape [3]
RuntimeError: gpuops::embedding_bags: weights must be float32 or have the tables' dtype, float32, but are float16
RuntimeError: gpuops::embedding_bags: reduce must be 'sum' or 'mean', not 'max'
RuntimeError: gpuops::embedding_bags: the tables must have under 2^31 rows together, but have 2147483648
RuntimeError: gpuops::embedding_bags: the widths must add up to under 2^28, but add up to 268435456""",
    )
