"""How well ``estimated_delta`` ranks the queries that a change of encoder harms, and its cost.

    python examples/benchmarks/comparison.py DIRECTORY [DIRECTORY ...]

The pool is a directory's training rows, and the queries are its test rows after the first 1,000,
on which the method's constants were chosen. The timing uses mixup rows of the first directory.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
from common import Split, load_splits, make_mixup_rows, measure_min_seconds, sort_names_by_width
from scipy.stats import spearmanr

from rashomon_rep import Views, compare_encoders, set_config
from rashomon_rep.neighbors import CosineIndex

TUNING_ROWS = 1000
N_NEIGHBORS = 10


def compute_correlations(pool: Split, queries: Split, baseline: str, candidate: str) -> list[float]:
    """Return the Spearman correlations with ``precision_delta``: by query, by class, of overlap."""
    result = compare_encoders(
        pool.X,
        queries.X,
        baseline=baseline,
        candidate=candidate,
        reference_labels=pool.y,
        query_labels=queries.y,
    )
    by_query, by_class, of_overlap = (
        spearmanr(table[column], table["precision_delta"]).statistic
        for table, column in [
            (result.queries, "estimated_delta"),
            (result.groups, "estimated_delta"),
            (result.queries, "overlap"),
        ]
    )
    # Overlap has no direction, so it gets the better one.
    return [by_query, by_class, abs(of_overlap)]


def print_correlations(directory: Path, excluded_views: list[str]) -> None:
    pool, test = load_splits(directory)
    queries = test.take(slice(TUNING_ROWS, None))
    names = [name for name in pool.X.embedding_names if name not in excluded_views]
    pool = Split(pool.X.select(names), pool.y)
    print(f"\n{directory.name}: {len(queries.y):,} queries in {len(pool.y):,} rows")
    print(f"{'':28}{'all views':>18}{'two views':>18}")
    print(f"{'':28}{'query    class':>18}{'query    class':>18}{'overlap':>9}")
    rows = []
    for pair in combinations(names, 2):
        two_views = compute_correlations(Split(pool.X.select(pair), pool.y), queries, *pair)
        all_views = compute_correlations(pool, queries, *pair) if len(names) > 2 else two_views
        rows.append([*all_views[:2], *two_views])
        print_row(", ".join(pair), rows[-1])
    print_row("mean", np.mean(rows, axis=0))
    print_row("minimum", np.min(rows, axis=0))


def print_row(title: str, values: list[float]) -> None:
    print(f"{title:28}{''.join(f'{value:9.3f}' for value in values)}", flush=True)


def print_timing(directory: Path, pool_size: int, query_count: int, repeats: int) -> None:
    """Time the comparison of the two widest views against the queries' searches in them."""
    train, test = load_splits(directory)
    names = sort_names_by_width(train.X)[:2]
    pool, queries = (
        Views({name: make_mixup_rows(split.X[name], count) for name in names})
        for split, count in [(train, pool_size), (test, query_count)]
    )

    def search_views() -> None:
        for name in names:
            index = CosineIndex(pool[name])
            index.search(index.normalize_queries(queries[name], name), N_NEIGHBORS)

    def compare_views() -> None:
        compare_encoders(pool, queries, baseline=names[0], candidate=names[1])

    seconds = measure_min_seconds({"search": search_views, "compare": compare_views}, repeats)
    print(
        f"{query_count:,} queries in {pool!r}: searches {seconds['search']:.2f} s, comparison "
        f"{seconds['compare']:.2f} s, {seconds['compare'] / seconds['search']:.2f} times as long",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--only", choices=["correlations", "timing"])
    # A fine-tuned model knows the pool's labels, which inflates the other pairs' correlations.
    parser.add_argument("--exclude", nargs="*", default=["tuned", "tuned-logits"], metavar="VIEW")
    parser.add_argument("--pool-sizes", nargs="+", type=int, default=[100_000, 200_000])
    parser.add_argument("--query-count", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    set_config(progress=False)
    if arguments.only != "timing":
        for directory in arguments.directories:
            print_correlations(directory, arguments.exclude)
    if arguments.only != "correlations":
        print()
        for size in arguments.pool_sizes:
            print_timing(arguments.directories[0], size, arguments.query_count, arguments.repeats)


if __name__ == "__main__":
    main()
