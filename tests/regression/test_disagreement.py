import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views
from rashomon_rep.regression import DisagreementRegressor, NeuralRegressor
from tests.synthetic import make_views

VIEWS, LABELS = make_views(260)
POOL, QUERIES = VIEWS[:200], VIEWS[200:]
MEASURED = 1 - NeighborhoodAgreement().fit(POOL).score_samples(POOL)


def make_ridge_model(agreement=None, **options):
    return DisagreementRegressor(agreement, regressor=Ridge(), **options)


def predict_with_ridge(anchor, disagreement, queries):
    return Ridge().fit(normalize(anchor), disagreement).predict(normalize(queries)).clip(0, 1)


@pytest.fixture(scope="module")
def fitted():
    return DisagreementRegressor(random_state=0).fit(POOL)


@pytest.mark.parametrize(
    ("scorer", "anchor", "name"),
    [
        (NeighborhoodAgreement(), None, "a"),
        (LatentAgreementScorer(10, anchor="b"), None, "b"),
        (NeighborhoodAgreement(10, anchor=None, views=["b", "c"]), "a", "a"),
        (NeighborhoodAgreement(10, exclude_self=False), -1, "c"),
    ],
)
def test_fit_regresses_scorer_disagreement_on_normalized_anchor(scorer, anchor, name):
    model = make_ridge_model(scorer, anchor=anchor).fit(POOL, LABELS[:200])
    assert model.anchor_ == name
    assert not hasattr(scorer, "pairs_")
    targets = 1 - clone(scorer).fit(POOL).score_samples(POOL)
    np.testing.assert_allclose(
        model.predict(QUERIES), predict_with_ridge(POOL[name], targets, QUERIES[name]), 1e-4
    )


def test_anchor_is_passed_to_the_default_scorer():
    expected = make_ridge_model(NeighborhoodAgreement(anchor="b")).fit(POOL).predict(QUERIES)
    np.testing.assert_array_equal(make_ridge_model(anchor="b").fit(POOL).predict(QUERIES), expected)


def test_a_frozen_scorer_measures_against_its_own_pool():
    scorer = NeighborhoodAgreement(10).fit(POOL)
    model = clone(make_ridge_model(FrozenEstimator(scorer))).fit(QUERIES)
    targets = 1 - scorer.score_samples(QUERIES)
    np.testing.assert_allclose(
        model.predict(POOL), predict_with_ridge(QUERIES["a"], targets, POOL["a"]), 1e-4
    )
    assert model.score(QUERIES) == model.score(QUERIES["a"], targets)


@pytest.mark.parametrize(
    "agreement",
    [
        FrozenEstimator(NeighborhoodAgreement(anchor=None, views=["b", "c"]).fit(POOL)),
        LatentAgreementScorer(20, measure="cka"),
    ],
)
def test_the_default_regressor_learns_from_any_scorer(agreement):
    model = DisagreementRegressor(agreement, anchor="a", random_state=0).fit(POOL)
    measured = 1 - clone(agreement).fit(POOL, None).score_samples(QUERIES)
    ridge = make_ridge_model(agreement, anchor="a").fit(POOL)
    assert model.score(QUERIES, measured) > max(0, ridge.score(QUERIES, measured))


def test_output_methods_are_consistent_and_clipped(fitted):
    disagreement = fitted.predict(QUERIES)
    assert disagreement.shape == (60,)
    np.testing.assert_array_equal(fitted.score_samples(QUERIES), 1 - disagreement)
    np.testing.assert_array_equal(fitted.transform(QUERIES), disagreement[:, None])
    assert fitted.predict(QUERIES[:0]).shape == (0,)
    unregularized = DisagreementRegressor(regressor=Ridge(0)).fit(
        [[1, 0], [1, 0.1], [1, -0.1]], [0, 1, 0]
    )
    np.testing.assert_array_equal(unregularized.predict([[1, 1], [1, 0.01 - 0.05]]), [1, 0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a,
        lambda a: 1e-25 * a.astype(">f8", order="F"),
        lambda a: a.tolist(),
        lambda a: pd.DataFrame(a).add_prefix("z"),
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: {"other": a[:, :2], "logits": a, "a": a},
    ],
)
def test_prediction_is_independent_of_anchor_input_type(fitted, convert):
    np.testing.assert_allclose(
        fitted.predict(convert(QUERIES["a"])), fitted.predict(QUERIES), atol=1e-6
    )


def test_single_array_is_fitted_on_y():
    model = make_ridge_model().fit(POOL["a"], MEASURED)
    assert model.anchor_ is None
    np.testing.assert_allclose(
        model.predict({"z": QUERIES["a"]}), make_ridge_model().fit(POOL).predict(QUERIES)
    )
    with pytest.raises(ValueError, match="cannot tell which"):
        model.predict(QUERIES)
    named = make_ridge_model(anchor="a").fit(POOL["a"], MEASURED)
    np.testing.assert_array_equal(named.predict(QUERIES), model.predict(QUERIES["a"]))
    table = pd.DataFrame(POOL["a"]).add_prefix("z")
    with pytest.raises(ValueError, match="feature names"):
        model.fit(table, MEASURED).predict(table.add_prefix("other_"))
    with pytest.raises(ValueError, match="different orders"):
        model.fit(table, pd.Series(MEASURED)[::-1])


