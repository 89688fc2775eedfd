"""nn.EmbeddingBags, beside a loop over its bags."""

import copy
import pickle

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from torch import nn

import torch_gpuops as gpuops

BATCH = 4


def make_bags(device="cpu", last=None, **options):
    options = {"mode": "sum", "dtype": torch.float64} | options
    bags = [nn.EmbeddingBag(9, 5, **options), nn.EmbeddingBag(30, 8, **options)]
    return nn.ModuleList([*bags, nn.EmbeddingBag(4, 1, **options | (last or {}))]).to(device)


def make_lists(bags):
    lengths, device = torch.randint(4, (len(bags), BATCH)), bags[0].weight.device
    ids = [torch.randint(4, (int(own.sum()),)).to(device) for own in lengths]
    starts = nn.functional.pad(lengths.cumsum(1), (1, 0)).to(device)
    return ids, [
        own[: BATCH + bag.include_last_offset] for own, bag in zip(starts, bags, strict=True)
    ]


def flat(ids, starts):
    firsts = [sum(map(len, ids[:f])) for f in range(len(ids) + 1)]
    pieces = [own[:BATCH] + first for own, first in zip(starts, firsts, strict=False)]
    return torch.cat(ids), torch.cat([*pieces, starts[0].new_tensor(firsts[-1:])])


def looped(bags, *lists):
    return torch.cat([bag(*own) for bag, *own in zip(bags, *lists, strict=True)], 1)


def outcome(bags, result, *leaves):
    found = torch.autograd.grad(result, [*bags.parameters(), *leaves], result.detach().cos())
    return result, [each.to_dense() for each in found], [each.is_sparse for each in found]


def assert_alike(bags, lists, *given, module=None):
    """Returns the kernels that ran."""
    plain = copy.deepcopy(bags)
    result, kernels = traced(module or gpuops.nn.EmbeddingBags(bags), *given)
    torch.testing.assert_close(outcome(bags, result), outcome(plain, looped(plain, *lists)))
    return kernels


@only("cpu", "cuda")
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "mean", "sparse": True},
        {"include_last_offset": True},
        {"last": {"mode": "max"}},
        {"last": {"mode": "mean"}},
        {"last": {"sparse": True}},
        {"last": {"padding_idx": 1}},
        {"last": {"max_norm": 0.1}},
        {"last": {"scale_grad_by_freq": True}},
        {"last": {"dtype": torch.float32}},
    ],
    ids=str,
)
def test_it_is_a_loop_over_its_bags(options, is_flat, device):
    bags = make_bags(device, **options)
    lists = make_lists(bags)
    assert "table_bags" in assert_alike(bags, lists, *(flat(*lists) if is_flat else lists))


def test_matrices_of_ids_shared_offsets_and_mixed_dtypes(device):
    bags = make_bags(device, dtype=torch.float32).cpu()
    ids = [
        torch.randint(4, (BATCH, 2)),
        torch.randint(4, (BATCH, 1)).int(),
        torch.randint(4, (3, BATCH)).T,
    ]
    expected, module = looped(bags, ids), gpuops.nn.EmbeddingBags(copy.deepcopy(bags).to(device))
    torch.testing.assert_close(module([each.to(device) for each in ids]).cpu(), expected)
    ids, starts = [torch.randint(4, (7,)) for _ in bags], torch.tensor([0, 2, 2, 6])
    found = module([each.to(device) for each in ids], starts.to(device))
    torch.testing.assert_close(found.cpu(), looped(bags, ids, [starts] * 3))


