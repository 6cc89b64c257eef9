from typing import NamedTuple

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from rashomon_rep import Views
from tests.synthetic import make_views


class Task(NamedTuple):
    """A weak classifier on the view ``own``, two more informative views, and its logits."""

    classifier: LogisticRegression
    pool: Views
    pool_labels: np.ndarray
    X: Views
    y: np.ndarray
    X_new: Views
    y_new: np.ndarray


@pytest.fixture(scope="session")
def task():
    views, y = make_views(2000, {"own": 6, "b": 24, "c": 12}, n_classes=5)
    own = views["own"] + 0.8 * np.random.default_rng(1).normal(size=(len(y), 6))
    classifier = LogisticRegression().fit(own[:600], y[:600])
    X = views.assign(own=own, logits=classifier.decision_function(own))
    return Task(classifier, X[:600], y[:600], X[600:1000], y[600:1000], X[1000:], y[1000:])
