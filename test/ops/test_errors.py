"""The text of every error. Run with EXPECTTEST_ACCEPT=1 to take a deliberate change."""

import pytest
import torch
from expecttest import assert_expected_inline
from support.errors import Transcript, endless, message_of, refusal, t
from support.samples import OPS, SAMPLES, ints
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import torch_gpuops as gpuops

outer = torch.ops.gpuops._grouped_outer


def test_split(refused):
    refused(gpuops.split, t(4, 6), [2, 3], 1)
    refused(gpuops.split, t(6), [8, -2])
    refused(gpuops.split, t(6), [-1, -1])
    refused(gpuops.split, t(6), [7, -1])
    refused(gpuops.split, t(6), [])
    refused(gpuops.split, t(6), 0)
    refused(gpuops.split, t(6), 2, 1)
    refused(gpuops.split, t(), [1])
    refused(gpuops.split, t(6), [2**63 - 1, 2**63 - 1, 8])
    refused(gpuops.split, endless(2**40), 1)
    refused(gpuops.split_equal, t(4, 6), 4, 1)
    refused(gpuops.split_equal, t(4, 6), 0)
    refused(gpuops.split_equal, t(4, 6), 2, -3)
    refused(gpuops.split_equal, t(0), 2**40)
    refused(gpuops.split_equal, endless(2**62), 1)
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::split: sizes [2, 3] add up to 5, but dim 1 of shape [4, 6] has length 6
RuntimeError: gpuops::split: sizes must be 0 or more, or -1 for the rest, but are [8, -2]
RuntimeError: gpuops::split: only one size may be -1, but sizes are [-1, -1]
RuntimeError: gpuops::split: sizes [7, -1] add up to at least 7, but dim 0 of shape [6] has length 6
RuntimeError: gpuops::split: one call makes 1 to 1048576 pieces, not 0
RuntimeError: gpuops::split: a piece size must be positive, but is 0 for dim 0 of shape [6]
IndexError: gpuops::split: dim 1 is out of range for 1 dimension
RuntimeError: gpuops::split: x must have at least one dimension, but is a scalar
RuntimeError: gpuops::split: sizes [9223372036854775807, 9223372036854775807, 8] add up to more than 2^63
RuntimeError: gpuops::split: one call makes 1 to 1048576 pieces, not 1099511627776
RuntimeError: gpuops::split_equal: dim 1 of shape [4, 6] has length 6, which does not divide into 4 equal pieces
RuntimeError: gpuops::split_equal: one call makes 1 to 1048576 pieces, not 0
IndexError: gpuops::split_equal: dim -3 is out of range for 2 dimensions
RuntimeError: gpuops::split_equal: one call makes 1 to 1048576 pieces, not 1099511627776
RuntimeError: gpuops::split_equal: a float32 result of shape [4611686018427387904] has more than 2^63 bytes""",
    )


def test_concat_and_vstack(refused):
    refused(gpuops.concat, [t(2, 3), t(2, 4)])
    refused(gpuops.concat, [t(0), t(2, 3), t(3)], 1)
    refused(gpuops.concat, [t(2), t()])
    refused(gpuops.concat, [t(2, 3)], 2)
    refused(gpuops.concat, [t(2), t(2, dtype=torch.float8_e4m3fn)])
    refused(gpuops.concat, [endless(2**62, dtype=torch.int8)] * 2)
    refused(gpuops.concat, [endless(2**60)] * 2)
    refused(gpuops.concat, [])
    refused(gpuops.vstack, [t(3), t(2, 4)])
    refused(gpuops.vstack, [t(3), t(1, 1, 3)])
    refused(gpuops.vstack, [])
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::concat: shapes must match except in dim 0, but tensor 0 has shape [2, 3] and tensor 1 has shape [2, 4]
RuntimeError: gpuops::concat: shapes must match except in dim 1, but tensor 1 has shape [2, 3] and tensor 2 has shape [3]
RuntimeError: gpuops::concat: every input must have at least one dimension, but tensor 1 is a scalar
IndexError: gpuops::concat: dim 2 is out of range for 2 dimensions
RuntimeError: gpuops::concat: dtypes must promote to a common one, but float32 and float8_e4m3fn do not
RuntimeError: gpuops::concat: the lengths of dim 0 add up to more than 2^63
RuntimeError: gpuops::concat: a float32 result of shape [2305843009213693952] has more than 2^63 bytes
ValueError: gpuops::concat: needs at least one tensor, but the list is empty
RuntimeError: gpuops::vstack: shapes must match except in dim 0, but tensor 0 has shape [3] and tensor 1 has shape [2, 4]
RuntimeError: gpuops::vstack: shapes must match except in dim 0, but tensor 0 has shape [3] and tensor 1 has shape [1, 1, 3]
RuntimeError: gpuops::vstack: needs at least one tensor, but the list is empty""",
    )


