"""compare_encoders against brute force, and its invariances."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

from rashomon_rep import Views, compare_encoders, config_context
from rashomon_rep.agreement import MisalignedViewsWarning
from rashomon_rep.comparison import _diffusion
from rashomon_rep.comparison._precision import compute_mean_interval, measure_precision
from tests.brute_force import find_nearest, overlap
from tests.synthetic import make_views

X, LABELS = make_views(700, n_classes=8, noise=0.8)
POOL, QUERIES = X[:500], X[500:]
LABEL_OPTIONS = {"reference_labels": LABELS[:500], "query_labels": LABELS[500:]}


def compare_views(reference=POOL, queries=QUERIES, **options):
    return compare_encoders(reference, queries, **{"baseline": "a", "candidate": "c"} | options)


def assert_same_estimates(actual, expected):
    np.testing.assert_allclose(actual.queries["estimated_delta"], expected, atol=1e-3)


def compute_correlation(result):
    return spearmanr(result.queries["estimated_delta"], result.queries["precision_delta"]).statistic


@pytest.fixture(scope="module")
def result():
    return compare_views(**LABEL_OPTIONS)


@pytest.mark.parametrize("k", [1, np.int64(10), 499])
@pytest.mark.parametrize("rows", [None, np.r_[480:560]], ids=["pool", "queries"])
def test_measured_columns_match_brute_force(k, rows):
    # The pool has duplicates, and the first queries are pool rows, which keep that result.
    pool_rows = np.r_[:490, :10]
    pool, pool_labels = X[pool_rows], LABELS[pool_rows]
    if rows is None:
        queries, labels, without = pool, pool_labels, np.arange(500)
        actual = compare_views(pool, None, n_neighbors=k, reference_labels=labels)
    else:
        queries, labels, without = X[rows], LABELS[rows], None
        options = {"reference_labels": pool_labels, "query_labels": labels}
        actual = compare_views(pool, queries, n_neighbors=k, **options)
    old, new = (find_nearest(queries[name], pool[name], k, without) for name in "ac")
    before, after = ((pool_labels[ids] == labels[:, None]).mean(axis=1) for ids in (old, new))
    np.testing.assert_array_equal(actual.neighbors["c"], new)
    np.testing.assert_allclose(actual.queries["overlap"], overlap(old, new))
    np.testing.assert_allclose(actual.queries["precision_delta"], after - before, atol=1e-12)
    summary = dict(actual.summary)
    assert summary.pop("precision_delta_low") < summary["precision_delta"]
    assert summary.pop("precision_delta_high") > summary["precision_delta"]
    assert summary == pytest.approx(
        {
            "overlap": overlap(old, new).mean(),
            "baseline_precision": before.mean(),
            "candidate_precision": after.mean(),
            "precision_delta": (after - before).mean(),
        }
    )


@pytest.mark.parametrize("names", ["ac", "abc"])
@pytest.mark.parametrize(("max_landmarks", "minimum"), [(200, 0.45), (500, 0.55)])
def test_estimate_ranks_the_true_changes(names, max_landmarks, minimum, monkeypatch):
    monkeypatch.setattr(_diffusion, "_MAX_LANDMARKS", max_landmarks)
    assert (
        compute_correlation(compare_views(POOL, QUERIES.select(names), **LABEL_OPTIONS)) > minimum
    )
    pool = POOL.select(names)
    assert compute_correlation(compare_views(pool, None, reference_labels=LABELS[:500])) > minimum


def test_detail_within_well_separated_classes_is_not_relevance(rng):
    """Both views retrieve only the query's class, and order it by unrelated details."""
    classes = np.eye(4)[np.arange(1700) % 4]
    views = Views(
        a=np.c_[classes, 0.15 * rng.normal(size=(1700, 4))],
        c=np.c_[classes, 0.04 * rng.normal(size=(1700, 8))],
    )
    actual = compare_views(views[:1500], views[1500:])
    assert np.abs(actual.queries["estimated_delta"]).max() < 0.02


def test_classes_smaller_than_the_neighborhoods_are_not_merged(rng):
    labels = np.arange(3300) % 1000
    views = Views(
        [rng.normal(size=(1000, 48))[labels] + rng.normal(size=(3300, 48)) for _ in range(2)]
    )
    options = {"reference_labels": labels[:3000], "query_labels": labels[3000:], "n_neighbors": 3}
    actual = compare_views(
        views[:3000], views[3000:], baseline="view0", candidate="view1", **options
    )
    assert compute_correlation(actual) > 0.7


def test_many_duplicates_do_not_spoil_the_estimate():
    rows = np.tile(np.arange(500), 30)
    options = LABEL_OPTIONS | {"reference_labels": LABELS[rows], "n_neighbors": 150}
    assert compute_correlation(compare_views(X[rows], **options)) > 0.5


