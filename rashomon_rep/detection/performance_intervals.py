"""Intervals for the accuracy on one batch, with and without a labeled sample of it."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from rashomon_rep._utils import BoolArray, Float64Array, IndexArray

# The number of pseudo-observations that shrink the regression's slope toward 1.
_SLOPE_PRIOR_COUNT = 2
# As a fraction of one label. Without it, coverage drops to 85% at some counts of errors.
_CONTINUITY_CORRECTION = 0.25


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def compute_binomial_interval(
    estimate: float, row_count: float, confidence_level: float
) -> Interval:
    """Return the Clopper-Pearson interval, for a ``row_count`` that need not be an integer."""
    tail = (1 - confidence_level) / 2
    successes, failures = estimate * row_count, (1 - estimate) * row_count
    # A count below 1 must not exclude a batch in which every row has the same outcome.
    low = betaincinv(successes, failures + 1, tail) if successes >= 1 else 0.0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures >= 1 else 1.0
    return Interval(estimate, float(low), float(high))


def compute_labeled_interval(
    proba: Float64Array, indices: IndexArray, correct: BoolArray, confidence_level: float
) -> Interval:
    """Estimate the fraction of correct rows by prediction-powered inference.

    ``proba`` predicts each row's correctness, and may be biased. ``correct`` holds the outcomes
    of the rows at ``indices``, a random sample without replacement.
    """
    row_count, label_count = len(proba), len(indices)
    min_accuracy = int(correct.sum()) / row_count
    max_accuracy = 1 - int((~correct).sum()) / row_count
    sample = proba[indices]
    mean = proba.mean()
    centered = sample - sample.mean()
    prior = _SLOPE_PRIOR_COUNT * proba.var() + 1e-12
    # The slope falls to 0 for uninformative probabilities, which leaves the labels' own mean.
    slope = np.clip((centered @ correct + prior) / (centered @ centered + prior), 0, 1)
    residuals = correct - slope * sample
    estimate = float(np.clip(residuals.mean() + slope * mean, min_accuracy, max_accuracy))
    variance = residuals.var(ddof=1) if label_count > 1 else 0.25
    # The squared standard error of a mean, per unit of variance, in a finite population.
    variance_factor = (1 - label_count / row_count) / label_count
    scale = ndtri((1 + confidence_level) / 2) ** 2 * variance_factor

    def find_margin(outcome: bool) -> float:
        # As Wilson's interval does, use the variance at the bound: changing the outcome of a
        # fraction d of the rows adds d * gradient - d ** 2. So 0 errors still give a margin.
        has_outcome = correct == outcome
        typical = (sample @ has_outcome + mean) / (has_outcome.sum() + 1)
        gradient = (2 * (estimate + slope * (typical - mean)) - 1) * (1 if outcome else -1)
        root = np.sqrt((scale * gradient) ** 2 + 4 * (1 + scale) * scale * variance)
        margin = (scale * gradient + root) / (2 * (1 + scale))
        return float(margin + _CONTINUITY_CORRECTION * variance_factor)

    low = max(estimate - find_margin(True), min_accuracy)
    high = min(estimate + find_margin(False), max_accuracy)
    return Interval(estimate, low, high)
