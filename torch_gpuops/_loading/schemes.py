"""The quantisation schemes that we read and write, from and to a checkpoint's config."""

from typing import Any, NamedTuple, NoReturn

import torch

from .._ops.quantized import FP8_BLOCK, SCALE_UNIT, Format, Quantized
from .._switch.packed import Layout

_BLOCK_FP8, _SCALED_FP8 = Layout("", "_scale_inv"), Layout("", "_scale")
_PACKED_INT4 = Layout("_packed", "_scale", is_int32=True, shape="_shape")
_PACKED_MXFP4, GPT_OSS = Layout("_packed", "_scale"), Layout("_blocks", "_scales", is_by_block=True)
_COMPRESSED = "compressed-tensors"


class Scheme(NamedTuple):
    format: Format
    layout: Layout
    group: int  # of the columns that share a scale, or 0 for a whole row

    def empty(self, shape: tuple[int, ...], scale_dtype: torch.dtype) -> Quantized:
        """A weight of that shape, without data."""
        *stack, n, k = shape
        is_fp8 = self.format == "fp8"
        rows = -(-n // FP8_BLOCK) if is_fp8 and self.group else n
        scales = *stack, rows, -(-k // self.group) if self.group else 1
        dtype = torch.float8_e4m3fn if is_fp8 else torch.uint8
        values = torch.empty((*stack, n, k if is_fp8 else k // 2), dtype=dtype, device="meta")
        return Quantized(values, torch.empty(scales, dtype=scale_dtype, device="meta"), self.format)


def refuse(problem: str) -> NoReturn:
    raise ValueError(f"gpuops::load_quantized: {problem}")


def _require(settings: dict[str, Any], name: str, *allowed: Any) -> None:
    """None among `allowed` lets it be left out."""
    if (value := settings.get(name)) not in allowed:
        wanted = " or ".join(repr(each) for each in allowed if each is not None) or "absent"
        refuse(f"the checkpoint's {name} must be {wanted}, but is {value!r}")


def _compressed_scheme(config: dict[str, Any], group: dict[str, Any]) -> Scheme:
    weights, kind = group.get("weights") or {}, group.get("format") or config.get("format")
    _require(
        {"format": kind}, "format", "pack-quantized", "float-quantized", "mxfp4-pack-quantized"
    )
    _require(weights, "symmetric", True, None)
    _require(weights, "actorder", "weight", "static", False, None)
    _require(weights, "type", "int" if kind == "pack-quantized" else "float")
    _require(weights, "num_bits", 8 if kind == "float-quantized" else 4)
    # Those have scales of their own, which we would drop.
    for name in ("input_activations", "output_activations"):
        if group.get(name) and not group[name].get("dynamic"):
            refuse(f"the checkpoint's {name} must be dynamic, but are static")
    if kind == "float-quantized":
        _require(weights, "strategy", "channel", "block")
        _require(weights, "block_structure", [FP8_BLOCK] * 2, None)
        return Scheme("fp8", _SCALED_FP8, FP8_BLOCK * (weights["strategy"] == "block"))
    if kind == "mxfp4-pack-quantized":
        _require(weights, "group_size", SCALE_UNIT)
        return Scheme("mxfp4", _PACKED_MXFP4, SCALE_UNIT)
    _require(weights, "strategy", "group", "channel")
    size = weights["group_size"] if weights["strategy"] == "group" else 0
    if size % SCALE_UNIT:
        refuse(f"the checkpoint's group_size must be a multiple of 32, but is {size}")
    return Scheme("int4", _PACKED_INT4, size)


def read_scheme(config: dict[str, Any]) -> Scheme:
    _require(config, "quant_method", "fp8", "fbgemm_fp8", "mxfp4", _COMPRESSED)
    method = config["quant_method"]
    if method == "mxfp4":
        return Scheme("mxfp4", GPT_OSS, SCALE_UNIT)
    if method == "fbgemm_fp8":
        return Scheme("fp8", _SCALED_FP8, 0)
    if method == "fp8":
        _require(config, "activation_scheme", "dynamic", None)
        _require(config, "weight_block_size", [FP8_BLOCK] * 2)
        return Scheme("fp8", _BLOCK_FP8, FP8_BLOCK)
    _require(config, "quantization_status", "compressed")
    for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        _require({name: config.get(name) or None}, name, None)
    groups = (config.get("config_groups") or {}).values()
    schemes = {_compressed_scheme(config, group) for group in groups}
    if len(schemes) != 1:
        refuse(f"the checkpoint's config_groups must have one scheme, but have {len(schemes)}")
    return schemes.pop()


def new_scheme(format: Format, group: int, model_type: str) -> Scheme:
    """In the published layout for that format."""
    layouts = {"fp8": _BLOCK_FP8, "int4": _PACKED_INT4, "mxfp4": _PACKED_MXFP4}
    is_gpt_oss = format == "mxfp4" and model_type == "gpt_oss"
    return Scheme(format, GPT_OSS if is_gpt_oss else layouts[format], group)


def write_scheme(scheme: Scheme, plain_modules: list[str]) -> dict[str, Any]:
    """The config for a scheme that `new_scheme` gave."""
    if scheme.layout == GPT_OSS:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain_modules}
    if scheme.format == "fp8":
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
        return {"quant_method": "fp8", **blocks, "modules_to_not_convert": plain_modules}
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": scheme.group}
    is_int4 = scheme.format == "int4"
    weights |= {"type": "int"} if is_int4 else {"type": "float", "scale_dtype": "torch.uint8"}
    kind = "pack-quantized" if is_int4 else "mxfp4-pack-quantized"
    return {
        "quant_method": _COMPRESSED,
        "format": kind,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": kind}},
        "ignore": plain_modules,
    }
