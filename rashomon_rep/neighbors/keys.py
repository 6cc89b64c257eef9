"""Sort keys that define the order of neighbors: by float64 cosine distance, then by pool index.

A key packs both into an int64. Distances are rounded to steps of about 1e-9, so two that differ
only by summation order are tied.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import (
    REORDER_SUMS,
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    allocate_row_block,
    check_cancelled,
    compile_kernel,
    make_row_slices,
)
from rashomon_rep.neighbors.rows import PoolRows, UnitRows

type CsrArrays = tuple[Int64Array, NDArray[np.uint32], Float64Array]  # indptr, indices, data

INDEX_BITS = 31
INDEX_MASK = 2**INDEX_BITS - 1
STEPS_PER_UNIT = 2.0**30
LAST_KEY = 2**63 - 1 - INDEX_MASK


def compute_keys(queries: UnitRows, pool: PoolRows, columns: slice) -> Int64Array:
    """Return the key of each row of ``pool[columns]`` for every query, in pool order."""
    keys = allocate_row_block((len(queries), columns.stop - columns.start), np.int64)
    unit_queries = _normalize_in_float64(queries)
    for block in make_row_slices(keys.shape[1], 2**18 // max(pool.shape[1], len(queries))):
        rows = slice(columns.start + block.start, columns.start + block.stop)
        similarities = unit_queries @ _normalize_in_float64(pool[rows]).T
        _pack_tile(similarities, rows.start, block.start, keys)
        check_cancelled()
    return keys


def _normalize_in_float64(rows: UnitRows) -> Float64Array:
    result = rows.astype(np.float64)
    # A query may be all zeros.
    result *= 1 / np.sqrt(np.vecdot(result, result).clip(min=1e-300))[:, None]
    return result


def pack_keys(similarities: Any, indices: Any) -> Any:
    """Return the keys of float64 similarities and pool indices: arrays, or scalars in a kernel."""
    distances = np.minimum(np.maximum(1.0 - similarities, 0.0), 2.0)
    return np.int64(distances * STEPS_PER_UNIT + 0.5) << INDEX_BITS | indices


_make_key = compile_kernel(inline="always")(pack_keys)


def unpack_keys(keys: Int64Array, distances: Float32Array, indices: Int32Array) -> None:
    """Write the first k columns of ``keys`` to two (query, k) arrays."""
    nearest = keys[:, : indices.shape[1]]
    np.multiply(nearest >> INDEX_BITS, 1 / STEPS_PER_UNIT, out=distances, dtype=np.float32)
    np.bitwise_and(nearest, INDEX_MASK, out=indices, casting="unsafe")


@compile_kernel()
def list_near_ties(
    keys: Int64Array,  # (query, candidate), with sorted rows
    cuts: Int64Array,  # (cut,): increasing ranks, the last of which is k
    window: int,
    ties: Int64Array,  # (keys.size,)
    has_gap: BoolArray,  # (query,)
) -> int:
    """Write the keys that an error of ``window`` steps could move across a cut, and count them.

    A tie packs its pool index and its flat index in ``keys``. ``has_gap`` says whether the last
    candidate is so far behind the k-th that no unlisted row can be among the first k.
    """
    length = keys.shape[1]
    n_ties = 0
    for query in range(len(keys)):
        row = keys[query]
        has_gap[query] = row[length - 1] >> INDEX_BITS > (row[cuts[-1] - 1] >> INDEX_BITS) + window
        rank = 0
        for cut in cuts:
            if cut == length:
                break
            inside, outside = row[cut - 1] >> INDEX_BITS, row[cut] >> INDEX_BITS
            if outside - inside > window:
                continue
            first = cut
            while first > rank and outside - (row[first - 1] >> INDEX_BITS) <= window:
                first -= 1
            rank = np.maximum(rank, first)
            while rank < length and (row[rank] >> INDEX_BITS) - inside <= window:
                ties[n_ties] = (row[rank] & INDEX_MASK) << INDEX_BITS | (query * length + rank)
                n_ties += 1
                rank += 1
    return n_ties


@compile_kernel(fastmath=REORDER_SUMS)
def write_distance_steps(
    queries: UnitRows, rows: Int64Array, pool: UnitRows, indices: Int64Array, steps: Int64Array
) -> None:
    """Write the distance from ``queries[rows[i]]`` to ``pool[indices[i]]`` to ``steps[i]``."""
    for i in range(len(rows)):
        steps[i] = _make_key(_compute_cosine(queries[rows[i]], pool[indices[i]]), 0) >> INDEX_BITS


@compile_kernel()
def _pack_tile(tile: Float64Array, first_index: int, first_column: int, keys: Int64Array) -> None:
    """Write the keys of (query, pool row) similarities to ``keys[:, first_column:]``."""
    for query in range(len(keys)):
        row = keys[query, first_column:]
        for i in range(tile.shape[1]):
            row[i] = _make_key(tile[query, i], first_index + i)


@compile_kernel()
def write_sparse_keys(
    queries: CsrArrays, postings: CsrArrays, scratch: Float64Array, keys: Int64Array
) -> None:
    """Fill (query, n_pool) ``keys``. ``postings`` is the transposed pool; ``scratch``, one row."""
    query_starts, columns, query_values = queries
    column_starts, indices, values = postings
    for row in range(len(keys)):
        for i in range(len(scratch)):
            scratch[i] = 0
        for entry in range(query_starts[row], query_starts[row + 1]):
            column, weight = columns[entry], query_values[entry]
            for i in range(np.uint64(column_starts[column]), np.uint64(column_starts[column + 1])):
                scratch[indices[i]] += weight * values[i]
        for i in range(len(scratch)):
            keys[row, i] = _make_key(scratch[i], i)


@compile_kernel(inline="always")
def _compute_cosine(query: Float32Array, row: Float32Array) -> float:
    product = query_squares = row_squares = 0.0
    for i in range(len(query)):
        left, right = np.float64(query[i]), np.float64(row[i])
        product += left * right
        query_squares += left * left
        row_squares += right * right
    return product / np.sqrt(np.maximum(query_squares * row_squares, 1e-300))
