"""Queries and pools in the format that a product reads, each built on first use."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np

from rashomon_rep._utils import as_kernel_rows
from rashomon_rep.neighbors._cpu import costs, quantization, refinement, simd
from rashomon_rep.neighbors._cpu.quantizer import Quantizer
from rashomon_rep.neighbors._cpu.selection import RescoringData
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows, as_read_only

# A pool is quantized when it is indexed if principal axes are faster for a search of this size.
_EXPECTED_QUERIES = 1500
_EXPECTED_K = 60
_EMPTY = RescoringData(
    np.empty(0, np.float32), as_read_only(np.empty((0, 0), "f")), np.empty(0, int), np.empty(0)
)


class Operand(NamedTuple):
    """Queries or pool. With a quantizer, tiles hold upper bounds instead of similarities."""

    rows: PoolRows
    data: RescoringData = _EMPTY
    quantizer: Quantizer | None = None
    codes: Any = None  # Codes for queries, and Panels for a pool.
    mean_error: float = 0.0
    # If the quantizer has axes, these refine the bounds, and ``data`` holds their errors.
    fine_codes: quantization.Codes | None = None
    sample: refinement.PoolSample | None = None

    @classmethod
    def from_queries(cls, rows: UnitRows, quantizer: Quantizer | None) -> Operand:
        if quantizer is None:
            return cls(rows)
        codes = quantization.quantize_queries(rows, quantizer)
        fine = None if quantizer.axes is None else quantization.quantize_finely(rows, quantizer)
        data = _EMPTY._replace(
            errors=(fine or codes).terms[:, quantization.ERROR].copy(), rows=rows
        )
        return cls(rows, data, quantizer, codes, fine_codes=fine)

    @classmethod
    def from_pool(cls, rows: PoolRows, quantizer: Quantizer | None) -> Operand:
        if quantizer is None:
            return cls(rows)
        codes, fine = quantization.quantize_pool(rows, quantizer)
        stored: Any = as_kernel_rows(rows.source) if isinstance(rows, LazyRows) else rows
        errors = (fine or codes).terms[:, quantization.ERROR].flatten()
        data = _EMPTY._replace(errors=errors, rows=stored)
        if isinstance(rows, LazyRows):
            data = data._replace(scales=rows.scales)
            if not (isinstance(rows.positions, range) and rows.positions == range(len(rows))):
                data = data._replace(positions=np.array(rows.positions, np.intp))
        sample = refinement.sample_pool(codes, len(rows)) if fine else None
        return cls(rows, data, quantizer, codes, float(errors.mean()), fine, sample)

    def take(self, rows: slice) -> Operand:
        """Return a slice of a pool in memory. ``rows.start`` must start a panel."""
        if self.quantizer is None:
            return Operand(self.rows[rows])
        data = self.data._replace(errors=self.data.errors[rows], rows=self.data.rows[rows])
        codes = quantization.Panels(*(part[rows.start // simd.PANEL_ROWS :] for part in self.codes))
        fine = self.fine_codes and self.fine_codes.take(rows)
        return Operand(self.rows[rows], data, self.quantizer, codes, self.mean_error, fine)


class PoolOperands:
    """A pool and its cached operands. With ``is_kept=False``, it serves a single search."""

    def __init__(self, rows: PoolRows, product: str, is_kept: bool = True) -> None:
        if product not in ("auto", "float32") and not is_product_supported(product):
            raise ValueError(f"product={product!r} needs an x86 processor with AVX2. Use 'auto'.")
        self.rows = as_read_only(rows) if isinstance(rows, np.ndarray) else rows
        self.product = product
        self.is_kept = is_kept
        self.error_ratio = costs.estimate_int8_error_ratio(self.rows)
        # The keys are the product, and whether principal axes were tried.
        self.operands: dict[tuple[str, bool], Operand] = {}
        if is_kept and costs.is_pca_faster(rows.shape, _EXPECTED_QUERIES):
            self.get_operand(_EXPECTED_QUERIES, _EXPECTED_K)

    def is_search_small(self, n_queries: int) -> bool:
        is_automatic = self.product == "auto" and isinstance(self.rows, np.ndarray)
        return is_automatic and costs.is_search_small(n_queries, len(self.rows))

    def get_operand(self, n_queries: int, k: int) -> Operand:
        rows, product = self.rows, self.product
        if product == "auto":
            dtypes = costs.select_quantization_dtypes(
                rows, self.error_ratio, n_queries, k, self.is_kept
            )
            product = next(filter(is_product_supported, dtypes), "float32")
        uses_pca = product == "int8" and self.is_kept and costs.is_pca_faster(rows.shape, n_queries)
        if cached := self.operands.get((product, True)) or self.operands.get((product, uses_pca)):
            return cached
        trial_k = min(k, _EXPECTED_K) if uses_pca else None
        quantizer = None if product == "float32" else Quantizer.from_pool(rows, product, trial_k)
        self.operands.pop((product, False), None)
        operand = self.operands[product, uses_pca] = Operand.from_pool(rows, quantizer)
        return operand


@functools.cache
def is_product_supported(product: str) -> bool:
    """Whether this processor has the integer product, and its bounds pass a self-test."""
    if not simd.VECTOR_BYTES:
        return False
    half = np.random.default_rng(0).standard_normal((48, 200), np.float32)
    rows = as_read_only(np.concatenate([half, -half]) / np.float32(200**0.5))
    quantizer = Quantizer.from_pool(rows, product)
    queries, pool = Operand.from_queries(rows, quantizer), Operand.from_pool(rows, quantizer)
    bounds = np.empty((96, 96), np.float32)
    quantization.write_tile_bounds(queries.codes, pool.codes, (0, 96, 0, 96), bounds)
    excess = bounds - np.einsum("id,jd->ij", rows, rows)
    if not (is_valid := bool(excess.min() >= 0 and excess.max() < 0.1)):
        warnings.warn(
            f"The {product} product failed its self-test on this processor, so searches use a "
            "slower one. Results are not affected.",
            stacklevel=2,
        )
    return is_valid
