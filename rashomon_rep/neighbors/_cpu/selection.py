"""Compiled top-k selection from tiles of similarities, or of upper bounds on them.

Each query has a threshold and a buffer of the candidates that exceeded it. When the buffer fills,
the threshold rises to the k-th largest value, and the candidates that cannot reach it are pruned.
For quantized estimates that threshold is a heuristic. The result is verified if k rescored
candidates reach it, since every pruned row had an upper bound below it.

A query's ``slot`` is its row in the buffers. Private kernels are inlined, since a call would copy
the hundred words of ``Candidates``.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import (
    REORDER_SUMS,
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    compile_kernel,
    widen_float,
)
from rashomon_rep.neighbors._cpu import simd
from rashomon_rep.neighbors._cpu.quantization import Codes, Panels, TileExtent, write_tile_bounds
from rashomon_rep.neighbors._cpu.simd import MASK_BITS, SORT_LANES
from rashomon_rep.neighbors.base import SearchResult

type StoredRows = NDArray[np.floating | np.uint16]  # uint16 holds float16.

# The columns of Candidates.state. The first EXACT of the COUNT values in a buffer are rescored. It
# is compacted when COUNT reaches LIMIT, and the query is abandoned after BUDGET rescorings.
COUNT, EXACT, LIMIT, BUDGET = range(4)
# Higher similarities are always rescored, so that self-matches have exact distances.
_MAX_ESTIMATE = 0.999
NO_INDEX = 2**31 - 1


class RescoringData(NamedTuple):
    """Queries or pool. With float32 tiles, every array is empty."""

    errors: Float32Array  # (row,): the ERROR term of the codes
    rows: StoredRows  # (stored row, width)
    # Unless they are empty, unit row i is ``rows[positions[i]] * scales[i]``.
    positions: IndexArray
    scales: Float64Array


class Candidates(NamedTuple):
    """The search state of consecutive queries, from ``first_row`` on."""

    first_row: int
    k: int
    queries: RescoringData
    pool: RescoringData
    margins: Float32Array  # (slot,): how far the threshold stays below the k-th estimate
    thresholds: Float32Array  # (slot + MASK_BITS,)
    state: Int32Array  # (slot, 4)
    values: Float32Array  # (slot + 1, capacity + MASK_BITS)
    indices: Int32Array  # Of the same shape.


@compile_kernel()
def scan_tile_rows(tile: Float32Array, extent: TileExtent, top: Candidates) -> None:
    """Add each row of a 2-D tile to its query's buffer. The tile needs MASK_BITS of padding."""
    first_row, n_rows, first_index, n_columns = extent
    masks, starts = simd.allocate_stack_array(), simd.allocate_stack_array()
    for query in range(first_row, first_row + n_rows):
        slot = query - top.first_row
        row = tile[query - first_row]
        if top.thresholds[slot] == -np.inf and top.state[slot, COUNT] == 0:
            _initialize_threshold(row[:n_columns], first_index, top, slot)
        values, indices = top.values[slot], top.indices[slot]
        start = 0
        while start < n_columns:
            # Neither loop branches on the values, since such branches would be mispredicted.
            threshold = top.thresholds[slot]
            count, limit = top.state[slot, COUNT], top.state[slot, LIMIT]
            total = np.int64(count)
            n_masks = current = 0
            stop = min(n_columns, start + MASK_BITS * MASK_BITS)
            while start < stop and total < limit:
                mask = _compute_mask(row[start:], threshold, n_columns - start)
                masks[n_masks], starts[n_masks] = mask, start
                n_masks += mask != 0
                total += simd.count_set_bits(mask)
                start += MASK_BITS
            for i in range(np.uint64(count), np.uint64(total)):
                mask = masks[current]
                column = starts[current] + simd.count_trailing_zeros(mask)
                masks[current] = mask = mask & (mask - 1)
                current += mask == 0
                values[i] = row[np.uint64(column)] - _get_error(top, slot, first_index + column)
                indices[i] = first_index + column
            top.state[slot, COUNT] = total
            if total >= limit:
                _compact_buffer(top, slot)


@compile_kernel()
def scan_tile_columns(tile: Float32Array, extent: TileExtent, top: Candidates) -> None:
    """Add each column of a 2-D tile to its query's buffer, in a symmetric search."""
    first_index, n_rows, first_column, n_columns = extent
    first_slot = first_column - top.first_row
    for index in range(first_index, first_index + n_rows):
        row = tile[index - first_index]
        for start in range(0, n_columns, MASK_BITS):
            thresholds = top.thresholds[first_slot + start :]
            mask = _compute_mask(row[start:], thresholds, n_columns - start)
            while mask:
                column = start + simd.count_trailing_zeros(mask)
                mask &= mask - 1
                append_candidate(top, first_slot + column, index, row[column])


