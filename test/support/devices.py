"""The backends that tests run on."""

import pytest
import torch

GPUS = ["cuda"]
ALL = ["cpu", *GPUS]


def require(kind):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return kind


def only(*kinds):
    """Narrows a test's `device` to these backends."""
    return pytest.mark.parametrize("device", kinds, indirect=True)
