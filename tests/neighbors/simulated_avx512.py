"""A pytest plugin that runs the AVX-512 kernels on AVX2, with generic code for four instructions.

    NUMBA_CACHE_DIR=$(mktemp -d) pytest -p tests.neighbors.simulated_avx512 tests/neighbors

Set SIMULATE_VNNI=0 for AVX-512 without VNNI. The cache directory must be new: numba would otherwise
load or overwrite this processor's kernels.
"""

import os

from llvmlite import ir

from rashomon_rep.neighbors._cpu import simd
from rashomon_rep.neighbors._cpu.simd import I8, I16, I32, emit_call

assert os.environ.get("NUMBA_CACHE_DIR"), "NUMBA_CACHE_DIR must name a new directory."


def emit_dot_products(builder, left, right, item_type, group_size):
    """Return the int32 sums of adjacent products. Of 8-bit operands, ``left`` is unsigned."""
    count = 512 // item_type.width
    left, right = (builder.bitcast(one, ir.VectorType(item_type, count)) for one in (left, right))
    wide = ir.VectorType(I32, count)
    extend_left = builder.zext if item_type == I8 else builder.sext
    products = builder.mul(extend_left(left, wide), builder.sext(right, wide))
    result_type = ir.VectorType(I32, count // group_size)
    total = result_type(None)
    for start in range(group_size):
        lanes = result_type(list(range(start, count, group_size)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total


def emit_simulated_call(builder, name, return_type, *args):
    match name.removeprefix("llvm.x86.avx512."):
        case "vpdpbusd.512":
            return builder.add(args[0], emit_dot_products(builder, *args[1:], I8, 4))
        case "vpdpwssd.512":
            return builder.add(args[0], emit_dot_products(builder, *args[1:], I16, 2))
        case "pmaddw.d.512":
            return emit_dot_products(builder, *args, I16, 2)
        case "pmaddubs.w.512":
            sums = emit_dot_products(builder, *args, I8, 2)
            for function, bound in (("smin", 2**15 - 1), ("smax", -(2**15))):
                bounds = sums.type([bound] * 32)
                sums = emit_call(builder, f"llvm.{function}.v32i32", sums.type, sums, bounds)
            return builder.trunc(sums, return_type)
    return emit_call(builder, name, return_type, *args)


simd.emit_call = emit_simulated_call
simd.VECTOR_BYTES = 64
simd.PANEL_ROWS = 32
simd.HAS_VNNI = simd.IS_INT16_FASTER = os.environ.get("SIMULATE_VNNI") != "0"
simd.CHUNK_WORDS = (0, 2**24 if simd.HAS_VNNI else 32, 64)
