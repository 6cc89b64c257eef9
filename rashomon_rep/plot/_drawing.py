"""Axes, legends and literal rendering of user-supplied text, for all displays."""

import textwrap
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Literal

lazy from matplotlib.axes import Axes
lazy from matplotlib.cbook import normalize_kwargs
lazy from matplotlib.lines import Line2D

from rashomon_rep._utils import import_optional

# Keyword arguments of a matplotlib artist.
type Style = Mapping[str, Any]

# These text properties disable mathtext and TeX, so dollar signs and backslashes are literal.
VERBATIM: Style = frozendict(parse_math=False, usetex=False)
REFERENCE_LINE: Style = frozendict(color="0.45", linestyle="--", linewidth=1)


def import_pyplot() -> ModuleType:
    return import_optional("matplotlib.pyplot", "plots")


def check_scorer(scorer: object, method: str) -> None:
    """Raise unless ``scorer`` has the method that a display calls."""
    if not hasattr(scorer, method):
        raise TypeError(
            f"This display needs an estimator with {method}, such as a fitted "
            f"NeighborhoodAgreement or a scaler's agreement_, got {type(scorer).__name__}."
        )


def resolve_axes(ax: Axes | None, size: tuple[float, float] = (5.2, 4.2)) -> Axes:
    return import_pyplot().subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def make_line_style(name: str | None, detail: str, defaults: Style, overrides: Style) -> Style:
    """Return a line's properties: its legend label, updated by ``defaults``, then ``overrides``."""
    label = detail if name is None else f"{name} ({detail})" if detail else str(name)
    # Escaping the label, and not the legend's text, survives a later ax.legend().
    if import_pyplot().rcParams["text.parse_math"]:
        label = label.replace("$", r"\$")
    if label.startswith("_"):  # Legends skip such labels.
        label = f" {label}"
    return {"label": label, **defaults, **normalize_kwargs(dict(overrides), Line2D)}


def show_legend(ax: Axes, location: Literal["upper left", "lower right"]) -> None:
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(loc=location, fontsize="small").get_texts():
            text.set_usetex(False)


def wrap_text(text: object, width: int, n_lines: int) -> str:
    printable = "".join(c if c.isprintable() else " " for c in str(text)[: 4 * width * n_lines])
    lines = textwrap.wrap(" ".join(printable.split()), width)
    if len(lines) > n_lines:
        lines[n_lines - 1 :] = [lines[n_lines - 1][: width - 1] + "…"]
    return "\n".join(lines)
