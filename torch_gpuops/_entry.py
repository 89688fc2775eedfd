"""Gives the operators in torch.ops.gpuops their short way in, csrc/python/entry.cpp.

It stands behind the same objects, so torch.compile, export and every mode see no difference.
"""

import importlib
import inspect
import sys
from functools import partial
from types import ModuleType

import torch
from torch._ops import OpOverloadPacket


def _compiled_module() -> ModuleType | None:
    if "t" in sys.abiflags:  # a free-threaded Python has no stable ABI
        return None
    try:
        return importlib.import_module("._C_entry", __package__)
    except ImportError:
        return None


def is_installed() -> bool:
    return type(torch.ops.gpuops.concat) is not OpOverloadPacket


def install() -> None:
    """Must come before anything hashes the overloads, as an overload's hash is its entry's."""
    module = _compiled_module()
    if module is None or is_installed():
        return
    for name in module.operators():
        packet = getattr(torch.ops.gpuops, name)
        overload = packet.default
        arguments = overload._schema.arguments
        keywords = tuple(sys.intern(each.name) for each in arguments)
        # No argument can be read from an ellipsis, so a call that lacks one is passed on.
        defaults = tuple(
            each.default_value if each.has_default_value() else ... for each in arguments
        )
        # A class of its own spares a Python frame. PyTorch tests the exact class of an overload.
        general = partial(OpOverloadPacket.__call__, packet)
        members = {
            "__call__": module.bind(name, (general, keywords, defaults)),
            "__signature__": inspect.signature(general),
        }
        packet.__class__ = type("OpOverloadPacket", (OpOverloadPacket,), members)
        overload._op = module.bind(name, (overload._op, keywords, defaults))
