import functools

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch import nn

from rashomon_rep.regression import NeuralRegressor
from rashomon_rep.regression.layers import Layers
from rashomon_rep.regression.networks import ARCHITECTURES
from rashomon_rep.regression.training import TorchLayers

make_small_regressor = functools.partial(
    NeuralRegressor, hidden_size=16, learning_rate=1e-2, batch_size=64, random_state=0
)


@pytest.fixture
def data(rng):
    X = rng.normal(size=(300, 6)).astype(np.float32)
    return X, 1 / (1 + np.exp(X[:, 1] - X[:, 0]))


def forward_with_torch_modules(architecture, weights, x):
    """A reference implementation of appendix I, built from torch.nn modules."""
    weights = {name: torch.tensor(weight) for name, weight in weights.items()}

    def load_weights(module, name):
        module.load_state_dict({part: weights[f"{name}.{part}"] for part in ("weight", "bias")})
        return module

    def linear(name):
        return load_weights(nn.Linear(*weights[f"{name}.weight"].shape[::-1]), name)

    def norm(name):
        return load_weights(nn.LayerNorm(16), f"{name}.norm")

    u = linear("input")(x)
    if architecture == "mlp":
        return linear("output")(nn.GELU()(u)).sigmoid()
    if architecture == "residual_ffn":
        u = nn.GELU()(norm("input")(u))
        for name in ("block0", "block1"):
            u = u + linear(f"{name}.outer")(nn.GELU()(linear(f"{name}.inner")(norm(name)(u))))
        return linear("output")(norm("output")(u)).sigmoid()
    u = norm("input")(nn.GELU()(u))
    u = torch.stack([weights["cls"].expand_as(u), u], dim=1) + weights["positions"]
    for block, attention in [("block0", "attention0"), ("block1", "attention1")]:
        layer = nn.TransformerEncoderLayer(16, 8, 64, 0, "gelu", batch_first=True, norm_first=True)
        layer.norm1, layer.norm2 = norm(attention), norm(block)
        layer.linear1, layer.linear2 = linear(f"{block}.inner"), linear(f"{block}.outer")
        layer.self_attn.out_proj = linear(f"{attention}.outer")
        for part in ("weight", "bias"):
            parts = [weights[f"{attention}.{role}.{part}"] for role in ("query", "key", "value")]
            setattr(layer.self_attn, f"in_proj_{part}", nn.Parameter(torch.cat(parts)))
        u = layer(u)
    return linear("output")(norm("output")(u[:, 0])).sigmoid()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures_learn_and_equal_torch_modules(architecture, data):
    X, y = data
    model = make_small_regressor(architecture).fit(X, y)
    assert model.score(X, y) > 0.9
    expected = forward_with_torch_modules(architecture, model.weights_, torch.tensor(X)).detach()
    np.testing.assert_allclose(model.predict(X), expected[:, 0], atol=1e-5)
    tensors = {name: torch.tensor(weight) for name, weight in model.weights_.items()}
    layers = TorchLayers(tensors)
    training_output = ARCHITECTURES[architecture](layers, torch.tensor(X), 16)
    np.testing.assert_allclose(training_output, expected, atol=1e-5)


def test_gelu_equals_its_definition():
    x = np.r_[np.linspace(-12, 12, 10_001), -1e6, 1e6]
    np.testing.assert_allclose(Layers({}).gelu(x), x * ndtr(x), rtol=0, atol=1e-6)


def test_dropout_zeroes_the_given_fraction_and_preserves_the_mean():
    layers = TorchLayers({}, 0.25, torch.Generator().manual_seed(0))
    dropped = layers.dropout(torch.ones(100_000))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


def test_the_best_epoch_is_restored(data):
    X, y = data
    # Training on y increases the validation error on 1 - y.
    model = make_small_regressor().fit(X, y, X_val=X, y_val=1 - y)
    assert model.best_epoch_ == model.validation_mae_.argmin() < 9
    error = np.abs(model.predict(X) - (1 - y)).mean()
    assert error == pytest.approx(model.validation_mae_.min(), abs=1e-5)


def test_held_out_rows_are_not_trained_on(rng):
    X, noise = rng.normal(size=(80, 40)), rng.uniform(size=80)
    assert (
        make_small_regressor(validation_fraction=0.5, epochs=60).fit(X, noise).validation_mae_[-1]
        > 0.2
    )
    without_validation = make_small_regressor(validation_fraction=0, epochs=60).fit(X, noise)
    assert np.abs(without_validation.predict(X) - noise).mean() < 0.1
    assert (without_validation.best_epoch_, len(without_validation.validation_mae_)) == (59, 0)


def test_targets_beyond_the_unit_interval_are_learned(data):
    X, y = data
    assert make_small_regressor().fit(X, 50 * y - 20).score(X, 50 * y - 20) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"architecture": "cnn"},
        {"hidden_size": 12, "architecture": "transformer"},
        {"dropout": 1},
        {"learning_rate": "fast"},
        {"epochs": 0},
        {"validation_fraction": 1.0},
        {"device": "cuda:99"},
    ],
)
def test_invalid_parameter_error_names_the_parameter(options, data):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_small_regressor(**options).fit(*data)


@pytest.mark.parametrize("fraction", [0, 0.1])
def test_divergence_raises(data, fraction):
    with pytest.raises(ValueError, match="diverged"):
        make_small_regressor(learning_rate=1e30, validation_fraction=fraction).fit(*data)
