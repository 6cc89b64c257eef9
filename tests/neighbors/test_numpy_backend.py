import numpy as np
import pytest

from rashomon_rep import config_context
from rashomon_rep._utils import normalize_rows
from rashomon_rep.neighbors import CosineIndex, NumpyBackend
from rashomon_rep.neighbors._cpu import costs, quantization, simd, symmetric, tiles
from rashomon_rep.neighbors._cpu.operands import Operand, is_product_supported
from rashomon_rep.neighbors._cpu.quantizer import INT8_RELATIVE_ERROR, Quantizer
from tests.brute_force import assert_exact, compute_cosines, find_nearest
from tests.neighbors.backends import CODES, PRODUCTS, needs_int8
from tests.neighbors.data import ROW_FACTORIES, make_isotropic, make_low_rank


def as_unit_rows(rows):
    return normalize_rows(rows, "rows", compiled=True)


def assert_same_sets(indices, expected, sizes):
    for size in sizes:
        np.testing.assert_array_equal(np.sort(indices[:, :size]), np.sort(expected[:, :size]))


def make_margins_negative(monkeypatch):
    make_candidates = tiles.Search._make_candidates

    def make_with_negative_margins(self, *arguments):
        candidates = make_candidates(self, *arguments)
        candidates.margins[:] = -0.03 if self.pool.quantizer else 0
        return candidates

    monkeypatch.setattr(tiles.Search, "_make_candidates", make_with_negative_margins)


def compute_bounds_and_errors(rows, quantizer):
    pool, queries = Operand.from_pool(rows, quantizer), Operand.from_queries(rows, quantizer)
    bounds, from_panels = np.empty((2, 192, 192), np.float32)
    quantization.write_tile_bounds(queries.codes, pool.codes, (0, 192, 0, 192), bounds)
    unpacked = quantization.as_query_codes(pool.codes, slice(0, 192), quantizer)
    quantization.write_tile_bounds(unpacked, pool.codes, (0, 192, 0, 192), from_panels)
    np.testing.assert_allclose(from_panels, bounds, atol=1e-6 if quantizer.axes is None else 0.01)
    query_errors = queries.codes.terms[:192, quantization.ERROR]
    return bounds, np.outer(query_errors, pool.codes.terms[:, quantization.ERROR].ravel())


@pytest.mark.parametrize("product", CODES)
@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize(("width", "n_axes"), [(5, None), (130, None), (2048, None), (200, 64)])
def test_quantization_error_is_within_its_two_sided_bound(product, make_rows, width, n_axes, rng):
    half = make_rows(rng, 96, width)
    # Opposite rows give the largest sums of either sign.
    rows = as_unit_rows(np.r_[half, -half[:48], half[:48]])
    quantizer = Quantizer.from_pool(rows, product)
    if n_axes:
        axes = np.linalg.svd(rows - quantizer.center)[2][:n_axes].T.copy()
        quantizer = quantizer._replace(axes=axes)
    bounds, errors = compute_bounds_and_errors(rows, quantizer)
    excess = bounds - rows.astype(float) @ rows.astype(float).T
    assert excess.min() >= 0
    assert (excess <= 2 * errors + 1e-5).all()


@pytest.mark.parametrize("product", CODES)
def test_codes_do_not_overflow_without_a_rotation(product, rng):
    quantizer = Quantizer(np.dtype(product), np.zeros(256, "f"), None, np.empty((0, 256), "f"))
    lengths = rng.integers(1, 257, size=(192, 1))
    rows = as_unit_rows((np.arange(256) < lengths) * rng.choice([-1, 1], (192, 1)))
    bounds, errors = compute_bounds_and_errors(rows, quantizer)
    assert (np.abs(bounds - errors - compute_cosines(rows, rows)) <= errors).all()


@pytest.mark.parametrize("product", CODES)
@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("width", [1024, 1100, 2100])
def test_wide_rows_are_rescored_within_tolerance(product, make_rows, width, rng):
    pool = as_unit_rows(make_rows(rng, 100, width))
    backend = NumpyBackend(product)
    result = backend.search(backend.build(pool), pool, 30)
    expected = np.take_along_axis(compute_cosines(pool, pool), result[1], 1)
    index = CosineIndex(pool, backend=backend)
    error = np.abs(result[0] - expected).max()
    assert error <= index.tolerance
    assert error < 4e-5 or make_rows is not make_isotropic
    assert_exact(pool, pool, *index.search(pool, 30))
    assert_same_sets(index.search(pool, 30, [30])[1], index.search(pool, 30)[1], [30])


