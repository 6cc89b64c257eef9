"""A loaded estimator has the same outputs as the saved one."""

import pickle
import subprocess
import sys
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from distributed import Client
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union

from rashomon_rep import (
    AgreementTemperatureScaler,
    DisagreementRegressor,
    FailureDetector,
    LatentAgreementScorer,
    NeighborhoodAgreement,
    Views,
    config_context,
    load,
    save,
)
from rashomon_rep.neighbors import DaskBackend
from rashomon_rep.neighbors.pool import Pool
from tests.persistence.files import list_pool_members
from tests.persistence.samples import CLASSES, compute_outputs, load_sample, make_small_network
from tests.synthetic import make_views


def assert_same_outputs(actual, expected, X, labels=None):
    expected_outputs = compute_outputs(expected, X, labels)
    assert expected_outputs
    np.testing.assert_equal(compute_outputs(actual, X, labels), expected_outputs)


def test_round_trip_outputs_are_bit_identical(samples, data, path):
    def round_trip(estimator):
        save(estimator, path)
        return load_sample(path)

    for estimator in samples.values():
        loaded = round_trip(estimator)
        assert type(loaded) is type(estimator)
        assert_same_outputs(loaded, estimator, *data[2])
        assert_same_outputs(round_trip(loaded), estimator, *data[2])
        assert_same_outputs(pickle.loads(pickle.dumps(loaded)), estimator, *data[2])


def test_loaded_scorer_matches_its_pool_rows(samples, data, round_trip):
    scorer, pool = samples["scorer"], data[0][0]
    loaded = round_trip(scorer)
    np.testing.assert_array_equal(loaded.find_in_pool(pool), np.arange(len(pool)))
    np.testing.assert_array_equal(loaded.kneighbors()[1]["b"], scorer.kneighbors()[1]["b"])
    np.testing.assert_array_equal(clone(loaded).fit_transform(pool), scorer.transform(pool))
    assert repr(loaded) == repr(scorer)


@pytest.mark.parametrize(
    "convert",
    [list, tuple, pd.Series, pd.Index, pd.Categorical, pl.Series, lambda a: a.astype(object)],
)
def test_classes_round_trip_in_any_container(convert, data, round_trip):
    X, y = data[1]
    X = X.assign(score=np.linspace(0, 1, len(X)))
    scaler = AgreementTemperatureScaler("score", classes=convert(CLASSES)).fit(X, y)
    loaded = round_trip(scaler)
    assert list(loaded.classes) == list(CLASSES)
    assert_same_outputs(loaded, scaler, X)
    assert_same_outputs(clone(loaded).fit(X, y), scaler, X)


def test_numpy_torch_and_range_parameters_round_trip(data, round_trip, rng):
    X, y = data[1]
    network = make_small_network().set_params(
        epochs=np.int64(1), device=torch.device("cpu"), random_state=np.random.default_rng(1)
    )
    loaded = round_trip(network.fit(X["a"], rng.random(len(X))))
    assert (loaded.epochs, loaded.device) == (1, "cpu")
    np.testing.assert_equal(loaded.predict(X["a"]), network.predict(X["a"]))
    scaler = AgreementTemperatureScaler(
        reference=data[0][0], classes=torch.arange(4), n_neighbors_grid=range(3, 6)
    )
    loaded = round_trip(scaler.fit(X, np.argmax(y[:, None] == CLASSES, axis=1)))
    assert (loaded.classes.tolist(), loaded.n_neighbors_grid) == ([0, 1, 2, 3], [3, 4, 5])


def test_infinite_threshold_round_trips(data, round_trip):
    detector = FailureDetector(data[0][0], classes=CLASSES, max_risk=1e-4)
    with pytest.warns(UserWarning, match="risk"):
        detector.fit(*data[1])
    assert round_trip(detector).threshold_ == np.inf


def test_set_output_and_column_names_round_trip(data, round_trip, rng):
    pool = data[0][0]
    union = make_union(NeighborhoodAgreement(5), LatentAgreementScorer(5))
    union.set_output(transform="pandas").fit(pool)
    pd.testing.assert_frame_equal(round_trip(union).transform(pool), union.transform(pool))
    table = pd.DataFrame(pool["a"], columns=list("uvwxyz"))
    loaded = round_trip(DisagreementRegressor(regressor=Ridge()).fit(table, rng.random(len(table))))
    np.testing.assert_allclose(loaded.predict(table[list("vuwxyz")]), loaded.predict(table))


def test_nested_third_party_estimators_round_trip(data, round_trip):
    (pool, pool_labels), (X, y), (new, _) = data
    pool, X, new = (views.select(["a", "b", "c"]) for views in (pool, X, new))
    classifier = FrozenEstimator(LogisticRegression(alpha=1e3).fit(pool["b"], pool_labels))
    regressor = DisagreementRegressor(regressor=make_pipeline(PCA(3), make_small_network()))
    for estimator in (
        AgreementTemperatureScaler(regressor, reference=pool, estimator=classifier),
        FailureDetector(pool, estimator=classifier),
        make_pipeline(NeighborhoodAgreement(5), "passthrough", PCA(1)),
    ):
        assert_same_outputs(round_trip(estimator.fit(X, y)), estimator, new)


