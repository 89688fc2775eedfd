"""What tests can see of the emulator. The real torch_musa has no such module."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

runtime = ctypes.CDLL(Path(__file__).parents[2] / "sdk" / "lib" / "libmusart.so")


class Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("device", "stream", "blocks", "threads", "shared_bytes", "argument_bytes")
    )


runtime.emulator_launches.restype = ctypes.POINTER(Launch)
runtime.emulator_find_failure.restype = ctypes.c_char_p


@dataclass
class Record:
    launches: list = field(default_factory=list)
    synchronizations: int = 0


@contextmanager
def recording():
    """Yields a Record of what the block did, on any thread. It is filled when the block ends."""
    record = Record()
    first, waits = runtime.emulator_launch_count(), runtime.emulator_synchronizations()
    yield record
    launches = runtime.emulator_launches()[first : runtime.emulator_launch_count()]
    record.launches = [Launch.from_buffer_copy(launch) for launch in launches]
    record.synchronizations = runtime.emulator_synchronizations() - waits


def reset(seed=0):
    """Revives a failed device. The seed decides the order of threads and the places of memory."""
    runtime.emulator_reset(ctypes.c_uint(seed))


def check():
    """Raises if a kernel has trapped, or has written just outside an allocation."""
    if failure := runtime.emulator_find_failure():
        raise RuntimeError(f"MUSA error: {failure.decode()}")
