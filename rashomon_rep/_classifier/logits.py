"""A classifier's output as checked logits, and the softmax of logits at any temperature."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._classifier.columns import as_array
from rashomon_rep._utils import (
    ArrayInput,
    BoolArray,
    Float64Array,
    IndexArray,
    make_row_slices,
    run_in_threads,
    to_real_numbers,
)

# float32 or float64, of shape (n_samples, n_classes).
type Logits = NDArray[np.floating]

_BLOCK_ELEMENTS = 2**17
# Probabilities rounded to bfloat16, or to two decimals, sum to 1 only approximately.
_SUM_TOLERANCE = 0.05
# One or two rows of true logits, such as [1, 0], can look like probabilities by chance.
_MIN_PROBABILITY_ROWS = 4
_ZERO_PROBABILITY = 1e-12
# Sigmoid outputs span most of [0, 1]. Cosine similarities, which are valid logits, do not.
_MIN_SIGMOID_RANGE = 0.8
_MIN_SIGMOID_ROWS = 20


def make_cache_blocks(logits: Logits) -> list[slice]:
    """Return row slices whose temporary arrays fit in the CPU cache."""
    return make_row_slices(len(logits), _BLOCK_ELEMENTS // logits.shape[1])


def map_rows(
    function: Callable[[Float64Array], Float64Array],
    logits: Logits,
    *row_shape: int,
    temperature: Float64Array | float | None = None,
    out: Float64Array | None = None,
) -> Float64Array:
    """Apply ``function`` to float64 copies of blocks of rows, in parallel.

    Each row is first divided by ``temperature``: one number, or one per row.
    """
    result = np.empty((len(logits), *row_shape)) if out is None else out
    factors = None if temperature is None else 1 / temperature
    is_in_place = result.shape == logits.shape

    def apply_to_block(rows: slice) -> None:
        block = result[rows] if is_in_place else np.empty(logits[rows].shape)
        block[:] = logits[rows]
        if factors is not None:
            # A class masked with the lowest float overflows to -inf, which is a mask too.
            with np.errstate(over="ignore"):
                block *= factors[rows, None] if isinstance(factors, np.ndarray) else factors
        if (values := function(block)) is not block or not is_in_place:
            result[rows] = values

    run_in_threads(apply_to_block, make_cache_blocks(logits))
    return result


def check_logits(
    array: ArrayInput, name: str = "logits", first_row: int = 0, *, is_fitting: bool = False
) -> Logits:
    """Return logits of shape (n_samples, n_classes). A binary margin z becomes [0, z].

    ``first_row`` is the row index that error messages report for ``array[0]``.
    """
    values = read_raw_scores(array, name, first_row, is_fitting=is_fitting)
    return as_logits(values, name, first_row)


def read_raw_scores(
    array: ArrayInput, name: str = "logits", first_row: int = 0, *, is_fitting: bool = False
) -> Logits:
    """Return ``array`` as a matrix, or raise if it contains probabilities. NaN is not checked."""
    values = _as_matrix(array, name)
    if not first_row and _is_probability_matrix(values, is_fitting):
        raise ValueError(
            f"{name} holds probabilities, not logits. In a Views, pass them as proba=...; "
            "elsewhere, pass their log."
        )
    if is_fitting and not first_row and _is_sigmoid_output(values):
        raise ValueError(
            f"All values of {name} lie in [0, 1], so they look like sigmoid outputs or "
            "unnormalized probabilities, not logits. Pass the scores before the sigmoid "
            "(scipy.special.logit). If they are logits, subtract 1, which keeps their softmax."
        )
    return values


def as_logits(array: ArrayInput, name: str, first_row: int = 0) -> Logits:
    """As :func:`check_logits`, for values that are known not to be probabilities."""
    values = _as_matrix(array, name)
    if values.shape[1] == 1:
        # An infinite margin masks the other class.
        is_certain = values == np.inf
        values = np.hstack([np.where(is_certain, -np.inf, 0), np.where(is_certain, 0, values)])
    # These two reductions are faster than the row maxima, and rule out NaN, +inf and all -inf.
    if values.size and not (values.max() < np.inf and values[:, 0].min() > -np.inf):
        compute_top_logits(values, name, first_row)
    return values


def compute_top_logits(values: Logits, name: str = "logits", first_row: int = 0) -> Logits:
    """Return each row's largest logit, which must be finite."""
    maxima = compute_row_maxima(values)
    if not (is_finite := np.isfinite(maxima)).all():
        raise ValueError(
            f"Row {first_row + is_finite.argmin()} of {name} contains NaN or +inf, or is all -inf. "
            "Run the classifier on that sample again, in float32, or drop it from every view."
        )
    return maxima


