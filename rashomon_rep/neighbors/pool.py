"""The reference pool: neighbors in every view, excluding self-matches."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rashomon_rep._utils import (
    Device,
    Float32Array,
    IndexArray,
    Int32Array,
    Int64Array,
    find_zero_rows,
    get_working_bytes,
    is_tensor,
    make_row_slices,
    override_thread_count,
    run_in_threads,
    to_numpy,
    track_progress,
)
from rashomon_rep.neighbors.base import Backend, SearchResult
from rashomon_rep.neighbors.extended import ExtendedIndex, to_host
from rashomon_rep.neighbors.index import CosineIndex, Cuts
from rashomon_rep.neighbors.rows import UnitRows
from rashomon_rep.neighbors.sparse import build_index, restore_index
from rashomon_rep.neighbors.view_checks import check_view_values
from rashomon_rep.views import Views, align_columns, get_column_names, get_embedding_widths

# A query matches a pool row within this fraction of the view's mean distance, in every view. That
# allows for float16 storage and for embedding the sample again.
_MATCH_DISTANCE = 1e-4
_MAX_BLOCK_ROWS = 8192


class Neighborhoods(NamedTuple):
    """A block of queries and their neighbors, by view.

    An all-zero query stays all zeros, and has the first pool rows as neighbors, at distance 1.
    The queries of a view whose pool is sparse are a CSR array.
    """

    queries: dict[str, UnitRows]
    distances: dict[str, Float32Array]
    indices: dict[str, Int32Array]
    self_matches: Int64Array  # The pool index that was excluded, or -1.

    def take(self, rows: slice) -> Neighborhoods:
        def take_rows(by_view: Any) -> dict[str, Any]:
            return {name: array[rows] for name, array in by_view.items()}

        queries, distances, indices = map(take_rows, (self.queries, self.distances, self.indices))
        return Neighborhoods(queries, distances, indices, self.self_matches[rows])


class Pool:
    def __init__(self, X: Views, backend: str | Backend, device: Device) -> None:
        self.n_rows = len(X)
        backends = dict.fromkeys(X.names, backend)
        is_remote = False
        if isinstance(backend, Backend) and (is_remote := backend.remote):
            widths = list(get_embedding_widths(X, X.names).values())
            backends = {name: backend.among(widths, i) for i, name in enumerate(X.names)}
        self.indexes = _map_views(
            lambda name: build_index(X, name, backends[name], device), X.names, is_remote
        )
        self.column_names = {
            name: columns for name in X.names if (columns := get_column_names(X, name))
        }
        for name in X.names:
            check_view_values(X, name)

    @classmethod
    def restore(
        cls,
        rows: dict[str, UnitRows | csr_array],
        match_distances: dict[str, float],
        backend: str | Backend,
        device: Device,
        column_names: Mapping[str, tuple[str, ...]] | None = None,
    ) -> Pool:
        """Return a pool of the ``rows`` that its indexes returned, without reading them."""
        pool = cls.__new__(cls)
        pool.indexes = {name: restore_index(array, backend, device) for name, array in rows.items()}
        pool.n_rows = next(iter(rows.values())).shape[0]
        pool.match_distances = match_distances
        pool.column_names = dict(column_names or {})
        return pool

    def extend(self, rows: Mapping[str, UnitRows]) -> Pool:
        """Return a pool with these nonzero unit rows appended. It shares this pool's indexes."""
        added_count = next(iter(rows.values())).shape[0]
        if not added_count:
            return self
        pool = copy.copy(self)
        pool.n_rows += added_count
        pool.indexes = {
            name: ExtendedIndex(index, rows[name]) for name, index in self.indexes.items()
        }
        return pool

    @cached_property
    def match_distances(self) -> dict[str, float]:
        return {
            name: _MATCH_DISTANCE * index.mean_distance() for name, index in self.indexes.items()
        }

    @cached_property
    def widths(self) -> dict[str, int]:
        return {name: index.width for name, index in self.indexes.items()}

    def align_columns(self, X: Views) -> Views:
        """Return X with the columns of each DataFrame in the pool's order."""
        return align_columns(X, self.column_names)

    def normalize_queries(self, X: Views, name: str, first_row: int = 0) -> UnitRows:
        """Return one view of aligned queries as unit or all-zero rows, in its index's format."""
        return to_host(self.indexes[name].normalize_queries(X[name], name, first_row))

    def iterate_neighborhoods(
        self,
        X: Views | None,
        k: int,
        exclude: str | None,
        cuts: Mapping[str, Sequence[int]] | None = None,
        searched_views: Sequence[str] | None = None,
        *,
        keep_on_device: bool = False,
    ) -> Iterator[tuple[slice, Neighborhoods]]:
        """Yield the k nearest pool rows to X, or to the pool itself, block by block.

        ``exclude="match"`` omits the pool row that a query matches; ``"index"``, that at its index.
        ``cuts`` holds, by view, that argument of ``CosineIndex.search``. With ``keep_on_device``,
        the queries of a view that is on a torch device stay tensors.
        """
        for index in self.indexes.values():
            index.check_unchanged()
        X = None if X is None else self.align_columns(X)
        n_searched = min(k + (exclude is not None), self.n_rows)
        # Excluding a row moves each cut by one rank.
        shifts = 0, n_searched - k
        view_cuts = {
            name: [cut + shift for cut in (cuts or {}).get(name, ()) for shift in shifts]
            for name in searched_views or self.indexes
        }
        for rows, queries, results in self._search_blocks(X, n_searched, view_cuts):
            self_matches = np.full(rows.stop - rows.start, -1)
            if exclude == "match":
                self_matches = self._find_self_matches(queries, results, n_searched)
            elif exclude == "index":
                self_matches = np.arange(rows.start, rows.stop)
            distances, indices = {}, {}
            for name, result in results.items():
                distances[name], indices[name] = _exclude_self_matches(result, self_matches, k)
            if not keep_on_device:
                queries = {name: to_host(block) for name, block in queries.items()}
            yield rows, Neighborhoods(queries, distances, indices, self_matches)

    def _search_blocks(
        self, X: Views | None, k: int, cuts: Mapping[str, Sequence[int]]
    ) -> Iterator[tuple[slice, dict[str, UnitRows], dict[str, SearchResult]]]:
        """Yield each block's queries in every view, and its results in the views of ``cuts``."""
        indexes = self.indexes
        queries: dict[str, Any]  # Arrays, CSR arrays or tensors.
        is_remote = any(indexes[name].is_remote for name in cuts)

        def search_view(name: str) -> SearchResult:
            if X is None:
                return indexes[name].search_pool(k, advance, cuts[name])
            return _search_queries(indexes[name], queries[name], k, cuts[name])

        if X is None:
            with track_progress(self.n_rows * len(cuts), "Searching the pool") as advance:
                pool_results = _map_views(search_view, list(cuts), is_remote)
        n_queries = self.n_rows if X is None else len(X)
        row_bytes = sum(8 * width + 32 * k for width in self.widths.values())
        block_rows = min(_MAX_BLOCK_ROWS, get_working_bytes() // (3 * row_bytes))
        with track_progress(n_queries, "Comparing neighbors") as advance:
            for rows in make_row_slices(n_queries, block_rows):
                if X is None:
                    queries = {name: index.take_queries(rows) for name, index in indexes.items()}
                    results = {name: (r[0][rows], r[1][rows]) for name, r in pool_results.items()}
                else:
                    queries = {
                        name: index.normalize_queries(X[rows][name], name, rows.start)
                        for name, index in indexes.items()
                    }
                    results = _map_views(search_view, list(cuts), is_remote)
                yield rows, queries, results
                advance(rows.stop - rows.start)

    def _find_self_matches(
        self, queries: dict[str, UnitRows], results: dict[str, SearchResult], k: int
    ) -> Int64Array:
        """Return the pool index that each query matches: the closest, then the lowest, or -1."""
        # A mean distance is at most 2.
        max_distance = 2 * _MATCH_DISTANCE + max(index.tolerance for index in self.indexes.values())
        # A match is close in every view, so only a result with k close rows can omit it.
        if all(distances[:, -1].min() <= max_distance for distances, _ in results.values()):
            results = {
                name: results.get(name) or _search_queries(index, queries[name], k)
                for name, index in self.indexes.items()
            }
        # A match that is in no view's result would change none of them.
        pairs = []
        for name, (distances, indices) in results.items():
            is_close = distances <= self.match_distances[name] + self.indexes[name].tolerance
            pairs.append(is_close.nonzero()[0] * self.n_rows + indices[is_close])
        rows, candidates = np.divmod(np.unique(np.concatenate(pairs)), self.n_rows)
        self_matches = np.full(next(iter(queries.values())).shape[0], -1)
        totals = np.zeros(len(rows))
        for name, index in self.indexes.items():
            if not len(rows):
                return self_matches
            limit = self.match_distances[name]
            exact_distances = index.distances(queries[name], rows, candidates)
            is_close = exact_distances <= limit
            totals = (totals + exact_distances / (limit or 1))[is_close]
            rows, candidates = rows[is_close], candidates[is_close]
        matched_rows, starts = np.unique(rows, return_index=True)
        self_matches[matched_rows] = candidates[np.lexsort((candidates, totals, rows))[starts]]
        return self_matches


def find_zero_queries(queries: UnitRows) -> IndexArray:
    """As ``find_zero_rows``, without copying a tensor's rows to the host."""
    rows = to_numpy(queries.any(1, keepdims=True)) if is_tensor(queries) else queries
    return find_zero_rows(rows)


def _search_queries(
    index: CosineIndex, queries: UnitRows, k: int, cuts: Cuts = None
) -> SearchResult:
    """As ``index.search``, but an all-zero query ties with every row and skips the backend."""
    zero_rows = find_zero_queries(queries)
    if not len(zero_rows):
        return index.search(queries, k, cuts)
    distances = np.ones((queries.shape[0], k), np.float32)
    indices = np.tile(np.arange(k, dtype=np.int32), (len(distances), 1))
    if len(nonzero := np.delete(np.arange(len(distances)), zero_rows)):
        distances[nonzero], indices[nonzero] = index.search(queries[nonzero], k, cuts)
    return distances, indices


def _map_views[Result](
    function: Callable[[str], Result], names: Sequence[str], is_remote: bool
) -> dict[str, Result]:
    """Remote views run concurrently, because they are on different cluster workers."""
    if not is_remote:
        return {name: function(name) for name in names}
    with override_thread_count(len(names)):
        return dict(zip(names, run_in_threads(function, names), strict=True))


def _exclude_self_matches(result: SearchResult, self_matches: Int64Array, k: int) -> SearchResult:
    """Return each query's first k neighbors, other than the pool index in ``self_matches``."""
    distances, indices = result
    if indices.shape[1] == k or self_matches.max() < 0:
        return distances[:, :k], indices[:, :k]
    is_kept = indices != self_matches[:, None]
    is_kept[:, -1] = ~is_kept[:, :-1].all(axis=1)
    return distances[is_kept].reshape(-1, k), indices[is_kept].reshape(-1, k)
