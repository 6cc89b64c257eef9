"""The probability that a classifier is correct, and flags for the predictions to review."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from rashomon_rep._classifier import (
    LabelArray,
    Weights,
    check_fraction,
    check_weights,
)
from rashomon_rep._evidence import (
    MIN_ERROR_COUNT,
    EvidenceBlock,
    HeldOutSet,
    is_error_count_implausible,
    warn_about_error_count,
)
from rashomon_rep._utils import ArrayInput, BoolArray, Device, Float64Array, IndexArray, RandomSeed
from rashomon_rep.detection.calibration_rows import CalibrationRows
from rashomon_rep.detection.diagnosis import (
    Diagnosis,
    Table,
    diagnose_block,
    get_pandas_index,
    make_table,
    read_pool_ids,
)
from rashomon_rep.detection.monitoring import MonitoredModel
from rashomon_rep.detection.ood_labels import OodLabel, check_ood_label, encode_ood_labels
from rashomon_rep.detection.risk_control import (
    certify_threshold,
    compute_rate_threshold,
    plan_thresholds,
)
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.metrics.ranking import failure_auroc
from rashomon_rep.neighbors import Backend
from rashomon_rep.views import Views, ViewsLike, as_views


@dataclass(eq=False, repr=False)
class FailureDetector(MonitoredModel):
    """Estimate whether a classifier is correct, from the classes of each sample's neighbors.

    In every view, the nearest pool rows and the class prototypes give evidence on the predicted
    class, and nearby calibration rows correct it. The weights of these signals and of the
    classifier's output are fitted on the calibration set. That output comes from exactly one of
    ``X["logits"]``, ``X["proba"]`` and ``estimator``.

    Parameters
    ----------
    reference : Views
        The pool, usually the classifier's training rows. All its embeddings are used.
    reference_labels : array-like of shape (n_pool,), optional
        The pool's true labels. A sample that matches a pool row is scored by that row's label,
        unless such matches often conflict with y. Without them, its classes are the classifier's
        predictions, from the pool's ``logits`` or ``proba``, or from ``estimator``.
    anchor : str or int, optional
        The classifier's embedding. By default the only view of ``estimator``'s width, else
        the first embedding of the pool.
    estimator : fitted classifier, optional
        It is applied to the anchor view as supplied. Wrap it in ``FrozenEstimator``.
    classes : array-like of shape (n_classes,), optional
        The label of each of the classifier's columns. By default ``estimator.classes_``, else 0,
        1, 2 and so on. It is never inferred from y.
    max_risk : float, optional
        The highest error rate to allow among the rows that are not flagged. Half of the
        calibration rows are then held out to set the threshold. By default the threshold is 0.5.
    confidence : float, default=0.9
        The probability, over calibration sets, that ``max_risk`` holds for new rows from the same
        distribution.
    rejection_rate : float, optional
        The fraction to flag, of rows like the calibration rows. It excludes ``max_risk``.
    ood_prior : float, default=0.01
        The expected fraction of out-of-distribution (OOD) samples, which belong to no class. With
        0, the score is the probability of a correct prediction on an in-distribution sample.
    ood_label : str or number, optional
        The value of y that marks OOD rows. None are needed, and any that are given improve the fit.
    backend, device : default="auto"
        For the neighbor search.
    random_state : int, RandomState or None, default=None
        Seeds the split for ``max_risk``. None is the same as 0.

    Attributes
    ----------
    threshold_ : float
        Scores below this are flagged. Infinity, with a warning, if ``max_risk`` is not certified.
    classes_ : ndarray of shape (n_classes,)
        The classifier's labels, sorted.
    anchor_ : str
    smoothing_ : float
        Added to each probability before the log. 0 unless the calibration rows have exact zeros.
    signal_names_ : tuple of str
    weights_ : ndarray of shape (n_signals,)
        0 for a signal that did not help on the calibration set.

    Examples
    --------
    >>> from rashomon_rep import Views
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(3, size=900)
    >>> own, dino = (3 * np.eye(3)[y] + rng.normal(0, noise, (900, 3)) for noise in (1.5, 0.5))
    >>> X = Views(own=own, dino=dino, logits=own)
    >>> detector = FailureDetector(X[:500]).fit(X[500:700], y[500:700])
    >>> detector.score(X[700:], y[700:]) > 0.95
    True
    """

    _fitted_attribute = "threshold_"

    reference: ViewsLike
    _: KW_ONLY
    reference_labels: ArrayInput | None = None
    anchor: str | int | None = None
    estimator: BaseEstimator | None = None
    classes: ArrayInput | None = None
    max_risk: float | None = None
    confidence: float = 0.9
    rejection_rate: float | None = None
    ood_prior: float = 0.01
    ood_label: OodLabel = None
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
            The true labels. Rows with ``ood_label`` count as errors for the threshold.
        """
        # A failed fit must leave the estimator unfitted, not with a stale threshold.
        self.__dict__.pop("threshold_", None)
        self._check_parameters()
        self.ood_prior_ = float(self.ood_prior)
        held_out = self._index_pool(X, y)
        self.pool_ids_ = read_pool_ids(as_views(self.reference))
        is_fit_row = np.ones(len(held_out.calibration.X), bool)
        if self.max_risk is not None:
            rng = check_random_state(0 if self.random_state is None else self.random_state)
            is_fit_row = rng.permutation(len(is_fit_row)) < self._count_fit_rows(len(is_fit_row))
        self._check_outcomes(held_out, is_fit_row)
        self.calibration_rows_ = rows = self._fit_models(held_out, is_fit_row)
        threshold = self._fit_threshold(rows, rows.scores)

        calibration = held_out.take(held_out.calibration.targets >= 0).calibration
        is_strict = self.max_risk is not None
        has_few_errors = calibration.error_count < MIN_ERROR_COUNT
        if has_few_errors or is_error_count_implausible(calibration, is_strict=is_strict):
            consequence = "The scores may be too high."
            if is_strict and has_few_errors:
                consequence = "max_risk cannot be certified, so every sample is flagged."
            warn_about_error_count(calibration, consequence)
        self.threshold_ = threshold
        return self

    def _check_parameters(self) -> None:
        check_fraction("confidence", self.confidence)
        for name in ("max_risk", "rejection_rate"):
            if getattr(self, name) is not None:
                check_fraction(name, getattr(self, name))
        if self.max_risk is not None and self.rejection_rate is not None:
            raise ValueError(
                "max_risk and rejection_rate both set the threshold, so one must be None, got "
                f"max_risk={self.max_risk!r} and rejection_rate={self.rejection_rate!r}."
            )
        if not isinstance(self.ood_prior, Real) or not 0 <= float(self.ood_prior) < 1:
            raise ValueError(
                f"ood_prior must be a number of at least 0 and below 1, got {self.ood_prior!r}."
            )

    def _count_fit_rows(self, row_count: int) -> float:
        """Return how many rows fit the models with ``max_risk``. The others test the threshold."""
        return row_count / 2

    def _check_outcomes(self, held_out: HeldOutSet, is_fit_row: BoolArray) -> None:
        """Raise unless the in-distribution rows of the fit have both outcomes."""
        correct = held_out.calibration.correct[is_fit_row & (held_out.calibration.targets >= 0)]
        if correct.any() and not correct.all():
            return
        remedy = "Check that y and classes follow the classifier's columns."
        if correct.all():
            remedy = "Use more calibration rows, and none that the classifier was trained on."
        raise ValueError(
            f"The classifier makes {'no' if correct.all() else 'only'} errors on the "
            f"{len(correct)} sample(s) that fit the detector"
            f"{'' if self.max_risk is None else ' (max_risk holds out the others)'}, but the fit "
            f"needs both correct and incorrect predictions. {remedy}"
        )

    def _fit_threshold(self, rows: CalibrationRows, scores: RowScores) -> float:
        """Return the threshold, given the ``scores`` of the calibration ``rows``."""
        if self.rejection_rate is not None:
            return compute_rate_threshold(scores.ranking_scores, self.rejection_rate)
        if self.max_risk is None:
            return 0.5
        targets, is_fit_row = rows.targets_, rows.is_fit_row_
        if np.count_nonzero((rows.columns_ != targets) & (targets >= 0)) < MIN_ERROR_COUNT:
            # Training rows pass every test, and are indistinguishable from accurate predictions.
            return np.inf
        correct = scores.predicted == targets
        sequence = plan_thresholds(
            scores.correct_proba[is_fit_row], correct[is_fit_row], self.max_risk
        )
        outcomes = scores.ranking_scores[~is_fit_row], correct[~is_fit_row]
        return certify_threshold(sequence, *outcomes, self.max_risk, self.confidence)

    def _read_labels(
        self, X: Views, y: ArrayInput, sample_weight: Weights = None, name: str = "y"
    ) -> tuple[IndexArray, Float64Array]:
        """As the base class, but ``ood_label`` in y has the column -1."""
        if self.ood_label is None or name != "y":
            return super()._read_labels(X, y, sample_weight, name)
        check_ood_label(self.ood_label, self.column_classes_)
        targets = encode_ood_labels(y, self.column_classes_, len(X), self.ood_label)
        if len(X) and targets.max() < 0:
            raise ValueError(
                f"y must contain rows of the classifier's classes, but all {len(X)} rows have "
                f"ood_label={self.ood_label!r}."
            )
        self._check_label_alignment(X, y, sample_weight)
        return targets, check_weights(sample_weight, len(X))

    def score_samples(self, X: ViewsLike) -> Float64Array:
        """Return the probability that the classifier is correct, of shape (n_samples,).

        It is P(in distribution) times P(correct | in distribution).
        """
        return self._get_snapshot()._score_rows(self._check_input(X)).correct_proba

    def predict(self, X: ViewsLike) -> BoolArray:
        """Return True where a person should review the prediction, of shape (n_samples,).

        That is where the score is below ``threshold_``, or ``ood_proba`` is above 0.5.
        """
        model = self._get_snapshot()
        return model._score_rows(self._check_input(X)).compute_flags(model.threshold_)

    def predict_class(self, X: ViewsLike) -> LabelArray:
        """Return the classifier's labels, of shape (n_samples,). This needs no search."""
        return self._predict_labels(X)

    def diagnose_predictions(self, X: ViewsLike) -> Table:
        """Return a table that says which predictions to review, why, and what is more likely.

        Returns
        -------
        dict of ndarray of shape (n_samples,)
            Pass it to ``pandas.DataFrame`` or ``polars.DataFrame``. Its columns are:

            - ``id``: the index of X, only if X holds a pandas object.
            - ``predicted_label``, ``correct_proba``, ``is_flagged``: the results of
              ``predict_class``, ``score_samples`` and ``predict``.
            - ``ood_proba``: the probability that the row has no class. 0 if ``ood_prior=0``.
            - ``reason``: ``"ood"``, ``"neighbor_conflict"``, ``"ambiguous"`` or
              ``"low_confidence"``, and empty unless ``is_flagged``.
            - ``suggested_label``, ``suggested_proba``: the most likely class, and its probability.
            - ``neighbor_id``: the pandas index label, or else the position, of the pool row that
              best supports ``suggested_label``. If no neighbor has that class, -1 or empty.
        """
        X = self._check_input(X)
        index = get_pandas_index(X)
        table = self._get_snapshot()._diagnose_rows(X)
        return table if index is None else {"id": index.to_numpy(copy=True)} | table

    def explain(self, X: ViewsLike) -> dict[str, Float64Array]:
        """Return how far each signal moves each sample's log-odds from a typical sample's.

        Returns
        -------
        dict of ndarray of shape (n_samples,)
            One entry for each of ``signal_names_``, then ``"rivals"`` and the constant
            ``"baseline"``. They add up to the log-odds of ``score_samples``, so the most negative
            ones are the reasons for a flag.
        """
        model = self._get_snapshot()
        terms = model._score_rows(self._check_input(X)).terms - model.typical_terms_
        terms_by_name = dict(zip((*model.signal_names_, "rivals"), terms.T, strict=True))
        return terms_by_name | {"baseline": np.full(len(terms), model.typical_terms_.sum())}

    def score(self, X: ViewsLike, y: ArrayInput, sample_weight: Weights = None) -> float:
        """Return the failure AUROC of ``score_samples``. Rows with ``ood_label`` are errors."""
        X = self._check_input(X)
        targets, weights = self._read_labels(X, y, sample_weight)
        scores = self._get_snapshot()._score_rows(X)
        correct = scores.predicted == targets
        return failure_auroc(correct, scores.correct_proba, sample_weight=weights)

    def _diagnose_rows(self, X: Views) -> Table:
        score_blocks, diagnoses = [self._make_empty_scores()], []
        for _, block, scores in self._iterate_scores(X):
            score_blocks.append(scores)
            diagnoses.append(self._diagnose_block(block, scores))
        scores, diagnosis = RowScores.concatenate(score_blocks), Diagnosis.concatenate(diagnoses)
        if self.feedback_ is not None:
            diagnosis = self.feedback_.update_diagnosis(diagnosis, scores, len(self.classes_))
        return self._make_table(X, scores, diagnosis)

    def _make_table(self, X: Views, scores: RowScores, diagnosis: Diagnosis) -> Table:
        is_flagged = scores.compute_flags(self.threshold_)
        labels = self.column_classes_
        suggested_labels = self._get_suggested_labels(diagnosis.suggested)
        table = make_table(scores, diagnosis, is_flagged, suggested_labels, self.pool_ids_)
        return table | {"predicted_label": labels[scores.predicted]}

    def _diagnose_block(self, block: EvidenceBlock, scores: RowScores) -> Diagnosis:
        suggestions = self._suggest_classes(block, scores)
        return diagnose_block(self.evidence_, self.fusion_, block, scores, suggestions)
