"""Random calls of each operator. Hypothesis seeds `random`, and reports a seed that fails."""

import torch

from .products import LAYOUTS, operands
from .reference import ACTIVATIONS, GATED, gradient_divisors
from .tensors import COPIED, FLOATS, SUMMED, WORDS, random_bits, small_integers

GUARD_BYTES = 64
MODES = ["raise", "strict", "zero", "pad"]


def arrange(random, values, may_broadcast=True):
    """Like `values`, in any layout, inside a buffer whose other bytes read as NaN or -1."""
    shape, rank = values.shape, values.dim()
    style = random.choice(["dense", "dense", "shifted", "permuted", "any"])
    order = random.sample(range(rank), rank) if style in ("permuted", "any") else range(rank)
    strides, span = [0] * rank, 1
    for dim in reversed(order):
        step, padding = 1, 0
        if style == "any":
            step = random.choice([1, 1, 2, 0] if may_broadcast else [1, 1, 2])
            padding = random.choice([0, 0, 1, 8])
        strides[dim] = span * step
        span = span * max(shape[dim] * step, 1) + padding
    guard = GUARD_BYTES // values.itemsize
    start = guard + (0 if style == "dense" else random.randint(0, 16))
    filler = 1 if values.dtype == torch.bool else 255
    buffer = torch.full(((start + span + guard) * values.itemsize,), filler, dtype=torch.uint8)
    result = buffer.view(values.dtype).as_strided(shape, strides, start)
    stored = tuple(slice(None if stride else 1) for stride in strides)
    result[stored] = values[stored]
    return result


def small_shape(random, least_rank, most_rank):
    rank = random.randint(least_rank, most_rank)
    return [random.choice([1, 2, 3, 5, 4, 1, 2, 3, 9, 0]) for _ in range(rank)]


def spelled(random, dim, rank):
    return dim - rank * random.randint(0, 1)


