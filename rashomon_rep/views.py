"""The container that every estimator takes as X, and its validation."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, Self, TypeGuard

import numpy as np
from scipy.sparse import issparse

from rashomon_rep._utils import (
    ArrayInput,
    Rows,
    as_row_source,
    check_embedding_shape,
    check_integer,
    get_column_labels,
    take_rows,
    to_numpy,
)

CLASSIFIER_OUTPUTS = ("logits", "proba")

# What an estimator takes as X: ``as_views`` converts it.
type ViewsLike = Views | Mapping[str, ArrayInput] | Sequence[ArrayInput]


class _Entry(NamedTuple):
    source: Any
    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.source.shape[1:])

    def select_rows(self, rows: Rows) -> _Entry:
        if isinstance(rows, range):
            stop = rows.stop if rows.stop >= 0 else None
            selected = self.rows[rows.start : stop : rows.step]
            # torch rejects an index with negative strides.
            return _Entry(self.source, selected if isinstance(selected, range) else selected.copy())
        if isinstance(self.rows, range):
            return _Entry(self.source, self.rows.start + self.rows.step * rows)
        return _Entry(self.source, self.rows[rows])


class Views:
    """An immutable set of named, row-aligned arrays: the same samples, seen by several models.

    ``X["clip"]`` is one array, and ``X[rows]`` is a lazy ``Views`` of those rows. Building,
    splitting and cloning copy no data. The entries ``logits`` and ``proba`` hold a classifier's
    output. They, and 1-D entries, are never treated as embeddings.

    Parameters
    ----------
    arrays : dict, list of 2-D arrays or Views, optional
        The arrays of a list are named ``view0``, ``view1`` and so on.
    **named : array-like of shape (n_samples, width) or (n_samples,)
        NumPy arrays, memory maps, DataFrames, SciPy sparse matrices or torch tensors.

    Examples
    --------
    >>> import numpy as np
    >>> X = Views(clip=np.ones((10, 4)), dino=np.ones((10, 6)))
    >>> X[:3]
    Views(3 rows; clip: 4, dino: 6)
    """

    __slots__ = ("_entries",)

    def __init__(self, arrays: ViewsLike | None = None, /, **named: ArrayInput) -> None:
        entries = {} if arrays is None else _to_entries(arrays)
        if repeated := sorted(entries.keys() & named.keys()):
            raise ValueError(f"The views {repeated} are given twice. Use assign to replace a view.")
        self._entries: dict[str, _Entry] = _check_alignment(entries | _to_entries(named))

    @classmethod
    def from_columns(cls, X: ArrayInput, widths: Mapping[str, int]) -> Self:
        """Split one matrix or DataFrame into views of the given widths, from left to right."""
        source = as_row_source(X, "X")
        sizes = [check_integer(f"widths[{name!r}]", width) for name, width in widths.items()]
        if source.shape[1:] != (sum(sizes),):
            raise ValueError(
                f"The widths {dict(widths)} add up to {sum(sizes)} columns, but X has shape "
                f"{tuple(source.shape)}. Name every column, or drop the others."
            )
        table = getattr(source, "iloc", source)
        blocks = zip(widths, sizes, np.cumsum(sizes).tolist(), strict=True)
        return cls({name: table[:, end - size : end] for name, size, end in blocks})

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all entries, in order."""
        return tuple(self._entries)

    @property
    def embedding_names(self) -> tuple[str, ...]:
        """The names of the entries that are embeddings, in order."""
        return tuple(filter(self._is_embedding, self._entries))

    @property
    def shape(self) -> tuple[int]:
        """``(n_samples,)``."""
        return (len(self),)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return the shape of one entry, without reading it."""
        return self._get_entry(name).shape

    def assign(self, **named: ArrayInput) -> Self:
        """Return a ``Views`` with these entries added or replaced."""
        return self._from_entries(_check_alignment(self._entries | _to_entries(named)))

    def select(self, names: Sequence[str]) -> Self:
        """Return a ``Views`` of these entries only, in this order."""
        if (names := tuple(names)) == self.names:
            return self
        return self._from_entries(_check_alignment({name: self._get_entry(name) for name in names}))

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield each name with its array."""
        return ((name, self[name]) for name in self._entries)

    def __getitem__(self, key: object) -> Any:
        if isinstance(key, str):
            return take_rows(*self._get_entry(key))
        # scikit-learn indexes as X[rows, ...].
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
            key = key[0]
        rows = _to_row_indices(key, n_rows := len(self))
        if isinstance(rows, range) and rows == range(n_rows):
            return self
        return self._from_entries(
            {name: entry.select_rows(rows) for name, entry in self._entries.items()}
        )

    def __len__(self) -> int:
        return len(next(iter(self._entries.values())).rows)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> NoReturn:
        raise TypeError("Views has both rows and names: iterate over .names or .items().")

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            f"Views holds several arrays, {list(self.names)}, and this step needs one. Pass it "
            f"X[{self.names[0]!r}], or put a rashomon_rep estimator before it."
        )

    def __repr__(self) -> str:
        widths = (
            f"{name}: {' x '.join(map(str, entry.shape[1:])) or '1-D'}"
            for name, entry in self._entries.items()
        )
        return f"Views({len(self)} rows; {', '.join(widths)})"

    def __reduce__(self) -> tuple[object, ...]:
        # A subset pickles only its own rows, so that the source's other rows do not leak.
        return type(self), (dict(self.items()),)

    def __sklearn_clone__(self) -> Self:
        return self

    def _get_entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise KeyError(f"There is no view named {name!r}. The views are {list(self.names)}.")
        return self._entries[name]

    def _is_embedding(self, name: str) -> bool:
        entry = self._entries.get(name)
        return entry is not None and name not in CLASSIFIER_OUTPUTS and len(entry.source.shape) > 1

    @classmethod
    def _from_entries(cls, entries: dict[str, _Entry]) -> Self:
        views = cls.__new__(cls)
        views._entries = entries
        return views


