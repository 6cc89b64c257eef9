"""Triton kernels. Each has a torch equivalent, for devices on which Triton cannot run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

QUERY_TILE_ROWS = 128
PAIRS_PER_PROGRAM = 8
PAIR_TILE_WIDTH = 256
LAUNCH_OPTIONS = frozendict(num_warps=4, num_stages=3, enable_fp_fusion=True)


def find_group_maxima(
    query_codes: Tensor,
    pool_codes: Tensor,
    biases: Tensor,
    tile_shape: tuple[int, int],
    group_size: int,
) -> tuple[Tensor, Tensor]:
    """As ``HalfFilter._find_group_maxima``, with the products never leaving the registers."""
    query_count, width = query_codes.shape
    shape = (query_count, len(pool_codes) // group_size)
    largest, second = (query_codes.new_empty(shape, dtype=torch.int32) for _ in range(2))
    program_count = triton.cdiv(query_count, QUERY_TILE_ROWS) * (len(pool_codes) // tile_shape[0])
    arrays = query_codes, pool_codes, biases, largest, second
    sizes = *shape, width, group_size, QUERY_TILE_ROWS, *tile_shape
    with torch.cuda.device_of(pool_codes):
        group_maxima_kernel[(program_count,)](*arrays, *sizes, **LAUNCH_OPTIONS)
    return largest, second


def compute_pair_cosines(
    queries: Tensor, query_indices: Tensor, pool: Tensor, pool_indices: Tensor
) -> Tensor:
    """As ``keys.compute_pair_cosines``, reading each row once."""
    pair_count = len(query_indices)
    cosines = queries.new_empty(pair_count, dtype=torch.float64)
    arrays = (one.contiguous() for one in (queries, query_indices, pool, pool_indices, cosines))
    sizes = pair_count, pool.shape[1], PAIRS_PER_PROGRAM, PAIR_TILE_WIDTH
    program_count = triton.cdiv(pair_count, PAIRS_PER_PROGRAM)
    with torch.cuda.device_of(pool):
        pair_cosines_kernel[(program_count,)](*arrays, *sizes, **LAUNCH_OPTIONS)
    return cosines


# Without do_not_specialize, counts of 1 or multiples of 16 would each compile another version.
@triton.jit(do_not_specialize=["query_count", "group_count"])
def group_maxima_kernel(
    query_codes: tl.tensor,  # float16 (query_count, width)
    pool_codes: tl.tensor,  # float16 (group_count * group_size, width)
    biases: tl.tensor,  # float32 (group_count * group_size,)
    largest: tl.tensor,  # int32 (query_count, group_count)
    second: tl.tensor,  # int32 (query_count, group_count)
    query_count: tl.tensor,
    group_count: tl.tensor,
    width: tl.tensor,
    group_size: tl.constexpr,
    query_rows: tl.constexpr,
    pool_rows: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    groups_per_tile: tl.constexpr = pool_rows // group_size
    # Consecutive programs share a pool tile, so the pool is read from memory once.
    query_tile_count = tl.cdiv(query_count, query_rows)
    rows = tl.program_id(0) % query_tile_count * query_rows + tl.arange(0, query_rows)[:, None]
    pool_tile = (tl.program_id(0) // query_tile_count).to(tl.int64)
    columns = tl.arange(0, pool_rows)

    # The last tile wraps around to the first queries, so that loads need no mask.
    query_tile = query_codes + rows % query_count * width + tl.arange(0, tile_width)[None, :]
    pool_offsets = columns[None, :] * width + tl.arange(0, tile_width)[:, None]
    pool_start = pool_codes + pool_tile * pool_rows * width
    products = tl.zeros((query_rows, pool_rows), tl.float32)
    for start in range(0, width, tile_width):
        products = tl.dot(
            tl.load(query_tile + start), tl.load(pool_start + pool_offsets + start), products
        )

    estimates = products + tl.load(biases + pool_tile * pool_rows + columns)[None, :]
    keys = estimates.to(tl.int32, bitcast=True) & -group_size | columns[None, :] // groups_per_tile
    keys = tl.reshape(keys, (query_rows, group_size, groups_per_tile))
    tile_largest = tl.max(keys, 1)
    # Read as unsigned, the largest key's gap of 0 is the smallest, and the next key's the largest.
    gaps = (keys - tile_largest[:, None, :]).to(tl.uint32)
    tile_second = tile_largest + tl.max(gaps, 1).to(tl.int32)

    groups = pool_tile * groups_per_tile + tl.arange(0, groups_per_tile)[None, :]
    offsets = rows.to(tl.int64) * group_count + groups
    tl.store(largest + offsets, tile_largest, rows < query_count)
    tl.store(second + offsets, tile_second, rows < query_count)


@triton.jit(do_not_specialize=["pair_count"])
def pair_cosines_kernel(
    queries: tl.tensor,  # float32 (query_count, width)
    query_indices: tl.tensor,  # int64 (pair_count,)
    pool: tl.tensor,  # float32 (pool_count, width)
    pool_indices: tl.tensor,  # int64 (pair_count,)
    cosines: tl.tensor,  # float64 (pair_count,)
    pair_count: tl.tensor,
    width: tl.tensor,
    pairs_per_program: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * pairs_per_program + tl.arange(0, pairs_per_program)
    is_pair = pairs < pair_count
    query_rows = queries + tl.load(query_indices + pairs, is_pair, 0)[:, None] * width
    pool_rows = pool + tl.load(pool_indices + pairs, is_pair, 0)[:, None] * width
    products = tl.zeros((pairs_per_program, tile_width), tl.float64)
    query_squares = tl.zeros_like(products)
    pool_squares = tl.zeros_like(products)
    for start in range(0, width, tile_width):
        columns = start + tl.arange(0, tile_width)[None, :]
        query_values = tl.load(query_rows + columns, columns < width, 0).to(tl.float64)
        pool_values = tl.load(pool_rows + columns, columns < width, 0).to(tl.float64)
        products += query_values * pool_values
        query_squares += query_values * query_values
        pool_squares += pool_values * pool_values
    lengths = tl.sqrt(tl.sum(query_squares, 1) * tl.sum(pool_squares, 1))
    tl.store(cosines + pairs, tl.sum(products, 1) / lengths, is_pair)
