"""What moe promises beyond its values on the shared samples."""

import pytest
import torch
from expecttest import assert_expected_inline
from support import reference
from support.compiling import fresh_compiler
from support.tensors import assert_equal, assert_near, assert_same_bits, each_float, moved

import torch_gpuops as gpuops

H, INNER, E = 16, 8, 4
# A few tokens are decoded, and many are sorted.
each_length = pytest.mark.parametrize("tokens", [2, 140])


def layer(tokens, dtype, device="cpu"):
    """x, up, down, expert_weights and the biases, as leaves."""
    shapes = (tokens, H), (E, H, 2 * INNER), (E, INNER, H), (tokens, 2), (E, 2 * INNER), (E, H)
    return [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]


def run(ids, x, up, down, *rest, moe=gpuops.moe):
    return moe(x, up, down, ids, *rest)


def step(ids, leaves, moe=gpuops.moe):
    result = run(ids, *leaves, moe=moe)
    gradients = torch.autograd.grad(result, leaves, torch.ones_like(result))
    return [each.detach().cpu() for each in (result, *gradients)]


@each_float
@each_length
@pytest.mark.parametrize("absent", [-1, E, 2**32 + 1, -(2**63)])
def test_an_absent_expert_adds_nothing_whatever_its_weight(absent, tokens, dtype, device):
    leaves = layer(tokens, dtype)
    leaves[3] = torch.tensor([[0.5, torch.nan]] * tokens, dtype=dtype)
    ids = torch.tensor([[1, absent]] * tokens)
    found = step(ids, [each.detach().to(device).requires_grad_() for each in leaves])
    x, up, down, _, up_bias, down_bias = leaves
    hidden = reference.matmul(x, up[1], up_bias[1], activation="swiglu")
    assert_near(found[0], reference.matmul(hidden, down[1], down_bias[1]).detach() / 2, 2)
    assert all(each.isfinite().all() for each in found)
    assert not found[4][:, 1].any()


@each_float
@pytest.mark.parametrize("tokens", [0, 2, 140])
def test_nothing_leaks_from_an_idle_expert(tokens, dtype, device):
    leaves, of_experts = layer(tokens, dtype), (1, 2, 4, 5)
    for i in of_experts:
        leaves[i].data[2] = torch.nan
    ids = torch.tensor([0, 1, 3])[torch.randint(3, (tokens, 2))]
    result, *gradients = step(ids, [each.detach().to(device).requires_grad_() for each in leaves])
    assert all(each.isfinite().all() for each in (result, *gradients))
    assert not any(gradients[i][2].any() for i in of_experts)


@each_float
@each_length
def test_the_bits_depend_on_neither_the_run_nor_a_gradient(tokens, dtype, device):
    leaves, ids = layer(tokens, dtype, device), torch.randint(E, (tokens, 2))
    first = step(ids, leaves)
    assert_same_bits(step(ids, leaves), first)
    with torch.no_grad():
        assert_same_bits(run(ids, *leaves), first[0])


def test_backward_keeps_the_inputs_the_preactivation_and_the_routes():
    leaves, kept = layer(50, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each), lambda _: None):
        run(torch.randint(E, (50, 2)), *leaves)
    made = [tuple(each.shape) for each in kept if not any(each is leaf for leaf in leaves)]
    assert made == [(100, 2 * INNER), (3, 100), (E,)]


def test_ids_may_come_as_users_hold_them(device):
    leaves, ids = layer(3, torch.float32, device), torch.tensor([[0, 3], [2, 2], [1, 200]])
    for given in (ids.tolist(), ids.numpy(), ids.to(torch.uint8), ids.T.contiguous().T):
        assert_same_bits(run(given, *leaves), run(ids.to(device), *leaves))
        assert_equal(
            [each.long().cpu() for each in gpuops.sort_index(given, torch.tensor(4), "pad")],
            list(reference.sort_index(ids, 4, "pad")),
        )


def test_one_compiled_graph_takes_any_number_of_tokens(device):
    backend = "aot_eager" if device == "musa" else "inductor"
    with fresh_compiler(), torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(gpuops.moe, backend=backend, fullgraph=True, dynamic=True)
        for tokens in (5, 77):
            leaves = layer(tokens, torch.float32, device)
            ids = moved(torch.randint(E, (tokens, 2)), device)
            assert_same_bits(step(ids, leaves, compiled), step(ids, leaves))


def test_errors_name_the_rule_and_the_values():
    x, up, down, weights, up_bias, _ = (each.detach() for each in layer(3, torch.float32))
    ids = torch.zeros(3, 2, dtype=torch.int64)
    messages = []
    for call in (
        lambda: gpuops.moe(x[None], up, down, ids, weights),
        lambda: gpuops.moe(x, up.mT[:, :, :9], down, ids, weights),
        lambda: gpuops.moe(x, up, down.mT, ids, weights),
        lambda: gpuops.moe(x, up, down, ids, weights, activation="silu"),
        lambda: gpuops.moe(x, up, down, weights, ids),
        lambda: gpuops.moe(x, up, down, ids[:, :1], weights),
        lambda: gpuops.moe(x, up.half(), down, ids, weights),
        lambda: gpuops.moe(x, up, down, ids, weights, up_bias[0]),
        lambda: gpuops.moe(x, up, down, ids, weights, activation="glu"),
        lambda: gpuops.matmul(x, up[0, :, :3], activation="swiglu"),
        lambda: gpuops.matmul(x, x[0], activation="swiglu"),
        lambda: gpuops.sort_index([0, 4], 4),
        lambda: gpuops.sort_index([0, -1], 4, "strict"),
        lambda: gpuops.sort_index([0], -1),
        lambda: gpuops.sort_index([0.5], 4),
    ):
        with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as caught:
            call()
        messages.append(f"{caught.type.__name__}: {str(caught.value).splitlines()[0]}")
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: gpuops::moe: x must be [T, H], but has shape [1, 3, 16]
RuntimeError: gpuops::moe: up must be [E, H, 2I] = [4, 16, 16], but has shape [4, 16, 9]
RuntimeError: gpuops::moe: down must be [E, I, H] = [4, 16, 16], but has shape [4, 16, 8]
RuntimeError: gpuops::moe: up must be [E, H, I] = [4, 16, 8], but has shape [4, 16, 16]
RuntimeError: gpuops::moe: expert_weights must be float32 or have the dtype of x, but is int64 where x is float32
RuntimeError: gpuops::moe: expert_ids must be like expert_weights, [T, k] = [3, 2], but has shape [3, 1]
RuntimeError: gpuops::moe: all operands must have one dtype, but found float32, and float16 in up
RuntimeError: gpuops::moe: up_bias must be [E, 2I] = [4, 16], but has shape [16]
RuntimeError: gpuops::moe: activation must be 'none', 'relu', 'relu2', 'gelu', 'gelu_tanh', 'silu', 'swiglu', 'swiglu_oai' or 'geglu_tanh', not 'glu'
RuntimeError: gpuops::matmul: a gated activation needs an even number of columns, but the product has shape [3, 3]
RuntimeError: gpuops::matmul: a gated activation needs a b with columns, but b has shape [16]
IndexError: gpuops::sort_index: index 4 is out of range for a dimension of length 4
IndexError: gpuops::sort_index: index -1 is out of range for a dimension of length 4
RuntimeError: gpuops::sort_index: size must be 0 or more, not -1
RuntimeError: gpuops::sort_index: index must be int32 or int64, not float32""",
    )
