"""Checks that calibration rows are independent, held out, and embedded like the pool."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtrc, pdtr

from rashomon_rep._classifier import CalibrationSet, compute_top_probability, map_rows
from rashomon_rep._utils import (
    BoolArray,
    Float64Array,
    IndexArray,
    drop_unused_columns,
    warn_caller,
)
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.neighbors.rows import UnitRows
from rashomon_rep.views import Views

MIN_ERROR_COUNT = 10
# Networks this confident are overconfident on held-out rows, and underconfident on training rows.
_OVERFIT_CONFIDENCE = 0.98
_SAMPLE_SIZE = 256
_MAX_CONFIDENCE_ROWS = 20_000
_PROJECTION_WIDTH = 8
# As a fraction of the root mean square distance between rows. It allows for float16 rounding.
_DUPLICATE_DISTANCE = 0.007
# The null hypothesis and the significance level of the binomial test for label conflicts.
_MAX_LABEL_ERROR_RATE = 0.01
_CONFLICT_LEVEL = 0.001
_MIN_COVARIANCE_CORRELATION = 0.3
_MIN_ROWS_FOR_COVARIANCE = 30


def sample_indices(row_count: int) -> IndexArray:
    """Return a fixed random sample of row indices, sorted."""
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, _SAMPLE_SIZE), replace=False))


def report_pool_rows(is_in_pool: BoolArray) -> None:
    """Raise if most calibration rows are in the pool, and warn if any is."""
    if (fraction := is_in_pool.mean()) > 0.5:
        raise ValueError(
            f"About {fraction:.0%} of the calibration rows are in the reference pool, so they are "
            "probably the classifier's training rows, which bias the calibration. Fit on a "
            "held-out set. If these rows are held out, use a pool without them. If distinct "
            "samples have equal features, as in a table of a few categories, add a view that "
            "separates them."
        )
    if fraction:
        warn_caller(
            f"{is_in_pool.sum()} of {len(is_in_pool)} calibration rows are in the reference pool, "
            "so they are probably the classifier's training rows. They are left out of the fit."
        )


def has_label_conflicts(targets: IndexArray, pool_targets: IndexArray) -> bool:
    """Whether matching rows differ in label too often to be the same samples.

    In a table with few or discrete columns, distinct samples match by chance.
    """
    conflict_count = np.count_nonzero(targets != pool_targets)
    return bool(bdtrc(conflict_count - 1, len(targets), _MAX_LABEL_ERROR_RATE) < _CONFLICT_LEVEL)


def project_rows(rows: UnitRows) -> Float64Array:
    """Return a fixed random projection of unit rows, which preserves relative distances."""
    projection = np.random.default_rng(0).standard_normal((rows.shape[1], _PROJECTION_WIDTH))
    return rows @ projection


def find_duplicates(projections: Views, confidence: Float64Array) -> BoolArray:
    """Return whether each row repeats an earlier one in every view, and warn if any does."""
    # The confidence separates distinct samples that are close in a low-dimensional view.
    features = [*(rows for _, rows in projections.items()), confidence[:, None]]
    keys = np.hstack([part / max(np.sqrt(2 * part.var(axis=0).sum()), 1e-3) for part in features])
    tree = KDTree(keys)
    radius = _DUPLICATE_DISTANCE * np.sqrt(len(features))
    is_duplicate = np.zeros(len(keys), bool)
    # One query for each group: listing all pairs is quadratic in the size of a group.
    for row in np.flatnonzero(tree.query(keys, [2], distance_upper_bound=radius)[0] < np.inf):
        if not is_duplicate[row]:
            group = np.array(tree.query_ball_point(keys[row], radius))
            is_duplicate[group[group > row]] = True
    if is_duplicate.any():
        warn_caller(
            f"{is_duplicate.sum()} of {len(keys)} calibration rows are duplicates of earlier rows. "
            "Each sample is counted once, with its first label."
        )
    return is_duplicate


def is_error_count_implausible(calibration: CalibrationSet, *, is_strict: bool = False) -> bool:
    """Whether there are far fewer errors than the confidence implies, as on training rows."""
    sample = calibration.logits[:: 1 + len(calibration.X) // _MAX_CONFIDENCE_ROWS]
    mean_confidence = float(map_rows(compute_top_probability, sample).mean())
    implied_count = (1 - mean_confidence) * len(calibration.X)
    is_overfit = is_strict and mean_confidence > _OVERFIT_CONFIDENCE
    if is_overfit and pdtr(calibration.error_count, implied_count) < 0.01:
        return True
    # A low mean confidence comes from margins or similarities, which are not log-probabilities.
    max_ratio = 3 if is_strict else 5
    return mean_confidence > 0.5 and implied_count > max_ratio * (calibration.error_count + 1)


def warn_about_error_count(calibration: CalibrationSet, consequence: str) -> None:
    """Warn that there are too few errors to fit on, or far fewer than the confidence implies."""
    implied_count = np.sum(1 - calibration.confidence)
    warn_caller(
        f"The calibration set has too few errors: {calibration.error_count} in "
        f"{len(calibration.X)} rows, where the classifier's confidence implies {implied_count:.0f} "
        f"and a reliable fit needs {MIN_ERROR_COUNT}. {consequence} If the classifier was trained "
        "on these rows, the result does not hold for new ones. Calibrate on more held-out rows."
    )


def check_same_models(pool: Pool, X: Views, *, is_fitting: bool = True) -> None:
    """Raise if a view of X lies in another embedding space than the pool's view of that name.

    Its rows are then far from the pool, and vary along unrelated directions. A shifted
    distribution has only the first property, and a subset of the classes only the second.
    Outside ``fit`` this only warns, so that no row's result depends on its batch.
    """
    if min(len(X), pool.n_rows) < _MIN_ROWS_FOR_COVARIANCE:
        return
    X = pool.align_columns(X[sample_indices(len(X))])
    for name, index in pool.indexes.items():
        pool_sample = index.take(sample_indices(pool.n_rows))
        _, (rows, pool_rows) = drop_unused_columns(pool.normalize_queries(X, name), pool_sample)
        nearest_within_pool = np.sort(pool_rows @ pool_rows.T, axis=1)[:, -2]
        if (
            np.median((rows @ pool_rows.T).max(axis=1)) < np.quantile(nearest_within_pool, 0.1)
            and _correlate_covariances(rows, pool_rows) < _MIN_COVARIANCE_CORRELATION
        ):
            message = (
                f"View {name!r} of X is unrelated to view {name!r} of the reference pool, so it "
                "probably comes from another model of the same width. Embed both with the same "
                "model and preprocessing, under the same name."
            )
            if is_fitting:
                raise ValueError(message)
            warn_caller(f"{message} Ignore this if most rows of X are out of distribution.")


def _correlate_covariances(first: UnitRows, second: UnitRows) -> float:
    """Return the cosine between two samples' covariances, without their isotropic parts."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)

    def compute_product(left: UnitRows, right: UnitRows) -> float:
        squared_norms = np.outer(np.vecdot(left, left), np.vecdot(right, right))
        terms = (left @ right.T) ** 2 - squared_norms / left.shape[1]
        # A row's product with itself would bias the estimate.
        return float((terms[~np.eye(len(left), dtype=bool)] if left is right else terms).mean())

    norms = compute_product(first, first), compute_product(second, second)
    # A sample with no dominant directions is no evidence of another model.
    return compute_product(first, second) / np.sqrt(np.prod(norms)) if min(norms) > 0 else 1.0
