"""The options that every compiled kernel shares."""

from collections.abc import Callable
from typing import Any

import numba

# Allows vectorized sums. Full fastmath would also assume that there are no infinities.
REORDER_SUMS = {"reassoc", "contract", "nsz"}


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a serial function that releases the GIL and allocates nothing.

    Reference counting is off: its atomic operations on arrays that threads share would cost more
    than the work. Each use of ``min``, ``max`` or an array method with new types compiles another
    function, so the kernels of a small job use ufuncs and loops.
    """
    options = {"nogil": True, "_nrt": False, "error_model": "numpy", **options}
    # Wrappers are slow to compile. Python must not call a kernel that has ``forceinline``.
    options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": options.get("forceinline", False)}

    def compile_lazily(function: Callable[..., object]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # No cache directory is writable, as in some containers.
            return numba.njit(**options)(function)

    return compile_lazily
