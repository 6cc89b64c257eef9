import copy

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from rashomon_rep import FailureDetector, Views
from rashomon_rep.detection.selective_detector import SelectiveDetector

CLASS_COUNT = 6


def make_rows(row_count, seed, labels=None, noise=1.0):
    """Return Gaussian clusters. Label -1 is a cluster on which the classifier is confident."""
    rng = np.random.default_rng(seed)
    y = rng.integers(CLASS_COUNT, size=row_count) if labels is None else np.array(labels)
    own_class = np.where(y < 0, rng.integers(CLASS_COUNT, size=row_count), y)
    own = 2.5 * np.eye(CLASS_COUNT)[own_class] + rng.normal(0, noise, (row_count, CLASS_COUNT))
    other = 4 * np.eye(16)[y] + rng.normal(0, noise, (row_count, 16))
    return Views(own=own, other=other, logits=2.5 * own), y


@pytest.fixture(scope="module")
def detector():
    return FailureDetector(make_rows(600, 0)[0], ood_label=-1).fit(*make_rows(1000, 1))


@pytest.fixture(scope="module")
def ood_batch():
    return make_rows(1000, 2, np.append(np.arange(750) % CLASS_COUNT, np.full(250, -1)))


def compute_accuracy(model, X, y):
    return np.mean(model.predict_class(X) == y)


@pytest.mark.parametrize("is_refined", [False, True])
def test_estimate_without_drift(is_refined, detector):
    if is_refined:
        detector = SelectiveDetector(make_rows(600, 0)[0]).fit(*make_rows(1000, 1))
    X, y = make_rows(1000, 3)
    estimate, table = detector.estimate_performance(X), detector.diagnose_predictions(X)
    correct = table["predicted_label"] == y
    assert estimate.accuracy == pytest.approx(correct.mean(), abs=0.015)
    assert estimate.accuracy_low < correct.mean() < estimate.accuracy_high < correct.mean() + 0.04
    assert estimate.drift_p_value > 0.01
    assert estimate.rejection_rate == table["is_flagged"].mean()
    assert estimate.ood_fraction == np.mean(table["ood_proba"] > 0.5)
    expected = 1 - correct[~table["is_flagged"]].mean()
    assert estimate.accepted_error_rate == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kind", ["ood", "noise"])
def test_estimate_under_drift(kind, detector, ood_batch):
    X, y = ood_batch if kind == "ood" else make_rows(1000, 4, noise=1.5)
    estimate, accuracy = detector.estimate_performance(X), compute_accuracy(detector, X, y)
    assert estimate.drift_p_value < 0.01
    assert np.isnan([estimate.accuracy_low, estimate.accuracy_high]).all()
    assert estimate.accuracy == pytest.approx(accuracy, abs=0.06)
    assert softmax(X["logits"], axis=1).max(axis=1).mean() > accuracy + 0.15


def test_labels_give_an_interval_under_drift(detector, ood_batch):
    X, y = ood_batch
    rows = np.sort(np.random.default_rng(0).choice(1000, 100, replace=False))
    estimate = detector.estimate_performance(X, labeled_indices=rows, labels=y[rows])
    assert estimate.accuracy_low < compute_accuracy(detector, X, y) < estimate.accuracy_high
    assert estimate.accuracy_high - estimate.accuracy_low < 2 * 1.645 * np.sqrt(0.63 * 0.37 / 100)
    mask = np.isin(np.arange(1000), rows)
    repeated = [*rows[::-1], rows[0]]
    for indices, labels in (
        (mask, y[rows]),
        (repeated, y[repeated]),
        (pd.Series(rows), np.where(y[rows] < 0, 17, y[rows])),
    ):
        result = detector.estimate_performance(X, labeled_indices=indices, labels=labels)
        assert result == pytest.approx(estimate)


def test_fully_labeled_batch_is_exact(detector):
    X, y = make_rows(200, 5)
    estimate = detector.estimate_performance(X, labeled_indices=range(200), labels=y)
    assert estimate[:3] == pytest.approx([compute_accuracy(detector, X, y)] * 3)
    is_accepted = ~detector.predict(X)
    expected = 1 - compute_accuracy(detector, X[is_accepted], y[is_accepted])
    assert estimate.accepted_error_rate == pytest.approx(expected)


@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [0, 1, 2] * 100])
def test_few_distinct_rows_give_a_wide_interval(rows, detector):
    X, _ = make_rows(3, 6)
    estimate = detector.estimate_performance(X[rows])
    assert estimate.drift_p_value > 0.01
    assert estimate.accuracy_high - estimate.accuracy_low > 0.5


