"""The detector's result on each row."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from rashomon_rep._utils import BoolArray, Float64Array, IndexArray

# The column of a label outside the classes. It equals no target, since -1 marks an OOD row.
_INVALID_COLUMN = -2


class RowScores(NamedTuple):
    """The detector's result on each row."""

    # The class column of the label that the other fields describe.
    predicted: IndexArray
    # (n_samples, n_signals + 1): each signal's term of the log-odds, then the remainder.
    terms: Float64Array
    # The log-likelihood ratio of OOD to in-distribution, without the prior. -inf if not fitted.
    ood_log_odds: Float64Array
    ood_proba: Float64Array
    # P(correct | in distribution).
    conditional_proba: Float64Array
    correct_proba: Float64Array
    # Whether the row is flagged at any threshold.
    is_rejected: BoolArray
    # (n_samples, n_views): the cosine distance to the nearest pool row.
    distances: Float64Array
    # The row of ``Feedback`` whose label applies, and its weight. -1 and 0 if none does.
    feedback_index: IndexArray
    feedback_weight: Float64Array

    @classmethod
    def concatenate(cls, blocks: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def take(self, rows: slice | IndexArray | BoolArray) -> RowScores:
        return RowScores._make(field[rows] for field in self)

    @property
    def ranking_scores(self) -> Float64Array:
        """``correct_proba``, or -1 where ``is_rejected``. A threshold on it is the whole rule."""
        return np.where(self.is_rejected, -1, self.correct_proba)

    @property
    def is_invalid(self) -> BoolArray:
        """Whether the classifier returned a label outside its classes."""
        return np.isneginf(self.terms[:, -1])

    def mask_invalid_labels(self) -> RowScores:
        """Return scores in which a row that ``is_invalid`` is incorrect for every target."""
        return self._replace(predicted=np.where(self.is_invalid, _INVALID_COLUMN, self.predicted))

    def compute_flags(self, threshold: float) -> BoolArray:
        return self.is_rejected | (self.correct_proba < threshold)
