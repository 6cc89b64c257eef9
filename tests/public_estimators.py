"""Every estimator class that users can import."""

import inspect

from sklearn.base import BaseEstimator

import rashomon_rep
from rashomon_rep import agreement, calibration, encoders, metrics, neighbors, regression

PUBLIC_ESTIMATORS = {
    value
    for package in (rashomon_rep, agreement, calibration, encoders, metrics, neighbors, regression)
    for value in (getattr(package, name) for name in package.__all__)
    if inspect.isclass(value) and issubclass(value, BaseEstimator) and not inspect.isabstract(value)
}