def test_more_tensors_than_the_limit():
    many = 2**20 + 1
    for place in ("cpu", "meta"):
        x = torch.empty(0, device=place)
        calls = [(gpuops.concat, [x] * many), (gpuops.vstack, [x] * many)]
        calls.append((gpuops.split, x, [0] * many))
        messages = [message_of(op, arguments, {}) for op, *arguments in calls]
        assert_expected_inline(
            "\n".join(messages),
            """\
RuntimeError: gpuops::concat: one call takes at most 1048576 tensors, not 1048577
RuntimeError: gpuops::vstack: one call takes at most 1048576 tensors, not 1048577
RuntimeError: gpuops::split: one call makes 1 to 1048576 pieces, not 1048577""",
        )


def test_gather(refused):
    refused(gpuops.gather, t(3, 2), t(2))
    refused(gpuops.gather, t(3, 2), ints([0]), 2)
    refused(gpuops.gather, t(), ints([0]))
    refused(gpuops.gather, t(3, 2), ints([0]), 1, 2)
    refused(gpuops.gather, t(3, 2), ints([[0]] * 3), 0, 1)
    refused(gpuops.gather, t(3, 2), ints([[0]] * 2), 1, 1)
    refused(gpuops.gather, t(3, 2), ints([0]), mode="clip")
    refused(gpuops.gather, t(0, 2), ints([0]))
    refused(gpuops.gather, endless(2, 2**40), ints(0).expand(2**40))
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::gather: index must be int32 or int64, not float32
IndexError: gpuops::gather: dim 2 is out of range for 2 dimensions
IndexError: gpuops::gather: dim 0 is out of range for 0 dimensions
IndexError: gpuops::gather: batch_dims 2 is out of range for an index of shape [1]
RuntimeError: gpuops::gather: batch_dims must not exceed dim, but is 1 where dim is 0
RuntimeError: gpuops::gather: the first 1 dimensions must be equal, but x has shape [3, 2] and index has shape [2, 1]
RuntimeError: gpuops::gather: mode must be 'raise', 'strict', 'zero' or 'pad', not 'clip'
IndexError: gpuops::gather: dim 0 has length 0, so every index is out of range, and index has shape [1]
RuntimeError: gpuops::gather: a float32 result of shape [1099511627776, 1099511627776] has more than 2^63 bytes""",
    )


def test_scatter_sum(refused):
    refused(gpuops.scatter_sum, t(2, dtype=torch.int8), ints([0, 1]), 3)
    refused(gpuops.scatter_sum, t(2), ints([0, 1], torch.bool), 3)
    refused(gpuops.scatter_sum, t(2), ints([0, 1]), -1)
    refused(gpuops.scatter_sum, t(2), ints([0, 1]), 0)
    refused(gpuops.scatter_sum, t(2), ints([[0, 1]]), 3)
    refused(gpuops.scatter_sum, t(3, 2), ints([0, 1]), 3)
    refused(gpuops.scatter_sum, t(2), ints([0, 1]), 3, 1)
    refused(gpuops.scatter_sum, t(3, 1), ints([[0], [1]]), 3, 1, 1)
    refused(gpuops.scatter_sum, t(2), ints([0, 1]), 3, mode="wrap")
    refused(gpuops.scatter_sum, t(2, 4), ints([0, 1]), 2**62)
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::scatter_sum: src must be float16, bfloat16, float32, float64, complex, int32 or int64, not int8
RuntimeError: gpuops::scatter_sum: index must be int32 or int64, not bool
RuntimeError: gpuops::scatter_sum: size must be 0 or more, not -1
IndexError: gpuops::scatter_sum: dim 0 has length 0, so every index is out of range, and index has shape [2]
RuntimeError: gpuops::scatter_sum: src must have every dimension of index, but has shape [2] where index has shape [1, 2]
RuntimeError: gpuops::scatter_sum: from dim 0 on, src must have the index's lengths [2], but has shape [3, 2]
IndexError: gpuops::scatter_sum: dim 1 is out of range for 1 dimension
RuntimeError: gpuops::scatter_sum: the first 1 dimensions must be equal, but src has shape [3, 1] and index has shape [2, 1]
RuntimeError: gpuops::scatter_sum: mode must be 'raise', 'strict', 'zero' or 'pad', not 'wrap'
RuntimeError: gpuops::scatter_sum: a float32 result of shape [4611686018427387904, 4] has more than 2^63 bytes""",
    )


