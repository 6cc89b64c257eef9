"""The probability of every class: a conditional logit with one weight per signal."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
from scipy.linalg import block_diag
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from rashomon_rep._classifier import compute_top_log_odds, log_softmax
from rashomon_rep._evidence.class_signals import (
    CLASS_VIEW_SIGNALS,
    CLASSIFIER_SIGNALS,
    iterate_class_signals,
)
from rashomon_rep._evidence.evidence import (
    MAX_LOG_ODDS,
    NEIGHBOR_COUNT,
    EvidenceBlock,
    PoolEvidence,
)
from rashomon_rep._evidence.fusion import (
    MIN_NULL_GAIN,
    compute_shrinkage,
    find_informative_views,
    fit_conditional_logit,
)
from rashomon_rep._evidence.pool_classes import LABEL_LOG_ODDS
from rashomon_rep._evidence.probe import Probe, fit_probe
from rashomon_rep._utils import (
    BoolArray,
    Float64Array,
    IndexArray,
    RandomSeed,
    get_thread_count,
    get_working_bytes,
    make_balanced_slices,
    run_in_threads,
)

# The standard deviations of the Gaussian prior, chosen by cross-validation on calibration rows.
# The weights of one view's standardized signals share a component, so few rows set their sum.
_CLASSIFIER_STD = 2.0
_SIGNAL_STD = 0.5
_SHARED_STD = 0.4
# A correction overfits its leave-one-out values on few rows.
_CORRECTION_STD = 0.15
_SCORE_SCALE_STD = 0.5
# The log-likelihood gain of one parameter that is significant at 5%.
_SCORE_SCALE_NULL_GAIN = 1.92
# The fit reads this many top classes of a row, and one class of each stratum of the others.
_TOP_CLASS_COUNT = 20
_STRATUM_COUNT = 12
# More rows do not change so few weights.
_MAX_FIT_ROWS = 20_000
# Lower logits are masks, such as the lowest float32.
_MIN_UNMASKED_LOGIT = -1e30
_ROWS_PER_TASK = 256
_MAX_TASK_ELEMENTS = 2**22


@dataclass(eq=False, repr=False)
class ClassModel(BaseEstimator):
    """Combines a classifier's output and the evidence of a pool into class probabilities.

    Parameters
    ----------
    trusts_pool_labels : bool, default=False
        Whether the class of a pool row is evidence on a sample that matches it.
    random_state : int, RandomState or None, default=None
        Seeds the probes' batches. None is the same as 0.

    Attributes
    ----------
    probes_ : dict
        By informative view, the probe. The detector's OOD model reads these too.
    weights_ : ndarray of shape (n_signals,)
        In the order of ``iterate_class_signals``. Only that of ``rarity`` can be negative.
    """

    trusts_pool_labels: bool = False
    random_state: RandomSeed = None

    def fit(self, evidence: PoolEvidence, block: EvidenceBlock, targets: IndexArray) -> Self:
        """Fit on the calibration rows' ``block``, whose corrections are leave-one-out."""
        # The predicted classes alone reveal nothing if the classifier nearly always predicts one.
        true_support = evidence.compute_support(block.signals.neighbor_ids, targets)
        is_informative = find_informative_views(true_support)
        is_informative |= find_informative_views(block.signals.support)
        self.probes_ = self._fit_probes(evidence, [*compress(evidence.view_names_, is_informative)])
        is_used = np.append(
            np.ones(len(CLASSIFIER_SIGNALS), bool), is_informative.repeat(len(CLASS_VIEW_SIGNALS))
        )
        # No weight changes the loss of a row whose true class is masked.
        rows = np.flatnonzero(block.logits[np.arange(len(targets)), targets] > _MIN_UNMASKED_LOGIT)
        rows = rows[:: 1 + len(rows) // _MAX_FIT_ROWS]
        self.weights_ = np.eye(len(is_used))[0]
        if np.array_equal(block.signals.candidates[rows, 0], targets[rows]):
            # Without errors, the likelihood only rewards more confidence.
            return self

        def make_design(task: slice) -> tuple[Float64Array, Float64Array]:
            return self._make_design(evidence, block.take(rows[task]), targets[rows[task]], is_used)

        designs = run_in_threads(make_design, _make_tasks(evidence, len(rows), int(is_used.sum())))
        self.weights_[is_used] = _fit_weights(*map(np.concatenate, zip(*designs, strict=True)))
        return self

    @property
    def correction_weights(self) -> Float64Array:
        start = len(CLASSIFIER_SIGNALS) + CLASS_VIEW_SIGNALS.index("correction")
        return self.weights_[start :: len(CLASS_VIEW_SIGNALS)]

    def predict_log_proba(
        self,
        evidence: PoolEvidence,
        block: EvidenceBlock,
        order: IndexArray | slice = slice(None),
        out: Float64Array | None = None,
    ) -> Float64Array:
        """Return log-probabilities of shape (n_samples, n_classes), for the columns ``order``."""
        result = np.empty(block.logits.shape) if out is None else out

        def store_rows(rows: slice, log_proba: Float64Array) -> None:
            result[rows] = log_proba[:, order]

        self._map_log_proba(evidence, block, store_rows)
        return result

    def predict_top(
        self, evidence: PoolEvidence, block: EvidenceBlock
    ) -> tuple[IndexArray, Float64Array]:
        """Return each row's likeliest column and its log-odds."""
        selected, log_odds = np.empty(len(block.logits), np.intp), np.empty(len(block.logits))

        def select_top(rows: slice, log_proba: Float64Array) -> None:
            selected[rows] = log_proba.argmax(axis=1)
            log_odds[rows] = compute_top_log_odds(log_proba, selected[rows])

        self._map_log_proba(evidence, block, select_top)
        return selected, log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)

    def _map_log_proba(
        self,
        evidence: PoolEvidence,
        block: EvidenceBlock,
        consume: Callable[[slice, Float64Array], None],
    ) -> None:
        """Call ``consume`` on slices of the rows and their log-probabilities, in threads."""
        run_in_threads(
            lambda rows: consume(rows, self._compute_log_proba(evidence, block.take(rows))),
            _make_tasks(evidence, len(block.logits)),
        )

    def _fit_probes(self, evidence: PoolEvidence, names: list[str]) -> dict[str, Probe]:
        seed = check_random_state(self.random_state or 0).randint(2**31)
        classes = evidence.pool_classes

        def fit_view(name: str) -> Probe | None:
            index, center = evidence.pool.indexes[name], evidence.centers_[name]
            return fit_probe(
                index, classes, len(evidence.rarity_), center, np.random.default_rng(seed)
            )

        probes = zip(names, run_in_threads(fit_view, names), strict=True)
        return {name: probe for name, probe in probes if probe is not None}

    def _compute_log_proba(self, evidence: PoolEvidence, block: EvidenceBlock) -> Float64Array:
        is_used = self.weights_ != 0
        scores = np.zeros(block.logits.shape)
        signals = iterate_class_signals(evidence, self.probes_, block, is_used)
        for weight, signal in zip(self.weights_[is_used], signals, strict=True):
            scores += weight * signal
        if self.trusts_pool_labels:
            # The neighbors exclude a matching pool row, so its label is further evidence.
            rows = np.flatnonzero(block.signals.matched_classes >= 0)
            scores[rows, block.signals.matched_classes[rows]] += LABEL_LOG_ODDS
        is_masked = _find_masked_classes(block)
        scores[is_masked] = -np.inf
        return np.maximum(log_softmax(scores), -MAX_LOG_ODDS, out=scores, where=~is_masked)

    def _make_design(
        self, evidence: PoolEvidence, block: EvidenceBlock, targets: IndexArray, is_used: BoolArray
    ) -> tuple[Float64Array, Float64Array]:
        """Return the signals of a few classes of each row, the true class first, and log counts.

        A class from the tail stands for its stratum, so that the fit's memory does not grow with
        the number of classes.
        """
        signals = list(iterate_class_signals(evidence, self.probes_, block, is_used))
        probes = signals[len(CLASSIFIER_SIGNALS) :: len(CLASS_VIEW_SIGNALS)]
        rows = np.arange(len(targets))[:, None]
        is_masked = _find_masked_classes(block)
        priority = sum(probes, signals[0].copy())
        priority[rows, block.signals.candidates] = np.finfo(np.float64).max
        priority[is_masked] = -np.inf
        priority[rows[:, 0], targets] = np.inf
        bounds = _make_strata(priority.shape[1])
        columns = np.argsort(-priority, axis=1, kind="stable")[
            :, (bounds[:-1] + bounds[1:] - 1) // 2
        ]
        log_counts = np.where(is_masked[rows, columns], -np.inf, np.log(np.diff(bounds)))
        return np.stack([signal[rows, columns] for signal in signals], axis=2), log_counts


