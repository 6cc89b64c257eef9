"""The classifier's logits and classes, as the scaler and the detector read them."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._classifier.columns import LabelArray, Weights, check_aligned, check_weights
from rashomon_rep._classifier.labels import check_class_order, check_classes, encode_labels
from rashomon_rep._classifier.logits import (
    Logits,
    compute_top_probability,
    make_cache_blocks,
    map_rows,
    smooth_logits,
)
from rashomon_rep._classifier.output_sources import has_output, predict_columns, read_output
from rashomon_rep._classifier.temperature import fit_smoothing
from rashomon_rep._utils import (
    ArrayInput,
    BoolArray,
    Float64Array,
    IndexArray,
    get_working_bytes,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.views import CLASSIFIER_OUTPUTS, Views, ViewsLike, as_views, get_source

# Enough rows to distinguish probabilities from logits.
_MIN_BLOCK_ROWS = 256


class CalibrationSet(NamedTuple):
    """Labeled rows of positive weight. ``predicted`` and ``targets`` are columns of ``logits``."""

    X: Views
    logits: Logits
    predicted: IndexArray
    targets: IndexArray
    weights: Float64Array

    @property
    def correct(self) -> BoolArray:
        return self.predicted == self.targets

    @property
    def error_count(self) -> int:
        return int(np.count_nonzero(~self.correct))

    @property
    def confidence(self) -> Float64Array:
        return map_rows(compute_top_probability, self.logits)

    def take(self, rows: np.ndarray) -> CalibrationSet:
        return CalibrationSet(*(field[rows] for field in self))


class ClassifierReader(BaseEstimator):
    """Base class of the estimators that evaluate another classifier's output.

    Logits keep the classifier's column order, so that argmax breaks ties as the classifier does.
    """

    estimator: BaseEstimator | None
    classes: ArrayInput | None
    anchor_: str | None
    smoothing_: float
    calls_predict_: bool
    # The attribute that ``fit`` sets last, which marks the estimator as fitted.
    _fitted_attribute: ClassVar[str]

    def _read_calibration_set(
        self, X: Views, y: ArrayInput, sample_weight: Weights
    ) -> tuple[CalibrationSet, bool]:
        """Check the arguments of ``fit``, and set ``classes_``. ``anchor_`` must be set.

        Return the rows before smoothing, and whether they need it: see ``_fit_smoothing``.
        """
        if not len(X):
            raise ValueError("The calibration set is empty: it needs at least one sample.")
        estimator = self.estimator
        logits, has_zeros = read_output(X, estimator, self.anchor_, self.classes, is_fitting=True)
        self.column_classes_ = _resolve_classes(self.classes, estimator, logits.shape[1])
        self.classes_ = np.sort(self.column_classes_)
        self.output_columns_ = _get_output_columns(X)
        self._check_columns(X, logits)
        targets, weights = self._read_labels(X, y, sample_weight)
        if self.classes is None and self.estimator is None:
            _check_unnamed_columns(self.output_columns_, targets)
        blocks = run_in_threads(lambda rows: logits[rows].argmax(axis=1), make_cache_blocks(logits))
        predicted = argmax = np.concatenate(blocks)
        self.calls_predict_ = False
        if estimator is not None and hasattr(estimator, "predict"):
            predicted = predict_columns(X, estimator, self.anchor_)
            # A binary classifier can have a decision threshold that no calibration row reveals.
            self.calls_predict_ = bool(logits.shape[1] == 2 or any(predicted != argmax))
        calibration = CalibrationSet(X, logits, predicted, targets, weights)
        if not weights.all():
            calibration = calibration.take(weights > 0)
        # The detector marks out-of-distribution rows with the target -1.
        has_class = (weights > 0) & (targets >= 0)
        check_class_order(argmax[has_class], targets[has_class], self.column_classes_)
        return calibration, has_zeros

    def _fit_smoothing(self, rows: CalibrationSet, has_zeros: bool) -> CalibrationSet:
        """Set ``smoothing_``, and return the rows with smoothed logits.

        Without it, one zero on a true class dominates the log-loss, and so sets the temperature.
        """
        _, logits, _, targets, weights = rows
        self.smoothing_ = fit_smoothing(logits, targets, weights) if has_zeros else 0.0
        return rows._replace(logits=smooth_logits(logits, self.smoothing_))

    def _check_input(self, X: ViewsLike) -> Views:
        """Check the argument of a prediction method."""
        check_is_fitted(self, self._fitted_attribute)
        return as_views(X)

    def _read_labels(
        self, X: Views, y: ArrayInput, sample_weight: Weights = None, name: str = "y"
    ) -> tuple[IndexArray, Float64Array]:
        """Return each label's column and weight. Raise if their pandas indexes differ from X's."""
        targets = encode_labels(y, self.column_classes_, len(X), name)
        weights = check_weights(sample_weight, len(X))
        self._check_label_alignment(X, y, sample_weight, name)
        return targets, weights

    def _check_label_alignment(
        self, X: Views, y: ArrayInput, sample_weight: Weights, name: str = "y"
    ) -> None:
        if hasattr(y, "iloc") or hasattr(sample_weight, "iloc"):
            tables = [entry for entry in X.names if hasattr(get_source(X, entry)[0], "iloc")]
            first_table = {f"X[{entry}]": X[entry] for entry in tables[:1]}
            check_aligned(**first_table, **{name: y}, sample_weight=sample_weight)

    def _read_logits(self, X: Views, rows: slice, *, is_pool: bool = False) -> Logits:
        name = "reference" if is_pool else "X"
        # Use the pool's stored output, if any, to avoid running the estimator on the pool.
        estimator = None if is_pool and has_output(X) else self.estimator
        logits, _ = read_output(
            X[rows], estimator, self.anchor_, self.classes, name, rows.start, is_fitting=is_pool
        )
        self._check_columns(X, logits, name)
        return smooth_logits(logits, self.smoothing_)

    def _read_pool_logits(self, reference: Views) -> Iterator[Logits]:
        if not has_output(reference) and self.estimator is None:
            raise ValueError(
                "The classes of the pool's rows are required. Pass reference_labels, add the "
                "classifier's output with reference.assign(logits=...), or pass estimator."
            )
        for rows in self._make_blocks(reference):
            yield self._read_logits(reference, rows, is_pool=True)

    def _read_predictions(self, X: Views, rows: slice) -> tuple[Logits, IndexArray]:
        """Return the logits of these rows, and the column of each predicted label."""
        logits = self._read_logits(X, rows)
        if self.calls_predict_ and self.estimator is not None and len(logits):
            return logits, predict_columns(X[rows], self.estimator, self.anchor_)
        return logits, logits.argmax(axis=1)

    def _make_blocks(self, X: Views) -> list[slice]:
        """Return row slices whose logits and estimator input fit in the working memory."""
        width = len(self.classes_)
        if self.estimator is not None and self.anchor_ in X.embedding_names:
            width += X.shape_of(self.anchor_)[1]
        block_rows = max(_MIN_BLOCK_ROWS, get_working_bytes() // (64 * width))
        return make_row_slices(len(X), block_rows) or [slice(0, 0)]

    def _predict_columns(self, X: Views) -> IndexArray:
        return np.concatenate([self._read_predictions(X, rows)[1] for rows in self._make_blocks(X)])

    def _predict_labels(self, X: ViewsLike) -> LabelArray:
        columns = self._predict_columns(self._check_input(X))
        return self.column_classes_[columns]

    def _check_columns(self, X: Views, logits: Logits, name: str = "X") -> None:
        if logits.shape[1] != len(self.classes_):
            raise ValueError(
                f"The classifier's output on {name} has {logits.shape[1]} classes, but it had "
                f"{len(self.classes_)} on the calibration set. Use the same classifier for both."
            )
        if not (actual := _get_output_columns(X)):
            return
        for expected in (self.output_columns_, [str(label) for label in self.column_classes_]):
            if actual != expected and sorted(actual) == sorted(expected):
                raise ValueError(
                    f"The columns of the classifier's output are named {actual}, but {expected} "
                    "was expected. Put them in that order, and pass the same order as classes."
                )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._fitted_attribute)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array = False
        tags.input_tags.dict = True
        return tags


def _get_output_columns(X: Views) -> list[str]:
    """Return the column names of the logits or probabilities, if they are a table."""
    for name in CLASSIFIER_OUTPUTS:
        if name in X:
            columns = getattr(get_source(X, name)[0], "columns", ())
            # pandas's default names, a RangeIndex, do not identify classes.
            return [] if hasattr(columns, "step") else list(map(str, columns))
    return []


def _check_unnamed_columns(columns: list[str], targets: IndexArray) -> None:
    """Raise if labels that were read as column numbers could be column names as well."""
    labels = [str(target) for target in np.unique(targets)] if columns else []
    if set(labels) <= set(columns) and any(columns[int(label)] != label for label in labels):
        raise ValueError(
            f"The columns of the classifier's output are named {columns}, so y could contain their "
            "names or their positions. Pass classes=[...], with a label for each column."
        )


def _resolve_classes(
    classes: ArrayInput | None, estimator: BaseEstimator | None, column_count: int
) -> LabelArray:
    fitted = None if estimator is None else check_classes(estimator.classes_, column_count)
    names = check_classes(fitted if classes is None else classes, column_count)
    if fitted is not None and names.tolist() != fitted.tolist() and set(names) == set(fitted):
        raise ValueError(
            f"classes={names.tolist()} reorders the estimator's columns, "
            f"{fitted.tolist()}. Omit classes."
        )
    return names
