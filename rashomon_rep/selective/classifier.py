"""The scikit-learn classifier over the encoders, the estimator and the detector."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._classifier import LabelArray, Weights, check_aligned, check_weights, read_labels
from rashomon_rep._utils import (
    ArrayInput,
    Device,
    FilePath,
    Float64Array,
    RandomSeed,
    check_integer,
    limit_blas_threads,
    reset_after_fork,
)
from rashomon_rep.detection import PerformanceEstimate
from rashomon_rep.detection.feedback_inputs import read_reviewed_labels
from rashomon_rep.detection.ood_labels import OodLabel
from rashomon_rep.detection.selective_detector import ESTIMATOR_COLUMN_ENTRY, SelectiveDetector
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder
from rashomon_rep.encoders.base import SingleEncoder
from rashomon_rep.encoders.multi_view import Member
from rashomon_rep.encoders.types import Column
from rashomon_rep.selective import estimators
from rashomon_rep.selective.function import EstimatorFunction, FunctionJob, RetainedOutputs
from rashomon_rep.selective.inputs import (
    RawInputs,
    StoredInputs,
    check_inputs,
    count_rows,
    read_strings,
)
from rashomon_rep.selective.outputs import find_columns
from rashomon_rep.selective.reader import ESTIMATOR_VIEW, RESERVED_NAMES, Encoded, InputReader, Job

# A transformers pipeline is a function, and a TorchEncoder is a BaseEstimator.
type Estimator = BaseEstimator | EstimatorFunction

# Concurrent additions would each extend the same old pool, and all but one would be lost.
_update_lock = reset_after_fork(threading.Lock())


@dataclass(eq=False, repr=False)
class SelectiveClassifier(ClassifierMixin, BaseEstimator):
    """Correct a trained classifier's labels, flag unreliable ones, and monitor its accuracy.

    Every X holds raw inputs: texts, images or their paths, or a table. Every score, flag, accuracy
    and ``max_risk`` describes the label that ``predict`` returns.

    Parameters
    ----------
    estimator : fitted classifier, TorchEncoder, transformers pipeline or callable
        It is never trained. A callable maps a list of inputs to logits, probabilities or labels,
        and receives a table's rows as dicts. A label outside ``classes`` flags its row.
    encoders : list or dict
        What :class:`~rashomon_rep.encoders.MultiViewEncoder` takes. If it is empty, the
        estimator's own features are the only view.
    reference : sequence or table of n_pool raw inputs
        The pool, usually the estimator's training rows.
    reference_labels : array-like of shape (n_pool,), optional
        The pool's true labels. With them, the estimator does not classify the pool.
    classes : array-like of shape (n_classes,), optional
        The label of each of the estimator's columns. By default its own classes, else 0, 1, 2 and
        so on. For a callable that returns labels, by default those of y and ``reference_labels``.
    refine_predictions : bool, default=True
        Whether ``predict`` returns the argmax of ``predict_proba``, or the estimator's label.
    max_risk, rejection_rate, ood_prior, ood_label, random_state
        As in :class:`FailureDetector`.
    store_inputs : bool, default=False
        Whether to keep the pool's texts or paths, also in a saved file, for ``neighbor_input``.
    column, cache_dir, device
        As in :class:`~rashomon_rep.encoders.MultiViewEncoder`. The search uses ``device`` too.
    batch_size : int, default=32
        The maximum number of inputs in one call of a callable ``estimator``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels of the columns of ``predict_proba``, sorted.
    threshold_ : float
        Scores below this are flagged.
    """

    estimator: Estimator
    encoders: Mapping[str, Member] | Sequence[str]
    _: KW_ONLY
    reference: RawInputs
    reference_labels: ArrayInput | None = None
    classes: ArrayInput | None = None
    refine_predictions: bool = True
    max_risk: float | None = None
    rejection_rate: float | None = None
    ood_prior: float = 0.01
    ood_label: OodLabel = None
    store_inputs: bool = False
    column: Column = None
    batch_size: int = 32
    cache_dir: FilePath | None = None
    device: Device = "auto"
    random_state: RandomSeed = None

    @property
    def classes_(self) -> LabelArray:
        return self.detector_.classes_

    @property
    def threshold_(self) -> float:
        return self.detector_.threshold_

    def fit(self, X: RawInputs, y: ArrayInput) -> Self:
        """Embed the pool, and fit on labeled inputs that the estimator was not trained on.

        Parameters
        ----------
        X : sequence or table of n_samples raw inputs
        y : array-like of shape (n_samples,)

        Raises
        ------
        EstimatorCallError
            If a callable ``estimator`` fails. The next call reuses its finished outputs.
        """
        estimators.check_estimator(self.estimator)
        detector = SelectiveDetector(
            None,
            reference_labels=self.reference_labels,
            refine_predictions=self.refine_predictions,
            max_risk=self.max_risk,
            rejection_rate=self.rejection_rate,
            ood_prior=self.ood_prior,
            ood_label=self.ood_label,
            device=self.device,
            random_state=self.random_state,
        )
        detector._check_parameters()
        X = check_inputs(X, "X")
        if self.reference is None:
            raise ValueError(
                "reference must be a sequence of raw inputs, got None. A saved file omits them: "
                "after load, call set_params(reference=...) before fit."
            )
        reference = check_inputs(self.reference, "reference")
        labels = _read_aligned_labels(y, "y", X, "X")
        if (pool_labels := self.reference_labels) is not None:
            labels += _read_aligned_labels(pool_labels, "reference_labels", reference, "reference")
        known_labels = [label for label in dict.fromkeys(labels) if label != self.ood_label]
        pool_inputs = None
        if self.store_inputs:
            pool_inputs = StoredInputs().fit(read_strings(reference, self.column, "reference"))
        reader = InputReader(self._resolve_encoders())
        with self._open_job() as job:
            results = reader.fit_output(job, X, self.classes, known_labels)
            pool = reader.fit_pool(job, reference, has_labels=pool_labels is not None)
            detector.set_params(reference=pool, anchor=reader.anchor, classes=reader.classes_)
            detector.fit(reader.to_views(job, results).views, y)
        # The detector has indexed its own copy of the pool.
        detector.set_params(reference=None)
        self.__dict__.update(reader_=reader, detector_=detector, pool_inputs_=pool_inputs)
        return self

    def predict(self, X: RawInputs) -> LabelArray:
        """Return a label for every input, flagged or not, of shape (n_samples,)."""
        with self._read_inputs(X) as (model, encoded):
            if model.detector_.is_refined_:
                return model.detector_.predict_class(encoded.views)
            return model._read_estimator_labels(encoded)

    def predict_proba(self, X: RawInputs) -> Float64Array:
        """Return the calibrated probabilities, of shape (n_samples, n_classes)."""
        with self._read_inputs(X) as (model, encoded):
            return model.detector_.predict_proba(encoded.views)

    def predict_log_proba(self, X: RawInputs) -> Float64Array:
        """Return the log of ``predict_proba``."""
        with self._read_inputs(X) as (model, encoded):
            return model.detector_.predict_log_proba(encoded.views)

    def score_samples(self, X: RawInputs) -> Float64Array:
        """Return the probability that ``predict`` is correct, of shape (n_samples,)."""
        with self._read_inputs(X) as (model, encoded):
            return model.detector_.score_samples(encoded.views)

    def score(self, X: RawInputs, y: ArrayInput, sample_weight: Weights = None) -> float:
        """Return the accuracy of ``predict``. A row whose label is no class is an error."""
        X = check_inputs(X, "X")
        labels = _read_aligned_labels(y, "y", X, "X")
        check_aligned(X=X, sample_weight=sample_weight)
        weights = check_weights(sample_weight, len(labels))
        predicted = self.predict(X).astype(object)
        columns = find_columns(predicted, self.classes_)
        targets, _ = read_reviewed_labels(labels, self.classes_, len(labels), self.ood_label)
        return float(np.average((columns == targets) & (targets >= 0), weights=weights))

    def diagnose_predictions(self, X: RawInputs) -> dict[str, np.ndarray]:
        """Return the table of :meth:`FailureDetector.diagnose_predictions`.

        It also has ``estimator_label``, and with ``store_inputs=True`` ``neighbor_input``: the
        text or path of the pool row ``neighbor_id``.
        """
        with self._read_inputs(X) as (model, encoded):
            table = model.detector_.diagnose_predictions(encoded.views)
        table["estimator_label"] = model._read_estimator_labels(encoded)
        if not model.detector_.is_refined_:
            table["predicted_label"] = table["estimator_label"].copy()
        neighbor_indices = table.pop("neighbor_index")
        if model.pool_inputs_ is not None:
            table["neighbor_input"] = model.pool_inputs_.take(neighbor_indices)
        return table

    def estimate_performance(
        self,
        X: RawInputs,
        *,
        labeled_indices: ArrayInput | None = None,
        labels: ArrayInput | None = None,
        confidence_level: float = 0.9,
    ) -> PerformanceEstimate:
        """Estimate the accuracy on a batch: see :meth:`FailureDetector.estimate_performance`."""
        with self._read_inputs(X) as (model, encoded):
            return model.detector_.estimate_performance(
                encoded.views,
                labeled_indices=labeled_indices,
                labels=labels,
                confidence_level=confidence_level,
            )

    def add_reference(self, X: RawInputs, labels: ArrayInput | None = None) -> Self:
        """Add inputs to the pool: see :meth:`FailureDetector.add_reference`.

        With ``labels``, the estimator does not classify them. A failure changes nothing.
        """
        check_is_fitted(self)
        X = check_inputs(X, "X", allow_empty=True)
        if labels is not None:
            _read_aligned_labels(labels, "labels", X, "X")
        if not count_rows(X):
            return self
        strings = None if self.pool_inputs_ is None else read_strings(X, self.column, "X")
        with self._read_inputs(X, needs_output=labels is None) as (_, encoded), _update_lock:
            self.__dict__.update(
                detector_=copy.copy(self.detector_).add_reference(encoded.views, labels),
                pool_inputs_=strings and self.pool_inputs_.concatenate(strings),
            )
        return self

    def set_params(self, **params: object) -> Self:
        """Set parameters, as in scikit-learn. A nested one applies to a copy of ``estimator``."""
        # Clones share the user's trained model. A TorchEncoder's clone shares only its weights.
        if any(key.startswith("estimator__") for key in params):
            estimator = params.get("estimator", self.estimator)
            copy_estimator = clone if isinstance(estimator, TorchEncoder) else copy.deepcopy
            params["estimator"] = copy_estimator(estimator)
        return super().set_params(**params)

    def _read_estimator_labels(self, encoded: Encoded) -> LabelArray:
        """Return the estimator's labels, with those outside the classes as it returned them."""
        labels = self.detector_._predict_labels(encoded.views)
        if encoded.raw_labels is None:
            return labels
        is_unknown = encoded.views[ESTIMATOR_COLUMN_ENTRY] < 0
        return np.where(is_unknown, encoded.raw_labels, labels) if is_unknown.any() else labels

    def _resolve_encoders(self) -> dict[str, SingleEncoder]:
        is_empty = isinstance(self.encoders, list | tuple | Mapping) and not self.encoders
        encoders = {} if is_empty else MultiViewEncoder(self.encoders)._resolve_members()
        if reserved := sorted(encoders.keys() & RESERVED_NAMES):
            raise ValueError(f"encoders must not use the reserved view name {reserved[0]!r}.")
        if estimators.is_torch_estimator(self.estimator):
            return {ESTIMATOR_VIEW: estimators.to_torch_encoder(self.estimator)} | encoders
        return encoders

    @contextmanager
    def _read_inputs(
        self, X: RawInputs, *, needs_output: bool = True
    ) -> Iterator[tuple[Self, Encoded]]:
        """Yield a snapshot, which a concurrent ``add_reference`` does not change, and X's views."""
        check_is_fitted(self)
        model = copy.copy(self)
        with self._open_job() as job:
            encoded = model.reader_.read_inputs(job, check_inputs(X, "X"), needs_output)
            # Idle BLAS threads spin after a product, which would slow the next call's encoder.
            with limit_blas_threads():
                yield model, encoded

    @contextmanager
    def _open_job(self) -> Iterator[Job]:
        job = Job(self.estimator, self.column, self.cache_dir, self.device)
        if not estimators.is_function(self.estimator):
            yield job
            return
        retained = vars(self).get("_retained_outputs")
        if retained is None or retained.function != self.estimator:
            retained = self._retained_outputs = RetainedOutputs(self.estimator)
        function_job = FunctionJob(retained, check_integer("batch_size", self.batch_size))
        with function_job.retain_outputs():
            yield job._replace(function_job=function_job)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "detector_")

    def __sklearn_clone__(self) -> Self:
        # No method modifies the models or the pool, and a deep copy is large or impossible.
        return type(self)(**self.get_params(deep=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        return tags


def _read_aligned_labels(y: ArrayInput, name: str, X: RawInputs, inputs_name: str) -> list[object]:
    check_aligned(**{inputs_name: X, name: y})
    # NumPy would convert numbers to strings in a list that has both, as with ood_label="other".
    values = np.array(y, object) if isinstance(y, list | tuple) else y
    return read_labels(values, name, count_rows(X)).tolist()
