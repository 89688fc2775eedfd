"""Every kind of switched module, under every wrapper, against the plain module under the same."""

import copy
import pickle
import traceback
from functools import partial

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.switched import KINDS, ran, trained
from torch import distributed, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

import torch_gpuops as gpuops

pytestmark = pytest.mark.usefixtures("small_calls_too")
WRAPPERS = {}


def wrapper(*, leaves=(), as_eager=False, tolerance=2e-4):
    """Registers wrap(model, inputs, kind).

    `leaves` names the kinds whose calls are then their library's, or is "all". It is None where our
    operators run as simpler ones. With `as_eager`, the plain module runs without the wrapper
    where it cannot run with it.
    """

    def register(wrap):
        WRAPPERS[wrap.__name__] = wrap, leaves, as_eager, tolerance

    return register


@wrapper()
def alone(model, inputs, kind):
    return trained(model, inputs)


@wrapper(leaves=("embedding", "padded_embedding"))
def inference_mode(model, inputs, kind):
    with torch.inference_mode():
        return model(*(each.clone() for each in inputs))


@wrapper(tolerance=0.04)
def autocast(model, inputs, kind):
    return trained(model, inputs, torch.autocast(inputs[0].device.type, torch.bfloat16)(model))


@wrapper()
def double_backward(model, inputs, kind):
    leaves = [each for each in (*model.layer.parameters(), *inputs) if each.requires_grad]

    def squared_gradients(*inputs):
        gradients = torch.autograd.grad(model(*inputs).sin().mean(), leaves, create_graph=True)
        return sum(each.to_dense().square().sum() for each in gradients)

    return trained(model, inputs, squared_gradients)


@wrapper()
def checkpointing(model, inputs, kind):
    return trained(model, inputs, partial(checkpoint.checkpoint, model, use_reentrant=False))


@wrapper()
def reentrant_checkpointing(model, inputs, kind):
    def call(*inputs):
        trains = torch.ones((), requires_grad=True)
        return checkpoint.checkpoint(
            lambda _, *rest: model(*rest), trains, *inputs, use_reentrant=True
        )

    return trained(model, inputs, call)


@wrapper()
def selective_checkpointing(model, inputs, kind):
    ops = torch.ops
    saved = [ops.aten.mm.default, ops.gpuops.sort_index.default, ops.gpuops.gather.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    call = partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts)
    return [trained(model, inputs, call) for _ in range(2)]


@wrapper()
def hooks_on_the_module(model, inputs, kind):
    model.layer.register_forward_hook(lambda _, __, result: 2 * result)
    return trained(model, inputs)


@wrapper(leaves=("mixtral", "gpt_oss", "gcn", "sage", "gin", "graph", "max", "rgcn"))
def hooks_on_its_steps(model, inputs, kind):
    for name in ("act_fn", "aggr_module"):
        if isinstance(step := getattr(model.layer, name, None), nn.Module):
            step.register_forward_hook(lambda _, __, result: 2 * result)
    if hasattr(model.layer, "gate_up_proj_bias"):
        model.layer._apply_gate = lambda values: values[..., ::2]
    return trained(model, inputs)


@wrapper(leaves="all")
def function_mode(model, inputs, kind):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_step = function.__name__ in ("linear", "addmm", "embedding", "embedding_bag")
            result = function(*args, **kwargs or {})
            return 2 * result if is_step else result

    with Doubling():
        return trained(model, inputs)


@wrapper()
def default_device(model, inputs, kind):
    with inputs[0].device:
        return trained(model, inputs)


@wrapper(as_eager=True)
def compiled(model, inputs, kind):
    with fresh_compiler():
        return trained(model, inputs, torch.compile(model, backend="aot_eager", fullgraph=True))


def _exported(model, inputs, kind, strict):
    length = torch.export.Dim("length", min=11, max=2**20)
    shapes = tuple({} if dim is None else {dim: length} for dim in kind.lengths[: len(inputs)])
    given = tuple(each.detach() for each in inputs)
    program = torch.export.export(model, given, dynamic_shapes=(shapes,), strict=strict)
    return program.module()(*given)


@wrapper()
def strict_export(model, inputs, kind):
    return _exported(model, inputs, kind, strict=True)


@wrapper(leaves="all")
def export(model, inputs, kind):
    return _exported(model, inputs, kind, strict=False)


@wrapper(leaves="all")
def traced_after_a_call(model, inputs, kind):
    with torch.no_grad():
        others = tuple(each if each.dim() == 1 else each.flip(-1) for each in inputs)
        model(*inputs)
        program = make_fx(model)(*inputs)
    torch.ops.gpuops._take_kernel_names()
    return program(*others)


def _loss_of(model, inputs):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, inputs).sin().sum()

    return loss, dict(model.named_parameters())


