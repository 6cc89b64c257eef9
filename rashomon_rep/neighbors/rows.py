"""The unit rows of a view: a copy in memory, or read on demand where the view is too large."""

import mmap
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse

from rashomon_rep._utils import (
    Float32Array,
    Float64Array,
    check_embedding_shape,
    check_file_size,
    find_memory_map,
    is_dask,
    make_row_slices,
    normalize_rows,
    run_in_threads,
    take_rows,
    to_numpy,
    track_progress,
)
from rashomon_rep.views import Views, get_source
lazy from rashomon_rep._utils import normalize_block

type UnitRows = Float32Array

_ELEMENTS_PER_TASK = 2**18
_ELEMENTS_PER_FETCH = 2**24
_SAMPLED_ROWS = 16


def as_read_only(rows: UnitRows) -> UnitRows:
    """Return aligned, read-only float32 rows, so that each kernel is compiled for one type."""
    rows = np.require(rows, np.float32, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"]).view()
    rows.setflags(write=False)
    return rows


def is_out_of_core(array: object) -> bool:
    """Whether the dense rows are not in memory: the data is memory-mapped, Dask or sparse."""
    if issparse(array) or is_dask(array) or isinstance(array, LazyRows):
        return True
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap)


class LazyRows:
    """Unit rows that are read and normalized on demand. Index by a slice or by row indices."""

    def __init__(self, X: Views, name: str) -> None:
        check_embedding_shape(X.shape_of(name), name)
        self.view = X.select([name])
        self.name = name
        self.source, self.positions = get_source(X, name)
        self.shape = X.shape_of(name)
        self.size = self.shape[0] * self.shape[1]
        self._sampled_rows = np.linspace(0, len(self) - 1, _SAMPLED_ROWS, dtype=np.intp)
        self._memory_map = find_memory_map(self.source)
        if self._memory_map is not None and self._memory_map.mode in ("r+", "w+"):
            # A write to a page that is already dirty would not change the modification time.
            self._memory_map.flush()
        self._file_status = self._read_file_status()
        self._initial_sample = self._read_sampled_rows()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | ArrayLike) -> UnitRows:
        if isinstance(key, slice):
            block = self.view[key][self.name]
            return normalize_rows(block, self.name, key.start or 0, compiled=True)
        rows = normalize_rows(self.view[np.ravel(key)][self.name], self.name, compiled=True)
        return rows.reshape(*np.shape(key), self.shape[1])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.view, self.name)

    @property
    def scales(self) -> Float64Array:
        """The reciprocal of each row's length, or NaN near an extreme one. Invalid rows raise."""
        return self._initial_scan[0]

    def check_rows(self) -> None:
        """Raise for an invalid row now, instead of during a later search."""
        _ = self.scales

    def check_unchanged(self) -> None:
        """Raise if the rows differ from those of fit. Only a modified file is read again."""
        check_file_size(self.source)
        status = self._read_file_status()
        if self._read_sampled_rows() != self._initial_sample or (
            status != self._file_status
            and self._map_blocks(self._compute_checksum) != self._initial_scan[1]
        ):
            raise ValueError(
                f"The file behind view {self.name!r} has changed since fit. A large memory map is "
                "searched in place: fit again, and write new embeddings to a new file."
            )
        self._file_status = status

    @cached_property
    def _initial_scan(self) -> tuple[Float64Array, list[int]]:
        """The scale of each row, and the checksum of each block."""
        scales = np.empty(len(self))

        def scan_block(rows: slice, block: NDArray[np.number]) -> int:
            unit = np.empty(block.shape, np.float32)
            if block.dtype.kind not in "biuf" or not normalize_block(block, unit, scales[rows]):
                normalize_rows(block, self.name, rows.start)
                scales[rows] = np.nan
            return self._compute_checksum(rows, block)

        return scales, self._map_blocks(scan_block)

    def _map_blocks(self, function: Callable[[slice, NDArray[np.number]], int]) -> list[int]:
        def read_block(rows: slice) -> int:
            result = function(rows, to_numpy(take_rows(self.source, self.positions[rows])))
            advance(rows.stop - rows.start)
            return result

        elements = _ELEMENTS_PER_FETCH if is_dask(self.source) else _ELEMENTS_PER_TASK
        with track_progress(len(self), f"Reading {self.name}") as advance:
            return run_in_threads(read_block, make_row_slices(len(self), elements // self.shape[1]))

    def _compute_checksum(self, rows: slice, block: NDArray[np.number]) -> int:
        return 0 if self._memory_map is None else zlib.crc32(np.ascontiguousarray(block).data)

    def _read_file_status(self) -> tuple[int, int] | None:
        # A file that was deleted or renamed stays mapped.
        with suppress(OSError):
            if self._memory_map is not None and self._memory_map.filename:
                status = os.stat(self._memory_map.filename)
                return status.st_mtime_ns, status.st_ctime_ns
        return None

    def _read_sampled_rows(self) -> bytes:
        if is_dask(self.source) or issparse(self.source):
            return b""
        return self.view[self._sampled_rows][self.name].tobytes()


class RowSource(Protocol):
    """Unit rows that are stored out of core, and copied to memory when indexed."""

    shape: tuple[int, ...]
    size: int

    def __len__(self) -> int: ...

    def __getitem__(self, key: slice | ArrayLike) -> UnitRows: ...


type PoolRows = UnitRows | RowSource


def gather_rows(
    pool: PoolRows, indices: NDArray[np.integer]
) -> tuple[UnitRows, NDArray[np.integer]]:
    """Return an array that holds these pool rows, and their indices in it."""
    if isinstance(pool, np.ndarray):
        return pool, indices
    distinct, inverse = np.unique(indices, return_inverse=True)
    return as_read_only(to_numpy(pool[distinct])), inverse.reshape(indices.shape)
