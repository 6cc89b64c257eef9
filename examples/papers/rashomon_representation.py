"""Rerun the experiments of "Predicting Multi-View Rashomon Representation" (Ma et al.).

python examples/papers/rashomon_representation.py DIRECTORY OUTPUT --views clip dino vit swin

common.py describes DIRECTORY. OUTPUT receives Markdown tables and figures, which are numbered
as in the paper. The first three views are the paper's default setting, with the first as the
anchor. The training rows are the reference pool, the first test rows choose the epoch, and the
other test rows are scored.
"""

import argparse
import importlib.util
import multiprocessing
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from itertools import combinations, islice
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import psutil
from common import load_shifts, load_splits, write_table
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import kendalltau, pearsonr
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import normalize

from rashomon_rep import (
    DisagreementRegressor,
    NeighborhoodAgreement,
    NeuralRegressor,
    Views,
    load,
    save,
)
from rashomon_rep.metrics import brier_risk
from rashomon_rep.plot import AgreementMatrixDisplay, PredictedAgreementDisplay

type Pairs = frozenset[frozenset[str]]

MAX_PROBE_ROWS = 100_000
MAX_TRAINING_QUERIES = 50_000  # Appendix M.
TIMED_QUERIES = 200


def make_pairs(anchor: str, others: Sequence[str]) -> Pairs:
    return frozenset(frozenset([anchor, other]) for other in others if other != anchor)


def compute_pearson(predicted: np.ndarray, measured: np.ndarray) -> float:
    return float(pearsonr(predicted, measured).statistic)


