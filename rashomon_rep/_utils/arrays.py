"""Conversion of user-supplied arrays and tables to NumPy, and row normalization."""

import math
import re
import sys
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array, issparse, vstack

from rashomon_rep._utils.memory import allocate_aligned_array, check_file_size
from rashomon_rep._utils.threads import make_balanced_slices, make_row_slices, run_in_threads
from rashomon_rep._utils.types import REGULAR_LENGTHS, Float32Array, IndexArray
lazy from rashomon_rep._utils.row_kernels import normalize_block

type Rows = range | IndexArray

# The NumPy path's float64 copy of one block fits in the L2 cache.
_ELEMENTS_PER_BLOCK = 2**15
_ELEMENTS_PER_TASK = 2**20
# The names under which pandas, polars and Arrow read a saved DataFrame's index back.
_INDEX_COLUMN = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|")
_VECTOR_AS_TEXT = re.compile(r"\[\s*-?\d*\.\d[\d\s.,eE+-]*\]")


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, getattr(torch, "Tensor", ()))


def is_dask(array: object) -> bool:
    return hasattr(type(array), "__dask_graph__")


def to_numpy(array: Any) -> NDArray[Any]:
    """Return an array, tensor, table or list as a NumPy array, without a copy where possible."""
    if issparse(array):
        return array.toarray()
    if is_tensor(array):
        # NumPy has no bfloat16 or float8.
        needs_upcast = array.is_floating_point() and array.element_size() < 4
        return (array.detach().float() if needs_upcast else array).numpy(force=True)
    if isinstance(array, list | tuple) and array and is_tensor(array[0]):
        return np.stack([to_numpy(row) for row in array])
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(np.float64), np.nan)
    values = np.asarray(array)
    if values.dtype == object and values.ndim == 1 and _has_vectors(values):
        return np.stack([to_numpy(row) for row in values])
    return values


def to_real_numbers(array: object, name: str) -> NDArray[Any]:
    """As :func:`to_numpy`, for an array that must hold real numbers."""
    values = to_numpy(array)
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name!r} must hold real numbers.")
    remedy = "Drop columns of text or ids, and rows with missing values."
    if values.dtype != object:
        raise ValueError(f"{name!r} must hold numbers, got dtype {values.dtype}. {remedy}")
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name!r} must hold numbers: {error}. {remedy}") from error


def as_row_source(array: Any, name: str) -> Any:
    """Return an object with a known ``shape``, whose rows :func:`take_rows` can read."""
    if isinstance(array, list | tuple) and array and issparse(array[0]):
        array = vstack([row.reshape(-1, row.shape[-1]) for row in array])
    if issparse(array):
        return array.tocsr() if array.ndim == 2 else array.toarray()
    array = _unwrap_table(array)
    shape: tuple[Any, ...] = getattr(array, "shape", ())
    if is_dask(array) and not all(isinstance(size, Integral) for size in shape):
        raise ValueError(
            f"Dask does not know the shape of {name!r}. Pass array.compute_chunk_sizes(), or "
            "dataframe.to_dask_array(lengths=True)."
        )
    if not shape or (len(shape) == 1 and _has_vectors(array)):
        array = _stack_rows(array, name)
        shape = array.shape
    if len(shape) == 1 and _VECTOR_AS_TEXT.fullmatch(str(_get_first_value(array))):
        raise ValueError(
            f"{name!r} holds vectors as text, as a CSV file stores them. Parse each with "
            "json.loads, or save the embeddings as .npy or Parquet."
        )
    # Pooled feature maps are (n, width, 1, 1), and stacked batches of one are (n, 1, width).
    if len(shape) > 2 and shape[1:].count(1) >= len(shape) - 2 and hasattr(array, "reshape"):
        return array.reshape(shape[0], math.prod(shape[1:]))
    return array


def get_column_labels(array: Any) -> list[Hashable]:
    """Return the column labels of a pandas or polars DataFrame, and [] for any other array."""
    return list(array.columns) if hasattr(array, "columns") and hasattr(array, "dtypes") else []


