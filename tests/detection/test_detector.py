import pickle
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from rashomon_rep import Views, config_context
from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.detection import FailureDetector
from rashomon_rep.metrics import expected_calibration_error, failure_scorer, max_softmax
from rashomon_rep.neighbors.pool import Pool
from tests.synthetic import make_views

EMBEDDINGS = ["own", "b", "c"]


@pytest.fixture(scope="module")
def detector(task):
    return FailureDetector(task.pool).fit(task.X, task.y)


def is_correct(X, y):
    return X["logits"].argmax(axis=1) == y


def compute_softmax_auroc(X, y):
    return roc_auc_score(is_correct(X, y), max_softmax(X["logits"]))


def test_scores_are_calibrated_and_rank_better_than_the_scaler(detector, task):
    correct, scores = is_correct(task.X_new, task.y_new), detector.score_samples(task.X_new)
    scaler = AgreementTemperatureScaler(reference=task.pool).fit(task.X, task.y)
    auroc = roc_auc_score(correct, scores)
    assert 2 * (1 - auroc) < 1 - roc_auc_score(correct, scaler.score_samples(task.X_new))
    assert detector.score(task.X_new, task.y_new) == pytest.approx(auroc)
    assert expected_calibration_error(correct, scores) < 0.04
    np.testing.assert_array_equal(detector.predict(task.X_new), scores < 0.5)
    np.testing.assert_array_equal(detector.predict_class(task.X_new) == task.y_new, correct)


def test_a_row_does_not_depend_on_its_batch(detector, task):
    scores = detector.score_samples(task.X_new)
    for rows in ([5], slice(None, 300, 7), slice(0)):
        np.testing.assert_allclose(detector.score_samples(task.X_new[rows]), scores[rows], 1e-12)
    with config_context(working_memory=1):
        np.testing.assert_allclose(detector.score_samples(task.X_new), scores, 1e-12)


def test_explanations_sum_to_the_log_odds_and_identify_the_conflicting_view(detector, task):
    table = pd.DataFrame(detector.explain(task.X_new))
    assert table.columns.tolist() == [*detector.signal_names_, "rivals", "baseline"]
    np.testing.assert_allclose(expit(table.sum(axis=1)), detector.score_samples(task.X_new))
    first = np.argmax(detector.score_samples(task.X_new))
    other_class_row = np.argmax(task.y_new != task.y_new[first])
    swapped = task.X_new[[first]].assign(b=task.X_new[[other_class_row]]["b"])
    assert pd.DataFrame(detector.explain(swapped)).iloc[0].idxmin().startswith("b:")


def test_every_source_of_pool_classes_and_logits_agrees(detector, task):
    expected = detector.score_samples(task.X)
    embedding_pool, embeddings = task.pool.select(EMBEDDINGS), task.X.select(["c", "b", "own"])
    frozen = FrozenEstimator(task.classifier)
    for pool, X, estimator in [
        (embedding_pool, embeddings, frozen),
        (task.pool, embeddings, frozen),
        (embedding_pool.assign(proba=softmax(task.pool["logits"], axis=1)), task.X, None),
        (task.pool, task.X.assign(logits=task.X["logits"] + 1000), None),
    ]:
        variant = FailureDetector(pool, estimator=estimator).fit(X, task.y)
        np.testing.assert_allclose(variant.score_samples(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (pd.DataFrame, pd.Series),
        (pl.DataFrame, pl.Series),
        (torch.tensor, torch.tensor),
        (np.ndarray.tolist, np.ndarray.tolist),
        [lambda a: datasets.Dataset.from_dict({"column": a.tolist()})["column"]] * 2,
    ],
)
def test_input_types_give_equal_scores(table, column, task):
    def compute_scores(table, column):
        pool, X = (
            {name: table(array) for name, array in rows[:150].items()}
            for rows in (task.pool, task.X)
        )
        labels, y = column(task.pool_labels[:150]), column(task.y[:150])
        return [
            FailureDetector(pool, reference_labels=reference_labels).fit(X, y).score_samples(X)
            for reference_labels in (None, labels)
        ]

    np.testing.assert_allclose(
        compute_scores(table, column), compute_scores(np.asarray, np.asarray), atol=1e-6
    )


