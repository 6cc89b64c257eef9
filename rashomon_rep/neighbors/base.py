"""The interface of a search backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from rashomon_rep._utils import (
    Float32Array,
    IndexArray,
    Int32Array,
    allocate_scratch_array,
    get_working_bytes,
    make_row_slices,
)
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows

# Similarities or distances, and pool indices, both of shape (n_queries, k).
type SearchResult = tuple[Float32Array, Int32Array]
type ProgressCallback = Callable[[int], None]
type RankRange = tuple[int, int]


class Backend(BaseEstimator, ABC):
    """A search backend: subclass it, and pass an instance as any estimator's ``backend``.

    A backend receives C-ordered float32 unit rows, which it must not change, and finds the largest
    inner products. The caller handles normalization, self-exclusion and ties. The instance holds
    only options, stored under the names of its constructor's parameters. Indexes are never pickled:
    they are rebuilt.

    Attributes
    ----------
    exact : bool
        True guarantees similarities that are correct to float32 rounding, and no omitted row that
        is closer than a returned one by more than that. With False, every returned row is rescored.
    remote : bool
        Whether the backend runs on other machines, and reads Dask arrays there.
    """

    remote = False

    @property
    def exact(self) -> bool:
        return True

    @abstractmethod
    def build(self, pool: UnitRows) -> Any:
        """Return an index of ``pool``, of shape (n_pool, width)."""

    @abstractmethod
    def search(self, index: Any, queries: UnitRows, k: int) -> SearchResult:
        """Return the similarities and pool indices of each query's k nearest, in any order.

        Both have shape (n_queries, k), and k is at most n_pool. A query whose result contains the
        index -1 is searched again by brute force.
        """

    def placed(self, device: str, pool_size: int, restored: bool) -> Backend:
        """Return the backend that replaces a remote one, given the estimator's ``device``."""
        return self

    def among(self, widths: Sequence[int], position: int) -> Backend:
        """Return the remote backend for one of several views that are searched concurrently."""
        return self

    def search_once(self, pool: UnitRows, queries: UnitRows, k: int) -> SearchResult:
        """Search a pool whose index will not be reused."""
        return self.search(self.build(pool), queries, k)

    def reads_lazily(self, pool: LazyRows) -> bool:
        """Whether ``build`` accepts this proxy for an out-of-core pool.

        It has a ``shape``, and returns unit rows when indexed. With False, an exact backend
        receives one block of rows at a time.
        """
        return False

    def rows_of(self, index: Any, pool: PoolRows) -> PoolRows:
        """Return the fastest source of the pool's rows, once ``index`` is built."""
        return pool

    def search_pool(
        self, index: Any, pool: PoolRows, k: int, advance: ProgressCallback
    ) -> SearchResult:
        """Search the pool against itself, and report progress to ``advance``, in rows.

        Override this if the backend can use the symmetry.
        """
        return search_in_blocks(lambda queries: self.search(index, queries, k), pool, k, advance)


class Blockwise(Backend):
    """Passes one block of the pool at a time to ``backend``, in every search."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def build(self, pool: PoolRows) -> PoolRows:
        return pool

    def search(self, index: PoolRows, queries: UnitRows, k: int) -> SearchResult:
        # A block and its index each take up to an eighth of the working memory.
        blocks = make_row_slices(len(index), get_working_bytes() // (32 * index.shape[1]))
        results = (
            (rows, self.backend.search_once(index[rows], queries, min(k, rows.stop - rows.start)))
            for rows in blocks
        )
        return merge_block_results(results, k)


def ignore_progress(n_rows: int) -> None:
    """The default progress callback."""


def allocate_result(n_queries: int, k: int) -> SearchResult:
    shape = n_queries, k
    return allocate_scratch_array(shape, np.float32), allocate_scratch_array(shape, np.int32)


def search_in_blocks(
    search: Callable[[UnitRows], SearchResult],
    queries: PoolRows,
    k: int,
    advance: ProgressCallback,
    n_candidates: int = 0,
) -> SearchResult:
    """Call ``search`` on blocks of queries that fit in the working memory."""
    values, indices = allocate_result(len(queries), k)
    row_bytes = 128 * max(k, n_candidates) + 8 * queries.shape[1]
    for rows in make_row_slices(len(queries), min(8192, get_working_bytes() // row_bytes)):
        values[rows], indices[rows] = search(queries[rows])
        advance(rows.stop - rows.start)
    return values, indices


def select_top_k(similarities: Float32Array, k: int) -> tuple[Float32Array, IndexArray]:
    """Return the k largest similarities of each row, in any order, and their columns."""
    columns = np.argpartition(similarities, -k)[:, -k:]
    return np.take_along_axis(similarities, columns, 1), columns


def merge_top_k(results: list[SearchResult], k: int) -> SearchResult:
    """Return each query's k largest similarities in ``results``, or all if there are fewer."""
    similarities, indices = map(np.hstack, zip(*results, strict=True))
    if indices.shape[1] <= k:
        return similarities, indices
    similarities, columns = select_top_k(similarities, k)
    return similarities, np.take_along_axis(indices, columns, 1)


def merge_block_results(results: Iterable[tuple[slice, SearchResult]], k: int) -> SearchResult:
    """Merge the results for several blocks of a pool. Each one's indices start at 0."""
    merged: list[SearchResult] = []
    for rows, (similarities, indices) in results:
        # A missing index stays -1 and survives the merge, so that its query is searched again.
        is_missing = indices < 0
        part = np.where(is_missing, 2, similarities), np.where(is_missing, -1, indices + rows.start)
        merged = [merge_top_k([*merged, part], k)]
    return merged[0]