def test_matmul(refused):
    refused(gpuops.matmul, t(2, 3), t(4, 5))
    refused(gpuops.matmul, t(2, 3), t(3, 5), None, True, True)
    refused(gpuops.matmul, t(2, 2, 3), t(3, 3, 5))
    refused(gpuops.matmul, t(), t(3))
    refused(gpuops.matmul, t(2, 3), t(3, 5), t(2))
    refused(gpuops.matmul, t(2, 3), t(3, 5), t(1, 2, 5))
    refused(gpuops.matmul, t(2, 3), t(3, 5, dtype=torch.float16))
    refused(gpuops.matmul, t(2, 3), t(3, 5), t(5, dtype=torch.float64))
    refused(gpuops.matmul, t(3, dtype=torch.int32), t(3, dtype=torch.int32))
    refused(gpuops.matmul, endless(2**40, 1), endless(1, 2**40))
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::matmul: the inner lengths must be equal, but are 3 and 4: a has shape [2, 3] and b has shape [4, 5]
RuntimeError: gpuops::matmul: the inner lengths must be equal, but are 2 and 5: a has shape [2, 3], transposed, and b has shape [3, 5], transposed
RuntimeError: gpuops::matmul: batch dimensions must broadcast, but a has shape [2, 2, 3] and b has shape [3, 3, 5]
RuntimeError: gpuops::matmul: both operands must have at least one dimension, but a has shape [] and b has shape [3]
RuntimeError: gpuops::matmul: bias must broadcast to the result's shape [2, 5], but has shape [2]
RuntimeError: gpuops::matmul: bias must broadcast to the result's shape [2, 5], but has shape [1, 2, 5]
RuntimeError: gpuops::matmul: all operands must have one dtype, but found float32, and float16 in b
RuntimeError: gpuops::matmul: all operands must have one dtype, but found float32, and float64 in bias
RuntimeError: gpuops::matmul: a must be float16, bfloat16, float32 or float64, not int32
RuntimeError: gpuops::matmul: a float32 result of shape [1099511627776, 1099511627776] has more than 2^63 bytes""",
    )


def test_grouped_matmul(refused):
    x, weight, offsets = t(4, 3), t(2, 3, 5), ints([1, 4])
    refused(gpuops.grouped_matmul, t(3), weight, offsets)
    refused(gpuops.grouped_matmul, x, t(3, 5), offsets)
    refused(gpuops.grouped_matmul, x, t(3, 3, 5), offsets)
    refused(gpuops.grouped_matmul, x, weight, ints([0, 1, 4]))
    refused(gpuops.grouped_matmul, x, weight, offsets, transpose_weight=True)
    refused(gpuops.grouped_matmul, x, weight.double(), offsets)
    refused(gpuops.grouped_matmul, x, weight, offsets.float())
    refused(gpuops.grouped_matmul, x, weight, offsets[None])
    refused(gpuops.grouped_matmul, x, weight, offsets, ints([[0]]))
    refused(gpuops.grouped_matmul, x[:0], weight, offsets, ints([0]))
    refused(gpuops.grouped_matmul, x, weight, offsets, bias=t(5))
    refused(gpuops.grouped_matmul, x, weight, offsets, mode="")
    refused(gpuops.grouped_matmul, x, weight, offsets, ints(0).expand(2**60))
    refused(outer, x, t(5, 2), offsets)
    refused(outer, x, t(4, 2, dtype=torch.float16), offsets)
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::grouped_matmul: x must be [rows, K], but has shape [3]
RuntimeError: gpuops::grouped_matmul: weight must be [G, K, N] with K = 3 from x, but has shape [3, 5]
RuntimeError: gpuops::grouped_matmul: offsets must hold the end of each of the 3 groups in weight, but has length 2
RuntimeError: gpuops::grouped_matmul: offsets must hold the end of each of the 2 groups in weight, but has length 3; if it starts with 0, as a CSR pointer does, pass offsets[1:]
RuntimeError: gpuops::grouped_matmul: weight must be [G, N, K] with K = 3 from x, but has shape [2, 3, 5]
RuntimeError: gpuops::grouped_matmul: all operands must have one dtype, but found float32, and float64 in weight
RuntimeError: gpuops::grouped_matmul: offsets must be int32 or int64, not float32
RuntimeError: gpuops::grouped_matmul: offsets must have one dimension, but has shape [1, 2]
RuntimeError: gpuops::grouped_matmul: index must have one dimension, but has shape [1, 1]
IndexError: gpuops::grouped_matmul: dim 0 has length 0, so every index is out of range, and index has shape [1]
RuntimeError: gpuops::grouped_matmul: bias must be [G, N] = [2, 5], but has shape [5]
RuntimeError: gpuops::grouped_matmul: mode must be 'raise', 'strict', 'zero' or 'pad', not ''
RuntimeError: gpuops::grouped_matmul: a float32 result of shape [1152921504606846976, 5] has more than 2^63 bytes
RuntimeError: gpuops::_grouped_outer: y must be [4, N], but has shape [5, 2]
RuntimeError: gpuops::_grouped_outer: all operands must have one dtype, but found float32, and float16 in y""",
    )


