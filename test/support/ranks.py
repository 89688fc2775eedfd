"""What each of two processes does in test_distributed.py. Run as: RANK FOLDER."""

import datetime
import json
import sys
import traceback
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import torch_gpuops as gpuops

from . import reference
from .kernels import traced
from .models import EveryOperator, model_inputs
from .samples import OPS, SAMPLES, SMOOTH_SAMPLES, ints, over_values
from .tensors import as_list, assert_equal, assert_near, small_integers

RANKS = 2
# Older DTensors cannot join a batch to a sharded dimension, as the gradient of a weight does.
CANNOT_FLATTEN = "Attempted to flatten multiple dimensions"


def values(*shape):
    return small_integers(shape, torch.float32).requires_grad_()


def spread(mesh, tensor, placement):
    copy = tensor.detach().contiguous().requires_grad_(tensor.is_floating_point())
    return distribute_tensor(copy, mesh, [placement], src_data_rank=None)


def whole(tensors):
    return tree_map_only(DTensor, DTensor.full_tensor, tensors)


def with_gradients(results, inputs):
    leaves = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    # Leaving out a piece makes backward fill in zeros.
    results = whole(as_list(results))
    loss = sum(result.square().sum() for result in results[len(results) > 1 :])
    found = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else []
    gradients = [
        torch.zeros(leaf.shape) if each is None else whole(each)
        for leaf, each in zip(leaves, found or [None] * len(leaves), strict=True)
    ]
    return [*results, *gradients]


def every_sharding_of_each_input(mesh, op):
    for sample in (sample for sample in SAMPLES if sample.op == op):
        flat, structure = tree_flatten(sample.arguments(fill=small_integers))
        flat = tree_map_only(
            torch.Tensor, lambda t: t.clone().requires_grad_(t.is_floating_point()), flat
        )
        expected = with_gradients(sample.reference(*tree_unflatten(flat, structure)), flat)
        tensors = {i: each for i, each in enumerate(flat) if isinstance(each, torch.Tensor)}
        choices = [(i, d) for i, each in tensors.items() for d in range(each.dim()) if each.numel()]
        if torch.__version__ < "2.11" and not all(t.numel() and t.dim() for t in expected):
            choices = []  # DTensor itself mishandles shards of empty tensors and views of scalars
        for chosen, dim in [(None, None), *choices]:
            inputs = list(flat)
            for i, tensor in tensors.items():
                inputs[i] = spread(mesh, tensor, Shard(dim) if i == chosen else Replicate())
            try:
                results = sample.ours(*tree_unflatten(inputs, structure))
                assert_equal(with_gradients(results, inputs), expected)
            except Exception as error:
                if torch.__version__ < "2.13" and CANNOT_FLATTEN in traceback.format_exc():
                    continue
                raise AssertionError(f"{sample}, input {chosen} sharded on {dim}") from error


def assert_local(mesh, op, arguments, placements, wanted):
    """The result has the wanted placement and the right values, and nothing was sent."""
    remaining = iter(placements)
    inputs = tree_map_only(torch.Tensor, lambda t: spread(mesh, t, next(remaining)), arguments)
    with CommDebugMode() as traffic:
        results = as_list(getattr(torch.ops.gpuops, op)(*inputs))
    assert traffic.get_total_counts() == 0
    assert {result.placements for result in results} == {(wanted,)}
    assert_equal(whole(results), as_list(getattr(reference, op)(*arguments)))


def activations_get_whole_sums_and_rows(mesh):
    for sample in SMOOTH_SAMPLES:
        values, bind = over_values(sample.arguments(torch.float64))
        expected = with_gradients(bind(sample.reference)(*values), values)
        for chosen, dim in ((i, d) for i, each in enumerate(values) for d in range(each.dim())):
            inputs = [
                spread(mesh, each, Shard(dim) if i == chosen else Replicate())
                for i, each in enumerate(values)
            ]
            arguments = tree_map_only(
                torch.Tensor,
                lambda t: t if isinstance(t, DTensor) else spread(mesh, t, Replicate()),
                bind(lambda *arguments: arguments)(*inputs),
            )
            with torch.no_grad():
                assert_near(whole(sample.ours(*arguments)), expected[0], 100)
            if sample.op != "matmul" or torch.__version__ >= "2.13":  # see CANNOT_FLATTEN
                assert_near(with_gradients(sample.ours(*arguments), inputs), expected, 100)


