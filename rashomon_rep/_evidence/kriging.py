"""Neighbor weights from a Gaussian process that is local to each query."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy.typing import NDArray

from rashomon_rep._utils import (
    REORDER_SUMS,
    Float64Array,
    allocate_aligned_array,
    compile_kernel,
    make_row_slices,
)
from rashomon_rep.neighbors.rows import UnitRows, as_read_only

# Chosen by cross-validation on calibration rows. Results change little within a factor of two.
_KERNEL_DECAY = 0.7
# With less noise, float32 rounding can make a kernel matrix indefinite.
_MIN_NOISE = 1e-4
_BLOCK_ELEMENTS = 2**17
_PANEL_COLUMNS = 16
# numba creates this attribute at run time, so a type checker cannot see it.
_intrinsic: Any = numba.extending.intrinsic


def compute_kriging_weights(
    queries: UnitRows, pool: UnitRows, ids: NDArray[np.integer], noise: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the neighbors' weights and squared distances, given their noise variances.

    All are shaped as ``ids``. A cluster of similar rows gets about the weight of one row. Unlike
    a search's distances, these are rounded identically in every batch.
    """
    queries, pool = as_read_only(queries), as_read_only(pool)
    ids = np.ascontiguousarray(ids, np.intp)
    noise = np.maximum(noise, _MIN_NOISE, order="C")
    query_count, k = ids.shape
    width = queries.shape[1]
    block_rows = max(1, min(query_count, _BLOCK_ELEMENTS // (k * max(k, width))))
    buffers = [np.empty((block_rows, k, length), np.float32) for length in (width, k)]
    buffers.append(np.empty((block_rows, k * (k + 1) // 2), np.float32))
    weights, squared_distances = np.empty((2, query_count, k))
    factor = allocate_aligned_array((k, k + -k % _PANEL_COLUMNS), np.float64)
    factor[:] = 0
    for rows in make_row_slices(query_count, block_rows):
        offsets, grams, kernels = (buffer[: len(ids[rows])] for buffer in buffers)
        # Differences avoid float32 cancellation. With mode="raise", take would use a buffer.
        pool.take(ids[rows], axis=0, out=offsets, mode="clip")
        offsets -= queries[rows, None]
        np.matmul(offsets, offsets.mT, out=grams)
        _to_exponents(grams, kernels, squared_distances[rows], weights[rows])
        _solve_cholesky(np.exp(kernels, out=kernels), noise[rows], weights[rows], factor)
    return weights, squared_distances


@compile_kernel()
def _to_exponents(
    grams: NDArray[np.float32],
    exponents: NDArray[np.float32],
    squared_distances: Float64Array,
    query_kernel: Float64Array,
) -> None:
    """Convert ``grams`` (n, k, k) to the packed upper triangles of log kernel matrices.

    Also fill the other two arrays, of shape (n, k).
    """
    k = grams.shape[1]
    for row in range(len(grams)):
        total = 0.0
        for i in range(k):
            squared_distances[row, i] = grams[row, i, i]
            total += grams[row, i, i]
        gamma = _KERNEL_DECAY / (total / k + 1e-12)
        for i in range(k):
            square, start = squared_distances[row, i], np.uint64(i * k - i * (i + 1) // 2)
            query_kernel[row, i] = np.exp(-gamma * square)
            for j in range(np.uint64(i), np.uint64(k)):
                exponent = 2.0 * grams[row, i, j] - square - squared_distances[row, j]
                exponents[row, start + j] = gamma * exponent


@_intrinsic
def _eliminate_panel(
    typing_context: object, factor: types.Type, row: types.Type, start: types.Type
) -> tuple[object, object]:
    """Subtract ``factor[:row, row] @ factor[:row, panel]`` from ``factor[row, panel]``.

    The panel is ``_PANEL_COLUMNS`` columns from ``start``. A plain loop would keep its sums in
    memory, not in registers, and take twice as long.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        array = context.make_array(factor)(context, builder, args[0])
        vector = ir.VectorType(ir.DoubleType(), _PANEL_COLUMNS)
        first_lane = ir.VectorType(ir.IntType(32), _PANEL_COLUMNS)(None)

        def get_pointer(*indices: ir.Value) -> ir.Value:
            return cgutils.get_item_pointer(context, builder, factor, array, indices)

        def get_panel_pointer(index: ir.Value) -> ir.Value:
            return builder.bitcast(get_pointer(index, args[2]), vector.as_pointer())

        def load_panel(index: ir.Value) -> ir.Value:
            return builder.load(get_panel_pointer(index), align=8, typ=vector)

        total = cgutils.alloca_once_value(builder, load_panel(args[1]))
        with cgutils.for_range(builder, args[1]) as loop:
            scalar = builder.load(get_pointer(loop.index, args[1]))
            scales = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
            scales = builder.shuffle_vector(scales, scales, first_lane)
            products = builder.fmul(scales, load_panel(loop.index), flags=["contract"])
            builder.store(builder.fsub(builder.load(total), products, flags=["contract"]), total)
        builder.store(builder.load(total), get_panel_pointer(args[1]), align=8)

    return types.void(factor, types.intp, types.intp), generate_code


@compile_kernel(fastmath=REORDER_SUMS)
def _solve_cholesky(
    kernels: NDArray[np.float32], noise: Float64Array, targets: Float64Array, factor: Float64Array
) -> None:
    """Overwrite ``targets`` (n, k) with the solutions for the packed ``kernels`` plus diag(noise).

    LAPACK is slow at this size. ``factor`` is scratch, of k rows padded with zeros to whole panels.
    Its diagonal is inverted.
    """
    k = len(factor)
    for row in range(len(kernels)):
        target = targets[row]
        for j in range(k):
            offset = np.uint64(j * k - j * (j + 1) // 2)
            for i in range(np.uint64(j), np.uint64(k)):
                factor[j, i] = kernels[row, offset + i]
            first = j - j % _PANEL_COLUMNS
            for start in range(first, k, _PANEL_COLUMNS):
                _eliminate_panel(factor, j, start)
            inverse_pivot = 1 / np.sqrt(factor[j, j] + noise[row, j])
            target[j] = solved = target[j] * inverse_pivot
            for i in range(np.uint64(first), np.uint64(k)):
                factor[j, i] = value = factor[j, i] * inverse_pivot if i > j else 0.0
                target[i] -= solved * value
            factor[j, j] = inverse_pivot
        for j in range(k - 1, -1, -1):
            total = 0.0
            for i in range(np.uint64(j - j % _PANEL_COLUMNS), np.uint64(k)):
                total += factor[j, i] * target[i] if i > j else 0.0
            target[j] = (target[j] - total) * factor[j, j]
