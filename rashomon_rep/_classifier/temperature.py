"""Maximum-likelihood temperatures, by Newton's method on one or two parameters."""

from typing import Self

import numpy as np
from scipy.optimize import lsq_linear

from rashomon_rep._classifier.logits import (
    Logits,
    compute_row_maxima,
    make_cache_blocks,
    smooth_logits,
)
from rashomon_rep._utils import Float64Array, IndexArray, reuse_threads, run_in_threads, warn_caller

# As a multiple of the mean misclassification margin. Above it, the softmax is nearly uniform.
_MAX_TEMPERATURE_RATIO = 1e4
# As a multiple of the plain temperature. Without this bound, a few errors at one end of the score
# range drive the temperature at the other end to 0.
_MIN_TEMPERATURE_RATIO = 0.1
# Larger problems run in float32, whose rounding averages out over the rows.
_FLOAT64_ELEMENTS = 2**20
# Lower exponents do not change a sum that is at least 1, and produce slow subnormal numbers.
_MIN_EXPONENT = -60.0
_MAX_STEPS = 200
_SMOOTHING_GRID = (0.0, *np.geomspace(1e-8, 1, 17).tolist())
# Each grid point costs a temperature fit, and this many logits suffice for one parameter.
_MAX_SMOOTHING_ELEMENTS = 2**21


class TemperatureLoss:
    """The log-loss of a calibration set, as a function of each row's temperature.

    Parameters
    ----------
    logits : ndarray of shape (n_samples, n_classes)
    targets : ndarray of shape (n_samples,)
        The column of each row's true class.
    weights : ndarray of shape (n_samples,)
    """

    def __init__(self, logits: Logits, targets: IndexArray, weights: Float64Array) -> None:
        self.blocks = make_cache_blocks(logits)
        dtype = np.float64 if logits.size <= _FLOAT64_ELEMENTS else np.float32
        self.shifted_logits: Logits = np.empty(logits.shape, dtype)

        def shift_block(rows: slice) -> None:
            block = logits[rows]
            output = self.shifted_logits[rows]
            maxima = compute_row_maxima(block)[:, None]
            with np.errstate(over="ignore"):
                np.subtract(block, maxima, out=output, dtype=np.result_type(block, output))

        run_in_threads(shift_block, self.blocks)
        margins = -self.shifted_logits[np.arange(len(targets)), targets].astype(np.float64)
        # No temperature changes the loss of a row whose true class is masked.
        is_unmasked = np.isfinite(margins)
        self.margins = np.where(is_unmasked, margins, 0)
        self.weights = weights * is_unmasked / weights.sum()
        self.error_weight = self.weights[self.margins > 0].sum()
        self.plain_temperature = 1.0

    def fit_plain(self) -> Self:
        """Set ``plain_temperature`` to the best single temperature."""
        if not self.error_weight:
            warn_caller(
                "The classifier makes no errors on the calibration set, so the temperature cannot "
                "be estimated and stays 1. Calibrate on more held-out rows."
            )
            return self
        error_margin = float(np.dot(self.weights, self.margins) / self.error_weight)
        self.max_temperature: float = _MAX_TEMPERATURE_RATIO * error_margin
        # A calibrated classifier's errors have a mean margin of about 2.
        start = np.array([error_margin / 2])
        best = self._minimize(np.ones((len(self.margins), 1)), start, -1, 1e-12 * error_margin)
        self.plain_temperature = float(best[0])
        return self

    def fit_endpoints(self, positions: Float64Array, power: int) -> Float64Array:
        """Return the best temperatures at positions 0 and 1. Call :meth:`fit_plain` first.

        ``temperature**power`` is affine in the position.
        """
        start = np.full(2, self.plain_temperature)
        if not self.error_weight or np.ptp(positions[self.weights > 0]) == 0:
            return start
        design = np.column_stack([1 - positions, positions])
        return self._minimize(design, start, power, _MIN_TEMPERATURE_RATIO * self.plain_temperature)

    def evaluate(self, temperatures: Float64Array) -> tuple[float, Float64Array, Float64Array]:
        """Return the mean loss, and each row's term of its first and second derivatives.

        The derivatives are with respect to a factor on the row's scaled logits, at 1.
        """
        factors = (1 / temperatures).astype(self.shifted_logits.dtype)
        ones = np.ones(self.shifted_logits.shape[1], self.shifted_logits.dtype)
        moments = np.empty((3, len(factors)))

        def sum_moments(rows: slice) -> None:
            with np.errstate(over="ignore"):
                scaled = self.shifted_logits[rows] * factors[rows, None]
            np.maximum(scaled, _MIN_EXPONENT, out=scaled)
            terms = np.exp(scaled)
            moments[0, rows] = terms @ ones
            for power in (1, 2):
                terms *= scaled
                moments[power, rows] = terms @ ones

        run_in_threads(sum_moments, self.blocks)
        mean, mean_square = moments[1:] / moments[0]
        scaled_margins = self.margins * factors
        loss = float(np.sum(self.weights * (np.log(moments[0]) + scaled_margins)))
        return loss, self.weights * (mean + scaled_margins), self.weights * (mean_square - mean**2)

    @reuse_threads()
    def _minimize(
        self, design: Float64Array, start: Float64Array, power: int, min_temperature: float
    ) -> Float64Array:
        """Minimize the loss over t, with row temperatures ``(design @ t**power) ** power``."""
        low, high = sorted((min_temperature**power, self.max_temperature**power))
        # Near the optimum, convergence is quadratic for power=-1, but not for power=1.
        tolerance = 1e-4 if power == -1 else 1e-6
        rounding = 8 * np.finfo(self.shifted_logits.dtype).eps
        parameters = start**power
        loss, gradients, second_derivatives = self.evaluate((design @ parameters) ** power)
        for _ in range(_MAX_STEPS):
            # Steps are relative, so that the scale of the logits does not matter.
            jacobian = -power * design * parameters / (design @ parameters)[:, None]
            step = solve_newton_step(
                gradients @ jacobian,
                (jacobian.T * second_derivatives) @ jacobian,
                np.maximum(low / parameters - 1, -0.9),
                np.minimum(high / parameters - 1, 9.0),
            )
            while np.abs(step).max() > tolerance:
                trial = self.evaluate((design @ (parameters * (1 + step))) ** power)
                if trial[0] <= loss * (1 + rounding):
                    break
                step /= 2
            parameters = parameters * (1 + step)
            if np.abs(step).max() <= tolerance:
                break
            loss, gradients, second_derivatives = trial
        return parameters**power


