"""`python -m torch_gpuops`: says what was built, and checks every operator on every device."""

import itertools
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import __version__
from ._core import loader
from ._core.operator import operators, short_entry
from ._core.torch_compat import tree_map_only

# The flags in /proc/cpuinfo that decide which CPU kernels run.
_FEATURES = [
    "avx2",
    "fma",
    "avx512f",
    "avx512bw",
    "avx512vl",
    "avx512dq",
    "avx512_bf16",
    "amx_bf16",
]


def _processor_features() -> str:
    listing = Path("/proc/cpuinfo")
    flags = listing.read_text().split() if listing.exists() else []
    return " ".join(name for name in _FEATURES if name in flags) or "none that the kernels use"


def _devices() -> Iterator[tuple[str, str]]:
    yield "cpu", f"{torch.get_num_threads()} threads"
    for kind in ("cuda", "musa"):
        module = getattr(torch, kind, None)
        for number in range(module.device_count() if module and module.is_available() else 0):
            describe = getattr(module, "get_device_name", "number {}".format)
            yield f"{kind}:{number}", describe(number)


def _check(device: str) -> None:
    """Raises if an operator on the device differs from ATen on the CPU."""
    for dtype, operator in itertools.product((torch.float32, torch.float16), operators):
        # Sums of so few values from -1 to 1 are exact in any order, and in any dtype.
        arguments = operator.example(lambda *shape, to=dtype: torch.randint(-1, 2, shape).to(to))
        there = tree_map_only(torch.Tensor, lambda each: each.to(device), arguments)
        result = tree_map_only(torch.Tensor, torch.Tensor.cpu, operator.overload(*there))
        wrong = f"{operator.name} gave a wrong {dtype} result"
        torch.testing.assert_close(
            result, operator.decompose(*arguments), rtol=0, atol=0, msg=wrong
        )


def _summary(built: dict[str, Any], kind: str) -> str:
    notes = built["notes"].get(kind, [])
    return "; ".join(
        ["built for " + ", ".join(built[kind]) if built[kind] else "not built", *notes]
    )


def _main() -> int:
    built = loader.build_info()
    facts = {
        "torch_gpuops": __version__,
        "folder": Path(__file__).parent,
        "torch": f"{torch.__version__}, built against {built['torch']}",
        "python": platform.python_version(),
        "processor": f"{platform.machine()}: {_processor_features()}",
        "short entry": "in use" if short_entry else "not in use; small calls take longer",
        "cpu kernels": "built",
        "cuda kernels": _summary(built, "cuda"),
        "musa kernels": _summary(built, "musa"),
    }
    for name, fact in facts.items():
        print(f"{name:14}{fact}")
    status = 0
    for device, description in _devices():
        torch.ops.gpuops._take_kernel_names()
        try:
            _check(device)
            outcome = "passed with " + " ".join(sorted(torch.ops.gpuops._take_kernel_names()))
        except (AssertionError, RuntimeError, ValueError) as error:
            outcome, status = f"FAILED: {error}", 1
        print(f"{device:14}{description}: self-check {outcome}")
    return status


if __name__ == "__main__":
    sys.exit(_main())
