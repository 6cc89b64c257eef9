"""Compiled row normalization, and float16 input for kernels. This module imports numba."""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numpy.typing import NDArray

from rashomon_rep._utils.jit import REORDER_SUMS, compile_kernel
from rashomon_rep._utils.types import REGULAR_LENGTHS, Float32Array, Float64Array

_MIN_LENGTH, _MAX_LENGTH = REGULAR_LENGTHS
# numba creates these attributes at run time, so a type checker cannot see them.
_config: Any = numba.config
_intrinsic: Any = numba.extending.intrinsic


def _can_convert_float16() -> bool:
    """Whether numba's target CPU has an instruction that converts float16 to float32."""
    if binding.get_process_triple().startswith(("arm64", "aarch64")):
        return True
    features = _config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return bool(_config.ENABLE_AVX) and "+f16c" in features


_KERNEL_DTYPES = (np.float32, np.float64, *([np.float16] if _can_convert_float16() else []))


@_intrinsic
def widen_float(typing_context: object, value: types.Type) -> tuple[object, object]:
    """Convert float16 bits held in a uint16 to float32. Other floats pass through."""
    is_half = value == types.uint16

    def generate_code(_: object, builder: ir.IRBuilder, __: object, args: list[ir.Value]) -> object:
        if not is_half:
            return args[0]
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return (types.float32 if is_half else value)(value), generate_code


def as_kernel_rows(rows: object) -> NDArray[np.number] | None:
    """Return a read-only view that :func:`widen_float` can read, or None if that needs a copy."""
    if not (isinstance(rows, np.ndarray) and rows.flags.c_contiguous):
        return None
    view = np.asarray(rows).view(np.uint16 if rows.dtype == np.float16 else rows.dtype)
    view.flags.writeable = False
    return view if rows.dtype in _KERNEL_DTYPES else None


def normalize_block(
    rows: NDArray[np.number], out: Float32Array, scales: Float64Array | None = None
) -> bool:
    """Write the unit rows to ``out``, and the reciprocals of their lengths to ``scales``.

    Returns False, with ``out`` incomplete, if a length is NaN or outside ``REGULAR_LENGTHS``.
    """
    rows = np.ascontiguousarray(rows, rows.dtype if rows.dtype in _KERNEL_DTYPES else np.float64)
    scales = np.empty(len(rows)) if scales is None else scales
    return bool(_normalize_kernel(as_kernel_rows(rows), out, scales))


@compile_kernel(fastmath=REORDER_SUMS)
def _normalize_kernel(rows: NDArray[np.number], out: Float32Array, scales: Float64Array) -> bool:
    """``rows`` and ``out`` are (n_rows, width), and ``scales`` is (n_rows,)."""
    for row in range(len(rows)):
        source, target = rows[row], out[row]
        squared_length = 0.0
        for i in range(len(source)):
            value = np.float64(widen_float(source[i]))
            squared_length += value * value
        if not _MIN_LENGTH < np.sqrt(squared_length) < _MAX_LENGTH:
            return False
        scales[row] = scale = 1 / np.sqrt(squared_length)
        for i in range(len(source)):
            target[i] = widen_float(source[i]) * scale
    return True