def index_into(random, shape, bound, mode):
    reach = bound if mode in MODES[:2] else bound + 3
    index = torch.randint(0 if mode == "strict" else -reach, max(reach, 1), shape)
    pattern = random.choice(["uniform", "hot", "skewed", "sorted"])
    if pattern == "hot":
        index = torch.where(torch.rand(shape) < 0.6, bound // 2, index)
    elif pattern == "skewed":
        index = (max(bound, 1) ** torch.rand(shape)).long() - 1
    elif pattern == "sorted":
        index = index.flatten().sort().values.view(shape)
    return arrange(random, index.to(random.choice([torch.int64, torch.int32])))


def pieces(random, kind):
    dtype = random.choice(COPIED if kind == "small" else WORDS)
    if kind == "small":
        shape = small_shape(random, 1, 5)
        lengths = [random.randint(0, 20) for _ in range(random.randint(1, 6))]
    elif kind == "narrow":
        widest = random.choice([1, 3, 12])
        lengths = [random.randint(1, widest) for _ in range(random.choice([3, 2, 4, 40, 150]))]
        shape = [34_000 // len(lengths) + random.randint(0, 50), 0]
    else:
        shape = [random.randint(30, 200) for _ in range(2)]
        lengths = [random.randint(30, 200) for _ in range(random.randint(1, 3))]
    dim = 1 if kind == "narrow" else random.randrange(len(shape))

    def piece(length):
        return arrange(random, random_bits([*shape[:dim], length, *shape[dim + 1 :]], dtype))

    op = random.choice(["split", "concat", "split_equal", "vstack"][: 2 + 2 * (kind == "small")])
    if op == "split":
        return op, piece(sum(lengths)), lengths, spelled(random, dim, len(shape))
    if op == "split_equal":
        return op, piece(lengths[0] * len(lengths)), len(lengths), spelled(random, dim, len(shape))
    if op == "concat":
        return op, [piece(length) for length in lengths], spelled(random, dim, len(shape))
    dim = 0
    return op, [piece(length if len(shape) > 1 else shape[0]) for length in lengths]


def _indexing(random, kind):
    """The shapes before, at and after the indexed dimension, the picks, and batch_dims."""
    if kind == "small":
        before, after = small_shape(random, 0, 2), small_shape(random, 0, 2)
        picks, bound = small_shape(random, 0, 2), random.randint(0, 12)
    elif kind == "rows":
        before, after = [random.randint(1, 3)] * random.randint(0, 1), [random.randint(1, 300)]
        picks, bound = [random.randint(1, 40), random.randint(1, 9)], random.randint(1, 500)
    elif kind == "lines":
        before, after = [random.randint(4, 12)], []
        picks, bound = [random.randint(300, 5000)], random.randint(512, 2000)
    elif kind == "long_lines":
        before, after = [random.randint(4, 300)], []
        picks, bound = [random.randint(2000, 20_000)], random.randint(4000, 30_000)
    else:
        before, after = [2] * random.randint(0, 1), [random.randint(1, 9)]
        picks = [random.randint(2100, 9000), 2][: random.randint(1, 2)]
        bound = random.choice([3, 100, 20_000])
    mode = random.choice(MODES if bound else MODES[2:])
    batch_dims = random.randint(0, 0 if kind.endswith("lines") else len(before))
    return before, bound, after, picks, batch_dims, mode


def gather(random, kind):
    before, bound, after, picks, batch_dims, mode = _indexing(random, kind)
    dtype = random.choice(COPIED if kind == "small" else WORDS)
    x = arrange(random, random_bits([*before, bound, *after], dtype))
    index = index_into(random, before[:batch_dims] + picks, bound, mode)
    return "gather", x, index, spelled(random, len(before), x.dim()), batch_dims, mode


def scatter_sum(random, kind):
    before, bound, after, picks, batch_dims, mode = _indexing(random, kind)
    src = arrange(random, small_integers(before + picks + after, random.choice(SUMMED)))
    index = index_into(random, before[:batch_dims] + picks, bound, mode)
    dim = spelled(random, len(before), len(before) + 1 + len(after))
    return "scatter_sum", src, index, bound, dim, batch_dims, mode


def _side(random, most):
    return random.randint(1, most // 8) * 8 - random.choice([0, 0, 0, 1, 5])


def matmul(random, kind):
    dtype, batch = random.choice(FLOATS), small_shape(random, 0, 3 if kind == "small" else 0)
    if kind == "small":
        m, n, k = (random.randint(0, 20) for _ in range(3))
    elif kind == "thin" and random.random() < 0.3:  # aligned and K-major, as when decoding
        sizes = random.randint(1, 9), _side(random, 100), 8 * random.randint(64, 190)
        return "matmul", *operands(*sizes, dtype, LAYOUTS[1])
    elif kind == "thin":
        m, n, k = random.randint(1, 9), _side(random, 100), _side(random, 1500)
    elif kind == "tiles":
        m, n, k = (_side(random, 200) for _ in range(3))
    elif kind == "tokens":  # any number of them, against a layer's weight
        sizes = (
            round(2000 ** random.random()),
            8 * random.randint(1, 300),
            8 * random.randint(1, 99),
        )
        layout, bias = random.choice(LAYOUTS[:2]), random.choice([None, sizes[1:2]])
        return "matmul", *operands(*sizes, random.choice(FLOATS[:2]), layout, bias)
    elif kind == "wide":
        m, n, k = _side(random, 4000), _side(random, 4000), _side(random, 300)
        dtype = random.choice(FLOATS[:2])
    else:
        m, n, k = (_side(random, random.choice([100, 700, 3000])) for _ in range(3))
        dtype = random.choice(FLOATS[:3])

    def broadcast(shape):
        return [random.choice([size, size, 1]) for size in shape[random.randint(0, len(shape)) :]]

    def operand(rows, columns, transposed):
        shape = [columns, rows] if transposed else [rows, columns]
        is_vector = kind == "small" and random.randint(0, 5) == 5
        return arrange(
            random, small_integers([k] if is_vector else broadcast(batch) + shape, dtype)
        )

    flags = [random.choice([False, True]) for _ in range(2)]
    a, b, bias = operand(m, k, flags[0]), operand(k, n, flags[1]), None
    if random.randint(0, 1):
        shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])]
        shape += [m] * (a.dim() > 1) + [n] * (b.dim() > 1)
        bias = arrange(random, small_integers(broadcast(shape), dtype))
    return "matmul", a, b, bias, *flags


