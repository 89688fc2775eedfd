"""out=: results written in place, with any strides, and nothing else touched."""

import itertools
import random

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.samples import COPYING_OPS, each_sample, for_python, ints
from support.tensors import as_list, assert_equal, assert_same_bits, name_of, small_integers
from torch.autograd import forward_ad

import torch_gpuops as gpuops
from torch_gpuops._core.torch_compat import position_of_out

WRITING_OPS = [*COPYING_OPS, "matmul"]
GUARD = 77


def reversed_dims(tensor):
    return tensor.permute(list(reversed(range(tensor.dim()))))


# Each gives the shape of a buffer, and cuts from it a view of the shape that was asked for.
LAYOUTS = {
    "dense": (lambda shape: shape, lambda buffer: buffer),
    "transposed": (lambda shape: shape[::-1], reversed_dims),
    "padded": (
        lambda shape: [size + 2 for size in shape],
        lambda buffer: buffer[(slice(1, -1),) * buffer.dim()],
    ),
    "aligned_rows": (
        lambda shape: [size + 16 for size in shape],
        lambda buffer: buffer[(slice(8, -8),) * buffer.dim()],
    ),
    "stepped": (
        lambda shape: [2 * size for size in shape],
        lambda buffer: buffer[(slice(1, None, 2),) * buffer.dim()],
    ),
}


def assert_written_in_place(op, arguments, expected, layout, device):
    buffer_shape, cut = LAYOUTS[layout]
    wanted = [torch.full(buffer_shape(e.shape), GUARD, dtype=e.dtype) for e in as_list(expected)]
    buffers = [each.to(device, copy=True) for each in wanted]
    for buffer, values in zip(wanted, as_list(expected), strict=True):
        cut(buffer).copy_(values)
    views = [cut(buffer) for buffer in buffers]
    returned = op(*arguments, out=views if isinstance(expected, list) else views[0])
    assert all(got is view for got, view in zip(as_list(returned), views, strict=True))
    assert_equal([buffer.cpu() for buffer in buffers], wanted)


@each_sample(*WRITING_OPS)
def test_samples_fill_out_and_nothing_else(sample, device):
    expected = sample.reference(*sample.arguments(fill=small_integers))
    arguments = for_python(sample.op, sample.arguments(device=device, fill=small_integers))
    for layout in LAYOUTS:
        if layout != "aligned_rows" or as_list(expected)[0].dim() < 5:
            assert_written_in_place(getattr(gpuops, sample.op), arguments, expected, layout, device)


