"""Temperature scaling in which each sample's temperature follows its agreement score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._classifier import (
    CalibrationSet,
    ClassifierReader,
    LabelArray,
    TemperatureLoss,
    Weights,
    compute_log_sum_exp,
    compute_top_log_odds,
    compute_top_probability,
    drop_raw_input,
    find_anchor,
    is_raw_input,
    log_softmax,
    map_rows,
    softmax,
)
from rashomon_rep._evidence import (
    MIN_ERROR_COUNT,
    check_same_models,
    is_error_count_implausible,
    warn_about_error_count,
)
from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float64Array,
    IndexArray,
    check_choice,
    check_result_fits,
)
from rashomon_rep.calibration import agreement_source as source
from rashomon_rep.metrics.ranking import Ranking
from rashomon_rep.neighbors import Backend
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.views import Views, ViewsLike, as_views

type _RowFunction = Callable[[Float64Array], Float64Array]
# The range of the calibration scores, and the temperatures at its two endpoints.
type _Curve = tuple[Float64Array, Float64Array]

# Each link makes this power of the temperature affine in the score.
_LINK_POWERS = frozendict(inverse=-1, direct=1)

# Scores that differ by less than float32 rounding are constant.
_CONSTANT_SPREAD = 1e-6
# The lower bound that scikit-learn's log_loss applies.
_MIN_LOG_PROBA = math.log(np.finfo(np.float64).eps)


@dataclass(eq=False, repr=False)
class AgreementTemperatureScaler(ClassifierMixin, TransformerMixin, ClassifierReader):
    """Calibrate a classifier with a temperature that depends on each sample's agreement score.

    The classifier's labels never change. Its output comes from exactly one of ``X["logits"]``,
    ``X["proba"]`` and ``estimator``.

    Parameters
    ----------
    agreement : scorer, DisagreementRegressor, str or None, default=None
        None is ``LatentAgreementScorer``, with k chosen on the calibration set. An unfitted
        estimator is cloned and fitted on ``reference``. A fitted one is not refitted: wrap it in
        ``FrozenEstimator``, so that it survives ``clone``. A string names the 1-D entry of X that
        holds precomputed scores in [0, 1].
    reference : Views, optional
        The pool, usually the classifier's training rows. Set it exactly when ``agreement`` is
        None or unfitted.
    anchor : str or int, optional
        The classifier's embedding. By default the one set on the scorer, else the only view
        of ``estimator``'s width, else the first embedding of the pool.
    estimator : fitted classifier, optional
        It is applied to the anchor view as supplied. Wrap it in ``FrozenEstimator``.
    classes : array-like of shape (n_classes,), optional
        The label of each of the classifier's columns. By default ``estimator.classes_``, else 0,
        1, 2 and so on. It is never inferred from y.
    n_neighbors_grid : "auto" or sequence of int, default="auto"
        The candidate values of k, except any that exceed the pool's size. ``"auto"`` is (10, 20,
        50, 100, 200, 500, 1000) when ``agreement`` is None, and otherwise the scorer's k. They are
        ranked by failure AUROC, then by log-loss, then by the smaller k.
    link : {"inverse", "direct"}, default="inverse"
        Whether 1 / temperature or the temperature itself is affine in the score.
    backend, device : default="auto"
        For the neighbor search of a scorer that is fitted here and has not set its own.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted. The columns of every output follow this order.
    agreement_ : estimator or str
        The fitted scorer, or the name of the precomputed scores.
    anchor_ : str or None
    n_neighbors_ : int or None
        The scorer's k, where it has one.
    score_range_ : ndarray of shape (2,)
        The lowest and highest score in calibration. New scores are clipped to this range.
    temperatures_ : ndarray of shape (2,)
        The temperatures at those two scores.
    smoothing_ : float
        Added to each probability before the log. 0 unless the calibration rows have exact zeros.
    grid_results_ : dict of ndarray
        ``n_neighbors``, ``auroc`` and ``log_loss`` on the calibration set, for each k of the grid.

    Examples
    --------
    >>> from rashomon_rep import Views
    >>> X = Views(logits=np.array([[2.0, 0.0]] * 4), score=np.full(4, 0.5))
    >>> scaler = AgreementTemperatureScaler("score").fit(X, [0, 0, 0, 1])
    >>> scaler.predict_proba(X[:1]).round(2)
    array([[0.75, 0.25]])
    """

    _fitted_attribute = "temperatures_"

    agreement: source.Agreement | None = None
    _: KW_ONLY
    reference: ViewsLike | None = None
    anchor: str | int | None = None
    estimator: BaseEstimator | None = None
    classes: ArrayInput | None = None
    n_neighbors_grid: str | Sequence[int] = "auto"
    link: str = "inverse"
    backend: str | Backend = "auto"
    device: Device = "auto"

    def fit(self, X: ViewsLike, y: ArrayInput, sample_weight: Weights = None) -> Self:
        """Fit the temperature on labeled rows that the classifier was not trained on.

        Parameters
        ----------
        X : Views
            The scorer's input views, and the classifier's output.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
        """
        # A failed fit must leave the estimator unfitted, not with stale temperatures.
        self.__dict__.pop("temperatures_", None)
        self.link_ = check_choice("link", self.link, _LINK_POWERS)
        source.check_pairing(self.agreement, self.reference)
        X = as_views(X)
        reference = None if self.reference is None else as_views(self.reference)
        grid = source.read_grid(self.n_neighbors_grid, self.agreement, reference)
        anchor = self.anchor
        if anchor is None:
            anchor = source.get_explicit_anchor(self.agreement, reference)
        self.anchor_ = find_anchor(anchor, self.estimator, X, reference)
        calibration, has_zeros = self._read_calibration_set(X, y, sample_weight)

        scorer: BaseEstimator = self.agreement
        search = {"backend": self.backend, "device": self.device}
        if reference is not None:
            anchor = None if is_raw_input(X, self.anchor_) else self.anchor_
            reference = drop_raw_input(reference, self.anchor_)
            max_k = None if grid is None else grid[-1]
            scorer = source.fit_scorer(scorer, reference, anchor, max_k, search)
        is_in_pool = source.check_against_pool(scorer, calibration.X, reference, search)
        if is_in_pool.any():
            calibration = calibration.take(~is_in_pool)
        smoothed = self._fit_smoothing(calibration, has_zeros)
        loss = TemperatureLoss(smoothed.logits, smoothed.targets, smoothed.weights).fit_plain()
        self.grid_results_: dict[str, Float64Array] = {}
        if grid is None or reference is None:
            curve = self._fit_curve(loss, source.read_scores(scorer, calibration.X))
        else:
            grid_scores = source.compute_grid_scores(scorer, calibration.X, reference, grid)
            k, curve = self._select_k(loss, smoothed, grid, grid_scores)
            scorer = source.set_n_neighbors(scorer, reference, k)
        self.agreement_ = scorer
        self.anchor_ = self.anchor_ or getattr(scorer, "anchor_", None)
        self.n_neighbors_ = getattr(scorer, "n_neighbors", None)
        self.score_range_, temperatures = curve
        # With no errors, fit_plain has warned. Constant scores need only the plain temperature.
        if calibration.error_count < MIN_ERROR_COUNT and temperatures[0] != temperatures[1]:
            warn_about_error_count(calibration, "All samples get the same temperature.")
            temperatures = np.full(2, loss.plain_temperature)
        elif loss.error_weight and is_error_count_implausible(calibration):
            warn_about_error_count(calibration, "The fit raises the confidence to match.")
        self.temperatures_ = temperatures
        return self

    def _fit_curve(self, loss: TemperatureLoss, scores: Float64Array) -> _Curve:
        score_range = np.array([scores.min(), scores.max()])
        positions = _normalize_scores(scores, score_range)
        return score_range, loss.fit_endpoints(positions, _LINK_POWERS[self.link_])

    def _evaluate_curve(self, curve: _Curve, scores: Float64Array) -> Float64Array:
        """Return the temperature at each score."""
        score_range, endpoints = curve
        power = _LINK_POWERS[self.link_]
        first, last = (temperature**power for temperature in endpoints.tolist())
        return (first + (last - first) * _normalize_scores(scores, score_range)) ** power

    def _select_k(
        self, loss: TemperatureLoss, rows: CalibrationSet, grid: list[int], scores: Float64Array
    ) -> tuple[int, _Curve]:
        curves = [self._fit_curve(loss, scores_at_k) for scores_at_k in scores]
        correct = rows.logits.argmax(axis=1) == rows.targets
        aurocs, losses = np.empty((2, len(grid)))
        for index, curve in enumerate(curves):
            temperatures = self._evaluate_curve(curve, scores[index])
            log_odds = map_rows(compute_top_log_odds, rows.logits, temperature=temperatures)
            aurocs[index] = Ranking(correct, log_odds).count_outcomes(rows.weights).compute_auroc()
            losses[index] = loss.evaluate(temperatures)[0]
        self.grid_results_ = {"n_neighbors": np.array(grid), "auroc": aurocs, "log_loss": losses}
        # Rounding makes near ties exact. The sort is stable, so a full tie selects the smaller k.
        best = np.lexsort([losses.round(10), -np.nan_to_num(aurocs).round(12)])[0]
        return grid[best], curves[best]

    def predict_temperature(self, X: ViewsLike) -> Float64Array:
        """Return each sample's temperature, of shape (n_samples,)."""
        return self._compute_temperatures(self._check_input(X))

    def _compute_temperatures(self, X: Views) -> Float64Array:
        scores = source.read_scores(self.agreement_, X) if len(X) else np.empty(0)
        if isinstance(pool := getattr(self.agreement_, "_pool", None), Pool):
            check_same_models(pool, X, is_fitting=False)
        return self._evaluate_curve((self.score_range_, self.temperatures_), scores)

    def transform(self, X: ViewsLike) -> Float64Array:
        """Return the logits divided by their temperature, of shape (n_samples, n_classes)."""
        return self._map_sorted_columns(lambda block: block, X)

    def predict_proba(self, X: ViewsLike) -> Float64Array:
        """Return calibrated probabilities of shape (n_samples, n_classes)."""
        return self._map_sorted_columns(softmax, X)

    def predict_log_proba(self, X: ViewsLike) -> Float64Array:
        """Return the log of the calibrated probabilities, of shape (n_samples, n_classes)."""
        return self._map_sorted_columns(log_softmax, X)

    def predict(self, X: ViewsLike) -> LabelArray:
        """Return the classifier's labels, of shape (n_samples,). This needs no search."""
        return self._predict_labels(X)

    def score_samples(self, X: ViewsLike) -> Float64Array:
        """Return the calibrated probability of the classifier's label, of shape (n_samples,)."""
        X = self._check_input(X)
        if self.calls_predict_:
            return np.exp(self._compute_log_proba(X, self._predict_columns(X)))
        return self._map_scaled(compute_top_probability, X)

    def score(self, X: ViewsLike, y: ArrayInput, sample_weight: Weights = None) -> float:
        """Return the negative log-loss. Accuracy is constant, so it cannot rank parameters."""
        X = self._check_input(X)
        targets, weights = self._read_labels(X, y, sample_weight)
        log_proba = self._compute_log_proba(X, targets)
        return float(np.maximum(log_proba, _MIN_LOG_PROBA) @ weights / weights.sum())

    def _compute_log_proba(self, X: Views, columns: IndexArray) -> Float64Array:
        temperatures = self._compute_temperatures(X)
        log_proba = np.empty(len(X))
        for rows in self._make_blocks(X):
            logits = self._read_logits(X, rows)
            with np.errstate(over="ignore"):
                selected = logits[np.arange(len(logits)), columns[rows]] * (1 / temperatures[rows])
            normalizers = map_rows(compute_log_sum_exp, logits, temperature=temperatures[rows])
            log_proba[rows] = selected - normalizers
        return log_proba

    def get_feature_names_out(self, input_features: ArrayInput | None = None) -> LabelArray:
        """Return the names of the columns of ``transform``: the classes, as strings."""
        check_is_fitted(self)
        return np.array([str(label) for label in self.classes_], dtype=object)

    def _map_sorted_columns(self, function: _RowFunction, X: ViewsLike) -> Float64Array:
        X = self._check_input(X)
        if np.array_equal(self.classes_, self.column_classes_):
            return self._map_scaled(function, X, len(self.classes_))
        order = self.column_classes_.argsort()
        return self._map_scaled(lambda block: function(block).take(order, axis=1), X, len(order))

    def _map_scaled(self, function: _RowFunction, X: Views, *shape: int) -> Float64Array:
        """Apply ``function`` to the scaled logits. ``shape`` is that of one row's result."""
        check_result_fits(8 * len(X) * math.prod(shape), "Use score_samples, or fewer rows.")
        temperatures = self._compute_temperatures(X)
        result = np.empty((len(X), *shape))
        for rows in self._make_blocks(X):
            logits = self._read_logits(X, rows)
            map_rows(function, logits, temperature=temperatures[rows], out=result[rows])
        return result


def _normalize_scores(scores: Float64Array, score_range: Float64Array) -> Float64Array:
    """Map ``score_range`` linearly to [0, 1], and clip the scores outside it."""
    low, high = score_range.tolist()
    if high - low <= _CONSTANT_SPREAD * high:
        return np.zeros(len(scores))
    return np.interp(scores, score_range, (0.0, 1.0))
