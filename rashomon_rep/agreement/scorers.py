"""The two papers' scorers."""

from dataclasses import dataclass

from rashomon_rep.agreement.base import BaseAgreement


class NeighborhoodAgreement(BaseAgreement):
    """The fraction of a sample's nearest neighbors that different models have in common.

    This is the score of *Predicting Multi-View Rashomon Representation*.

    Parameters
    ----------
    n_neighbors : int, default=50
        The size k of a neighborhood.
    anchor : str, int or None, default=0
        The view that the others are compared with, by name or by position among the selected
        embeddings. None compares all pairs.
    views : list of str, optional
        The embeddings to compare. The default is all of them.
    measure : {"overlap", "jaccard"}, default="overlap"
        The shared neighbors over k, or over the size of the union.
    exclude_self : bool, default=True
        Whether a query that matches a pool row in every view is taken to be that row, which is then
        left out of its neighbors.
    backend : {"auto", "numpy", "torch", "faiss"} or Backend, default="auto"
        The search backend. All four names are exact, and give the same neighbors.
    device : str, default="auto"
        ``"auto"``, ``"cpu"`` or a torch device name.

    Attributes
    ----------
    anchor_ : str or None
    view_names_ : tuple of str
    pairs_ : list of (str, str)
        The views behind each column of ``transform``.
    n_samples_fit_ : int

    Examples
    --------
    >>> import numpy as np
    >>> A = np.random.default_rng(0).normal(size=(200, 8))
    >>> scorer = NeighborhoodAgreement(n_neighbors=10).fit({"a": A, "b": 3 * A})
    >>> scorer.score_samples({"a": A[:2], "b": 3 * A[:2]})
    array([1., 1.])
    """

    _measures = ("overlap", "jaccard")


@dataclass(eq=False, repr=False, kw_only=True)
class LatentAgreementScorer(BaseAgreement):
    """How highly foundation models rank a sample's neighbors in a classifier's own embedding.

    This is the score of *Great Models Think Alike*.

    Parameters
    ----------
    n_neighbors : int, default=50
        The size k of a neighborhood.
    anchor : str, int or None, default=0
        The view that the others are compared with, by name or by position among the selected
        embeddings. None compares all pairs, in both orders unless the measure is symmetric.
    views : list of str, optional
        The embeddings to compare. The default is all of them.
    measure : {"ndcg", "ndcg_full", "spearman", "cka", "cka_rbf"}, default="ndcg"
        NDCG at k or over the whole pool, the rank correlation of the similarities to the whole
        pool, or the linear or Gaussian kernel alignment of the anchor's k neighbors.
    exclude_self : bool, default=True
        Whether a query that matches a pool row in every view is taken to be that row, which is then
        left out of its neighbors.
    backend : {"auto", "numpy", "torch", "faiss"} or Backend, default="auto"
        The search backend. All four names are exact, and give the same neighbors.
    device : str, default="auto"
        ``"auto"``, ``"cpu"`` or a torch device name.

    Attributes
    ----------
    anchor_ : str or None
    view_names_ : tuple of str
    pairs_ : list of (str, str)
        The views behind each column of ``transform``.
    n_samples_fit_ : int

    Examples
    --------
    >>> import numpy as np
    >>> A = np.random.default_rng(0).normal(size=(200, 8))
    >>> scorer = LatentAgreementScorer(n_neighbors=10).fit({"a": A, "b": 3 * A})
    >>> scorer.score_samples({"a": A[:2], "b": 3 * A[:2]})
    array([1., 1.])
    """

    _measures = ("ndcg", "ndcg_full", "spearman", "cka", "cka_rbf")

    measure: str = "ndcg"
