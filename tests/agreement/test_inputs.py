"""Every input container gives the same result as an array, or an error that names the cause."""

import io

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement, Views, config_context
from rashomon_rep.agreement import MisalignedViewsWarning
from rashomon_rep.agreement._comparison import MEASURES
from tests.synthetic import make_views

# Integers that every dtype below represents exactly.
X = Views({name: np.rint(8 * array) for name, array in make_views(120)[0].items()})
A = X["a"]


def make_read_only_map(array, directory):
    np.save(directory / "view.npy", array.astype(np.float16))
    return np.load(directory / "view.npy", mmap_mode="r")


class IncreasingIndexStore:
    """Reads rows as an HDF5 dataset does: by a slice, or by strictly increasing indices."""

    def __init__(self, array):
        self.array = array
        self.shape = array.shape

    def __getitem__(self, key):
        assert isinstance(key, slice) or (np.diff(key) > 0).all()
        return self.array[key]


def write_csv_with_index(array):
    return io.StringIO(pd.DataFrame(array).to_csv())


CONTAINERS = {
    "pandas CSV with its index": lambda a, _: pd.read_csv(write_csv_with_index(a)),
    "polars CSV with an index": lambda a, _: pl.read_csv(write_csv_with_index(a)),
    "pandas table of one vector column": lambda a, _: pd.DataFrame({"e": list(a)}),
    "polars table of one vector column": lambda a, _: pl.DataFrame({"e": a.tolist()}),
    "pooled feature maps": lambda a, _: torch.tensor(a)[:, :, None, None],
    "batches of one": lambda a, _: list(a[:, None]),
    "HDF5": lambda a, _: IncreasingIndexStore(a),
    "list of sparse rows": lambda a, _: list(sparse.csr_matrix(a)),
    "float16": lambda a, _: a.astype(np.float16),
    "longdouble": lambda a, _: a.astype(np.longdouble),
    "integers": lambda a, _: a.astype(np.int8),
    "big-endian": lambda a, _: a.astype(">f4"),
    "objects": lambda a, _: a.astype(object),
    "fortran": lambda a, _: np.asfortranarray(a),
    "negative strides": lambda a, _: a[::-1, ::-1].copy()[::-1, ::-1],
    "masked": lambda a, _: np.ma.masked_invalid(a),
    "huge": lambda a, _: a.astype(float) * 2.0**900,
    "tiny": lambda a, _: a.astype(float) * 2.0**-900,
    "read-only map": make_read_only_map,
    "lists": lambda a, _: a.tolist(),
    "bfloat16": lambda a, _: torch.tensor(a).bfloat16(),
    "grad": lambda a, _: torch.tensor(a, requires_grad=True),
    "list of tensors": lambda a, _: list(torch.tensor(a, requires_grad=True)),
    "pandas": lambda a, _: pd.DataFrame(a, index=range(500, 500 + len(a))),
    "pandas nullable": lambda a, _: pd.DataFrame(a).convert_dtypes(),
    "pandas column of vectors": lambda a, _: pd.Series(list(a)),
    "polars": lambda a, _: pl.DataFrame(a),
    "polars array column": lambda a, _: pl.Series(a),
    "polars list column": lambda a, _: pl.Series(a.tolist()),
    "datasets column": lambda a, _: datasets.Dataset.from_dict({"e": a})["e"],
    "datasets torch column": lambda a, _: datasets.Dataset.from_dict({"e": a}).with_format("torch")[
        "e"
    ],
}


@pytest.mark.parametrize("form", CONTAINERS)
def test_every_container_gives_the_same_result_as_an_array(form, tmp_path):
    views = X.assign(a=CONTAINERS[form](A.copy(), tmp_path))
    expected = NeighborhoodAgreement(9).fit(X[:100]).transform(X[[119, 3, 100]])
    scorer = NeighborhoodAgreement(9).fit(views[:100])
    np.testing.assert_array_equal(scorer.transform(views[[119, 3, 100]]), expected)


