"""Compare the default regressor with paper 1's network: accuracy, size and latency.

python examples/benchmarks/regressor.py DATA_DIRECTORY --anchor mpnet --others minilm e5-small

With --speed, it instead times fit, and predict on arrays, DataFrames and tensors.
"""

import argparse
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import Call, load_splits, make_mixup_rows, measure_min_seconds, print_timings
from sklearn.metrics import r2_score
from torch import nn

from rashomon_rep import DisagreementRegressor, NeighborhoodAgreement, NeuralRegressor, Views

CALIBRATION_ROWS = 1000  # The other benchmarks calibrate on these test rows, and score the rest.
LATENCY_QUERIES = 200
CONTAINERS = frozendict(array=np.asarray, DataFrame=pd.DataFrame, tensor=torch.from_numpy)
REGRESSORS = frozendict(paper=NeuralRegressor(), default=None)


class ResidualBlock(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def build_paper_network(width: int) -> nn.Module:
    """Return the paper's residual network in eager torch, untrained."""

    def build_block() -> nn.Module:
        hidden = [nn.Linear(512, 512), nn.GELU(), nn.Dropout(0.1)]
        return ResidualBlock(nn.LayerNorm(512), *hidden, nn.Linear(512, 512), nn.Dropout(0.1))

    stem = [nn.Linear(width, 512), nn.LayerNorm(512), nn.GELU(), nn.Dropout(0.1)]
    head = [nn.LayerNorm(512), nn.Linear(512, 1), nn.Sigmoid()]
    return nn.Sequential(*stem, build_block(), build_block(), *head).eval()


def compare_accuracy(pool: Views, test: Views, seed_count: int) -> None:
    measured = 1 - NeighborhoodAgreement().fit(pool).score_samples(test)
    print(f"{len(pool)} pool rows, {len(test)} test rows")
    print(f"{'':10}{'Pearson r':>10}{'R²':>8}{'MiB':>8}{'fit, s':>8}")
    for name, regressor in REGRESSORS.items():
        results = []
        for seed in range(seed_count):
            start = time.perf_counter()
            model = DisagreementRegressor(regressor=regressor, random_state=seed).fit(pool)
            seconds = time.perf_counter() - start
            predicted = model.predict(test)
            pearson_r = np.corrcoef(predicted, measured)[0, 1]
            size_mib = len(pickle.dumps(model)) / 2**20
            results.append([pearson_r, r2_score(measured, predicted), size_mib, seconds])
        pearson_r, r_squared, size_mib, seconds = np.mean(results, axis=0)
        print(f"{name:10}{pearson_r:10.3f}{r_squared:8.3f}{size_mib:8.2f}{seconds:8.1f}")
    compare_latency(model, test[model.anchor_][:LATENCY_QUERIES].astype(np.float32))


def compare_latency(model: DisagreementRegressor, rows: np.ndarray) -> None:
    """Time single rows. The baseline is the bare network, without validation or normalization."""

    def make_loop[Rows: (np.ndarray, torch.Tensor)](
        predict: Callable[[Rows], object], X: Rows
    ) -> Call:
        queries = [X[row : row + 1] for row in range(len(X))]
        return lambda: [predict(query) for query in queries]

    calls = {
        "default": make_loop(model.predict, rows),
        "paper, eager torch": make_loop(build_paper_network(rows.shape[1]), torch.as_tensor(rows)),
    }
    with torch.inference_mode():
        for name, seconds in measure_min_seconds(calls, 5, pause_seconds=0.1).items():
            print(f"One row, {name}: {1e6 * seconds / len(rows):.0f} µs")


def list_calls(
    model: DisagreementRegressor, pool: Views, queries: np.ndarray
) -> Iterator[tuple[str, Call]]:
    yield f"fit, {len(pool):,} rows", partial(model.fit, pool)
    for name, convert in CONTAINERS.items():
        yield f"predict, {len(queries):,} rows, {name}", partial(model.predict, convert(queries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--anchor", required=True)
    parser.add_argument("--others", nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=1, help="number of fits to average")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--rows", type=int, default=200_000, help="query count of --speed")
    arguments = parser.parse_args()

    train, test = load_splits(arguments.directory)
    pool = train.X.select([arguments.anchor, *arguments.others])
    for regressor in REGRESSORS.values():  # Exclude imports and compilation from the timings.
        DisagreementRegressor(regressor=regressor).fit(pool[:200])
    if arguments.speed:
        queries = make_mixup_rows(pool[arguments.anchor], arguments.rows)
        for name, regressor in REGRESSORS.items():
            model = DisagreementRegressor(regressor=regressor, random_state=0)
            print_timings(name, list_calls(model, pool, queries))
    else:
        first_test_row = min(CALIBRATION_ROWS, len(test.X) // 3 + 1)
        compare_accuracy(pool, test.X[first_test_row:], arguments.seeds)


if __name__ == "__main__":
    main()
