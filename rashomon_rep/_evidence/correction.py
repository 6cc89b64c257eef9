"""Kernel ridge regression, in one view, on the class residuals of the calibration rows.

An unlabeled pool repeats the classifier's confusions. This finds the regions where they occur.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import inv
from scipy.sparse import csr_array, issparse

from rashomon_rep._utils import Float32Array, Float64Array, IndexArray, make_row_slices, to_numpy
lazy from rashomon_rep._evidence.kernels import project_selected_rows

# The centers, of shape (n_centers, width); the coefficients, of shape (n_classes, n_centers); and
# the RBF kernel's gamma. In a sparse view, rows, centers and queries are CSR arrays.
type Correction = tuple[Float32Array, Float32Array, float]

# Chosen on training rows held out from a pool. Results change little within a factor of two.
_RELATIVE_GAMMA = 2.0
_RIDGE = 0.2
# Rows with a higher kernel value are duplicates, which leak labels in a leave-one-out fit.
_DUPLICATE_KERNEL = 0.99
_BLOCK_ELEMENTS = 2**18


def fit_correction(
    rows: Float32Array, residuals: Float32Array, candidates: IndexArray
) -> tuple[Correction, Float64Array]:
    """Fit residuals of shape (n_rows, n_classes) on unit rows.

    Also return the leave-one-out prediction for each row's ``candidates``.
    """
    gamma = _RELATIVE_GAMMA / (2 * _compute_total_variance(rows) + 1e-12)
    kernel = _compute_kernel(rows, rows, gamma, np.float64)
    is_center = (kernel > _DUPLICATE_KERNEL).argmax(axis=1) == np.arange(len(kernel))
    kernel = kernel.compress(is_center, axis=1)
    system = kernel[is_center]
    system[np.diag_indices(len(system))] += _RIDGE
    inverse = np.ascontiguousarray(inv(system, assume_a="pos", overwrite_a=True))
    coefficients = np.empty((residuals.shape[1], len(system)), np.float32)
    # A row has residuals only for its candidates. Blocks of classes bound the float64 temporaries.
    for columns in make_row_slices(len(coefficients), _BLOCK_ELEMENTS // len(system)):
        coefficients[columns] = csr_array(residuals[is_center, columns].T) @ inverse
    nearest = kernel.argmax(axis=1)[:, None]
    errors = coefficients[candidates, nearest] / inverse.diagonal()[nearest]
    leave_one_out = residuals[np.flatnonzero(is_center)[nearest], candidates] - errors
    return (rows[is_center], coefficients, gamma), leave_one_out


def apply_correction(
    correction: Correction, queries: Float32Array, candidates: IndexArray
) -> Float32Array:
    """Return the predicted residual of each query's candidate classes, shaped as ``candidates``."""
    centers, coefficients, gamma = correction
    kernel = _compute_kernel(queries, centers, gamma, np.float32)
    return project_selected_rows(coefficients, candidates, kernel)[0]


def _compute_kernel[T: np.floating](
    queries: Float32Array, centers: Float32Array, gamma: float, dtype: type[T]
) -> NDArray[T]:
    # In float32, the rounding of a row's products would depend on its batch.
    left, right = queries.astype(np.float64), centers.astype(np.float64)
    exponents = to_numpy((2 * gamma * left) @ right.T)
    exponents -= gamma * _compute_squared_norms(left)[:, None]
    exponents -= gamma * _compute_squared_norms(right)
    # Lower exponents would produce float32 subnormals, which are slow.
    kernel = exponents.astype(dtype, copy=False)
    return np.exp(kernel.clip(-60, 0, out=kernel), out=kernel)


def _compute_squared_norms(rows: Float64Array) -> Float64Array:
    return (rows * rows).sum(axis=1) if issparse(rows) else np.vecdot(rows, rows)


def _compute_total_variance(rows: Float32Array) -> float:
    values = rows.astype(np.float64)
    mean = values.mean(axis=0)
    return max(0.0, float(_compute_squared_norms(values).mean() - mean @ mean))
