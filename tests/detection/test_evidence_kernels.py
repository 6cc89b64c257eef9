"""The compiled sums and the duplicate search, against plain loops."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize

from rashomon_rep._evidence import PoolClasses, kernels
from rashomon_rep._evidence.kriging import compute_kriging_weights
from rashomon_rep.detection.feedback import Feedback


def test_class_sums_equal_plain_loops(rng):
    columns, weights = rng.integers(6, size=(30, 2)), rng.random((30, 2))
    ids, values = rng.integers(30, size=(5, 11)), rng.random((5, 11))
    classes, rank_weights = columns[ids, 0], np.array([3.0, 0.5])
    totals = PoolClasses(columns, weights).sum_weights(ids, values, 7)
    ranked = kernels.sum_by_class_rank(classes, values, rank_weights, 7)
    for row, column in np.ndindex(5, 7):
        by_neighbor = (weights * (columns == column)).sum(axis=1)[ids[row]]
        assert totals[row, column] == pytest.approx(values[row] @ by_neighbor)
        nearest = values[row, classes[row] == column][:2]
        assert ranked[row, column] == pytest.approx(nearest @ rank_weights[: len(nearest)])


@pytest.mark.parametrize("width", [1, 37])
def test_projections_equal_those_of_gathered_rows(width, rng):
    matrix, vectors = rng.random((2, 9, width), np.float32)
    ids = rng.integers(9, size=(9, 4))
    products, squares = kernels.project_selected_rows(matrix, ids, vectors, matrix[0])
    offsets = matrix[ids].astype(float) - matrix[0]
    np.testing.assert_allclose(products, np.matvec(offsets, vectors), atol=1e-5)
    np.testing.assert_allclose(squares, np.vecdot(offsets, offsets), atol=1e-5)


def test_kernels_raise_for_an_index_out_of_range():
    ids, ones = np.array([[2]]), np.ones((1, 1), np.float32)
    with pytest.raises(IndexError):
        kernels.project_selected_rows(ones, ids, ones)
    with pytest.raises(IndexError):
        kernels.sum_by_class_rank(ids, ones, np.ones(1), 2)


@pytest.mark.parametrize("k", [1, 15, 16, 17, 50])
def test_kriging_of_a_row_is_independent_of_earlier_rows(k, rng):
    pool = normalize(rng.standard_normal((80, 5), np.float32))
    ids, noise = rng.integers(3, 80, size=(3, k)), rng.uniform(0.1, 1, (3, k))
    weights, distances = compute_kriging_weights(pool[:3], pool, ids, noise)
    alone, _ = compute_kriging_weights(pool[2:3], pool, ids[2:], noise[2:])
    np.testing.assert_array_equal(weights[2:], alone)
    gamma = 0.7 / distances[2].mean()
    kernel = np.exp(-gamma * np.square(pool[ids[2], None] - pool[ids[2]]).sum(axis=2))
    expected = np.linalg.solve(kernel + np.diag(noise[2]), np.exp(-gamma * distances[2]))
    np.testing.assert_allclose(weights[2], expected, atol=1e-5)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("width", [2, 40])
def test_duplicate_search_equals_brute_force(container, width, rng):
    feedback = Feedback()
    feedback.match_distances_ = np.array([1e-3, 1e-3])
    sources = rng.integers(100, size=300)
    # About half of the pairs from one source are within the limit in each view.
    noise = rng.normal(0, (1e-3 / width) ** 0.5, (2, 300, width))
    views = [normalize(normalize(rng.standard_normal((100, width)))[sources] + n) for n in noise]
    views[0][:20] = 0
    is_close = [np.square(view[:, None] - view).sum(axis=2) / 2 <= 1e-3 for view in views]
    expected = np.where(np.all(is_close, axis=0), np.arange(300), -1).max(axis=1)
    rows = {"a": container(np.float32(views[0])), "b": container(np.float32(views[1]))}
    assert (expected != np.arange(300)).sum() > 20
    np.testing.assert_array_equal(feedback.find_last_duplicates(rows, rows), expected)
