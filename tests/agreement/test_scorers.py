import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline, make_union

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views, config_context
from tests import brute_force
from tests.synthetic import make_views

X, _ = make_views(300)
POOL, QUERIES = X[:250], X[250:]
both_scorers = pytest.mark.parametrize("scorer", [NeighborhoodAgreement, LatentAgreementScorer])


@pytest.mark.parametrize("backend", ["auto", "numpy", "torch", "faiss"])
def test_overlap_of_each_pair_matches_brute_force(backend):
    scorer = NeighborhoodAgreement(np.int64(9), anchor="b", backend=backend).fit(POOL)
    a, b, c = (brute_force.find_nearest(QUERIES[name], POOL[name], 9) for name in "abc")
    expected = np.c_[brute_force.overlap(b, a), brute_force.overlap(b, c)]
    np.testing.assert_allclose(scorer.transform(QUERIES), expected)
    np.testing.assert_allclose(scorer.score_samples(QUERIES), expected.mean(axis=1))


def test_anchor_is_a_position_among_the_selected_embeddings():
    pool = Views(logits=POOL["a"], weight=np.ones(250)).assign(**dict(POOL.items()))
    assert NeighborhoodAgreement().fit(pool).pairs_ == [("a", "b"), ("a", "c")]
    assert NeighborhoodAgreement(views=["c", "a"]).fit(pool).anchor_ == "c"
    assert NeighborhoodAgreement(anchor=-1).fit(pool).anchor_ == "c"
    assert NeighborhoodAgreement(anchor=None).fit(pool).pairs_ == [
        ("a", "b"),
        ("a", "c"),
        ("b", "c"),
    ]


def test_views_match_by_name():
    scorer = NeighborhoodAgreement().fit(POOL)
    shuffled = {"extra": np.full((50, 2), np.nan)} | {name: QUERIES[name] for name in "cab"}
    np.testing.assert_array_equal(scorer.transform(shuffled), scorer.transform(QUERIES))


def test_kneighbors_matches_brute_force():
    scorer = NeighborhoodAgreement(7).fit(POOL)
    distances, ids = scorer.kneighbors(QUERIES)
    for name in "abc":
        brute_force.assert_exact(QUERIES[name], POOL[name], distances[name], ids[name])
    expected = brute_force.find_nearest(POOL["b"], POOL["b"], 249, without=np.arange(250))
    np.testing.assert_array_equal(scorer.kneighbors(n_neighbors=249)[1]["b"], expected)
    np.testing.assert_array_equal(scorer.kneighbors(POOL)[1]["b"], expected[:, :7])


@both_scorers
@pytest.mark.parametrize("seed", range(4))
def test_a_pool_row_scores_the_same_through_every_method(scorer, seed):
    rng = np.random.default_rng(seed)
    # Some rows are repeated in every view, and others in one view only.
    pool = POOL[rng.integers(250, size=250)]
    pool = pool.assign(a=np.where(rng.random((250, 1)) < 0.2, pool["a"][0], pool["a"]))
    expected = scorer(5).fit_transform(pool)
    fitted, rows = scorer(5).fit(pool), rng.permutation(250)[:40]
    np.testing.assert_array_equal(fitted.transform(pool[rows]), expected[rows])
    np.testing.assert_array_equal(
        make_pipeline(FrozenEstimator(fitted)).fit_transform(pool), expected
    )
    with config_context(working_memory=1):
        np.testing.assert_array_equal(
            scorer(5).fit(pool).transform_grid(None, [5, 200])[:, 0], expected
        )


def test_self_match_tolerates_float16_and_requires_every_view():
    scorer = NeighborhoodAgreement(5).fit(POOL)
    in_float16 = {name: 3 * array.astype(np.float16) for name, array in POOL.items()}
    np.testing.assert_array_equal(scorer.find_in_pool(in_float16), np.arange(250))
    partly = POOL[:50].assign(c=QUERIES["c"])
    assert (scorer.find_in_pool(partly) == -1).all()
    np.testing.assert_array_equal(scorer.kneighbors(partly)[1]["a"][:, 0], np.arange(50))


def test_self_match_distance_is_relative_to_the_mean_distance():
    narrow = Views({name: array.astype(float) + 1000 for name, array in X.items()})
    matches = NeighborhoodAgreement(5).fit(narrow[:250]).find_in_pool(narrow)
    np.testing.assert_array_equal(matches, np.r_[:250, [-1] * 50])


def test_closest_self_match_is_excluded_and_ties_go_to_the_lower_index():
    pool = Views({name: np.r_[a[:1] + 1e-3, a, a[:1]] for name, a in POOL.items()})
    scorer = NeighborhoodAgreement(2).fit(pool)
    assert scorer.find_in_pool(pool[[0, 1, 251]]).tolist() == [0, 1, 1]
    assert scorer.kneighbors(pool[[1]])[1]["a"].tolist() == [[251, 0]]


def test_without_exclusion_a_row_is_its_own_nearest():
    scorer = NeighborhoodAgreement(1, exclude_self=False).fit(POOL)
    assert (scorer.score_samples(POOL) == 1).all()
    assert (scorer.kneighbors()[1]["a"][:, 0] != np.arange(250)).all()
    assert scorer.kneighbors(POOL, 250)[1]["a"].shape == (250, 250)


def test_identical_rows_have_other_rows_as_neighbors():
    scorer = NeighborhoodAgreement(2).fit(same := [np.ones((6, 3)), np.ones((6, 5))])
    assert scorer.kneighbors()[1]["view0"].tolist() == [[1, 2], [0, 2], *[[0, 1]] * 4]
    assert (scorer.score_samples(same) == 1).all()


def test_changing_the_pool_after_fit_changes_nothing():
    pool = {
        name: brute_force.normalize_in_float64(array).astype(np.float32)
        for name, array in POOL.items()
    }
    scorer = NeighborhoodAgreement().fit(pool)
    before = scorer.transform(QUERIES)
    pool["a"][:] = 0
    np.testing.assert_array_equal(scorer.transform(QUERIES), before)


@both_scorers
def test_clone_pickle_and_pandas_output(scorer):
    pool, queries = train_test_split(X, random_state=0)
    fitted = scorer(8).set_output(transform="pandas").fit(pool)
    with pytest.raises(NotFittedError):
        clone(fitted).transform(queries)
    table = fitted.transform(queries)
    assert list(table) == list(clone(fitted).fit_transform(pool)) == ["a_vs_b", "a_vs_c"]
    assert pickle.loads(pickle.dumps(fitted)).transform(queries).equals(table)
    assert type(fitted.score_samples(queries)) is np.ndarray


def test_scorers_compose_in_a_feature_union():
    union = make_union(NeighborhoodAgreement(8), LatentAgreementScorer(8))
    table = union.set_output(transform="pandas").fit(POOL).transform(QUERIES)
    expected = LatentAgreementScorer(8).fit(POOL).transform(QUERIES)[:, 1]
    np.testing.assert_array_equal(table["latentagreementscorer__a_vs_c"], expected)


def test_grid_search_selects_the_k_nearest_to_that_of_the_target():
    target = NeighborhoodAgreement(20).fit_transform(X).mean(axis=1)
    model = make_pipeline(NeighborhoodAgreement(), LinearRegression())
    search = GridSearchCV(model, {"neighborhoodagreement__n_neighbors": [1, 16]}, n_jobs=2)
    assert search.fit(X, target).best_params_ == {"neighborhoodagreement__n_neighbors": 16}
    assert cross_val_score(search.best_estimator_, X, target).mean() == search.best_score_ > 0.5
