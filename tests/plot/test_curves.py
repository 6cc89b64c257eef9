import io
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binned_statistic, pearsonr
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from rashomon_rep import FailureDetector, NeighborhoodAgreement, metrics
from rashomon_rep.plot import (
    AccuracyByAgreementDisplay,
    AgreementMatrixDisplay,
    PredictedAgreementDisplay,
    ReliabilityDisplay,
    RiskCoverageDisplay,
)
from rashomon_rep.regression import DisagreementRegressor
from tests.synthetic import make_views

CURVES = [AccuracyByAgreementDisplay, ReliabilityDisplay, RiskCoverageDisplay]
NAMES_WITH_MARKUP = ["_private", r"$5 or $\nope{", r"a \$ b"]


@pytest.fixture
def outcomes(rng):
    confidence = rng.uniform(size=500)
    return rng.uniform(size=500) < confidence, confidence


def as_svg(figure):
    """Return SVG with text elements. Mathtext would be split into glyphs, or raise."""
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file := io.StringIO(), format="svg")
    return file.getvalue()


def test_predicted_agreement_matches_scipy(rng):
    measured = rng.uniform(size=400)
    predicted = (measured + rng.uniform(size=400)) / 2
    display = PredictedAgreementDisplay.from_predictions(measured, predicted, n_bins=6)

    def compute_binned(values, statistic):
        return binned_statistic(measured, values, statistic, bins=6).statistic

    assert display.pearson_r == pytest.approx(pearsonr(measured, predicted).statistic)
    np.testing.assert_allclose(display.line_.get_xdata(), compute_binned(measured, "mean"))
    np.testing.assert_allclose(display.line_.get_ydata(), compute_binned(predicted, "mean"))
    bounds = np.array(display.intervals_.get_segments())[:, :, 1]
    np.testing.assert_allclose(
        bounds[:, 0], compute_binned(predicted, lambda v: np.percentile(v, 5))
    )
    np.testing.assert_allclose(
        bounds[:, 1], compute_binned(predicted, lambda v: np.percentile(v, 95))
    )


@pytest.mark.parametrize("n_levels", [1, 2, 7, 101, 10**6])
def test_density_counts_every_sample(rng, n_levels):
    measured = rng.integers(n_levels, size=300) / n_levels
    display = PredictedAgreementDisplay.from_predictions(measured, rng.uniform(size=300))
    assert display.density_.get_array().sum() == 300
    assert np.isnan(display.pearson_r) == (n_levels == 1)
    display.figure_.canvas.draw()


def test_from_estimator_plots_agreement_and_not_disagreement():
    X, labels = make_views()
    scorer = NeighborhoodAgreement(10).fit(X[:200])
    regressor = DisagreementRegressor(scorer, regressor=Ridge()).fit(X[:200])
    display = PredictedAgreementDisplay.from_estimator(regressor, X[200:], scorer)
    np.testing.assert_allclose(display.predicted, 1 - regressor.predict(X[200:]))
    np.testing.assert_allclose(display.measured, scorer.score_samples(X[200:]))
    correct = labels[200:] > 0
    curve = RiskCoverageDisplay.from_estimator(scorer, X[200:], correct)
    assert curve.aurc == metrics.aurc(correct, display.measured)
    binned = AccuracyByAgreementDisplay.from_estimator(scorer, X[200:], correct, n_bins=1)
    assert (binned.agreement[0], binned.accuracy[0]) == pytest.approx(
        (display.measured.mean(), correct.mean())
    )


def test_accuracy_by_agreement_has_wilson_intervals():
    correct, agreement = [0] * 5 + [1] * 15, [0.1] * 10 + [0.9] * 10
    display = AccuracyByAgreementDisplay.from_predictions(correct, agreement)
    np.testing.assert_allclose(display.line_.get_xydata(), [[0.1, 0.5], [0.9, 1]])
    bounds = np.array(display.intervals_.get_segments())[:, :, 1]
    np.testing.assert_allclose(bounds, [[0.2366, 0.7634], [0.7225, 1]], atol=1e-4)


def test_reliability_matches_scikit_learn():
    X, labels = make_views(noise=2)
    y = np.array(["w", "z", "x", "y"])[labels]
    classifier = LogisticRegression().fit(X["a"][:100], y[:100])
    display = ReliabilityDisplay.from_estimator(classifier, X["a"], y, n_bins=5)
    correct, confidence = classifier.predict(X["a"]) == y, classifier.predict_proba(X["a"]).max(1)
    accuracy, mean_confidence = calibration_curve(correct, confidence, n_bins=5, strategy="uniform")
    np.testing.assert_allclose(
        display.line_.get_xydata(), np.c_[mean_confidence, accuracy], rtol=1e-5
    )
    with pytest.raises(ValueError, match="unknown"):
        ReliabilityDisplay.from_estimator(classifier, X["a"], ["unknown", *y[1:]])


