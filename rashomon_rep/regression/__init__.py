"""Predict disagreement between models from one model's embedding."""

from rashomon_rep.regression.disagreement import DisagreementRegressor
from rashomon_rep.regression.landmarks import LandmarkRegressor
from rashomon_rep.regression.neural import NeuralRegressor

__all__ = ["DisagreementRegressor", "LandmarkRegressor", "NeuralRegressor"]
