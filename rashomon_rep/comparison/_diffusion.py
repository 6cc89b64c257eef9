"""Coordinates in which rows of one cluster are close, learned from all views without labels.

A neighbor graph joins a bounded sample of the pool, the landmarks, so its cost does not grow with
the pool. Any row's coordinates are interpolated from those of its nearest landmarks.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
from scipy.linalg import eigh, qr
from scipy.sparse import csr_array, diags_array

from rashomon_rep._utils import (
    Float32Array,
    Float64Array,
    IndexArray,
    get_working_bytes,
    make_row_slices,
    normalize_rows,
    run_in_threads,
)
from rashomon_rep.neighbors import CosineIndex
from rashomon_rep.neighbors.base import SearchResult
lazy from rashomon_rep.comparison._kernels import multiply_sparse

# The unit rows of one view.
type ViewRows = Float32Array | csr_array

_MAX_LANDMARKS = 10_240
_MAX_SPARSE_COLUMNS = 16_384
# The principal components of all views together, and the minimum for each.
_JOINT_WIDTH = 512
_MIN_VIEW_WIDTH = 96
# The width of the learned metric, and of the coordinates.
_WIDTH = 128
_METRIC_NEIGHBORS = 15
_METRIC_STEPS = 6
# Added to the covariance, as a multiple of its mean variance.
_METRIC_SHRINKAGE = 4.0
_METRIC_EXPONENT = 0.2
# Neighbor counts, as multiples of the square root of the landmark count.
_DEGREE_FACTOR = 0.7
_INTERPOLATION_FACTOR = 0.25
# The walk's length is the longest that keeps a fraction of the clusters of the shortest, times a
# factor that offsets the usual rate at which they merge.
_WALK_LENGTHS = 13 * 2 ** np.linspace(0, 3.5, 29)
_KEPT_CLUSTER_FRACTION = 0.7
_WALK_LENGTH_FACTOR = 0.75
_MIN_CLUSTER_COUNT = 0.3
_SHORT_WALK_LENGTH = 2.0
_SUBSPACE_STEPS = (4, 4)
_COLUMNS_PER_TASK = 64


class DiffusionMap:
    """Maps samples to unit vectors, whose cosine is high if a random walk connects them.

    Parameters
    ----------
    indexes : dict of CosineIndex
        The pool's views.
    compared_views : collection of str
        The other views share the weight of one, so that similar models cannot outvote these.
    rng : RandomState
    """

    def __init__(
        self,
        indexes: Mapping[str, CosineIndex],
        compared_views: Collection[str],
        rng: np.random.RandomState,
    ) -> None:
        row_count = len(next(iter(indexes.values())))
        sample = np.sort(rng.choice(row_count, min(row_count, _MAX_LANDMARKS), replace=False))
        width = max(_MIN_VIEW_WIDTH, _JOINT_WIDTH // len(indexes))
        self._projections: dict[str, _Projection] = {}
        components = []
        for name, index in indexes.items():
            rows = index.take(sample)
            self._projections[name] = _Projection(rows, width, rng)
            if name not in compared_views:
                self._projections[name].basis /= math.sqrt(len(indexes) - len(compared_views))
            components.append(self._projections[name].project_rows(rows))
        joint = np.hstack(components)
        # Duplicates would use up each other's neighbors, and disconnect the graph.
        joint = joint[_find_distinct_rows(joint, rng)]
        metric = _fit_metric(joint)
        ends = np.cumsum([block.shape[1] for block in components])
        for projection, block in zip(
            self._projections.values(), np.split(metric, ends[:-1]), strict=True
        ):
            projection.basis = projection.basis @ block
        self._landmarks = _build_index(joint @ metric)
        degree = round(_DEGREE_FACTOR * math.sqrt(len(joint)))
        self._coordinates = _compute_coordinates(_build_graph(self._landmarks, degree), rng)

    @property
    def width(self) -> int:
        return int(self._coordinates.shape[1])

    def map_rows(self, rows: Mapping[str, ViewRows]) -> Float32Array:
        """Return the coordinates of samples, from their unit or all-zero rows in each view."""
        features = np.sum([p.project_rows(rows[name]) for name, p in self._projections.items()], 0)
        count = len(self._landmarks)
        k = min(count, 2 + round(_INTERPOLATION_FACTOR * math.sqrt(count)))
        result = self._landmarks.search(_to_unit_rows(features), k)
        return _normalize_coordinates(
            _to_weight_matrix(result, count, exponent=2) @ self._coordinates
        )

    def map_pool_rows(
        self, indexes: Mapping[str, CosineIndex], rows: IndexArray, out: Float32Array
    ) -> None:
        """Write the coordinates of these pool rows to ``out``."""
        row_bytes = 8 * sum(len(projection.basis) for projection in self._projections.values())
        for block in make_row_slices(len(rows), min(8192, get_working_bytes() // (4 * row_bytes))):
            out[block] = self.map_rows({n: index.take(rows[block]) for n, index in indexes.items()})


class _Projection:
    """Centers one view's rows, scales them to length 1, and projects them on ``basis``.

    The basis initially spans the leading principal components, from a randomized range finder.
    """

    def __init__(self, rows: ViewRows, width: int, rng: np.random.RandomState) -> None:
        self.columns: IndexArray | None = None
        if isinstance(rows, csr_array):
            columns, counts = np.unique(rows.indices, return_counts=True)
            self.columns = np.sort(columns[np.argsort(-counts, stable=True)[:_MAX_SPARSE_COLUMNS]])
            rows = rows[:, self.columns]
        self.mean: Float32Array = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.basis: Float32Array = np.eye(min(width, len(self.mean)), dtype=np.float32)
        if len(self.mean) > width:
            self.basis = rng.standard_normal((len(self.mean), width)).astype(np.float32)
            for _ in range(2):
                scores = rows @ self.basis - self.mean @ self.basis
                product = rows.T @ scores - np.outer(self.mean, scores.sum(axis=0))
                self.basis = qr(product, mode="economic")[0]

    def project_rows(self, rows: ViewRows) -> Float32Array:
        if self.columns is None:
            is_nonzero = rows.any(axis=1)
            centered = rows - self.mean
            scores, squares = centered @ self.basis, np.vecdot(centered, centered)
        else:
            # Centering would make the rows dense.
            rows = rows[:, self.columns]
            is_nonzero = (rows != 0).sum(axis=1) > 0
            scores = rows @ self.basis - self.mean @ self.basis
            squares = (rows * rows).sum(axis=1) - 2 * (rows @ self.mean) + self.mean @ self.mean
        return scores * (is_nonzero / np.sqrt(squares.clip(min=1e-10)))[:, None]


def _find_distinct_rows(rows: Float32Array, rng: np.random.RandomState) -> IndexArray:
    """Return the first index of each row that is distinct by more than rounding error."""
    sketch = rows @ rng.standard_normal((rows.shape[1], 8)).astype(np.float32)
    return np.sort(np.unique(sketch.round(3), axis=0, return_index=True)[1])


def _fit_metric(joint: Float32Array) -> Float32Array:
    """Return the directions whose variance best survives smoothing over neighbors, as columns.

    This is discriminant analysis with neighborhoods as classes. It removes the noise that is
    particular to one view, and gives more weight to a view with clearer clusters.
    """
    centered = joint - joint.mean(axis=0)
    graph = _build_graph(_build_index(joint), _METRIC_NEIGHBORS)
    smoothed = _diffuse_columns(graph, centered, _METRIC_STEPS)
    total, retained = ((rows.T @ rows).astype(np.float64) for rows in (centered, smoothed))
    total /= (scale := np.trace(total) / len(total) or 1)
    values, vectors = eigh(retained / scale, total + _METRIC_SHRINKAGE * np.eye(len(total)))
    return (vectors * values.clip(min=0) ** _METRIC_EXPONENT)[:, -_WIDTH:].astype(np.float32)


def _compute_coordinates(graph: csr_array, rng: np.random.RandomState) -> Float32Array:
    """Return each node's unit row of the leading eigenvectors, scaled by their decay."""
    basis = rng.standard_normal((graph.shape[0], _WIDTH)).astype(np.float32)
    for step_count in _SUBSPACE_STEPS:
        basis = qr(_diffuse_columns(graph, basis, step_count), mode="economic")[0]
    values, vectors = np.linalg.eigh(basis.T @ _diffuse_columns(graph, basis, 1))
    vectors = basis @ vectors
    decay_rates = (values.astype(np.float64) / values[-1]).clip(min=0)
    weights = decay_rates ** _choose_walk_length(decay_rates, vectors)
    # The bound keeps subnormal numbers, which are slow, out of later products.
    return _normalize_coordinates(vectors * weights.clip(min=1e-12))


