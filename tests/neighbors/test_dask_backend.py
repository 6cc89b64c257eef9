import os
import pickle
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from distributed.core import Status
from sklearn.base import clone

from rashomon_rep import (
    AgreementTemperatureScaler,
    FailureDetector,
    LatentAgreementScorer,
    NeighborhoodAgreement,
    Views,
    config_context,
    load,
    save,
)
from rashomon_rep._utils.arrays import normalize_rows
from rashomon_rep.neighbors import CosineIndex, DaskBackend, NumpyBackend
from rashomon_rep.neighbors._cluster import assignment, shards
from tests.brute_force import assert_exact, find_nearest
from tests.neighbors.backends import needs_int8
from tests.neighbors.data import ROW_FACTORIES

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=2, **CLUSTER_OPTIONS) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture
def views(rng):
    a = rng.normal(size=(1500, 24))
    return Views(a=a, b=a[:, :16] + 0.3 * rng.normal(size=(1500, 16)))


def assert_same_results(scorer, pool, queries, local_pool):
    local = clone(scorer).set_params(backend="numpy")
    np.testing.assert_array_equal(scorer.fit_transform(pool), local.fit_transform(local_pool))
    np.testing.assert_array_equal(scorer.transform(queries), local.transform(queries))
    for name, indices in scorer.kneighbors(queries)[1].items():
        np.testing.assert_array_equal(indices, local.kneighbors(queries)[1][name])


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("max_shard_size", [2**27, 6000])
def test_adversarial_rows_match_the_local_search(
    client, make_rows, max_shard_size, rng, monkeypatch
):
    monkeypatch.setattr(shards, "_MAX_SHARD_SIZE", max_shard_size)
    pool = make_rows(rng, 930, 24)
    index, local = CosineIndex(pool, backend=DaskBackend(client)), CosineIndex(pool)
    distances, indices = index.search(index.rows[::3], 40)
    assert_exact(pool[::3], pool, distances, indices)
    np.testing.assert_array_equal(indices, local.search(local.rows[::3], 40)[1])
    for k in (9, 40):
        np.testing.assert_array_equal(index.search_pool(k)[1], local.search_pool(k)[1])


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@needs_int8
def test_int8_shard_join_is_exact(client, make_rows, rng):
    backend = NumpyBackend("int8")
    index = CosineIndex(
        pool := make_rows(rng, 1500, 40), backend=DaskBackend(client, backend=backend)
    )
    assert_exact(pool, pool, *index.search_pool(7))


@pytest.mark.parametrize(("n_pool", "k"), [(1, 1), (3, 2), (101, 100), (101, 101)])
def test_k_up_to_the_pool_size_is_exact(client, n_pool, k, rng):
    index = CosineIndex(pool := rng.normal(size=(n_pool, 5)), backend=DaskBackend(client))
    np.testing.assert_array_equal(index.search(index.rows, k)[1], find_nearest(pool, pool, k))
    np.testing.assert_array_equal(index.search_pool(k)[1], find_nearest(pool, pool, k))


@pytest.mark.parametrize(("names", "n_shards"), [("ab", [1, 1]), ("abc", [2, 2]), ("wb", [1, 2])])
def test_views_are_split_into_the_fewest_balanced_shards(client, views, names, n_shards):
    pool = views.assign(c=views["a"] ** 3, w=np.tile(views["a"], 60)).select(names)
    scorer = NeighborhoodAgreement(backend=DaskBackend(client))
    assert_same_results(scorer, pool, pool[:50], pool)
    futures = [
        f for index in scorer._pool.indexes.values() for f in index._built_index.structure.futures
    ]
    shard_counts = Counter(
        worker for addresses in client.who_has(futures).values() for worker in addresses
    )
    assert sorted(shard_counts.values()) == n_shards


@pytest.mark.parametrize("seed", range(40))
def test_worker_loads_are_balanced(seed):
    rng = np.random.default_rng(seed)
    widths = rng.integers(1, 4096, rng.integers(1, 7)).tolist()
    n_workers = int(2 ** (seed / 5))
    loads = np.zeros(n_workers)
    for position, width in enumerate(widths):
        for worker, fraction in assignment.assign_workers(
            position, widths, range(n_workers)
        ).items():
            loads[worker] += fraction * (width + assignment._SELECTION_WIDTH)
    assert loads.sum() == pytest.approx(sum(widths) + len(widths) * assignment._SELECTION_WIDTH)
    assert loads.max() <= 1.17 * loads.mean()


def test_error_in_one_view_does_not_wait_for_another_view(client, views, tmp_path):
    class FailsOrHangs(NumpyBackend):
        def search(self, index, queries, k):
            while queries.shape[1] == 16 and not (tmp_path / "released").exists():
                time.sleep(0.01)
            raise ZeroDivisionError

    scorer = NeighborhoodAgreement(backend=DaskBackend(client, backend=FailsOrHangs())).fit(views)
    with pytest.raises(ZeroDivisionError):
        scorer.transform(views[:5])
    (tmp_path / "released").touch()


@pytest.mark.parametrize("measure", ["ndcg", "ndcg_full", "cka"])
def test_dask_array_views_match_local_results(client, views, measure):
    pool = Views({name: da.from_array(array, chunks=400) for name, array in views.items()})
    scorer = LatentAgreementScorer(10, measure=measure, backend=DaskBackend(client))
    rows = np.random.default_rng(0).permutation(1500)[:500]
    assert_same_results(scorer, pool[rows], pool[:90], views[rows])


