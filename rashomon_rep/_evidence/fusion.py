"""The model that combines the signals: a conditional logit over each sample's candidate classes.

The target is the true class, which is more informative than a correct/incorrect label. All classes
share one weight per signal, so the parameter count does not depend on the class count.
"""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from rashomon_rep._classifier import log_softmax, softmax, solve_newton_step
from rashomon_rep._evidence.evidence import VIEW_SIGNALS, Signals
from rashomon_rep._utils import BoolArray, Float64Array, IndexArray

# Precisions of the Gaussian priors, whose mean is 1 for the first signal and 0 for the others.
_SIGNAL_PRECISION = 1.0
_WEAK_PRECISION = 0.3
_STANDARD_ERRORS = 3.0
_MAX_STEPS = 100
# A slope of 0 would tie all scores.
_MIN_BASELINE_SLOPE = 1e-3
# Leave-one-out predictions are correlated, which inflates a correction's gain under the null.
_NULL_GAIN_PER_CORRECTION = 1.5
# The log-likelihood gain under the null hypothesis has a long tail, even with few weights.
MIN_NULL_GAIN = 5.0
# Divided by the error count, because a spurious correction costs less AUROC with more errors.
_CORRECTION_MARGIN = 150.0


class SignalFusion(BaseEstimator):
    """Converts signals to the log-odds that the predicted class is correct.

    Attributes
    ----------
    weights_ : ndarray of shape (n_signals,)
        Non-negative.
    intercepts_ : ndarray of shape (n_candidates,)
    blend_ : ndarray of shape (3,)
        The weights of the candidates' log-odds and of the classifier's log-odds, and an intercept.
    """

    def fit(self, signals: Signals, targets: IndexArray) -> Self:
        is_true = signals.candidates == targets[:, None]
        is_true[:, -1] = True
        true_ranks = is_true.argmax(axis=1)
        self.weights_, self.intercepts_, shrinkage = _fit_signal_weights(signals, true_ranks)
        # The best model of the true class need not rank errors best, so a binary fit on
        # correct/incorrect combines its log-odds with the classifier's.
        log_odds = np.zeros((len(targets), 2, 2))
        log_odds[:, 0, 0] = self._compute_candidate_terms(signals.values).sum(axis=1)
        log_odds[:, 0, 1] = signals.classifier_log_odds
        is_error = 1 - is_true[:, 0]
        weights, (correct, incorrect), loss = fit_softmax(log_odds, is_error)
        slope, intercepts, baseline_loss = fit_softmax(log_odds[:, :, 1:], is_error)
        # Without a significant gain, the classifier's ranking is kept exactly.
        shrinkage = max(shrinkage**0.5, compute_shrinkage(baseline_loss - loss, MIN_NULL_GAIN))
        baseline = np.array([0, max(slope[0], _MIN_BASELINE_SLOPE), intercepts[0] - intercepts[1]])
        self.blend_ = baseline + shrinkage * (np.append(weights, correct - incorrect) - baseline)
        return self

    def predict_candidate_proba(self, signals: Signals) -> Float64Array:
        """Return the probability that each candidate is the true class."""
        return softmax(signals.values @ self.weights_ + self.intercepts_)

    def compute_terms(self, signals: Signals) -> Float64Array:
        """Return the additive terms of the log-odds: softmax, each signal, and the remainder."""
        candidate_weight, classifier_weight, intercept = self.blend_
        terms = candidate_weight * self._compute_candidate_terms(signals.values)
        terms[:, -1] += intercept
        return np.column_stack([classifier_weight * signals.classifier_log_odds, terms])

    def _compute_candidate_terms(self, values: Float64Array) -> Float64Array:
        """Return each signal's weighted margin, averaged over the competing classes' posterior.

        The last column is the remainder of the log-odds, which falls with that posterior's entropy.
        """
        margins = (values[:, :1] - values[:, 1:]) * self.weights_
        offsets = self.intercepts_[0] - self.intercepts_[1:]
        log_posterior = log_softmax(-margins.sum(axis=2) - offsets)
        posterior = np.exp(log_posterior)
        remainder = np.sum(posterior * (offsets + log_posterior), axis=1)
        return np.column_stack([np.sum(posterior[:, :, None] * margins, axis=1), remainder])


