"""Under GPUOPS_MATMUL=invariant a row has the same bits alone, and anywhere in any batch."""

import random

import pytest
import torch
from support import random_kinds, reference
from support.devices import only
from support.kernels import SIMT_TILES, forced_plan, instruction_sets, traced
from support.switched import KINDS
from support.tensors import FLOATS, assert_same_bits, name_of

import torch_gpuops as gpuops

each_type = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
ACTIVATIONS = ["none", "none", "gelu", "relu", "gelu_tanh", "swiglu"]
# The most rows, and the longest side of a weight. MUSA's card is emulated.
LIMITS = {"cpu": (300, 600), "cuda": (3000, 3000), "musa": (150, 140)}
CASES = {"cpu": 4, "cuda": 25, "musa": 3}


@pytest.fixture(autouse=True)
def _invariant(_our_own_kernels, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "invariant")


class Draw(random.Random):
    def __init__(self, seed, device, dtype):
        super().__init__(seed)
        self.device, self.dtype = torch.device(device).type, dtype
        self.rows, self.longest = LIMITS[self.device]

    def side(self):
        unit = self.choice([2, 16, 16, 64])
        return unit * round((self.longest / unit) ** (self.random() ** 0.5))

    def values(self, *shape, scale=1):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def weight(self, *shape, transposed):
        *stack, k, n = shape
        return self.values(*stack, *((n, k) if transposed else (k, n)), scale=k**-0.5)

    def layout(self, x):
        stepped = torch.stack([x, x], 2)[:, :, 0]
        return self.choice([x, x, x, x.T.contiguous().T, stepped])

    def assert_invariant(self, call):
        """`call(picks)` gives a row for each pick. Returns all rows, and the kernels that ran."""
        whole, seen = traced(call, torch.arange(self.rows, device=self.device))
        for count in (
            1,
            self.randint(2, 9),
            *(round(self.rows ** self.random()) for _ in range(3)),
        ):
            picks = torch.randint(self.rows, (count,), device=self.device)
            plan = random_kinds.plan(self, "matmul") if self.random() < 0.4 else [None]
            # A card with tensor cores never picks the SIMT kernel by length.
            with forced_plan(
                *([None] if plan[0] in SIMT_TILES and self.device == "cuda" else plan)
            ):
                part, kernels = traced(call, picks)
            assert_same_bits(part, whole[picks])
            seen |= kernels
        assert not seen & {"aten", "split_k", "swapped_split_k"}
        return whole, seen


def draws(device, dtype):
    for number, _ in enumerate(instruction_sets(device)):
        for seed in range(CASES[device]):
            yield Draw(100 * number + seed, device, dtype)


def check_matmul(draw):
    k, n, transposed = draw.side() - draw.choice([0, 0, 1]), draw.side(), draw.random() < 0.7
    x, weight = draw.values(draw.rows, k), draw.weight(k, n, transposed=transposed)
    rest = weight, draw.choice([None, draw.values(n)]), False, transposed, draw.choice(ACTIVATIONS)

    def call(picks):
        rows = draw.layout(x[picks]).requires_grad_(draw.random() < 0.3)
        shaped = draw.choice([rows, rows, rows[None], rows[:, None]])
        return gpuops.matmul(shaped, *rest).detach().flatten(0, -2)

    whole, _ = draw.assert_invariant(call)
    expected = reference.matmul(x, *rest).double()
    assert (whole - expected).norm() <= 8 * torch.finfo(draw.dtype).eps * expected.norm()


def check_grouped_matmul(draw):
    k, n, groups, transposed = draw.side(), draw.side(), draw.randint(1, 5), draw.random() < 0.5
    x, weight = draw.values(draw.rows, k), draw.weight(groups, k, n, transposed=transposed)
    bias, activation = draw.choice([None, draw.values(groups, n)]), draw.choice(ACTIVATIONS)
    group_of = torch.randint(groups, (draw.rows,), device=draw.device)

    def call(picks):
        order, ends = gpuops.sort_index(group_of[picks], groups)
        rows, index = draw.choice([(x, picks[order]), (draw.layout(x[picks[order]]), None)])
        found = gpuops.grouped_matmul(
            rows, weight, ends, index, bias, transposed, "raise", activation
        )
        return found[order.argsort()]

    draw.assert_invariant(call)


def check_moe(draw):
    width, inner, experts = draw.side(), draw.side(), draw.randint(2, 6)
    transposed, activation = draw.random() < 0.5, draw.choice(["swiglu", "gelu"])
    first = inner * (1 + (activation == "swiglu"))
    up = draw.weight(experts, width, first, transposed=transposed)
    down = draw.weight(experts, inner, width, transposed=transposed)
    biases = draw.choice([(None, None), (draw.values(experts, first), draw.values(experts, width))])
    x, weights = draw.values(draw.rows, width), draw.values(draw.rows, 2)
    ids = torch.randint(-1, experts, (draw.rows, 2), device=draw.device)

    def call(picks):
        tokens = draw.layout(x[picks]).requires_grad_(draw.random() < 0.3)
        routes = ids[picks], weights[picks]
        return gpuops.moe(tokens, up, down, *routes, *biases, transposed, activation).detach()

    return draw.assert_invariant(call)[1]


each_operator = pytest.mark.parametrize("check", [check_matmul, check_grouped_matmul, check_moe])


@each_operator
@each_type
def test_any_length_place_and_route(check, dtype, device):
    for draw in draws(device, dtype):
        check(draw)


@each_operator
def test_the_kernels_that_ampere_adds(check, sm80):
    for draw in draws("cuda", torch.bfloat16):
        check(draw)


def test_decoding_keeps_its_kernel(family):
    seen = set().union(*(check_moe(Draw(seed, "cuda", torch.float16)) for seed in range(8)))
    assert {"sm80_decode", f"{family}_grouped_rows"} <= seen


@only("cpu", "cuda")
@pytest.mark.parametrize("name", ["linear", "conv1d", "pyg_linear", "mixtral", "lfm2"])
@pytest.mark.parametrize("casts", [False, True])
def test_a_switched_module_sends_us_every_product(name, casts, device):
    layer, inputs = KINDS[name].twins(device)[0].layer, KINDS[name].inputs(device, 300)
    with torch.autocast(device, torch.bfloat16, casts):
        whole = layer(*inputs)
        with torch.no_grad():
            alone, kernels = traced(layer, *(each[7:8] for each in inputs))
    assert kernels
    assert_same_bits(alone, whole[7:8].detach())


@only("cpu", "cuda")
def test_a_compiled_model_sends_us_every_product(device, rewritten):
    model = torch.nn.Sequential(torch.nn.Linear(40, 24), torch.nn.ReLU(), torch.nn.Linear(24, 1))
    compiled, x = torch.compile(model.to(device), backend="gpuops"), torch.randn(90, 40).to(device)
    whole, kernels = traced(compiled, x)
    assert kernels
    with torch.no_grad():
        for rows in (slice(7, 8), 7, slice(5, 11)):
            assert_same_bits(compiled(x[rows]), whole[rows].detach())


def test_a_switched_module_refuses_a_misspelt_setting(monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "invarient")
    with pytest.raises(ValueError, match=r"GPUOPS_MATMUL must be .* not 'invarient'"):
        gpuops.accelerate(torch.nn.Linear(4, 4))(torch.randn(2, 4))
