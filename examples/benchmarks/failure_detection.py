"""Compare FailureDetector with paper 2's method and the baselines.

    python examples/benchmarks/failure_detection.py DATA_DIRECTORY --views ANCHOR OTHER...
    python examples/benchmarks/failure_detection.py --simulate 100
    python examples/benchmarks/failure_detection.py --settings DATA_ROOT

--settings prints the tables on the five settings of common.py: out-of-distribution (OOD) inputs,
failure AUROC against the stack, class probabilities, and times on large pools.

With DATA_DIRECTORY, each figure is a mean over five random calibration sets drawn from the test
rows, and is measured on the other test rows. The pool is the training rows. Only the part
"temperature" has one fixed split: the first 1,000 test rows calibrate. These rows are all in
distribution, so the detector has ood_prior=0.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from class_probabilities import print_calibrator_tables
from common import Split, load_splits, measure_min_seconds
from out_of_distribution import print_ood_tables, print_pool_timings
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

from rashomon_rep import Views, metrics
from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.detection import FailureDetector

SPLIT_COUNT = 5
CALIBRATION_ROWS = 1000

SETTING_TABLES = {
    "calibrator": print_calibrator_tables,
    "ood": print_ood_tables,
    "time": print_pool_timings,
}

type Scores = dict[str, np.ndarray]


class Setting(NamedTuple):
    pool: Split
    test: Split
    reserved_count: int  # The leading test rows that are never scored.
    calibration_size: int = CALIBRATION_ROWS

    def make_splits(self) -> Iterator[tuple[Split, Split]]:
        for seed in range(SPLIT_COUNT):
            order = np.random.default_rng(seed).permutation(len(self.test.y))
            calibration, remaining = np.split(order, [self.calibration_size])
            yield (
                self.test.take(calibration),
                self.test.take(remaining[remaining >= self.reserved_count]),
            )

    def map_views(self, transform: Callable[[Views], Views]) -> Setting:
        pool, test = (Split(transform(X), y) for X, y in (self.pool, self.test))
        return self._replace(pool=pool, test=test)


def predict_labels(X: Views) -> np.ndarray:
    return X["logits"].argmax(axis=1)


def score_with_detector(pool: Split, calibration: Split, X: Views) -> Scores:
    return {
        "MSP": metrics.max_softmax(X["logits"]),
        "FailureDetector": FailureDetector(pool.X, ood_prior=0).fit(*calibration).score_samples(X),
    }


def score_with_paper_method(pool: Split, calibration: Split, X: Views) -> Scores:
    scaler = AgreementTemperatureScaler(reference=pool.X).fit(*calibration)
    return score_with_detector(pool, calibration, X) | {"paper 2": scaler.score_samples(X)}


def score_with_all_methods(pool: Split, calibration: Split, X: Views) -> Scores:
    scores = score_with_paper_method(pool, calibration, X)
    for function in (metrics.negative_entropy, metrics.negative_energy, metrics.max_logit):
        scores[function.__name__] = function(X["logits"])
    for baseline in (metrics.TemperatureScaling(), metrics.MaxLogitPNorm()):
        baseline.fit(calibration.X["logits"], calibration.y)
        scores[type(baseline).__name__] = baseline.score_samples(X["logits"])
    return scores | score_with_view_baselines(pool.X, predict_labels(pool.X), X)


def score_with_pool_labels(pool: Split, calibration: Split, X: Views) -> Scores:
    detector = FailureDetector(pool.X, reference_labels=pool.y, ood_prior=0).fit(*calibration)
    return {"FailureDetector": detector.score_samples(X)} | score_with_view_baselines(*pool, X)


def score_with_view_baselines(pool: Views, labels: np.ndarray, X: Views) -> Scores:
    return {
        f"{type(baseline).__name__}, {name}": baseline.fit(pool[name], labels).score_samples(
            X[name], predict_labels(X)
        )
        for baseline in (metrics.TrustScore("cosine"), metrics.PrototypeScore())
        for name in pool.embedding_names
    }


def report_auroc(
    title: str,
    setting: Setting,
    compute_scores: Callable[[Split, Split, Views], Scores] = score_with_detector,
) -> None:
    results = defaultdict(list)
    for calibration, (X, y) in setting.make_splits():
        for name, confidence in compute_scores(setting.pool, calibration, X).items():
            outcomes = predict_labels(X) == y, confidence
            results[name].append([metrics.failure_auroc(*outcomes), metrics.aurc(*outcomes)])
    print(f"\n{title:<52}{'AUROC':>7}{'sd':>6}{'AURC':>7}{'misranked / ours':>18}")
    detector_error = 1 - np.mean(results["FailureDetector"], axis=0)[0]
    for name, values in sorted(results.items(), key=lambda item: -np.mean(item[1], axis=0)[0]):
        auroc, aurc = np.mean(values, axis=0)
        auroc_std = np.std(values, axis=0)[0]
        cells = f"{100 * auroc:>7.2f}{100 * auroc_std:>6.2f}{100 * aurc:>7.2f}"
        print(f"  {name:<50}{cells}{(1 - auroc) / detector_error:>18.2f}", flush=True)


def report_temperatures(setting: Setting) -> None:
    (X, y), (X_new, y_new) = (
        setting.test.take(rows) for rows in (slice(CALIBRATION_ROWS), slice(CALIBRATION_ROWS, None))
    )
    logits = X_new["logits"].astype(np.float64)
    results = {
        "softmax": softmax(logits, axis=1),
        "plain temperature": metrics.TemperatureScaling().fit(X["logits"], y).predict_proba(logits),
    }
    for link in ("inverse", "direct"):
        scaler = AgreementTemperatureScaler(reference=setting.pool.X, link=link).fit(X, y)
        results[f"link={link}, k={scaler.n_neighbors_}"] = scaler.predict_proba(X_new)
    print(f"\n{'':<24}{'accuracy':>9}{'AUROC':>8}{'log-loss':>10}{'ECE':>8}")
    for name, proba in results.items():
        outcomes = proba.argmax(axis=1) == y_new, proba.max(axis=1)
        print(
            f"{name:<24}{outcomes[0].mean():>9.3f}{100 * metrics.failure_auroc(*outcomes):>8.2f}"
            f"{log_loss(y_new, proba, labels=range(proba.shape[1])):>10.3f}"
            f"{metrics.expected_calibration_error(*outcomes):>8.3f}"
        )


def report_unseen_pool(setting: Setting) -> None:
    pool_size = len(setting.test.y) // 3
    unseen, remaining = (
        setting.test.take(slice(pool_size)),
        setting.test.take(slice(pool_size, None)),
    )
    accuracy = np.mean(predict_labels(unseen.X) == unseen.y)
    title = f"Pool of {pool_size:,} test rows, {accuracy:.1%} accuracy"
    report_auroc(
        title,
        Setting(unseen, remaining, setting.reserved_count - pool_size),
        score_with_paper_method,
    )


def report_robustness(setting: Setting, probe_view: str | None) -> None:
    rng = np.random.default_rng(0)
    others = setting.pool.X.embedding_names[1:]
    noise_setting = setting.map_views(
        lambda X: X.assign(**{name: rng.normal(size=(len(X), 128)) for name in others})
    )
    report_auroc("200 calibration rows", setting._replace(calibration_size=200))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no better than chance")
        report_auroc("Noise as the other views", noise_setting)
        report_auroc(
            "Noise, and 200 calibration rows", noise_setting._replace(calibration_size=200)
        )
    if probe_view:

        def get_features(X: Views) -> np.ndarray:
            return normalize(X[probe_view].astype(np.float32))

        probe = LogisticRegression(alpha=1 / 30, max_iter=500).fit(
            get_features(setting.pool.X), setting.pool.y
        )
        probe_setting = setting.map_views(
            lambda X: X.assign(logits=probe.decision_function(get_features(X)))
        )
        accuracy = np.mean(predict_labels(probe_setting.test.X) == probe_setting.test.y)
        report_auroc(f"A probe on {probe_view}, {accuracy:.1%} accuracy", probe_setting)
        report_auroc(
            "The probe, and 200 calibration rows", probe_setting._replace(calibration_size=200)
        )


def measure_coverage_and_risk(detector: FailureDetector, new: Split) -> tuple[float, float, float]:
    """Return the coverage, the maximum coverage within max_risk, and the accepted rows' risk."""
    correct = predict_labels(new.X) == new.y
    table = detector.diagnose_predictions(new.X)
    coverage, risk, _ = metrics.risk_coverage_curve(correct, table["correct_proba"])
    accepted = ~table["is_flagged"]
    max_coverage = coverage.max(where=risk <= detector.max_risk, initial=0)
    return accepted.mean(), max_coverage, np.sum(accepted & ~correct) / max(1, accepted.sum())


