"""An index with added rows, which leaves the original index unchanged and shares it."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, vstack
lazy from torch import Tensor

from rashomon_rep._utils import (
    ArrayInput,
    Float64Array,
    IndexArray,
    Int64Array,
    is_tensor,
    to_numpy,
)
from rashomon_rep.neighbors.base import SearchResult
from rashomon_rep.neighbors.index import CosineIndex, Cuts
from rashomon_rep.neighbors.rows import UnitRows, as_read_only
from rashomon_rep.neighbors.sparse import restore_index


class ExtendedIndex(CosineIndex):
    """The rows of ``base``, then ``added_rows``, which are searched exactly on the CPU."""

    device_rows = None
    base: CosineIndex
    added: CosineIndex

    def __init__(self, base: CosineIndex, added_rows: UnitRows) -> None:
        if isinstance(base, ExtendedIndex):
            added_rows = stack_rows([base.added.rows, added_rows])
            base = base.base
        self.base = base
        self.added = restore_index(added_rows, "numpy", "cpu")
        self._rows = _ChainedRows(base, self.added)
        self._built_index = None

    @property
    def tolerance(self) -> float:
        return self.base.tolerance

    @property
    def is_remote(self) -> bool:
        return self.base.is_remote

    def normalize_queries(
        self, array: ArrayInput, name: str, first_row: int = 0
    ) -> UnitRows | Tensor:
        return self.base.normalize_queries(array, name, first_row)

    def mean_distance(self) -> float:
        return self.base.mean_distance()

    def check_unchanged(self) -> None:
        self.base.check_unchanged()

    def search(self, queries: UnitRows | Tensor, k: int, cuts: Cuts = None) -> SearchResult:
        base_count = len(self.base)
        base_result = self.base.search(queries, min(k, base_count))
        added_distances, added_indices = self.added.search(
            to_host(queries), min(k, len(self.added))
        )
        distances = np.hstack([base_result[0], added_distances]).astype(np.float64)
        indices = np.hstack([base_result[1], added_indices + base_count])
        # Each result is in exact order, but their float32 distances are not exactly comparable.
        is_candidate = distances <= np.sort(distances)[:, k - 1, None] + 2 * self.tolerance
        is_mixed = (is_candidate & (indices >= base_count)).any(axis=1)
        rows, ranks = np.nonzero(is_candidate & is_mixed[:, None])
        distances[~is_candidate] = np.inf
        distances[rows, ranks] = self.distances(
            queries, rows, indices[rows, ranks].astype(np.int64)
        )
        order = np.lexsort((indices, distances))[:, :k]
        order[~is_mixed] = np.arange(k)
        return (
            np.take_along_axis(distances, order, axis=1).astype(np.float32),
            np.take_along_axis(indices, order, axis=1),
        )

    def distances(
        self, queries: UnitRows | Tensor, rows: Int64Array, ids: Int64Array
    ) -> Float64Array:
        result = np.empty(len(rows))
        is_added = ids >= len(self.base)
        if not is_added.all():
            result[~is_added] = self.base.distances(queries, rows[~is_added], ids[~is_added])
        if is_added.any():
            added_ids = ids[is_added] - len(self.base)
            result[is_added] = self.added.distances(to_host(queries), rows[is_added], added_ids)
        return result


class _ChainedRows:
    """The rows of two indexes, indexed like one array. Sparse rows take only 1-D indices."""

    def __init__(self, first: CosineIndex, second: CosineIndex) -> None:
        self.first, self.second = first, second
        self.shape: tuple[int, ...] = len(first) + len(second), first.width
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | ArrayLike) -> UnitRows:
        ids = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        indices: IndexArray = ids.ravel()
        is_second = indices >= len(self.first)
        if not is_second.any():
            return self.first.rows[ids]
        blocks = [self.second.rows[indices[is_second] - len(self.first)]]
        if not is_second.all():
            blocks.insert(0, self.first.rows[indices[~is_second]])
        rows = stack_rows(blocks)[is_second.argsort(kind="stable").argsort()]
        return rows if issparse(rows) else rows.reshape(*ids.shape, -1)


def stack_rows(blocks: Sequence[UnitRows | csr_array]) -> UnitRows:
    """Concatenate blocks of rows that are all dense or all sparse."""
    return vstack(blocks, format="csr") if issparse(blocks[0]) else np.concatenate(blocks)


def to_host(queries: UnitRows | Tensor) -> UnitRows:
    """Return a tensor as a read-only array, and any other rows unchanged."""
    return as_read_only(to_numpy(queries)) if is_tensor(queries) else cast(UnitRows, queries)
