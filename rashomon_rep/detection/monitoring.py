"""The detector's methods for a deployed model: performance estimates and feedback."""

import copy
import threading
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._classifier import LabelArray, check_fraction
from rashomon_rep._evidence import EvidenceBlock, PoolClasses, PoolEvidence, check_same_models
from rashomon_rep._utils import (
    ArrayInput,
    Float64Array,
    IndexArray,
    find_zero_rows,
    reset_after_fork,
)
from rashomon_rep.detection.calibration_rows import CalibrationRows
from rashomon_rep.detection.diagnosis import read_pool_ids
from rashomon_rep.detection.feedback import Feedback, FeedbackMatches
from rashomon_rep.detection.feedback_inputs import (
    concatenate_labels,
    extend_ids,
    read_labeled_indices,
    read_reviewed_labels,
)
from rashomon_rep.detection.ood_labels import OodLabel
from rashomon_rep.detection.performance import (
    PerformanceEstimate,
    estimate_batch_performance,
    get_drift_features,
)
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.detection.scoring import ScoringModel
from rashomon_rep.views import Views, ViewsLike, check_widths

FEEDBACK_SIGNAL = "feedback"
# Below 1, so that a labeled pool does not mistake a predicted class for a label.
_MAX_PREDICTED_WEIGHT = 0.999
# One lock for all detectors, because an estimator that holds a lock cannot be pickled.
_update_lock = reset_after_fork(threading.RLock())


