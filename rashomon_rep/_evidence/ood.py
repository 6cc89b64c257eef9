"""The likelihood ratio that a sample is out of distribution (OOD), fitted without OOD rows.

A sample's typicality is a weighted sum of standardized features, for its best candidate class. The
calibration rows with their true class masked simulate OOD samples.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator

from rashomon_rep._evidence.correction import Correction, apply_correction, fit_correction
from rashomon_rep._evidence.evidence import EvidenceBlock, PoolEvidence
from rashomon_rep._evidence.fusion import fit_softmax
from rashomon_rep._evidence.ood_features import OOD_FEATURES, compute_ood_features
from rashomon_rep._evidence.probe import Probe
from rashomon_rep._utils import (
    BoolArray,
    Float64Array,
    IndexArray,
    make_balanced_slices,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.neighbors.extended import stack_rows
from rashomon_rep.neighbors.rows import UnitRows

# The constants were chosen on classes held out from pools. Weights that are fitted on the masked
# rows are worse, because the classifier was trained on the masked class.
_FEATURE_WEIGHTS = frozendict(similarity=1.0, vote=0.4, probe=0.5, mahalanobis=0.15)
# A view's weight is this power of the odds that its most similar class is the true one.
_VIEW_WEIGHT_POWER = 3
_ERROR_SMOOTHING = 0.03
# A classifier's embedding discards much of what distinguishes other inputs from its classes.
_ANCHOR_WEIGHT = 0.3
# Masked rows are less typical than the rows of a held-out class, by this many standard deviations.
_MASKING_BIAS = 0.5
_MIN_SLOPE = 0.1

# However much the masked rows overlap the others, a sample that is less typical than all but
# `_TAIL_FRACTION` of the in-distribution rows has a log ratio above `_TAIL_LOG_RATIO`.
_TAIL_FRACTION = 0.0075
_TAIL_LOG_RATIO = float(np.log(99))
_TAIL_SLOPE = 6.0
_MIN_TAIL_ROWS = 10
# The bound on the log ratio, which keeps every probability away from 0 and 1.
_MAX_LOG_RATIO = 20.0

_MAX_CENTERS_PER_CLASS = 1000
# Labeled OOD rows never cover every kind of OOD input.
_MAX_LABELED_WEIGHT = 0.8
_LABELED_PRIOR_ROWS = 10
# A correction estimates a probability, so its weight on log-odds is large.
_CORRECTION_SCALE = 10.0
_ROWS_PER_TASK = 128


class _Typicality(NamedTuple):
    # (n_samples,): standardized on the calibration rows.
    scores: Float64Array
    # (n_samples, n_views * n_features): the standardized features of the best candidate.
    features: Float64Array


class OodModel(BaseEstimator):
    """Converts the evidence to the log-likelihood ratio of OOD to in-distribution.

    Attributes
    ----------
    probes_ : dict
        By view, the class model's probe.
    feature_means_, feature_scales_, weights_ : ndarray of shape (n_views * n_features,)
    lines_ : ndarray of shape (2, 2)
        The slope and intercept of two lines in the typicality. The log ratio is their maximum.
    corrections_ : dict
        By view, a kernel regression of OOD against in-distribution. Empty without OOD rows.
    labeled_weights_ : ndarray of shape (n_views * (n_features + 1) + 2,) or None
        A logistic model of the labeled OOD rows, with its intercept last.
    labeled_fraction_ : float
        The weight of that model in a mixture with the other.
    """

    def fit(
        self,
        evidence: PoolEvidence,
        probes: Mapping[str, Probe],
        block: EvidenceBlock,
        targets: IndexArray,
        anchor: str | None,
    ) -> Self:
        """Fit on in-distribution rows. ``anchor`` names the classifier's embedding, if any."""
        self.probes_ = dict(probes)
        features = _map_tasks(partial(self._compute_features, evidence), block)
        is_true = block.signals.candidates == targets[:, None]
        self._fit_weights(features, is_true, [name == anchor for name in evidence.view_names_])
        self._fit_lines(features, is_true)
        self.corrections_: dict[str, Correction] = {}
        self.labeled_weights_: Float64Array | None = None
        self.labeled_fraction_ = 0.0
        return self

    def fit_labeled_rows(
        self, evidence: PoolEvidence, blocks: Sequence[EvidenceBlock]
    ) -> list[Float64Array]:
        """Add a model of labeled OOD rows, and return each block's leave-one-out log ratios.

        The first block is that of ``fit``, and the others hold the OOD rows.
        """
        compute_features = partial(self._compute_features, evidence)
        features = np.concatenate([_map_tasks(compute_features, block) for block in blocks])
        typicality = self._compute_typicality(features)
        boundaries = np.cumsum([len(block.logits) for block in blocks[:-1]])
        is_ood = np.arange(len(features)) >= boundaries[0]
        corrections = self._fit_corrections(blocks, is_ood)
        self._fit_labeled_weights(self._make_design(typicality, corrections), is_ood)
        return np.split(self._compute_log_ratios(typicality, corrections), boundaries)

    def predict(self, evidence: PoolEvidence, block: EvidenceBlock) -> Float64Array:
        """Return the log ratio of each row, between -20 and 20."""

        def predict_task(task: EvidenceBlock) -> Float64Array:
            features = self._compute_features(evidence, task)
            corrections = np.empty((len(features), len(self.corrections_)))
            for view, (name, correction) in enumerate(self.corrections_.items()):
                corrections[:, view] = _apply_correction(correction, task.queries[name])
            return self._compute_log_ratios(self._compute_typicality(features), corrections)

        return _map_tasks(predict_task, block)

    def _compute_features(self, evidence: PoolEvidence, block: EvidenceBlock) -> Float64Array:
        features = compute_ood_features(evidence, self.probes_, block)
        return features.reshape(*features.shape[:2], -1)

    def _fit_weights(
        self, features: Float64Array, is_true: BoolArray, is_anchor: list[bool]
    ) -> None:
        maxima = features.max(axis=1)
        deviations = maxima.std(axis=0)
        is_variable = deviations > 1e-9
        self.feature_scales_ = np.where(is_variable, deviations, 1)
        self.feature_means_ = maxima.mean(axis=0)
        similarities = features[:, :, OOD_FEATURES.index("similarity") :: len(OOD_FEATURES)]
        view_weights = _compute_view_weights(similarities, is_true, is_anchor)
        feature_weights = [_FEATURE_WEIGHTS[name] for name in OOD_FEATURES]
        self.weights_ = np.outer(view_weights, feature_weights).ravel() * is_variable
        self.weights_ /= self._compute_typicality(features).scores.std() or 1

    def _fit_lines(self, features: Float64Array, is_true: BoolArray) -> None:
        scores = self._standardize_features(features) @ self.weights_
        observed = scores.max(axis=1)
        masked = np.where(is_true, -np.inf, scores).max(axis=1) + _MASKING_BIAS
        is_masked = np.arange(2 * len(scores)) >= len(scores)
        (slope,), intercept = _fit_logistic(-np.append(observed, masked)[:, None], is_masked)
        tail_intercept = _TAIL_LOG_RATIO + _TAIL_SLOPE * _estimate_tail_quantile(observed)
        self.lines_ = np.array(
            [[-max(slope, _MIN_SLOPE), intercept], [-_TAIL_SLOPE, tail_intercept]]
        )

    def _fit_corrections(self, blocks: Sequence[EvidenceBlock], is_ood: BoolArray) -> Float64Array:
        """Fit ``corrections_``, and return their leave-one-out values (n_samples, n_views)."""
        is_center = np.where(is_ood, is_ood.cumsum(), (~is_ood).cumsum()) <= _MAX_CENTERS_PER_CLASS
        outcomes = is_ood[is_center, None].astype(np.float32)
        columns = np.zeros((len(outcomes), 1), np.intp)
        values = np.empty((len(is_ood), len(blocks[0].queries)))
        for view, name in enumerate(blocks[0].queries):
            rows = stack_rows([block.queries[name] for block in blocks])
            correction, fitted = fit_correction(rows[is_center], outcomes, columns)
            values[is_center, view] = fitted[:, 0]
            others = np.flatnonzero(~is_center)
            for task in make_row_slices(len(others), _ROWS_PER_TASK):
                values[others[task], view] = _apply_correction(correction, rows[others[task]])
            self.corrections_[name] = correction
        return values

    def _fit_labeled_weights(self, design: Float64Array, is_ood: BoolArray) -> None:
        ood_count = int(is_ood.sum())
        weights, intercept = _fit_logistic(design, is_ood)
        # Remove the prior that the row counts imply.
        intercept -= np.log(ood_count / (len(is_ood) - ood_count))
        self.labeled_weights_ = np.append(weights, intercept)
        self.labeled_fraction_ = _MAX_LABELED_WEIGHT * ood_count / (ood_count + _LABELED_PRIOR_ROWS)

    def _standardize_features(self, features: Float64Array) -> Float64Array:
        return (features - self.feature_means_) / self.feature_scales_

    def _compute_typicality(self, features: Float64Array) -> _Typicality:
        features = self._standardize_features(features)
        scores = np.vecdot(features, self.weights_)
        best = np.arange(len(scores)), scores.argmax(axis=1)
        return _Typicality(scores[best], features[best])

    def _make_design(self, typicality: _Typicality, corrections: Float64Array) -> Float64Array:
        """Return the inputs of the labeled model. Higher values favor OOD."""
        scores, features = typicality
        return np.column_stack(
            [self.lines_[0, 0] * scores, -features, _CORRECTION_SCALE * corrections]
        )

    def _compute_log_ratios(
        self, typicality: _Typicality, corrections: Float64Array
    ) -> Float64Array:
        slopes, intercepts = self.lines_.T
        log_ratios = np.max(typicality.scores[:, None] * slopes + intercepts, axis=1)
        if (weights := self.labeled_weights_) is not None:
            labeled = np.vecdot(self._make_design(typicality, corrections), weights[:-1])
            log_ratios = np.logaddexp(
                log_ratios + np.log1p(-self.labeled_fraction_),
                labeled + weights[-1] + np.log(self.labeled_fraction_),
            )
        # Unlike clipping, this keeps the order of extreme rows.
        return log_ratios / np.hypot(1, log_ratios / _MAX_LOG_RATIO)


