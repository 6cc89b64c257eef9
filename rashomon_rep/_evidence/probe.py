"""A logistic probe on one view of the pool, trained within a fixed budget."""

from collections.abc import Iterator

import numpy as np

from rashomon_rep._classifier import subtract_row_maxima, sum_rows
from rashomon_rep._evidence.pool_classes import MAX_DENSE_WIDTH, PoolClasses
from rashomon_rep._utils import (
    Float32Array,
    Float64Array,
    IndexArray,
    check_cancelled,
    get_working_bytes,
    make_row_slices,
    to_numpy,
)
from rashomon_rep.neighbors import CosineIndex

# The coefficients, of shape (n_classes, width), and the intercepts, of shape (n_classes,).
type Probe = tuple[Float32Array, Float64Array]

# Chosen on training rows held out from a pool. Results change little within a factor of three.
# Stopping this early gave a lower held-out log-loss than the converged L2 solution.
_MAX_STEPS = 200
_MAX_EPOCHS = 20
_BATCH_ROWS = 256
_LEARNING_RATE = 3.0
_MOMENTUM = 0.9
_GRADIENT_NORM_DECAY = 0.95
_L2_PENALTY = 0.05
_INTERCEPT_SCALE = 0.2
# The budget, as steps times coefficients.
_MAX_UPDATES = 2**26
# With fewer rows for each class within the budget, a probe adds nothing to the prototypes.
_MIN_ROWS_PER_CLASS = 8
_MAX_BATCHES_PER_READ = 8
# Lower logits, relative to the maximum, would produce float32 subnormals, which are slow.
_MIN_LOGIT = -40.0


def fit_probe(
    index: CosineIndex,
    classes: PoolClasses,
    class_count: int,
    center: Float64Array,
    rng: np.random.Generator,
) -> Probe | None:
    """Fit by stochastic gradient descent, or return None if the budget is too small.

    ``center`` is the mean of the pool's rows. The cost does not grow with the pool.
    """
    batch_rows = min(_BATCH_ROWS, len(index))
    step_count = min(
        _MAX_STEPS,
        _MAX_EPOCHS * len(index) // batch_rows,
        _MAX_UPDATES // (class_count * index.width),
    )
    if index.width > MAX_DENSE_WIDTH or step_count * batch_rows < _MIN_ROWS_PER_CLASS * class_count:
        return None
    # Centered unit rows have a total variance of 1 - |center|^2.
    scale = 1 / np.sqrt(max(1 - float(center @ center), 1e-6))
    shift = center.astype(np.float32)
    log_prior = classes.compute_log_counts(class_count).astype(np.float32)
    # The last column of a batch is constant, so the last row of the weights is an intercept.
    batch = np.full((batch_rows, index.width + 1), _INTERCEPT_SCALE, np.float32)
    weights, velocity = np.zeros((2, index.width + 1, class_count), np.float32)
    mean_square = 0.0
    for step, (ids, rows) in enumerate(_iterate_batches(index, batch_rows, step_count, rng)):
        np.multiply(rows - shift, np.float32(scale), out=batch[:, :-1])
        logits = batch @ weights
        logits += log_prior
        residuals = np.exp(subtract_row_maxima(logits).clip(_MIN_LOGIT, 0, out=logits), out=logits)
        targets = PoolClasses(classes.columns[ids], classes.weights[ids])
        row_weights = targets.reliability[:, None] / batch_rows
        residuals *= (row_weights / sum_rows(residuals)[:, None]).astype(np.float32)
        target_proba = targets.weights / targets.weights.sum(axis=1, keepdims=True)
        residuals[np.arange(batch_rows)[:, None], targets.columns] -= row_weights * target_proba
        gradient = batch.T @ residuals
        gradient += _L2_PENALTY / len(index) * weights
        velocity *= _MOMENTUM
        velocity += gradient
        # Dividing by the gradient's norm per class makes one learning rate fit all data.
        square = float(np.vdot(gradient, gradient)) / class_count
        mean_square += (1 - _GRADIENT_NORM_DECAY) * (square - mean_square)
        norm = (mean_square / (1 - _GRADIENT_NORM_DECAY ** (step + 1))) ** 0.5
        learning_rate = _LEARNING_RATE * (1 - _MOMENTUM) * (1 - step / step_count)
        weights -= learning_rate / (norm + 1e-12) * velocity
    coefficients = (scale * weights[:-1].T).astype(np.float32, order="C")
    return coefficients, log_prior + _INTERCEPT_SCALE * weights[-1] - coefficients @ center


def _iterate_batches(
    index: CosineIndex, batch_rows: int, batch_count: int, rng: np.random.Generator
) -> Iterator[tuple[IndexArray, Float32Array]]:
    """Yield the ids and dense rows of random batches, without replacement within an epoch."""
    row_count = batch_rows * batch_count
    epoch_rows = min(len(index), row_count)
    epochs = [
        rng.choice(len(index), epoch_rows, replace=False) for _ in range(0, row_count, epoch_rows)
    ]
    batches = np.concatenate(epochs)[:row_count].reshape(batch_count, batch_rows)
    read_size = min(_MAX_BATCHES_PER_READ, get_working_bytes() // (64 * batch_rows * index.width))
    for block in make_row_slices(batch_count, read_size):
        check_cancelled()
        rows = to_numpy(index.take(batches[block].ravel())).reshape(-1, batch_rows, index.width)
        yield from zip(batches[block], rows, strict=True)
