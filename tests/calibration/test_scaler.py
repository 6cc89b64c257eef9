"""The scaler with real scorers and classifiers, and in scikit-learn's meta-estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from rashomon_rep import Views
from rashomon_rep.agreement import LatentAgreementScorer, NeighborhoodAgreement
from rashomon_rep.calibration import AgreementTemperatureScaler as Scaler
from rashomon_rep.metrics import failure_scorer
from rashomon_rep.regression import DisagreementRegressor

EMBEDDINGS = ["own", "b", "c"]


def assert_uses_scores_of(scaler, scorer, task):
    """Assert that the scaler equals one fitted on the scorer's precomputed scores."""
    X, X_new = (rows.assign(s=scorer.score_samples(rows)) for rows in (task.X, task.X_new[:50]))
    expected = Scaler("s").fit(X, task.y).predict_proba(X_new)
    np.testing.assert_allclose(scaler.predict_proba(task.X_new[:50]), expected, atol=1e-6)


def test_default_chooses_k_by_failure_auroc(task):
    scaler = Scaler(reference=task.pool).fit(task.X, task.y)
    grid = [10, 20, 50, 100, 200, 500]
    correct = task.classifier.predict(task.X["own"]) == task.y
    aurocs = []
    for k in grid:
        at_k = Scaler(LatentAgreementScorer(k), reference=task.pool).fit(task.X, task.y)
        aurocs.append(roc_auc_score(correct, at_k.score_samples(task.X)))
    assert scaler.grid_results_["n_neighbors"].tolist() == grid
    np.testing.assert_allclose(scaler.grid_results_["auroc"], aurocs)
    assert scaler.n_neighbors_ == scaler.agreement_.n_neighbors == grid[np.argmax(aurocs)]
    assert_uses_scores_of(scaler, LatentAgreementScorer(scaler.n_neighbors_).fit(task.pool), task)


def test_ties_select_the_smaller_k(task):
    pool, X = (rows.assign(b=rows["own"], c=rows["own"]) for rows in (task.pool, task.X))
    assert Scaler(reference=pool, n_neighbors_grid=[30, 7, 9]).fit(X, task.y).n_neighbors_ == 7


def test_a_zero_row_gets_the_highest_temperature_and_changes_no_other_row(task):
    def clear_first_row(X):
        return X.assign(own=X["own"] * (np.arange(len(X)) > 0)[:, None])

    scaler = Scaler(reference=task.pool).fit(clear_first_row(task.X), task.y)
    temperatures = scaler.predict_temperature(clear_first_row(task.X_new[:50]))
    np.testing.assert_array_equal(temperatures[1:], scaler.predict_temperature(task.X_new[1:50]))
    assert temperatures[0] == pytest.approx(scaler.temperatures_.max())


def test_no_errors_keep_temperature_one_and_the_smallest_k(task):
    with pytest.warns(UserWarning, match="no errors"):
        scaler = Scaler(reference=task.pool).fit(task.X, task.X["logits"].argmax(axis=1))
    assert scaler.temperatures_.tolist() == [1, 1]
    assert scaler.n_neighbors_ == 10


class CentroidScorer(BaseEstimator):
    """A user's scorer, with only fit and score_samples."""

    def __init__(self, n_neighbors=5):
        self.n_neighbors = n_neighbors

    def fit(self, X):
        self.center_ = X["b"][: self.n_neighbors].mean(axis=0)
        return self

    def score_samples(self, X):
        return 1 / (1 + np.linalg.norm(X["b"] - self.center_, axis=1))


@pytest.mark.parametrize(
    "scorer", [NeighborhoodAgreement(), LatentAgreementScorer(measure="cka"), CentroidScorer()]
)
def test_a_grid_works_with_any_unfitted_scorer(scorer, task):
    scaler = Scaler(scorer, reference=task.pool, n_neighbors_grid=np.array([5, 20, 600]))
    scaler.fit(task.X, task.y)
    assert scaler.grid_results_["n_neighbors"].tolist() == [5, 20]
    selected = clone(scorer).set_params(n_neighbors=scaler.n_neighbors_)
    assert_uses_scores_of(scaler, selected.fit(task.pool), task)


@pytest.mark.parametrize(
    "agreement", [NeighborhoodAgreement(15), DisagreementRegressor(regressor=Ridge())]
)
def test_unfitted_fitted_and_frozen_agree(agreement, task):
    fitted = clone(agreement).fit(task.pool)
    for scaler in (
        Scaler(agreement, reference=task.pool),
        Scaler(fitted),
        clone(Scaler(FrozenEstimator(fitted))),
    ):
        assert_uses_scores_of(scaler.fit(task.X, task.y), fitted, task)
    assert not hasattr(agreement, "anchor_")


