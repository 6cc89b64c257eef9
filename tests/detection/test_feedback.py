import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from rashomon_rep import FailureDetector, Views, config_context, load, save
from rashomon_rep.detection.feedback_inputs import concatenate_labels
from rashomon_rep.detection.selective_detector import SelectiveDetector
from rashomon_rep.neighbors import FaissBackend, TorchBackend
from tests.neighbors.backends import MinimalBackend

EMBEDDINGS = ("own", "b", "c")


@pytest.fixture(scope="module")
def fitted(task):
    return FailureDetector(task.pool, ood_label=-1).fit(task.X, task.y)


@pytest.fixture
def detector(fitted):
    return copy.copy(fitted)


@pytest.fixture(scope="module")
def accepted_rows(task, fitted):
    """Return 20 rows that score high, and labels that contradict the classifier and the pool."""
    X = task.X_new[fitted.score_samples(task.X_new).argsort()[-300::15]]
    return X, (fitted.predict_class(X) + 1) % 5


def perturb_rows(X, scale=0.1):
    rng = np.random.default_rng(0)
    noise = {name: scale * rng.normal(size=X.shape_of(name)) for name in EMBEDDINGS}
    return X.assign(**{name: X[name] + noise[name] for name in EMBEDDINGS})


def concatenate_views(*parts):
    return Views({name: np.concatenate([X[name] for X in parts]) for name in parts[0].names})


def check_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), atol=1e-9)


def test_correction_flags_the_input_and_near_duplicates(task, detector, accepted_rows):
    X, labels = accepted_rows
    others = task.X_new[:300]
    was_flagged = detector.predict(others)
    assert not detector.predict(perturb_rows(X)).any()
    assert detector.add_reference(X.select(EMBEDDINGS), labels) is detector
    for rows in (X, perturb_rows(X)):
        table = detector.diagnose_predictions(rows)
        assert table["is_flagged"].all()
        assert set(table["reason"]) == {"neighbor_conflict"}
        np.testing.assert_array_equal(table["suggested_label"], labels)
        np.testing.assert_array_equal(table["neighbor_id"], 600 + np.arange(20))
        np.testing.assert_array_equal(table["predicted_label"], X["logits"].argmax(axis=1))
    # Six of the corrected rows are expected among the others.
    assert np.mean(detector.predict(others) != was_flagged) < 0.06


def test_confirmation_accepts_a_flagged_input(task, detector):
    X = task.X_new[detector.predict(task.X_new)]
    assert not detector.add_reference(X, detector.predict_class(X)).predict(X).any()


def test_explanation_adds_up_and_rows_are_independent(task, detector, accepted_rows):
    X = concatenate_views(perturb_rows(accepted_rows[0], 0.3), task.X_new[:20])
    scores = detector.add_reference(*accepted_rows).score_samples(X)
    terms = detector.explain(X)
    np.testing.assert_allclose(expit(sum(terms.values())), scores, rtol=1e-9)
    assert np.median(terms["feedback"][:20]) < -5
    one_by_one = [detector.score_samples(X[row : row + 1])[0] for row in range(0, 40, 4)]
    np.testing.assert_allclose(one_by_one, scores[::4], rtol=1e-9)
    assert detector.diagnose_predictions(X[:0])["suggested_label"].shape == (0,)


@pytest.mark.parametrize("label", [-1, 7])
def test_label_outside_the_classes_flags_similar_inputs(label, task, detector):
    # A cluster between the classes, in which the classifier is confident.
    center = task.X_new[np.full(60, detector.score_samples(task.X_new).argmax())]
    cluster = perturb_rows(center, 0.3)
    assert detector.predict(cluster[10:]).mean() < 0.1
    table = detector.add_reference(cluster[:10], [label] * 10).diagnose_predictions(cluster[10:])
    is_matched = table["suggested_label"] == label
    assert is_matched.mean() > 0.8
    assert table["is_flagged"][is_matched].all()
    assert (table["ood_proba"][is_matched] > 0.5).all()
    assert set(table["reason"][is_matched]) == {"ood"}
    assert np.mean(detector.diagnose_predictions(task.X_new)["suggested_label"] == label) < 0.02
    np.testing.assert_array_equal(detector.classes_, range(5))