def column_and_row_parallel_matmul(mesh):
    x, weight, bias, copied = values(3, 4, 7), values(7, 5), values(5), Replicate()
    assert_local(mesh, "matmul", (x, weight, bias), [copied, Shard(1), Shard(0)], Shard(2))
    assert_local(mesh, "matmul", (x, weight, bias), [Shard(2), Shard(0), copied], Partial())
    assert_local(mesh, "matmul", (x, weight, bias), [Shard(0), copied, copied], Shard(0))
    linear = (x, weight.T, None, False, True)
    assert_local(mesh, "matmul", linear, [copied, Shard(0)], Shard(2))
    assert_local(mesh, "matmul", linear, [Shard(2), Shard(1)], Partial())


def column_and_row_parallel_groups(mesh):
    x, weight, bias, copied = values(4, 7), values(2, 7, 5), values(2, 5), Replicate()
    offsets, index = ints([2, 4]), ints([3, 0, 0, 1, 2])
    arguments, grouping = (x, weight, offsets, index, bias), [copied, copied]
    assert_local(
        mesh, "grouped_matmul", arguments, [copied, Shard(2), *grouping, Shard(1)], Shard(1)
    )
    assert_local(
        mesh, "grouped_matmul", arguments, [Shard(1), Shard(1), *grouping, copied], Partial()
    )
    outer = (x, values(5, 3), offsets, index)
    assert_local(mesh, "_grouped_outer", outer, [copied, Shard(1), *grouping], Shard(2))


def sharded_gather_and_scatter(mesh):
    table, index, copied = values(6, 5), ints([[5, 0, -1], [2, 2, 4]]), Replicate()
    assert_local(mesh, "gather", (table, index), [Shard(1), copied], Shard(2))
    assert_local(mesh, "gather", (table, index), [copied, Shard(0)], Shard(0))
    assert_local(mesh, "gather", (values(2, 6), index, 1, 1), [Shard(0), Shard(0)], Shard(0))
    rows = values(2, 3, 5)
    assert_local(mesh, "scatter_sum", (rows, index, 6), [Shard(2), copied], Shard(1))
    assert_local(mesh, "scatter_sum", (rows, index, 6), [Shard(1), Shard(1)], Partial())


def sharded_split_and_concat(mesh):
    x = values(5, 6)
    assert_local(mesh, "split", (x, [1, -1], 1), [Shard(0)], Shard(0))
    assert_local(mesh, "split_equal", (x, 3, -1), [Shard(0)], Shard(0))
    assert_local(mesh, "concat", ([x, x[:, :2]], 1), [Shard(0), Shard(0)], Shard(0))
    assert_local(mesh, "vstack", ([x, x[0]],), [Shard(1), Shard(0)], Shard(1))


def compiled_parallel_layers(mesh):
    def layers(x, up, down):
        return gpuops.matmul(gpuops.matmul(x, up).relu(), down)

    plain = [values(3, 4), values(4, 6), values(6, 4)]
    inputs = list(map(partial(spread, mesh), plain, [Replicate(), Shard(1), Shard(0)]))
    result = torch.compile(layers, backend="aot_eager", fullgraph=True)(*inputs)
    expected = (plain[0] @ plain[1]).relu() @ plain[2]
    assert_equal(with_gradients(result, inputs), with_gradients(expected, plain))


def out_is_refused(mesh):
    x, out = (spread(mesh, values(2, 2), Shard(1)).detach() for _ in range(2))
    try:
        gpuops.concat([x], out=out)
    except (NotImplementedError, RuntimeError) as error:
        assert "_concat_out" in str(error)
    else:
        raise AssertionError("out= took a DTensor")