def _map_tasks(
    function: Callable[[EvidenceBlock], Float64Array], block: EvidenceBlock
) -> Float64Array:
    tasks = make_balanced_slices(len(block.logits), _ROWS_PER_TASK)
    return np.concatenate(run_in_threads(lambda rows: function(block.take(rows)), tasks))


def _compute_view_weights(
    similarities: Float64Array, is_true: BoolArray, is_anchor: list[bool]
) -> Float64Array:
    """Weight each view by how well its ``similarities`` separate the classes from each other."""
    true_class, other_classes = (
        similarities.max(axis=1, where=mask[:, :, None], initial=-np.inf)
        for mask in (is_true, ~is_true)
    )
    accuracy = np.mean(true_class > other_classes, axis=0)
    odds = (accuracy + _ERROR_SMOOTHING) / (1 - accuracy + _ERROR_SMOOTHING)
    return odds**_VIEW_WEIGHT_POWER * np.where(is_anchor, _ANCHOR_WEIGHT, 1)


def _estimate_tail_quantile(scores: Float64Array) -> float:
    """Return the ``_TAIL_FRACTION`` quantile, from an exponential fit to the lowest 5%."""
    count = min(max(len(scores) // 20, _MIN_TAIL_ROWS), len(scores) - 1)
    lowest = np.sort(scores)[: count + 1]
    mean_excess = np.sum(lowest[-1] - lowest) / max(1, count)
    fraction = (count + 1) / (len(scores) + 1)
    # The floor of 0.1 standard deviations handles tied scores.
    return float(lowest[-1] - max(mean_excess, 0.1) * np.log(fraction / _TAIL_FRACTION))


def _fit_logistic(design: Float64Array, is_positive: BoolArray) -> tuple[Float64Array, float]:
    """Return the non-negative weights and the intercept of a logistic regression."""
    values = np.stack([design, np.zeros_like(design)], axis=1)
    weights, (positive, negative), _ = fit_softmax(values, 1 - is_positive)
    return weights, float(positive - negative)


def _apply_correction(correction: Correction, queries: UnitRows) -> Float64Array:
    columns = np.zeros((queries.shape[0], 1), np.intp)
    return apply_correction(correction, queries, columns)[:, 0].astype(np.float64)
