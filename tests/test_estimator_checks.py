"""scikit-learn's estimator checks, on every estimator."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.utils import estimator_checks

from rashomon_rep import (
    AgreementTemperatureScaler,
    DisagreementRegressor,
    FailureDetector,
    LatentAgreementScorer,
    NeighborhoodAgreement,
    NeighborhoodCalibrator,
    NeuralRegressor,
    SelectiveClassifier,
)
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder, get_encoder
from rashomon_rep.metrics import (
    MaxLogitPNorm,
    NearestNeighborScore,
    PrototypeScore,
    RelativeMahalanobisScore,
    TemperatureScaling,
    TrustScore,
)
from rashomon_rep.neighbors import DaskBackend, FaissBackend, NumpyBackend, TorchBackend
from rashomon_rep.regression import LandmarkRegressor
from tests import matrix_adapters as adapters
from tests.public_estimators import PUBLIC_ESTIMATORS

NETWORKS = [
    NeuralRegressor("residual_ffn", hidden_size=8, epochs=2),
    NeuralRegressor("mlp", hidden_size=8, epochs=2),
    NeuralRegressor("transformer", hidden_size=8, epochs=2),
    LandmarkRegressor(),
]
# DisagreementRegressor gets a fast regressor, because its default one is checked above.
ADAPTED = [
    adapters.PoolAdapter(NeighborhoodAgreement(3)),
    adapters.PoolAdapter(LatentAgreementScorer(3)),
    adapters.PoolAdapter(DisagreementRegressor(NeighborhoodAgreement(3), regressor=Ridge())),
    adapters.ScalerAdapter(AgreementTemperatureScaler()),
    adapters.CalibratorAdapter(NeighborhoodCalibrator(None)),
    adapters.DetectorAdapter(FailureDetector(None)),
    adapters.LogitBaselineAdapter(TemperatureScaling()),
    adapters.LogitBaselineAdapter(MaxLogitPNorm()),
    adapters.EmbeddingBaselineAdapter(PrototypeScore()),
    adapters.EmbeddingBaselineAdapter(TrustScore()),
    adapters.EmbeddingBaselineAdapter(NearestNeighborScore()),
    adapters.EmbeddingBaselineAdapter(RelativeMahalanobisScore()),
]
# These read no matrix in any form, so only the checks on parameters apply.
WITHOUT_MATRICES = [
    MultiViewEncoder(("dinov2-small",)),
    get_encoder("dinov2-small"),
    TorchEncoder(None, None),
    SelectiveClassifier(None, (), reference=None),
    NumpyBackend(),
    TorchBackend(),
    FaissBackend(),
    DaskBackend(),
]
UNADAPTED = [adapter.estimator for adapter in ADAPTED] + WITHOUT_MATRICES

FLOAT32_ROUNDING = (
    "The regressor runs in float32, and BLAS rounds a row by its index in the block. The check "
    "allows less than that rounding. test_networks_are_batch_invariant checks a bound of 1e-6."
)


def get_expected_failures(estimator):
    failures = {}
    inner = getattr(estimator, "estimator", estimator)
    if isinstance(inner, NeuralRegressor | LandmarkRegressor | DisagreementRegressor):
        # Whether these fail depends on the processor's BLAS kernel.
        failures["check_methods_sample_order_invariance"] = FLOAT32_ROUNDING
        failures["check_methods_subset_invariance"] = FLOAT32_ROUNDING
    return failures


# The checks' data is tiny, and often separable or randomly labeled. Iris repeats a row.
@pytest.mark.filterwarnings("ignore:.* calibration rows are duplicates")
@pytest.mark.filterwarnings("ignore:The classifier's accuracy on y")
@pytest.mark.filterwarnings("ignore:The classifier makes no errors")
@pytest.mark.filterwarnings("ignore:The calibration set has too few errors")
@estimator_checks.parametrize_with_checks(
    [*NETWORKS, adapters.BoundedTargetsRegressor(regressor=Ridge()), *ADAPTED],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", UNADAPTED, ids=lambda estimator: type(estimator).__name__)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_mixin_order,
        estimator_checks.check_valid_tag_types,
    ],
)
def test_parameters_without_an_adapter(estimator, check):
    check(type(estimator).__name__, estimator)


def test_every_public_estimator_is_checked():
    assert {type(estimator) for estimator in NETWORKS + UNADAPTED} == PUBLIC_ESTIMATORS


@pytest.mark.parametrize("estimator", [*NETWORKS, DisagreementRegressor()], ids=repr)
def test_networks_are_batch_invariant(estimator, rng):
    X, order = rng.normal(size=(21, 3)), rng.permutation(21)
    model = clone(estimator).fit(X, rng.random(21))
    batched = model.predict(X)
    row_by_row = np.concatenate([model.predict(row[None]) for row in X])
    np.testing.assert_allclose(model.predict(X[order]), batched[order], rtol=0, atol=1e-6)
    np.testing.assert_allclose(row_by_row, batched, rtol=0, atol=1e-6)