def check_probabilities(array: ArrayInput, name: str = "proba", first_row: int = 0) -> Logits:
    """Return probabilities of shape (n_samples, n_classes). One column p becomes [1 - p, p].

    In a row that was rounded or truncated to its top classes, the missing mass goes to the zeros.
    """
    values = _as_matrix(array, name)
    if values.shape[1] == 1:
        values = np.hstack([1 - values.astype(np.float64), values])
    is_valid = np.ones(len(values), bool)
    if values.size and not values.min() >= 0:
        is_valid = values.min(axis=1) >= -1e-6
        values = values.clip(min=0)
    with np.errstate(invalid="ignore", over="ignore"):
        deficits = 1 - values @ np.ones(values.shape[1], values.dtype)
    if len(rows := np.flatnonzero(is_valid & (np.abs(deficits) > _SUM_TOLERANCE))):
        values = values.astype(np.float64)
        values[rows], is_valid[rows] = _restore_tails(values[rows], deficits[rows])
    if not is_valid.all():
        raise ValueError(
            f"Row {first_row + is_valid.argmin()} of {name} is not a set of class probabilities: "
            "these lie in [0, 1], sum to 1 and contain no NaN. Normalize each row, or in a Views, "
            "pass raw scores as logits=..."
        )
    return values


def _restore_tails(values: Float64Array, deficits: Float64Array) -> tuple[Float64Array, BoolArray]:
    """Return rows that sum to 1, and whether rounding or truncation explains each row's deficit."""
    is_zero = values == 0
    zero_counts = is_zero.sum(axis=1)
    fill_values = deficits / zero_counts.clip(min=1)
    min_nonzero = values.min(axis=1, initial=1, where=~is_zero)
    is_truncated = (zero_counts > 0) & (fill_values > 0) & (fill_values < min_nonzero)
    restored = values + is_zero * np.where(is_truncated, fill_values, 0)[:, None]
    # Rounding to two decimals moves each value by at most 0.005.
    is_rounded = np.abs(deficits) <= 0.005 * values.shape[1]
    is_rounded &= np.abs(values - values.round(2)).max(axis=1) < 1e-6
    with np.errstate(invalid="ignore"):
        restored /= restored.sum(axis=1, keepdims=True)
    return restored, (is_truncated | is_rounded) & (values.max(axis=1) <= 1) & values.any(axis=1)


def to_log_probabilities(array: ArrayInput, name: str = "proba", first_row: int = 0) -> Logits:
    """Return the log of probabilities. Zeros become at most ``_ZERO_PROBABILITY``."""

    def compute_log(block: Float64Array) -> Float64Array:
        if (is_zero := block == 0).any():
            minima = block.min(axis=1, keepdims=True, initial=_ZERO_PROBABILITY, where=~is_zero)
            block = np.where(is_zero, minima, block)
        return np.log(block)

    probabilities = check_probabilities(array, name, first_row)
    return map_rows(compute_log, probabilities, probabilities.shape[1])


def smooth_logits(logits: Logits, smoothing: float) -> Logits:
    """Return ``log(softmax(logits) + smoothing)``, or ``logits`` itself if ``smoothing`` is 0."""
    if not smoothing:
        return logits
    return map_rows(lambda block: np.log(softmax(block) + smoothing), logits, logits.shape[1])


