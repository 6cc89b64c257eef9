"""The ranking of encoders by the accuracy of their neighbors' vote."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rashomon_rep._utils import (
    ArrayInput,
    Device,
    IndexArray,
    Int32Array,
    check_result_fits,
    get_working_bytes,
    make_row_slices,
)
from rashomon_rep.agreement.base import check_neighbor_count
from rashomon_rep.comparison._inputs import factorize_labels, read_row_labels
from rashomon_rep.detection.diagnosis import Table
from rashomon_rep.neighbors import Backend, CosineIndex
from rashomon_rep.neighbors.alignment import warn_if_misaligned
from rashomon_rep.neighbors.pool import Neighborhoods, Pool
from rashomon_rep.views import ViewsLike, as_views, get_embedding_widths

_VOTES_PER_BLOCK = 2**16


def rank_encoders(
    reference: ViewsLike,
    labels: ArrayInput,
    *,
    n_neighbors: int = 10,
    backend: str | Backend = "auto",
    device: Device = "auto",
) -> Table:
    """Order the views so that each adds the most kNN accuracy to those before it.

    Each row is classified by a majority vote of its nearest rows, other than itself and its
    duplicates. A tie goes to the class of the nearest voter, then to the earlier view's.

    Parameters
    ----------
    reference : Views, dict or list of arrays of shape (n_samples, width)
        A model that was trained on these rows ranks too high.
    labels : array-like of shape (n_samples,)
    n_neighbors : int, default=10
        The number of voters in each view.
    backend, device : default="auto"
        As in :class:`NeighborhoodAgreement`.

    Returns
    -------
    dict of ndarray of shape (n_views,)
        ``view``, its ``knn_accuracy``, and the ``cumulative_accuracy`` of the joint vote of that
        view and the earlier ones. To keep m encoders, take the first m.

    Examples
    --------
    >>> y = np.arange(200) % 4
    >>> clean = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.1, (200, 4))
    >>> rank_encoders({"half": clean[:, :2], "full": clean}, y)["view"].tolist()
    ['full', 'half']
    """
    reference = as_views(reference)
    names = list(get_embedding_widths(reference))
    if not names:
        raise ValueError(
            f"reference must have an embedding, got {list(reference.names)}. 'logits', 'proba' and "
            "1-D entries do not count."
        )
    k = check_neighbor_count(n_neighbors, len(reference), True)
    (codes,) = factorize_labels(read_row_labels(labels, "labels", reference, "reference"))
    check_result_fits(8 * len(codes) * k * len(names), "Lower n_neighbors.")
    pool = Pool(reference.select(names), backend, device)
    votes = {
        name: np.where(indices < 0, -1, codes.astype(np.int32)[indices])
        for name, indices in _find_distinct_neighbors(pool, k).items()
    }
    accuracies = {name: _compute_accuracy([votes[name]], codes) for name in names}
    # max returns the first of equal items, so a tie goes to the view that is better alone.
    selected = sorted(names, key=lambda name: -accuracies[name])
    cumulative = [accuracies[selected[0]]]
    for count in range(1, len(names)):
        earlier = [votes[name] for name in selected[:count]]
        joint = {n: _compute_accuracy([*earlier, votes[n]], codes) for n in selected[count:]}
        best = max(joint, key=joint.__getitem__)
        selected.insert(count, selected.pop(selected.index(best)))
        cumulative.append(joint[best])
    warn_if_misaligned(pool.indexes, [(selected[0], name) for name in selected[1:]])
    return {
        "view": np.array(selected),
        "knn_accuracy": np.array([accuracies[name] for name in selected]),
        "cumulative_accuracy": np.array(cumulative),
    }


def _find_distinct_neighbors(pool: Pool, k: int) -> dict[str, Int32Array]:
    """Return each row's k nearest rows that are not its duplicates, padded with -1."""
    neighbors = {name: np.empty((pool.n_rows, k), np.int32) for name in pool.indexes}
    pairs = []
    for rows, block in pool.iterate_neighborhoods(None, k, "index"):
        for name, indices in block.indices.items():
            neighbors[name][rows] = indices
        block_rows, duplicates = _find_duplicates(pool, block)
        pairs.append(np.stack([block_rows + rows.start, duplicates]))
    edges = np.hstack(pairs)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (pool.n_rows, pool.n_rows))
    groups = connected_components(graph, directed=False)[1]
    for name, index in pool.indexes.items():
        _replace_duplicates(neighbors[name], index, groups)
    return neighbors


def _find_duplicates(pool: Pool, block: Neighborhoods) -> IndexArray:
    """Return the pairs of a block's row and a neighbor that match in every view, as columns."""
    pairs = []
    for name, index in pool.indexes.items():
        is_close = block.distances[name] <= pool.match_distances[name] + index.tolerance
        pairs.append(np.stack([is_close.nonzero()[0], block.indices[name][is_close]]))
    matches = np.hstack(pairs)
    for name, index in pool.indexes.items():
        if matches.size:
            distances = index.distances(block.queries[name], *matches)
            matches = np.compress(distances <= pool.match_distances[name], matches, axis=1)
    return matches


def _replace_duplicates(neighbors: Int32Array, index: CosineIndex, groups: IndexArray) -> None:
    """Search again, once for each group of duplicates, and write the result to its rows."""
    k = neighbors.shape[1]
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    # Groups of similar size share a search, so that a large one does not slow the others.
    bounds = 2 ** np.ceil(np.log2(sizes)).astype(np.intp)
    for bound in np.unique(bounds[sizes > 1]):
        selected = np.flatnonzero(bounds == bound)
        count = min(len(index), k + bound)
        block_rows = get_working_bytes() // (64 * (count + index.width))
        for block in make_row_slices(len(selected), block_rows):
            rows = first_rows[selected[block]]
            indices = index.search(index.take(rows), count)[1]
            indices = np.where(groups[indices] == groups[rows, None], -1, indices)
            order = np.argsort(indices < 0, axis=1, stable=True)[:, :k]
            neighbors[rows] = np.take_along_axis(indices, order, axis=1)
    neighbors[:] = neighbors[first_rows[groups]]


def _compute_accuracy(votes: Sequence[Int32Array], codes: IndexArray) -> float:
    """Return the accuracy of the joint vote. ``votes`` holds each view's neighbors' codes or -1."""
    correct_count = 0
    key_count = codes.max() + 2
    for rows in make_row_slices(len(codes), _VOTES_PER_BLOCK // (votes[0].shape[1] * len(votes))):
        # Ordered by rank, then by view, which is the order of precedence in a tie.
        block = np.stack([view[rows] for view in votes], axis=2).reshape(len(codes[rows]), -1)
        keys = block + key_count * np.arange(len(block))[:, None]
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        winners = (counts[inverse] * (block >= 0)).argmax(axis=1)
        correct_count += int((block[np.arange(len(block)), winners] == codes[rows]).sum())
    return correct_count / len(codes)
