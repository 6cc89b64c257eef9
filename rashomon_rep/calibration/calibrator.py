"""Class probabilities from a classifier's output and the pool's evidence in every view."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin

from rashomon_rep._classifier import LabelArray, Weights
from rashomon_rep._evidence import (
    MIN_ERROR_COUNT,
    ClassModel,
    EvidenceEstimator,
    is_error_count_implausible,
    warn_about_error_count,
)
from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float64Array,
    IndexArray,
    RandomSeed,
    check_result_fits,
)
from rashomon_rep.neighbors import Backend
from rashomon_rep.views import Views, ViewsLike


@dataclass(eq=False, repr=False)
class NeighborhoodCalibrator(ClassifierMixin, EvidenceEstimator):
    """Calibrate and correct a classifier, from the pool's classes in every view.

    In each view, a linear probe, the class prototypes and the nearest pool rows give evidence on
    every class. The weights of these signals and of the classifier's output are fitted on the
    calibration set. That output comes from exactly one of ``X["logits"]``, ``X["proba"]`` and
    ``estimator``. ``predict`` returns the likeliest class, which need not be the classifier's.

    Parameters
    ----------
    reference : Views
        The pool, usually the classifier's training rows. All its embeddings are used.
    reference_labels, anchor, estimator, classes, backend, device
        As in :class:`~rashomon_rep.FailureDetector`.
    random_state : int, RandomState or None, default=None
        Seeds the probes' batches. None is the same as 0.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted. The columns of every output follow this order.
    anchor_ : str
    smoothing_ : float
        Added to each probability before the log. 0 unless the calibration rows have exact zeros.

    Examples
    --------
    >>> from rashomon_rep import Views
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=900)
    >>> own, dino = (3 * np.eye(3)[y] + rng.normal(0, noise, (900, 3)) for noise in (1.5, 0.5))
    >>> X = Views(own=own, dino=dino, logits=own)
    >>> calibrator = NeighborhoodCalibrator(X[:500]).fit(X[500:700], y[500:700])
    >>> calibrator.score(X[700:], y[700:]) > 0.95
    True
    """

    _fitted_attribute = "class_model_"

    reference: ViewsLike
    _: KW_ONLY
    reference_labels: ArrayInput | None = None
    anchor: str | int | None = None
    estimator: BaseEstimator | None = None
    classes: ArrayInput | None = None
    backend: str | Backend = "auto"
    device: Device = "auto"
    random_state: RandomSeed = None

    def fit(self, X: ViewsLike, y: ArrayInput) -> Self:
        """Fit on labeled rows that the classifier was not trained on.

        Rows that are in the pool are left out and duplicates count once, each with a warning.

        Parameters
        ----------
        X : Views
            Every embedding of the pool, and the classifier's output.
        y : array-like of shape (n_samples,)
            The true labels.
        """
        # A failed fit must leave the estimator unfitted, not with stale weights.
        self.__dict__.pop("class_model_", None)
        held_out = self._index_pool(X, y)
        fit_set, block = self._fit_evidence(held_out)
        class_model = ClassModel(held_out.trusts_pool_labels, self.random_state)
        class_model.fit(self.evidence_, block, fit_set.targets)
        self.evidence_.drop_unused_corrections(class_model.correction_weights)
        if fit_set.error_count < MIN_ERROR_COUNT or is_error_count_implausible(fit_set):
            warn_about_error_count(fit_set, "The probabilities may be overconfident.")
        self.class_model_ = class_model
        return self

    def predict_log_proba(self, X: ViewsLike) -> Float64Array:
        """Return the log of the calibrated probabilities, of shape (n_samples, n_classes)."""
        X = self._check_input(X)
        check_result_fits(8 * len(X) * len(self.classes_), "Use score_samples, or fewer rows.")
        log_proba = np.empty((len(X), len(self.classes_)))
        order = self.column_classes_.argsort()
        for rows, block in self._iterate_blocks(X):
            self.class_model_.predict_log_proba(self.evidence_, block, order, log_proba[rows])
        return log_proba

    def predict_proba(self, X: ViewsLike) -> Float64Array:
        """Return calibrated probabilities of shape (n_samples, n_classes).

        Only a class that the classifier masks with a logit of ``-inf`` has probability 0.
        """
        log_proba = self.predict_log_proba(X)
        return np.exp(log_proba, out=log_proba)

    def predict(self, X: ViewsLike) -> LabelArray:
        """Return each sample's likeliest class, of shape (n_samples,)."""
        columns, _ = self._predict_top(self._check_input(X))
        return self.column_classes_[columns]

    def score_samples(self, X: ViewsLike) -> Float64Array:
        """Return the probability of the class that ``predict`` returns, of shape (n_samples,)."""
        _, log_odds = self._predict_top(self._check_input(X))
        return expit(log_odds)

    def score(self, X: ViewsLike, y: ArrayInput, sample_weight: Weights = None) -> float:
        """Return the accuracy of ``predict``."""
        X = self._check_input(X)
        targets, weights = self._read_labels(X, y, sample_weight)
        columns, _ = self._predict_top(X)
        return float(np.average(columns == targets, weights=weights))

    def _predict_top(self, X: Views) -> tuple[IndexArray, Float64Array]:
        columns, log_odds = np.empty(len(X), np.intp), np.empty(len(X))
        for rows, block in self._iterate_blocks(X):
            columns[rows], log_odds[rows] = self.class_model_.predict_top(self.evidence_, block)
        return columns, log_odds
