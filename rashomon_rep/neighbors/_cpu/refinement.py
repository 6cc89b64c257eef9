"""The search in two stages, for pools whose variance is concentrated in a few principal axes.

Short codes on those axes exclude most pairs. The fine codes, which keep all axes, give a tight
bound for each remaining pair while its rows are in cache. The first stage excludes little until a
query's threshold is high, so the threshold starts at an estimate from a sample of the pool.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from rashomon_rep._utils import Float32Array, Int32Array, Int64Array, compile_kernel
from rashomon_rep.neighbors._cpu import products, simd
from rashomon_rep.neighbors._cpu.quantization import (
    BIAS,
    ERROR,
    SCALE,
    Codes,
    Panels,
    TileExtent,
    count_prefetch_bytes,
    write_tile_bounds,
)
from rashomon_rep.neighbors._cpu.selection import Candidates, append_candidate, truncate_mask
from rashomon_rep.neighbors._cpu.simd import GROUP_ROWS, MASK_BITS, PANEL_ROWS

_SAMPLE_STRIDE = 48
# The probability that a query's estimated threshold is too high, so that it is searched again.
_RETRY_PROBABILITY = 0.01
# The fine codes of so many pool rows stay in the L2 cache.
_TILE_COLUMNS = 256
# With fewer queries, most fine codes are not needed, so only those of listed pairs are prefetched.
_MIN_ROWS_FOR_TILE_PREFETCH = 64
_PREFETCH_PAIRS = 4
_UNROLLED_BITS = 4


class PoolSample(NamedTuple):
    indices: Int32Array  # (sampled row,): whole panels of pool indices, in random order
    panels: Panels


class Scratch(NamedTuple):
    """The buffers of one tile. The last three list the pairs that pass the first stage."""

    masks: Int64Array  # (row, column // MASK_BITS)
    infinities: Float32Array  # (column,): the columns' thresholds, unless the search is symmetric
    rows: Int32Array
    columns: Int32Array
    bounds: Float32Array


def allocate_scratch(n_rows: int) -> Scratch:
    # Longer lists of pairs hide more of the memory latency.
    width = _TILE_COLUMNS * min(16, max(1, _MIN_ROWS_FOR_TILE_PREFETCH // n_rows))
    masks = np.empty((n_rows + -n_rows % GROUP_ROWS, width // MASK_BITS), np.int64)
    rows, columns, bounds = np.empty((3, n_rows * width + _UNROLLED_BITS), np.int32)
    infinities = np.full(width, np.inf, np.float32)
    return Scratch(masks, infinities, rows, columns, bounds.view(np.float32))


def sample_pool(panels: Panels, n_rows: int) -> PoolSample | None:
    """Draw one of every _SAMPLE_STRIDE consecutive rows, so that the pool's order is irrelevant."""
    rng = np.random.default_rng(0)
    size = n_rows // (_SAMPLE_STRIDE * MASK_BITS) * MASK_BITS
    strata = rng.permutation(n_rows // _SAMPLE_STRIDE)[:size]
    indices = (_SAMPLE_STRIDE * strata + rng.integers(_SAMPLE_STRIDE, size=size)).astype(np.int32)
    panel, lane = np.divmod(indices.reshape(-1, PANEL_ROWS), PANEL_ROWS)
    sampled = Panels._make(part[panel, :, lane].mT.copy() for part in panels)
    return PoolSample(indices, sampled) if size else None


def estimate_thresholds(
    queries: Codes, fine: tuple[Codes, Codes], sample: PoolSample, k: int
) -> Float32Array:
    """Return for each query a similarity that k pool rows very probably exceed."""
    n_rows, n_sampled = len(fine[0].codes), len(sample.indices)
    tile = np.empty((n_rows + -n_rows % GROUP_ROWS, n_sampled), np.float32)
    write_tile_bounds(queries, sample.panels, (0, n_rows, 0, n_sampled), tile)
    rank = _compute_sample_rank(k)
    # The largest bounds of many groups include most of the nearest sampled rows.
    group_size = max(1, n_sampled // (3 * rank))
    n_groups = n_sampled // group_size
    groups = tile[:n_rows, : n_groups * group_size].reshape(n_rows, n_groups, group_size)
    columns = sample.indices[groups.argmax(axis=2) + group_size * np.arange(n_groups)]
    rows = np.arange(n_rows, dtype=np.int32).repeat(n_groups)
    bounds = np.empty(columns.shape, np.float32)
    write_pair_bounds(*fine, rows, columns.ravel(), bounds.ravel(), True)
    bounds -= fine[0].terms[:, ERROR, None] * fine[1].terms[columns, ERROR]
    return np.sort(bounds)[:, -min(rank, n_groups)]


def _compute_sample_rank(k: int) -> int:
    """Return a rank in the sample that is very probably not among the pool's first k."""
    tail_probabilities = bdtrc(np.arange(k + 1), k, 1 / _SAMPLE_STRIDE)
    return 1 + int(np.argmax(tail_probabilities <= _RETRY_PROBABILITY))


@compile_kernel()
def scan_strip(
    operands: tuple[Codes, Panels],
    fine: tuple[Codes, Codes],
    scratch: Scratch,
    extent: TileExtent,
    by_row: Candidates,
    by_column: Candidates,
    is_symmetric: bool,
) -> None:
    """As ``selection.scan_strip``. ``fine`` holds the fine codes of all queries and pool rows."""
    first_row, n_rows, first_column, n_columns = extent
    has_few_rows = n_rows < _MIN_ROWS_FOR_TILE_PREFETCH
    max_width = len(scratch.infinities)
    row_thresholds = by_row.thresholds[first_row - by_row.first_row :]
    for column in range(first_column, first_column + n_columns, max_width):
        tile = first_row, n_rows, column, min(max_width, first_column + n_columns - column)
        thresholds = scratch.infinities
        if is_symmetric:
            thresholds = by_column.thresholds[column - by_column.first_row :]
        _write_masks(*operands, fine[1], tile, row_thresholds, thresholds, scratch.masks)
        bounds = scratch.bounds[: _list_pairs(tile, scratch)]
        write_pair_bounds(*fine, scratch.rows, scratch.columns, bounds, has_few_rows)
        _add_pairs(by_row, scratch.rows, scratch.columns, bounds)
        if is_symmetric:
            _add_pairs(by_column, scratch.columns, scratch.rows, bounds)


@compile_kernel()
def write_pair_bounds(
    queries: Codes,
    pool: Codes,
    rows: Int32Array,
    columns: Int32Array,
    bounds: Float32Array,
    prefetch: bool,
) -> None:
    """Write the upper bound from the fine codes of each query ``rows[i]`` and ``columns[i]``."""
    row_bytes = pool.codes.strides[0]
    for i in range(len(bounds)):
        if prefetch and i + _PREFETCH_PAIRS < len(bounds):
            upcoming = columns[i + _PREFETCH_PAIRS]
            simd.prefetch_bytes(pool.codes, upcoming * row_bytes, row_bytes)
            simd.prefetch_bytes(pool.terms, upcoming * pool.terms.strides[0], 1)
        row, column = np.uint32(rows[i]), np.uint32(columns[i])
        left, right = queries.terms[row], pool.terms[column]
        product = np.float32(products.multiply_codes(queries.codes[row], pool.codes[column]))
        addend = left[BIAS] + right[BIAS] + left[ERROR] * right[ERROR]
        bounds[i] = product * (left[SCALE] * right[SCALE]) + addend


@compile_kernel()
def _write_masks(
    queries: Codes,
    pool: Panels,
    fine_pool: Codes,
    extent: TileExtent,
    row_thresholds: Float32Array,
    column_thresholds: Float32Array,
    masks: Int64Array,
) -> None:
    """Set the bit of each pair whose bound exceeds a threshold, and prefetch the fine codes."""
    _, n_rows, first_column, n_columns = extent
    panel_bytes, row_bytes = pool.words.strides[0], fine_pool.codes.strides[0]
    panel_part = count_prefetch_bytes(panel_bytes, n_rows)
    fine_part = count_prefetch_bytes(PANEL_ROWS * row_bytes, n_rows)
    fine_part *= n_rows >= _MIN_ROWS_FOR_TILE_PREFETCH
    for column in range(0, n_columns, PANEL_ROWS):
        panel = (first_column + column) // PANEL_ROWS
        panel_offset, fine_offset = (panel + 1) * panel_bytes, (first_column + column) * row_bytes
        for row in range(0, n_rows, GROUP_ROWS):
            panel_offset = simd.prefetch_bytes(pool.words, panel_offset, panel_part)
            fine_offset = simd.prefetch_bytes(fine_pool.codes, fine_offset, fine_part)
            products.write_panel_masks(
                (queries, row, pool, panel), masks, row, column, (row_thresholds, column_thresholds)
            )


@compile_kernel()
def _list_pairs(extent: TileExtent, scratch: Scratch) -> int:
    """Write the query and the pool index of each set bit, and return their count."""
    first_row, n_rows, first_column, n_columns = extent
    count = 0
    for row in range(n_rows):
        for word in range(-(-n_columns // MASK_BITS)):
            mask = truncate_mask(scratch.masks[row, word], n_columns - word * MASK_BITS)
            start, count = count, count + simd.count_set_bits(mask)
            # Writing past the last bit avoids a mispredicted branch for most masks.
            while True:
                for i in range(_UNROLLED_BITS):
                    bit = simd.count_trailing_zeros(mask)
                    scratch.rows[np.uint64(start + i)] = first_row + row
                    scratch.columns[np.uint64(start + i)] = first_column + word * MASK_BITS + bit
                    mask &= mask - 1
                start += _UNROLLED_BITS
                if not mask:
                    break
    return count


@compile_kernel()
def _add_pairs(
    top: Candidates, queries: Int32Array, indices: Int32Array, bounds: Float32Array
) -> None:
    for i in range(len(bounds)):
        slot = queries[i] - top.first_row
        if bounds[i] > top.thresholds[np.uint64(slot)]:
            append_candidate(top, slot, indices[i], bounds[i])