def test_a_pool_is_stored_once_and_only_where_prediction_needs_it(samples, data, path):
    frozen = FrozenEstimator(samples["scorer"])
    regressor = samples["shipped_scaler"].agreement_
    unfitted_regressor = DisagreementRegressor(regressor=Ridge())
    for estimator, n_views in [
        (samples["scaler"], 3),
        (samples["detector"], 3),
        (samples["union"], 3),
        (AgreementTemperatureScaler(frozen, classes=CLASSES).fit(*data[1]), 3),
        (make_union(regressor, frozen), 3),
        (make_union(frozen, NeighborhoodAgreement(5)).fit(data[1][0]), 6),
        (regressor, 0),
        (samples["shipped_scaler"], 0),
        (clone(samples["scaler"]).set_params(agreement=unfitted_regressor).fit(*data[1]), 0),
    ]:
        save(estimator, path)
        assert len(list_pool_members(path)) == n_views
        content, raw_row = path.read_bytes(), data[0][0]["b"][0]
        unit_row = samples["scorer"]._pool.indexes["b"].take(slice(1))
        assert raw_row.tobytes() not in content
        assert content.count(unit_row.tobytes()) == bool(n_views)
        assert_same_outputs(load(path), estimator, data[2][0])


def test_refit_without_the_pool_names_the_missing_parameter(samples, data, round_trip):
    for name in ("scaler", "detector"):
        with pytest.raises(ValueError, match="reference"):
            round_trip(samples[name]).fit(*data[1])
        refitted = round_trip(samples[name]).set_params(reference=data[0][0]).fit(*data[1])
        assert_same_outputs(refitted, samples[name], data[2][0])
    with pytest.raises(ValueError, match=r"pool was not saved.*set_params"):
        round_trip(samples["shipped_scaler"].agreement_.estimator).fit(data[1][0])


def test_sparse_views_and_column_names_round_trip(data, round_trip):
    def convert(X, columns="uvwxyz"):
        sparse = csr_array(X["b"] * (X["b"] > X["b"].min(axis=1, keepdims=True)))
        return Views(a=pd.DataFrame(X["a"], columns=list(columns)), b=sparse)

    scorer = NeighborhoodAgreement(5).fit(convert(data[0][0]))
    loaded = round_trip(scorer)
    assert_same_outputs(loaded, scorer, convert(data[2][0]))
    assert loaded._pool.column_names == {"a": tuple("uvwxyz")}


def test_peak_memory_is_below_pool_size(path, monkeypatch):
    pool, _ = make_views(8000, {"a": 256, "b": 256})
    scorer = NeighborhoodAgreement(5).fit(pool)
    restored_rows, restore = {}, Pool.restore
    monkeypatch.setattr(
        Pool, "restore", lambda rows, *rest: restored_rows.update(rows) or restore(rows, *rest)
    )
    tracemalloc.start()
    try:
        with config_context(working_memory=8):
            save(scorer, path)
            loaded = load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pool["a"].nbytes / 4
    for rows in restored_rows.values():
        assert not rows.flags.writeable
        assert rows.ctypes.data % 64 == 0
    np.testing.assert_equal(loaded.transform(pool[:50]), scorer.transform(pool[:50]))


def test_loaded_pool_is_unaffected_by_a_later_save(samples, data, round_trip, path):
    loaded, X = round_trip(samples["scorer"]), data[2][0]
    save(clone(loaded).fit(data[1][0]), path)
    in_workers = joblib.Parallel(2, max_nbytes=0)([joblib.delayed(loaded.transform)(X)])
    for result in (loaded.transform(X), *in_workers):
        np.testing.assert_equal(result, samples["scorer"].transform(X))


def test_dask_backend_is_saved_as_its_local_backend(data, round_trip):
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback) as client:
        scaler = AgreementTemperatureScaler(
            reference=data[0][0], classes=CLASSES, backend=DaskBackend(client)
        )
        expected = scaler.fit(*data[1]).predict_proba(data[2][0])
        loaded = round_trip(scaler)
    assert loaded.backend == loaded.agreement_.backend == "auto"
    np.testing.assert_equal(loaded.predict_proba(data[2][0]), expected)


def test_a_regressor_and_scaler_predict_without_torch_or_faiss(samples, data, tmp_path):
    X, y = data[1]
    classifier = FrozenEstimator(LogisticRegression(alpha=1e3).fit(data[0][0]["a"], data[0][1]))
    network = FrozenEstimator(DisagreementRegressor(regressor=make_small_network()).fit(X))
    with_skops = AgreementTemperatureScaler(network, estimator=classifier).fit(Views(a=X["a"]), y)
    save(samples["shipped_scaler"], tmp_path / "plain")
    save(with_skops, tmp_path / "with_skops")
    np.savez(tmp_path / "rows", a=X["a"], logits=X["logits"])
    code = """
import sys, numpy, rashomon_rep
rows = dict(numpy.load("rows.npz"))
plain = rashomon_rep.load("plain").predict_proba(rows)
assert "skops" not in sys.modules
numpy.save("proba", [plain, rashomon_rep.load("with_skops").predict_proba({"a": rows["a"]})])
assert not {"torch", "faiss", "numba"} & set(sys.modules)
import sklearn.externals.array_api_compat.torch
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    expected = samples["shipped_scaler"].predict_proba(X), with_skops.predict_proba({"a": X["a"]})
    np.testing.assert_allclose(np.load(tmp_path / "proba.npy"), expected, atol=1e-6)


def test_saving_an_unfitted_estimator_raises(path):
    with pytest.raises(NotFittedError):
        save(NeighborhoodAgreement(), path)
    assert not list(path.parent.iterdir())
