"""Our optimizers, beside PyTorch's."""

import copy
import pickle
import random

import pytest
import torch
from support.devices import only
from support.kernels import instruction_sets, traced
from support.random_tables import RULES, check_update, random_shapes
from support.tensors import FLOATS, assert_equal, assert_same_bits, name_of

import torch_gpuops as gpuops

with_sparse_tensors = only("cpu", "cuda")
each_optimizer = pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
SHAPES = [(50, 1), (7, 6), (300, 40)]


def parameters(shapes=SHAPES, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def sparse_gradient(like, ids, values=None):
    values = torch.randn(len(ids), *like.shape[1:]) if values is None else values
    return torch.sparse_coo_tensor(ids[None], values, like.shape, check_invariants=True).to(like)


def fill(tables, step):
    """Uncoalesced gradients. Some are empty, and some are missing."""
    torch.manual_seed(step)
    for f, table in enumerate(tables):
        count = (30, 0, 5, None, 90)[(step + f) % 5]
        table.grad = (
            None if count is None else sparse_gradient(table, torch.randint(len(table), (count,)))
        )


def train(optimizer, steps):
    for step in steps:
        fill([each for group in optimizer.param_groups for each in group["params"]], step)
        optimizer.step()
    return optimizer


def contents(optimizer):
    saved = optimizer.state_dict()
    return [group["params"] for group in optimizer.param_groups], saved["state"]


def pair(name, *arguments, make=parameters, **options):
    return (
        getattr(each, name)(make(), *arguments, **options) for each in (gpuops.optim, torch.optim)
    )


@pytest.mark.parametrize("rule", RULES)
def test_random_updates(rule, device, request):
    chance = random.Random(0)
    for _ in instruction_sets(device):
        for _ in range(300 if request.config.getoption("--long") else 10):
            shapes = random_shapes(chance)
            counts = [chance.choice([0, 3, 40, 600 * (len(shapes) < 9)]) for _ in shapes]
            check_update(rule, shapes, counts, chance.choice(FLOATS), device)


@with_sparse_tensors
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 0.5, "eps": 0.1}),
        ("Adagrad", {"maximize": True, "foreach": True, "lr": torch.tensor(0.25)}),
        ("SparseAdam", {}),
        ("SparseAdam", {"betas": (0.5, 0.8), "eps": 0.1, "maximize": True}),
    ],
)
def test_it_follows_pytorchs(name, options, device):
    shapes = [*SHAPES, (9,), (8, 2, 3)]
    ours, theirs = pair(name, make=lambda: parameters(shapes, device=device), **options)
    _, kernels = traced(train, ours, range(7))
    assert "table_sums" in kernels
    torch.testing.assert_close(contents(ours), contents(train(theirs, range(7))))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@each_optimizer
def test_groups_dtypes_and_layouts_that_differ(name):
    def make():
        first, second, third = parameters()
        turned = third.detach().T.contiguous().T.requires_grad_()
        single = second.detach().float().requires_grad_()
        return [{"params": [first, single, turned], "lr": 0.5}, {"params": [second, third]}]

    torch.testing.assert_close(*(contents(train(each, range(4))) for each in pair(name, make=make)))


def test_dense_parameters_go_to_the_parent_and_hooks_run_once():
    calls = []
    optimizers = list(pair("Adagrad", 0.1))
    for optimizer in optimizers:
        tables = optimizer.param_groups[0]["params"]
        optimizer.register_step_post_hook(lambda each, *_: calls.append(each))

        def closure(tables=tables):
            fill(tables, 4)
            tables[1].grad = None
            tables[1].square().sum().backward()
            return 7

        assert optimizer.step(closure) == 7
    assert calls == optimizers
    torch.testing.assert_close(*map(contents, optimizers))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("Adagrad", {"weight_decay": 0.1}, "weight_decay"), ("SparseAdam", {}, "dense gradients")],
)
def test_pytorchs_refusals_stand_and_move_no_row(name, options, message):
    tables = parameters()
    optimizer = getattr(gpuops.optim, name)(tables, **options)
    fill(tables, 0)
    tables[2].grad = torch.ones_like(tables[2])
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_equal(tables[0], parameters()[0])


@each_optimizer
def test_two_backwards_make_one_step(name):
    def run(optimizer, look_up):
        tables = optimizer.param_groups[0]["params"]
        for ids in ([3, 3, 1], [3, 6, 1]):
            look_up(tables, torch.tensor(ids)).square().sum().backward()
        optimizer.step()
        return contents(optimizer)

    def looped(tables, ids):
        rows = (torch.embedding(t, ids[f : f + 1], sparse=True) for f, t in enumerate(tables))
        return torch.cat([*rows], 1)

    ours, theirs = pair(name)
    found = run(
        ours, lambda tables, ids: gpuops.embedding_bags(tables, [1, 2, 3], ids, sparse=True)
    )
    torch.testing.assert_close(found, run(theirs, looped))
    assert [int(state["step"]) for state in found[1].values()] == [1, 1, 1]


