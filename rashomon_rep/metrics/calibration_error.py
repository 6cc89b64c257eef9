"""Calibration metrics: the difference between predicted probabilities and observed outcomes."""

import numpy as np

from rashomon_rep._classifier import (
    Weights,
    check_aligned,
    check_classes,
    check_outcomes,
    check_probabilities,
    check_unit_interval,
    encode_labels,
    map_rows,
)
from rashomon_rep._utils import ArrayInput, BoolArray, Float64Array, check_choice, check_integer

# The binning strategy of each metric that is named by a string.
CALIBRATION_METRICS = frozendict(ece="uniform", ece_quantile="quantile")
DEFAULT_BINS = 15


class Binning:
    """The bin of each sample, computed once and reused with different weights."""

    def __init__(
        self,
        correct: BoolArray,
        confidence: Float64Array,
        n_bins: int,
        strategy: str,
        weights: Float64Array | None = None,
        name: str = "confidence",
    ) -> None:
        check_choice("strategy", strategy, CALIBRATION_METRICS.values())
        self.correct = correct
        remedy = "Calibration error is defined for probabilities only."
        self.confidence = check_unit_interval(confidence, name, remedy)
        edges = np.arange(1, check_integer("n_bins", n_bins)) / n_bins
        if strategy == "quantile":
            edges = _compute_quantiles(self.confidence, edges, weights)
        self.bins = np.searchsorted(edges, self.confidence)

    def sum_bins(self, values: np.ndarray, weights: Float64Array | None) -> Float64Array:
        return np.bincount(self.bins, values if weights is None else values * weights).astype(float)

    def compute_error(self, weights: Float64Array | None) -> float:
        gaps = self.sum_bins(self.confidence - self.correct, weights)
        return float(np.abs(gaps).sum() / (len(self.bins) if weights is None else weights.sum()))


def _compute_quantiles(
    values: Float64Array, levels: Float64Array, weights: Float64Array | None
) -> Float64Array:
    """Return the lowest values whose weighted empirical CDF is at least ``levels``."""
    if weights is None:
        ranked, cumulative_weight = np.sort(values), np.arange(1.0, len(values) + 1)
    else:
        order = values.argsort()
        ranked, cumulative_weight = values[order], weights[order].cumsum()
    return ranked[np.searchsorted(cumulative_weight, levels * cumulative_weight[-1] * (1 - 1e-12))]


def expected_calibration_error(
    correct: ArrayInput,
    confidence: ArrayInput,
    *,
    n_bins: int = DEFAULT_BINS,
    strategy: str = "uniform",
    sample_weight: Weights = None,
) -> float:
    """Return the gap between confidence and accuracy, averaged over bins. Lower is better.

    Parameters
    ----------
    correct : array-like of shape (n_samples,)
        Whether the prediction is correct: ``predicted == y``.
    confidence : array-like of shape (n_samples,)
        The predicted probability that it is correct.
    n_bins : int, default=15
        A bin includes its upper edge, and the first one includes 0.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, or of equal mass. Equal confidences always share a bin.
    sample_weight : array-like of shape (n_samples,), optional

    Examples
    --------
    >>> expected_calibration_error([True, False], [0.75, 0.75])
    0.25
    """
    correct, confidence, weights = check_outcomes(correct, confidence, sample_weight)
    return Binning(correct, confidence, n_bins, strategy, weights).compute_error(weights)


def reliability_curve(
    correct: ArrayInput,
    confidence: ArrayInput,
    *,
    n_bins: int = DEFAULT_BINS,
    strategy: str = "uniform",
    sample_weight: Weights = None,
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the bins of :func:`expected_calibration_error`, whose parameters it takes.

    Returns
    -------
    confidence, accuracy, fraction : ndarray of shape (n_filled_bins,)
        Each bin's mean confidence, its accuracy, and its fraction of the samples.
    """
    correct, confidence, weights = check_outcomes(correct, confidence, sample_weight)
    binning = Binning(correct, confidence, n_bins, strategy, weights)
    sizes = np.bincount(binning.bins, weights)
    is_filled = sizes > 0
    mean_confidence = binning.sum_bins(binning.confidence, weights)[is_filled] / sizes[is_filled]
    accuracy = binning.sum_bins(correct.astype(float), weights)[is_filled] / sizes[is_filled]
    return mean_confidence, accuracy, sizes[is_filled] / sizes.sum()


def brier_risk(
    y: ArrayInput, proba: ArrayInput, *, classes: ArrayInput | None = None
) -> Float64Array:
    """Return each sample's squared distance between its probabilities and its one-hot label.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The true labels.
    proba : array-like of shape (n_samples, n_classes) or (n_samples,)
        One column is the probability of the second of two classes.
    classes : array-like of shape (n_classes,), optional
        The label of each column. By default 0, 1, 2 and so on.

    Returns
    -------
    ndarray of shape (n_samples,)
        From 0 to 2, also for two classes.
    """
    probabilities = check_probabilities(proba)
    row_count, class_count = probabilities.shape
    targets = encode_labels(y, check_classes(classes, class_count), row_count)
    check_aligned(y=y, proba=proba)
    squared_norms = map_rows(lambda block: np.vecdot(block, block), probabilities)
    return (squared_norms - 2 * probabilities[np.arange(row_count), targets] + 1).clip(min=0)
