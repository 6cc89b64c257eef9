"""The predictor of paper 1, as a scikit-learn regressor."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float32Array,
    check_choice,
    check_integer,
    resolve_device,
)
from rashomon_rep.regression.layers import Layers, initialize_weights
from rashomon_rep.regression.networks import ARCHITECTURES, N_HEADS
from rashomon_rep.regression.streaming import Dataset, Seed, StreamingRegressor, make_generator
lazy from rashomon_rep.regression.training import Hyperparameters, train_network


@dataclass(eq=False, repr=False)
class NeuralRegressor(StreamingRegressor):
    """The small networks with which paper 1 predicts agreement, with its hyperparameters.

    AdamW minimizes half the mean squared error, and the epoch with the lowest validation MAE is
    kept. Training needs torch. Prediction runs in NumPy, on the CPU.

    Parameters
    ----------
    architecture : {"residual_ffn", "mlp", "transformer"}, default="residual_ffn"
    hidden_size : int, default=512
        For the transformer, a multiple of its 8 heads.
    dropout : float, default=0.1
    learning_rate : float, default=1e-4
    weight_decay : float, default=1e-4
    epochs : int, default=10
    batch_size : int, default=256
    validation_fraction : float, default=0.1
        The fraction of rows held out to select the epoch, unless ``fit`` is given ``X_val``. With
        0, the last epoch is kept.
    device : str, default="auto"
        Where to train: ``"auto"``, ``"cpu"`` or a torch device name.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    weights_ : dict of str to ndarray
        The weights of the best epoch.
    best_epoch_ : int
        That epoch's index in ``validation_mae_``.
    validation_mae_ : ndarray of shape (epochs,)
        Empty without validation rows.
    target_range_ : ndarray of shape (2,)
        The range of the final sigmoid: 0 to 1 as in the paper, widened to hold every target.
    n_features_in_ : int
    """

    architecture: str = "residual_ffn"
    _: KW_ONLY
    hidden_size: int = 512
    dropout: float = 0.1
    learning_rate: float = 1e-4
    weight_decay: float = 1e-4
    epochs: int = 10
    batch_size: int = 256
    validation_fraction: float = 0.1
    device: Device = "auto"
    random_state: Seed = None

    def fit(
        self,
        X: ArrayInput,
        y: ArrayInput,
        *,
        X_val: ArrayInput | None = None,
        y_val: ArrayInput | None = None,
    ) -> Self:
        """Train the network.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Not normalized. A memory map is read a batch at a time.
        y : array-like of shape (n_samples,)
        X_val : array-like of shape (n_validation, n_features), optional
        y_val : array-like of shape (n_validation,), optional
            Rows that select the best epoch. No row of X is then held out.
        """
        name = check_choice("architecture", self.architecture, ARCHITECTURES)
        width = check_integer("hidden_size", self.hidden_size)
        settings = Hyperparameters(
            _check_range("learning_rate", self.learning_rate, math.inf),
            _check_range("weight_decay", self.weight_decay, math.inf),
            check_integer("epochs", self.epochs),
            check_integer("batch_size", self.batch_size),
            _check_range("dropout", self.dropout, 1),
        )
        if name == "transformer" and width % N_HEADS:
            raise ValueError(f"hidden_size must be a multiple of the {N_HEADS} heads, got {width}.")
        fraction = _check_range("validation_fraction", self.validation_fraction, 1)
        device = resolve_device(self.device)
        rng = make_generator(self.random_state)

        train, validation = self._make_datasets(X, y, X_val, y_val)
        low, high = min(0, train.y.min()), max(1, train.y.max())
        if validation is None:
            train, validation = train.split(math.ceil(fraction * len(train.rows)), rng)

        def scale_targets(dataset: Dataset) -> Dataset:
            return dataset._replace(y=(dataset.y - low) / (high - low))

        network = functools.partial(ARCHITECTURES[name], width=width)
        self.weights_, history = train_network(
            network,
            initialize_weights(network, self.n_features_in_, rng),
            settings,
            scale_targets(train),
            validation and scale_targets(validation),
            device,
            rng,
        )
        self.architecture_ = name
        self.target_range_ = np.array([low, high], np.float64)
        self.validation_mae_ = (high - low) * np.array(history)
        self.best_epoch_ = int(np.nanargmin(history)) if history else settings.epochs - 1
        return self

    def predict_block(self, block: Float32Array) -> NDArray[np.floating]:
        low, high = self.target_range_
        width = len(self.weights_["input.bias"])
        output = ARCHITECTURES[self.architecture_](Layers(self.weights_), block, width)
        return low + (high - low) * output[:, 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # The paper's defaults take ten small steps on the 200 rows of scikit-learn's check.
        tags.regressor_tags.poor_score = True
        return tags


def _check_range(name: str, value: object, limit: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < limit:
        raise ValueError(f"{name} must be a number in [0, {limit}), got {value!r}.")
    return float(value)