def _unwrap_table(array: Any) -> Any:
    """Remove a saved index from a table's columns, and unwrap a single column of vectors."""
    labels = get_column_labels(array)
    # An index is saved first or last, and a table may have thousands of columns.
    outer = dict.fromkeys(labels[:3] + labels[-3:])
    index = [label for label in outer if isinstance(label, str) and _INDEX_COLUMN.fullmatch(label)]
    if index and len(index) < len(labels):
        array = array.set_index(index) if hasattr(array, "iloc") else array.drop(index)
    if (labels or isinstance(array, np.ndarray)) and array.shape[1:] == (1,):
        column = getattr(array, "iloc", array)[:, 0]
        return column if _has_vectors(column) else array
    return array


def _stack_rows(array: object, name: str) -> NDArray[Any]:
    try:
        values = to_numpy(array)
    except ValueError as error:
        raise ValueError(
            f"The rows of {name!r} differ in length. Each sample needs one vector of the same "
            "width: pool token embeddings, join batches with np.concatenate, and drop samples that "
            "have no vector."
        ) from error
    if values.ndim == 0:
        raise TypeError(
            f"{name!r} must be an array with one row per sample, got {type(array).__name__}."
        )
    return values


def _has_vectors(column: object) -> bool:
    return np.ndim(_get_first_value(column)) > 0


def _get_first_value(column: Any) -> Any:
    """Return the first value that is not missing, or None for a column of numeric dtype."""
    if is_tensor(column) or getattr(getattr(column, "dtype", None), "kind", "O") in "biuf":
        return None
    # pandas marks a missing value with NaN or NA.
    values = (v for v in column if not isinstance(v, float) and type(v).__name__ != "NAType")
    return next((value for value in values if value is not None), None)


def take_rows(array: Any, rows: Rows) -> Any:
    """Return rows by integer position, without converting the array's type."""
    check_file_size(array)
    key: Any = rows
    if isinstance(rows, range):
        if rows == range(array.shape[0]):
            return array
        key = slice(rows.start, rows.stop, rows.step) if rows.step > 0 else np.array(rows, np.intp)
    if hasattr(array, "iloc"):
        return array.iloc[key]
    is_array = isinstance(array, np.ndarray) or is_tensor(array) or is_dask(array)
    if is_array or isinstance(key, slice):
        return array[key]
    # Stores such as HDF5 accept only strictly increasing indices.
    distinct, inverse = np.unique(key, return_inverse=True)
    return array[distinct][inverse]