def print_risks(results: list[tuple[float, float, float]], max_risk: float) -> None:
    coverages, max_coverage, risks = np.transpose(results)
    print(
        f"\nmax_risk={max_risk:.4f}, 2,000 calibration rows: accepts {coverages.mean():.1%}, which "
        f"is {coverages.mean() / max_coverage.mean():.1%} of the best in hindsight. "
        f"The error rate is {risks.mean():.4f}, and exceeds max_risk in "
        f"{np.sum(risks > max_risk)} of {len(risks)} runs."
    )


def report_risk(setting: Setting) -> None:
    max_risk = np.mean(predict_labels(setting.test.X) != setting.test.y) / 2
    detector = FailureDetector(setting.pool.X, max_risk=max_risk, ood_prior=0)
    split_pairs = setting._replace(calibration_size=2000).make_splits()
    print_risks(
        [
            measure_coverage_and_risk(detector.fit(*calibration), new)
            for calibration, new in split_pairs
        ],
        max_risk,
    )


def simulate_risk(run_count: int, ood_fraction: float) -> None:
    """Draw independent calibration sets, and integrate each run's risk over 4,000 new rows."""
    rng = np.random.default_rng(0)
    # The last of the six Gaussian clusters is out of distribution, and has no logit.
    priors = np.append(np.full(5, (1 - ood_fraction) / 5), ood_fraction)

    def draw_rows(row_count: int) -> Split:
        y = rng.choice(6, row_count, p=priors)
        anchor, other = (
            3 * np.eye(6)[y] + rng.normal(0, noise, (len(y), 6)) for noise in (1.2, 1.5)
        )
        return Split(Views(anchor=anchor, other=other, logits=anchor[:, :5]), y)

    def draw_new_rows(row_count: int) -> tuple[Views, np.ndarray]:
        """Return rows, and the exact probability that the classifier is incorrect on each."""
        X = draw_rows(row_count).X
        joint = priors * softmax(3 * (X["anchor"] / 1.2**2 + X["other"] / 1.5**2), axis=1)
        return X, 1 - joint[np.arange(len(X)), predict_labels(X)] / joint.sum(axis=1)

    pool = draw_rows(1000)
    pool = pool.take(pool.y < 5)
    max_risk = draw_new_rows(200_000)[1].mean() / 2
    results = []
    for run in range(run_count):
        calibration = draw_rows(2000)
        detector = FailureDetector(pool.X, max_risk=max_risk, ood_label=5, random_state=run)
        detector.fit(*calibration)
        # The sampling error of one shared test set would bias all runs alike.
        X, error_proba = draw_new_rows(4000)
        table = detector.diagnose_predictions(X)
        risks = np.cumsum(error_proba[np.argsort(-table["correct_proba"])]) / np.arange(
            1, len(X) + 1
        )
        accepted = ~table["is_flagged"]
        risk = error_proba[accepted].sum() / max(1, accepted.sum())
        results.append((accepted.mean(), np.mean(risks <= max_risk), risk))
    print_risks(results, max_risk)


