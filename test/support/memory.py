"""Seeing which tensors a call makes."""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocation(NamedTuple):
    bytes: int
    storage: StorageWeakRef

    def is_alive(self):
        return not self.storage.expired()


def _storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each)]


@contextmanager
def allocations():
    """Lists the new memory that each operator returns."""
    made = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            given = {each.data_ptr() for each in _storages(args)}
            new = (each for each in _storages(result) if each.data_ptr() not in given)
            made.extend(Allocation(each.nbytes(), StorageWeakRef(each)) for each in new)
            return result

    with Watcher():
        yield made


def saved_bytes(function, *arguments, beside=()):
    """What a call keeps for backward, beside its arguments and those tensors."""
    given, sizes = {each.data_ptr() for each in _storages((arguments, beside))}, {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function(*arguments)
    del result
    return sum(size for address, size in sizes.items() if address not in given)