@pytest.mark.parametrize("source", ["logits", "estimator"])
def test_a_mapped_float16_reference_is_read_in_blocks(source, tmp_path, rng, monkeypatch):
    monkeypatch.setattr("rashomon_rep._evidence.pool_classes._BLOCK_ELEMENTS", 2**16)
    pool_size, width, n_classes = 30_000, 160, 128
    y = rng.integers(n_classes, size=pool_size + 100)
    centers = rng.standard_normal((n_classes, width), np.float32)
    own = (centers[y] + 5 * rng.standard_normal((len(y), width), np.float32)).astype(np.float16)
    classifier = RidgeClassifier().fit(own[:2000], y[:2000])
    arrays, options = {"own": own}, {"estimator": classifier}
    if source == "logits":
        logits = classifier.decision_function(own.astype(np.float32))
        arrays, options = {"own": own, "logits": logits.astype(np.float16)}, {}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    mapped = Views({name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays})

    def compute_scores(X, first=0):
        detector = FailureDetector(X[first:pool_size], **options).fit(X[pool_size:], y[pool_size:])
        table = detector.diagnose_predictions(X[pool_size - 20 :])
        return [table[name] for name in ("correct_proba", "ood_proba", "suggested_proba")]

    def build_untraced_pool(*arguments):
        """An index's sample of the pool has a fixed size, so exclude it from the peak."""
        peaks.append(tracemalloc.get_traced_memory()[1])
        pool = Pool(*arguments)
        tracemalloc.reset_peak()
        return pool

    expected, peaks = compute_scores(Views(arrays)), []
    monkeypatch.setattr("rashomon_rep._evidence.evidence.Pool", build_untraced_pool)
    with config_context(working_memory=8):
        compute_scores(mapped, pool_size - 8000)  # Compiling allocates too.
        tracemalloc.start()
        try:
            actual = compute_scores(mapped)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert max(peaks) < arrays["own"].nbytes


def test_reference_labels_are_used_instead_of_predictions(task):
    classes = np.array(list("dbeac"))
    plain = FailureDetector(task.pool.select(EMBEDDINGS), reference_labels=task.pool_labels)
    named = FailureDetector(
        task.pool.assign(logits=-task.pool["logits"]),
        reference_labels=pd.Series(classes[task.pool_labels]),
        classes=classes,
    ).fit(task.X, classes[task.y])
    expected = plain.fit(task.X, task.y).score_samples(task.X_new)
    np.testing.assert_array_equal(named.score_samples(task.X_new), expected)
    assert failure_scorer()(named, task.X_new, classes[task.y_new]) > 0.97


@pytest.mark.filterwarnings("ignore:.*no better than chance")
@pytest.mark.parametrize("row_count", [200, 400])
def test_views_of_noise_get_no_weight(row_count, task, rng):
    pool, X, X_new = (
        rows.assign(b=rng.normal(size=(len(rows), 8)), c=rng.normal(size=(len(rows), 8)))
        for rows in (task.pool, task.X, task.X_new)
    )
    for rows in [np.arange(row_count), *(rng.permutation(len(X))[:row_count] for _ in range(5))]:
        detector = FailureDetector(pool).fit(X[rows], task.y[rows])
        weights = pd.Series(detector.weights_, detector.signal_names_).filter(regex="^[bc]:")
        assert weights.tolist() == [0] * 8
        assert detector.score(X_new, task.y_new) > compute_softmax_auroc(X_new, task.y_new) - 0.003


@pytest.mark.parametrize("max_centers", [2000, 300])
def test_corrections_detect_a_confusion_that_the_pool_repeats(max_centers, task, monkeypatch):
    monkeypatch.setattr("rashomon_rep._evidence.evidence._MAX_CORRECTION_CENTERS", max_centers)
    y, y_new = (np.where(y == 3, 4, y) for y in (task.y, task.y_new))
    detector = FailureDetector(task.pool).fit(task.X, y)
    confused = task.X_new["logits"].argmax(axis=1) == 3
    assert detector.predict(task.X_new)[confused].mean() > 0.95
    assert detector.score(task.X_new, y_new) > 0.95


def test_an_optimal_classifier_keeps_its_auroc(task, rng):
    y, y_new = (
        (X["logits"] + rng.gumbel(size=(len(X), 5))).argmax(axis=1) for X in (task.X, task.X_new)
    )
    for rows in [np.arange(200), *(rng.permutation(len(y))[:200] for _ in range(8))]:
        detector = FailureDetector(task.pool).fit(task.X[rows], y[rows])
        assert detector.score(task.X_new, y_new) > compute_softmax_auroc(task.X_new, y_new) - 0.003


