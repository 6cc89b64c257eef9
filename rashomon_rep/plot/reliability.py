"""The reliability diagram."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes

from rashomon_rep._utils import ArrayInput, Float64Array
from rashomon_rep.metrics import expected_calibration_error, reliability_curve
from rashomon_rep.metrics.calibration_error import DEFAULT_BINS
from rashomon_rep.metrics.scorers import predict_outcomes
from rashomon_rep.plot._drawing import REFERENCE_LINE, make_line_style, resolve_axes, show_legend
from rashomon_rep.views import ViewsLike


@dataclass(eq=False, repr=False)
class ReliabilityDisplay:
    """Accuracy against confidence. A calibrated classifier lies on the diagonal.

    A marker's area grows with its bin's fraction of the samples.

    Parameters
    ----------
    confidence, accuracy, share : ndarray of shape (n_bins,)
        From :func:`rashomon_rep.metrics.reliability_curve`.
    ece : float, optional
        The expected calibration error, for the legend.
    name : str, optional

    Attributes
    ----------
    line_, markers_, ax_, figure_ : matplotlib artists
    """

    confidence: Float64Array
    accuracy: Float64Array
    share: Float64Array
    _: KW_ONLY
    ece: float | None = None
    name: str | None = None

    @classmethod
    def from_estimator(
        cls, classifier: BaseEstimator, X: ViewsLike, y: ArrayInput, **options: Any
    ) -> Self:
        """Plot the confidence of a fitted classifier, scaler or detector, given the true labels y.

        The options are those of :meth:`from_predictions`.
        """
        return cls.from_predictions(*predict_outcomes(classifier, X, y), **options)

    @classmethod
    def from_predictions(
        cls,
        correct: ArrayInput,
        confidence: ArrayInput,
        *,
        n_bins: int = DEFAULT_BINS,
        strategy: str = "uniform",
        sample_weight: ArrayInput = None,
        name: str | None = None,
        ax: Axes | None = None,
        **line: object,
    ) -> Self:
        """Plot from the arguments of :func:`rashomon_rep.metrics.expected_calibration_error`."""
        bins: dict[str, Any] = {"n_bins": n_bins, "strategy": strategy}
        curve = reliability_curve(correct, confidence, **bins, sample_weight=sample_weight)
        ece = expected_calibration_error(correct, confidence, **bins, sample_weight=sample_weight)
        return cls(*curve, ece=ece, name=name).plot(ax, **line)

    def plot(self, ax: Axes | None = None, **line: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``line`` styles the curve."""
        ax = resolve_axes(ax, (4.6, 4.5))
        ax.axline((0, 0), (1, 1), **REFERENCE_LINE)
        detail = "" if self.ece is None else f"ECE {self.ece:.3f}"
        style = make_line_style(self.name, detail, {}, line)
        (self.line_,) = ax.plot(self.confidence, self.accuracy, **style)
        areas = 6 + 300 * np.asarray(self.share)
        self.markers_ = ax.scatter(
            self.confidence, self.accuracy, areas, color=self.line_.get_color(), alpha=0.7, zorder=3
        )
        ax.set(xlabel="Confidence", ylabel="Accuracy", aspect="equal")
        ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        show_legend(ax, "upper left")
        self.ax_, self.figure_ = ax, ax.figure
        return self
