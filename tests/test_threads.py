import _thread
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from joblib import Parallel, delayed
from threadpoolctl import threadpool_info, threadpool_limits

from rashomon_rep import NeighborhoodAgreement, config_context, get_config
from rashomon_rep._utils import threads as _threads
from rashomon_rep._utils.threads import check_cancelled, get_thread_count, run_in_threads
from tests.synthetic import make_views


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(_threads._SharedBlasLimit, "get_thread_count", lambda self: 2)


@pytest.fixture
def default_sigint_handler():
    """A process that was started in the background ignores SIGINT."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


def test_threadpoolctl_limits_the_threads():
    used_threads = set()
    with threadpool_limits(1):
        assert get_thread_count() == 1
        run_in_threads(lambda task: used_threads.add(threading.current_thread()), range(50))
    assert used_threads == {threading.current_thread()}


def test_threadpoolctl_limits_the_threads_when_it_finds_no_blas(monkeypatch):
    monkeypatch.setattr(_threads, "_find_blas_libraries", lambda per_thread: [])
    monkeypatch.setattr(_threads, "_count_cores", lambda: 8)
    for limit in (1, 3):
        with threadpool_limits(limit, user_api="openmp"):
            assert get_thread_count() == limit


@pytest.mark.usefixtures("two_threads", "default_sigint_handler")
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ZeroDivisionError])
def test_error_cancels_non_terminating_tasks(error_type):
    limits = threadpool_info()
    both_running = threading.Barrier(2)

    def run_task(task):
        both_running.wait()
        if threading.current_thread() is not threading.main_thread():
            if error_type is ZeroDivisionError:
                raise error_type
            _thread.interrupt_main()
        while True:
            check_cancelled()

    with pytest.raises(error_type):
        run_in_threads(run_task, range(2))
    assert threadpool_info() == limits


def run_two_concurrent_tasks():
    """Return each of two concurrent threads with the working memory that it sees."""
    both_running = threading.Barrier(2, timeout=20)

    def run_task(task):
        both_running.wait()
        return threading.current_thread(), get_config()["working_memory"]

    return dict(_threads.run_in_threads(run_task, range(2)))


@pytest.mark.usefixtures("two_threads")
def test_threads_inherit_the_settings_and_end_with_the_job():
    with config_context(working_memory=7):
        memory_by_thread = run_two_concurrent_tasks()
    assert list(memory_by_thread.values()) == [7, 7]
    assert [thread for thread in memory_by_thread if thread.is_alive()] == [
        threading.current_thread()
    ]


@pytest.mark.usefixtures("two_threads")
def test_reused_threads_run_every_job_and_end_with_the_block():
    with _threads.reuse_threads():
        threads = {thread for _ in range(5) for thread in run_two_concurrent_tasks()}
    assert len(threads) <= 3
    assert [thread for thread in threads if thread.is_alive()] == [threading.current_thread()]


def test_the_last_of_two_overlapping_calls_restores_the_blas_limit():
    first, second = _threads.limit_blas_threads(), _threads.limit_blas_threads()
    expected = threadpool_info()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        second_thread.submit(second.__exit__, None, None, None).result()
        assert threadpool_info() == expected
        # Both threads are alive, and neither has kept control of the limit.
        with threadpool_limits(1):
            assert get_thread_count() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="fork")
def test_a_forked_worker_searches_and_trains_after_its_parent_used_openmp():
    script = """
import os, signal, sys
import numpy as np, torch
from rashomon_rep import DisagreementRegressor, NeighborhoodAgreement, NeuralRegressor

torch.set_num_threads(2)
rows = np.random.default_rng(0).normal(size=(600, 256))
X = {"a": torch.tensor(rows).half(), "b": rows[:, :200]}

def compute_results():
    scorers = (NeighborhoodAgreement(5, backend=name) for name in ("numpy", "torch", "faiss"))
    regressor = DisagreementRegressor(regressor=NeuralRegressor(epochs=1), random_state=0)
    return [s.fit(X).score_samples(X) for s in scorers] + [regressor.fit(X).predict(X)]

expected = compute_results()
if not os.fork():
    signal.alarm(120)
    os._exit(0 if np.allclose(compute_results(), expected, atol=1e-5) else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.usefixtures("two_threads")
@pytest.mark.skipif(sys.platform != "linux", reason="fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_threads():
    run_two_concurrent_tasks()
    child = multiprocessing.get_context("fork").Process(
        target=run_two_concurrent_tasks, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_scorer_is_safe_in_concurrent_threads_and_processes():
    X, _ = make_views(3000, {"a": 64, "b": 80})
    scorer = NeighborhoodAgreement(10).fit(X)
    expected, limits = scorer.score_samples(X), threadpool_info()
    blocks = [X[start : start + 500] for start in range(0, 3000, 500)]
    with ThreadPoolExecutor(6) as executor:
        np.testing.assert_array_equal(
            np.hstack(list(executor.map(scorer.score_samples, blocks))), expected
        )
    assert threadpool_info() == limits
    from_workers = Parallel(2)(delayed(scorer.score_samples)(block) for block in blocks)
    np.testing.assert_array_equal(np.hstack(from_workers), expected)
