"""Multithreaded jobs, within the caller's thread limits."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context

from joblib import cpu_count
from threadpoolctl import LibController, ThreadpoolController

_OMP_PAUSE_SOFT = 1

# Inside a task, the event that cancels its job.
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
_thread_count_override = ContextVar("thread_count_override", default=0)
_executor: ContextVar[ThreadPoolExecutor | None] = ContextVar("executor", default=None)
_count_cores = functools.cache(cpu_count)


@functools.cache
def _find_blas_libraries(per_thread: bool) -> list[LibController]:
    """Return the BLAS libraries whose limit applies to one thread, or those with a shared one."""
    return [
        blas
        for blas in ThreadpoolController().select(user_api="blas").lib_controllers
        if per_thread
        == (blas.internal_api == "mkl" or getattr(blas, "threading_layer", None) == "openmp")
    ]


@functools.cache
def _find_openmp_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="openmp").lib_controllers


def _get_limits(per_thread: bool) -> dict[LibController, int]:
    return {blas: blas.get_num_threads() for blas in _find_blas_libraries(per_thread)}


def _set_limits(limits: dict[LibController, int]) -> None:
    for blas, limit in limits.items():
        # OpenBLAS's public setter gives the first calling thread sole control, and ignores the
        # others. It would ignore our restore, and the caller's own limits in other threads.
        getattr(blas, "_real_set_num_threads", blas.set_num_threads)(limit)


class _SharedBlasLimit:
    """Sets process-wide BLAS limits to 1. The first call sets them, and the last restores them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.call_count = 0
        self.original_limits: dict[LibController, int] = {}

    def get_thread_count(self) -> int:
        with self.lock:
            shared = self.original_limits if self.call_count else _get_limits(per_thread=False)
        limits = [*shared.values(), *_get_limits(per_thread=True).values()]
        # threadpoolctl does not see Apple's Accelerate, but also limits scikit-learn's OpenMP.
        limits = limits or [library.get_num_threads() for library in _find_openmp_libraries()]
        return min([_count_cores(), *limits])

    def __enter__(self) -> None:
        with self.lock:
            if not self.call_count:
                self.original_limits = _get_limits(per_thread=False)
                _set_limits(dict.fromkeys(self.original_limits, 1))
            self.call_count += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.call_count -= 1
            if not self.call_count:
                _set_limits(self.original_limits)

    def reset_after_fork(self) -> None:
        if self.call_count:
            _set_limits(self.original_limits)
        self.lock = threading.Lock()
        self.call_count = 0


def _release_openmp_threads() -> None:
    """End this thread's idle GNU OpenMP threads. The next parallel region starts new ones.

    A forked child would wait forever for the parent's, in its first torch or faiss operation.
    """
    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


_shared_limit = _SharedBlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_release_openmp_threads, after_in_child=_shared_limit.reset_after_fork
    )


def reset_after_fork[Lock](lock: Lock) -> Lock:
    """Return ``lock``, which is released in a forked child, where its owner does not exist."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads busy-wait, and would compete with ours."""
    original_limits = _get_limits(per_thread=True)
    with override_thread_count(get_thread_count()), _shared_limit:
        try:
            _set_limits(dict.fromkeys(original_limits, 1))
            yield
        finally:
            _set_limits(original_limits)


def get_thread_count() -> int:
    """Return a job's thread count: the BLAS limit, which threadpoolctl and joblib set."""
    if _cancel_event.get():  # Nested jobs run serially.
        return 1
    return _thread_count_override.get() or _shared_limit.get_thread_count()


@contextmanager
def override_thread_count(n_threads: int) -> Iterator[None]:
    """Run this thread's jobs with ``n_threads`` threads, regardless of the BLAS limit."""
    token = _thread_count_override.set(n_threads)
    try:
        yield
    finally:
        _thread_count_override.reset(token)


@contextmanager
def reuse_threads() -> Iterator[ThreadPoolExecutor]:
    """Run all jobs in the block on one executor, whose threads end with the block."""
    if executor := _executor.get():
        yield executor
        return
    # No thread outlives the block, so a forked child inherits no stale executor.
    with _shared_limit, ThreadPoolExecutor(get_thread_count(), "rashomon_rep") as executor:
        token = _executor.set(executor)
        try:
            yield executor
        finally:
            _executor.reset(token)


def run_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task]
) -> list[Result]:
    """Return ``function`` of each task, in order. Each call has one BLAS thread.

    An error or Ctrl-C cancels the job once the running tasks end, so a long task should call
    :func:`check_cancelled` periodically.
    """
    n_threads = min(get_thread_count(), len(tasks)) if len(tasks) > 1 else 1
    if n_threads == 1:
        return [function(task) for task in tasks]
    results: dict[int, Result] = {}
    indices = itertools.count()
    cancelled = threading.Event()
    errors: list[BaseException] = []

    def run_tasks() -> None:
        _cancel_event.set(cancelled)
        try:
            with limit_blas_threads():
                while not cancelled.is_set() and (index := next(indices)) < len(tasks):
                    results[index] = function(tasks[index])
        except BaseException as error:
            if not (cancelled.is_set() and isinstance(error, CancelledError)):
                errors.append(error)
            cancelled.set()

    futures = []
    with reuse_threads() as executor:
        try:
            # No thread can start at interpreter shutdown. The caller then runs every task.
            with suppress(RuntimeError):
                for _ in range(n_threads - 1):
                    futures.append(executor.submit(copy_context().run, run_tasks))
            copy_context().run(run_tasks)
            wait(futures)
        finally:
            cancelled.set()
            wait(futures)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]


def check_cancelled() -> None:
    """Raise ``CancelledError`` if another task of this job has failed or been interrupted."""
    if (cancelled := _cancel_event.get()) and cancelled.is_set():
        raise CancelledError


def make_row_slices(n_rows: int, size: int) -> list[slice]:
    """Return consecutive slices of at most ``max(1, size)`` rows."""
    size = max(1, size)
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def make_balanced_slices(n_rows: int, size: int, multiple: int = 1) -> list[slice]:
    """Return slices of up to about ``size`` rows: one, or a multiple of the thread count."""
    n_blocks = -(-n_rows // max(1, size))
    if n_blocks > 1:
        n_blocks += -n_blocks % get_thread_count()
    size = -(-n_rows // max(1, n_blocks))
    return make_row_slices(n_rows, size + -size % multiple)