@pytest.mark.parametrize("backend", ["numpy", "torch", "faiss"])
def test_inputs_are_left_unchanged(backend):
    NeighborhoodAgreement(backend=backend).fit(views := X.assign(a=A.copy())).transform(views)
    np.testing.assert_array_equal(views["a"], A)


@pytest.mark.parametrize(
    ("row", "other", "cosine"),
    [
        (np.full(768, 10, np.float16), np.eye(768)[0], 768**-0.5),
        (np.float32([2e38, 3e38]), [1, 0], 2 / 13**0.5),
        (np.float32([3e-25, 4e-25]), [1, 0], 0.6),
    ],
)
def test_extreme_magnitudes_give_the_correct_cosine(row, other, cosine):
    scorer = NeighborhoodAgreement(1, exclude_self=False).fit([[other], [other]])
    distances, _ = scorer.kneighbors([row[None], row[None]])
    assert distances["view0"][0, 0] == pytest.approx(1 - cosine, abs=1e-6)


@pytest.mark.parametrize(("value", "fault"), [(np.nan, "NaN"), (np.inf, "infinity"), (0, "zeros")])
def test_error_names_a_non_finite_or_all_zero_row(value, fault):
    many = X[np.arange(3000) % 120]
    invalid = many.assign(b=np.where(np.arange(3000)[:, None] == 2917, value, many["b"]))
    with pytest.raises(ValueError, match=f"Row 2917 of view 'b'.*{fault}"):
        NeighborhoodAgreement().fit(invalid)
    if value != 0:
        scorer = NeighborhoodAgreement().fit(X)
        with config_context(working_memory=1), pytest.raises(ValueError, match="Row 2917 of view"):
            scorer.transform(invalid)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("view", ["a", "b"])
def test_an_all_zero_query_scores_zero_in_its_pairs_only(measure, view):
    is_overlap = measure in ("overlap", "jaccard")
    scorer_class = NeighborhoodAgreement if is_overlap else LatentAgreementScorer
    scorer = scorer_class(9, anchor=None, measure=measure).fit(X[:100])
    queries = X[[100, 101, 5, 103]]
    expected = scorer.transform(queries)
    expected[1, [view in pair for pair in scorer.pairs_]] = 0
    queries = queries.assign(**{view: queries[view] * np.float32([[1], [0], [1], [1]])})
    np.testing.assert_allclose(scorer.transform(queries), expected, atol=1e-12)
    np.testing.assert_allclose(scorer.transform(queries[[1]]), expected[[1]], atol=1e-12)


def test_an_all_zero_query_ties_with_every_pool_row_and_matches_none():
    scorer = NeighborhoodAgreement(3).fit(X)
    queries = X[:2].assign(a=A[:2] * [[0], [1]])
    distances, indices = scorer.kneighbors(queries)
    assert distances["a"][0].tolist() == [1, 1, 1]
    assert indices["a"][0].tolist() == [0, 1, 2]
    assert scorer.find_in_pool(queries).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("options", "pool", "message"),
    [
        ({"n_neighbors": 120}, X, "n_neighbors=120.*n_samples=120"),
        ({}, X[:0], "n_neighbors=50.*n_samples=0"),
        ({"n_neighbors": 2.5}, X, "integer"),
        ({"measure": "ndcg"}, X, "'overlap', 'jaccard', got 'ndcg'"),
        ({"exclude_self": "no"}, X, "True or False"),
        ({"anchor": "d"}, X, r"\['a', 'b', 'c'\], got 'd'"),
        ({"anchor": 3}, X, "got 3"),
        ({"views": "ab"}, X, "list of different names"),
        ({"views": ["a", "a"]}, X, "list of different names"),
        ({"views": ["a", "logits"]}, X.assign(logits=A), "no embedding named 'logits'"),
        ({}, Views(a=A, logits=A), "at least two"),
        ({}, X.assign(a=np.ones((120, 5, 4))), "Pool token embeddings"),
        ({}, X.assign(a=np.ones((120, 5, 4))), "join batches"),
        ({}, X.assign(a=A + 1j), "Complex"),
        ({}, X.assign(a=pd.DataFrame(A).assign(id="x")), "'a' must hold numbers"),
    ],
)
def test_invalid_pools_and_parameters_raise(options, pool, message):
    with pytest.raises(ValueError, match=message):
        NeighborhoodAgreement(**options).fit(pool)


