"""Exact search in a sparse view, such as TF-IDF, whose rows are never all made dense."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse, vstack

from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float64Array,
    Int64Array,
    allocate_row_block,
    get_thread_count,
    get_working_bytes,
    normalize_sparse_rows,
)
from rashomon_rep.neighbors.base import Backend, ProgressCallback, SearchResult, ignore_progress
from rashomon_rep.neighbors.index import CosineIndex, Cuts, compute_mean_distance
from rashomon_rep.neighbors.rows import PoolRows, UnitRows, gather_rows
from rashomon_rep.views import Views, get_source
lazy from rashomon_rep.neighbors import _order, keys

_KEYS_PER_TASK = 2**19


class SparseIndex(CosineIndex):
    """An inverted index, searched in float64 on this process's CPUs whatever the backend.

    ``matrix``, the queries and the rows that ``take`` returns are CSR arrays of float32 unit rows.
    """

    tolerance = 2.0**-20
    is_remote = False
    device_rows = None

    def __init__(self, matrix: csr_array) -> None:
        self._rows = self.matrix = matrix
        self._built_index = None

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def __reduce__(self) -> tuple[type[SparseIndex], tuple[csr_array]]:
        return type(self), (self.matrix,)

    def normalize_queries(self, array: ArrayInput, name: str, first_row: int = 0) -> csr_array:
        return normalize_sparse_rows(array, name, first_row, allow_zeros=True)

    def take(self, rows: slice | NDArray[np.integer]) -> csr_array:
        return self.matrix[rows]

    def mean_distance(self) -> float:
        return compute_mean_distance(self.matrix.astype(np.float64).sum(axis=0), len(self))

    def search(self, queries: csr_array, k: int, cuts: Cuts = None) -> SearchResult:
        return self._find_nearest(queries, k, ignore_progress)

    def search_pool(
        self, k: int, advance: ProgressCallback = ignore_progress, cuts: Cuts = None
    ) -> SearchResult:
        return self._find_nearest(self.matrix, k, advance)

    def distances(self, queries: csr_array, rows: Int64Array, ids: Int64Array) -> Float64Array:
        cosines = (_to_float64(queries[rows]) * _to_float64(self.matrix[ids])).sum(axis=1)
        return np.rint((1 - cosines).clip(0, 2) * keys.STEPS_PER_UNIT) / keys.STEPS_PER_UNIT

    def all_keys(self, queries: csr_array) -> Int64Array:
        result = allocate_row_block((queries.shape[0], len(self)), np.int64)
        scratch = allocate_row_block((1, len(self)), np.float64)[0]
        keys.write_sparse_keys(_split_csr(_to_float64(queries)), self._postings, scratch, result)
        return result

    @cached_property
    def _postings(self) -> keys.CsrArrays:
        return _split_csr(_to_float64(self.matrix).T.tocsr())

    def _find_nearest(self, queries: csr_array, k: int, advance: ProgressCallback) -> SearchResult:
        size = min(_KEYS_PER_TASK, get_working_bytes() // (32 * get_thread_count())) // len(self)
        return _order.select_nearest(
            lambda rows: [self.all_keys(queries[rows])], queries.shape[0], k, size, advance
        )


def build_index(X: Views, name: str, backend: str | Backend, device: Device) -> CosineIndex:
    """Return a sparse or dense index of one view of ``X``."""
    if issparse(get_source(X, name)[0]):
        return SparseIndex(normalize_sparse_rows(X[name], name))
    return CosineIndex(X, name, backend, device)


def restore_index(
    rows: UnitRows | csr_array, backend: str | Backend, device: Device
) -> CosineIndex:
    """Return a sparse or dense index of unit rows, without reading or copying them."""
    if isinstance(rows, csr_array):
        return SparseIndex(rows)
    return CosineIndex.restore(rows, backend, device)


def gather_neighbors(
    queries: UnitRows | csr_array, pool: PoolRows | csr_array, indices: NDArray[np.integer]
) -> tuple[UnitRows, UnitRows, NDArray[np.integer]]:
    """Return dense queries, a dense array that holds their neighbors, and ``indices`` into it.

    In a sparse view, each query and its neighbors keep only the columns that one of them uses. So
    inner products are valid within such a group, and not between groups.
    """
    if not isinstance(queries, csr_array):
        return queries, *gather_rows(pool, indices)
    query_count, k = indices.shape
    width = pool.shape[1]
    entries = vstack([queries, pool[indices.ravel()]], format="csr").tocoo()
    groups = np.concatenate([np.arange(query_count), np.arange(query_count).repeat(k)])[entries.row]
    used, columns = np.unique(groups * width + entries.col, return_inverse=True)
    columns -= used.searchsorted(np.arange(query_count) * width)[groups]
    dense = np.zeros((entries.shape[0], columns.max() + 1), np.float32)
    dense[entries.row, columns] = entries.data
    return dense[:query_count], dense[query_count:], np.arange(indices.size).reshape(-1, k)


def _to_float64(rows: csr_array) -> csr_array:
    """Normalize again in float64, as the dense search does when it rescores."""
    return normalize_sparse_rows(rows, "rows", allow_zeros=True, dtype=np.float64)


def _split_csr(matrix: csr_array) -> keys.CsrArrays:
    """Fixed dtypes keep the kernel to one compiled version."""
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data