def _choose_walk_length(decay_rates: Float64Array, vectors: Float32Array) -> float:
    """Return the walk length that removes the detail within clusters, and keeps them apart."""
    # A walk returns to its node with a probability of 1 / the size of its cluster.
    probabilities = np.square(vectors) @ decay_rates[:, None] ** (2 * _WALK_LENGTHS)
    # The geometric mean over nodes gives little weight to a few small, isolated clusters. A
    # connected graph tends to one cluster, which does not count.
    counts = np.exp(np.log(len(vectors) * probabilities + 1e-30).mean(axis=0)) - 1
    if counts[0] < _MIN_CLUSTER_COUNT:
        # The clusters are smaller than the neighborhoods, so a longer walk would merge them all.
        return _SHORT_WALK_LENGTH
    is_kept = counts >= _KEPT_CLUSTER_FRACTION * counts[0]
    return _WALK_LENGTH_FACTOR * float(_WALK_LENGTHS[is_kept].max())


def _build_graph(index: CosineIndex, degree: int) -> csr_array:
    """Return the symmetrically normalized adjacency matrix of the neighbors, with self-loops."""
    result = index.search_pool(min(len(index), degree + 2))
    weights = _to_weight_matrix(result, len(index), exponent=1)
    weights = weights + weights.T
    scales = diags_array(weights.sum(axis=1) ** -0.5)
    return csr_array(scales @ weights @ scales)


