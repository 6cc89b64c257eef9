"""The code that runs on a Dask worker."""

from collections.abc import Callable
from typing import Any

import numpy as np
from distributed import get_worker

from rashomon_rep._utils import ArrayInput, Float32Array, normalize_rows, override_thread_count
from rashomon_rep.neighbors.base import Backend, SearchResult, ignore_progress
from rashomon_rep.neighbors.index import CosineIndex
from rashomon_rep.neighbors.rows import UnitRows, as_read_only


def run_on_worker[Result](function: Callable[..., Result], *arguments: object) -> Result:
    # Dask limits BLAS to one thread, and expects its threads to be used by separate tasks.
    with override_thread_count(get_worker().state.nthreads):
        return function(*arguments)


class Shard(CosineIndex):
    """Consecutive rows of a pool. If Dask moves or spills them, their index is rebuilt."""

    @classmethod
    def from_array(
        cls, array: ArrayInput, name: str, first_row: int, backend: str | Backend, device: str
    ) -> Shard:
        return cls.restore(normalize_rows(array, name, first_row, compiled=True), backend, device)

    def __getstate__(self) -> dict[str, Any]:
        # Dask receives a message's first array after its header, unaligned. The rows come second,
        # so that they need no copy.
        return {"_first_array": np.zeros(1)} | super().__getstate__()

    def __sizeof__(self) -> int:
        return 5 * self._rows.size

    def prepare_index(self) -> bool:
        """Build the index, and return whether :meth:`join_rows` is available."""
        self._built_index = self._built_index or self._build_index()
        return self.uses_our_threads

    def find_candidates(self, queries: UnitRows, k: int) -> SearchResult:
        backend, structure, _ = self._get_built_index()
        similarities, indices = backend.search(structure, as_read_only(queries), min(k, len(self)))
        return np.asarray(similarities), np.asarray(indices)

    def find_pool_candidates(self, k: int) -> SearchResult:
        backend, structure, rows = self._get_built_index()
        return backend.search_pool(structure, rows, k, ignore_progress)

    def join_rows(
        self, rows: slice, remote: UnitRows, k: int, *bounds: Float32Array
    ) -> list[SearchResult]:
        """Search ``rows`` of this shard and another shard's ``remote`` rows against each other."""
        built: Any = self._get_built_index()
        return built.backend.search_across(built.structure, rows, remote, bounds, k)
