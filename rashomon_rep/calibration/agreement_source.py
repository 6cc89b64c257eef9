"""The source of the scaler's scores: its ``agreement``, ``reference`` and grid of k."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator

from rashomon_rep._classifier import as_numbers, check_unit_interval
from rashomon_rep._evidence import check_same_models, report_pool_rows, sample_indices
from rashomon_rep._utils import BoolArray, Float64Array, check_integer, is_fitted
from rashomon_rep.agreement import LatentAgreementScorer
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.views import Views, ViewsLike, check_widths, resolve_anchor

# A scorer, or the name of the entry of X that contains precomputed scores.
type Agreement = BaseEstimator | str
# The scaler's ``backend`` and ``device``.
type Search = dict[str, Any]

DEFAULT_GRID = (10, 20, 50, 100, 200, 500, 1000)

_USAGE = """
  AgreementTemperatureScaler(reference=pool)                    NDCG, with k chosen in fit
  AgreementTemperatureScaler(unfitted_scorer, reference=pool)   a clone is fitted on the pool
  AgreementTemperatureScaler(FrozenEstimator(fitted_scorer))    not refitted, even after clone
  AgreementTemperatureScaler("name")                            X["name"] holds the scores"""


def check_pairing(agreement: Agreement | None, reference: ViewsLike | None) -> None:
    """Raise unless ``reference`` is set exactly when ``agreement`` needs a pool."""
    if agreement is None or isinstance(agreement, str):
        description = f"agreement={agreement!r}"
        needs_pool = agreement is None
    elif hasattr(agreement, "score_samples"):
        can_fit = hasattr(agreement, "fit") and not isinstance(agreement, FrozenEstimator)
        needs_pool = can_fit and not is_fitted(agreement)
        description = f"{'An unfitted' if needs_pool else 'A fitted'} {type(agreement).__name__}"
    else:
        raise ValueError(
            "agreement must be None, a name, or an estimator with score_samples, got "
            f"{type(agreement).__name__}. Valid combinations:{_USAGE}"
        )
    if needs_pool != (reference is not None):
        raise ValueError(
            f"{description} {'needs a' if needs_pool else 'takes no'} reference pool. Valid "
            f"combinations of agreement and reference:{_USAGE}"
        )


def get_explicit_anchor(scorer: Agreement | None, reference: Views | None) -> str | None:
    """Return the anchor that the user set on a scorer. The default, 0, gives None."""
    anchor = getattr(scorer, "anchor", None)
    if anchor is None:
        # A DisagreementRegressor uses its scorer's anchor.
        inner_scorer = getattr(scorer, "agreement", None)
        return None if inner_scorer is None else get_explicit_anchor(inner_scorer, reference)
    if isinstance(anchor, str) or anchor == 0:
        return anchor or None
    if reference is None or hasattr(scorer, "anchor_"):
        return getattr(scorer, "anchor_", None)
    return resolve_anchor(anchor, getattr(scorer, "views", None) or reference.embedding_names)


def read_grid(
    grid: str | Sequence[int], agreement: Agreement | None, reference: Views | None
) -> list[int] | None:
    """Return the candidate values of k, ascending, or None to keep the scorer's ``n_neighbors``."""
    if isinstance(grid, str) and grid == "auto":
        if agreement is not None:
            return None
        grid = DEFAULT_GRID
    if np.ndim(grid) != 1 or not len(grid):
        raise ValueError(f"n_neighbors_grid must be 'auto' or a sequence of k, got {grid!r}.")
    if reference is None or not (agreement is None or hasattr(agreement, "n_neighbors")):
        raise ValueError(
            "n_neighbors_grid needs an unfitted scorer with n_neighbors, and a reference. Leave it "
            "at 'auto'; for a regressor, tune agreement__agreement__n_neighbors with GridSearchCV."
        )
    requested = sorted({check_integer("Each k of n_neighbors_grid", k) for k in grid})
    max_k = len(reference) - bool(getattr(agreement, "exclude_self", True))
    if requested[0] > max_k:
        raise ValueError(
            f"The smallest k of n_neighbors_grid is {requested[0]}, but a pool of "
            f"n={len(reference)} rows allows at most {max(max_k, 0)}. Add rows, or lower k."
        )
    return [k for k in requested if k <= max_k]


