"""Baseline confidences that need only the classifier's logits.

Each takes logits of shape (n_samples, n_classes), or binary margins of shape (n_samples,), and
returns one float64 per sample. Higher means more confident, and ``-inf`` masks a class.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._classifier import (
    Logits,
    TemperatureLoss,
    Weights,
    check_aligned,
    check_class_order,
    check_classes,
    check_logits,
    check_weights,
    compute_log_sum_exp,
    compute_top_log_odds,
    compute_top_logits,
    compute_top_probability,
    encode_labels,
    map_rows,
    read_raw_scores,
    softmax,
    subtract_row_maxima,
    sum_rows,
)
from rashomon_rep._utils import ArrayInput, Float64Array, IndexArray, check_integer
from rashomon_rep.metrics.ranking import Ranking

# Classes are masked with -inf, or with the lowest float32, bfloat16 or float64.
_MASKED = -3e38
_TINY = np.finfo(np.float64).tiny


def max_softmax(logits: ArrayInput) -> Float64Array:
    """Return the maximum softmax probability (MSP) of logits of shape (n_samples, n_classes)."""
    return map_rows(compute_top_probability, check_logits(logits))


def softmax_log_odds(logits: ArrayInput) -> Float64Array:
    """Return log(p / (1 - p)) of :func:`max_softmax`: the same ranking, even if p rounds to 1."""
    return map_rows(compute_top_log_odds, check_logits(logits))


def max_logit(logits: ArrayInput) -> Float64Array:
    """Return the largest of each row of logits of shape (n_samples, n_classes)."""
    return compute_top_logits(_center_margins(logits)).astype(np.float64)


def negative_energy(logits: ArrayInput) -> Float64Array:
    """Return the log of the sum of exp of each row of logits of shape (n_samples, n_classes)."""
    values = _center_margins(logits)
    compute_top_logits(values)
    return map_rows(compute_log_sum_exp, values)


def negative_entropy(logits: ArrayInput) -> Float64Array:
    """Return minus the softmax's entropy, in nats, of logits of shape (n_samples, n_classes)."""

    def compute_block(block: Float64Array) -> Float64Array:
        terms = np.exp(subtract_row_maxima(block))
        total = sum_rows(terms)
        # exp underflows to 0 below -1e3. Clipping there avoids 0 * -inf, which is NaN.
        return np.vecdot(terms, block.clip(min=-1e3, out=block)) / total - np.log(total)

    return map_rows(compute_block, check_logits(logits))


def _center_margins(array: ArrayInput) -> Logits:
    """Convert a margin z to [-z/2, z/2], so that both classes are scored symmetrically."""
    values = read_raw_scores(array)
    if values.shape[1] > 1:
        return values
    # Clip an infinite margin to the largest finite value.
    largest = np.finfo(values.dtype).max
    return values.clip(-largest, largest) * [-0.5, 0.5]


class _LogitBaseline(BaseEstimator):
    classes: ArrayInput | None

    def _read_calibration_set(self, logits: ArrayInput, y: ArrayInput) -> tuple[Logits, IndexArray]:
        values = check_logits(logits, is_fitting=True)
        if not len(values):
            raise ValueError("The calibration set is empty: it needs at least one sample.")
        classes = check_classes(self.classes, values.shape[1])
        targets = encode_labels(y, classes, len(values))
        check_aligned(logits=logits, y=y)
        check_class_order(values.argmax(axis=1), targets, classes)
        self.n_classes_ = values.shape[1]
        return values, targets

    def _read_logits(self, logits: ArrayInput) -> Logits:
        check_is_fitted(self, "n_classes_")
        values = check_logits(logits)
        if values.shape[1] != self.n_classes_:
            raise ValueError(f"logits must have {self.n_classes_} classes, got {values.shape[1]}.")
        return values