def test_unusable_rows_are_errors(detector):
    X, _ = make_rows(100, 7)
    estimate = detector.estimate_performance(X.assign(other=np.zeros((100, 16))))
    assert estimate.accuracy < 0.2
    assert estimate.rejection_rate == 1
    assert np.isnan(estimate.accepted_error_rate)


def test_feedback_enters_the_estimate(detector):
    X, y = make_rows(300, 8)
    updated = copy.copy(detector).add_reference(X, np.where(np.arange(300) < 100, -1, y))
    expected = np.sum(detector.predict_class(X[100:]) == y[100:]) / 300
    estimate = updated.estimate_performance(X)
    assert estimate.ood_fraction == pytest.approx(1 / 3)
    assert estimate.accuracy == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0]}, "got labeled_indices=None"),
        ({"labeled_indices": [0]}, "got labels=None"),
        ({"labeled_indices": [0, 1], "labels": [0]}, "1 rows, but there are 2"),
        ({"labeled_indices": [10], "labels": [0]}, "from 0 to 9"),
        ({"labeled_indices": [-1], "labels": [0]}, "from 0 to 9"),
        ({"labeled_indices": ["a"], "labels": [0]}, "integer positions"),
        ({"labeled_indices": [3, 3], "labels": [0, 1]}, "repeats the position 3"),
        ({"labeled_indices": [0], "labels": ["0"]}, "does not know"),
        ({"confidence_level": 90}, "confidence_level must be"),
    ],
)
def test_invalid_arguments_raise(arguments, message, detector):
    with pytest.raises(ValueError, match=message):
        detector.estimate_performance(make_rows(10, 9)[0], **arguments)


def test_empty_batch_raises_and_empty_sample_is_ignored(detector):
    X, _ = make_rows(10, 9)
    with pytest.raises(ValueError, match="at least one row"):
        detector.estimate_performance(X[:0])
    expected = detector.estimate_performance(X)
    assert detector.estimate_performance(X, labeled_indices=[], labels=[]) == expected


def test_labels_of_flagged_rows_raise(detector):
    X, y = make_rows(300, 10)
    is_flagged = detector.predict(X)
    with pytest.raises(ValueError, match="uniformly random sample"):
        detector.estimate_performance(X, labeled_indices=is_flagged, labels=y[is_flagged])


def test_random_sample_of_any_size_is_accepted(detector):
    X, y = make_rows(300, 11)
    rng = np.random.default_rng(0)
    # A batch with duplicates has tied scores.
    rows = rng.integers(len(X), size=len(X))
    X, y = X[rows], y[rows]
    for size in (1, 2, 30, 150, 298, 299, 300):
        sample = rng.choice(len(X), size, replace=False)
        estimate = detector.estimate_performance(X, labeled_indices=sample, labels=y[sample])
        assert estimate.accuracy_low <= estimate.accuracy <= estimate.accuracy_high
    assert (
        estimate.accuracy_low
        == estimate.accuracy_high
        == pytest.approx(np.mean(detector.predict_class(X) == y))
    )


def test_max_risk_holds_after_feedback():
    pool, _ = make_rows(80, 0, noise=1.3)
    X, y = make_rows(700, 1, noise=1.3)
    is_violated, accepted = [], []
    for seed in range(2, 12):
        detector = FailureDetector(pool, max_risk=0.1).fit(*make_rows(400, seed, noise=1.3))
        reviewed, labels = make_rows(200, 100 + seed, noise=1.3)
        is_flagged = detector.predict(reviewed)
        is_accepted = ~detector.add_reference(reviewed[is_flagged], labels[is_flagged]).predict(X)
        errors = (detector.predict_class(X) != y)[is_accepted]
        is_violated.append(errors.mean() > 0.1)
        accepted.append(is_accepted.mean())
    # At confidence=0.9, more than 3 violations in 10 have a probability of 1.3%.
    assert sum(is_violated) <= 3
    assert np.mean(accepted) > 0.5


@pytest.mark.parametrize("detector_class", [FailureDetector, SelectiveDetector])
@pytest.mark.parametrize("has_pool_labels", [False, True])
def test_reviewed_inputs_that_return_are_not_drift(detector_class, has_pool_labels):
    pool, pool_labels = make_rows(600, 0)
    model = detector_class(pool, reference_labels=pool_labels if has_pool_labels else None)
    X, y = make_rows(600, 3)
    model.fit(*make_rows(600, 1)).add_reference(X[:200], y[:200])
    estimate = model.estimate_performance(X)
    assert estimate.drift_p_value > 0.01
    assert estimate.accuracy_low <= compute_accuracy(model, X, y) <= estimate.accuracy_high
