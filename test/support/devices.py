"""The backends that tests run on."""

import pytest
import torch
from musa.installation import why_unavailable

from torch_gpuops._core.loader import build_info

GPUS = ["cuda", "musa"]
ALL = ["cpu", *GPUS]


def require(kind):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if kind == "musa":
        pytest.importorskip("torch_musa", reason=why_unavailable())
        if not torch.musa.is_available():
            pytest.skip("needs a MUSA card")
    return kind


def has_sm90_kernels():
    return build_info().get("sm90") and torch.cuda.get_device_capability() == (9, 0)


def only(*kinds):
    """Narrows a test's `device` to these backends."""
    return pytest.mark.parametrize("device", kinds, indirect=True)


def opcheck_tests(device):
    """PyTorch's check of the autograd registration refuses any device but its own."""
    tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    return tests if device == "musa" else [*tests, "test_autograd_registration"]