def _find_masked_classes(block: EvidenceBlock) -> BoolArray:
    is_masked = block.logits <= _MIN_UNMASKED_LOGIT
    # At least one class must remain.
    is_masked[np.arange(len(is_masked)), block.logits.argmax(axis=1)] = False
    return is_masked


def _make_tasks(evidence: PoolEvidence, row_count: int, kept_signal_count: int = 0) -> list[slice]:
    """Return row slices whose temporary arrays fit in the working memory."""
    class_elements = (4 + kept_signal_count) * len(evidence.rarity_)
    # The neighbors of a task are copied from a pool that is not in memory.
    row_bytes = 8 * class_elements + 8 * NEIGHBOR_COUNT * max(evidence.pool.widths.values())
    max_rows = get_working_bytes() // (2 * get_thread_count() * row_bytes)
    return make_balanced_slices(
        row_count, min(_ROWS_PER_TASK, max_rows, _MAX_TASK_ELEMENTS // class_elements)
    )


def _make_strata(class_count: int) -> IndexArray:
    """Return the bounds of groups of ranks: single ranks, then geometrically longer groups."""
    if class_count <= _TOP_CLASS_COUNT + _STRATUM_COUNT:
        return np.arange(class_count + 1)
    tail = np.geomspace(_TOP_CLASS_COUNT, class_count, _STRATUM_COUNT + 1).round().astype(np.intp)
    return np.union1d(np.arange(_TOP_CLASS_COUNT), tail)


def _fit_weights(design: Float64Array, log_counts: Float64Array) -> Float64Array:
    """Return the signals' weights, shrunk toward temperature scaling unless they gain clearly."""
    row_count, _, signal_count = design.shape
    view_count = (signal_count - len(CLASSIFIER_SIGNALS)) // len(CLASS_VIEW_SIGNALS)
    # Scale a view's signals by the spread of their top margin. The others are log-probabilities.
    top_two = np.sort(design, axis=1)[:, -2:]
    scales = np.sqrt(np.mean((top_two[:, 1] - top_two[:, 0]) ** 2, axis=0))
    scales[: len(CLASSIFIER_SIGNALS)] = 1
    is_usable = scales > 1e-9
    design = (design - design[:, :1])[:, :, is_usable] / scales[is_usable]
    is_shared = np.array(CLASS_VIEW_SIGNALS) != "correction"
    view_covariance = np.diag(np.where(is_shared, _SIGNAL_STD, _CORRECTION_STD) ** 2)
    view_covariance += _SHARED_STD**2 * np.outer(is_shared, is_shared)
    covariance = block_diag(
        _CLASSIFIER_STD**2 * np.eye(len(CLASSIFIER_SIGNALS)), *[view_covariance] * view_count
    )
    precision = np.linalg.inv(covariance[np.ix_(is_usable, is_usable)])
    # A classifier that was trained with class weights favors rare classes too much.
    is_non_negative = np.arange(len(precision)) != CLASSIFIER_SIGNALS.index("rarity")
    fitted, loss = fit_conditional_logit(
        design, np.zeros(row_count, np.intp), precision, is_non_negative, log_counts
    )
    baseline_loss = -log_softmax(design[:, :, 0] + log_counts)[:, 0].sum()
    shrinkage = compute_shrinkage(baseline_loss - loss, MIN_NULL_GAIN)
    fitted = shrinkage * fitted + (1 - shrinkage) * np.eye(len(fitted))[0]
    weights = np.zeros(signal_count)
    weights[is_usable] = _fit_score_scale(design @ fitted, log_counts) * fitted / scales[is_usable]
    return weights


def _fit_score_scale(scores: Float64Array, log_counts: Float64Array) -> float:
    """Return a factor on all weights, which is 1 unless their prior left them underconfident."""
    precision = np.full((1, 1), _SCORE_SCALE_STD**-2)
    (scale,), loss = fit_conditional_logit(
        scores[:, :, None], np.zeros(len(scores), np.intp), precision, np.ones(1, bool), log_counts
    )
    gain = -log_softmax(scores + log_counts)[:, 0].sum() - loss
    return 1 + float(scale - 1) * compute_shrinkage(gain, _SCORE_SCALE_NULL_GAIN)
