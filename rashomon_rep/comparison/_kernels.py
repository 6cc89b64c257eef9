"""The product of a neighbor graph and dense columns. This module imports numba."""

import numpy as np
from scipy.sparse import csr_array

from rashomon_rep._utils import Float32Array, Int32Array, compile_kernel


def multiply_sparse(graph: csr_array, columns: Float32Array) -> Float32Array:
    """Return ``graph @ columns``. SciPy's loop loads and stores the output for every edge."""
    result = np.zeros((graph.shape[0], columns.shape[1]), np.float32)
    _add_products(graph.indptr, graph.indices, graph.data, columns, result)
    return result


@compile_kernel()
def _add_products(
    starts: Int32Array, ids: Int32Array, weights: Float32Array, X: Float32Array, out: Float32Array
) -> None:
    for row in range(len(out)):
        total, start, stop = out[row], starts[row], starts[row + 1]
        for i in range(start, stop - 3, 4):
            a, b, c, d = X[ids[i]], X[ids[i + 1]], X[ids[i + 2]], X[ids[i + 3]]
            w_a, w_b, w_c, w_d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
            for j in range(len(total)):
                total[j] = total[j] + w_a * a[j] + w_b * b[j] + w_c * c[j] + w_d * d[j]
        for i in range(stop - (stop - start) % 4, stop):
            a, w_a = X[ids[i]], weights[i]
            for j in range(len(total)):
                total[j] += w_a * a[j]