@wrapper()
def func_grad(model, inputs, kind):
    loss, parameters = _loss_of(model, inputs)
    return [each.to_dense() for each in torch.func.grad(loss)(parameters).values()]


@wrapper(leaves=None)
def func_hessian(model, inputs, kind):
    loss, parameters = _loss_of(model, inputs)
    name = min(parameters, key=lambda name: (name.startswith("head"), parameters[name].numel()))
    return torch.func.hessian(lambda value: loss(parameters | {name: value}))(parameters[name])


def _dispatched(model, device, switches):
    hooks = pytest.importorskip("accelerate.hooks")
    gpuops.restore(model)
    weights = {name: each.cpu() for name, each in model.state_dict().items()}
    hooks.attach_align_device_hook(model.layer, device, True, weights, module_name="layer")
    return gpuops.accelerate(model) if switches else model


@wrapper()
def device_map(model, inputs, kind):
    """With offloading, every submodule gets a hook."""
    return _dispatched(model, inputs[0].device, model.is_ours)(*inputs)


@wrapper(leaves="all")
def restored_under_device_map(model, inputs, kind):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.attach_align_device_hook(model, inputs[0].device)
    return trained(gpuops.restore(model), inputs)


@wrapper()
def after_device_map(model, inputs, kind):
    hooks = pytest.importorskip("accelerate.hooks")
    _dispatched(model, inputs[0].device, False)
    hooks.remove_hook_from_submodules(model)
    return trained(gpuops.accelerate(model) if model.is_ours else model, inputs)


@wrapper()
def lora(model, inputs, kind):
    peft = pytest.importorskip("peft")
    is_known = isinstance(model.layer, (nn.Linear, nn.Embedding)) or kind is KINDS["conv1d"]
    options = {"init_lora_weights": False, "fan_in_fan_out": kind is KINDS["conv1d"]}
    config = peft.LoraConfig(r=2, target_modules=["layer" if is_known else "head"], **options)
    torch.manual_seed(0)
    model = peft.inject_adapter_in_model(config, model).requires_grad_()
    return trained(model, inputs)


@wrapper()
def ddp(model, inputs, kind):
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("needs a torch with gloo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        return trained(model, inputs, nn.parallel.DistributedDataParallel(model))
    finally:
        distributed.destroy_process_group()


@wrapper()
def pickled(model, inputs, kind):
    return trained(pickle.loads(pickle.dumps(model)), inputs)


@wrapper()
def copied(model, inputs, kind):
    if hasattr(model.layer, "__deepcopy__"):
        pytest.skip("PyG 2.5's Linear copies itself as its own class")
    return trained(copy.deepcopy(model), inputs)


def _assert_close(found, expected, tolerance):
    leaves = (torch.utils._pytree.tree_leaves(each) for each in (found, expected))
    for ours, theirs in zip(*leaves, strict=True):
        scale = 0 if theirs is None else float(theirs.detach().float().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(scale, 0.1))


@only("cpu", "cuda")
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("wrapping", WRAPPERS)
def test_the_same_as_the_plain_module(wrapping, name, device):
    (wrap, leaves, as_eager, tolerance), kind = WRAPPERS[wrapping], KINDS[name]
    (ours, plain), inputs = kind.twins(device), kind.inputs(device)
    ours.is_ours, plain.is_ours = True, False
    try:
        expected = wrap(plain, inputs, kind)
    except Exception as error:
        # On torch 2.9, a checkpoint that failed keeps its hooks on for as long as its frame lives.
        traceback.clear_frames(error.__traceback__)
        if not (as_eager and kind.operator):
            pytest.skip(f"the plain module fails under this wrapper, with {type(error).__name__}")
        expected = trained(plain, inputs)
    with torch.autograd.set_multithreading_enabled(False):  # to see what backward runs
        found, kernels = traced(wrap, ours, inputs, kind)
    _assert_close(found, expected, tolerance)
    if leaves is not None and kind.operator:
        assert ran(kind.operator, kernels) == (leaves != "all" and name not in leaves), kernels


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_an_input_or_the_result_may_be_overwritten_wherever_it_could_be(name, is_frozen):
    ours, plain = (each.layer.requires_grad_(not is_frozen) for each in KINDS[name].twins())
    inputs = KINDS[name].inputs()

    def gradients(layer, place):
        copies = [each.clone() for each in inputs]
        copies.append(result := layer(*copies))
        loss = (result + 1).sin().sum()
        copies[place].detach().zero_()
        leaves = [each for each in (*layer.parameters(), *inputs) if each.requires_grad]
        return torch.autograd.grad(loss, leaves)

    for place in range(len(inputs) + 1):
        try:
            expected = gradients(plain, place)
        except (RuntimeError, ValueError):
            continue
        torch.testing.assert_close(gradients(ours, place), expected, rtol=2e-4, atol=2e-4)
