"""A two-sample test of whether a batch's scores are distributed like the calibration rows'."""

import numpy as np
from scipy.special import betainc, kolmogorov

from rashomon_rep._utils import Float64Array

# Below this p-value, a batch counts as drifted.
DRIFT_LEVEL = 0.01
# The Bonferroni weight of the tail tests. The Kolmogorov-Smirnov tests have the remainder.
_TAIL_WEIGHT = 0.8
# The weights were fitted on the calibration rows, which adds variance to the difference.
_VARIANCE_INFLATION = 1.2


def compute_drift_p_value(calibration: Float64Array, batch: Float64Array) -> float:
    """Compare independent rows of shape (n_rows, n_scores). A higher score must be worse.

    Only ranks are used, and the test allows for the sampling error of both sides.
    """
    p_values = []
    for expected, actual in zip(calibration.T, batch.T, strict=True):
        p_values.append(_compare_upper_tails(expected, actual) / _TAIL_WEIGHT)
        p_values.append(_compare_distributions(expected, actual) / (1 - _TAIL_WEIGHT))
    return min(1.0, batch.shape[1] * float(min(p_values)))


def _compare_distributions(expected: Float64Array, actual: Float64Array) -> float:
    """Return the asymptotic Kolmogorov-Smirnov p-value, which is conservative for few rows."""
    values = np.concatenate([expected, actual])
    first, second = (np.sort(x).searchsorted(values, "right") / len(x) for x in (expected, actual))
    size = len(expected) * len(actual) / (_VARIANCE_INFLATION * len(values))
    return float(kolmogorov(np.sqrt(size) * np.abs(first - second).max()))


def _compare_upper_tails(expected: Float64Array, actual: Float64Array) -> float:
    """Return the two-sided p-value of Cox's F test, which is sensitive to a few high ranks."""
    values = np.concatenate([expected, actual])
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    # The expected order statistics of an exponential sample. Tied values share their mean.
    scores = np.cumsum(1 / np.arange(len(groups), 0, -1))
    scores = (np.add.reduceat(scores, counts.cumsum() - counts) / counts)[groups]
    fraction = scores[len(expected) :].sum() / scores.sum()
    actual_size, expected_size = np.array([len(actual), len(expected)]) / _VARIANCE_INFLATION
    lower = betainc(actual_size, expected_size, fraction)
    upper = betainc(expected_size, actual_size, 1 - fraction)
    return 2 * float(min(lower, upper))
