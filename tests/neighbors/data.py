"""Adversarial rows for the error bounds and tie-breaking of a search."""

import numpy as np


def make_isotropic(rng, n, d):
    return rng.normal(size=(n, d))


def make_low_rank(rng, n, d):
    return rng.normal(size=(n, d)) * 0.9 ** np.arange(d) @ np.linalg.qr(rng.normal(size=(d, d)))[0]


def make_near_duplicates(rng, n, d):
    noise = 10.0 ** rng.uniform(-7, -2, size=(n, 1))
    return rng.normal(size=(6, d))[rng.integers(6, size=n)] + noise * rng.normal(size=(n, d))


def make_narrow_cone(rng, n, d):
    return 1 + 0.05 * rng.normal(size=(n, d))


def make_huge_dimension(rng, n, d):
    return rng.normal(size=(n, d)) * np.r_[1000, np.ones(d - 1)]


def make_one_hot(rng, n, d):
    return np.eye(d)[rng.integers(d, size=n)]


def make_mostly_equal(rng, n, d):
    return np.where(rng.random((n, 1)) < 0.8, rng.normal(size=d), rng.normal(size=(n, d)))


def make_signs(rng, n, d):
    return rng.choice([-1.0, 1.0], size=(n, d))


def make_sorted_along_an_arc(rng, n, d):
    angles = np.linspace(0, 3, n)
    return np.c_[np.cos(angles), np.sin(angles), 1e-3 * rng.normal(size=(n, d - 2))]


ROW_FACTORIES = [
    make_isotropic,
    make_low_rank,
    make_near_duplicates,
    make_narrow_cone,
    make_huge_dimension,
    make_one_hot,
    make_mostly_equal,
    make_signs,
    make_sorted_along_an_arc,
]
