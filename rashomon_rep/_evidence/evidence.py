"""The signals: the evidence, from each view's pool, for each candidate class of a sample."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from rashomon_rep._classifier import CalibrationSet, Logits, compute_top_log_odds, softmax
from rashomon_rep._evidence.correction import Correction, apply_correction, fit_correction
from rashomon_rep._evidence.held_out import (
    check_same_models,
    find_duplicates,
    project_rows,
    report_pool_rows,
)
from rashomon_rep._evidence.pool_classes import (
    PoolClasses,
    fit_prototypes,
    take_largest,
)
from rashomon_rep._utils import (
    BoolArray,
    Device,
    Float64Array,
    IndexArray,
    Int32Array,
    drop_unused_columns,
    find_zero_rows,
    get_thread_count,
    get_working_bytes,
    make_balanced_slices,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.neighbors import Backend
from rashomon_rep.neighbors.alignment import warn_if_misaligned
from rashomon_rep.neighbors.pool import Neighborhoods, Pool
from rashomon_rep.neighbors.rows import UnitRows
from rashomon_rep.neighbors.sparse import gather_neighbors
from rashomon_rep.views import Views, check_widths
lazy from rashomon_rep._evidence.kernels import sum_by_class_rank
lazy from rashomon_rep._evidence.kriging import compute_kriging_weights

VIEW_SIGNALS = ("vote", "nearest", "prototype", "correction")

# Chosen by cross-validation on calibration rows. Results change little within a factor of two.
NEIGHBOR_COUNT = 64
_CANDIDATE_COUNT = 12
_LABEL_NOISE = 0.15
VOTE_SMOOTHING = 0.03
# Log-odds beyond this grow logarithmically, so that one outlier cannot determine a weight.
_LINEAR_RANGE = 10.0
# The log-odds against a masked class: exp(-700) is near the smallest normal float64.
MAX_LOG_ODDS = 700.0

_MAX_CORRECTION_CENTERS = 2000
_MAX_COSINE_DISTANCE = 2.0
_SUPPORT_NEIGHBOR_COUNT = 8
_ROWS_PER_TASK = 128
_ROWS_PER_CALIBRATION_BLOCK = 2048

# The logits of a block of rows, and the column of each predicted label.
type PredictionReader = Callable[[slice], tuple[Logits, IndexArray]]


class Signals(NamedTuple):
    """The signals of a block of samples."""

    # (n_samples, n_candidates): class columns, the predicted one first. The last also represents
    # every class that is not listed.
    candidates: IndexArray
    # (n_samples,): the first signal, the log-odds of the classifier's predicted class.
    classifier_log_odds: Float64Array
    # (n_samples, n_candidates, n_signals): the other signals. Higher favors the candidate.
    values: Float64Array
    # (n_samples, n_views): the predicted class's frequency among the neighbors minus in the pool.
    support: Float64Array
    # (n_samples, n_views): the cosine distance to the nearest pool row. Infinite for a zero row.
    distances: Float64Array
    # (n_samples,): the class column of the pool row that the sample matches, or -1.
    matched_classes: IndexArray
    # (n_samples, n_views, k): the nearest pool rows, nearest first, and their cosine distances.
    neighbor_ids: Int32Array
    neighbor_distances: Float64Array

    @classmethod
    def concatenate(cls, blocks: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def take(self, rows: slice | IndexArray | BoolArray) -> Signals:
        return Signals._make(field[rows] for field in self)

    @property
    def view_slice(self) -> slice:
        """The trailing signals: ``VIEW_SIGNALS``, repeated for each view."""
        return slice(-len(VIEW_SIGNALS) * self.support.shape[1], None)

    def get_slice(self, signal: str) -> slice:
        """Return the indices of one of ``VIEW_SIGNALS``, in every view."""
        return slice(self.view_slice.start + VIEW_SIGNALS.index(signal), None, len(VIEW_SIGNALS))


class EvidenceBlock(NamedTuple):
    """The signals of a block of samples, with their unit rows by view, and their logits."""

    signals: Signals
    queries: dict[str, UnitRows]
    logits: Logits

    def take(self, rows: slice | IndexArray | BoolArray) -> EvidenceBlock:
        queries = {name: view[rows] for name, view in self.queries.items()}
        return EvidenceBlock(self.signals.take(rows), queries, self.logits[rows])


@dataclass(eq=False, repr=False)
class PoolEvidence(BaseEstimator):
    """An indexed pool with a class for each row, which computes the signals of new samples."""

    temperature: float = 1.0
    backend: str | Backend = "auto"
    device: Device = "auto"

    def build_pool(self, reference: Views, anchor: str | None) -> Self:
        """Index the pool's embeddings. ``select_held_out_rows`` needs only this step."""
        self.view_names_ = names = reference.embedding_names
        self._pool = Pool(reference.select(names), self.backend, self.device)
        anchor = anchor if anchor is not None and anchor in names else names[0]
        warn_if_misaligned(self._pool.indexes, [(anchor, name) for name in names if name != anchor])
        return self

    @property
    def pool(self) -> Pool:
        return self._pool

    @property
    def pool_classes(self) -> PoolClasses:
        return PoolClasses(self.columns_, self.shares_)

    @property
    def neighbor_count(self) -> int:
        return min(NEIGHBOR_COUNT, self._pool.n_rows - 1)

    def select_held_out_rows(
        self, calibration: CalibrationSet
    ) -> tuple[CalibrationSet, Views, IndexArray]:
        """Return the rows that are neither pool rows nor duplicates, and their neighbor ids.

        The third result has the pool row that each row of ``calibration`` matches, or -1.
        """
        ids, projections, matches = [], [], np.empty(len(calibration.X), np.intp)
        for block, result in self.search_pool(calibration.X):
            ids.append(result.indices)
            projections.append({name: project_rows(rows) for name, rows in result.queries.items()})
            matches[block] = result.self_matches
        check_same_models(self._pool, calibration.X[calibration.targets >= 0])
        report_pool_rows(matches >= 0)
        rows = np.flatnonzero(matches < 0)
        rows = rows[~find_duplicates(_join_views(projections)[rows], calibration.confidence[rows])]
        if len(rows) < len(calibration.X):
            calibration = calibration.take(rows)
        return calibration, _join_views(ids)[rows], matches

    def fit(self, classes: PoolClasses, class_count: int) -> Self:
        """Store the pool's classes and fit the prototypes. Call ``build_pool`` first."""
        self.columns_, self.shares_ = columns, _ = classes
        self.noise_ = _LABEL_NOISE / classes.reliability
        self.rarity_ = -classes.compute_log_counts(class_count)
        self.frequencies_ = np.bincount(columns[:, 0], minlength=class_count) / len(columns)
        indexes = list(self._pool.indexes.values())
        fitted = run_in_threads(lambda index: fit_prototypes(index, classes, class_count), indexes)
        self.directions_, self.offsets_, self.centers_, self.precisions_ = (
            dict(zip(self.view_names_, arrays, strict=True)) for arrays in zip(*fitted, strict=True)
        )
        self.corrections_: dict[str, Correction] = {}
        return self

    def extend(self, rows: Mapping[str, UnitRows], ids: IndexArray, classes: PoolClasses) -> Self:
        """Return a copy with unit ``rows`` appended, in which pool rows ``ids`` have ``classes``.

        ``ids`` must include the new rows. The weights of ``classes`` are probabilities.
        """
        evidence = copy.copy(self)
        evidence._pool = self._pool.extend(rows)
        padding = (0, evidence._pool.n_rows - self._pool.n_rows), (0, 0)
        evidence.columns_, evidence.shares_ = (
            np.pad(self.columns_, padding),
            np.pad(self.shares_, padding),
        )
        width = min(self.columns_.shape[1], classes.columns.shape[1])
        evidence.columns_[ids, :width] = classes.columns[:, :width]
        evidence.shares_[ids] = 0
        # The largest total weight in the pool is that of a probability of 1.
        evidence.shares_[ids, :width] = classes.weights[:, :width] * self.shares_.sum(axis=1).max()
        evidence.noise_ = _LABEL_NOISE / evidence.pool_classes.reliability
        return evidence

    def fit_max_distances(self, signals: Signals) -> None:
        """Set each view's nearest-neighbor distance above which a row is out of distribution."""
        # The maximum of a few rows underestimates the tail. In a low-width view, it is long,
        # but still far below the mean distance between pool rows.
        max_distances = signals.distances.max(axis=0) * (1.1 + 10 / len(signals.distances))
        self.max_distances_ = {
            name: max(float(distance), self._pool.indexes[name].mean_distance() / 2)
            for name, distance in zip(self.view_names_, max_distances, strict=True)
        }

    def find_outliers(self, signals: Signals) -> BoolArray:
        """Return whether each row is all zeros or too far from the pool, in each view."""
        bounds = [self.max_distances_.get(name, _MAX_COSINE_DISTANCE) for name in self.view_names_]
        return signals.distances > bounds

    def fit_corrections(
        self, X: Views, signals: Signals, proba: Float64Array, targets: IndexArray
    ) -> None:
        """Fit each view's correction on the residuals of the candidates' ``proba``.

        This writes leave-one-out corrections into ``signals``.
        """
        X = self._pool.align_columns(X)
        # The least confident rows are the most informative, and selecting them uses no label.
        order = np.vecdot(proba, proba).argsort(kind="stable")
        center_rows, other_rows = map(np.sort, np.split(order, [_MAX_CORRECTION_CENTERS]))
        candidates = signals.candidates[center_rows]
        residuals = np.zeros((len(center_rows), len(self.rarity_)), np.float32)
        np.put_along_axis(residuals, candidates, -proba[center_rows], axis=1)
        residuals[np.arange(len(center_rows)), targets[center_rows]] += 1
        corrections = signals.values[:, :, signals.get_slice("correction")]

        def fit_view(name: str) -> Correction:
            column = corrections[:, :, self.view_names_.index(name)]
            centers = self._pool.normalize_queries(X[center_rows], name)
            correction, column[center_rows] = fit_correction(centers, residuals, candidates)
            for block in make_row_slices(len(other_rows), 4 * _ROWS_PER_TASK):
                rows = other_rows[block]
                queries = self._pool.normalize_queries(X[rows], name)
                column[rows] = apply_correction(correction, queries, signals.candidates[rows])
            return correction

        fitted = run_in_threads(fit_view, self.view_names_)
        self.corrections_ = dict(zip(self.view_names_, fitted, strict=True))

    def drop_unused_corrections(self, weights: Float64Array) -> None:
        """Delete the corrections whose entry in ``weights``, of shape (n_views,), is 0."""
        for name, weight in zip(self.view_names_, weights, strict=True):
            if not weight:
                del self.corrections_[name]

    @property
    def signal_names(self) -> tuple[str, ...]:
        by_view = (f"{view}:{signal}" for view in self.view_names_ for signal in VIEW_SIGNALS)
        return ("softmax", "logits", "rarity", *by_view)

    def iterate_blocks(
        self, X: Views, read_predictions: PredictionReader, neighbor_ids: Views | None = None
    ) -> Iterator[tuple[slice, EvidenceBlock]]:
        """Yield the evidence on X, block by block. A pool row is not its own neighbor.

        ``neighbor_ids``, from ``select_held_out_rows``, replaces the search.
        """
        blocks = self.search_pool(X) if neighbor_ids is None else self._reuse_ids(X, neighbor_ids)
        for rows, result in blocks:
            yield rows, self.compute_block(result, *read_predictions(rows))

    def compute_support(self, neighbor_ids: Int32Array, columns: IndexArray) -> Float64Array:
        """Return, by view, the frequency of ``columns`` in the nearest rows minus in the pool."""
        nearest = neighbor_ids[:, :, : min(_SUPPORT_NEIGHBOR_COUNT, self._pool.n_rows // 2)]
        is_member = self.columns_[nearest, 0] == columns[:, None, None]
        return is_member.mean(axis=2) - self.frequencies_[columns, None]

    def find_supporting_neighbors(self, signals: Signals, columns: IndexArray) -> IndexArray:
        """Return the neighbor of class ``columns`` that ranks highest over all views, or -1."""
        supporting = np.full(len(columns), -1)
        view_count, k = signals.neighbor_ids.shape[1:]
        for rows in make_row_slices(len(columns), _ROWS_PER_CALIBRATION_BLOCK):
            ids = signals.neighbor_ids[rows]
            is_member = self.columns_[ids, 0] == columns[rows, None, None]
            is_member &= np.isfinite(signals.distances[rows, :, None])
            # Reciprocal rank fusion: sum 1 / rank over the views that list a pool row.
            keys = ids + len(self.columns_) * np.arange(len(ids))[:, None, None]
            _, groups = np.unique(keys.ravel(), return_inverse=True)
            totals = np.bincount(groups, (is_member / np.arange(1, k + 1)).ravel())
            scores = totals[groups].reshape(len(ids), view_count * k)
            best = ids.reshape(scores.shape)[np.arange(len(ids)), scores.argmax(axis=1)]
            supporting[rows] = np.where(scores.any(axis=1), best, -1)
        return supporting

    def search_pool(self, X: Views) -> Iterator[tuple[slice, Neighborhoods]]:
        """Yield the neighbors of X in every view, block by block."""
        check_widths(X, self._pool.widths)
        return self._pool.iterate_neighborhoods(X, self.neighbor_count, "match")

    def _reuse_ids(self, X: Views, neighbor_ids: Views) -> Iterator[tuple[slice, Neighborhoods]]:
        for rows in make_row_slices(len(X), _ROWS_PER_CALIBRATION_BLOCK):
            block = self._pool.align_columns(X[rows])
            ids = dict(neighbor_ids[rows].items())
            queries = {name: self._pool.normalize_queries(block, name) for name in ids}
            yield rows, Neighborhoods(queries, {}, ids, np.full(len(block), -1))

    def compute_block(
        self, result: Neighborhoods, logits: Logits, predicted: IndexArray
    ) -> EvidenceBlock:
        """Return the evidence on a block of samples, given their neighbors."""
        neighbor_bytes = 8 * max(self._pool.widths.values()) + 24 * NEIGHBOR_COUNT
        class_bytes = 8 * (len(self.view_names_) + 4)
        row_bytes = NEIGHBOR_COUNT * neighbor_bytes + class_bytes * logits.shape[1]
        max_rows = get_working_bytes() // (2 * get_thread_count() * row_bytes)

        def compute_task(rows: slice) -> Signals:
            return self._run_task(result.take(rows), logits[rows], predicted[rows])

        tasks = make_balanced_slices(len(logits), min(_ROWS_PER_TASK, max_rows))
        signals = Signals.concatenate(run_in_threads(compute_task, tasks))
        return EvidenceBlock(signals, result.queries, logits)

    def _run_task(self, result: Neighborhoods, logits: Logits, predicted: IndexArray) -> Signals:
        rows = np.arange(len(logits))[:, None]
        with np.errstate(over="ignore"):
            proba = softmax(logits.astype(np.float64, order="C") / self.temperature)
        by_view = [self._count_votes(result, name) for name in self.view_names_]
        votes, distances = zip(*by_view, strict=True)
        priority = proba + sum(votes)
        priority[rows[:, 0], predicted] = np.inf
        candidates, _ = take_largest(priority, _CANDIDATE_COUNT)

        candidate_proba = proba[rows, candidates]
        proba[rows, candidates[:, :-1]] = 0
        candidate_proba[:, -1] = proba.sum(axis=1)
        log_odds = compute_top_log_odds(logits.astype(np.float64, order="C"), predicted)
        log_proba = np.log(candidate_proba.clip(min=np.exp(-MAX_LOG_ODDS)))
        values: list[NDArray[np.floating]] = [
            _compress_log_odds(log_proba),
            self.rarity_[candidates],
        ]
        min_distances = np.empty((len(logits), len(self.view_names_)))
        for view, name in enumerate(self.view_names_):
            neighbor_classes = self.columns_[result.indices[name], 0]
            queries = result.queries[name]
            columns, (dense_queries,) = drop_unused_columns(queries)
            directions = self.directions_[name][:, columns][candidates]
            values += [
                np.log(votes[view][rows, candidates] + VOTE_SMOOTHING),
                _compute_proximity(distances[view], neighbor_classes, logits.shape[1])[
                    rows, candidates
                ],
                np.vecdot(directions, dense_queries[:, None]) - self.offsets_[name][candidates],
                apply_correction(self.corrections_[name], queries, candidates)
                if name in self.corrections_
                else np.zeros(candidates.shape),
            ]
            zero_rows = find_zero_rows(queries)
            for signal in values[-len(VIEW_SIGNALS) :]:
                signal[zero_rows] = 0
            # The squared distance of unit rows is twice their cosine distance.
            min_distances[:, view] = (result.self_matches < 0) * distances[view].min(axis=1) / 2
            min_distances[zero_rows, view] = np.inf
        neighbor_ids = np.stack([result.indices[name] for name in self.view_names_], axis=1)
        # In a labeled pool, only a row that was added without a label has a weight below 1.
        is_labeled_match = (result.self_matches >= 0) & (self.shares_[result.self_matches, 0] >= 1)
        return Signals(
            candidates,
            _compress_log_odds((log_odds / self.temperature).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)),
            np.stack(values, axis=2),
            self.compute_support(neighbor_ids, predicted),
            min_distances,
            np.where(is_labeled_match, self.columns_[result.self_matches, 0], -1),
            neighbor_ids,
            np.stack(distances, axis=1) / 2,
        )

    def _count_votes(self, result: Neighborhoods, name: str) -> tuple[Float64Array, Float64Array]:
        """Return a view's votes (n_samples, n_classes) and squared distances (n_samples, k)."""
        ids, queries = result.indices[name], result.queries[name]
        neighbors = gather_neighbors(queries, self._pool.indexes[name].rows, ids)
        weights, distances = compute_kriging_weights(*neighbors, self.noise_[ids])
        weights[find_zero_rows(queries)] = 0
        votes = self.pool_classes.sum_weights(ids, weights, len(self.rarity_))
        return votes.clip(min=0), distances


def _join_views(blocks: Sequence[Mapping[str, np.ndarray]]) -> Views:
    return Views({name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]})


def _compute_proximity(
    distances: Float64Array, neighbor_classes: IndexArray, class_count: int
) -> Float64Array:
    """Return 0 for the nearest neighbor's class, down to -1 for the last neighbor's distance."""
    gaps = distances - distances.min(axis=1, keepdims=True)
    last_gaps = gaps[:, -1:]
    class_gaps = last_gaps + sum_by_class_rank(
        neighbor_classes, gaps - last_gaps, np.ones(1), class_count
    )
    return -class_gaps / (gaps.max(axis=1, keepdims=True) + 1e-8)


def _compress_log_odds(log_odds: Float64Array) -> Float64Array:
    return _LINEAR_RANGE * np.arcsinh(log_odds / _LINEAR_RANGE)
