"""The CPU search with principal axes, which these tests force on small pools."""

import threading
import time

import numpy as np
import pytest

from rashomon_rep import config_context
from rashomon_rep._utils import normalize_rows, override_thread_count
from rashomon_rep.neighbors import CosineIndex, NumpyBackend
from rashomon_rep.neighbors._cpu import costs, quantization, quantizer, refinement, symmetric, tiles
from rashomon_rep.neighbors._cpu.operands import Operand
from tests.brute_force import assert_exact, compute_cosines, find_nearest
from tests.neighbors.backends import needs_int8
from tests.neighbors.data import ROW_FACTORIES, make_low_rank

pytestmark = needs_int8


@pytest.fixture(autouse=True)
def forced_axes(monkeypatch):
    def select_32_axes(sample, center, *arguments):
        centered = sample - center
        return np.linalg.eigh(centered.T @ centered)[1][:, -32:].copy()

    monkeypatch.setattr(costs, "is_pca_faster", lambda *arguments: True)
    monkeypatch.setattr(quantizer, "PCA_SAMPLE_ROWS", 32)
    monkeypatch.setattr(quantizer, "_select_principal_axes", select_32_axes)
    monkeypatch.setattr(refinement, "_SAMPLE_STRIDE", 8)
    monkeypatch.setattr(symmetric.SymmetricSearch, "is_symmetry_faster", lambda self: True)


def build_index(pool):
    index = CosineIndex(pool, backend=NumpyBackend("int8"))
    assert get_operand(index).fine_codes
    return index


def get_operand(index):
    return index._built_index.structure.get_operand(1, 1)


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("width", [33, 130, 600])
def test_fine_bounds_are_within_their_error(make_rows, width, rng):
    half = make_rows(rng, 24, width)
    rows = normalize_rows(np.r_[half, -half[:12], half[:12]], "rows", compiled=True)
    codes = quantization.quantize_finely(rows, quantizer.Quantizer.from_pool(rows, "int8"))
    left, right = np.indices((48, 48), np.int32).reshape(2, -1)
    bounds = np.empty(48 * 48, np.float32)
    refinement.write_pair_bounds(codes, codes, left, right, bounds, True)
    excess = bounds - (rows.astype(float) @ rows.astype(float).T).ravel()
    errors = codes.terms[:, quantization.ERROR]
    assert excess.min() >= 0
    assert (excess <= 2 * errors[left] * errors[right] + 1e-5).all()


@pytest.mark.parametrize(("seed", "make_rows"), list(enumerate(2 * ROW_FACTORIES)))
def test_two_stages_give_the_neighbors_of_float32(seed, make_rows):
    rng = np.random.default_rng(seed)
    pool = make_rows(rng, rng.integers(400, 1300), rng.integers(33, 150))
    cuts = sorted(rng.integers(1, 60, size=2))
    index, k = build_index(pool), cuts[-1]
    expected = CosineIndex(pool, backend=NumpyBackend("float32")).search(index.rows, k)[1]
    with config_context(working_memory=[1, 512][seed % 2]), override_thread_count(1 + seed % 3):
        distances, indices = index.search_pool(k)
        cut_results = index.search(index.rows, k, cuts), index.search_pool(k, cuts=cuts)
    assert_exact(pool, pool, distances, indices)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(index.search(index.rows[-1:], k)[1], expected[-1:])
    for _, indices in cut_results:
        for cut in cuts:
            np.testing.assert_array_equal(np.sort(indices[:, :cut]), np.sort(expected[:, :cut]))


@pytest.mark.parametrize("offset", [0.05, 0.3, 1])
def test_too_high_an_estimated_threshold_repeats_the_search(offset, rng, monkeypatch):
    estimate = refinement.estimate_thresholds
    monkeypatch.setattr(
        refinement, "estimate_thresholds", lambda *arguments: estimate(*arguments) + offset
    )
    index = build_index(pool := make_low_rank(rng, 900, 64))
    expected = find_nearest(pool, pool, 10)
    with config_context(working_memory=1):
        np.testing.assert_array_equal(index.search_pool(10)[1], expected)
    np.testing.assert_array_equal(index.search(index.rows, 10)[1], expected)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_estimated_thresholds_are_safe_and_selective_in_any_pool_order(is_sorted, rng):
    labels = np.arange(4000) // 100 if is_sorted else np.arange(4000) % 40
    index = build_index(make_low_rank(rng, 4000, 64) + rng.normal(size=(40, 64))[labels])
    pool = get_operand(index)
    queries = Operand.from_queries(index.rows[::9].copy(), pool.quantizer)
    fine = queries.fine_codes, pool.fine_codes
    thresholds = refinement.estimate_thresholds(queries.codes, fine, pool.sample, 20)
    counts = (compute_cosines(queries.rows, index.rows) > thresholds[:, None]).sum(axis=1)
    assert (counts < 20).mean() < 0.04
    assert np.median(counts) < 100


def test_threads_partition_a_memory_mapped_pool_for_few_queries(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: 2)
    np.save(tmp_path / "pool.npy", pool := make_low_rank(rng, 33_001, 128).astype(np.float32))
    with config_context(working_memory=8):
        index = build_index(np.load(tmp_path / "pool.npy", mmap_mode="r"))
        indices = index.search(index.rows[-3:], 7)[1]
    np.testing.assert_array_equal(indices, find_nearest(pool[-3:], pool, 7))


def test_join_returns_the_similarities_above_the_lower_bounds(rng):
    index = build_index(make_low_rank(rng, 900, 64))
    sides = index.rows[128:], normalize_rows(index.rows[:700] + 0.1, "rows", compiled=True)
    cosines = compute_cosines(*sides)
    bounds = [np.full(len(side), 0.6, np.float32) for side in sides]
    structure = index._built_index.structure
    results = NumpyBackend().search_across(structure, slice(128, 900), sides[1], bounds, 5)
    for (similarities, _), matrix in zip(results, (cosines, cosines.T), strict=True):
        expected = np.sort(matrix)[:, -5:].clip(min=0.6)
        np.testing.assert_allclose(np.sort(similarities).clip(min=0.6), expected, atol=1e-5)


def test_tasks_that_share_a_key_run_in_order(rng):
    keys = rng.integers(8, size=(60, 2)).tolist()
    events = {key: [] for key in range(8)}

    def record(index):
        for _ in range(2):
            for key in keys[index]:
                events[key].append(index)
            time.sleep(0.001 * (index % 3))

    with override_thread_count(4):
        symmetric.run_with_exclusive_keys(record, keys)
    assert all(indices == sorted(indices) for indices in events.values())
    assert sum(map(len, events.values())) == 240


def test_failed_task_cancels_the_tasks_that_wait_for_it():
    started = []
    thread_count = threading.active_count()

    def fail(index):
        started.append(index)
        time.sleep(0.01)
        raise KeyError(index)

    with override_thread_count(3), pytest.raises(KeyError):
        symmetric.run_with_exclusive_keys(fail, [[0]] * 5)
    assert started == [0]
    assert threading.active_count() == thread_count
