"""Training of the default regressor's network. This module imports numba.

Backpropagation is written by hand because a row's gradient is nonzero only for its nearest
landmarks, and because importing torch takes longer than a small fit.
"""

import math

import numpy as np

from rashomon_rep._utils import (
    REORDER_SUMS,
    Float32Array,
    IndexArray,
    compile_kernel,
    make_row_slices,
    reuse_threads,
    run_in_threads,
    track_progress,
)
from rashomon_rep.regression.landmark_network import (
    GAP_GAIN,
    INVERSE_TEMPERATURE,
    VALUE_GAIN,
    Activations,
    forward,
)
from rashomon_rep.regression.layers import Weights
from rashomon_rep.regression.streaming import BLOCK_ROWS, Dataset

_BATCH_SIZE = 256
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.2
_WARMUP_FRACTION = 0.1
_BETAS = (0.9, 0.999)
_PROJECTION_RATE_FACTOR = 0.3


def train_landmarks(
    weights: Weights,
    train: Dataset,
    validation: Dataset | None,
    epochs: int,
    noise_length: float,
    rng: np.random.Generator,
) -> Weights:
    """Minimize half the mean squared error with AdamW, updating ``weights`` in place.

    Returns the weights of the epoch with the lowest validation MAE on the first target, or the
    last epoch's if ``validation`` is None.
    """
    batches = make_row_slices(len(train.rows), _BATCH_SIZE)
    optimizer = AdamW(weights, epochs * len(batches))
    n_components = len(weights["projection.bias"])
    noise_range = noise_length * math.sqrt(12 / n_components)
    best_weights = weights
    best_error = math.inf

    def compute_half_gradients(half: slice) -> Weights:
        activations = forward(weights, train.X.read(rows[half]), noise[half])
        errors = (activations.output - train.y[rows[half]]) / (len(rows) * train.y.shape[1])
        return backward(weights, activations, errors.astype(np.float32))

    with reuse_threads(), track_progress(epochs * len(train.rows), "Training") as advance:
        for _ in range(epochs):
            order = rng.permutation(train.rows)
            for batch in batches:
                rows = np.sort(order[batch])
                noise = noise_range * (rng.random((len(rows), n_components), np.float32) - 0.5)
                # One thread for each half is faster than multithreaded BLAS on products this small.
                halves = [slice(len(rows) // 2), slice(len(rows) // 2, None)]
                optimizer.step(*run_in_threads(compute_half_gradients, halves))
                advance(len(rows))
            if validation and (error := _compute_mae(weights, validation)) < best_error:
                best_weights = {name: array.copy() for name, array in weights.items()}
                best_error = error
    return best_weights


def backward(weights: Weights, activations: Activations, output_grad: Float32Array) -> Weights:
    """Return the gradient of ``(output_grad * output).sum()`` for each weight but the center."""
    centered, indices, attention, features, hidden_1, hidden_2, _ = activations
    names = ("landmarks.weight", "landmarks.bias", "values")
    gradients = {name: np.zeros_like(weights[name]) for name in names}

    def backpropagate_linear(name: str, x: Float32Array, grad: Float32Array) -> Float32Array:
        gradients[f"{name}.weight"] = grad.T @ x
        gradients[f"{name}.bias"] = grad.sum(axis=0)
        return grad @ weights[f"{name}.weight"]

    grad = backpropagate_linear("output", hidden_1 + hidden_2, output_grad)
    grad += backpropagate_linear("hidden", hidden_1, grad * (hidden_2 > 0))
    grad = backpropagate_linear("input", features, grad * (hidden_1 > 0))
    inputs = weights["landmarks.weight"], weights["values"], indices, attention, features
    scratch = np.empty(indices.shape[1], np.float32)
    _backpropagate_landmarks(*inputs, grad, *(gradients[name] for name in names), scratch)
    grad = grad[:, -len(weights["projection.bias"]) :]
    return gradients | {"projection.weight": grad.T @ centered, "projection.bias": grad.sum(axis=0)}


class AdamW:
    """AdamW with a linear warmup, then a linear decay of the learning rate to 0 at ``n_steps``."""

    def __init__(self, weights: Weights, n_steps: int) -> None:
        self.weights = weights
        self.n_steps = n_steps
        self.step_count = 0
        self.moments = {name: np.zeros((2, w.size), np.float32) for name, w in weights.items()}
        # The length of the axes depends on the scale of the data, so their step size must too.
        axis_length = math.hypot(*weights["projection.weight"][0])
        self.step_scales = {"projection.weight": _PROJECTION_RATE_FACTOR * axis_length}

    def step(self, first_gradients: Weights, second_gradients: Weights) -> None:
        """Update the weights with the sum of two gradients."""
        progress = (self.step_count + 0.5) / self.n_steps
        learning_rate = np.interp(progress, [0, _WARMUP_FRACTION, 1], [0, _LEARNING_RATE, 0])
        self.step_count += 1
        correction_1, correction_2 = (1 - beta**self.step_count for beta in _BETAS)
        step_size = learning_rate * math.sqrt(correction_2) / correction_1
        for name in first_gradients:
            _apply_adam_step(
                self.weights[name].reshape(-1),
                (first_gradients[name].reshape(-1), second_gradients[name].reshape(-1)),
                self.moments[name],
                np.float32(step_size * self.step_scales.get(name, 1)),
                np.float32(1 - learning_rate * _WEIGHT_DECAY),
            )


def _compute_mae(weights: Weights, dataset: Dataset) -> float:
    def compute_errors(block: slice) -> np.ndarray:
        rows = dataset.rows[block]
        return forward(weights, dataset.X.read(rows)).output[:, 0] - dataset.y[rows, 0]

    blocks = make_row_slices(len(dataset.rows), min(BLOCK_ROWS, len(dataset.rows) // 2))
    return float(np.abs(np.concatenate(run_in_threads(compute_errors, blocks))).mean())


@compile_kernel(fastmath=REORDER_SUMS)
def _apply_adam_step(
    weight: Float32Array,  # (size,)
    gradients: tuple[Float32Array, Float32Array],  # (size,) each
    moments: Float32Array,  # (2, size)
    step_size: np.float32,
    decay: np.float32,
) -> None:
    rate_1, rate_2 = np.float32(1 - _BETAS[0]), np.float32(1 - _BETAS[1])
    mean, square = moments[0], moments[1]
    for i in range(len(weight)):
        # The offset keeps the moments of a zero gradient from decaying to slow subnormal numbers.
        gradient = gradients[0][i] + gradients[1][i] + np.float32(1e-15)
        mean[i] += rate_1 * (gradient - mean[i])
        square[i] += rate_2 * (gradient * gradient - square[i])
        denominator = np.sqrt(square[i]) + np.float32(1e-8)
        weight[i] = decay * weight[i] - step_size * mean[i] / denominator


@compile_kernel(fastmath=REORDER_SUMS)
def _backpropagate_landmarks(
    landmarks: Float32Array,  # (n_landmarks, n_components)
    values: Float32Array,  # (n_landmarks, value_width)
    indices: IndexArray,  # (n_rows, k)
    attention: Float32Array,  # (n_rows, k)
    features: Float32Array,  # (n_rows, value_width + k + n_components)
    features_grad: Float32Array,  # Each gradient has the shape of its array.
    landmarks_grad: Float32Array,
    biases_grad: Float32Array,  # (n_landmarks,)
    values_grad: Float32Array,
    attention_grad: Float32Array,  # (k,), a scratch buffer
) -> None:
    """Accumulate the landmarks' gradients, and the projected rows' in ``features_grad``."""
    value_width, k = values.shape[1], indices.shape[1]
    for row in range(len(indices)):
        probabilities = attention[row]
        z, z_grad = features[row, value_width + k :], features_grad[row, value_width + k :]
        mixture_grad = features_grad[row, :value_width]
        gaps_grad = features_grad[row, value_width : value_width + k]
        attention_grad_sum = gaps_grad_sum = np.float32(0)
        for rank in range(k):
            value, value_grad = values[indices[row, rank]], values_grad[indices[row, rank]]
            weight = np.float32(VALUE_GAIN) * (probabilities[rank] - probabilities[-1])
            total = np.float32(0)
            for i in range(value_width):
                total += value[i] * mixture_grad[i]
                value_grad[i] += weight * mixture_grad[i]
            attention_grad[rank] = VALUE_GAIN * total
            attention_grad_sum += attention_grad[rank]
            gaps_grad_sum += gaps_grad[rank]
        attention_grad[-1] -= attention_grad_sum
        mean_gap_grad = gaps_grad_sum / k
        mean_grad = 0.0
        for rank in range(k):
            mean_grad += probabilities[rank] * attention_grad[rank]
        for rank in range(k):
            index = indices[row, rank]
            grad = INVERSE_TEMPERATURE * probabilities[rank] * (attention_grad[rank] - mean_grad)
            score_grad = np.float32(grad + GAP_GAIN * (gaps_grad[rank] - mean_gap_grad))
            landmark, landmark_grad = landmarks[index], landmarks_grad[index]
            biases_grad[index] += score_grad
            for i in range(len(z)):
                landmark_grad[i] += score_grad * z[i]
            for i in range(len(z)):
                z_grad[i] += score_grad * landmark[i]
