"""Compile the Triton kernels for sm_80 and sm_90, which needs no GPU, and check the assembly."""

import triton
from triton.backends.compiler import GPUTarget

from rashomon_rep.neighbors._gpu import half_filter, kernels


def compile_to_ptx(kernel, capability, types, constants):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    # At a launch, Triton notes the same: addresses and the width are multiples of 16.
    attributes = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, dtype) in enumerate(signature.items())
        if dtype.startswith("*") or name == "width"
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, dict(kernels.LAUNCH_OPTIONS)).asm["ptx"]


for capability, instruction in ((80, "mma.sync"), (90, "wgmma")):
    types = ["*fp16", "*fp16", "*fp32", "*i32", "*i32", "i32", "i32", "i32"]
    constants = {
        "group_size": 128,
        "query_rows": kernels.QUERY_TILE_ROWS,
        "pool_rows": half_filter.TILE_ROWS,
        "tile_width": half_filter.TILE_WIDTH,
    }
    ptx = compile_to_ptx(kernels.group_maxima_kernel, capability, types, constants)
    assert instruction in ptx
    assert "cp.async" in ptx
    # A warp-wide reduction means that the products left their registers for another layout.
    assert "redux" not in ptx
    types = ["*fp32", "*i64", "*fp32", "*i64", "*fp64", "i32", "i32"]
    constants = {
        "pairs_per_program": kernels.PAIRS_PER_PROGRAM,
        "tile_width": kernels.PAIR_TILE_WIDTH,
    }
    assert "fma.rn.f64" in compile_to_ptx(kernels.pair_cosines_kernel, capability, types, constants)
