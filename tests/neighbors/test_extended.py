import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array

from rashomon_rep import Views, config_context
from rashomon_rep._utils import to_numpy
from rashomon_rep.neighbors.pool import Pool
from tests.neighbors.backends import BACKENDS


def make_rows():
    """Return 400 pool rows, with duplicates on both sides of row 300, and queries."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(460, 128)).astype(np.float32)
    rows[300:320] = rows[:20]
    rows[-3:] = rows[[0, 350, 399]]
    rows[-4] = 0
    return rows[:400], Views(a=rows[400:])


def extend_pool(pool, rows):
    return pool.extend({"a": pool.normalize_queries(Views(a=rows), "a")})


def check_equals_whole_pool(extended, rows, queries, k):
    whole = Pool(Views(a=rows), "numpy", "cpu")
    actual, expected = (
        next(pool.iterate_neighborhoods(queries, k, "match"))[1] for pool in (extended, whole)
    )
    np.testing.assert_array_equal(actual.indices["a"], expected.indices["a"])
    np.testing.assert_array_equal(actual.self_matches, expected.self_matches)
    np.testing.assert_allclose(actual.distances["a"], expected.distances["a"], atol=1e-5)
    for key in (slice(290, 310), slice(5), np.array([399, 0, 300, 299]), np.array([301])):
        actual_rows, expected_rows = (pool.indexes["a"].take(key) for pool in (extended, whole))
        np.testing.assert_allclose(to_numpy(actual_rows), to_numpy(expected_rows), atol=1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_extended_pool_equals_whole_pool(backend):
    rows, queries = make_rows()
    base = Pool(Views(a=rows[:300]), backend, "auto")
    extended = extend_pool(extend_pool(base, rows[300:303]), rows[303:])
    check_equals_whole_pool(extended, rows, queries, k=3)
    assert extended.indexes["a"].base is base.indexes["a"]
    assert (base.n_rows, len(base.indexes["a"]), extended.n_rows) == (300, 300, 400)


@pytest.mark.parametrize("k", [1, 64, 350])
@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_extended_pool_survives_pickling(convert, k):
    rows, queries = make_rows()
    extended = extend_pool(Pool(Views(a=convert(rows[:300])), "auto", "cpu"), rows[300:])
    check_equals_whole_pool(pickle.loads(pickle.dumps(extended)), convert(rows), queries, k)


def test_memory_map_is_extended_in_place(tmp_path):
    rows, queries = make_rows()
    np.save(tmp_path / "a.npy", rows[:300])
    with config_context(working_memory=1):
        base = Pool(Views(a=np.load(tmp_path / "a.npy", mmap_mode="r")), "auto", "cpu")
    assert not isinstance(base.indexes["a"].rows, np.ndarray)
    check_equals_whole_pool(extend_pool(base, rows[300:]), rows, queries, k=10)