def test_out(refused):
    refused(gpuops.concat, [t(2), t(3)], out=t(4))
    refused(gpuops.vstack, [t(2)], out=t(2))
    refused(gpuops.gather, t(3), ints([0]), out=t(1, dtype=torch.float64))
    refused(gpuops.matmul, t(2, 3), t(3, 2), out=t(2).expand(2, 2))
    refused(gpuops.split, t(5), [2, 3], out=[t(2)])
    refused(gpuops.split, t(5), [2, 3], out=[t(2), t(2)])
    refused(gpuops.split_equal, t(4), 2, out=[t(2), t(2), t(2)])
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::concat: out must have the result's shape [5], but has shape [4]
RuntimeError: gpuops::vstack: out must have the result's shape [1, 2], but has shape [2]
RuntimeError: gpuops::gather: out must have the result's dtype float32, but has float64
RuntimeError: gpuops::matmul: out must not overlap itself, but has shape [2, 2] and strides [0, 1]
RuntimeError: gpuops::split: out must have a tensor for each of the 2 pieces, but has 1
RuntimeError: gpuops::split: out[1] must have the result's shape [3], but has shape [2]
RuntimeError: gpuops::split_equal: out must have a tensor for each of the 2 pieces, but has 3""",
    )


def test_out_that_shares_memory_or_needs_a_gradient():
    refused, x = Transcript([]), t(6)
    refused(gpuops.concat, [x[:4]], out=x[2:])
    refused(gpuops.matmul, t(6, 2), t(2), x, out=x)
    refused(gpuops.split_equal, t(6), 3, out=[x[:2], t(2), x[1:3]])
    refused(gpuops.split_equal, t(6).requires_grad_(), 1, out=[x])
    assert_expected_inline(
        str(refused),
        """\
