"""The change in precision at k, and a confidence interval for its mean."""

import math

import numpy as np
from scipy.special import stdtrit

from rashomon_rep._utils import Float64Array, IndexArray, Int32Array


def measure_precision(
    neighbors: Int32Array,
    pool_codes: IndexArray,
    query_codes: IndexArray,
    confidence_level: float,
    *,
    is_pool: bool,
) -> tuple[Float64Array, dict[str, float]]:
    """Return each query's change in precision, and the summary's entries.

    ``neighbors`` has shape (2, n_queries, k): the baseline's results, then the candidate's.
    """
    k = neighbors.shape[2]
    is_relevant = (pool_codes[neighbors] == query_codes[:, None]) & (neighbors >= 0)
    counts = is_relevant.sum(axis=2)
    deltas = (counts[1] - counts[0]) / k
    influences = deltas
    if is_pool:
        # A row also moves the mean as a result, by its relevance relative to the other results'.
        before, after = (
            np.bincount(indices.ravel(), excess.ravel() / k, len(deltas))
            for indices, excess in zip(neighbors, is_relevant - counts[..., None] / k, strict=True)
        )
        influences = deltas + after - before
    low, high = compute_mean_interval(influences, confidence_level)
    return deltas, {
        "baseline_precision": float(counts[0].mean() / k),
        "candidate_precision": float(counts[1].mean() / k),
        "precision_delta": float(deltas.mean()),
        "precision_delta_low": low,
        "precision_delta_high": high,
    }


def compute_mean_interval(deltas: Float64Array, confidence_level: float) -> tuple[float, float]:
    """Return a t interval for a mean in [-1, 1].

    As in Agresti and Min's interval for paired proportions, the variance includes half a sample at
    each bound. Without them, a small sample that misses the rare large changes would undercover.
    """
    count = len(deltas)
    mean = float(deltas.mean())
    variance = (np.square(deltas - mean).sum() + 1 + mean**2) / count
    margin = float(stdtrit(count, (1 + confidence_level) / 2) * math.sqrt(variance / count))
    return max(-1.0, mean - margin), min(1.0, mean + margin)
