"""Collecting the texts of errors."""

import time

import pytest
import torch
from torch.utils._pytree import tree_leaves

from .tensors import assert_same_bits, moved


def t(*shape, dtype=torch.float32):
    return torch.randint(1, 100, shape).to(dtype)


def endless(*shape, dtype=torch.float32):
    return t(dtype=dtype).expand(shape)


def starts_for_ends(entries, last):
    return (
        f"the last offset must be {entries}, the number of entries, but is {last}. Offsets are "
        "where groups end, and not where they start as in embedding_bag. If the rest is padding, "
        "pass padded=True"
    )


def message_of(op, arguments, options):
    with pytest.raises(Exception, match="gpuops") as caught:
        op(*arguments, **options)
    return f"{caught.type.__name__}: {str(caught.value).splitlines()[0]}"


def refusal(op, *arguments, places=("meta",), **options):
    """The error on the CPU. It is the same in `places`, comes at once, and changes no tensor."""
    tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
    storages = [torch.empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in tensors]
    before, start = [each.clone() for each in storages], time.process_time()
    message = message_of(op, arguments, options)
    assert time.process_time() - start < 2
    assert_same_bits(storages, before)
    for place in places:
        assert message_of(op, *moved((arguments, options), place)) == message
    return message


def assert_same_error(ours, theirs, *arguments, **options):
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        theirs(*arguments, **options)
    with pytest.raises(expected.type) as found:
        ours(*arguments, **options)
    assert (found.type, str(found.value)) == (expected.type, str(expected.value))


class Transcript:
    def __init__(self, places):
        self.places, self.lines = places, []

    def __call__(self, op, *arguments, **options):
        self.lines.append(refusal(op, *arguments, places=self.places, **options))

    def __str__(self):
        return "\n".join(self.lines)
