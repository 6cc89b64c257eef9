"""Rerun the experiments of "Great Models Think Alike" on a directory of embeddings.

    python examples/papers/latent_agreement.py DATA OUTPUT --own VIEW --foundations BEST NEXT...

common.py describes DATA, and embed.py makes one. The pool is the training rows. Each run
draws its calibration rows from the test rows, and measures failure AUROC on the others.
"""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Shift, Split, load_shifts, load_splits, write_table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

from rashomon_rep import (
    AgreementTemperatureScaler,
    FailureDetector,
    LatentAgreementScorer,
    NeighborhoodAgreement,
    Views,
    metrics,
    plot,
)

GRID = (10, 20, 50, 100, 200, 500, 1000)
POOL_SIZES = (2000, 5000, 10_000, 20_000, 50_000)
# CKA compares k x k kernels, so Table 8 limits k for all measures.
MAX_MEASURE_K = 100
SINGLE = "Agreement, single"
MULTIPLE = "Agreement, multiple"

type Scores = dict[str, np.ndarray]


class ExperimentData(NamedTuple):
    """The pool's first embedding is the classifier's, and its second the best other model."""

    pool: Split
    test: Split
    calibrations: list[np.ndarray]
    output: Path

    @property
    def anchor(self) -> str:
        return self.pool.X.embedding_names[0]

    @property
    def foundations(self) -> tuple[str, ...]:
        return self.pool.X.embedding_names[1:]

    def split_test_rows(self, calibration: np.ndarray) -> tuple[Split, Split]:
        remaining = np.setdiff1d(np.arange(len(self.test.y)), calibration)
        return self.test.take(calibration), self.test.take(remaining)


def predict_labels(X: Views) -> np.ndarray:
    logits = X["logits"].reshape(len(X), -1)
    return logits.argmax(axis=1) if logits.shape[1] > 1 else (logits[:, 0] > 0).astype(int)


def compute_auroc(split: Split, confidence: np.ndarray) -> float:
    return 100 * metrics.failure_auroc(predict_labels(split.X) == split.y, confidence)


def format_mean_and_std(values: Sequence[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values):.2f}"


def get_k_grid(pool_size: int, max_k: int = GRID[-1]) -> list[int]:
    return [k for k in GRID if k < pool_size and k <= max_k]


def create_axes(size: tuple[float, float] = (6, 4.2)) -> Axes:
    return Figure(size, dpi=130, layout="constrained").subplots()


def score_with_every_method(
    study: ExperimentData, calibration: Split, sets: Iterable[Views]
) -> list[Scores]:
    """Fit each method once, and return its confidence on each set of new rows."""
    pool = study.pool.X
    anchor = study.anchor
    labeled_logits = (calibration.X["logits"], calibration.y)
    logit_methods = {
        "MSP": metrics.max_softmax,
        "Entropy": metrics.negative_entropy,
        "Energy": metrics.negative_energy,
        "MaxLogit": metrics.max_logit,
        "MaxLogit-pNorm": metrics.MaxLogitPNorm().fit(*labeled_logits).score_samples,
        "Temperature": metrics.TemperatureScaling().fit(*labeled_logits).score_samples,
    }
    embedding_methods = {
        "TrustScore": metrics.TrustScore().fit(pool[anchor], study.pool.y),
        "Prototypes": metrics.PrototypeScore().fit(pool[anchor], study.pool.y),
    }
    single_pool, multiple_pool = (
        pool.select([anchor, *study.foundations[:count], "logits"]) for count in (1, 2)
    )
    multi_view_methods = {
        SINGLE: AgreementTemperatureScaler(reference=single_pool).fit(*calibration)
    }
    if len(study.foundations) > 1:
        multi_view_methods[MULTIPLE] = AgreementTemperatureScaler(reference=multiple_pool).fit(
            *calibration
        )
    multi_view_methods["FailureDetector"] = FailureDetector(multiple_pool, ood_prior=0).fit(
        *calibration
    )
    return [
        {name: score(X["logits"]) for name, score in logit_methods.items()}
        | {
            name: model.score_samples(X[anchor], predict_labels(X))
            for name, model in embedding_methods.items()
        }
        | {name: model.score_samples(X) for name, model in multi_view_methods.items()}
        for X in sets
    ]