def test_a_frozen_regressor_needs_only_the_anchor(task):
    regressor = DisagreementRegressor(regressor=Ridge()).fit(task.pool)
    scaler = Scaler(FrozenEstimator(regressor)).fit(task.X, task.y)
    anchor_inputs = {"own": task.X_new["own"], "logits": task.X_new["logits"]}
    np.testing.assert_array_equal(
        scaler.predict_proba(anchor_inputs), scaler.predict_proba(task.X_new)
    )


def test_invalid_agreement_and_reference_raise_with_usage(task):
    fitted = NeighborhoodAgreement().fit(task.pool)
    for scaler in (
        Scaler(),
        Scaler(NeighborhoodAgreement()),
        clone(Scaler(fitted)),
        Scaler(fitted, reference=task.pool),
        Scaler(FrozenEstimator(fitted), reference=task.pool),
        Scaler("score", reference=task.pool),
        Scaler(task.pool),
    ):
        with pytest.raises(ValueError, match=r"FrozenEstimator\(fitted_scorer\)"):
            scaler.fit(task.X, task.y)
    with pytest.raises(ValueError, match="n_neighbors_grid needs an unfitted scorer"):
        Scaler(fitted, n_neighbors_grid=[5]).fit(task.X, task.y)
    with pytest.raises(ValueError, match=r"is 10, but a pool of n=8"):
        Scaler(reference=task.pool[:8]).fit(task.X, task.y)


@pytest.mark.parametrize(
    ("agreement", "anchor", "expected"),
    [
        (None, None, "own"),
        (None, "c", "c"),
        (None, 1, "b"),
        (LatentAgreementScorer(), "c", "c"),
        (LatentAgreementScorer(views=["b", "c"]), "c", "c"),
        (LatentAgreementScorer(anchor="b"), None, "b"),
        (LatentAgreementScorer(anchor=1), None, "b"),
        (DisagreementRegressor(regressor=Ridge()), "c", "c"),
        (DisagreementRegressor(NeighborhoodAgreement(anchor="b"), regressor=Ridge()), None, "b"),
    ],
)
def test_anchor_resolution(agreement, anchor, expected, task):
    X = task.X.select(["logits", "c", "own", "b"])
    scaler = Scaler(agreement, reference=task.pool, anchor=anchor).fit(X, task.y)
    assert scaler.anchor_ == scaler.agreement_.anchor_ == expected


def test_calibrating_on_pool_rows_raises(task):
    frozen = FrozenEstimator(LatentAgreementScorer().fit(task.pool))
    for scaler in (
        Scaler(reference=task.pool),
        Scaler(frozen),
        Scaler(DisagreementRegressor(regressor=Ridge()), reference=task.pool),
    ):
        with pytest.raises(ValueError, match=r"held-out set.*pool without them"):
            scaler.fit(task.pool[:200], task.pool_labels[:200])


def test_the_pool_check_is_exact_near_one_half(task):
    with pytest.warns(UserWarning, match="195 of 400"):
        Scaler(reference=task.X[:195]).fit(task.X, task.y)
    with pytest.raises(ValueError, match="About 51%"):
        Scaler(reference=task.X[:205]).fit(task.X, task.y)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_estimator_gives_the_logits_from_the_view_of_its_width(convert, task):
    pool, X = (rows.select(["b", "own", "c"]) for rows in (task.pool, task.X))
    X = X.assign(own=convert(X["own"]))
    scaler = Scaler(reference=pool, estimator=FrozenEstimator(task.classifier)).fit(X, task.y)
    expected = Scaler(reference=task.pool).fit(task.X, task.y).predict_proba(task.X)
    assert scaler.anchor_ == "own"
    np.testing.assert_allclose(scaler.predict_proba(X), expected)


@pytest.mark.parametrize(
    "classifier", [LogisticRegression(), RandomForestClassifier(5, random_state=0)]
)
@pytest.mark.parametrize("names", [list("edcba"), list("nynyn")])
def test_estimator_with_string_classes_and_a_dataframe(classifier, names, task):
    pool_table, table = (
        pd.DataFrame(X["own"], columns=list("uvwxyz")) for X in (task.pool, task.X)
    )
    classifier = clone(classifier).fit(pool_table, np.array(names)[task.pool_labels])
    X, y = task.X.select(EMBEDDINGS).assign(own=table), np.array(names)[task.y]
    scaler = Scaler(reference=task.pool, estimator=classifier).fit(X, y)
    np.testing.assert_array_equal(scaler.predict(X), classifier.predict(table))
    assert -scaler.score(X, y) <= log_loss(y, classifier.predict_proba(table))


