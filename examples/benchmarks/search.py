"""Time NeighborhoodAgreement against faiss and torch, which only search.

    python examples/benchmarks/search.py DATA_DIRECTORY [JOB ...] [--device cuda]

The output is the table of docs/performance.md. Each row first checks some neighbors against a
float64 search.
"""

import argparse
import importlib
import os
import tracemalloc
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from common import Call, load_splits, make_mixup_rows, measure_min_seconds, sort_names_by_width
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_info

from rashomon_rep import NeighborhoodAgreement, Views, config_context

DEFAULT_K = 50
# The baselines' time is linear in the query count, so they search at most this many queries.
MAX_CPU_BASELINE_QUERIES = 4096
MAX_GPU_BASELINE_QUERIES = 65_536


class Case(NamedTuple):
    width_label: str
    pool: Views
    queries: Views | None  # For score_samples. With None, the job is fit_transform(pool).
    k: int = DEFAULT_K

    @property
    def title(self) -> str:
        if self.queries is None:
            return f"`fit_transform`, {len(self.pool):,}"
        noun = "query" if len(self.queries) == 1 else "queries"
        suffix = "" if self.k == DEFAULT_K else f", k = {self.k:,}"
        return f"{len(self.queries):,} {noun} in {len(self.pool):,}{suffix}"


def make_identical_views(rows: np.ndarray) -> Views:
    """Return ``rows`` as two views, so that a timing depends on one width."""
    return Views(a=rows, b=rows)


def make_mixup_views(X: Views, name: str, row_count: int) -> Views:
    return make_identical_views(make_mixup_rows(X[name], row_count))


def make_real_cases(train: Views, test: Views) -> Iterator[Case]:
    yield Case("real", train, test)
    yield Case("real", train, None)


def make_large_cases(train: Views, test: Views) -> Iterator[Case]:
    for name in sort_names_by_width(train)[:2]:
        pool = make_mixup_views(train, name, 100_000)
        queries = make_mixup_views(test, name, 8000)
        for query_count in (len(queries), 1):
            yield Case(str(train.shape_of(name)[1]), pool, queries[:query_count])


def make_symmetric_cases(train: Views, test: Views) -> Iterator[Case]:
    for name in sort_names_by_width(train)[:2]:
        yield Case(str(train.shape_of(name)[1]), make_mixup_views(train, name, 50_000), None)


def make_other_k_cases(train: Views, test: Views) -> Iterator[Case]:
    name = sort_names_by_width(train)[0]
    pool = make_mixup_views(train, name, 100_000)
    for k in (10, 1000):
        yield Case(str(train.shape_of(name)[1]), pool, make_mixup_views(test, name, 2000), k)


def make_isotropic_cases(train: Views, test: Views) -> Iterator[Case]:
    """Isotropic noise has no principal axes, so it is the integer filters' worst case."""
    rng = np.random.default_rng(0)
    for width in (128, 384, 768, 2048):
        X = make_identical_views(rng.standard_normal((102_000, width), np.float32))
        yield Case(f"{width}, noise", X[:100_000], X[100_000:])


def make_imagenet_cases(train: Views, test: Views) -> Iterator[Case]:
    """The sizes of paper 1's largest job, which needs a GPU."""
    source = make_mixup_rows(train[sort_names_by_width(train)[0]], 1_281_167)
    rng = np.random.default_rng(0)
    projections = [
        rng.standard_normal((source.shape[1], width), np.float32) for width in (512, 768, 768)
    ]
    yield Case("512, 768, 768", Views([source @ projection for projection in projections]), None)


def import_faiss() -> ModuleType:
    """Import faiss with NumPy's OpenBLAS core type: its own OpenBLAS misdetects new processors."""
    for library in threadpool_info():
        if library.get("architecture") in ("Haswell", "SkylakeX", "Cooperlake", "SapphireRapids"):
            core_type = "Haswell" if library["architecture"] == "Haswell" else "SkylakeX"
            os.environ.setdefault("OPENBLAS_CORETYPE", core_type)
    return importlib.import_module("faiss")


def build_baselines(pool: np.ndarray, queries: np.ndarray, k: int, device: str) -> dict[str, Call]:
    """Return each baseline's search of one view, with normalization and indexing done."""
    pool, queries = (normalize(np.asarray(rows, np.float32)) for rows in (pool, queries))
    pool_tensor = torch.from_numpy(pool).to(device)
    batch_size = (2**25 if device == "cpu" else 2**30) // len(pool)
    batches = torch.from_numpy(queries).to(device).split(max(256, batch_size))

    def search_with_torch() -> list[torch.Tensor]:
        return [(batch @ pool_tensor.T).topk(k).indices.cpu() for batch in batches]

    if device != "cpu":
        return {"torch": search_with_torch}
    index = import_faiss().IndexFlatIP(pool.shape[1])
    index.add(pool)
    return {"faiss": partial(index.search, queries, k), "torch": search_with_torch}


