"""The weights of a model that may be quantised, and how their modules come to hold them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import nn
from .._ops.quantized import FP8_BLOCK, SCALE_UNIT, Quantized
from .._switch.experts import run_weights, up_name
from .._switch.modules import change_class
from .._switch.packed import PackedWeights
from .._switch.transformers import has_experts_interface
from .schemes import Scheme


class Slot(NamedTuple):
    path: str  # of the module
    module: Any
    name: str
    shape: tuple[int, ...]  # [..., N, K], however the model stores it
    dtype: torch.dtype

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}"

    @property
    def is_transposed(self) -> bool:
        return self.name != "weight" and self.module.is_transposed

    @property
    def parts(self) -> int:
        """Checkpoints store gates apart from values, and loading joins the two."""
        return 2 if self.name == "gate_up_proj" and not self.is_transposed else 1

    def fits(self, scheme: Scheme) -> bool:
        if scheme.format != "fp8":
            return self.shape[-1] % (scheme.group or SCALE_UNIT) == 0
        return not scheme.group or self.parts == 1 or self.shape[-2] % (2 * FP8_BLOCK) == 0

    def store(self, weight: Quantized, scheme: Scheme) -> None:
        """As buffers, under a checkpoint's names, which is where loading looks for them."""
        module, layout = self.module, scheme.layout
        delattr(module, self.name)
        module.register_buffer(self.name + layout.values, layout.stored(weight.values))
        module.register_buffer(self.name + layout.scales, weight.scales)
        if layout.shape is not None:
            *stack, n, k = self.shape
            stated = torch.tensor([n // self.parts, k] * self.parts, device=weight.device)
            module.register_buffer(self.name + layout.shape, stated.repeat(*stack, 1))
        # A parent's initialiser may reach for the weight. transformers' skip one with this flag.
        if self.name not in module._buffers:
            vars(module)[self.name] = torch.empty(self.shape, dtype=self.dtype, device="meta")
        module._is_hf_initialized = getattr(module, self.name)._is_hf_initialized = True


def slots_of(model: Any) -> list[Slot]:
    slots = []
    for path, module in model.named_modules():
        names: list[str] = ["weight"] * (type(module) is torch.nn.Linear)
        if has_experts_interface(type(module)):
            names = [up_name(module), "down_proj"]
        for name in names:
            weight = getattr(module, name)
            weight = weight.mT if name != "weight" and module.is_transposed else weight
            slots.append(Slot(path, module, name, tuple(weight.shape), weight.dtype))
    return slots


@functools.cache
def _packed_experts_class(original: Any) -> type:
    def forward(self: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        ids, weights = list(routing) + [named[name] for name in routing_names[len(routing) :]]
        up, down = (self._held(name) for name in (up_name(self), "down_proj"))
        return run_weights(self, up, down, True, hidden_states, ids, weights).to(
            hidden_states.dtype
        )

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_packed_experts, (original,), self.__getstate__()

    routing_names = original.forward.__wrapped__.__code__.co_varnames[2:4]
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Quantized{original.__name__}", (PackedWeights, original), members)


def new_packed_experts(original: type) -> Any:
    return object.__new__(_packed_experts_class(original))


def finish(slots: list[Slot], scheme: Scheme) -> None:
    """Once its slots are stored, a module becomes one of ours."""
    module, layout, weights = slots[0].module, scheme.layout, {}
    for slot in slots:
        values, scales = (module._buffers.pop(slot.name + each) for each in layout[:2])
        vars(module).pop(slot.name, None)
        weights[slot.name] = Quantized(layout.read(values), scales, scheme.format)
    kind: Any = type(module)
    change_class(
        module, nn.QuantizedLinear if kind is torch.nn.Linear else _packed_experts_class(kind)
    )
    module._hold(weights, slots[0].dtype, layout)
