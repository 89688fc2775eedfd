"""torch.musa: the functions of torch.cuda that PyTorch and the tests call."""

import ctypes

import torch

from .emulator import runtime

Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without this, torch 2.11 never counts the device as started, and skips synchronisations."""


def _is_in_bad_fork():
    return False


def _read_integer(function):
    value = ctypes.c_int()
    function(ctypes.byref(value))
    return value.value


def device_count():
    return _read_integer(runtime.musaGetDeviceCount)


def current_device():
    return _read_integer(runtime.musaGetDevice)


def device(which):
    index = which if which is None or isinstance(which, int) else torch.device(which).index
    return torch.accelerator.device_index(index)


def stream(which):
    return which  # a torch.Stream is its own context manager


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Random numbers come from the CPU's generator, through the fallback.
def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)
