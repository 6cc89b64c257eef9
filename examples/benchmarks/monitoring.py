"""Measure estimate_performance and add_reference.

    python examples/benchmarks/monitoring.py DATA_ROOT [--parts estimates alarms feedback speed]

The pool is the training rows, without labels. Batches have 1,000 rows, and share none with the
1,000 calibration rows. ATC is average thresholded confidence (Garg et al., 2022).
"""

import argparse
import copy
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    CALIBRATION_ROWS,
    SETTINGS,
    Setting,
    Split,
    load_open_set_setting,
    load_setting,
    make_mixup_rows,
    measure_min_seconds,
)
from scipy.stats import binomtest

from rashomon_rep import Views
from rashomon_rep.detection import FailureDetector
from rashomon_rep.detection.performance_intervals import compute_labeled_interval
from rashomon_rep.metrics import TemperatureScaling

BATCH_ROWS = 1000
LABEL_COUNT = 100
OPEN_SET = "banking77-open"
OOD_LABEL = -1


def load_named_setting(root: Path, name: str) -> Setting:
    return load_open_set_setting(root) if name == OPEN_SET else load_setting(root, name)


def join_splits(first: Split, second: Split) -> Split:
    X = Views({name: np.concatenate([rows, second.X[name]]) for name, rows in first.X.items()})
    return Split(X, np.concatenate([first.y, second.y]))


def is_correct(split: Split) -> np.ndarray:
    return split.X["logits"].argmax(axis=1) == split.y


