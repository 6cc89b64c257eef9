"""The result of ``compare_encoders``, and its HTML form."""

import html
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rashomon_rep._classifier import LabelArray
from rashomon_rep._utils import IndexArray
from rashomon_rep.detection.diagnosis import Table
from rashomon_rep.views import Views

_HTML_ROWS = 10


@dataclass(eq=False, repr=False, frozen=True, kw_only=True)
class EncoderComparison:
    """What changes if the candidate replaces the baseline. :func:`compare_encoders` returns it.

    A table is a dict of columns, which ``pd.DataFrame`` and ``pl.DataFrame`` accept.

    Attributes
    ----------
    summary : dict of float
        The mean ``overlap``. With labels, also ``baseline_precision``, ``candidate_precision``,
        their difference ``precision_delta``, and its interval for new queries in this pool:
        ``precision_delta_low`` and ``precision_delta_high``.
    queries : table of n_queries rows
        ``overlap`` is the fraction of results in common. ``estimated_delta`` is lower where the
        candidate's results are likely worse: it ranks queries, and its mean has an unreliable
        sign. With labels, ``precision_delta`` is the change in precision at ``n_neighbors``. For
        pandas views, the first column is ``id``, their index.
    groups : table of n_groups rows
        ``group``, the means of those columns, ``query_count``, and the ``query_id`` (or position)
        of a typical member. The worst comes first, by ``precision_delta`` if there are labels.
    query_groups : ndarray of shape (n_queries,)
        Each query's group.
    typical_indices : ndarray of shape (n_groups,)
        The position of each ``query_id``.
    neighbors : Views of two arrays of shape (n_queries, n_neighbors)
        The pool indices of the results, nearest first, or -1 where a query is all zeros.
    baseline, candidate, n_neighbors, confidence_level
        The arguments of :func:`compare_encoders`.
    """

    baseline: str
    candidate: str
    n_neighbors: int
    confidence_level: float
    summary: dict[str, float]
    queries: Table
    groups: Table
    query_groups: LabelArray
    typical_indices: IndexArray
    neighbors: Views

    @property
    def delta_column(self) -> str:
        """The column that orders ``groups``: ``precision_delta``, else ``estimated_delta``."""
        return "precision_delta" if "precision_delta" in self.queries else "estimated_delta"

    def format_summary(self) -> str:
        """Return the summary as one line of text."""
        summary = self.summary
        text = f"{len(self.query_groups):,} queries, mean overlap {summary['overlap']:.2f}"
        if "precision_delta" in summary:
            text += (
                f", precision at {self.n_neighbors} {summary['precision_delta']:+.3f} "
                f"({100 * self.confidence_level:g}% interval {summary['precision_delta_low']:+.3f} "
                f"to {summary['precision_delta_high']:+.3f})"
            )
        return text

    def __repr__(self) -> str:
        return (
            f"EncoderComparison({self.baseline!r} to {self.candidate!r}: {self.format_summary()})"
        )

    def _repr_html_(self) -> str:
        order = np.lexsort((self.queries["estimated_delta"], self.queries[self.delta_column]))
        queries = {"id": np.arange(len(order)), "group": self.query_groups} | self.queries
        title = html.escape(f"{self.baseline} → {self.candidate}")
        # These classes stop a notebook's MathJax from typesetting text between dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{title}</strong>: {self.format_summary()}</p>"
            f"{_format_table('groups', self.groups, np.arange(len(self.typical_indices)))}"
            f"{_format_table('queries', queries, order)}</div>"
        )


def _format_table(name: str, table: Table, order: IndexArray) -> str:
    """Return the first rows in ``order`` as HTML."""
    rows = order[:_HTML_ROWS]
    columns = [
        [f"{value:.3f}" if key.endswith(("overlap", "_delta")) else value for value in values[rows]]
        for key, values in table.items()
    ]
    body = "".join(_format_row("td", cells) for cells in zip(*columns, strict=True))
    return (
        f"<table><caption>The worst {len(rows)} of {len(order):,} {name}</caption>"
        f"<thead>{_format_row('th', table)}</thead><tbody>{body}</tbody></table>"
    )


def _format_row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"