@needs_int8
@pytest.mark.parametrize(
    ("make_rows", "is_truncated"), [(make_low_rank, True), (make_isotropic, False)]
)
def test_int8_verifies_typical_queries_and_truncates_only_low_rank_pools(
    make_rows, is_truncated, rng
):
    rows = make_rows(rng, 17_100, 160)
    pool, queries = as_unit_rows(rows[:17_000]), as_unit_rows(rows[17_000:])
    quantizer = Quantizer.from_pool(pool, "int8", trial_k=60)
    assert (quantizer.width < 160) == is_truncated
    search = tiles.Search(Operand(queries), Operand.from_pool(pool, quantizer), 10)
    search.run()
    assert search.is_verified.mean() > 0.95
    mixed_queries = as_unit_rows(np.r_[queries, make_isotropic(rng, 40, 160)])
    index = CosineIndex(pool)
    operands = index._built_index.structure.operands
    assert not operands
    for n_queries, uses_pca in ((1, False), (8000, True), (1, True)):
        index.search(pool[:n_queries], 10)
        assert_exact(mixed_queries, pool, *index.search(mixed_queries, 10))
        assert list(operands) == [("int8", uses_pca)]


@pytest.mark.parametrize(("rank", "uses_int8"), [(4096, False), (100, True)])
def test_int8_is_selected_for_wide_rows_only_at_a_low_error_ratio(rank, uses_int8, rng):
    rows = rng.standard_normal((2500, rank), np.float32)
    pool = as_unit_rows(1 + rows[:, np.arange(4096) % rank])
    error_ratio = costs.estimate_int8_error_ratio(pool)
    assert error_ratio == pytest.approx(2 * INT8_RELATIVE_ERROR * rank**0.5, rel=0.15)
    large = np.broadcast_to(pool[0], (10**6, 4096))
    assert (
        "int8" in costs.select_quantization_dtypes(large, error_ratio, 1000, 10, True)
    ) == uses_int8


@pytest.mark.parametrize("product", CODES)
@pytest.mark.parametrize("cuts", [None, [4, 10]])
def test_too_high_a_threshold_fails_verification(product, cuts, rng, monkeypatch):
    make_margins_negative(monkeypatch)
    monkeypatch.setattr(symmetric.SymmetricSearch, "is_symmetry_faster", lambda self: True)
    index = CosineIndex(pool := rng.normal(size=(1500, 64)), backend=NumpyBackend(product))
    for distances, indices in (
        index.search(index.rows, 10, cuts),
        index.search_pool(10, cuts=cuts),
    ):
        assert_same_sets(indices, find_nearest(pool, pool, 10), cuts or range(1, 11))
        if cuts is None:
            assert_exact(pool, pool, distances, indices)


@needs_int8
@pytest.mark.parametrize("exact_ranks", [(5, 20), (0, 5)])
def test_incorrect_bounds_at_a_cut_fail_verification(exact_ranks, rng, monkeypatch):
    # With k as large as the pool, no threshold can fail: only the bounds at the cut can.
    make_margins_negative(monkeypatch)
    pool, queries = np.split(as_unit_rows(rng.normal(size=(2020, 64))), [20])
    backend = NumpyBackend("int8")
    values, indices = backend.search(backend.build(pool), queries, 20, exact_ranks)
    assert_same_sets(
        np.take_along_axis(indices, np.argsort(-values), 1), find_nearest(queries, pool, 5), [5]
    )


