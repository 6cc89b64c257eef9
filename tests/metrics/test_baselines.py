import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logit, logsumexp, softmax
from scipy.stats import entropy
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import normalize

from rashomon_rep.metrics import (
    MaxLogitPNorm,
    NearestNeighborScore,
    PrototypeScore,
    RelativeMahalanobisScore,
    TemperatureScaling,
    TrustScore,
    aurc,
    max_logit,
    max_softmax,
    negative_energy,
    negative_entropy,
    softmax_log_odds,
)

REFERENCES = {
    max_softmax: lambda z: softmax(z, axis=1).max(axis=1),
    softmax_log_odds: lambda z: logit(softmax(z, axis=1).max(axis=1)),
    negative_entropy: lambda z: -entropy(softmax(z, axis=1), axis=1),
    negative_energy: lambda z: logsumexp(z, axis=1),
    max_logit: lambda z: z.max(axis=1),
}


def make_samples(rng, row_count=400, class_count=5):
    logits = 2 * rng.normal(size=(row_count, class_count))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("score", REFERENCES)
def test_logit_scores_equal_scipy_and_ignore_masked_classes(score, rng):
    logits, _ = make_samples(rng)
    masked = np.column_stack([logits, np.full(len(logits), -np.inf)])
    masked.flags.writeable = False
    np.testing.assert_allclose(score(masked), REFERENCES[score](logits))


@pytest.mark.parametrize("score", REFERENCES)
def test_margins_are_scored_symmetrically(score):
    low, negative, positive = score([0.5, -3.0, 3.0])
    assert low < negative == pytest.approx(positive)


def test_saturated_probabilities_are_still_ranked():
    assert np.diff(max_softmax(np.float32([[20, 0], [25, 0]]))) > 0
    np.testing.assert_allclose(softmax_log_odds([[900, 0], [1000, 0]]), [900, 1000])
    assert softmax_log_odds([[0, -np.inf]]) == np.inf


def test_probabilities_passed_as_logits_raise(rng):
    with pytest.raises(ValueError, match="holds probabilities"):
        max_softmax(rng.dirichlet(np.ones(3), 10))


@pytest.mark.parametrize("shape", [(400, 5), (1100, 1000)], ids=["float64", "float32"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_temperature_minimizes_log_loss(shape, scale, rng):
    logits, y = make_samples(rng, *shape)
    best = minimize_scalar(
        lambda t: -log_softmax(logits / t, axis=1)[np.arange(len(y)), y].mean(), bounds=(0.5, 2)
    )
    model = TemperatureScaling().fit(scale * logits, y)
    assert model.temperature_ == pytest.approx(scale * best.x, rel=1e-4)
    proba = model.predict_proba(scale * logits)
    np.testing.assert_allclose(proba, softmax(scale * logits / model.temperature_, axis=1))
    np.testing.assert_allclose(model.score_samples(scale * logits), proba.max(axis=1))


@pytest.mark.parametrize("p", [1, 2, 7])
def test_pnorm_follows_its_definition(p, rng):
    logits, y = make_samples(rng)
    centered = logits - logits.mean(axis=1, keepdims=True)
    expected = centered.max(axis=1) / np.linalg.norm(centered, p, axis=1)
    masked = np.column_stack([logits, np.full(len(y), -np.inf)])
    np.testing.assert_allclose(MaxLogitPNorm(p).fit(masked, y).score_samples(masked), expected)


@pytest.mark.parametrize("p", [1, 2, 3, 10, 200])
@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, np.finfo(np.float64).min])
def test_pnorm_ignores_the_scale_of_a_row_and_the_form_of_a_mask(p, mask, rng):
    logits, y = make_samples(rng)
    expected = MaxLogitPNorm(p).fit(logits, y).score_samples(logits)
    scales = 10.0 ** rng.choice([-200, -20, 0, 20, 30], (len(y), 1))
    masked = np.column_stack([logits * scales, np.full((len(y), 2), mask)])
    model = MaxLogitPNorm(p).fit(masked, y)
    np.testing.assert_allclose(model.score_samples(masked), expected)
    assert model.score_samples(np.zeros((1, masked.shape[1]))) == 0
    assert model.score_samples(masked[:0]).shape == (0,)