def data_parallel_step(wrap, mesh):
    model, plain = EveryOperator(), EveryOperator(reference)
    batches = [model_inputs(5 + rank) for rank in range(RANKS)]
    wrapped = wrap(model, mesh)
    wrapped(*batches[dist.get_rank()]).sum().backward()
    (sum(plain(*batch).sum() for batch in batches) / RANKS).backward()
    assert_equal(whole([p.grad for p in model.parameters()]), [p.grad for p in plain.parameters()])


def accelerated_step(wrap, mesh):
    plain = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 6))
    model, batches = gpuops.accelerate(deepcopy(plain)), torch.randint(5, (RANKS, 3))
    wrapped = wrap(model, mesh)
    result, kernels = traced(wrapped, batches[dist.get_rank()])
    assert "gather_runs" in kernels
    result.sum().backward()
    (plain(batches).sum() / RANKS).backward()
    assert_near(whole([p.grad for p in model.parameters()]), [p.grad for p in plain.parameters()])


def nodes_behind(node, depth=2):
    earlier = (nodes_behind(each, depth - 1) for each, _ in node.next_functions if each and depth)
    return " ".join([node.name(), *earlier])


def language_model_step(wrap, mesh, switches_first):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 11}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, tie_word_embeddings=True)
    plain, batches = transformers.LlamaForCausalLM(config), torch.randint(11, (RANKS, 1, 5))
    model, switch = deepcopy(plain), partial(gpuops.accelerate, keep_logits=False)
    wrapped = wrap(switch(model), mesh) if switches_first else switch(wrap(model, mesh))
    for _ in range(2):
        model.zero_grad()
        tokens = batches[dist.get_rank()]
        output = wrapped(tokens, labels=tokens)
        assert output.logits is None and "LinearCrossEntropy" in nodes_behind(output.loss.grad_fn)
        output.loss.backward()
    plain(batches[:, 0], labels=batches[:, 0]).loss.backward()
    assert_near(whole([p.grad for p in model.parameters()]), [p.grad for p in plain.parameters()])


def sparse_tables_under_ddp(_):
    plain = [torch.nn.EmbeddingBag(5, width, mode="sum", sparse=True) for width in (2, 3)]
    model, batches = gpuops.nn.EmbeddingBags(deepcopy(plain)), torch.randint(5, (RANKS, 2, 3, 2))
    wrapped = DistributedDataParallel(model)
    result, kernels = traced(wrapped, list(batches[dist.get_rank()]))
    assert "table_bags" in kernels
    result.sum().backward()
    gpuops.optim.Adagrad(model.parameters(), eps=1).step()
    for f, bag in enumerate(plain):
        (bag(batches[:, f].flatten(0, 1)).sum() / RANKS).backward()
        torch.optim.Adagrad(bag.parameters(), eps=1).step()
    assert_near(list(model.parameters()), [bag.weight for bag in plain])


WRAPPERS = {
    "ddp": lambda model, _: DistributedDataParallel(model),
    "fsdp2": lambda model, mesh: fully_shard(model, mesh=mesh),
}
CHECKS = {
    **{f"every_sharding-{op}": partial(every_sharding_of_each_input, op=op) for op in OPS},
    **{
        check.__name__: check
        for check in (
            column_and_row_parallel_matmul,
            column_and_row_parallel_groups,
            sharded_gather_and_scatter,
            sharded_split_and_concat,
            compiled_parallel_layers,
            out_is_refused,
            sparse_tables_under_ddp,
        )
    },
    "activations": activations_get_whole_sums_and_rows,
    **{name: partial(data_parallel_step, wrap) for name, wrap in WRAPPERS.items()},
    **{f"accelerated-{name}": partial(accelerated_step, wrap) for name, wrap in WRAPPERS.items()},
}
if find_spec("transformers"):
    CHECKS |= {
        f"language_model-{name}-{order}": partial(
            language_model_step, wrap, switches_first=order == "after"
        )
        for name, wrap in WRAPPERS.items()
        for order in ("after", "before")
    }


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    mesh = init_device_mesh("cpu", (RANKS,))
    outcomes = {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(mesh)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
