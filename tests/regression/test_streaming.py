"""Behavior that LandmarkRegressor and NeuralRegressor have in common."""

import pickle
import random
import subprocess
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from threadpoolctl import threadpool_limits

from rashomon_rep import config_context
from rashomon_rep.regression import DisagreementRegressor, LandmarkRegressor, NeuralRegressor
from tests.synthetic import make_views


@pytest.fixture(params=[LandmarkRegressor(), NeuralRegressor(hidden_size=16, epochs=2)], ids=type)
def regressor(request):
    return clone(request.param).set_params(random_state=0)


@pytest.fixture
def data(rng):
    return rng.normal(size=(120, 8)).astype(np.float32), rng.uniform(size=120)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_fit_is_independent_of_grad_mode_and_autocast(regressor, data, context):
    expected = clone(regressor).fit(*data).predict(data[0])
    with context("cpu") if context is torch.autocast else context():
        np.testing.assert_array_equal(regressor.fit(*data).predict(data[0]), expected)
        assert torch.is_autocast_enabled("cpu") or not torch.is_grad_enabled()


def test_fit_does_not_modify_global_rng_state_or_inputs(regressor, data):
    def get_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return pickle.dumps((numpy_state, random.getstate(), torch.get_rng_state().numpy(), data))

    before = get_state()
    first, second = (regressor.set_params(random_state=None).fit(*data).weights_ for _ in range(2))
    assert get_state() == before
    assert not np.array_equal(first["output.weight"], second["output.weight"])


def test_a_gpu_fitted_model_predicts_without_torch(regressor, data, tmp_path):
    model = DisagreementRegressor(regressor=regressor).fit(*data)
    model.device = "cuda:0"
    if isinstance(regressor, NeuralRegressor):
        model.regressor_.device = "cuda:0"
    (path := tmp_path / "model").write_bytes(pickle.dumps((model, data[0], model.predict(data[0]))))
    code = """
import pickle, sys
model, X, expected = pickle.load(open(sys.argv[1], "rb"))
assert abs(model.predict(X) - expected).max() < 1e-6
assert not {"torch", "numba", "faiss"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_prediction_is_independent_of_batch_size(regressor, data, rng):
    regressor.fit(*data)
    X = rng.normal(size=(1100, 8))
    actual = [regressor.predict(X[row : row + 1])[0] for row in range(0, 1100, 7)]
    np.testing.assert_allclose(regressor.predict(X)[::7], actual, atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, torch.tensor, pd.DataFrame, pl.DataFrame, lambda X: da.from_array(X, 64)],
)
def test_streaming_matches_in_memory_fit(regressor, rng, convert):
    X, y = rng.random((130, 1024), np.float32), rng.uniform(size=130)
    model = DisagreementRegressor(regressor=regressor)
    expected = model.fit(X, y).predict(X)
    with config_context(working_memory=1):
        np.testing.assert_array_equal(model.fit(convert(X), y).predict(convert(X)), expected)


def test_float16_memory_maps_match_in_memory_arrays(tmp_path):
    X, _ = make_views(120, {"a": 1024, "b": 1024})
    for name, array in X.items():
        np.save(tmp_path / f"{name}.npy", array.astype(np.float16))
    maps = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in X.names}
    model = DisagreementRegressor(random_state=0)
    expected = model.fit({name: np.array(a, np.float32) for name, a in maps.items()}).predict(X)
    with config_context(working_memory=1):
        np.testing.assert_allclose(model.fit(maps).predict(X), expected, atol=1e-6)


def test_each_chunk_of_a_dask_array_is_computed_once(regressor, rng):
    X, y = rng.random((130, 1024), np.float32), rng.uniform(size=130)
    computed = []

    def record_chunk(chunk):
        computed.append(len(chunk))
        return chunk

    lazy = da.from_array(X, (65, -1)).map_blocks(record_chunk, meta=X[:0], name="counted")
    with config_context(working_memory=1):
        DisagreementRegressor(regressor=regressor).fit(lazy, y)
    assert len(computed) == 2


def test_landmark_fit_is_independent_of_thread_count(data):
    expected = LandmarkRegressor(random_state=0).fit(*data).predict(data[0])
    with threadpool_limits(1):
        actual = LandmarkRegressor(random_state=0).fit(*data).predict(data[0])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_peak_memory_is_below_memory_map_size(regressor, data, rng, tmp_path, monkeypatch):
    for name, size in {
        "_MAX_LANDMARKS": 64,
        "_SAMPLE_ROWS": 256,
        "_MIN_EPOCHS": 1,
        "_MIN_SAMPLES_SEEN": 1,
    }.items():
        monkeypatch.setattr(f"rashomon_rep.regression.landmarks.{name}", size)
    np.save(tmp_path / "X.npy", rng.random((20_000, 512), np.float32).astype(np.float16))
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r"), rng.uniform(size=20_000)
    regressor.fit(*data)
    tracemalloc.start()
    with config_context(working_memory=16):
        regressor.fit(X, y)
        DisagreementRegressor(regressor=regressor).fit(X, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < X.nbytes


def test_tensors_are_read_as_arrays(regressor, data):
    X, y = torch.tensor(data[0], dtype=torch.bfloat16, requires_grad=True), torch.tensor(data[1])
    clean = X.detach().float().numpy()
    expected = clone(regressor).fit(clean, data[1]).predict(clean)
    np.testing.assert_array_equal(regressor.fit(X, y).predict(X), expected)


def test_invalid_input_raises(regressor, data):
    X, y = data
    with pytest.raises(ValueError, match=r"X_val and y_val must both be set.*y_val=None"):
        regressor.fit(X, y, X_val=X)
    with pytest.raises(ValueError, match="X has 7 features"):
        regressor.fit(X, y, X_val=X[:, 1:], y_val=y)
    with pytest.raises(ValueError, match="NaN"):
        regressor.fit(np.where(X > 2, np.nan, X), y)
    with pytest.raises(NotFittedError):
        regressor.predict(X)