@pytest.mark.parametrize("has_labels", [False, True])
def test_latest_label_wins(has_labels, task):
    detector = FailureDetector(task.pool, reference_labels=task.pool_labels if has_labels else None)
    detector.fit(task.X, task.y)
    X = concatenate_views(task.pool[:5], task.X_new[:5])
    predicted = detector.predict_class(X)
    detector.add_reference(concatenate_views(X, X, X), np.tile(predicted, 3))
    for labels in ((predicted + 1) % 5, np.full(10, 9), predicted):
        detector.add_reference(concatenate_views(X, X), [*(predicted + 2) % 5, *labels])
        detector.add_reference(X)
        for rows in (X, perturb_rows(X, 0.03)):
            table = detector.diagnose_predictions(rows)
            np.testing.assert_array_equal(table["suggested_label"], labels)
            np.testing.assert_array_equal(table["is_flagged"], labels != predicted)
    assert detector.evidence_.pool.n_rows == 605


@pytest.mark.parametrize("has_labels", [False, True])
def test_unlabeled_row_is_no_evidence_on_itself(has_labels, task):
    detector = FailureDetector(task.pool, reference_labels=task.pool_labels if has_labels else None)
    X = task.X_new[detector.fit(task.X, task.y).score_samples(task.X_new).argsort()[100:101]]
    expected = detector.score_samples(X)
    detector.add_reference(concatenate_views(X, X)).add_reference(X)
    np.testing.assert_allclose(detector.score_samples(X), expected, rtol=1e-9)
    assert detector.evidence_.pool.n_rows == 601


@pytest.mark.parametrize("has_labels", [False, True])
def test_added_rows_become_neighbors(has_labels, task):
    detector = FailureDetector(task.pool[:30]).fit(task.X, task.y)
    detector.add_reference(task.pool[30:], task.pool_labels[30:] if has_labels else None)
    assert np.mean(detector.diagnose_predictions(task.X_new)["neighbor_id"] >= 30) > 0.8
    assert detector.score(task.X_new, task.y_new) > 0.95
    estimate = detector.estimate_performance(task.X_new)
    assert estimate.drift_p_value > 0.01
    accuracy = np.mean(detector.predict_class(task.X_new) == task.y_new)
    assert estimate.accuracy_low < accuracy < estimate.accuracy_high


@pytest.mark.parametrize("cls", [FailureDetector, SelectiveDetector])
@pytest.mark.parametrize("pool_size", [40, 600])
def test_stored_threshold_rows_score_as_new_rows_do(cls, pool_size, task):
    detector = cls(task.pool[:pool_size], max_risk=0.2).fit(task.X, task.y)
    rows = detector.calibration_rows_
    X = Views(rows.rows_, logits=rows.logits_)[~rows.is_fit_row_]
    detector.add_reference(task.X_new[:3]).add_reference(task.X_new[3:50], task.y_new[3:50])
    detector.add_reference(task.pool[:9], (task.pool_labels[:9] + 1) % 5)
    detector.add_reference(perturb_rows(X[:9]), np.full(9, 8))
    stored = detector._score_calibration_rows(detector.calibration_rows_).take(~rows.is_fit_row_)
    assert np.abs(stored.correct_proba - rows.scores.correct_proba[~rows.is_fit_row_]).max() > 0.5
    np.testing.assert_allclose(stored.correct_proba, detector.score_samples(X), atol=1e-4)
    np.testing.assert_array_equal(stored.compute_flags(detector.threshold_), detector.predict(X))


def test_added_calibration_row_is_no_evidence_on_itself(task):
    detector = FailureDetector(task.pool, max_risk=0.1).fit(task.X, task.y)
    rows = detector.calibration_rows_
    is_error = ~rows.is_fit_row_ & (rows.columns_ != rows.targets_)
    row = np.argmax(is_error * rows.scores.correct_proba)
    X = Views(rows.rows_, logits=rows.logits_)[row : row + 1]
    detector.add_reference(X, rows.targets_[row : row + 1])
    stored = detector._score_calibration_rows(detector.calibration_rows_)
    assert stored.correct_proba[row] == pytest.approx(rows.scores.correct_proba[row])
    assert detector.score_samples(X)[0] < 1e-5 < stored.correct_proba[row]


def test_rejection_rate_is_set_again(task):
    detector = FailureDetector(task.pool[:80], rejection_rate=0.2).fit(task.X, task.y)
    threshold = detector.threshold_
    detector.add_reference(task.pool[80:], task.pool_labels[80:])
    assert detector.threshold_ != threshold
    assert detector.predict(task.X_new).mean() == pytest.approx(0.2, abs=0.05)


