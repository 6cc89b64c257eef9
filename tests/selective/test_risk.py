"""``max_risk`` holds for the labels that ``predict`` returns, over many calibration sets."""

import numpy as np
import pytest
from scipy.stats import binom

from rashomon_rep import SelectiveClassifier

MAX_RISK = 0.08
TRIAL_COUNT = 14
CENTERS = 0.72 * np.random.default_rng(0).normal(size=(4, 12))


def draw_rows(count, rng):
    y = rng.integers(len(CENTERS), size=count)
    return CENTERS[y] + rng.normal(size=(count, CENTERS.shape[1])), y


def compute_logits(rows):
    """Classify on half of the columns, so that the neighbors correct many labels."""
    centers = CENTERS[:, :6]
    return np.array(rows)[:, :6] @ centers.T - (centers**2).sum(axis=1) / 2


def measure_accepted_rows(model, X, y):
    """Return the accepted fraction, and the error rate of those rows' labels."""
    table = model.diagnose_predictions(X)
    is_accepted = ~table["is_flagged"]
    error_count = np.sum(is_accepted & (table["predicted_label"] != y))
    return is_accepted.mean(), error_count / max(1, is_accepted.sum())


# A trial that certifies no threshold accepts nothing, which lowers the accepted fraction.
@pytest.mark.filterwarnings("ignore:The calibration set is too small")
def test_max_risk_holds_before_and_after_feedback(rng):
    X, y = draw_rows(2000, rng)
    pool, _ = draw_rows(300, rng)
    results = []
    for _ in range(TRIAL_COUNT):
        model = SelectiveClassifier(
            compute_logits, [], reference=pool, max_risk=MAX_RISK, batch_size=2000
        ).fit(*draw_rows(1200, rng))
        before = measure_accepted_rows(model, X, y)
        # Reviewers see the flagged rows, which are not a random sample.
        traffic, labels = draw_rows(300, rng)
        is_flagged = model.diagnose_predictions(traffic)["is_flagged"]
        model.add_reference(traffic[is_flagged], labels[is_flagged])
        results.append([before, measure_accepted_rows(model, X, y)])
    accepted_fractions, risks = np.transpose(results, (2, 1, 0))
    predicted = model.predict(X)
    assert np.mean(predicted != y) > 1.5 * MAX_RISK
    assert np.mean(predicted != compute_logits(X).argmax(axis=1)) > 0.1
    assert (accepted_fractions.mean(axis=1) > 0.4).all()
    assert ((risks > MAX_RISK).sum(axis=1) <= binom.ppf(0.95, TRIAL_COUNT, 0.1)).all()
