"""Time the classifiers, the detector and the encoder comparisons, each beside a baseline.

    python examples/benchmarks/estimator_calls.py [--rows 200 200000] [--only PART ...]

The data are seeded clusters of 20 classes, in views of widths 32 and 64. The size column names the
dimension that ``--rows`` sets. Otherwise the pool has 10,000 rows, the calibration set 1,000, and
a batch of queries or added rows 200. The stack has linear probes, so it searches no neighbors. A
time that ends in * is scaled up from ``--sample-size`` queries. Needs pandas, MAPIE, matplotlib
and torch.
"""

import argparse
import copy
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from common import CALIBRATION_ROWS, Split, Stack, measure_min_seconds
from mapie.classification import SplitConformalClassifier
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import ks_2samp, mode
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import rashomon_rep as rr
from rashomon_rep.encoders import TorchEncoder
from rashomon_rep.metrics import NearestNeighborScore, RelativeMahalanobisScore
from rashomon_rep.plot import EncoderComparisonDisplay, PerformanceDisplay

CLASS_COUNT = 20
WIDTHS = frozendict(classifier=32, foundation=64)
POOL_ROWS = 10_000
BATCH_ROWS = 200
N_NEIGHBORS = 10
# The estimators' prediction calls that are never sampled. The others share their code path.
UNSAMPLED_CALLS = frozenset(
    {
        ("NeighborhoodCalibrator.predict_proba", "arrays"),
        ("FailureDetector.diagnose_predictions", "DataFrames"),
        ("SelectiveClassifier.estimate_performance", "texts"),
    }
)


class Case(NamedTuple):
    """Two calls, which receive the rows that ``dimension`` names."""

    name: str
    dimension: Literal["pool", "queries"]
    ours: Callable[[Split], object]
    baseline_name: str
    baseline: Callable[[Split], object]
    # The calls that are slow, and linear in their rows.
    sampled: tuple[Literal["ours", "baseline"], ...] = ()


class Data:
    """Rows in one of the interfaces. A raw text is a row's index, which torch models look up."""

    def __init__(self, row_count: int, interface: str) -> None:
        self.interface = interface
        rng = np.random.default_rng(0)
        count = 3 * CALIBRATION_ROWS + BATCH_ROWS + POOL_ROWS + 2 * row_count
        clusters = rng.integers(5 * CLASS_COUNT, size=count)
        self.y = clusters % CLASS_COUNT
        centers = rng.normal(0, 0.8, (5 * CLASS_COUNT, 16))
        centers += np.tile(rng.normal(0, 0.8, (CLASS_COUNT, 16)), (5, 1))
        latent = centers[clusters] + rng.standard_normal((count, 16))
        self.arrays = {
            name: np.float32(
                latent @ rng.standard_normal((16, width)) + rng.normal(0, 2, (count, width))
            )
            for name, width in WIDTHS.items()
        }
        sizes = [*[CALIBRATION_ROWS] * 3, BATCH_ROWS, POOL_ROWS, row_count]
        train, *splits = np.split(np.arange(count), np.cumsum(sizes))
        features = self.arrays["classifier"]
        self.head = LinearDiscriminantAnalysis().fit(features[train], self.y[train])
        self.arrays["logits"] = np.float32(self.head.decision_function(features))
        self.calibration, self.conformal, self.batch, self.fixed_pool, self.pool, self.queries = (
            map(self._make_split, splits)
        )

    def _make_split(self, rows: np.ndarray) -> Split:
        if self.interface == "texts":
            return Split(rows.astype(str).astype(object), self.y[rows])
        if self.interface == "arrays":
            return Split(rr.Views({n: a[rows] for n, a in self.arrays.items()}), self.y[rows])
        frames = {name: pd.DataFrame(array[rows], rows) for name, array in self.arrays.items()}
        return Split(rr.Views(frames), pd.Series(self.y[rows], rows))


