"""NeighborhoodCalibrator, through its public methods."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

from rashomon_rep import NeighborhoodCalibrator, Views, config_context, load, save
from rashomon_rep.metrics import TemperatureScaling, expected_calibration_error
from tests.synthetic import make_views

EMBEDDINGS = ["own", "b", "c"]
NAMES = np.array(["pin", "card", "refund", "fee", "loan"])


@pytest.fixture(scope="module")
def calibrator(task):
    return NeighborhoodCalibrator(task.pool).fit(task.X, task.y)


def compute_loss(proba, y):
    return log_loss(y, proba, labels=range(proba.shape[1]))


def compute_loss_ratio(pool, X, y, X_new, y_new, **options):
    """Return the calibrator's log-loss over that of temperature scaling."""
    proba = NeighborhoodCalibrator(pool, **options).fit(X, y).predict_proba(X_new)
    baseline = TemperatureScaling().fit(X["logits"], y).predict_proba(X_new["logits"])
    return compute_loss(proba, y_new) / compute_loss(baseline, y_new)


def predict_with_stack(pool_labels, task, output, new_output):
    """Return the probabilities of a regression on the classifier's output and a probe on ``b``."""
    probe = LogisticRegression(max_iter=500).fit(task.pool["b"], pool_labels)
    features, new_features = (
        np.hstack([values, probe.decision_function(X["b"])])
        for values, X in ((output, task.X), (new_output, task.X_new))
    )
    return LogisticRegression(max_iter=500).fit(features, task.y).predict_proba(new_features)


def test_it_corrects_the_classifier_and_is_calibrated(calibrator, task):
    proba = calibrator.predict_proba(task.X_new)
    correct = proba.argmax(axis=1) == task.y_new
    logits = task.X_new["logits"]
    assert np.mean(~correct) < 0.5 * np.mean(logits.argmax(axis=1) != task.y_new)
    assert compute_loss(proba, task.y_new) < 0.5 * compute_loss(softmax(logits, axis=1), task.y_new)
    assert expected_calibration_error(correct, proba.max(axis=1)) < 0.03


@pytest.mark.parametrize("class_count", [2, 40])
def test_probabilities_approach_the_bayes_posterior(class_count, rng):
    y = rng.integers(class_count, size=4000)
    centers = rng.normal(size=(2, class_count, 12)) * (0.35 if class_count == 2 else 0.7)
    own, other = centers[:, y] + rng.normal(size=(2, len(y), 12))
    logits, other_logits = np.stack([own, other]) @ centers.mT - (centers**2).sum(2)[:, None] / 2
    X = Views(own=own, other=other, logits=logits)
    calibrator = NeighborhoodCalibrator(X[:2500], reference_labels=y[:2500])
    proba = calibrator.fit(X[2500:3300], y[2500:3300]).predict_proba(X[3300:])
    posterior = softmax(logits + other_logits, axis=1)[3300:]

    def compute_divergence(proba):
        return np.sum(posterior * np.log(posterior / proba), axis=1).mean()

    assert compute_divergence(proba) < 0.15 * compute_divergence(softmax(logits[3300:], axis=1))


def test_prediction_methods_agree_for_unsorted_text_classes(calibrator, task):
    named = NeighborhoodCalibrator(task.pool, classes=NAMES).fit(task.X, pd.Series(NAMES[task.y]))
    X, y = task.X_new[:200], NAMES[task.y_new[:200]]
    proba = named.predict_proba(X)
    assert named.classes_.tolist() == sorted(NAMES)
    np.testing.assert_array_equal(proba, calibrator.predict_proba(X)[:, NAMES.argsort()])
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    np.testing.assert_allclose(named.predict_log_proba(X), np.log(proba), atol=1e-12)
    np.testing.assert_allclose(named.score_samples(X), proba.max(axis=1))
    np.testing.assert_array_equal(named.predict(X), named.classes_[proba.argmax(axis=1)])
    weights = np.arange(200)
    expected = accuracy_score(y, named.predict(X), sample_weight=weights)
    assert named.score(X, y, weights) == pytest.approx(expected)
    assert named.predict_proba(X[:0]).shape == (0, 5)


