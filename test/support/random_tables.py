"""Random calls on many tables, and a check of one step of each optimizer's kernel."""

import torch

from .random_calls import arrange, group_ends
from .tensors import FLOATS, assert_equal, assert_near, moved, small_integers

RULES = ["adagrad", "rowwise", "adam"]


def random_shapes(random):
    # So many tables outgrow a kernel's arguments.
    count = random.choice([1, 2, 3, 3, 5, 9, 150])
    step, widest = random.choice([1, 8]), 3 if count > 9 else random.choice([3, 20, 70])
    return [
        (round(3000 ** random.random() ** 2), step * random.randint(0, widest))
        for _ in range(count)
    ]


def skewed_ids(rows):
    """An id under each of `rows`. The low ones are hot."""
    return ((rows + 1.0) ** torch.rand(rows.shape) - 1).long().minimum(rows - 1)


def tables(random, _):
    dtype, shapes = random.choice(FLOATS), random_shapes(random)
    batch = random.randint(1, 1 if len(shapes) > 9 else 7)
    entries = random.choice([0, 40, 40, 900]) + random.randint(0, 9)
    offsets = group_ends(random, batch * len(shapes), entries)
    offsets[-1] = entries
    rows, widths = map(list, zip(*shapes, strict=True))
    owners = torch.searchsorted(offsets.long().contiguous(), torch.arange(entries), right=True)
    ids = skewed_ids(torch.tensor(rows)[owners // batch])
    index = arrange(random, ids.to(random.choice([torch.int32, torch.int64])), False)

    def t(*shape, dtype=dtype):
        values = small_integers(shape, dtype, 2)
        return arrange(random, values) if random.random() < 0.2 else values

    reduce, gradient = random.choice(["sum", "sum", "mean"]), t(batch, sum(widths))
    weights = random.choice([None, t(entries, dtype=random.choice([dtype, torch.float32]))])
    op = random.choice(["embedding_bags", "_embedding_bags_backward", "_embedding_bags_dot"])
    if op == "_embedding_bags_backward":
        # A sum of hundreds of equal fractions drifts in float32.
        reduce = "sum" if entries > 100 else reduce
        return op, gradient, rows, widths, offsets, index, weights, reduce, False
    given = [t(*shape) for shape in shapes]
    if op == "embedding_bags":
        return op, given, offsets, index, weights, reduce
    return op, gradient, given, offsets, index, reduce


def _updated(rule, table, states, ids, terms, rate, eps, betas):
    """The table and its states, in float64."""
    table, states = table.double(), [each.double() for each in states]
    gradient = torch.zeros_like(table).index_add(0, ids, terms.double())
    if rule == "adam":
        direction = betas[0] * states[0] + (1 - betas[0]) * gradient
        squares = betas[1] * states[1] + (1 - betas[1]) * gradient**2
        new = [direction, squares]
    elif rule == "adagrad":
        direction, squares = gradient, states[0] + gradient**2
        new = [squares]
    else:
        new = [states[0] + (gradient**2).mean(1).nan_to_num()]
        direction, squares = gradient, new[0][:, None]
    new.insert(0, table - rate * direction / (squares.sqrt() + eps))
    results = [each.clone() for each in (table, *states)]
    for result, values in zip(results, new, strict=True):
        result[ids] = values[ids]
    return results


def check_update(rule, shapes, counts, dtype, device):
    def states_of(shape):
        if rule == "rowwise":
            return [torch.rand(shape[0], dtype=torch.promote_types(dtype, torch.float32))]
        return [torch.rand(shape).to(dtype) for _ in range(1 + (rule == "adam"))]

    before = [[torch.randn(shape).to(dtype), *states_of(shape)] for shape in shapes]
    pairs = list(zip(shapes, counts, strict=True))
    ids = [skewed_ids(torch.full((count,), shape[0])) for shape, count in pairs]
    terms = [small_integers((count, shape[1]), dtype) / 8 for shape, count in pairs]
    rates, eps, betas = [0.5 + f for f in range(len(shapes))], 1e-3, (0.75, 0.5)

    after = moved([[each.clone() for each in own] for own in before], device)
    written, *states = zip(*after, strict=True)
    torch.ops.gpuops._update_rows(
        *(written, [each for state in states for each in state], *moved((ids, terms), device)),
        *(rule, rates, eps, *betas, False),
    )
    for f, (table, *own_states) in enumerate(before):
        found, is_idle = [each.cpu() for each in after[f]], torch.ones(len(table), dtype=torch.bool)
        assert_near(
            found, _updated(rule, table, own_states, ids[f], terms[f], rates[f], eps, betas)
        )
        is_idle[ids[f]] = False
        assert_equal([each[is_idle] for each in found], [each[is_idle] for each in before[f]])
