"""The float16 filter, with its Triton kernels and with their torch equivalents.

Without a GPU, the kernels run in Triton's interpreter.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rashomon_rep.neighbors import CosineIndex, TorchBackend
from rashomon_rep.neighbors._gpu import half_filter, support
from tests.brute_force import assert_exact, compute_cosines, find_nearest
from tests.neighbors.data import ROW_FACTORIES, make_isotropic, make_mostly_equal, make_signs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(support, "can_use_triton", lambda device: request.param == "triton")
    if request.param == "triton":
        pytest.importorskip("triton")


def build_index(pool):
    return CosineIndex(pool, backend=TorchBackend(DEVICE, product="fused"))


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
def test_candidates_include_the_nearest_rows(make_rows, rng):
    pool, queries = make_rows(rng, 700, 72), make_rows(rng, 4, 72)
    rows = build_index(pool).device_rows
    unit_queries = build_index(queries).device_rows.tensor
    cosines = compute_cosines(queries, pool)
    is_required = cosines >= np.sort(cosines)[:, [-5]] - 1e-9
    for group_size in (8, 128):
        pairs = rows.filter.find_candidates(unit_queries, 5, group_size, len(pool) + 128)
        counts = np.zeros(cosines.shape, int)
        np.add.at(counts, tuple(indices.cpu().numpy() for indices in pairs), 1)
        assert counts.max() == 1
        assert counts[is_required].all()


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize(("query_count", "width"), [(1, 300), (131, 5)])
def test_search_is_exact_for_partial_tiles(query_count, width, rng):
    index, queries = (
        build_index(pool := make_isotropic(rng, 270, width)),
        make_isotropic(rng, query_count, width),
    )
    assert_exact(queries, pool, *index.search(index.normalize_queries(queries, "queries"), 2))


def test_triton_is_opt_in(monkeypatch):
    monkeypatch.setattr(support, "can_use_triton", lambda device: True)
    assert build_index(np.eye(3)).device_rows.filter.uses_triton
    index = CosineIndex(np.eye(3), backend=TorchBackend(DEVICE, product="float16"))
    assert not index.device_rows.filter.uses_triton


@pytest.mark.usefixtures("implementation")
def test_true_ties_go_to_the_lower_index(rng):
    index = build_index(pool := make_signs(rng, 400, 12))
    np.testing.assert_array_equal(
        index.search(index.rows[:5], 7)[1], find_nearest(pool[:5], pool, 7)
    )


def test_queries_with_too_many_candidates_are_searched_by_brute_force(rng):
    index = build_index(pool := make_mostly_equal(rng, 5000, 16))
    queries = index.device_rows.tensor[:40]
    with_candidates = index.device_rows.filter.find_candidates(queries, 3, 32, 600)[0].unique()
    assert 0 < len(with_candidates) < 40
    np.testing.assert_array_equal(index.search(queries, 3)[1], find_nearest(pool[:40], pool, 3))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_filter_leaves_few_candidates(is_sorted, rng):
    labels = rng.integers(500, size=20_000)
    labels = np.sort(labels) if is_sorted else labels
    rows = build_index(
        3 + rng.normal(size=(500, 64))[labels] + make_isotropic(rng, 20_000, 64)
    ).device_rows
    group_size = half_filter.select_group_size(len(rows), 20)
    query_indices, _ = rows.filter.find_candidates(rows.tensor[::100], 20, group_size, 10_000)
    assert len(query_indices) < 200 * 2.5 * 20


def test_kernels_compile_for_ampere_and_hopper():
    pytest.importorskip("triton")
    # Triton chooses between its interpreter and its compiler when it is imported.
    subprocess.run(
        [sys.executable, "-W", "error", "-m", "tests.neighbors.compile_kernels"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