def run_in_distribution(study: ExperimentData) -> None:
    """Table 1, and the curves of its first run."""
    runs = []
    for calibration, new in map(study.split_test_rows, study.calibrations):
        runs.append((new, *score_with_every_method(study, calibration, [new.X])))
    rows = [
        [name, format_mean_and_std([compute_auroc(new, scores[name]) for new, scores in runs])]
        for name in runs[0][1]
    ]
    accuracy = np.mean(predict_labels(study.test.X) == study.test.y)
    write_table(study.output / "table1.md", ["Method", f"AUROC ({accuracy:.1%} accuracy)"], rows)

    new, scores = runs[0]
    for display, name, ax in [
        (plot.RiskCoverageDisplay, "risk_coverage", create_axes()),
        (plot.ReliabilityDisplay, "reliability", create_axes((5, 5))),
    ]:
        for method in ("MSP", SINGLE, "FailureDetector"):
            display.from_predictions(
                predict_labels(new.X) == new.y, scores[method], name=method, ax=ax
            )
        ax.figure.savefig(study.output / f"{name}.png")


def run_under_shift(study: ExperimentData, shifts: Mapping[str, Shift]) -> None:
    """Table 2. Calibration uses clean rows, none of them the original of a shifted one."""
    sets = {name: Split(shift.X, shift.y) for name, shift in shifts.items()}
    if len(originals := find_original_rows(shifts)):
        sets = {"their originals": study.test.take(originals)} | sets
    runs = [
        score_with_every_method(study, study.test.take(rows), (X for X, _ in sets.values()))
        for rows in study.calibrations
    ]
    rows = [
        [method]
        + [
            format_mean_and_std([compute_auroc(new, run[index][method]) for run in runs])
            for index, new in enumerate(sets.values())
        ]
        for method in runs[0][0]
    ]
    header = [
        f"{name} ({np.mean(predict_labels(X) == y):.1%} accuracy)" for name, (X, y) in sets.items()
    ]
    write_table(study.output / "table2.md", ["Method", *header], rows)


def find_original_rows(shifts: Mapping[str, Shift]) -> np.ndarray:
    index_arrays = [
        shift.original_indices for shift in shifts.values() if shift.original_indices is not None
    ]
    return np.unique(np.concatenate([np.empty(0, int), *index_arrays]))