class StackClassifier(ClassifierMixin, BaseEstimator):
    """The stack, with the detector's methods. ``read_views`` converts raw inputs to ``Views``."""

    def __init__(self, reference: object, read_views: Callable[..., rr.Views] = rr.Views) -> None:
        self.reference = reference
        self.read_views = read_views

    def fit(self, X: object, y: np.ndarray) -> Self:
        self.classes_ = np.arange(CLASS_COUNT)
        self.calibration_ = self.read_views(X), np.asarray(y)
        return self._fit_pool(self.read_views(self.reference))

    def _fit_pool(self, pool: rr.Views) -> Self:
        self.pool_ = pool
        X, y = self.calibration_
        self.stack_ = Stack(pool, np.argmax(pool["logits"], axis=1)).fit(X, y)
        self.scores_ = self.stack_.predict_proba(X).max(axis=1)
        self.searches_ = {name: fit_search(pool[name]) for name in WIDTHS}
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        return self.stack_.predict_proba(self.read_views(X))

    def predict(self, X: object) -> np.ndarray:
        return self.predict_proba(X).argmax(axis=1)

    def diagnose_predictions(self, X: object) -> object:
        """Return the probabilities, and each view's neighbors for OOD scores and explanations."""
        X = self.read_views(X)
        neighbors = [search.kneighbors(normalize(X[n])) for n, search in self.searches_.items()]
        return self.stack_.predict_proba(X), neighbors

    def estimate_performance(self, X: object) -> object:
        proba, neighbors = self.diagnose_predictions(X)
        scores = proba.max(axis=1)
        distances = [np.mean(distances) for distances, _ in neighbors]
        return scores.mean(), ks_2samp(scores, self.scores_, method="asymp"), distances

    def add_reference(self, X: object, labels: np.ndarray) -> Self:
        added = self.read_views(X)
        joined = {name: np.vstack([self.pool_[name], added[name]]) for name in added.names}
        return self._fit_pool(rr.Views(joined))


