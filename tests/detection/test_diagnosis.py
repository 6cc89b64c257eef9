"""The table of diagnose_predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rashomon_rep import FailureDetector, Views, config_context, load, save
from rashomon_rep.neighbors import CosineIndex
from tests.detection.open_set_task import concatenate_views, make_open_set_task

TASK = make_open_set_task()
CLASSES = np.array(list("fbdcea"))
COLUMNS = [
    "predicted_label",
    "correct_proba",
    "is_flagged",
    "ood_proba",
    "reason",
    "suggested_label",
    "suggested_proba",
    "neighbor_id",
]


@pytest.fixture(scope="module")
def detector():
    return FailureDetector(TASK.pool, classes=CLASSES).fit(TASK.X, CLASSES[TASK.y])


def test_columns_equal_the_other_methods(detector):
    X = concatenate_views(TASK.X_new[:200], TASK.ood[:50])
    table = detector.diagnose_predictions(X)
    assert pd.DataFrame(table).columns.tolist() == pl.DataFrame(table).columns == COLUMNS
    np.testing.assert_array_equal(table["predicted_label"], detector.predict_class(X))
    np.testing.assert_array_equal(table["correct_proba"], detector.score_samples(X))
    np.testing.assert_array_equal(table["is_flagged"], detector.predict(X))
    np.testing.assert_array_equal(table["reason"] != "", table["is_flagged"])
    is_changed = table["suggested_label"] != table["predicted_label"]
    totals = table["correct_proba"] + table["ood_proba"] + is_changed * table["suggested_proba"]
    assert totals.max() <= 1 + 1e-12


def test_suggestions_are_more_accurate_calibrated_and_supported(detector):
    table = pd.DataFrame(detector.diagnose_predictions(TASK.X_new))
    y = CLASSES[TASK.y_new]
    assert np.mean(table.suggested_label != y) < 0.3 * np.mean(table.predicted_label != y)
    assert table.suggested_proba.mean() == pytest.approx(
        np.mean(table.suggested_label == y), abs=0.04
    )
    pool_classes = CLASSES[TASK.pool["logits"].argmax(axis=1)]
    np.testing.assert_array_equal(pool_classes[table.neighbor_id], table.suggested_label)


def test_each_reason_has_its_cause(rng):
    centers = np.eye(8)
    y = rng.integers(5, size=1200)
    rows = centers[y] + rng.normal(0, 0.3, (len(y), 8))
    X = Views(a=rows, logits=2 * np.eye(5)[y] + rng.normal(size=(len(y), 5)))
    detector = FailureDetector(X[:600], reference_labels=y[:600], ood_prior=1e-4)
    detector.fit(X[600:], y[600:]).threshold_ = 0.9
    cases = {
        "": (centers[0], [3, 0, 0, 0, 0]),
        "ood": (-centers[:5].sum(axis=0), [3, 0, 0, 0, 0]),
        "neighbor_conflict": (centers[1], [1, 0, 0, 0, 0]),
        "ambiguous": (centers[0] + centers[1], [1, 1, 0, 0, 0]),
        "low_confidence": (centers[:5].sum(axis=0), [0.1, 0, 0, 0, 0]),
    }
    rows, logits = map(np.array, zip(*cases.values(), strict=True))
    assert detector.diagnose_predictions(Views(a=rows, logits=logits))["reason"].tolist() == [
        *cases
    ]


def test_a_row_does_not_depend_on_its_batch(detector):
    X = concatenate_views(TASK.X_new[:280], TASK.ood[:20])
    expected = pd.DataFrame(detector.diagnose_predictions(X))
    for rows in ([290], slice(None, None, 7), slice(0), slice(None)):
        with config_context(working_memory=1):
            actual = pd.DataFrame(detector.diagnose_predictions(X[rows]))
        pd.testing.assert_frame_equal(actual, expected.iloc[rows].reset_index(drop=True), rtol=1e-9)


def test_each_view_is_searched_once(detector, monkeypatch):
    widths, search = [], CosineIndex.search

    def record_search(index, *arguments):
        widths.append(index.width)
        return search(index, *arguments)

    monkeypatch.setattr(CosineIndex, "search", record_search)
    detector.diagnose_predictions(TASK.X_new[:50])
    assert widths == [8, 24, 16]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"ticket {number}" for number in range(600)]),
        pd.Index(np.arange(1000, 1600, dtype=np.uint16)),
        pd.date_range("2024-01-01", periods=600),
    ],
    ids=["text", "unsigned", "dates"],
)
def test_pandas_indexes_become_ids_and_are_saved(index, detector, tmp_path):
    pool = TASK.pool.assign(
        own=pd.DataFrame(TASK.pool["own"]), b=pd.DataFrame(TASK.pool["b"], index)
    )
    save(FailureDetector(pool).fit(TASK.X, TASK.y), tmp_path / "detector")
    X = TASK.X_new.assign(b=pd.DataFrame(TASK.X_new["b"], np.arange(1500) * 2))[[9, 4, 7]]
    table = load(tmp_path / "detector").diagnose_predictions(X)
    assert list(table) == ["id", *COLUMNS]
    assert table["id"].tolist() == [18, 8, 14]
    positions = detector.diagnose_predictions(X)["neighbor_id"]
    np.testing.assert_array_equal(table["neighbor_id"], index[positions])


@pytest.mark.parametrize(("index", "expected"), [(None, -1), (np.arange(600).astype(str), "")])
def test_neighbor_id_is_missing_for_a_row_of_zeros(index, expected):
    pool = Views(b=pd.DataFrame(TASK.pool["b"], index), logits=TASK.pool["logits"])
    detector = FailureDetector(pool).fit(TASK.X, TASK.y)
    table = detector.diagnose_predictions(TASK.X_new[:1].assign(b=np.zeros((1, 24))))
    assert (table["neighbor_id"][0], table["reason"][0]) == (expected, "ood")
