"""Measures that read only the anchor's neighbors search other views only to find self-matches."""

import numpy as np
import pytest

from rashomon_rep import LatentAgreementScorer, Views
from tests.neighbors.backends import MinimalBackend
from tests.synthetic import make_views


@pytest.mark.parametrize("measure", ["ndcg_full", "spearman", "cka"])
def test_only_the_anchor_is_searched(measure):
    searched_widths = set()

    class RecordingBackend(MinimalBackend):
        def search(self, index, queries, k):
            searched_widths.add(queries.shape[1])
            return super().search(index, queries, k)

    X, _ = make_views(300, {"a": 16, "b": 24})
    LatentAgreementScorer(5, measure=measure, backend=RecordingBackend()).fit(X).transform(X[:50])
    assert searched_widths == {16}


def test_self_match_is_found_among_more_than_k_anchor_duplicates(rng):
    a = rng.normal(size=(4, 6))[np.arange(40) % 4]
    b = a + rng.normal(size=a.shape)
    scores = LatentAgreementScorer(3, measure="ndcg_full").fit_transform(Views(a=a, b=b))
    for row in (0, 20, 39):
        others = np.arange(40) != row
        without = LatentAgreementScorer(3, measure="ndcg_full").fit([a[others], b[others]])
        assert scores[row] == pytest.approx(without.transform([a[None, row], b[None, row]])[0])
