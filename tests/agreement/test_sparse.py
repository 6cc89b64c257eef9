"""Sparse views give the results of their dense form, and are never made dense as a whole."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from rashomon_rep import DisagreementRegressor, LatentAgreementScorer, NeighborhoodAgreement
from tests.brute_force import assert_exact
from tests.synthetic import make_views

X = make_views(260)[0]
X = X.assign(a=np.hstack([X["a"], -X["a"]]).clip(min=0))
SPARSE = X.assign(a=sparse.csr_array(X["a"]))
# The same distances, in rows that would take 1 GiB if they were dense.
WIDE = X.assign(a=SPARSE["a"] @ sparse.eye_array(2**20, format="csr")[:: 2**15 - 1][:32])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("matrix_class", [sparse.csr_array, sparse.csr_matrix])
def test_every_format_gives_the_exact_neighbors(layout, matrix_class):
    views = X.assign(a=matrix_class(X["a"]).asformat(layout))
    distances, ids = NeighborhoodAgreement(9).fit(views[:200]).kneighbors(views[:199:-1])
    assert_exact(X["a"][:199:-1], X["a"][:200], distances["a"], ids["a"])


@pytest.mark.parametrize("measure", ["ndcg", "ndcg_full", "spearman", "cka", "cka_rbf"])
@pytest.mark.parametrize(("pool", "queries"), [(SPARSE, SPARSE), (SPARSE, X), (X, SPARSE)])
def test_every_measure_equals_the_dense_result(measure, pool, queries):
    scorer, dense = (LatentAgreementScorer(9, measure=measure, anchor=None) for _ in range(2))
    np.testing.assert_allclose(
        scorer.fit_transform(pool[:200]), dense.fit_transform(X[:200]), atol=1e-6
    )
    scorer = pickle.loads(pickle.dumps(scorer))
    np.testing.assert_allclose(scorer.transform(queries[190:]), dense.transform(X[190:]), atol=1e-6)


def test_duplicate_and_explicit_zero_entries_are_read_without_changing_the_input():
    values, columns = np.array([1e200, 2e200, 4e200, 0, 5, -5]), np.array([1, 1, 0, 0, 1, 1])
    queries = sparse.csr_array((values.copy(), columns.copy(), [0, 3, 6]), (2, 2))
    scorer = NeighborhoodAgreement(1, exclude_self=False).fit([sparse.eye_array(2)] * 2)
    distances, _ = scorer.kneighbors([queries] * 2)
    np.testing.assert_allclose(distances["view0"], [[0.2], [1]], atol=1e-6)
    assert scorer.score_samples([queries] * 2).tolist() == [1, 0]
    np.testing.assert_array_equal([queries.data, queries.indices], [values, columns])


@pytest.mark.parametrize(("value", "fault"), [(np.nan, "NaN"), (np.inf, "infinity"), (0, "zeros")])
def test_error_names_a_non_finite_or_all_zero_pool_row(value, fault):
    rows = X["a"].copy()
    rows[259] = value
    with pytest.raises(ValueError, match=f"Row 259 of view 'a'.*{fault}"):
        NeighborhoodAgreement().fit(X.assign(a=sparse.csr_array(rows)))


def test_the_regressor_equals_its_dense_fit():
    predicted, expected = (
        DisagreementRegressor(random_state=0).fit(views[:100]).predict(views["a"][100:])
        for views in (SPARSE, X)
    )
    np.testing.assert_allclose(predicted, expected, atol=1e-4)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_scorer_keeps_a_wide_view_sparse():
    scorer = LatentAgreementScorer(9, measure="cka")
    expected = scorer.fit(X[:200]).transform(X[250:])
    scores, peak_bytes = measure_peak_bytes(lambda: scorer.fit(WIDE[:200]).transform(WIDE[250:]))
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert peak_bytes < 2**26


def test_the_regressor_folds_a_wide_anchor():
    scorer = NeighborhoodAgreement(20)
    regressor = DisagreementRegressor(scorer, random_state=0)
    _, peak_bytes = measure_peak_bytes(lambda: regressor.fit(WIDE[:200]))
    assert peak_bytes < 2**26
    assert regressor.regressor_.n_features_in_ == regressor.folded_width_ == 3072
    assert regressor.score(WIDE[:200], 1 - scorer.fit_transform(X[:200]).mean(axis=1)) > 0.2
    assert regressor.predict(0 * WIDE["a"][:1]).tolist() == [1]
