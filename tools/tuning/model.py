"""The C++ timing models, called with any constants."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy

SOURCES = Path(__file__).parents[2] / "csrc"
Array: TypeAlias = numpy.ndarray[Any, Any]
# A plan is the arguments of _force_gemm_plan. This one stands for cuBLAS.
CUBLAS = [0, 0, 1, 0, 0, 1, 1]
ACTIVATIONS = "none", "gelu", "swiglu"


class Product(NamedTuple):
    is_for_tensor_cores: bool
    value_bytes: int
    m: int
    n: int
    k: int
    batch: int
    transposes_a: bool
    transposes_b: bool
    activation: int = 0


class Planner:
    def __init__(self) -> None:
        sources = [Path(__file__).with_name("model.cpp"), *SOURCES.glob("plan/gemm/*.cpp")]
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC"]
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/model.so"
            subprocess.run([*command, f"-I{SOURCES}", *sources, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        constants = numpy.empty(256)
        self.present_constants = constants[: self._library.present_constants(constants.ctypes)]

    def plans(self, product: Product, sm_count: int) -> list[list[int]]:
        fields, plans = numpy.array(product, "int64"), numpy.empty((1024, len(CUBLAS)), "int64")
        return plans[: self._library.list_plans(fields.ctypes, sm_count, plans.ctypes)].tolist()

    def predict(self, products: Any, plans: Any, sm_count: int, constants: Array) -> Array:
        """Microseconds for each product, on the plan beside it."""
        inputs = [numpy.ascontiguousarray(each, "int64") for each in (products, plans)]
        times = numpy.empty(len(plans))
        addresses = [each.ctypes for each in inputs]
        self._library.predict(len(times), *addresses, sm_count, constants.ctypes, times.ctypes)
        return times