def grouped(random, kind):
    dtype, mode = random.choice(FLOATS), random.choice(MODES)
    longest, widest = {"small": (6, 16), "long": (700, 24), "large": (900, 1200)}[kind]
    lengths = [
        random.choice([0, 1, 1, 1]) * random.randint(1, longest)
        for _ in range(random.randint(0, 6))
    ]
    rows, k, n = sum(lengths) + random.choice([0, 3]), _side(random, widest), _side(random, widest)
    stored = random.choice([None, random.randint(1, 4 * rows + 1)])
    index = stored and index_into(random, [rows], stored, mode)
    ends = torch.tensor(lengths, dtype=torch.int64).cumsum(0)
    offsets = arrange(random, ends.to(random.choice([torch.int32, torch.int64])), False)
    transposed = random.choice([False, True])

    def t(*shape):
        return arrange(random, small_integers(shape, dtype))

    x = t(stored or rows, k)
    if random.randint(0, 1):
        return "_grouped_outer", x, t(rows, n), offsets, index, transposed, mode
    weight = t(len(lengths), *((n, k) if transposed else (k, n)))
    bias = t(len(lengths), n) if random.randint(0, 1) else None
    return "grouped_matmul", x, weight, offsets, index, bias, transposed, mode


def _maker(random, kind, dtype):
    """Mostly dense when large, since only aligned operands reach the fused kernels."""

    def t(*shape, scale=1):
        values = small_integers(shape, dtype, 2) * scale
        return arrange(random, values) if kind == "small" or random.random() < 0.1 else values

    return t