def test_a_row_does_not_depend_on_its_batch(calibrator, task):
    expected = calibrator.predict_log_proba(task.X_new)
    for rows in (slice(7, 8), slice(None, None, -3)):
        actual = calibrator.predict_log_proba(task.X_new[rows])
        np.testing.assert_allclose(actual, expected[rows], rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_noise_views_and_200_rows_do_no_harm(task, rng):
    pool, X, X_new = (
        rows.assign(b=rng.normal(size=(len(rows), 8)), c=rng.normal(size=(len(rows), 8)))
        for rows in (task.pool, task.X, task.X_new)
    )
    for rows in [np.arange(400), *(rng.permutation(400)[:200] for _ in range(5))]:
        assert compute_loss_ratio(pool, X[rows], task.y[rows], X_new, task.y_new) < 1.03


def test_an_optimal_classifier_keeps_its_log_loss(task, rng):
    y, y_new = (
        (X["logits"] + rng.gumbel(size=(len(X), 5))).argmax(axis=1) for X in (task.X, task.X_new)
    )
    for rows in (rng.permutation(400)[:200] for _ in range(5)):
        assert compute_loss_ratio(task.pool, task.X[rows], y[rows], task.X_new, y_new) < 1.03


def test_one_foundation_view_and_no_classifier_embedding_suffice(task):
    pool, X, X_new = (rows.select(["b", "logits"]) for rows in (task.pool, task.X, task.X_new))
    proba = NeighborhoodCalibrator(pool).fit(X, task.y).predict_proba(X_new)
    baseline = predict_with_stack(pool["logits"].argmax(axis=1), task, X["logits"], X_new["logits"])
    assert compute_loss(proba, task.y_new) < compute_loss(baseline, task.y_new)


def test_a_class_that_the_pool_lacks_is_still_predicted(task):
    is_kept = task.pool_labels != 3
    calibrator = NeighborhoodCalibrator(
        task.pool[is_kept], reference_labels=task.pool_labels[is_kept]
    ).fit(task.X, task.y)
    X = task.X_new[task.y_new == 3]
    assert np.mean(calibrator.predict(X) == 3) >= np.mean(X["logits"].argmax(axis=1) == 3)


def test_pool_labels_correct_a_classifier_that_always_predicts_one_class(task):
    X, X_new = (
        rows.assign(logits=np.tile([2.0, 0.0], (len(rows), 1))) for rows in (task.X, task.X_new)
    )
    pool, pool_labels = task.pool.select(EMBEDDINGS), task.pool_labels == 0
    calibrator = NeighborhoodCalibrator(pool, reference_labels=pool_labels, classes=[False, True])
    assert calibrator.fit(X, task.y == 0).score(X_new, task.y_new == 0) > 0.95


def test_the_prior_of_a_classifier_with_balanced_class_weights_is_restored(rng):
    y = (rng.random(3000) < 0.1).astype(int)
    margins = 1.5 * (1.5 * y + rng.normal(size=len(y))) - 1.5**2 / 2
    X = Views(noise=rng.normal(size=(len(y), 8)), logits=margins)
    calibrator = NeighborhoodCalibrator(X[:500], reference_labels=y[:500])
    proba = calibrator.fit(X[500:2000], y[500:2000]).predict_proba(X[2000:])
    assert np.abs(proba[:, 1] - expit(margins[2000:] - np.log(9))).mean() < 0.02


def test_a_confusion_that_the_pool_repeats_is_corrected(task):
    y, y_new = (np.where(y == 3, 4, y) for y in (task.y, task.y_new))
    assert NeighborhoodCalibrator(task.pool).fit(task.X, y).score(task.X_new, y_new) > 0.95


def test_a_classifier_that_returns_only_labels_is_calibrated(task):
    pool, X, X_new = (
        rows.select(EMBEDDINGS).assign(proba=np.eye(5)[rows["logits"].argmax(axis=1)])
        for rows in (task.pool, task.X, task.X_new)
    )
    proba = NeighborhoodCalibrator(pool).fit(X, task.y).predict_proba(X_new)
    correct = proba.argmax(axis=1) == task.y_new
    assert proba.min() > 0
    baseline = predict_with_stack(pool["proba"].argmax(axis=1), task, X["proba"], X_new["proba"])
    assert compute_loss(proba, task.y_new) < compute_loss(baseline, task.y_new)
    assert expected_calibration_error(correct, proba.max(axis=1)) < 0.03


def test_an_estimator_gives_the_result_of_its_logits(calibrator, task):
    pool, X, X_new = (rows.select(EMBEDDINGS) for rows in (task.pool, task.X, task.X_new[:50]))
    fitted = NeighborhoodCalibrator(pool, estimator=FrozenEstimator(task.classifier)).fit(X, task.y)
    expected = calibrator.predict_proba(task.X_new[:50])
    np.testing.assert_allclose(fitted.predict_proba(X_new), expected, atol=1e-6)


def test_the_label_of_a_matching_pool_row_is_evidence(task):
    labels = task.pool_labels.copy()
    labels[:10] = (labels[:10] + 1) % 5
    calibrator = NeighborhoodCalibrator(task.pool, reference_labels=labels).fit(task.X, task.y)
    matching = calibrator.predict_log_proba(task.pool[:10])[np.arange(10), labels[:10]]
    calibrator.class_model_.set_params(trusts_pool_labels=False)
    excluded = calibrator.predict_log_proba(task.pool[:10])[np.arange(10), labels[:10]]
    assert (matching > np.minimum(excluded + 6, -1)).all()


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_only_masked_classes_have_probability_zero(mask, calibrator, task, rng):
    logits = 1e4 * task.X_new["logits"][:100]
    is_masked = rng.random(logits.shape) < 0.4
    is_masked[:, 2] = False
    proba = calibrator.predict_proba(
        task.X_new[:100].assign(logits=np.where(is_masked, mask, logits))
    )
    np.testing.assert_array_equal(proba == 0, is_masked)
    np.testing.assert_allclose(proba.sum(axis=1), 1)


def test_a_zero_row_is_classified_by_the_other_views(calibrator, task):
    X = task.X_new[:200]
    b = X["b"].copy()
    b[:100] = 0
    proba = calibrator.predict_proba(X.assign(b=b))
    np.testing.assert_allclose(proba[100:], calibrator.predict_proba(X[100:]), atol=1e-9)
    baseline = compute_loss(softmax(X["logits"][:100], axis=1), task.y_new[:100])
    assert compute_loss(proba[:100], task.y_new[:100]) < baseline


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(12))
def test_small_degenerate_inputs_give_probabilities(seed):
    rng = np.random.default_rng(seed)
    pool_size, row_count = rng.choice([2, 3, 20, 70]), rng.choice([1, 2, 15, 60])
    class_count = rng.choice([2, 3, 50])
    y = rng.integers(class_count, size=pool_size + row_count)
    logits = np.round(2 * np.eye(class_count)[y] + rng.normal(size=(len(y), class_count)))
    logits[:, 1:][rng.random((len(y), class_count - 1)) < 0.2] = -np.inf
    own = np.eye(class_count, 50)[y] + rng.normal(0, 0.3, (len(y), 50))
    X = Views(own=own, narrow=rng.choice([-1.0, 1.0], (len(y), 1 + seed % 2)), logits=logits + 5)
    proba = NeighborhoodCalibrator(X[:pool_size]).fit(X[pool_size:], y[pool_size:]).predict_proba(X)
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    np.testing.assert_array_equal(proba > 0, logits > -np.inf)


