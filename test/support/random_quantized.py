"""Random calls on quantised weights."""

import torch

from .random_calls import arrange, backward_of, group_ends, index_into
from .reference import GATED, GATES
from .tensors import FLOATS, small_integers

FORMATS = ["fp8", "int4", "mxfp4"]


def packed(random, format, *shape):
    """Values and scales whose products are small, and exact in any dtype."""
    *stack, n, k = shape
    if format == "fp8":
        values = small_integers(shape, torch.float32).to(torch.float8_e4m3fn)
        sizes = random.choice([(1, 1), (n, 1), *[(-(-n // 128), -(-k // 128))] * 2])
    else:
        values = torch.randint(256, (*stack, n, k // 2), dtype=torch.uint8)
        groups = [g for g in (32, 64, 96, 128, k) if g and k % g == 0 and format == "int4"]
        sizes = n, k // random.choice(groups or [32])
    scales = torch.randint(124, 127, (*stack, *sizes), dtype=torch.uint8)
    if format != "mxfp4":
        scales = (2.0 ** (scales - 127.0) * random.choice([1, -1])).to(random.choice(FLOATS))
    if random.random() < 0.3:
        values = arrange(random, values.view(torch.uint8)).view(values.dtype)
    return values, arrange(random, scales)


def quantized(random, kind):
    format, dtype = random.choice(FORMATS), random.choice(FLOATS)

    def side(most):
        return random.randint(0, most) if format == "fp8" else 32 * random.randint(0, most // 32)

    def t(*shape):
        return arrange(random, small_integers(shape, dtype, 2))

    n, k = random.randint(0, random.choice([9, 200])), side(300)
    m, flag = random.choice([1, 2, random.randint(0, 16), 30]), random.random() < 0.7
    if kind == "tiles":
        dtype, n, k = (
            random.choice(FLOATS[:2]),
            2 * random.randint(1, 200),
            32 * random.randint(1, random.choice([20, 100])),
        )
        m, flag = round(33 * 100 ** random.random()), True
    depth, width = (k, n) if flag else (n, k)
    op = random.choice(["dequantize", "matmul", "matmul", "grouped_matmul", "moe"])
    if op == "dequantize":
        return op, *packed(random, format, *[2, 3][: random.randint(0, 2)], n, k), format, dtype
    activation = random.choice(["none", "none", "relu2", *["swiglu"] * (width % 2 == 0)])
    if op == "matmul":
        values, scales = packed(random, format, *[2] * (random.random() < 0.1), n, k)
        a, bias = t(*[2] * random.randint(0, 1), m, depth), random.choice([None, t(width)])
        return (
            op,
            a,
            values,
            bias,
            False,
            flag,
            "none" if dtype == torch.float16 else activation,
            scales,
            format,
        )
    if op == "grouped_matmul":
        values, scales = packed(random, format, 3, n, k)
        rows = t(5, depth), values, group_ends(random, 3, m), index_into(random, [m], 5, "pad")
        return op, *rows, random.choice([None, t(3, width)]), flag, "pad", "none", scales, format
    return _layer(random, format, dtype, side(64), side(64), flag)


def _layer(random, format, dtype, h, i, flag):
    """Its weights may be plain, for the gates that only it has."""
    gate, tokens = random.choice(GATES), random.randint(0, 20)
    is_gated = gate in (*GATED, "swiglu_oai")
    limit, n = random.choice([None, 1.3]) if is_gated else None, i * (1 + is_gated)
    shapes = [(3, *sides[:: -1 if flag else 1]) for sides in ((h, n), (i, h))]
    if random.random() < 0.4:
        format, pairs = "none", [(small_integers(shape, dtype) / 8, None) for shape in shapes]
    else:
        pairs = [packed(random, format, *shape) for shape in shapes]
    (up, up_scales), (down, down_scales) = pairs
    # A token is one value, so that its pre-activation is exact.
    x = torch.eye(max(h, tokens), dtype=dtype)[:tokens, :h]
    routing = torch.randint(-1, 3, (tokens, 2)), small_integers((tokens, 2), dtype, 2) / 2
    call = x, up, down, *routing, small_integers((3, n), dtype, 1), None, flag, gate
    rest = limit, up_scales, down_scales, format
    if random.randint(0, 1):
        return "moe", *call, *rest
    return "_moe_backward", *backward_of(small_integers((tokens, h), dtype, 1), *call, *rest)