def test_the_classes_that_the_candidate_merges_are_the_worst_clusters(rng):
    labels = np.arange(900) % 6
    centers = 2 * rng.normal(size=(6, 12))
    views = Views(
        a=centers[labels] + rng.normal(size=(900, 12)),
        c=centers[labels.clip(max=4)] + rng.normal(size=(900, 12)),
    )
    actual = compare_views(views[:780], views[780:])
    assert adjusted_rand_score(labels[780:], actual.query_groups) > 0.9
    assert sorted(labels[780:][actual.groups["query_id"][:2]]) == [4, 5]
    assert list(actual.summary) == ["overlap"]


def test_estimate_ignores_labels_other_queries_and_view_order(result):
    expected = result.queries["estimated_delta"]
    assert np.count_nonzero(expected) > 100
    for rows in [[7], np.r_[199:100:-1, 5, 5]]:
        assert_same_estimates(compare_views(queries=QUERIES[rows]), expected[rows])
    with config_context(working_memory=1):
        assert_same_estimates(compare_views(POOL.select("cba")), expected)
    assert_same_estimates(compare_views(baseline="c", candidate="a"), -expected)


def test_identical_views_change_nothing():
    views = {"a": X["a"], "c": 2 * X["a"]}
    actual = compare_views(views, None, reference_labels=LABELS)
    assert actual.summary["overlap"] == 1
    assert not actual.queries["estimated_delta"].any()
    assert not actual.queries["precision_delta"].any()


@pytest.mark.parametrize("has_labels", [False, True])
def test_groups_match_a_pandas_aggregation(has_labels, rng):
    groups = rng.choice(["x", "y", "z", "w"], 200)
    actual = compare_views(groups=groups, **(LABEL_OPTIONS if has_labels else {}))
    key = "precision_delta" if has_labels else "estimated_delta"
    by_group = pd.DataFrame(actual.queries).groupby(groups)
    expected = by_group.mean().assign(query_count=by_group.size()).sort_values(key)
    table = pd.DataFrame(actual.groups).set_index("group").rename_axis(None)
    assert groups[table.pop("query_id")].tolist() == table.index.tolist()
    pd.testing.assert_frame_equal(table, expected)
    assert pl.DataFrame(actual.groups).height == 4


def test_pandas_ids_string_labels_sparse_views_and_memory_maps(result, tmp_path):
    np.save(tmp_path / "c.npy", X["c"])
    index = [f"row{row}" for row in range(700)]
    views = Views(
        a=csr_array(X["a"]),
        b=pd.DataFrame(X["b"], index),
        c=np.load(tmp_path / "c.npy", mmap_mode="r"),
    )
    labels = pd.Series([f"class{9 - label}" for label in LABELS], index)
    options = {"reference_labels": labels[:500], "query_labels": labels[500:]}
    actual = compare_views(views[:500], views[500:], **options)
    assert list(actual.queries) == ["id", "overlap", "estimated_delta", "precision_delta"]
    assert actual.queries["id"].tolist() == index[500:]
    assert actual.summary == result.summary
    assert_same_estimates(actual, result.queries["estimated_delta"])
    assert actual.groups["group"].tolist() == [f"class{9 - g}" for g in result.groups["group"]]
    assert labels[actual.groups["query_id"]].tolist() == actual.groups["group"].tolist()
    with pytest.raises(ValueError, match="different orders"):
        compare_views(views[:500], views[500:], groups=labels[:499:-1])


def test_wide_sparse_and_dense_views_are_reduced(rng):
    words = rng.integers(40, size=(700, 12)) + 25 * LABELS[:, None]
    entries = np.ones(words.size), (np.arange(700).repeat(12), words.ravel() * 2**12)
    views = Views(a=X["a"] @ rng.normal(size=(16, 600)), c=csr_array(entries, (700, 2**20)))
    assert compute_correlation(compare_views(views[:500], views[500:], **LABEL_OPTIONS)) > 0.55


def test_an_all_zero_query_has_no_results(result):
    queries = {name: rows.copy() for name, rows in QUERIES.items()}
    queries["c"][0] = queries["a"][1] = queries["b"][1] = queries["c"][1] = 0
    actual = compare_views(queries=queries, **LABEL_OPTIONS)
    before = np.mean(LABELS[result.neighbors["a"][0]] == LABELS[500])
    assert actual.queries["precision_delta"][:2].tolist() == [-before, 0]
    assert actual.queries["overlap"][:2].tolist() == [0, 0]
    assert np.sign(actual.queries["estimated_delta"][:2]).tolist() == [-1, 0]
    for name, column in actual.queries.items():
        np.testing.assert_allclose(column[2:], result.queries[name][2:], atol=1e-3)


@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 1, 2, 3, 4], [0] * 30, [0, 1] * 15])
def test_tiny_and_degenerate_pools_give_finite_results(rows):
    for queries in [QUERIES[:1], QUERIES[:9], None][: 2 + (len(rows) > 1)]:
        actual = compare_views(X[rows], queries, n_neighbors=1)
        assert (np.abs(actual.queries["estimated_delta"]) <= 1).all()
        assert actual.groups["query_count"].sum() == len(queries or rows)