def _as_matrix(array: ArrayInput, name: str) -> NDArray[np.floating]:
    values = to_real_numbers(as_array(array, name), name)
    if values.ndim not in (1, 2) or values.shape[1:] == (0,):
        raise ValueError(
            f"{name} must have shape (n_samples, n_classes), or (n_samples,) for two classes, got "
            f"{values.shape}.{' Concatenate a list of batches.' if values.ndim > 2 else ''}"
        )
    is_narrow = values.dtype.kind == "f" and values.itemsize <= 4
    values = values.astype(np.float32 if is_narrow else np.float64, copy=False)
    return values[:, None] if values.ndim == 1 else values


def _is_probability_matrix(values: Logits, is_fitting: bool) -> bool:
    row_count, column_count = values.shape
    # A batch of binary margins can lie in [0, 1] by chance. A whole calibration set cannot.
    if column_count == 1 and not is_fitting:
        return False
    min_row_count = 1 if is_fitting and column_count > 1 else _MIN_PROBABILITY_ROWS
    if row_count < min_row_count or not _is_in_unit_interval(values):
        return False
    return column_count == 1 or bool(np.all(np.abs(values.sum(axis=1) - 1) <= _SUM_TOLERANCE))


def _is_sigmoid_output(values: Logits) -> bool:
    is_candidate = len(values) >= _MIN_SIGMOID_ROWS and _is_in_unit_interval(values)
    return is_candidate and bool(np.ptp(values) > _MIN_SIGMOID_RANGE)


def _is_in_unit_interval(values: Logits) -> bool:
    # The first row rules out most logits without a pass over the others.
    return all(0 <= part.min() <= part.max() <= 1 for part in (values[0], values))


def compute_row_maxima(values: Logits) -> NDArray[np.floating]:
    if not (values.flags.c_contiguous and values.size):
        return values.max(axis=1)
    # reduceat avoids the per-row overhead of max(axis=1), which dominates on short rows.
    return np.maximum.reduceat(values.ravel(), np.arange(0, values.size, values.shape[1]))


def sum_rows[Float: np.floating](block: NDArray[Float]) -> NDArray[Float]:
    """Return ``block.sum(axis=1)``, several times faster on short rows."""
    return np.einsum("ij->i", block)


def subtract_row_maxima[Float: np.floating](block: NDArray[Float]) -> NDArray[Float]:
    """Shift each row in place, so that its largest entry is 0."""
    block -= compute_row_maxima(block)[:, None]
    return block


def softmax(block: Float64Array) -> Float64Array:
    np.exp(subtract_row_maxima(block), out=block)
    block /= sum_rows(block)[:, None]
    return block


def log_softmax(block: Float64Array) -> Float64Array:
    subtract_row_maxima(block)
    block -= np.log(sum_rows(np.exp(block)))[:, None]
    return block


def compute_top_probability(block: Float64Array) -> Float64Array:
    return 1 / sum_rows(np.exp(subtract_row_maxima(block), out=block))


def compute_log_sum_exp(block: Float64Array) -> Float64Array:
    block -= (maxima := compute_row_maxima(block))[:, None]
    return maxima + np.log(sum_rows(np.exp(block, out=block)))


def compute_top_log_odds(block: Float64Array, columns: IndexArray | None = None) -> Float64Array:
    """Return log(p / (1 - p)) of the top class or of ``columns``, accurate if p rounds to 1."""
    selected = np.arange(len(block)), block.argmax(axis=1) if columns is None else columns
    top = block[selected]
    block[selected] = -np.inf
    other_maxima = compute_row_maxima(block)
    block -= np.where(other_maxima > -np.inf, other_maxima, 0)[:, None]
    return top - other_maxima - np.log(np.maximum(sum_rows(np.exp(block, out=block)), 1))
