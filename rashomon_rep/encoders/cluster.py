"""Runs a job's tasks on the workers of a Dask cluster.

The client process reads the samples, owns the cache and sends the loaded models to the workers.
So the workers need neither its files nor the hub, and always use the same weights.
"""

import dataclasses
import threading
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial

from rashomon_rep._utils import import_optional, resolve_device
from rashomon_rep.encoders.inputs import UnreadableInputError
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.precision import ReducedFormats, get_backend_formats
from rashomon_rep.encoders.tasks import (
    GPU_BATCH_LENGTHS,
    Item,
    Task,
    TaskResult,
    TaskRunner,
    split_into_batches,
)
from rashomon_rep.encoders.types import DaskClient, JobSettings

distributed = import_optional("distributed", "dask")
cloudpickle = import_optional("cloudpickle", "dask")

# Samples pass through the scheduler, and Dask warns about task graphs over 10 MB.
_MAX_MESSAGE_BYTES = 8_000_000
_MESSAGES_PER_THREAD = 3
_THREAD_COUNT_TTL_SECONDS = 5.0

# The part of a task that is sent to one worker.
type Message = list[Item | UnreadableInputError]


class ClusterWorkers:
    def __init__(self, client: DaskClient, models: dict[str, Model], settings: JobSettings) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(
                f"client must be a dask.distributed.Client, got {type(client).__name__}. Pass "
                "Client(cluster) or Client(address)."
            )
        self._client = client
        self._models = models
        self._settings = settings
        self._plugin_name: str | None = None
        self._update_thread_count()
        self.task_length = GPU_BATCH_LENGTHS[next(iter(models.values())).modality]

    def run_tasks(self, tasks: Sequence[Task]) -> Generator[TaskResult]:
        pending: deque[list[object]] = deque()  # The futures of each task.
        try:
            for task in tasks:
                pending.append(list(map(self._submit_message, _split_into_messages(task))))
                while sum(max(1, len(futures)) for futures in pending) > self._get_max_pending():
                    yield _merge_results(self._client.gather(pending.popleft()))
            while pending:
                yield _merge_results(self._client.gather(pending.popleft()))
        finally:
            if unfinished := [future for futures in pending for future in futures]:
                self._client.cancel(unfinished)

    def fetch_backend_formats(self) -> ReducedFormats:
        """Return the reduced-precision formats that any worker's device uses."""
        device = self._settings.device
        # A submitted task waits for the first worker of a cluster that is still starting.
        first = self._client.submit(_get_worker_formats, device, pure=False).result()
        return first.union(*self._client.run(_get_worker_formats, device).values())

    def close(self) -> None:
        if self._plugin_name is not None and self._client.status == "running":
            # A worker that has just died or joined cannot remove it, which must not fail the job.
            with suppress(KeyError, OSError):
                self._client.unregister_worker_plugin(self._plugin_name)

    def _get_max_pending(self) -> int:
        """Return a message count that saturates the threads, even if the cluster has grown."""
        if time.monotonic() - self._thread_count_time > _THREAD_COUNT_TTL_SECONDS:
            self._update_thread_count()
        return _MESSAGES_PER_THREAD * self.thread_count

    def _update_thread_count(self) -> None:
        self.thread_count = max(1, sum(self._client.nthreads().values()))
        self._thread_count_time = time.monotonic()

    def _submit_message(self, message: Message) -> object:
        # Registration is deferred, so that a fully cached job sends no model.
        if self._plugin_name is None:
            plugin = _ModelPlugin(self._models, self._settings)
            self._plugin_name = f"rashomon-rep-{uuid.uuid4().hex}"
            self._client.register_plugin(plugin, name=self._plugin_name)
        # The partial stops Dask from searching the arguments for futures and rebuilding tuples.
        return self._client.submit(partial(_embed_message, self._plugin_name, message), pure=False)


class _ModelPlugin(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Holds a job's models. Dask also sends a plugin to workers that join or restart later."""

    def __init__(self, models: dict[str, Model], settings: JobSettings) -> None:
        self._pickled_models = cloudpickle.dumps(models)
        self._precision = settings.precision
        self._device = settings.device
        self._batch_size = settings.batch_size
        self._runner: TaskRunner | None = None

    def setup(self, worker: object) -> None:
        self._lock = threading.Lock()

    def embed_message(self, message: Message) -> TaskResult:
        with self._lock:
            runner = self._runner = self._runner or self._load_runner()
        items = [item for item in message if isinstance(item, Item)]
        results = []
        for batch in split_into_batches(items, runner.batch_length, self._batch_size):
            started = runner.start_task(batch)
            with self._lock:
                results.append(runner.finish_task(started))
        error = None if isinstance(message[-1], Item) else message[-1]
        return _merge_results([*results, TaskResult(error=error)])

    def _load_runner(self) -> TaskRunner:
        device = resolve_device(self._device)
        models = {
            view: dataclasses.replace(model, module=model.module.to(device))
            for view, model in cloudpickle.loads(self._pickled_models).items()
        }
        self._pickled_models = b""
        return TaskRunner(models, self._precision)


def _get_worker_formats(device: str) -> ReducedFormats:
    return get_backend_formats(resolve_device(device))


def _embed_message(plugin_name: str, message: Message) -> TaskResult:
    return distributed.get_worker().plugins[plugin_name].embed_message(message)


def _split_into_messages(task: Task) -> Iterator[Message]:
    """Yield messages of at most ``_MAX_MESSAGE_BYTES``, or of one larger sample."""
    message: Message = []
    message_size = 0
    for item in task:
        size = item.size if isinstance(item, Item) else 0
        if message and message_size + size > _MAX_MESSAGE_BYTES:
            yield message
            message = []
            message_size = 0
        message.append(item)
        message_size += size
    if message:
        yield message


def _merge_results(results: list[TaskResult]) -> TaskResult:
    errors = (result.error for result in results if result.error)
    outputs = [output for result in results for output in result.outputs]
    return TaskResult(outputs, error=next(errors, None))
