"""Ranking metrics: how well a confidence ranks correct predictions above incorrect ones.

Samples of equal confidence are accepted or rejected together, so row order never matters.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from rashomon_rep._classifier import Weights, check_fraction, check_outcomes
from rashomon_rep._utils import ArrayInput, BoolArray, Float64Array, check_choice

_TINY = np.finfo(np.float64).tiny


class ThresholdCounts:
    """The weight of correct and incorrect predictions at each distinct confidence, descending."""

    def __init__(self, correct: Float64Array, errors: Float64Array) -> None:
        self.correct, self.errors = correct, errors
        self.correct_sum, self.error_sum = float(correct.sum()), float(errors.sum())
        self.total = self.correct_sum + self.error_sum
        self.accepted_correct = correct.cumsum()

    @cached_property
    def accepted_errors(self) -> Float64Array:
        return self.errors.cumsum()

    @cached_property
    def risks(self) -> Float64Array:
        # In a bootstrap resample, some thresholds accept no sample.
        return self.accepted_errors / (self.accepted_correct + self.accepted_errors + _TINY)

    def compute_auroc(self) -> float:
        if not (self.correct_sum and self.error_sum):
            return np.nan
        concordant = np.sum(self.errors * (self.accepted_correct - self.correct / 2))
        return float(concordant / (self.correct_sum * self.error_sum))

    def compute_aupr(self, positive: str = "error") -> float:
        if not (self.correct_sum and self.error_sum):
            return np.nan
        if positive == "correct":
            return float(np.sum(self.correct * (1 - self.risks)) / self.correct_sum)
        flagged_errors, flagged_correct = self.errors[::-1].cumsum(), self.correct[::-1].cumsum()
        precision = flagged_errors / (flagged_errors + flagged_correct + _TINY)
        return float(np.sum(self.errors[::-1] * precision) / self.error_sum)

    def compute_fpr(self, tpr: float = 0.95) -> float:
        if not (self.correct_sum and self.error_sum):
            return np.nan
        index = np.searchsorted(self.accepted_correct, tpr * self.correct_sum * (1 - 1e-12))
        return float(self.accepted_errors[index] / self.error_sum)

    def compute_aurc(self) -> float:
        return float(np.sum((self.correct + self.errors) * self.risks) / self.total)

    def compute_augrc(self) -> float:
        area = np.sum((self.correct + self.errors) * (self.accepted_errors - self.errors / 2))
        return float(area / self.total**2)


class Ranking:
    """Samples sorted by confidence once, and reused with different weights."""

    def __init__(self, correct: BoolArray, confidence: Float64Array) -> None:
        self.order = confidence.argsort()[::-1]
        ranked = confidence[self.order]
        is_first = np.concatenate([[True], ranked[1:] != ranked[:-1]])
        self.thresholds = ranked[is_first]
        self.starts = np.flatnonzero(is_first)
        self.correct = correct[self.order]

    def count_outcomes(self, weights: Float64Array | None = None) -> ThresholdCounts:
        ranked = np.ones(len(self.order)) if weights is None else weights[self.order]
        correct = ranked * self.correct
        errors = ranked - correct
        if len(self.starts) < len(ranked):
            correct, errors = (np.add.reduceat(values, self.starts) for values in (correct, errors))
        return ThresholdCounts(correct, errors)


type RankingMetric = Callable[[ThresholdCounts], float]
RANKING_METRICS: Mapping[str, RankingMetric] = frozendict(
    auroc=ThresholdCounts.compute_auroc,
    aupr=ThresholdCounts.compute_aupr,
    fpr95=ThresholdCounts.compute_fpr,
    aurc=ThresholdCounts.compute_aurc,
    augrc=ThresholdCounts.compute_augrc,
)


def compute_ranking_metric(
    metric: RankingMetric, correct: ArrayInput, confidence: ArrayInput, sample_weight: Weights
) -> float:
    correct, confidence, weights = check_outcomes(correct, confidence, sample_weight)
    value = metric(Ranking(correct, confidence).count_outcomes(weights))
    if np.isnan(value):
        warn_undefined(correct, stacklevel=4)
    return value


def warn_undefined(correct: BoolArray, stacklevel: int) -> None:
    warnings.warn(
        f"Every prediction is {'correct' if correct[0] else 'incorrect'}, so the ranking metric is "
        "undefined (NaN). Evaluate on more samples.",
        UndefinedMetricWarning,
        stacklevel=stacklevel,
    )


def failure_auroc(
    correct: ArrayInput, confidence: ArrayInput, *, sample_weight: Weights = None
) -> float:
    """Return the probability that a correct prediction is more confident than an incorrect one.

    Ties count half. Higher is better, and 0.5 is chance.

    Parameters
    ----------
    correct : array-like of shape (n_samples,)
        Whether the prediction is correct: ``predicted == y``.
    confidence : array-like of shape (n_samples,)
        Any score that is higher where the classifier is more likely to be correct.
    sample_weight : array-like of shape (n_samples,), optional

    Returns
    -------
    float
        NaN, with a warning, if the predictions are all correct or all incorrect.

    Examples
    --------
    >>> failure_auroc([True, True, False, False], [0.9, 0.6, 0.7, 0.2])
    0.75
    """
    return compute_ranking_metric(ThresholdCounts.compute_auroc, correct, confidence, sample_weight)


def failure_aupr(
    correct: ArrayInput,
    confidence: ArrayInput,
    *,
    positive: str = "error",
    sample_weight: Weights = None,
) -> float:
    """Return the average precision of finding the errors, least confident first.

    Higher is better, and chance is the error rate.

    Parameters
    ----------
    correct, confidence, sample_weight : array-like of shape (n_samples,)
        As in :func:`failure_auroc`.
    positive : {"error", "correct"}, default="error"
        ``"correct"`` finds the correct predictions instead, most confident first.
    """
    check_choice("positive", positive, ("error", "correct"))
    metric = partial(ThresholdCounts.compute_aupr, positive=positive)
    return compute_ranking_metric(metric, correct, confidence, sample_weight)


def fpr_at_tpr(
    correct: ArrayInput, confidence: ArrayInput, *, tpr: float = 0.95, sample_weight: Weights = None
) -> float:
    """Return the fraction of errors accepted at a given true positive rate.

    Lower is better.

    Parameters
    ----------
    correct, confidence, sample_weight : array-like of shape (n_samples,)
        As in :func:`failure_auroc`.
    tpr : float, default=0.95
        The threshold is the highest that accepts at least this fraction of correct predictions.
    """
    tpr = check_fraction("tpr", tpr)
    metric = partial(ThresholdCounts.compute_fpr, tpr=tpr)
    return compute_ranking_metric(metric, correct, confidence, sample_weight)


def risk_coverage_curve(
    correct: ArrayInput, confidence: ArrayInput, *, sample_weight: Weights = None
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the error rate among accepted samples, at every threshold.

    Parameters
    ----------
    correct, confidence, sample_weight : array-like of shape (n_samples,)
        As in :func:`failure_auroc`.

    Returns
    -------
    coverage : ndarray of shape (n_thresholds,)
        The fraction of samples whose confidence is at least the threshold. It rises to 1.
    risk : ndarray of shape (n_thresholds,)
        The error rate among those samples.
    thresholds : ndarray of shape (n_thresholds,)
        The distinct confidences, highest first.
    """
    correct, confidence, weights = check_outcomes(correct, confidence, sample_weight)
    ranking = Ranking(correct, confidence)
    counts = ranking.count_outcomes(weights)
    accepted = counts.accepted_correct + counts.accepted_errors
    return accepted / accepted[-1], counts.risks, ranking.thresholds


def aurc(correct: ArrayInput, confidence: ArrayInput, *, sample_weight: Weights = None) -> float:
    """Return the area under the risk-coverage curve. Lower is better.

    It is the mean, over the samples, of the error rate among those at least as confident.

    Parameters
    ----------
    correct, confidence, sample_weight : array-like of shape (n_samples,)
        As in :func:`failure_auroc`.
    """
    return compute_ranking_metric(ThresholdCounts.compute_aurc, correct, confidence, sample_weight)


def augrc(correct: ArrayInput, confidence: ArrayInput, *, sample_weight: Weights = None) -> float:
    """Return the area under the generalized risk-coverage curve. Lower is better.

    Generalized risk is the fraction of all samples that are accepted and incorrect. Unlike
    :func:`aurc`, its area is not dominated by the few most confident samples.

    Parameters
    ----------
    correct, confidence, sample_weight : array-like of shape (n_samples,)
        As in :func:`failure_auroc`.
    """
    return compute_ranking_metric(ThresholdCounts.compute_augrc, correct, confidence, sample_weight)
