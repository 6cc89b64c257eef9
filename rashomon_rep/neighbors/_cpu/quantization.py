"""Integer codes of unit rows, and the upper bounds on similarities that follow from them.

With c the pool's center, q.p = (q - c).(p - c) + bias(q) + bias(p), where bias(x) = c.x - c.c / 2.
Each centered row is split into a head, on the quantizer's axes, and a tail. The head is rotated,
which spreads its energy evenly, then scaled and rounded to int8 or int16. If the rounding error has
norm e, the head has norm at most h before and after, and the tail has norm t, then the product of
two codes is within

    e(q) h(p) + h(q) e(p) + t(q) t(p)  <=  error(q) error(p),   error^2 = e^2 / r + r h^2 + t^2

of the true product, for any r > 0. Both steps are Cauchy-Schwarz.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._utils import (
    REORDER_SUMS,
    Float32Array,
    Int32Array,
    allocate_aligned_array,
    allocate_file_array,
    compile_kernel,
    get_working_bytes,
    make_balanced_slices,
    run_in_threads,
)
from rashomon_rep.neighbors._cpu import products, simd
from rashomon_rep.neighbors._cpu.quantizer import FINE_RELATIVE_ERROR, Quantizer
from rashomon_rep.neighbors._cpu.simd import CHUNK_WORDS, GROUP_ROWS, HAS_VNNI, PANEL_ROWS
from rashomon_rep.neighbors.rows import PoolRows, UnitRows, is_out_of_core

type CodeArray = NDArray[np.signedinteger]
type TileExtent = tuple[int, int, int, int]  # first_row, n_rows, first_column, n_columns

# The float32 terms of each row.
SCALE, BIAS, ERROR = range(3)
# Also the zero point of int8 queries, which are unsigned. Two products, 2 * 180 * 90, fit in int16.
_MAX_INT8_CODE = 127 if HAS_VNNI else 90
# The largest norms whose squares fit in an int16 and an int32 accumulator.
_MAX_NORM_INT16 = 181
_MAX_NORM_INT32 = 46_340
# Allowances for float32 rounding in the rotation, in the norms and in the bound itself.
_ROTATION_ERROR = 4e-6
_NORM_FACTOR = 1.0001
BIAS_ALLOWANCE = 1e-6
_NO_HEADS = np.empty((0, 0), np.float32)


class Codes(NamedTuple):
    """Row-major codes. The queries of ``write_panel_bounds`` have GROUP_ROWS rows of padding."""

    codes: CodeArray  # (row, dimension)
    terms: Float32Array  # (row, term)

    def take(self, rows: slice) -> Codes:
        return Codes(self.codes[rows], self.terms[rows])


class Panels(NamedTuple):
    """The pool of ``write_panel_bounds``, with PANEL_ROWS rows interleaved in the lanes."""

    words: Int32Array  # (panel, word, lane): four bytes of codes
    offsets: Int32Array  # (panel, chunk, lane): initial sums that cancel the queries' zero point
    terms: Float32Array  # (panel, term, lane)


def quantize_queries(rows: UnitRows, quantizer: Quantizer) -> Codes:
    return _quantize_block(rows, quantizer, _get_zero_point(quantizer))


def quantize_pool(rows: PoolRows, quantizer: Quantizer) -> tuple[Panels, Codes | None]:
    """Return the panels, and the fine codes if the quantizer has axes."""
    n_panels = -(-len(rows) // PANEL_ROWS)
    n_words = quantizer.width * quantizer.dtype.itemsize // 4
    n_chunks = -(-quantizer.width // quantizer.chunk_width)
    fine_width = 0 if quantizer.axes is None else quantizer.signs.shape[1]
    is_large = len(rows) * (4 * n_words + fine_width) > get_working_bytes() // 2
    allocate = allocate_file_array if is_large and is_out_of_core(rows) else allocate_aligned_array
    words, offsets, terms = (
        allocate((n_panels, height, PANEL_ROWS), np.int32) for height in (n_words, n_chunks, 3)
    )
    panels = Panels(words, offsets, terms.view(np.float32))
    fine = _allocate_fine_codes(len(rows), quantizer, allocate) if fine_width else None

    def write_block(block: slice) -> None:
        codes, terms = _quantize_block(unit_rows := rows[block], quantizer, 0)
        if fine:
            quantize_finely(unit_rows, quantizer, fine.take(block))
        scratch = np.empty(2 * PANEL_ROWS, np.int32)
        extent = block.start, block.stop
        _pack_panels(codes.view(np.int32), terms, extent, panels, zero_point, scratch)

    zero_point = _get_zero_point(quantizer)
    run_in_threads(write_block, make_balanced_slices(len(rows), 2**18 // rows.shape[1], PANEL_ROWS))
    return panels, fine


def quantize_finely(rows: UnitRows, quantizer: Quantizer, out: Codes | None = None) -> Codes:
    """Return the codes of ``multiply_codes``, which keep all axes and the whole int8 range."""
    out = out or _allocate_fine_codes(len(rows), quantizer, allocate_aligned_array)
    scratch = np.empty((2, out.codes.shape[1]), np.float32)
    transform, errors = (quantizer.center, quantizer.signs), (_ROTATION_ERROR, FINE_RELATIVE_ERROR)
    _quantize_rows(rows, _NO_HEADS, transform, errors, (127, 0), out, scratch)
    return out


def as_query_codes(source: Codes | Panels, rows: slice, quantizer: Quantizer) -> Codes:
    if isinstance(source, Codes):
        return source.take(slice(rows.start, None))
    result = _allocate_codes(rows.stop - rows.start, quantizer)
    _unpack_panels(source, rows.start, rows.stop, result.codes.view(np.int32), result.terms)
    result.codes[...] += _get_zero_point(quantizer)
    return result


@compile_kernel()
def write_tile_bounds(queries: Codes, pool: Panels, extent: TileExtent, tile: Float32Array) -> None:
    """Fill the 2-D ``tile`` in whole groups and panels. ``first_column`` must start a panel."""
    first_row, n_rows, first_column, n_columns = extent
    part_bytes = count_prefetch_bytes(pool.words.strides[0], n_rows)
    for column in range(0, n_columns, PANEL_ROWS):
        panel = (first_column + column) // PANEL_ROWS
        offset = (panel + 1) * pool.words.strides[0]
        for row in range(0, n_rows, GROUP_ROWS):
            offset = simd.prefetch_bytes(pool.words, offset, part_bytes)
            products.write_panel_bounds((queries, first_row + row, pool, panel), tile, row, column)


@compile_kernel(inline="always")
def count_prefetch_bytes(n_bytes: int, n_rows: int) -> int:
    """Return each query group's part of ``n_bytes``. With few groups, prefetching gains nothing."""
    n_groups = -(-n_rows // GROUP_ROWS)
    return -(-n_bytes // (64 * n_groups)) * 64 * (n_groups > 2)


def _get_zero_point(quantizer: Quantizer) -> int:
    return _MAX_INT8_CODE if quantizer.dtype == np.int8 else 0


def _allocate_codes(n_rows: int, quantizer: Quantizer) -> Codes:
    # The padding columns prevent cache set conflicts between rows.
    codes = np.empty((n_rows + GROUP_ROWS, quantizer.width + 32), quantizer.dtype)
    return Codes(codes, np.zeros((len(codes), 3), np.float32))


def _allocate_fine_codes(
    n_rows: int, quantizer: Quantizer, allocate: Callable[..., NDArray[Any]]
) -> Codes:
    shape = n_rows, quantizer.signs.shape[1]
    return Codes(allocate(shape, np.int8), allocate((n_rows, 3), np.float32))


def _quantize_block(rows: UnitRows, quantizer: Quantizer, zero_point: int) -> Codes:
    _, center, axes, signs = quantizer
    heads = _NO_HEADS
    # The sums of the chunks are added in float32.
    float_error = _ROTATION_ERROR + quantizer.width // quantizer.chunk_width * 2.0**-24
    if axes is not None:
        heads, signs = (rows - center) @ axes, signs[:0]
        # Each coordinate of a float32 projection errs by at most width / 2^24 of the row's norm.
        float_error += quantizer.width**0.5 * len(center) * 2.0**-24
    out = _allocate_codes(len(rows), quantizer)
    scratch = np.empty((2, signs.shape[1]), np.float32)
    errors = float_error, quantizer.relative_error
    max_code = _MAX_INT8_CODE if quantizer.dtype == np.int8 else 32_767
    _quantize_rows(rows, heads, (center, signs), errors, (max_code, zero_point), out, scratch)
    return out


@compile_kernel()
def _quantize_rows(
    rows: UnitRows,  # (row, width)
    heads: Float32Array,  # (row, code_width), or empty if the quantizer has no axes
    transform: tuple[Float32Array, Float32Array],  # The quantizer's center and signs.
    errors: tuple[float, float],  # The float32 error bound and r, relative to a row's norm.
    code_range: tuple[int, int],  # The largest magnitude, and the zero point.
    out: Codes,
    scratch: Float32Array,  # (2, padded width)
) -> None:
    center, signs = transform
    float_error, relative_error = errors
    max_code, zero_point = code_range
    centered, rotated = scratch[0], scratch[1]
    for row in range(len(rows)):
        squared_norm, bias = _center_row(rows[row], center, centered)
        head = heads[row] if len(heads) else centered
        for i in range(0, len(signs), 2):
            _apply_hadamard_round(head, signs[i], rotated)
            _apply_hadamard_round(rotated, signs[i + 1], head)
        scale, norm = _compute_scale(head, max_code)
        head_error = float_error * np.sqrt(squared_norm)
        rounding = _round_row(head, scale, zero_point, out.codes[row]) * _NORM_FACTOR + head_error
        max_norm = norm * _NORM_FACTOR + rounding
        squared_error = rounding**2 / relative_error + relative_error * max_norm**2
        if len(heads):
            squared_error += max(
                0.0, squared_norm - max(0.0, norm / _NORM_FACTOR - head_error) ** 2
            )
        out.terms[row, SCALE] = scale
        out.terms[row, BIAS] = bias + BIAS_ALLOWANCE
        out.terms[row, ERROR] = np.sqrt(squared_error) * _NORM_FACTOR


@compile_kernel(fastmath=REORDER_SUMS)
def _center_row(row: Float32Array, center: Float32Array, out: Float32Array) -> tuple[float, float]:
    """Write the centered 1-D row, padded with zeros, and return its squared norm and its bias."""
    bias = squared_norm = 0.0
    for i in range(len(row)):
        out[i] = difference = row[i] - center[i]
        squared_norm += np.float64(difference) * difference
        bias += np.float64(center[i]) * (np.float64(row[i]) - 0.5 * center[i])
    out[len(row) :] = 0
    return squared_norm, bias


@compile_kernel()
def _apply_hadamard_round(row: Float32Array, signs: Float32Array, out: Float32Array) -> None:
    """Apply one round of a randomized Hadamard transform. All arrays have one even length."""
    half = len(row) // 2
    low, high, low_signs, high_signs = row[:half], row[half:], signs[:half], signs[half:]
    for i in range(half):
        first, second = low[i] * low_signs[i], high[i] * high_signs[i]
        out[2 * i] = first + second
        out[2 * i + 1] = first - second


@compile_kernel(fastmath=REORDER_SUMS)
def _compute_scale(row: Float32Array, max_code: int) -> tuple[np.float32, np.float32]:
    """Return the smallest scale at which no integer sum can overflow, and the 1-D row's norm."""
    total = np.float32(0)
    scale: Any = 1e-12
    size = 4 * CHUNK_WORDS[1] if max_code < 128 else 2 * CHUNK_WORDS[2]
    for start in range(0, len(row), size):
        chunk = row[start : start + size]
        squares = np.float32(0)
        # Positive floats sort as their bits do, and an integer maximum vectorizes.
        max_bits = np.int32(0)
        for i in range(len(chunk)):
            squares += chunk[i] * chunk[i]
            max_bits = max(max_bits, np.float32(abs(chunk[i])).view(np.int32))
        total += squares
        # Rounding n dimensions adds at most sqrt(n) / 2 to the norm.
        scale = max(
            scale,
            np.int32(max_bits).view(np.float32) / max_code,
            np.sqrt(squares) / (_MAX_NORM_INT32 - np.sqrt(len(chunk)) / 2),
        )
        if max_code == _MAX_INT8_CODE and not HAS_VNNI:
            # An int16 accumulator takes either the first two or the last two of four dimensions.
            low = high = np.float32(0)
            for i in range(len(chunk)):
                low += np.float32(0) if i & 2 else chunk[i] * chunk[i]
                high += chunk[i] * chunk[i] if i & 2 else np.float32(0)
            scale = max(scale, np.sqrt(max(low, high)) / (_MAX_NORM_INT16 - (size / 8) ** 0.5))
    return np.float32(scale * _NORM_FACTOR), np.sqrt(total)


@compile_kernel(fastmath=REORDER_SUMS)
def _round_row(row: Float32Array, scale: np.float32, zero_point: int, out: CodeArray) -> float:
    """Write the codes of a 1-D row, and return the norm of the rounding error."""
    inverse = np.float32(1) / scale
    squares = np.float32(0)
    for i in range(len(row)):
        code = np.rint(row[i] * inverse)
        out[i] = np.int32(code) + np.int32(zero_point)
        squares += (row[i] - code * scale) * (row[i] - code * scale)
    return np.sqrt(squares)


@compile_kernel()
def _pack_panels(
    words: Int32Array,  # (row, word), of the pool rows from start to stop
    terms: Float32Array,  # (row, term)
    extent: tuple[int, int],  # start, stop
    out: Panels,
    zero_point: int,
    sums: Int32Array,  # (2 * PANEL_ROWS,), a scratch buffer
) -> None:
    """Pad the last panel to PANEL_ROWS by repeating the final row."""
    start, stop = extent
    last = stop - start - 1
    for first in range(0, stop - start, PANEL_ROWS):
        panel = (start + first) // PANEL_ROWS
        packed = out.words[panel]
        for first_word in range(0, len(packed), 8):
            for lane in range(PANEL_ROWS):
                source = words[min(first + lane, last), first_word:]
                for i in range(8):
                    packed[np.uint64(first_word + i), lane] = source[i]
        for lane in range(PANEL_ROWS):
            for term in range(3):
                out.terms[panel, term, lane] = terms[min(first + lane, last), term]
        out.offsets[panel] = 0
        for chunk in range(out.offsets.shape[1] if zero_point else 0):
            sums[:] = 0
            for i in range(CHUNK_WORDS[1] * chunk, min(CHUNK_WORDS[1] * (chunk + 1), len(packed))):
                for lane in range(PANEL_ROWS):
                    word = packed[np.uint64(i), lane]
                    sums[lane] += np.int32(np.int8(word)) + np.int32(np.int8(word >> 8))
                    sums[PANEL_ROWS + lane] += np.int32(np.int8(word >> 16)) + (word >> 24)
            for lane in range(PANEL_ROWS):
                low, high = -zero_point * sums[lane], -zero_point * sums[PANEL_ROWS + lane]
                out.offsets[panel, chunk, lane] = (
                    low + high if HAS_VNNI else low & 0xFFFF | high << 16
                )


@compile_kernel()
def _unpack_panels(
    panels: Panels, start: int, stop: int, words: Int32Array, terms: Float32Array
) -> None:
    """Write the pool rows from ``start`` to ``stop`` as (row, word) and (row, term)."""
    for row in range(start, stop):
        panel, lane = divmod(row, PANEL_ROWS)
        for word in range(panels.words.shape[1]):
            words[row - start, word] = panels.words[panel, word, lane]
        for term in range(3):
            terms[row - start, term] = panels.terms[panel, term, lane]
