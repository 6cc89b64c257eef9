"""Turns the features that a classifier reads into a view for cosine search."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator

from rashomon_rep._utils import (
    ArrayInput,
    Float32Array,
    Float64Array,
    get_column_labels,
    to_numpy,
    to_real_numbers,
)
from rashomon_rep.views import Views, align_columns

_MAX_WIDTH = 512

type FeatureMatrix = Float64Array | csr_array


def as_feature_matrix(features: ArrayInput) -> FeatureMatrix:
    """Return a float64 copy. Raise ``ValueError`` or ``TypeError`` for anything but numbers."""
    if issparse(features):
        return csr_array(features, dtype=np.float64, copy=True)
    if hasattr(features, "iloc"):
        # Nullable dtypes mark a missing value with NA, which NumPy cannot convert.
        features = features.to_numpy(object, na_value=np.nan)  # type: ignore[union-attr]
    values = to_real_numbers(features, "the estimator's features")
    return values.reshape(len(values), -1).astype(np.float64)


@dataclass(eq=False, repr=False)
class FeatureProjection(BaseEstimator):
    """Scales and centers features, and hashes wide ones into ``_MAX_WIDTH`` columns.

    A last, constant column makes the cosine depend on a row's norm, and rules out all-zero rows.
    """

    def fit(self, features: ArrayInput) -> Self:
        self.columns_ = list(map(str, get_column_labels(features)))
        matrix = as_feature_matrix(features)
        width = matrix.shape[1]
        finite_counts = np.full(width, matrix.shape[0])
        if not issparse(matrix):
            finite_counts = np.isfinite(matrix).sum(axis=0)
        sums = _impute_values(matrix.copy(), np.zeros(width)).sum(axis=0)
        self.means_ = sums / finite_counts.clip(min=1)
        matrix = _impute_values(matrix, self.means_)
        if issparse(matrix):
            variances = ((matrix * matrix).mean(axis=0) - self.means_**2).clip(min=0)
        else:
            variances = matrix.var(axis=0)
        # Indicators and TF-IDF weights keep their scale, so that rare ones do not dominate.
        is_indicator = (to_numpy(matrix.min(axis=0)) == 0) & (to_numpy(matrix.max(axis=0)) <= 1)
        is_varying = variances > 1e-12 * self.means_**2
        scales = np.where(is_varying & ~is_indicator, np.sqrt(variances), 1)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
        entries = signs / scales, np.arange(width) % _MAX_WIDTH, np.arange(width + 1)
        self.projection_ = csr_array(entries, (width, min(width, _MAX_WIDTH) + 1))
        self.offsets_ = -self.means_ @ self.projection_
        self.offsets_[-1] = np.sqrt(np.sum(variances / scales**2)) or 1
        return self

    def transform(self, features: ArrayInput) -> Float32Array:
        if self.columns_ and get_column_labels(features):
            table = Views(features=features)
            features = align_columns(table, {"features": self.columns_})["features"]
        matrix = as_feature_matrix(features)
        if matrix.shape[1] != len(self.means_):
            raise ValueError(
                f"The estimator's features must have {len(self.means_)} columns, as on reference, "
                f"got {matrix.shape[1]}."
            )
        projected = to_numpy(_impute_values(matrix, self.means_) @ self.projection_)
        return (projected + self.offsets_).astype(np.float32)


def _impute_values(matrix: FeatureMatrix, means: Float64Array) -> FeatureMatrix:
    """Replace NaN and infinity in place by their column's entry in ``means``."""
    if isinstance(matrix, csr_array):
        np.copyto(matrix.data, means[matrix.indices], where=~np.isfinite(matrix.data))
    else:
        np.copyto(matrix, means, where=~np.isfinite(matrix))
    return matrix