def check_embedding_shape(shape: tuple[int, ...], name: str) -> None:
    problem = f"View {name!r} must have shape (n_samples, width), got {shape}."
    if len(shape) > 2:
        raise ValueError(
            f"{problem} Pool token embeddings first, with .mean(axis=1); join batches with "
            "np.concatenate; or flatten feature maps with .reshape(n_samples, -1)."
        )
    if len(shape) < 2:
        raise ValueError(f"{problem} Reshape your data: one sample is .reshape(1, -1).")
    if shape[1] == 0:
        raise ValueError(
            f"View {name!r} has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )


def find_zero_rows(rows: Float32Array | csr_array) -> IndexArray:
    """Return the indices of the all-zero rows among normalized ones."""
    if isinstance(rows, csr_array):
        return np.flatnonzero(np.diff(rows.indptr) == 0)
    # Testing the first column excludes most dense rows.
    candidates = np.flatnonzero(rows[:, 0] == 0)
    return candidates[~rows[candidates].any(axis=1)]


def drop_unused_columns(*blocks: Any) -> tuple[IndexArray | slice, list[Any]]:
    """Return the columns that any of these CSR blocks uses, and the dense blocks of those columns.

    Inner products are unchanged. Dense blocks are returned as they are.
    """
    if not issparse(blocks[0]):
        return slice(None), list(blocks)
    columns = np.unique(np.concatenate([block.indices for block in blocks])).astype(np.intp)
    return columns, [block[:, columns].toarray() for block in blocks]


def normalize_rows(
    array: object,
    name: str,
    first_row: int = 0,
    *,
    allow_zeros: bool = False,
    compiled: bool = False,
) -> Float32Array:
    """Return a new C-ordered float32 array of the rows of a view, scaled to length 1.

    Errors number the rows from ``first_row``. An all-zero row raises unless ``allow_zeros``.
    ``compiled`` is faster but imports numba, and returns the read-only array that kernels expect.
    """
    values = to_real_numbers(array, name)
    check_embedding_shape(values.shape, name)
    n_rows, width = values.shape
    unit_rows = allocate_aligned_array((n_rows, width), np.float32)
    invalid_rows: list[int] = []

    def normalize_task(task: slice) -> None:
        source, target = values[task], unit_rows[task]
        if compiled and normalize_block(source, target):
            return
        for rows in make_row_slices(len(source), _ELEMENTS_PER_BLOCK // width):
            block = source[rows].astype(np.float64, order="C")
            with np.errstate(all="ignore"):
                lengths = np.sqrt(np.vecdot(block, block))
                if not (lengths.min() > REGULAR_LENGTHS[0] and lengths.max() < REGULAR_LENGTHS[1]):
                    block = np.ldexp(block, -np.frexp(np.abs(block).max(axis=1))[1][:, None])
                    lengths = np.sqrt(np.vecdot(block, block))
                    if allow_zeros:
                        lengths[lengths == 0] = 1
                    is_invalid = ~np.isfinite(lengths) | (lengths == 0)
                    invalid_rows.extend(np.flatnonzero(is_invalid)[:1] + task.start + rows.start)
                block *= (1 / lengths)[:, None]
                target[rows] = block

    run_in_threads(normalize_task, make_balanced_slices(n_rows, _ELEMENTS_PER_TASK // width))
    if invalid_rows:
        row = min(invalid_rows)
        raise _make_direction_error(name, first_row + row, is_zero=not values[row].any())
    unit_rows.setflags(write=not compiled)
    return unit_rows


def normalize_sparse_rows(
    array: object,
    name: str,
    first_row: int = 0,
    *,
    allow_zeros: bool = False,
    dtype: DTypeLike = np.float32,
) -> csr_array:
    """As :func:`normalize_rows`, but return a CSR array without duplicate or zero entries."""
    rows = csr_array(
        array if issparse(array) else normalize_rows(array, name, first_row, allow_zeros=True)
    )
    values = to_real_numbers(rows.data, name).astype(np.float64)
    rows = csr_array((values, rows.indices.copy(), rows.indptr.copy()), rows.shape)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    counts = np.diff(rows.indptr)
    row_indices = np.arange(len(counts)).repeat(counts)
    with np.errstate(all="ignore"):
        # Scaling by a power of two is exact, and keeps the squares within the range of float64.
        row_maxima = np.maximum.reduceat(np.abs(rows.data), rows.indptr[:-1][counts > 0])
        values = np.ldexp(rows.data, -np.frexp(row_maxima)[1].repeat(counts[counts > 0]))
        lengths = np.sqrt(np.bincount(row_indices, values * values, len(counts)))
    invalid = np.flatnonzero(~np.isfinite(lengths) | ((counts == 0) & (not allow_zeros)))
    if len(invalid):
        raise _make_direction_error(name, first_row + invalid[0], is_zero=not counts[invalid[0]])
    rows.data = (values * (1 / lengths[row_indices])).astype(dtype)
    return rows


def _make_direction_error(name: str, row: int, is_zero: bool) -> ValueError:
    return ValueError(
        f"Row {row} of view {name!r} {'is all zeros' if is_zero else 'contains NaN or infinity'}, "
        "so it has no direction. Embed that sample again, or drop it from every view."
    )
