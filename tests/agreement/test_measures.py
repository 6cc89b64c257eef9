"""Every measure, through the scorers, against an independent reference."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from rashomon_rep import LatentAgreementScorer, NeighborhoodAgreement
from tests.brute_force import compute_cosines, normalize_in_float64
from tests.synthetic import make_views

K = 12
X, _ = make_views(170, {"a": 16, "b": 24})
POOL, QUERIES = X[:150], X[150:]


def find_top_k(scores):
    return np.argsort(-scores, kind="stable")[:K]


def overlap(a, b, rows):
    return len(set(find_top_k(a)) & set(find_top_k(b))) / K


def jaccard(a, b, rows):
    return len(set(find_top_k(a)) & set(find_top_k(b))) / len(
        set(find_top_k(a)) | set(find_top_k(b))
    )


def ndcg(a, b, rows, k=K):
    return ndcg_score([np.isin(np.arange(len(a)), find_top_k(a))], [b], k=k)


def ndcg_full(a, b, rows):
    return ndcg(a, b, rows, k=None)


def spearman(a, b, rows):
    return (1 + spearmanr(a.round(12), b.round(12)).statistic) / 2


def cka(a, b, rows, kernel=lambda Z: Z @ Z.T):
    H = np.eye(K) - 1 / K
    first, second = (H @ kernel(normalize_in_float64(view)[find_top_k(a)]) @ H for view in rows)
    return np.trace(first @ second) / np.linalg.norm(first) / np.linalg.norm(second)


def cka_rbf(a, b, rows):
    return cka(a, b, rows, lambda Z: np.exp(-0.5 * squareform(pdist(Z) / np.median(pdist(Z))) ** 2))


REFERENCES = [overlap, jaccard, ndcg, ndcg_full, spearman, cka, cka_rbf]
every_measure = pytest.mark.parametrize("measure", [function.__name__ for function in REFERENCES])


def make_scorer(measure, k=K, **options):
    scorer = NeighborhoodAgreement if measure in ("overlap", "jaccard") else LatentAgreementScorer
    return scorer(k, measure=measure, **options)


def compute_expected(reference, queries, pool):
    a, b = (compute_cosines(queries[name], pool[name]) for name in "ab")
    return [reference(*row, (pool["a"], pool["b"])) for row in zip(a, b, strict=True)]


@pytest.mark.parametrize("reference", REFERENCES)
def test_new_rows_match_the_reference(reference):
    scores = make_scorer(reference.__name__).fit(POOL).score_samples(QUERIES)
    np.testing.assert_allclose(scores, compute_expected(reference, QUERIES, POOL), atol=1e-6)


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_pool_row_is_scored_against_the_others(reference):
    scores = make_scorer(reference.__name__).fit_transform(POOL)
    for row in (0, 77, 149):
        others = POOL[np.arange(150) != row]
        np.testing.assert_allclose(
            scores[row], compute_expected(reference, POOL[[row]], others), atol=1e-6
        )


def test_spearman_averages_the_ranks_of_ties():
    pool = POOL[np.r_[:150, :40, :10]]
    scores = make_scorer("spearman").fit(pool).score_samples(QUERIES)
    np.testing.assert_allclose(scores, compute_expected(spearman, QUERIES, pool), atol=1e-9)


@every_measure
def test_grid_matches_separate_searches(measure):
    grid = make_scorer(measure).fit(POOL).transform_grid(X[140:], [30, 1, 149])
    for position, k in enumerate([30, 1, 149]):
        separate = make_scorer(measure, k).fit(POOL).transform(X[140:])
        np.testing.assert_allclose(grid[:, position], separate, atol=1e-12)
    assert 0 <= grid.min() <= grid.max() <= 1


@every_measure
def test_a_row_does_not_depend_on_its_batch(measure):
    scorer = make_scorer(measure).fit(POOL)
    separate = [scorer.score_samples(X[[row]])[0] for row in range(140, 160)]
    np.testing.assert_array_equal(separate, scorer.score_samples(X)[140:160])


@every_measure
def test_identical_views_score_exactly_one(measure):
    assert (make_scorer(measure).fit_transform([POOL["a"], POOL["a"]]) == 1).all()


@pytest.mark.parametrize("measure", ["spearman", "cka", "cka_rbf"])
def test_zero_variance_scores_zero(measure):
    constant = POOL.assign(b=np.tile([0.3, 0.7, 0.1], (150, 1)))
    assert (make_scorer(measure).fit_transform(constant) == 0).all()


@every_measure
def test_all_pairs_are_ordered_where_the_measure_is_asymmetric(measure):
    scorer = make_scorer(measure, anchor=None).fit(POOL)
    by_anchor = np.hstack(
        [make_scorer(measure, anchor=a).fit(POOL).transform(QUERIES) for a in "ab"]
    )
    symmetric = np.allclose(by_anchor[:, 0], by_anchor[:, 1])
    assert list(scorer.get_feature_names_out()) == ["a_vs_b", "b_vs_a"][: 2 - symmetric]
    np.testing.assert_array_equal(scorer.transform(QUERIES), by_anchor[:, : 2 - symmetric])
