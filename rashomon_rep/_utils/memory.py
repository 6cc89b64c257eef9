"""Arrays that grow with the pool, kept within the working memory."""

import ctypes
import math
import mmap
import os
import tempfile
from typing import IO, Any, cast

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from rashomon_rep._utils.config import get_working_bytes


def allocate_scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array, in an anonymous temporary file if it is large."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= get_working_bytes() // 32:
        return np.empty(shape, dtype)
    return allocate_file_array(shape, dtype)


def allocate_row_block(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate a block sized to the working memory, which only a single row can exceed."""
    return allocate_scratch_array(shape, dtype) if shape[0] == 1 else np.empty(shape, dtype)


def allocate_aligned_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array aligned to a 64-byte cache line, for vector loads."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return np.ndarray(shape, dtype, buffer, -address % 64)


def allocate_file_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros in an anonymous temporary file, which is deleted with the array."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    with tempfile.TemporaryFile() as file:
        _reserve_space(file, n_bytes)
        # Not np.memmap, which joblib would try to open by name in its workers.
        return np.frombuffer(mmap.mmap(file.fileno(), n_bytes), dtype).reshape(shape)


def _reserve_space(file: IO[bytes], n_bytes: int) -> None:
    """Allocate the blocks now: on a full disk, a write to a mapped page raises SIGBUS."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, n_bytes)
        else:
            file.writelines(bytes(min(2**20, n_bytes - i)) for i in range(0, n_bytes, 2**20))
            file.flush()
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot reserve {n_bytes / 2**20:,.0f} MiB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Free some space there, or set TMPDIR to a larger disk.",
        ) from error


def find_memory_map(array: object) -> np.memmap | None:
    """Return the ``np.memmap`` that owns the data of ``array``, if there is one."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def check_file_size(array: object) -> None:
    """Raise if the file behind a memory map was truncated: a read past its end raises SIGBUS."""
    mapped = find_memory_map(array)
    if mapped is not None and cast("mmap.mmap", mapped.base).size() < mapped.offset + mapped.nbytes:
        raise ValueError(
            f"The file {mapped.filename} was truncated while it was in use as a memory map. Load "
            "it and fit again, and write new embeddings to a new file."
        )


def check_result_fits(n_bytes: int, remedy: str) -> None:
    """Raise ``MemoryError`` before a job starts, if its result exceeds the available memory."""
    if n_bytes > 2**28 and n_bytes > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"The result would take {n_bytes / 2**30:,.1f} GiB, but {available / 2**30:,.1f} GiB "
            f"of memory is available. {remedy}"
        )
