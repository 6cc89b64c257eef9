"""SIMD instructions that numba does not generate by itself, as LLVM intrinsics.

An intrinsic receives numba types, and returns its signature and a function that emits LLVM IR.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Array, Type
from numba.core.typing import Context, Signature

type Definition = tuple[Signature, Callable[..., Value]]
type Values = Sequence[Value]

# numba creates these types at run time, so a type checker cannot know them.
config: Any = numba.config
intrinsic: Any = numba.extending.intrinsic

MASK_BITS = 64
SORT_LANES = 32
# The integer product multiplies a group of queries by a panel of pool rows, one int32 word of codes
# at a time. Its 12 accumulators, 2 panel vectors and 2 temporaries fill the 16 registers of AVX2.
GROUP_ROWS = 6


def _get_x86_features() -> set[str]:
    """Return the x86 extensions that numba compiles for."""
    if not binding.get_process_triple().startswith("x86_64") or not config.ENABLE_AVX:
        return set()
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


_FEATURES = _get_x86_features()
# The size of an integer vector, or 0 without AVX2.
VECTOR_BYTES = 64 if "avx512bw" in _FEATURES else 32 if "avx2" in _FEATURES else 0
# VNNI accumulates int8 products directly in int32.
HAS_VNNI = ("avx512vnni" if VECTOR_BYTES == 64 else "avxvnni") in _FEATURES
# Without VNNI, AVX-512 multiplies and adds int16 no faster than float32.
IS_INT16_FASTER = HAS_VNNI or VECTOR_BYTES == 32
PANEL_ROWS = VECTOR_BYTES // 2
# The int32 words in one integer sum, indexed by the codes' itemsize. Short sums allow finer scales.
CHUNK_WORDS = (0, 2**24 if HAS_VNNI else 32, 64)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def get_pointer(builder: IRBuilder, base: Value, item_type: ir.Type, index: Value | int) -> Value:
    """Return the address of item ``index``, with ``base`` cast to an array of ``item_type``."""
    index = I64(index) if isinstance(index, int) else index
    return builder.gep(builder.bitcast(base, item_type.as_pointer()), [index])


def load_item(builder: IRBuilder, base: Value, item_type: ir.Type, index: Value | int) -> Value:
    return builder.load(get_pointer(builder, base, item_type, index), align=1)


def broadcast_scalar(builder: IRBuilder, value: Value, lanes: int) -> Value:
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))


def emit_call(builder: IRBuilder, name: str, return_type: ir.Type, *args: Value) -> Value:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@intrinsic
def compute_greater_mask(typing: Context, values: Array, threshold: Type) -> Definition:
    """Set bit i if ``values[i]`` exceeds ``threshold``, a float32 scalar or array.

    This reads MASK_BITS items, whatever the length of the arrays.
    """

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        def to_vector(arg_type: Type, arg: Value) -> Value:
            if isinstance(arg_type, Array):
                data = context.make_array(arg_type)(context, builder, arg).data
                return load_item(builder, data, ir.VectorType(F32, MASK_BITS), 0)
            return broadcast_scalar(builder, arg, MASK_BITS)

        is_greater = builder.fcmp_ordered(">", *map(to_vector, (values, threshold), args))
        return builder.bitcast(is_greater, I64)

    return types.int64(values, threshold), codegen


def _emit_maximum(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def write_strided_maxima(
    typing: Context, values: Array, step: Type, errors: Array, error: Type, out: Array
) -> Definition:
    """Write the lane-wise maxima of the whole runs of SORT_LANES values that start ``step`` apart.

    Unless ``errors`` is empty, ``error * errors[i]`` is first subtracted from ``values[i]``.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        values, errors, out = (
            context.make_array(sig.args[i])(context, builder, args[i]) for i in (0, 2, 4)
        )
        f32s = ir.VectorType(F32, SORT_LANES)
        error = broadcast_scalar(builder, args[3], SORT_LANES)
        maxima = cgutils.alloca_once_value(builder, f32s([-2.0] * SORT_LANES))
        stop = builder.sub(values.nitems, I64(SORT_LANES - 1))
        with cgutils.for_range_slice(builder, I64(0), stop, args[1]) as (start, _):
            run = load_item(builder, builder.gep(values.data, [start]), f32s, 0)
            run = cgutils.alloca_once_value(builder, run)
            with builder.if_then(builder.icmp_signed(">", errors.nitems, I64(0))):
                factors = load_item(builder, builder.gep(errors.data, [start]), f32s, 0)
                builder.store(builder.fsub(builder.load(run), builder.fmul(error, factors)), run)
            builder.store(_emit_maximum(builder, builder.load(run), builder.load(maxima)), maxima)
        builder.store(builder.load(maxima), get_pointer(builder, out.data, f32s, 0), align=1)

    return types.void(values, types.int64, errors, types.float32, out), codegen


@intrinsic
def select_kth_largest(typing: Context, values: Array, k: Type) -> Definition:
    """Rank at most SORT_LANES float32 values against each other. This reads SORT_LANES items."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        array = context.make_array(values)(context, builder, args[0])
        f32s, i32s = ir.VectorType(F32, SORT_LANES), ir.VectorType(I32, SORT_LANES)
        lanes = load_item(builder, array.data, f32s, 0)
        ranks = cgutils.alloca_once_value(builder, i32s(None))
        with cgutils.for_range(builder, array.nitems) as loop:
            value = load_item(builder, array.data, F32, loop.index)
            mask = builder.fcmp_ordered(">=", broadcast_scalar(builder, value, SORT_LANES), lanes)
            builder.store(builder.add(builder.load(ranks), builder.zext(mask, i32s)), ranks)
        count = broadcast_scalar(builder, builder.trunc(array.nitems, I32), SORT_LANES)
        k = broadcast_scalar(builder, builder.trunc(args[1], I32), SORT_LANES)
        is_eligible = builder.and_(
            builder.icmp_signed("<", i32s(list(range(SORT_LANES))), count),
            builder.icmp_signed(">=", builder.load(ranks), k),
        )
        maxima = builder.select(is_eligible, lanes, f32s([-2.0] * SORT_LANES))
        for shift in (SORT_LANES >> i for i in range(1, SORT_LANES.bit_length())):
            order = i32s([(lane + shift) % SORT_LANES for lane in range(SORT_LANES)])
            maxima = _emit_maximum(builder, maxima, builder.shuffle_vector(maxima, maxima, order))
        return builder.extract_element(maxima, I32(0))

    return types.float32(values, types.int64), codegen


@intrinsic
def allocate_stack_array(typing: Context) -> Definition:
    """Return a pointer to MASK_BITS + 1 int64 values in the calling kernel's stack frame."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return cgutils.alloca_once(builder, I64, size=MASK_BITS + 1)

    return types.CPointer(types.int64)(), codegen


@intrinsic
def prefetch_bytes(typing: Context, array: Array, offset: Type, n_bytes: Type) -> Definition:
    """Prefetch from a byte ``offset`` in ``array``, and return the end. It may be out of bounds."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        data = context.make_array(array)(context, builder, args[0]).data
        stop = builder.add(*args[1:])
        with cgutils.for_range_slice(builder, args[1], stop, I64(64)) as (offset, _):
            address = get_pointer(builder, data, I8, offset)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))
        return stop

    return types.int64(array, types.int64, types.int64), codegen


@intrinsic
def count_trailing_zeros(typing: Context, mask: Type) -> Definition:
    """Return 64 if ``mask`` is 0."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(
        args[0], ir.IntType(1)(0)
    )


@intrinsic
def count_set_bits(typing: Context, mask: Type) -> Definition:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])