@each_sample("matmul")
def test_aten_fills_out_and_nothing_else(sample, device, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", "torch")
    test_samples_fill_out_and_nothing_else(sample, device)


@only("cpu", "cuda")
@pytest.mark.parametrize("multiplier", ["native", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((264, 136), (136, 200)),
        ((8, 2048), (2048, 264)),
        ((1, 512), (512, 136)),
        ((200, 72), (72, 3)),
        ((3, 136, 64), (3, 64, 72)),
        ((3, 40, 64), (64, 72)),
    ],
)
def test_tiled_products_fill_out(device, a_shape, b_shape, dtype, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    # Sums this small are exact in bfloat16, however the library orders and rounds them.
    a, b, bias = (small_integers(s, dtype, most=1) for s in (a_shape, b_shape, b_shape[-1:]))
    expected = (a.double() @ b.double() + bias).to(dtype)
    arguments = [each.to(device) for each in (a, b, bias)]
    for layout in LAYOUTS:
        assert_written_in_place(gpuops.matmul, arguments, expected, layout, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_larger_copies_fill_out(device, layout):
    x, index = small_integers((70, 300), torch.float16, most=60), torch.randint(300, (260,))
    sizes = [1, 2, 3, 130, 164]
    pieces = [piece.contiguous() for piece in x.split(sizes, 1)]
    there = x.to(device)
    assert_written_in_place(gpuops.split, (there, sizes, 1), pieces, layout, device)
    assert_written_in_place(gpuops.concat, ([p.to(device) for p in pieces], 1), x, layout, device)
    assert_written_in_place(gpuops.gather, (there, index, 1), x[:, index], layout, device)
    assert_written_in_place(gpuops.gather, (there, index % 70), x[index % 70], layout, device)


def test_interleaved_views_of_one_buffer_are_accepted(device):
    cache = torch.zeros(2, 3, 8, 4, device=device)
    cache[:, :, :2] = 1
    gpuops.concat([cache[:, :, :2], cache[:, :, 7:]], 2, out=cache[:, :, 3:6])
    assert cache.cpu().mean((0, 1, 3)).tolist() == [1, 1, 0, 1, 1, 0, 0, 0]

    table = torch.arange(12.0).view(2, 6).to(device)
    gpuops.split(table[:, ::2], [1, 2], 1, out=[table[:, 5:], table[:, 1:4:2]])
    assert table.tolist() == [[0, 2, 2, 4, 4, 0], [6, 8, 8, 10, 10, 6]]


def test_every_column_of_a_wide_buffer_is_checked_at_once():
    x, buffer = torch.randn(3, 50_000), torch.empty(3, 50_000)
    gpuops.split(x, 1, 1, out=buffer.split(1, 1))
    assert_same_bits(buffer, x)


def random_view(buffer, shape, rng):
    strides = [rng.choice([0, 1, 2, 3, 4, 5, 7, 8, 12, 16]) for _ in shape]
    return buffer.as_strided(shape, strides, rng.randrange(12))


def places(view):
    """The bytes of each element, counted one by one."""
    points = itertools.product(*map(range, view.shape))
    starts = [view.storage_offset() + sum(map(int.__mul__, p, view.stride())) for p in points]
    return [start * view.itemsize + byte for start in starts for byte in range(view.itemsize)]


def is_refused(op, *arguments, out):
    try:
        op(*arguments, out=out)
    except RuntimeError as error:
        assert "must not overlap" in str(error)
        return True
    return False


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_exactly_the_overlapping_views_are_refused(where):
    rng, outcomes = random.Random(0), []
    buffer = torch.zeros(1024, dtype=torch.int16, device=where)
    for _ in range(1500):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        x = random_view(buffer, [2 * shape[0], *shape[1:]], rng)
        out = [random_view(buffer[rng.choice([0, 0, 200]) :], shape, rng) for _ in range(2)]
        written = places(out[0]) + places(out[1])
        shared = len(set(written)) < len(written) or not set(written).isdisjoint(places(x))
        assert is_refused(gpuops.split_equal, x, 2, out=out) == shared

        # An index of another width, in the same memory as out.
        index = random_view(buffer.zero_().view(torch.int32), shape, rng)
        written = places(out[0])
        shared = len(set(written)) < len(written) or not set(written).isdisjoint(places(index))
        assert is_refused(gpuops.gather, buffer.new_zeros(1), index, out=out[0]) == shared
        outcomes.append(shared)
    assert 0.2 < sum(outcomes) / len(outcomes) < 0.8


def test_memory_shared_through_another_storage_is_refused():
    x = torch.ones(4)
    assert is_refused(gpuops.concat, [x], out=torch.from_dlpack(x))


def test_a_copy_on_write_clone_is_not_an_overlap():
    x = torch.arange(4.0)
    clone = torch._lazy_clone(x)
    gpuops.gather(x, [3, 2, 1, 0], out=clone)
    assert (x.tolist(), clone.tolist()) == ([0, 1, 2, 3], [3, 2, 1, 0])


@only("cpu", "cuda")
@pytest.mark.parametrize("multiplier", ["native", "torch"])
def test_lazy_bits_on_either_side(device, multiplier, monkeypatch):
    monkeypatch.setenv("GPUOPS_MATMUL", multiplier)
    z = small_integers((4, 4), torch.complex64).to(device)
    views = [lambda t: t, torch.conj, torch._neg_view, lambda t: torch._neg_view(t.conj())]
    for read, write in itertools.product(views, views):
        out = write(torch.empty_like(z))
        assert_equal(gpuops.concat([read(z)[:1], read(z)[1:]], out=out), read(z))
        assert_equal(torch.cat(gpuops.split(read(z), 2, out=out.zero_().split(2))), read(z))
        a = read(z).imag
        assert_equal(gpuops.matmul(a, a, a[0], out=out.imag), a @ a + a[0])


def test_inputs_promote_to_the_dtype_of_the_result(device):
    pieces = [torch.ones(2, dtype=t).to(device) for t in (torch.int32, torch.float16)]
    out = gpuops.vstack(pieces, out=torch.zeros(2, 2, dtype=torch.float16, device=device))
    assert out.tolist() == [[1, 1], [1, 1]]


def test_a_call_that_needs_a_derivative_is_refused(device):
    x, out = torch.ones(2, device=device), torch.zeros(2, device=device)
    for source, target in ((x.clone().requires_grad_(), out), (x, out.clone().requires_grad_())):
        with pytest.raises(RuntimeError, match="gpuops::concat: a call with out= has no gradient"):
            gpuops.concat([source], out=target)
        assert target.tolist() == [0, 0]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        gpuops.split_equal(forward_ad.make_dual(x, x), 1, out=[out])
    with torch.no_grad():
        assert gpuops.concat([x.requires_grad_()], out=out).tolist() == [1, 1]


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    gpuops.split(torch.zeros(2), [2], out=[saved[:2]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_is_written_only_in_inference_mode():
    with torch.inference_mode():
        out = gpuops.concat([torch.ones(2)], out=torch.zeros(2))
    with pytest.raises(RuntimeError, match="inference tensor"):
        gpuops.concat([torch.zeros(2)], out=out)
    assert out.tolist() == [1, 1]


@only("cpu", "cuda")
def test_out_allocates_nothing(device):
    x, index = torch.ones(2, 64, 64, device=device), ints([1, 0]).to(device)
    out = torch.empty(2, 64, 128, device=device)[..., 32:96]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        gpuops.split_equal(x, 2, out=out.split(1))
        gpuops.concat(x.split(1), out=out)
        gpuops.gather(x, index, out=out)
    events = profile.events()
    assert "gpuops::_gather_out" in {event.name for event in events}
    assert not any(event.name == "[memory]" or event.device_memory_usage for event in events)
    assert not any(event.cpu_memory_usage for event in events)


@each_sample(*WRITING_OPS)
def test_opcheck_of_the_operators_behind_out(sample):
    given = sample.arguments()
    defaults = [argument.default_value for argument in sample.ours._schema.arguments]
    op = getattr(torch.ops.gpuops, f"_{sample.op}_out").default
    arguments = [*given, *defaults[len(given) :]]
    arguments.insert(position_of_out(op), sample.ours(*given))
    checks = torch.library.opcheck(
        op, tuple(arguments), test_utils=("test_schema", "test_faketensor")
    )
    assert set(checks.values()) == {"SUCCESS"}


def write_with_every_operator(x, index, buffer):
    a, b, c, d, e, f = (buffer[:, i] for i in range(6))
    half = x.shape[0] // 2
    gpuops.split(x, [half, -1], out=[a[:half], a[half:]])
    gpuops.split_equal(a, 2, 1, out=[b[:, 2:], b[:, :2]])
    gpuops.concat([b[:, 1:], a[:, :1]], 1, out=c)
    gpuops.vstack([c[1:], b[0]], out=d)
    gpuops.gather(d, index, out=e)
    return gpuops.matmul(e, x[:4], x[0], out=f) + 1


@only("cpu", "cuda")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@fresh_compiler()
def test_out_compiles_whole(device, backend):
    compiled = torch.compile(
        write_with_every_operator, backend=backend, fullgraph=True, dynamic=True
    )
    for length, stance in ((7, "default"), (9, "fail_on_recompile")):
        x = small_integers((length, 4), torch.float32).to(device)
        index = torch.randint(length, (length,), device=device)
        ours, eager = (torch.zeros(length, 6, 4, device=device) for _ in range(2))
        with torch.compiler.set_stance(stance):
            result = compiled(x, index, ours)
        assert_equal([result, ours], [write_with_every_operator(x, index, eager), eager])


@pytest.mark.parametrize("dynamic", [False, True])
@fresh_compiler()
def test_compiled_out_may_be_a_view_of_a_view(dynamic):
    def write(x, window):
        gpuops.concat([x], out=window[:, 1:3])

    x, ours, eager = torch.randn(8, 2), torch.zeros(8, 8), torch.zeros(8, 8)
    torch.compile(write, fullgraph=True, dynamic=dynamic)(x, ours[:, 2:])
    eager[:, 3:5] = x
    assert_equal(ours, eager)


@fresh_compiler()
def test_an_overlap_that_symbolic_sizes_hide_does_no_harm():
    def shift(x):
        gpuops.concat([x[:-1]], out=x[1:])

    x = torch.arange(6.0)
    torch.compile(shift, fullgraph=True, dynamic=True)(x)
    assert x.tolist() == [0, 0, 1, 2, 3, 4]


def test_functionalize_checks_and_writes_out():
    x, out = torch.arange(4.0), torch.zeros(6)
    write = torch.func.functionalize(lambda x, out: gpuops.gather(x, [3, 0], out=out[1:3]))
    assert write(x, out).tolist() == [3, 0]
    assert out.tolist() == [0, 3, 0, 0, 0, 0]
    with pytest.raises(RuntimeError, match="out must have the result's shape"):
        write(x, torch.zeros(6, 2))


def test_compiled_calls_refuse_what_eager_ones_do():
    def refused(function, x, match):
        with fresh_compiler(), pytest.raises(RuntimeError, match=match):
            torch.compile(function, backend="aot_eager", fullgraph=True)(x)

    x = torch.ones(6)
    refused(lambda t: gpuops.concat([t[:4]], out=t[2:]), x, "must not overlap an input")
    refused(lambda t: gpuops.concat([t], out=t.new_ones(1).expand_as(t)), x, "overlap itself")
    refused(lambda t: gpuops.concat([t], out=t[1:].clone()), x, "the result's shape")
    refused(lambda t: gpuops.concat([t], out=t.clone()), x.requires_grad_(), "has no gradient")
