"""A float16 product whose error bound rules out all but a few candidates for each query.

With c the pool's mean, q . p = (q - c) . (p - c) + c . (p - c) + q . c. The first term is computed
from float16 codes, the second is a bias for each pool row, and the third does not change a query's
order. Only the two largest estimates in each group of pool rows are kept. The k-th largest group
maximum, less twice the error bound, is a threshold that every true neighbor reaches. A group whose
second estimate also reaches it is rescored whole, so no neighbor is missed.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rashomon_rep._utils import make_row_slices
from rashomon_rep.neighbors._gpu import support
lazy from rashomon_rep.neighbors._gpu import kernels

# Group j of a tile holds every (TILE_ROWS / group_size)-th row, from row j. A row's index within
# its group is its lane. Strided groups let each GPU thread reduce its own registers.
TILE_ROWS = 128
TILE_WIDTH = 64
MIN_GROUP_SIZE = 8
# Keeps the entries of centered rows, which are at most 2, clear of float16's subnormal numbers.
_CODE_SCALE = 1024.0


def select_group_size(pool_count: int, k: int) -> int:
    """Return the largest power of two at which groups rescored whole add about k candidates."""
    return min(TILE_ROWS, 1 << math.isqrt(2 * pool_count // k).bit_length() - 1)


class HalfFilter:
    """The float16 codes of float32 unit rows on a device."""

    def __init__(self, pool: Tensor, scratch_bytes: int, uses_triton: bool) -> None:
        self.uses_triton = uses_triton
        self.scratch_bytes = scratch_bytes
        self.center = pool.mean(dim=0)
        pool_count, width = pool.shape
        padded_count = pool_count + -pool_count % TILE_ROWS
        # In a pool sorted by class, a query's neighbors would otherwise share a few groups.
        order = np.random.default_rng(0).permutation(pool_count)
        self.pool_indices = torch.tensor(order, device=pool.device)
        code_width = width + -width % TILE_WIDTH
        self.codes = pool.new_zeros((padded_count, code_width), dtype=torch.float16)
        errors, lengths, biases = pool.new_empty((3, pool_count))
        for rows in make_row_slices(pool_count, scratch_bytes // (32 * width)):
            centered = pool[self.pool_indices[rows]] - self.center
            self.codes[rows], errors[rows], lengths[rows] = _quantize_rows(centered)
            biases[rows] = (centered.double() * self.center).sum(dim=1)
        self.max_error = errors.max().item()
        self.max_length = lengths.max().item()
        # Estimates lie within max_length of this offset. Positive floats sort as their bits do,
        # and the padding rows, with an estimate of 0, stay below every threshold.
        self.offset = 2 * self.max_length + 1e-3
        self.biases = pool.new_zeros(padded_count)
        self.biases[:pool_count] = (biases + self.offset) * _CODE_SCALE**2

    def find_candidates(
        self, queries: Tensor, k: int, group_size: int, max_candidates: int
    ) -> tuple[Tensor, Tensor]:
        """Return the query and pool indices of pairs that include every query's k nearest.

        A query with more than ``max_candidates`` has no pairs.
        """
        codes, errors, lengths = _quantize_rows(queries - self.center)
        largest, second = self._find_group_maxima(codes, group_size)
        kth_largest = largest.topk(k, sorted=False).values.amin(dim=1).view(torch.float32)
        error_bounds = self._compute_error_bounds(errors, lengths, group_size)
        thresholds = (kth_largest - 2 * _CODE_SCALE**2 * error_bounds).view(torch.int32)

        query_indices, groups = (largest >= thresholds[:, None]).nonzero().unbind(dim=1)
        is_whole = second[query_indices, groups] >= thresholds[query_indices]
        lane_counts = torch.where(is_whole, group_size, 1)
        counts = lane_counts.new_zeros(len(queries)).index_add_(0, query_indices, lane_counts)
        lane_counts *= counts[query_indices] <= max_candidates

        # A whole group's entry is repeated group_size times in a row, which covers every lane.
        entries = torch.repeat_interleave(lane_counts)
        first_lanes = largest[query_indices, groups][entries]
        steps = torch.arange(len(entries), device=entries.device) * is_whole[entries]
        lanes = (first_lanes + steps) % group_size
        groups = groups[entries]
        stride = TILE_ROWS // group_size
        positions = groups // stride * TILE_ROWS + lanes * stride + groups % stride
        is_row = (positions < len(self.pool_indices)).nonzero()[:, 0]
        return query_indices[entries[is_row]], self.pool_indices[positions[is_row]]

    def _compute_error_bounds(self, errors: Tensor, lengths: Tensor, group_size: int) -> Tensor:
        # Cauchy-Schwarz bounds the rounding to float16.
        rounding = errors * self.max_length + lengths * self.max_error
        # Tensor cores truncate their float32 sums.
        summation = (self.codes.shape[1] + 16) * 2.0**-23 * lengths * self.max_length
        # The lane replaces a key's low bits.
        packing = (group_size + 4) * 2.0**-23 * 2 * self.offset
        # The constant covers centering in float32, and rows whose length is only nearly 1.
        return rounding + summation + (packing + 1e-6)

    def _find_group_maxima(self, query_codes: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        """Return the two largest keys of each group, as int32 of shape (query_count, group_count).

        A key is the bits of a float32 estimate. The low bits of the largest one are its lane.
        """
        if self.uses_triton:
            return kernels.find_group_maxima(
                query_codes, self.codes, self.biases, (TILE_ROWS, TILE_WIDTH), group_size
            )
        largest, second = [], []
        tile_bytes = 16 * TILE_ROWS * max(query_codes.shape)
        for rows in make_row_slices(
            len(self.codes), TILE_ROWS * max(1, self.scratch_bytes // tile_bytes)
        ):
            estimates = support.multiply_in_float32(query_codes, self.codes[rows])
            keys = estimates.add_(self.biases[rows]).view(torch.int32)
            keys = keys.view(len(keys), -1, group_size, TILE_ROWS // group_size)
            maxima, lanes = keys.max(dim=2, keepdim=True)
            largest.append((maxima & -group_size | lanes.int()).flatten(1))
            second.append(keys.scatter_(2, lanes, 0).amax(dim=2).flatten(1))
        return torch.cat(largest, dim=1), torch.cat(second, dim=1)


def _quantize_rows(centered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded codes, the length of each one's error, and a bound on its own length."""
    codes = (centered * _CODE_SCALE).half()
    errors = (codes.float() / _CODE_SCALE - centered).norm(dim=1)
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % TILE_WIDTH))
    return padded, errors, centered.norm(dim=1) + errors
