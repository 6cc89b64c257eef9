import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from rashomon_rep import NeighborhoodAgreement
from rashomon_rep.regression import DisagreementRegressor, LandmarkRegressor, NeuralRegressor
from rashomon_rep.regression.landmark_network import forward, initialize_weights, select_top_k
from rashomon_rep.regression.landmark_training import AdamW, backward
from rashomon_rep.regression.landmarks import _initialize_landmarks
from rashomon_rep.regression.streaming import Dataset, RowReader
from rashomon_rep.regression.targets import measure_with_mixup
from tests.synthetic import make_views


def test_default_has_lower_test_error_than_neural_regressor():
    X, _ = make_views(1000)
    pool, test = X[:400], X[400:]
    measured = 1 - NeighborhoodAgreement().fit(pool).score_samples(test)
    default_output, paper_output = (
        DisagreementRegressor(regressor=regressor, random_state=0).fit(pool).predict(test)
        for regressor in (None, NeuralRegressor())
    )
    assert 1 - r2_score(measured, default_output) < 0.75 * (
        1 - np.corrcoef(measured, paper_output)[0, 1] ** 2
    )


def test_mixup_samples_are_aligned_and_normalized(rng):
    X, _ = make_views(80)
    # With a rotated copy as the third view, its agreement shows that the samples are aligned.
    X = X.assign(c=X["a"] @ np.linalg.qr(rng.normal(size=(16, 16))).Q)
    scorer = NeighborhoodAgreement(10).fit(X)
    targets, mixup = measure_with_mixup(scorer, X, "a", rng)
    np.testing.assert_allclose(targets[:, 0], 1 - scorer.score_samples(X))
    np.testing.assert_allclose(targets[:, 1:3], 1 - scorer.transform(X))
    assert mixup.y[:, 2].mean() < 1e-3 < 0.1 < mixup.y[:, 1].mean()
    rows = mixup.X.read(mixup.rows)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-5)
    assert (rows @ normalize(X["a"]).T).max() < 0.999


@pytest.mark.parametrize(("n_distinct", "n_copies"), [(1, 1), (1, 60), (2, 1), (9, 20), (60, 1)])
def test_no_training_row_is_stored(rng, n_distinct, n_copies):
    X = normalize(rng.normal(size=(n_distinct, 24))).repeat(n_copies, axis=0)
    weights = LandmarkRegressor(random_state=0).fit(X, rng.uniform(size=len(X))).weights_
    unprojected = weights["landmarks.weight"] @ np.linalg.pinv(weights["projection.weight"]).T
    stored = np.vstack(
        [weights["centre"], weights["projection.weight"], weights["centre"] + unprojected]
    )
    assert np.abs(normalize(stored) @ X.T).max() < 0.95


@pytest.mark.parametrize("width", [16, 3072, 8192])
def test_size_is_bounded(rng, width):
    # Only the initial weights are built, from a pool of a million that repeats 130 rows.
    rows = rng.normal(size=(130, width)).astype(np.float32)
    reader = RowReader((10**6, width), lambda indices: rows)
    center, axes, _ = _initialize_landmarks(
        Dataset(reader, np.zeros((1, 1)), np.arange(10**6)), rng
    )
    weights = initialize_weights(center, axes, np.ones((4096, len(axes))), 1, rng)
    assert len(pickle.dumps(weights)) < 4.9 * 2**20


def forward_in_torch(weights, x):
    """A reference implementation of the network, for autograd."""

    def linear(name, x):
        return torch.nn.functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    z = linear("projection", x - weights["centre"])
    scores, indices = linear("landmarks", z).topk(min(32, len(weights["values"])))
    gaps = scores - scores.mean(1, keepdim=True)
    attention = (4 * gaps).softmax(1)
    values = torch.einsum("nk,nkv->nv", attention - attention[:, -1:], weights["values"][indices])
    hidden = linear("input", torch.cat([4 * values, 8 * gaps, z], 1)).relu()
    return linear("output", hidden + linear("hidden", hidden).relu())


def make_random_network(rng, n_landmarks):
    center, axes, landmarks = (rng.normal(0, 0.4, s) for s in [7, (5, 7), (n_landmarks, 5)])
    weights = initialize_weights(center, axes, landmarks, 3, rng)
    return weights, {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}


@pytest.mark.parametrize(("n_landmarks", "n_rows"), [(1, 9), (20, 1), (90, 1), (90, 40)])
def test_gradients_equal_autograd(rng, n_landmarks, n_rows):
    weights, tensors = make_random_network(rng, n_landmarks)
    x, errors = (rng.standard_normal((n_rows, width), np.float32) for width in (7, 3))
    activations, expected = forward(weights, x), forward_in_torch(tensors, torch.tensor(x))
    np.testing.assert_allclose(activations.output, expected.detach(), atol=1e-5)
    expected.backward(torch.tensor(errors))
    gradients = backward(weights, activations, errors)
    assert gradients.keys() == weights.keys() - {"centre"}
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, tensors[name].grad, atol=1e-4, err_msg=name)


def test_adamw_matches_torch(rng):
    weights, tensors = make_random_network(rng, 20)
    optimizer = AdamW(weights, 10)
    reference = torch.optim.AdamW([tensors["values"]], weight_decay=0.2)
    for rate in [2e-3, *np.linspace(8.5, 0.5, 9) / 9 * 4e-3]:
        halves = rng.standard_normal((2, 20, 32), np.float32)
        optimizer.step(*({"values": half} for half in halves))
        tensors["values"].grad, reference.param_groups[0]["lr"] = torch.tensor(sum(halves)), rate
        reference.step()
    np.testing.assert_allclose(weights["values"], tensors["values"].detach(), atol=1e-6)


@pytest.mark.parametrize("n_levels", [3, 10**6])
def test_select_top_k_matches_sorting_with_ties(rng, n_levels):
    scores = rng.integers(n_levels, size=(6, 50)).astype(np.float32)
    top, indices = select_top_k(scores, 8)
    np.testing.assert_array_equal(top, -np.sort(-scores)[:, :8])
    np.testing.assert_array_equal(top, np.take_along_axis(scores, indices, 1))
    assert all(len(set(row)) == 8 for row in indices)


def test_output_is_continuous(rng):
    X = rng.normal(size=(600, 5)).astype(np.float32)
    model = LandmarkRegressor(random_state=0).fit(X, np.sin(3 * X[:, 0]))
    assert np.abs(np.diff(model.predict(np.linspace(X[0], X[1], 20_000)))).max() < 2e-3


def test_default_fit_does_not_import_torch():
    code = """
import sys, numpy, rashomon_rep
X = numpy.random.default_rng(0).normal(size=(60, 8))
rashomon_rep.DisagreementRegressor().fit({"a": X, "b": X[:, 1:]})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_signal_outside_the_principal_components_is_learned(rng):
    X = rng.normal(size=(3500, 200)) * np.linspace(1, 0.7, 200)
    model = LandmarkRegressor(random_state=0).fit(X[:3000], X[:3000, -1])
    baseline = make_pipeline(PCA(128), Ridge()).fit(X[:3000], X[:3000, -1])
    test = X[3000:], X[3000:, -1]
    assert model.score(*test) > baseline.score(*test) + 0.4


def test_random_and_constant_targets_predict_the_mean(rng):
    X, noise = rng.normal(size=(1000, 32)), rng.uniform(size=1000)
    model = LandmarkRegressor(random_state=0)
    assert model.fit(X[:500], noise[:500]).score(X[500:], noise[500:]) > -0.1
    np.testing.assert_allclose(model.fit(X[:50], np.full(50, 0.3)).predict(X), 0.3)
