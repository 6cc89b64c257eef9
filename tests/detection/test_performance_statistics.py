import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from rashomon_rep.detection.drift import compute_drift_p_value
from rashomon_rep.detection.performance_intervals import (
    compute_binomial_interval,
    compute_labeled_interval,
)


@pytest.mark.parametrize("successes", [0, 1, 17, 20])
def test_binomial_interval_matches_scipy(successes):
    expected = binomtest(successes, 20).proportion_ci(0.9, "exact")
    _, low, high = compute_binomial_interval(successes / 20, 20, 0.9)
    assert (low, high) == pytest.approx(tuple(expected))


def make_outcomes(kind, rng):
    """Return the predicted probabilities and the outcomes of 1,000 rows."""
    log_odds = rng.normal(7 if kind == "few errors" else 2.5, 3, 1000)
    correct = rng.random(1000) < expit(log_odds - 2 * (kind == "overconfident"))
    if kind == "undetectable errors":
        correct &= rng.random(1000) > 0.05
    proba = {
        "noise": rng.random(1000),
        "constant": np.full(1000, 0.99),
        "inverted": expit(-log_odds),
    }
    return proba.get(kind, expit(log_odds)), correct


def sample_intervals(proba, correct, label_count, rng):
    samples = [rng.choice(len(proba), label_count, replace=False) for _ in range(600)]
    intervals = [compute_labeled_interval(proba, rows, correct[rows], 0.9) for rows in samples]
    return np.transpose(intervals), [correct[rows].sum() for rows in samples]


@pytest.mark.parametrize("label_count", [1, 10, 100, 800])
@pytest.mark.parametrize(
    "kind", ["overconfident", "few errors", "undetectable errors", "noise", "constant", "inverted"]
)
def test_labeled_interval_covers_batch_accuracy(kind, label_count):
    rng = np.random.default_rng(0)
    proba, correct = make_outcomes(kind, rng)
    (estimate, low, high), _ = sample_intervals(proba, correct, label_count, rng)
    assert np.all((low >= 0) & (low <= estimate) & (estimate <= high) & (high <= 1))
    assert np.mean((low <= correct.mean()) & (correct.mean() <= high)) >= 0.88


@pytest.mark.parametrize(("label_count", "max_ratio"), [(30, 1), (100, 0.9)])
def test_labeled_interval_is_narrower_than_wilson_interval(label_count, max_ratio):
    rng = np.random.default_rng(0)
    proba, correct = make_outcomes("overconfident", rng)
    (estimate, low, high), counts = sample_intervals(proba, correct, label_count, rng)
    wilson = [binomtest(count, label_count).proportion_ci(0.9, "wilson") for count in counts[:50]]
    assert np.mean(high - low) < max_ratio * np.diff(wilson).mean()
    assert estimate.mean() == pytest.approx(correct.mean(), abs=0.01)


def test_labeled_interval_is_exact_if_every_row_is_labeled():
    proba, correct = make_outcomes("overconfident", np.random.default_rng(0))
    interval = compute_labeled_interval(proba, np.arange(1000), correct, 0.9)
    assert interval == pytest.approx([correct.mean()] * 3)


@pytest.mark.parametrize(("sizes", "decimals"), [((200, 1), 9), ((30, 500), 9), ((300, 300), 0)])
def test_drift_p_value_is_valid_without_drift(sizes, decimals):
    rng = np.random.default_rng(0)
    p_values = np.array(
        [
            compute_drift_p_value(*(rng.normal(size=(size, 2)).round(decimals) for size in sizes))
            for _ in range(300)
        ]
    )
    assert np.mean(p_values < 0.01) <= 0.02
    assert np.mean(p_values < 0.2) <= 0.24


@pytest.mark.parametrize(
    "transform",
    [lambda x: x + 3 * (np.arange(1000) < 100), lambda x: x - 0.3, lambda x: x / 2],
    ids=["outliers", "lower", "narrower"],
)
def test_drift_in_one_score_is_detected(transform):
    calibration, batch = np.random.default_rng(0).normal(size=(2, 1000, 2))
    assert compute_drift_p_value(calibration, batch) > 0.01
    batch[:, 1] = transform(batch[:, 1])
    assert compute_drift_p_value(calibration, batch) < 0.01