def test_invalid_estimators_raise(task):
    def fit(estimator, X=None, **options):
        X = task.X.select(EMBEDDINGS) if X is None else X
        Scaler(reference=task.pool, estimator=estimator, **options).fit(X, task.y)

    with pytest.raises(ValueError, match=r"X\['logits'\] and estimator"):
        fit(task.classifier, task.X)
    with pytest.raises(ValueError, match="got none"):
        fit(None)
    with pytest.raises(ValueError, match=r"any of the views \['own', 'c'\]"):
        fit(task.classifier, Views(own=task.X["own"], c=task.X["own"]))
    with pytest.raises(ValueError, match="takes 6 features"):
        fit(task.classifier, anchor="b")
    with pytest.raises(ValueError, match="reorders"):
        fit(task.classifier, classes=[4, 3, 2, 1, 0])
    with pytest.raises(NotFittedError, match="FrozenEstimator"):
        fit(LogisticRegression())
    for n_classes in (3, 4):
        svc = make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo"))
        with pytest.raises(ValueError, match="one-vs-one"):
            fit(FrozenEstimator(svc.fit(task.pool["own"], task.pool_labels % n_classes)))
    with pytest.raises(ValueError, match="one-vs-one"):
        fit(None, task.X.assign(logits=np.ones((len(task.y), 6))), classes=range(4))


def test_backend_and_device_are_passed_to_the_scorer(task):
    scaler = Scaler(reference=task.pool, backend="numpy", device="cpu").fit(task.X, task.y)
    assert (scaler.agreement_.backend, scaler.agreement_.device) == ("numpy", "cpu")


def test_clone_pickle_freeze_pipeline_and_pandas_output(task):
    X, X_new, y, y_new = train_test_split(task.X, task.y, random_state=0)
    scaler = Scaler(reference=task.pool).fit(X, y)
    assert is_classifier(scaler)
    assert clone(scaler).reference is task.pool
    for copy in (
        clone(scaler).fit(X, y),
        pickle.loads(pickle.dumps(scaler)),
        clone(FrozenEstimator(scaler)).fit(X_new, y_new),
        make_pipeline(FunctionTransformer(Views), clone(scaler)).fit(X, y),
    ):
        np.testing.assert_array_equal(copy.predict_proba(X_new), scaler.predict_proba(X_new))
    table = clone(scaler).set_output(transform="pandas").fit_transform(X, y)
    assert table.columns.tolist() == list("01234")
    np.testing.assert_array_equal(table, scaler.transform(X))


def test_grid_search_and_cross_validation(task):
    X = task.X.select(EMBEDDINGS)
    scaler = Scaler(
        LatentAgreementScorer(), reference=task.pool, estimator=FrozenEstimator(task.classifier)
    )
    grid = {"agreement__n_neighbors": [5, 50]}
    search = GridSearchCV(scaler, grid, cv=2, n_jobs=2, error_score="raise").fit(X, task.y)
    assert search.best_estimator_.n_neighbors_ == search.best_params_["agreement__n_neighbors"]
    losses = cross_val_score(scaler, X, task.y, cv=2, scoring="neg_log_loss")
    assert search.cv_results_["mean_test_score"][1] == pytest.approx(losses.mean())
    assert cross_val_score(scaler, X, task.y, cv=2, scoring=failure_scorer()).min() > 0.7


def test_fit_and_predict_import_no_torch_or_faiss(task, tmp_path):
    regressor = DisagreementRegressor(random_state=0).fit(task.pool)
    scaler = Scaler(FrozenEstimator(regressor)).fit(task.X, task.y)
    anchor_inputs = {"own": task.X_new["own"], "logits": task.X_new["logits"]}
    path = tmp_path / "shipped.pickle"
    path.write_bytes(pickle.dumps((scaler, anchor_inputs, scaler.predict_proba(task.X_new))))
    program = """
import pathlib, pickle, sys, numpy as np
scaler, X, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
np.testing.assert_allclose(scaler.predict_proba(X), expected, atol=1e-6)
from rashomon_rep import Views
from rashomon_rep.calibration import AgreementTemperatureScaler
rng = np.random.default_rng(0)
a = rng.normal(size=(200, 4))
X, y = Views(a=a, b=a[:, :3], logits=a, s=rng.random(200)), rng.integers(4, size=100)
for scaler in AgreementTemperatureScaler("s"), AgreementTemperatureScaler(reference=X[100:]):
    scaler.fit(X[:100], y).predict_proba(X)
assert not {"torch", "faiss"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
