"""Measured thresholds that select the dtype of a search's matrix product."""

import numpy as np

from rashomon_rep.neighbors._cpu import quantizer
from rashomon_rep.neighbors._cpu.simd import IS_INT16_FASTER
from rashomon_rep.neighbors.rows import PoolRows

# Quantizing is faster for a reused pool of so many rows, or for a search of so many queries and
# (query, pool row) pairs.
_MIN_POOL_ROWS = 2500
_MIN_QUERIES = 192
_MIN_PAIRS = 2**17
_MIN_INT8_WIDTH = 64
# Coarser codes save time for each pool row, and add rescoring for each neighbor. These are the
# break-even pool rows per neighbor. The last grows in proportion to widths above _REFERENCE_WIDTH.
_ROWS_FOR_INT16 = 8
_ROWS_FOR_INT8 = 40
_ROWS_FOR_INT8_OVER_INT16 = 96
_REFERENCE_WIDTH = 768
# From these error ratios, int8 leaves so many rows to rescore that int16, or float32, is faster.
_RATIO_FOR_INT16 = 0.75
_RATIO_FOR_FLOAT32 = 0.95
_RATIO_SAMPLE_ROWS = 48
# The break-even (query, pool row) pairs per dimension. Narrow pools cost as much as _MIN_PCA_WIDTH.
_PAIRS_FOR_PCA = 180_000
_MIN_PCA_WIDTH = 384
# Up to this size, a search without kernels takes a few milliseconds longer, and compiling them
# takes several seconds. A long job exceeds the query count with each of its blocks.
_MAX_SMALL_QUERIES = 4096
_MAX_SMALL_PAIRS = 2**22


def is_search_small(n_queries: int, n_pool: int) -> bool:
    """Whether NumPy's own selection is fast enough that no search kernel should be compiled."""
    is_pool_small = n_pool < _MIN_POOL_ROWS
    return is_pool_small and n_queries <= min(_MAX_SMALL_QUERIES, _MAX_SMALL_PAIRS // n_pool)


def estimate_int8_error_ratio(pool: PoolRows) -> float:
    """Return the int8 error bound over the similarities' standard deviation, or 0 if harmless."""
    bound = 2 * quantizer.INT8_RELATIVE_ERROR
    if bound * pool.shape[1] ** 0.5 < _RATIO_FOR_INT16 or len(pool) < _MIN_POOL_ROWS:
        return 0.0
    # Differences of rows are centered and mutually independent.
    rows = pool[np.arange(2 * _RATIO_SAMPLE_ROWS) * len(pool) // (2 * _RATIO_SAMPLE_ROWS)]
    products = np.einsum("id,jd->ij", *2 * [rows[::2] - rows[1::2]])
    deviation = products[np.triu_indices(_RATIO_SAMPLE_ROWS, 1)].std()
    return float(bound * products.diagonal().mean() / (deviation + 1e-30))


def select_quantization_dtypes(
    pool: PoolRows, error_ratio: float, n_queries: int, k: int, is_kept: bool
) -> list[str]:
    """Return the dtypes that are faster than float32, fastest first."""
    n_rows, width = pool.shape
    is_large_search = n_queries >= _MIN_QUERIES and n_queries * n_rows >= _MIN_PAIRS
    if not (is_large_search or (is_kept and n_rows >= _MIN_POOL_ROWS)):
        return []
    dtypes = []
    min_rows, max_ratio = float(_ROWS_FOR_INT8), _RATIO_FOR_FLOAT32
    # int16 codes are twice the size, so they are only for a reused pool in memory.
    if IS_INT16_FASTER and is_kept and isinstance(pool, np.ndarray):
        dtypes = ["int16"] if n_rows >= _ROWS_FOR_INT16 * k else []
        min_rows = _ROWS_FOR_INT8_OVER_INT16 * max(1, width / _REFERENCE_WIDTH)
        max_ratio = _RATIO_FOR_INT16
    if (
        width >= _MIN_INT8_WIDTH
        and error_ratio < max_ratio
        and n_rows >= max(_MIN_POOL_ROWS, min_rows * k)
    ):
        dtypes.insert(0, "int8")
    return dtypes


def is_pca_faster(shape: tuple[int, ...], n_queries: int) -> bool:
    """Whether halving the products of ``n_queries`` saves more time than finding the axes takes."""
    n_rows, width = shape
    if n_rows < 4 * quantizer.PCA_SAMPLE_ROWS or width < 4 * quantizer.WIDTH_MULTIPLE:
        return False
    return n_queries * n_rows >= _PAIRS_FOR_PCA * max(width, _MIN_PCA_WIDTH)
