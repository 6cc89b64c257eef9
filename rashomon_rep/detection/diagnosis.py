"""The table of ``diagnose_predictions``: the reasons for flags, suggested labels and row ids."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from pandas import Index

from rashomon_rep._classifier import LabelArray
from rashomon_rep._evidence import EvidenceBlock, PoolEvidence, SignalFusion
from rashomon_rep._utils import BoolArray, Float64Array, IndexArray, take_rows
from rashomon_rep.detection.row_scores import RowScores
from rashomon_rep.views import Views, get_source

# Equally long 1-D arrays, of numbers or of user-supplied labels.
type Table = dict[str, NDArray[Any]]

REASONS = ("ood", "neighbor_conflict", "ambiguous", "low_confidence")
# Two classes are close if their probabilities are within this factor.
_CLOSE_RATIO = 3.0
# Below this total of the two likeliest classes, further classes matter too.
_MIN_PAIR_PROBA = 2 / 3
# By dtype kind, the id that stands for no pool row.
_MISSING_IDS: frozendict[str, float | str] = frozendict(i=-1, f=np.nan, M="NaT", m="NaT", U="")


class Diagnosis(NamedTuple):
    """What is known about each row, in addition to its ``RowScores``."""

    # The class column that is most likely, and its probability.
    suggested: IndexArray
    suggested_proba: Float64Array
    # The position of the pool row that best supports ``suggested``, or -1.
    neighbor_index: IndexArray
    # An index into ``REASONS``, which applies if the row is flagged.
    reason_index: IndexArray

    @classmethod
    def concatenate(cls, blocks: Iterable[Self]) -> Self:
        indices = np.empty(0, np.intp)
        empty = cls(indices, np.empty(0), indices, indices)
        return cls(*map(np.concatenate, zip(empty, *blocks, strict=True)))


def diagnose_block(
    evidence: PoolEvidence,
    fusion: SignalFusion,
    block: EvidenceBlock,
    scores: RowScores,
    suggestions: tuple[IndexArray, Float64Array] | None,
) -> Diagnosis:
    """Find the main cause of each row's risk, and the pool row that supports the suggested class.

    ``suggestions`` holds the columns and their probabilities if in distribution. By default they
    are those of ``fusion``.
    """
    signals = block.signals
    candidate_proba = fusion.predict_candidate_proba(signals)
    if signals.candidates.shape[1] < block.logits.shape[1]:
        # The last candidate represents every unlisted class.
        candidate_proba = candidate_proba[:, :-1]
    best = np.arange(len(candidate_proba)), candidate_proba.argmax(axis=1)
    suggested, proba = suggestions or (signals.candidates[best], candidate_proba[best])

    is_outlier = evidence.find_outliers(signals).any(axis=1)
    proba = np.where(is_outlier, proba / block.logits.shape[1], proba)
    # The two labels' probabilities come from different models, so make them consistent.
    is_changed = suggested != scores.predicted
    conditional = scores.conditional_proba
    proba = np.minimum(proba, 1 - conditional)
    suggested_proba = np.where(is_changed, proba * (1 - scores.ood_proba), scores.correct_proba)

    second, first = np.sort(candidate_proba, axis=1)[:, -2:].T
    conditions = [
        # OOD is more likely than an error on an in-distribution row.
        is_outlier | (scores.ood_proba > (1 - scores.ood_proba) * (1 - conditional)),
        is_changed & (proba > _CLOSE_RATIO * conditional) & (proba > 0.5),
        (first < _CLOSE_RATIO * second) & (first + second > _MIN_PAIR_PROBA),
    ]
    reason_index = np.select(conditions, range(len(conditions)), len(conditions))
    neighbor_index = evidence.find_supporting_neighbors(signals, suggested)
    return Diagnosis(suggested, suggested_proba, neighbor_index, reason_index)


def make_table(
    scores: RowScores,
    diagnosis: Diagnosis,
    is_flagged: BoolArray,
    labels: LabelArray,
    pool_ids: NDArray[np.generic] | None,
) -> Table:
    """Return the columns of ``diagnose_predictions``. ``labels`` names each class column."""
    neighbor_ids: NDArray[np.generic] = diagnosis.neighbor_index
    if pool_ids is not None:
        neighbor_ids = pool_ids[diagnosis.neighbor_index]
        neighbor_ids[diagnosis.neighbor_index < 0] = _MISSING_IDS[pool_ids.dtype.kind]
    return {
        "predicted_label": labels[scores.predicted],
        "correct_proba": scores.correct_proba,
        "is_flagged": is_flagged,
        "ood_proba": scores.ood_proba,
        "reason": np.where(is_flagged, np.take(REASONS, diagnosis.reason_index), ""),
        "suggested_label": labels[diagnosis.suggested],
        "suggested_proba": diagnosis.suggested_proba,
        "neighbor_id": neighbor_ids,
    }


def get_pandas_index(X: Views) -> Index | None:
    """Return the index of the pandas entries of X. A default index counts only if all have one."""
    sources = (get_source(X, name) for name in X.names)
    indexes = [take_rows(source.index, rows) for source, rows in sources if hasattr(source, "iloc")]
    return min(indexes, key=_is_default_index, default=None)


def read_pool_ids(reference: Views) -> NDArray[np.generic] | None:
    """Return the pool's pandas index as numbers, times or text, or None for positions."""
    index = get_pandas_index(reference)
    if index is None or _is_default_index(index):
        return None
    ids: NDArray[np.generic] = index.to_numpy(copy=True)
    if ids.dtype.kind == "u" and int(ids.max()) < 2**63:
        return ids.astype(np.int64)
    # A file stores an array of objects in its manifest, whose size is limited.
    return ids if ids.dtype.kind in _MISSING_IDS else np.array(list(map(str, ids)))


def _is_default_index(index: Index) -> bool:
    return np.array_equal(index, np.arange(len(index)))
