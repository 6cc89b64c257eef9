"""Time the scorers' public calls on synthetic views.

python examples/benchmarks/scorers.py
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import Call, print_timings

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views

WIDTH = 128
FACTOR_COUNT = 24
# Pool rows and queries.
SHAPES = ((200_000, 200), (10_000, 10_000), (200, 200_000))


def make_views(row_count: int) -> Views:
    """Return two views of the same latent factors, with independent noise."""
    draw_normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    factors = draw_normal((row_count, FACTOR_COUNT))
    signals = [factors @ draw_normal((FACTOR_COUNT, WIDTH)) for _ in range(2)]
    return Views([signal + 3 * draw_normal(signal.shape) for signal in signals])


def list_calls(pool: Views, queries: Views) -> Iterator[tuple[str, Call]]:
    scorer = NeighborhoodAgreement()
    yield "fit", partial(scorer.fit, pool)
    yield "kneighbors", partial(scorer.kneighbors, queries)
    yield "find_in_pool", partial(scorer.find_in_pool, queries)
    yield "transform_grid", partial(scorer.transform_grid, queries, [10, 50, 100])
    for name, convert in (("DataFrames", pd.DataFrame), ("tensors", torch.tensor)):
        converted = Views({view: convert(array) for view, array in queries.items()})
        yield f"transform, {name}", partial(scorer.transform, converted)
    subset = pool[:10_000]
    yield f"fit_transform, {len(subset):,} rows", partial(scorer.fit_transform, subset)

    # These measures sort the pool or compute a kernel matrix for each query.
    slow_measures = ("ndcg_full", "spearman", "cka", "cka_rbf")
    query_subset = queries[: min(5000, 10**7 // len(pool))]
    for scorer_class, measures, X in (
        (NeighborhoodAgreement, ("overlap", "jaccard"), queries),
        (LatentAgreementScorer, ("ndcg",), queries),
        (LatentAgreementScorer, slow_measures, query_subset),
    ):
        for measure in measures:
            scorer = scorer_class(measure=measure).fit(pool)
            yield f"transform, {measure}, {len(X):,} queries", partial(scorer.transform, X)


if __name__ == "__main__":
    for pool_size, query_count in SHAPES:
        X = make_views(pool_size + query_count)
        title = f"{query_count:,} queries in a pool of {pool_size:,}"
        print_timings(title, list_calls(X[:pool_size], X[pool_size:]))
