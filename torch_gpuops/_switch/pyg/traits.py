"""What is known of a class of layers before any call."""

import inspect
from types import FunctionType
from typing import Any

from torch_geometric import nn as pyg

from ..steps import is_own
from .common import PYG
from .rewrite import may_spare_rows, with_deferred_rows

REWRITTEN_STEPS = "message", "edge_update", "message_and_aggregate"
_WIDTH_SETTINGS = {
    pyg.GCNConv: "out_channels",
    pyg.GraphConv: "in_channels",
    pyg.SAGEConv: "in_channels",
}


class Traits:
    def __init__(self, kind: type) -> None:
        # Each step as it was written, and rewritten if it can be.
        self.steps: dict[str, tuple[Any, FunctionType | None]] = {}
        for name in REWRITTEN_STEPS:
            step = inspect.getattr_static(kind, name)
            self.steps[name] = (
                step,
                with_deferred_rows(step) if type(step) is FunctionType else None,
            )
        self.has_softmax = {
            "propagate": self._calls_softmax("message"),
            "edge_updater": self._calls_softmax("edge_update"),
        }
        self.attends = any(self.has_softmax.values())
        self.stores_messages = not (self.attends or may_spare_rows(self.steps["message"][1]))
        # Their message is the source's row, and their update does nothing.
        self.only_sums = kind in (pyg.GINConv, pyg.SAGEConv)
        self.is_pygs = kind.__module__.startswith(f"{PYG}.") and all(
            is_own(written, PYG) for written, _ in self.steps.values()
        )
        # These gather only from their own projections, which nobody else can overwrite.
        self.has_own_tables = kind in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv)
        self._width_setting = _WIDTH_SETTINGS.get(kind, "")

    def _calls_softmax(self, step: str) -> bool:
        rewritten = self.steps[step][1]
        return rewritten is not None and "softmax" in rewritten.__code__.co_names

    def known_width(self, layer: Any) -> int | None:
        """Of a message, if the layer's settings fix it."""
        width = layer.__dict__.get(self._width_setting)
        return width if type(width) is int and width > 0 else None