def test_validation_rows_are_measured_or_given():
    model = DisagreementRegressor(regressor=NeuralRegressor(hidden_size=8), random_state=0)
    measured = 1 - NeighborhoodAgreement().fit(POOL).score_samples(QUERIES)
    for X, y, X_val, y_val in [
        (POOL, None, QUERIES, LABELS[200:]),
        (POOL, None, QUERIES["a"], measured),
        (POOL["a"], MEASURED, QUERIES["a"], measured),
    ]:
        errors = model.fit(X, y, X_val=X_val, y_val=y_val).predict(X_val) - measured
        assert model.regressor_.validation_mae_.min() == pytest.approx(abs(errors).mean(), 1e-4)
    with pytest.raises(ValueError, match="y_val must give their disagreement"):
        model.fit(POOL, X_val=QUERIES["a"])
    with pytest.raises(ValueError, match="takes no validation rows"):
        make_ridge_model().fit(POOL, X_val=QUERIES)
    assert (
        DisagreementRegressor(random_state=0).fit(POOL, X_val=QUERIES).score(QUERIES, measured)
        > 0.3
    )


def test_invalid_input_error_names_the_cause(fitted):
    with_nan = np.tile(QUERIES["a"], (20, 1))
    with_nan[700] = np.nan
    for call, message in [
        (lambda: fitted.predict(QUERIES["b"]), "24 features.*16 features.*'a'"),
        (lambda: fitted.predict(QUERIES.select(["b", "c"])), "no embedding named 'a'"),
        (lambda: fitted.predict(QUERIES["a"][0]), "reshape"),
        (lambda: fitted.predict(QUERIES["a"].reshape(-1, 2, 8)), "Pool token"),
        (lambda: fitted.predict({"a": with_nan}), "Row 700 of view 'a' contains NaN"),
        (lambda: fitted.score(QUERIES), "keeps no pool"),
        (lambda: fitted.score(QUERIES, LABELS[200:] % 2), "not class labels"),
        (lambda: make_ridge_model().fit(POOL["a"]), "requires y"),
        (lambda: make_ridge_model().fit(POOL["a"], LABELS[:200]), r"in \[0, 1\]"),
        (lambda: make_ridge_model().fit(POOL["a"], MEASURED[1:]), "200 rows, got 199"),
        (lambda: make_ridge_model(NeighborhoodAgreement(anchor=None)).fit(POOL), "no anchor"),
        (lambda: make_ridge_model("overlap").fit(POOL), "agreement must be"),
        (lambda: DisagreementRegressor(regressor="mlp").fit(POOL), "regressor must be"),
        (lambda: make_ridge_model(device="cuda:99").fit(POOL), "cuda:99"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(QUERIES)


def test_random_state_propagates_to_nested_regressors(fitted):
    np.testing.assert_array_equal(clone(fitted).fit(POOL).predict(QUERIES), fitted.predict(QUERIES))
    forest = make_pipeline(StandardScaler(), RandomForestRegressor(3))
    model = DisagreementRegressor(regressor=forest, random_state=0)
    np.testing.assert_array_equal(
        model.fit(POOL).predict(QUERIES), model.fit(POOL).predict(QUERIES)
    )
    assert forest[-1].random_state is None


def test_pickle_excludes_the_pool(fitted):
    saved = pickle.dumps(fitted)
    assert b"rashomon_rep.agreement" not in saved
    assert b"rashomon_rep.views" not in saved
    np.testing.assert_array_equal(pickle.loads(saved).predict(QUERIES), fitted.predict(QUERIES))


def test_feature_union_and_pandas_output_are_supported(fitted):
    union = FeatureUnion([("frozen", FrozenEstimator(fitted)), ("ridge", make_ridge_model())])
    pipeline = clone(make_pipeline(union, LogisticRegression())).fit(POOL, LABELS[:200])
    expected = np.c_[fitted.predict(QUERIES), make_ridge_model().fit(POOL).predict(QUERIES)]
    np.testing.assert_allclose(pipeline[0].transform(QUERIES), expected)
    names = ["frozen__disagreement", "ridge__disagreement"]
    assert list(pipeline[0].get_feature_names_out()) == names
    model = make_ridge_model().set_output(transform="pandas")
    assert list(model.fit_transform(POOL).columns) == ["disagreement"]
    assert list(model.transform(pd.DataFrame(QUERIES["a"][:2], ["x", "y"])).index) == ["x", "y"]
    assert isinstance(model.score_samples(QUERIES), np.ndarray)


def test_grid_search_score_matches_cross_validation():
    scorer = FrozenEstimator(NeighborhoodAgreement().fit(POOL))
    model = DisagreementRegressor(scorer, regressor=KNeighborsRegressor())
    grid = {"regressor__n_neighbors": [130, 5]}
    search = GridSearchCV(model, grid, cv=3, n_jobs=2, error_score="raise").fit(Views(POOL))
    assert search.best_params_ == {"regressor__n_neighbors": 5}
    scores = cross_val_score(search.best_estimator_, POOL["a"], MEASURED, cv=3)
    assert scores.mean() == pytest.approx(search.best_score_, abs=1e-5)


def test_an_all_zero_row_gets_maximal_disagreement(fitted):
    rows = QUERIES["a"].copy()
    expected = fitted.predict(rows)
    rows[3], expected[3] = 0, 1
    np.testing.assert_allclose(fitted.predict(rows), expected, atol=1e-6)


def test_the_anchor_columns_match_by_name():
    table = pd.DataFrame(QUERIES["a"]).add_prefix("dim_")
    from_views = DisagreementRegressor(NeighborhoodAgreement(5), regressor=Ridge())
    from_views.fit(QUERIES.assign(a=table))
    from_table = DisagreementRegressor(regressor=Ridge()).fit(table, from_views.predict(table))
    for regressor in (from_views, from_table):
        np.testing.assert_allclose(
            regressor.predict(table.iloc[:, ::-1]), regressor.predict(table), atol=1e-6
        )