def test_pnorm_normalizes_randomly_scaled_logits_only(rng):
    logits, y = make_samples(rng, 3000, 10)
    assert MaxLogitPNorm().fit(logits, y).p_ is None
    logits *= np.exp(rng.normal(size=(len(y), 1)))
    correct = logits.argmax(axis=1) == y
    scores = MaxLogitPNorm().fit(logits, y).score_samples(logits)
    assert aurc(correct, scores) < aurc(correct, max_softmax(logits)) - 0.02


@pytest.fixture
def embeddings(rng):
    classes = np.array(["c", "a", "b"])
    pool, queries = rng.normal(size=(90, 6)), rng.normal(size=(700, 6))
    return pool, rng.choice(classes, 90), queries, rng.choice(classes, 700)


@pytest.mark.parametrize(
    ("metric", "offset"), [("euclidean", 0), ("euclidean", 1e6), ("cosine", 0)]
)
def test_trust_score_equals_brute_force(metric, offset, embeddings):
    pool, labels, queries, predicted = embeddings
    distances = cdist(queries, pool, metric) ** (0.5 if metric == "cosine" else 1)
    is_same_class = predicted[:, None] == labels
    inside, outside = (
        distances.min(axis=1, where=mask, initial=np.inf)
        for mask in (is_same_class, ~is_same_class)
    )
    scores = (
        TrustScore(metric).fit(pool + offset, labels).score_samples(queries + offset, predicted)
    )
    np.testing.assert_allclose(scores, outside / inside, rtol=1e-5)


def test_prototype_score_equals_brute_force(embeddings):
    pool, labels, queries, predicted = embeddings
    classes = np.unique(labels)
    means = [normalize(pool)[labels == label].mean(axis=0) for label in classes]
    similarities, is_same_class = 1 - cdist(queries, means, "cosine"), predicted[:, None] == classes
    expected = similarities[is_same_class] - similarities.max(
        axis=1, where=~is_same_class, initial=-1
    )
    scores = PrototypeScore().fit(pool, labels).score_samples(queries, predicted)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize(("baseline", "lowest"), [(TrustScore, 0), (PrototypeScore, -2)])
def test_a_class_without_training_rows_scores_lowest(baseline, lowest, embeddings):
    pool, labels, queries, _ = embeddings
    with pytest.raises(NotFittedError):
        baseline().score_samples(queries[:1], ["a"])
    model = baseline().fit(pool, labels)
    unseen, seen = model.score_samples(queries[:2], ["new", "a"])
    assert unseen == lowest < seen
    with pytest.raises(ValueError, match=r"does not know: \[0\]"):
        model.score_samples(queries[:1], [0])


@pytest.mark.parametrize("k", [1, 7, 90])
def test_nearest_neighbor_score_equals_brute_force(k, embeddings):
    pool, _, queries, _ = embeddings
    expected = -np.sort(cdist(queries, pool, "cosine"), axis=1)[:, k - 1]
    scores = NearestNeighborScore(k).fit(pool).score_samples(queries)
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    with pytest.raises(ValueError, match="n_neighbors must be at most"):
        NearestNeighborScore(k + 90).fit(pool)


def test_relative_mahalanobis_score_equals_scipy(embeddings):
    pool, labels, queries, _ = embeddings
    pool = pool + 2 * (labels[:, None] == list("abcabc"))
    rows = normalize(pool)
    classes, targets = np.unique(labels, return_inverse=True)
    means = np.array([rows[labels == label].mean(axis=0) for label in classes])

    def compute_squared_distances(centers, residuals):
        precision = np.linalg.inv(np.cov(residuals.T, bias=True))
        return cdist(normalize(queries), centers, "mahalanobis", VI=precision).min(axis=1) ** 2

    expected = compute_squared_distances([rows.mean(axis=0)], rows)
    expected -= compute_squared_distances(means, rows - means[targets])
    scores = RelativeMahalanobisScore().fit(pool, labels).score_samples(queries)
    np.testing.assert_allclose(scores, expected, atol=0.02, rtol=2e-3)
    # With more columns than rows, the covariances are singular.
    wide = RelativeMahalanobisScore().fit(pool[:4], [0, 0, 1, 1])
    assert wide.score_samples(pool[:4]).min() > wide.score_samples(queries).max()
