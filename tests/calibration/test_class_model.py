"""The class model's parts, against direct implementations."""

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from rashomon_rep import NeighborhoodCalibrator, Views
from rashomon_rep._evidence.class_signals import (
    CLASS_VIEW_SIGNALS,
    CLASSIFIER_SIGNALS,
    iterate_class_signals,
)
from rashomon_rep._evidence.pool_classes import PoolClasses
from rashomon_rep._evidence.probe import fit_probe
from rashomon_rep.neighbors import CosineIndex
from tests.synthetic import make_views


def compute_block(calibrator, X):
    ((_, block),) = calibrator._iterate_blocks(X)
    return block


@pytest.fixture(scope="module")
def calibrator(task):
    return NeighborhoodCalibrator(task.pool, reference_labels=task.pool_labels).fit(task.X, task.y)


@pytest.mark.parametrize("offset", [0, 20])
def test_the_probe_matches_logistic_regression_on_new_rows(offset, rng):
    X, y = make_views(3000, {"a": 32}, n_classes=12, noise=1.0)
    rows = normalize(X["a"] + offset)
    center = rows[:2000].mean(axis=0, dtype=np.float64)
    coefficients, intercepts = fit_probe(
        CosineIndex(rows[:2000]), PoolClasses.from_labels(y[:2000]), 12, center, rng
    )
    standardized = (rows - center) / np.sqrt(rows.var(axis=0).sum())
    regression = LogisticRegression(alpha=0.05, max_iter=500).fit(standardized[:2000], y[:2000])
    actual, expected = (
        -log_softmax(logits, axis=1)[np.arange(1000), y[2000:]].mean()
        for logits in (
            rows[2000:] @ coefficients.T + intercepts,
            regression.decision_function(standardized[2000:]),
        )
    )
    assert actual == pytest.approx(expected, rel=0.05)


def test_neighbor_signals_match_a_brute_force_search(calibrator, task):
    X, labels = task.X_new[:5], task.pool_labels
    names = [*CLASSIFIER_SIGNALS]
    names += [f"{view}:{name}" for view in ("own", "b", "c") for name in CLASS_VIEW_SIGNALS]
    is_used = np.isin(names, ["b:similarity", "b:density"])
    similarity, density = iterate_class_signals(
        calibrator.evidence_, {}, compute_block(calibrator, X), is_used
    )
    pool, queries = (normalize(rows["b"].astype(np.float64)) for rows in (task.pool, X))
    center = pool.mean(axis=0)
    class_means = np.array([pool[labels == label].mean(axis=0) for label in range(5)])
    covariance = np.cov((pool - class_means[labels]).T)
    covariance = covariance / covariance.diagonal().mean() + 0.5 * np.eye(24)
    for row, query in enumerate(queries):
        ids = np.argsort(-pool @ query)[:64]
        gaps = pool[ids] @ query - pool[ids[-1]] @ query
        whitened = normalize(pool[ids] - center) @ np.linalg.solve(covariance, query - center)
        kernel = np.exp(12 * (whitened - whitened.min()) / np.ptp(whitened))
        for label in range(5):
            is_member = labels[ids] == label
            expected = sum(0.25 * 0.75**rank * gap for rank, gap in enumerate(gaps[is_member]))
            assert similarity[row, label] == pytest.approx(expected, abs=1e-5)
            assert density[row, label] == pytest.approx(np.log1p(kernel[is_member].sum()), abs=1e-3)


def test_strata_approximate_the_loss_over_all_classes(rng):
    y = rng.integers(300, size=2300)
    centers = rng.normal(size=(300, 16))
    own, other = centers[y] + 1.8 * rng.normal(size=(2, len(y), 16))
    X = Views(own=own, other=other, logits=(own @ centers.T - np.vecdot(centers, centers) / 2) / 3)
    calibrator = NeighborhoodCalibrator(X[:2000], reference_labels=y[:2000]).fit(X[2000:], y[2000:])
    model, block = calibrator.class_model_, compute_block(calibrator, X[2000:])
    # Without corrections, which fit has dropped or evaluated leave-one-out.
    model.correction_weights[:] = 0
    is_used = np.ones(len(model.weights_), bool)
    design, log_counts = model._make_design(calibrator.evidence_, block, y[2000:], is_used)
    scores = design @ model.weights_ + log_counts
    expected = -calibrator.predict_log_proba(X[2000:])[np.arange(300), y[2000:]].mean()
    assert design.shape[1] <= 32
    assert np.mean(logsumexp(scores, axis=1) - scores[:, 0]) == pytest.approx(expected, rel=0.02)


def test_the_supporting_neighbor_has_the_best_reciprocal_ranks_in_its_class(calibrator, task, rng):
    signals, columns = compute_block(calibrator, task.X_new[:40]).signals, rng.integers(5, size=40)
    actual = calibrator.evidence_.find_supporting_neighbors(signals, columns)
    assert 0 < np.sum(actual < 0) < 40
    for ids, column, neighbor in zip(signals.neighbor_ids, columns, actual, strict=True):
        totals = np.zeros(len(task.pool))
        for view_ids in ids:
            totals[view_ids] += (task.pool_labels[view_ids] == column) / np.arange(1, 65)
        assert totals[neighbor] == pytest.approx(totals.max()) if totals.any() else neighbor == -1