def fit_smoothing(logits: Logits, targets: IndexArray, weights: Float64Array) -> float:
    """Return the ``smooth_logits`` constant with the lowest log-loss at its best temperature."""
    rows = slice(None, None, -(-logits.size // _MAX_SMOOTHING_ELEMENTS))

    def compute_loss(smoothing: float) -> float:
        loss = TemperatureLoss(smooth_logits(logits[rows], smoothing), targets[rows], weights[rows])
        if not loss.error_weight:
            return np.inf
        return loss.evaluate(np.full(len(loss.margins), loss.fit_plain().plain_temperature))[0]

    return min(_SMOOTHING_GRID, key=compute_loss)


def solve_newton_step(
    gradient: Float64Array, hessian: Float64Array, low: Float64Array, high: Float64Array
) -> Float64Array:
    """Return the step within [low, high] that minimizes the quadratic model."""
    scale = np.trace(hessian) + np.abs(gradient).sum() + np.finfo(np.float64).tiny
    cholesky_factor = np.linalg.cholesky(hessian / scale + 1e-12 * np.eye(len(gradient)))
    target = np.linalg.solve(cholesky_factor, -gradient / scale)
    step = np.linalg.solve(cholesky_factor.T, target)
    if np.all((low <= step) & (step <= high)):
        return step
    return lsq_linear(cholesky_factor.T, target, bounds=(low, high), method="bvls", tol=1e-15).x