def test_refined_label_follows_the_correction(task, accepted_rows):
    X, labels = accepted_rows
    detector = SelectiveDetector(task.pool).fit(task.X, task.y).add_reference(X, labels)
    X = concatenate_views(X, perturb_rows(X), task.X_new[:50])
    table, proba = detector.diagnose_predictions(X), detector.predict_proba(X)
    np.testing.assert_array_equal(table["predicted_label"][:40], np.tile(labels, 2))
    assert not table["is_flagged"][:20].any()
    np.testing.assert_array_equal(proba.argmax(axis=1), table["predicted_label"])
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    expected = proba.max(axis=1) * (1 - table["ood_proba"])
    np.testing.assert_allclose(table["correct_proba"][:40], expected[:40])


@pytest.mark.parametrize(
    ("pool_ids", "added_ids", "expected"),
    [
        (None, ["x", "y"], [600, 601]),
        ([f"p{row}" for row in range(600)], ["new row", "y"], ["new row", "y"]),
        (np.arange(600) * 2, [7, 3], [7, 3]),
        (np.arange(600) * 2, None, [1199, 1200]),
        (np.arange(600) * 2, ["x", "y"], ["x", "y"]),
    ],
)
def test_neighbor_id_of_added_rows(pool_ids, added_ids, expected, task):
    pool = task.pool.assign(b=pd.DataFrame(task.pool["b"], index=pool_ids))
    X = task.X_new[:2].assign(b=pd.DataFrame(task.X_new[:2]["b"], index=added_ids))
    detector = FailureDetector(pool).fit(task.X, task.y).add_reference(X, [9, 1])
    assert detector.diagnose_predictions(X)["neighbor_id"].tolist() == expected


def test_text_labels(task):
    names = np.array(["card", "cash", "fee", "loan", "pin"])
    detector = FailureDetector(task.pool, classes=names, ood_label="other")
    X, labels = task.X_new[:3], ["cash", "other", "cryptocurrency"]
    detector.fit(task.X, names[task.y]).add_reference(X, pd.Series(labels, dtype="category"))
    assert detector.diagnose_predictions(X)["suggested_label"].tolist() == labels
    for label, message in (("Cash ", "only in case or whitespace"), ("", "must be a class")):
        with pytest.raises(ValueError, match=message):
            detector.add_reference(X[:1], [label])


@pytest.mark.parametrize("storage", ["array", "sparse", "memory map", "torch", "faiss", "user"])
def test_feedback_survives_saving(storage, task, accepted_rows, tmp_path):
    pool, (X, labels) = task.pool, accepted_rows
    queries, calibration = concatenate_views(perturb_rows(X), task.X_new[:30]), task.X
    if storage == "sparse":
        pool = pool.assign(b=csr_array(pool["b"]))
    if storage == "memory map":
        pool, calibration, X, queries = (
            rows.assign(b=np.tile(rows["b"], 3)) for rows in (pool, calibration, X, queries)
        )
        np.save(tmp_path / "b.npy", pool["b"])
        pool = pool.assign(b=np.load(tmp_path / "b.npy", mmap_mode="r"))
    backends = {"torch": TorchBackend("cpu"), "faiss": FaissBackend(), "user": MinimalBackend()}
    detector = FailureDetector(pool, max_risk=0.1, backend=backends.get(storage, "auto"))
    with config_context(working_memory=1):
        index = detector.fit(calibration, task.y).evidence_.pool.indexes["b"]

    def reload(model):
        if storage == "user":
            return pickle.loads(pickle.dumps(model))
        save(model, tmp_path / "model.rashomon")
        return load(tmp_path / "model.rashomon")

    loaded = detector
    for rows, row_labels in ((X[:8], labels[:8]), (X[8:10], None), (X[8:], [9, *labels[9:]])):
        loaded = reload(loaded).add_reference(rows, row_labels)
        detector.add_reference(rows, row_labels)
    assert detector.evidence_.pool.indexes["b"].base is index
    expected = detector.diagnose_predictions(queries)
    assert expected["is_flagged"][:20].all()
    check_tables_equal(reload(loaded).diagnose_predictions(queries), expected)
    check_tables_equal(reload(detector).diagnose_predictions(queries), expected)
    assert reload(loaded).threshold_ == pytest.approx(detector.threshold_)


