"""The coordinate system in which a pool and its queries are quantized."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from rashomon_rep._utils import Float32Array, limit_blas_threads
from rashomon_rep.neighbors._cpu.simd import CHUNK_WORDS, HAS_VNNI, VECTOR_BYTES
from rashomon_rep.neighbors.rows import PoolRows, UnitRows

WIDTH_MULTIPLE = 32
# The rounding error over a row's norm, for int8 codes that are summed in int32, and for panels.
FINE_RELATIVE_ERROR = 0.008
INT8_RELATIVE_ERROR = FINE_RELATIVE_ERROR if HAS_VNNI else 0.015
PCA_SAMPLE_ROWS = 4096
# Must be even. Each round spreads a large coordinate over twice as many coordinates.
_ROTATION_ROUNDS = 4
_TRIAL_QUERIES = 128
# The cost of a pair that passes the first stage, in dimensions of the tile product: a constant, and
# a factor of the pool's width.
_PAIR_COST = 40 * VECTOR_BYTES
_PAIR_COST_PER_DIMENSION = VECTOR_BYTES / 7
# A float32 product costs 4.5 products of codes, and 8,000 queries must repay the pool's projection.
_PROJECTION_COST = 4.5 / 8000
# On average over a scan, a query's threshold is the similarity at so many times rank k.
_THRESHOLD_RANK_FACTOR = 3.5
# The number of pairs that pass the first stage grows with this power of the threshold's rank.
_RANK_EXPONENT = 0.6
_MIN_WIDTH_FOR_THREADED_PCA = 640


class Quantizer(NamedTuple):
    dtype: np.dtype[np.signedinteger]
    center: Float32Array  # (width,)
    # (width, code_width): a rotated basis of the leading principal axes, or None to keep all axes.
    # With axes, each row also has fine codes, which keep all axes.
    axes: Float32Array | None
    # (round, padded width): the random +-sqrt(1/2) that rotate the codes that keep all axes.
    signs: Float32Array

    @classmethod
    def from_pool(cls, pool: PoolRows, dtype: str, trial_k: int | None = None) -> Quantizer:
        """With ``trial_k``, int8 codes keep the principal axes that are fastest at that k."""
        n_rows, width = pool.shape
        if dtype == "int16":
            # These codes are precise enough without a rotation, and with an approximate center.
            signs = np.empty((0, width + -width % 16), np.float32)
            return cls(np.dtype(dtype), pool[:: 1 + n_rows // 16].mean(axis=0), None, signs)
        rng = np.random.default_rng(0)
        strided_rows = pool[:: 1 + n_rows // 256]
        center = strided_rows.mean(axis=0)
        axes = None
        if trial_k:
            sample = pool[rng.choice(n_rows, 2 * PCA_SAMPLE_ROWS, replace=False)]
            with limit_blas_threads() if width < _MIN_WIDTH_FOR_THREADED_PCA else nullcontext():
                axes = _select_principal_axes(sample, center, n_rows, trial_k, rng)
        is_rotated = _has_heavy_tails(strided_rows[::4] - center)
        shape = _ROTATION_ROUNDS if is_rotated else 0, width + -width % WIDTH_MULTIPLE
        signs = rng.choice(np.array([-1, 1], np.float32) * 0.5**0.5, shape)
        return cls(np.dtype(dtype), center, axes, signs)

    @property
    def width(self) -> int:
        return int((self.signs if self.axes is None else self.axes).shape[1])

    @property
    def chunk_width(self) -> int:
        """The number of dimensions in one integer sum."""
        return min(self.width, CHUNK_WORDS[self.dtype.itemsize] * 4 // self.dtype.itemsize)

    @property
    def relative_error(self) -> float:
        """The typical rounding error over a row's norm: the r that gives the tightest bound."""
        return INT8_RELATIVE_ERROR if self.dtype == np.int8 else 6.5e-6 * self.chunk_width**0.5


def _has_heavy_tails(centered: Float32Array) -> bool:
    """Whether the rows' maxima exceed those of Gaussian rows, which coarsens their scales."""
    width = centered.shape[1]
    gaussian_maxima = np.sqrt(2 * np.log(width) * np.vecdot(centered, centered) / width)
    return bool(np.abs(centered).max(axis=1).sum() > gaussian_maxima.sum())


def _select_principal_axes(
    sample: UnitRows, center: Float32Array, n_pool: int, k: int, rng: np.random.Generator
) -> Float32Array | None:
    """Return a rotation of the axes that minimize the cost of a trial search, or None for all.

    Fewer axes make the product cheaper and its bound looser, so more pairs need the fine codes.
    """
    width = len(center)
    training, trial = np.split(sample - center, 2)
    axes = np.linalg.eigh((training.T @ training).astype(np.float64))[1][:, ::-1].astype(np.float32)
    queries, rows = np.split(trial @ axes, [_TRIAL_QUERIES])
    estimates = trial[_TRIAL_QUERIES:] @ center
    expected_rank = _THRESHOLD_RANK_FACTOR * k * len(rows) / n_pool
    rank = max(2, round(expected_rank))
    thresholds = np.partition(queries @ rows.T + estimates, -rank)[:, -rank, None]
    pair_cost = _PAIR_COST + _PAIR_COST_PER_DIMENSION * width
    pair_cost *= (expected_rank / rank) ** _RANK_EXPONENT

    def compute_errors(projected: Float32Array, n_axes: int) -> Float32Array:
        head, tail = np.hsplit(projected, [n_axes])
        return np.sqrt(2 * INT8_RELATIVE_ERROR * np.vecdot(head, head) + np.vecdot(tail, tail))

    costs, stop = {width: float(width)}, 0
    while stop + WIDTH_MULTIPLE < min(3 * width / 4, *costs.values()):
        start, stop = stop, stop + WIDTH_MULTIPLE * max(1, stop // (4 * WIDTH_MULTIPLE))
        estimates = estimates + queries[:, start:stop] @ rows[:, start:stop].T
        bounds = estimates + np.outer(compute_errors(queries, stop), compute_errors(rows, stop))
        costs[stop] = stop + pair_cost * np.count_nonzero(bounds >= thresholds) / bounds.size
    n_axes = min(costs, key=costs.__getitem__)
    if costs[n_axes] + _PROJECTION_COST * width * n_axes >= width:
        return None
    rotation = np.linalg.qr(rng.standard_normal((n_axes, n_axes)))[0]
    return (axes[:, :n_axes] @ rotation).astype(np.float32)
