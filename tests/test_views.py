import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from rashomon_rep import Views

A = np.arange(60.0).reshape(20, 3)


def test_length_shape_names_and_repr():
    X = Views({"e5-small": A}, logits=A[:, :2], weight=A[:, 0])
    assert (len(X), X.shape, X.names) == (20, (20,), ("e5-small", "logits", "weight"))
    assert X.embedding_names == ("e5-small",)
    assert repr(X) == "Views(20 rows; e5-small: 3, logits: 2, weight: 1-D)"
    assert Views([A, A]).names == ("view0", "view1")


def test_construction_split_and_clone_do_not_read_rows():
    class Unreadable:
        shape = (20, 3)

    X = Views(a=Unreadable(), b=A)
    assert [len(subset) for subset in train_test_split(X, test_size=5)] == [15, 5]
    assert clone(X) is X
    assert X["b"] is A


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("seed", range(20))
def test_chained_indexing_matches_numpy(convert, seed):
    rng = np.random.default_rng(seed)
    X, expected = Views(a=convert(A)), A
    for _ in range(3):
        n = len(expected)
        key = [
            slice(rng.integers(-n - 1, n + 1), None, rng.choice([1, 2, -1, -2])),
            slice(None, rng.integers(-n - 1, n + 1), rng.choice([1, -1])),
            rng.integers(-n, max(1, n), size=n).tolist(),
            rng.random(n) < 0.7,
        ][rng.integers(4)]
        X, expected = X[key], expected[key]
        assert len(X) == len(expected)
        if len(X):
            np.testing.assert_array_equal(
                X["a"].tolist() if convert is torch.tensor else X["a"], expected
            )


def test_assign_on_a_subset_does_not_modify_the_original():
    X = Views(a=A)[[4, 2]]
    extended = X.assign(b=A[:2])[[1]]
    assert X.names == ("a",)
    np.testing.assert_array_equal([extended["a"], extended["b"]], [A[[2]], A[[1]]])


def test_a_pickled_subset_holds_only_its_rows():
    X = Views(a=np.arange(1e5).reshape(-1, 10))[[3, 1]]
    stored = pickle.dumps(X)
    assert len(stored) < 1000
    np.testing.assert_array_equal(pickle.loads(stored)["a"], X["a"])


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_from_columns_splits_by_width(convert):
    X = Views.from_columns(convert(A), {"a": 1, "b": 2})
    np.testing.assert_array_equal(X["b"], A[:, 1:])
    with pytest.raises(ValueError, match=r"add up to 2 columns.*\(20, 3\)"):
        Views.from_columns(convert(A), {"a": 1, "b": 1})


def test_dataframe_indexes_must_agree():
    frame = pd.DataFrame(A, index=[f"row{i}" for i in range(20)])
    assert len(Views(a=frame, b=frame.copy(), default_index=pd.DataFrame(A))) == 20
    for first in (frame, pd.DataFrame(A)):
        with pytest.raises(ValueError, match="'a' and 'b' are in different orders"):
            Views(a=first, b=first.iloc[::-1])
    with pytest.raises(ValueError, match="different labels"):
        Views(a=frame[:10], b=frame[10:])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Views(a=A, b=A[:7]), ValueError, "'a': 20, 'b': 7"),
        (lambda: Views(), ValueError, "at least one"),
        (lambda: Views(A), TypeError, "from_columns"),
        (lambda: Views({0: A}), TypeError, "strings"),
        (lambda: Views({"a": A}, a=A), ValueError, "twice"),
        (lambda: Views(a=pd.Series([None, *A])), ValueError, "'a' differ in length"),
        (lambda: Views(a=pd.Series([np.nan, pd.NA, *A])), ValueError, "no vector"),
        (lambda: Views(a=pl.Series([None, *A.tolist()])), ValueError, "no vector"),
        (lambda: Views(a=[A[:8], A[8:16], A[16:]]), ValueError, "batches with np.concatenate"),
        (lambda: Views(a=pd.Series(map(str, A.tolist()))), ValueError, "'a' holds vectors as text"),
        (lambda: Views(a=[[1, 2], [3]]), ValueError, "differ in length"),
        (lambda: Views(a="a.npy"), TypeError, "one row per sample"),
        (lambda: Views(a=A)["b"], KeyError, r"\['a'\]"),
        (lambda: Views(a=A)[[20]], IndexError, "out of range"),
        (lambda: Views(a=A)[["a"]], IndexError, "select"),
        (lambda: np.asarray(Views(a=A)), TypeError, r"X\['a'\]"),
    ],
)
def test_errors_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()
