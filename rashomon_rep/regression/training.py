"""Training of paper 1's networks. This module imports torch."""

# mypy: disable-error-code="override"

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rashomon_rep._utils import IndexArray, make_row_slices, track_progress
from rashomon_rep.regression.layers import NORM_EPSILON, Layers, Network, Weights
from rashomon_rep.regression.streaming import BLOCK_ROWS, Dataset


class Hyperparameters(NamedTuple):
    learning_rate: float
    weight_decay: float
    epochs: int
    batch_size: int
    dropout: float


@dataclass
class TorchLayers(Layers):
    """The layers in torch. Dropout has its own generator, so the global RNG state is unchanged."""

    dropout_rate: float = 0
    generator: torch.Generator | None = None

    def linear(self, name: str, x: Tensor, width: int) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], scale, shift, NORM_EPSILON)

    def prepend_token(self, token: Tensor, x: Tensor) -> Tensor:
        return torch.stack([token.expand_as(x), x], dim=1)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(dim=-1)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def dropout(self, x: Tensor) -> Tensor:
        if not self.dropout_rate:
            return x
        draws = torch.rand(x.shape, generator=self.generator, device=x.device, dtype=x.dtype)
        return x * draws.ge_(self.dropout_rate).div_(1 - self.dropout_rate)


def train_network(
    network: Network,
    initial_weights: Weights,
    settings: Hyperparameters,
    train: Dataset,
    validation: Dataset | None,
    device: torch.device,
    rng: np.random.Generator,
) -> tuple[Weights, list[float]]:
    """Minimize half the mean squared error with AdamW.

    Returns the weights of the epoch with the lowest validation MAE, and each epoch's MAE.
    Without a validation set, the weights are the last epoch's.
    """

    def compute_errors(layers: Layers, dataset: Dataset, rows: IndexArray) -> Tensor:
        x = torch.tensor(dataset.X.read(rows), device=device)
        y = torch.tensor(dataset.y[rows].astype(np.float32), device=device)
        return network(layers, x) - y

    @torch.no_grad()
    def compute_mae(dataset: Dataset) -> float:
        layers = TorchLayers(weights)
        blocks = (dataset.rows[block] for block in make_row_slices(len(dataset.rows), BLOCK_ROWS))
        total = sum(compute_errors(layers, dataset, rows).abs().sum() for rows in blocks)
        return float(total) / len(dataset.rows)

    n_rows = len(train.rows)
    batches = make_row_slices(n_rows, settings.batch_size)
    # Override the caller's no_grad, inference_mode and autocast.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        track_progress(settings.epochs * n_rows, "Training") as advance,
    ):
        weights = {
            name: torch.tensor(weight, device=device, requires_grad=True)
            for name, weight in initial_weights.items()
        }
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        layers = TorchLayers(weights, settings.dropout, generator)
        optimizer = torch.optim.AdamW(
            weights.values(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        best = initial_weights
        history: list[float] = []
        for _ in range(settings.epochs):
            order = rng.permutation(train.rows)
            for batch in batches:
                optimizer.zero_grad()
                errors = compute_errors(layers, train, np.sort(order[batch]))
                (errors.square().mean() / 2).backward()
                optimizer.step()
                advance(batch.stop - batch.start)
            if validation is not None:
                history.append(compute_mae(validation))
            if not history or history[-1] < min(history[:-1], default=math.inf):
                best = {name: weight.numpy(force=True).copy() for name, weight in weights.items()}
    if best is initial_weights or not all(np.isfinite(weight).all() for weight in best.values()):
        raise ValueError(
            "Training diverged: the network's output is not finite. Scale the rows of X to "
            "length 1, or lower the learning rate."
        )
    return best, history
