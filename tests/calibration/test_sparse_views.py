"""A sparse view gives the same results as its dense form."""

import numpy as np
import pytest
from scipy import sparse

from rashomon_rep import (
    AgreementTemperatureScaler,
    FailureDetector,
    NeighborhoodCalibrator,
    load,
    save,
)
from tests.synthetic import make_views


@pytest.mark.parametrize(
    "estimator_class", [FailureDetector, AgreementTemperatureScaler, NeighborhoodCalibrator]
)
@pytest.mark.parametrize("width", [32, 5000])
def test_a_sparse_view_gives_the_dense_result_also_after_loading(
    estimator_class, width, rng, tmp_path
):
    X, y = make_views(450)
    rows = np.zeros((450, width), np.float32)
    rows[:, rng.choice(width, 32, replace=False)] = np.hstack([X["a"], -X["a"]]).clip(min=0)
    rows[449] = 0
    dense = X.assign(a=rows, logits=1.5 * np.eye(4)[y] + rng.normal(size=(450, 4)))
    compressed = dense.assign(a=sparse.coo_matrix(rows))
    expected = estimator_class(reference=dense[:200]).fit(dense[200:400], y[200:400])
    fitted = estimator_class(reference=compressed[:200]).fit(compressed[200:400], y[200:400])
    save(fitted, tmp_path / "model")
    for estimator in (fitted, load(tmp_path / "model")):
        for queries in (slice(400, 450), slice(449, 450)):
            np.testing.assert_allclose(
                estimator.score_samples(compressed[queries]),
                expected.score_samples(dense[queries]),
                atol=1e-5,
            )
