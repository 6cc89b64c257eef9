"""Checks on inputs that hold one value per sample."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import ArrayInput, BoolArray, Float64Array, to_numpy, to_real_numbers
from rashomon_rep.views import check_same_order

type LabelArray = NDArray[np.generic]
type Weights = ArrayInput | None


def as_array(array: ArrayInput, name: str) -> NDArray[np.generic]:
    """Convert a classifier's output or labels to an array. Raise for ragged rows and records."""
    try:
        values = to_numpy(array)
        if values.dtype == object and values.shape[1:] == (1,) and np.ndim(values[:1].tolist()) > 2:
            # Unpack a table whose only column contains vectors.
            values = to_numpy(values[:, 0])
    except ValueError as error:
        if missing_rows := [
            index for index, row in enumerate(cast(Iterable[object], array)) if row is None
        ]:
            raise ValueError(
                f"Row {missing_rows[0]} of {name} is missing. Drop that sample from every input."
            ) from error
        raise ValueError(
            f"The rows of {name} must have equal lengths. Concatenate a list of batches, and drop "
            "samples that have no value."
        ) from error
    if values.dtype != object or not values.size:
        return values
    if not values.ndim:
        raise ValueError(
            f"{name} must be a list or a dense array, in order, got {type(array).__name__}."
        )
    if isinstance(first := values.flat[0], Mapping):
        raise ValueError(
            f"{name} contains records with the fields {list(first)}. Pass one column, as in "
            f"dataset[{next(iter(first), 'name')!r}]."
        )
    return values


def as_column(array: ArrayInput, name: str, row_count: int | None = None) -> NDArray[np.generic]:
    """Return one value per sample, from an array of shape (n,) or (n, 1)."""
    values = as_array(array, name)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(
            f"{name} must contain one value per sample, shape (n_samples,), got "
            f"{type(array).__name__} of shape {values.shape}."
        )
    if row_count is not None and len(values) != row_count:
        raise ValueError(f"{name} has {len(values)} rows, but there are {row_count} samples.")
    return values


def as_numbers(array: ArrayInput, name: str, row_count: int | None = None) -> Float64Array:
    """Return one float64 per sample. Allow infinity, and raise for NaN."""
    values = to_real_numbers(as_column(array, name, row_count), name).astype(np.float64, copy=False)
    if (is_nan := np.isnan(values)).any():
        raise ValueError(f"Row {is_nan.argmax()} of {name} is NaN. Drop it from every input.")
    return values


def check_unit_interval(values: Float64Array, name: str, remedy: str) -> Float64Array:
    """Return a copy clipped to [0, 1]. Raise for values outside it by more than 1e-6."""
    low, high = values.min(initial=1), values.max(initial=0)
    if not (low >= -1e-6 and high <= 1 + 1e-6):
        raise ValueError(f"{name} must lie in [0, 1], got {low:g} to {high:g}. {remedy}")
    return values.clip(0, 1)


def check_fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number above 0 and below 1, got {value!r}.")
    return float(value)


def check_weights(sample_weight: Weights, row_count: int) -> Float64Array:
    if sample_weight is None:
        return np.ones(row_count)
    weights = as_numbers(sample_weight, "sample_weight", row_count)
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError(
            "sample_weight must be finite and not negative, and the weights cannot all be zero; "
            f"got {weights.min():g} to {weights.max():g}."
        )
    return weights


def check_aligned(**arrays: Any) -> None:
    """Raise if the pandas objects among ``arrays`` differ in their index."""
    check_same_order({key: array.index for key, array in arrays.items() if hasattr(array, "iloc")})


def check_outcomes(
    correct: ArrayInput,
    confidence: ArrayInput,
    sample_weight: Weights = None,
    name: str = "confidence",
) -> tuple[BoolArray, Float64Array, Float64Array | None]:
    """Return a metric's arguments as arrays, without the rows of zero weight."""
    outcomes = as_column(correct, "correct")
    if not len(outcomes):
        raise ValueError("correct is empty, and a metric needs at least one sample.")
    if outcomes.dtype != bool:
        numbers = as_numbers(outcomes, "correct")
        if (is_invalid := (numbers != 0) & (numbers != 1)).any():
            raise ValueError(
                f"correct must be True or False (1 or 0), got {numbers[is_invalid.argmax()]:g}. "
                "Pass predicted == y first, and the confidence second."
            )
    is_correct = outcomes.astype(bool, copy=False)
    scores = as_numbers(confidence, name, len(outcomes))
    weights = None if sample_weight is None else check_weights(sample_weight, len(outcomes))
    check_aligned(**{"correct": correct, name: confidence, "sample_weight": sample_weight})
    if weights is None:
        return is_correct, scores, None
    has_weight = weights > 0
    return is_correct[has_weight], scores[has_weight], weights[has_weight]
