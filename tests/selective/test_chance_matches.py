"""Tables with so few columns that distinct samples match pool rows."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from rashomon_rep import NeighborhoodCalibrator, SelectiveClassifier, Views


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = (rng.integers(13, size=(row_count, 3)) - 5.5) / 4
    return X, (rng.random(row_count) < expit(1.5 * X.sum(axis=1))).astype(int)


POOL, CALIBRATION, NEW = make_table(1000, 0), make_table(1500, 1), make_table(1000, 2)
CLASSIFIER = LogisticRegression().fit(*POOL)
pytestmark = pytest.mark.filterwarnings("ignore:.*calibration rows are")


@pytest.mark.parametrize("refine_predictions", [False, True])
def test_max_risk_holds_if_matching_rows_have_other_labels(refine_predictions):
    model = SelectiveClassifier(
        CLASSIFIER,
        [],
        reference=POOL[0],
        reference_labels=POOL[1],
        max_risk=0.13,
        refine_predictions=refine_predictions,
    )
    X, y = NEW
    table = model.fit(*CALIBRATION).diagnose_predictions(X)
    correct = table["predicted_label"] == y
    assert np.mean(~correct[~table["is_flagged"]]) <= 0.13
    assert table["correct_proba"].mean() < correct.mean() + 0.02
    assert model.estimate_performance(X).drift_p_value > 0.01
    # A review still decides the result for its input.
    assert model.add_reference(X[:1], 1 - y[:1]).predict_proba(X[:1])[0, 1 - y[0]] > 0.99


def test_calibrator_trusts_only_matches_that_agree_with_y():
    def to_views(X):
        return Views(features=np.c_[X, np.ones(len(X))], logits=CLASSIFIER.decision_function(X))

    def fit_calibrator(pool_labels, y):
        calibrator = NeighborhoodCalibrator(to_views(POOL[0]), reference_labels=pool_labels)
        return calibrator.fit(to_views(CALIBRATION[0]), y)

    def compute_labels(X):
        return (X.sum(axis=1) + np.sin(20 * X[:, 0]) > 0).astype(int)

    pool = to_views(POOL[0])
    assert fit_calibrator(POOL[1], CALIBRATION[1]).score(pool, POOL[1]) < 0.9
    labels = compute_labels(POOL[0])
    assert fit_calibrator(labels, compute_labels(CALIBRATION[0])).score(pool, labels) == 1


def test_max_risk_is_certified_again_with_reviews_that_match_by_chance():
    model = SelectiveClassifier(CLASSIFIER, [], reference=POOL[0], max_risk=0.13).fit(*CALIBRATION)
    X, y = NEW
    table = model.add_reference(*make_table(100, 3)).diagnose_predictions(X)
    assert np.mean((table["predicted_label"] != y)[~table["is_flagged"]]) <= 0.13
    # A third of new rows now repeat a review, and a quarter of those have another label.
    with pytest.warns(UserWarning, match="every sample will be flagged"):
        model.add_reference(*make_table(900, 4))
