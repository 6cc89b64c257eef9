"""Time memory-mapped pools, and pools on a local Dask cluster.

    python examples/benchmarks/scaling.py DATA_DIRECTORY [JOB ...]

Pools are mixup samples of the widest view. ``capped`` needs Linux and 1.3 GB of temporary disk.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import load_splits, make_mixup_rows, measure_min_seconds, sort_names_by_width
from joblib import cpu_count
lazy from distributed import Client

from rashomon_rep import NeighborhoodAgreement, Views
from rashomon_rep.neighbors import DaskBackend

QUERY_COUNT = 8000
BLOCK_ROWS = 50_000
MEMORY_LIMIT_BYTES = 1_500_000_000


def make_views(rows: np.ndarray, row_count: int, widths: Sequence[int] = (512, 512)) -> Views:
    """Return float16 views of overlapping column ranges, which simulate related models."""
    blocks = [
        make_mixup_rows(rows, min(BLOCK_ROWS, row_count - start), seed=start)
        for start in range(0, row_count, BLOCK_ROWS)
    ]
    starts = np.linspace(0, rows.shape[1] - widths[-1], len(widths), dtype=int)
    return Views(
        [
            np.concatenate([block[:, start : start + width] for block in blocks], dtype=np.float16)
            for start, width in zip(starts, widths, strict=True)
        ]
    )


def time_pool(title: str, pool: Views, queries: Views) -> np.ndarray:
    """Print the timings and the peak allocation, and return the scores."""
    NeighborhoodAgreement().fit(pool[:40_000]).score_samples(queries[:600])  # Load the kernels.
    tracemalloc.start()
    start = time.perf_counter()
    scorer = NeighborhoodAgreement().fit(pool)
    fit_seconds = time.perf_counter() - start
    scores = scorer.score_samples(queries)
    score_seconds = time.perf_counter() - start - fit_seconds
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    latency = measure_min_seconds({"latency": partial(scorer.score_samples, queries[:1])})[
        "latency"
    ]
    print(
        f"{title:14} {len(pool):7,} rows: fit {fit_seconds:5.2f} s, {len(queries):,} queries "
        f"{score_seconds:5.2f} s, one query {1000 * latency:4.1f} ms, "
        f"peak allocation {peak_bytes / 2**20:5.0f} MiB",
        flush=True,
    )
    return scores


def time_with_memory_limit(directory: Path, queries: Views) -> np.ndarray:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    pool = Views(
        {name: np.load(directory / f"{name}.npy", mmap_mode="r") for name in queries.names}
    )
    time_pool("memory-mapped", pool[: len(pool) // 10], queries)
    return time_pool("memory-mapped", pool, queries)


def time_memory_maps(train: np.ndarray, test: np.ndarray) -> None:
    pool = make_views(train, 600_000)
    queries = make_views(test, QUERY_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        for name, array in pool.items():
            np.save(Path(directory, f"{name}.npy"), array)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            scores = executor.submit(time_with_memory_limit, Path(directory), queries).result()
    np.testing.assert_array_equal(scores, time_pool("in memory", pool, queries))
    print(f"The scores are equal, with a memory limit of {MEMORY_LIMIT_BYTES / 1e9} GB.")


def compare_backends(
    scorers: dict[str, NeighborhoodAgreement], method: str, X: Views, repeats: int
) -> None:
    results = {}

    def call_method(name: str) -> None:
        results[name] = getattr(scorers[name], method)(X)

    seconds = measure_min_seconds({name: partial(call_method, name) for name in scorers}, repeats)
    if method != "fit":
        np.testing.assert_array_equal(results["cluster"], results["local"])
    print(
        f"  {method:14} local {seconds['local']:6.2f} s, cluster {seconds['cluster']:6.2f} s, "
        f"ratio {seconds['cluster'] / seconds['local']:.2f}",
        flush=True,
    )


def time_cluster(train: np.ndarray, test: np.ndarray, is_self_search: bool) -> None:
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for widths in ((512, 512), (384, 384, 384), (768, 256)):
        pool = make_views(train, 200_000, widths)
        print(f"{len(pool):,} rows of widths {widths}, {cpu_count()} workers")
        with Client(n_workers=cpu_count(), **options) as client:
            scorers = {
                "local": NeighborhoodAgreement(backend="numpy"),
                "cluster": NeighborhoodAgreement(backend=DaskBackend(client)),
            }
            for scorer in scorers.values():  # Load the kernels in every process.
                scorer.fit_transform(pool[:10_000])
            if is_self_search:
                compare_backends(scorers, "fit_transform", pool, 1)
            else:
                compare_backends(scorers, "fit", pool, 2)
                compare_backends(scorers, "score_samples", make_views(test, QUERY_COUNT, widths), 7)


JOBS = frozendict(
    capped=time_memory_maps,
    cluster=partial(time_cluster, is_self_search=False),
    cluster_self=partial(time_cluster, is_self_search=True),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="by default all")
    arguments = parser.parse_args()
    train, test = (split.X for split in load_splits(arguments.directory))
    widest = sort_names_by_width(train)[0]
    for job in arguments.jobs or JOBS:
        JOBS[job](train[widest], test[widest])