def check_neighbors(scorer: NeighborhoodAgreement, pool: Views, queries: Views) -> None:
    name = pool.names[0]
    unit_queries = normalize(queries[name].astype(float))
    blocks = np.array_split(pool[name], 1 + len(pool) // 10_000)
    similarities = np.hstack([unit_queries @ normalize(block.astype(float)).T for block in blocks])
    self_matches = scorer.find_in_pool(queries)
    similarities[self_matches >= 0, self_matches[self_matches >= 0]] = -2
    actual = np.take_along_axis(similarities, scorer.kneighbors(queries)[1][name], 1)
    np.testing.assert_allclose(actual, -np.sort(-similarities)[:, : actual.shape[1]], atol=1e-6)


def time_case(case: Case, device: str, repeats: int) -> None:
    """Print the case's table row."""
    pool = case.pool
    queries = pool if case.queries is None else case.queries
    scorer = NeighborhoodAgreement(case.k, device=device).fit(pool)
    check_neighbors(scorer, pool, queries[:16])
    method = scorer.fit_transform if case.queries is None else scorer.score_samples

    sample = queries[: MAX_CPU_BASELINE_QUERIES if device == "cpu" else MAX_GPU_BASELINE_QUERIES]
    distinct_names = ("a",) if pool.names == ("a", "b") else pool.names
    scale = len(queries) / len(sample) * len(pool.names) / len(distinct_names)
    searches = [
        build_baselines(pool[name], sample[name], case.k, device) for name in distinct_names
    ]

    def search_all_views(baseline: str) -> None:
        for view_searches in searches:
            view_searches[baseline]()

    calls = {"ours": partial(method, queries)}
    calls |= {baseline: partial(search_all_views, baseline) for baseline in searches[0]}
    our_seconds, *sample_seconds = measure_min_seconds(calls, repeats, pause_seconds=0.1).values()
    baseline_seconds = [scale * seconds for seconds in sample_seconds]
    timings = " | ".join(f"{seconds:.3g}" for seconds in (our_seconds, *baseline_seconds))
    speedup = min(baseline_seconds) / our_seconds
    print(f"| {case.title} | {case.width_label} | {timings} | **{speedup:.1f}** |", flush=True)


def report_memory(train: Views, test: Views, device: str) -> None:
    name = sort_names_by_width(train)[:2][-1]
    pool = make_mixup_views(train, name, 100_000)
    queries = make_mixup_views(test, name, 20_000)
    NeighborhoodAgreement().fit_transform(pool[:5000])  # Load the kernels before tracing.
    tracemalloc.start()
    scorer = NeighborhoodAgreement(device=device).fit(pool)
    index_bytes = tracemalloc.get_traced_memory()[0]
    print(f"\nIndex: {index_bytes / (2 * pool['a'].size):.2f} bytes per pool entry")
    for working_memory in (512, 128):
        for title, X in (("20,000 queries", queries), ("self-search", None)):
            tracemalloc.reset_peak()
            with config_context(working_memory=working_memory):
                result_bytes = scorer.transform_grid(X).nbytes
            peak_bytes = tracemalloc.get_traced_memory()[1] - index_bytes - result_bytes
            print(f"{title} in 100,000, {working_memory=}: peak {peak_bytes / 2**20:.0f} MiB")
    tracemalloc.stop()


CASE_FACTORIES = frozendict(
    real=make_real_cases,
    large=make_large_cases,
    symmetric=make_symmetric_cases,
    other_k=make_other_k_cases,
    widths=make_isotropic_cases,
    imagenet=make_imagenet_cases,
)
DEFAULT_JOBS = ("real", "large", "symmetric")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument(
        "jobs", nargs="*", choices=[*CASE_FACTORIES, "memory"], help=f"by default {DEFAULT_JOBS}"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    jobs = arguments.jobs or DEFAULT_JOBS
    train, test = (X.select(X.embedding_names) for X, _ in load_splits(arguments.directory))

    print(f"Seconds, best of {arguments.repeats} runs, {torch.get_num_threads()} threads\n")
    baselines = ["faiss", "torch"] if arguments.device == "cpu" else ["torch"]
    columns = ["Width", "Ours", *baselines, "Speedup"]
    print(f"| Job | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for job in jobs:
        if job in CASE_FACTORIES:
            for case in CASE_FACTORIES[job](train, test):
                time_case(case, arguments.device, arguments.repeats)
    if "memory" in jobs:
        report_memory(train, test, arguments.device)


if __name__ == "__main__":
    main()