class TemperatureScaling(_LogitBaseline):
    """Plain temperature scaling: one temperature, fitted by log-loss.

    Parameters
    ----------
    classes : array-like of shape (n_classes,), optional
        The label of each column of the logits. By default 0, 1, 2 and so on.

    Attributes
    ----------
    temperature_ : float
        It stays 1, with a warning, if the calibration set has no errors.
    """

    def __init__(self, *, classes: ArrayInput | None = None) -> None:
        self.classes = classes

    def fit(self, logits: ArrayInput, y: ArrayInput, sample_weight: Weights = None) -> Self:
        """Fit on held-out logits of shape (n_samples, n_classes) and their true labels."""
        values, targets = self._read_calibration_set(logits, y)
        loss = TemperatureLoss(values, targets, check_weights(sample_weight, len(values)))
        check_aligned(logits=logits, y=y, sample_weight=sample_weight)
        self.temperature_ = loss.fit_plain().plain_temperature
        return self

    def predict_proba(self, logits: ArrayInput) -> Float64Array:
        """Return probabilities of shape (n_samples, n_classes), in the logits' column order."""
        values = self._read_logits(logits)
        return map_rows(softmax, values, values.shape[1], temperature=self.temperature_)

    def score_samples(self, logits: ArrayInput) -> Float64Array:
        """Return the top probability, of shape (n_samples,)."""
        values = self._read_logits(logits)
        return map_rows(compute_top_probability, values, temperature=self.temperature_)


class MaxLogitPNorm(_LogitBaseline):
    """MaxLogit-pNorm: the largest centered logit, divided by the p-norm of the centered logits.

    Parameters
    ----------
    p : int or "auto", default="auto"
        0 divides by nothing. ``"auto"`` takes the p from 0 to 10 with the lowest AURC on the
        calibration set, or the softmax's ranking if no p has a lower AURC.
    classes : array-like of shape (n_classes,), optional
        The label of each column of the logits. By default 0, 1, 2 and so on.

    Attributes
    ----------
    p_ : int or None
        None means that the score is :func:`softmax_log_odds`.
    """

    def __init__(self, p: int | str = "auto", *, classes: ArrayInput | None = None) -> None:
        self.p = p
        self.classes = classes

    def fit(self, logits: ArrayInput, y: ArrayInput) -> Self:
        """Select p on held-out logits of shape (n_samples, n_classes) and their true labels."""
        values, targets = self._read_calibration_set(logits, y)
        if self.p != "auto":
            self.p_: int | None = check_integer("p, unless 'auto',", self.p, minimum=0)
            return self
        correct = values.argmax(axis=1) == targets
        scores_by_p = map_rows(lambda block: _normalize_max_logits(block, range(11)), values, 11)
        candidates = [map_rows(compute_top_log_odds, values), *scores_by_p.T]
        areas = [Ranking(correct, scores).count_outcomes().compute_aurc() for scores in candidates]
        self.p_ = [None, *range(11)][np.argmin(areas)]
        return self

    def score_samples(self, logits: ArrayInput) -> Float64Array:
        """Return the confidence, of shape (n_samples,). It is not a probability."""
        values = self._read_logits(logits)
        if (p := self.p_) is None:
            return map_rows(compute_top_log_odds, values)
        return map_rows(lambda block: _normalize_max_logits(block, [p])[:, 0], values)


def _normalize_max_logits(block: Float64Array, orders: Sequence[int]) -> Float64Array:
    """Return the score at each p of ``orders``, as columns. Masked classes are ignored."""
    if block.min(initial=0) > _MASKED:
        block -= (sum_rows(block) / block.shape[1])[:, None]
    else:
        is_unmasked = (block > _MASKED) | (block == block.max(axis=1)[:, None])
        block[~is_unmasked] = 0
        block -= (sum_rows(block) / is_unmasked.sum(axis=1))[:, None]
        block[~is_unmasked] = 0
    top = compute_top_logits(block)
    # Magnitudes are at most n_classes * top, so only rows with an extreme top need rescaling.
    is_extreme = (top < 1e-15) | (top > 1e15) | (max(orders) > 10)
    if is_extreme.any():
        block[is_extreme] /= np.maximum(np.abs(block[is_extreme]).max(axis=1), _TINY)[:, None]
    scaled_top = block.max(axis=1) if is_extreme.any() else top
    magnitudes = powers = block if list(orders) == [2] else np.abs(block, out=block)
    scores = [top] if 0 in orders else []
    for p in range(1, max(orders) + 1):
        powers = powers * magnitudes if p > 2 else powers
        if p in orders:
            total = np.vecdot(powers, magnitudes) if p > 1 else sum_rows(magnitudes)
            scores.append(scaled_top / np.maximum(total, _TINY) ** (1 / p))
    return np.array(scores).T
