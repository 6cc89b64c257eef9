"""Each measure's inputs for a block of queries, computed once per view."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
lazy from torch import Tensor

from rashomon_rep._utils import Float64Array, Int32Array, Int64Array, allocate_row_block
from rashomon_rep.agreement import measures
from rashomon_rep.neighbors import CosineIndex
from rashomon_rep.neighbors.pool import Neighborhoods
from rashomon_rep.neighbors.sparse import gather_neighbors
lazy from rashomon_rep.agreement import _kernels
lazy from rashomon_rep.neighbors.keys import LAST_KEY


class Comparison(NamedTuple):
    """Each ``compare`` method returns an array of shape (n_queries, len(grid)) for each pair."""

    indexes: Mapping[str, CosineIndex]
    block: Neighborhoods
    pairs: Sequence[tuple[str, str]]
    grid: Sequence[int]

    def compare_indices(self, measure: Callable[..., Float64Array]) -> list[Float64Array]:
        indices = self.block.indices
        return [measure(indices[anchor], indices[other], self.grid) for anchor, other in self.pairs]

    def compare_ndcg_full(self) -> list[Float64Array]:
        block = self.block

        @cache
        def compute_ranks(name: str) -> Int32Array:
            keys = self._compute_sorted_keys(name)
            _kernels.write_ordinal_ranks(keys, ranks := allocate_row_block(keys.shape, np.int32))
            return ranks

        def get_ranks(anchor: str, other: str) -> measures.IntegerArray:
            indices = block.indices[anchor]
            if (pool := self.indexes[other].device_rows) is None:
                return np.take_along_axis(compute_ranks(other), indices, 1)
            return pool.compute_ordinal_ranks(block.queries[other], block.self_matches, indices)

        return [measures.ndcg_full(get_ranks(*pair), self.grid) for pair in self.pairs]

    def compare_spearman(self) -> list[Float64Array]:
        @cache
        def compute_ranks(name: str) -> Float64Array | Tensor:
            if (gpu := self.indexes[name].device_rows) is not None:
                return gpu.compute_centered_ranks(self.block.queries[name], self.block.self_matches)
            keys = self._compute_sorted_keys(name)
            _kernels.write_centered_ranks(keys, ranks := allocate_row_block(keys.shape, np.float64))
            return ranks

        scores = (measures.spearman(*map(compute_ranks, pair)) for pair in self.pairs)
        return [np.repeat(score[:, None], len(self.grid), axis=1) for score in scores]

    def compare_cka(self, to_kernels: Callable[[Float64Array], Float64Array]) -> list[Float64Array]:
        def compute_kernels(anchor: str, name: str) -> list[Float64Array]:
            index, indices = self.indexes[name], self.block.indices[anchor]
            if index.device_rows is not None:
                grams = index.device_rows.compute_grams(indices)
            else:
                _, pool, positions = gather_neighbors(self.block.queries[name], index.rows, indices)
                # Offsets from the first neighbor are exactly 0 for its duplicates.
                neighbors = pool[positions]
                rows = np.subtract(neighbors, neighbors[:, :1], out=np.empty(neighbors.shape))
                grams = rows @ rows.mT
            return [to_kernels(grams[:, :k, :k]) for k in self.grid]

        get_kernels = cache(lambda anchor: compute_kernels(anchor, anchor))
        kernels = ((get_kernels(pair[0]), compute_kernels(*pair)) for pair in self.pairs)
        return [np.stack(list(map(measures.cka, *both)), axis=1) for both in kernels]

    def _compute_sorted_keys(self, name: str) -> Int64Array:
        """Return each query's sorted keys for the whole pool, with its self-match last."""
        keys = self.indexes[name].all_keys(self.block.queries[name])
        rows = np.flatnonzero(self.block.self_matches >= 0)
        keys[rows, self.block.self_matches[rows]] = LAST_KEY | self.block.self_matches[rows]
        keys.sort()
        return keys


class Measure(NamedTuple):
    compare: Callable[[Comparison], list[Float64Array]]
    # Neighbor indices need a search of both views. The other inputs need only the anchor's.
    inputs: Literal["indices", "ranks", "kernels"]
    is_symmetric: bool = False
    # The views of a pair, 0 for the anchor and 1 for the other, whose neighbor order matters.
    ordered_sides: tuple[int, ...] = ()

    def count_bytes(self, k: int, n_pool: int, width: int) -> int:
        """Return the memory for one query in one view."""
        if self.inputs == "kernels":
            return 12 * k * width + 40 * k * k
        return 16 * k if self.inputs == "indices" else 12 * n_pool + 8 * width


MEASURES = frozendict(
    overlap=Measure(lambda c: c.compare_indices(measures.overlap), "indices", is_symmetric=True),
    jaccard=Measure(lambda c: c.compare_indices(measures.jaccard), "indices", is_symmetric=True),
    ndcg=Measure(lambda c: c.compare_indices(measures.ndcg), "indices", ordered_sides=(1,)),
    ndcg_full=Measure(Comparison.compare_ndcg_full, "ranks"),
    spearman=Measure(Comparison.compare_spearman, "ranks", is_symmetric=True),
    cka=Measure(lambda c: c.compare_cka(measures.linear_kernels), "kernels", ordered_sides=(0,)),
    cka_rbf=Measure(lambda c: c.compare_cka(measures.rbf_kernels), "kernels", ordered_sides=(0,)),
)
