"""Runs the encoders and the estimator on raw inputs, and returns the detector's ``Views``."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from rashomon_rep._classifier import LabelArray, check_classes
from rashomon_rep._utils import ArrayInput, Device, FilePath, to_numpy
from rashomon_rep.detection.selective_detector import ESTIMATOR_COLUMN_ENTRY
from rashomon_rep.encoders import MultiViewEncoder, UnreadableInputError
from rashomon_rep.encoders.base import SingleEncoder
from rashomon_rep.encoders.types import Column
from rashomon_rep.selective import estimators
from rashomon_rep.selective.features import FeatureProjection
from rashomon_rep.selective.function import FunctionJob
from rashomon_rep.selective.inputs import RawInputs, is_table, to_input_list
from rashomon_rep.selective.outputs import EstimatorOutput, find_columns, make_one_hot
from rashomon_rep.views import Views

ESTIMATOR_VIEW = "estimator"
_INDEX_ENTRY = "pandas_index"
RESERVED_NAMES = frozenset({ESTIMATOR_VIEW, ESTIMATOR_COLUMN_ENTRY, _INDEX_ENTRY})


class Job(NamedTuple):
    """What one method call of a ``SelectiveClassifier`` takes from its parameters."""

    estimator: BaseEstimator
    column: Column
    cache_dir: FilePath | None
    device: Device
    function_job: FunctionJob | None = None

    @property
    def is_sklearn(self) -> bool:
        return hasattr(self.estimator, "classes_")


class OutputFormat(NamedTuple):
    """What a function must return. A field is None until ``fit`` has determined it."""

    kind: str | None
    classes: LabelArray | None


class ModelResults(NamedTuple):
    # Each encoder's view, and for a pandas input a Series with its index.
    entries: dict[str, ArrayInput]
    # The input of a scikit-learn classifier, or a function's table.
    features: ArrayInput | None
    output: EstimatorOutput | None


class Encoded(NamedTuple):
    views: Views
    # The labels as the estimator returned them, if it did. They may be outside the classes.
    raw_labels: NDArray[np.object_] | None


@dataclass(eq=False, repr=False)
class InputReader(BaseEstimator):
    """The fitted state of the conversion from raw inputs.

    ``encoders`` has each view's model. A torch estimator is the first, as ``ESTIMATOR_VIEW``.
    """

    encoders: dict[str, SingleEncoder]

    @property
    def anchor(self) -> str | None:
        """The view that the estimator was trained to separate. A table's features are not one."""
        return ESTIMATOR_VIEW if self.has_estimator_view_ and self.projection_ is None else None

    @property
    def _output_format(self) -> OutputFormat:
        return OutputFormat(self.output_kind_, self.classes_)

    def fit_output(
        self, job: Job, X: RawInputs, classes: ArrayInput | None, known_labels: list[object]
    ) -> ModelResults:
        """Run the models on the calibration rows, and set ``output_kind_`` and ``classes_``."""
        classes = estimators.resolve_classes(job.estimator, classes, known_labels)
        self.projection_: FeatureProjection | None = None
        self.has_estimator_view_ = False
        results = self._run_models(job, X, "X", OutputFormat(None, classes))
        assert results.output is not None
        self.output_kind_, scores, labels = results.output
        if scores is not None:
            self.classes_ = check_classes(classes, max(2, scores[0].size))
        elif job.is_sklearn:
            self.classes_ = check_classes(classes, len(job.estimator.classes_))
        else:
            assert labels is not None
            self.classes_ = _resolve_label_classes(labels, classes, known_labels)
        return results

    def fit_pool(self, job: Job, reference: RawInputs, has_labels: bool) -> Views:
        """Decide whether the estimator provides a view, and return the pool."""
        is_only_model = not self.encoders.keys() - {ESTIMATOR_VIEW}
        # Rows with equal texts may differ in other columns, which only the features describe.
        has_other_columns = (
            job.is_sklearn and is_table(reference) and not estimators.has_text_input(job.estimator)
        )
        is_torch = ESTIMATOR_VIEW in self.encoders
        has_pool_features = is_torch and not has_labels
        self.has_estimator_view_ = is_only_model or has_other_columns or has_pool_features
        results = self._run_models(
            job, reference, "reference", None if has_labels else self._output_format
        )
        if self.has_estimator_view_ and not is_torch:
            try:
                self.projection_ = FeatureProjection().fit(results.features)
            except (TypeError, ValueError) as error:
                if is_only_model:
                    raise ValueError(
                        "encoders must name at least one model, such as ['minilm'], because the "
                        "estimator has no numeric features to search."
                    ) from error
                self.has_estimator_view_ = False
        return self.to_views(job, results).views

    def read_inputs(self, job: Job, X: RawInputs, needs_output: bool) -> Encoded:
        output_format = self._output_format if needs_output else None
        return self.to_views(job, self._run_models(job, X, "X", output_format))

    def _run_models(
        self, job: Job, X: RawInputs, name: str, output_format: OutputFormat | None
    ) -> ModelResults:
        """Run the models. The estimator classifies X only if ``output_format`` is set.

        The encoders run first, so that they validate the inputs before a hosted model is called.
        """
        needs_output = output_format is not None
        needs_estimator = needs_output or self.has_estimator_view_
        encoders = dict(self.encoders)
        if not needs_estimator:
            encoders.pop(ESTIMATOR_VIEW, None)
        entries = {}
        if encoders:
            encoder = MultiViewEncoder(
                encoders, column=job.column, cache_dir=job.cache_dir, device=str(job.device)
            )
            try:
                entries = dict(encoder.transform(X).items())
            except UnreadableInputError as error:
                error.add_note(f"That row is in {name}.")
                raise
        logits = entries.pop("logits", None)
        if hasattr(X, "iloc"):
            entries[_INDEX_ENTRY] = X.index.to_series().notna()
        features = output = None
        if job.function_job is not None:
            features = X
            if output_format is not None:
                output = job.function_job.compute_output(to_input_list(X), name, *output_format)
        elif job.is_sklearn and needs_estimator:
            features = estimators.compute_features(job.estimator, X, job.column)
            if needs_output:
                output = estimators.classify_features(job.estimator, features)
        elif needs_output:
            output = EstimatorOutput("logits", logits)
        return ModelResults(entries, features, output)

    def to_views(self, job: Job, results: ModelResults) -> Encoded:
        entries = dict(results.entries)
        if self.projection_ is not None:
            entries = {ESTIMATOR_VIEW: self.projection_.transform(results.features)} | entries
        elif not self.has_estimator_view_:
            entries.pop(ESTIMATOR_VIEW, None)
        if results.output is None:
            return Encoded(Views(entries), None)
        kind, scores, labels = results.output
        if scores is not None:
            entries[kind] = scores
        if labels is not None:
            estimator_classes = (
                to_numpy(job.estimator.classes_) if job.is_sklearn else self.classes_
            )
            entries[ESTIMATOR_COLUMN_ENTRY] = columns = find_columns(labels, estimator_classes)
            if scores is None:
                entries["proba"] = make_one_hot(columns, len(self.classes_))
        return Encoded(Views(entries), labels)


def _resolve_label_classes(
    labels: NDArray[np.object_], classes: LabelArray | None, known_labels: list[object]
) -> LabelArray:
    """Return the classes of a function that returned ``labels``, most of which must be in them."""
    if classes is None:
        # This raises for a mix of text and numbers, which cannot be sorted.
        classes = np.array(sorted(check_classes(np.array(known_labels, object), len(known_labels))))
    classes = check_classes(classes, len(classes))
    is_unknown = find_columns(labels, classes) < 0
    if is_unknown.mean() > 0.5:
        raise ValueError(
            f"estimator must return labels among the classes {classes[:10].tolist()}, but "
            f"{is_unknown.sum()} of {len(labels)} are not, such as {labels[is_unknown][0]!r} in "
            f"row {is_unknown.argmax()} of X. Convert its output to the labels that y has."
        )
    return classes