class MonitoredModel(ScoringModel):
    """Base class of the detector. Fitted attributes are replaced together, and never mutated."""

    max_risk: float | None
    rejection_rate: float | None
    ood_label: OodLabel
    threshold_: float
    pool_ids_: NDArray[np.generic] | None

    def estimate_performance(
        self,
        X: ViewsLike,
        *,
        labeled_indices: ArrayInput | None = None,
        labels: ArrayInput | None = None,
        confidence_level: float = 0.9,
    ) -> PerformanceEstimate:
        """Estimate the accuracy on a batch, and test it for drift from the calibration rows.

        Parameters
        ----------
        X : Views
        labeled_indices : array-like of shape (n_labeled,), optional
            The positions in X of a uniformly random sample of its rows, or a mask of X. With
            them, the interval is valid under any drift.
        labels : array-like of shape (n_labeled,), optional
            Their true labels. Any label outside ``classes_`` counts as an error.
        confidence_level : float, default=0.9

        Returns
        -------
        PerformanceEstimate
        """
        X = self._check_input(X)
        model = self._get_snapshot()
        rows = model._get_calibration_rows("estimate_performance")
        confidence_level = check_fraction("confidence_level", confidence_level)
        if not len(X):
            raise ValueError("X must have at least one row to estimate performance on, got 0.")
        if (labeled_indices is None) != (labels is None):
            raise ValueError(
                "labeled_indices and labels must both be set or both be None, got "
                f"{'labels' if labels is None else 'labeled_indices'}=None."
            )
        indices = targets = np.empty(0, np.intp)
        if labeled_indices is not None and labels is not None:
            indices = read_labeled_indices(labeled_indices, len(X))
            targets, _ = model._read_reviewed_labels(X[indices], labels)
        calibration = model._score_calibration_rows(rows)
        batch, drift_features = model._score_batch(X)
        if not model._can_change_labels():
            calibration, batch = calibration.mask_invalid_labels(), batch.mask_invalid_labels()
        return estimate_batch_performance(
            calibration,
            rows.targets_,
            batch,
            (get_drift_features(rows.scores), drift_features),
            model.threshold_,
            (indices, targets),
            confidence_level,
        )

    def add_reference(self, X: ViewsLike, labels: ArrayInput | None = None) -> Self:
        """Add rows to the pool without refitting the weights, and update ``threshold_``.

        A label decides the result for the same input and its near duplicates, and replaces any
        earlier label of that input. A call that raises changes nothing, and other threads see
        either none of the rows or all. ``fit`` and ``clone`` discard added rows.

        Parameters
        ----------
        X : Views
            Every embedding of the pool. Without ``labels``, also the classifier's output.
        labels : array-like of shape (n_samples,), optional
            The true labels, which may include ``ood_label`` and classes that the classifier lacks.

        Returns
        -------
        self
        """
        X = self._check_input(X)
        with _update_lock:
            model = self._get_snapshot()
            model._add_rows(X, labels)
            self.__dict__.update(vars(model))
        return self

    def _get_snapshot(self) -> Self:
        """Return a shallow copy, whose attributes no other thread can replace during a call."""
        return copy.copy(self)

    def _fit_threshold(self, rows: CalibrationRows, scores: RowScores) -> float:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _get_calibration_rows(self, method: str) -> CalibrationRows:
        if self.calibration_rows_ is None:
            raise ValueError(
                f"{method} needs the calibration rows, which a file of format 1 or 2 does not "
                "store. Refit the detector: set_params(reference=...), then fit."
            )
        return self.calibration_rows_

    def _score_batch(self, X: Views) -> tuple[RowScores, Float64Array]:
        """Return the scores, and the drift features that the rows would have without feedback.

        No calibration row is scored by its own label, so a returning input would look like drift.
        """
        score_blocks, feature_blocks = [], []
        for _, block, scores in self._iterate_scores(X):
            features = get_drift_features(scores)
            if (has_feedback := (scores.feedback_index >= 0) & ~scores.is_invalid).any():
                signals, queries, logits = block.take(has_feedback)
                signals = signals._replace(matched_classes=np.full(len(logits), -1))
                unlabeled = self._score_block(EvidenceBlock(signals, queries, logits))
                features[has_feedback] = get_drift_features(unlabeled)
            score_blocks.append(scores)
            feature_blocks.append(features)
        return RowScores.concatenate(score_blocks), np.concatenate(feature_blocks)

    def _get_suggested_labels(self, columns: IndexArray) -> LabelArray:
        """Return the labels that ``columns``, from ``Feedback.update_diagnosis``, index."""
        if self.feedback_ is None or (columns < len(self.column_classes_)).all():
            return self.column_classes_
        return concatenate_labels(self.column_classes_, self.feedback_.labels_)

    def _read_reviewed_labels(self, X: Views, labels: ArrayInput) -> tuple[IndexArray, LabelArray]:
        result = read_reviewed_labels(labels, self.column_classes_, len(X), self.ood_label)
        self._check_label_alignment(X, labels, None, "labels")
        return result

    def _add_rows(self, X: Views, labels: ArrayInput | None) -> None:
        calibration = self._get_calibration_rows("add_reference")
        old, pool = self.evidence_, self.evidence_.pool
        self._check_parameters()
        check_widths(X, pool.widths)
        reviewed = None if labels is None else self._read_reviewed_labels(X, labels)
        if not len(X):
            return
        classes = (
            self._predict_added_classes(X)
            if reviewed is None
            else PoolClasses.from_labels(reviewed[0])
        )
        # A duplicate is close in every view, so one search finds it.
        narrowest = min(pool.widths, key=pool.widths.__getitem__)
        blocks = pool.iterate_neighborhoods(X, 1, "match", searched_views=[narrowest])
        pool_matches = np.concatenate([result.self_matches for _, result in blocks])
        if self._checks_view_models and (reviewed is None or reviewed[0].min() >= 0):
            check_same_models(pool, X)
        rows = {name: pool.normalize_queries(pool.align_columns(X), name) for name in pool.widths}
        nearest_distances = calibration.neighbor_distances_[:, :, 0]
        feedback = self.feedback_ or Feedback().fit(pool, calibration.rows_, nearest_distances)

        is_last = feedback.find_last_duplicates(rows, rows) == np.arange(len(X))
        # The evidence needs a class, and a direction in every view.
        is_usable = is_last & (classes.columns[:, 0] >= 0)
        for view in rows.values():
            is_usable[find_zero_rows(view)] = False
        is_appended = is_usable & (pool_matches < 0)
        is_relabeled = is_usable & (pool_matches >= 0) & (reviewed is not None)
        ids = np.where(is_appended, pool.n_rows + is_appended.cumsum() - 1, pool_matches)
        is_set = is_appended | is_relabeled
        self.evidence_ = old.extend(
            {name: view[is_appended] for name, view in rows.items()},
            ids[is_set],
            PoolClasses(classes.columns[is_set], classes.weights[is_set]),
        )
        self.pool_ids_ = extend_ids(self.pool_ids_, read_pool_ids(X), len(X))
        if reviewed is not None:
            last = np.flatnonzero(is_last)
            last_rows = {name: view[last] for name, view in rows.items()}
            columns, names = reviewed
            positions = feedback.next_position_ + last
            feedback = feedback.add_labels(last_rows, names[last], columns[last], positions)
        self.feedback_ = feedback.add_positions(is_appended)
        self._update_calibration(old, ids[is_relabeled])

    def _predict_added_classes(self, X: Views) -> PoolClasses:
        logits = (self._read_logits(X, rows, is_pool=True) for rows in self._make_blocks(X))
        columns, weights = PoolClasses.from_logits(logits, self.evidence_.temperature)
        return PoolClasses(columns, _MAX_PREDICTED_WEIGHT * weights / weights.sum(axis=1).max())

    def _update_calibration(self, old: PoolEvidence, relabeled_ids: IndexArray) -> None:
        """Score the calibration rows against the new pool, and set the threshold again."""
        assert self.calibration_rows_ is not None
        assert self.feedback_ is not None

        def score_block(evidence: PoolEvidence, block: EvidenceBlock) -> RowScores:
            model = self._get_snapshot()
            model.evidence_ = evidence
            return model._score_block(block)

        self.calibration_rows_ = rows = self.calibration_rows_.rescore(
            old, self.evidence_, relabeled_ids, score_block, self.ood_prior_
        )
        if len(self.feedback_.labels_) and FEEDBACK_SIGNAL not in self.signal_names_:
            self._append_signal(FEEDBACK_SIGNAL, 1.0)
            self.typical_terms_ = np.insert(self.typical_terms_, -1, 0)
        scores = self._score_calibration_rows(rows, is_fitting=True)
        if self.max_risk is not None or self.rejection_rate is not None:
            self.threshold_ = self._fit_threshold(rows, scores)

    def _score_calibration_rows(self, rows: CalibrationRows, is_fitting: bool = False) -> RowScores:
        """Return their scores with feedback. A row's own label is ignored, if it was added."""
        if self.feedback_ is None or not len(self.feedback_.labels_):
            return rows.scores
        matches = self.feedback_.find_matches(
            rows.rows_, rows.neighbor_ids_, rows.neighbor_distances_, targets=rows.targets_
        )
        if is_fitting:
            fit_matches = FeedbackMatches._make(field[rows.is_fit_row_] for field in matches)
            self.feedback_.fit_max_ratios(fit_matches, rows.targets_[rows.is_fit_row_])
        return self.feedback_.apply_labels(matches, rows.scores, self._can_change_labels())