class ExperimentData:
    """The data, one search of all views, and the predictors that experiments share."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.output = Path(options.output)
        self.train, test = load_splits(options.directory)
        self.names = options.views or list(self.train.X.embedding_names)
        if len(self.names) < 3:
            raise SystemExit(f"--views must name at least three views, got {self.names}.")
        self.anchor = self.names[0]
        self.panel = self.names[:3]
        self.pool = self.train.X.select(self.names)
        self.shifts = load_shifts(options.directory)
        validation_size = min(options.validation_rows, len(test.y) // 3 + 1)
        self.validation, self.test = test.X[:validation_size], test.X[validation_size:]
        self.test_labels = test.y[validation_size:]
        self.predictors: dict[tuple[str, Pairs, str], DisagreementRegressor] = {}
        self.output.mkdir(parents=True, exist_ok=True)

    def make_scorer(self, **options: str | list[str] | None) -> NeighborhoodAgreement:
        """Return the default setting's scorer, unfitted, with any of its options changed."""
        defaults = {"anchor": self.anchor, "views": self.panel}
        return NeighborhoodAgreement(self.options.neighbors, **defaults | options)

    @cached_property
    def overlaps(self) -> tuple[list[tuple[str, str]], dict[str, np.ndarray]]:
        """Every pair of views, and its overlap on each split."""
        scorer = self.make_scorer(anchor=None, views=None)
        splits = {"pool": scorer.fit_transform(self.pool)}
        splits |= {name: scorer.transform(getattr(self, name)) for name in ("validation", "test")}
        return scorer.pairs_, splits

    def get_measured_agreement(self, split: str, pairs: Pairs | None = None) -> np.ndarray:
        pairs = pairs or make_pairs(self.anchor, self.panel)
        all_pairs, splits = self.overlaps
        return splits[split][:, [frozenset(pair) in pairs for pair in all_pairs]].mean(axis=1)

    def train_network(
        self, X: Views, agreement: np.ndarray, anchor: str, pairs: Pairs, architecture: str
    ) -> DisagreementRegressor:
        network = NeuralRegressor(
            architecture, hidden_size=self.options.hidden_size, epochs=self.options.epochs
        )
        model = DisagreementRegressor(
            regressor=network, anchor=anchor, random_state=self.options.seed
        )
        y_val = 1 - self.get_measured_agreement("validation", pairs)
        return model.fit(X[anchor], 1 - agreement, X_val=self.validation[anchor], y_val=y_val)

    def get_predictor(
        self, anchor: str, pairs: Pairs, architecture: str = "residual_ffn"
    ) -> DisagreementRegressor:
        """Return one of the paper's networks, or this library's for ``"default"``."""
        if (key := (anchor, pairs, architecture)) not in self.predictors:
            if architecture == "default":
                scorer = self.make_scorer(anchor=anchor, views=sorted(frozenset.union(*pairs)))
                model = DisagreementRegressor(scorer, random_state=self.options.seed).fit(self.pool)
            else:
                agreement = self.get_measured_agreement("pool", pairs)
                model = self.train_network(self.pool, agreement, anchor, pairs, architecture)
            self.predictors[key] = model
        return self.predictors[key]

    @property
    def compared_predictors(self) -> list[DisagreementRegressor]:
        """The paper's predictor and this library's, in the default setting."""
        pairs = make_pairs(self.anchor, self.panel)
        return [
            self.get_predictor(self.anchor, pairs, name) for name in ("residual_ffn", "default")
        ]

    def compute_outcome(self, anchor: str, pairs: Pairs, *architecture: str) -> list[np.ndarray]:
        """Return the measured and the predicted agreement of the scored rows."""
        predicted = self.get_predictor(anchor, pairs, *architecture).score_samples(self.test)
        return [self.get_measured_agreement("test", pairs), predicted]

    @cached_property
    def measured_shifts(self) -> dict[str, np.ndarray]:
        """The agreement of each shifted set that has the default setting's views."""
        scorer = self.make_scorer().fit(self.pool)
        measured = {}
        for name, shift in self.shifts.items():
            if missing := [view for view in self.panel if view not in shift.X]:
                print(f"Skipping the shift {name!r}, which lacks {missing}.")
            else:
                measured[name] = scorer.score_samples(shift.X)
        return measured

    def write_result(
        self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]
    ) -> None:
        write_table(self.output / f"{name}.md", header, rows)

    def write_settings(self, name: str, settings: list[tuple[str, Sequence[str]]]) -> None:
        rows = (
            [
                anchor,
                ", ".join(others),
                compute_pearson(*self.compute_outcome(anchor, make_pairs(anchor, others))),
            ]
            for anchor, others in settings
        )
        self.write_result(name, ["Anchor", "Comparison models", "Pearson r"], rows)

    def plot_outcomes(self, name: str, outcomes: dict[str, list[np.ndarray]]) -> None:
        size = (5.2 * len(outcomes), 4.4)
        figure, axes = plt.subplots(1, len(outcomes), figsize=size, layout="constrained")
        for ax, (title, outcome) in zip(axes, outcomes.items(), strict=True):
            PredictedAgreementDisplay.from_predictions(*outcome, ax=ax)
            ax.set_title(title, parse_math=False, usetex=False)
        self.save_figure(name, figure)

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.output / f"{name}.png", dpi=110)
        plt.close(figure)


def compare_anchors(study: ExperimentData) -> None:
    """Figure 3, and Table 1: each half of the views against the other half."""
    outcomes = {
        name: study.compute_outcome(name, make_pairs(name, study.panel)) for name in study.panel
    }
    study.plot_outcomes("figure3_anchors", outcomes)
    first, second = split_in_half(study.names)
    settings = [(name, second) for name in first] + [(name, first) for name in second]
    study.write_settings("table1_anchors", settings)
    pairs, splits = study.overlaps
    heat_map = AgreementMatrixDisplay.from_predictions(splits["test"], pairs)
    study.save_figure("mean_agreement", heat_map.figure_)


def compare_panels(study: ExperimentData) -> None:
    """Table 2: which models are compared with the anchor, and how many."""
    first, second = split_in_half(study.names)
    others = [name for name in second + first if name != first[1]]
    compositions = islice(combinations(others, min(3, len(others) - 1)), 3)
    study.write_settings("table2a_composition", [(first[1], panel) for panel in compositions])
    others = second + first[1:]
    sizes = range(2 if len(others) > 3 else 1, len(others) + 1)
    study.write_settings("table2b_size", [(study.anchor, others[:size]) for size in sizes])


def split_in_half(names: list[str]) -> tuple[list[str], list[str]]:
    middle = (len(names) + 1) // 2
    return names[:middle], names[middle:]


