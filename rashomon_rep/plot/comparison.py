"""The groups of queries that a change of encoder harms most."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
lazy from matplotlib.axes import Axes

from rashomon_rep._utils import check_integer
from rashomon_rep.comparison import EncoderComparison
from rashomon_rep.encoders.inputs import Samples, SamplesLike
from rashomon_rep.plot._drawing import REFERENCE_LINE, VERBATIM, Style, resolve_axes, wrap_text

_LABEL_CHARACTERS = 44
_WORSE_COLOR = "#d55e00"
_BETTER_COLOR = "#0072b2"


@dataclass(eq=False, repr=False)
class EncoderComparisonDisplay:
    """A bar for each of the worst groups of a comparison.

    Bars show ``precision_delta`` if the comparison had labels, and ``estimated_delta`` otherwise.

    Parameters
    ----------
    comparison : EncoderComparison
        From :func:`rashomon_rep.compare_encoders`.
    query_texts : sequence of str of length n_queries, optional
        Each group is then captioned with the text of its typical query.
    max_groups : int, default=15

    Attributes
    ----------
    bars_, ax_, figure_ : matplotlib artists
    """

    comparison: EncoderComparison
    _: KW_ONLY
    query_texts: SamplesLike | None = None
    max_groups: int = 15

    def plot(self, ax: Axes | None = None, **bar: object) -> Self:
        """Draw on ``ax``, or in a new figure. ``bar`` goes to ``barh``, such as ``color``."""
        comparison = self.comparison
        if not isinstance(comparison, EncoderComparison):
            raise TypeError(
                "comparison must be the result of compare_encoders, got "
                f"{type(comparison).__name__}."
            )
        labels = self._make_labels(check_integer("max_groups", self.max_groups))
        deltas = comparison.groups[comparison.delta_column][: len(labels)]
        row_inches = 0.25 if self.query_texts is None else 0.36
        is_new_figure = ax is None
        ax = resolve_axes(ax, (8, 1.6 + row_inches * len(labels)))
        style: Style = {"color": np.where(deltas < 0, _WORSE_COLOR, _BETTER_COLOR).tolist(), **bar}
        self.bars_ = ax.barh(range(len(labels)), deltas, **style)
        ax.axvline(0, **REFERENCE_LINE)
        ax.set_yticks(range(len(labels)), labels, size=8, **VERBATIM)
        ax.set_ylim(len(labels) - 0.4, -0.6)
        ax.set_ylabel(f"Worst {len(labels)} of {len(comparison.typical_indices):,} groups")
        is_measured = comparison.delta_column == "precision_delta"
        ax.set_xlabel(
            f"Change in precision at {comparison.n_neighbors}"
            if is_measured
            else "Estimated change (lower is worse; for ranking only)"
        )
        names = (wrap_text(name, 36, 1) for name in (comparison.baseline, comparison.candidate))
        title = f"{' → '.join(names)}\n{comparison.format_summary()}"
        # Long labels leave the Axes narrower than the title.
        (ax.figure.suptitle if is_new_figure else ax.set_title)(title, size=10, **VERBATIM)
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _make_labels(self, count: int) -> list[str]:
        comparison = self.comparison
        groups = comparison.groups
        labels = [
            f"{wrap_text(group, _LABEL_CHARACTERS, 1)} (n={size:,})"
            for group, size in zip(groups["group"][:count], groups["query_count"], strict=False)
        ]
        if self.query_texts is None:
            return labels
        texts = Samples(self.query_texts, "text", None)
        if len(texts) != len(comparison.query_groups):
            raise ValueError(
                f"query_texts must have one text for each of the {len(comparison.query_groups)} "
                f"queries, in the same order, got {len(texts)}."
            )
        return [
            f"{label}\n“{wrap_text(texts[row], _LABEL_CHARACTERS, 1)}”"
            for label, row in zip(labels, comparison.typical_indices.tolist(), strict=False)
        ]
