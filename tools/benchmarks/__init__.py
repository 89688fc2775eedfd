"""The parts of tools/benchmark.py."""

import os
from pathlib import Path

# OpenBLAS reads these as it loads. It takes some AMD processors for ones without AVX-512, and its
# idle threads would spin through the next rival's turn.
_processor = Path("/proc/cpuinfo")
if _processor.exists() and "avx512bw" in _processor.read_text():
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
