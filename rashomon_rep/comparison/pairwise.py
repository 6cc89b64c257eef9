"""The comparison of two encoders' search results, by query and by group."""

import math

import numpy as np
from scipy.sparse import csr_array
from sklearn.cluster import kmeans_plusplus
from sklearn.utils import check_random_state

from rashomon_rep._classifier import LabelArray, check_fraction
from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    RandomSeed,
    allocate_scratch_array,
    check_choice,
    check_result_fits,
    find_zero_rows,
    make_row_slices,
    to_numpy,
)
from rashomon_rep.agreement.base import check_neighbor_count
from rashomon_rep.agreement.measures import overlap
from rashomon_rep.comparison._diffusion import DiffusionMap
from rashomon_rep.comparison._inputs import factorize_labels, read_row_labels
from rashomon_rep.comparison._precision import measure_precision
from rashomon_rep.comparison.result import EncoderComparison
from rashomon_rep.detection.diagnosis import Table, get_pandas_index
from rashomon_rep.neighbors import Backend
from rashomon_rep.neighbors.alignment import warn_if_misaligned
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.views import Views, ViewsLike, as_views, check_widths, get_embedding_widths

# Most queries keep their precision, and estimates below this fraction of one result are noise.
_SHRINKAGE_RESULTS = 0.2
_MAX_CLUSTERS = 50
_CLUSTERING_ITERATIONS = 10
_BLOCK_ELEMENTS = 2**19


def compare_encoders(
    reference: ViewsLike,
    queries: ViewsLike | None = None,
    *,
    baseline: str,
    candidate: str,
    n_neighbors: int = 10,
    reference_labels: ArrayInput | None = None,
    query_labels: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    confidence_level: float = 0.95,
    backend: str | Backend = "auto",
    device: Device = "auto",
    random_state: RandomSeed = None,
) -> EncoderComparison:
    """Find the queries whose search results get worse if ``candidate`` replaces ``baseline``.

    Parameters
    ----------
    reference : Views, dict or list of arrays of shape (n_pool, width)
        The documents. Any other views that ``queries`` also has improve ``estimated_delta``.
    queries : Views, dict or list of arrays of shape (n_queries, width), optional
        A query that equals a document keeps that result. By default, each row of ``reference``
        searches the other rows.
    baseline, candidate : str
        The names of two views.
    n_neighbors : int, default=10
        The number of results for each query.
    reference_labels, query_labels : array-like of shape (n_pool,) and (n_queries,), optional
        A result is relevant if it has the query's label. They never affect ``estimated_delta``.
    groups : array-like of shape (n_queries,), optional
        Each query's group. By default its label, else its cluster among the queries.
    confidence_level : float, default=0.95
        The coverage of the interval for the mean ``precision_delta``.
    backend, device : default="auto"
        As in :class:`NeighborhoodAgreement`.
    random_state : int, RandomState or None, default=None
        Seeds the neighbor graph and the clusters. None means 0, so results are reproducible.

    Returns
    -------
    EncoderComparison

    Examples
    --------
    >>> y = np.arange(200) % 4
    >>> clean = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.1, (200, 4))
    >>> views = {"full": clean, "half": clean[:, :2]}
    >>> result = compare_encoders(views, baseline="full", candidate="half", groups=y)
    >>> sorted(result.groups["group"][:2].tolist())
    [2, 3]
    """
    reference = as_views(reference)
    queries = None if queries is None else as_views(queries)
    query_views = reference if queries is None else queries
    names = _select_views(reference, query_views, baseline, candidate)
    k = check_neighbor_count(n_neighbors, len(reference), queries is None)
    confidence_level = check_fraction("confidence_level", confidence_level)
    rng = check_random_state(0 if random_state is None else random_state)
    labels = _read_labels(reference, queries, reference_labels, query_labels)
    query_groups = None if labels is None else labels[2]
    if groups is not None:
        query_groups = read_row_labels(groups, "groups", query_views, "queries")
    check_result_fits(32 * len(query_views) * k, "Lower n_neighbors.")

    pool = Pool(reference.select(names), backend, device)
    warn_if_misaligned(pool.indexes, [(baseline, candidate)])
    diffusion_map = DiffusionMap(pool.indexes, (baseline, candidate), rng)
    neighbors, coordinates = _search_queries(pool, diffusion_map, queries, [baseline, candidate], k)
    has_results = (neighbors[:, :, 0] >= 0).all(axis=0)
    before, after = neighbors.clip(min=0)
    table: Table = {
        "overlap": overlap(before, after, [k])[:, 0] * has_results,
        "estimated_delta": _estimate_deltas(
            pool, diffusion_map, neighbors, coordinates, is_pool=queries is None
        ),
    }
    summary = {"overlap": float(table["overlap"].mean())}
    if labels is not None:
        table["precision_delta"], precision_summary = measure_precision(
            neighbors, *labels[:2], confidence_level, is_pool=queries is None
        )
        summary |= precision_summary

    if query_groups is None:
        query_groups = _cluster_queries(coordinates, rng)
    means, typical_indices = _summarize_groups(table, query_groups, coordinates)
    index = get_pandas_index(query_views)
    ids = np.arange(len(query_views)) if index is None else index.to_numpy(copy=True)
    return EncoderComparison(
        baseline=baseline,
        candidate=candidate,
        n_neighbors=k,
        confidence_level=confidence_level,
        summary=summary,
        queries=table if index is None else {"id": ids, **table},
        groups=means | {"query_id": ids[typical_indices]},
        query_groups=query_groups.copy(),
        typical_indices=typical_indices,
        neighbors=Views({baseline: neighbors[0], candidate: neighbors[1]}),
    )


