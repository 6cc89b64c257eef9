"""The detector's models: how they are fitted, and how they score a block of rows."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit, logit

from rashomon_rep._evidence import (
    LABEL_LOG_ODDS,
    ClassModel,
    EvidenceBlock,
    EvidenceEstimator,
    HeldOutSet,
    OodModel,
    SignalFusion,
    Signals,
)
from rashomon_rep._utils import BoolArray, Float64Array, IndexArray, RandomSeed, find_zero_rows
from rashomon_rep.detection.calibration_rows import CalibrationRows
from rashomon_rep.detection.feedback import Feedback
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.views import Views

LABEL_SIGNAL = "reference_label"
OOD_SIGNAL = "ood"


class ScoringModel(EvidenceEstimator):
    """Base class of the detector. A target of -1 marks an out-of-distribution (OOD) row.

    ``ood_model_``, ``class_model_`` and ``calibration_rows_`` are None if loaded from a file of
    format 1 or 2. ``feedback_`` is None until ``add_reference`` is called.
    """

    random_state: RandomSeed
    ood_prior_: float
    ood_model_: OodModel | None
    class_model_: ClassModel | None
    calibration_rows_: CalibrationRows | None
    feedback_: Feedback | None

    def _fit_models(self, held_out: HeldOutSet, is_fit_row: BoolArray) -> CalibrationRows:
        """Fit every model on the rows of ``is_fit_row``, and return all rows with their scores.

        The scores of the fitted rows have leave-one-out corrections.
        """
        self.feedback_ = None
        is_ood = held_out.calibration.targets < 0
        fit_set, block = self._fit_evidence(held_out.take(is_fit_row & ~is_ood))
        class_model = ClassModel(held_out.trusts_pool_labels, self.random_state)
        self.class_model_ = class_model.fit(self.evidence_, block, fit_set.targets)
        self._fit_fusion(block, fit_set.targets, class_model.correction_weights)

        is_fitted = is_fit_row & self._find_nonzero_rows(held_out.calibration.X)
        groups = [np.flatnonzero(is_fitted & ~is_ood)]
        blocks = [block]
        if len(ood_rows := np.flatnonzero(is_fitted & is_ood)):
            X, ids = held_out.calibration.X[ood_rows], held_out.neighbor_ids[ood_rows]
            for rows, ood_block in self._iterate_blocks(X, ids):
                groups.append(ood_rows[rows])
                blocks.append(ood_block)
        classifier_view = self._find_classifier_view(block.signals, fit_set.targets)
        self.ood_model_ = ood_model = OodModel().fit(
            self.evidence_, class_model.probes_, block, fit_set.targets, classifier_view
        )
        if len(ood_rows):
            ratios = ood_model.fit_labeled_rows(self.evidence_, blocks)
        else:
            ratios = [ood_model.predict(self.evidence_, block)]
        if self.ood_prior_:
            self._append_signal(OOD_SIGNAL, 1.0)

        scores = list(map(self._combine_scores, blocks, ratios))
        self.typical_terms_ = scores[0].terms.mean(axis=0)
        others = np.flatnonzero(~is_fitted)
        X, ids = held_out.calibration.X[others], held_out.neighbor_ids[others]
        for _, other_block, other_scores in self._iterate_scores(X, ids):
            blocks.append(other_block)
            scores.append(other_scores)
        order = np.concatenate([*groups, others])
        targets = held_out.calibration.targets[order]
        return CalibrationRows().fit(
            blocks, RowScores.concatenate(scores), targets, is_fit_row[order]
        )

    def _fit_fusion(
        self, block: EvidenceBlock, targets: IndexArray, other_correction_weights: Float64Array
    ) -> None:
        """Set ``fusion_``, ``signal_names_`` and ``weights_``, and drop the unused corrections."""
        self.fusion_ = SignalFusion().fit(block.signals, targets)
        candidate_weight, classifier_weight, _ = self.fusion_.blend_
        self.signal_names_ = self.evidence_.signal_names
        self.weights_ = np.append(classifier_weight, candidate_weight * self.fusion_.weights_)
        correction_weights = self.weights_[block.signals.get_slice("correction")]
        self.evidence_.drop_unused_corrections(correction_weights + other_correction_weights)
        if self._trusts_pool_labels():
            self._append_signal(LABEL_SIGNAL, LABEL_LOG_ODDS)

    def _trusts_pool_labels(self) -> bool:
        return self.class_model_ is not None and self.class_model_.trusts_pool_labels

    def _find_classifier_view(self, signals: Signals, targets: IndexArray) -> str | None:
        """Return the anchor if the caller chose it, else the view that most shares the errors."""
        names = self.evidence_.view_names_
        if self._has_explicit_anchor() and self.anchor_ in names:
            return self.anchor_
        is_error = signals.candidates[:, 0] != targets
        return names[signals.support[is_error].sum(axis=0).argmax()]

    def _has_explicit_anchor(self) -> bool:
        return self.anchor is not None or self.estimator is not None

    def _append_signal(self, name: str, weight: float) -> None:
        self.signal_names_ += (name,)
        self.weights_ = np.append(self.weights_, weight)

    def _find_nonzero_rows(self, X: Views) -> BoolArray:
        pool = self.evidence_.pool
        X = pool.align_columns(X)
        is_nonzero = np.ones(len(X), bool)
        for name in pool.indexes:
            is_nonzero[find_zero_rows(pool.normalize_queries(X, name))] = False
        return is_nonzero

    def _score_rows(self, X: Views, neighbor_ids: Views | None = None) -> RowScores:
        """Score X with one search in each view, or with none if ``neighbor_ids`` is set."""
        blocks = [scores for _, _, scores in self._iterate_scores(X, neighbor_ids)]
        return RowScores.concatenate(blocks or [self._make_empty_scores()])

    def _iterate_scores(
        self, X: Views, neighbor_ids: Views | None = None
    ) -> Iterator[tuple[slice, EvidenceBlock, RowScores]]:
        for rows, block in self._iterate_blocks(X, neighbor_ids):
            yield rows, block, self._apply_feedback(block, self._score_block(block))

    def _apply_feedback(self, block: EvidenceBlock, scores: RowScores) -> RowScores:
        if self.feedback_ is None or not len(self.feedback_.labels_):
            return scores
        signals = block.signals
        matches = self.feedback_.find_matches(
            block.queries, signals.neighbor_ids, signals.neighbor_distances
        )
        if self._trusts_pool_labels():
            # A pool row's own label outranks that of a near duplicate.
            matches.ratios[signals.matched_classes >= 0] = np.inf
        return self.feedback_.apply_labels(matches, scores, self._can_change_labels())

    def _can_change_labels(self) -> bool:
        return False

    def _score_block(self, block: EvidenceBlock) -> RowScores:
        if self.ood_model_ is None:
            return self._combine_scores(block, np.full(len(block.logits), -np.inf))
        return self._combine_scores(block, self.ood_model_.predict(self.evidence_, block))

    def _combine_scores(self, block: EvidenceBlock, ood_log_odds: Float64Array) -> RowScores:
        """Multiply P(correct | in distribution) by P(in distribution)."""
        predicted, terms = self._compute_conditional_terms(block)
        if self._trusts_pool_labels():
            # The OOD model excludes a matching pool row, whose label shows that it has a class.
            ood_log_odds = ood_log_odds - LABEL_LOG_ODDS * (block.signals.matched_classes >= 0)
        conditional = terms.sum(axis=1)
        posterior = ood_log_odds + logit(self.ood_prior_)
        if self.ood_prior_:
            # logit(expit(a) * expit(-b)) = a - softplus(b + softplus(a)).
            ood_terms = -np.logaddexp(0, posterior + np.logaddexp(0, conditional))
            terms = np.insert(terms, -1, ood_terms, axis=1)
        ood_proba = expit(posterior)
        return RowScores(
            predicted,
            terms,
            ood_log_odds,
            ood_proba,
            expit(conditional),
            expit(terms.sum(axis=1)),
            ood_proba > 0.5,
            block.signals.distances,
            np.full(len(predicted), -1),
            np.zeros(len(predicted)),
        )

    def _compute_conditional_terms(self, block: EvidenceBlock) -> tuple[IndexArray, Float64Array]:
        """Return the predicted columns, and the terms of their log-odds if in distribution."""
        signals = block.signals
        predicted = signals.candidates[:, 0].copy()
        terms = self.fusion_.compute_terms(signals)
        penalties = self._compute_outlier_penalties(signals, terms.sum(axis=1))
        terms[:, :-1][:, signals.get_slice("nearest")] -= penalties
        if LABEL_SIGNAL not in self.signal_names_:
            return predicted, terms
        # The other signals exclude a matching pool row, so its label is independent evidence.
        signs = np.where(signals.matched_classes == predicted, 1, -1)
        label_weight = self.weights_[self.signal_names_.index(LABEL_SIGNAL)]
        label_terms = label_weight * signs * (signals.matched_classes >= 0)
        return predicted, np.insert(terms, -1, label_terms, axis=1)

    def _compute_outlier_penalties(self, signals: Signals, log_odds: Float64Array) -> Float64Array:
        """Return the reduction of ``log_odds``, divided among each row's outlying views.

        The weights were fitted on no outlier, so a monotonic map caps its odds at 1 / n_classes.
        """
        is_outlier = self.evidence_.find_outliers(signals)
        excess = np.logaddexp(0, log_odds + np.log(len(self.classes_)))
        return excess[:, None] * (is_outlier / is_outlier.sum(axis=1, keepdims=True).clip(min=1))

    def _suggest_classes(
        self, block: EvidenceBlock, scores: RowScores
    ) -> tuple[IndexArray, Float64Array] | None:
        """Return the class model's columns, and their probabilities if in distribution."""
        if self.class_model_ is None:
            return None
        columns, log_odds = self.class_model_.predict_top(self.evidence_, block)
        return columns, expit(log_odds)

    def _make_empty_scores(self) -> RowScores:
        empty = np.empty(0)
        return RowScores(
            predicted=np.empty(0, np.intp),
            terms=np.empty((0, len(self.signal_names_) + 1)),
            ood_log_odds=empty,
            ood_proba=empty,
            conditional_proba=empty,
            correct_proba=empty,
            is_rejected=np.empty(0, bool),
            distances=np.empty((0, len(self.evidence_.view_names_))),
            feedback_index=np.empty(0, np.intp),
            feedback_weight=empty,
        )
