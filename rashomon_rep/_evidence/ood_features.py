"""How typical of each candidate class a sample is, in each view. Higher is more typical."""

from collections.abc import Mapping

import numpy as np

from rashomon_rep._evidence.evidence import EvidenceBlock, PoolEvidence
from rashomon_rep._evidence.probe import Probe
from rashomon_rep._utils import Float64Array, IndexArray, drop_unused_columns, to_numpy
lazy from rashomon_rep._evidence.kernels import sum_by_class_rank

OOD_FEATURES = ("similarity", "vote", "probe", "mahalanobis")

_NEIGHBORS_PER_CLASS = 3


def compute_ood_features(
    evidence: PoolEvidence, probes: Mapping[str, Probe], block: EvidenceBlock
) -> Float64Array:
    """Return an array of shape (n_samples, n_candidates, n_views, len(OOD_FEATURES)).

    A feature that a view lacks, such as the Mahalanobis distance of a very wide view, is 0.
    """
    signals = block.signals
    candidates = signals.candidates
    features = np.zeros((*candidates.shape, len(evidence.view_names_), len(OOD_FEATURES)))
    similarities, votes, probe_logits, proximities = np.moveaxis(features, 3, 0)
    votes[:] = np.exp(signals.values[:, :, signals.get_slice("vote")])
    for view, name in enumerate(evidence.view_names_):
        queries = block.queries[name]
        neighbor_classes = evidence.columns_[signals.neighbor_ids[:, view], 0]
        distances = _average_nearest(
            signals.neighbor_distances[:, view], neighbor_classes, len(evidence.rarity_)
        )
        similarities[:, :, view] = 1 - np.take_along_axis(distances, candidates, axis=1)
        if name in probes:
            coefficients, intercepts = probes[name]
            columns, (dense_queries,) = drop_unused_columns(queries)
            products = np.vecdot(coefficients[:, columns][candidates], dense_queries[:, None])
            probe_logits[:, :, view] = products + intercepts[candidates]
        if (precision := evidence.precisions_[name]) is not None:
            # In float32, a row's rounding would depend on its batch.
            centered = to_numpy(queries) - evidence.centers_[name]
            squared_distances = np.vecdot(centered @ precision.astype(np.float64), centered)
            proximities[:, :, view] = -np.sqrt(squared_distances.clip(min=0))[:, None]
        # An all-zero row has cosine 0 with every pool row.
        is_zero_row = np.isinf(signals.distances[:, view])
        similarities[is_zero_row, :, view] = votes[is_zero_row, :, view] = 0
    return features


def _average_nearest(
    distances: Float64Array, classes: IndexArray, class_count: int
) -> Float64Array:
    """Return each class's mean distance to its nearest members among the k neighbors.

    The k-th distance, a lower bound, replaces that of each member that was not found.
    """
    gaps = distances - distances[:, -1:]
    totals = sum_by_class_rank(classes, gaps, np.ones(_NEIGHBORS_PER_CLASS), class_count)
    return distances[:, -1:] + totals / _NEIGHBORS_PER_CLASS