class Lookup(torch.nn.Module):
    """A model of nearly no cost. Its rows are not weights, so no file stores them."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__()
        self.rows = rows
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        return self.scale * torch.from_numpy(self.rows[indices.numpy()])


def fit_search(rows: np.ndarray, k: int = N_NEIGHBORS) -> NearestNeighbors:
    # The Euclidean search of unit rows is several times faster than metric="cosine".
    return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(normalize(rows))


def make_model_cases(
    data: Data, make_ours: Callable, make_stack: Callable = StackClassifier, **load_options: object
) -> Iterator[Case]:
    """Yield the calls of an estimator. Each factory takes the pool."""
    ours, stack = make_ours(data.pool.X), make_stack(data.pool.X)
    name = type(ours).__name__
    is_detector = hasattr(ours, "add_reference")

    def make_case(method: str, dimension: str, baseline_name: str, call: Callable) -> Case:
        ours_call, stack_call = partial(call, ours), partial(call, stack)
        return Case(f"{name}.{method}", dimension, ours_call, baseline_name, stack_call)

    def add_rows(model: BaseEstimator, _: Split) -> None:
        copy.copy(model).add_reference(*data.batch)

    def predict_rows(method: str, model: BaseEstimator, queries: Split) -> None:
        getattr(model, method)(queries.X)

    yield make_case("fit", "pool", "stack", lambda model, _: model.fit(*data.calibration))
    if is_detector:
        yield make_case("add_reference", "pool", "stack refit", add_rows)
    # A saved file holds neither the reference parameter nor a torch model's code.
    state = getattr(ours, "detector_", None) or copy.copy(ours).set_params(reference=None)
    with tempfile.TemporaryDirectory() as directory:
        path, pickle_path = Path(directory, "model.rashomon"), Path(directory, "model.pickle")
        yield Case(
            f"save({name})",
            "pool",
            lambda _: rr.save(ours, path),
            "pickle",
            lambda _: pickle_path.write_bytes(pickle.dumps(state)),
        )
        yield Case(
            f"load({name})",
            "pool",
            lambda _: rr.load(path, **load_options),
            "pickle",
            lambda _: pickle.loads(pickle_path.read_bytes()),
        )
    ours, stack = (f(data.fixed_pool.X).fit(*data.calibration) for f in (make_ours, make_stack))
    baseline_name = "stack, sklearn kNN" if is_detector else "stack"
    methods = ["diagnose_predictions", "estimate_performance"] if is_detector else ["predict_proba"]
    for method in methods:
        case = make_case(method, "queries", baseline_name, partial(predict_rows, method))
        yield case._replace(sampled=("ours", "baseline") if is_detector else ("ours",))


def make_mapie_cases(data: Data) -> Iterator[Case]:
    def make_call(model: BaseEstimator) -> Callable[[Split], object]:
        conformal = SplitConformalClassifier(model.fit(*data.calibration))
        conformal.conformalize(*data.conformal)
        return lambda queries: conformal.predict_set(queries.X)

    models = rr.NeighborhoodCalibrator(data.fixed_pool.X), StackClassifier(data.fixed_pool.X)
    ours, stack = map(make_call, models)
    yield Case("predict_set", "queries", ours, "stack, MAPIE", stack, ("ours",))


def make_selective_cases(data: Data) -> Iterator[Case]:
    head = torch.nn.Linear(WIDTHS["classifier"], CLASS_COUNT)
    weights = {"weight": data.head.coef_, "bias": data.head.intercept_}
    head.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    body, foundation = (Lookup(data.arrays[name]) for name in WIDTHS)
    network = torch.nn.Sequential(body, head)

    def preprocess(text: str) -> torch.Tensor:
        return torch.tensor(int(text))

    @torch.inference_mode()
    def encode_texts(texts: list[str]) -> rr.Views:
        batches = [texts[start : start + 256] for start in range(0, len(texts), 256)]
        features, rows = (
            torch.cat([model(torch.stack(list(map(preprocess, batch)))) for batch in batches])
            for model in (body, foundation)
        )
        logits = head(features).numpy()
        return rr.Views(classifier=features.numpy(), foundation=rows.numpy(), logits=logits)

    estimator = TorchEncoder(network, preprocess, modality="text")
    encoder = TorchEncoder(foundation, preprocess, modality="text", output="embedding")
    yield from make_model_cases(
        data,
        lambda pool: rr.SelectiveClassifier(estimator, {"foundation": encoder}, reference=pool),
        lambda pool: StackClassifier(pool, encode_texts),
        torch_models=[(network, preprocess), (foundation, preprocess)],
    )


def make_ranking_cases(data: Data) -> Iterator[Case]:
    def compute_accuracies(queries: Split) -> list[float]:
        votes = []
        for name in WIDTHS:
            search = fit_search(data.pool.X[name], N_NEIGHBORS + 1)
            indices = search.kneighbors(normalize(queries.X[name]))[1]
            votes.append(np.asarray(data.pool.y)[indices[:, 1:]])
        winners = (mode(block, axis=1).mode for block in [*votes, np.hstack(votes)])
        return [np.mean(predicted == queries.y) for predicted in winners]

    def rank_views(pool: Split) -> None:
        rr.rank_encoders(*pool)

    yield Case(
        "rank_encoders", "pool", rank_views, "sklearn kNN", compute_accuracies, ("baseline",)
    )


def compare_views(pool: Split, queries: Split) -> rr.EncoderComparison:
    labels = {"reference_labels": pool.y, "query_labels": queries.y}
    return rr.compare_encoders(
        pool.X, queries.X, baseline="foundation", candidate="classifier", **labels
    )


def compare_searches(pool: Split, queries: Split) -> pd.DataFrame:
    """Return the overlap and the change in precision by class, but no ``estimated_delta``."""
    after, before = (
        fit_search(pool.X[name]).kneighbors(normalize(queries.X[name]))[1] for name in WIDTHS
    )
    y = np.asarray(queries.y)
    precisions = (np.asarray(pool.y)[np.stack([before, after])] == y[:, None]).mean(axis=2)
    overlap = (before[:, :, None] == after[:, None]).any(axis=2).mean(axis=1)
    table = pd.DataFrame({"overlap": overlap, "delta": precisions[1] - precisions[0]})
    return table.groupby(y).mean()


def make_comparison_cases(data: Data) -> Iterator[Case]:
    ours, baseline = (partial(f, queries=data.batch) for f in (compare_views, compare_searches))
    yield Case("compare_encoders", "pool", ours, "sklearn kNN", baseline)
    ours, baseline = (partial(f, data.fixed_pool) for f in (compare_views, compare_searches))
    yield Case("compare_encoders", "queries", ours, "sklearn kNN", baseline, ("baseline",))


def fit_nearest_neighbor(X: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], object]:
    search = fit_search(X, 1)
    return lambda queries: search.kneighbors(normalize(queries))


def fit_mahalanobis(X: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], object]:
    rows = normalize(X)
    priors = np.full(CLASS_COUNT, 1 / CLASS_COUNT)
    lda = LinearDiscriminantAnalysis(solver="lsqr", priors=priors).fit(rows, y)
    within, total = (EmpiricalCovariance().fit(part) for part in (rows - lda.means_[y], rows))

    def score_queries(queries: np.ndarray) -> np.ndarray:
        rows = normalize(queries)
        class_terms = 2 * lda.decision_function(rows).max(axis=1) - within.mahalanobis(rows)
        return total.mahalanobis(rows) + class_terms

    return score_queries


def make_metric_cases(data: Data, model: type, fit_baseline: Callable) -> Iterator[Case]:
    def fit_ours(pool: Split) -> Callable[[np.ndarray], object]:
        return model().fit(pool.X["foundation"], pool.y).score_samples

    def fit_sklearn(pool: Split) -> Callable[[np.ndarray], object]:
        return fit_baseline(pool.X["foundation"], pool.y)

    yield Case(f"{model.__name__}.fit", "pool", fit_ours, "sklearn", fit_sklearn)
    ours, baseline = fit_ours(data.fixed_pool), fit_sklearn(data.fixed_pool)
    yield Case(
        f"{model.__name__}.score_samples",
        "queries",
        lambda queries: ours(queries.X["foundation"]),
        "sklearn",
        lambda queries: baseline(queries.X["foundation"]),
        ("ours", "baseline") if model is NearestNeighborScore else (),
    )


def make_display_cases(data: Data) -> Iterator[Case]:
    """``PerformanceDisplay`` shows one estimate for every ``BATCH_ROWS`` queries."""
    comparison = compare_views(data.batch, data.queries)
    detector = rr.FailureDetector(data.batch.X).fit(*data.calibration)
    batch_count = max(1, len(data.queries.y) // BATCH_ROWS)
    estimates = [detector.estimate_performance(data.conformal.X)] * batch_count

    def plot_bars(ax: Axes) -> None:
        groups = comparison.groups
        ax.barh(groups["group"][:15].astype(str), groups["precision_delta"][:15])

    def plot_lines(ax: Axes) -> None:
        top, middle, bottom = ax.get_subplotspec().subgridspec(3, 1).subplots(sharex=True)
        ax.remove()
        accuracy, low, high, *rates, p_values = np.transpose(estimates)
        top.plot(accuracy, "o-", label="Accuracy")
        top.vlines(range(batch_count), low, high)
        middle.plot(np.transpose(rates), "o-", label=["Errors", "Flagged", "OOD"])
        bottom.semilogy(p_values, "o")
        top.legend()
        middle.legend()

    def render_figure(plot: Callable[[Axes], object], _: Split) -> None:
        figure = Figure()
        plot(figure.subplots())
        figure.draw_without_rendering()

    for display, plot in [
        (EncoderComparisonDisplay(comparison), plot_bars),
        (PerformanceDisplay(estimates), plot_lines),
    ]:
        ours, baseline = partial(render_figure, display.plot), partial(render_figure, plot)
        yield Case(type(display).__name__, "queries", ours, "matplotlib", baseline)


TABLES = ("arrays", "DataFrames")
PARTS = frozendict(
    calibrator=(partial(make_model_cases, make_ours=rr.NeighborhoodCalibrator), TABLES),
    mapie=(make_mapie_cases, TABLES[:1]),
    detector=(partial(make_model_cases, make_ours=rr.FailureDetector), TABLES),
    selective=(make_selective_cases, ("texts",)),
    ranking=(make_ranking_cases, TABLES[1:]),
    comparison=(make_comparison_cases, TABLES),
    neighbor_score=(
        partial(make_metric_cases, model=NearestNeighborScore, fit_baseline=fit_nearest_neighbor),
        TABLES,
    ),
    mahalanobis_score=(
        partial(make_metric_cases, model=RelativeMahalanobisScore, fit_baseline=fit_mahalanobis),
        TABLES,
    ),
    displays=(make_display_cases, TABLES[:1]),
)


def print_case(case: Case, data: Data, sample_size: int) -> None:
    rows = getattr(data, case.dimension)
    row_count = len(rows.y)
    sampled = set(case.sampled if row_count > sample_size else ())
    if (case.name, data.interface) in UNSAMPLED_CALLS:
        sampled.discard("ours")
    sample = rows.take(slice(sample_size))
    calls = {
        side: partial(getattr(case, side), sample if side in sampled else rows)
        for side in ("ours", "baseline")
    }
    seconds = measure_min_seconds(calls, repeats=3 if row_count <= 1000 else 1)
    seconds |= {side: seconds[side] * row_count / sample_size for side in sampled}
    ours, baseline = (f"{1000 * seconds[side]:,.1f}{'*' * (side in sampled)}" for side in calls)
    print(
        f"| `{case.name}` | {row_count:,} {case.dimension} | {data.interface} | {ours} | "
        f"{baseline} | {case.baseline_name} | {seconds['ours'] / seconds['baseline']:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=[200, 200_000])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--interfaces", nargs="+", choices=[*TABLES, "texts"])
    parser.add_argument("--sample-size", type=int, default=5000)
    arguments = parser.parse_args()
    rr.set_config(progress=False)
    make_data = cache(Data)
    print("| Call | Size | Input | Ours, ms | Baseline, ms | Baseline | Ratio |")
    print("|---|---|---|--:|--:|---|--:|")
    for make_cases, interfaces in map(PARTS.get, arguments.only):
        for row_count, interface in product(arguments.rows, interfaces):
            if interface in (arguments.interfaces or interfaces):
                data = make_data(row_count, interface)
                for case in make_cases(data):
                    print_case(case, data, arguments.sample_size)


if __name__ == "__main__":
    main()
