"""Which bags of an EmbeddingBags share a call, and how their inputs are joined."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .._core.arguments import FLOATS, IDS, index_beside
from .._core.torch_compat import FakeTensor, add_to_each, assert_without_waiting
from .._ops.tables import EMBEDDING_BAGS
from .choice import is_plain
from .embeddings import ends_at_the_last_id, why_unmatched
from .linear import NOT_PLAIN, PATCHED
from .steps import is_own, report, why_class_not_skipped, why_instance_not_skipped

_NAME = "gpuops::EmbeddingBags"
_Call = tuple[Any, Any, Any]  # a bag's ids, offsets and weights


class _Bag(NamedTuple):
    module: Any
    table: Any
    kind: Any  # bags of one kind can share a call, and one without a kind cannot


def _is_plain(tensor: Any, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> bool:
    """torch.export runs the module on fake tensors."""
    return is_plain(tensor, dtypes, beside) or (
        type(tensor) is FakeTensor and tensor.dtype in dtypes
    )


def _why_class_alone(kind: type) -> str | None:
    if not issubclass(kind, torch.nn.EmbeddingBag):
        return "a module in it is not an EmbeddingBag"
    if not (
        is_own(torch.nn.EmbeddingBag.forward, "torch.nn")
        and is_own(functional.embedding_bag, "torch.nn")
    ):
        return PATCHED
    library = "torch_gpuops" if kind.__module__ == "torch_gpuops.nn" else "torch.nn"
    return why_class_not_skipped(kind, "bag", library)


def _why_alone(bag: Any) -> str | None:
    if bag.padding_idx is not None:
        return "a bag has a padding_idx"
    return why_unmatched(bag) or why_instance_not_skipped(bag, "bag")


def _inspect(bags: list[Any]) -> list[_Bag]:
    """It runs in every step, for dozens of bags, so neighbours share what they can."""
    found, last_class, why_class = [], None, None
    for bag in bags:
        if type(bag) is not last_class:
            last_class, why_class = type(bag), _why_class_alone(type(bag))
        reason = why_class or _why_alone(bag)
        table = None if reason else bag._parameters.get("weight")  # Module.__getattr__ is slow
        if not reason and table is None:
            table = bag.weight
        if table is not None and _is_plain(table, FLOATS):
            found.append(_Bag(bag, table, (bag.mode, bag.sparse, table.dtype, table.device)))
        else:
            report(reason or NOT_PLAIN)
            found.append(_Bag(bag, None, None))
    return found


def _reduce(bags: list[_Bag], ends: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    mode, is_sparse = bags[0].kind[:2]
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"{_NAME}: per_sample_weights need mode='sum', not {mode!r}")
    return EMBEDDING_BAGS([bag.table for bag in bags], ends, ids, weights, mode, is_sparse)


def _split_flat(
    bags: list[Any], ids: Tensor, offsets: Tensor, weights: Tensor | None
) -> list[_Call]:
    """What each bag would take. The host waits to learn where each one's ids lie."""
    batch, calls = (offsets.shape[0] - 1) // len(bags), []
    bounds = offsets[::batch].tolist() if batch else [0] * (len(bags) + 1)
    if bounds != sorted(bounds) or bounds[-1] != ids.shape[0]:
        raise IndexError(
            f"{_NAME}: offsets must rise to {ids.shape[0]}, the number of ids, but the bags' "
            f"ids end at {bounds[1:]}"
        )
    for f, bag in enumerate(bags):
        own, count = (
            slice(bounds[f], bounds[f + 1]),
            batch + getattr(bag, "include_last_offset", False),
        )
        starts = offsets[f * batch : f * batch + count] - bounds[f]
        calls.append((ids[own], starts, None if weights is None else weights[own]))
    return calls


def _even_starts(ids: Tensor, made: dict[Any, Tensor]) -> Tensor:
    """Ids of one shape share a launch. A symbolic shape has no hash."""
    key = len(made) if is_compiling() else (ids.shape, ids.device)
    if key not in made:
        made[key] = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
    return made[key]


def _starts_of(bag: Any, table: Tensor, call: _Call, made: dict[Any, Tensor]) -> Tensor | None:
    """Where each of its bags starts. None leaves the call, and any error, to the bag."""
    ids, offsets, weights = call
    if not _is_plain(ids, IDS, table):
        return None
    if not (
        weights is None
        or (_is_plain(weights, (table.dtype,), table) and weights.shape == ids.shape)
    ):
        return None
    if offsets is None:
        # With the flag, torch 2.9 drops the last row's bag.
        fits = ids.dim() == 2 and ids.numel() > 0 and not bag.include_last_offset
        return _even_starts(ids, made) if fits else None
    if not (_is_plain(offsets, IDS, table) and ids.dim() == offsets.dim() == 1):
        return None
    if offsets.shape[0] <= bag.include_last_offset:
        return None
    if not bag.include_last_offset:
        return offsets
    return offsets[:-1] if ends_at_the_last_id(ids, offsets) else None