@only("cpu", "cuda")
@pytest.mark.parametrize("sizes", [(3, 3, 3), (3, 1, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_bags_of_a_fixed_size(sizes, dtype, device):
    bags = make_bags(device, sparse=True)
    ids = [torch.randint(4, (BATCH, size), dtype=dtype).to(device) for size in sizes]
    assert_alike(bags, [ids], ids)


@only("cpu", "cuda")
def test_as_many_ids_in_each_table_but_in_other_bags(device):
    bags, ids = make_bags(device), list(torch.randint(4, (3, 6)).to(device))
    starts = list(torch.tensor([[0, 0, 2, 6], [0, 1, 2, 3], [0, 5, 5, 5]]).to(device))
    assert_alike(bags, [ids, starts], ids, starts)


def test_weights_get_their_gradient():
    bags = make_bags()
    lists, module = make_lists(bags), gpuops.nn.EmbeddingBags(bags)
    weights = [torch.rand(len(own), dtype=torch.float64, requires_grad=True) for own in lists[0]]
    expected = outcome(bags, looped(bags, *lists, weights), *weights)
    for result in (module(*lists, weights), module(*flat(*lists), torch.cat(weights))):
        torch.testing.assert_close(outcome(bags, result, *weights), expected)
    some = [weights[0], None, weights[2]]
    torch.testing.assert_close(module(*lists, some), looped(bags, *lists, some))


def test_a_hook_and_a_subclass_run():
    class Doubled(nn.EmbeddingBag):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    bags = make_bags()
    bags[0].register_forward_hook(lambda _, __, result: result + 1)
    bags[1] = Doubled(30, 8, mode="sum", dtype=torch.float64)
    lists = make_lists(bags)
    assert_alike(bags, lists, *flat(*lists))


def test_it_keeps_its_parameters_keys_and_class():
    bags = make_bags()
    module, lists = gpuops.nn.EmbeddingBags(bags), make_lists(bags)
    assert all(a is b for a, b in zip(module.parameters(), bags.parameters(), strict=True))
    assert list(module.state_dict()) == list(bags.state_dict())
    assert type(module[1:]) is type(module)
    switched = gpuops.accelerate(copy.deepcopy(module))
    restored = gpuops.restore(copy.deepcopy(switched))
    for twin in (switched, restored, pickle.loads(pickle.dumps(module))):
        result, kernels = traced(twin, *lists)
        assert "table_bags" in kernels
        torch.testing.assert_close(result, looped(bags, *lists))


@pytest.mark.parametrize("is_flat", [False, True])
@fresh_compiler()
def test_it_compiles_whole_and_exports(is_flat):
    bags = make_bags()
    module = gpuops.nn.EmbeddingBags(bags)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        lists = make_lists(bags)
        given = flat(*lists) if is_flat else lists
        assert "table_bags" in assert_alike(bags, lists, *given, module=compiled)
    program = torch.export.export(module, given)
    result, kernels = traced(program.module(), *given)
    assert "table_bags" in kernels
    torch.testing.assert_close(result, looped(bags, *lists))


def test_bad_input():
    bags = make_bags()
    module, (ids, starts) = gpuops.nn.EmbeddingBags(bags), make_lists(bags)
    joined, offsets = flat(ids, starts)
    for given, error, message in [
        ((joined, offsets[1:]), RuntimeError, r"3 \* batch \+ 1 offsets from 0"),
        ((joined,), RuntimeError, r"3 \* batch \+ 1 offsets from 0"),
        ((joined, offsets.clamp(min=1)), RuntimeError, "offsets must start at 0"),
        ((joined[1:], offsets), RuntimeError, "end at the number of ids"),
        ((joined + 4, offsets), IndexError, "out of range for table 2, which has 4 rows"),
        ((ids[:2], starts), TypeError, "an item for each of 3 bags, not 2 items"),
        ((ids, [starts[0], starts[1] + 1, starts[2]]), RuntimeError, "offsets must start at 0"),
        (
            (ids, [starts[0][:2], *starts[1:]]),
            RuntimeError,
            r"one batch size, but they have \[2, 4\]",
        ),
    ]:
        with pytest.raises(error, match=f"gpuops::.*{message}"):
            module(*given)


def test_a_stack_of_ids_without_offsets_is_told_to_be_a_list():
    bags = gpuops.nn.EmbeddingBags([torch.nn.EmbeddingBag(5, 4) for _ in range(2)])
    with pytest.raises(RuntimeError, match=r"shape \[2, 3, 1\] came without them.*pass a list"):
        bags(torch.zeros(2, 3, 1, dtype=torch.int64))


def test_a_bad_offset_is_named_as_it_was_given():
    bags = gpuops.nn.EmbeddingBags([torch.nn.EmbeddingBag(5, 4) for _ in range(2)])
    ids = torch.zeros(6, dtype=torch.int64)
    with pytest.raises(IndexError, match=r"bag 1 must rise to at most 6, .* offset 1 is 8"):
        bags([ids, ids], [torch.tensor([0, 3]), torch.tensor([0, 8])])
    with pytest.raises(IndexError, match=r"offset 1 is -1, after 0"):
        bags([ids, ids], [torch.tensor([0, 3]), torch.tensor([0, -1])])
