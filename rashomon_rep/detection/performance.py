"""The accuracy on a batch, from its scores and those of the calibration rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit
lazy from scipy.optimize import brentq

from rashomon_rep._utils import BoolArray, Float64Array, IndexArray
from rashomon_rep.detection.drift import DRIFT_LEVEL, compute_drift_p_value
from rashomon_rep.detection.performance_intervals import (
    Interval,
    compute_binomial_interval,
    compute_labeled_interval,
)
from rashomon_rep.detection.row_scores import RowScores

_MAX_LOG_ODDS = 30.0
# A lower bound on TPR - FPR, by which the estimate divides.
_MIN_SEPARATION = 0.3
# Below this p-value, the labeled rows are not a random sample.
_SELECTION_LEVEL = 1e-6


class PerformanceEstimate(NamedTuple):
    """The result of ``estimate_performance`` on one batch."""

    #: The fraction of correct labels. Out-of-distribution (OOD) rows count as errors.
    accuracy: float
    #: The interval's lower bound. NaN if there are no labels and ``drift_p_value`` is below 0.01.
    accuracy_low: float
    #: The interval's upper bound, or NaN likewise.
    accuracy_high: float
    #: The estimated error rate among the rows that are not flagged. NaN if there are none.
    accepted_error_rate: float
    #: The fraction of rows that are flagged.
    rejection_rate: float
    #: The fraction of rows with ``ood_proba`` above 0.5.
    ood_fraction: float
    #: For the null hypothesis that the scores are distributed like the calibration rows'.
    drift_p_value: float


def estimate_batch_performance(
    calibration: RowScores,
    targets: IndexArray,
    batch: RowScores,
    drift_features: tuple[Float64Array, Float64Array],
    threshold: float,
    sample: tuple[IndexArray, IndexArray],
    confidence_level: float,
) -> PerformanceEstimate:
    """Estimate from the scores and the ``drift_features`` of ``calibration`` and ``batch``.

    ``sample`` holds indices into ``batch`` and their true columns, and may be empty.
    """
    correct = calibration.predicted == targets
    calibration_features, features = drift_features
    # Duplicates are not independent evidence, and the calibration rows have none.
    keys = np.column_stack([features, batch.distances])
    _, distinct, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
    p_value = compute_drift_p_value(calibration_features, features[distinct])
    accuracy = _estimate_accuracy(calibration, correct, batch, p_value)
    log_odds = _to_log_odds(batch.correct_proba)
    is_accepted = ~batch.compute_flags(threshold)
    accepted_proba = expit(log_odds + _fit_shift(log_odds, accuracy))[is_accepted]
    accepted_accuracy = accepted_proba.mean() if len(accepted_proba) else np.nan

    interval = Interval(accuracy, np.nan, np.nan)
    if len(sample[0]):
        indices, outcomes = _check_sample(batch, *sample)
        interval = compute_labeled_interval(
            batch.correct_proba, indices, outcomes, confidence_level
        )
        if (is_counted := is_accepted[indices]).any():
            accepted_accuracy = compute_labeled_interval(
                batch.correct_proba[is_accepted],
                is_accepted.cumsum()[indices[is_counted]] - 1,
                outcomes[is_counted],
                confidence_level,
            ).estimate
    elif p_value >= DRIFT_LEVEL:
        # The errors of both samples add up. The scores' variance reduction is left as a margin
        # for drift that is too small to detect.
        row_count = 1 / (1 / len(correct) + np.sum((counts / counts.sum()) ** 2))
        interval = compute_binomial_interval(accuracy, row_count, confidence_level)
    rates = 1 - accepted_accuracy, np.mean(~is_accepted), np.mean(batch.ood_proba > 0.5)
    return PerformanceEstimate._make(map(float, (*interval, *rates, p_value)))


def get_drift_features(scores: RowScores) -> Float64Array:
    """Return the columns that the drift test compares. Higher is worse."""
    return np.column_stack([scores.ood_log_odds, -scores.conditional_proba])


def _check_sample(
    batch: RowScores, indices: IndexArray, targets: IndexArray
) -> tuple[IndexArray, BoolArray]:
    """Return the distinct indices and their outcomes. Raise if they were selected by score."""
    distinct, first, inverse = np.unique(indices, return_index=True, return_inverse=True)
    if (is_conflict := targets != targets[first][inverse]).any():
        raise ValueError(
            f"labeled_indices repeats the position {indices[is_conflict.argmax()]} with different "
            "labels. Keep one label for each row."
        )
    proba = batch.correct_proba[:, None]
    others, selected = np.delete(proba, distinct, axis=0), proba[distinct]
    if len(others) and compute_drift_p_value(-others, -selected) < _SELECTION_LEVEL:
        raise ValueError(
            "labeled_indices must be a uniformly random sample of X, but their mean score is "
            f"{selected.mean():.3f} and that of the other rows is {others.mean():.3f}. Labels of "
            "flagged rows bias the estimate: sample with rng.choice(len(X), size, replace=False). "
            "Pass the sample to add_reference only afterwards, because that changes its scores."
        )
    return distinct, batch.predicted[distinct] == targets[first]


def _estimate_accuracy(
    calibration: RowScores, correct: BoolArray, batch: RowScores, p_value: float
) -> float:
    """Start from the mean score, and under drift move to a thresholded estimate.

    The mean has the lower variance, but under drift the scores are too high.
    """
    accuracy = float(correct.mean())
    log_odds = [_to_log_odds(scores.correct_proba) for scores in (calibration, batch)]
    shift = _fit_shift(log_odds[0], accuracy)
    proba = [expit(values + shift) for values in log_odds]
    expected, actual = map(_compute_ranking_scores, (calibration, batch))
    threshold = np.quantile(expected, 1 - accuracy)
    is_low = expected < threshold, actual < threshold

    # Average thresholded confidence (Garg et al., 2022) counts each new low score as an error.
    added_errors = is_low[1].mean() - is_low[0].mean()
    if added_errors > 0 and correct.any() and not correct.all():
        separation = max(is_low[0][~correct].mean() - is_low[0][correct].mean(), _MIN_SEPARATION)
        # The fraction of the batch that drifted, from the loss of rows with typical scores.
        typical = np.quantile(expected, 1 - accuracy / 2)
        retained = np.mean(actual >= typical) / np.mean(expected >= typical)
        displaced = max((1 - retained) * accuracy, added_errors)
        # If the drifted rows score as low as errors do, the threshold misses the same fraction of
        # them (adjusted classify-and-count). If all scores fell a little, it misses none.
        weight = min(1, added_errors / displaced / separation) ** 2
        added_errors += weight * (min(displaced, added_errors / separation) - added_errors)

    difference = accuracy - added_errors - proba[1].mean()
    variance = sum(np.var(low + p) / len(p) for low, p in zip(is_low, proba, strict=True))
    shrinkage = 1 - variance / max(difference**2, variance, 1e-12)
    # From 0 at DRIFT_LEVEL to 1 at its square, so that the estimate is continuous.
    shrinkage *= np.clip(np.log(max(p_value, 1e-300)) / np.log(DRIFT_LEVEL) - 1, 0, 1)
    return float(np.clip(proba[1].mean() + shrinkage * difference, 0, 1))


def _compute_ranking_scores(scores: RowScores) -> Float64Array:
    """Return log P(correct) at even prior odds of OOD, because a drifted batch's are unknown."""
    conditional = log_expit(_to_log_odds(scores.conditional_proba))
    with_feedback = log_expit(_to_log_odds(scores.correct_proba))
    return np.where(
        scores.feedback_index < 0, conditional + log_expit(-scores.ood_log_odds), with_feedback
    )


def _to_log_odds(proba: Float64Array) -> Float64Array:
    return logit(proba).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def _fit_shift(log_odds: Float64Array, mean_proba: float) -> float:
    """Return the constant to add to ``log_odds`` so that their probabilities have this mean."""
    # Half a row keeps the shift finite and moderate if every row is correct, or none.
    margin = 0.5 / max(len(log_odds), 1000)
    target = np.clip(mean_proba, margin, 1 - margin)
    bound = 2 * _MAX_LOG_ODDS
    return float(brentq(lambda shift: expit(log_odds + shift).mean() - target, -bound, bound))
