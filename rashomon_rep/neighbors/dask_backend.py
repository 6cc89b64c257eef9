"""The backend that shards a pool across the workers of a Dask cluster."""

from collections.abc import Sequence
from typing import Any, Self

from rashomon_rep._utils import import_optional
from rashomon_rep.neighbors._choice import resolve_backend
from rashomon_rep.neighbors._cluster.assignment import assign_workers
from rashomon_rep.neighbors.base import Backend, ProgressCallback, SearchResult
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows
lazy from rashomon_rep.neighbors._cluster.search import can_use_symmetry, search_pool, search_shards
lazy from rashomon_rep.neighbors._cluster.shards import Shards, wait_for_workers


class DaskBackend(Backend):
    """Search on a ``dask.distributed`` cluster. It needs the ``dask`` extra.

    Each worker keeps shards of the pool and searches them with a local backend. The results
    equal those of one process, even if workers fail during a search.

    Parameters
    ----------
    client : distributed.Client, optional
        The default is the current client. A pickle holds no client: it uses the current one, and
        searches in its own process if there is none.
    backend : {"auto", "numpy", "torch", "faiss"} or Backend, default="auto"
        The workers' backend.
    device : str, default="auto"
        The workers' device.
    """

    remote = True
    _widths: Sequence[int] = ()
    _position = 0

    def __init__(
        self, client: Any = None, *, backend: str | Backend = "auto", device: str = "auto"
    ) -> None:
        self.client = client
        self.backend = backend
        self.device = device

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None}

    @property
    def exact(self) -> bool:
        return not isinstance(self.backend, Backend) or self.backend.exact

    def placed(self, device: str, pool_size: int, restored: bool) -> Backend:
        distributed = import_optional("distributed", "dask")
        device = device if self.device == "auto" else self.device
        try:
            client = distributed.get_client() if self.client is None else self.client
        except ValueError as error:
            if restored:
                return resolve_backend(self.backend, device, pool_size, restored)
            raise ValueError("DaskBackend found no client. Pass DaskBackend(Client()).") from error
        if not isinstance(client, distributed.Client):
            raise ValueError(f"client must be a distributed.Client, got {client!r}.")
        return self._copy(client=client, device=device)

    def among(self, widths: Sequence[int], position: int) -> Backend:
        return self._copy(_widths=widths, _position=position)

    def reads_lazily(self, pool: LazyRows) -> bool:
        return True

    def build(self, pool: PoolRows) -> Shards:
        workers = wait_for_workers(self.client)
        fractions = assign_workers(self._position, self._widths or [pool.shape[1]], workers)
        return Shards(self.client, fractions, pool, self.backend, self.device)

    def rows_of(self, index: Shards, pool: PoolRows) -> PoolRows:
        # Reading a Dask array again could mean recomputing it.
        return index if index.is_from_graph else pool

    def search(self, index: Shards, queries: UnitRows, k: int) -> SearchResult:
        return search_shards(index, queries, k)

    def search_pool(
        self, index: Shards, pool: PoolRows, k: int, advance: ProgressCallback
    ) -> SearchResult:
        if can_use_symmetry(index, k):
            return search_pool(index, k, advance)
        return super().search_pool(index, pool, k, advance)

    def _copy(self, **attributes: object) -> Self:
        """Unlike ``copy.copy``, which calls ``__getstate__``, this keeps the client."""
        backend = self.__sklearn_clone__()
        backend.__dict__.update(self.__dict__, **attributes)
        return backend
