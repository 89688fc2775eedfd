"""The loss of transformers' causal language models, and their head when logits are not kept."""

import functools
import inspect
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from transformers.loss import loss_utils

from .. import nn
from .._core.arguments import FLOATS, trains
from .._core.torch_compat import tree_map_only
from .._ops.loss import CROSS_ENTROPY, LINEAR_CROSS_ENTROPY
from .choice import dtype_in_product, is_plain
from .linear import NOT_PLAIN, PATCHED, product
from .logits import DeferredLogits, Recipe, defer, is_deferred, real
from .steps import (
    LEFT_TO_LOSS,
    attempt,
    is_own,
    report,
    why_intercepted,
    why_not_skipped,
    why_parametrised,
    why_patched,
)

_LIBRARY = "transformers."
# transformers rounds float64 logits to float32.
_LOGITS = FLOATS[:3]
_SETTINGS = "source", "target", "num_items_in_batch", "ignore_index", "kwargs"
# `head` is the one that may defer its logits in this thread's call.
_call = threading.local()


@functools.cache
def _has_known_settings(function: Any) -> bool:
    return tuple(inspect.signature(function).parameters) == _SETTINGS


def _why_other_loss() -> str | None:
    if is_compiling():
        return "the compiler fuses the loss"
    if not is_own(loss_utils.LOSS_MAPPING["ForCausalLM"], _LIBRARY):
        return "its loss has been patched"
    return (
        why_patched(loss_utils, ("fixed_cross_entropy",), _LIBRARY)
        or why_patched(functional, ("cross_entropy",), "torch.nn")
        or why_intercepted()
        or (
            None if _has_known_settings(loss_utils.fixed_cross_entropy) else "its loss is new to us"
        )
    )


def _loss(logits: Any, labels: Tensor, are_shifted: bool, count: Any, ignore_index: int) -> Tensor:
    if not are_shifted:
        labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = labels.to(logits.device).reshape(logits.shape[:-1])
    options = "mean" if count is None else "sum", ignore_index
    if is_deferred(logits):
        x, weight, bias, *steps = logits.recipe
        loss = LINEAR_CROSS_ENTROPY(x, weight, target, bias, *options, 0.0, *steps)
    else:
        # The caller gets the logits too, and may write to them before backward.
        made = real(logits)
        loss = CROSS_ENTROPY(made.clone() if trains(made) else made, target, *options)
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def causal_lm_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Stands in for transformers' ForCausalLMLoss, which widens all logits to float32."""
    given = labels if shift_labels is None else shift_labels
    reason = _why_other_loss()
    if not reason and not (
        (is_deferred(logits) or is_plain(real(logits), _LOGITS))
        and (logits.dim() > 1 and logits.shape[-1] == vocab_size)
        and (is_plain(given, (torch.int64,)) and given.dim() > 0)
    ):
        reason = NOT_PLAIN
    settings = num_items_in_batch, ignore_index
    loss = attempt(reason, _loss, logits, given, shift_labels is not None, *settings)
    if loss is not None:
        return loss
    original = loss_utils.LOSS_MAPPING["ForCausalLM"]
    return original(real(logits), labels, vocab_size, *settings, shift_labels, **kwargs)


def _original_loss(model: Any) -> Any:
    """As transformers picks it. A model whose name says nothing gets the causal one."""
    losses, kind = loss_utils.LOSS_MAPPING, getattr(model, "loss_type", None)
    return losses[kind if kind in losses else "ForCausalLM"]


def _is_causal(model: Any) -> bool:
    return _original_loss(model) is loss_utils.LOSS_MAPPING["ForCausalLM"]


class Loss:
    """A switched model's `loss_function`. It follows a later change of `loss_type`."""

    def __init__(self, model: Any) -> None:
        # A cycle would keep a deleted model's memory until the next collection.
        self._model = weakref.ref(model) if model is not None else lambda: None

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        model = self._model()
        function = causal_lm_loss if _is_causal(model) else _original_loss(model)
        return function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loss, (self._model(),)


