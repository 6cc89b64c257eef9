"""Searches of a sharded pool, merged into the result that one backend would return."""

import math
from collections.abc import Iterator

import numpy as np

from rashomon_rep._utils import make_row_slices
from rashomon_rep.neighbors._cluster.shards import Call, Shards
from rashomon_rep.neighbors._cluster.worker import Shard
from rashomon_rep.neighbors._cpu.simd import MASK_BITS
from rashomon_rep.neighbors._cpu.symmetric import schedule_round_robin
from rashomon_rep.neighbors.base import (
    ProgressCallback,
    SearchResult,
    allocate_result,
    merge_block_results,
    merge_top_k,
)
from rashomon_rep.neighbors.rows import UnitRows


def search_shards(shards: Shards, queries: UnitRows, k: int) -> SearchResult:
    """Request a little more than each shard's fraction of k, then k where that was too few."""
    fractions = [size / len(shards) for size in shards.sizes]
    counts = [min(k, math.ceil(k * p + 2.5 * math.sqrt(k * p * (1 - p)))) for p in fractions]
    calls = [Call(i, Shard.find_candidates, (queries, count)) for i, count in enumerate(counts)]
    results = shards.run(calls)
    merged = merge_block_results(zip(shards.parts, results, strict=True), k)
    kth = merged[0].min(axis=1)
    truncated = {
        shard: rows
        for shard, size in enumerate(shards.sizes)
        if counts[shard] < min(k, size)
        and len(rows := np.flatnonzero(results[shard][0].min(axis=1) > kth))
    }
    if not truncated:
        return merged
    calls = [Call(i, Shard.find_candidates, (queries[rows], k)) for i, rows in truncated.items()]
    retried = np.unique(np.concatenate(list(truncated.values())))
    results = [(similarities[retried], indices[retried]) for similarities, indices in results]
    for (shard, rows), longer in zip(truncated.items(), shards.run(calls), strict=True):
        padding = (0, 0), (0, longer[1].shape[1] - counts[shard])
        similarities = np.pad(results[shard][0], padding, constant_values=-2)
        indices = np.pad(results[shard][1], padding)
        similarities[retried.searchsorted(rows)], indices[retried.searchsorted(rows)] = longer
        results[shard] = similarities, indices
    merged[0][retried], merged[1][retried] = merge_block_results(
        zip(shards.parts, results, strict=True), k
    )
    return merged


def can_use_symmetry(shards: Shards, k: int) -> bool:
    return shards.can_join and min(shards.sizes) >= max(4 * k, 2 * MASK_BITS)


def search_pool(shards: Shards, k: int, advance: ProgressCallback) -> SearchResult:
    """Search each shard against itself, then join each pair of shards, which serves both."""
    result = allocate_result(len(shards), k)
    shard_indices = list(range(len(shards.parts)))
    for batch in make_row_slices(len(shard_indices), shards.n_workers):
        calls = [Call(shard, Shard.find_pool_candidates, (k,)) for shard in shard_indices[batch]]
        for rows, (values, indices) in zip(shards.parts[batch], shards.run(calls), strict=True):
            result[0][rows], result[1][rows] = values, indices + rows.start
            advance(len(indices) ** 2 // len(shards))
    for pairs in schedule_round_robin(shard_indices):
        for batch in make_row_slices(len(pairs), -(-shards.n_workers // 2)):
            joins = [join for pair in pairs[batch] for join in _plan_joins(shards, pair, result)]
            outputs = shards.run([call for call, _ in joins])
            for (_, sides), output in zip(joins, outputs, strict=True):
                for rows, columns, partial in zip(sides, sides[::-1], output, strict=True):
                    _merge_in_place((result[0][rows], result[1][rows]), partial, columns.start)
            n_products = sum(shards.sizes[i] * shards.sizes[j] for i, j in pairs[batch])
            advance(2 * n_products // len(shards))
    return result


def _plan_joins(
    shards: Shards, pair: tuple[int, int], result: SearchResult
) -> Iterator[tuple[Call, list[slice]]]:
    """Yield half of a pair's products for each of its two workers, with each side's pool rows."""
    larger, smaller = sorted(pair, key=shards.sizes.__getitem__, reverse=True)
    middle = shards.sizes[larger] // (2 * MASK_BITS) * MASK_BITS
    whole = smaller, slice(0, shards.sizes[smaller])
    halves = (larger, slice(0, middle)), (larger, slice(middle, shards.sizes[larger]))
    for (local, local_rows), (remote, remote_rows) in ((halves[0], whole), (whole, halves[1])):
        sides = [
            slice(shards.parts[shard].start + rows.start, shards.parts[shard].start + rows.stop)
            for shard, rows in ((local, local_rows), (remote, remote_rows))
        ]
        bounds = [result[0][rows].min(axis=1) for rows in sides]
        fetch = Call(remote, Shard.take, (remote_rows,))
        yield Call(local, Shard.join_rows, (local_rows, fetch, result[1].shape[1], *bounds)), sides


def _merge_in_place(result: SearchResult, partial: SearchResult, first_index: int) -> None:
    k = result[1].shape[1]
    for rows in make_row_slices(len(result[1]), 2**18 // k):
        current = result[0][rows], result[1][rows]
        added = partial[0][rows], partial[1][rows] + first_index
        result[0][rows], result[1][rows] = merge_top_k([current, added], k)
