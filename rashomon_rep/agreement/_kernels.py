"""Compiled loops of the agreement measures."""

import numpy as np

from rashomon_rep._utils import Float64Array, Int32Array, Int64Array, compile_kernel
from rashomon_rep.neighbors.keys import INDEX_BITS, INDEX_MASK, LAST_KEY


@compile_kernel()
def sum_shared_weights(
    anchor_ids: Int32Array,  # (query_count, list_length)
    other_ids: Int32Array,  # (query_count, list_length)
    grid: Int64Array,  # (grid_size,)
    weights: Int64Array,  # (max(grid),)
    table: Int64Array,  # (a power of two, 2), all zeros
    scores: Float64Array,  # (query_count, grid_size)
) -> None:
    """Write the weighted fraction of the first k ``other_ids`` that are in the anchor's first k.

    ``table`` is a hash table of (id, 1 + flat index in ``anchor_ids``). An entry of an earlier row
    counts as empty, so the table is never cleared.
    """
    mask = np.uint64(len(table) - 1)
    for row in range(len(anchor_ids)):
        row_start = row * len(weights)
        for rank in range(len(weights)):
            slot = _find_slot(table, mask, anchor_ids[row, rank], row_start)
            table[slot, 0] = anchor_ids[row, rank]
            table[slot, 1] = row_start + rank + 1
        for column in range(len(grid)):
            k = grid[column]
            shared = total = 0
            for rank in range(k):
                slot = _find_slot(table, mask, other_ids[row, rank], row_start)
                # A missing id has a negative rank, which is large when read as unsigned.
                anchor_rank = np.uint64(table[slot, 1] - row_start - 1)
                shared += weights[rank] * (anchor_rank < np.uint64(k))
                total += weights[rank]
            scores[row, column] = shared / total


@compile_kernel(inline="always")
def _find_slot(table: Int64Array, mask: np.uint64, pool_id: int, row_start: int) -> np.uint64:
    slot = np.uint64(pool_id) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32) & mask
    # One comparison that is nearly always false predicts better than two separate branches.
    while np.minimum(table[slot, 1] - row_start, abs(table[slot, 0] - pool_id)) > 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@compile_kernel(fastmath={"reassoc"})
def center_matrices(matrices: Float64Array, centered: Float64Array, means: Float64Array) -> None:
    """Double-center symmetric (count, k, k) matrices. ``means`` is a buffer of length k."""
    for index in range(len(matrices)):
        matrix = matrices[index]
        sum_of_means = 0.0
        for row in range(len(means)):
            total = 0.0
            for i in range(len(means)):
                total += matrix[row, i]
            means[row] = total / len(means)
            sum_of_means += means[row]
        for row in range(len(means)):
            offset = means[row] - sum_of_means / len(means)
            for i in range(len(means)):
                centered[index, row, i] = matrix[row, i] - means[i] - offset


@compile_kernel()
def write_ordinal_ranks(sorted_keys: Int64Array, ranks: Int32Array) -> None:
    """Write each pool row's rank, from 0. Both arrays are (query_count, pool_count)."""
    for row in range(len(sorted_keys)):
        for rank in range(sorted_keys.shape[1]):
            ranks[row, sorted_keys[row, rank] & INDEX_MASK] = rank


@compile_kernel()
def write_centered_ranks(sorted_keys: Int64Array, ranks: Float64Array) -> None:
    """As above, less the mean rank. Ties get their mean rank, and a self-match gets 0."""
    for row in range(len(sorted_keys)):
        keys = sorted_keys[row]
        ranked_count = len(keys)
        if keys[-1] >= LAST_KEY:
            ranked_count -= 1
            ranks[row, keys[-1] & INDEX_MASK] = 0
        start = 0
        while start < ranked_count:
            stop = start + 1
            while stop < ranked_count and keys[stop] >> INDEX_BITS == keys[start] >> INDEX_BITS:
                stop += 1
            for rank in range(start, stop):
                ranks[row, keys[rank] & INDEX_MASK] = (start + stop - ranked_count) / 2
            start = stop