def _width(random, kind, most):
    if kind == "small":
        return random.randint(0, 9)
    return random.randint(1, most // 8) * 8 - (random.random() < 0.1)


def activated(random, kind):
    dtype = random.choice(FLOATS if kind == "small" else FLOATS[:2])
    activation, flag = random.choice(ACTIVATIONS[1:]), random.choice([False, True])
    t, (m, k, width) = _maker(random, kind, dtype), (_width(random, kind, 900) for _ in range(3))
    n = width * (2 if activation in GATED else 1)
    op = random.choice(["matmul", "matmul", "grouped_matmul", "_activation_backward"])
    if op == "_activation_backward":
        return op, t(m, width), t(m, n), activation
    weight = t(3, *((n, k) if flag else (k, n)), scale=1 / 16)
    if op == "matmul":
        bias = random.choice([None, t(n), t(n), t(m, 1), t(m, n)])
        b = weight if random.random() < 0.2 else weight[0]
        turned = random.random() < 0.2
        return op, t(k, m) if turned else t(m, k), b, bias, turned, flag, activation
    offsets = torch.randint(m + 1, (3,)).sort().values
    index = random.choice([None, index_into(random, [m], m, "pad")])
    return (
        op,
        t(m, k),
        weight,
        offsets,
        index,
        random.choice([None, t(3, n)]),
        flag,
        "pad",
        activation,
    )


def sort_index(random, _):
    size, mode = round(3_000_000 ** random.random() ** 0.7), random.choice(MODES)
    shape = random.choice([small_shape(random, 0, 3), [round(30_000 ** random.random())]])
    return "sort_index", index_into(random, shape, size, mode), size, mode


def group_ends(random, groups, entries):
    """Even or skewed, with runs of empty groups and sometimes with entries to spare."""
    ends = (
        (torch.rand(groups) ** random.choice([1, 1, 8]) * (entries + 1)).long().clamp(max=entries)
    )
    ends = (entries - ends if random.randint(0, 1) else ends).sort().values
    ends[groups - random.randint(0, 1) :] = entries
    return arrange(random, ends.to(random.choice([torch.int32, torch.int64])), False)


def segments(random, kind):
    dtype, mode = random.choice(FLOATS), random.choice(MODES)
    if kind == "small":
        row = random.choice([small_shape(random, 0, 3), [random.randint(1, 3), _side(random, 300)]])
        groups, entries = random.randint(0, 6), random.randint(0, 40)
    else:
        row = random.choice([[], [random.randint(1, 9)], [2, _side(random, 24)]])
        groups, entries = round(600 ** random.random()), random.randint(1000, 6000)
    offsets = group_ends(random, groups, entries)

    def t(*shape, dtype=dtype):
        values = small_integers(shape, dtype, 2)
        return arrange(random, values) if random.randint(0, 1) else values

    op = random.choice(["gather_reduce", "_gather_reduce_backward"] * 2 + ["softmax"])
    if op == "softmax" and random.randint(0, 1):
        return "_segment_softmax_backward", t(entries, *row), t(entries, *row), offsets, None
    if op == "softmax":
        scores = (torch.randn(entries, *row) * random.choice([1, 30])).to(dtype)
        scores.masked_fill_(torch.rand(scores.shape) < random.choice([0, 0.9]), -torch.inf)
        return "segment_softmax", arrange(random, scores), offsets
    stored = random.choice([None, random.randint(1, 50), random.randint(1, 2 * entries + 1)])
    index, x = stored and index_into(random, [entries], stored, mode), t(stored or entries, *row)
    heads = row[: random.randint(0, len(row))]
    weights = random.choice([None, t(entries, *heads, dtype=random.choice([dtype, torch.float32]))])
    reduce = random.choice(["sum", "mean", "max", "min"])
    call = x, offsets, index, weights, reduce, mode
    if op == "gather_reduce":
        return op, *call
    gradient = t(groups, *row)
    # A sum of thousands of equal fractions drifts, in the reference too, so a hub's are whole.
    is_hub = stored and entries and (index.long() % stored).bincount().max() > 100
    if is_hub and reduce != "sum" and dtype.itemsize > 2:
        gradient = gradient * gradient_divisors(*call)
    return op, *reduce_backward_of(gradient, *call)


def reduce_backward_of(gradient, x, *rest):
    """The arguments of _gather_reduce_backward for a call of gather_reduce."""
    return gradient, x, *rest, None, None, None, None, len(x), 0b11


def moe(random, kind):
    dtype = random.choice(FLOATS if kind == "small" else FLOATS[:2])
    activation, flag = random.choice(ACTIVATIONS), random.choice([False, True])
    t, h, i = _maker(random, kind, dtype), _width(random, kind, 600), _width(random, kind, 400)
    tokens = random.randint(0, {"small": 9, "decoding": 20, "large": 700}[kind])
    e, k, n = random.randint(0, 9), random.randint(0, 4), i * (2 if activation in GATED else 1)
    up, down = (t(e, *sides[:: -1 if flag else 1], scale=1 / 16) for sides in ((h, n), (i, h)))
    # Some experts get most tokens.
    ids = (torch.rand(tokens, k) ** random.choice([1, 4]) * (e + 2)).long() % (e + 2)
    ids = arrange(
        random, ids.masked_fill(ids > e, -1).to(random.choice([torch.int32, torch.int64]))
    )
    weights = _maker(random, kind, random.choice([dtype, torch.float32]))(tokens, k, scale=0.5)
    biases = random.choice([None, t(e, n)]), random.choice([None, t(e, h)])
    call = t(tokens, h), up, down, ids, weights, *biases, flag, activation
    if kind == "decoding" or random.randint(0, 1):
        return "moe", *call
    return "_moe_backward", *backward_of(t(tokens, h), *call)


def backward_of(gradient, x, up, down, ids, weights, up_bias, down_bias, *options):
    """The arguments of _moe_backward for a call of moe."""
    _, *saved = torch.ops.gpuops._moe_forward(
        x, up, down, ids, weights, up_bias, down_bias, *options
    )
    return (
        gradient,
        x,
        up,
        down,
        weights,
        up_bias,
        down_bias,
        *saved,
        *options[:2],
        0b111111,
        *options[2:],
    )
