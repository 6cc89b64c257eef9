"""The steps of ``fit`` that the detector and the calibrator share."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from rashomon_rep._classifier import (
    CalibrationSet,
    ClassifierReader,
    TemperatureLoss,
    drop_raw_input,
    find_anchor,
)
from rashomon_rep._evidence.evidence import EvidenceBlock, PoolEvidence, Signals
from rashomon_rep._evidence.fusion import SignalFusion
from rashomon_rep._evidence.held_out import check_same_models, has_label_conflicts
from rashomon_rep._evidence.pool_classes import PoolClasses
from rashomon_rep._utils import ArrayInput, BoolArray, Device, IndexArray
from rashomon_rep.neighbors import Backend
from rashomon_rep.views import Views, ViewsLike, as_views, check_widths, get_embedding_widths


class HeldOutSet(NamedTuple):
    """Distinct calibration rows outside the pool, before smoothing, and their neighbors by view."""

    calibration: CalibrationSet
    neighbor_ids: Views
    has_zeros: bool
    # Whether a sample that matches a pool row has that row's label.
    trusts_pool_labels: bool

    def take(self, rows: IndexArray | BoolArray) -> HeldOutSet:
        if rows.dtype == bool and rows.all():
            return self
        return self._replace(
            calibration=self.calibration.take(rows), neighbor_ids=self.neighbor_ids[rows]
        )


class EvidenceEstimator(ClassifierReader):
    """Base class of the estimators that weigh a pool's evidence against a classifier's output."""

    reference: ViewsLike
    reference_labels: ArrayInput | None
    anchor: str | int | None
    backend: str | Backend
    device: Device
    # Whether to warn if a batch seems to be embedded by other models than the pool.
    _checks_view_models: ClassVar[bool] = True

    def _index_pool(self, X: ViewsLike, y: ArrayInput) -> HeldOutSet:
        """Check the arguments of ``fit``, and set ``anchor_``, ``classes_`` and ``evidence_``."""
        X = as_views(X)
        reference = self._check_reference()
        anchor = find_anchor(self.anchor, self.estimator, X, reference)
        embeddings = drop_raw_input(reference, anchor)
        check_widths(X, get_embedding_widths(embeddings))
        self.anchor_ = anchor or reference.embedding_names[0]
        calibration, has_zeros = self._read_calibration_set(X, y, None)
        self.evidence_ = PoolEvidence(backend=self.backend, device=self.device)
        self.evidence_.build_pool(embeddings, anchor)
        held_out, neighbor_ids, matches = self.evidence_.select_held_out_rows(calibration)
        trusts_pool_labels = self.reference_labels is not None
        if trusts_pool_labels and (is_match := matches >= 0).any():
            pool_targets = self._read_pool_targets(reference)[matches[is_match]]
            trusts_pool_labels = not has_label_conflicts(
                calibration.targets[is_match], pool_targets
            )
        return HeldOutSet(held_out, neighbor_ids, has_zeros, trusts_pool_labels)

    def _fit_evidence(self, held_out: HeldOutSet) -> tuple[CalibrationSet, EvidenceBlock]:
        """Fit ``smoothing_`` and ``evidence_``. Return the rows that are nonzero in every view.

        The signals of the returned block have leave-one-out corrections.
        """
        fit_set = self._fit_smoothing(held_out.calibration, held_out.has_zeros)
        temperature = self._fit_temperature(fit_set)
        evidence = self.evidence_.set_params(temperature=temperature)
        evidence.fit(self._read_pool_classes(temperature), len(self.classes_))
        X, logits, predicted, _, _ = fit_set
        blocks = evidence.iterate_blocks(
            X, lambda rows: (logits[rows], predicted[rows]), held_out.neighbor_ids
        )
        signals = Signals.concatenate(block.signals for _, block in blocks)
        # An all-zero row has no evidence in that view, so it must not set the view's weights.
        is_usable = np.isfinite(signals.distances).all(axis=1)
        if not is_usable.any():
            raise ValueError(
                "Every calibration row is all zeros in at least one of the views "
                f"{list(evidence.view_names_)}. Embed the samples again, or drop that view."
            )
        if not is_usable.all():
            fit_set, signals = fit_set.take(is_usable), signals.take(is_usable)
        evidence.fit_max_distances(signals)
        uncorrected = SignalFusion().fit(signals, fit_set.targets).predict_candidate_proba(signals)
        evidence.fit_corrections(fit_set.X, signals, uncorrected, fit_set.targets)
        X = evidence.pool.align_columns(fit_set.X)
        queries = {name: evidence.pool.normalize_queries(X, name) for name in evidence.view_names_}
        return fit_set, EvidenceBlock(signals, queries, fit_set.logits)

    def _iterate_blocks(
        self, X: Views, neighbor_ids: Views | None = None
    ) -> Iterator[tuple[slice, EvidenceBlock]]:
        evidence = self.evidence_
        yield from evidence.iterate_blocks(X, partial(self._read_predictions, X), neighbor_ids)
        if neighbor_ids is None and self._checks_view_models:
            check_same_models(evidence.pool, X, is_fitting=False)

    def _check_reference(self) -> Views:
        if self.reference is None:
            raise ValueError("reference must be the pool's Views, got None.")
        reference = as_views(self.reference)
        if len(reference) < 2 or not reference.embedding_names:
            raise ValueError(
                "reference needs an embedding, and at least n=2 rows for k=1 neighbor, got "
                f"{reference}. 'logits', 'proba' and 1-D entries are not embeddings."
            )
        return reference

    def _fit_temperature(self, fit_set: CalibrationSet) -> float:
        """Return the plain temperature, which puts any classifier's logits on one scale."""
        loss = TemperatureLoss(fit_set.logits, fit_set.targets, fit_set.weights)
        # Errors that are all ties, or on masked classes, do not depend on the temperature.
        return loss.fit_plain().plain_temperature if loss.error_weight else 1.0

    def _read_pool_classes(self, temperature: float) -> PoolClasses:
        reference = as_views(self.reference)
        if self.reference_labels is None:
            return PoolClasses.from_logits(self._read_pool_logits(reference), temperature)
        return PoolClasses.from_labels(self._read_pool_targets(reference))

    def _read_pool_targets(self, reference: Views) -> IndexArray:
        assert self.reference_labels is not None
        return self._read_labels(reference, self.reference_labels, name="reference_labels")[0]
