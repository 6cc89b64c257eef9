"""rank_encoders against a brute-force vote."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from rashomon_rep import Views, config_context, rank_encoders
from rashomon_rep.agreement import MisalignedViewsWarning
from tests.brute_force import compute_cosines
from tests.synthetic import make_views


def compute_vote_accuracy(X, names, labels, k, sample_ids):
    """Rows with equal ``sample_ids`` are duplicates. A Counter breaks ties by first occurrence."""
    orders = [np.argsort(-compute_cosines(X[n], X[n]).round(12), stable=True) for n in names]
    correct = []
    for row, label in enumerate(labels):
        lists = [order[row][sample_ids[order[row]] != sample_ids[row]][:k] for order in orders]
        votes = Counter(labels[np.transpose(lists).ravel()])
        correct.append(bool(votes) and votes.most_common(1)[0][0] == label)
    return np.mean(correct)


def assert_matches_brute_force(X, labels, k, sample_ids):
    table = rank_encoders(X, labels, n_neighbors=k)
    assert list(table) == ["view", "knn_accuracy", "cumulative_accuracy"]
    names = table["view"].tolist()
    assert sorted(names) == sorted(X.embedding_names)
    for rank, name in enumerate(names):
        assert table["knn_accuracy"][rank] == compute_vote_accuracy(
            X, [name], labels, k, sample_ids
        )
        joint = [
            compute_vote_accuracy(X, [*names[:rank], other], labels, k, sample_ids)
            for other in names[rank:]
        ]
        assert table["cumulative_accuracy"][rank] == joint[0] == max(joint)


@pytest.mark.parametrize(("k", "seed"), [(1, 0), (2, 1), (10, 2), (119, 3)])
def test_accuracies_and_greedy_order_match_brute_force(k, seed):
    X, labels = make_views(120, n_classes=9, noise=1.2, seed=seed)
    assert_matches_brute_force(X.assign(logits=np.eye(9)[labels]), labels, k, np.arange(120))


@pytest.mark.parametrize("k", [1, 5, 100])
def test_duplicates_do_not_vote_for_each_other(k, rng):
    X, labels = make_views(70, n_classes=9, noise=1.2)
    sample_ids = rng.permutation(np.r_[np.arange(70), [3] * 50, rng.integers(70, size=30)])
    with config_context(working_memory=1):
        assert_matches_brute_force(X[sample_ids], labels[sample_ids], k, sample_ids)


def test_duplicates_in_float16_are_excluded_and_those_of_one_view_are_not(rng):
    X, _ = make_views(100)
    labels = np.tile(rng.integers(1000, size=100), 2)
    doubled = Views({name: np.vstack([rows, rows.astype(np.float16)]) for name, rows in X.items()})
    assert rank_encoders(doubled, labels, n_neighbors=1)["knn_accuracy"].max() < 0.05
    doubled = doubled.assign(a=doubled["a"] + 0.1 * rng.normal(size=(200, 16)))
    assert rank_encoders(doubled, labels, n_neighbors=1)["knn_accuracy"].min() > 0.95


def test_a_complementary_view_precedes_a_redundant_better_one():
    X, labels = make_views(400, {"best": 16, "other": 10}, n_classes=12, noise=1.5)
    table = rank_encoders(X.assign(clone=2 * X["best"]), labels)
    assert table["view"].tolist() == ["best", "other", "clone"]
    assert table["knn_accuracy"][1] < table["knn_accuracy"][2]


def test_containers_and_label_types_give_the_same_table(tmp_path):
    X, labels = make_views(90, noise=1.5)
    X, labels = X[np.r_[:90, :20]], labels[np.r_[:90, :20]]
    np.save(tmp_path / "c.npy", X["c"])
    index = [f"row{row}" for row in range(110)]
    views = {
        "a": csr_array(X["a"]),
        "b": pd.DataFrame(X["b"], index),
        "c": np.load(tmp_path / "c.npy", mmap_mode="r"),
    }
    names = pd.Series(np.array(["z", "$y$", "x", "w"])[labels], index, dtype="category")
    np.testing.assert_equal(rank_encoders(views, names), rank_encoders(X, labels))
    with pytest.raises(ValueError, match="different orders"):
        rank_encoders(views, names[::-1])


def test_one_view_of_identical_rows_has_no_voters():
    table = rank_encoders({"a": np.ones((6, 3))}, [0] * 6, n_neighbors=2)
    assert table["knn_accuracy"].tolist() == [0]


def test_invalid_input_raises_or_warns():
    X, labels = make_views(100)
    with pytest.raises(ValueError, match="n_neighbors=100 needs"):
        rank_encoders(X, labels, n_neighbors=100)
    with pytest.raises(ValueError, match="labels has 99 rows"):
        rank_encoders(X, labels[1:])
    with pytest.raises(ValueError, match="Row 0 of labels has no label"):
        rank_encoders(X, [None, *labels[1:]])
    with pytest.raises(ValueError, match="must have an embedding"):
        rank_encoders({"logits": X["a"]}, labels)
    with pytest.warns(MisalignedViewsWarning, match="'c'"):
        rank_encoders(X.assign(c=X["c"][::-1]), labels)
