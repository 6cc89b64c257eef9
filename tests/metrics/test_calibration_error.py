import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from rashomon_rep.metrics import brier_risk, expected_calibration_error, reliability_curve


def test_confidence_of_exactly_zero_or_one_is_counted():
    assert expected_calibration_error([1, 0], [0.95, 1], n_bins=10) == pytest.approx(0.475)
    assert expected_calibration_error([1], [0], n_bins=10) == 1


def test_equal_confidences_share_an_equal_mass_bin():
    error = expected_calibration_error([1] * 20 + [0] * 20, [0.9] * 40, strategy="quantile")
    assert error == pytest.approx(0.4)


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_bins_equal_scikit_learn(strategy, rng):
    confidence = rng.beta(5, 2, 1000)
    correct = rng.random(1000) < confidence**2
    options = {"n_bins": 10, "strategy": strategy}
    mean_confidence, accuracy, fractions = reliability_curve(correct, confidence, **options)
    np.testing.assert_allclose(
        [accuracy, mean_confidence], calibration_curve(correct, confidence, **options)
    )
    error = expected_calibration_error(correct, confidence, **options)
    assert error == pytest.approx(fractions @ np.abs(mean_confidence - accuracy))


def test_ece_needs_probabilities():
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        expected_calibration_error([1, 0], [3.0, 0.5])


def test_brier_risk_equals_its_definition(rng):
    proba, y = rng.dirichlet(np.ones(3), 50), rng.integers(3, size=50)
    risk = brier_risk(y, proba)
    np.testing.assert_allclose(risk, ((proba - np.eye(3)[y]) ** 2).sum(axis=1))
    assert risk.mean() == pytest.approx(brier_score_loss(y, proba))
    classes = np.array(["z", "a", "m"])
    np.testing.assert_array_equal(brier_risk(classes[y], proba, classes=classes), risk)
    np.testing.assert_allclose(brier_risk([0, 1], [1.0, 0.5]), [2, 0.5])
    with pytest.raises(ValueError, match="not a set of class probabilities"):
        brier_risk(y, np.log(proba))
