"""The detector's tables on the five settings, which ``failure_detection.py --settings`` prints.

The pool is the training rows, without labels. The first 1,000 test rows calibrate.
"""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    SETTINGS,
    Setting,
    Split,
    Stack,
    load_open_set_setting,
    load_setting,
    make_mixup_rows,
    measure_min_seconds,
)

from rashomon_rep import FailureDetector, Views, metrics

OPEN_SET_NAME = "banking77, 17 classes removed"
OOD_PRIORS = (0.0, 0.01, 0.1)
LABELED_OOD_ROWS = 100
POOL_SIZES = (25_000, 50_000, 100_000)

type Column = dict[str, float]


def print_table(title: str, columns: Mapping[str, Column], decimals: int = 1) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        cells = (f"{column[row]:.{decimals}f}" for column in columns.values())
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


def compute_auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    is_positive = np.arange(len(positive) + len(negative)) < len(positive)
    return 100 * metrics.failure_auroc(is_positive, np.append(positive, negative))


def measure_failure_auroc(setting: Setting) -> Column:
    calibration, (X, y) = setting.split()
    predicted = X["logits"].argmax(axis=1)
    stack_proba = Stack(setting.pool.X).fit(*calibration).predict_proba(X)
    scores = {
        "softmax": metrics.softmax_log_odds(X["logits"]),
        "stack": stack_proba[np.arange(len(y)), predicted],
    }
    terms = FailureDetector(setting.pool.X).fit(*calibration).explain(X)
    # The other terms add up to the log-odds with ood_prior=0, less a constant.
    scores["`ood_prior=0`"] = sum(values for name, values in terms.items() if name != "ood")
    scores["**default**"] = sum(terms.values())
    correct = predicted == y
    return {name: 100 * metrics.failure_auroc(correct, values) for name, values in scores.items()}


def measure_ood_baselines(pool: Views, X: Views, ood: Views) -> Column:
    labels = pool["logits"].argmax(axis=1)
    aurocs = {"energy": compute_auroc(*(metrics.negative_energy(Z["logits"]) for Z in (X, ood)))}
    for name, baseline in (
        ("nearest neighbor, best view", metrics.NearestNeighborScore()),
        ("relative Mahalanobis, best view", metrics.RelativeMahalanobisScore()),
    ):
        by_view = []
        for view in pool.embedding_names:
            baseline.fit(pool[view], labels)
            by_view.append(compute_auroc(*(baseline.score_samples(Z[view]) for Z in (X, ood))))
        aurocs[name] = max(by_view)
    return aurocs


def measure_ood_detection(setting: Setting) -> tuple[Column, Column]:
    """Return the OOD AUROC of each method, and the effect of ``ood_prior`` on the flags."""
    calibration, (X, y) = setting.split()
    pool, ood = setting.pool.X, setting.ood
    aurocs = measure_ood_baselines(pool, X, ood)
    correct = X["logits"].argmax(axis=1) == y
    flags = {}
    for prior in OOD_PRIORS:
        detector = FailureDetector(pool, ood_prior=prior).fit(*calibration)
        known, unknown = map(detector.diagnose_predictions, (X, ood))
        scores = known["correct_proba"]
        flags |= {
            f"{prior:g}: OOD rows accepted, %": 100 * np.mean(~unknown["is_flagged"]),
            f"{prior:g}: correct rows flagged, %": 100 * np.mean(known["is_flagged"][correct]),
            f"{prior:g}: failure AUROC": compute_auroc(scores[correct], scores[~correct]),
        }
    aurocs["**`ood_proba`**"] = compute_auroc(unknown["ood_proba"], known["ood_proba"])

    labeled = concatenate_splits(
        [calibration, Split(ood[:LABELED_OOD_ROWS], np.full(LABELED_OOD_ROWS, -1))]
    )
    detector = FailureDetector(pool, ood_label=-1).fit(*labeled)
    ood_proba = (detector.diagnose_predictions(Z)["ood_proba"] for Z in (ood[LABELED_OOD_ROWS:], X))
    aurocs[f"`ood_proba`, {LABELED_OOD_ROWS} of the OOD rows in `fit`"] = compute_auroc(*ood_proba)
    return aurocs, flags


def concatenate_splits(splits: Iterable[Split]) -> Split:
    views, labels = zip(*splits, strict=True)
    X = Views({name: np.concatenate([part[name] for part in views]) for name in views[0].names})
    return Split(X, np.concatenate(labels))


def print_ood_tables(root: Path) -> None:
    settings = {name: load_setting(root, name) for name in SETTINGS}
    aurocs = {name: measure_failure_auroc(setting) for name, setting in settings.items()}
    print_table("Failure AUROC", aurocs, decimals=2)
    settings[OPEN_SET_NAME] = load_open_set_setting(root)
    with warnings.catch_warnings():
        # A batch of OOD rows alone can resemble the output of another encoder.
        warnings.filterwarnings("ignore", "View .* of X is unrelated")
        results = {
            name: measure_ood_detection(setting)
            for name, setting in settings.items()
            if setting.ood is not None
        }
    print_table("OOD AUROC", {name: aurocs for name, (aurocs, _) in results.items()})
    print_table("`ood_prior`", {name: flags for name, (_, flags) in results.items()}, decimals=2)


def print_pool_timings(root: Path, estimator_class: type = FailureDetector) -> None:
    """Time mixup pools of cifar100. Earlier releases can run this too, for comparison."""
    setting = load_setting(root, "cifar100")
    calibration, (X, _) = setting.split()
    rows = Views(
        {name: make_mixup_rows(view, max(POOL_SIZES)) for name, view in setting.pool.X.items()}
    )
    columns = {}
    for size in POOL_SIZES:
        estimator = estimator_class(rows[:size])
        calls = {
            "`fit`, 1,000 rows": partial(estimator.fit, *calibration),
            "`score_samples`, 1,000 rows": partial(estimator.score_samples, X[:1000]),
        }
        seconds = measure_min_seconds(calls, repeats=2)
        columns[f"{size:,}"] = {name: 1000 * value for name, value in seconds.items()}
    print_table(f"`{estimator_class.__name__}`: milliseconds, by pool size", columns, decimals=0)
