"""The base class of the two scorers."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import combinations, permutations
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._utils import (
    Device,
    Float64Array,
    Int64Array,
    check_choice,
    check_integer,
    check_result_fits,
    get_thread_count,
    get_working_bytes,
    make_balanced_slices,
    override_thread_count,
    run_in_threads,
)
from rashomon_rep.agreement._comparison import MEASURES, Comparison, Measure
from rashomon_rep.neighbors import Backend
from rashomon_rep.neighbors.alignment import warn_if_misaligned
from rashomon_rep.neighbors.pool import Neighborhoods, Pool, find_zero_queries
from rashomon_rep.views import (
    Views,
    ViewsLike,
    as_views,
    check_widths,
    get_embedding_widths,
    resolve_anchor,
)


@dataclass(eq=False, repr=False)
class BaseAgreement(TransformerMixin, BaseEstimator):
    _measures: ClassVar[tuple[str, ...]]

    n_neighbors: int = 50
    _: KW_ONLY
    anchor: str | int | None = 0
    views: Sequence[str] | None = None
    measure: str = "overlap"
    exclude_self: bool = True
    backend: str | Backend = "auto"
    device: Device = "auto"

    def fit(self, X: ViewsLike, y: object = None) -> Self:
        """Index the reference pool.

        Parameters
        ----------
        X : Views, dict or list of arrays of shape (n_pool, width)
            The same samples, embedded by two or more models.
        y : ignored
        """
        X = as_views(X)
        measure = self._get_measure()
        if not isinstance(self.exclude_self, bool | np.bool_):
            raise ValueError(f"exclude_self must be True or False, got {self.exclude_self!r}.")
        names = self._select_views(X)
        anchor = None if self.anchor is None else resolve_anchor(self.anchor, names)
        check_neighbor_count(self.n_neighbors, len(X), self.exclude_self)
        pool = Pool(X.select(names), self.backend, self.device)
        if anchor is None:
            pairs = list((combinations if measure.is_symmetric else permutations)(names, 2))
        else:
            pairs = [(anchor, name) for name in names if name != anchor]
        warn_if_misaligned(pool.indexes, pairs)
        self._pool = pool
        self.n_samples_fit_ = len(X)
        self.anchor_ = anchor
        self.view_names_ = tuple(names)
        self.pairs_ = pairs
        return self

    def transform(self, X: ViewsLike) -> Float64Array:
        """Return the agreement of each pair of views, of shape (n_samples, n_pairs)."""
        return self.transform_grid(as_views(X))[:, 0]

    def fit_transform(self, X: ViewsLike, y: object = None) -> Float64Array:
        """Return ``fit(X).transform(X)``, with about half the arithmetic."""
        return self.fit(X).transform_grid()[:, 0]

    def score_samples(self, X: ViewsLike) -> Float64Array:
        """Return the mean agreement over the pairs, of shape (n_samples,) and in [0, 1]."""
        return self.transform_grid(as_views(X))[:, 0].mean(axis=1)

    def transform_grid(
        self, X: ViewsLike | None = None, n_neighbors: Sequence[int] | None = None
    ) -> Float64Array:
        """Return the agreement at several neighborhood sizes, from one search.

        Parameters
        ----------
        X : Views, dict or list of arrays, optional
            The queries. The default is the pool itself.
        n_neighbors : sequence of int, optional
            The default is this scorer's one size.

        Returns
        -------
        ndarray of shape (n_samples, len(n_neighbors), n_pairs)
        """
        X, n_queries = self._check_queries(X)
        sizes = [self.n_neighbors] if n_neighbors is None else n_neighbors
        if np.ndim(sizes) != 1 or len(sizes) == 0:
            raise ValueError(f"n_neighbors must be a sequence of one or more sizes, got {sizes!r}.")
        grid = [check_neighbor_count(k, self.n_samples_fit_, self.exclude_self) for k in sizes]
        shape = n_queries, len(grid), len(self.pairs_)
        check_result_fits(8 * math.prod(shape), "Pass fewer rows at a time.")
        scores = np.empty(shape)
        exclude = "match" if self.exclude_self else None
        measure = self._get_measure()
        n_bytes = measure.count_bytes(max(grid), 0, 0)
        if measure.inputs == "kernels" and n_bytes > get_working_bytes():
            raise MemoryError(
                f"measure={self.measure!r} with n_neighbors={max(grid)} needs {n_bytes >> 20:,} "
                "MiB for each query. Lower n_neighbors, or raise working_memory with set_config."
            )
        ordered = {pair[side] for pair in self.pairs_ for side in measure.ordered_sides}
        cuts = {name: grid for name in self.view_names_ if name not in ordered}
        searched = None if measure.inputs == "indices" else [anchor for anchor, _ in self.pairs_]
        blocks = self._pool.iterate_neighborhoods(
            X, max(grid), exclude, cuts, searched, keep_on_device=True
        )
        for rows, block in blocks:
            self._score_block(measure, block, grid, scores[rows])
        return scores

    def kneighbors(
        self, X: ViewsLike | None = None, n_neighbors: int | None = None
    ) -> tuple[Views, Views]:
        """Return each sample's nearest pool rows in every view, nearest first.

        Parameters
        ----------
        X : Views, dict or list of arrays, optional
            The queries. The default is the pool, each row without its own index.
        n_neighbors : int, optional
            The default is this scorer's.

        Returns
        -------
        distances : Views of float32 arrays of shape (n_samples, n_neighbors)
            Cosine distances.
        indices : Views of int64 arrays of shape (n_samples, n_neighbors)
        """
        X, n_queries = self._check_queries(X)
        exclude = "index" if X is None else "match" if self.exclude_self else None
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        k = check_neighbor_count(k, self.n_samples_fit_, exclude is not None)
        check_result_fits(12 * n_queries * k * len(self.view_names_), "Lower n_neighbors.")
        distances = {name: np.empty((n_queries, k), np.float32) for name in self.view_names_}
        indices = {name: np.empty((n_queries, k), np.int64) for name in self.view_names_}
        for rows, block in self._pool.iterate_neighborhoods(X, k, exclude, keep_on_device=True):
            for name in self.view_names_:
                distances[name][rows] = block.distances[name]
                indices[name][rows] = block.indices[name]
        return Views(distances), Views(indices)

    def find_in_pool(self, X: ViewsLike) -> Int64Array:
        """Return the pool row that each sample matches in every view, or -1, of shape (n_samples,).

        This is the row that ``exclude_self`` excludes.
        """
        queries, n_queries = self._check_queries(as_views(X))
        self_matches = np.empty(n_queries, np.int64)
        k = self.n_neighbors
        for rows, block in self._pool.iterate_neighborhoods(
            queries, k, "match", keep_on_device=True
        ):
            self_matches[rows] = block.self_matches
        return self_matches

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return the names of the columns of ``transform``, such as ``clip_vs_dino``."""
        check_is_fitted(self)
        return np.array([f"{anchor}_vs_{other}" for anchor, other in self.pairs_], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.dict = False, True
        return tags

    def _select_views(self, X: Views) -> list[str]:
        selected = X.embedding_names if self.views is None else self.views
        if isinstance(selected, str) or len(set(selected)) < len(selected):
            raise ValueError(f"views must be a list of different names, got {self.views!r}.")
        names = list(get_embedding_widths(X, selected))
        if len(names) < 2:
            raise ValueError(
                f"X must have at least two embeddings of the same samples, got {names}. "
                "'logits', 'proba' and 1-D entries do not count."
            )
        return names

    def _check_queries(self, X: ViewsLike | None) -> tuple[Views | None, int]:
        check_is_fitted(self, "_pool")
        if X is None:
            return None, self.n_samples_fit_
        X = as_views(X)
        check_widths(X, self._pool.widths)
        return X, len(X)

    def _get_measure(self) -> Measure:
        return MEASURES[check_choice("measure", self.measure, self._measures)]

    def _score_block(
        self, measure: Measure, block: Neighborhoods, grid: list[int], scores: Float64Array
    ) -> None:
        def score_rows(rows: slice) -> None:
            comparison = Comparison(self._pool.indexes, block.take(rows), self.pairs_, grid)
            np.stack(measure.compare(comparison), axis=2, out=scores[rows])

        widths = self._pool.widths.values()
        row_bytes = sum(measure.count_bytes(max(grid), self._pool.n_rows, w) for w in widths)
        # A task fits in the CPU cache, unless it reads the whole pool.
        task_bytes = 2**27 if measure.inputs == "ranks" else 2**21
        task_bytes = min(task_bytes, get_working_bytes() // (2 * get_thread_count()))
        max_threads = max(1, min(get_thread_count(), get_working_bytes() // row_bytes))
        device_rows = [index.device_rows for index in self._pool.indexes.values()]
        if measure.inputs != "indices" and (on_device := list(filter(None, device_rows))):
            # A device sorts with several temporary arrays. It would serialize threads.
            task_bytes, max_threads = min(rows.scratch_bytes for rows in on_device) // 8, 1
            if len(on_device) < len(device_rows):
                task_bytes = min(task_bytes, get_working_bytes() // 2)
        with override_thread_count(max_threads):
            run_in_threads(score_rows, make_balanced_slices(len(scores), task_bytes // row_bytes))
        for name, queries in block.queries.items():
            has_view = [name in pair for pair in self.pairs_]
            scores[np.ix_(find_zero_queries(queries), range(len(grid)), has_view)] = 0


def check_neighbor_count(n_neighbors: int, n_pool: int, excludes_self: bool) -> int:
    k = check_integer("n_neighbors", n_neighbors)
    if k > n_pool - excludes_self:
        raise ValueError(
            f"n_neighbors={k} needs a pool of at least {k + excludes_self} rows"
            f"{', since a sample is never its own neighbor' if excludes_self else ''}, but the "
            f"pool has n_samples={n_pool}. Lower n_neighbors, or use a larger pool."
        )
    return k
