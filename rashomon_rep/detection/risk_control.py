"""Thresholds that bound the accepted rows' error rate, or that flag a fraction of the rows."""

import numpy as np
from scipy.special import bdtr

from rashomon_rep._utils import BoolArray, Float64Array, warn_caller
from rashomon_rep.metrics.ranking import risk_coverage_curve

_MAX_THRESHOLDS = 200


def compute_rate_threshold(scores: Float64Array, rejection_rate: float) -> float:
    """Return the threshold that a fraction ``rejection_rate`` of new scores is expected to miss."""
    # A new score is below the k-th lowest of n with probability k / (n + 1).
    rank = min(round(rejection_rate * (len(scores) + 1)), len(scores))
    return float(np.sort(np.append(scores.clip(min=0), 0))[rank])


def plan_thresholds(scores: Float64Array, correct: BoolArray, max_risk: float) -> Float64Array:
    """Return the thresholds to test, strictest first, from rows that the tests do not use.

    Testing stops at the first failure, and a very strict threshold accepts too few rows to pass.
    So the sequence starts at the threshold with the highest expected test power.
    """
    coverage, observed_risk, thresholds = risk_coverage_curve(correct, scores)
    # The scores are probabilities, so they estimate the risk too, and more smoothly.
    predicted_risk = np.cumsum(np.diff(coverage, prepend=0) * (1 - thresholds)) / coverage
    risk = (observed_risk + predicted_risk) / 2
    # Below 1 / n, a lower risk no longer increases a test's power.
    risk = risk.clip(min=1 / len(scores))
    power = (np.sqrt(max_risk) - np.sqrt(risk)) * np.sqrt(coverage)
    start = power.argmax() if power.max() > 0 else len(risk) - 1 - risk[::-1].argmin()
    return np.append(thresholds[start :: -(-len(scores) // _MAX_THRESHOLDS)], 0.0)


def certify_threshold(
    thresholds: Float64Array,
    scores: Float64Array,
    correct: BoolArray,
    max_risk: float,
    confidence: float,
) -> float:
    """Return the last threshold to pass exact binomial tests in a fixed sequence.

    If the first fails, this warns and returns infinity, which flags everything.
    """
    accepted_counts, error_counts = (
        len(subset) - np.searchsorted(np.sort(subset), thresholds)
        for subset in (scores, scores[~correct])
    )
    p_values = bdtr(error_counts, accepted_counts, max_risk)
    has_passed = np.logical_and.accumulate(p_values <= 1 - confidence)
    if has_passed[0]:
        return float(thresholds[has_passed][-1])
    min_rows = int(np.ceil(np.log1p(-confidence) / np.log1p(-max_risk)))
    warn_caller(
        f"The calibration set is too small, or has too many errors, to guarantee max_risk="
        f"{max_risk:g} at confidence={confidence:g}, so every sample will be flagged. Of the "
        f"{len(scores)} rows that test the threshold, the {accepted_counts[0]} most confident have "
        f"{error_counts[0]} errors, and even 0 errors require {min_rows} rows. Add rows to X, or "
        "raise max_risk."
    )
    return np.inf