class Linear(nn.Linear, torch.nn.Linear):
    """The head of a model that keeps no logits."""

    def forward(self, input: Tensor) -> Tensor:
        if is_compiling() or getattr(_call, "head", None) is not self:
            return nn.Linear.forward(self, input)
        weight, bias, dtype = self.weight, self.bias, dtype_in_product(input)
        if not all(
            each is None or (is_plain(each, _LOGITS) and dtype_in_product(each) == dtype)
            for each in (input, weight, bias)
        ):
            report(NOT_PLAIN)
            return nn.Linear.forward(self, input)

        # By then, offloading may have taken the weights off this module.
        def make_logits() -> Tensor:
            report("its logits are made, since more than our loss reads them")
            return product(input, weight, bias)

        report(LEFT_TO_LOSS)
        return defer(Recipe(input, weight, bias), dtype, make_logits)


def _why_logits_are_made(model: Any, head: Any) -> str | None:
    """Other people's code could pass them to an autograd.Function, which would not make them."""
    if not is_own(inspect.unwrap(model._gpuops_original.forward), _LIBRARY):
        return "its forward is not transformers' own"
    if type(model.loss_function) is not Loss or not _is_causal(model):
        return "it has a loss_function of its own"
    if type(head) is not Linear:
        return "its head is not a plain Linear"
    if not (is_own(torch.nn.Linear.forward, "torch.nn") and is_own(functional.linear, "torch.nn")):
        return PATCHED
    return why_not_skipped(head, "head", __name__) or why_parametrised(head) or _why_other_loss()


@functools.cache
def _class_without_logits(original: Any) -> type:
    names = list(inspect.signature(original.forward).parameters)[1:]

    @functools.wraps(original.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(names[: len(arguments)], arguments, strict=False)) | options
        if given.get("labels") is None or not hasattr(self, "_gpuops_original"):
            return original.forward(self, *arguments, **options)
        wants_dict = given.get("return_dict")
        if "return_dict" not in names[: len(arguments)]:
            options["return_dict"] = True
        call = functools.partial(original.forward, self, *arguments, **options)
        output = call() if is_compiling() else _with_deferred_logits(self, call)
        if not isinstance(output, dict):
            return tree_map_only(DeferredLogits, real, output)
        kept: Any = type(output)(
            **{key: real(each) for key, each in output.items() if key != "logits"}
        )
        wants_dict = self.config.return_dict if wants_dict is None else wants_dict
        return kept if wants_dict else kept.to_tuple()

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_model, (original,), self.__getstate__()

    # transformers looks a model's abilities up by its class's module and name.
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members |= {"forward": forward, "_gpuops_original": original, "__reduce_ex__": reduce}
    return type(original)(original.__name__, (original,), members)


def _with_deferred_logits(model: Any, call: Any) -> Any:
    head, outer = model.get_output_embeddings(), getattr(_call, "head", None)
    if reason := _why_logits_are_made(model, head):
        report(f"its logits are made, since {reason}")
    _call.head = None if reason else head
    try:
        return call()
    finally:
        _call.head = outer


def new_model(original: type) -> Any:
    return object.__new__(_class_without_logits(original))


def is_language_model(model: Any) -> bool:
    """Whether it has a head, and gives the logits to transformers' causal loss."""
    if type(vars(model).get("_loss_function")) is Loss:
        return True
    forwards = (inspect.unwrap(vars(kind).get("forward", len)) for kind in type(model).__mro__)
    names = (getattr(getattr(each, "__code__", None), "co_names", ()) for each in forwards)
    asks_for_loss = any("loss_function" in each for each in names)
    return asks_for_loss and _is_causal(model) and model.get_output_embeddings() is not None


def switch_loss(model: Any) -> str:
    is_ours = type(vars(model).setdefault("_loss_function", Loss(model))) is Loss
    return "its loss is " + ("switched" if is_ours else "left, because it has one of its own")


def classes_for(model: Any, keep_logits: bool) -> list[tuple[Any, type]]:
    """The modules that must change class for that setting, and to which."""
    kind: Any = type(model)
    head = model.get_output_embeddings()
    if keep_logits:
        is_ours = "_gpuops_original" in vars(kind)
        return [(model, kind.__base__)] * is_ours + [(head, nn.Linear)] * (type(head) is Linear)
    changes = [] if hasattr(model, "_gpuops_original") else [(model, _class_without_logits(kind))]
    return changes + [(head, Linear)] * (type(head) in (torch.nn.Linear, nn.Linear))


def restore_loss(model: Any) -> None:
    if type(vars(model).get("_loss_function")) is Loss:
        del model._loss_function
