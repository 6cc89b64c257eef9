"""An estimator's output in its three kinds, and its conversion to the detector's entries."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._classifier import LabelArray, check_probabilities, compute_top_logits
from rashomon_rep._utils import IndexArray

OUTPUT_KINDS = ("logits", "proba", "labels")
# Rounded probabilities can sum to slightly more than 1, and truncated ones to less.
_MAX_PROBABILITY_SUM = 1.05


class EstimatorOutput(NamedTuple):
    kind: str
    # Logits or probabilities, of shape (n, n_classes) or (n,) for two classes. None for labels.
    scores: NDArray[np.floating] | None = None
    # The labels that the estimator returned, if any. They take priority over the argmax.
    labels: NDArray[np.object_] | None = None


def infer_output_kind(outputs: list[object]) -> str:
    """Return the kind of most of a function's outputs, so that a few invalid ones do not decide."""
    if isinstance(outputs[0], np.ndarray):
        scores = np.array(outputs, np.float64)
        with np.errstate(invalid="ignore"):
            is_proba = (scores.min(axis=1) >= 0) & (scores.sum(axis=1) <= _MAX_PROBABILITY_SUM)
        return "proba" if is_proba.mean() > 0.5 else "logits"
    numbers = np.array([value for value in outputs if isinstance(value, Real)], np.float64)
    numbers = numbers[np.isfinite(numbers)]
    if 2 * len(numbers) <= len(outputs) or (numbers == numbers.round()).all():
        return "labels"
    return "proba" if np.mean((numbers >= 0) & (numbers <= 1)) > 0.99 else "logits"


def stack_outputs(outputs: list[object], kind: str) -> EstimatorOutput:
    """Return a function's outputs as one array. Raise ``ValueError`` if any is invalid."""
    if kind == "labels":
        return EstimatorOutput(kind, labels=np.array(outputs, object))
    if not all(isinstance(value, np.ndarray | Real) for value in outputs):
        raise ValueError(f"{kind} must be numbers.")
    scores = np.array(outputs, np.float64)
    if kind == "proba":
        check_probabilities(scores)
    elif scores.ndim == 2:
        compute_top_logits(scores)
    elif np.isnan(scores).any():
        raise ValueError("A margin must not be NaN.")
    return EstimatorOutput(kind, scores)


def find_columns(labels: NDArray[np.object_], classes: LabelArray) -> IndexArray:
    """Return each label's index in ``classes``, or -1."""
    columns = {label: column for column, label in enumerate(classes.tolist())}
    return np.array([columns.get(label, -1) for label in labels.tolist()], np.intp)


def make_one_hot(columns: IndexArray, class_count: int) -> NDArray[np.float32]:
    """Return the probabilities of bare labels. Column -1 gives a uniform row."""
    proba = (columns[:, None] == np.arange(class_count)).astype(np.float32)
    proba[columns < 0] = 1 / class_count
    return proba