@compile_kernel(inline="always")
def append_candidate(top: Candidates, slot: int, index: int, bound: np.float32) -> None:
    count = top.state[slot, COUNT]
    top.values[slot, count] = bound - _get_error(top, slot, index)
    top.indices[slot, count] = index
    top.state[slot, COUNT] = count + 1
    if count + 1 >= top.state[slot, LIMIT]:
        _compact_buffer(top, slot)


@compile_kernel()
def scan_strip(
    operands: tuple[Codes, Panels],
    tile: Float32Array,
    extent: TileExtent,
    by_row: Candidates,
    by_column: Candidates,
    is_symmetric: bool,
) -> None:
    """Compute and scan the bounds of ``extent``, through a 2-D ``tile`` that stays in cache."""
    first_row, n_rows, first_column, n_columns = extent
    max_width = tile.shape[1] // MASK_BITS * MASK_BITS
    for column in range(first_column, first_column + n_columns, max_width):
        width = min(max_width, first_column + n_columns - column)
        for row in range(0, n_rows, len(tile)):
            height = min(len(tile), n_rows - row)
            write_tile_bounds(*operands, (row, height, column, width), tile)
            scan_tile_rows(tile, (first_row + row, height, column, width), by_row)
            if is_symmetric:
                scan_tile_columns(tile, (first_row + row, height, column, width), by_column)


@compile_kernel()
def prune_candidates(top: Candidates, slots: IndexArray, min_indices: Int32Array) -> None:
    """Prune these slots, and write the lowest remaining pool index to ``min_indices[slot]``."""
    for slot in slots:
        _raise_threshold(top, slot)
        min_indices[slot] = NO_INDEX
        for i in range(top.state[slot, COUNT]):
            min_indices[slot] = min(min_indices[slot], top.indices[slot, i])


@compile_kernel()
def write_results(
    top: Candidates,
    slots: IndexArray,
    ranks: tuple[int, int],
    out: SearchResult,
    is_verified: BoolArray,
) -> None:
    """Write these slots' k best to the (query, k) arrays, or clear ``is_verified[query]``.

    A candidate whose rank is provably outside ``range(*ranks)`` keeps its estimate.
    """
    similarities, indices = out
    for slot in slots:
        query = top.first_row + slot
        upper, lower = np.float32(np.inf), np.float32(-np.inf)
        if len(top.pool.errors):
            _raise_threshold(top, slot)
            upper, lower = _accept_estimates(top, slot, *ranks)
        _rescore_best(top, slot)
        _truncate_to_k(top, slot)
        values = top.values[slot, : top.state[slot, COUNT]]
        minimum = np.float32(np.inf)
        for i in range(len(values)):
            similarities[query, i], indices[query, i] = values[i], top.indices[slot, i]
            minimum = min(minimum, values[i])
        if (
            len(values) < top.k
            or minimum < top.thresholds[slot]
            or _count_above(values, upper) > ranks[0]
            or _count_above(values, lower) < ranks[1]
        ):
            is_verified[query] = False


@compile_kernel(inline="always")
def truncate_mask(mask: int, length: int) -> int:
    return mask & (-1 if length >= MASK_BITS else (1 << length) - 1)


@compile_kernel(inline="always")
def _compute_mask(values: Float32Array, threshold: np.float32 | Float32Array, length: int) -> int:
    return truncate_mask(simd.compute_greater_mask(values, threshold), length)


@compile_kernel(inline="always")
def _get_error(top: Candidates, slot: int, index: int) -> np.float32:
    """Return the error bound of the estimate for one query and one pool row."""
    if len(top.pool.errors) == 0:
        return np.float32(0)
    return top.queries.errors[np.uint64(top.first_row + slot)] * top.pool.errors[np.uint64(index)]


