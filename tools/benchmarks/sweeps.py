"""Random shapes of every class, to find cliffs between the named rows."""

import math
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .case import Case, Data
from .copy_cases import batched_gather, concat, gather, scatter_sum, split, vstack
from .expert_cases import experts
from .graph_cases import aggregate, bags
from .product_cases import matmul

Entry = tuple[str, Callable[[], Case]]
_SHORT_NAMES = {
    torch.uint8: "u8",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


class Sweep(random.Random):
    device = "cpu"

    def spread(self, least: float, most: float) -> int:
        """Uniform in the logarithm."""
        return round(least * (most / least) ** self.random())

    def side(self, least: float, most: float) -> int:
        """Half of all lengths are round ones."""
        length = self.spread(least, most)
        unit = self.choice([1, 1, 8, 64])
        return length // unit * unit or length

    def copy(self) -> Entry:
        kind = self.choice([self.pieces] * 4 + [self.rows] + [self.gather] * 3 + [self.scatter] * 2)
        data = Data(self.device, self.choice(list(_SHORT_NAMES)[kind == self.scatter :]))
        most_bytes = 200e6 if self.device == "cuda" else 30e6
        name, make = kind(data, self.spread(20e3, most_bytes) // data.dtype.itemsize)
        return f"{name} {_SHORT_NAMES[data.dtype]}", make

    def layer(self) -> Entry:
        """PyTorch's grouped product takes only bfloat16 on a GPU, and sides that are aligned."""
        on_gpu = self.device == "cuda"
        while True:
            tokens, e = self.spread(1, 32768), self.choice([4, 8, 16, 32, 64, 128, 160, 256])
            h, i = (self.spread(2, most) * 64 + self.choice([0, 0, 0, 8, 32]) for most in (112, 64))
            k = self.choice([each for each in (1, 2, 4, 6, 8) if each < e])
            if max(e * h * i, tokens * k * max(h, i)) < (5e8 if on_gpu else 4e6):
                data = Data(self.device, torch.bfloat16 if on_gpu else torch.float32)
                sizes = tokens, h, i, e, k
                return f"moe {' '.join(map(str, sizes))}", partial(experts, data, *sizes)

    def graph(self) -> Entry:
        """PyTorch's sparse product takes half types only on a GPU."""
        on_gpu = self.device == "cuda"
        halves = [torch.float16, torch.bfloat16] * on_gpu
        data = Data(self.device, self.choice([torch.float32] * 2 + halves))
        width, degree = self.side(1, 1024), self.spread(1, 500)
        entries = self.spread(2e4, min(2e7, 8e8 / width) if on_gpu else min(2e6, 4e7 / width))
        degree = min(
            degree, math.isqrt(entries)
        )  # cuSPARSE takes no more edges than pairs of nodes
        groups, skew = math.ceil(entries / degree), self.choice([0, 0.67, 1.05])
        name = f"{groups} x {degree} of [{width}] skew {skew} {_SHORT_NAMES[data.dtype]}"
        if self.random() < 0.35:
            rows = self.spread(entries / 20, entries)
            return f"bags {name} from {rows}", partial(
                bags, data, rows, width, groups, 2 * degree - 1, skew
            )
        reduce = self.choice(["sum", "weighted", "mean", "max"])
        return f"graph {name} {reduce}", partial(
            aggregate, data, groups, entries, width, reduce, skew
        )

    def pieces(self, data: Data, values: int) -> Entry:
        count = self.choice([2, 3, 4, self.spread(5, 600)])
        widest = self.side(1, min(8192, max(values // count, 1)))
        widths = [widest if self.random() < 0.3 else self.randint(1, widest) for _ in range(count)]
        widths = self.choice([widths, [widest] * count])
        rows = max(values // sum(widths), 1)
        layout = self.choice(
            ["dense"] * 4 + ["offset", "padded", "stepped", "transposed", "broadcast"]
        )
        dim = self.choice([1, 1, 0])

        def piece(width: int) -> Tensor:
            shape = (rows, width) if dim == 1 else (width, rows)
            return {
                "dense": lambda: data(*shape),
                "offset": lambda: data(*shape, offset=1),
                "padded": lambda: data(shape[0], shape[1] + 24)[:, :-24],
                "stepped": lambda: data(shape[0], 2 * shape[1])[:, ::2],
                "transposed": lambda: data(*shape[::-1]).T,
                "broadcast": lambda: data(1, shape[1]).expand(shape),
            }[layout]()

        name = f"{count} x {min(widths)}..{max(widths)} by {rows} dim {dim} {layout}"
        if self.random() < 0.5:
            return f"split {name}", lambda: split(lambda: piece(sum(widths)), widths, dim)
        return f"concat {name}", lambda: concat(lambda: [piece(width) for width in widths], dim)

    def rows(self, data: Data, values: int) -> Entry:
        count, step = self.spread(2, 2000), self.choice([1, 1, 2])
        width = max(values // count, 1)
        return f"vstack {count} x {width} step {step}", lambda: vstack(
            lambda: [data(width * step)[::step] for _ in range(count)]
        )

    def gather(self, data: Data, values: int) -> Entry:
        kind = self.choice(["rows", "rows", "middle", "last", "batched"])
        width = 1 if kind == "last" else self.side(1, min(4096, values))
        outer = 1 if kind == "rows" else self.spread(2, max((values // width) ** 0.6, 2))
        count = max(values // width // outer, 1)
        length = max(min(self.spread(count / 4, count * 16), 10**8 // width // outer), 2)
        name = f"gather {kind} {count} of [{outer}, {length}, {width}]"
        if kind == "batched":
            return name, partial(batched_gather, data, outer, length, width, count)
        shape = {"rows": (length, width), "middle": (outer, length, width), "last": (outer, length)}
        offset = self.choice([0, 0, 0, 1])
        return f"{name} +{offset}", partial(
            gather, data, shape[kind], count, int(kind != "rows"), offset
        )

    def scatter(self, data: Data, values: int) -> Entry:
        width = self.side(1, min(4096, values))
        count = min(max(values // width, 1), 4_000_000)
        size, pattern = self.spread(4, 2 * count + 4), self.choice(["uniform", "skewed", "hot"])
        return f"scatter [{count}, {width}] into {size} {pattern}", partial(
            scatter_sum, data, count, width, size, pattern
        )

    def product(self) -> Entry:
        dtype = self.choice([torch.bfloat16, torch.float32] * 2 + [torch.float16, torch.float64])
        longest, most = (16384, 2e11) if self.device == "cuda" else (4096, 1e9)
        # PyTorch's float16 is too slow on a CPU for more.
        most /= 30 if (self.device, dtype) == ("cpu", torch.float16) else 1
        unit = self.choice([1, 8, 64, 64])
        while True:
            m, n, k = (self.spread(least, longest) for least in (1, 16, 16))
            m, n, k = (side // unit * unit or side for side in (m, n, k))
            count = self.choice([1, 1, 1, self.spread(2, 128)])
            if count * m * n * k <= most and count * (m * k + k * n + m * n) <= most / 600 + 2e7:
                break
        layout, bias = self.choice(["nn", "nt", "nt", "tn", "tt"]), self.random() < 0.3
        offset = int(self.random() < 0.1)
        name = f"matmul {count} x {m} {n} {k} {layout}{' bias' * bias}{' +1' * offset}"
        return f"{name} {_SHORT_NAMES[dtype]}", partial(
            matmul, Data(self.device, dtype), m, n, k, layout, bias, (count,) * (count > 1), offset
        )