def as_views(X: ViewsLike) -> Views:
    """Return a ``Views``, a dict or a list of 2-D arrays as a ``Views``."""
    return X if isinstance(X, Views) else Views(X)


def has_views(X: object) -> TypeGuard[ViewsLike]:
    """Whether X is several named or listed arrays, as opposed to a single array."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and len(np.shape(X[0])) > 1
    # SciPy's dok_array is a Mapping too.
    return isinstance(X, Views | Mapping) and not issparse(X)


def get_source(X: Views, name: str) -> tuple[Any, Rows]:
    """Return an entry's user-supplied array, and the row indices that X selects from it."""
    return X._get_entry(name)


def get_embedding_widths(X: Views, names: Sequence[str] | None = None) -> dict[str, int]:
    """Return the width of each named embedding, or of all of them."""
    widths = {}
    for name in X.embedding_names if names is None else names:
        if not X._is_embedding(name):
            raise ValueError(
                f"X has no embedding named {name!r}. Its embeddings are {list(X.embedding_names)}; "
                "'logits', 'proba' and 1-D entries do not count. One sample has shape (1, width)."
            )
        check_embedding_shape(shape := X.shape_of(name), name)
        widths[name] = shape[1]
    return widths


def check_widths(X: Views, fitted: Mapping[str, int]) -> None:
    """Raise unless X has each embedding seen in fit, at the same width."""
    for name, width in get_embedding_widths(X, list(fitted)).items():
        if width != fitted[name]:
            raise ValueError(
                f"View {name!r} has width {width}, but it had width {fitted[name]} in fit. Embed "
                "the samples with the same model, under the same name."
            )


def get_column_names(X: Views, name: str) -> tuple[str, ...] | None:
    """Return the column names of an entry that is a DataFrame, if they are unique."""
    names = tuple(map(str, get_column_labels(X._get_entry(name).source)))
    return names if names and len(set(names)) == len(names) else None


