"""Adapters through which scikit-learn's checks, which only generate matrices, call our estimators.

Each ``Adapter`` checks that X is a dense, non-empty matrix of the fitted width, and converts it
to views. So the checks on shapes and feature names test the adapter, not the estimator, whose
own tests cover those. The values, NaN and infinity included, and their dtype are passed on.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, clone
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from rashomon_rep import DisagreementRegressor, Views


def make_two_views(X):
    """Append a column of ones, because some checks generate all-zero rows."""
    first = np.column_stack([X, np.ones(len(X), X.dtype)])
    return Views(first=first, second=first * np.arange(1, first.shape[1] + 1))


def make_random_matrix(row_count, column_count):
    return np.random.default_rng(123).normal(size=(row_count, column_count))


def delegate_method(name):
    def method(self, X):
        check_is_fitted(self)
        return getattr(self.estimator_, name)(
            *self._make_arguments(self._validate_matrix(X, reset=False))
        )

    method.__name__ = name
    return available_if(lambda self: hasattr(self.estimator, name))(method)


class Adapter(BaseEstimator):
    def __init__(self, estimator):
        self.estimator = estimator

    def _validate_matrix(self, X, reset):
        return validate_data(self, X, reset=reset, ensure_all_finite=False)

    def _make_arguments(self, X):
        return [make_two_views(X)]

    predict = delegate_method("predict")
    predict_proba = delegate_method("predict_proba")
    predict_log_proba = delegate_method("predict_log_proba")
    score_samples = delegate_method("score_samples")


class PoolAdapter(TransformerMixin, Adapter):
    """For the estimators that are fitted on a pool, without labels."""

    def fit(self, X, y=None):
        self.estimator_ = clone(self.estimator).fit(
            make_two_views(self._validate_matrix(X, reset=True))
        )
        return self

    def transform(self, X):
        check_is_fitted(self)
        return self.estimator_.transform(make_two_views(self._validate_matrix(X, reset=False)))


class LabeledAdapter(Adapter):
    """Simulates the user's classifier, with logits that are a fixed projection of X."""

    def _fit_classifier(self, X, y):
        X, y = validate_data(self, X, y, ensure_all_finite=False)
        check_classification_targets(y)
        self.classes_, targets = np.unique(y, return_inverse=True)
        # Match each class to its most frequent argmax, so that the class order check passes.
        self.projection_ = make_random_matrix(X.shape[1], len(self.classes_))
        counts = np.zeros((len(self.classes_),) * 2)
        np.add.at(counts, (targets, LabeledAdapter._compute_logits(self, X).argmax(axis=1)), 1)
        self.projection_ = self.projection_[:, linear_sum_assignment(counts, maximize=True)[1]]
        return X, y

    def _compute_logits(self, X):
        with np.errstate(invalid="ignore"):
            return np.sin(X @ self.projection_)

    def _make_arguments(self, X):
        return [make_two_views(X).assign(logits=self._compute_logits(X))]

    def _clone_with_pool(self, X):
        # The pool is unrelated to X, so it stays below the size at which fit compares the two.
        pool = self._make_arguments(make_random_matrix(25, X.shape[1]))[0]
        return clone(self.estimator).set_params(reference=pool, classes=self.classes_)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class DetectorAdapter(LabeledAdapter):
    def fit(self, X, y):
        X, y = self._fit_classifier(X, y)
        self.estimator_ = self._clone_with_pool(X).fit(*self._make_arguments(X), y)
        return self


class CalibratorAdapter(ClassifierMixin, LabeledAdapter):
    """Its classifier is the nearest class mean, because the checks require a minimum accuracy."""

    def fit(self, X, y):
        X, y = self._fit_class_means(X, y)
        self.estimator_ = self._clone_with_pool(X).fit(*self._make_arguments(X), y)
        return self

    def _fit_class_means(self, X, y, sample_weight=None):
        X, y = self._fit_classifier(X, y)
        weights = np.ones(len(y)) if sample_weight is None else column_or_1d(sample_weight)
        members = (self.classes_[:, None] == y) * weights.astype(float)
        self.means_ = members @ np.nan_to_num(X, posinf=0)
        self.means_ /= members.sum(axis=1, keepdims=True).clip(min=1e-9)
        return X, y

    def _compute_logits(self, X):
        return -np.square(X[:, None] - self.means_).sum(axis=2)


class ScalerAdapter(CalibratorAdapter):
    def fit(self, X, y, sample_weight=None):
        X, y = self._fit_class_means(X, y, sample_weight)
        self.estimator_ = self._clone_with_pool(X).fit(*self._make_arguments(X), y, sample_weight)
        return self


class LogitBaselineAdapter(LabeledAdapter):
    def fit(self, X, y):
        X, y = self._fit_classifier(X, y)
        estimator = clone(self.estimator).set_params(classes=self.classes_)
        self.estimator_ = estimator.fit(self._compute_logits(X), y)
        return self

    def _make_arguments(self, X):
        return [self._compute_logits(X)]


class EmbeddingBaselineAdapter(LabeledAdapter):
    """Predicts the first class for every row."""

    def fit(self, X, y):
        X, y = self._fit_classifier(X, y)
        self.estimator_ = clone(self.estimator).fit(make_two_views(X)["first"], y)
        return self

    def _make_arguments(self, X):
        return [make_two_views(X)["first"], self.classes_[:1].repeat(len(X))]


class BoundedTargetsRegressor(DisagreementRegressor):
    """Maps the checks' targets to [0, 1], the range of disagreement. X is passed unchanged."""

    def fit(self, X, y=None):
        return super().fit(X, to_unit_interval(y))

    def score(self, X, y=None):
        return super().score(X, to_unit_interval(y))


def to_unit_interval(y):
    if y is None:
        return None
    y = np.asarray(y).real.astype(float)
    return np.where(np.isfinite(y), 0.5 + np.arctan(y) / np.pi, y)