@pytest.mark.parametrize("product", CODES)
@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("seed", range(3))
def test_estimates_never_cross_a_cut(product, make_rows, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(symmetric.SymmetricSearch, "is_symmetry_faster", lambda self: True)
    pool = make_rows(rng, rng.integers(100, 1400), rng.integers(3, 300))
    cuts = sorted(rng.integers(1, 70, size=rng.integers(1, 4)))
    index = CosineIndex(pool, backend=NumpyBackend(product))
    k = cuts[-1]
    distances, indices = CosineIndex(pool, backend=NumpyBackend("float32")).search(index.rows, k)
    with config_context(working_memory=[1, 512][seed % 2]):
        results = index.search(index.rows, k, cuts), index.search_pool(k, cuts=cuts)
    for estimated_distances, estimated_indices in results:
        assert_same_sets(estimated_indices, indices, cuts)
        is_close = distances < 9e-4
        np.testing.assert_allclose(estimated_distances[is_close], distances[is_close], atol=2e-5)


@pytest.mark.parametrize("n_values", [1, 7, 31, 32, 33, 64, 200])
def test_selection_matches_a_sort_at_every_k(n_values, rng):
    pool = as_unit_rows(rng.integers(-2, 3, size=(n_values, 6)) + 0.5)
    backend = NumpyBackend("float32")
    expected = -np.sort(-pool @ pool.T)
    for k in range(1, n_values + 1):
        result = backend.search(backend.build(pool), pool, k)[0]
        np.testing.assert_allclose(-np.sort(-result), expected[:, :k], atol=1e-6)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
@pytest.mark.parametrize("n_threads", [1, 3])
def test_symmetric_search_in_sections_is_exact(product, make_rows, n_threads, rng, monkeypatch):
    monkeypatch.setattr(symmetric, "get_thread_count", lambda: n_threads)
    monkeypatch.setattr(symmetric.SymmetricSearch, "is_symmetry_faster", lambda self: True)
    index = CosineIndex(pool := make_rows(rng, 1111, 24), backend=NumpyBackend(product))
    progress = []
    with config_context(working_memory=1):
        distances, indices = index.search_pool(5, progress.append)
    assert_exact(pool, pool, distances, indices)
    assert sum(progress) == pytest.approx(1111, rel=0.1)


@pytest.mark.parametrize("product", PRODUCTS)
def test_threads_partition_the_pool_for_few_queries(product, rng, monkeypatch):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: 3)
    index = CosineIndex(pool := rng.normal(size=(70_001, 96)), backend=NumpyBackend(product))
    np.testing.assert_array_equal(
        index.search(index.rows[-2:], 7)[1], find_nearest(pool[-2:], pool, 7)
    )


def test_threads_do_not_split_the_pool_into_parts_smaller_than_k(rng, monkeypatch):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: 2)
    pool = as_unit_rows(rng.standard_normal((65, 65_536), np.float32))
    backend = NumpyBackend("float32")
    indices = backend.search(backend.build(pool), pool[:1], 8)[1]
    assert_same_sets(indices, find_nearest(pool[:1], pool, 8), [8])


def test_processors_without_avx2_use_float32(rng, monkeypatch):
    monkeypatch.setattr(simd, "VECTOR_BYTES", 0)
    monkeypatch.setattr(quantization, "quantize_pool", None)
    monkeypatch.setattr(
        "rashomon_rep.neighbors._cpu.operands.is_product_supported",
        is_product_supported.__wrapped__,
    )
    index = CosineIndex(pool := rng.normal(size=(3000, 64)))
    assert_exact(pool[:9], pool, *index.search(index.rows[:9], 5))
    with pytest.raises(ValueError, match="AVX2"):
        CosineIndex(pool, backend=NumpyBackend("int8"))


@pytest.mark.parametrize("product", CODES)
def test_product_that_fails_its_self_test_is_unsupported(product, monkeypatch):
    assert is_product_supported(product)
    monkeypatch.setattr(quantization, "write_tile_bounds", lambda *arguments: arguments[-1].fill(0))
    with pytest.warns(UserWarning, match="self-test"):
        assert not is_product_supported.__wrapped__(product)


def test_unaligned_rows_are_aligned_on_restore(rng):
    rows = as_unit_rows(rng.normal(size=(300, 40)))
    unaligned = np.frombuffer(b"xy" + rows.tobytes(), np.float32, offset=2).reshape(rows.shape)
    assert not unaligned.flags.aligned
    index = CosineIndex.restore(unaligned, "numpy", "cpu")
    assert index.rows.flags.aligned
    assert_exact(rows, rows, *index.search(unaligned, 5))


@pytest.mark.parametrize("make_rows", ROW_FACTORIES)
def test_small_search_needs_no_search_kernel_and_matches_a_large_one(make_rows, rng, monkeypatch):
    index = CosineIndex(pool := make_rows(rng, 300, 24))
    queries = np.tile(index.rows, (14, 1))
    assert not costs.is_search_small(len(queries), len(pool))
    expected_distances, expected_indices = (array[:300] for array in index.search(queries, 9))
    monkeypatch.setattr(tiles, "selection", None)
    for distances, indices in (index.search(index.rows, 9), index.search_pool(9)):
        assert_exact(pool, pool, distances, indices)
        np.testing.assert_array_equal(indices, expected_indices)
        np.testing.assert_allclose(distances, expected_distances, atol=index.tolerance)
