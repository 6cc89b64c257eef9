import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from rashomon_rep.metrics import (
    augrc,
    aurc,
    expected_calibration_error,
    failure_aupr,
    failure_auroc,
    fpr_at_tpr,
    risk_coverage_curve,
)


def compute_quantile_ece(*args, **kwargs):
    return expected_calibration_error(*args, strategy="quantile", **kwargs)


METRICS = [
    failure_auroc,
    failure_aupr,
    fpr_at_tpr,
    aurc,
    augrc,
    expected_calibration_error,
    compute_quantile_ece,
]


def make_outcomes(seed, decimals=12, row_count=200):
    rng = np.random.default_rng(seed)
    confidence = rng.beta(4, 1.5, row_count)
    return rng.random(row_count) < confidence, confidence.round(decimals)


@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("seed", range(6))
def test_metrics_equal_scikit_learn(seed, decimals, rng):
    correct, confidence = make_outcomes(seed, decimals)
    options = {"sample_weight": rng.random(len(correct)) if seed % 2 else None}
    fpr, tpr, _ = roc_curve(correct, confidence, drop_intermediate=False, **options)
    actual = [
        failure_auroc(correct, confidence, **options),
        failure_aupr(correct, confidence, **options),
        failure_aupr(correct, confidence, positive="correct", **options),
        fpr_at_tpr(correct, confidence, **options),
    ]
    assert actual == pytest.approx(
        [
            roc_auc_score(correct, confidence, **options),
            average_precision_score(~correct, -confidence, **options),
            average_precision_score(correct, confidence, **options),
            fpr[np.argmax(tpr >= 0.95)],
        ]
    )


@pytest.mark.parametrize("decimals", [1, 12])
def test_risk_coverage_follows_its_definition(decimals):
    correct, confidence = make_outcomes(0, decimals)
    coverage, risk, thresholds = risk_coverage_curve(correct, confidence)
    np.testing.assert_array_equal(thresholds, np.unique(confidence)[::-1])
    np.testing.assert_allclose(coverage, [np.mean(confidence >= t) for t in thresholds])
    np.testing.assert_allclose(risk, [np.mean(~correct[confidence >= t]) for t in thresholds])
    risks = [np.mean(~correct[confidence >= threshold]) for threshold in confidence]
    assert aurc(correct, confidence) == pytest.approx(np.mean(risks))
    area = np.trapezoid([0, *(risk * coverage)], [0, *coverage])
    assert augrc(correct, confidence) == pytest.approx(area)


@pytest.mark.parametrize("correct", [[0, 1], [1, 0]])
def test_aurc_of_a_tie_is_order_independent(correct):
    assert aurc(correct, [0.7, 0.7]) == 0.5


@pytest.mark.parametrize("metric", METRICS)
def test_integer_weights_equal_shuffled_repeated_rows(metric, rng):
    correct, confidence = make_outcomes(1, decimals=1)
    counts = rng.integers(4, size=len(correct))
    rows = rng.permutation(np.repeat(np.arange(len(correct)), counts))
    expected = metric(correct[rows], confidence[rows])
    assert metric(correct, confidence, sample_weight=counts) == pytest.approx(expected)


@pytest.mark.parametrize(
    "convert", [list, pd.Series, pl.Series, torch.tensor, pd.DataFrame, lambda a: pd.array(a)]
)
def test_input_types_give_equal_results(convert):
    correct, confidence = make_outcomes(2)
    assert failure_auroc(convert(correct), convert(confidence)) == failure_auroc(
        correct, confidence
    )


def test_infinite_confidences_are_ranked():
    assert failure_auroc([1, 1, 0, 0], [np.inf, np.inf, np.inf, -np.inf]) == 0.75


@pytest.mark.parametrize("metric", [failure_auroc, failure_aupr, fpr_at_tpr])
def test_no_errors_gives_nan_and_a_warning(metric):
    with pytest.warns(UndefinedMetricWarning, match="Every prediction is correct"):
        assert np.isnan(metric([1, 1], [0.2, 0.9]))


@pytest.mark.parametrize(
    ("correct", "confidence", "message"),
    [
        ([0.2, 0.9], [0, 1], "confidence second"),
        ([0, 1], [0.2, np.nan], "Row 1 of confidence is NaN"),
        ([0, 1], [0.2], "1 rows, but there are 2"),
        ([0, 1], [[0.2, 0.8], [0.5, 0.5]], "one value per sample"),
        ([], [], "empty"),
        (pd.Series([0, 1], ["a", "b"]), pd.Series([0.2, 0.9], ["b", "a"]), "different orders"),
    ],
)
def test_invalid_input_raises(correct, confidence, message):
    with pytest.raises(ValueError, match=message):
        aurc(correct, confidence)
