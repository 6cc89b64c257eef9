"""A pool in shards on Dask workers: their placement, and calls that survive worker failures."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future, LocalCluster
from numpy.typing import ArrayLike

from rashomon_rep._utils import check_cancelled, is_dask
from rashomon_rep.neighbors._cluster.worker import Shard, run_on_worker
from rashomon_rep.neighbors._cpu.simd import MASK_BITS
from rashomon_rep.neighbors.base import Backend
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows

_MAX_SHARD_SIZE = 2**27
_MAX_ATTEMPTS = 4
_POLL_SECONDS = 0.2


class Call(NamedTuple):
    """A method call on one shard. The result of a nested Call moves between workers directly."""

    shard: int
    method: Callable[..., Any]
    arguments: tuple[object, ...] = ()


class Shards:
    """The shards of one view. Indexing by a slice or by indices fetches those unit rows."""

    def __init__(
        self,
        client: Client,
        fractions: dict[str, float],
        pool: PoolRows,
        backend: str | Backend,
        device: str,
    ) -> None:
        self.client = client
        self.pool = pool
        self.options = backend, device
        self.shape, self.size = pool.shape, pool.size
        self.is_from_graph = isinstance(pool, LazyRows) and is_dask(pool.source)
        # The workers of another cluster may be unreachable, so data passes through its scheduler.
        self.direct = True if isinstance(client.cluster, LocalCluster) else None
        self.n_workers = len(fractions)
        self.parts, self.assigned_workers = zip(*_partition_rows(pool, fractions), strict=True)
        self.sizes = [part.stop - part.start for part in self.parts]
        self.futures: list[Future | None] = [None] * len(self.parts)
        calls = [Call(shard, Shard.prepare_index) for shard in range(len(self.parts))]
        self.can_join = all(self.run(calls))

    def __len__(self) -> int:
        return len(self.pool)

    def __getitem__(self, key: slice | ArrayLike) -> UnitRows:
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.ravel(key)
        starts = np.array([part.start for part in self.parts])
        owners = starts.searchsorted(indices, "right") - 1
        offsets = indices - starts[owners]
        calls = [Call(i, Shard.take, (offsets[owners == i],)) for i in np.unique(owners).tolist()]
        rows = np.empty((len(indices), self.shape[1]), np.float32)
        for call, fetched in zip(calls, self.run(calls), strict=True):
            rows[owners == call.shard] = fetched
        return rows if isinstance(key, slice) else rows.reshape(*np.shape(key), self.shape[1])

    def run(self, calls: list[Call]) -> list[Any]:
        """Return the results of the calls. The shards of a failed worker are sent again."""
        for _ in range(_MAX_ATTEMPTS):
            if self.client.status != "running":
                raise RuntimeError("The Dask client that holds this pool is closed. Fit again.")
            try:
                addresses = self._place_missing_shards()
                # Send all data first: a worker that is computing receives slowly.
                sent_calls = [self._send_arguments(call, addresses) for call in calls]
                tasks = [self._submit_call(call, addresses) for call in sent_calls]
                for task in tasks:
                    _wait_for_task(task, self.client)
                return self.client.gather(tasks, direct=self.direct)
            except (CancelledError, OSError) as error:
                check_cancelled()
                last_error = error
        raise RuntimeError(
            f"Dask lost shards of the pool {_MAX_ATTEMPTS} times in a row. Its workers may be "
            f"out of memory: together they need {5 * self.size / 2**30:,.1f} GiB for this view."
        ) from last_error

    def _submit_call(self, call: Call, addresses: list[list[str]]) -> Future:
        arguments = call.method, self.futures[call.shard], *call.arguments
        return self._submit_task(addresses[call.shard], *arguments)

    def _submit_task(self, workers: list[str], *arguments: object) -> Future:
        options = {"workers": workers, "allow_other_workers": True} if workers else {}
        return self.client.submit(run_on_worker, *arguments, pure=False, **options)

    def _send_arguments(self, call: Call, addresses: list[list[str]]) -> Call:
        arguments = list(call.arguments)
        for i, value in enumerate(arguments):
            if isinstance(value, Call):
                arguments[i] = self._submit_call(value, addresses)
            elif getattr(value, "nbytes", 0) > 2**18:
                # It would otherwise be part of the graph, which the scheduler keeps.
                arguments[i] = self._scatter_value(value, addresses[call.shard])
        return call._replace(arguments=tuple(arguments))

    def _scatter_value(self, value: object, workers: list[str]) -> Future:
        # A paused worker accepts no data, but another can fetch a shard from it.
        running = wait_for_workers(self.client)
        targets = [worker for worker in workers if worker in running] or running
        return self.client.scatter([value], targets, direct=self.direct, hash=False)[0]

    def _place_missing_shards(self) -> list[list[str]]:
        """Place every shard that no worker holds, and return each shard's worker addresses."""
        finished = [f for f in self.futures if f is not None and f.status == "finished"]
        holders = self.client.who_has(finished) if finished else {}
        addresses = [list(holders.get(getattr(future, "key", None), ())) for future in self.futures]
        for shard, future in enumerate(self.futures):
            # Dask recomputes a shard that came from a graph.
            is_recomputed = self.is_from_graph and future is not None and not future.cancelled()
            if not (addresses[shard] or is_recomputed):
                busy = [worker for workers in addresses for worker in workers]
                worker = self.assigned_workers[shard]
                if worker not in (running := wait_for_workers(self.client)):
                    worker = min(running, key=busy.count)
                addresses[shard] = [worker]
                self.futures[shard] = self._place_shard(self.parts[shard], worker)
        return addresses

    def _place_shard(self, rows: slice, worker: str) -> Future:
        if not (self.is_from_graph and isinstance(self.pool, LazyRows)):
            return self._scatter_value(Shard.restore(self.pool[rows], *self.options), [worker])
        name = self.pool.name
        array = self.client.compute(self.pool.view[rows][name])
        return self._submit_task([worker], Shard.from_array, array, name, rows.start, *self.options)


