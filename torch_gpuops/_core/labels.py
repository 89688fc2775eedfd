"""How a rule for DTensor describes an operator.

It labels dimensions, as einsum does. A label may be sharded on every tensor that has it, with the
others whole. If the result lacks it, each device holds a partial sum. None is not a label.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

Labels: TypeAlias = Sequence[Hashable]


class Labelling(NamedTuple):
    result: Labels
    inputs: list[Labels]
    # The last input, if there is a bias. It must count once in a sum over devices.
    bias: Labels | None = None
    # How many results there are, if several.
    pieces: int | None = None


def all_but(dim: int, rank: int) -> list[Hashable]:
    return [None if d == dim % rank else d for d in range(rank)]
