"""Float32 training steps of a recommender with 26 tables, and of its tables alone."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import torch_gpuops as gpuops

from .case import Case, Data, Function
from .steps import Training, adam

_RATE = 0.01


@dataclass(frozen=True)
class _Shape:
    batch: int
    bag: int
    tables: int = 26
    largest: int = 500_000
    widths: tuple[int, ...] = (16, 32, 64, 128)
    pattern: str = "skewed"

    def sizes(self) -> list[tuple[int, int]]:
        rows = [self.largest // part for part in (1, 5, 50, 500, 25_000)]
        return [(rows[f % 5], self.widths[f % len(self.widths)]) for f in range(self.tables)]

    def ids(self, data: Data) -> tuple[list[Tensor], Tensor]:
        """What each bag takes."""
        count = self.batch * self.bag
        ids = [data.index(rows, count, pattern=self.pattern) for rows, _ in self.sizes()]
        return ids, torch.arange(0, count, self.bag, device=data.device)


def _flat(ids: list[Tensor], offsets: Tensor) -> tuple[Tensor, Tensor]:
    """As a KeyedJaggedTensor holds them."""
    joined, bag = torch.cat(ids), len(ids[0]) // len(offsets)
    return joined, torch.arange(0, len(joined) + 1, bag, device=joined.device)


class _Looped(nn.ModuleList):
    def __init__(self, shape: _Shape, is_sparse: bool = True) -> None:
        super().__init__(
            nn.EmbeddingBag(*size, mode="sum", sparse=is_sparse) for size in shape.sizes()
        )

    def forward(self, ids: list[Tensor], offsets: Tensor) -> Tensor:
        return torch.cat([bag(each, offsets) for bag, each in zip(self, ids, strict=True)], 1)


class _Recommender(nn.Module):
    def __init__(self, bags: Any) -> None:
        super().__init__()
        self.bags, width = bags, sum(bag.embedding_dim for bag in bags)
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(64 + width, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense: Tensor, *ids: Any) -> Tensor:
        return self.top(torch.cat([self.bottom(dense), self.bags(*ids)], 1))


def _training(shape: _Shape, is_sparse: bool, optimizer: Any, data: Data) -> Training:
    def optimizers(model: _Recommender) -> list[torch.optim.Optimizer]:
        others = adam(nn.ModuleList([model.bottom, model.top]))
        return [*others, optimizer(model.bags.parameters())] if optimizer else others

    batches = [(data(shape.batch, 13), *shape.ids(data)) for _ in range(2)]
    return Training(_Recommender(_Looped(shape, is_sparse)), batches, optimizers)


def _shapes(device: str) -> list[_Shape]:
    part, largest = (1, 500_000) if device == "cuda" else (8, 50_000)
    return [_Shape(2048 // part, 1, largest=largest), _Shape(8192 // part, 20, largest=largest)]


def recommender_steps(device: str) -> dict[str, Callable[[Data], Training]]:
    """For `accelerate` alone."""
    kinds = {
        "sparse": (True, torch.optim.Adagrad),
        "dense": (False, torch.optim.Adagrad),
        "sparse, no optimizer": (True, None),
    }
    return {
        f"recommender {shape.batch}x{shape.bag} {name}": partial(_training, shape, *kind)
        for shape in _shapes(device)
        for name, kind in kinds.items()
    }


def _made_dense(module: nn.Module) -> nn.Module:
    for each in module.modules():
        if isinstance(each, nn.EmbeddingBag):
            each.sparse = False
    return module


def _dense_adagrad(device: str) -> Function:
    return partial(torch.optim.Adagrad, fused=device == "cpu" or None)


def _case(ours: Function, peers: dict[str, Function]) -> Case:
    reference = peers["sparse"]
    return Case(tuple, ours, peers, 0, reference, compiles=False, is_step=True, max_error=1e-3)


def _whole_step(shape: _Shape, call: str, device: str) -> Case:
    """`call` is how ours looks up: in a "loop", or at once, from "lists" or from "flat" ids."""
    data = Data(device, torch.float32)
    sparse = _training(shape, True, torch.optim.Adagrad, data)
    sparse.model.to(device)
    dense, ours = (
        replace(_training(shape, True, each, data), model=sparse.model, batches=sparse.batches)
        for each in (_dense_adagrad(device), gpuops.optim.Adagrad)
    )

    if call == "flat":
        ours.batches = [(features, *_flat(*lists)) for features, *lists in ours.batches]

    def wrap(model: Any) -> nn.Module:
        if call != "loop":
            model.bags = gpuops.nn.EmbeddingBags(model.bags)
        return model

    peers = {"sparse": sparse.stepper(lambda model: model), "dense": dense.stepper(_made_dense)}
    return _case(ours.stepper(wrap), peers)


def _fbgemm(bags: Any, is_rowwise: bool, device: str) -> nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = (
        (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if device == "cpu"
        else (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    )
    rule = tbe.OptimType.EXACT_ROWWISE_ADAGRAD if is_rowwise else tbe.OptimType.EXACT_ADAGRAD
    sizes = [(*bag.weight.shape, *place) for bag in bags]
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(sizes, optimizer=rule, learning_rate=_RATE)
    for table, bag in zip(module.split_embedding_weights(), bags, strict=True):
        table.copy_(bag.weight.detach())
    return module


def _tables_alone(shape: _Shape, rule: str, device: str) -> Case:
    """Forward, backward and the update. PyTorch has no row-wise rule, so it takes the whole one."""
    data, bags = Data(device, torch.float32), _Looped(shape).to(device)
    lists = [shape.ids(data) for _ in range(4)]
    flat = [_flat(*each) for each in lists]
    gradient = data(shape.batch, sum(width for _, width in shape.sizes()))

    def stepper(module: nn.Module, batches: list[Any], make: Function | None) -> Function:
        optimizer, turns = make and make(module.parameters(), _RATE), itertools.cycle(batches)

        def step() -> Tensor:
            result = module(*next(turns))
            result.backward(gradient)
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
            return result.detach()

        return step

    name = "SparseAdam" if rule == "adam" else "Adagrad"
    peers = {"sparse": stepper(copy.deepcopy(bags), lists, getattr(torch.optim, name))}
    if rule != "adam":
        peers["dense"] = stepper(_made_dense(copy.deepcopy(bags)), lists, _dense_adagrad(device))
        if find_spec("fbgemm_gpu") and all(width % 4 == 0 for width in shape.widths):
            peers["FBGEMM"] = stepper(_fbgemm(bags, rule == "rowwise", device), flat, None)
    ours = partial(getattr(gpuops.optim, name), **({"rowwise": True} if rule == "rowwise" else {}))
    return _case(stepper(gpuops.nn.EmbeddingBags(bags), flat, ours), peers)


def table_rows(device: str) -> dict[str, Callable[[], Case]]:
    rows: dict[str, Callable[[], Case]] = {}
    for shape in _shapes(device):
        size = f"{shape.batch}x{shape.bag}"
        rows[f"step {size} optimizer"] = partial(_whole_step, shape, "loop", device)
        rows[f"step {size} one call"] = partial(_whole_step, shape, "lists", device)
        rows[f"step {size} one call, flat"] = partial(_whole_step, shape, "flat", device)
        for rule in ("adagrad", "rowwise", "adam"):
            rows[f"tables {size} {rule}"] = partial(_tables_alone, shape, rule, device)
        variants = {
            "10x rows": replace(shape, largest=10 * shape.largest),
            "10x tables": replace(shape, tables=260, batch=shape.batch // 8, largest=50_000),
            "odd widths": replace(shape, widths=(1, 6, 50, 100)),
            "uniform ids": replace(shape, pattern="uniform"),
        }
        for name, variant in variants.items():
            rows[f"tables {size} {name}"] = partial(_tables_alone, variant, "adagrad", device)
    return rows
