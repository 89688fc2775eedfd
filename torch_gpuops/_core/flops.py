"""Registers the formulas for FlopCounterMode, once a program has imported it."""

from functools import partial
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .operator import Rule, operators
from .torch_compat import position_of_out


def _count_with_out(rule: Rule, position: int, *shapes: Any, out_shape: None) -> int:
    return rule(*shapes[:position], *shapes[position + 1 :], out_shape=shapes[position])


for _each in operators:
    if _each.count_flops:
        register_flop_formula(_each.packet)(_each.count_flops)
    if _each.count_flops and _each.out_twin:
        _position = position_of_out(_each.out_twin.default)
        register_flop_formula(_each.out_twin)(
            partial(_count_with_out, _each.count_flops, _position)
        )
