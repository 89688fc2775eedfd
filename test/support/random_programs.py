"""Writes small random programs of the calls that the backend rewrites, and all that may mislead it.

`python -m support.random_programs FIRST END` compares our backend with Inductor on those seeds.
"""

import random
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import torch

from .compiling import fresh_compiler, interpreted_inductor

N, E, W = 300, 4500, 32
# A statement is the kind of value that it makes, and its text. In that, {T} is a table [N, W],
# {R} a row for each edge, {I} ids, {S} a weight for each edge, and {M} a matrix. Those of kind
# None write in place.
_GATHERS = [
    "{T}[{I}]",
    "{T}[{I} - N]",
    "{T}.index_select(0, {I})",
    "F.embedding({I}, {T})",
    "F.embedding({I}.view(90, 50).t(), {T}, 3).reshape(E, W)",
    "{T}.gather(0, {I}[:, None].expand(E, W))",
]
_SCATTERS = [
    "{B}.index_add(0, {I}, {X})",
    "{B}.clone().index_add_(0, {I}, {X})",
    "{B}.index_add(0, {I}, {X}, alpha=2)",
    "{B}.scatter_add(0, {I}.view(-1, 1).expand(E, W), {X})",
    "{B}.index_put(({I} - N,), {X}, accumulate=True)",
    "{B}.scatter_reduce(0, {I}[:, None].expand(E, W), {X}, 'sum', include_self=False)",
]
_EXTREMES = [
    "{B}.scatter_reduce(0, {I}[:, None].expand(E, W), {X}, 'amax', include_self=False)",
    "{B}.scatter_reduce(0, {I}[:, None].expand(E, W) // 2, {X}, 'amin')",
]
_BASES = ["zeros(N, W)", "zeros(N, W)", "zeros(W, N).t()", "{T}"]
_MESSAGES = ["{R}", "{G}", "{G} * {S}[:, None]", "{S}.view(-1, 1) * {G}", "{G} * {M}[0]"]
_OTHERS = [
    ("T", "F.linear({T}, {M}, {M}[0])"),
    ("T", "F.linear({T}.view(3, 100, W).transpose(0, 1), {M}).reshape(N, W)"),
    ("T", "torch.addmm({T}, {T}, {M}.t())"),
    ("T", "({T}.reshape(3, 100, W) @ {M}.expand(3, W, W)).flatten(0, 1)"),
    ("T", "{T} + F.linear({M}[1], {M}, {M}[:1])"),
    ("T", "F.embedding_bag({I}, {T}, torch.arange(N, device=D) * 15, mode='sum', padding_idx=2)"),
    ("T", "F.embedding_bag({I}.view(N, -1), {T}, mode='sum', per_sample_weights={S}.view(N, -1))"),
    ("R", "{G}"),
    ("R", "{G} * {S}[:, None]"),
    ("R", "{R} @ {M}"),
    *(("T", each) for each in ("{T}.clone()", "{T}.detach()", "{T}.t().contiguous().t()")),
    *(("T", each) for each in ("{T}[:1].expand(N, W)", "{T}.double().to(DTYPE)", "{T}[:, :]")),
    *(("I", each) for each in ("{I}.clone()", "{I}[:]", "torch.stack([{I}, {I}], 1)[:, 0]")),
]
_DOTS = "({G} * {G}).sum(1, keepdim=True)[:, 0]"
_EXACT = [("S", _DOTS + " % 3"), ("T", "({T} @ {M}).relu()"), ("T", "({T} @ {M}).relu_()")]
_ROUNDED = [
    ("S", _DOTS + " / W"),
    ("T", "F.gelu({T} @ {M})"),
    ("T", "F.silu(F.linear({T}, {M}))"),
    ("T", "F.embedding_bag({I}.view(N, -1), {T}, mode='mean')"),
    ("T", "zeros(N, W).float().index_add(0, {I}, {G} * {S}.float()[:, None]).to(DTYPE)"),
]
_IN_BFLOAT16 = [("R", "torch._grouped_mm({G}, torch.stack([{M}, {M}]), offsets)")] * 3
_WRITES = [
    "{T}.mul_(2)",
    "{T}[:100].zero_()",
    "{T}.detach().add_(1)",
    "{T}.detach_()",
    "{T}.index_add_(0, {I}, {R})",
    "{R}.mul_(2)",
    "{S}.detach().mul_(2)",
    "{I}.copy_({I}.flip(0))",
    "torch.remainder({I} + 1, N, out={I})",
    "{I}.view(torch.float64).zero_()",
]
_MODES = ["torch.no_grad()", "torch.inference_mode()", "torch.autocast(D, torch.bfloat16)"]
_INPUTS = {"x": "T", "y": "T", "s": "I", "t": "I", "w": "S", "m": "M"}


class Program(NamedTuple):
    seed: int
    source: str
    dtype: torch.dtype
    is_exact: bool


class _Writer:
    """Fills in a statement's blanks, mostly with the latest values."""

    def __init__(self, chance):
        self.chance, self.names = chance, defaultdict(list)
        for name, kind in _INPUTS.items():
            self.names[kind].append(name)

    def __getitem__(self, kind):
        spelled = {"G": _GATHERS, "B": _BASES, "X": _MESSAGES}.get(kind)
        if kind == "R" and not self.names[kind]:
            spelled = _GATHERS
        if spelled:
            return self.chance.choice(spelled).format_map(self)
        names = self.names[kind]
        return self.chance.choices(names, range(1, len(names) + 1))[0]