def fit_scorer(
    agreement: Agreement | None, reference: Views, anchor: str | None, k: int | None, search: Search
) -> BaseEstimator:
    """Return a clone of ``agreement`` fitted on the pool, with the scaler's settings applied."""
    scorer = LatentAgreementScorer() if agreement is None else clone(agreement)
    settings: dict[str, object] = {} if k is None else {"n_neighbors": k}
    for path, value in scorer.get_params().items():
        name = path.rpartition("__")[2]
        if name in search and isinstance(value, str) and value == "auto":
            settings[path] = search[name]
    if anchor is not None and get_explicit_anchor(scorer, reference) is None:
        resolve_anchor(anchor, reference.embedding_names)
        # Scorers default to the first view, including a regressor's default scorer.
        reference = reference.select([anchor, *(n for n in reference.names if n != anchor)])
        listed_views = getattr(scorer, "views", None) or ()
        if getattr(scorer, "anchor", None) == 0 and anchor in listed_views:
            scorer.set_params(anchor=anchor)
    return scorer.set_params(**settings).fit(reference)


def check_against_pool(
    scorer: Agreement, X: Views, reference: Views | None, search: Search
) -> BoolArray:
    """Check that X and the pool come from the same models, and return which rows are in both."""
    pool = getattr(scorer, "_pool", None)
    if not isinstance(pool, Pool) and not hasattr(scorer, "find_in_pool"):
        # A regressor keeps no pool, so build one.
        names = [] if reference is None else [n for n in reference.embedding_names if n in X]
        if reference is None or not names:
            return np.zeros(len(X), bool)
        pool = Pool(reference.select(names), **search)

    def find_matches(rows: Views) -> BoolArray:
        if not isinstance(pool, Pool):
            return scorer.find_in_pool(rows) >= 0  # type: ignore[union-attr]
        check_widths(rows, pool.widths)
        results = pool.iterate_neighborhoods(rows, 1, "match")
        return np.concatenate([result.self_matches for _, result in results]) >= 0

    # Skip the full search if a sample of X has no match.
    has_match = find_matches(X[sample_indices(len(X))]).any()
    is_in_pool = find_matches(X) if has_match else np.zeros(len(X), bool)
    if isinstance(pool, Pool):
        check_same_models(pool, X)
    report_pool_rows(is_in_pool)
    return is_in_pool


def read_scores(agreement: Agreement, X: Views) -> Float64Array:
    """Return the scores of X, from a fitted scorer or from the entry that a string names."""
    if not isinstance(agreement, str):
        name, scores = "agreement.score_samples(X)", agreement.score_samples(X)
    elif agreement in X:
        name, scores = f"X[{agreement!r}]", X[agreement]
    else:
        raise ValueError(
            f"agreement={agreement!r} names the entry of X with precomputed scores, but X has only "
            f"{list(X.names)}. Add it with X.assign({agreement}=scores)."
        )
    return check_unit_interval(as_numbers(scores, name, len(X)), name, "Rescale the scores.")


def compute_grid_scores(
    scorer: BaseEstimator, X: Views, reference: Views, grid: Sequence[int]
) -> Float64Array:
    """Return the scores of X at each k, of shape (len(grid), n_samples)."""
    if hasattr(scorer, "transform_grid"):
        return scorer.transform_grid(X, grid).mean(axis=2, dtype=np.float64).T
    return np.array([read_scores(set_n_neighbors(scorer, reference, k), X) for k in grid])


def set_n_neighbors(scorer: BaseEstimator, reference: Views, k: int) -> BaseEstimator:
    """Return the scorer with ``n_neighbors=k``, refitted unless it has ``transform_grid``."""
    scorer.set_params(n_neighbors=k)
    return scorer if hasattr(scorer, "transform_grid") else scorer.fit(reference)
