"""Calibration sets that are not independent, held out, or consistent with the pool."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from rashomon_rep import AgreementTemperatureScaler, FailureDetector, NeighborhoodCalibrator, Views
from rashomon_rep.metrics import TemperatureScaling, max_softmax
from tests.synthetic import make_views

ESTIMATORS = [AgreementTemperatureScaler, FailureDetector, NeighborhoodCalibrator]
make_risk_detector = partial(FailureDetector, max_risk=0.08)


def concatenate_views(*parts):
    return Views({name: np.concatenate([X[name] for X in parts]) for name in parts[0].names})


def assert_same_fit(actual, expected, X):
    np.testing.assert_allclose(actual.score_samples(X), expected.score_samples(X), atol=1e-6)
    assert getattr(actual, "threshold_", 0) == pytest.approx(getattr(expected, "threshold_", 0))


@pytest.mark.parametrize("make_estimator", [*ESTIMATORS, make_risk_detector])
def test_pool_rows_are_excluded_from_the_fit(make_estimator, task):
    pool = task.pool.assign(logits=task.pool["logits"] + 8 * np.eye(5)[task.pool_labels])
    X, y = concatenate_views(pool[:300], task.X), np.r_[task.pool_labels[:300], task.y]
    with pytest.warns(
        UserWarning, match="300 of 700 calibration rows are in the reference pool"
    ) as log:
        actual = make_estimator(reference=pool).fit(X, y)
    assert [warning.filename for warning in log] == [__file__]
    assert_same_fit(actual, make_estimator(reference=pool).fit(task.X, task.y), task.X_new[:100])


@pytest.mark.parametrize("make_estimator", [FailureDetector, make_risk_detector])
@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_duplicates_count_once(make_estimator, dtype, task, rng):
    rows = np.r_[rng.integers(400, size=500), np.zeros(300, int)]
    duplicates = Views({name: array.astype(dtype) for name, array in task.X[rows].items()})
    X, y = concatenate_views(task.X, duplicates), np.r_[task.y, task.y[rows]]
    with pytest.warns(UserWarning, match="800 of 1200 calibration rows are duplicates"):
        actual = make_estimator(task.pool).fit(X, y)
    assert_same_fit(actual, make_estimator(task.pool).fit(task.X, task.y), task.X_new[:100])


@pytest.mark.parametrize("estimator_class", [AgreementTemperatureScaler, FailureDetector])
@pytest.mark.parametrize("error_count", [1, 3])
def test_few_errors_warn_and_keep_the_ranking(estimator_class, error_count, task):
    is_correct = task.X["logits"].argmax(axis=1) == task.y
    rows = np.r_[np.flatnonzero(is_correct)[:200], np.flatnonzero(~is_correct)[:error_count]]
    with pytest.warns(UserWarning, match=f"too few errors: {error_count} in"):
        estimator = estimator_class(reference=task.pool).fit(task.X[rows], task.y[rows])
    correct = task.X_new["logits"].argmax(axis=1) == task.y_new
    baseline = roc_auc_score(correct, max_softmax(task.X_new["logits"]))
    assert roc_auc_score(correct, estimator.score_samples(task.X_new)) > baseline - 0.01


def memorize_labels(X, error_count):
    """Return labels that the classifier predicts, except for ``error_count`` errors."""
    y = X["logits"].argmax(axis=1)
    y[:error_count] = X["logits"][:error_count].argsort(axis=1)[:, -2]
    return y


def test_training_rows_outside_the_pool_cannot_certify_max_risk(task):
    with pytest.warns(UserWarning, match="too few errors: 6 in 1000.*every sample is flagged"):
        detector = make_risk_detector(task.pool).fit(task.X_new, memorize_labels(task.X_new, 6))
    assert detector.predict(task.X).all()


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_far_fewer_errors_than_the_confidence_implies_warn(estimator_class, task):
    implied_count = np.sum(1 - softmax(task.X_new["logits"], axis=1).max(axis=1))
    with pytest.warns(UserWarning, match=f"12 in 1000 rows.* implies {implied_count:.0f} "):
        estimator_class(reference=task.pool).fit(task.X_new, memorize_labels(task.X_new, 12))


def test_max_risk_warns_if_a_confident_classifier_makes_half_the_implied_errors():
    views, y = make_views(2300, {"a": 8}, n_classes=2)
    # Every row has confidence 0.987, which implies 26 errors in 2,000 rows.
    X = views.assign(logits=np.log(0.987 / 0.013) * np.eye(2)[y])
    detector = make_risk_detector(X[:300])
    detector.fit(X[300:], memorize_labels(X[300:], 26))
    with pytest.warns(UserWarning, match="12 in 2000 rows.* implies 26 "):
        detector.fit(X[300:], memorize_labels(X[300:], 12))


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
@pytest.mark.parametrize("order", [[1, 2, 3, 4, 0], [0, 1, 2, 4, 3]])
def test_permuted_classes_raise(estimator_class, order, task):
    with pytest.raises(ValueError, match="not in the order of classes"):
        estimator_class(reference=task.pool, classes=order).fit(task.X, task.y)


@pytest.mark.parametrize("class_count", [2, 12, 300])
def test_class_order_check_by_class_count(class_count, rng):
    y = rng.integers(class_count, size=1000)
    logits = np.log(4 * class_count) * np.eye(class_count)[y] + rng.gumbel(size=(1000, class_count))
    TemperatureScaling().fit(logits, y)
    with pytest.raises(ValueError, match="not in the order of classes"):
        TemperatureScaling().fit(logits[:, ::-1], y)
    with pytest.warns(UserWarning, match="and chance is"):
        TemperatureScaling().fit(logits, rng.permutation(y))


@pytest.fixture(scope="module")
def wide_task():
    """Rows with wide views, their labels, and the view ``b`` as another model embeds it."""
    views, y = make_views(700, {"a": 48, "b": 48, "other": 48}, n_classes=10)
    logits = 3 * np.eye(10)[y] + np.random.default_rng(1).normal(size=(700, 10))
    return views.select(["a", "b"]).assign(logits=logits), y, views["other"]


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_a_calibration_view_from_another_model_raises(estimator_class, wide_task):
    X, y, other = wide_task
    with pytest.raises(ValueError, match=r"View 'b'.*another model"):
        estimator_class(reference=X[:300]).fit(X.assign(b=other)[300:], y[300:])


def test_drift_and_class_subsets_pass_the_same_model_check(wide_task, rng):
    X, y, _ = wide_task
    shifted = X.assign(b=X["b"] + rng.normal(size=48) + rng.normal(size=(700, 48)))
    rows = 300 + np.flatnonzero(y[300:] < 4)
    for views, labels in [(shifted[300:], y[300:]), (X[rows], y[rows])]:
        assert FailureDetector(X[:300]).fit(views, labels).score(views, labels) > 0.8


def test_new_rows_from_another_model_are_flagged_in_any_batch(wide_task):
    X, y, other = wide_task
    detector, mismatched = FailureDetector(X[:300]).fit(X[300:600], y[300:600]), X.assign(b=other)
    with pytest.warns(UserWarning, match=r"View 'b'.*another model"):
        scores = detector.score_samples(mismatched[600:])
    assert np.mean(scores < 0.1) > 0.8
    np.testing.assert_allclose(detector.score_samples(mismatched[600:603]), scores[:3], 1e-12)
    scaler = AgreementTemperatureScaler(reference=X[:300], n_neighbors_grid=[30])
    with pytest.warns(UserWarning, match=r"View 'b'.*another model"):
        scaler.fit(X[300:600], y[300:600]).score_samples(mismatched[600:])