def compute_calibrated_aurocs(
    study: ExperimentData, agreement: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the mean AUROC at each k, and at the k that each run's calibration rows choose.

    ``agreement`` has shape (n_test, n_k), so that one search serves all runs.
    """
    results = np.empty((len(study.calibrations), 2, agreement.shape[1]))
    for index, column in enumerate(agreement.T):
        scored_study = study._replace(
            test=Split(study.test.X.assign(agreement=column), study.test.y)
        )
        for run, splits in enumerate(map(scored_study.split_test_rows, study.calibrations)):
            scaler = AgreementTemperatureScaler("agreement").fit(*splits[0])
            results[run, :, index] = [
                compute_auroc(split, scaler.score_samples(split.X)) for split in splits
            ]
    tuned_auroc = [
        test_aurocs[calibration_aurocs.argmax()] for calibration_aurocs, test_aurocs in results
    ]
    return results[:, 1].mean(axis=0), float(np.mean(tuned_auroc))


def compute_softmax_auroc(study: ExperimentData) -> float:
    runs = map(study.split_test_rows, study.calibrations)
    return float(
        np.mean([compute_auroc(new, metrics.max_softmax(new.X["logits"])) for _, new in runs])
    )


def compute_knn_accuracy(
    study: ExperimentData, distances: np.ndarray, neighbor_indices: np.ndarray
) -> float:
    votes = np.zeros((len(neighbor_indices), study.pool.y.max() + 1))
    np.add.at(
        votes,
        (np.arange(len(neighbor_indices))[:, None], study.pool.y[neighbor_indices]),
        np.exp(-distances / 0.07),
    )
    return 100 * np.mean(votes.argmax(axis=1) == study.test.y)


def compare_models(study: ExperimentData) -> None:
    """Figures 1, 3 and 4: the gain from each foundation model, and their correlations."""
    grid = get_k_grid(len(study.pool.y))
    X, y = study.test
    scorer = LatentAgreementScorer(grid[0]).fit(study.pool.X)
    agreement = scorer.transform_grid(X, grid)
    msp_auroc = compute_softmax_auroc(study)
    distances, neighbor_indices = scorer.kneighbors(X, min(20, grid[-1]))
    points = {
        name: (
            compute_knn_accuracy(study, distances[name], neighbor_indices[name]),
            compute_calibrated_aurocs(study, agreement[:, :, index])[1] - msp_auroc,
        )
        for index, name in enumerate(study.foundations)
    }
    rows = [[name, *point] for name, point in points.items()]
    rows.append(
        ["all together", np.nan, compute_calibrated_aurocs(study, agreement.mean(2))[1] - msp_auroc]
    )
    write_table(study.output / "models.md", ["Model", "kNN accuracy", "AUROC over MSP"], rows, 2)

    ax = create_axes()
    ax.scatter(*np.transpose(list(points.values())))
    for name, point in points.items():
        ax.annotate(name, point, (0, 6), textcoords="offset points", ha="center", parse_math=False)
    ax.axhline(0, color="0.5", linestyle="--", linewidth=1)
    ax.set(xlabel="kNN accuracy (%)", ylabel="Failure AUROC over MSP (points)")
    ax.margins(0.15)
    ax.figure.savefig(study.output / "figure3.png")

    agreement_at_k50 = agreement[:, min(GRID.index(50), len(grid) - 1)]
    ax = create_axes()
    for name, column in zip(study.foundations, agreement_at_k50.T, strict=True):
        plot.AccuracyByAgreementDisplay.from_predictions(
            predict_labels(X) == y, column, name=name, ax=ax
        )
    ax.figure.savefig(study.output / "figure1.png")
    display = plot.AgreementMatrixDisplay.from_predictions(
        agreement_at_k50, scorer.pairs_, statistic="correlation", ax=create_axes((5.5, 4.2))
    )
    display.figure_.savefig(study.output / "figure4.png")


def vary_k_and_pool_size(study: ExperimentData) -> None:
    """Table 7 and Figure 6, with the best foundation model."""
    pool_size = len(study.pool.y)
    names = [study.anchor, study.foundations[0]]
    order = np.random.default_rng(0).permutation(pool_size)
    grid = get_k_grid(pool_size)
    rows = []
    ax = create_axes()
    for size in [*(size for size in POOL_SIZES if size < 0.9 * pool_size), pool_size]:
        scorer = LatentAgreementScorer(grid[0], views=names).fit(study.pool.X[order[:size]])
        aurocs_by_k, tuned_auroc = compute_calibrated_aurocs(
            study, scorer.transform_grid(study.test.X, grid)[:, :, 0]
        )
        rows.append([size, tuned_auroc, *aurocs_by_k])
        ax.plot(grid, aurocs_by_k, marker="o", label=f"pool of {size:,}")
    header = ["Pool", "k chosen", *(f"k = {k}" for k in grid)]
    write_table(study.output / "table7.md", header, rows, 2)
    ax.axhline(compute_softmax_auroc(study), color="0.5", linestyle="--", linewidth=1, label="MSP")
    ax.set(xscale="log", xlabel="k", ylabel="Failure AUROC (%)")
    ax.set_xticks(grid, map(str, grid))
    ax.legend()
    ax.figure.savefig(study.output / "figure6.png")


def compare_measures(study: ExperimentData) -> None:
    """Table 8, with the best foundation model."""
    grid = get_k_grid(len(study.pool.y), MAX_MEASURE_K)
    rows: list[list[object]] = [["MSP", compute_softmax_auroc(study)]]
    for measure in ("spearman", "cka", "cka_rbf", "jaccard", "ndcg_full", "ndcg"):
        scorer_class = NeighborhoodAgreement if measure == "jaccard" else LatentAgreementScorer
        scorer = scorer_class(grid[0], views=[study.anchor, study.foundations[0]], measure=measure)
        agreement = scorer.fit(study.pool.X).transform_grid(study.test.X, grid)[:, :, 0]
        rows.append([measure, compute_calibrated_aurocs(study, agreement)[1]])
    write_table(study.output / "table8.md", ["Measure", "AUROC"], rows, 2)


def prepare_study(
    options: argparse.Namespace, pool: Split, test: Split, shifts: Mapping[str, Shift]
) -> tuple[ExperimentData, dict[str, Shift]]:
    """Keep the views that all the sets have. Where one lacks logits, a probe is the classifier."""
    sets = [pool.X, test.X, *(shift.X for shift in shifts.values())]
    shared_names = [name for name in pool.X.embedding_names if all(name in X for X in sets)]
    has_logits = all("logits" in X and options.anchor in X for X in sets)
    anchor = options.anchor if has_logits else options.probe or options.anchor
    others = [
        name
        for name in options.foundations or shared_names
        if name in shared_names and name != anchor
    ]
    if anchor not in shared_names or not others:
        raise SystemExit(
            f"{'--own' if has_logits else '--probe (a set has no logits)'} must name one of "
            f"two or more views that all sets share, got {anchor!r} and shared {shared_names}."
        )
    if not has_logits:
        print(f"The classifier is a linear probe on {anchor}.\n")
        probe = make_pipeline(Normalizer(), LogisticRegression(C=10, max_iter=1000))
        probe.fit(pool.X[anchor].astype(np.float32), pool.y)
        sets = [X.assign(logits=probe.decision_function(X[anchor].astype(float))) for X in sets]
    pool_X, test_X, *shifted = (X.select([anchor, *others, "logits"]) for X in sets)
    available_rows = np.setdiff1d(np.arange(len(test.y)), find_original_rows(shifts))
    if options.calibration >= len(available_rows):
        raise SystemExit(
            f"--calibration must be below the {len(available_rows)} available test rows, got "
            f"{options.calibration}."
        )
    rng = np.random.default_rng(0)
    calibrations = [
        rng.choice(available_rows, options.calibration, False) for _ in range(options.runs)
    ]
    study = ExperimentData(
        Split(pool_X, pool.y), Split(test_X, test.y), calibrations, options.output
    )
    return study, {
        name: shifts[name]._replace(X=X) for name, X in zip(shifts, shifted, strict=True)
    }


def main(arguments: Sequence[str] | None = None) -> None:
    experiments = {
        "table1": run_in_distribution,
        "models": compare_models,
        "table7": vary_k_and_pool_size,
        "table8": compare_measures,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--own", dest="anchor", default="classifier", help="the view that produced logits.npy"
    )
    parser.add_argument("--foundations", nargs="+", help="the other views, best first")
    parser.add_argument(
        "--probe", help="the view to train a classifier on, for sets without logits"
    )
    parser.add_argument("--calibration", type=int, default=1000, help="calibration rows")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*experiments, "table2"])
    options = parser.parse_args(arguments)
    pool, test = load_splits(options.directory)
    requested = options.only or [*experiments, "table2"]
    if unknown := set(options.foundations or ()) - set(pool.X.embedding_names):
        parser.error(
            f"--foundations must be among {list(pool.X.embedding_names)}, got {sorted(unknown)}"
        )
    options.output.mkdir(parents=True, exist_ok=True)

    # Prepare Table 2 first, so that a missing --probe fails before the long experiments.
    shifts = load_shifts(options.directory) if "table2" in requested else {}
    shifted = prepare_study(options, pool, test, shifts) if shifts else None
    if selected := [experiments[name] for name in requested if name in experiments]:
        study, _ = prepare_study(options, pool, test, {})
        for experiment in selected:
            experiment(study)
    if shifted:
        run_under_shift(*shifted)


if __name__ == "__main__":
    main()