@with_sparse_tensors
@each_optimizer
def test_a_scaler_skips_an_overflowed_step(name, device):
    optimizers = list(pair(name, make=lambda: parameters(dtype=torch.float32, device=device)))
    for optimizer in optimizers:
        scaler, table = torch.amp.GradScaler(device), optimizer.param_groups[0]["params"][1]
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            rows = torch.embedding(table, torch.tensor([1, 4, 1], device=device), sparse=True)
            scaler.scale(rows.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[table]["step"] == 2
    torch.testing.assert_close(*map(contents, optimizers))


@each_optimizer
def test_a_run_resumes_both_ways_under_a_scheduler(name):
    def run(libraries):
        tables, saved = parameters(), None
        for part, library in enumerate(libraries):
            optimizer = getattr(library, name)(tables, lr=0.5)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            if saved:
                optimizer.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
            for step in range(2 * part, 2 * part + 2):
                train(optimizer, [step])
                scheduler.step()
            saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
        return contents(optimizer)

    torch.testing.assert_close(
        run([torch.optim, gpuops.optim, torch.optim]), run([torch.optim] * 3)
    )


@pytest.mark.parametrize("options", [{}, {"rowwise": True}])
def test_copies_pickles_and_added_groups(options):
    first, *rest = parameters()
    optimizer = gpuops.optim.Adagrad([first], **options)
    optimizer.add_param_group({"params": rest})
    train(optimizer, range(2)).zero_grad()
    expected = contents(train(gpuops.optim.Adagrad(parameters(), **options), range(4)))
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        found = contents(train(twin, range(2, 4)))
        assert_equal(([*found[0][0], *found[0][1]], found[1]), (expected[0][0], expected[1]))


@with_sparse_tensors
@each_optimizer
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
def test_half_types_are_summed_in_float32_and_rounded_once(name, dtype, device):
    ids, values = torch.ones(100_000, dtype=torch.int64), torch.rand(100_000, 6).to(dtype) / 1024
    results = []
    for library, its_dtype in (
        (gpuops.optim, dtype),
        (gpuops.optim, dtype),
        (torch.optim, torch.float64),
    ):
        table = parameters([(3, 6)], dtype, device)[0].detach().to(its_dtype)
        optimizer = getattr(library, name)([table], lr=0.3, eps=20.0)
        table.grad = sparse_gradient(table, ids, values)
        optimizer.step()
        results.append(table)
    assert_same_bits(results[0], results[1])
    rounding = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(results[0].double(), results[2], rtol=rounding, atol=1e-5)


@each_optimizer
@pytest.mark.parametrize("value", [0.0, 1e-4])
def test_zero_and_tiny_gradients_in_float16(name, value):
    table = torch.ones(2, 4, dtype=torch.float16)
    optimizer = getattr(gpuops.optim, name)([table], lr=0.01)
    for each in (value, 0, 0):
        table.grad = sparse_gradient(table, torch.tensor([0]), torch.full((1, 4), each))
        optimizer.step()
    assert ((table - 1).abs() <= (0.03 if value else 0)).all()


@pytest.mark.parametrize("layout", ["sparse", "dense", "transposed"])
def test_rowwise_keeps_each_rows_mean_square(layout):
    (table,), expected, sums = parameters([(7, 6)]), *parameters([(7, 6)]), torch.full((7,), 0.25)
    table = table.detach().T.contiguous().T if layout == "transposed" else table
    optimizer = gpuops.optim.Adagrad(
        [table], 0.5, eps=0.1, initial_accumulator_value=0.25, rowwise=True
    )
    for _ in range(3):
        gradient = sparse_gradient(table, torch.randint(7, (5,)))
        table.grad = gradient.to_dense() if layout == "dense" else gradient
        optimizer.step()
        sums = sums + gradient.to_dense().square().mean(1)
        expected = expected - 0.5 * gradient.to_dense() / (sums.sqrt() + 0.1)[:, None]
    torch.testing.assert_close((table, optimizer.state[table]["sum"]), (expected, sums))


def test_rowwise_sums_are_loaded_unrounded_and_from_whole_ones():
    def make():
        return gpuops.optim.Adagrad(parameters(dtype=torch.bfloat16), rowwise=True)

    trained, resumed = train(make(), range(3)), make()
    resumed.load_state_dict(trained.state_dict())
    assert_equal(contents(resumed)[1], contents(trained)[1])
    whole = train(torch.optim.Adagrad(parameters()), range(3)).state_dict()
    resumed.load_state_dict(whole)
    torch.testing.assert_close(
        contents(resumed)[1][2]["sum"], whole["state"][2]["sum"].mean(1).float()
    )


def test_rowwise_sums_follow_a_cast_and_start_again():
    expected = contents(train(gpuops.optim.Adagrad(parameters(), rowwise=True), range(3)))
    for forget in (lambda each: None, lambda each: each.state.clear()):
        tables = parameters(dtype=torch.float32)
        optimizer = gpuops.optim.Adagrad(tables, rowwise=True)
        forget(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        for table in tables:
            table.data = table.data.double()
        assert_equal(contents(train(optimizer, range(3))), expected)


def test_differentiable_takes_what_is_not_a_leaf():
    (leaf,) = parameters([(3, 2)])
    assert len(gpuops.optim.Adagrad([leaf.clone()], differentiable=True).state) == 1


@each_optimizer
def test_autograd_sees_the_write(name):
    tables = parameters()
    loss = tables[0].square().sum()
    train(getattr(gpuops.optim, name)(tables), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_id_in_a_gradient_moves_no_row():
    tables = parameters()
    fill(tables, 2)
    tables[2].grad._indices()[0, 5] = 300
    with pytest.raises(IndexError, match=r"gpuops::optim: id 300 is out of range for table \d"):
        gpuops.optim.Adagrad(tables).step()
    assert_equal(tables, parameters())


@each_optimizer
def test_a_step_never_waits_for_the_device(name, cuda):
    tables = parameters(device=cuda)
    optimizer = getattr(gpuops.optim, name)(tables)
    fill(tables, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, kernels = traced(optimizer.step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "table_sums" in kernels
