"""From a backend's float32 candidates to the exact order of neighbors."""

from collections.abc import Callable, Iterable

import numpy as np

from rashomon_rep._utils import (
    BoolArray,
    Int64Array,
    get_thread_count,
    get_working_bytes,
    make_balanced_slices,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.neighbors import keys
from rashomon_rep.neighbors.base import ProgressCallback, SearchResult, allocate_result
from rashomon_rep.neighbors.keys import INDEX_BITS, INDEX_MASK
from rashomon_rep.neighbors.rows import PoolRows, UnitRows, as_read_only, gather_rows


def resolve_near_ties(
    queries: PoolRows, pool: PoolRows, candidates: SearchResult, cuts: Int64Array, tolerance: float
) -> tuple[SearchResult, BoolArray]:
    """Return each query's k nearest candidates in order, and ``has_gap`` of ``list_near_ties``.

    ``cuts`` are increasing ranks, of which k is the last. A pair is rescored in float64 if an error
    of ``tolerance`` in the similarities could move it across a cut.
    """
    similarities = np.ascontiguousarray(candidates[0], np.float32)
    indices = np.ascontiguousarray(candidates[1], np.int32)
    length = indices.shape[1]
    window = int(keys.STEPS_PER_UNIT * 2 * tolerance)
    distances, nearest = allocate_result(len(queries), int(cuts[-1]))
    has_gap = np.empty(len(queries), bool)

    def sort_block(rows: slice) -> None:
        # A missing index, which is negative, is replaced by 0.
        packed = keys.pack_keys(similarities[rows].astype(np.float64), indices[rows].clip(min=0))
        ties = np.empty(packed.size, np.int64)
        packed.sort()
        if n_ties := keys.list_near_ties(packed, cuts, window, ties, has_gap[rows]):
            # In pool order, a row that several queries need is loaded from memory once.
            ties = np.sort(ties[:n_ties])
            pool_indices, flat_indices = ties >> INDEX_BITS, ties & INDEX_MASK
            steps = compute_pair_steps(queries[rows], flat_indices // length, pool, pool_indices)
            packed.ravel()[flat_indices] = steps << INDEX_BITS | pool_indices
            packed.sort()
        keys.unpack_keys(packed, distances[rows], nearest[rows])

    size = min(max(96, 2**16 // length), get_working_bytes() // (256 * get_thread_count() * length))
    size = min(size, 2**20 // pool.shape[1])
    run_in_threads(sort_block, make_balanced_slices(len(queries), size))
    return (distances, nearest), has_gap


def compute_pair_steps(
    queries: UnitRows, rows: Int64Array, pool: PoolRows, indices: Int64Array
) -> Int64Array:
    """Return the float64 distance, in steps, from each ``queries[rows]`` to ``pool[indices]``."""
    queries = as_read_only(queries)
    steps = np.empty(len(rows), np.int64)
    max_pairs = get_working_bytes() // (128 * get_thread_count() * pool.shape[1])
    size = len(rows) if isinstance(pool, np.ndarray) else max_pairs
    for block in make_row_slices(len(rows), size):
        pool_rows = gather_rows(pool, indices[block])
        keys.write_distance_steps(queries, rows[block], *pool_rows, steps[block])
    return steps


def select_nearest(
    iterate_tiles: Callable[[slice], Iterable[Int64Array]],
    n_queries: int,
    k: int,
    block_rows: int,
    advance: ProgressCallback,
) -> SearchResult:
    """Search by brute force. ``iterate_tiles`` yields tiles of keys; the first has k or more."""
    distances, indices = allocate_result(n_queries, k)

    def search_block(rows: slice) -> None:
        nearest = np.empty((0, 0), np.int64)
        for tile in iterate_tiles(rows):
            nearest = np.hstack([nearest[:, :k], tile]) if nearest.size else tile
            nearest.partition(k - 1)
        keys.unpack_keys(np.sort(nearest[:, :k]), distances[rows], indices[rows])
        advance(len(nearest))

    run_in_threads(search_block, make_balanced_slices(n_queries, block_rows))
    return distances, indices