def test_global_random_state_is_unchanged_and_result_pickles(result):
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    actual = pickle.loads(pickle.dumps(compare_views(**LABEL_OPTIONS)))
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002
    np.testing.assert_equal(actual.queries, result.queries)


@pytest.mark.parametrize("count", [5, 30, 1000])
@pytest.mark.parametrize("confidence_level", [0.8, 0.95])
def test_interval_covers_the_population_mean(count, confidence_level, result, rng):
    rare_losses = np.r_[-0.9, np.zeros(19)]
    for population in [result.queries["precision_delta"], rare_losses, np.array([-1.0, 0, 1, 1])]:
        samples = rng.choice(population, (2000, count))
        low, high = np.transpose([compute_mean_interval(s, confidence_level) for s in samples])
        coverage = np.mean((low <= population.mean()) & (population.mean() <= high))
        # 0.03 is at least 3 standard errors of the simulation.
        assert coverage > confidence_level - 0.03
        assert count < 1000 or coverage < confidence_level + 0.03


def test_interval_allows_for_pool_rows_that_are_both_queries_and_results(rng):
    views, labels = make_views(20_000, n_classes=8, noise=0.8)
    summaries = []
    for rows in rng.integers(20_000, size=(300, 120)):
        neighbors = np.stack(
            [find_nearest(views[n][rows], views[n][rows], 10, np.arange(120)) for n in "ac"]
        )
        codes = labels[rows]
        summaries.append(measure_precision(neighbors, codes, codes, 0.9, is_pool=True)[1])
    table = pd.DataFrame(summaries)
    mean = table["precision_delta"].mean()
    is_covered = (table["precision_delta_low"] < mean) & (mean < table["precision_delta_high"])
    assert 0.86 < is_covered.mean() < 0.96


def test_html_holds_user_text_as_text():
    names = ["<script>a</script>", "$b$ & c"]
    index = [f"<img src={row}>" for row in range(60)]
    views = {
        name: pd.DataFrame(X[view][:60], index) for name, view in zip(names, "ac", strict=True)
    }
    groups = np.array(["</td><b>", "&lt;"])[np.arange(60) % 2]
    actual = compare_encoders(views, baseline=names[0], candidate=names[1], groups=groups)
    root = ElementTree.fromstring(actual._repr_html_())
    assert "mathjax_ignore" in root.get("class")
    assert root.find("p/strong").text == " → ".join(names)
    group_rows, query_rows = (table.findall("tbody/tr") for table in root.findall("table"))
    assert [row[0].text for row in group_rows] == actual.groups["group"].tolist()
    worst = np.argsort(actual.queries["estimated_delta"], stable=True)[:10]
    assert [row[0].text for row in query_rows] == [index[row] for row in worst]
    assert "60 queries" in repr(actual)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidate": "d"}, "candidate must be one of 'a', 'b', 'c', got 'd'"),
        ({"candidate": "a"}, "must differ"),
        ({"queries": QUERIES.select("ab")}, "queries must have the embedding candidate='c'"),
        ({"queries": QUERIES.assign(c=QUERIES["a"])}, "'c' has width 16"),
        ({"queries": QUERIES[:0]}, "queries has no rows"),
        ({"n_neighbors": 501}, "n_neighbors=501 needs"),
        ({"n_neighbors": 500, "queries": None}, "n_neighbors=500 needs"),
        ({"confidence_level": 95}, "confidence_level must be"),
        ({"query_labels": LABELS[500:]}, "got reference_labels=None"),
        ({"reference_labels": LABELS[:500]}, "got query_labels=None"),
        (LABEL_OPTIONS | {"queries": None}, "query_labels must be None"),
        (LABEL_OPTIONS | {"query_labels": LABELS[500:].astype(str)}, "both be text"),
        ({"groups": LABELS}, "groups has 700 rows"),
        ({"groups": np.full(200, np.nan)}, "Row 0 of groups"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        compare_views(**options)


def test_misaligned_views_warn():
    with pytest.warns(MisalignedViewsWarning):
        compare_views(POOL.assign(c=POOL["c"][::-1]))


def test_query_labels_that_the_pool_never_has_raise(rng):
    rows = rng.normal(size=(60, 4))
    X = Views(a=rows, b=rows[:, :3])
    y = np.arange(60) % 3
    options = {"baseline": "a", "candidate": "b", "reference_labels": y[:50]}
    with pytest.raises(ValueError, match="must share a value"):
        compare_encoders(X[:50], X[50:], query_labels=y[50:] + 10, **options)
    result = compare_encoders(X[:50], X[50:], query_labels=y[50:] + 2, **options)
    assert result.summary["baseline_precision"] > 0
