"""The products of integer codes, as LLVM intrinsics.

A panel intrinsic multiplies GROUP_ROWS rows of ``Codes`` by one panel of ``Panels``. Its argument
``operands`` is (codes, first row, panels, panel index), because slices would cost more than a short
product.
"""

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Array, Tuple, Type
from numba.core.typing import Context, Signature

from rashomon_rep.neighbors._cpu.simd import (
    CHUNK_WORDS,
    F32,
    GROUP_ROWS,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    PANEL_ROWS,
    VECTOR_BYTES,
    Definition,
    Values,
    broadcast_scalar,
    emit_call,
    get_pointer,
    intrinsic,
    load_item,
)

_LANES = VECTOR_BYTES // 4
_I8S, _I16S, _I32S, _F32S = (
    ir.VectorType(item_type, count * _LANES)
    for item_type, count in ((I8, 4), (I16, 2), (I32, 1), (F32, 1))
)
_MADD_INT8 = "llvm.x86.avx512.pmaddubs.w.512" if VECTOR_BYTES == 64 else "llvm.x86.avx2.pmadd.ub.sw"
_MADD_INT16 = "llvm.x86.avx512.pmaddw.d.512" if VECTOR_BYTES == 64 else "llvm.x86.avx2.pmadd.wd"
# The accumulators: (query in the group, half of the panel).
_REGISTERS = [(row, half) for row in range(GROUP_ROWS) for half in range(2)]


@intrinsic
def write_panel_bounds(
    typing: Context, operands: Tuple, out: Array, row: Type, column: Type
) -> Definition:
    """Write upper bounds on the similarities to float32 ``out``, from ``out[row, column]`` on."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        out = context.make_array(sig.args[1])(context, builder, args[1])
        starts = [
            get_pointer(builder, start, F32, args[3]) for start in _get_group(builder, out, args[2])
        ]

        def emit_store(row: int, half: int, bounds: Value) -> None:
            builder.store(bounds, get_pointer(builder, starts[row], _F32S, half), align=1)

        _emit_panel_bounds(context, builder, operands, args[0], emit_store)

    return types.void(operands, out, types.int64, types.int64), codegen


@intrinsic
def write_panel_masks(
    typing: Context,
    operands: Tuple,
    out: Array,
    row: Type,
    column: Type,
    thresholds: types.UniTuple,
) -> Definition:
    """As above, with one bit for each bound: whether it exceeds either of its ``thresholds``.

    ``thresholds`` are float32 arrays, one for the rows of ``out`` and one for its bit columns.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        out = context.make_array(sig.args[1])(context, builder, args[1])
        by_row, by_column = (
            builder.gep(array.data, [index])
            for array, index in zip(
                _make_arrays(context, builder, thresholds, args[4]), args[2:4], strict=True
            )
        )
        offset = builder.lshr(args[3], I64(3))
        starts = [
            get_pointer(builder, start, I8, offset) for start in _get_group(builder, out, args[2])
        ]
        mask_type = ir.IntType(_LANES)

        def emit_store(row: int, half: int, bounds: Value) -> None:
            left = broadcast_scalar(builder, load_item(builder, by_row, F32, row), _LANES)
            right = load_item(builder, by_column, _F32S, half)
            minima = builder.select(builder.fcmp_ordered("<", left, right), left, right)
            mask = builder.bitcast(builder.fcmp_ordered(">", bounds, minima), mask_type)
            builder.store(mask, get_pointer(builder, starts[row], mask_type, half), align=1)

        _emit_panel_bounds(context, builder, operands, args[0], emit_store)

    return types.void(operands, out, types.int64, types.int64, thresholds), codegen


