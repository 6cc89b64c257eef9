"""Layers that read their parameters from a dict of weights.

A network is a function of a ``Layers`` and an input. Prediction runs it on NumPy arrays, and
training runs the same function on tensors, with the subclass ``training.TorchLayers``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from rashomon_rep._utils import Float32Array

type Weights = dict[str, Float32Array]
type Network = Callable[[Layers, Any], Any]

NORM_EPSILON = 1e-5

# The normal CDF is (1 + tanh(x p(x²))) / 2. With these least-squares coefficients of p, highest
# degree first, GELU is within 1e-6 of exact, and ten times as fast as with SciPy's ndtr.
_GELU_POLYNOMIAL = (-5.6591376e-8, 2.80242e-6, -4.7351245e-5, -5.7327692e-5, 0.03636455, 0.7978732)
_GELU_MAX_SQUARE = 30


@dataclass
class Layers:
    """The layers of paper 1's networks, in NumPy and without dropout. Names follow torch's."""

    weights: dict[str, Any]

    def linear(self, name: str, x: Float32Array, width: int) -> Float32Array:
        # One matrix product is faster than a batch of small ones.
        output = apply_linear(self.weights, name, x.reshape(-1, x.shape[-1]))
        return output.reshape(*x.shape[:-1], output.shape[1])

    def layer_norm(self, name: str, x: Float32Array) -> Float32Array:
        output = x - x.mean(axis=-1, keepdims=True)
        output /= np.sqrt(np.vecdot(output, output)[..., None] / x.shape[-1] + NORM_EPSILON)
        output *= self.weights[f"{name}.weight"]
        output += self.weights[f"{name}.bias"]
        return output

    def embedding(self, name: str, shape: tuple[int, ...]) -> Float32Array:
        return self.weights[name]

    def prepend_token(self, token: Float32Array, x: Float32Array) -> Float32Array:
        """Return the (n_rows, 2, width) sequences of ``token`` followed by each row of x."""
        return np.stack([np.broadcast_to(token, x.shape), x], axis=1)

    def gelu(self, x: Float32Array) -> Float32Array:
        squares = np.minimum(x * x, _GELU_MAX_SQUARE)
        output = _GELU_POLYNOMIAL[0] * squares
        for coefficient in _GELU_POLYNOMIAL[1:-1]:
            output += coefficient
            output *= squares
        output += _GELU_POLYNOMIAL[-1]
        output *= x
        np.tanh(output, out=output)
        output += 1
        output *= x
        output /= 2
        return output

    def softmax(self, x: Float32Array) -> Float32Array:
        return softmax(x, axis=-1)

    def sigmoid(self, x: Float32Array) -> Float32Array:
        return expit(x)

    def dropout(self, x: Float32Array) -> Float32Array:
        return x


@dataclass
class _Initializer(Layers):
    rng: np.random.Generator

    def linear(self, name: str, x: Float32Array, width: int) -> Float32Array:
        self.weights |= initialize_linear(name, x.shape[-1], width, self.rng)
        return np.zeros((*x.shape[:-1], width), np.float32)

    def layer_norm(self, name: str, x: Float32Array) -> Float32Array:
        self.weights[f"{name}.weight"] = np.ones(x.shape[-1], np.float32)
        self.weights[f"{name}.bias"] = np.zeros(x.shape[-1], np.float32)
        return x

    def embedding(self, name: str, shape: tuple[int, ...]) -> Float32Array:
        return self.weights.setdefault(name, 0.02 * self.rng.standard_normal(shape, np.float32))


def apply_linear(weights: Weights, name: str, x: Float32Array) -> Float32Array:
    output = x @ weights[f"{name}.weight"].T
    output += weights[f"{name}.bias"]
    return output


def initialize_linear(name: str, n_in: int, n_out: int, rng: np.random.Generator) -> Weights:
    """Return a weight and a bias from the initial distribution of ``torch.nn.Linear``."""
    bound = 1 / math.sqrt(n_in)
    shapes = {f"{name}.weight": (n_out, n_in), f"{name}.bias": (n_out,)}
    return {key: 2 * bound * rng.random(shape, np.float32) - bound for key, shape in shapes.items()}


def initialize_weights(network: Network, n_features: int, rng: np.random.Generator) -> Weights:
    """Trace ``network`` on one row, and return random weights for each layer that it calls."""
    layers = _Initializer({}, rng)
    network(layers, np.zeros((1, n_features), np.float32))
    return layers.weights
