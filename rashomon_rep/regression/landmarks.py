"""The default regressor: a small network that reads a row's nearest learned landmarks."""

import math
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

from rashomon_rep._utils import (
    ArrayInput,
    Float32Array,
    Float64Array,
    IndexArray,
    limit_blas_threads,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.regression.landmark_network import (
    N_NEAREST_LANDMARKS,
    forward,
    initialize_weights,
    select_top_k,
)
from rashomon_rep.regression.streaming import (
    Dataset,
    RowReader,
    Seed,
    StreamingRegressor,
    concatenate_datasets,
    make_generator,
)
lazy from rashomon_rep.regression.landmark_training import train_landmarks

# Together these limits keep the weights under 5 MiB.
_MAX_COMPONENTS = 128
_MAX_PROJECTION_WEIGHTS = 3 * 2**17
_MAX_LANDMARKS = 4096

_POOL_ROWS_PER_LANDMARK = 6
_ROWS_AVERAGED = 8
_SAMPLE_ROWS = 4096
_QUERIES_PER_TASK = 64

# Projected rows are scaled to this RMS distance from their nearest landmark, so that the gains,
# noise and learning rate do not depend on the pool's density.
_LOCAL_DISTANCE = 0.7
_NOISE_LENGTH = _LOCAL_DISTANCE / 2

# A small dataset trains for more epochs, until this many samples have been seen.
_MIN_SAMPLES_SEEN = 75_000
_MIN_SAMPLES_SEEN_WITH_MIXUP = 10_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 40


class LandmarkRegressor(StreamingRegressor):
    """A compact regressor for embeddings, and the default of :class:`DisagreementRegressor`.

    It projects a row to at most 128 dimensions and finds the 32 nearest of at most 4,096 learned
    landmarks. A small network reads their learned values, and the gaps between their distances.
    The fitted model is under 5 MiB and holds no training row. Training takes time linear in the
    rows. It trains and predicts on the CPU, without torch.

    Parameters
    ----------
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    weights_ : dict of str to ndarray
    target_offset_, target_scale_ : float
        A prediction is the offset plus the scale times the network's output.
    n_features_in_ : int
    """

    def __init__(self, *, random_state: Seed = None) -> None:
        self.random_state = random_state

    def fit(
        self,
        X: ArrayInput | RowReader,
        y: ArrayInput,
        *,
        X_val: ArrayInput | RowReader | None = None,
        y_val: ArrayInput | None = None,
        blends: Dataset | None = None,
    ) -> Self:
        """Initialize the landmarks, and train them with the network.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Not normalized. A memory map is read a batch at a time.
        y : array-like of shape (n_samples,)
        X_val : array-like of shape (n_validation, n_features), optional
        y_val : array-like of shape (n_validation,), optional
            Rows that select the best epoch. By default a tenth of X, up to 4,096 rows.
        blends : optional
            Mixup samples, which :class:`DisagreementRegressor` generates. They prevent overfitting,
            so no row of X is held out.
        """
        rng = make_generator(self.random_state)
        dataset, validation = self._make_datasets(X, y, X_val, y_val)
        with limit_blas_threads():
            center, axes, landmarks = _initialize_landmarks(dataset, rng)
        weights = initialize_weights(center, axes, landmarks, dataset.y.shape[1], rng)

        means = dataset.y.mean(axis=0)
        train = dataset._replace(y=dataset.y - means)
        if blends is not None:
            # A mixup sample is near its source rows in every view, which biases its targets.
            train = concatenate_datasets(train, blends._replace(y=blends.y - blends.y.mean(axis=0)))
        scale = float(train.y.std()) or 1.0
        train = train._replace(y=train.y / scale)
        if validation is not None:
            validation = validation._replace(y=(validation.y - means[0]) / scale)
        elif blends is None:
            train, validation = train.split(min(len(train.rows) // 10, _SAMPLE_ROWS), rng)

        min_samples = _MIN_SAMPLES_SEEN if blends is None else _MIN_SAMPLES_SEEN_WITH_MIXUP
        epochs = min(max(math.ceil(min_samples / len(train.rows)), _MIN_EPOCHS), _MAX_EPOCHS)
        weights = train_landmarks(weights, train, validation, epochs, _NOISE_LENGTH, rng)

        # The auxiliary targets are used only in training.
        head = {name: weights[name][:1].copy() for name in ("output.weight", "output.bias")}
        self.weights_ = weights | head
        self.target_offset_ = 0.0
        self.target_scale_ = scale if np.ptp(dataset.y[:, 0]) else 0.0
        # Noise and mixup bias the output, so the offset is fitted on unperturbed rows.
        rows = _sample_indices(dataset, _SAMPLE_ROWS, rng)
        residuals = dataset.y[rows, 0] - self.predict_block(dataset.X.read(rows))
        self.target_offset_ = float(residuals.mean())
        return self

    def predict_block(self, block: Float32Array) -> Float64Array:
        output = forward(self.weights_, block).output[:, 0].astype(np.float64)
        return self.target_offset_ + self.target_scale_ * output


def _initialize_landmarks(
    dataset: Dataset, rng: np.random.Generator
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return the mean, the principal axes, and the projected means of small groups of rows."""
    sample = _sample_distinct_rows(dataset, rng)
    center = sample.mean(axis=0)
    sample -= center
    n_components = min(_MAX_COMPONENTS, _MAX_PROJECTION_WEIGHTS // len(center), *sample.shape)
    subsample = sample[:: math.ceil(len(sample) / _SAMPLE_ROWS)]
    axes = _compute_principal_axes(subsample, max(1, n_components))
    points = sample @ axes.T

    n_landmarks = min(len(dataset.rows) // _POOL_ROWS_PER_LANDMARK, _MAX_LANDMARKS, len(points))
    seeds = rng.choice(points, max(1, n_landmarks), replace=False)
    landmarks = points[_find_nearest(points, seeds, _ROWS_AVERAGED)].mean(axis=1)
    projected = subsample @ axes.T
    offsets = projected - landmarks[_find_nearest(landmarks, projected, 1)[:, 0]]
    scale = _LOCAL_DISTANCE / np.sqrt(np.vecdot(offsets, offsets).mean())
    return center, scale * axes, scale * landmarks


def _compute_principal_axes(centered: Float32Array, k: int) -> Float32Array:
    if len(centered) <= 2 * _MAX_COMPONENTS:  # randomized_svd gains nothing at this size.
        return np.linalg.svd(centered, full_matrices=False).Vh[:k]
    return randomized_svd(centered, k, n_iter=2, random_state=0)[2]


def _sample_distinct_rows(dataset: Dataset, rng: np.random.Generator) -> Float32Array:
    """Return rows to average. The mean of duplicates, or of too few rows, would leak a row."""
    sample = dataset.X.read(_sample_indices(dataset, 4 * _MAX_LANDMARKS, rng))
    distinct = list({hash(row.tobytes()): index for index, row in enumerate(sample)}.values())
    if len(distinct) >= _ROWS_AVERAGED:
        return sample[distinct]
    std = sample.std() or 1
    return rng.normal(0, std, (N_NEAREST_LANDMARKS, sample.shape[1])).astype(np.float32)


def _sample_indices(dataset: Dataset, size: int, rng: np.random.Generator) -> IndexArray:
    return np.sort(rng.choice(dataset.rows, min(size, len(dataset.rows)), replace=False))


def _find_nearest(points: Float32Array, queries: Float32Array, k: int) -> IndexArray:
    """Return the indices of each query's k nearest points, by Euclidean distance."""
    half_norms = np.vecdot(points, points) / 2

    def search_block(rows: slice) -> IndexArray:
        return select_top_k(queries[rows] @ points.T - half_norms, k)[1]

    return np.vstack(run_in_threads(search_block, make_row_slices(len(queries), _QUERIES_PER_TASK)))