def _select_views(reference: Views, queries: Views, baseline: str, candidate: str) -> list[str]:
    """Return the embeddings that both sets have, sorted so that their order has no effect."""
    for name, view in (("baseline", baseline), ("candidate", candidate)):
        check_choice(name, view, reference.embedding_names)
        if view not in queries.embedding_names:
            raise ValueError(
                f"queries must have the embedding {name}={view!r}, got "
                f"{list(queries.embedding_names)}. One query has shape (1, width)."
            )
    if baseline == candidate:
        raise ValueError(f"baseline and candidate must differ, got {baseline!r} for both.")
    if not len(queries):
        raise ValueError(f"{'reference' if queries is reference else 'queries'} has no rows.")
    names = sorted(set(reference.embedding_names) & set(queries.embedding_names))
    check_widths(queries, get_embedding_widths(reference, names))
    return names


def _read_labels(
    reference: Views,
    queries: Views | None,
    reference_labels: ArrayInput | None,
    query_labels: ArrayInput | None,
) -> tuple[IndexArray, IndexArray, LabelArray] | None:
    """Return the label codes of the pool and of the queries, and the queries' labels."""
    if queries is None:
        if query_labels is not None:
            raise ValueError("query_labels must be None without queries. Pass reference_labels.")
        queries = reference
        query_labels = reference_labels
    if reference_labels is None and query_labels is None:
        return None
    if reference_labels is None or query_labels is None:
        missing_name = "query_labels" if query_labels is None else "reference_labels"
        raise ValueError(
            "reference_labels and query_labels must both be set or both be None, got "
            f"{missing_name}=None. To group queries without measuring precision, pass groups."
        )
    pool_values = read_row_labels(reference_labels, "reference_labels", reference, "reference")
    query_values = read_row_labels(query_labels, "query_labels", queries, "queries")
    pool_codes, query_codes = factorize_labels(pool_values, query_values)
    # One query may have a new label, but text never equals a number.
    pool_kinds, query_kinds = (
        {isinstance(label, str) for label in values.tolist()}
        for values in (pool_values, query_values)
    )
    if not query_kinds <= pool_kinds:
        raise ValueError(
            "query_labels and reference_labels must both be text or both be numbers, got "
            f"{query_values[:3].tolist()} and {pool_values[:3].tolist()}. Convert one of them."
        )
    # Labels are numbered by first appearance, so those that the pool lacks come last.
    if pool_codes.max() < query_codes.min() < query_codes.max():
        raise ValueError(
            "query_labels must share a value with reference_labels, or every precision is 0, got "
            f"{query_values[:3].tolist()} and {pool_values[:3].tolist()}. Use one naming for both."
        )
    return pool_codes, query_codes, query_values


