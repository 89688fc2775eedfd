"""Random calls of the losses."""

import torch

from .random_calls import arrange, small_shape
from .tensors import FLOATS, small_integers


def losses(random, kind):
    dtype, tokens = random.choice(FLOATS), small_shape(random, 0, 2)
    classes, width = round(5000 ** random.random() ** 2), random.randint(0, 9)
    if kind == "tiles":
        dtype, tokens = random.choice(FLOATS[:2]), [random.randint(1, 600)]
        classes, width = random.randint(256, 1200), 8 * random.randint(1, 3)
    reduction, ignored = random.choice(["mean", "sum", "none"]), random.choice([-100, 0, classes])
    target = torch.randint(classes, tokens)
    target.masked_fill_(torch.rand(tokens) < random.choice([0, 0.5, 1]), ignored)
    target = arrange(random, target.to(random.choice([torch.int32, torch.int64])))

    def t(*shape, dtype=dtype):
        """Their products are exact in any dtype."""
        return arrange(random, small_integers(shape, dtype, 2) / 2)

    gradient = t(*tokens * (reduction == "none"), dtype=torch.promote_types(dtype, torch.float32))
    op = random.choice(["_cross_entropy", "linear_cross_entropy"])
    has_gradients = random.randint(0, 2)
    if op == "_cross_entropy":
        call = (
            arrange(random, (torch.randn(*tokens, classes) * 4).to(dtype)),
            target,
            reduction,
            ignored,
        )
        return ("_cross_entropy_backward", gradient, *call) if has_gradients else (op, *call)
    options = (
        random.choice([0.0, 0.0, 0.1, 1.0]),
        random.choice([1.0, 0.3, -2.0]),
        random.choice([None, None, 2.0, 500.0]),
    )
    call = (
        t(*tokens, width),
        t(classes, width),
        target,
        random.choice([None, t(classes)]),
        reduction,
        ignored,
        *options,
    )
    if not has_gradients:
        return op, *call
    return "_linear_cross_entropy_gradients", *call, random.choice([None, gradient]), 0b111
