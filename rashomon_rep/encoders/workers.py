"""Worker threads that divide torch's intra-op threads between them."""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from rashomon_rep._utils import reset_after_fork
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.tasks import Task, TaskResult, TaskRunner

# More workers would contend for the GIL, and each holds a decoded image in memory.
_MAX_WORKERS = 16

_thread_count_lock = reset_after_fork(threading.Lock())


class ThreadWorkers:
    def __init__(self, models: Mapping[str, Model], precision: str) -> None:
        self._runner = TaskRunner(models, precision)
        self.task_length = self._runner.batch_length
        with _thread_count_lock:
            self.thread_count = min(torch.get_num_threads(), _MAX_WORKERS)

    def run_tasks(self, tasks: Sequence[Task]) -> Generator[TaskResult]:
        """Finish each task in order in the calling thread, while the workers start later ones."""
        if len(tasks) < 2:
            yield from map(self._runner.finish_task, map(self._runner.start_task, tasks))
            return
        worker_count = min(self.thread_count, len(tasks))
        executor = _start_workers(worker_count)
        try:
            submitted = (executor.submit(self._runner.start_task, task) for task in tasks)
            pending = deque(itertools.islice(submitted, worker_count + 2))
            while pending:
                started = pending.popleft().result()
                pending.extend(itertools.islice(submitted, 1))
                yield self._runner.finish_task(started)
        finally:
            executor.shutdown(cancel_futures=True)


def _start_workers(worker_count: int) -> ThreadPoolExecutor:
    """Start every worker and set its torch thread count, then restore the process default.

    ``torch.set_num_threads`` is thread-local, but also sets the default for later threads.
    """
    executor = ThreadPoolExecutor(worker_count, thread_name_prefix="encoder")
    start_barrier = threading.Barrier(worker_count)

    def set_thread_count(_: int) -> None:
        # The first call in a thread applies the default, which would later override this count.
        torch.get_num_threads()
        torch.set_num_threads(max(1, total_count // worker_count))
        start_barrier.wait()

    with _thread_count_lock:
        total_count = torch.get_num_threads()
        try:
            list(executor.map(set_thread_count, range(worker_count)))
        except BaseException:
            start_barrier.abort()
            raise
        finally:
            torch.set_num_threads(total_count)
    return executor