def _search_queries(
    pool: Pool, diffusion_map: DiffusionMap, queries: Views | None, views: list[str], k: int
) -> tuple[Int32Array, Float32Array]:
    """Return the results, of shape (2, n_queries, k), and the queries' coordinates.

    A query that is all zeros in a view has no results there, so its indices are -1.
    """
    count = pool.n_rows if queries is None else len(queries)
    neighbors = np.empty((len(views), count, k), np.int32)
    coordinates = allocate_scratch_array((count, diffusion_map.width), np.float32)
    exclude = "index" if queries is None else None
    for rows, block in pool.iterate_neighborhoods(queries, k, exclude, searched_views=views):
        coordinates[rows] = diffusion_map.map_rows(block.queries)
        for result, name in zip(neighbors[:, rows], views, strict=True):
            result[:] = block.indices[name]
            result[find_zero_rows(block.queries[name])] = -1
    return neighbors, coordinates


def _estimate_deltas(
    pool: Pool,
    diffusion_map: DiffusionMap,
    neighbors: Int32Array,
    coordinates: Float32Array,
    is_pool: bool,
) -> Float64Array:
    """Return the change in mean relevance, where relevance is the coordinates' squared cosine."""
    _, count, k = neighbors.shape
    # A result of both views cancels, so it needs no coordinates.
    results = np.hstack(list(neighbors))
    order = results.argsort(axis=1)
    results = np.take_along_axis(results, order, axis=1)
    signs = np.where(order < k, np.int8(-1), np.int8(1)) * (results >= 0)
    is_repeated = results[:, 1:] == results[:, :-1]
    signs[:, 1:][is_repeated] = signs[:, :-1][is_repeated] = 0
    query_rows = signs.nonzero()[0]
    pool_rows = results[signs != 0]
    pool_coordinates = coordinates
    if not is_pool:
        distinct, pool_rows = np.unique(pool_rows, return_inverse=True)
        pool_coordinates = allocate_scratch_array((len(distinct), diffusion_map.width), np.float32)
        diffusion_map.map_pool_rows(pool.indexes, distinct, pool_coordinates)
    cosines = np.empty(len(pool_rows))
    for block in make_row_slices(len(cosines), _BLOCK_ELEMENTS // diffusion_map.width):
        pairs = coordinates[query_rows[block]], pool_coordinates[pool_rows[block]]
        cosines[block] = np.vecdot(*pairs)
    changes = np.bincount(query_rows, signs[signs != 0] * cosines.clip(0, 1) ** 2, count)
    return (changes - changes.clip(-_SHRINKAGE_RESULTS, _SHRINKAGE_RESULTS)) / k


def _cluster_queries(coordinates: Float32Array, rng: np.random.RandomState) -> IndexArray:
    """Return each query's cluster, by spherical k-means, which tolerates duplicates."""
    count = min(_MAX_CLUSTERS, math.ceil(math.sqrt(len(coordinates)) / 2))
    centers = kmeans_plusplus(coordinates, count, random_state=rng, n_local_trials=1)[0]
    for _ in range(_CLUSTERING_ITERATIONS):
        clusters = np.unique((coordinates @ centers.T).argmax(axis=1), return_inverse=True)[1]
        centers = _sum_by_group(coordinates, clusters)
        centers /= np.linalg.norm(centers, axis=1, keepdims=True).clip(min=1e-12)
    return clusters


def _sum_by_group(coordinates: Float32Array, codes: IndexArray) -> Float32Array:
    members = csr_array((np.ones(len(codes), np.float32), (codes, np.arange(len(codes)))))
    return to_numpy(members @ coordinates)


def _summarize_groups(
    table: Table, groups: LabelArray, coordinates: Float32Array
) -> tuple[Table, IndexArray]:
    """Return each group's means, worst first, and the index of its most central query."""
    (codes,) = factorize_labels(groups)
    counts = np.bincount(codes)
    centrality = np.vecdot(coordinates, _sum_by_group(coordinates, codes)[codes])
    typical_indices = np.lexsort((-centrality, codes))[counts.cumsum() - counts]
    means = {name: np.bincount(codes, column) / counts for name, column in table.items()}
    # The last column is the primary key: precision_delta, else estimated_delta.
    order = np.lexsort(list(means.values()))
    columns = {"group": groups[typical_indices], **means, "query_count": counts}
    return {name: column[order] for name, column in columns.items()}, typical_indices[order]
