"""Seeing and steering which kernels run."""

from contextlib import contextmanager

import torch

# In the order of kSm90Tiles. These take any width, and may be swapped.
SM90_TILES = ["sm90_128x256", "sm90_192x192", "sm90_64x128"]
# float32 and grouped products have this one.
SQUARE_TILE = "sm90_128x128"
# Only products with an activation have these.
PING_PONG_TILES = ["sm90_128x192_ping_pong", "sm90_128x128_ping_pong"]
# Only plain, swapped products have this one.
TALL_TILE = "sm90_256x192"
# For quantised weights.
PACKED_TILES = ["sm90_128x256", "sm90_128x64", "sm90_192x192"]
# Of the skinny product's blocks, for the most rows that each takes.
SKINNY_COLUMNS = {8: [16, 32], 16: [16, 32, 48, 64], 32: [32, 64, 96]}
SM80_TILES = ["sm80_128x256", "sm80_128x128", "sm80_64x128"]
SIMT_TILES = [16, 32, 64, 128]


def cap_features(name):
    torch.ops.gpuops._cap_features(name)


@contextmanager
def forced_plan(tile, splits=1, columns=0, swapped=False, cluster=(1, 1)):
    """A GPU multiplies on this tile where it can, whatever the tuning says. None is no tile."""
    families = (
        (1, ["skinny"]),
        (3, SIMT_TILES),
        (2, SM80_TILES),
        (2, [*SM90_TILES, SQUARE_TILE, *PING_PONG_TILES, TALL_TILE, PACKED_TILES[1]]),
    )
    places = [(kernel, tiles.index(tile)) for kernel, tiles in families if tile in tiles]
    torch.ops.gpuops._force_gemm_plan(
        [*places[0], splits, columns, swapped, *cluster] if tile else []
    )
    try:
        yield
    finally:
        torch.ops.gpuops._force_gemm_plan([])


def traced(function, *arguments, **options):
    """The function's result, and the names of the kernels that it ran on this thread."""
    torch.ops.gpuops._take_kernel_names()
    result = function(*arguments, **options)
    return result, set(torch.ops.gpuops._take_kernel_names())


def assert_ran(kernels, device, cpu=None, gpu=None):
    """A test of a path is worth nothing if the planner chose another one."""
    wanted = cpu if device == "cpu" else gpu
    assert wanted is None or wanted in kernels, f"{wanted} is not among {kernels}"


def instruction_sets(device):
    """Steps through the kernels of each instruction set. A GPU has only one pass."""
    for name in ("portable", "avx2", "best") if device == "cpu" else (None,):
        if name:
            cap_features(name)
        yield name
