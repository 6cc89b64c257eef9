import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy.stats import bootstrap
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rashomon_rep import metrics
from rashomon_rep.metrics import compare_scores, failure_scorer
from tests.synthetic import make_views

FUNCTIONS = {
    "auroc": metrics.failure_auroc,
    "aupr": metrics.failure_aupr,
    "fpr95": metrics.fpr_at_tpr,
    "aurc": metrics.aurc,
    "augrc": metrics.augrc,
    "ece": metrics.expected_calibration_error,
    "ece_quantile": lambda *args: metrics.expected_calibration_error(*args, strategy="quantile"),
}


@pytest.fixture
def outcomes(rng):
    truth = rng.beta(3, 1, 600)
    noisy = (truth + rng.normal(0, 0.15, 600)).clip(0, 1).round(2)
    return rng.random(600) < truth, {"truth": truth, "noisy": noisy}


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_values_equal_the_metric_functions(table, outcomes):
    correct, scores = outcomes
    result = compare_scores(correct, table(scores), metrics=FUNCTIONS, n_resamples=20)
    frame = result.to_frame()
    for name, score in scores.items():
        for metric, function in FUNCTIONS.items():
            assert result[name, metric].value == pytest.approx(function(correct, score))
            assert frame.loc[name, f"{metric}_high"] == result[name, metric].high
    assert f"{100 * result['truth', 'auroc'].value:.2f} [" in str(result).splitlines()[1]


@pytest.mark.parametrize("metric", ["auroc", "aupr", "aurc", "ece"])
def test_intervals_equal_scipy(metric, outcomes, rng):
    correct, scores = outcomes
    expected = bootstrap(
        (correct, scores["noisy"]),
        FUNCTIONS[metric],
        paired=True,
        n_resamples=1000,
        method="percentile",
        random_state=rng,
    )
    actual = compare_scores(correct, scores, metrics=metric)["noisy", metric]
    shift = actual.value - np.median(expected.bootstrap_distribution) if metric == "ece" else 0
    low, high = np.add(expected.confidence_interval, shift)
    assert actual[1:] == pytest.approx((low, high), abs=0.1 * (high - low))


def test_differences_are_paired(outcomes):
    correct, scores = outcomes
    scores["same"] = 2 * scores["truth"]
    result = compare_scores(correct, scores, metrics="auroc", relative_to="truth", n_resamples=200)
    assert result["same", "auroc"] == (0, 0, 0)
    assert result["noisy", "auroc"].high < 0


def test_resamples_without_errors_are_excluded_from_intervals():
    assert compare_scores([1, 1, 0], {"s": [3, 2, 1]}, n_resamples=50)["s", "auroc"] == (1, 1, 1)
    with pytest.warns(UndefinedMetricWarning):
        result = compare_scores([1, 1], {"s": [1, 2]}, n_resamples=5)
    assert np.isnan(result["s", "auroc"]).all()
    assert result["s", "aurc"] == (0, 0, 0)


def test_errors_name_the_score(outcomes):
    correct, scores = outcomes
    with pytest.raises(ValueError, match="score 'logit' must lie in"):
        compare_scores(correct, {"logit": 5 * scores["truth"]}, metrics="ece")
    with pytest.raises(ValueError, match="must be a dict"):
        compare_scores(correct, scores["truth"])


def test_scorers_negate_loss_metrics():
    views, y = make_views(noise=3)
    X, y = views["a"], np.array(list("wxyz"))[y]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    correct, confidence = model.predict(X) == y, model.predict_proba(X).max(axis=1)
    for metric, function in FUNCTIONS.items():
        sign = 1 if metric in ("auroc", "aupr") else -1
        assert failure_scorer(metric)(model, X, y) == sign * function(correct, confidence)


@pytest.mark.parametrize("is_routed", [False, True])
def test_scorers_in_a_weighted_search(is_routed, rng):
    views, y = make_views(noise=1)
    scoring = {metric: failure_scorer(metric) for metric in ("auroc", "ece")}
    X, weights, (train, test) = views["a"], rng.random(len(y)), np.split(np.arange(len(y)), 2)
    with sklearn.config_context(enable_metadata_routing=is_routed):
        classifier = LogisticRegression()
        if is_routed:
            classifier.set_fit_request(sample_weight=True)
        search = GridSearchCV(
            classifier, {"max_iter": [100]}, scoring=scoring, refit=False, cv=[(train, test)]
        ).fit(X, y, sample_weight=weights)
    model = LogisticRegression().fit(X[train], y[train], weights[train])
    expected = metrics.failure_auroc(
        model.predict(X[test]) == y[test],
        model.predict_proba(X[test]).max(axis=1),
        sample_weight=weights[test],
    )
    assert search.cv_results_["mean_test_auroc"] == pytest.approx([expected])


def test_scorer_uses_the_probability_of_a_thresholded_label():
    views, y = make_views(n_classes=2, noise=4)
    X = views["a"]
    classifier = FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(X, y)
    positive = classifier.predict_proba(X)[:, 1]
    is_positive = positive >= 0.1
    expected = metrics.failure_auroc(
        is_positive == y, np.where(is_positive, positive, 1 - positive)
    )
    assert failure_scorer()(classifier, X, y) == pytest.approx(expected)


def test_ece_interval_is_centered_on_the_estimate(rng):
    for _ in range(10):
        confidence = rng.random(300)
        correct = rng.random(300) < confidence
        table = compare_scores(correct, {"p": confidence}, metrics="ece", n_resamples=200)
        value, low, high = table["p", "ece"]
        assert 0 <= low < value < high
        assert low + high == pytest.approx(2 * value, abs=(high - low) / 4)
