"""Classifier outputs and labels, in the forms that other libraries produce."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from rashomon_rep import (
    AgreementTemperatureScaler,
    FailureDetector,
    NeighborhoodCalibrator,
    Views,
    load,
    save,
)
from rashomon_rep._classifier.logits import check_probabilities
from rashomon_rep.metrics import expected_calibration_error

ESTIMATORS = [AgreementTemperatureScaler, FailureDetector]
NAMES = np.array(["card", "fee", "loan", "pin", "refund"])


def compute_proba(y, classes=None, **output):
    X = Views(score=np.linspace(0, 1, len(y)), **output)
    return AgreementTemperatureScaler("score", classes=classes).fit(X, y).predict_proba(X)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
@pytest.mark.parametrize(
    "classifier", [KNeighborsClassifier(15), RandomForestClassifier(10, random_state=0)], ids=repr
)
def test_probabilities_with_zeros_become_better_calibrated(estimator_class, classifier, tmp_path):
    features, y = make_classification(
        3000,
        n_informative=12,
        n_classes=10,
        n_clusters_per_class=1,
        class_sep=1.8,
        flip_y=0.03,
        random_state=0,
    )
    proba = classifier.fit(features[:1000], y[:1000]).predict_proba(features)
    X = Views(own=features, other=features[:, :15], proba=proba)
    estimator = estimator_class(reference=X[:1000]).fit(X[1000:2000], y[1000:2000])
    correct, scores = proba[2000:].argmax(axis=1) == y[2000:], estimator.score_samples(X[2000:])
    original_ece = expected_calibration_error(correct, proba[2000:].max(axis=1))
    assert expected_calibration_error(correct, scores) < 0.6 * original_ece
    save(estimator, tmp_path / "model")
    np.testing.assert_allclose(load(tmp_path / "model").score_samples(X[2000:2020]), scores[:20])


def test_sigmoid_outputs_raise_and_cosine_similarities_do_not(task):
    with pytest.raises(ValueError, match="sigmoid"):
        compute_proba(task.y, logits=expit(task.X["logits"]))
    expected = compute_proba(task.y, logits=task.X["logits"])
    actual = compute_proba(task.y, logits=0.3 + task.X["logits"] / 200)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("classes", [None, NAMES[::-1]])
def test_pipeline_records_are_sorted_by_class(classes, task):
    proba = softmax(task.X["logits"], axis=1)
    labels = [f"LABEL_{column}" for column in range(5)] if classes is None else classes.tolist()
    records = [[{"label": labels[c], "score": row[c]} for c in np.argsort(-row)] for row in proba]
    y = task.y if classes is None else classes[task.y]
    expected = compute_proba(y, classes, proba=proba)
    np.testing.assert_array_equal(compute_proba(y, classes, proba=records), expected)
    with pytest.raises(ValueError, match="top_k=None"):
        compute_proba(y, classes, proba=[row[0] for row in records])


@pytest.mark.parametrize("storage", ["two decimals", "top five"])
def test_probabilities_without_their_tail_keep_labels_and_are_calibrated(storage, rng):
    logits = rng.normal(size=(1500, 100)) + 5 * np.eye(100)[rng.integers(100, size=1500)]
    proba, y = softmax(logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    top_five = np.where(proba >= np.sort(proba, axis=1)[:, [-5]], proba, 0)
    stored = proba.round(2) if storage == "two decimals" else top_five
    calibrated = compute_proba(y, proba=stored)
    np.testing.assert_array_equal(calibrated.argmax(axis=1), stored.argmax(axis=1))
    assert np.abs(calibrated.max(axis=1) - proba.max(axis=1)).mean() < 0.04


def test_missing_mass_is_restored_only_in_truncated_rows():
    np.testing.assert_allclose(check_probabilities([[0.5, 0.3, 0, 0]]), [[0.5, 0.3, 0.1, 0.1]])
    for row in ([0.3, 0.1, 0], [0.5, 0.2, 0.1], [0.9, 0.8, 0], [0, 0, 0]):
        with pytest.raises(ValueError, match="not a set of class probabilities"):
            check_probabilities([row])


def test_one_hot_labels_equal_their_classes(task):
    logits = task.X["logits"]
    expected = compute_proba(task.y, logits=logits)
    np.testing.assert_array_equal(compute_proba(np.eye(5)[task.y], logits=logits), expected)
    table = pd.get_dummies(NAMES[task.y]).iloc[:, ::-1]
    np.testing.assert_array_equal(compute_proba(table, NAMES, logits=logits), expected)


def test_cross_val_predict_with_text_classes(task):
    X = task.X.assign(score=np.linspace(0, 1, len(task.y)))
    actual, expected = (
        cross_val_predict(
            AgreementTemperatureScaler("score", classes=classes), X, y, cv=2, method="predict_proba"
        )
        for classes, y in [(NAMES, NAMES[task.y]), (None, task.y)]
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("estimator_class", [*ESTIMATORS, NeighborhoodCalibrator])
@pytest.mark.parametrize("kind", ["text", "categories"])
def test_a_pipeline_reads_raw_input(estimator_class, kind, task):
    X, y = task.X_new.select(["own", "b"]), task.y_new
    words = NAMES[task.X_new["logits"].argmax(axis=1)]
    if kind == "text":
        raw, encoder = pd.Series(words), TfidfVectorizer()
    else:
        raw = pd.DataFrame({"amount": X["b"][:, 0], "word": words})
        encoder = make_column_transformer((OneHotEncoder(), ["word"]))
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(raw[:200], y[:200])

    def compute_scores(X, **options):
        estimator = estimator_class(reference=X[:200], **options)
        return estimator.fit(X[200:600], y[200:600]).score_samples(X[600:])

    actual = compute_scores(X.assign(raw=raw), estimator=FrozenEstimator(pipeline), anchor="raw")
    expected = compute_scores(X.assign(logits=pipeline.decision_function(raw)))
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_a_decision_threshold_sets_the_label_that_is_scored(estimator_class, task):
    pool, X, X_new = (rows.select(["own", "b"]) for rows in (task.pool, task.X, task.X_new))
    classifier = FixedThresholdClassifier(LogisticRegression(), threshold=0.05)
    classifier.fit(pool["own"], task.pool_labels < 2)
    estimator = estimator_class(reference=pool, estimator=FrozenEstimator(classifier))
    estimator.fit(X, task.y < 2)
    expected = classifier.predict(X_new["own"])
    assert np.mean(expected != (classifier.decision_function(X_new["own"]) > 0)) > 0.1
    actual = getattr(estimator, "predict_class", estimator.predict)(X_new)
    np.testing.assert_array_equal(actual, expected)
    correct, scores = expected == (task.y_new < 2), estimator.score_samples(X_new)
    assert roc_auc_score(correct, scores) > 0.9
    assert scores.mean() == pytest.approx(correct.mean(), abs=0.04)
