"""The detector whose scores describe the class model's label."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.base import clone

from rashomon_rep import FailureDetector, Views
from rashomon_rep.calibration import NeighborhoodCalibrator
from rashomon_rep.detection.selective_detector import ESTIMATOR_COLUMN_ENTRY, SelectiveDetector
from rashomon_rep.metrics import expected_calibration_error
from tests.detection.open_set_task import CLASS_COUNT, make_open_set_task

TASK = make_open_set_task()
CLASSES = np.array(list("fbdcea"))


def test_scores_describe_the_calibrators_label():
    detector, calibrator = (
        cls(TASK.pool, classes=CLASSES).fit(TASK.X, CLASSES[TASK.y])
        for cls in (SelectiveDetector, NeighborhoodCalibrator)
    )
    X = TASK.X_new
    proba, table = calibrator.predict_proba(X), detector.diagnose_predictions(X)
    np.testing.assert_allclose(detector.predict_proba(X), proba, atol=1e-9)
    for labels in (detector.predict_class(X), table["predicted_label"], table["suggested_label"]):
        np.testing.assert_array_equal(labels, calibrator.predict(X))
    expected = proba.max(axis=1) * (1 - table["ood_proba"])
    np.testing.assert_allclose(table["correct_proba"], expected, atol=1e-9)
    np.testing.assert_allclose(expit(sum(detector.explain(X).values())), expected, atol=1e-9)


def test_without_refinement_the_scores_are_the_failure_detectors():
    detector = SelectiveDetector(TASK.pool, anchor="own", refine_predictions=False)
    expected = FailureDetector(TASK.pool).fit(TASK.X, TASK.y).score_samples(TASK.X_new)
    np.testing.assert_array_equal(detector.fit(TASK.X, TASK.y).score_samples(TASK.X_new), expected)


def test_threshold_rows_fit_nothing_and_max_risk_holds_for_the_refined_label():
    pool, X, X_new = (rows.select(["c", "logits"]) for rows in (TASK.pool, TASK.X_new, TASK.X))
    detector = SelectiveDetector(pool, max_risk=0.04, random_state=3).fit(X, TASK.y_new)
    table = detector.diagnose_predictions(X_new)
    is_accepted = ~table["is_flagged"]
    assert is_accepted.mean() > np.mean(X_new["logits"].argmax(axis=1) == TASK.y)
    assert np.mean((table["predicted_label"] != TASK.y)[is_accepted]) <= 0.04
    is_threshold_row = np.random.RandomState(3).permutation(1500) >= 500
    shuffled = np.where(is_threshold_row, np.roll(TASK.y_new, 1), TASK.y_new)
    with pytest.warns(UserWarning, match="every sample will be flagged"):
        mislabeled = clone(detector).fit(X, shuffled)
    np.testing.assert_array_equal(mislabeled.score_samples(X_new), table["correct_proba"])
    np.testing.assert_array_equal(mislabeled.predict_proba(X_new), detector.predict_proba(X_new))


def to_bare_labels(X):
    """Return one view and one-hot probabilities. Every 20th label is outside the classes."""
    columns = X["logits"].argmax(axis=1)
    proba = np.eye(CLASS_COUNT)[columns]
    columns[::20], proba[::20] = -1, 1 / CLASS_COUNT
    return Views({"b": X["b"], "proba": proba, ESTIMATOR_COLUMN_ENTRY: columns})


@pytest.mark.parametrize("refine_predictions", [True, False])
def test_bare_labels_are_calibrated_and_unknown_labels_are_flagged(refine_predictions):
    detector = SelectiveDetector(
        TASK.pool.select(["b"]),
        reference_labels=TASK.pool_labels,
        refine_predictions=refine_predictions,
    ).fit(to_bare_labels(TASK.X), TASK.y)
    X = to_bare_labels(TASK.X_new)
    table = detector.diagnose_predictions(X)
    is_unknown = X[ESTIMATOR_COLUMN_ENTRY] < 0
    assert table["is_flagged"][is_unknown].all()
    assert not table["correct_proba"][is_unknown].any()
    assert np.mean(table["reason"][is_unknown] == "low_confidence") > 0.9
    correct = table["predicted_label"] == TASK.y_new
    assert (
        expected_calibration_error(correct[~is_unknown], table["correct_proba"][~is_unknown]) < 0.04
    )
    assert np.mean(detector.predict_proba(X).argmax(axis=1) == TASK.y_new) > 0.95


def test_the_estimators_column_replaces_the_argmax():
    def add_second_best(X):
        return X.assign(**{ESTIMATOR_COLUMN_ENTRY: X["logits"].argsort(axis=1)[:, -2]})

    detector = SelectiveDetector(TASK.pool, refine_predictions=False)
    X = add_second_best(TASK.X_new)
    labels = detector.fit(add_second_best(TASK.X), TASK.y).predict_class(X)
    np.testing.assert_array_equal(labels, X[ESTIMATOR_COLUMN_ENTRY])
    assert detector.score_samples(X).mean() == pytest.approx(
        np.mean(labels == TASK.y_new), abs=0.03
    )


@pytest.mark.parametrize("refine_predictions", [False, True])
def test_estimated_accuracy_describes_predict_class_despite_invalid_labels(refine_predictions):
    def invalidate_labels(X):
        columns = np.where(np.arange(len(X)) % 2, X["logits"].argmax(axis=1), -1)
        return X.assign(**{ESTIMATOR_COLUMN_ENTRY: columns})

    detector = SelectiveDetector(TASK.pool, refine_predictions=refine_predictions)
    detector.fit(invalidate_labels(TASK.X), TASK.y)
    X, y = invalidate_labels(TASK.X_new[:500]), TASK.y_new[:500]
    is_valid = (X[ESTIMATOR_COLUMN_ENTRY] >= 0) | refine_predictions
    expected = np.mean(is_valid & (detector.predict_class(X) == y))
    estimate = detector.estimate_performance(X)
    assert estimate.accuracy_low < expected < estimate.accuracy_high
    labeled = detector.estimate_performance(X, labeled_indices=np.arange(len(X)), labels=y)
    assert labeled.accuracy == pytest.approx(expected)
