"""The classes of the pool's rows, and the class prototypes of a view."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import inv
from scipy.sparse import issparse

from rashomon_rep._classifier import Logits, map_rows, softmax, sum_by_class
from rashomon_rep._utils import (
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    make_row_slices,
    to_numpy,
)
from rashomon_rep.neighbors import CosineIndex

# The log-likelihood ratio of a pool label with an error rate of 0.001.
LABEL_LOG_ODDS = 7.0

_CLASSES_PER_ROW = 4
# Added to the within-class covariance, as a multiple of its mean variance.
_SHRINKAGE = 0.5
_MAX_COVARIANCE_ROWS = 20_000
# A wider view is neither whitened nor probed.
MAX_DENSE_WIDTH = 4096
_BLOCK_ELEMENTS = 2**20


class PoolClasses(NamedTuple):
    """Each pool row's top classes and their weights, descending, of shape (n_pool, top_count)."""

    columns: IndexArray
    weights: Float64Array

    @classmethod
    def from_labels(cls, targets: IndexArray) -> PoolClasses:
        return cls(targets[:, None], np.ones((len(targets), 1)))

    @classmethod
    def from_logits(cls, blocks: Iterable[Logits], temperature: float) -> PoolClasses:
        """Read the pool's logits, passed as consecutive blocks of rows."""

        def select_top_classes(block: Float64Array) -> Float64Array:
            return np.stack(take_largest(softmax(block), _CLASSES_PER_ROW), axis=1)

        def map_block(logits: Logits) -> Float64Array:
            top_count = min(_CLASSES_PER_ROW, logits.shape[1])
            return map_rows(select_top_classes, logits, 2, top_count, temperature=temperature)

        columns, proba = np.concatenate([map_block(logits) for logits in blocks]).swapaxes(0, 1)
        # The mean top weight is 1, whatever the classifier's mean confidence.
        return cls(columns.astype(np.intp), proba / proba[:, 0].mean())

    @property
    def reliability(self) -> Float64Array:
        """The weight of each row's classes: low where the classifier's confidence is low."""
        return self.weights[:, 0] ** 2

    def compute_log_counts(self, class_count: int) -> Float64Array:
        """Return log(1 + total weight) for each class."""
        return np.log1p(np.bincount(self.columns.ravel(), self.weights.ravel(), class_count))

    def sum_weights(self, ids: Int32Array, factors: Float64Array, class_count: int) -> Float64Array:
        """Sum the weights of the rows ``ids`` (n_samples, k), times ``factors``, by class."""
        # take is several times faster than indexing.
        columns = self.columns.take(ids, axis=0).reshape(len(ids), -1)
        keys = columns + class_count * np.arange(len(ids))[:, None]
        weights = self.weights.take(ids, axis=0).ravel() * factors.repeat(self.weights.shape[1])
        return np.bincount(keys.ravel(), weights, len(ids) * class_count).reshape(-1, class_count)


def take_largest(values: Float64Array, count: int) -> tuple[IndexArray, Float64Array]:
    """Return the columns and values of each row's top ``count`` entries, and set those to -inf.

    Unlike a partition, this breaks ties by column, and it is faster for a small ``count``.
    """
    rows = np.arange(len(values))
    columns = np.empty((len(values), min(count, values.shape[1])), np.intp)
    largest = np.empty(columns.shape)
    for rank in range(columns.shape[1]):
        columns[:, rank] = argmax = values.argmax(axis=1)
        largest[:, rank] = values[rows, argmax]
        values[rows, argmax] = -np.inf
    return columns, largest


def fit_prototypes(
    index: CosineIndex, classes: PoolClasses, class_count: int
) -> tuple[Float32Array, Float64Array, Float64Array, Float32Array | None]:
    """Return each class's direction and offset in one view, the pool's mean, and the precision.

    ``row @ direction - offset`` is the row's projection on the class mean, after whitening by the
    within-class covariance. A class with no pool rows has direction 0. The precision is the inverse
    of that covariance, or None in a view that is not whitened.
    """
    width = index.width
    center, means = _compute_class_means(index, classes, class_count)
    directions, precision = means, None
    if width <= MAX_DENSE_WIDTH:
        scatter = _compute_scatter(index, classes, (means + center).astype(np.float32))
        scatter /= np.trace(scatter) / width or 1
        scatter[np.diag_indices(width)] += _SHRINKAGE
        inverse = inv(scatter, assume_a="pos", overwrite_a=True)
        directions, precision = means @ inverse, inverse.astype(np.float32, order="C")
    norms = np.sqrt(np.vecdot(directions, means).clip(min=1e-12))
    directions = (directions / norms[:, None]).astype(np.float32, order="C")
    return directions, directions @ center, center, precision


def _compute_class_means(
    index: CosineIndex, classes: PoolClasses, class_count: int
) -> tuple[Float64Array, Float64Array]:
    """Return the pool's mean, and each class mean relative to it."""
    weights = (classes.weights * classes.reliability[:, None]).astype(np.float32)
    center, sums = np.zeros(index.width), np.zeros((class_count, index.width))
    block_rows = len(index) if issparse(index.rows) else _BLOCK_ELEMENTS // index.width
    for block in make_row_slices(len(index), block_rows):
        rows = index.take(block)
        sums += sum_by_class(rows, classes.columns[block], weights[block], class_count)
        center += rows.sum(axis=0, dtype=np.float64) / len(index)
    totals = np.bincount(classes.columns.ravel(), weights.ravel(), class_count)[:, None]
    # A class with a total weight below 1e-3 occurs only in softmax tails, so it has no mean.
    return center, (sums / totals.clip(min=1e-3) - center) * (totals > 1e-3)


def _compute_scatter(index: CosineIndex, classes: PoolClasses, means: Float32Array) -> Float64Array:
    """Return the within-class scatter matrix of evenly spaced pool rows."""
    count = min(len(index), _MAX_COVARIANCE_ROWS)
    sample = np.arange(count) * len(index) // count
    scatter = np.zeros((index.width, index.width))
    for block in make_row_slices(count, max(index.width, _BLOCK_ELEMENTS // index.width)):
        ids = sample[block]
        residuals = to_numpy(index.take(ids)) - means[classes.columns[ids, 0]]
        residuals *= classes.weights[ids, :1].astype(np.float32)
        scatter += residuals.T @ residuals
    return scatter
