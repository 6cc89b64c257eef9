"""The neighbor gallery."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
lazy from matplotlib.axes import Axes
lazy from matplotlib.patches import Rectangle

from rashomon_rep._classifier import as_column
from rashomon_rep._utils import ArrayInput, check_choice, to_numpy
from rashomon_rep.encoders import load_image
from rashomon_rep.encoders.inputs import Samples, SamplesLike
from rashomon_rep.plot._drawing import VERBATIM, Style, check_scorer, import_pyplot, wrap_text
from rashomon_rep.views import ViewsLike, as_views

type Pixels = NDArray[np.uint8]

_MAX_QUERIES = 12
_THUMBNAIL_PIXELS = (256, 256)
_ALL_VIEWS_STYLE = {"edgecolor": "#009e73", "linewidth": 3, "label": "In every model's list"}
_SOME_VIEWS_STYLE = {"edgecolor": "#e69f00", "linewidth": 2.5, "ls": "--"}
_COUNT_BOX_STYLE = {"boxstyle": "round,pad=0.15", "facecolor": "#e69f00", "linewidth": 0}
_ONE_VIEW_STYLE = {"edgecolor": "0.8", "linewidth": 0.5}

# The width and height of a grid cell.
_CELL_INCHES = {"image": (1.0, 1.15), "text": (3.0, 0.62)}
# Text columns narrow to fit a page, down to a minimum width.
_PAGE_INCHES = 10.2
_MIN_COLUMN_INCHES = 1.7
_CHARACTERS_PER_INCH = 15


class NeighborGalleryDisplay:
    """Each query beside its nearest pool images or texts in every model, shared ones framed.

    A dashed frame is marked with the number of models that list its neighbor, as in "2/6". This is
    paper 1's Figure 7 and paper 2's Figure 5. Only the samples shown are read.

    Parameters
    ----------
    neighbors : Views or dict of arrays of shape (n_queries, n_neighbors)
        The indices from a scorer's ``kneighbors``.
    queries, pool : sequences of images or of texts
        The raw samples, in row order and in any form that the encoders take.
    modality : {"image", "text"}, default="image"
    titles : sequence of str of length n_queries, optional
    pool_labels : array-like of shape (n_pool,), optional
        A caption for each pool sample, such as its class.

    Attributes
    ----------
    n_sharing : ndarray of shape (n_queries, n_views, n_neighbors)
        The number of views whose displayed neighbors include each one.
    axes_ : list of Axes
        One for each query.
    figure_ : Figure
    """

    def __init__(
        self,
        neighbors: ViewsLike,
        queries: SamplesLike,
        pool: SamplesLike,
        *,
        modality: str = "image",
        titles: Sequence[str] | None = None,
        pool_labels: ArrayInput = None,
    ) -> None:
        self.modality = check_choice("modality", modality, _CELL_INCHES)
        self.neighbors = {name: to_numpy(indices) for name, indices in as_views(neighbors).items()}
        indices = np.stack(list(self.neighbors.values()), axis=1)
        _check_query_count(len(indices))
        self.queries, self.pool = Samples(queries, modality, None), Samples(pool, modality, None)
        _check_length("queries", len(self.queries), len(indices))
        if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= len(self.pool):
            raise ValueError(
                f"neighbors must hold row indices of the {len(self.pool)} pool samples, got "
                f"{indices.dtype} up to {indices.max()}. kneighbors returns (distances, indices)."
            )
        self.titles = (
            [""] * len(indices) if titles is None else as_column(titles, "titles", len(indices))
        )
        self.pool_labels = (
            None if pool_labels is None else as_column(pool_labels, "pool_labels", len(self.pool))
        )
        self.n_sharing = (indices[:, :, :, None, None] == indices[:, None, None]).sum(axis=(3, 4))

    @classmethod
    def from_estimator(
        cls,
        scorer: BaseEstimator,
        X: ViewsLike,
        queries: SamplesLike,
        pool: SamplesLike,
        *,
        n_neighbors: int = 5,
        modality: str = "image",
        query_labels: ArrayInput = None,
        pool_labels: ArrayInput = None,
        axes: Axes | Iterable[Axes] | None = None,
    ) -> Self:
        """Search a fitted scorer's pool for a few samples, and plot their neighbors in each view.

        Parameters
        ----------
        scorer : fitted NeighborhoodAgreement or LatentAgreementScorer
        X : Views
            The embeddings of ``queries``.
        n_neighbors : int, default=5
            How many to show. The agreement in each title is at the scorer's own k.
        query_labels : array-like of shape (n_queries,), optional
            Added to the titles.
        queries, pool, modality, pool_labels, axes
            As in the constructor and :meth:`plot`.
        """
        check_scorer(scorer, "kneighbors")
        X = as_views(X)
        _check_query_count(len(X))
        titles = [f"agreement {score:.2f}" for score in scorer.score_samples(X)]
        if query_labels is not None:
            labels = as_column(query_labels, "query_labels", len(X))
            titles = [f"{label}: {title}" for label, title in zip(labels, titles, strict=True)]
        _, indices = scorer.kneighbors(X, n_neighbors)
        display = cls(
            indices, queries, pool, modality=modality, titles=titles, pool_labels=pool_labels
        )
        _check_length("pool", len(display.pool), scorer.n_samples_fit_)
        return display.plot(axes)

    def plot(self, axes: Axes | Iterable[Axes] | None = None) -> Self:
        """Draw on one Axes for each query, or in a new figure."""
        n_queries, n_views, n_neighbors = self.n_sharing.shape
        # Read first, so that an invalid sample raises before a figure opens.
        queries = [self._read_sample(self.queries, row, "queries") for row in range(n_queries)]
        shown = np.unique(list(self.neighbors.values())).tolist()
        samples = {row: self._read_sample(self.pool, row, "pool") for row in shown}

        is_image = self.modality == "image"
        draw = self._draw_images if is_image else self._draw_texts
        extent = (n_neighbors + 2.4, n_views) if is_image else (n_views, n_neighbors + 1)
        self.axes_ = self._create_axes(extent) if axes is None else list(np.array(axes).flat)
        _check_length("axes", len(self.axes_), n_queries)
        for row, ax in enumerate(self.axes_):
            draw(ax, row, queries[row], samples)
            ax.set_title(str(self.titles[row]), loc="left", weight="bold", size=10, **VERBATIM)
            ax.set(xlim=(0, extent[0]), ylim=(extent[1], 0))
            ax.set_axis_off()
        styles = [_ALL_VIEWS_STYLE]
        if n_views > 2:
            styles.append(_SOME_VIEWS_STYLE | {"label": f"n/{n_views}: in n models' lists"})
        self.axes_[-1].legend(
            handles=[_make_frame(0, 0, 1, 1, style) for style in styles],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=2,
            frameon=False,
        )
        self.figure_ = self.axes_[0].figure
        return self

    def _create_axes(self, extent: tuple[float, float]) -> list[Axes]:
        n_queries = len(self.n_sharing)
        width, height = np.multiply(extent, self._get_cell_inches())
        n_columns = 2 if self.modality == "image" and n_queries > 2 else 1
        n_rows = -(-n_queries // n_columns)
        size = (n_columns * (width + 0.3), n_rows * (height + 0.45) + 0.4)
        figure = import_pyplot().figure(figsize=size, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
        return [figure.add_subplot(n_rows, n_columns, row + 1) for row in range(n_queries)]

    def _get_cell_inches(self) -> tuple[float, float]:
        width, height = _CELL_INCHES[self.modality]
        if self.modality == "text":
            width = max(_MIN_COLUMN_INCHES, min(width, _PAGE_INCHES / len(self.neighbors)))
        return width, height

    def _read_sample(self, samples: Samples, row: int, name: str) -> Any:
        if self.modality == "text":
            return str(samples[row])
        try:
            image = load_image(samples[row])
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot read the image in row {row} of {name}: {error}. For texts, pass "
                "modality='text'."
            ) from error
        image.thumbnail(_THUMBNAIL_PIXELS)
        return np.asarray(image)

    def _draw_images(
        self, ax: Axes, row: int, query: Pixels, samples: Mapping[int, Pixels]
    ) -> None:
        """Draw one row for each view, to the right of the query."""
        aspect = _CELL_INCHES["image"][1] / _CELL_INCHES["image"][0]

        def draw_image(pixels: Pixels, x: float, y: float, side: float, style: Style) -> None:
            height, width = side * np.divide(pixels.shape[:2], max(pixels.shape[:2])) / [aspect, 1]
            left, top = x - width / 2, y - height / 2
            ax.imshow(pixels, extent=(left, left + width, top + height, top), aspect=aspect)
            ax.add_patch(_make_frame(left, top, width, height, style))

        draw_image(query, 0.65, len(self.neighbors) / 2 - 0.07, 1.25, {"edgecolor": "black"})
        for view, (name, indices) in enumerate(self.neighbors.items()):
            label = wrap_text(name, 12, 4)
            _draw_text(ax, 2.33, view + 0.43, label, ha="right", va="center", size=9)
            for rank, pool_row in enumerate(indices[row]):
                style = self._get_frame_style(row, view, rank)
                draw_image(samples[pool_row], rank + 2.9, view + 0.43, 0.88, style)
                self._draw_count(ax, rank + 3.34, view + 0.05, row, view, rank)
                caption = self._get_caption(pool_row, 15)
                _draw_text(ax, rank + 2.9, view + 0.85, caption, ha="center", va="top", size=7)

    def _draw_texts(self, ax: Axes, row: int, query: str, samples: Mapping[int, str]) -> None:
        """Draw one column for each view, below the query."""
        width = int(self._get_cell_inches()[0] * _CHARACTERS_PER_INCH)
        query = wrap_text(query, width * len(self.neighbors) * 3 // 4, 2)
        _draw_text(ax, 0.02, 0.3, query, va="center", size=10, style="italic")
        for view, (name, indices) in enumerate(self.neighbors.items()):
            title = wrap_text(name, width * 3 // 4, 1)
            _draw_text(ax, view + 0.02, 0.88, title, weight="bold", size=9)
            for rank, pool_row in enumerate(indices[row]):
                top = rank + 1.05
                style = self._get_frame_style(row, view, rank)
                ax.add_patch(_make_frame(view + 0.02, top, 0.94, 0.86, style))
                self._draw_count(ax, view + 0.95, top, row, view, rank)
                caption = self._get_caption(pool_row, width)
                text = wrap_text(samples[pool_row], width, 3 if caption else 4)
                _draw_text(ax, view + 0.045, top + 0.07, text, va="top", size=7, linespacing=1.1)
                _draw_text(ax, view + 0.935, top + 0.79, caption, ha="right", size=6, color="0.4")

    def _draw_count(self, ax: Axes, x: float, y: float, row: int, view: int, rank: int) -> None:
        """Mark a dashed frame's top right corner with the number of views that share it."""
        if 1 < (count := self.n_sharing[row, view, rank]) < len(self.neighbors):
            text = f"{count}/{len(self.neighbors)}"
            _draw_text(ax, x, y, text, ha="right", va="center", size=6.5, bbox=_COUNT_BOX_STYLE)

    def _get_frame_style(self, row: int, view: int, rank: int) -> Style:
        count = self.n_sharing[row, view, rank]
        if count == 1:
            return _ONE_VIEW_STYLE
        return _ALL_VIEWS_STYLE if count == len(self.neighbors) else _SOME_VIEWS_STYLE

    def _get_caption(self, pool_row: int, width: int) -> str:
        return "" if self.pool_labels is None else wrap_text(self.pool_labels[pool_row], width, 1)


def _make_frame(left: float, top: float, width: float, height: float, style: Style) -> Rectangle:
    return Rectangle((left, top), width, height, fill=False, clip_on=False, **style)


def _draw_text(ax: Axes, x: float, y: float, text: str, **style: Any) -> None:
    if text:
        ax.text(x, y, text, in_layout=False, **style, **VERBATIM)


def _check_query_count(n_queries: int) -> None:
    if not 1 <= n_queries <= _MAX_QUERIES:
        raise ValueError(
            f"A gallery shows 1 to {_MAX_QUERIES} queries, got {n_queries}. Choose some rows, "
            "such as those of lowest agreement: X[scorer.score_samples(X).argsort()[:4]]."
        )


def _check_length(name: str, length: int, expected: int) -> None:
    if length != expected:
        raise ValueError(
            f"{name} must have one item for each of the {expected} embedded samples, in the same "
            f"order, got {length}."
        )
