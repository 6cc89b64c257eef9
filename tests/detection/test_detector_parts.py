"""The detector's numerical components, against independent references."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binom
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from rashomon_rep._evidence.correction import apply_correction, fit_correction
from rashomon_rep._evidence.evidence import Signals
from rashomon_rep._evidence.fusion import SignalFusion
from rashomon_rep._evidence.kriging import compute_kriging_weights
from rashomon_rep._evidence.pool_classes import PoolClasses, fit_prototypes
from rashomon_rep._utils.arrays import normalize_rows
from rashomon_rep.detection.risk_control import certify_threshold, plan_thresholds
from rashomon_rep.neighbors import CosineIndex


def test_near_duplicates_get_the_total_weight_of_one_row(rng):
    pool = rng.normal(size=(4, 32)).repeat(16, axis=0) + 1e-5 * rng.normal(size=(64, 32))
    pool, queries = np.split(normalize_rows(np.r_[pool, rng.normal(size=(50, 32))], "rows"), [64])
    ids = np.tile(np.arange(64), (50, 1))
    weights = compute_kriging_weights(queries, pool, ids, np.full(ids.shape, 1e-9))[0]
    distinct_weights = compute_kriging_weights(queries, pool, ids[:, ::16], np.full((50, 4), 1e-9))[
        0
    ]
    np.testing.assert_allclose(weights.reshape(50, 4, 16).sum(axis=2), distinct_weights, atol=1e-3)


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_kriging_equals_a_gaussian_process(spread, rng):
    pool, queries = np.split(np.float32(1 + spread * rng.normal(size=(43, 5))), [40])
    ids, noise = rng.integers(40, size=(3, 20)), rng.uniform(0.1, 1, (3, 20))
    for query, query_ids, query_noise, weights in zip(
        queries, ids, noise, compute_kriging_weights(queries, pool, ids, noise)[0], strict=True
    ):
        width = np.sqrt(((pool[query_ids] - query) ** 2).sum(axis=1).mean() / (2 * 0.7))
        process = GaussianProcessRegressor(RBF(width), alpha=query_noise, optimizer=None)
        expected = process.fit(pool[query_ids].astype(float), np.eye(20)).predict([query])[0]
        np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_prototypes_are_whitened_class_means(rng, monkeypatch):
    monkeypatch.setattr("rashomon_rep._evidence.pool_classes._BLOCK_ELEMENTS", 4 * 70)
    labels = rng.integers(3, size=200)
    rows = np.float32(rng.normal(size=(200, 4)) * [1, 2, 3, 4] + 2 * np.eye(4)[labels])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    classes = PoolClasses.from_labels(labels)
    directions, offsets, _, _ = fit_prototypes(CosineIndex(rows), classes, class_count=4)
    means = np.array([rows[labels == label].mean(axis=0) for label in range(3)])
    covariance = np.cov((rows - means[labels]).T)
    cholesky_factor = np.linalg.cholesky(
        np.linalg.inv(covariance / np.diag(covariance).mean() + np.eye(4) / 2)
    )
    whitened, targets = ((part - rows.mean(axis=0)) @ cholesky_factor for part in (rows, means))
    expected = whitened @ targets.T / np.linalg.norm(targets, axis=1)
    np.testing.assert_allclose((rows @ directions.T - offsets)[:, :3], expected, atol=1e-4)
    assert not directions[3].any()


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_correction_equals_leave_one_out_kernel_ridge(repeat_count, rng):
    rows, queries = np.split(np.float32(rng.normal(size=(25, 9))), [20])
    residuals, sample = np.float32(rng.normal(size=(20, 4))), np.tile(np.arange(20), repeat_count)
    candidates = np.tile(np.arange(4), (len(sample), 1))
    correction, leave_one_out = fit_correction(rows[sample], residuals[sample], candidates)
    ridge = KernelRidge(0.2, kernel="rbf", gamma=2 / ((rows[:, None] - rows) ** 2).sum(2).mean())
    expected = cross_val_predict(ridge, rows, residuals, groups=range(20), cv=LeaveOneGroupOut())
    np.testing.assert_allclose(leave_one_out, expected[sample], atol=1e-5)
    actual = apply_correction(correction, queries, np.tile([2, 0], (5, 1)))
    expected = ridge.fit(rows, residuals).predict(queries)[:, [2, 0]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def make_signals(values, classifier_log_odds):
    row_count, n_candidates, _ = values.shape
    candidates = np.tile(np.arange(n_candidates), (row_count, 1))
    ones = np.ones((row_count, 1))
    neighbors = np.zeros((row_count, 1, 1), int), ones[:, None]
    matches = np.full(row_count, -1)
    return Signals(candidates, classifier_log_odds, values, ones, ones, matches, *neighbors)


def test_fusion_recovers_known_weights_and_drops_a_misleading_signal(rng):
    values, true_weights = rng.normal(size=(10_000, 4, 5)), np.array([0.5, 1, 2, 0.3, -0.1])
    scores = values @ true_weights + [1, 0, 0, 0]
    signals = make_signals(values, rng.normal(size=10_000))
    fusion = SignalFusion().fit(signals, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1))
    np.testing.assert_allclose(fusion.weights_, true_weights.clip(min=0), atol=0.07)
    np.testing.assert_allclose(fusion.intercepts_, [1, 0, 0, 0], atol=0.1)
    actual = expit(fusion.compute_terms(signals).sum(axis=1))
    assert np.abs(actual - softmax(scores, axis=1)[:, 0]).mean() < 0.03


def test_fusion_equals_the_softmax_if_other_signals_are_noise(rng):
    classifier_log_odds = rng.normal(1, 2, 5000)
    targets = (rng.random(5000) > expit(classifier_log_odds)) * rng.integers(1, 4, 5000)
    signals = make_signals(rng.normal(size=(5000, 4, 5)), classifier_log_odds)
    actual = SignalFusion().fit(signals, targets).compute_terms(signals).sum(axis=1)
    assert np.abs(actual - classifier_log_odds).mean() < 0.15


GRID = (np.arange(10_000) + 0.5) / 10_000
# The true probability of an error at each score, where scores are uniform.
ERROR_MODELS = {
    "informative": lambda score: (1 - score) ** 4,
    "confident errors": lambda score: (1 - score) ** 4 + 0.3 * (score > 0.97),
    "just above the limit": lambda score: 0.101 + 0 * score,
}


def simulate_thresholds(error_model, row_count, rng, run_count=400):
    """Return the true risk and coverage of each run's threshold, and the best coverage."""
    risks = np.append((error_model(GRID)[::-1].cumsum() / np.arange(1, len(GRID) + 1))[::-1], 0)
    grid_scores = 1 - ERROR_MODELS["informative"](GRID)
    indices = []
    for _ in range(run_count):
        rows = rng.integers(len(GRID), size=(2, row_count // 2))
        scores, correct = grid_scores[rows], rng.random(rows.shape) > error_model(GRID[rows])
        sequence = plan_thresholds(scores[0], correct[0], 0.1)
        threshold = certify_threshold(sequence, scores[1], correct[1], 0.1, 0.9)
        indices.append(np.searchsorted(grid_scores, threshold))
    return (
        risks[indices],
        1 - np.array(indices) / len(GRID),
        1 - np.argmax(risks <= 0.1) / len(GRID),
    )


@pytest.mark.filterwarnings("ignore:The calibration set is too small")
@pytest.mark.parametrize("row_count", [100, 2000])
@pytest.mark.parametrize("error_model", ERROR_MODELS)
def test_risk_is_exceeded_no_more_often_than_confidence_allows(error_model, row_count, rng):
    risks, _, _ = simulate_thresholds(ERROR_MODELS[error_model], row_count, rng)
    assert np.sum(risks > 0.1) <= binom.ppf(0.99, len(risks), 0.1)


def test_coverage_is_within_10_percent_of_the_optimum(rng):
    _, coverage, best = simulate_thresholds(ERROR_MODELS["informative"], 2000, rng)
    assert coverage.mean() > 0.9 * best


def test_a_loose_max_risk_gives_threshold_zero(rng):
    scores, correct = rng.uniform(0.5, 1, 500), rng.random(500) < 0.9
    assert certify_threshold(plan_thresholds(scores, correct, 0.5), scores, correct, 0.5, 0.9) == 0
