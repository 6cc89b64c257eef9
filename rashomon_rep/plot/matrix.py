"""The model-by-model heat map."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes

from rashomon_rep._utils import ArrayInput, Float64Array, check_choice, to_real_numbers
from rashomon_rep.plot._drawing import VERBATIM, Style, check_scorer, resolve_axes
from rashomon_rep.views import ViewsLike

_LABELS = frozendict(mean="Mean agreement", correlation="Correlation of agreements")
_MAX_ANNOTATED_COLUMNS = 16


@dataclass(eq=False, repr=False)
class AgreementMatrixDisplay:
    """A heat map of the similarity between models.

    Parameters
    ----------
    matrix : ndarray of shape (n_rows, n_columns)
        NaN leaves a cell blank.
    row_names, column_names : sequence of str
    statistic : {"mean", "correlation"}, default="mean"
        ``"mean"`` is the mean agreement of each pair, with the row's model as the anchor.
        ``"correlation"`` is paper 2's Figure 4: for two models, the Pearson correlation over
        samples between their agreements with the one anchor.
    anchor : str, optional
        The name of that anchor, for the title.

    Attributes
    ----------
    image_, ax_, figure_ : matplotlib artists
    """

    matrix: Float64Array
    row_names: Sequence[str]
    column_names: Sequence[str]
    _: KW_ONLY
    statistic: str = "mean"
    anchor: str | None = None

    def __post_init__(self) -> None:
        check_choice("statistic", self.statistic, _LABELS)

    @classmethod
    def from_estimator(
        cls, scorer: BaseEstimator, X: ViewsLike | None = None, **options: Any
    ) -> Self:
        """Plot a fitted scorer's agreement on X, or on its own pool.

        A scorer with ``anchor=None`` fills a square matrix of means. The options are those of
        :meth:`from_predictions`.
        """
        check_scorer(scorer, "transform_grid")
        return cls.from_predictions(scorer.transform_grid(X)[:, 0], scorer.pairs_, **options)

    @classmethod
    def from_predictions(
        cls,
        agreement: ArrayInput,
        pairs: Sequence[tuple[str, str]],
        *,
        statistic: str = "mean",
        ax: Axes | None = None,
        **image: object,
    ) -> Self:
        """Plot a scorer's ``transform``, of shape (n_samples, n_pairs), given its ``pairs_``."""
        scores = to_real_numbers(agreement, "agreement").astype(np.float64)
        if scores.shape[1:] != (len(pairs),) or not scores.size:
            raise ValueError(
                f"agreement must have one or more rows and a column for each of the {len(pairs)} "
                f"pairs, got shape {scores.shape}."
            )
        anchors = list(dict.fromkeys(anchor for anchor, _ in pairs))
        others = list(dict.fromkeys(other for _, other in pairs))
        if check_choice("statistic", statistic, _LABELS) == "correlation":
            if len(anchors) > 1:
                raise ValueError(
                    f"statistic='correlation' needs one anchor, but the pairs have {anchors}. "
                    "Fit the scorer with the classifier's embedding as its anchor."
                )
            rows = columns = others
            matrix = _compute_correlations(scores)
        elif len(anchors) == 1:
            rows, columns = anchors, others
            matrix = scores.mean(axis=0, keepdims=True)
        else:
            rows = columns = list(dict.fromkeys(anchors + others))
            matrix = _to_square_matrix(scores.mean(axis=0), pairs, rows)
        anchor = anchors[0] if statistic == "correlation" else None
        return cls(matrix, rows, columns, statistic=statistic, anchor=anchor).plot(ax, **image)

    def plot(self, ax: Axes | None = None, **image: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``image`` goes to ``imshow``, such as ``cmap``."""
        n_rows, n_columns = self.matrix.shape
        cell_inches = min(0.8, 8 / n_columns)
        ax = resolve_axes(ax, (3 + cell_inches * n_columns, max(3, 1.4 + cell_inches * n_rows)))
        defaults: Style = {"cmap": "Blues", "vmin": 0}
        if self.statistic == "correlation":
            defaults = {"cmap": "RdBu", "vmin": -1, "vmax": 1}
        style: Style = image if "norm" in image else {**defaults, **image}
        self.image_ = ax.imshow(self.matrix, **style)
        ax.figure.colorbar(self.image_, ax=ax).set_label(_LABELS[self.statistic], size="small")
        rotated: Style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(n_columns), self.column_names, **rotated, **VERBATIM)
        ax.set_yticks(range(n_rows), self.row_names, **VERBATIM)
        if self.anchor is not None:
            ax.set_title(f"Anchor: {self.anchor}", size="medium", **VERBATIM)
        if n_columns <= _MAX_ANNOTATED_COLUMNS:
            for row, column in np.argwhere(~np.isnan(self.matrix)):
                value = self.matrix[row, column]
                brightness = np.dot(self.image_.to_rgba(value)[:3], [0.3, 0.59, 0.11])
                color = "black" if brightness > 0.5 else "white"
                ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _to_square_matrix(
    means: Float64Array, pairs: Sequence[tuple[str, str]], names: list[str]
) -> Float64Array:
    matrix = np.full((len(names), len(names)), np.nan)
    rows, columns = np.transpose([[names.index(name) for name in pair] for pair in pairs])
    # A symmetric measure lists each pair once. An asymmetric one overwrites the transposed entry.
    matrix[columns, rows] = means
    matrix[rows, columns] = means
    return matrix


def _compute_correlations(scores: Float64Array) -> Float64Array:
    centered = scores - scores.mean(axis=0)
    lengths = np.where(np.ptp(scores, axis=0) > 0, np.linalg.norm(centered, axis=0), np.nan)
    return (centered.T @ centered) / np.outer(lengths, lengths)