def report_time(setting: Setting) -> None:
    calibration, new = next(setting.make_splits())
    print()
    for model in (
        FailureDetector(setting.pool.X),
        AgreementTemperatureScaler(reference=setting.pool.X),
    ):
        jobs = {
            "fit": partial(model.fit, *calibration),
            "1,000 rows": partial(model.score_samples, new.X[:1000]),
            "one row": partial(model.score_samples, new.X[:1]),
        }
        times = (
            f"{job} {1000 * seconds:.1f} ms" for job, seconds in measure_min_seconds(jobs).items()
        )
        print(f"{type(model).__name__}: {', '.join(times)}")


def main() -> None:
    parts = ["temperature", "baselines", "labels", "unseen", "harm", "risk", "time"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", nargs="?", help="row-aligned .npy files")
    parser.add_argument("--views", nargs="+", help="the classifier's view, then the others")
    parser.add_argument("--probe", help="one of the views, on which to train a stronger classifier")
    parser.add_argument("--reserved", type=int, default=0, help="leading test rows never to score")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--simulate", type=int, metavar="RUNS", help="test the max_risk guarantee")
    parser.add_argument("--settings", type=Path, metavar="DATA_ROOT", help="the five settings")
    parser.add_argument("--tables", nargs="+", choices=SETTING_TABLES, default=SETTING_TABLES)
    arguments = parser.parse_args()
    if arguments.settings:
        for name in arguments.tables:
            SETTING_TABLES[name](arguments.settings)
        return
    if arguments.simulate:
        for ood_fraction in (0, 0.05):
            print(f"\n{ood_fraction:.0%} of the calibration rows and new rows are OOD.", end="")
            simulate_risk(arguments.simulate, ood_fraction)
        return
    if not (arguments.directory and arguments.views):
        parser.error("either directory and --views, --settings or --simulate is required")
    setting = Setting(*load_splits(arguments.directory), arguments.reserved)
    setting = setting.map_views(lambda X: X.select([*arguments.views, "logits"]))
    jobs = {
        "temperature": partial(report_temperatures, setting),
        "baselines": partial(report_auroc, "Without pool labels", setting, score_with_all_methods),
        "labels": partial(report_auroc, "With pool labels", setting, score_with_pool_labels),
        "unseen": partial(report_unseen_pool, setting),
        "harm": partial(report_robustness, setting, arguments.probe),
        "risk": partial(report_risk, setting),
        "time": partial(report_time, setting),
    }
    for part in arguments.parts:
        jobs[part]()


if __name__ == "__main__":
    main()
