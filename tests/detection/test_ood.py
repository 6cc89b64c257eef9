"""ood_prior, ood_label and rejection_rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score

from rashomon_rep import FailureDetector, Views, load, metrics, save
from rashomon_rep._evidence.ood_features import OOD_FEATURES, compute_ood_features
from rashomon_rep.detection.risk_control import compute_rate_threshold
from tests.detection.open_set_task import (
    CLASS_COUNT,
    OOD_CLASS_COUNT,
    concatenate_views,
    draw_rows,
    make_open_set_task,
)
from tests.persistence.samples import SAMPLE_DIRECTORY, read_inputs

TASK = make_open_set_task()

# A batch of only OOD rows resembles the output of another encoder.
pytestmark = pytest.mark.filterwarnings("ignore:View .* of X is unrelated")


@pytest.fixture(scope="module")
def detector():
    return FailureDetector(TASK.pool).fit(TASK.X, TASK.y)


def compute_auroc(ood_scores, known_scores):
    is_ood = np.arange(len(ood_scores) + len(known_scores)) < len(ood_scores)
    return roc_auc_score(is_ood, np.append(ood_scores, known_scores))


def compute_ood_auroc(detector, ood=TASK.ood, known=TASK.X_new):
    return compute_auroc(*(detector.diagnose_predictions(X)["ood_proba"] for X in (ood, known)))


def compute_distance_auroc(view):
    baseline = metrics.NearestNeighborScore().fit(TASK.pool[view])
    return compute_auroc(*(-baseline.score_samples(X[view]) for X in (TASK.ood, TASK.X_new)))


def test_scores_are_independent_of_the_order_of_the_views(detector):
    reordered = FailureDetector(TASK.pool.select(TASK.pool.names[::-1])).fit(TASK.X, TASK.y)
    np.testing.assert_allclose(
        reordered.score_samples(TASK.ood), detector.score_samples(TASK.ood), atol=1e-4
    )


def test_ood_proba_ranks_better_than_the_distance_in_any_view(detector):
    best_distance_auroc = max(map(compute_distance_auroc, TASK.pool.embedding_names))
    assert 1 - compute_ood_auroc(detector) < 0.7 * (1 - best_distance_auroc)


def test_default_flags_more_ood_rows_and_few_others(detector):
    conditional = clone(detector).set_params(ood_prior=0).fit(TASK.X, TASK.y)
    assert np.mean(~detector.predict(TASK.ood)) < 0.7 * np.mean(~conditional.predict(TASK.ood))
    assert np.mean(detector.diagnose_predictions(TASK.X_new)["ood_proba"] > 0.5) < 0.02
    assert (
        detector.score(TASK.X_new, TASK.y_new) > conditional.score(TASK.X_new, TASK.y_new) - 0.007
    )


def test_score_is_the_product_and_the_prior_shifts_the_log_odds(detector):
    X = concatenate_views(TASK.X_new[:100], TASK.ood[:100])
    conditional, frequent = (
        clone(detector).set_params(ood_prior=prior).fit(TASK.X, TASK.y) for prior in (0, 0.3)
    )
    assert "ood" not in conditional.explain(X)
    assert not conditional.diagnose_predictions(X)["ood_proba"].any()
    log_ratios = []
    for model in (detector, frequent):
        ood_proba, scores = model.diagnose_predictions(X)["ood_proba"], model.score_samples(X)
        np.testing.assert_allclose(scores, (1 - ood_proba) * conditional.score_samples(X), 1e-6)
        np.testing.assert_allclose(expit(sum(model.explain(X).values())), scores)
        log_ratios.append(logit(ood_proba) - logit(model.ood_prior))
    np.testing.assert_allclose(*log_ratios, atol=1e-6)


def test_ood_proba_does_not_round_to_0_or_1(rng):
    y = rng.integers(3, size=400)
    rows = np.eye(24)[y] + rng.normal(0, 0.04, (400, 24))
    X = Views(a=rows, logits=2 * np.eye(3)[y] + rng.normal(size=(400, 3)))
    detector = FailureDetector(X[:200], reference_labels=y[:200]).fit(X[200:], y[200:])
    angles = np.linspace(0.7, 1.5, 30)[:, None]
    moved = np.cos(angles) * np.eye(24)[0] + np.sin(angles) * np.eye(24)[5]
    far = Views(a=moved, logits=np.tile([5.0, 0, 0], (30, 1)))
    ood_proba = detector.diagnose_predictions(far)["ood_proba"]
    assert 0.99 < ood_proba[0] < ood_proba[-1] < 1
    assert len(set(ood_proba)) == len(far)
    assert detector.diagnose_predictions(X)["ood_proba"].min() > 0


def test_ood_rows_are_flagged_at_any_threshold():
    detector = FailureDetector(TASK.pool, max_risk=0.5).fit(TASK.X, TASK.y)
    table = detector.diagnose_predictions(TASK.ood)
    assert detector.threshold_ == 0
    assert table["is_flagged"].any()
    np.testing.assert_array_equal(detector.predict(TASK.ood), table["ood_proba"] > 0.5)


@pytest.mark.parametrize("names", [["b"], ["b", "c"], ["own", "b"]], ids="+".join)
@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_one_view_no_classifier_embedding_and_sparse_views(names, convert):
    pool, X, known, ood = (
        Views({name: convert(rows[name]) for name in names}, logits=rows["logits"])
        for rows in (TASK.pool, TASK.X, TASK.X_new[:500], TASK.ood)
    )
    detector = FailureDetector(pool).fit(X, TASK.y)
    assert compute_ood_auroc(detector, ood, known) > compute_distance_auroc("b")


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_a_view_of_noise_does_not_lower_the_ood_auroc(detector, rng):
    pool, X, known, ood = (
        rows.assign(noise=rng.normal(size=(len(rows), 8)))
        for rows in (TASK.pool, TASK.X, TASK.X_new, TASK.ood)
    )
    noisy = FailureDetector(pool).fit(X, TASK.y)
    assert compute_ood_auroc(noisy, ood, known) > compute_ood_auroc(detector) - 0.003


def test_similarity_feature_equals_brute_force(detector):
    X = TASK.ood[:20]
    evidence = detector.evidence_
    ((_, block),) = detector._iterate_blocks(X)
    actual = compute_ood_features(evidence, {}, block)[:, :, 1, OOD_FEATURES.index("similarity")]
    pool_classes = TASK.pool["logits"].argmax(axis=1)
    cosines = 1 - cdist(X["b"], TASK.pool["b"], "cosine")
    cosines = np.maximum(cosines, np.sort(cosines, axis=1)[:, [-64]])
    by_class = [np.sort(cosines[:, pool_classes == c])[:, -3:].mean(axis=1) for c in range(6)]
    expected = np.take_along_axis(np.transpose(by_class), block.signals.candidates, axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_labeled_pool_row_is_less_likely_ood():
    pool = concatenate_views(TASK.pool, TASK.ood[:1])
    label = TASK.ood["logits"][0].argmax()
    detector = FailureDetector(pool, reference_labels=[*TASK.pool_labels, label])
    without_row = FailureDetector(TASK.pool, reference_labels=TASK.pool_labels)
    matched, unmatched = (
        logit(model.fit(TASK.X, TASK.y).diagnose_predictions(TASK.ood[:1])["ood_proba"][0])
        for model in (detector, without_row)
    )
    assert matched < unmatched - 5


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_labeled_ood_rows_improve_their_kind_and_do_not_harm_others(convert, rng, monkeypatch):
    monkeypatch.setattr("rashomon_rep._evidence.ood._MAX_CENTERS_PER_CLASS", 400)
    kind = draw_rows(CLASS_COUNT + rng.integers(3, size=360), rng)
    pool, X, known, same_kind, others = (
        rows.assign(c=convert(rows["c"])).select(["c", "logits"])
        for rows in (
            TASK.pool,
            concatenate_views(TASK.X, kind[:60]),
            TASK.X_new,
            kind[60:],
            TASK.ood,
        )
    )
    unlabeled = FailureDetector(pool).fit(X[:500], TASK.y)
    labeled = FailureDetector(pool, ood_label=-1).fit(X, np.append(TASK.y, [-1] * 60))
    before, after = (compute_ood_auroc(model, same_kind, known) for model in (unlabeled, labeled))
    assert 1 - after < 0.6 * (1 - before)
    assert (
        compute_ood_auroc(labeled, others, known)
        > compute_ood_auroc(unlabeled, others, known) - 0.01
    )


def test_ood_labels_in_any_container_agree_and_are_saved(tmp_path):
    X = concatenate_views(TASK.X[:150], TASK.ood[:10])
    names = np.array(list("abcdef"))

    def fit_detector(labels, ood_label, container, **options):
        y = container([*labels.tolist(), *[ood_label] * 10])
        return FailureDetector(TASK.pool, ood_label=ood_label, **options).fit(X, y)

    y = TASK.y[:150]
    detector = fit_detector(y, -1, np.array)
    save(detector, tmp_path / "detector")
    expected = detector.score_samples(TASK.ood[:20])
    for variant in (
        fit_detector(y, "other", list),
        fit_detector(y, 99.0, pd.DataFrame),
        fit_detector(names[y], "other", pd.Categorical, classes=names),
        fit_detector(names[y], -1, pd.Series, classes=names),
        load(tmp_path / "detector"),
    ):
        np.testing.assert_array_equal(variant.score_samples(TASK.ood[:20]), expected)
    labels = np.append(y, [-1] * 10)
    correct = X["logits"].argmax(axis=1) == labels
    assert detector.score(X, labels) == pytest.approx(
        roc_auc_score(correct, detector.score_samples(X))
    )


def test_max_risk_counts_accepted_ood_rows_as_errors(rng):
    def draw_mixture(row_count):
        clusters = rng.integers(CLASS_COUNT, size=row_count)
        is_ood = rng.random(row_count) < 0.3
        clusters[is_ood] = CLASS_COUNT + rng.integers(OOD_CLASS_COUNT, size=is_ood.sum())
        return draw_rows(clusters, rng), np.where(is_ood, -1, clusters)

    X_new, y_new = draw_mixture(3000)
    is_error = X_new["logits"].argmax(axis=1) != y_new
    X, y = draw_mixture(800)
    detector = FailureDetector(TASK.pool, max_risk=0.08, ood_label=-1)
    is_accepted = ~detector.fit(X, y).predict(X_new)
    assert is_accepted.mean() > 0.3
    assert is_error[is_accepted].mean() <= 0.08
    # Without OOD rows in fit, the guarantee does not cover them.
    assert is_error[~detector.fit(X[y >= 0], y[y >= 0]).predict(X_new)].mean() > 0.08


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_rejection_rate_is_the_flagged_fraction_of_new_rows(rate):
    detector = FailureDetector(TASK.pool, rejection_rate=rate).fit(TASK.X, TASK.y)
    standard_error = np.sqrt(rate * (1 - rate) * (1 / len(TASK.X) + 1 / len(TASK.X_new)))
    assert detector.predict(TASK.X_new).mean() == pytest.approx(rate, abs=3 * standard_error)


def test_rate_threshold_is_unbiased_and_counts_the_ood_rows(rng):
    # The fraction of uniform scores below a threshold is that threshold.
    thresholds = [compute_rate_threshold(rng.random(19), 0.2) for _ in range(2000)]
    assert np.mean(thresholds) == pytest.approx(0.2, abs=0.01)
    scores = np.array([-1, -1, -1, 0.2, 0.4, 0.5, 0.6, 0.8, 0.9])
    assert [compute_rate_threshold(scores, rate) for rate in (0.01, 0.3, 0.5, 0.99)] == [
        0,
        0,
        0.4,
        0.9,
    ]


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"ood_prior": 1}, [], "ood_prior must be"),
        ({"ood_prior": None}, [], "ood_prior must be"),
        ({"ood_prior": np.nan}, [], "ood_prior must be"),
        ({"rejection_rate": 10}, [], "rejection_rate must be"),
        ({"rejection_rate": 0.1, "max_risk": 0.1}, [], "one must be None"),
        ({"ood_label": 2}, [], "must not be one of the classifier's classes"),
        ({"ood_label": np.nan}, [], "ood_label must be None, a string or a number"),
        ({"ood_label": [-1]}, [], "ood_label must be None, a string or a number"),
        ({}, [-1], r"does not know: \[-1\]"),
        ({"ood_label": -1}, [-1, 7], r"does not know: \[7\]"),
        ({"ood_label": -1}, [-1, pd.NA], "Row 1 of y has no label"),
        ({"ood_label": -1}, [-1] * 500, "all 500 rows have ood_label=-1"),
    ],
)
def test_invalid_arguments_raise(options, labels, message):
    detector = FailureDetector(TASK.pool, **options)
    with pytest.raises(ValueError, match=message):
        detector.fit(TASK.X, [*labels, *TASK.y[len(labels) :].tolist()])
    with pytest.raises(NotFittedError):
        detector.diagnose_predictions(TASK.X)


def test_ood_labels_in_another_order_raise():
    X = TASK.X.assign(b=pd.DataFrame(TASK.X["b"]))
    y = pd.Series([-1, *TASK.y[1:]])
    with pytest.raises(ValueError, match="different orders"):
        FailureDetector(TASK.pool, ood_label=-1).fit(X, y[::-1])


@pytest.mark.parametrize("name", ["detector", "unlabelled_detector"])
@pytest.mark.parametrize("version", [1, 2])
def test_older_files_load_without_an_ood_term_and_can_diagnose(version, name):
    directory = SAMPLE_DIRECTORY / f"format_{version}"
    X, labels, _ = read_inputs(directory)
    detector = load(directory / f"{name}.rashomon")
    table = detector.diagnose_predictions(X)
    assert detector.ood_prior == 0
    assert not table["ood_proba"].any()
    with np.load(directory / "expected.npz") as expected:
        np.testing.assert_allclose(table["correct_proba"], expected[f"{name}.score_samples"], 1e-4)
        np.testing.assert_array_equal(table["is_flagged"], expected[f"{name}.predict"])
    assert np.mean(table["suggested_label"] == labels) > np.mean(table["predicted_label"] == labels)