def write_program(seed):
    chance = random.Random(seed)
    writer, is_exact, lines, made = _Writer(chance), chance.random() < 0.65, [], []
    dtype = chance.choice([torch.float32, torch.float64 if is_exact else torch.bfloat16])
    scatters = [("T", each) for each in _SCATTERS + _EXTREMES * is_exact]
    others = _OTHERS + (_EXACT if is_exact else _ROUNDED) + _IN_BFLOAT16 * (dtype == torch.bfloat16)
    for number in range(chance.randint(1, 6)):
        menu = chance.choices([scatters, others, [(None, each) for each in _WRITES]], [4, 4, 2])[0]
        kind, text = chance.choice(menu if made else scatters + others)
        line = text.format_map(writer)
        mode = chance.choice(_MODES[: 3 - is_exact]) if chance.random() < 0.1 else None
        if kind:
            line = f"v{number} = {line}" + f"; v{number} = v{number}.to(DTYPE)" * (kind in "TR")
            writer.names[kind].append(f"v{number}")
            made.append(f"v{number}")
        lines += [f"with {mode}:", f"    {line}"] if mode else [line]
    results = sorted({made[-1], chance.choice(made)})
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
    return Program(seed, f"def program({', '.join(_INPUTS)}):\n{body}", dtype, is_exact)


def _inputs(program, chance, device):
    generator = torch.Generator().manual_seed(program.seed)

    def make(kind):
        if kind == "I":
            return torch.randint(N, (E,), generator=generator).to(device)
        shape = {"T": (N, W), "S": (E,), "M": (W, W)}[kind]
        values = torch.randint(-1, 2, shape, generator=generator).to(device, program.dtype)
        values = values.t().contiguous().t() if chance.random() < 0.2 else values
        return values.requires_grad_(chance.random() < 0.6)

    leaves = [make(kind) for kind in _INPUTS.values()]
    return [each.clone() for each in leaves], [each for each in leaves if each.requires_grad]


@contextmanager
def _undisturbed():
    """A compile that fails in inference mode leaves the dispatcher's state changed."""
    with (
        torch._C._PreserveDispatchKeyGuard(),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "torch_gpuops cannot rewrite")
        yield


@_undisturbed()
def outcome(program, backend, device):
    """What a caller can see, up to the first error."""
    chance, seen = random.Random(program.seed), {}
    name = f"program_{program.seed}_{backend}_{device}"
    scope = vars(sys.modules.setdefault(name, ModuleType(name)))  # Dynamo imports it
    scope |= {"torch": torch, "F": torch.nn.functional, "N": N, "E": E, "W": W, "D": device}
    scope["DTYPE"] = program.dtype
    scope["offsets"] = torch.tensor([1000, E], dtype=torch.int32, device=device)
    exec("def zeros(*shape): return torch.zeros(shape, dtype=DTYPE, device=D)", scope)
    exec(program.source, scope)
    inputs, leaves = _inputs(program, chance, device)
    torch._dynamo.reset()
    try:
        dynamic = chance.random() < 0.1
        results = torch.compile(scope["program"], backend=backend, dynamic=dynamic)(*inputs)
        seen["results"] = [each.detach().clone() for each in results]
        seen["layouts"] = [(each.stride(), each.requires_grad) for each in results]
        seen["inputs"] = [each.detach().clone() for each in inputs]
        if chance.random() < 0.4:
            chance.choice([*inputs, *results]).detach().zero_()
        if trained := [each for each in results if each.requires_grad]:
            signs = [torch.arange(e.numel(), device=device).view_as(e) % 3 - 1 for e in trained]
            signs = [each.to(result.dtype) for each, result in zip(signs, trained, strict=True)]
            found = torch.autograd.grad(trained, leaves, signs, materialize_grads=True)
            seen["gradients"] = list(found)
    except Exception as error:
        seen["error"] = type(error).__name__
        seen["is_overwritten"] = "layouts" in seen and "modified by an inplace" in str(error)
    return seen


def _distance(first, second):
    """Inductor's gradient of an extreme can be NaN, where it recomputes a message otherwise."""
    return (first.double() - second.double()).masked_fill(first.isnan() & second.isnan(), 0).norm()


def difference(program, device="cpu"):
    """In words, or None. Also says whether the program ran to its end."""
    theirs, ours = (outcome(program, backend, device) for backend in ("inductor", "gpuops"))
    if theirs.get("is_overwritten") and "error" not in ours:
        # Inductor's backward read a table that eager PyTorch's does not, and ours read a copy.
        theirs = outcome(program, "eager", device) | {"layouts": theirs["layouts"]}
    for key in ("error", "layouts"):
        if ours.get(key) != theirs.get(key):
            return f"{key}: {ours.get(key)} for {theirs.get(key)}", False
    tolerance = 1e-5 if program.is_exact else 0.05
    for key in ("results", "inputs", "gradients"):
        for i, (got, wanted) in enumerate(zip(ours.get(key, []), theirs.get(key, []), strict=True)):
            error, size = _distance(got, wanted), wanted.double().nan_to_num(0).norm()
            is_close = error <= tolerance * max(size, 10)
            if not is_close and program.dtype == torch.bfloat16:  # we round less often
                finer = outcome(program._replace(dtype=torch.float32), "eager", device)[key][i]
                is_close = _distance(got, finer) <= _distance(wanted, finer)
            if got.dtype != wanted.dtype or not is_close:
                return f"{key}: off by {error:.3g} in {size:.3g}", False
    return None, "error" not in theirs


if __name__ == "__main__":
    import torch_gpuops  # noqa: F401

    with fresh_compiler(), interpreted_inductor():
        for each in map(write_program, range(*map(int, sys.argv[1:]))):
            if found := difference(each)[0]:
                print(f"seed {each.seed}, {each.dtype}: {found}\n{each.source}", flush=True)
