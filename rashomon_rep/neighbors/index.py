"""Nearest neighbors in one view, in the same order with every backend."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
lazy from torch import Tensor

from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float64Array,
    IndexArray,
    Int64Array,
    check_embedding_shape,
    check_result_fits,
    get_thread_count,
    get_working_bytes,
    is_dask,
    is_tensor,
    make_row_slices,
    normalize_rows,
    reset_after_fork,
    to_numpy,
)
from rashomon_rep.neighbors._choice import resolve_backend
from rashomon_rep.neighbors.base import (
    Backend,
    Blockwise,
    ProgressCallback,
    SearchResult,
    ignore_progress,
    search_in_blocks,
)
from rashomon_rep.neighbors.numpy_backend import NumpyBackend
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows, as_read_only, is_out_of_core
from rashomon_rep.neighbors.torch_backend import TorchBackend
from rashomon_rep.views import Views, get_source
lazy from rashomon_rep.neighbors import _order, keys
lazy from rashomon_rep.neighbors._gpu.rows import DeviceRows, normalize_on_device

type Cuts = Sequence[int] | None

_ROWS_FOR_MEAN_DISTANCE = 2048
_BRUTE_FORCE_COLUMNS = 2**16
_build_lock = reset_after_fork(threading.RLock())


class _BuiltIndex(NamedTuple):
    backend: Backend
    structure: Any  # The result of backend.build.
    rows: PoolRows


class CosineIndex:
    """One view of a pool, ready to be searched.

    With an exact backend, the neighbors are those of a float64 brute-force search, except among
    similarities closer than 1e-6, and exact ties go to the lower index.

    Parameters
    ----------
    array : array-like of shape (n_pool, width), or Views with an entry called ``name``
        It is copied, unless it is a large memory map or Dask array.
    name : str, default="pool"
        The view's name in error messages.
    backend : {"auto", "numpy", "torch", "faiss"} or Backend, default="auto"
    device : str, default="auto"
    """

    def __init__(
        self,
        array: ArrayInput | Views,
        name: str = "pool",
        backend: str | Backend = "auto",
        device: Device = "auto",
    ) -> None:
        X = array if isinstance(array, Views) else Views({name: array})
        check_embedding_shape(shape := X.shape_of(name), name)
        source = get_source(X, name)[0]
        n_bytes = 4 * math.prod(shape)
        data_device = str(source.device) if is_tensor(source) and source.is_cuda else None
        resolved = resolve_backend(backend, device, math.prod(shape), data_device=data_device)
        stays_remote = is_dask(source) and isinstance(backend, Backend) and backend.remote
        self._rows: PoolRows
        if stays_remote or (is_out_of_core(source) and n_bytes > get_working_bytes() // 8):
            self._rows = LazyRows(X, name)
        elif (
            isinstance(resolved, TorchBackend)
            and (resident := resolved._load_resident_rows(X[name], shape, name)) is not None
        ):
            self._rows = resident
        else:
            check_result_fits(n_bytes, f"Pass view {name!r} as a memory map, which is not copied.")
            self._rows = normalize_rows(X[name], name, compiled=True)
        self.backend, self.device = backend, device
        self._built_index: _BuiltIndex | None = self._build_index(resolved)

    @classmethod
    def restore(cls, rows: UnitRows, backend: str | Backend, device: Device) -> Self:
        """Return the index of rows that :meth:`take` returned, without reading or copying them."""
        index = cls.__new__(cls)
        index.__setstate__({"_rows": rows, "backend": backend, "device": device})
        return index

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built_index": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _built_index=None)
        if isinstance(self._rows, np.ndarray):
            self._rows = as_read_only(self._rows)

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self._rows.shape[1])

    @property
    def rows(self) -> PoolRows:
        """The float32 unit rows: an array, or a proxy that is indexed like one."""
        return self._rows if self._built_index is None else self._built_index.rows

    @property
    def tolerance(self) -> float:
        """The maximum error of a float32 inner product of two rows, in any summation order."""
        return (self.width + 16) * 2.0**-25

    @property
    def uses_our_threads(self) -> bool:
        """Whether the backend is a ``NumpyBackend``, which runs on this package's threads."""
        return type(self._get_built_index().backend) is NumpyBackend

    @property
    def is_self_contained(self) -> bool:
        """Whether a search calls only NumPy and this package's kernels, on rows in memory."""
        return self.uses_our_threads and isinstance(self._rows, np.ndarray)

    @property
    def is_remote(self) -> bool:
        """Whether ``backend.remote`` is True, so searches run on cluster workers."""
        return self._get_built_index().backend.remote

    @property
    def device_rows(self) -> DeviceRows | None:
        """The rows, if they stay on a torch device that also resolves near-ties."""
        backend, _, rows = self._get_built_index()
        return rows if isinstance(backend, TorchBackend) and isinstance(rows, DeviceRows) else None

    def normalize_queries(
        self, array: ArrayInput, name: str, first_row: int = 0
    ) -> UnitRows | Tensor:
        """Return unit or all-zero rows, on the device of ``device_rows`` if there is one."""
        if (rows := self.device_rows) is None:
            return normalize_rows(array, name, first_row, allow_zeros=True, compiled=True)
        return normalize_on_device(array, name, rows.tensor.device, first_row, allow_zeros=True)

    def take_queries(self, rows: slice) -> UnitRows | Tensor:
        """Return pool rows in the form that ``normalize_queries`` returns."""
        return self.take(rows) if self.device_rows is None else self.device_rows.take(rows)

    def take(self, rows: slice | IndexArray) -> UnitRows:
        """Return the rows at a slice or at an array of indices, as float32 unit rows."""
        self.check_unchanged()
        return self.rows[rows]

    def mean_distance(self) -> float:
        """Return the mean cosine distance between two different rows, from a sample if large."""
        n_rows = min(len(self), _ROWS_FOR_MEAN_DISTANCE)
        sample = np.sort(np.random.default_rng(0).choice(len(self), n_rows, replace=False))
        total = np.zeros(self.width)
        for block in make_row_slices(n_rows, get_working_bytes() // (64 * self.width)):
            total += self.take(sample[block]).sum(axis=0, dtype=np.float64)
        return compute_mean_distance(total, n_rows)

    def search(self, queries: UnitRows | Tensor, k: int, cuts: Cuts = None) -> SearchResult:
        """Return the cosine distances and indices of the k nearest to unit queries, nearest first.

        With ``cuts``, only the set of the nearest c is exact, for each c in it. That saves ordering
        the rows between two cuts, and distances above 0.001 may be estimates.
        """
        if queries.shape[1:] != (self.width,) or not 1 <= k <= len(self):
            raise ValueError(
                f"queries must have shape (n_queries, {self.width}) and k must be from 1 to "
                f"n_pool={len(self)}, got shape {queries.shape} and k={k}."
            )
        self.check_unchanged()
        if self.device_rows is not None:
            return self.device_rows.search(queries, int(k))
        return self._search(as_read_only(to_numpy(queries)), k, self._count_candidates(k), cuts)

    def search_pool(
        self, k: int, advance: ProgressCallback = ignore_progress, cuts: Cuts = None
    ) -> SearchResult:
        """As ``search(self.rows, k)``, with half the products if the backend uses the symmetry."""
        self.check_unchanged()
        if self.device_rows is not None:
            return self.device_rows.search(self.device_rows.tensor, int(k), advance)
        backend, structure, rows = self._get_built_index()
        options = self._make_search_options(k, cuts)
        result = backend.search_pool(structure, rows, self._count_candidates(k), advance, **options)
        return self._sort_candidates(rows, result, k, cuts)

    def distances(
        self, queries: UnitRows | Tensor, rows: Int64Array, ids: Int64Array
    ) -> Float64Array:
        """Return the float64 cosine distance from each ``queries[rows]`` to pool row ``ids``."""
        if self.device_rows is not None:
            return self.device_rows.compute_distance_steps(queries, rows, ids) / keys.STEPS_PER_UNIT
        steps = _order.compute_pair_steps(to_numpy(queries), rows, self.rows, ids)
        return steps / keys.STEPS_PER_UNIT

    def all_keys(self, queries: UnitRows) -> Int64Array:
        """Return, for every query and pool row, an integer that sorts as the neighbors do."""
        return keys.compute_keys(queries, self.rows, slice(0, len(self)))

    def check_unchanged(self) -> None:
        """Raise if the file behind a memory-mapped pool has changed since it was indexed."""
        if isinstance(self._rows, LazyRows):
            self._rows.check_unchanged()

    def _build_index(self, backend: Backend | None = None, restored: bool = False) -> _BuiltIndex:
        rows = self._rows
        backend = backend or resolve_backend(self.backend, self.device, rows.size, restored)
        if isinstance(rows, LazyRows):
            if not (backend.remote and is_dask(rows.source)):
                rows.check_rows()
            if not backend.reads_lazily(rows):
                if not backend.exact:
                    # An approximate index is too expensive to rebuild for each search.
                    return _BuiltIndex(backend, backend.build(rows[:]), rows)
                backend = Blockwise(backend)
        structure = backend.build(rows)  # type: ignore[arg-type]
        return _BuiltIndex(backend, structure, backend.rows_of(structure, rows))

    def _get_built_index(self) -> _BuiltIndex:
        if self._built_index is None:
            with _build_lock:
                self._built_index = self._built_index or self._build_index(restored=True)
        return self._built_index

    def _count_candidates(self, k: int) -> int:
        """An exact backend returns more than k rows, which show whether the k-th is tied."""
        n_extra = 4 + self.width // 2048 + k * min(max(self.width, 512), 4096) // 16_384
        return int(min(len(self), k + n_extra) if self._get_built_index().backend.exact else k)

    def _make_search_options(self, k: int, cuts: Cuts) -> dict[str, tuple[int, int]]:
        return {"exact_ranks": (int(min(cuts or [0])), int(k))} if self.uses_our_threads else {}

    def _search(self, queries: UnitRows, k: int, n_candidates: int, cuts: Cuts) -> SearchResult:
        backend, structure, _ = self._get_built_index()
        options = self._make_search_options(k, cuts)

        def search_block(block: UnitRows) -> SearchResult:
            candidates = backend.search(structure, block, n_candidates, **options)
            return self._sort_candidates(block, candidates, k, cuts)

        return search_in_blocks(search_block, queries, k, ignore_progress, n_candidates)

    def _sort_candidates(
        self, queries: PoolRows, candidates: SearchResult, k: int, cuts: Cuts
    ) -> SearchResult:
        backend, _, pool = self._get_built_index()
        candidates = self._check_candidates(candidates, len(queries), k)
        indices = candidates[1]
        # tolerance=2 is the maximum cosine distance, so every approximate candidate is rescored.
        tolerance = self.tolerance if backend.exact else 2
        ranks = np.union1d(np.minimum(cuts, k) if cuts and backend.exact else range(1, k + 1), k)
        result, has_gap = _order.resolve_near_ties(queries, pool, candidates, ranks, tolerance)
        is_complete = indices.min(axis=1) >= 0
        may_omit_ties = backend.exact and indices.shape[1] < len(self)
        unresolved = np.flatnonzero(~is_complete | ~has_gap & may_omit_ties)
        n_candidates = 4 * indices.shape[1] + 64
        block_rows = get_working_bytes() // (32 * (self.width + 2 * k))
        for block in make_row_slices(len(unresolved), block_rows):
            rows = unresolved[block]
            retried = as_read_only(queries[rows])
            if is_complete[rows].all() and n_candidates < len(self) // 32:
                result[0][rows], result[1][rows] = self._search(retried, k, n_candidates, cuts)
            else:
                result[0][rows], result[1][rows] = _search_brute_force(retried, pool, k)
        return result

    def _check_candidates(self, candidates: SearchResult, n_queries: int, k: int) -> SearchResult:
        # The kernels read the pool at these indices without bounds checks.
        similarities, indices = np.asarray(candidates[0]), np.asarray(candidates[1])
        if not (
            indices.ndim == 2
            and indices.shape == similarities.shape
            and len(indices) == n_queries
            and indices.shape[1] >= k
            and indices.dtype.kind in "iu"
            and indices.max() < len(self)
        ):
            raise ValueError(
                f"{type(self._get_built_index().backend).__name__}.search must return "
                f"(similarities, indices), each of shape ({n_queries}, k), with integer indices "
                f"below {len(self)}, got {similarities.dtype} {similarities.shape} and "
                f"{indices.dtype} {indices.shape}."
            )
        return similarities, indices


def compute_mean_distance(total: Float64Array, n_rows: int) -> float:
    """Return the mean cosine distance between different unit rows, from their sum."""
    return max(0.0, 1 - float(total @ total - n_rows) / max(1, n_rows * (n_rows - 1)))


def _search_brute_force(queries: UnitRows, pool: PoolRows, k: int) -> SearchResult:
    """Search in float64, for queries with more near-ties than a backend's candidates can hold."""
    tiles = make_row_slices(len(pool), max(k, _BRUTE_FORCE_COLUMNS))
    size = min(512, get_working_bytes() // (64 * get_thread_count() * tiles[0].stop))

    def iterate_tiles(rows: slice) -> Iterator[Int64Array]:
        return (keys.compute_keys(queries[rows], pool, columns) for columns in tiles)

    return _order.select_nearest(iterate_tiles, len(queries), k, size, ignore_progress)
