import pytest
import torch
from support.samples import COPYING_OPS, DIFFERENTIABLE_OPS, each_sample, over_values
from support.tensors import as_list, assert_equal, moved, small_integers
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.gpuops
pytestmark = pytest.mark.usefixtures("any_multiplier")


def gradients(op, arguments):
    values, bind = over_values(arguments)
    results = as_list(bind(op)(*values))
    if not results[0].requires_grad:
        return [torch.zeros_like(value) for value in values]
    torch.manual_seed(1)
    weights = [small_integers(result.shape, result.dtype).to(result.device) for result in results]
    found = torch.autograd.grad(results, values, weights, materialize_grads=True)
    return [gradient.cpu() for gradient in found]


@each_sample(*DIFFERENTIABLE_OPS)
def test_gradients_equal_the_reference(sample, device):
    dtypes = [torch.bfloat16, torch.float32] + [torch.complex64] * (sample.op in COPYING_OPS)
    for dtype in dtypes:
        assert_equal(
            gradients(sample.ours, sample.arguments(dtype, device, small_integers)),
            gradients(sample.reference, sample.arguments(dtype, fill=small_integers)),
        )


@each_sample(*DIFFERENTIABLE_OPS)
def test_gradcheck_and_gradgradcheck(sample, device):
    values, bind = over_values(sample.arguments(torch.float64, device))
    # gradcheck changes one element at a time, which a broadcast tensor does not allow.
    values = [value.detach().clone().requires_grad_() for value in values]

    def function(*inputs):
        return tuple(as_list(bind(sample.ours)(*inputs)))

    fast = device != "cpu"
    assert torch.autograd.gradcheck(function, values, check_forward_ad=True, fast_mode=fast)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


@each_sample("matmul", "grouped_matmul", "_grouped_outer", "moe", "concat", "gather_reduce")
def test_each_input_alone_gets_its_gradient(sample):
    arguments = sample.arguments(fill=small_integers)
    expected = gradients(sample.reference, arguments)
    values, bind = over_values(arguments)
    for chosen, wanted in zip(values, expected, strict=True):
        result = bind(sample.ours)(*(v if v is chosen else v.detach() for v in values))
        torch.manual_seed(1)
        weights = small_integers(result.shape, result.dtype)
        assert_equal(torch.autograd.grad(result, chosen, weights)[0], wanted)


def test_an_unused_piece_counts_as_zeros(device):
    x = torch.ones(5, device=device, requires_grad=True)
    ops.split(x, [1, 2, 2])[1].sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0, 0]


def test_promoted_inputs_get_gradients_of_their_own_dtype(device):
    pieces = [torch.ones(2, dtype=t) for t in (torch.float16, torch.complex64, torch.int32)]
    half, both, whole = moved(pieces, device)
    result = ops.concat([half.requires_grad_(), both.requires_grad_(), whole])
    result.backward(torch.full((6,), 2 + 3j).to(device))
    assert_equal(half.grad.cpu(), torch.full((2,), 2, dtype=torch.float16))
    assert_equal(both.grad.cpu(), torch.full((2,), 2 + 3j))


def test_changing_a_saved_index_is_noticed():
    index = torch.tensor([0, 1])
    result = ops.gather(torch.ones(3, requires_grad=True), index)
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    "shapes",
    [
        [(4096, 1, 64), (1, 64, 64)],
        [(1, 64, 64), (4096, 64, 1)],
        [(2, 2048, 1, 64), (2, 1, 64, 64)],
        [(2048, 2, 1, 64), (2, 64, 64)],
    ],
    ids=str,
)
def test_a_broadcast_operand_has_no_gradient_for_each_batch_entry(shapes):
    largest = 0

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            nonlocal largest
            result = op(*arguments, **(options or {}))
            largest = max(largest, result.numel())
            return result

    factors = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    result = ops.matmul(*factors)
    with Watcher():
        torch.autograd.grad(result, factors, torch.ones_like(result))
    assert largest == 4096 * 64