RuntimeError: gpuops::concat: out must not overlap an input, but shares memory with one of shape [4]
RuntimeError: gpuops::matmul: out must not overlap an input, but shares memory with one of shape [6]
RuntimeError: gpuops::split_equal: the tensors in out must not overlap, but out[0] and out[2] do
RuntimeError: gpuops::split_equal: a call with out= has no gradient, but a tensor of shape [6] requires one""",
    )


def test_indices_and_offsets_on_the_cpu():
    refused, x, weight = Transcript([]), t(4, 3), t(2, 3, 5)
    refused(gpuops.gather, x, [0, 4])
    refused(gpuops.gather, x, [-4], 1)
    refused(gpuops.gather, x, [2**32])
    refused(gpuops.gather, t(3, 0), [7])
    refused(gpuops.scatter_sum, t(2), [0, -4], 3)
    refused(gpuops.scatter_sum, t(1, 0), [3], 3)
    refused(gpuops.grouped_matmul, x, weight, ints([1, 2]), [0, 1, 4])
    refused(gpuops.grouped_matmul, x, weight, ints([-1, 4]), mode="pad")
    refused(gpuops.grouped_matmul, x, weight, ints([3, 2]))
    refused(gpuops.grouped_matmul, x, weight, ints([1, 5]))
    refused(outer, x, x, ints([1, 5]))
    refused(outer, x, x, ints([1, 4]), ints([0, 0, -5, 0]))
    assert_expected_inline(
        str(refused),
        """\
IndexError: gpuops::gather: index 4 is out of range for a dimension of length 4
IndexError: gpuops::gather: index -4 is out of range for a dimension of length 3
IndexError: gpuops::gather: index 4294967296 is out of range for a dimension of length 4
IndexError: gpuops::gather: index 7 is out of range for a dimension of length 3
IndexError: gpuops::scatter_sum: index -4 is out of range for a dimension of length 3
IndexError: gpuops::scatter_sum: index 3 is out of range for a dimension of length 3
IndexError: gpuops::grouped_matmul: index 4 is out of range for a dimension of length 4
IndexError: gpuops::grouped_matmul: offsets must rise from 0 to at most 4, the number of rows, but offset 0 is -1 after 0
IndexError: gpuops::grouped_matmul: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 2 after 3
IndexError: gpuops::grouped_matmul: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 5 after 1
IndexError: gpuops::_grouped_outer: offsets must rise from 0 to at most 4, the number of rows, but offset 1 is 5 after 1
IndexError: gpuops::_grouped_outer: index -5 is out of range for a dimension of length 4""",
    )


def test_strict_refuses_negative_indices():
    refused, x, weight = Transcript([]), t(4, 3), t(1, 3, 5)
    refused(gpuops.gather, x, [0, -1], mode="strict")
    refused(gpuops.gather, x, [4], mode="strict")
    refused(gpuops.gather, x[:, :0], [-1], mode="strict")
    refused(gpuops.scatter_sum, t(2), [0, -1], 3, mode="strict")
    refused(gpuops.grouped_matmul, x, weight, [1], [0, -1], mode="strict")
    refused(outer, x, x, ints([4]), ints([0, 0, -2, 0]), mode="strict")
    assert_expected_inline(
        str(refused),
        """\
IndexError: gpuops::gather: index -1 is out of range for a dimension of length 4
IndexError: gpuops::gather: index 4 is out of range for a dimension of length 4
IndexError: gpuops::gather: index -1 is out of range for a dimension of length 4
IndexError: gpuops::scatter_sum: index -1 is out of range for a dimension of length 3
IndexError: gpuops::grouped_matmul: index -1 is out of range for a dimension of length 4
IndexError: gpuops::_grouped_outer: index -2 is out of range for a dimension of length 4""",
    )


def test_arguments_in_another_librarys_order():
    refused, x = Transcript([]), t(4, 3)
    refused(gpuops.gather, x, 1, ints([0]))
    refused(gpuops.gather, x, 1, [0])
    refused(gpuops.gather, [1.0, 2.0], [0])
    refused(gpuops.scatter_sum, 1, ints([0]), 2)
    refused(gpuops.scatter_sum, x, ints([0]), x)
    refused(gpuops.grouped_matmul, None, x, [1])
    refused(gpuops.split, 2, 2)
    assert_expected_inline(
        str(refused),
        """\
