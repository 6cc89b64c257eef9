"""Float64 references that share no code with the package."""

import numpy as np


def normalize_in_float64(rows):
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_cosines(queries, pool):
    return normalize_in_float64(queries) @ normalize_in_float64(pool).T


def find_nearest(queries, pool, k, without=None):
    """Each query's k nearest rows. Ties go to the lower row, and row ``without[i]`` is skipped."""
    scores = compute_cosines(queries, pool).round(12)
    if without is not None:
        scores[np.arange(len(scores)), without] = -np.inf
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]


def overlap(first, second):
    return np.array([len(set(a) & set(b)) / len(a) for a, b in zip(first, second, strict=True)])


def assert_exact(queries, pool, distances, ids):
    """The lists are a float64 search's, except among similarities closer than 1e-6."""
    scores = compute_cosines(queries, pool)
    found = np.take_along_axis(scores, ids, axis=1)
    np.testing.assert_allclose(found, -np.sort(-scores)[:, : ids.shape[1]], rtol=0, atol=1e-6)
    np.testing.assert_allclose(distances, 1 - found, rtol=0, atol=1e-5)
    assert (np.diff(np.sort(ids), axis=1) > 0).all()
    assert (np.diff(distances, axis=1) >= 0).all()