@compile_kernel(forceinline=True)
def _initialize_threshold(row: Float32Array, first_index: int, top: Candidates, slot: int) -> None:
    """Start from the k-th largest of 2k strided maxima, which excludes most of the first tile."""
    capacity = min(len(row), top.values.shape[1]) // SORT_LANES * SORT_LANES
    n_maxima = min(2 * top.k + -2 * top.k % SORT_LANES, capacity)
    if n_maxima <= top.k:
        return
    error = top.queries.errors[top.first_row + slot] if len(top.pool.errors) else np.float32(0)
    for start in range(0, n_maxima, SORT_LANES):
        errors = top.pool.errors[first_index + start :]
        simd.write_strided_maxima(row[start:], n_maxima, errors, error, top.values[slot, start:])
    kth = _find_kth_largest(top.values[slot, :n_maxima], top.k, top.k // 8)
    top.thresholds[slot] = kth - top.margins[slot] - np.float32(1e-6)


@compile_kernel(forceinline=True)
def _compact_buffer(top: Candidates, slot: int) -> None:
    state = top.state[slot]
    capacity = top.values.shape[1] - MASK_BITS
    max_count = (3 * capacity + top.k) // 4
    _raise_threshold(top, slot)
    if state[COUNT] > max_count:
        _rescore_best(top, slot)
    if state[COUNT] > max_count:
        _truncate_to_k(top, slot)
    state[LIMIT] = min(capacity, 2 * state[COUNT] + top.k)


@compile_kernel(forceinline=True)
def _raise_threshold(top: Candidates, slot: int) -> None:
    count = top.state[slot, COUNT]
    if count > top.k:
        kth = _find_kth_largest(top.values[slot, :count], top.k, top.k // 16)
        _prune_below(top, slot, kth - top.margins[slot])


@compile_kernel(forceinline=True)
def _accept_estimates(
    top: Candidates, slot: int, first: int, last: int
) -> tuple[np.float32, np.float32]:
    """Return heuristic upper and lower bounds on the values from rank ``first`` to ``last``.

    Estimates that no error could move between the two bounds are marked as exact.
    """
    values, indices, state = top.values[slot], top.indices[slot], top.state[slot]
    count, n_exact = state[COUNT], np.uint64(state[EXACT])
    upper, lower = np.float32(np.inf), np.float32(-np.inf)
    if (first == 0 and last >= top.k) or count < top.k:
        return upper, lower
    error = np.float32(0)
    for i in range(n_exact, np.uint64(count)):
        error = max(error, _get_error(top, slot, indices[i]))
    # CosineIndex.tolerance, plus the rounding of the sums below.
    rounding = np.float32((top.queries.rows.shape[1] + 16) * 2.0**-25 + 2.0**-21)
    margin = min(top.margins[slot], error) + rounding
    if 0 < first < top.k:
        upper = max(_find_kth_largest(values[:count], first, 0), top.thresholds[slot]) + margin
    if last < top.k:
        lower = _find_kth_largest(values[:count], last, 0) - margin
    above, below = upper + error + rounding, lower - error - rounding
    for i in range(n_exact, np.uint64(count)):
        value, index = values[i], indices[i]
        values[i], indices[i] = values[n_exact], indices[n_exact]
        values[n_exact], indices[n_exact] = value, index
        n_exact += np.uint64((value < below) | (value > above) & (value + error < _MAX_ESTIMATE))
    state[EXACT] = n_exact
    return upper, lower


@compile_kernel(forceinline=True)
def _rescore_best(top: Candidates, slot: int) -> None:
    """Rescore the largest estimates, which gives a threshold that needs no margin."""
    values, indices, state = top.values[slot], top.indices[slot], top.state[slot]
    count, n_exact = state[COUNT], state[EXACT]
    if len(top.pool.errors) == 0 or count < 2 * top.k + 2:
        return
    lower = _find_kth_largest(values[:count], top.k + top.k // 4 + 1, top.k // 4)
    for i in range(n_exact, count):
        if values[i] > lower:
            values[i], values[n_exact] = values[n_exact], values[i]
            indices[i], indices[n_exact] = indices[n_exact], indices[i]
            n_exact += 1
    _rescore_up_to(top, slot, n_exact)
    if state[EXACT] >= top.k:
        _prune_below(top, slot, _find_kth_largest(values[:n_exact], top.k, 0))


@compile_kernel(forceinline=True)
def _rescore_up_to(top: Candidates, slot: int, stop: int) -> None:
    state = top.state[slot]
    start = state[EXACT]
    state[BUDGET] -= stop - start
    if state[BUDGET] < 0:
        top.thresholds[slot] = np.inf
        state[COUNT] = state[EXACT] = 0
    else:
        indices, values = top.indices[slot, start:stop], top.values[slot, start:stop]
        _write_similarities(top.queries, top.first_row + slot, top.pool, indices, values)
        state[EXACT] = stop


@compile_kernel(forceinline=True)
def _prune_below(top: Candidates, slot: int, threshold: np.float32) -> None:
    values, indices = top.values[slot], top.indices[slot]
    count, n_exact = top.state[slot, COUNT], top.state[slot, EXACT]
    threshold = top.thresholds[slot] = max(top.thresholds[slot], threshold)
    n_kept = np.uint64(0)
    for i in range(np.uint64(n_exact)):
        values[n_kept], indices[n_kept] = values[i], indices[i]
        n_kept += np.uint64(values[i] >= threshold)
    top.state[slot, EXACT] = n_kept
    for i in range(np.uint64(n_exact), np.uint64(count)):
        value, index = values[i], indices[i]
        values[n_kept], indices[n_kept] = value, index
        n_kept += np.uint64(value + _get_error(top, slot, index) >= threshold)
    top.state[slot, COUNT] = n_kept


@compile_kernel(forceinline=True)
def _truncate_to_k(top: Candidates, slot: int) -> None:
    """Rescore the remaining estimates, and keep the k largest values."""
    values, indices, state = top.values[slot], top.indices[slot], top.state[slot]
    if len(top.pool.errors):
        _rescore_up_to(top, slot, state[COUNT])
    count = state[COUNT]
    if count > top.k:
        kth = _find_kth_largest(values[:count], top.k, 0)
        top.thresholds[slot] = max(top.thresholds[slot], kth)
        n_ties = top.k - _count_above(values[:count], kth)
        n_kept = np.uint64(0)
        for i in range(np.uint64(count)):
            value = values[i]
            values[n_kept], indices[n_kept] = value, indices[i]
            n_kept += np.uint64(value > kth)
            if value == kth and n_ties:
                n_kept += np.uint64(1)
                n_ties -= 1
    state[COUNT] = state[EXACT] = min(count, top.k)


@compile_kernel(inline="always")
def _get_row(data: RescoringData, index: int) -> StoredRows:
    return data.rows[data.positions[index] if len(data.positions) else index]


@compile_kernel(fastmath=REORDER_SUMS, forceinline=True)
def _write_similarities(
    queries: RescoringData, row: int, pool: RescoringData, indices: Int32Array, out: Float32Array
) -> None:
    """Write the float32 product of one query and each of the 1-D ``indices`` to ``out``."""
    query = _get_row(queries, row)
    last = len(indices) - 1
    # Four pool rows at a time keep more memory loads in flight.
    for first in range(0, len(indices), 4):
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a, b = _get_row(pool, indices[first]), _get_row(pool, indices[second])
        c, d = _get_row(pool, indices[third]), _get_row(pool, indices[fourth])
        sum_a = sum_b = sum_c = sum_d = np.float32(0)
        for i in range(len(query)):
            entry = widen_float(query[i])
            sum_a += entry * widen_float(a[i])
            sum_b += entry * widen_float(b[i])
            sum_c += entry * widen_float(c[i])
            sum_d += entry * widen_float(d[i])
        out[fourth], out[third], out[second], out[first] = sum_d, sum_c, sum_b, sum_a
    query_scale = queries.scales[row] if len(queries.scales) else 1.0
    for i in range(len(indices)):
        out[i] *= query_scale * (pool.scales[indices[i]] if len(pool.scales) else 1.0)


@compile_kernel(inline="always")
def _count_above(values: Float32Array, threshold: np.float32) -> int:
    total = 0
    for start in range(0, len(values), MASK_BITS):
        total += simd.count_set_bits(_compute_mask(values[start:], threshold, len(values) - start))
    return total


@compile_kernel(forceinline=True)
def _find_kth_largest(values: Float32Array, k: int, max_excess: int) -> np.float32:
    """Return a number that k or more ``values`` reach, and at most ``k + max_excess`` exceed."""
    if len(values) <= SORT_LANES:
        return simd.select_kth_largest(values, k)
    # Bisection costs a few vectorized counts, where quickselect would mispredict its branches.
    low, high = np.float32(-2), np.float32(2)
    while True:
        middle = (low + high) * np.float32(0.5)
        if middle <= low or middle >= high:
            return high
        excess = _count_above(values, middle) - k
        if np.uint64(excess) <= np.uint64(max_excess):
            return middle
        low, high = (low, middle) if excess < 0 else (middle, high)