def _reduce_lists(bags: list[_Bag], calls: list[_Call], starts: list[Tensor]) -> Tensor:
    ids = [each if each.dim() == 1 else each.flatten() for each, _, _ in calls]
    lengths, stacked = [each.shape[0] for each in ids], torch.stack(starts)
    *firsts, count = accumulate(lengths, initial=0)
    assert_without_waiting((stacked[:, 0] == 0).all(), f"{_NAME}: offsets must start at 0")
    if not is_compiling() and lengths[0] and lengths.count(lengths[0]) == len(lengths):
        # Bags of a fixed size need no tensor for each table.
        steps = torch.arange(0, count, lengths[0], device=stacked.device)
        moved = [(stacked + steps.unsqueeze(1)).flatten()]
    else:
        moved = list(add_to_each(starts, firsts))
    every_start = torch.cat([*moved, stacked.new_full((1,), count)])
    weights = None if calls[0][2] is None else torch.cat([each.flatten() for _, _, each in calls])
    return _reduce(bags, every_start[1:], torch.cat(ids), weights)


def _check_starts(bag: int, starts: Tensor, count: int) -> None:
    for place, (before, start) in enumerate(pairwise([0, *starts.tolist()])):
        if not before <= start <= count:
            after = f", after {before}" if place and start < before else ""
            raise IndexError(
                f"{_NAME}: the offsets of bag {bag} must rise to at most {count}, its number of "
                f"ids, but offset {place} is {start}{after}"
            ) from None


def _look_up_lists(bags: list[_Bag], calls: list[_Call]) -> Tensor:
    results: dict[int, Tensor] = {}
    shares: dict[Any, dict[int, Tensor]] = {}  # the starts of each bag, by its number
    made: dict[Any, Tensor] = {}
    is_traced = torch.jit.is_tracing()  # which would store lengths as constants
    for f, ((module, table, kind), call) in enumerate(zip(bags, calls, strict=True)):
        starts = None if kind is None or is_traced else _starts_of(module, table, call, made)
        if starts is None:
            results[f] = module(*call)
        else:
            shares.setdefault((kind, call[2] is None), {})[f] = starts
    batches = [each.shape[0] for found in (results, *shares.values()) for each in found.values()]
    if any(batch != batches[0] for batch in batches):
        raise RuntimeError(
            f"{_NAME}: every bag must have one batch size, but they have {sorted(set(batches))}"
        )
    for share in shares.values():
        own = [bags[f] for f in share]
        try:
            result = _reduce_lists(own, [calls[f] for f in share], list(share.values()))
        except IndexError:
            # The operator saw the offsets joined, and would name values that nobody passed.
            for f, starts in share.items():
                _check_starts(f, starts, calls[f][0].numel())
            raise
        if len(own) == len(bags):
            return result
        results.update(
            zip(share, result.split([bag.table.shape[1] for bag in own], 1), strict=True)
        )
    return torch.cat([results[f] for f in range(len(bags))], 1)


def _for_each_bag(name: str, given: Any, count: int) -> Sequence[Any]:
    if given is None or (isinstance(given, Tensor) and name == "offsets"):
        return [given] * count
    if not isinstance(given, (list, tuple)) or len(given) != count:
        found = f"{len(given)} items" if isinstance(given, (list, tuple)) else type(given).__name__
        raise TypeError(
            f"{_NAME}: {name} must be a list with an item for each of {count} bags, not {found}"
        )
    return given


def look_up(modules: list[Any], ids: Any, offsets: Any, weights: Any) -> Tensor:
    if not modules:
        raise RuntimeError(f"{_NAME}: it holds no bags")
    bags = _inspect(modules)
    if not isinstance(ids, Tensor):
        named = ("input", ids), ("offsets", offsets), ("per_sample_weights", weights)
        lists = (_for_each_bag(name, given, len(bags)) for name, given in named)
        return _look_up_lists(bags, list(zip(*lists, strict=True)))

    if offsets is None:
        raise RuntimeError(
            f"{_NAME}: flat ids need {len(bags)} * batch + 1 offsets from 0, but ids of shape "
            f"{list(ids.shape)} came without them. To give each bag its own ids, pass a list"
        )
    ids, offsets = index_beside(ids, ids), index_beside(offsets, ids)
    if not (
        ids.dim() == offsets.dim() == 1
        and offsets.shape[0]
        and (offsets.shape[0] - 1) % len(bags) == 0
    ):
        raise RuntimeError(
            f"{_NAME}: flat ids must be [ids], with {len(bags)} * batch + 1 offsets from 0, "
            f"but have shapes {list(ids.shape)} and {list(offsets.shape)}"
        )
    assert_without_waiting(
        (offsets[0] == 0) & (offsets[-1] == ids.shape[0]),
        f"{_NAME}: offsets must start at 0, and end at the number of ids",
    )
    if (kind := bags[0].kind) is not None and all(bag.kind == kind for bag in bags):
        return _reduce(bags, offsets[1:], ids, weights)
    return _look_up_lists(bags, _split_flat(modules, ids, offsets, weights))