TypeError: gpuops::gather: the order is (x, index, dim), unlike index_select's, but index is 1 and dim is a Tensor
TypeError: gpuops::gather: the order is (x, index, dim), unlike index_select's, but index is 1 and dim is a list
TypeError: gpuops::gather: the first argument, x, must be a tensor, not list
TypeError: gpuops::scatter_sum: the first argument, src, must be a tensor, not int
TypeError: gpuops::scatter_sum: size must be an int, or a tensor that holds one, but is a float32 tensor of shape [4, 3]
TypeError: gpuops::grouped_matmul: the first argument, x, must be a tensor, not NoneType
TypeError: gpuops::split: the first argument, x, must be a tensor, not int""",
    )


def test_unknown_multiplier(refused, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "cublas")
    refused(gpuops.matmul, t(2), t(2))
    refused(gpuops.grouped_matmul, t(1, 1), t(1, 1, 1), ints([1]))
    refused(outer, t(1, 1), t(1, 1), ints([1]))
    assert_expected_inline(
        str(refused),
        """\
ValueError: gpuops::matmul: GPUOPS_MATMUL must be 'auto', 'native', 'invariant' or 'torch', not 'cublas'
ValueError: gpuops::grouped_matmul: GPUOPS_MATMUL must be 'auto', 'native', 'invariant' or 'torch', not 'cublas'
ValueError: gpuops::_grouped_outer: GPUOPS_MATMUL must be 'auto', 'native', 'invariant' or 'torch', not 'cublas'""",
    )


def test_unknown_huge_pages_setting(monkeypatch):
    monkeypatch.setenv("GPUOPS_HUGE_PAGES", "yes")
    assert_expected_inline(
        refusal(gpuops.concat, [endless(2**21)], places=[]),
        """ValueError: gpuops: GPUOPS_HUGE_PAGES must be '0' or '1', not 'yes'""",
    )


def calls_with_one_tensor_changed(op, change):
    sample = next(sample for sample in SAMPLES if sample.op == op)
    flat, structure = tree_flatten(sample.arguments())
    for i, value in enumerate(flat):
        if torch.is_tensor(value):
            arguments = tree_unflatten([*flat[:i], change(value), *flat[i + 1 :]], structure)
            yield getattr(gpuops, op, outer), arguments, {}
    if op in ("concat", "vstack", "gather", "matmul", "split", "split_equal"):
        out = tree_map_only(torch.Tensor, change, sample.ours(*sample.arguments()))
        yield getattr(gpuops, op), sample.arguments(), {"out": out}


@pytest.mark.parametrize(
    "op", [op for op in OPS if op not in ("split", "split_equal", "sort_index")]
)
def test_tensors_on_two_devices(op, device):
    other = "meta" if device == "cpu" else device
    for function, arguments, options in calls_with_one_tensor_changed(op, lambda x: x.to(other)):
        # The Python face would move an index from the CPU.
        message = message_of(
            function if options else getattr(torch.ops.gpuops, op), arguments, options
        )
        start, found = message.split(", but found ")
        assert start == f"RuntimeError: gpuops::{op}: all tensors must be on one device"
        assert {name.partition(":")[0] for name in found.split(" and ")} == {"cpu", other}


EXOTIC = {
    "has layout Sparse": torch.Tensor.to_sparse,
    "has layout SparseCsr": lambda x: torch.atleast_2d(x).flatten(1).to_sparse_csr(),
    "is quantized": lambda x: torch.quantize_per_tensor(x.float(), 1.0, 0, torch.qint8),
    "is nested": lambda x: torch.nested.nested_tensor([x]),
    "is nested, jagged": lambda x: torch.nested.nested_tensor([x], layout=torch.jagged),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", EXOTIC)
@pytest.mark.parametrize("op", OPS)
def test_sparse_quantized_and_nested_tensors(op, kind):
    for call in calls_with_one_tensor_changed(op, EXOTIC[kind]):
        message = message_of(*call)
        assert message.startswith(f"NotImplementedError: gpuops::{op}: ")
        assert message.endswith(f" must be a plain strided tensor, but {kind.partition(',')[0]}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.inference_mode()
def test_a_nested_tensor_in_inference_mode():
    message = message_of(gpuops.split, (torch.nested.nested_tensor([t(2)]), 1), {})
    assert_expected_inline(
        message,
        """NotImplementedError: gpuops::split: x must be a plain strided tensor, but is nested""",
    )
