"""The int64 sort keys of ``neighbors.keys``, computed on a device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rashomon_rep._utils import make_row_slices
from rashomon_rep.neighbors.keys import INDEX_BITS, INDEX_MASK, STEPS_PER_UNIT


def pack_keys(cosines: Tensor, indices: Tensor) -> Tensor:
    """Return the keys of float64 ``cosines``, which are overwritten, and their pool indices."""
    steps = cosines.neg_().add_(1).clamp_(0, 2).mul_(STEPS_PER_UNIT).add_(0.5).long()
    return steps.bitwise_left_shift_(INDEX_BITS).bitwise_or_(indices)


def unpack_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 cosine distances and the int32 pool indices."""
    return (keys >> INDEX_BITS).float() / STEPS_PER_UNIT, (keys & INDEX_MASK).int()


def compute_pair_cosines(
    queries: Tensor, query_indices: Tensor, pool: Tensor, pool_indices: Tensor, scratch_bytes: int
) -> Tensor:
    """Return the float64 cosine of each ``queries[query_indices]`` with its pool row."""
    cosines = pool.new_empty(len(query_indices), dtype=torch.float64)
    for pairs in make_row_slices(len(cosines), scratch_bytes // (32 * pool.shape[1])):
        left = _normalize_in_float64(queries[query_indices[pairs]])
        cosines[pairs] = left.mul_(_normalize_in_float64(pool[pool_indices[pairs]])).sum(dim=1)
    return cosines


def iterate_key_tiles(queries: Tensor, pool: Tensor, scratch_bytes: int) -> Iterator[Tensor]:
    """Yield the keys of every query, for consecutive blocks of the pool."""
    queries = _normalize_in_float64(queries)
    for rows in make_row_slices(
        len(pool), scratch_bytes // (32 * len(queries) + 16 * pool.shape[1])
    ):
        indices = torch.arange(rows.start, rows.stop, device=pool.device)
        yield pack_keys(queries @ _normalize_in_float64(pool[rows]).T, indices)


def search_brute_force(queries: Tensor, pool: Tensor, k: int, scratch_bytes: int) -> Tensor:
    """Return each query's k smallest keys in order, from a float64 product with the whole pool."""
    nearest = queries.new_empty((len(queries), 0), dtype=torch.int64)
    for tile in iterate_key_tiles(queries, pool, scratch_bytes):
        keys = torch.cat([nearest, tile], dim=1)
        nearest = keys.topk(min(k, keys.shape[1]), largest=False).values
    return nearest


def _normalize_in_float64(rows: Tensor) -> Tensor:
    """An all-zero row stays zero, so its cosines are 0."""
    return torch.nn.functional.normalize(rows.double())