def test_a_thousand_classes_some_absent_from_the_pool(rng):
    y = rng.choice(1000, 3200, p=softmax(-0.7 * np.log(np.arange(5, 1005))))
    centers = rng.normal(size=(1000, 32))
    own, other = (centers[y] + rng.normal(0, noise, (len(y), 32)) for noise in (1.1, 0.8))
    X = Views(own=own, other=other, logits=own @ centers.T - (centers**2).sum(axis=1) / 2)
    detector = FailureDetector(X[:2000]).fit(X[2000:2400], y[2000:2400])
    assert detector.score(X[2400:], y[2400:]) > compute_softmax_auroc(X[2400:], y[2400:]) + 0.01


def test_binary_margins_and_one_view(task):
    pool, X, X_new = (
        Views(b=rows["b"], logits=rows["logits"][:, 0] - rows["logits"][:, 1:].max(axis=1))
        for rows in (task.pool, task.X, task.X_new)
    )
    assert FailureDetector(pool).fit(X, task.y == 0).score(X_new, task.y_new == 0) > 0.95


@pytest.mark.filterwarnings("ignore:.*no better than chance")
@pytest.mark.filterwarnings("ignore:The calibration set has too few errors")
@pytest.mark.parametrize("seed", range(20))
def test_small_pools_duplicates_and_masks_give_probabilities(seed):
    rng = np.random.default_rng(seed)
    pool_size, n_classes = rng.choice([2, 3, 10, 70]), rng.choice([2, 3, 20])
    views, y = make_views(pool_size + 30, n_classes=n_classes, seed=seed)
    logits = 10.0 ** rng.integers(-2, 4) * (
        np.eye(n_classes)[y] + rng.normal(size=(len(y), n_classes))
    )
    logits[:, 1:][rng.random((len(y), n_classes - 1)) < 0.3] = -np.inf
    X = views.assign(logits=logits, c=np.ones((len(y), 2)) if seed % 2 else views["c"])
    pool = X[rng.integers(pool_size // 2, size=pool_size)]
    scores = FailureDetector(pool).fit(X[pool_size:], y[pool_size:]).score_samples(X)
    assert np.all((scores >= 0) & (scores <= 1))


def test_a_self_match_is_excluded_from_the_neighbors(task):
    labels = task.pool_labels.copy()
    predicted = task.pool["logits"].argmax(axis=1)
    row = np.argmax(predicted != labels)
    labels[row] = predicted[row]
    detector = FailureDetector(task.pool, reference_labels=labels).fit(task.X, task.y)
    matched = detector.explain(task.pool[[row]])
    variant = detector.explain(task.pool[[row]].assign(own=-task.pool[[row]]["own"]))
    assert matched["b:vote"] + matched["c:vote"] < variant["b:vote"] + variant["c:vote"]


def test_the_label_of_a_matching_pool_row_decides_its_score(task):
    rows = np.arange(40)
    labels, predicted = task.pool_labels.copy(), task.pool[rows]["logits"].argmax(axis=1)
    is_contradicted = rows % 2 == 1
    labels[rows] = (predicted + is_contradicted) % 5
    detector = FailureDetector(task.pool, reference_labels=labels).fit(task.X, task.y)
    terms = detector.explain(task.pool[rows])
    np.testing.assert_allclose(terms["reference_label"], np.where(is_contradicted, -7, 7))
    np.testing.assert_allclose(expit(sum(terms.values())), detector.score_samples(task.pool[rows]))
    assert np.mean(detector.predict(task.pool[rows]) == is_contradicted) >= 0.9
    assert not detector.explain(task.X_new)["reference_label"].any()


def test_a_zero_row_is_flagged_and_changes_no_other_row(detector, task):
    X = task.X_new[:50]
    b = X["b"].copy()
    b[:5] = 0
    scores = detector.score_samples(X.assign(b=b))
    np.testing.assert_allclose(scores[5:], detector.score_samples(X)[5:], 1e-12)
    assert np.all(scores[:5] < 1 / 5)
    terms = detector.explain(X.assign(b=b))
    assert np.ptp(terms["b:vote"][:5]) == np.ptp(terms["b:prototype"][:5]) == 0
    assert np.all(terms["b:nearest"][:5] < 0)


def test_zero_calibration_rows_do_not_set_weights(task):
    b = task.X["b"].copy()
    b[:20] = 0
    detector = FailureDetector(task.pool).fit(task.X.assign(b=b), task.y)
    expected = FailureDetector(task.pool).fit(task.X[20:], task.y[20:])
    difference = detector.score_samples(task.X_new) - expected.score_samples(task.X_new)
    assert np.abs(difference).max() < 0.02
    with pytest.raises(ValueError, match="all zeros"):
        FailureDetector(task.pool).fit(task.X.assign(b=0 * b), task.y)


def test_10_000_classes_allocate_few_copies_of_the_logits(rng):
    views, y = make_views(700, {"a": 8, "b": 8})[0], rng.integers(10_000, size=700)
    logits = rng.standard_normal((400, 10_000), np.float32)
    logits[np.arange(400), y[300:]] += 4
    detector, X = FailureDetector(views[:300], reference_labels=y[:300]), views[300:]
    with config_context(working_memory=16):
        detector.fit(X.assign(logits=logits)[:50], y[300:350])  # Compiling allocates too.
        tracemalloc.start()
        try:
            detector.fit(X.assign(logits=logits), y[300:])
            detector.diagnose_predictions(X.assign(logits=logits))
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes < 6 * logits.nbytes


def test_max_risk_holds_out_half_of_the_rows(task):
    detector = FailureDetector(task.pool, max_risk=0.08, random_state=3).fit(task.X, task.y)
    accepted = ~detector.predict(task.X_new)
    assert accepted.mean() > 0.6
    assert np.mean(~is_correct(task.X_new, task.y_new)[accepted]) <= 0.08
    is_held_out = np.random.RandomState(3).permutation(len(task.y)) >= len(task.y) / 2
    with pytest.warns(UserWarning, match="every sample will be flagged"):
        mislabeled = clone(detector).fit(task.X, (task.y + is_held_out) % 5)
    np.testing.assert_array_equal(mislabeled.score_samples(task.X), detector.score_samples(task.X))


def test_too_few_rows_for_max_risk_flags_everything(task):
    with pytest.warns(UserWarning, match="too small.*require 230"):
        detector = FailureDetector(task.pool, max_risk=0.01).fit(task.X, task.y)
    assert detector.predict(task.X_new).all()


def test_invalid_input_raises_and_leaves_the_detector_unfitted(task):
    def assert_fit_raises(message, reference=task.pool, X=task.X, y=task.y, **options):
        detector = FailureDetector(reference, **options)
        with pytest.raises(ValueError, match=message):
            detector.fit(X, y)
        with pytest.raises(NotFittedError):
            detector.predict(X)

    assert_fit_raises("Pass reference_labels", task.pool.select(EMBEDDINGS))
    assert_fit_raises("no errors", y=task.X["logits"].argmax(axis=1))
    assert_fit_raises("only errors", X=task.X[:20], y=task.X[:20]["logits"].argmin(axis=1))
    assert_fit_raises("held-out set", X=task.pool, y=task.pool_labels)
    assert_fit_raises("no embedding named 'c'", X=task.X.select(["own", "b", "logits"]))
    assert_fit_raises("n=2 rows", task.pool[:0])
    assert_fit_raises(
        "reference has 4 classes", task.pool.assign(logits=task.pool["logits"][:, :4])
    )
    assert_fit_raises(
        r"reference\['logits'\] holds prob", task.pool.assign(logits=np.full((600, 5), 0.2))
    )
    assert_fit_raises("reference_labels has 3 rows", reference_labels=[0, 1, 2])
    assert_fit_raises(
        r"reference_labels holds labels .* \[5\]", reference_labels=task.pool_labels + 1
    )
    assert_fit_raises("max_risk must be", max_risk=5)
    assert_fit_raises("confidence must be", confidence=1)
    assert_fit_raises("anchor must be", anchor="dino")


def test_pipeline_pickle_freeze_and_grid_search(detector, task):
    assert not is_classifier(detector)
    pipeline = make_pipeline(FunctionTransformer(Views), clone(detector)).fit(task.X, task.y)
    for variant in (
        pipeline,
        pickle.loads(pickle.dumps(detector)),
        clone(FrozenEstimator(detector)),
    ):
        np.testing.assert_array_equal(variant.score_samples(task.X), detector.score_samples(task.X))
        assert failure_scorer()(variant, task.X, task.y) == detector.score(task.X, task.y)
    grid = {"reference_labels": [np.sort(task.pool_labels), None]}
    search = GridSearchCV(detector, grid, cv=2, error_score="raise").fit(task.X, task.y)
    assert search.best_index_ == 1
    assert search.best_score_ == cross_val_score(detector, task.X, task.y, cv=2).mean()
