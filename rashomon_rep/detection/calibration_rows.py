"""The calibration rows that a detector keeps, to compare batches with and to score again."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from scipy.special import expit, logit
from sklearn.base import BaseEstimator

from rashomon_rep._evidence import EvidenceBlock, PoolEvidence
from rashomon_rep._utils import (
    BoolArray,
    Float64Array,
    IndexArray,
    Int32Array,
    find_zero_rows,
    make_row_slices,
)
from rashomon_rep.detection.feedback import Distances, RowsByView, iterate_distances
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.neighbors.extended import stack_rows
from rashomon_rep.neighbors.pool import Neighborhoods
from rashomon_rep.views import Views

# Every threshold row is kept. More fit rows would hardly change an estimate.
_MAX_FIT_ROWS = 10_000
_ROWS_PER_BLOCK = 1024
# A fit row is scored again when it has more new neighbors than this, or one within this rank.
_MAX_IGNORED_NEIGHBORS = 4
_MAX_PROBA = 1 - 2.0**-52

type BlockScorer = Callable[[PoolEvidence, EvidenceBlock], RowScores]


class CalibrationRows(BaseEstimator):
    """Everything that is needed to score the calibration rows without searching the pool.

    Attributes
    ----------
    rows_ : dict of arrays of shape (n_rows, width)
        Unit or all-zero rows, by view.
    logits_ : ndarray of shape (n_rows, n_classes)
    columns_, targets_ : ndarray of shape (n_rows,)
        The classifier's label, and the true one or -1.
    is_fit_row_ : ndarray of shape (n_rows,)
        False for the rows that test the threshold.
    neighbor_ids_, neighbor_distances_ : ndarray of shape (n_rows, n_views, k)
    scored_ids_ : ndarray of shape (n_rows, n_views, k)
        The neighbors that each row had when it was last scored.
    scores_ : dict
        The fields of ``RowScores``, out of sample and before feedback.
    """

    def fit(
        self,
        blocks: Sequence[EvidenceBlock],
        scores: RowScores,
        targets: IndexArray,
        is_fit_row: BoolArray,
    ) -> Self:
        """Store the rows of ``blocks``. The other arguments have one entry for each of them."""
        rank = np.random.default_rng(0).permutation(len(targets))
        is_kept = ~is_fit_row | (rank < _MAX_FIT_ROWS / is_fit_row.mean())
        masks = np.split(
            is_kept, np.cumsum([len(block.logits) for block in blocks[:-1]], dtype=int)
        )
        blocks = [b if mask.all() else b.take(mask) for b, mask in zip(blocks, masks, strict=True)]
        self.rows_ = {
            name: stack_rows([b.queries[name] for b in blocks]) for name in blocks[0].queries
        }
        self.logits_ = np.concatenate([block.logits for block in blocks])
        signals = [block.signals for block in blocks]
        self.columns_ = np.concatenate([part.candidates[:, 0] for part in signals])
        self.neighbor_ids_ = np.concatenate([part.neighbor_ids for part in signals], dtype=np.int32)
        self.scored_ids_ = self.neighbor_ids_
        self.neighbor_distances_ = np.concatenate(
            [part.neighbor_distances for part in signals], dtype=np.float32
        )
        self.targets_, self.is_fit_row_ = targets[is_kept], is_fit_row[is_kept]
        # Only explain needs the terms by signal.
        total = scores.terms.sum(axis=1, keepdims=True)
        self.scores_ = scores._replace(terms=total).take(is_kept)._asdict()
        return self

    @property
    def scores(self) -> RowScores:
        return RowScores(**self.scores_)

    def rescore(
        self,
        old: PoolEvidence,
        new: PoolEvidence,
        relabeled_ids: IndexArray,
        score_block: BlockScorer,
        ood_prior: float,
    ) -> Self:
        """Return a copy for ``new``, whose pool extends that of ``old``.

        Only rows with a new or relabeled neighbor are scored. No row becomes its own neighbor.
        """
        ids, distances = self._find_neighbors(old, new)
        updated = copy.copy(self)
        updated.neighbor_ids_, updated.neighbor_distances_ = ids, distances.astype(np.float32)
        is_changed = np.ones(len(ids), bool)
        updated.scored_ids_ = ids
        if ids.shape == self.scored_ids_.shape:
            is_changed = self._find_changed_rows(ids) | np.isin(ids, relabeled_ids).any(axis=(1, 2))
            updated.scored_ids_ = np.where(is_changed[:, None, None], ids, self.scored_ids_)
        changed = np.flatnonzero(is_changed & ~self.scores.is_invalid)
        updated.scores_ = {name: field.copy() for name, field in self.scores_.items()}
        for is_fit_row in (False, True):
            group = changed[self.is_fit_row_[changed] == is_fit_row]
            for block in make_row_slices(len(group), _ROWS_PER_BLOCK):
                rows = group[block]
                scores = score_block(new, updated._compute_block(new, rows))
                if is_fit_row:
                    before = score_block(old, self._compute_block(old, rows))
                    scores = _transfer_change(self.scores.take(rows), before, scores, ood_prior)
                scores = scores._replace(terms=logit(scores.correct_proba)[:, None])
                for name, field in scores._asdict().items():
                    updated.scores_[name][rows] = field
        return updated

    def _find_changed_rows(self, ids: Int32Array) -> BoolArray:
        """A threshold row must be exact. A fit row, which costs twice as much, can lag a little."""
        is_new = ids > self.scored_ids_.max(axis=2, keepdims=True)
        counts = is_new.sum(axis=(1, 2))
        is_near = is_new[:, :, :_MAX_IGNORED_NEIGHBORS].any(axis=(1, 2))
        return is_near | (counts > _MAX_IGNORED_NEIGHBORS * self.is_fit_row_)

    def _compute_block(self, evidence: PoolEvidence, rows: IndexArray) -> EvidenceBlock:
        queries = {name: view[rows] for name, view in self.rows_.items()}
        ids = {name: self.scored_ids_[rows, view] for view, name in enumerate(queries)}
        result = Neighborhoods(queries, {}, ids, np.full(len(rows), -1))
        return evidence.compute_block(result, self.logits_[rows], self.columns_[rows])

    def _find_neighbors(self, old: PoolEvidence, new: PoolEvidence) -> tuple[Int32Array, Distances]:
        """Return the ids and distances (n_rows, n_views, k) of the neighbors in the new pool."""
        if new.neighbor_count != old.neighbor_count:
            results = [result for _, result in new.search_pool(Views(self.rows_))]
            return (
                np.concatenate([np.stack(list(r.indices.values()), axis=1) for r in results]),
                np.concatenate([np.stack(list(r.distances.values()), axis=1) for r in results]),
            )
        ids, distances = self.neighbor_ids_.copy(), self.neighbor_distances_.copy()
        for block in make_row_slices(new.pool.n_rows - old.pool.n_rows, _ROWS_PER_BLOCK):
            added_ids = old.pool.n_rows + np.arange(block.start, block.stop)
            added = {name: index.take(added_ids) for name, index in new.pool.indexes.items()}
            for rows in make_row_slices(len(ids), _ROWS_PER_BLOCK):
                candidates = self._compute_distances(rows, added, new)
                _merge_neighbors(ids[rows], distances[rows], added_ids, candidates)
        return ids, distances

    def _compute_distances(self, rows: slice, added: RowsByView, new: PoolEvidence) -> Float64Array:
        """Return distances (n_rows, n_views, n_added), infinite for duplicates and zero rows."""
        distances = np.stack(list(iterate_distances(self.rows_, rows, added)), axis=1)
        limits = np.array([new.pool.match_distances[name] for name in added])
        is_duplicate = (distances <= limits[:, None]).all(axis=1, keepdims=True)
        for view, queries in enumerate(self.rows_.values()):
            distances[find_zero_rows(queries[rows]), view] = np.inf
        return np.where(is_duplicate, np.inf, distances)


def _merge_neighbors(
    ids: Int32Array, distances: Distances, added_ids: IndexArray, added_distances: Float64Array
) -> None:
    """Update lists (n_rows, n_views, k) in place, given distances (n_rows, n_views, n_added)."""
    k = ids.shape[2]
    # Few added rows enter a list, so only those are sorted.
    is_nearer = added_distances < distances.max(axis=2, keepdims=True)
    counts = np.count_nonzero(is_nearer, axis=2)
    is_changed = counts > 0
    is_filled = np.arange(counts.max()) < counts[is_changed, None]
    padding = (0, 0), (0, is_filled.shape[1])
    merged_ids = np.pad(ids[is_changed], padding)
    merged = np.pad(distances[is_changed], padding, constant_values=np.inf)
    merged_ids[:, k:][is_filled] = np.broadcast_to(added_ids, is_nearer.shape)[is_nearer]
    merged[:, k:][is_filled] = added_distances[is_nearer]
    order = merged.argsort(kind="stable")[:, :k]
    ids[is_changed] = np.take_along_axis(merged_ids, order, axis=1)
    distances[is_changed] = np.take_along_axis(merged, order, axis=1)


def _transfer_change(
    stored: RowScores, before: RowScores, after: RowScores, ood_prior: float
) -> RowScores:
    """Add the change in the log-odds from ``before`` to ``after`` to leave-one-out scores.

    Both are in sample, so they are too high. Their difference is not.
    """
    stored_odds, old_odds, new_odds = (
        logit(scores.conditional_proba.clip(1e-300, _MAX_PROBA))
        for scores in (stored, before, after)
    )
    is_same = before.predicted == after.predicted
    conditional = expit(new_odds + is_same * (stored_odds - old_odds))
    ood_log_odds = after.ood_log_odds + (stored.ood_log_odds - before.ood_log_odds)
    ood_proba = expit(ood_log_odds + logit(ood_prior))
    return after._replace(
        predicted=np.where(is_same, stored.predicted, after.predicted),
        ood_log_odds=ood_log_odds,
        ood_proba=ood_proba,
        conditional_proba=conditional,
        correct_proba=conditional * (1 - ood_proba),
        is_rejected=ood_proba > 0.5,
    )
