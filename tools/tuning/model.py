"""The C++ timing models, called with any constants."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy

SOURCES = Path(__file__).parents[2] / "csrc"
Array: TypeAlias = numpy.ndarray[Any, Any]
# The route under which cuBLAS is listed.
CUBLAS = 0


class Product(NamedTuple):
    is_for_tensor_cores: bool
    value_bytes: int
    m: int
    n: int
    k: int
    batch: int
    transposes_a: bool
    transposes_b: bool


class Planner:
    def __init__(self) -> None:
        sources = [Path(__file__).with_name("model.cpp"), *SOURCES.glob("plan/gemm/*.cpp")]
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC"]
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/model.so"
            subprocess.run([*command, f"-I{SOURCES}", *sources, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._rows, constants = numpy.empty((64, 5)), numpy.empty(256)
        self.present_constants = constants[: self._library.present_constants(constants.ctypes)]

    def predict(self, product: Sequence[int], sm_count: int, constants: Array) -> Array:
        """A row for each candidate: route, tile, cluster, splits and microseconds."""
        fields = (ctypes.c_int64 * len(product))(*product)
        count = self._library.predict(fields, sm_count, constants.ctypes, self._rows.ctypes)
        return self._rows[:count].copy()
