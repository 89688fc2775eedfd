"""Modules that hold quantised weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.torch_compat import tree_map_only
from .._ops.quantized import SCALE_UNIT, Format, Quantized


class Layout(NamedTuple):
    """How a checkpoint stores a weight: what each tensor's name adds to the weight's, and how the
    values are viewed."""

    values: str
    scales: str
    is_int32: bool = False
    is_by_block: bool = False  # [..., K / 32, 16]
    shape: str | None = None  # a tensor that only states the shape

    def suffixes(self) -> list[str]:
        return [self.values, self.scales, *([] if self.shape is None else [self.shape])]

    def stored(self, values: Tensor) -> Tensor:
        values = values.view(torch.int32) if self.is_int32 else values
        return values.unflatten(-1, (-1, SCALE_UNIT // 2)) if self.is_by_block else values

    def read(self, stored: Tensor) -> Tensor:
        stored = stored.flatten(-2) if self.is_by_block else stored
        return stored.contiguous().view(torch.uint8) if self.is_int32 else stored


@dataclass(frozen=True, eq=False)
class HeldWeight(Quantized):
    """Other libraries ask a layer's weight for the dtype that the layer computes in. A few models
    multiply by it themselves, and then get it expanded."""

    dtype: torch.dtype

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function not in (torch.nn.functional.linear, torch.matmul):
            return NotImplemented
        arguments, options = tree_map_only(
            cls, lambda each: each.dequantize(each.dtype), (arguments, options or {})
        )
        return function(*arguments, **options)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dequantize(self.dtype) @ other

    @property
    def data(self) -> Tensor:
        raise TypeError(
            "gpuops::QuantizedLinear: its weight is quantised, so nothing can be merged into it"
        )


class PackedWeights(torch.nn.Module):
    """Each weight is two buffers. A cast leaves their bits, and `accelerate` leaves the module."""

    _stands_alone = True
    format: Format
    # With a layout, the state_dict has a checkpoint's names.
    _layout: Layout | None
    _prefixes: dict[str, str]  # of each weight's buffers

    def _hold(
        self, weights: dict[str, Quantized], dtype: torch.dtype, layout: Layout | None
    ) -> None:
        self._layout, self._prefixes = layout, {}
        for name, weight in weights.items():
            prefix = self._prefixes[name] = "" if name == "weight" else f"{name}_"
            self.format = weight.format
            self.register_buffer(f"{prefix}values", weight.values.detach().contiguous())
            self.register_buffer(f"{prefix}scales", weight.scales.detach().contiguous())
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=weight.device), False)

    def _held(self, name: str) -> HeldWeight:
        prefix = self._prefixes[name]
        buffers: Any = self._buffers
        parts = buffers[f"{prefix}values"], buffers[f"{prefix}scales"]
        return HeldWeight(*parts, self.format, buffers["_like"].dtype)

    def _apply(self, function: Any, recurse: bool = True) -> Any:
        buffers: Any = self._buffers
        names = [
            prefix + part for prefix in self._prefixes.values() for part in ("values", "scales")
        ]
        dtypes = {name: buffers[name].dtype for name in names}
        for name in names:
            buffers[name] = buffers[name].view(torch.uint8)
        try:
            return super()._apply(function, recurse)
        finally:
            for name, dtype in dtypes.items():
                buffers[name] = buffers[name].view(dtype)

    def _save_to_state_dict(self, state: Any, path: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, path, keep_vars)
        if (layout := self._layout) is None:
            return
        for name, prefix in self._prefixes.items():
            state[path + name + layout.values] = layout.stored(state.pop(f"{path}{prefix}values"))
            state[path + name + layout.scales] = state.pop(f"{path}{prefix}scales")

    def _load_from_state_dict(self, state: Any, path: str, *rest: Any) -> None:
        layout = self._layout
        for name, prefix in self._prefixes.items() if layout else ():
            assert layout is not None
            if (key := path + name + layout.values) in state:
                state[f"{path}{prefix}values"] = layout.read(state.pop(key))
            if (key := path + name + layout.scales) in state:
                state[f"{path}{prefix}scales"] = state.pop(key)
        # A copy would convert them, and so read plain weights, or another format's, as ours.
        for name, own in self._buffers.items():
            given, is_packed = state.get(path + name), name.endswith(("values", "scales"))
            if (
                is_packed
                and isinstance(given, Tensor)
                and own is not None
                and given.dtype != own.dtype
            ):
                raise RuntimeError(
                    f"gpuops::{type(self).__name__}: {path}{name} must be {own.dtype}, but the "
                    f"state_dict has {given.dtype}"
                )
        super()._load_from_state_dict(state, path, *rest)
