"""Unit rows that stay on a device, and their exact search there."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rashomon_rep._utils import (
    REGULAR_LENGTHS,
    Float64Array,
    Int32Array,
    Int64Array,
    make_row_slices,
    normalize_rows,
    to_real_numbers,
)
from rashomon_rep.neighbors._gpu import keys
from rashomon_rep.neighbors._gpu.half_filter import MIN_GROUP_SIZE, HalfFilter, select_group_size
from rashomon_rep.neighbors.base import (
    ProgressCallback,
    SearchResult,
    allocate_result,
    ignore_progress,
)
from rashomon_rep.neighbors.keys import INDEX_BITS, LAST_KEY
from rashomon_rep.neighbors.rows import UnitRows, as_read_only
lazy from rashomon_rep.neighbors._gpu import kernels

# More queries than this no longer fit in a GPU's L2 cache beside the pool's tiles.
MAX_BATCH_ROWS = 8192
_ELEMENTS_PER_TRANSFER = 2**24


def to_device(array: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    if isinstance(array, Tensor):
        return array.to(device)
    # torch.as_tensor warns about read-only arrays, and torch rejects negative strides.
    return torch.tensor(np.ascontiguousarray(array), device=device)


def normalize_on_device(
    array: ArrayLike | Tensor,
    name: str,
    device: torch.device,
    first_row: int = 0,
    *,
    allow_zeros: bool = False,
) -> Tensor:
    """As ``normalize_rows``, with a tensor on ``device`` as the result."""
    values: Tensor | NDArray[np.generic]
    if isinstance(array, Tensor) and array.layout == torch.strided and not array.is_complex():
        values = array.detach()
    else:
        values = to_real_numbers(array, name)
    unit = torch.empty(values.shape, dtype=torch.float32, device=device)
    for rows in make_row_slices(len(unit), _ELEMENTS_PER_TRANSFER // unit.shape[1]):
        block = values[rows]
        if isinstance(block, np.ndarray):
            dtype = block.dtype if block.dtype in (np.float16, np.float32) else np.float64
            block = np.ascontiguousarray(block, dtype)
        block = to_device(block, device).double()
        lengths = block.norm(dim=1, keepdim=True)
        if ((lengths > REGULAR_LENGTHS[0]) & (lengths < REGULAR_LENGTHS[1])).all():
            unit[rows] = block * (1 / lengths)
        else:
            # The host code rescales extreme rows, and raises for invalid ones.
            on_host = normalize_rows(
                values[rows], name, first_row + rows.start, allow_zeros=allow_zeros, compiled=True
            )
            unit[rows] = to_device(on_host, device)
    return unit


class DeviceRows:
    """A proxy for an array of unit rows. Indexing copies the selected rows to the host."""

    def __init__(self, tensor: Tensor, scratch_bytes: int, uses_triton: bool) -> None:
        self.tensor = tensor
        self.scratch_bytes = scratch_bytes
        self.shape = tuple(tensor.shape)
        self.size = tensor.numel()
        self.filter = HalfFilter(tensor, scratch_bytes, uses_triton)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, key: slice | ArrayLike) -> UnitRows:
        return as_read_only(self.take(key).cpu().numpy())

    def __reduce__(self) -> tuple[Callable[[UnitRows], UnitRows], tuple[UnitRows]]:
        # A pickle must load on a machine without a GPU.
        return as_read_only, (self[:],)

    def take(self, key: slice | ArrayLike) -> Tensor:
        """Return the rows at a slice or at these indices, on the device."""
        return self.tensor[key if isinstance(key, slice) else self._to_indices(key)]

    def search(
        self, queries: UnitRows | Tensor, k: int, advance: ProgressCallback = ignore_progress
    ) -> SearchResult:
        """Return the cosine distances and indices of each query's k nearest, nearest first."""
        group_size = select_group_size(len(self), k)
        max_candidates = 32 * k + 16 * group_size
        row_bytes = 12 * len(self) // group_size + 64 * max_candidates + 32 * self.shape[1]
        distances, indices = allocate_result(len(queries), k)
        batch_rows = min(MAX_BATCH_ROWS, self.scratch_bytes // row_bytes)
        for rows in make_row_slices(len(queries), batch_rows):
            batch = to_device(queries[rows], self.tensor.device).float()
            if group_size < MIN_GROUP_SIZE:
                nearest = keys.search_brute_force(batch, self.tensor, k, self.scratch_bytes)
            else:
                candidates = self.filter.find_candidates(batch, k, group_size, max_candidates)
                nearest = self._rescore_candidates(batch, *candidates, k)
            for result, values in zip((distances, indices), keys.unpack_keys(nearest), strict=True):
                torch.from_numpy(result[rows]).copy_(values)
            advance(len(batch))
        return distances, indices

    def compute_distance_steps(
        self, queries: UnitRows | Tensor, query_indices: ArrayLike, pool_indices: ArrayLike
    ) -> Int64Array:
        """As ``_order.compute_pair_steps``."""
        queries = to_device(queries, self.tensor.device)
        pairs = self._to_indices(query_indices), self._to_indices(pool_indices)
        return (self._compute_keys(queries, *pairs) >> INDEX_BITS).cpu().numpy()

    def compute_ordinal_ranks(
        self, queries: UnitRows | Tensor, self_matches: Int64Array, indices: Int32Array
    ) -> Int64Array:
        """Return the rank, from 0, of the pool rows ``indices`` in each query's order."""
        all_keys = self._compute_all_keys(queries, self_matches)
        selected = all_keys.gather(1, self._to_indices(indices))
        return torch.searchsorted(all_keys.sort().values, selected).cpu().numpy()

    def compute_centered_ranks(
        self, queries: UnitRows | Tensor, self_matches: Int64Array
    ) -> Tensor:
        """Return each pool row's rank less the mean. Ties share a rank, and a self-match has 0."""
        steps, order = (self._compute_all_keys(queries, self_matches) >> INDEX_BITS).sort()
        is_ranked = steps < LAST_KEY >> INDEX_BITS
        doubled = torch.searchsorted(steps, steps) + torch.searchsorted(steps, steps, right=True)
        ranks = (doubled - is_ranked.sum(dim=1, keepdim=True)).mul_(is_ranked).double().div_(2)
        return torch.empty_like(ranks).scatter_(1, order, ranks)

    def compute_grams(self, indices: Int32Array) -> Float64Array:
        """Return the Gram matrix of each list of pool rows, measured from its first row."""
        neighbors = self.take(indices)
        offsets = (neighbors - neighbors[:, :1]).double()
        return (offsets @ offsets.mT).cpu().numpy()

    def _compute_all_keys(self, queries: UnitRows | Tensor, self_matches: Int64Array) -> Tensor:
        """Return the key of every pool row. A query's self-match sorts last."""
        queries = to_device(queries, self.tensor.device)
        tiles = list(keys.iterate_key_tiles(queries, self.tensor, self.scratch_bytes))
        indices = torch.arange(len(self), device=queries.device)
        is_match = indices == self._to_indices(self_matches)[:, None]
        return torch.cat(tiles, dim=1).masked_fill_(is_match, LAST_KEY)

    def _to_indices(self, indices: ArrayLike) -> Tensor:
        return to_device(np.array(indices, np.int64), self.tensor.device)

    def _compute_keys(self, queries: Tensor, query_indices: Tensor, pool_indices: Tensor) -> Tensor:
        pairs = queries, query_indices, self.tensor, pool_indices
        if self.filter.uses_triton:
            cosines = kernels.compute_pair_cosines(*pairs)
        else:
            cosines = keys.compute_pair_cosines(*pairs, self.scratch_bytes)
        return keys.pack_keys(cosines, pool_indices)

    def _rescore_candidates(
        self, queries: Tensor, query_indices: Tensor, pool_indices: Tensor, k: int
    ) -> Tensor:
        """Return each query's k smallest keys in order. ``query_indices`` is sorted."""
        nearest = queries.new_empty((len(queries), k), dtype=torch.int64)
        ordered, order = self._compute_keys(queries, query_indices, pool_indices).sort()
        ordered = ordered[query_indices[order].int().argsort(stable=True)]
        all_rows = torch.arange(len(queries) + 1, device=queries.device)
        starts = torch.searchsorted(query_indices, all_rows)
        has_candidates = starts.diff() > 0
        ranks = torch.arange(k, device=queries.device)
        nearest[has_candidates] = ordered[starts[:-1][has_candidates, None] + ranks]
        if len(tied := (~has_candidates).nonzero()[:, 0]):
            nearest[tied] = keys.search_brute_force(
                queries[tied], self.tensor, k, self.scratch_bytes
            )
        return nearest