def test_without_errors_it_warns_and_keeps_the_classifier(task):
    with pytest.warns(UserWarning, match="too few errors: 0 in 400"):
        calibrator = NeighborhoodCalibrator(task.pool).fit(task.X, task.X["logits"].argmax(axis=1))
    X = task.X_new[:50]
    np.testing.assert_allclose(calibrator.predict_proba(X), softmax(X["logits"], axis=1))


def test_memory_maps_give_the_result_of_arrays(tmp_path, rng):
    X, y = make_views(2400, {"a": 48, "b": 64}, noise=1.5)
    X = X.assign(logits=1.5 * np.eye(4)[y] + rng.normal(size=(len(y), 4)))
    for name, array in X.items():
        np.save(tmp_path / f"{name}.npy", array)
    mapped = Views({name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in X.names})

    def compute_proba(X):
        calibrator = NeighborhoodCalibrator(X[:2000]).fit(X[2000:2300], y[2000:2300])
        return calibrator.predict_proba(X[2300:])

    with config_context(working_memory=2):
        actual = compute_proba(mapped)
    np.testing.assert_allclose(actual, compute_proba(X), atol=1e-5)


@pytest.mark.usefixtures("calibrator")  # Compiling allocates too.
def test_10_000_classes_take_a_few_copies_of_the_logits(rng):
    y = rng.integers(10_000, size=4400)
    centers = rng.standard_normal((10_000, 32), np.float32)
    own, other = centers[y] + 0.9 * rng.standard_normal((2, len(y), 32), np.float32)
    pool = Views(own=own[:4000], other=other[:4000])
    X = Views(own=own[4000:], other=other[4000:], logits=own[4000:] @ centers.T)
    fitted = NeighborhoodCalibrator(pool, reference_labels=y[:4000])
    tracemalloc.start()
    try:
        with config_context(working_memory=32):
            accuracy = fitted.fit(X[:300], y[4000:4300]).score(X[300:], y[4300:])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * X["logits"][:300].nbytes
    assert accuracy >= np.mean(X["logits"][300:].argmax(axis=1) == y[4300:]) - 0.02


