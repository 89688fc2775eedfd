"""The short entry from Python must be no different from PyTorch's own, which it stands before."""

import gc
import sys
import warnings
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from support.processes import run_python
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gpuops as gpuops
from torch_gpuops._core.operator import operators, short_entry

ops = torch.ops.gpuops
X, INDEX = torch.arange(12.0).view(3, 4), torch.tensor([2, 0])
pytestmark = pytest.mark.skipif(
    not Path(gpuops.__file__).with_name("_C_entry.so").exists(),
    reason="built without the short entry",
)


def outcome(function, arguments, options):
    try:
        result = function(*arguments, **options)
    except Exception as error:
        return type(error), str(error)
    return type(result), [each.tolist() for each in result]


class Subclass(torch.Tensor):
    pass


CALLS = [
    ("split", (X, [1, 3], 1), {}),
    ("split", (X, X.shape[:1]), {}),
    ("split", (), {"dim": -1, "sizes": (1, -1), "x": X}),
    ("split", (X, [numpy.int64(1), 2]), {}),
    ("split", (X, [1.0, 2]), {}),
    ("split", (X, [-(2**63), 3]), {}),
    ("split", (X, 3), {}),
    ("split_equal", (X, True), {}),
    ("split_equal", (X, 2**64), {}),
    ("split_equal", (X, torch.tensor(3)), {}),
    ("concat", ([X, torch.nn.Parameter(X)],), {"dim": 1}),
    ("concat", ((X, X.as_subclass(Subclass)),), {}),
    ("concat", ([X] * 40 + [None],), {}),
    ("concat", ([],), {}),
    ("concat", (X,), {}),
    ("concat", ([X], 0, 0), {}),
    ("concat", ([X], 7), {}),
    ("vstack", (), {}),
    ("gather", (X, INDEX + 1), {"mode": "zero"}),
    ("gather", (X, INDEX + 1), {}),
    ("gather", (X, INDEX), {"mode": "\ud800"}),
    ("gather", (X, INDEX), {"mode": b"pad"}),
    ("gather", (X, None), {}),
    ("gather", (X.to_sparse(), INDEX), {}),
    ("scatter_sum", (X[:2], INDEX), {"size": 5}),
    ("matmul", (X, X, None, True), {}),
    ("matmul", (X, X, None, 0, 1), {}),
    ("matmul", (X, X), {"transpose_b": True, "bias": X[0, :3]}),
    ("matmul", (X, X, 1.0, True), {}),
    ("grouped_matmul", (X, X.T[None], INDEX[:1]), {"index": INDEX}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), CALLS)
def test_the_same_result_or_error(name, arguments, options):
    assert short_entry
    operator = next(each for each in operators if each.name == name)
    rest = operator.overload._schema.arguments[len(arguments) :]
    given = [options.get(each.name, each.default_value) for each in rest]
    whole = (*arguments, *given)
    assert outcome(operator, whole, {}) == outcome(operator.overload, whole, {})


def test_torch_ops_is_left_alone():
    assert type(ops.concat) is type(torch.ops.aten.cat)
    assert type(ops.concat.default._op) is type(torch.ops.aten.cat.default._op)
    assert type(ops.concat._op) is type(torch.ops.aten.cat._op)


def test_modes_see_every_call():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **(options or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    with Functions(), Dispatches():
        gpuops.concat([X, X])
    with Dispatches():
        gpuops.concat([X, X])
    assert seen == [ops.concat.default] * 3


def test_an_error_in_a_mode_reaches_the_caller():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, *arguments, **options):
            raise KeyError("from the mode")

    with Refusing(), pytest.raises(KeyError, match="from the mode"):
        gpuops.vstack([X])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_warning_from_aten_is_a_python_warning():
    pieces, was_on = [X.half(), X.to(torch.complex32)], torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="ComplexHalf"):
            gpuops.concat(pieces)
        with warnings.catch_warnings(), pytest.raises(UserWarning, match="ComplexHalf"):
            warnings.simplefilter("error")
            gpuops.concat(pieces)
    finally:
        torch.set_warn_always(was_on)


def test_no_reference_is_kept_or_lost():
    piece = torch.ones(2, requires_grad=True)
    pieces, gone = [piece] * 20, weakref.ref(piece)
    counts = sys.getrefcount(piece), sys.getrefcount(pieces), piece._use_count()
    for tail in ([], [None], [X]):
        outcome(gpuops.concat, (pieces + tail,), {})
    gc.collect()
    assert (sys.getrefcount(piece), sys.getrefcount(pieces), piece._use_count()) == counts
    whole = gpuops.concat(pieces)
    del piece, pieces
    whole.sum().backward()
    assert gone().grad.tolist() == [20, 20]
    del whole
    assert gone() is None


def twice(x: torch.Tensor):
    return torch.ops.gpuops.concat([x, x], 1)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_knows_the_operators():
    for function in (torch.jit.script(twice), torch.jit.trace(twice, X)):
        assert torch.equal(function(-X), torch.cat([-X, -X], 1))


def test_fx_knows_the_operators():
    assert torch.equal(torch.fx.symbolic_trace(twice)(-X), torch.cat([-X, -X], 1))


def test_the_package_works_without_it():
    program = """
import sys, torch
sys.modules["torch_gpuops._C_entry"] = None
import torch_gpuops
print(torch_gpuops._core.operator.short_entry, torch_gpuops.vstack([torch.ones(1)]).tolist())
"""
    assert run_python("-c", program).strip() == "None [[1.0]]"