def make_batches(
    root: Path, name: str, setting: Setting, scored: Split, rng: np.random.Generator
) -> Iterator[tuple[str, Split]]:
    clean = scored.take(rng.permutation(len(scored.y))[:BATCH_ROWS])
    yield "no drift", clean
    weights = rng.dirichlet(np.ones(scored.y.max() + 1))[scored.y]
    rows = rng.choice(len(weights), BATCH_ROWS, replace=False, p=weights / weights.sum())
    yield "class frequencies", scored.take(rows)
    if name == "cifar10-strong":
        for corruption in ("noise", "blur"):
            labels = setting.test.y[-BATCH_ROWS:]
            yield corruption, Split(load_setting(root, name, corruption).ood, labels)
    if setting.ood is not None:
        rows = rng.permutation(len(setting.ood))[: BATCH_ROWS // 5]
        ood = Split(setting.ood[rows], np.full(len(rows), OOD_LABEL))
        yield "20% OOD", join_splits(clean.take(slice(len(rows), None)), ood)


def measure_labeled_intervals(
    proba: np.ndarray, correct: np.ndarray, rng: np.random.Generator
) -> list[float]:
    """Return the coverage and width of the 90% interval, and the width of Wilson's."""
    samples = [rng.choice(len(proba), LABEL_COUNT, replace=False) for _ in range(300)]
    _, low, high = np.transpose(
        [compute_labeled_interval(proba, rows, correct[rows], 0.9) for rows in samples]
    )
    tests = [binomtest(correct[rows].sum(), LABEL_COUNT) for rows in samples[:30]]
    wilson = np.diff([test.proportion_ci(0.9, "wilson") for test in tests])
    is_covered = (low <= correct.mean()) & (correct.mean() <= high)
    return [is_covered.mean(), np.mean(high - low), wilson.mean()]


def report_estimates(root: Path, split_count: int) -> None:
    print(f"\nMeans over {split_count} calibration sets, in points; the largest drift p-value")
    print(f"{'':44}{'absolute error':^24}{f'{LABEL_COUNT} labels':^24}")
    titles = "truth", "conf.", "ATC", "ours", "covered", "width", "Wilson", "p-value"
    print(f"{'':36}" + "".join(f"{title:>8}" for title in titles))
    drifted = []
    for name in (*SETTINGS, OPEN_SET):
        setting, results = load_named_setting(root, name), defaultdict(list)
        # The corrupted batches are copies of the last test rows, which must not calibrate.
        usable_count = len(setting.test.y) - BATCH_ROWS * (name == "cifar10-strong")
        for seed in range(split_count):
            usable = setting._replace(test=setting.test.take(slice(usable_count)))
            calibration, scored = usable.split(seed=seed)
            detector = FailureDetector(setting.pool.X).fit(*calibration)
            scaler = TemperatureScaling().fit(calibration.X["logits"], calibration.y)
            confidence = scaler.score_samples(calibration.X["logits"])
            threshold = np.quantile(confidence, 1 - is_correct(calibration).mean())
            rng = np.random.default_rng(seed)
            for kind, batch in make_batches(root, name, setting, scored, rng):
                correct, confidence = is_correct(batch), scaler.score_samples(batch.X["logits"])
                estimate = detector.estimate_performance(batch.X)
                estimates = [confidence.mean(), np.mean(confidence > threshold), estimate.accuracy]
                errors = np.abs(estimates - correct.mean())
                intervals = measure_labeled_intervals(detector.score_samples(batch.X), correct, rng)
                results[kind].append([correct.mean(), *errors, *intervals, estimate.drift_p_value])
        for kind, values in results.items():
            means = 100 * np.mean(values, axis=0)[:-1]
            cells = "".join(f"{mean:8.1f}" for mean in means)
            print(f"{name:18}{kind:18}{cells}{np.max(values, axis=0)[-1]:8.1g}", flush=True)
            if kind in ("noise", "blur", "20% OOD") and name != OPEN_SET:
                drifted.append(means)
    print(f"{'mean of the drifted image batches':36}", end="")
    print("".join(f"{mean:8.1f}" for mean in np.mean(drifted, axis=0)))


def report_false_alarms(root: Path, split_count: int) -> None:
    print(f"\nClean batches: 2 for each of {split_count} calibration sets, all of 500 rows")
    print(f"{'':20}{'p < 0.01':>9}{'p < 0.1':>9}{'covered':>9}")
    for name in ("cifar10-strong", "cifar100", "banking77-weak"):
        setting, outcomes = load_setting(root, name), []
        for seed in range(split_count):
            calibration, scored = setting.split(500, seed=100 + seed)
            detector = FailureDetector(setting.pool.X[:2000]).fit(*calibration)
            for batch in (scored.take(slice(500)), scored.take(slice(500, 1000))):
                estimate, truth = detector.estimate_performance(batch.X), is_correct(batch).mean()
                is_covered = estimate.accuracy_low <= truth <= estimate.accuracy_high
                outcomes.append([*np.less(estimate.drift_p_value, [0.01, 0.1]), is_covered])
        cells = "".join(f"{rate:9.1%}" for rate in np.mean(outcomes, axis=0))
        print(f"  {name:18}{cells}", flush=True)


def perturb_rows(X: Views, rng: np.random.Generator) -> Views:
    """Add noise to each embedding, with a tenth of the variance of its columns."""
    views = {name: X[name].astype(np.float32) for name in X.embedding_names}
    noise = {name: rng.normal(0, rows.std(axis=0), rows.shape) for name, rows in views.items()}
    return X.assign(**{name: rows + 0.1**0.5 * noise[name] for name, rows in views.items()})


def report_feedback(root: Path) -> None:
    print("\nFlagged, before -> after adding the accepted errors among 1,000 rows")
    print(f"{'':20}{'added':>6}{'same rows':>16}{'with noise':>16}{'other correct':>16}")
    for name in SETTINGS:
        setting = load_setting(root, name)
        calibration, scored = setting.split()
        reviewed, others = scored.take(slice(BATCH_ROWS)), scored.take(slice(-BATCH_ROWS, None))
        detector = FailureDetector(setting.pool.X).fit(*calibration)
        errors = reviewed.take(~is_correct(reviewed) & ~detector.predict(reviewed.X))
        updated = copy.copy(detector).add_reference(*errors)
        noisy = perturb_rows(errors.X, np.random.default_rng(0))
        cells = [
            f"{detector.predict(X).mean():.1%} -> {updated.predict(X).mean():.1%}"
            for X in (errors.X, noisy, others.X[is_correct(others)])
        ]
        print(f"  {name:18}{len(errors.y):6}" + "".join(f"{c:>16}" for c in cells), flush=True)

    setting = load_open_set_setting(root)
    calibration, scored = setting.split()
    detector = FailureDetector(setting.pool.X, ood_label=OOD_LABEL).fit(*calibration)
    updated = copy.copy(detector).add_reference(setting.ood[:100], np.full(100, OOD_LABEL))
    print(f"Flagged, before -> after adding 100 OOD rows to {OPEN_SET}")
    for title, X in (("other OOD", setting.ood[100:]), ("correct", scored.X[is_correct(scored)])):
        print(f"  {title:18}{detector.predict(X).mean():.1%} -> {updated.predict(X).mean():.1%}")


def report_speed(root: Path) -> None:
    print("\n100 rows into a pool of 100,000, in seconds")
    for name in ("cifar10-strong", "banking77-weak"):
        setting = load_setting(root, name)
        pool = Views(
            {view: make_mixup_rows(rows, 100_000) for view, rows in setting.pool.X.items()}
        )
        for max_risk, row_count in ((None, CALIBRATION_ROWS), (0.05, 2 * CALIBRATION_ROWS)):
            calibration, scored = setting.split(row_count)
            detector = FailureDetector(pool, max_risk=max_risk)
            calls = {
                "fit": partial(detector.fit, *calibration),
                "add": lambda d=detector, s=scored: copy.copy(d).add_reference(*s.take(slice(100))),
            }
            fit, add = measure_min_seconds(calls, 2).values()
            title = f"{name}, max_risk={max_risk}"
            print(
                f"  {title:32}fit {fit:.2f}, add_reference {add:.3f}: {add / fit:.1%}", flush=True
            )


def main() -> None:
    parts = "estimates", "alarms", "feedback", "speed"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--splits", type=int, default=2, help="calibration sets for the estimates")
    parser.add_argument("--alarm-splits", type=int, default=15)
    arguments = parser.parse_args()
    # A few test rows of Banking77 duplicate training rows.
    warnings.filterwarnings("ignore", ".* calibration rows are ")
    start = time.perf_counter()
    if "estimates" in arguments.parts:
        report_estimates(arguments.root, arguments.splits)
    if "alarms" in arguments.parts:
        report_false_alarms(arguments.root, arguments.alarm_splits)
    if "feedback" in arguments.parts:
        report_feedback(arguments.root)
    if "speed" in arguments.parts:
        report_speed(arguments.root)
    print(f"\nTotal: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
