"""Our quantiser for transformers, which keeps weights as they are stored, or packs plain ones."""

import copy
import itertools
import math
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._ops.quantized import Format
from .._ops.rounding import group_size_for, quantize
from .schemes import GPT_OSS, Scheme, new_scheme, read_scheme, refuse, write_scheme
from .slots import Slot, finish, slots_of

_METHOD = "gpuops"
_ROUTERS = "gate", "router", "shared_expert_gate"
# By safetensors' names.
_VALUE_DTYPES = "F8_E4M3", "I32", "U8"
_SCALE_DTYPES = {
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"U8": torch.uint8, "F8_E8M0": torch.float8_e8m0fnu},
}
# Those that say where a checkpoint lies.
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code"),
)


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):
    """It lasts only while the model loads. `published` is the checkpoint's own config."""

    def __init__(
        self, format: Any = None, group_size: int | None = None, published: Any = None, **_: Any
    ) -> None:
        self.quant_method: Any = _METHOD
        self.format, self.group_size, self.published = format, group_size, published


def _dtypes_in(files: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in files:
        if not str(file).endswith(".safetensors"):
            refuse(f"a quantised checkpoint must be in safetensors, but has {file}")
        with safe_open(file, "pt") as tensors:
            found |= {key: tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    return found


def _names_in(model: Any, keys: list[str]) -> set[str]:
    """The model's names for a checkpoint's plain weights, which loading may rename or join."""
    conversions, own = get_model_conversion_mapping(model), model.state_dict()
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
    renamed = (
        rename_source_key(key, renamings, converters, model.base_model_prefix, own)[0]
        for key in keys
    )
    return {new if new in own else key for new, key in zip(renamed, keys, strict=True)}


def _by_module(slots: list[Slot]) -> list[list[Slot]]:
    return [list(own) for _, own in itertools.groupby(slots, lambda slot: slot.path)]


class _Pack(ConversionOps):
    def __init__(self, quantizer: "Quantizer") -> None:
        self._quantizer = quantizer

    def convert(self, tensors: Any, *, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        scheme = self._quantizer.scheme
        for key, given in tensors.items():
            slot, weight = self._quantizer.slots[key], given[0] if type(given) is list else given
            weight = weight.mT if slot.is_transposed else weight
            if weight.shape != slot.shape:
                refuse(f"{key} must have shape {list(slot.shape)}, but has {list(weight.shape)}")
            slot.store(quantize(weight, scheme.format, scheme.group), scheme)
            missing_keys.discard(key)
        return {}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    scheme: Scheme
    slots: dict[str, Slot]  # those that are quantised, until the model is loaded

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        slots, request = slots_of(model), self.quantization_config
        if self.pre_quantized:
            self.scheme, self._published = read_scheme(request.published), request.published
            self._expect(slots, model, _dtypes_in(options["checkpoint_files"] or []))
        else:
            self._choose(slots, model, request.format, request.group_size)
        if not self.slots:
            refuse(f"{type(model).__name__} has no linear layer or expert that it can quantise")

    def _expect(self, slots: list[Slot], model: Any, dtypes: dict[str, str]) -> None:
        """The stored dtypes say which weights are quantised, since configs often leave that out."""
        layout = self.scheme.layout
        stored = [
            key
            for key, dtype in dtypes.items()
            if dtype in _VALUE_DTYPES and key.endswith(layout.values)
        ]
        packed = _names_in(model, [key.removesuffix(layout.values) for key in stored])
        scale_dtypes = {dtype for key, dtype in dtypes.items() if key.endswith(layout.scales)}
        if len(scale_dtypes) != 1 or not scale_dtypes <= set(_SCALE_DTYPES):
            refuse(
                f"all *{layout.scales} must have one dtype, but they have {sorted(scale_dtypes)}"
            )
        scale_dtype, self.slots = _SCALE_DTYPES[scale_dtypes.pop()], {}
        for slot in (slot for slot in slots if slot.key in packed):
            if not slot.fits(self.scheme):
                refuse(f"{slot.key}, of shape {list(slot.shape)}, is not made of whole blocks")
            self.slots[slot.key] = slot
        for slot in self.slots.values():
            slot.store(self.scheme.empty(slot.shape, scale_dtype), self.scheme)

    def _choose(
        self, slots: list[Slot], model: Any, format: Format, group_size: int | None
    ) -> None:
        head = model.get_output_embeddings()
        wanted = [
            s for s in slots if s.module is not head and s.path.rpartition(".")[2] not in _ROUTERS
        ]
        depth = math.gcd(*(slot.shape[-1] for slot in wanted if slot.shape[-1] % 32 == 0))
        group = group_size_for(group_size or depth, format, group_size)
        self.scheme, self.slots = new_scheme(format, group, model.config.model_type), {}
        for own in _by_module(wanted):
            has_layout = self.scheme.layout != GPT_OSS or own[0].name != "weight"
            if has_layout and all(slot.fits(self.scheme) for slot in own):
                self.slots |= {slot.key: slot for slot in own}
        # Other libraries would take a subclass of Linear for quantised too.
        linear = {path for path, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
        plain = (linear | {slot.path for slot in slots}) - {
            slot.path for slot in self.slots.values()
        }
        self._published = write_scheme(self.scheme, sorted(plain))

    def _with_suffixes(self, conversions: list[Any]) -> list[Any]:
        """What joins the experts' weights must join each of their stored tensors alike."""
        joined = {
            ".".join(key.split(".")[-2:]) for key in self.slots if not key.endswith(".weight")
        }
        found = []
        for each in conversions:
            found.append(each)
            sources, targets = each._original_source_patterns, each._original_target_patterns
            if isinstance(each, WeightConverter) and targets[0].endswith(tuple(joined)):
                for suffix in filter(None, self.scheme.layout.suffixes()):
                    patterns = ([name + suffix for name in names] for names in (sources, targets))
                    found.append(each.copy(*patterns, operations=list(each.operations)))
        return found

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return self._with_suffixes(conversions) if self.pre_quantized else conversions

    def param_needs_quantization(self, model: Any, name: str, **_: Any) -> bool:
        return not self.pre_quantized and name in self.slots

    @property
    def quantized_element_size(self) -> float:
        return 1.0 if self.scheme.format == "fp8" else 0.5 + 2 / self.scheme.group

    def get_quantize_ops(self) -> ConversionOps:
        return _Pack(self)

    def complete(self, model: Any, report: dict[str, Any]) -> None:
        """transformers would fill a missing tensor at random, and drop an unknown one."""
        paths = {path for path, _ in model.named_modules()}
        holders = tuple({f"{slot.path}." for slot in self.slots.values()})
        extra = [
            key
            for key in report["unexpected_keys"]
            if key.rpartition(".")[0] in paths or key.startswith(holders)
        ]
        wrong = [key for key, *_ in report["mismatched_keys"]]
        for keys, fault in (
            (report["missing_keys"], "lacks"),
            (wrong, "has the wrong shape for"),
            (extra, "has an unknown tensor:"),
        ):
            if keys:
                refuse(
                    f"the checkpoint {fault} {min(keys)}"
                    + f", and {len(keys) - 1} more" * (len(keys) > 1)
                )
        for own in _by_module(list(self.slots.values())):
            finish(own, self.scheme)
        if not self.pre_quantized:
            model._weight_conversions = self._with_suffixes(model._weight_conversions)
        model.config.quantization_config, self.slots = self._published, {}
        model.is_quantized = False  # or transformers refuses casts, which our modules survive

    def is_serializable(self, *_: Any, **_options: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, *_: Any, **_options: Any
    ) -> tuple[None, dict[str, str]]:
        """Published layouts have a matrix and its scales for each linear layer and each expert.
        Other libraries would misread anything else."""
        layout = self.scheme.layout
        if (
            self.pre_quantized
            or layout == GPT_OSS
            or getattr(model, "_hf_peft_config_loaded", False)
        ):
            return None, {}
        state = revert_weight_conversion(
            model, {key: each.to("meta") for key, each in model.state_dict().items()}
        )
        for key in (key for key in state if key.endswith(layout.scales) and state[key].dim() > 1):
            weight = key.removesuffix(layout.scales)
            if not (
                weight.endswith(".weight")
                and weight + layout.values in state
                and state[key].dim() == 2
            ):
                raise ValueError(
                    f"gpuops::load_quantized: this model cannot be saved, since no "
                    f"{self.scheme.format} layout of {weight} is published. "
                    "gpt-oss has one for mxfp4."
                )
        return None, {}

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def load(name: Any, format: Format | None, group_size: int | None, options: dict[str, Any]) -> Any:
    if "quantization_config" in options:
        refuse("it takes a format, and no quantization_config")
    wants_report = options.pop("output_loading_info", False)
    place = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = options.pop("config", None) or name
    config = (
        copy.deepcopy(config)
        if hasattr(config, "to_dict")
        else AutoConfig.from_pretrained(config, **place)
    )
    # With a config of its own, from_pretrained would hand these to the model.
    for key in [key for key in options if key in config.to_dict() and key != "dtype"]:
        setattr(config, key, options.pop(key))
    if published := getattr(config, "quantization_config", None):
        published = published if isinstance(published, dict) else published.to_dict()
        scheme = read_scheme(published)
        if format not in (None, scheme.format) or group_size not in (None, scheme.group):
            refuse(f"the checkpoint is already {scheme.format}, in groups of {scheme.group}")
        config.quantization_config = {"quant_method": _METHOD, "published": published}
    elif format is None:
        refuse("the checkpoint is not quantised, so it needs a format: 'fp8', 'int4' or 'mxfp4'")
    else:
        group_size_for(group_size or 0, format, group_size)
        options["quantization_config"] = Request(format, group_size)
    options |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = AutoModelForCausalLM.from_pretrained(name, **options)
    model.hf_quantizer.complete(model, report)
    return (model, report) if wants_report else model