def test_row_that_is_zero_in_one_view(task, detector):
    X = task.X_new[:2].assign(b=np.zeros((2, 24)))
    table = detector.add_reference(X[:1], [3]).diagnose_predictions(X)
    assert (table["suggested_label"][0], table["neighbor_id"][0]) == (3, 600)
    assert table["neighbor_id"][1] != 600


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda X: (X, [0, 1]), "2 rows, but there are 3"),
        (lambda X: (X, [0, None, 1]), "Row 1 of labels has no label"),
        (lambda X: (X, [0, np.nan, 1]), "Row 1 of labels has no label"),
        (lambda X: (X, [0, 0.5, 1]), "Row 1 of labels must be a class"),
        (lambda X: (X, ["0", "1", "2"]), "does not know"),
        (lambda X: (X.select(EMBEDDINGS), None), "logits"),
        (lambda X: (X.select(["own", "b"]), [0, 1, 2]), "no embedding named 'c'"),
        (lambda X: (X.assign(b=X["c"]), [0, 1, 2]), "had width 24"),
        (lambda X: (X.assign(c=X["c"] * [[1], [1], [np.nan]]), [0, 1, 2]), "Row 2"),
    ],
)
def test_failed_call_changes_nothing(make_arguments, message, task, detector):
    state = dict(vars(detector.add_reference(task.X_new[9:10], [1])))
    content = pickle.dumps(detector)
    with pytest.raises(ValueError, match=message):
        detector.add_reference(*make_arguments(task.X_new[:3]))
    assert all(value is state[name] for name, value in vars(detector).items())
    assert pickle.dumps(detector) == content


def test_failure_in_the_last_step_changes_nothing(task):
    detector = FailureDetector(task.pool, max_risk=0.1).fit(task.X, task.y)
    content = pickle.dumps(detector.set_params(max_risk=1e-4))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="max_risk"):
        detector.add_reference(task.X_new[:30], task.y_new[:30])
    assert pickle.dumps(detector) == content


def test_copies_clones_and_inputs_are_unaffected(task, fitted, detector, accepted_rows):
    X = Views({name: rows.copy() for name, rows in accepted_rows[0].items()})
    expected = fitted.score_samples(X)
    np.testing.assert_array_equal(detector.add_reference(X[:0], []).score_samples(X), expected)
    detector.add_reference(X, accepted_rows[1])
    X["b"][:] = 1
    X = accepted_rows[0]
    assert detector.predict(X).all()
    assert detector.reference is task.pool
    for model in (fitted, clone(detector).fit(task.X, task.y), detector.fit(task.X, task.y)):
        np.testing.assert_allclose(model.score_samples(X), expected)


def test_concurrent_calls_lose_no_rows_and_readers_see_whole_calls(detector, accepted_rows):
    X, labels = accepted_rows
    is_done = threading.Event()

    def read_flags():
        results = [detector.predict(X)]
        while not is_done.is_set():
            results.append(detector.diagnose_predictions(X)["is_flagged"])
        return np.reshape(results, (-1, 5, 4))

    with ThreadPoolExecutor(6) as executor:
        reader = executor.submit(read_flags)
        try:
            blocks = np.arange(20).reshape(5, 4)
            list(executor.map(lambda rows: detector.add_reference(X[rows], labels[rows]), blocks))
        finally:
            is_done.set()
    np.testing.assert_array_equal(reader.result().all(axis=2), reader.result().any(axis=2))
    assert sorted(detector.diagnose_predictions(X)["neighbor_id"]) == list(range(600, 620))


@pytest.mark.parametrize("method", ["add_reference", "estimate_performance"])
def test_unfitted_or_old_detector_raises(method, task):
    with pytest.raises(NotFittedError):
        getattr(FailureDetector(task.pool), method)(task.X)
    old = load(Path(__file__).parents[1] / "persistence/format_2/detector.rashomon")
    with pytest.raises(ValueError, match="Refit the detector"):
        getattr(old, method)(task.X)


def test_a_label_of_another_kind_changes_no_other_suggestion(task, detector):
    before = detector.diagnose_predictions(task.X_new[1:20])["suggested_label"]
    detector.set_params(ood_label="other").add_reference(task.X_new[:1], ["other"])
    assert detector.diagnose_predictions(task.X_new[:1])["suggested_label"].tolist() == ["other"]
    assert detector.diagnose_predictions(task.X_new[1:20])["suggested_label"].dtype == before.dtype
    labels = concatenate_labels(np.array([False, True]), np.array([-1], object))
    assert list(map(repr, labels)) == ["False", "True", "-1"]
