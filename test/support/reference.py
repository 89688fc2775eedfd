"""The operators in plain PyTorch, written to be obviously right. Sums are taken in float64."""

import math

import torch
from torch.nn import functional

from .tensors import as_list, assert_equal, assert_near

# torch 2.9 cannot index these.
_SAME_BITS = {torch.uint32: torch.int32, torch.float8_e4m3fn: torch.uint8}


def _wide(tensor):
    if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def split(x, sizes, dim=0):
    rest = x.shape[dim] - sum(size for size in sizes if size != -1)
    return list(x.split([rest if size == -1 else size for size in sizes], dim))


def split_equal(x, count, dim=0):
    return split(x, [x.shape[dim] // count] * count, dim)


concat = torch.cat
vstack = torch.vstack


def _rows(index, length, batch_dims, mode):
    """[batches, picks], where `length` stands for no row."""
    rows = index.long()
    if mode in ("raise", "zero"):
        rows = torch.where(rows < 0, rows + length, rows)
    rows = torch.where((rows >= 0) & (rows < length), rows, length)
    return rows.reshape(math.prod(index.shape[:batch_dims]), math.prod(index.shape[batch_dims:]))


def gather(x, index, dim=0, batch_dims=0, mode="raise"):
    if x.dtype in _SAME_BITS:
        return gather(x.view(_SAME_BITS[x.dtype]), index, dim, batch_dims, mode).view(x.dtype)
    dim, batch_dims = dim % x.dim(), batch_dims + index.dim() * (batch_dims < 0)
    before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    rows = _rows(index, length, batch_dims, mode)
    lines = x.reshape(len(rows), math.prod(before[batch_dims:]), length, math.prod(after))
    lines = torch.cat([lines, lines.new_zeros(*lines.shape[:2], 1, lines.shape[3])], 2)
    picked = lines[torch.arange(len(rows), device=x.device)[:, None], :, rows].transpose(1, 2)
    return picked.reshape(before + index.shape[batch_dims:] + after)


def scatter_sum(src, index, size, dim=0, batch_dims=0, mode="raise"):
    batch_dims += index.dim() * (batch_dims < 0)
    picking = index.dim() - batch_dims
    dim %= src.dim() - picking + 1
    before, after = src.shape[:dim], src.shape[dim + picking :]
    rows = _rows(index, size, batch_dims, mode)
    (batches, picks), outer, inner = rows.shape, math.prod(before[batch_dims:]), math.prod(after)
    lines = _wide(src).reshape(batches, outer, picks, inner).transpose(1, 2).flatten(0, 1)
    rows = rows + torch.arange(batches, device=src.device)[:, None] * (size + 1)
    sums = lines.new_zeros(batches * (size + 1), outer, inner).index_add(0, rows.flatten(), lines)
    sums = sums.reshape(batches, size + 1, outer, inner)[:, :size].transpose(1, 2)
    return sums.reshape(*before, size, *after).to(src.dtype)


def _fp8_value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = mantissa / 8 * 2**-6 if exponent == 0 else (1 + mantissa / 8) * 2 ** (exponent - 7)
    return math.nan if code & 127 == 127 else -size if code & 128 else size


_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_CODES = {
    "fp8": [*map(_fp8_value, range(256))],
    "int4": [*range(-8, 8)],
    "mxfp4": _E2M1 + [-each for each in _E2M1],
}


def dequantize(values, scales, format, dtype):
    if format == "none":
        return values
    codes = values.view(torch.uint8).long()
    codes = codes if format == "fp8" else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    unscaled = torch.tensor(_CODES[format], dtype=torch.float32, device=codes.device)[codes]
    if scales.itemsize == 1:
        powers = scales.view(torch.uint8).double()
        scales = (2 ** (powers - 127)).masked_fill(powers == 255, math.nan)
    for dim in (-2, -1):
        length, count = codes.shape[dim], scales.shape[dim]
        block = (
            length
            if count <= 1
            else 128
            if format == "fp8" and count != length
            else length // count
        )
        scales = scales.repeat_interleave(block, dim).narrow(dim, 0, length)
    return (unscaled * scales.float()).to(dtype)


def activate(x, activation, limit=None):
    if activation == "relu2":
        return x.relu() ** 2
    if activation == "swiglu_oai" or limit is not None:
        gate, value = (
            (x[..., ::2], x[..., 1::2]) if activation == "swiglu_oai" else x.tensor_split(2, -1)
        )
        if limit is not None:
            gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
        if activation == "swiglu_oai":
            return (value + 1) * gate * (1.702 * gate).sigmoid()
        x = torch.cat([gate, value], -1)
    if activation in ("swiglu", "geglu_tanh"):
        gate, value = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        return activate(gate, "silu" if activation == "swiglu" else "gelu_tanh") * value
    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return x if activation == "none" else getattr(functional, activation)(x)


def matmul(
    a,
    b,
    bias=None,
    transpose_a=False,
    transpose_b=False,
    activation="none",
    scales=None,
    format="none",
    limit=None,
):
    b = dequantize(b, scales, format, a.dtype)
    left = a.mT if transpose_a and a.dim() > 1 else a
    right = b.mT if transpose_b and b.dim() > 1 else b
    product = _wide(left) @ _wide(right)
    return activate(product if bias is None else product + _wide(bias), activation, limit).to(
        a.dtype
    )


def _groups(offsets):
    ends = [int(end) for end in offsets]  # torch 2.9 has no tolist() under torch.func
    return list(map(slice, [0, *ends], ends))


def grouped_matmul(
    x,
    weight,
    offsets,
    index=None,
    bias=None,
    transpose_weight=False,
    mode="raise",
    activation="none",
    scales=None,
    format="none",
):
    weight = dequantize(weight, scales, format, x.dtype)
    rows = _wide(x) if index is None else gather(_wide(x), index, mode=mode)
    weight = _wide(weight.mT if transpose_weight else weight)
    pieces = [
        rows[group] @ weight[g] + (0 if bias is None else _wide(bias[g]))
        for g, group in enumerate(_groups(offsets))
    ]
    spare = rows.new_zeros(len(rows) - sum(map(len, pieces)), weight.shape[2])
    return activate(torch.cat([*pieces, spare]), activation).to(x.dtype)


def _grouped_outer(x, y, offsets, index=None, transpose=False, mode="raise"):
    rows = _wide(x) if index is None else gather(_wide(x), index, mode=mode)
    products = [(rows[group].T @ _wide(y[group]))[None] for group in _groups(offsets)]
    result = torch.cat([rows.new_zeros(0, x.shape[1], y.shape[1]), *products]).to(x.dtype)
    return result.mT if transpose else result


def sort_index(index, size, mode="raise"):
    groups = _rows(index, size, 0, mode).flatten()
    ends = groups.bincount(minlength=size + 1)[:size].cumsum(0)
    return groups.argsort(stable=True).to(index.dtype), ends.to(index.dtype)


def _terms_by_group(x, offsets, index, weights, mode):
    terms = _wide(x) if index is None else gather(_wide(x), index, mode=mode)
    if weights is not None:
        terms = terms * _wide(weights).reshape(*weights.shape, *[1] * (x.dim() - weights.dim()))
    exists = None if index is None else _rows(index, len(x), 0, mode)[0] < len(x)
    return terms, [terms[g] if index is None else terms[g][exists[g]] for g in _groups(offsets)]


_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def gather_reduce(x, offsets, index=None, weights=None, reduce="sum", mode="raise", padded=True):
    terms, pieces = _terms_by_group(x, offsets, index, weights, mode)
    how = _REDUCTIONS[reduce]
    rows = [(how if len(piece) else torch.sum)(piece, 0, keepdim=True) for piece in pieces]
    return torch.cat([terms[:0], *rows]).to(x.dtype)


def gradient_divisors(x, offsets, index, weights, reduce, mode):
    """Among how many entries a mean, max or min shares each value of its gradient."""
    terms, pieces = _terms_by_group(x, offsets, index, weights, mode)
    divisors = terms.new_ones(len(pieces), *terms.shape[1:])
    for divisor, piece in zip(divisors, pieces, strict=True):
        if len(piece):
            ties = (piece == _REDUCTIONS[reduce](piece, 0)).sum(0)
            divisor.copy_(len(piece) if reduce == "mean" else ties)
    return divisors.to(x.dtype)


def _gather_reduce_backward(gradient, x, offsets, index, weights, reduce, mode, *_):
    """With both gradients wanted."""
    return gradients(
        lambda x, weights: gather_reduce(x, offsets, index, weights, reduce, mode),
        *(gradient, x, weights),
    )


def embedding_bags(tables, offsets, index, weights=None, reduce="sum", sparse=False):
    groups, bags = _groups(offsets), []
    batch = len(groups) // len(tables)
    for f, table in enumerate(tables):
        own = groups[f * batch : (f + 1) * batch]
        entries = slice(own[0].start, own[-1].stop) if own else slice(0)
        ends = [group.stop - entries.start for group in own]
        factors = None if weights is None else weights[entries]
        bags.append(gather_reduce(table, ends, index[entries], factors, reduce))
    return torch.cat(bags, 1)


def _embedding_bags_backward(gradient, rows, widths, offsets, index, weights, reduce, _):
    tables = map(gradient.new_zeros, zip(rows, widths, strict=True))
    return gradients(
        lambda *tables: embedding_bags(tables, offsets, index, weights, reduce), gradient, *tables
    )


def _embedding_bags_dot(gradient, tables, offsets, index, reduce):
    return gradients(
        lambda weights: embedding_bags([*map(_wide, tables)], offsets, index, weights, reduce),
        gradient,
        gradient.new_ones(index.shape, dtype=torch.promote_types(gradient.dtype, torch.float32)),
    )


def segment_softmax(x, offsets):
    pieces = []
    for scores in (_wide(x[group]) for group in _groups(offsets)):
        is_void = (scores == -math.inf).all(0)
        pieces.append(scores.masked_fill(is_void, 0).softmax(0).masked_fill(is_void, 0))
    spare = _wide(x[sum(map(len, pieces)) :])
    return torch.cat([*pieces, torch.where(torch.zeros_like(spare, dtype=bool), spare, 0)]).to(
        x.dtype
    )


def _segment_softmax_backward(gradient, result, offsets, _):
    found = torch.zeros_like(_wide(result))
    for group in _groups(offsets):
        shares, grad_shares = _wide(result[group]), _wide(gradient[group])
        found[group] = shares * (grad_shares - (shares * grad_shares).sum(0))
    return found.to(result.dtype)


def moe(
    x,
    up,
    down,
    ids,
    weights,
    up_bias=None,
    down_bias=None,
    transposed=False,
    activation="swiglu",
    limit=None,
    up_scales=None,
    down_scales=None,
    format="none",
):
    """The activation and each expert's answer are rounded to the dtype of x, as any layer's are."""
    up, down = (
        dequantize(up, up_scales, format, x.dtype),
        dequantize(down, down_scales, format, x.dtype),
    )
    result = torch.zeros_like(_wide(x))
    for e in range(len(up)):
        tokens, slots = (ids == e).nonzero(as_tuple=True)
        first, second = (None if bias is None else bias[e] for bias in (up_bias, down_bias))
        hidden = matmul(x[tokens], up[e], first, False, transposed, activation, limit=limit)
        answers = _wide(matmul(hidden, down[e], second, False, transposed))
        result = result.index_add(0, tokens, answers * _wide(weights)[tokens, slots, None])
    return result.to(x.dtype)


def _cross_entropy(logits, target, reduction, ignore_index, smoothing=0.0):
    flat = _wide(logits).reshape(target.numel(), logits.shape[-1]), target.flatten().long()
    loss = functional.cross_entropy(
        *flat, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )
    loss = loss.reshape(target.shape) if reduction == "none" else loss
    return loss.to(torch.promote_types(logits.dtype, torch.float32))


def _cross_entropy_backward(gradient, logits, *rest):
    return gradients(lambda logits: _cross_entropy(logits, *rest), gradient, logits)


def linear_cross_entropy(
    x, weight, target, bias=None, reduction="mean", ignored=-100, smoothing=0.0, scale=1.0, cap=None
):
    """Logits are rounded to the dtype of x, as any layer's are. Their gradient is not."""
    logits = matmul(_wide(x), _wide(weight), _wide(bias), False, True)
    z = scale * (logits + (logits.to(x.dtype) - logits).detach())
    z = z if cap is None else cap * (z / cap).tanh()
    loss = _cross_entropy(z, target, reduction, ignored, smoothing)
    return loss.to(torch.promote_types(x.dtype, torch.float32))


def _linear_cross_entropy_gradients(x, weight, target, bias, *rest):
    """With every gradient wanted."""
    *options, gradient, _ = rest
    loss = linear_cross_entropy(x, weight, target, bias, *options)
    found = gradients(
        lambda x, weight, bias: linear_cross_entropy(x, weight, target, bias, *options),
        torch.ones_like(loss) if gradient is None else gradient,
        *(None if each is None else each.to(loss.dtype) for each in (x, weight, bias)),
    )
    return [loss, *found]


@torch.enable_grad()
def gradients(function, gradient, *inputs):
    """In float64 throughout, and rounded at the end."""
    leaves = [None if each is None else _wide(each.detach()).requires_grad_() for each in inputs]
    result = function(*leaves)
    given = [each for each in leaves if each is not None]
    result = result + sum(each.flatten()[:0].sum() for each in given)
    found = iter(torch.autograd.grad(result, given, _wide(gradient)))
    return [
        gradient.new_empty(0) if each is None else next(found).to(each.dtype) for each in inputs
    ]


def _activation_backward(gradient, preactivation, activation):
    return gradients(lambda x: activate(x, activation), gradient, preactivation)[0]


def _moe_backward(gradient, x, up, down, weights, up_bias, down_bias, _, routes, offsets, *options):
    """With every gradient wanted."""
    places = routes[2].view(weights.shape)
    ids = torch.searchsorted(offsets, places, right=True).masked_fill(places < 0, -1)
    options = *options[:2], *options[3:]
    trained = (None, None) if up.itemsize == 1 else (up, down)

    def layer(x, first, second, *rest):
        return moe(
            x,
            up if first is None else first,
            down if second is None else second,
            ids,
            *rest,
            *options,
        )

    return gradients(layer, gradient, x, *trained, weights, up_bias, down_bias)


ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu_tanh"]
GATED = ACTIVATIONS[-2:]
# No product fuses the last two, and only moe has the last.
GATES = [*ACTIVATIONS, "relu2", "swiglu_oai"]


_ROUNDING_OPTIONS = [*GATES[2:], "mean"]


def assert_agrees(op, arguments, results):
    """Exactly, given small integers, unless a function, a quotient or a layer must round."""
    expected = as_list(globals()[op](*arguments))
    results = [each.to(expected[0].device) for each in as_list(results)]
    options = [each for each in arguments if isinstance(each, str)]
    shares_ties = op == "_gather_reduce_backward" and "sum" not in options
    if "moe" in op or shares_ties:
        assert_near(results, expected, 4)
    elif "cross_entropy" in op:
        # The logits' gradient is rounded to their dtype, and so is what follows from it.
        assert_near(results[0], expected[0], 2)
        assert_near([each.to(arguments[0].dtype) for each in results[1:]], expected[1:], 4)
    elif op == "segment_softmax" or any(each in _ROUNDING_OPTIONS for each in options):
        assert_near(results, expected)
    else:
        assert_equal(results, expected)
