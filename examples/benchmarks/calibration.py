"""Time calibration, failure detection and the metrics on synthetic data.

    python examples/benchmarks/calibration.py [PART ...]

The parts are scaler, forms, logits, metrics and pools. By default all run.
"""

import argparse
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from common import Call, print_timings
from scipy.special import softmax

from rashomon_rep import AgreementTemperatureScaler, FailureDetector, Views, metrics

LOGIT_SHAPES = ((10_000, 1000), (200_000, 20))
POOL_WIDTH = 128
POOL_CLASS_COUNT = 100


@cache
def make_logits(row_count: int, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 logits, scores that determine their true temperature, and labels."""
    rng = np.random.default_rng(0)
    scores = rng.random(row_count)
    logits = 2 * rng.standard_normal((row_count, class_count), np.float32)
    logits[np.arange(row_count), np.arange(row_count) % class_count] += 2.5 * np.log(class_count)
    y = (logits * (0.4 + scores[:, None]) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, scores, y


def list_scaler_calls(row_count: int, class_count: int) -> Iterator[tuple[str, Call]]:
    logits, scores, y = make_logits(row_count, class_count)
    X = Views(logits=logits, agreement=scores)
    scaler = AgreementTemperatureScaler("agreement")
    yield "fit", partial(scaler.fit, X, y)
    for method in ("predict_proba", "predict", "predict_log_proba", "score_samples", "transform"):
        yield method, partial(getattr(scaler, method), X)
    yield "score", partial(scaler.score, X, y)
    yield "failure_scorer", partial(metrics.failure_scorer(), scaler, X, y)


def list_container_calls(row_count: int, class_count: int) -> Iterator[tuple[str, Call]]:
    logits, scores, y = make_logits(row_count, class_count)
    class_names = np.array([f"class {column:04}" for column in range(class_count)])
    for container, converted_logits, labels, classes in (
        ("DataFrame, text labels", pd.DataFrame(logits), pd.Series(class_names[y]), class_names),
        ("tensors", torch.tensor(logits), torch.tensor(y), None),
    ):
        X = Views(logits=converted_logits, agreement=scores)
        scaler = AgreementTemperatureScaler("agreement", classes=classes)
        yield f"fit, {container}", partial(scaler.fit, X, labels)
        yield f"predict_proba, {container}", partial(scaler.predict_proba, X)


def list_logit_calls(row_count: int, class_count: int) -> Iterator[tuple[str, Call]]:
    logits, _, y = make_logits(row_count, class_count)
    for function in (
        metrics.max_softmax,
        metrics.softmax_log_odds,
        metrics.negative_entropy,
        metrics.negative_energy,
        metrics.max_logit,
    ):
        yield function.__name__, partial(function, logits)
    for baseline in (metrics.TemperatureScaling(), metrics.MaxLogitPNorm()):
        name = type(baseline).__name__
        yield f"{name}.fit", partial(baseline.fit, logits, y)
        yield f"{name}.score_samples", partial(baseline.score_samples, logits)
    yield "brier_risk", partial(metrics.brier_risk, y, softmax(logits.astype(np.float64), axis=1))


def list_metric_calls(row_count: int) -> Iterator[tuple[str, Call]]:
    rng = np.random.default_rng(0)
    confidence = rng.random(row_count)
    correct = rng.random(row_count) < confidence
    for function in (
        metrics.failure_auroc,
        metrics.failure_aupr,
        metrics.fpr_at_tpr,
        metrics.risk_coverage_curve,
        metrics.aurc,
        metrics.augrc,
        metrics.expected_calibration_error,
        metrics.reliability_curve,
    ):
        yield function.__name__, partial(function, correct, confidence)
    compare = partial(metrics.compare_scores, metrics="auroc", n_resamples=20)
    yield "compare_scores, 20 resamples", partial(compare, correct, {"score": confidence})


def list_pool_calls(pool_size: int, query_count: int) -> Iterator[tuple[str, Call]]:
    rng = np.random.default_rng(0)
    labels = np.arange(pool_size + query_count) % POOL_CLASS_COUNT
    centers = rng.standard_normal((POOL_CLASS_COUNT, POOL_WIDTH), np.float32)
    shared_noise, *view_noises = 2.5 * rng.standard_normal((3, len(labels), POOL_WIDTH), np.float32)
    anchor, other = (centers[labels] + shared_noise + noise for noise in view_noises)
    views = Views(anchor=anchor, other=other, logits=anchor @ centers.T / 12)
    pool, X = views[:pool_size], views[pool_size:]
    pool_labels, y = np.split(labels, [pool_size])

    for estimator in (AgreementTemperatureScaler(reference=pool), FailureDetector(pool)):
        name = type(estimator).__name__
        yield f"{name}.fit", partial(estimator.fit, X, y)
        yield f"{name}.score_samples", partial(estimator.score_samples, X)
    predicted = X["logits"].argmax(axis=1)
    for baseline in (metrics.TrustScore(), metrics.PrototypeScore()):
        name = type(baseline).__name__
        yield f"{name}.fit", partial(baseline.fit, pool["anchor"], pool_labels)
        yield f"{name}.score_samples", partial(baseline.score_samples, X["anchor"], predicted)


# For each part: its calls, a title template, and the sizes that fill both.
PARTS = frozendict(
    scaler=(list_scaler_calls, "Scaler: {:,} rows, {:,} classes", LOGIT_SHAPES),
    forms=(list_container_calls, "Containers: {:,} rows, {:,} classes", LOGIT_SHAPES),
    logits=(list_logit_calls, "Baselines: {:,} rows, {:,} classes", LOGIT_SHAPES),
    metrics=(list_metric_calls, "Metrics: {:,} rows", [(200_000,)]),
    pools=(list_pool_calls, "Pool of {:,}, {:,} queries", [(10_000, 5000), (200_000, 1000)]),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    for part in parser.parse_args().parts or PARTS:
        list_calls, title, sizes = PARTS[part]
        for size in sizes:
            print_timings(title.format(*size), list_calls(*size))
