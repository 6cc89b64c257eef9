"""The check that views hold the same samples in the same order."""

from collections.abc import Mapping, Sequence

import numpy as np

from rashomon_rep._utils import BoolArray, Float32Array, limit_blas_threads, to_numpy, warn_caller
from rashomon_rep.neighbors import CosineIndex

# Most pools pass on the first sample. The larger ones detect weakly related views.
_SAMPLE_SIZES = (40, 160, 1500)
_MIN_ROWS = 50
_MIN_STANDARD_ERRORS = 5


class MisalignedViewsWarning(UserWarning):
    """Two views of a pool share no more neighbors than unrelated rows would."""


def warn_if_misaligned(
    indexes: Mapping[str, CosineIndex], pairs: Sequence[tuple[str, str]]
) -> None:
    n_rows = len(next(iter(indexes.values())))
    if n_rows < _MIN_ROWS:
        return
    unrelated = list(dict.fromkeys((min(pair), max(pair)) for pair in pairs))
    for size in sorted({min(size, n_rows) for size in _SAMPLE_SIZES}):
        if not unrelated:
            return
        names = {name for pair in unrelated for name in pair}
        positions = np.arange(0, size * n_rows, n_rows) // size
        rows = {name: indexes[name].take(positions) for name in names}
        with limit_blas_threads():
            masks = {name: _find_neighbor_mask(rows[name]) for name in names}
        unrelated = [(a, b) for a, b in unrelated if not _can_be_aligned(masks[a], masks[b])]
    if unrelated:
        warn_caller(
            f"The views {', '.join(f'{a!r} and {b!r}' for a, b in unrelated)} agree no better than "
            "chance, so their rows are probably misaligned. Row i must be the same sample in every "
            "view: embed them without shuffling.",
            MisalignedViewsWarning,
        )


def _find_neighbor_mask(rows: Float32Array) -> BoolArray:
    """Return an (n_rows, n_rows) mask of each row's nearest 10% of the others, ties included."""
    similarities = np.ascontiguousarray(to_numpy(rows @ rows.T))
    np.fill_diagonal(similarities, -2)
    return similarities >= np.sort(similarities)[:, -(len(similarities) // 10), None]


def _can_be_aligned(first: BoolArray, second: BoolArray) -> bool:
    """Whether two masks overlap significantly more than independent ones would."""
    first_counts, second_counts = first.sum(axis=1), second.sum(axis=1)
    # The test has no power for a view whose similarities are nearly all tied.
    if max(first_counts.sum(), second_counts.sum()) > 0.75 * first.size:
        return True
    expected = first_counts @ second_counts / (len(first) - 1)
    return bool(np.count_nonzero(first & second) > expected + _MIN_STANDARD_ERRORS * expected**0.5)
