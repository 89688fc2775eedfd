"""Stands in for torch_musa: importing it makes the emulated card PyTorch's PrivateUse1 device."""

import os
from pathlib import Path


def _autoload():
    """torch's entry point. It may be looked up while the import of torch below is under way."""


def _register():
    import torch

    from . import device_module

    # Under another name, the same device plays another vendor's.
    name = os.environ.get("EMULATED_DEVICE_NAME", "musa")
    torch.utils.rename_privateuse1_backend(name)
    torch.ops.load_library(Path(__file__).parent / "lib" / "libmusa_python.so")
    torch._register_device_module(name, device_module)
    torch.utils.generate_methods_for_privateuse1_backend()


_register()
