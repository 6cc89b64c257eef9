"""A classifier's accuracy by agreement."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy.stats import binomtest
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes

from rashomon_rep._classifier import check_outcomes
from rashomon_rep._utils import ArrayInput, Float64Array, Int64Array
from rashomon_rep.metrics.calibration_error import Binning
from rashomon_rep.plot._drawing import (
    REFERENCE_LINE,
    check_scorer,
    make_line_style,
    resolve_axes,
    show_legend,
)
from rashomon_rep.views import ViewsLike


@dataclass(eq=False, repr=False)
class AccuracyByAgreementDisplay:
    """A classifier's accuracy at each level of agreement, as in paper 2, Figure 1.

    Bars are 95% Wilson intervals, and the dashed line is the accuracy over all samples.

    Parameters
    ----------
    agreement, accuracy : ndarray of shape (n_bins,)
        Each bin's means.
    counts : ndarray of shape (n_bins,)
        The samples in each bin.
    name : str, optional
        The curve's name in the legend.

    Attributes
    ----------
    line_, intervals_, ax_, figure_ : matplotlib artists
    """

    agreement: Float64Array
    accuracy: Float64Array
    counts: Int64Array
    _: KW_ONLY
    name: str | None = None

    @classmethod
    def from_estimator(
        cls, scorer: BaseEstimator, X: ViewsLike, correct: ArrayInput, **options: Any
    ) -> Self:
        """Plot by a fitted scorer's or regressor's ``score_samples(X)``.

        The options are those of :meth:`from_predictions`.
        """
        check_scorer(scorer, "score_samples")
        return cls.from_predictions(correct, scorer.score_samples(X), **options)

    @classmethod
    def from_predictions(
        cls,
        correct: ArrayInput,
        agreement: ArrayInput,
        *,
        n_bins: int = 10,
        strategy: str = "quantile",
        name: str | None = None,
        ax: Axes | None = None,
        **line: object,
    ) -> Self:
        """Plot from arrays.

        Parameters
        ----------
        correct : array-like of shape (n_samples,)
            Whether the prediction is correct: ``predicted == y``.
        agreement : array-like of shape (n_samples,)
            In [0, 1].
        n_bins : int, default=10
        strategy : {"quantile", "uniform"}, default="quantile"
            Bins of equal mass, or of equal width.
        name, ax, **line
            As in the constructor and :meth:`plot`.
        """
        correct, agreement, _ = check_outcomes(correct, agreement, name="agreement")
        binning = Binning(correct, agreement, n_bins, strategy, name="agreement")
        counts = np.bincount(binning.bins)
        mean_agreement, accuracy = (
            binning.sum_bins(values, None)[counts > 0] / counts[counts > 0]
            for values in (agreement, correct)
        )
        return cls(mean_agreement, accuracy, counts[counts > 0], name=name).plot(ax, **line)

    def plot(self, ax: Axes | None = None, **line: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``line`` styles the curve."""
        ax = resolve_axes(ax)
        style = make_line_style(self.name, "", {"marker": "o", "markersize": 4}, line)
        (self.line_,) = ax.plot(self.agreement, self.accuracy, **style)
        intervals = [
            binomtest(round(accuracy * count), int(count)).proportion_ci(method="wilson")
            for accuracy, count in zip(self.accuracy, self.counts, strict=True)
        ]
        self.intervals_ = ax.vlines(
            self.agreement, *np.transpose(intervals), color=self.line_.get_color(), linewidth=1
        )
        ax.axhline(np.average(self.accuracy, weights=self.counts), **REFERENCE_LINE)
        ax.set(xlabel="Agreement", ylabel="Accuracy")
        show_legend(ax, "lower right")
        self.ax_, self.figure_ = ax, ax.figure
        return self
