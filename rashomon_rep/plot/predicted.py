"""Predicted against measured agreement."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes

from rashomon_rep._classifier import as_numbers, check_aligned, check_unit_interval
from rashomon_rep._utils import ArrayInput, Float64Array, check_integer
from rashomon_rep.plot._drawing import (
    REFERENCE_LINE,
    check_scorer,
    make_line_style,
    resolve_axes,
    show_legend,
)
from rashomon_rep.views import ViewsLike

_MAX_DENSITY_BINS = 40


class PredictedAgreementDisplay:
    """The density of predicted against measured agreement, as in paper 1, appendix B.2.

    Samples are binned by measured agreement. Each bin shows its mean prediction, and a bar from
    its 5th to its 95th percentile.

    Parameters
    ----------
    measured, predicted : array-like of shape (n_samples,)
        Agreement, in [0, 1].
    n_bins : int, default=10
        Bins of equal width. Empty ones are omitted.

    Attributes
    ----------
    pearson_r : float
        NaN if either input is constant.
    bin_measured, bin_predicted : ndarray of shape (n_filled_bins,)
        Each bin's means.
    bin_interval : ndarray of shape (n_filled_bins, 2)
    density_, line_, intervals_, ax_, figure_ : matplotlib artists
    """

    def __init__(self, measured: ArrayInput, predicted: ArrayInput, *, n_bins: int = 10) -> None:
        self.measured = _as_agreement(measured, "measured")
        self.predicted = _as_agreement(predicted, "predicted", len(self.measured))
        check_aligned(measured=measured, predicted=predicted)
        if not len(self.measured):
            raise ValueError("measured is empty, and a plot needs at least one sample.")
        has_variance = np.ptp(self.measured) > 0 and np.ptp(self.predicted) > 0
        pair = self.measured, self.predicted
        self.pearson_r = np.corrcoef(*pair)[0, 1] if has_variance else np.nan
        edges = np.histogram_bin_edges(self.measured, check_integer("n_bins", n_bins))
        bins = np.searchsorted(edges[1:-1], self.measured)
        masks = [bins == index for index in np.unique(bins)]
        self.bin_measured = np.array([self.measured[rows].mean() for rows in masks])
        self.bin_predicted = np.array([self.predicted[rows].mean() for rows in masks])
        self.bin_interval = np.array([np.percentile(self.predicted[r], [5, 95]) for r in masks])

    @classmethod
    def from_estimator(
        cls, regressor: BaseEstimator, X: ViewsLike, scorer: BaseEstimator, **options: Any
    ) -> Self:
        """Plot a fitted regressor's ``score_samples(X)`` against a fitted scorer's.

        The options are those of :meth:`from_predictions`.
        """
        check_scorer(regressor, "score_samples")
        check_scorer(scorer, "score_samples")
        return cls.from_predictions(scorer.score_samples(X), regressor.score_samples(X), **options)

    @classmethod
    def from_predictions(
        cls,
        measured: ArrayInput,
        predicted: ArrayInput,
        *,
        n_bins: int = 10,
        ax: Axes | None = None,
        **line: object,
    ) -> Self:
        """Plot two arrays of agreement."""
        return cls(measured, predicted, n_bins=n_bins).plot(ax, **line)

    def plot(self, ax: Axes | None = None, **line: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``line`` styles the line of binned means."""
        ax = resolve_axes(ax, (5.4, 4.4))
        low = min(self.measured.min(), self.predicted.min()) - 0.02
        high = max(self.measured.max(), self.predicted.max()) + 0.02
        edges = [_compute_density_edges(values) for values in (self.measured, self.predicted)]
        *_, self.density_ = ax.hist2d(self.measured, self.predicted, edges, cmin=1, cmap="Blues")
        self.density_.set_clim(0, None)
        ax.figure.colorbar(self.density_, ax=ax, label="Samples")
        ax.axline((low, low), slope=1, **REFERENCE_LINE)
        defaults = {"color": "#d55e00", "marker": "o", "markersize": 4}
        detail = "" if np.isnan(self.pearson_r) else f"Pearson r = {self.pearson_r:.3f}"
        style = make_line_style("Binned mean", detail, defaults, line)
        (self.line_,) = ax.plot(self.bin_measured, self.bin_predicted, **style)
        self.intervals_ = ax.vlines(
            self.bin_measured,
            *self.bin_interval.T,
            color=self.line_.get_color(),
            linewidth=1,
            label="5th to 95th percentile",
        )
        ax.set(xlabel="Measured agreement", ylabel="Predicted agreement", aspect="equal")
        ax.set(xlim=(low, high), ylim=(low, high))
        show_legend(ax, "upper left")
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _as_agreement(values: ArrayInput, name: str, n_rows: int | None = None) -> Float64Array:
    return check_unit_interval(as_numbers(values, name, n_rows), name, "Pass score_samples(X).")


def _compute_density_edges(values: Float64Array) -> Float64Array:
    """Return bin edges at multiples of the step between discrete values, to avoid aliasing."""
    levels = np.unique(values.round(6))
    step = np.diff(levels).min() if len(levels) > 1 else 0.02
    n_bins = np.clip(np.sqrt(len(values)), 8, _MAX_DENSITY_BINS)
    width = step * max(1, round(np.ptp(levels) / n_bins / step))
    start = levels[0] - step / 2
    return start + width * np.arange(np.ceil((levels[-1] + step / 4 - start) / width) + 1)
