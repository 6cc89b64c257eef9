"""The agreement measures, as pure functions. Each lies in [0, 1], and 1 is full agreement.

Lists of ids have shape (n_samples, n_listed), nearest first. ``grid`` is a sequence of
neighborhood sizes k, none above n_listed, and the results have shape (n_samples, len(grid)).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from torch import Tensor

from rashomon_rep._utils import Float64Array, is_tensor, to_numpy
lazy from rashomon_rep.agreement import _kernels

type IntegerArray = NDArray[np.integer]

# Squared distances below this are the rounding noise of a float64 Gram matrix.
_MIN_SQUARED_DISTANCE = 1e-14


def overlap(anchor_ids: IntegerArray, other_ids: IntegerArray, grid: Sequence[int]) -> Float64Array:
    """Return the fraction of the k nearest rows that two views have in common."""
    return _compute_shared_weight(anchor_ids, other_ids, grid, np.ones(max(grid), np.int64))


def jaccard(anchor_ids: IntegerArray, other_ids: IntegerArray, grid: Sequence[int]) -> Float64Array:
    """Return the intersection over the union of the two views' k nearest rows."""
    shared = overlap(anchor_ids, other_ids, grid)
    return shared / (2 - shared)


def ndcg(anchor_ids: IntegerArray, other_ids: IntegerArray, grid: Sequence[int]) -> Float64Array:
    """Return NDCG at k of the other view's ranking, where the anchor's k nearest are relevant."""
    return _compute_shared_weight(
        anchor_ids, other_ids, grid, _compute_discounts(np.arange(max(grid)))
    )


def ndcg_full(ranks: IntegerArray, grid: Sequence[int]) -> Float64Array:
    """Return NDCG over the whole pool.

    ``ranks`` holds the other view's rank, from 0, of each of the anchor's nearest rows.
    """
    last = np.asarray(grid) - 1
    ideal = _compute_discounts(np.arange(max(grid))).cumsum()
    return _compute_discounts(ranks).cumsum(axis=1)[:, last] / ideal[last]


def spearman(
    anchor_ranks: Float64Array | Tensor, other_ranks: Float64Array | Tensor
) -> Float64Array:
    """Return (1 + rho) / 2, of shape (n_samples,), from centered ranks (n_samples, n_pool).

    A view that ties the whole pool scores 0.
    """
    rho = _compute_row_cosines(anchor_ranks, other_ranks)
    return np.fmax((1 + rho) / 2, 0)


def cka(anchor_kernels: Float64Array, other_kernels: Float64Array) -> Float64Array:
    """Return the alignment, of shape (n_samples,), of centered kernels of shape (n_samples, k, k).

    A view without variance scores 0.
    """
    n_samples = len(anchor_kernels)
    alignment = _compute_row_cosines(
        anchor_kernels.reshape(n_samples, -1), other_kernels.reshape(n_samples, -1)
    )
    return np.fmax(alignment, 0)


def linear_kernels(grams: Float64Array) -> Float64Array:
    """Return the centered form of Gram matrices of shape (n_samples, k, k)."""
    centered = np.empty(grams.shape)
    _kernels.center_matrices(
        np.ascontiguousarray(grams, np.float64), centered, np.empty(grams.shape[1])
    )
    return centered


def rbf_kernels(grams: Float64Array) -> Float64Array:
    """Return centered Gaussian kernels, each as wide as the median distance between its rows."""
    squares = np.einsum("nii->ni", grams)
    distances = squares[:, :, None] + squares[:, None, :]
    distances -= 2 * grams
    distances[distances < _MIN_SQUARED_DISTANCE] = 0
    if (k := grams.shape[1]) == 1:
        return np.zeros_like(grams)
    pairs = distances.reshape(len(grams), -1).compress(np.tri(k, k=-1, dtype=bool).ravel(), axis=1)
    pairs.sort()
    middle = (pairs.shape[1] - 1) // 2, pairs.shape[1] // 2
    bandwidths = np.sqrt(pairs[:, middle]).sum(axis=1) / 2
    # Where most rows are equal, the bandwidth is 0 and the kernel's limit marks the equal pairs.
    distances *= -0.5 / np.maximum(bandwidths**2, 1e-100)[:, None, None]
    return linear_kernels(np.exp(np.maximum(distances, -700, out=distances), out=distances))


def _compute_row_cosines(left: Float64Array | Tensor, right: Float64Array | Tensor) -> Float64Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        lengths = np.sqrt(_multiply_rows(left, left) * _multiply_rows(right, right))
        return (_multiply_rows(left, right) / lengths).clip(-1, 1)


def _multiply_rows(left: Float64Array | Tensor, right: Float64Array | Tensor) -> Float64Array:
    """Return each row's inner product. Tensors on one device are multiplied there."""
    if is_tensor(left) and is_tensor(right) and left.device == right.device:
        return to_numpy((left * right).sum(1))
    return np.vecdot(to_numpy(left), to_numpy(right))


def _compute_discounts(ranks: IntegerArray) -> IntegerArray:
    # Integers sum exactly in any order, so no batch changes a score.
    return np.rint(2.0**40 / np.log2(ranks + 2.0)).astype(np.int64)


def _compute_shared_weight(
    anchor_ids: IntegerArray, other_ids: IntegerArray, grid: Sequence[int], weights: IntegerArray
) -> Float64Array:
    """Return the weighted fraction of the first k ``other_ids`` that are in the anchor's k."""
    if anchor_ids.shape != other_ids.shape or not 1 <= min(grid) <= max(grid) <= other_ids.shape[1]:
        raise ValueError(
            "anchor_ids and other_ids must have one shape, with at least k columns for every k in "
            f"grid={list(grid)}, got {anchor_ids.shape} and {other_ids.shape}."
        )
    anchor = np.array(anchor_ids, np.int32, order="C")
    other = np.array(other_ids, np.int32, order="C")
    table = np.zeros((16 << len(weights).bit_length(), 2), np.int64)
    scores = np.empty((len(anchor), len(grid)))
    _kernels.sum_shared_weights(anchor, other, np.array(grid, np.int64), weights, table, scores)
    return scores
