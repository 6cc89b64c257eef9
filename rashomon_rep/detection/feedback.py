"""Labels of added rows, which override the evidence for the same input and its near duplicates.

One row among a sample's neighbors rarely outvotes the classifier, and a pool row is never its own
neighbor. So these labels are applied to the scores, after the evidence.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from scipy.spatial import KDTree
from scipy.special import log_softmax, logit
from sklearn.base import BaseEstimator

from rashomon_rep._classifier import LabelArray
from rashomon_rep._utils import (
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    find_zero_rows,
    get_thread_count,
    get_working_bytes,
    make_row_slices,
    run_in_threads,
    to_numpy,
)
from rashomon_rep.detection.diagnosis import REASONS, Diagnosis
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.neighbors.extended import stack_rows
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.neighbors.rows import UnitRows

type Distances = NDArray[np.floating]
type RowsByView = Mapping[str, UnitRows]

# A ratio is a sample's distance to a labeled row, over its distance to the original pool. These
# are the ratios at which a label's weight reaches 0: for one of the classes, and for any other.
_MAX_RATIOS = (1.0, 1.1)
# One view in which an edit moves a sample far must not veto the others.
_MAX_VIEW_RATIO = 2.0
_WEIGHT_EXPONENT = 8
_MAX_WEIGHT = 1 - 1e-6
# The fraction of calibration rows that may be within reach of a label other than their own.
_MAX_CONFLICT_FRACTION = 0.005
# In a cluster of near duplicates, this quantile of nearest-neighbor distances is the denominator.
_MIN_DISTANCE_QUANTILE = 0.25
# A neighbor is a duplicate of the labeled row if their distances agree within this fraction.
_DUPLICATE_TOLERANCE = 0.005
_FLOAT32_ERROR = 1e-6
_SKETCH_WIDTH = 8
_MAX_BLOCK_ROWS = 128


class FeedbackMatches(NamedTuple):
    """The labeled row that is nearest to each sample. All have shape (n_samples,)."""

    indices: IndexArray
    ratios: Float64Array
    is_exact: BoolArray


class Feedback(BaseEstimator):
    """The added rows that have labels. Each input occurs once, with its latest label.

    Attributes
    ----------
    rows_ : dict of arrays of shape (n_labeled, width)
        Unit or all-zero rows, by view.
    labels_, columns_, positions_ : ndarray of shape (n_labeled,)
        A column is -1 where the label is not one of the classifier's. Positions continue from the
        original pool, and count every row that was passed to ``add_reference``.
    pool_positions_ : ndarray of shape (n_appended,)
        The position of each row that was appended to the evidence's pool.
    original_count_, next_position_ : int
    match_distances_, min_distances_ : ndarray of shape (n_views,)
    max_ratios_ : ndarray of shape (2,)
    """

    def fit(self, pool: Pool, rows: RowsByView, nearest_distances: Distances) -> Self:
        """Start with no labels, given calibration rows and their distances (n_rows, n_views)."""
        self.rows_ = {name: view[:0].copy() for name, view in rows.items()}
        self.labels_ = np.empty(0, object)
        self.columns_ = self.positions_ = self.pool_positions_ = np.empty(0, np.intp)
        self.original_count_ = self.next_position_ = int(pool.n_rows)
        self.match_distances_ = np.array([pool.match_distances[name] for name in rows])
        self.match_distances_ += _FLOAT32_ERROR
        self.min_distances_ = np.quantile(nearest_distances, _MIN_DISTANCE_QUANTILE, axis=0)
        self.max_ratios_ = np.array(_MAX_RATIOS)
        return self

    def add_positions(self, is_appended: BoolArray) -> Self:
        """Return a copy that counts more rows, some of which the evidence's pool now holds."""
        feedback = copy.copy(self)
        positions = self.next_position_ + np.flatnonzero(is_appended)
        feedback.pool_positions_ = np.append(self.pool_positions_, positions)
        feedback.next_position_ += len(is_appended)
        return feedback

    def add_labels(
        self, rows: RowsByView, labels: LabelArray, columns: IndexArray, positions: IndexArray
    ) -> Self:
        """Return a copy with these distinct rows, which replace any duplicates of them."""
        is_kept = self.find_last_duplicates(self.rows_, rows) < 0
        feedback = copy.copy(self)
        feedback.rows_ = {
            name: stack_rows([view[is_kept], rows[name]]) for name, view in self.rows_.items()
        }
        feedback.labels_ = np.concatenate([self.labels_[is_kept], labels], dtype=object)
        feedback.columns_ = np.append(self.columns_[is_kept], columns)
        feedback.positions_ = np.append(self.positions_[is_kept], positions)
        return feedback

    def find_last_duplicates(self, queries: RowsByView, rows: RowsByView) -> IndexArray:
        """Return the last of ``rows`` that each query matches in every view, or -1."""
        query_count, row_count = (next(iter(views.values())).shape[0] for views in (queries, rows))
        last = np.full(query_count, -1)
        if not query_count or not row_count:
            return last
        query_sketches, row_sketches = self._sketch_rows(queries, rows)
        tree = KDTree(row_sketches)
        for block in _make_blocks(query_count, row_count):
            lists = tree.query_ball_point(query_sketches[block], 1, p=np.inf)
            candidates = np.unique(np.concatenate(lists)).astype(np.intp)
            selected = {name: view[candidates] for name, view in rows.items()}
            is_close = np.ones((len(lists), len(candidates)), bool)
            for view, distances in enumerate(iterate_distances(queries, block, selected)):
                is_close &= distances <= self.match_distances_[view]
            last[block] = np.where(is_close, candidates, -1).max(axis=1, initial=-1)
        return last

    def _sketch_rows(self, queries: RowsByView, rows: RowsByView) -> list[Float32Array]:
        """Project both sets on a few directions, so that duplicates differ by at most 1 in each."""
        directions = {}
        for (name, view), limit in zip(rows.items(), self.match_distances_, strict=True):
            # Random combinations of the rows point where the rows vary most.
            weights = np.random.default_rng(0).standard_normal((view.shape[0], _SKETCH_WIDTH))
            combinations = view.T @ (weights - weights.mean(axis=0)).astype(np.float32)
            # Twice the Euclidean distance of duplicates leaves a margin for rounding.
            radius = np.float32(2 * np.sqrt(2 * limit))
            norms = np.linalg.norm(combinations, axis=0).clip(min=1e-6)
            directions[name] = combinations / (radius * norms)
        return [np.hstack([side[n] @ directions[n] for n in rows]) for side in (queries, rows)]

    def find_matches(
        self,
        queries: RowsByView,
        neighbor_ids: Int32Array,
        neighbor_distances: Distances,
        *,
        targets: IndexArray | None = None,
    ) -> FeedbackMatches:
        """Find each query's nearest labeled row, given its pool neighbors (n, n_views, k).

        With the calibration rows' ``targets``, an exact match with the same label is skipped: it
        may be the row itself. One with another label is an error that new inputs would also have.
        """
        limits = self.match_distances_
        is_usable = np.ones(neighbor_distances.shape[:2], bool)
        for view, name in enumerate(self.rows_):
            is_usable[find_zero_rows(queries[name]), view] = False
        is_original = neighbor_ids < self.original_count_
        scales = self._find_denominators(neighbor_distances, is_original).astype(np.float32)
        indices = np.empty(len(scales), np.intp)

        def match_block(block: slice) -> None:
            totals = np.zeros((len(indices[block]), len(self.columns_)), np.float32)
            is_close = np.ones(totals.shape, bool)
            for view, distances in enumerate(iterate_distances(queries, block, self.rows_)):
                is_close &= distances <= np.float32(limits[view])
                ratios = np.divide(distances, scales[block, view, None], out=distances)
                ratios.clip(max=_MAX_VIEW_RATIO, out=ratios)
                ratios[~is_usable[block, view]] = 0
                totals += np.square(ratios, out=ratios)
            totals[is_close] -= 1
            if targets is not None:
                totals[is_close & (targets[block, None] == self.columns_)] = np.inf
            indices[block] = totals.argmin(axis=1)

        run_in_threads(match_block, _make_blocks(len(indices), len(self.columns_)))
        # In float32, a row's rounding would depend on its batch.
        differences = (
            queries[name].astype(np.float64) - view[indices] for name, view in self.rows_.items()
        )
        exact = np.column_stack([(rows * rows).sum(axis=1) / 2 for rows in differences])
        is_exact = (exact <= limits).all(axis=1)
        gaps = np.abs(neighbor_distances - exact[:, :, None])
        is_other = is_original & (gaps > _DUPLICATE_TOLERANCE * exact[:, :, None])
        view_ratios = exact / self._find_denominators(neighbor_distances, is_other)
        squares = np.sum(is_usable * view_ratios.clip(max=_MAX_VIEW_RATIO) ** 2, axis=1)
        joint_ratios = np.sqrt(squares / is_usable.sum(axis=1).clip(min=1))
        is_skipped = is_exact & (targets is not None and targets == self.columns_[indices])
        joint_ratios[~is_usable.any(axis=1) | is_skipped] = np.inf
        return FeedbackMatches(indices, joint_ratios, is_exact & ~is_skipped)

    def fit_max_ratios(self, matches: FeedbackMatches, targets: IndexArray) -> None:
        """Limit the labels' reach, so that they rarely contradict a calibration row's label."""
        columns = self.columns_[matches.indices]
        conflict_count = 1 + int(_MAX_CONFLICT_FRACTION * len(targets))
        max_ratios = []
        for max_ratio, has_kind in zip(_MAX_RATIOS, (columns >= 0, columns < 0), strict=True):
            ratios = np.sort(matches.ratios[has_kind & (columns != targets)])
            max_ratios.append(ratios[conflict_count:].min(initial=max_ratio))
        self.max_ratios_ = np.array(max_ratios)

    def apply_labels(
        self, matches: FeedbackMatches, scores: RowScores, can_change_labels: bool
    ) -> RowScores:
        """Mix each match's label into ``scores``, and add the change to their terms."""
        columns = self.columns_[matches.indices]
        is_known, is_confirmed = columns >= 0, columns == scores.predicted
        # An incorrect confirmation hides an error, so it has half the reach of a correction.
        max_ratios = np.where(is_known, *self.max_ratios_) / (1 + is_confirmed)
        weights = 1 - np.minimum(matches.ratios / (max_ratios + 1e-12), 1) ** _WEIGHT_EXPONENT
        weights[matches.is_exact] = 1
        # A label either outweighs all other evidence or is ignored, so it is always the argmax.
        is_applied = (_MAX_WEIGHT * weights > 0.5) & ~scores.is_invalid
        weights *= _MAX_WEIGHT * is_applied

        is_changed = is_applied & is_known & ~is_confirmed & can_change_labels
        class_weights = weights * is_known
        conditional = (1 - class_weights) * scores.conditional_proba + weights * is_confirmed
        conditional[is_changed] = weights[is_changed]
        ood_proba = (1 - weights) * scores.ood_proba + weights * ~is_known
        proba = np.where(is_applied, conditional * (1 - ood_proba), scores.correct_proba)
        terms = np.zeros(len(proba))
        log_odds = logit(proba[is_applied].clip(1e-300, 1 - 1e-15))
        terms[is_applied] = log_odds - scores.terms[is_applied].sum(axis=1)
        return scores._replace(
            predicted=np.where(is_changed, columns, scores.predicted),
            terms=np.insert(scores.terms, -1, terms, axis=1),
            ood_proba=ood_proba,
            conditional_proba=conditional,
            correct_proba=proba,
            is_rejected=np.where(is_applied, ~is_confirmed & ~is_changed, scores.is_rejected),
            feedback_index=np.where(is_applied, matches.indices, -1),
            feedback_weight=weights,
        )

    def update_log_proba(self, log_proba: Float64Array, scores: RowScores) -> None:
        """Mix the labels that ``scores`` matched into ``log_proba``, as ``apply_labels`` does."""
        rows = np.flatnonzero(np.append(self.columns_, -1)[scores.feedback_index] >= 0)
        if not len(rows):
            return
        columns, weights = self.columns_[scores.feedback_index[rows]], scores.feedback_weight[rows]
        block = log_proba[rows]
        labeled = np.arange(len(rows)), columns
        block[labeled] = np.where(block.argmax(axis=1) == columns, block[labeled], -np.inf)
        block = log_softmax(block, axis=1) + np.log1p(-weights)[:, None]
        block[labeled] = np.logaddexp(block[labeled], np.log(weights))
        log_proba[rows] = block

    def update_diagnosis(
        self, diagnosis: Diagnosis, scores: RowScores, class_count: int
    ) -> Diagnosis:
        """Suggest the matched labels, and convert the neighbors' pool indices to positions.

        A label outside the classes has the column ``class_count`` plus its index in ``labels_``.
        """
        suggested, proba, positions, reasons = copy.deepcopy(diagnosis)
        is_added = positions >= self.original_count_
        positions[is_added] = self.pool_positions_[positions[is_added] - self.original_count_]
        rows = np.flatnonzero(scores.feedback_index >= 0)
        indices = scores.feedback_index[rows]
        columns = self.columns_[indices]
        suggested[rows] = np.where(columns < 0, class_count + indices, columns)
        is_predicted = columns == scores.predicted[rows]
        proba[rows] = np.where(
            is_predicted, scores.correct_proba[rows], scores.feedback_weight[rows]
        )
        positions[rows] = self.positions_[indices]
        causes = [REASONS.index(name) for name in ("ood", "low_confidence", "neighbor_conflict")]
        reasons[rows] = np.select([columns < 0, is_predicted], causes[:2], causes[2])
        return Diagnosis(suggested, proba, positions, reasons)

    def _find_denominators(self, distances: Distances, is_eligible: BoolArray) -> Float64Array:
        nearest = np.where(is_eligible, distances, distances[:, :, -1:]).min(axis=2)
        return np.maximum(nearest, self.min_distances_ + _FLOAT32_ERROR)


def _make_blocks(query_count: int, row_count: int) -> list[slice]:
    row_bytes = 64 * get_thread_count() * max(1, row_count)
    return make_row_slices(query_count, min(_MAX_BLOCK_ROWS, get_working_bytes() // row_bytes))


def iterate_distances(
    queries: RowsByView, block: slice, rows: RowsByView
) -> Iterator[Float32Array]:
    """Yield each view's cosine distances (n_queries, n_rows). Two all-zero rows are equal."""
    for name, right in rows.items():
        left = queries[name][block]
        left_norms, right_norms = (
            (side * side).sum(axis=1) if issparse(side) else np.vecdot(side, side)
            for side in (left, right)
        )
        distances = to_numpy(-left @ right.T)
        distances += left_norms[:, None] / 2
        distances += right_norms / 2
        yield distances
