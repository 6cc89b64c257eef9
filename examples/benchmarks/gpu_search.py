"""Time the public scorers on a CUDA GPU, beside torch's matmul with topk, which only searches.

    python examples/benchmarks/gpu_search.py DATA_DIRECTORY [JOB ...]

The pools are seeded mixtures of the directory's widest view, projected to each view's width. Every
search job first checks some of its neighbors against a float64 search.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from common import load_splits, measure_min_seconds, sort_names_by_width
from threadpoolctl import threadpool_limits
from torch.nn.functional import normalize

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views
from rashomon_rep.neighbors import TorchBackend

IMAGENET_ROWS = 1_281_167
K = 50
FUSED = TorchBackend("cuda", product="fused")


def make_views(rows: np.ndarray, row_count: int, widths: Sequence[int]) -> Views:
    """Return CUDA tensors: mixtures of three real rows, through one random projection each."""
    source = torch.tensor(rows, device="cuda").float()
    rng = np.random.default_rng(0)
    weights = torch.tensor(rng.dirichlet([1.5, 1, 0.5], row_count).T, device="cuda").float()
    indices = torch.tensor(rng.integers(len(rows), size=(3, row_count)), device="cuda")
    mixtures = sum(
        weight[:, None] * source[one] for weight, one in zip(weights, indices, strict=True)
    )
    generator = torch.Generator("cuda").manual_seed(0)
    shapes = [(source.shape[1], width) for width in widths]
    return Views([mixtures @ torch.randn(s, generator=generator, device="cuda") for s in shapes])


def to_host(X: Views) -> Views:
    return Views({name: tensor.cpu().numpy() for name, tensor in X.items()})


def check_neighbors(scorer: NeighborhoodAgreement, pool: Views, queries: Views) -> None:
    self_matches, indices = scorer.find_in_pool(queries), scorer.kneighbors(queries)[1]
    for name in pool.names:
        cosines = normalize(queries[name].double()) @ normalize(pool[name].double()).T
        cosines[np.flatnonzero(self_matches >= 0), self_matches[self_matches >= 0]] = -2
        actual = cosines.gather(1, torch.tensor(indices[name], device="cuda"))
        torch.testing.assert_close(actual, cosines.topk(actual.shape[1]).values, rtol=0, atol=1e-7)


def search_with_torch(pool: Sequence[torch.Tensor], queries: Views, k: int) -> None:
    for rows, (_, view) in zip(pool, queries.items(), strict=True):
        for batch in normalize(view).to(rows.dtype).split(2**31 // len(rows)):
            (batch @ rows.T).topk(k)
    torch.cuda.synchronize()


def compare_queries(pool: Views, queries: Views, k: int, repeats: int) -> None:
    scorer = NeighborhoodAgreement(k, backend=FUSED).fit(pool)
    check_neighbors(scorer, pool, queries[:256])
    unfused = NeighborhoodAgreement(k, backend=TorchBackend("cuda", product="float16")).fit(pool)
    jobs = {
        "ours": partial(scorer.score_samples, queries),
        "ours from arrays": partial(scorer.score_samples, to_host(queries)),
        "ours unfused": partial(unfused.score_samples, queries),
    }
    for dtype in (torch.float32, torch.float16):
        unit_rows = [normalize(view).to(dtype) for _, view in pool.items()]
        jobs[str(dtype)] = partial(search_with_torch, unit_rows, queries, k)
    seconds = measure_min_seconds(jobs, repeats)
    timings = ", ".join(
        f"{name} {1000 * value:,.1f} ms ({value / seconds['ours']:.1f}x)"
        for name, value in seconds.items()
    )
    print(f"{len(queries):,} queries in {pool}, k={k}: {timings}", flush=True)


def time_queries(train: np.ndarray, test: np.ndarray) -> None:
    pool = make_views(train, IMAGENET_ROWS, (768, 768))
    compare_queries(pool, make_views(test, 50_000, (768, 768)), K, repeats=2)


def time_sizes(train: np.ndarray, test: np.ndarray) -> None:
    for pool_count, query_count, width, k in (
        (IMAGENET_ROWS, 1, 768, K),
        (IMAGENET_ROWS, 10_000, 128, 10),
        (100_000, 8000, 384, K),
        (100_000, 8000, 2048, K),
        (100_000, 8000, 768, 1000),
        (10_000, 3000, 768, K),
    ):
        widths = (width, width)
        pool, queries = make_views(train, pool_count, widths), make_views(test, query_count, widths)
        compare_queries(pool, queries, k, repeats=3)


def time_self_search(train: np.ndarray, test: np.ndarray) -> None:
    pool = make_views(train, IMAGENET_ROWS, (512, 768, 768))
    scorer = NeighborhoodAgreement(K, backend=FUSED)
    check_neighbors(scorer.fit(pool), pool, pool[:256])
    inputs = {"CUDA tensors": pool, "arrays": to_host(pool)}
    jobs = {name: partial(scorer.fit_transform, X) for name, X in inputs.items()}
    for name, seconds in measure_min_seconds(jobs, 1).items():
        print(f"fit_transform of {pool} from {name}: {seconds:.1f} s", flush=True)


def time_measures(train: np.ndarray, test: np.ndarray) -> None:
    pool, queries = make_views(train, 100_000, (768, 768)), make_views(test, 1000, (768, 768))
    for measure in ("ndcg", "ndcg_full", "spearman", "cka"):
        scorer = LatentAgreementScorer(measure=measure)
        seconds, scores = {}, {}
        for device in ("cuda", "cpu"):
            scores[device] = scorer.set_params(device=device).fit(pool).score_samples(queries)
            seconds |= measure_min_seconds({device: partial(scorer.score_samples, queries)}, 1)
        np.testing.assert_allclose(scores["cuda"], scores["cpu"], atol=1e-6)
        timings = ", ".join(f"{name} {1000 * value:,.0f} ms" for name, value in seconds.items())
        print(f"{scorer.measure}, 1,000 queries in {pool}: {timings}", flush=True)


def time_cores(train: np.ndarray, test: np.ndarray) -> None:
    """Time the CPU backend with 1, 4, 16 and so on threads."""
    pool = to_host(make_views(train, 100_000, (768, 768)))
    queries = to_host(make_views(test, 8000, (768, 768)))
    scorer = NeighborhoodAgreement(K, device="cpu").fit(pool)
    jobs = {
        "8,000 queries": partial(scorer.score_samples, queries),
        "100,000 against themselves": scorer.transform_grid,
    }
    measure_min_seconds(jobs, 1)
    for thread_count in (4**power for power in range(5) if 4**power <= torch.get_num_threads()):
        with threadpool_limits(thread_count):
            seconds = measure_min_seconds(jobs, 1 if thread_count == 1 else 2)
        timings = ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())
        print(f"CPU, {thread_count} threads: {timings}", flush=True)


JOBS = {
    "queries": time_queries,
    "self": time_self_search,
    "sizes": time_sizes,
    "measures": time_measures,
    "cores": time_cores,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="by default all")
    arguments = parser.parse_args()
    train, test = (split.X for split in load_splits(arguments.directory))
    widest = sort_names_by_width(train)[0]
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in arguments.jobs or JOBS:
        JOBS[name](train[widest], test[widest])