def _partition_rows(pool: PoolRows, fractions: dict[str, float]) -> Iterator[tuple[slice, str]]:
    """Partition the rows by the workers' ``fractions``, into shards of _MAX_SHARD_SIZE at most."""
    n_rounds = math.ceil(max(fractions.values()) * pool.size / _MAX_SHARD_SIZE)
    start = 0
    n_assigned = 0.0
    for worker, fraction in n_rounds * list(fractions.items()):
        n_assigned += fraction * len(pool) / n_rounds
        stop = min(len(pool), MASK_BITS * math.ceil(round(n_assigned) / MASK_BITS))
        if stop > start:
            yield slice(start, stop), worker
        start = stop


def wait_for_workers(client: Client, include_paused: bool = False) -> list[str]:
    """Return the sorted addresses of the running workers, waiting up to the client's timeout.

    Unlike ``Client.wait_for_workers``, this raises when another view's thread is interrupted.
    """
    deadline = time.monotonic() + client._timeout
    while True:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        running = [address for address, info in workers.items() if info["status"] == "running"]
        if usable := workers if include_paused else running:
            return sorted(usable)
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"The Dask cluster had no running worker for {client._timeout:g} s "
                f"({len(workers)} paused for lack of memory, or closing). Start workers and call "
                "client.wait_for_workers(1), or raise Client(timeout=...)."
            )
        check_cancelled()
        time.sleep(_POLL_SECONDS)


def _wait_for_task(task: Future, client: Client) -> None:
    """Unlike ``gather``, this raises when another view's thread fails, or no worker is left."""
    done = threading.Event()
    task.add_done_callback(lambda _: done.set())
    while not (done.wait(_POLL_SECONDS) or task.done()):
        check_cancelled()
        if not client.nthreads():
            wait_for_workers(client, include_paused=True)
