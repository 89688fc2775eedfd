"""Which kernels each kind of random call must reach, and the plans that steer it to them."""

from .kernels import PING_PONG_TILES, SIMT_TILES, SM90_TILES, SQUARE_TILE, TALL_TILE

# A kind of call: its share of the cases, and the kernels that it must reach on a CPU and on a GPU.
KINDS = {
    ("pieces", "small"): (10, "copy_runs", "copy_runs"),
    ("pieces", "narrow"): (2, "copy_interleave copy_planes", "copy_interleave"),
    ("pieces", "square"): (2, "copy_transposed", "copy_transposed"),
    ("gather", "small"): (6, "gather_runs gather_columns", "gather_words check_indices"),
    ("gather", "rows"): (2, "gather_runs", "gather_slots"),
    ("gather", "lines"): (2, "gather_columns", "gather_staged"),
    ("scatter_sum", "small"): (6, "scatter_in_place", "scatter_filter"),
    ("scatter_sum", "rows"): (2, "scatter_by_row", "scatter_filter"),
    ("scatter_sum", "many"): (
        2,
        "scatter_in_place",
        "scatter_combine scatter_sorted scatter_fixed_point",
    ),
    ("matmul", "small"): (6, "matmul_portable matmul_skinny", "matmul_simt"),
    ("matmul", "thin"): (3, "matmul_skinny", "split_k"),
    ("matmul", "tiles"): (2, "matmul_portable", "matmul_simt"),
    ("grouped", "small"): (4, "grouped_rows grouped_outer", "grouped_simt"),
    ("grouped", "long"): (2, "grouped_outer", "group_partials"),
    ("activated", "small"): (3, "activation activation_gradient", "activation activation_gradient"),
    ("sort_index", "any"): (2, "sort_counting sort_buckets", "sort_counting sort_radix"),
    ("segments", "small"): (6, "entry_dots entry_groups entry_rows", "entry_dots segment_softmax"),
    ("segments", "long"): (
        2,
        "segment_reduce segment_join",
        "segment_reduce segment_join entry_groups",
    ),
    ("tables", "any"): (3, "table_bags table_dots table_sums", "table_bags table_dots table_sums"),
    ("losses", "any"): (3, "cross_entropy", "cross_entropy"),
    ("quantized", "any"): (6, "dequantize packed_dots packed_slabs", "dequantize"),
    ("moe", "small"): (4, "combine activation_gradient", "combine activation_gradient"),
}
SM80_KINDS = {
    ("matmul", "thin"): "sm80_64x128",
    ("matmul", "large"): "sm80_128x256 sm80_128x128 split_k",
    ("grouped", "large"): "sm80_grouped_rows sm80_grouped_outer",
    ("activated", "large"): "sm80_activation",
    ("moe", "large"): "sm80_activation sm80_activation_gradient",
    ("quantized", "any"): "sm80_packed",
}
SM90_KINDS = {
    ("gather", "long_lines"): "gather_pipelined",
    ("matmul", "thin"): "sm90_gemv sm90_64x128",
    ("matmul", "large"): "sm90_128x128 sm90_192x192 clustered split_k split_bf16x3",
    ("matmul", "wide"): "sm90_128x256 sm90_64x128",
    ("matmul", "tokens"): "swapped swapped_split_k sm90_192x192 sm90_256x192",
    ("grouped", "large"): "sm90_grouped_rows sm90_grouped_outer sm90_128x256 split_bf16x3",
    ("activated", "large"): "sm90_activation swapped " + " ".join(PING_PONG_TILES),
    ("moe", "large"): "sm90_activation sm90_activation_gradient",
    ("moe", "decoding"): "sm80_decode",
    ("quantized", "tiles"): "sm90_packed stream_k sm90_128x256 sm90_128x64",
    ("losses", "tiles"): "sm90_head",
}


def plan(random, maker):
    """The arguments of forced_plan: the planner's own choice, or any other."""
    # Few calls can use a ping-pong tile, and only those with an activation.
    ping_pong = PING_PONG_TILES * (12 if maker == "activated" else 1)
    tile = random.choice(
        [None] * 10 + SIMT_TILES + 3 * SM90_TILES + [SQUARE_TILE] + 2 * [TALL_TILE] + ping_pong
    )
    columns, cluster = 8 * random.randrange(33), random.choices([1, 1, 2, 4], k=2)
    return (
        tile,
        random.choice([1, 1, 3]),
        columns,
        random.random() < 0.5 or tile == TALL_TILE,
        cluster,
    )
