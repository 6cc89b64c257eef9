import os
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views, config_context
from rashomon_rep.neighbors import CosineIndex, FaissBackend, NumpyBackend
from rashomon_rep.neighbors.rows import LazyRows
from tests.brute_force import assert_exact
from tests.neighbors.backends import BACKENDS, PRODUCTS
from tests.neighbors.data import ROW_FACTORIES


@pytest.fixture(autouse=True)
def small_working_memory():
    with config_context(working_memory=1):
        yield


@pytest.fixture
def map_factory(tmp_path):
    def write_map(array, name="rows"):
        np.save(tmp_path / f"{name}.npy", array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    return write_map


def assert_matches_in_memory(array, backend="auto"):
    lazy = CosineIndex(array, backend=backend)
    # Not lazy.rows, which a torch backend may hold on its device.
    assert isinstance(lazy._rows, LazyRows)
    pool = np.array(array["pool"] if isinstance(array, Views) else array)
    with config_context(working_memory=512):
        eager = CosineIndex(pool)
        expected = eager.search_pool(6)[1]
    distances, indices = lazy.search(eager.rows[::40], 6)
    assert_exact(pool[::40], pool, distances, indices)
    np.testing.assert_array_equal(indices, expected[::40])
    np.testing.assert_array_equal(lazy.search_pool(6)[1], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_reads_a_float16_map(backend, map_factory, rng):
    assert_matches_in_memory(map_factory(rng.normal(size=(700, 64)).astype(np.float16)), backend)


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_adversarial_rows_match_the_in_memory_search(make_rows, product, map_factory, rng):
    assert_matches_in_memory(
        map_factory(make_rows(rng, 900, 64).astype(np.float16)), NumpyBackend(product)
    )


LAYOUTS = {
    "float32": lambda rows, write_map: write_map(rows.astype(np.float32)),
    "float64": lambda rows, write_map: write_map(rows),
    "huge": lambda rows, write_map: write_map((rows * 1e37).astype(np.float32)),
    "extreme": lambda rows, write_map: write_map(rows * 1e-120),
    "integers": lambda rows, write_map: write_map((rows * 20).astype(np.int8)),
    "big-endian": lambda rows, write_map: write_map(rows.astype(">f4")),
    "Fortran": lambda rows, write_map: write_map(np.asfortranarray(rows)),
    "columns": lambda rows, write_map: write_map(np.tile(rows, 2))[:, 64:],
    "subset": lambda rows, write_map: Views(pool=write_map(rows.astype(np.float16)))[
        rows[:, 0] < 1
    ][::-1],
    "Dask": lambda rows, write_map: da.from_array(rows, chunks=(400, 40)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_layout_matches_the_in_memory_search(layout, product, map_factory, rng):
    assert_matches_in_memory(
        LAYOUTS[layout](rng.normal(size=(900, 64)), map_factory), NumpyBackend(product)
    )


def test_an_approximate_index_is_built_once(map_factory, rng):
    index = CosineIndex(map_factory(rng.normal(size=(900, 64))), backend=FaissBackend("HNSW16"))
    assert (index.search(index.take(slice(0, 50)), 3)[1][:, 0] == np.arange(50)).mean() > 0.9


@pytest.mark.parametrize("measure", ["ndcg", "ndcg_full", "spearman", "cka", "cka_rbf"])
def test_every_measure_matches_the_in_memory_result(measure, map_factory, rng):
    a = rng.normal(size=(800, 64)).astype(np.float16)
    eager = Views(a=a, b=a + rng.normal(size=a.shape).astype(np.float16))
    lazy = Views({name: map_factory(array, name) for name, array in eager.items()})
    scorer = LatentAgreementScorer(8, measure=measure)
    expected = scorer.fit(eager[:700]).transform(eager[690:720])
    np.testing.assert_array_equal(scorer.fit(lazy[:700]).transform(lazy[690:720]), expected)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(scorer)).transform(lazy[690:720]), expected
    )


def test_neither_pool_nor_queries_are_copied(map_factory, rng):
    rows = map_factory(rng.standard_normal((40_000, 256), np.float32).astype(np.float16))
    X = Views(a=rows, b=rows)[rng.permutation(40_000)]
    with config_context(working_memory=8):
        NeighborhoodAgreement(3).fit(X[:5000]).score_samples(X[:600])
        tracemalloc.start()
        try:
            NeighborhoodAgreement(3).fit(X).score_samples(X[:600])
            NeighborhoodAgreement(3).fit(X[:100]).score_samples(X)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2 * rows.nbytes


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_error_names_the_invalid_row(value, map_factory, rng):
    rows = rng.normal(size=(9000, 64)).astype(np.float16)
    rows[8765] = value
    with pytest.raises(ValueError, match="Row 8765 of view 'clip'"):
        CosineIndex(map_factory(rows), "clip")


def test_overwritten_file_raises(map_factory, rng):
    index = CosineIndex(map_factory(rng.normal(size=(900, 64))))
    queries = index.take(slice(0, 3))
    map_factory(rng.normal(size=(900, 64)))
    with pytest.raises(ValueError, match="changed since fit"):
        index.search(queries, 3)
    with pytest.raises(ValueError, match="changed since fit"):
        index.take(slice(0, 3))


@pytest.mark.parametrize("writer", ["same map", "another map"])
def test_one_modified_pool_row_raises(writer, tmp_path, rng):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (900, 64))
    rows[:] = rng.normal(size=rows.shape)
    index = CosineIndex(rows[:800])
    queries = index.take(slice(0, 3))
    target = rows if writer == "same map" else np.load(tmp_path / "rows.npy", mmap_mode="r+")
    target[850] *= -1  # Outside the pool.
    assert index.search(queries, 1)[1].ravel().tolist() == [0, 1, 2]
    target[7] *= -1
    with pytest.raises(ValueError, match="changed since fit"):
        index.search(queries, 1)


def test_a_truncated_file_raises_before_it_is_read(map_factory, rng):
    rows = map_factory(rng.normal(size=(900, 64)))
    X = Views(a=rows, b=rows[:, :60])
    queries = Views({name: np.array(array) for name, array in X[:60].items()})
    in_place = NeighborhoodAgreement(5).fit(X)
    copied = NeighborhoodAgreement(5).fit(queries)
    os.truncate(rows.filename, 200)
    for call, argument in [(in_place.transform, queries), (copied.transform, X), (copied.fit, X)]:
        with pytest.raises(ValueError, match=r"rows\.npy was truncated"):
            call(argument)


def test_a_file_that_is_replaced_by_renaming_keeps_its_results(map_factory, rng):
    index = CosineIndex(rows := map_factory(rng.normal(size=(900, 64))))
    queries = index.take(slice(0, 30))
    expected = index.search(queries, 3)[1]
    os.replace(map_factory(np.ones((5, 64)), "other").filename, rows.filename)
    np.testing.assert_array_equal(index.search(queries, 3)[1], expected)


def test_oversized_result_raises_with_its_size(rng):
    scorer = NeighborhoodAgreement().fit(Views(a=(a := rng.normal(size=(2000, 4))), b=a))
    oversized = np.broadcast_to(a[0], (10**10, 4))
    with pytest.raises(MemoryError, match=r"would take 223,517\.4 GiB"):
        scorer.kneighbors(Views(a=oversized, b=oversized), 1000)


def test_dask_array_of_unknown_shape_raises(rng):
    rows = da.from_array(rng.normal(size=(10, 4)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        Views(a=rows[rows[:, 0] > 0])