def _fit_signal_weights(
    signals: Signals, true_ranks: IndexArray
) -> tuple[Float64Array, Float64Array, float]:
    """Return the signals' weights, the candidates' intercepts, and the maximum shrinkage factor."""
    values = signals.values - signals.values[:, :1]
    signal_count = values.shape[2]
    view_slice = signals.view_slice
    # Scale a view's signals by their margin's standard deviation. The others are log-probabilities.
    scales = np.ones(signal_count)
    scales[view_slice] = values[:, 1:, view_slice].max(axis=1).std(axis=0)
    is_usable = scales > 1e-6
    is_usable[view_slice] &= np.repeat(find_informative_views(signals.support), len(VIEW_SIGNALS))

    def fit_subset(is_used: BoolArray) -> tuple[Float64Array, Float64Array, float]:
        scaled = values[:, :, is_used] / scales[is_used]
        fitted, intercepts, loss = fit_softmax(scaled, true_ranks, _SIGNAL_PRECISION)
        weights = np.zeros(signal_count)
        weights[is_used] = fitted / scales[is_used]
        return weights, intercepts, loss

    is_used = np.arange(signal_count) == 0
    is_correction = np.zeros(signal_count, bool)
    is_correction[signals.get_slice("correction")] = True
    weights, intercepts, loss = fit_subset(is_used)
    max_shrinkage = 0.0
    error_count = max(1, int(np.count_nonzero(true_ranks)))
    for is_added, gain_per_weight, min_gain in (
        (is_usable & ~is_used & ~is_correction, 1, MIN_NULL_GAIN),
        (is_usable & is_correction, _NULL_GAIN_PER_CORRECTION, _CORRECTION_MARGIN / error_count),
    ):
        if not is_added.any():
            continue
        is_used |= is_added
        new_weights, new_intercepts, new_loss = fit_subset(is_used)
        # Each added weight gains some likelihood under the null hypothesis. Shrinking toward the
        # previous fit keeps a small calibration set from degrading a well-ranked classifier.
        null_gain = gain_per_weight * max(1, int(np.count_nonzero(new_weights[is_added])))
        shrinkage = compute_shrinkage(loss - new_loss, max(null_gain, min_gain))
        weights += shrinkage * (new_weights - weights)
        intercepts += shrinkage * (new_intercepts - intercepts)
        loss = new_loss
        max_shrinkage = max(max_shrinkage, shrinkage)
    return weights, intercepts, max_shrinkage


def compute_shrinkage(gain: float, null_gain: float) -> float:
    """Return the shrinkage factor of a fit: 0 up to ``null_gain``, then rising toward 1."""
    return 1 - (null_gain / max(gain, null_gain)) ** 2


def find_informative_views(support: Float64Array) -> BoolArray:
    """Return whether each view's neighbors have the sample's class more often than chance."""
    return support.mean(axis=0) > _STANDARD_ERRORS * support.std(axis=0) / np.sqrt(len(support))


def fit_softmax(
    values: Float64Array, true_ranks: IndexArray, weight_precision: float = _WEAK_PRECISION
) -> tuple[Float64Array, Float64Array, float]:
    """Return the non-negative MAP weights, the intercepts, and the penalized loss."""
    row_count, candidate_count, signal_count = values.shape
    # Only the first candidate and the last, which represents all other classes, have intercepts.
    indicators = np.eye(candidate_count)[:, [0, -1]]
    design = np.concatenate([values, np.tile(indicators, (row_count, 1, 1))], axis=2)
    is_weight = np.arange(signal_count + 2) < signal_count
    precision = np.diag(np.where(is_weight, weight_precision, _WEAK_PRECISION))
    parameters, loss = fit_conditional_logit(design, true_ranks, precision, is_weight)
    return parameters[:signal_count], indicators @ parameters[signal_count:], loss


def fit_conditional_logit(
    design: Float64Array,
    true_ranks: IndexArray,
    precision: Float64Array,
    is_non_negative: BoolArray,
    offsets: Float64Array | float = 0.0,
) -> tuple[Float64Array, float]:
    """Return the MAP parameters of ``softmax(design @ parameters + offsets)``, and their loss.

    ``design`` has shape (n_samples, n_candidates, n_parameters). The prior is Gaussian, with the
    ``precision`` matrix, and a mean of 1 for the first parameter and 0 for the others.
    """
    row_count, candidate_count, parameter_count = design.shape
    flat_design = design.reshape(-1, parameter_count)
    rows = np.arange(row_count)
    prior = np.eye(parameter_count)[0]
    observed = design[rows, true_ranks].sum(axis=0)

    def compute_loss(parameters: Float64Array) -> tuple[float, Float64Array]:
        scores = (flat_design @ parameters).reshape(row_count, candidate_count)
        log_proba = log_softmax(scores + offsets)
        penalty = (parameters - prior) @ precision @ (parameters - prior) / 2
        return float(penalty - log_proba[rows, true_ranks].sum()), np.exp(log_proba)

    parameters = prior
    loss, proba = compute_loss(parameters)
    for _ in range(_MAX_STEPS):
        expected = (proba[:, None] @ design)[:, 0]
        gradient = expected.sum(axis=0) - observed + precision @ (parameters - prior)
        covariance = (flat_design.T * proba.ravel()) @ flat_design - expected.T @ expected
        low = np.where(is_non_negative, -parameters, -np.inf)
        step = solve_newton_step(gradient, covariance + precision, low, np.full(len(low), np.inf))
        while (trial := compute_loss(parameters + step))[0] > loss + 1e-9:
            step /= 2
        parameters = parameters + step
        gain = loss - trial[0]
        loss, proba = trial
        if gain < 1e-6:
            break
    return np.where(is_non_negative & (parameters <= 1e-9), 0, parameters), loss
