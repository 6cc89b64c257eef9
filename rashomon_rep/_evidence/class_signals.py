"""The class model's signals: the evidence on every class, not only on the candidates."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import issparse

from rashomon_rep._classifier import log_softmax
from rashomon_rep._evidence.evidence import (
    MAX_LOG_ODDS,
    VOTE_SMOOTHING,
    EvidenceBlock,
    PoolEvidence,
)
from rashomon_rep._evidence.probe import Probe
from rashomon_rep._utils import (
    BoolArray,
    Float32Array,
    Float64Array,
    drop_unused_columns,
    make_row_slices,
    to_numpy,
)
from rashomon_rep.neighbors.rows import gather_rows
lazy from rashomon_rep._evidence import kernels

CLASSIFIER_SIGNALS = ("logits", "normalized_logits", "rarity")
CLASS_VIEW_SIGNALS = (
    "probe",
    "prototype",
    "similarity",
    "density",
    "vote",
    "correction",
)

# Chosen by cross-validation on calibration rows. Results change little within a factor of two.
_MIN_LOGIT_SPREAD = 0.3
# The log ratio of the nearest neighbor's kernel weight to the farthest's.
_DENSITY_RANGE = 12.0
# Each further neighbor of a class has this fraction of the previous one's weight.
_RANK_DECAY = 0.75
_BLOCK_ELEMENTS = 2**17


def iterate_class_signals(
    evidence: PoolEvidence,
    probes: Mapping[str, Probe | None],
    block: EvidenceBlock,
    is_used: BoolArray,
) -> Iterator[Float64Array]:
    """Yield each signal that ``is_used`` selects, of shape (n_samples, n_classes).

    The order is ``CLASSIFIER_SIGNALS``, then ``CLASS_VIEW_SIGNALS`` for each view. A view's signals
    are 0 for a row that is all zeros in it.
    """
    with np.errstate(over="ignore"):
        log_proba = log_softmax(block.logits.astype(np.float64, order="C") / evidence.temperature)
    log_proba = log_proba.clip(min=-MAX_LOG_ODDS)
    uses_logits, uses_normalized_logits, uses_rarity = is_used[: len(CLASSIFIER_SIGNALS)]
    if uses_logits:
        yield log_proba
    if uses_normalized_logits:
        # Dividing by the spread of the logits improves the ranking of many networks' errors.
        spreads = log_proba.std(axis=1, keepdims=True, where=log_proba > -MAX_LOG_ODDS)
        yield log_proba / (spreads + _MIN_LOGIT_SPREAD)
    if uses_rarity:
        yield np.broadcast_to(evidence.rarity_, log_proba.shape)
    is_used_by_view = is_used[len(CLASSIFIER_SIGNALS) :].reshape(-1, len(CLASS_VIEW_SIGNALS))
    for view, name in enumerate(evidence.view_names_):
        signals = _ViewSignals(evidence, probes.get(name), block, view)
        is_zero_row = np.isinf(block.signals.distances[:, view])
        for index in np.flatnonzero(is_used_by_view[view]):
            values = getattr(signals, f"compute_{CLASS_VIEW_SIGNALS[index]}")()
            values[is_zero_row] = 0
            yield values


class _ViewSignals:
    """Computes ``CLASS_VIEW_SIGNALS`` in one view, for a block of samples."""

    def __init__(
        self, evidence: PoolEvidence, probe: Probe | None, block: EvidenceBlock, view: int
    ) -> None:
        self.evidence = evidence
        self.probe = probe
        self.signals = block.signals
        self.shape = block.logits.shape
        self.view = view
        self.name = evidence.view_names_[view]
        self.queries = block.queries[self.name]
        self.neighbor_ids = block.signals.neighbor_ids[:, view]

    def compute_probe(self) -> Float64Array:
        if self.probe is None:
            return np.zeros(self.shape)
        coefficients, intercepts = self.probe
        return self._project_queries(coefficients) + intercepts

    def compute_prototype(self) -> Float64Array:
        evidence = self.evidence
        return self._project_queries(evidence.directions_[self.name]) - evidence.offsets_[self.name]

    def compute_similarity(self) -> Float64Array:
        """Return each class's rank-weighted mean cosine, above that of the last neighbor."""
        distances = self.signals.neighbor_distances[:, self.view]
        classes = self.evidence.columns_[self.neighbor_ids, 0]
        rank_weights = (1 - _RANK_DECAY) * _RANK_DECAY ** np.arange(classes.shape[1])
        gaps = distances.max(axis=1, keepdims=True) - distances
        return kernels.sum_by_class_rank(classes, gaps, rank_weights, self.shape[1])

    def compute_density(self) -> Float64Array:
        """Return the log of each class's kernel density among the neighbors, after whitening."""
        gaps = self._compute_whitened_similarities()
        gaps -= gaps.min(axis=1, keepdims=True)
        kernel = np.exp(_DENSITY_RANGE * gaps / (gaps.max(axis=1, keepdims=True) + 1e-8))
        ids, classes = self.neighbor_ids, self.evidence.pool_classes
        kernel *= classes.weights[ids, 0] ** 2
        return np.log1p(classes.sum_weights(ids, kernel, self.shape[1]))

    def compute_vote(self) -> Float64Array:
        return self._expand_candidates("vote", np.log(VOTE_SMOOTHING))

    def compute_correction(self) -> Float64Array:
        return self._expand_candidates("correction", 0)

    def _project_queries(self, directions: Float32Array) -> Float64Array:
        columns, (queries,) = drop_unused_columns(self.queries)
        # In float32, a row's rounding would depend on its batch.
        return queries.astype(np.float64) @ directions[:, columns].astype(np.float64).T

    def _compute_whitened_similarities(self) -> Float64Array:
        """Return the neighbors' similarities, of shape (n_samples, k), up to a scale by row."""
        precision = self.evidence.precisions_[self.name]
        if precision is None:
            return -self.signals.neighbor_distances[:, self.view]
        center = self.evidence.centers_[self.name].astype(np.float32)
        # One matrix-vector product for each row, whose rounding does not depend on the batch.
        whitened = np.matvec(precision, to_numpy(self.queries) - center)
        source, ids = self.evidence.pool.indexes[self.name].rows, self.neighbor_ids
        similarities = np.empty(ids.shape)
        # Only a sparse view's neighbors are copied, to make them dense.
        block_rows = _BLOCK_ELEMENTS // (ids.shape[1] * len(center))
        for rows in make_row_slices(len(ids), block_rows if issparse(self.queries) else len(ids)):
            pool, indices = gather_rows(source, ids[rows])
            products, squares = kernels.project_selected_rows(pool, indices, whitened[rows], center)
            # Whitening the neighbors' norms too costs a product with each pool row, for no gain.
            similarities[rows] = products / np.sqrt(squares.clip(min=1e-12))
        return similarities

    def _expand_candidates(self, signal: str, fill_value: float) -> Float64Array:
        values = np.full(self.shape, fill_value, np.float64)
        by_view = self.signals.values[:, :, self.signals.get_slice(signal)]
        np.put_along_axis(values, self.signals.candidates, by_view[:, :, self.view], axis=1)
        return values
