"""The lists of cases that the command line can ask for."""

from .growth import growth_rows
from .lengths import length_rows
from .loss import loss_rows
from .models import model_rows
from .quantized import quantized_rows
from .recommender import table_rows
from .rows import cpu_rows, gpu_rows
from .steps import step_rows
from .sweeps import Entry, Sweep
from .unmodified import unmodified_rows

NAMES = [
    "rows",
    "copy-sweep",
    "matmul-sweep",
    "lengths",
    "moe-sweep",
    "graph-sweep",
    "growth",
    "models",
    "unmodified",
    "steps",
    "tables",
    "loss",
    "quantized",
]


def cases(suite: str, device: str, seed: int, count: int) -> list[Entry]:
    if suite == "rows":
        return list((cpu_rows if device == "cpu" else gpu_rows)(device).items())
    if suite == "growth":
        return list(growth_rows(device).items())
    if suite == "models":
        return list(model_rows(device).items())
    if suite == "unmodified":
        return list(unmodified_rows(device).items())
    if suite == "steps":
        return list(step_rows(device).items())
    if suite == "tables":
        return list(table_rows(device).items())
    if suite == "loss":
        return list(loss_rows(device).items())
    if suite == "quantized":
        return list(quantized_rows(device).items())
    if suite == "lengths":
        return length_rows(device, seed, count)
    sweep = Sweep(seed)
    sweep.device = device
    draw = {
        "copy-sweep": sweep.copy,
        "matmul-sweep": sweep.product,
        "moe-sweep": sweep.layer,
        "graph-sweep": sweep.graph,
    }
    return [draw[suite]() for _ in range(count)]
