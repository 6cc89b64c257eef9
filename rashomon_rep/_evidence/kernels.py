"""Sums and inner products over each sample's neighbors or candidates, without gathered copies."""

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import REORDER_SUMS, Float32Array, Float64Array, IndexArray, compile_kernel
from rashomon_rep.neighbors.rows import as_read_only

type Ids = NDArray[np.integer]


def sum_by_class_rank(
    classes: IndexArray, values: Float64Array, rank_weights: Float64Array, class_count: int
) -> Float64Array:
    """Return weighted sums of ``values`` (n_samples, k) by class, of shape (n_samples, n_classes).

    A class's i-th neighbor has the weight ``rank_weights[i]``, or 0 beyond its length.
    """
    totals = np.zeros((len(classes), class_count))
    arrays = _as_input(classes, np.intp), _as_input(values), _as_input(rank_weights)
    _add_by_class_rank(*arrays, np.zeros(class_count, np.intp), totals)
    return totals


def project_selected_rows(
    matrix: Float32Array, ids: Ids, vectors: Float32Array, center: Float32Array | None = None
) -> tuple[Float32Array, Float32Array]:
    """Return the products of ``matrix[ids[i]] - center`` with ``vectors[i]``, and with themselves.

    Both are shaped as ``ids``. A sample's rounding does not depend on its batch.
    """
    center = np.zeros(matrix.shape[1], np.float32) if center is None else center
    # The kernel has no bounds checks, and a saved file may be corrupted.
    if not (
        vectors.shape == (len(ids), len(center)) == (len(ids), matrix.shape[1])
        and 0 <= ids.min(initial=0) <= ids.max(initial=0) < len(matrix)
    ):
        raise IndexError(f"ids or vectors {vectors.shape} do not match the matrix {matrix.shape}.")
    products, squares = np.empty((2, *ids.shape), np.float32)
    arrays = map(as_read_only, (matrix, vectors, center))
    _project_selected_rows(*arrays, _as_input(ids, np.intp), products, squares)
    return products, squares


def _as_input[T: np.generic](array: NDArray[T], dtype: type = np.float64) -> NDArray[T]:
    """Return a contiguous, read-only array, so that each kernel is compiled for one type."""
    array = np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"]).view()
    array.setflags(write=False)
    return array


@compile_kernel(boundscheck=True)
def _add_by_class_rank(
    classes: IndexArray,
    values: Float64Array,
    rank_weights: Float64Array,
    counts: IndexArray,
    totals: Float64Array,
) -> None:
    for row in range(len(classes)):
        for rank in range(classes.shape[1]):
            column = classes[row, rank]
            if counts[column] < len(rank_weights):
                totals[row, column] += values[row, rank] * rank_weights[counts[column]]
                counts[column] += 1
        for rank in range(classes.shape[1]):
            counts[classes[row, rank]] = 0


@compile_kernel(fastmath=REORDER_SUMS)
def _project_selected_rows(
    matrix: Float32Array,
    vectors: Float32Array,
    center: Float32Array,
    ids: Ids,
    products: Float32Array,
    squares: Float32Array,
) -> None:
    for row in range(len(ids)):
        for rank in range(ids.shape[1]):
            index = np.uint64(ids[row, rank])
            product = square = np.float32(0)
            for column in range(len(center)):
                offset = matrix[index, column] - center[column]
                product += offset * vectors[row, column]
                square += offset * offset
            products[row, rank], squares[row, rank] = product, square