def test_mapie_takes_views_and_its_sets_cover(calibrator, task):
    conformal = SplitConformalClassifier(calibrator, confidence_level=0.98)
    conformal.conformalize(task.X_new[:500], task.y_new[:500])
    labels, sets = conformal.predict_set(task.X_new[500:])
    np.testing.assert_array_equal(labels, calibrator.predict(task.X_new[500:]))
    assert sets[np.arange(500), task.y_new[500:], 0].mean() > 0.96
    softmax_proba = softmax(task.X_new["logits"], axis=1)
    threshold = np.quantile(softmax_proba[np.arange(500), task.y_new[:500]], 0.02)
    assert sets.sum() < np.sum(softmax_proba[500:] >= threshold)


def test_saving_pickling_and_refitting_reproduce_the_result(calibrator, task, tmp_path):
    save(calibrator, tmp_path / "model")
    X = task.X_new[:50]
    for other in (
        load(tmp_path / "model"),
        pickle.loads(pickle.dumps(calibrator)),
        clone(calibrator).fit(task.X, task.y),
    ):
        np.testing.assert_array_equal(other.predict_proba(X), calibrator.predict_proba(X))


def test_cross_validation_splits_views(task):
    scores = cross_val_score(
        NeighborhoodCalibrator(task.pool), task.X, task.y, cv=2, scoring="neg_log_loss"
    )
    assert -scores.mean() < compute_loss(softmax(task.X["logits"], axis=1), task.y)


def test_a_failed_fit_leaves_the_calibrator_unfitted(calibrator, task):
    fitted = pickle.loads(pickle.dumps(calibrator))
    with pytest.raises(ValueError, match="classes"):
        fitted.fit(task.X, task.y + 1)
    with pytest.raises(NotFittedError):
        fitted.predict(task.X_new)


def test_one_view_and_a_weak_binary_classifier_give_calibrated_probabilities():
    images, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    pixels, y = images[order] - images.mean(axis=0), digits[order] > 4
    classifier = GaussianNB(var_smoothing=0.1).fit(pixels[:300], y[:300])
    X = Views(pixels=pixels, proba=classifier.predict_proba(pixels))
    calibrator = NeighborhoodCalibrator(X[:300]).fit(X[300:900], y[300:900])
    accuracy = calibrator.score(X[900:], y[900:])
    assert calibrator.score_samples(X[900:]).mean() == pytest.approx(accuracy, abs=0.02)
