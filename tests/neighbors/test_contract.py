"""What every exact backend must satisfy."""

import pickle

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from rashomon_rep import config_context
from rashomon_rep._utils.arrays import normalize_rows
from rashomon_rep.neighbors import CosineIndex
from rashomon_rep.neighbors._cpu import tiles
from tests.brute_force import assert_exact, find_nearest
from tests.neighbors.backends import BACKENDS, MinimalBackend
from tests.neighbors.data import ROW_FACTORIES, make_one_hot, make_signs

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def search_nearest(backend, pool, queries, k):
    return CosineIndex(pool, backend=backend).search(normalize_rows(queries, "queries"), k)


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
def test_adversarial_data_gives_the_same_exact_result(backend, make_rows, rng):
    pool = make_rows(rng, 3100, 72)
    queries = pool[::50]
    pool = np.delete(pool, np.s_[::100], axis=0)
    distances, ids = search_nearest(backend, pool, queries, 20)
    assert_exact(queries, pool, distances, ids)
    np.testing.assert_array_equal(ids, search_nearest(MinimalBackend(), pool, queries, 20)[1])


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
def test_self_search_is_exact(backend, make_rows, rng):
    index = CosineIndex(pool := make_rows(rng, 700, 40), backend=backend)
    distances, ids = index.search_pool(9)
    assert_exact(pool, pool, distances, ids)
    np.testing.assert_array_equal(ids, index.search(index.rows, 9)[1])


@pytest.mark.parametrize("make_rows", [make_one_hot, make_signs])
@pytest.mark.parametrize("k", [1, 7, 150])
def test_true_ties_go_to_the_lower_row(backend, make_rows, k, rng):
    pool, queries = make_rows(rng, 900, 16), make_rows(rng, 30, 16)
    np.testing.assert_array_equal(
        search_nearest(backend, pool, queries, k)[1], find_nearest(queries, pool, k)
    )


def test_duplicates_in_a_large_pool_are_ordered_by_index(backend, rng):
    pool = rng.normal(size=(6000, 8))
    pool[rng.choice(6000, 40, replace=False)] = query = rng.normal(size=(1, 8))
    np.testing.assert_array_equal(
        search_nearest(backend, pool, query, 3)[1], find_nearest(query, pool, 3)
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_k_are_exact(backend, seed):
    rng = np.random.default_rng(seed)
    n_pool, width = int(2 ** rng.uniform(1, 9)), int(2 ** rng.uniform(0, 8.5))
    pool, queries = rng.normal(size=(n_pool, width)), rng.normal(size=(rng.integers(1, 20), width))
    for k in (1, rng.integers(1, n_pool), n_pool - 1, n_pool):
        assert_exact(queries, pool, *search_nearest(backend, pool, queries, k))


def test_result_is_independent_of_batches_tiles_and_threads(backend, rng, monkeypatch):
    pool = rng.normal(size=(500, 33))[rng.integers(500, size=1333)]
    index = CosineIndex(pool, backend=backend)
    expected = find_nearest(pool, pool, 11)
    for rows in (np.s_[:1], np.s_[5:12], np.s_[100:297]):
        np.testing.assert_array_equal(index.search(index.rows[rows], 11)[1], expected[rows])
    monkeypatch.setattr(tiles, "FLOAT_TILE", (37, 101))
    monkeypatch.setattr(tiles, "INTEGER_TILE", (13, 64))
    monkeypatch.setattr(tiles, "_INTEGER_STRIP", (29, 192))
    with config_context(working_memory=1), threadpool_limits(1):
        np.testing.assert_array_equal(index.search(index.rows, 11)[1], expected)


def test_index_is_rebuilt_after_pickling(backend, rng):
    index = CosineIndex(pool := rng.normal(size=(200, 9)), backend=backend)
    restored = pickle.loads(pickle.dumps(index))
    np.testing.assert_array_equal(restored.search(index.rows, 4)[1], find_nearest(pool, pool, 4))