def test_queries_must_have_the_fitted_views():
    scorer = NeighborhoodAgreement().fit(X)
    with pytest.raises(ValueError, match=r"no embedding named 'c'.*\['a', 'b'\]"):
        scorer.transform(X.select(["a", "b"]))
    with pytest.raises(ValueError, match="'b' has width 16, but it had width 24"):
        scorer.transform(X.assign(b=A))
    assert scorer.transform(X[:1]).shape == (1, 2)
    assert scorer.transform(X[:0]).shape == (0, 2)


def test_result_larger_than_memory_raises_with_its_size():
    oversized = {name: np.broadcast_to(a[0], (10**9, a.shape[1])) for name, a in X.items()}
    with pytest.raises(MemoryError, match=r"3,352\.8 GiB"):
        NeighborhoodAgreement().fit(X).kneighbors(oversized, 100)


@pytest.mark.parametrize("n_rows", [60, 300, 4000])
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_views_warn(n_rows, seed):
    pool, _ = make_views(n_rows, seed=seed)
    NeighborhoodAgreement().fit(pool)
    shuffled = pool.assign(c=np.random.default_rng(seed).permutation(pool["c"]))
    with pytest.warns(MisalignedViewsWarning, match="views 'a' and 'c' .* misaligned"):
        NeighborhoodAgreement().fit(shuffled)


@pytest.mark.parametrize("table_class", [pd.DataFrame, pl.DataFrame])
def test_columns_match_by_name(table_class):
    columns = {f"dim_{position}": column for position, column in enumerate(A.T)}
    pool = X.assign(a=table_class(columns))[:100]
    reordered = X.assign(a=table_class(dict(reversed(columns.items()))))[100:]
    scorer = NeighborhoodAgreement(9).fit(pool)
    np.testing.assert_array_equal(scorer.transform(reordered), scorer.transform(X[100:]))
    columns["label"] = columns.pop("dim_3")
    with pytest.raises(ValueError, match=r"'a' lacks 1 of the columns.*dim_3"):
        scorer.transform(X.assign(a=table_class(columns)))


@pytest.mark.parametrize("offset", [0, 128], ids=["uint8", "int8"])
@pytest.mark.parametrize("bit_count", [64, 1024])
def test_packed_bits_raise(offset, bit_count, rng):
    packed = np.packbits(A @ rng.normal(size=(16, bit_count)) > 0, axis=1)
    packed = (packed - offset).view(np.int8) if offset else packed
    with pytest.raises(ValueError, match=r"'a' looks like a binary embedding.*unpackbits"):
        NeighborhoodAgreement().fit(X.assign(a=packed))


@pytest.mark.parametrize("largest", [3, 10, 40, 127])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_bytes_are_not_detected_as_packed_bits(largest, dtype, rng):
    wide = A @ rng.normal(size=(16, 256))
    values = np.rint(largest * wide / np.abs(wide).max()) + (128 if dtype is np.uint8 else 0)
    scores = NeighborhoodAgreement().fit_transform(X.assign(a=values.astype(dtype)))
    np.testing.assert_array_equal(scores, NeighborhoodAgreement().fit_transform(X.assign(a=values)))


TIMESTAMPS = 1.7e9 + 1e4 * np.arange(120)[:, None]


@pytest.mark.filterwarnings("ignore::rashomon_rep.agreement.MisalignedViewsWarning")
@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (np.hstack([A, TIMESTAMPS]), r"columns \[16\]"),
        (sparse.csr_array(np.hstack([0 * A, TIMESTAMPS, A, TIMESTAMPS])), r"columns \[16, 33\]"),
        (A.astype(float) + 1e9, "offset"),
    ],
)
def test_a_dominant_column_or_offset_warns(view, cause):
    with pytest.warns(UserWarning, match=f"view 'a'.*{cause}.*StandardScaler"):
        NeighborhoodAgreement().fit(X.assign(a=view))
