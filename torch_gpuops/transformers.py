"""Importing this module registers ``experts_implementation="gpuops"`` with transformers."""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ._switch.experts import run_experts

__all__: list[str] = []

ALL_EXPERTS_FUNCTIONS.register("gpuops", run_experts)