@intrinsic
def multiply_codes(typing: Context, left: Array, right: Array) -> Definition:
    """Return the inner product of int8 rows above -128. ``len(right)`` is a multiple of 32."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        arrays = [context.make_array(sig.args[i])(context, builder, args[i]) for i in range(2)]
        i8s, i16s, i32s = ir.VectorType(I8, 32), ir.VectorType(I16, 16), ir.VectorType(I32, 8)
        total = cgutils.alloca_once_value(builder, i32s(None))
        with cgutils.for_range(builder, builder.udiv(arrays[1].nitems, I64(32))) as loop:
            first, second = (load_item(builder, array.data, i8s, loop.index) for array in arrays)
            # The instruction needs one unsigned operand, so the other one takes both signs.
            unsigned = emit_call(builder, "llvm.abs.v32i8", i8s, first, ir.IntType(1)(0))
            signed = emit_call(builder, "llvm.x86.avx2.psign.b", i8s, second, first)
            sums = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", i16s, unsigned, signed)
            sums = emit_call(builder, "llvm.x86.avx2.pmadd.wd", i32s, sums, i16s([1] * 16))
            builder.store(builder.add(builder.load(total), sums), total)
        return emit_call(builder, "llvm.vector.reduce.add.v8i32", I32, builder.load(total))

    return types.int32(left, right), codegen


def _make_arrays(
    context: BaseContext, builder: IRBuilder, tuple_type: Tuple | types.UniTuple, value: Value
) -> list[cgutils.Structure]:
    items = zip(tuple_type.types, cgutils.unpack_tuple(builder, value), strict=True)
    return [context.make_array(array_type)(context, builder, item) for array_type, item in items]


def _get_row(builder: IRBuilder, array: cgutils.Structure, index: Value) -> Value:
    offset = builder.mul(builder.extract_value(array.strides, 0), index)
    return get_pointer(builder, array.data, I8, offset)


def _get_group(builder: IRBuilder, array: cgutils.Structure, first: Value) -> list[Value]:
    start, stride = _get_row(builder, array, first), builder.extract_value(array.strides, 0)
    offsets = (builder.mul(stride, I64(row)) for row in range(GROUP_ROWS))
    return [get_pointer(builder, start, I8, offset) for offset in offsets]


def _emit_panel_bounds(
    context: BaseContext,
    builder: IRBuilder,
    operand_types: Tuple,
    operands: Value,
    emit_store: Callable[[int, int, Value], None],
) -> None:
    """Call ``emit_store`` with the vector of upper bounds of each of the _REGISTERS."""
    queries, first_row, pool, panel_index = cgutils.unpack_tuple(builder, operands)
    query_arrays = _make_arrays(context, builder, operand_types[0], queries)
    pool_arrays = _make_arrays(context, builder, operand_types[2], pool)
    group, terms = (_get_group(builder, array, first_row) for array in query_arrays)
    panel, offsets, panel_terms = (_get_row(builder, array, panel_index) for array in pool_arrays)
    is_int8 = operand_types[0][0].dtype == types.int8
    n_words = builder.extract_value(pool_arrays[0].shape, 1)
    chunk_words = I64(CHUNK_WORDS[1 if is_int8 else 2])

    def emit_fma(*vectors: Value) -> Value:
        return emit_call(builder, f"llvm.fmuladd.v{_LANES}f32", _F32S, *vectors)

    def emit_bounds(products: Values) -> None:
        pool_terms = [load_item(builder, panel_terms, _F32S, index) for index in range(6)]
        for (row, half), product in zip(_REGISTERS, products, strict=True):
            if half == 0:
                scale, bias, error = (
                    broadcast_scalar(builder, load_item(builder, terms[row], F32, term), _LANES)
                    for term in range(3)
                )
            scales, biases, errors = pool_terms[half::2]
            addend = emit_fma(error, errors, builder.fadd(bias, biases))
            emit_store(row, half, emit_fma(product, builder.fmul(scale, scales), addend))

    is_short = builder.icmp_signed("<=", n_words, chunk_words)
    with builder.if_else(is_short) as (one_chunk, several_chunks):
        # The totals do not fit in the registers, so a single chunk is faster without them.
        with one_chunk:
            emit_bounds(_emit_chunk(builder, group, panel, offsets, (I64(0), n_words), is_int8))
        with several_chunks:
            totals = [
                cgutils.alloca_once_value(builder, _F32S([-0.0] * _LANES)) for _ in _REGISTERS
            ]
            with cgutils.for_range_slice(builder, I64(0), n_words, chunk_words) as (start, chunk):
                stop = builder.add(start, chunk_words)
                stop = builder.select(builder.icmp_signed("<", stop, n_words), stop, n_words)
                initial = get_pointer(builder, offsets, ir.ArrayType(I32, PANEL_ROWS), chunk)
                products = _emit_chunk(builder, group, panel, initial, (start, stop), is_int8)
                for total, product in zip(totals, products, strict=True):
                    builder.store(builder.fadd(builder.load(total), product), total)
            emit_bounds([builder.load(total) for total in totals])


def _emit_chunk(
    builder: IRBuilder, group: Values, panel: Value, offsets: Value, words: Values, is_int8: bool
) -> list[Value]:
    """Return the float32 products of the _REGISTERS, over the nonempty ``range(*words)``.

    Without VNNI, int8 products accumulate in int16, which halves the multiplications. Partial sums
    may wrap around, because the codes are scaled so that the total of each chunk fits.
    """
    sum_type = _I16S if is_int8 and not HAS_VNNI else _I32S

    def add_products(total: Value, query: Value, pool: Value) -> Value:
        if HAS_VNNI:
            name = f"llvm.x86.avx512.{'vpdpbusd' if is_int8 else 'vpdpwssd'}.{8 * VECTOR_BYTES}"
            return emit_call(builder, name, _I32S, total, query, pool)
        name, code_type = (_MADD_INT8, _I8S) if is_int8 else (_MADD_INT16, _I16S)
        operands = builder.bitcast(query, code_type), builder.bitcast(pool, code_type)
        return builder.add(total, emit_call(builder, name, sum_type, *operands))

    sums = [
        cgutils.alloca_once_value(builder, load_item(builder, offsets, sum_type, half))
        for _, half in _REGISTERS
    ]
    builder.assume(builder.icmp_signed("<", *words))
    with cgutils.for_range_slice(builder, words[0], words[1], I64(2)) as (first_word, _):
        for word in (first_word, builder.add(first_word, I64(1))):
            lanes = get_pointer(builder, panel, ir.ArrayType(I32, PANEL_ROWS), word)
            pool = [load_item(builder, lanes, _I32S, half) for half in range(2)]
            for (row, half), total in zip(_REGISTERS, sums, strict=True):
                query = broadcast_scalar(builder, load_item(builder, group[row], I32, word), _LANES)
                builder.store(add_products(builder.load(total), query, pool[half]), total)
    products = [builder.load(total) for total in sums]
    if sum_type is _I16S:
        ones = _I16S([1] * _I16S.count)
        products = [emit_call(builder, _MADD_INT16, _I32S, product, ones) for product in products]
    return [builder.sitofp(product, _F32S) for product in products]