@pytest.mark.parametrize("estimator_class", [AgreementTemperatureScaler, FailureDetector])
def test_estimator_with_a_dask_reference_fits_and_saves(
    client, estimator_class, views, rng, tmp_path
):
    X = views.assign(logits=3 * views["a"][:, :4])
    y = (X["logits"] + rng.gumbel(size=(1500, 4))).argmax(axis=1)[1100:1400]
    reference = Views({name: da.from_array(array, chunks=400) for name, array in X[:1100].items()})
    remote = estimator_class(reference=reference, backend=DaskBackend(client)).fit(X[1100:1400], y)
    save(remote, tmp_path / "model")
    expected = estimator_class(reference=X[:1100]).fit(X[1100:1400], y).score_samples(X[1400:])
    for model in (remote, load(tmp_path / "model")):
        np.testing.assert_allclose(model.score_samples(X[1400:]), expected, atol=1e-6)


def test_a_dask_array_is_computed_in_fit_and_not_by_the_client(client, views, tmp_path):
    def record_process(block):
        if block.size > 1:
            (tmp_path / f"{os.getpid()}-{time.time_ns()}").touch()
        return block

    recorded = da.from_array(views["a"], chunks=(750, -1)).map_blocks(record_process, dtype=float)
    scorer = LatentAgreementScorer(backend=DaskBackend(client)).fit(views.assign(a=recorded))
    records = set(tmp_path.iterdir())
    assert records
    assert not any(path.name.startswith(f"{os.getpid()}-") for path in records)
    scorer.score_samples(views)
    assert set(tmp_path.iterdir()) == records


def test_memory_mapped_views_match_local_results(client, views, tmp_path):
    np.save(tmp_path / "a.npy", np.tile(views["a"], 4).astype(np.float16))
    mapped = views.assign(a=np.load(tmp_path / "a.npy", mmap_mode="r"))
    with config_context(working_memory=1):
        scorer = NeighborhoodAgreement(5, backend=DaskBackend(client))
        assert_same_results(scorer, mapped, mapped[:50], mapped.assign(a=np.array(mapped["a"])))


def test_error_names_the_invalid_row_of_a_dask_array(client, views):
    invalid = views["a"].copy()
    invalid[1234] = np.nan
    with pytest.raises(ValueError, match="Row 1234 of view 'a'"):
        NeighborhoodAgreement(backend=DaskBackend(client)).fit(views.assign(a=da.asarray(invalid)))


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_search_survives_a_worker_crash(to_array, rng, tmp_path):
    class CrashesOnce(NumpyBackend):
        def search(self, index, queries, k):
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return super().search(index, queries, k)
            os.kill(os.getpid(), 9)

    pool, queries = rng.normal(size=(2000, 128)), rng.normal(size=(1200, 128))
    # Dask does not always restart a killed worker, so no other test shares this cluster.
    with LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster, Client(cluster) as client:
        backend = DaskBackend(client, backend=CrashesOnce("float32"))
        index = CosineIndex(to_array(pool), backend=backend)
        indices = index.search(normalize_rows(queries, "queries"), 7)[1]
    assert (tmp_path / "died").exists()
    np.testing.assert_array_equal(indices, find_nearest(queries, pool, 7))


def test_clones_share_the_client_and_pickles_need_none(cluster, views):
    with Client(cluster) as client:
        scorer = NeighborhoodAgreement(backend=DaskBackend(client))
        assert clone(scorer).backend.client is client
        expected = scorer.fit(views).transform(views[:20])
        pickled = pickle.dumps(scorer)
    with pytest.raises(RuntimeError, match="closed"):
        scorer.transform(views[:20])
    np.testing.assert_array_equal(pickle.loads(pickled).transform(views[:20]), expected)
    with pytest.raises(ValueError, match="no client"):
        NeighborhoodAgreement(backend=DaskBackend()).fit(views)


def test_workers_validate_their_backend(client, views):
    with pytest.raises(ValueError, match="backend must be"):
        NeighborhoodAgreement(backend=DaskBackend(client, backend="annoy")).fit(views)


@pytest.fixture
def disposable_client():
    """A client of in-process workers, which a test may pause or remove."""
    with (
        # The memory monitor would resume a worker that a test has paused.
        dask.config.set({"distributed.worker.memory.pause": False}),
        LocalCluster(n_workers=2, processes=False, protocol="tcp", **CLUSTER_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        yield client


def pause_first_worker(client):
    def pause_worker(dask_worker):
        dask_worker.status = Status.paused

    address = min(client.nthreads())
    client.run(pause_worker, workers=[address])
    while address in shards.wait_for_workers(client):
        time.sleep(0.01)


@pytest.mark.parametrize("is_paused_in_fit", [True, False])
def test_paused_worker_receives_no_data(disposable_client, is_paused_in_fit, rng):
    pool, queries = rng.normal(size=(300, 128)), rng.normal(size=(600, 128))
    if is_paused_in_fit:
        pause_first_worker(disposable_client)
    index = CosineIndex(pool, backend=DaskBackend(disposable_client))
    if not is_paused_in_fit:
        pause_first_worker(disposable_client)
    indices = index.search(normalize_rows(queries, "queries"), 7)[1]
    np.testing.assert_array_equal(indices, find_nearest(queries, pool, 7))


def test_a_cluster_without_workers_raises_after_the_timeout(disposable_client, views, monkeypatch):
    pool = views.assign(a=da.from_array(views["a"]))
    scorer = NeighborhoodAgreement(backend=DaskBackend(disposable_client)).fit(pool)
    disposable_client.cluster.scale(0)
    while disposable_client.nthreads():
        time.sleep(0.01)
    with monkeypatch.context() as patch:
        patch.setattr(disposable_client, "_timeout", 0.1)
        for call in (scorer.transform, scorer.fit):
            with pytest.raises(RuntimeError, match=r"no running worker for 0\.1 s"):
                call(views)
