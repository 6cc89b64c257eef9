"""Training rows that are read a block at a time, and the base of regressors that accept them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted, validate_data

from rashomon_rep._utils import (
    ArrayInput,
    Float32Array,
    Float64Array,
    IndexArray,
    RandomSeed,
    Rows,
    allocate_file_array,
    get_working_bytes,
    is_tensor,
    make_row_slices,
    normalize_rows,
    normalize_sparse_rows,
    run_in_threads,
    to_numpy,
    track_progress,
)
from rashomon_rep.views import Views, get_source

type Seed = RandomSeed | np.random.Generator

BLOCK_ROWS = 512
# Wider sparse views are folded to this width, from which the default keeps 128 components.
MAX_SPARSE_WIDTH = 3072
_BYTES_PER_FETCH = 2**25

# Arrays of these dtypes are not copied, so a memory map stays on disk.
_ARRAY_CHECKS = frozendict(dtype=[np.float32, np.float16, np.float64], ensure_all_finite=False)


class RowReader(NamedTuple):
    """A matrix whose rows are converted to float32 only when they are read."""

    shape: tuple[int, int]
    read: Callable[[Rows], Float32Array]
    # Each read of a table or a Dask array has a large fixed cost.
    has_read_overhead: bool = False

    @classmethod
    def from_array(cls, array: NDArray[np.floating]) -> RowReader:
        def read(rows: Rows) -> Float32Array:
            with np.errstate(over="ignore"):
                block = np.ascontiguousarray(array[_to_key(rows)], np.float32)
            if not np.isfinite(block).all():
                assert_all_finite(block, input_name="X")
            return block

        return cls(array.shape, read)

    @classmethod
    def from_view(cls, X: Views, name: str, folded_width: int | None = None) -> RowReader:
        """Read one view's unit rows. Errors give the true row index only for a range of rows.

        All-zero rows stay zero. With ``folded_width``, column j is first added to column
        ``j % folded_width``.
        """
        X = X.select([name])

        def read(rows: Rows) -> Float32Array:
            first_row = rows.start if isinstance(rows, range) else 0
            block = X[_to_key(rows)][name]
            if folded_width:
                unit_rows = normalize_sparse_rows(block, name, first_row, allow_zeros=True)
                entries = unit_rows.data, unit_rows.indices % folded_width, unit_rows.indptr
                block = csr_array(entries, (unit_rows.shape[0], folded_width))
            return normalize_rows(block, name, first_row, allow_zeros=True)

        source, _ = get_source(X, name)
        is_array = isinstance(source, np.ndarray) or is_tensor(source) or issparse(source)
        shape = len(X), folded_width or X.shape_of(name)[1]
        return cls(shape, read, has_read_overhead=not is_array)

    def map[Out: np.ndarray](self, function: Callable[[Float32Array], ArrayLike], out: Out) -> Out:
        """Fill ``out`` with ``function`` of each block of rows, in parallel."""
        n_bytes = min(_BYTES_PER_FETCH, get_working_bytes() // 16) * self.has_read_overhead
        fetched_rows = BLOCK_ROWS * max(1, n_bytes // (4 * self.shape[1] * BLOCK_ROWS))
        with track_progress(self.shape[0], "Reading rows") as advance:

            def map_chunk(chunk: slice) -> None:
                rows = self.read(range(chunk.start, chunk.stop))
                for block in make_row_slices(len(rows), BLOCK_ROWS):
                    out[chunk][block] = function(rows[block])
                advance(len(rows))

            run_in_threads(map_chunk, make_row_slices(self.shape[0], fetched_rows))
        return out

    def prepare_for_training(self, n_readers: int = 1) -> RowReader:
        """Validate every row once, and return a reader with fast random access.

        The converted rows are cached if ``n_readers`` such caches fit in the working memory.
        """
        if 4 * self.shape[0] * self.shape[1] <= get_working_bytes() // (2 * n_readers):
            rows = np.empty(self.shape, np.float32)
        elif self.has_read_overhead:
            rows = allocate_file_array(self.shape, np.float32)
        else:
            self.map(lambda block: True, np.empty(self.shape[0], bool))
            return self
        self.map(lambda block: block, rows)
        return RowReader(self.shape, rows.__getitem__)


class Dataset(NamedTuple):
    """The subset ``rows`` of a matrix X. ``y`` holds (len(X), n_targets) targets."""

    X: RowReader
    y: Float64Array
    rows: IndexArray

    @classmethod
    def from_reader(cls, X: RowReader, y: ArrayInput) -> Dataset:
        targets = np.asarray(y, np.float64).reshape(X.shape[0], -1)
        return cls(X.prepare_for_training(), targets, np.arange(len(targets)))

    def split(self, n_held_out: int, rng: np.random.Generator) -> tuple[Dataset, Dataset | None]:
        """Return a training set, and a validation set of up to ``n_held_out`` random rows."""
        n_held_out = min(n_held_out, len(self.rows) - 1)
        if not n_held_out:
            return self, None
        held_out, remaining = np.split(rng.permutation(self.rows), [n_held_out])
        return self._replace(rows=np.sort(remaining)), self._replace(rows=np.sort(held_out))


def concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    """Return both sets as one, whose rows must be read in ascending order."""
    n_first, width = first.X.shape

    def read(rows: Rows) -> Float32Array:
        low, high = np.split(np.asarray(rows), [np.searchsorted(rows, n_first)])
        return np.concatenate([first.X.read(low), second.X.read(high - n_first)])

    return Dataset(
        RowReader((n_first + second.X.shape[0], width), read),
        np.concatenate([first.y, second.y]),
        np.concatenate([first.rows, n_first + second.rows]),
    )


class StreamingRegressor(RegressorMixin, BaseEstimator):
    """A regressor that never needs the whole of X in memory."""

    def predict(self, X: ArrayInput) -> Float64Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        check_is_fitted(self)
        X = validate_data(self, _detach_tensor(X), reset=False, **_ARRAY_CHECKS)
        rows = RowReader.from_array(np.asarray(X))
        return rows.map(self.predict_block, np.empty(rows.shape[0]))

    def predict_block(self, block: Float32Array) -> NDArray[np.floating]:
        """Predict finite float32 rows of the fitted width, with no checks."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "weights_")

    def _make_datasets(
        self, X: object, y: ArrayInput, X_val: object, y_val: ArrayInput | None
    ) -> tuple[Dataset, Dataset | None]:
        if (X_val is None) != (y_val is None):
            name = "X_val" if X_val is None else "y_val"
            raise ValueError(f"X_val and y_val must both be set or both be None, got {name}=None.")
        self.__dict__.pop("weights_", None)
        train = self._make_dataset(X, y, reset=True)
        return train, None if y_val is None else self._make_dataset(X_val, y_val, reset=False)

    def _make_dataset(self, X: object, y: ArrayInput, reset: bool) -> Dataset:
        if isinstance(X, RowReader):
            self.n_features_in_ = X.shape[1]
            return Dataset.from_reader(X, y)
        X, y = _detach_tensor(X), _detach_tensor(y)
        array, y = validate_data(self, X, y, reset=reset, y_numeric=True, **_ARRAY_CHECKS)
        return Dataset.from_reader(RowReader.from_array(array), y)


def is_wide_and_sparse(X: Views, name: str) -> bool:
    """Whether dense copies of this view's rows would be too large to train on."""
    return issparse(get_source(X, name)[0]) and X.shape_of(name)[1] > MAX_SPARSE_WIDTH


def make_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator for ``random_state``. None does not use NumPy's global state."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    return np.random.default_rng(random_state)


def _to_key(rows: Rows) -> slice | IndexArray:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def _detach_tensor[T](array: T) -> T | np.ndarray:
    return to_numpy(array) if is_tensor(array) else array
