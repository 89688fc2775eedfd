"""Loads the compiled libraries, which register the operators."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from .torch_compat import privateuse1_name

_FOLDER = Path(__file__).parents[1]
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."


def build_info() -> dict[str, Any]:
    """The torch version and the GPU architectures that setup.py built for."""
    try:
        return json.loads((_FOLDER / "_build_info.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"torch_gpuops in {_FOLDER} has not been built. Build it there with "
            "`pip install -e .`, or import an installed copy from outside its source folder."
        ) from None


def _check_torch(info: dict[str, Any]) -> None:
    built, running = info["torch"], str(torch.__version__)
    # The C++ interface changes with every release. The CUDA kernels also need that CUDA build.
    same_release = built.partition("+")[0] == running.partition("+")[0]
    if not same_release or (info["cuda"] and built != running):
        raise ImportError(
            f"torch_gpuops was built against torch {built}, but this is torch {running}. "
            f"Rebuild it in its source folder: {_REBUILD}"
        )


def _privateuse1_is_musa() -> bool:
    # torch_musa names the device when it is imported, and torch may not have imported it yet.
    if privateuse1_name() == "privateuseone":
        try:
            importlib.import_module("torch_musa")
        except ModuleNotFoundError as error:
            if error.name != "torch_musa":
                raise
    return privateuse1_name() == "musa"


def devices_with_kernels() -> tuple[str, ...]:
    info = build_info()
    return ("cpu", *(kind for kind in ("cuda", "musa") if info[kind]))


def load() -> None:
    info = build_info()
    _check_torch(info)
    torch.ops.load_library(os.fspath(_FOLDER / "_C.so"))
    if info["musa"] and _privateuse1_is_musa():
        torch.ops.load_library(os.fspath(_FOLDER / "_C_musa.so"))