def test_displays_accept_a_detector_or_name_the_missing_method(rng):
    views, y = make_views(400)
    X = views.assign(logits=2 * np.eye(4)[y] + rng.normal(size=(400, 4)))
    detector = FailureDetector(X[:100]).fit(X[100:300], y[100:300])
    X, y = X[300:], y[300:]
    correct, scores = X["logits"].argmax(axis=1) == y, detector.score_samples(X)
    for estimator in (detector, make_pipeline(detector)):
        display = ReliabilityDisplay.from_estimator(estimator, X, y)
        assert display.ece == metrics.expected_calibration_error(correct, scores)
    display = RiskCoverageDisplay.from_estimator(detector, X, correct)
    assert display.aurc == metrics.aurc(correct, scores)
    is_accepted = ~detector.predict(X)
    for estimator in (detector, make_pipeline(detector)):
        marker = RiskCoverageDisplay.from_estimator(estimator, X, correct).marker_
        expected = is_accepted.mean(), 1 - correct[is_accepted].mean()
        np.testing.assert_allclose(marker.get_xydata(), [expected])
    with pytest.raises(TypeError, match=r"transform_grid.*got FailureDetector"):
        AgreementMatrixDisplay.from_estimator(detector, X)


def test_risk_coverage_accepts_a_classifier():
    views, y = make_views(noise=2)
    X, classifier = views["a"], LogisticRegression().fit(views["a"][:100], y[:100])
    correct = classifier.predict(X) == y
    expected = metrics.aurc(correct, classifier.predict_proba(X).max(axis=1))
    assert RiskCoverageDisplay.from_estimator(classifier, X, correct).aurc == expected
    with pytest.raises(TypeError, match="score_samples"):
        AccuracyByAgreementDisplay.from_estimator(classifier, X, correct)


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(None, None), (0.5, (0.75, 1 / 3)), (0.6, (0.25, 0)), (0, (1, 0.5)), (np.inf, (0, 0))],
)
def test_threshold_marker_accepts_ties(threshold, expected):
    outcomes = [1, 0, 1, 0], [0.9, 0.5, 0.5, 0.1]
    display = RiskCoverageDisplay.from_predictions(*outcomes, threshold=threshold)
    assert display.operating_point == pytest.approx(expected)
    assert len(display.ax_.lines) == 1 + (expected is not None)


def test_area_under_the_drawn_steps_is_the_aurc(outcomes):
    correct, confidence = outcomes
    display = RiskCoverageDisplay.from_predictions(correct, confidence.round(1))
    x, y = display.line_.get_path().vertices.T
    assert np.trapezoid(y, x) == pytest.approx(metrics.aurc(correct, confidence.round(1)))


@pytest.mark.parametrize("display_class", CURVES)
def test_curves_share_axes_and_names_are_literal(display_class, outcomes):
    _, ax = plt.subplots()
    for name in NAMES_WITH_MARKUP:
        display = display_class.from_predictions(*outcomes, name=name, ax=ax, c="red", ms=1)
        assert (display.ax_, display.line_.get_color()) == (ax, "red")
    assert all(name in as_svg(ax.figure) for name in NAMES_WITH_MARKUP)
    ax.legend(loc="center")
    assert all(name in as_svg(ax.figure) for name in NAMES_WITH_MARKUP)


@pytest.mark.parametrize("display_class", [*CURVES, PredictedAgreementDisplay])
def test_invalid_input_raises_before_a_figure_opens(display_class):
    shuffled = pd.Series([0.2, 0.4], index=[1, 0])
    for first, second, message in [
        ([1, 0], [0.5], "rows"),
        ([1, 0], [0.5, np.nan], "NaN"),
        ([], [], "empty"),
        (pd.Series([1, 0]), shuffled, "different orders"),
    ]:
        with pytest.raises(ValueError, match=message):
            display_class.from_predictions(first, second)
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (["ab", "ac", "bc"], [[np.nan, 0.1, 0.2], [0.1, np.nan, 0.3], [0.2, 0.3, np.nan]]),
        (["ab", "ba"], [[np.nan, 0.1], [0.2, np.nan]]),
        (["ba", "bc"], [[0.1, 0.2]]),
    ],
)
def test_matrix_entries_match_pairs(pairs, expected):
    scores = [[0.1, 0.2, 0.3][: len(pairs)]]
    display = AgreementMatrixDisplay.from_predictions(scores, [tuple(pair) for pair in pairs])
    np.testing.assert_allclose(display.image_.get_array().filled(np.nan), expected)


def test_correlation_matrix_matches_numpy_and_view_names_are_literal():
    X, _ = make_views(widths=dict.fromkeys(["$a^$", *NAMES_WITH_MARKUP], 12))
    scorer = NeighborhoodAgreement(10).fit(X)
    display = AgreementMatrixDisplay.from_estimator(scorer, statistic="correlation")
    np.testing.assert_allclose(display.matrix, np.corrcoef(scorer.transform(X).T))
    assert all(as_svg(display.figure_).count(f">{name}<") == 2 for name in NAMES_WITH_MARKUP)
    assert ">Anchor: $a^$<" in as_svg(display.figure_)
    with pytest.raises(ValueError, match="needs one anchor"):
        AgreementMatrixDisplay.from_estimator(
            NeighborhoodAgreement(10, anchor=None).fit(X), statistic="correlation"
        )


def test_missing_matplotlib_raises_at_plot_and_names_the_extra():
    code = """
import sys
sys.modules["matplotlib"] = None
from rashomon_rep.plot import RiskCoverageDisplay
assert "torch" not in sys.modules
RiskCoverageDisplay.from_predictions([1, 0], [0.9, 0.1])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[plots]"' in result.stderr
