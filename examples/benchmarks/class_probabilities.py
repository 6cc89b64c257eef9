"""Compare NeighborhoodCalibrator's probabilities with the stack's and temperature scaling's.

    python examples/benchmarks/class_probabilities.py DATA_ROOT [PART ...]

DATA_ROOT has the directories of ``common.SETTINGS``. The pool is the training rows, without labels.
The parts are probabilities, harm and time. By default all run.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    CALIBRATION_ROWS,
    SETTINGS,
    Setting,
    Split,
    Stack,
    load_setting,
)
from mapie.classification import SplitConformalClassifier
from out_of_distribution import print_pool_timings
from sklearn.base import BaseEstimator, ClassifierMixin

from rashomon_rep import AgreementTemperatureScaler, NeighborhoodCalibrator, Views, metrics

COVERAGE = 0.98
SPLIT_COUNT = 5
FEW_ROWS = 200
HARM_SCORED_ROWS = 2000
NOISE_WIDTH = 64


class PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """Passes probabilities to MAPIE as X, so that no method predicts twice."""

    def fit(self, proba: np.ndarray) -> PrecomputedClassifier:
        self.classes_ = np.arange(proba.shape[1])
        self.n_features_in_ = proba.shape[1]
        return self

    def predict_proba(self, proba: np.ndarray) -> np.ndarray:
        return proba

    def predict(self, proba: np.ndarray) -> np.ndarray:
        return proba.argmax(axis=1)


def compute_log_loss(proba: np.ndarray, y: np.ndarray) -> float:
    return -np.log(proba[np.arange(len(y)), y]).mean()


def measure_set_size(proba: np.ndarray, y: np.ndarray) -> float:
    """Return the mean size of MAPIE's LAC sets. Each half of the rows conformalizes the other."""
    sizes = []
    for first in (0, 1):
        conformal = SplitConformalClassifier(PrecomputedClassifier().fit(proba), COVERAGE)
        conformal.conformalize(proba[first::2], y[first::2])
        sizes.append(conformal.predict_set(proba[1 - first :: 2])[1].sum(axis=1).mean())
    return np.mean(sizes)


def predict_with_temperature(calibration: Split, X: Views) -> np.ndarray:
    scaling = metrics.TemperatureScaling().fit(calibration.X["logits"], calibration.y)
    return scaling.predict_proba(X["logits"])


def report_probabilities(root: Path) -> None:
    print(f"\nClass probabilities: the first {CALIBRATION_ROWS:,} test rows calibrate")
    print(f"{'':<44}{'accuracy':>9}{'log-loss':>10}{'/ stack':>9}{'ECE':>6}{'set size':>10}")
    for name in SETTINGS:
        setting = load_setting(root, name)
        calibration, (X, y) = setting.split()
        pool = setting.pool.X
        results = {"temperature": predict_with_temperature(calibration, X)} | {
            method: model.fit(*calibration).predict_proba(X)
            for method, model in (
                ("paper 2", AgreementTemperatureScaler(reference=pool)),
                ("stack", Stack(pool)),
                ("NeighborhoodCalibrator", NeighborhoodCalibrator(pool)),
            )
        }
        stack_loss = compute_log_loss(results["stack"], y)
        for method, proba in results.items():
            correct = proba.argmax(axis=1) == y
            loss = compute_log_loss(proba, y)
            ece = metrics.expected_calibration_error(correct, proba.max(axis=1))
            print(
                f"  {name:<18}{method:<24}{100 * correct.mean():>9.1f}{loss:>10.3f}"
                f"{loss / stack_loss:>9.3f}{100 * ece:>6.1f}{measure_set_size(proba, y):>10.2f}",
                flush=True,
            )


def replace_views_with_noise(setting: Setting) -> Setting:
    rng = np.random.default_rng(0)
    names = setting.pool.X.embedding_names[1:]
    pool, test = (
        Split(X.assign(**{name: rng.normal(size=(len(X), NOISE_WIDTH)) for name in names}), y)
        for X, y in (setting.pool, setting.test)
    )
    return Setting(pool, test)


def measure_max_loss_ratio(setting: Setting, calibration_size: int) -> float:
    """Return the calibrator's log-loss over temperature scaling's, on the worst random split."""
    ratios = []
    for seed in range(SPLIT_COUNT):
        calibration, scored = setting.split(calibration_size, seed)
        X, y = scored.take(slice(HARM_SCORED_ROWS))
        proba = NeighborhoodCalibrator(setting.pool.X).fit(*calibration).predict_proba(X)
        baseline = predict_with_temperature(calibration, X)
        ratios.append(compute_log_loss(proba, y) / compute_log_loss(baseline, y))
    return max(ratios)


def report_harm(root: Path) -> None:
    print(f"\nLog-loss / temperature scaling's, on the worst of {SPLIT_COUNT} splits")
    print(f"{'':<20}{'noise views':>12}{f'{FEW_ROWS} rows':>10}{'both':>8}")
    for name in SETTINGS:
        setting = load_setting(root, name)
        noisy = replace_views_with_noise(setting)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(no better than chance|too few errors)")
            noise, few_rows, both = (
                measure_max_loss_ratio(*case)
                for case in ((noisy, CALIBRATION_ROWS), (setting, FEW_ROWS), (noisy, FEW_ROWS))
            )
        print(f"  {name:<18}{noise:>12.3f}{few_rows:>10.3f}{both:>8.3f}", flush=True)


PARTS = frozendict(
    probabilities=report_probabilities,
    harm=report_harm,
    time=partial(print_pool_timings, estimator_class=NeighborhoodCalibrator),
)


def print_calibrator_tables(root: Path) -> None:
    for report in PARTS.values():
        report(root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.root)
