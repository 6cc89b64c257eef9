"""The detector behind ``SelectiveClassifier``, which also classifies."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np

from rashomon_rep._classifier import CalibrationSet, LabelArray, Logits, Weights, as_column
from rashomon_rep._evidence import EvidenceBlock, HeldOutSet, Signals
from rashomon_rep._utils import ArrayInput, BoolArray, Float64Array, IndexArray
from rashomon_rep.detection.calibration_rows import CalibrationRows
from rashomon_rep.detection.detector import FailureDetector
from rashomon_rep.detection.diagnosis import REASONS, Diagnosis, Table
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.views import Views, ViewsLike

# An optional 1-D entry of X: the class column of the estimator's label, which is otherwise the
# argmax of its output. -1 marks a label outside `classes`. Such a row scores 0 and is flagged.
ESTIMATOR_COLUMN_ENTRY = "estimator_column"
_CLASS_MODEL_SIGNAL = "class_model"
_MIN_FIT_ROWS = 500


@dataclass(eq=False, repr=False)
class SelectiveDetector(FailureDetector):
    """A ``FailureDetector`` with class probabilities, which can replace the classifier's labels.

    Parameters
    ----------
    refine_predictions : bool, default=True
        Whether ``predict_class``, the scores, the flags and ``max_risk`` describe the argmax of
        ``predict_proba``. Otherwise they describe the classifier's label.
    anchor : str or int, optional
        The classifier's embedding. None means that no view is.
    """

    # SelectiveClassifier embeds the pool and X itself, so an unrelated batch is OOD.
    _checks_view_models = False

    _: KW_ONLY
    refine_predictions: bool = True

    def predict_class(self, X: ViewsLike) -> LabelArray:
        """Return the labels that the scores describe, of shape (n_samples,)."""
        X = self._check_input(X)
        if not self.is_refined_:
            return self._predict_labels(X)
        return self.column_classes_[self._get_snapshot()._score_rows(X).predicted]

    def predict_log_proba(self, X: ViewsLike) -> Float64Array:
        """Return log P(class | in distribution), with the columns in the order of ``classes_``."""
        X = self._check_input(X)
        model = self._get_snapshot()
        order = self.column_classes_.argsort()
        log_proba = np.empty((len(X), len(order)))
        for rows, block in model._iterate_blocks(X):
            log_proba[rows] = model._predict_block_log_proba(block)[:, order]
        return log_proba

    def predict_proba(self, X: ViewsLike) -> Float64Array:
        """Return P(class | in distribution), with the columns in the order of ``classes_``."""
        log_proba = self.predict_log_proba(X)
        return np.exp(log_proba, out=log_proba)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.refine_predictions, bool | np.bool_):
            raise ValueError(
                f"refine_predictions must be True or False, got {self.refine_predictions!r}."
            )

    def _count_fit_rows(self, row_count: int) -> float:
        """The class model needs few rows, and more threshold rows certify a lower threshold."""
        half = super()._count_fit_rows(row_count)
        return min(half, max(row_count / 3, _MIN_FIT_ROWS)) if self.refine_predictions else half

    def _find_classifier_view(self, signals: Signals, targets: IndexArray) -> str | None:
        return self.anchor_ if self._has_explicit_anchor() else None

    def _read_calibration_set(
        self, X: Views, y: ArrayInput, sample_weight: Weights
    ) -> tuple[CalibrationSet, bool]:
        calibration, has_zeros = super()._read_calibration_set(X, y, sample_weight)
        predicted = self._replace_predicted(calibration.X, calibration.predicted)
        return calibration._replace(predicted=predicted), has_zeros

    def _read_predictions(self, X: Views, rows: slice) -> tuple[Logits, IndexArray]:
        logits, predicted = super()._read_predictions(X, rows)
        return logits, self._replace_predicted(X[rows], predicted)

    def _replace_predicted(self, X: Views, predicted: IndexArray) -> IndexArray:
        columns = self._read_estimator_columns(X)
        return predicted if columns is None else np.where(columns < 0, predicted, columns)

    def _read_estimator_columns(self, X: Views) -> IndexArray | None:
        if ESTIMATOR_COLUMN_ENTRY not in X:
            return None
        return as_column(X[ESTIMATOR_COLUMN_ENTRY], ESTIMATOR_COLUMN_ENTRY).astype(np.intp)

    def _find_unknown_labels(self, X: Views) -> BoolArray:
        columns = self._read_estimator_columns(X)
        return np.zeros(len(X), bool) if columns is None else columns < 0

    def _fit_models(self, held_out: HeldOutSet, is_fit_row: BoolArray) -> CalibrationRows:
        self.is_refined_ = bool(self.refine_predictions)
        is_known = ~self._find_unknown_labels(held_out.calibration.X)
        self._check_outcomes(held_out, is_fit_row & is_known)
        return super()._fit_models(held_out, is_fit_row & is_known)

    def _fit_fusion(
        self, block: EvidenceBlock, targets: IndexArray, other_correction_weights: Float64Array
    ) -> None:
        super()._fit_fusion(block, targets, other_correction_weights)
        if self.is_refined_:
            self.signal_names_ = (_CLASS_MODEL_SIGNAL,)
            self.weights_ = np.ones(1)

    def _predict_block_log_proba(self, block: EvidenceBlock) -> Float64Array:
        assert self.class_model_ is not None
        log_proba = self.class_model_.predict_log_proba(self.evidence_, block)
        if self.feedback_ is not None and len(self.feedback_.labels_):
            scores = self._apply_feedback(block, self._score_block(block))
            self.feedback_.update_log_proba(log_proba, scores)
        return log_proba

    def _can_change_labels(self) -> bool:
        return self.is_refined_

    def _compute_conditional_terms(self, block: EvidenceBlock) -> tuple[IndexArray, Float64Array]:
        if not self.is_refined_:
            return super()._compute_conditional_terms(block)
        assert self.class_model_ is not None
        predicted, log_odds = self.class_model_.predict_top(self.evidence_, block)
        penalties = self._compute_outlier_penalties(block.signals, log_odds)
        return predicted, np.column_stack([log_odds, -penalties.sum(axis=1)])

    def _iterate_scores(
        self, X: Views, neighbor_ids: Views | None = None
    ) -> Iterator[tuple[slice, EvidenceBlock, RowScores]]:
        for rows, block, scores in super()._iterate_scores(X, neighbor_ids):
            is_unknown = self._find_unknown_labels(X[rows])
            scores.terms[is_unknown, -1] = -np.inf
            scores.conditional_proba[is_unknown] = scores.correct_proba[is_unknown] = 0
            scores.is_rejected[is_unknown] = True
            yield rows, block, scores

    def _suggest_classes(
        self, block: EvidenceBlock, scores: RowScores
    ) -> tuple[IndexArray, Float64Array] | None:
        if self.is_refined_:
            return scores.predicted, scores.conditional_proba
        return super()._suggest_classes(block, scores)

    def _make_table(self, X: Views, scores: RowScores, diagnosis: Diagnosis) -> Table:
        """Add ``neighbor_index``, the position in the pool of ``neighbor_id``."""
        is_unknown = self._find_unknown_labels(X) & (scores.ood_proba <= 0.5)
        diagnosis.reason_index[is_unknown] = REASONS.index("low_confidence")
        return super()._make_table(X, scores, diagnosis) | {
            "neighbor_index": diagnosis.neighbor_index
        }