def align_columns(X: Views, fitted: Mapping[str, Sequence[str]]) -> Views:
    """Return X with the columns of each DataFrame in the order of its ``fitted`` names.

    Columns match by position if the two have no name in common, or either has only integer names.
    """
    entries = dict(X._entries)
    for name, expected in fitted.items():
        actual = get_column_names(X, name)
        if actual is None or actual == tuple(expected):
            continue
        positions = {column: position for position, column in enumerate(actual)}
        missing = [column for column in expected if column not in positions]
        if not missing:
            source, rows = entries[name]
            order = [positions[column] for column in expected]
            entries[name] = _Entry(getattr(source, "iloc", source)[:, order], rows)
        elif len(missing) < len(expected) and not any(
            all(map(str.isdigit, columns)) for columns in (actual, expected)
        ):
            raise ValueError(
                f"View {name!r} lacks {len(missing)} of the columns that it had in fit, such as "
                f"{missing[:5]}. Pass the same columns, or .to_numpy() to match by position."
            )
    return X._from_entries(entries)


def resolve_anchor(anchor: str | int, names: Sequence[str]) -> str:
    """Return the name that ``anchor``, a name or a position, selects from ``names``."""
    if isinstance(anchor, str) and anchor in names:
        return str(anchor)
    is_index = isinstance(anchor, Integral) and not isinstance(anchor, bool)
    if is_index and -len(names) <= int(anchor) < len(names):
        return names[int(anchor)]
    raise ValueError(
        f"anchor must be the name or position of one of the embeddings {list(names)}, "
        f"got {anchor!r}."
    )


def _to_entries(arrays: ViewsLike) -> dict[str, _Entry]:
    if isinstance(arrays, Views):
        return arrays._entries
    if not has_views(arrays):
        raise TypeError(
            "Expected several views of the same samples: a Views, a dict of arrays or a list of "
            f"2-D arrays, got {type(arrays).__name__}. Use Views(a=A, b=B), or Views.from_columns "
            "to split one matrix."
        )
    if not isinstance(arrays, Mapping):
        arrays = {f"view{index}": array for index, array in enumerate(arrays)}
    entries = {}
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"View names must be strings, got {name!r}.")
        source = as_row_source(array, name)
        entries[name] = _Entry(source, range(source.shape[0]))
    return entries


def _check_alignment(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    if not entries:
        raise ValueError("Views needs at least one array, as in Views(clip=C, dino=D).")
    lengths = {name: len(entry.rows) for name, entry in entries.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Views must have one row for each sample, but their lengths differ: {lengths}. "
            "Embed the same samples, in the same order, with every model."
        )
    tables = {name: entry for name, entry in entries.items() if hasattr(entry.source, "iloc")}
    check_same_order({name: take_rows(table.index, rows) for name, (table, rows) in tables.items()})
    return entries


def check_same_order(indexes: Mapping[str, Any]) -> None:
    """Raise if pandas indexes show that rows at one position are different samples."""
    for (first_name, first), (second_name, second) in itertools.combinations(indexes.items(), 2):
        if first.equals(second):
            continue
        is_reordered = first.isin(second).all()
        # The default index, 0, 1, 2, ..., does not identify samples.
        has_default = any(np.array_equal(index, np.arange(len(index))) for index in (first, second))
        if is_reordered or not has_default:
            raise ValueError(
                f"The indexes of {first_name!r} and {second_name!r} "
                f"{'are in different orders' if is_reordered else 'hold different labels'}, so "
                "their rows are not the same samples. Align them with .loc[other.index], or "
                "pass .to_numpy() to match by position."
            )


def _to_row_indices(key: Any, n_rows: int) -> Rows:
    if isinstance(key, slice):
        return range(n_rows)[key] or range(0)
    rows = np.atleast_1d(to_numpy(key))
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise IndexError(
            f"Index Views by a name, a slice, row indices or a mask of {n_rows} booleans, got "
            f"{rows.dtype} of shape {rows.shape}. For several names, use .select(names)."
        )
    rows = rows.astype(np.intp)
    if rows.size and not -n_rows <= rows.min() <= rows.max() < n_rows:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are out of range for {n_rows} rows.")
    return np.where(rows < 0, rows + n_rows, rows)