def evaluate_shifts(study: ExperimentData) -> None:
    """Tables 3 and 4: other data sets and corruptions, without retraining."""
    sets = [("test", study.test, study.get_measured_agreement("test"))]
    sets += [(name, study.shifts[name].X, values) for name, values in study.measured_shifts.items()]
    rows = []
    for name, X, measured in sets:
        predictions = [model.score_samples(X) for model in study.compared_predictors]
        statistics = [
            [compute_pearson(predicted, measured), predicted.mean()] for predicted in predictions
        ]
        rows.append([name, len(X), measured.mean(), *np.ravel(statistics)])
    header = ["Set", "Rows", "Mean measured", "Residual FFN, r", "Its mean"]
    study.write_result("table3_4_shift", [*header, "Our default, r", "Its mean"], rows)


def compare_architectures(study: ExperimentData) -> None:
    """Table 5, with this library's default beside it."""
    architectures = ("mlp", "transformer", "residual_ffn", "default")
    rows = (
        [
            name,
            *(
                compute_pearson(
                    *study.compute_outcome(name, make_pairs(name, study.panel), architecture)
                )
                for architecture in architectures
            ),
        ]
        for name in study.panel
    )
    header = ["Anchor", "MLP", "Transformer", "Residual FFN", "Our default"]
    study.write_result("table5_architectures", header, rows)


def leave_anchor_out(study: ExperimentData) -> None:
    """Figure 5 and appendix J: agreement among the other models only."""
    others = study.names[1:4]
    targets = {
        "With the anchor": make_pairs(study.anchor, others),
        "Without the anchor": frozenset(map(frozenset, combinations(others, 2))),
    }
    outcomes = {name: study.compute_outcome(study.anchor, pairs) for name, pairs in targets.items()}
    study.plot_outcomes("figure5_leave_anchor_out", outcomes)
    rows = ([name, compute_pearson(*outcome)] for name, outcome in outcomes.items())
    study.write_result("figure5_leave_anchor_out", ["Target", "Pearson r"], rows)


def measure_cost(study: ExperimentData) -> None:
    """Table 6: one query at a time, in a fresh process that loads the saved estimator."""
    methods = {
        f"Measured ({backend})": study.make_scorer(backend=backend)
        for backend in study.options.backends
    }
    methods |= zip(["Residual FFN", "Our default"], study.compared_predictors, strict=True)
    queries = dict(study.test.select(study.panel)[:TIMED_QUERIES].items())
    rows = []
    for name, method in methods.items():
        spawn_context = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as directory,
            ProcessPoolExecutor(1, spawn_context) as executor,
        ):
            path = Path(directory, "estimator")
            save(method.fit(study.pool) if name.startswith("Measured") else method, path)
            milliseconds, added_bytes = executor.submit(
                time_saved_estimator, path, queries
            ).result()
            rows.append(
                [name, milliseconds, round(added_bytes / 2**20), path.stat().st_size / 2**20]
            )
    header = ["Method", "Time, ms per sample", "Added memory with libraries, MiB", "Storage, MiB"]
    study.write_result("table6_cost", header, rows)


def time_saved_estimator(path: Path, queries: dict[str, np.ndarray]) -> tuple[float, int]:
    """Return the median milliseconds of a query, and the bytes by which the process grew."""
    initial_bytes = psutil.Process().memory_info().rss
    estimator = load(path)
    X = Views(queries)
    seconds = []
    for row in range(len(X)):
        query = X[row : row + 1]
        start = time.perf_counter()
        estimator.score_samples(query)
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.median(seconds)), psutil.Process().memory_info().rss - initial_bytes


