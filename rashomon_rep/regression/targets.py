"""A regressor's targets: the measured disagreement of the pool, and of mixup samples.

Measuring needs no labels, so a small pool can be augmented. A mixup sample is an affine combination
of a row and its neighbors, with the same weights in every view. The scorer measures it as a query.
"""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from rashomon_rep._utils import (
    Float32Array,
    Float64Array,
    Int32Array,
    allocate_scratch_array,
    make_row_slices,
    normalize_rows,
    run_in_threads,
    track_progress,
)
from rashomon_rep.agreement.base import BaseAgreement
from rashomon_rep.neighbors.sparse import build_index
from rashomon_rep.regression.streaming import Dataset, RowReader, is_wide_and_sparse
from rashomon_rep.views import Views

# Each mixup sample costs one search, and the gain shrinks as the pool grows.
_MAX_MIXUP_SAMPLES = 64_000
_MAX_MIXUP_PER_ROW = 16
_MIXUP_NEIGHBORS = 32
_SOURCE_WEIGHT_RANGE = (0.3, 0.7)
_NOISE_SCALE = 0.85
_SAMPLES_PER_SEARCH = 4096
_ROWS_PER_TASK = 16


def measure_disagreement(scorer: BaseEstimator, X: Views) -> Float64Array:
    """Return the disagreement of X, which is the scorer's pool unless the scorer is frozen."""
    if isinstance(scorer, BaseAgreement):
        return 1 - scorer.transform_grid()[:, 0].mean(axis=1)
    return 1 - scorer.score_samples(X)


def measure_with_mixup(
    scorer: BaseEstimator, X: Views, anchor: str, rng: np.random.Generator
) -> tuple[Float64Array, Dataset | None]:
    """Return the targets of X, and the anchor's mixup samples if the scorer and X allow them.

    The first target is the disagreement. The auxiliary ones are each pair's, at several k.
    """
    is_frozen = isinstance(scorer, FrozenEstimator)
    if not isinstance(scorer.estimator if is_frozen else scorer, BaseAgreement):
        return measure_disagreement(scorer, X), None
    names = dict.fromkeys([anchor, *scorer.view_names_])
    # Mixup samples are dense.
    can_mix = len(X) > 1 and not any(is_wide_and_sparse(X, name) for name in names)
    per_row = min(_MAX_MIXUP_PER_ROW, _MAX_MIXUP_SAMPLES // len(X)) if can_mix else 0
    k = int(scorer.n_neighbors)
    # A large pool has no targets at 2k, which would double the memory of its search.
    grid = [k, (k + 1) // 2] + [min(2 * k, max(k, scorer.n_samples_fit_ - 1))] * bool(per_row)

    def measure_targets(queries: Views | None) -> Float64Array:
        disagreement = 1 - scorer.transform_grid(queries, grid)
        return np.column_stack([disagreement[:, 0].mean(axis=1), *disagreement.swapaxes(0, 1)])

    targets = measure_targets(X if is_frozen else None)
    if not per_row:
        return targets, None

    readers = {n: RowReader.from_view(X, n).prepare_for_training(len(names)) for n in names}
    index = build_index(X, anchor, "auto", scorer.device)
    _, nearest = index.search_pool(min(1 + _MIXUP_NEIGHBORS, len(X)))
    samples = allocate_scratch_array((per_row * len(X), X.shape_of(anchor)[1]), np.float32)
    mixup_targets = np.empty((len(samples), targets.shape[1]))
    with track_progress(len(samples), "Measuring mixup samples") as advance:
        for rows in make_row_slices(len(X), _SAMPLES_PER_SEARCH // per_row):
            weights = _sample_mixup_weights(len(nearest[rows]), per_row, nearest.shape[1] - 1, rng)
            queries = Views({n: _mix_rows(readers[n], nearest[rows], weights) for n in names})
            output_rows = slice(per_row * rows.start, per_row * rows.stop)
            samples[output_rows] = normalize_rows(queries[anchor], anchor, allow_zeros=True)
            mixup_targets[output_rows] = measure_targets(queries)
            advance(len(queries))
    return targets, Dataset(RowReader.from_array(samples), mixup_targets, np.arange(len(samples)))


def _sample_mixup_weights(
    n_rows: int, per_row: int, n_neighbors: int, rng: np.random.Generator
) -> Float32Array:
    """Return (n_rows, per_row, 1 + n_neighbors) weights that sum to 1, the source row's first.

    A sample lies between the row and its neighbors' mean, plus noise with their covariance.
    """
    row_weights = rng.uniform(*_SOURCE_WEIGHT_RANGE, (n_rows, per_row, 1))
    noise = rng.normal(0, _NOISE_SCALE / np.sqrt(n_neighbors), (n_rows, per_row, n_neighbors))
    neighbor_weights = (1 - row_weights) / n_neighbors + noise - noise.mean(axis=2, keepdims=True)
    return np.concatenate([row_weights, neighbor_weights], axis=2, dtype=np.float32)


def _mix_rows(view: RowReader, nearest: Int32Array, weights: Float32Array) -> Float32Array:
    width = view.shape[1]
    mixed = np.empty((*weights.shape[:2], width), np.float32)

    def mix_block(rows: slice) -> None:
        indices = nearest[rows].astype(np.intp)
        sources = view.read(indices.ravel()).reshape(*indices.shape, width)
        np.matmul(weights[rows], sources, out=mixed[rows])

    run_in_threads(mix_block, make_row_slices(len(nearest), _ROWS_PER_TASK))
    return mixed.reshape(-1, width)
