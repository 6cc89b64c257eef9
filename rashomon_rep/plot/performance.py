"""Estimated accuracy and drift over a series of batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes
lazy from matplotlib.ticker import PercentFormatter

from rashomon_rep.detection import PerformanceEstimate
from rashomon_rep.detection.drift import DRIFT_LEVEL
from rashomon_rep.plot._drawing import (
    REFERENCE_LINE,
    VERBATIM,
    Style,
    make_line_style,
    resolve_axes,
)

# The bottom and height of each panel, as fractions of the bounding axes.
_PANELS = ((0.56, 0.44), (0.25, 0.26), (0.0, 0.20))
_MIN_P_VALUE = 1e-6
_MAX_TICKS = 12
_DRIFT_COLOR = "tab:red"


@dataclass(eq=False, repr=False)
class PerformanceDisplay:
    """Accuracy, flag rates and the drift test, for each batch in a series.

    Batches with ``drift_p_value`` below 0.01 are shaded. Without labels they have no interval.

    Parameters
    ----------
    estimates : list of PerformanceEstimate
        One result of ``estimate_performance`` for each batch, in order.
    batch_names : list, optional
        The tick labels, such as dates. By default 0, 1, 2 and so on.

    Attributes
    ----------
    line_, intervals_ : matplotlib artists
        The accuracy and its intervals.
    axes_ : tuple of Axes
        The panels of accuracy, rates and p-values. P-values below 1e-6 are drawn at 1e-6.
    ax_, figure_ : matplotlib artists
        The axes that bound the panels, and their figure.
    """

    estimates: Sequence[PerformanceEstimate]
    _: KW_ONLY
    batch_names: Sequence[object] | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        batches: Iterable[object] | Mapping[object, object],
        *,
        confidence_level: float = 0.9,
        ax: Axes | None = None,
        **line: object,
    ) -> Self:
        """Plot ``estimate_performance`` on a list of unlabeled batches, or a dict by name."""
        if not hasattr(estimator, "estimate_performance"):
            raise TypeError(
                "estimator must be a fitted FailureDetector or SelectiveClassifier, got "
                f"{type(estimator).__name__}."
            )
        batch_names = list(batches) if isinstance(batches, Mapping) else None
        estimates = [
            estimator.estimate_performance(batch, confidence_level=confidence_level)
            for batch in (batches.values() if isinstance(batches, Mapping) else batches)
        ]
        return cls(estimates, batch_names=batch_names).plot(ax, **line)

    def plot(self, ax: Axes | None = None, **line: object) -> Self:
        """Draw within the bounds of ``ax``, or in a new figure. ``line`` styles the accuracy."""
        columns, names = self._check_estimates()
        ax = resolve_axes(ax, (7.5, 6))
        ax.set_axis_off()
        top, middle, bottom = (ax.inset_axes((0, start, 1, height)) for start, height in _PANELS)
        positions = np.arange(len(names))
        style = make_line_style(None, "Estimate", {"marker": "o", "markersize": 4}, line)
        (self.line_,) = top.plot(positions, columns["accuracy"], **style)
        bounds = columns["accuracy_low"], columns["accuracy_high"]
        self.intervals_ = top.vlines(
            positions, *bounds, self.line_.get_color(), linewidth=5, alpha=0.3, label="Interval"
        )
        for field, label, marker, color in (
            ("rejection_rate", "Flagged", "o", "tab:orange"),
            ("ood_fraction", "Out of distribution", "s", "tab:purple"),
            ("accepted_error_rate", "Errors among accepted", "^", "tab:green"),
        ):
            middle.plot(positions, columns[field], label=label, marker=marker, color=color, ms=4)
        p_values = columns["drift_p_value"]
        bottom.plot(positions, p_values.clip(min=_MIN_P_VALUE), "o", color="0.2", markersize=4)
        bottom.axhline(DRIFT_LEVEL, **REFERENCE_LINE)
        bottom.set(ylabel="Drift p-value", yscale="log", ylim=(_MIN_P_VALUE / 4, 4))
        bottom.set_yticks([_MIN_P_VALUE, DRIFT_LEVEL, 1], ["≤1e-6", f"{DRIFT_LEVEL}", "1"])
        bottom.minorticks_off()
        top.set_ylabel("Accuracy")
        middle.set(ylabel="Rate", ylim=(0, None))

        ticks = positions[:: -(-len(positions) // _MAX_TICKS)]
        is_long = max(map(len, names)) * len(ticks) > 60
        rotation: Style = {"rotation": 30, "horizontalalignment": "right"} if is_long else {}
        bottom.set_xticks(ticks, [names[tick] for tick in ticks], **VERBATIM, **rotation)
        bottom.set(xlabel="Batch", xlim=(-0.5, len(positions) - 0.5))
        for panel in (top, middle, bottom):
            for rank, position in enumerate(positions[p_values < DRIFT_LEVEL]):
                label = "Drift" if panel is top and not rank else ""
                span = position - 0.5, position + 0.5
                panel.axvspan(*span, color=_DRIFT_COLOR, alpha=0.12, linewidth=0, label=label)
        for panel in (top, middle):
            panel.sharex(bottom)
            panel.tick_params(labelbottom=False)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
            panel.legend(loc="best", fontsize="small")
        self.axes_ = top, middle, bottom
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _check_estimates(self) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return the estimates by field, and the name of each batch."""
        fields = PerformanceEstimate._fields
        values = np.array(self.estimates, np.float64)
        if values.shape[1:] != (len(fields),) or not len(values):
            raise ValueError(
                "estimates must be a non-empty list of results of estimate_performance, got an "
                f"array of shape {values.shape}."
            )
        names = range(len(values)) if self.batch_names is None else self.batch_names
        if len(names) != len(values):
            raise ValueError(
                f"batch_names must have one name for each of the {len(values)} estimates, got "
                f"{len(names)}."
            )
        return dict(zip(fields, values.T, strict=True)), list(map(str, names))