def _to_weight_matrix(result: SearchResult, column_count: int, exponent: float) -> csr_array:
    """Return weights that sum to 1 in each row.

    They fall to 0 at the last neighbor, so rounding that swaps it for another changes nothing.
    """
    distances, indices = result
    weights = (distances[:, -1:] - distances + 1e-6) ** exponent
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(0, indices.size + 1, indices.shape[1], dtype=np.int32)
    return csr_array((weights.ravel(), indices.ravel(), starts), (len(indices), column_count))


def _diffuse_columns(graph: csr_array, columns: Float32Array, step_count: int) -> Float32Array:
    def diffuse_block(block: slice) -> Float32Array:
        values = np.ascontiguousarray(columns[:, block])
        for _ in range(step_count):
            values = multiply_sparse(graph, values)
        return values

    blocks = make_row_slices(columns.shape[1], _COLUMNS_PER_TASK)
    return np.hstack(run_in_threads(diffuse_block, blocks))


def _build_index(features: Float32Array) -> CosineIndex:
    return CosineIndex(_to_unit_rows(features), backend="numpy")


def _to_unit_rows(features: Float32Array) -> Float32Array:
    """Append a small constant, which gives a direction to a row at the pool's mean."""
    return _normalize_coordinates(np.pad(features, ((0, 0), (0, 1)), constant_values=1e-6))


def _normalize_coordinates(rows: Float32Array) -> Float32Array:
    return normalize_rows(rows, "coordinates", allow_zeros=True, compiled=True)
