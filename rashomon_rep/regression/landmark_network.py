"""The default regressor's network, in NumPy.

Agreement depends on a row's location and on the local density of the pool. The nearest landmarks
encode the location, and the gaps between their distances encode the density.
"""

from typing import NamedTuple

import numpy as np

from rashomon_rep._utils import Float32Array, IndexArray
from rashomon_rep.regression.layers import Weights, apply_linear, initialize_linear

# Saved weights depend on these four constants, which the file does not store.
N_NEAREST_LANDMARKS = 32
INVERSE_TEMPERATURE = 4
VALUE_GAIN = 4
GAP_GAIN = 8
_VALUE_WIDTH = 32
_HIDDEN_WIDTH = 256


class Activations(NamedTuple):
    """A forward pass. ``attention`` is the softmax over the nearest landmarks, ``indices``."""

    centered: Float32Array
    indices: IndexArray
    attention: Float32Array
    features: Float32Array
    hidden_1: Float32Array
    hidden_2: Float32Array
    output: Float32Array


def initialize_weights(
    center: Float32Array,
    axes: Float32Array,
    landmarks: Float32Array,
    n_targets: int,
    rng: np.random.Generator,
) -> Weights:
    """Return a network that projects ``x - center`` on ``axes``, the basis of ``landmarks``."""
    n_features = _VALUE_WIDTH + min(N_NEAREST_LANDMARKS, len(landmarks)) + len(axes)
    weights = {
        "centre": center,
        "projection.weight": axes,
        "projection.bias": np.zeros(len(axes)),
        # z . c - c . c / 2 ranks the landmarks c by their distance from z.
        "landmarks.weight": landmarks,
        "landmarks.bias": -np.vecdot(landmarks, landmarks) / 2,
        "values": rng.normal(0, 0.1, (len(landmarks), _VALUE_WIDTH)),
        **initialize_linear("input", n_features, _HIDDEN_WIDTH, rng),
        **initialize_linear("hidden", _HIDDEN_WIDTH, _HIDDEN_WIDTH, rng),
        **initialize_linear("output", _HIDDEN_WIDTH, n_targets, rng),
    }
    return {name: np.array(weight, np.float32, order="C") for name, weight in weights.items()}


def forward(weights: Weights, x: Float32Array, noise: Float32Array | None = None) -> Activations:
    """Run the network. In training, ``noise`` is added to the projected rows."""
    centered = x - weights["centre"]
    z = apply_linear(weights, "projection", centered)
    if noise is not None:
        z += noise
    scores, indices = select_top_k(apply_linear(weights, "landmarks", z), N_NEAREST_LANDMARKS)
    gaps = scores - scores.sum(axis=1, keepdims=True) / indices.shape[1]
    attention = np.exp(INVERSE_TEMPERATURE * (scores - scores[:, :1]))
    attention /= attention.sum(axis=1, keepdims=True)
    # The last landmark gets weight 0, so the output is continuous where another replaces it.
    values = (attention - attention[:, -1:])[:, None] @ weights["values"].take(indices, axis=0)
    features = np.concatenate([VALUE_GAIN * values[:, 0], GAP_GAIN * gaps, z], axis=1)
    hidden_1 = np.maximum(apply_linear(weights, "input", features), 0)
    hidden_2 = np.maximum(apply_linear(weights, "hidden", hidden_1), 0)
    output = apply_linear(weights, "output", hidden_1 + hidden_2)
    return Activations(centered, indices, attention, features, hidden_1, hidden_2, output)


def select_top_k(scores: Float32Array, k: int) -> tuple[Float32Array, IndexArray]:
    """Return each row's k largest scores in descending order, and their column indices."""
    n_rows, n_columns = scores.shape
    k = min(k, n_columns)
    row_offsets = np.arange(0, scores.size, n_columns)[:, None]
    # np.partition is several times as fast as np.argpartition.
    selected = np.flatnonzero(scores >= np.partition(scores, -k)[:, -k, None])
    if len(selected) != n_rows * k:  # A tie at rank k.
        selected = (row_offsets + scores.argpartition(-k)[:, -k:]).ravel()
    unsorted = selected.reshape(n_rows, k)
    flat_indices = np.take_along_axis(unsorted, scores.take(unsorted).argsort()[:, ::-1], axis=1)
    return scores.take(flat_indices), flat_indices - row_offsets
