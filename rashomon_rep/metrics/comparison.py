"""A comparison of confidence scores, with bootstrap intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.utils import check_random_state
lazy import pandas as pd

from rashomon_rep._classifier import check_aligned, check_fraction, check_outcomes
from rashomon_rep._utils import (
    ArrayInput,
    BoolArray,
    Float64Array,
    RandomSeed,
    check_choice,
    check_integer,
    track_progress,
)
from rashomon_rep.metrics.calibration_error import CALIBRATION_METRICS, DEFAULT_BINS, Binning
from rashomon_rep.metrics.ranking import RANKING_METRICS, Ranking, warn_undefined
from rashomon_rep.metrics.scorers import METRIC_NAMES


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class ScoreComparison:
    """The result of :func:`compare_scores`. It prints as a table, in percent.

    ``comparison[name, metric]`` is one cell: ``(value, low, high)``, as fractions.

    Attributes
    ----------
    names, metrics : tuple of str
        The rows and the columns.
    values, low, high : ndarray of shape (n_scores, n_metrics)
        Each metric on the whole sample, and the bounds of its interval.
    confidence_level : float
    relative_to : str or None
        The score whose metrics were subtracted from every row.
    """

    names: tuple[str, ...]
    metrics: tuple[str, ...]
    values: Float64Array
    low: Float64Array
    high: Float64Array
    confidence_level: float
    relative_to: str | None

    def __getitem__(self, key: tuple[str, str]) -> Estimate:
        name, metric = key
        if name not in self.names or metric not in self.metrics:
            raise KeyError(f"key must be in {self.names} x {self.metrics}, got {key}.")
        cell = self.names.index(name), self.metrics.index(metric)
        return Estimate(*(float(array[cell]) for array in (self.values, self.low, self.high)))

    def to_frame(self) -> pd.DataFrame:
        """Return a pandas DataFrame with columns like ``auroc``, ``auroc_low``, ``auroc_high``."""
        columns = [metric + suffix for metric in self.metrics for suffix in ("", "_low", "_high")]
        cells = np.stack([self.values, self.low, self.high], axis=-1).reshape(len(self.names), -1)
        return pd.DataFrame(cells, index=pd.Index(self.names, name="score"), columns=columns)

    def __repr__(self) -> str:
        table = [["", *self.metrics]]
        for name in self.names:
            cells = (100 * np.array(self[name, metric]) for metric in self.metrics)
            texts = ("{:.2f} [{:.2f}, {:.2f}]".format(*cell) for cell in cells)
            table.append([str(name) if str(name).isprintable() else repr(name), *texts])
        label_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([label.ljust(label_width), *map(str.rjust, row, widths)])
            for label, *row in table
        ]
        unit = "Percent" if self.relative_to is None else f"Points above {self.relative_to!r}"
        footer = f"{unit}, with {100 * self.confidence_level:g}% bootstrap intervals."
        return "\n".join([*lines, footer])


def _make_evaluator(
    correct: BoolArray, confidence: Float64Array, name: str, metrics: Sequence[str]
) -> Callable[[Float64Array | None], list[float]]:
    """Sort and bin one score, and return a function from resample weights to its ``metrics``."""
    ranking = Ranking(correct, confidence)
    binnings = {
        metric: Binning(correct, confidence, DEFAULT_BINS, strategy, name=name)
        for metric, strategy in CALIBRATION_METRICS.items()
        if metric in metrics
    }

    def compute_metrics(weights: Float64Array | None) -> list[float]:
        counts = ranking.count_outcomes(weights)
        errors = {metric: binning.compute_error(weights) for metric, binning in binnings.items()}
        return [errors[key] if key in errors else RANKING_METRICS[key](counts) for key in metrics]

    return compute_metrics


def compare_scores(
    correct: ArrayInput,
    scores: Mapping[str, ArrayInput] | pd.DataFrame,
    *,
    metrics: str | Sequence[str] = ("auroc", "aupr", "fpr95", "aurc", "augrc"),
    relative_to: str | None = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: RandomSeed = 0,
) -> ScoreComparison:
    """Measure several confidence scores on the same samples, with bootstrap intervals.

    Parameters
    ----------
    correct : array-like of shape (n_samples,)
        Whether the prediction is correct: ``predicted == y``.
    scores : dict of array-like of shape (n_samples,), or DataFrame
        The confidences, by name.
    metrics : str or sequence of str, default=("auroc", "aupr", "fpr95", "aurc", "augrc")
        ``"ece"`` and ``"ece_quantile"`` can be added where every score is a probability.
    relative_to : str, optional
        Report differences from this score. All scores share each resample, so these intervals
        are paired, and show whether a difference is significant.
    n_resamples : int, default=1000
    confidence_level : float, default=0.95
        The coverage of the percentile intervals. Those of ECE are centered on the estimate, and
        show its spread: on few rows, ECE itself is biased upward.
    random_state : int, RandomState or None, default=0

    Returns
    -------
    ScoreComparison
    """
    metrics = (metrics,) if isinstance(metrics, str) else tuple(metrics)
    for metric in metrics or [None]:
        check_choice("Each of metrics", metric, METRIC_NAMES)
    n_resamples = check_integer("n_resamples", n_resamples)
    tail = (1 - check_fraction("confidence_level", confidence_level)) / 2
    scores_by_name = _read_scores(scores)
    names = tuple(scores_by_name)
    if relative_to is not None and relative_to not in names:
        raise ValueError(f"relative_to must be one of the scores {names}, got {relative_to!r}.")
    evaluators = []
    for name, score in scores_by_name.items():
        outcomes, confidence, _ = check_outcomes(correct, score, name=f"score {name!r}")
        evaluators.append(_make_evaluator(outcomes, confidence, f"score {name!r}", metrics))
    check_aligned(**{str(name): score for name, score in scores_by_name.items()})

    # The first entry is the whole sample.
    results = np.empty((1 + n_resamples, len(names), len(metrics)))
    results[0] = [evaluate(None) for evaluate in evaluators]
    if np.isnan(results[0]).any():
        warn_undefined(outcomes, stacklevel=3)
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    row_count = len(outcomes)
    with track_progress(n_resamples, "Bootstrap", "resamples") as advance:
        for resample in results[1:]:
            rows = rng.integers(row_count, size=row_count)
            counts = np.bincount(rows, minlength=row_count).astype(float)
            resample[:] = [evaluate(counts) for evaluate in evaluators]
            advance(1)
    # Resampling adds noise to every bin, which inflates a calibration error, so the resamples are
    # recentered on the estimate.
    for column in (index for index, name in enumerate(metrics) if name in CALIBRATION_METRICS):
        errors = results[:, :, column]
        errors[1:] = (errors[1:] - np.median(errors[1:], axis=0) + errors[0]).clip(min=0)
    if relative_to is not None:
        results -= results[:, [names.index(relative_to)]]
    # A resample without errors has no AUROC, and is left out of that interval.
    bounds = np.full((2, len(names), len(metrics)), np.nan)
    if (is_defined := ~np.isnan(results[1:]).all(axis=0)).any():
        bounds[:, is_defined] = np.nanquantile(results[1:, is_defined], [tail, 1 - tail], axis=0)
    values, low, high = results[0].copy(), *bounds
    return ScoreComparison(names, metrics, values, low, high, confidence_level, relative_to)


def _read_scores(scores: Mapping[str, ArrayInput] | pd.DataFrame) -> dict[str, ArrayInput]:
    if hasattr(scores, "keys"):
        names = list(scores.keys())
    else:
        names = list(getattr(scores, "column_names", None) or getattr(scores, "columns", ()))
    if not names:
        raise ValueError(
            "scores must be a dict of at least one named confidence, such as {'MSP': msp}, got "
            f"{'an empty ' if hasattr(scores, 'keys') else ''}{type(scores).__name__}."
        )
    return {name: scores[name] for name in names}
