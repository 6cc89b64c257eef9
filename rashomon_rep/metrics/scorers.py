"""The metrics as ``scoring`` arguments for scikit-learn's model selection."""

from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from rashomon_rep._classifier import LabelArray, Weights, check_aligned, encode_labels
from rashomon_rep._utils import (
    ArrayInput,
    BoolArray,
    Float64Array,
    IndexArray,
    check_choice,
    to_real_numbers,
)
from rashomon_rep.metrics.calibration_error import CALIBRATION_METRICS, expected_calibration_error
from rashomon_rep.metrics.ranking import RANKING_METRICS, compute_ranking_metric
from rashomon_rep.views import ViewsLike

type _Input = ViewsLike | ArrayInput

METRIC_NAMES = (*RANKING_METRICS, *CALIBRATION_METRICS)


@dataclass(frozen=True)
class _FailureScorer:
    metric: str

    def __call__(
        self, estimator: BaseEstimator, X: _Input, y: ArrayInput, sample_weight: Weights = None
    ) -> float:
        correct, confidence = predict_outcomes(estimator, X, y, allow_unknown=True)
        if strategy := CALIBRATION_METRICS.get(self.metric):
            return -expected_calibration_error(
                correct, confidence, strategy=strategy, sample_weight=sample_weight
            )
        metric = RANKING_METRICS[self.metric]
        value = compute_ranking_metric(metric, correct, confidence, sample_weight)
        return value if self.metric in ("auroc", "aupr") else -value

    def get_metadata_routing(self) -> MetadataRequest:
        """Request ``sample_weight``, so that enabling metadata routing changes no score."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        # GridSearchCV.fit(sample_weight=...) fails on a dict of scorers that lack this.
        return True

    def __repr__(self) -> str:
        return f"failure_scorer({self.metric!r})"


def predict_outcomes(
    estimator: BaseEstimator, X: _Input, y: ArrayInput, *, allow_unknown: bool = False
) -> tuple[BoolArray, Float64Array]:
    """Return whether each predicted label is correct, and the confidence in that label."""
    check_aligned(X=X, y=y)
    classes, predicted, confidence = predict_with_confidence(estimator, X)
    targets = encode_labels(y, classes, len(predicted), allow_unknown=allow_unknown)
    return predicted == targets, confidence


def predict_with_confidence(
    estimator: BaseEstimator, X: _Input
) -> tuple[LabelArray, IndexArray, Float64Array]:
    """Return the classes, the index of each predicted label among them, and its confidence."""
    estimator, X = _unwrap_estimator(estimator, X)
    # A FailureDetector's predict returns flags, and its predict_class the classifier's labels.
    labels = getattr(estimator, "predict_class", estimator.predict)(X)
    classes = np.asarray(estimator.classes_)
    predicted = encode_labels(labels, classes, len(labels))
    if hasattr(estimator, "score_samples"):
        return classes, predicted, estimator.score_samples(X)
    # With a decision threshold, the predicted class need not have the highest probability.
    proba = to_real_numbers(estimator.predict_proba(X), "predict_proba(X)")
    return classes, predicted, proba[np.arange(len(labels)), predicted]


def _unwrap_estimator(estimator: BaseEstimator, X: _Input) -> tuple[BaseEstimator, _Input]:
    """Return the estimator inside pipelines and searches, and its transformed input."""
    if isinstance(estimator, FrozenEstimator):
        return _unwrap_estimator(estimator.estimator, X)
    if isinstance(estimator, Pipeline):
        transformed = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _unwrap_estimator(estimator[-1], transformed)
    if hasattr(estimator, "best_estimator_"):
        return _unwrap_estimator(estimator.best_estimator_, X)
    return estimator, X


def failure_scorer(metric: str = "auroc") -> _FailureScorer:
    """Return a ``scoring`` argument for ``GridSearchCV`` or ``cross_val_score``.

    It evaluates the confidence of an ``AgreementTemperatureScaler``, a ``FailureDetector``, any
    classifier with ``predict_proba``, or a ``Pipeline`` that ends in one of these.

    Parameters
    ----------
    metric : {"auroc", "aupr", "fpr95", "aurc", "augrc", "ece", "ece_quantile"}, default="auroc"
        All but the first two are negated, because scikit-learn maximizes scores.

    Returns
    -------
    callable
        ``scorer(estimator, X, y, sample_weight=None)``.
    """
    return _FailureScorer(check_choice("metric", metric, METRIC_NAMES))