def correlate_with_risk(study: ExperimentData) -> None:
    """Table 7: Kendall's tau-b between disagreement and a linear probe's Brier risk."""

    def get_features(X: Views) -> np.ndarray:
        return normalize(X[study.anchor].astype(np.float32))

    def make_row(name: str, X: Views, measured: np.ndarray, brier: np.ndarray) -> list[str | float]:
        disagreements = [1 - measured, *(model.predict(X) for model in study.compared_predictors)]
        return [name, *(float(kendalltau(values, brier).statistic) for values in disagreements)]

    def compute_probe_risk(X: Views, y: np.ndarray) -> np.ndarray:
        return brier_risk(y, probe.predict_proba(get_features(X)), classes=probe.classes_)

    probe_rows = slice(None, None, -(-len(study.pool) // MAX_PROBE_ROWS))
    probe = LogisticRegression(C=100, max_iter=1000)
    probe.fit(get_features(study.pool[probe_rows]), study.train.y[probe_rows])
    X, y = study.test, study.test_labels
    measured = study.get_measured_agreement("test")
    rows = [make_row("test", X, measured, compute_probe_risk(X, y))]
    if "logits" in X:
        brier = brier_risk(y, softmax(X["logits"].astype(float), axis=1), classes=probe.classes_)
        rows.append(make_row("test, the stored logits", X, measured, brier))
    for name, measured in study.measured_shifts.items():
        X, y, original_indices = study.shifts[name]
        if original_indices is None:  # Another data set has other classes, so refit the probe.
            folds = KFold(5, shuffle=True, random_state=study.options.seed)
            proba = cross_val_predict(probe, get_features(X), y, cv=folds, method="predict_proba")
            brier = brier_risk(y, proba, classes=np.unique(y))
        else:
            brier = compute_probe_risk(X, y)
        rows.append(make_row(name, X, measured, brier))
    study.write_result("table7_risk", ["Set", "Measured", "Residual FFN", "Our default"], rows)


def vary_reference_size(study: ExperimentData) -> None:
    """Figure 6: train on agreement within a smaller pool, and test on the whole pool's."""
    pool_size = len(study.pool)
    pairs = make_pairs(study.anchor, study.panel)
    order = np.random.default_rng(study.options.seed).permutation(pool_size)
    query_rows, reference_rows = np.split(order, [min(MAX_TRAINING_QUERIES, pool_size * 2 // 5)])
    queries = study.pool[query_rows]
    measured = study.get_measured_agreement("test")

    def train_and_correlate(agreement: np.ndarray) -> float:
        model = study.train_network(queries, agreement, study.anchor, pairs, "residual_ffn")
        return compute_pearson(model.score_samples(study.test), measured)

    full_pool_r = train_and_correlate(study.get_measured_agreement("pool")[query_rows])
    rows = []
    # As in the paper, the largest subset is two fifths of the pool.
    for size in (pool_size * 2 // 5 >> halvings for halvings in range(6, -1, -1)):
        if size > 2 * study.options.neighbors:
            scorer = study.make_scorer().fit(study.pool[np.sort(reference_rows[:size])])
            r = train_and_correlate(scorer.score_samples(queries))
            rows.append(
                [
                    size,
                    r,
                    r / full_pool_r,
                    compute_pearson(scorer.score_samples(study.test), measured),
                ]
            )
    rows.append([pool_size, full_pool_r, 1.0, 1.0])
    header = ["Reference rows", "Pearson r", "Retention", "Measured in the subset, r"]
    study.write_result("figure6_reference_size", header, rows)
    figure, ax = plt.subplots(figsize=(5.2, 4), layout="constrained")
    sizes, _, retention, _ = np.transpose(rows)
    ax.semilogx(sizes, 100 * retention, marker="o")
    ax.set(xlabel="Reference rows", ylabel="Pearson r retained, %")
    study.save_figure("figure6_reference_size", figure)


EXPERIMENTS = frozendict(
    anchors=compare_anchors,
    panels=compare_panels,
    shift=evaluate_shifts,
    leave_anchor_out=leave_anchor_out,
    risk=correlate_with_risk,
    reference_size=vary_reference_size,
    architectures=compare_architectures,
    cost=measure_cost,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("output")
    parser.add_argument("--views", nargs="+", help="by default all, in alphabetical order")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--neighbors", type=int, default=50)
    parser.add_argument("--validation-rows", type=int, default=1000)
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    backends = ["numpy", "torch"] + ["faiss"] * bool(importlib.util.find_spec("faiss"))
    parser.add_argument("--backends", nargs="+", default=backends, help="to time in Table 6")
    study = ExperimentData(parser.parse_args())
    for name in study.options.only:
        EXPERIMENTS[name](study)


if __name__ == "__main__":
    main()
