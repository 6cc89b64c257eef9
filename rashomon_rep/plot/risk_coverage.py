"""Risk-coverage curves."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
lazy from matplotlib.axes import Axes

from rashomon_rep import metrics
from rashomon_rep._utils import ArrayInput, Float64Array
from rashomon_rep.metrics.scorers import predict_with_confidence
from rashomon_rep.plot._drawing import make_line_style, resolve_axes, show_legend
from rashomon_rep.views import ViewsLike


@dataclass(eq=False, repr=False)
class RiskCoverageDisplay:
    """The error rate among accepted samples, as a function of coverage. Lower is better.

    To compare scores, draw them on the same ``ax``.

    Parameters
    ----------
    coverage, risk : ndarray of shape (n_thresholds,)
        From :func:`rashomon_rep.metrics.risk_coverage_curve`.
    aurc : float, optional
        The area under the curve, for the legend.
    name : str, optional
    operating_point : (float, float), optional
        The coverage and risk at a threshold, to mark on the curve.

    Attributes
    ----------
    line_, ax_, figure_ : matplotlib artists
    marker_ : Line2D, or None without an ``operating_point``
    """

    coverage: Float64Array
    risk: Float64Array
    _: KW_ONLY
    aurc: float | None = None
    name: str | None = None
    operating_point: tuple[float, float] | None = None

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, X: ViewsLike, correct: ArrayInput, **options: Any
    ) -> Self:
        """Plot a fitted estimator's ``score_samples(X)``, else the probability of its label.

        Its ``threshold_`` is marked, if it has one. The options are those of
        :meth:`from_predictions`.
        """
        if hasattr(estimator, "score_samples"):
            confidence = estimator.score_samples(X)
            options.setdefault("threshold", _get_threshold(estimator))
        else:
            *_, confidence = predict_with_confidence(estimator, X)
        return cls.from_predictions(correct, confidence, **options)

    @classmethod
    def from_predictions(
        cls,
        correct: ArrayInput,
        confidence: ArrayInput,
        *,
        sample_weight: ArrayInput = None,
        threshold: float | None = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line: object,
    ) -> Self:
        """Plot from the arguments of :func:`rashomon_rep.metrics.risk_coverage_curve`.

        ``threshold`` marks the point at which samples of at least that confidence are accepted.
        """
        coverage, risk, thresholds = metrics.risk_coverage_curve(
            correct, confidence, sample_weight=sample_weight
        )
        aurc = metrics.aurc(correct, confidence, sample_weight=sample_weight)
        point = None
        if threshold is not None:
            count = np.count_nonzero(thresholds >= threshold)
            point = (float(coverage[count - 1]), float(risk[count - 1])) if count else (0.0, 0.0)
        return cls(coverage, risk, aurc=aurc, name=name, operating_point=point).plot(ax, **line)

    def plot(self, ax: Axes | None = None, **line: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``line`` styles the curve."""
        ax = resolve_axes(ax)
        detail = "" if self.aurc is None else f"AURC {self.aurc:.4f}"
        # Tied samples are accepted together, so the area under these steps is the AURC.
        style = make_line_style(self.name, detail, {"drawstyle": "steps-pre"}, line)
        (self.line_,) = ax.plot([0, *self.coverage], [self.risk[0], *self.risk], **style)
        self.marker_ = None
        if self.operating_point is not None:
            coverage, risk = self.operating_point
            (self.marker_,) = ax.plot(
                coverage,
                risk,
                "o",
                color=self.line_.get_color(),
                markeredgecolor="black",
                clip_on=False,
                zorder=3,
                label=f"Threshold: {coverage:.1%} accepted, {risk:.1%} risk",
            )
        ax.set(xlabel="Coverage (fraction accepted)", ylabel="Risk (error rate)", xlim=(0, 1))
        show_legend(ax, "upper left")
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _get_threshold(estimator: BaseEstimator) -> float | None:
    while isinstance(estimator, Pipeline):
        estimator = estimator[-1]
    return getattr(estimator, "threshold_", None)
