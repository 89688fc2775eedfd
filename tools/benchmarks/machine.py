"""What a benchmark ran on, and how much memory a call takes there."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _field(path: str, name: str) -> str | None:
    found = Path(path).exists() and re.search(rf"{name}\s*:\s*(.+)", Path(path).read_text())
    return found[1] if found else None


def _numpy_kernels() -> str:
    try:
        from threadpoolctl import threadpool_info
    except ImportError:
        return "unknown without threadpoolctl"

    libraries = (each for each in threadpool_info() if each["internal_api"] == "openblas")
    return next((f"OpenBLAS {each['architecture']}" for each in libraries), "not OpenBLAS")


def describe(device: str) -> dict[str, Any]:
    common = {"torch": torch.__version__, "GPUOPS_MATMUL": os.environ.get("GPUOPS_MATMUL", "auto")}
    if device == "cuda":
        return {"device": torch.cuda.get_device_name()} | common
    name = _field("/proc/cpuinfo", "model name") or platform.machine()
    return {"device": name, "threads": torch.get_num_threads(), "NumPy": _numpy_kernels()} | common


def peak_bytes(call: Callable[[], Any], device: str) -> tuple[int, int]:
    """The most memory in use during the call, beyond what was before it, and beyond its result."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    else:
        # Freed memory goes back to the system first, so that the resident size shows new use.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
        result = call()
        peak = _resident_bytes("VmHWM")
        ctypes.CDLL(None).malloc_trim(0)
        after = _resident_bytes("VmRSS")
    del result
    return peak - before, max(peak - after, 0)


def _resident_bytes(name: str) -> int:
    return int((_field("/proc/self/status", name) or "0").split()[0]) << 10
