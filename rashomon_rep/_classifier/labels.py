"""Class labels, and their indices among a classifier's columns."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.special import bdtr

from rashomon_rep._classifier.columns import LabelArray, as_array, as_column
from rashomon_rep._utils import ArrayInput, Float32Array, IndexArray, to_numpy, warn_caller

_PERMUTATION_P_VALUE = 1e-3
_MIN_ROWS_FOR_CHANCE = 100
# On imbalanced labels, a useful classifier's accuracy can be close to chance, but it is high.
_MAX_CHANCE_ACCURACY = 0.6


def check_classes(classes: ArrayInput | None, column_count: int) -> LabelArray:
    """Return the label of each column: ``classes``, or 0, 1, 2 and so on."""
    if classes is None:
        return np.arange(column_count)
    names = read_labels(classes, "classes").copy()
    if names.dtype == object and len({isinstance(name, str) for name in names}) > 1:
        raise ValueError(f"classes must be all text or all numbers, got {_format_labels(names)}.")
    if repeated := [name for name, count in Counter(names.tolist()).items() if count > 1]:
        raise ValueError(f"classes must name each column once, but repeats {repeated}.")
    if len(names) != column_count:
        remedy = "Name every column, in order, including those absent from y."
        if column_count == len(names) * (len(names) - 1) // 2:
            remedy = "These look like one-vs-one margins: use decision_function_shape='ovr'."
        raise ValueError(
            f"There are {len(names)} classes, but the classifier's output has {column_count} "
            f"columns. {remedy}"
        )
    return names


def read_labels(y: ArrayInput | None, name: str, row_count: int | None = None) -> LabelArray:
    """Return one label per sample, none of them missing."""
    if y is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    labels = as_column(y, name, row_count)
    is_missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), bool)
    if labels.dtype == object and set(map(type, labels)) - {str, int, bool}:
        is_missing = np.array([not _is_label(label) for label in labels.tolist()])
    if is_missing.any():
        row = is_missing.argmax()
        raise ValueError(
            f"Row {row} of {name} has no label (NaN, infinity or None): got {labels[row]}. Label "
            "that sample, or drop it from every input."
        )
    return labels


def _is_label(label: object) -> bool:
    # NaN != NaN, and any comparison with pandas's NA returns NA.
    is_equal = label == label
    return label is not None and isinstance(is_equal, bool | np.bool_) and bool(is_equal)


def encode_labels(
    y: ArrayInput, classes: LabelArray, row_count: int, name: str = "y", allow_unknown: bool = False
) -> IndexArray:
    """Return each label's index in ``classes``.

    With ``allow_unknown``, a label that is not among them gives -1, unless it has another type,
    such as a string where the classes are numbers.
    """
    labels = read_labels(_decode_one_hot(y, classes, name), name, row_count)
    # cross_val_predict replaces text labels with their indices in sorted order.
    is_sorted_text = not allow_unknown and isinstance(classes[0], str) and _is_sorted(classes)
    can_be_index = is_sorted_text or np.array_equal(classes, np.arange(len(classes)))
    if can_be_index and labels.dtype.kind in "iu":
        indices = labels.astype(np.intp)
        if indices.min(initial=0) >= 0 and indices.max(initial=0) < len(classes):
            return indices
    column_by_label = {label: column for column, label in enumerate(classes.tolist())}
    distinct = labels
    inverse = np.arange(len(labels))
    if labels.dtype.kind in "biuf":
        distinct, inverse = np.unique(labels, return_inverse=True)
    columns = np.array([column_by_label.get(label, -1) for label in distinct.tolist()], np.intp)
    unknown = list(dict.fromkeys(distinct[columns < 0].tolist()))
    label_kinds = {isinstance(label, str) for label in [*unknown, *column_by_label]}
    if unknown and not (allow_unknown and len(label_kinds) == 1):
        is_continuous = any(isinstance(label, float) and label % 1 for label in unknown)
        remedy = "Name its columns with classes=[...], or drop those samples."
        if set(unknown) <= set(range(len(classes))) and len(label_kinds) > 1:
            remedy = (
                "If these are column numbers, leave classes out, or convert them to names. "
                "cross_val_predict encodes y as integers, so it needs the columns in sorted order."
            )
        raise ValueError(
            f"{name} holds {'continuous values' if is_continuous else 'labels'} that the "
            f"classifier does not know: {_format_labels(unknown)}. Its classes are "
            f"{_format_labels(classes)}. {remedy}"
        )
    return columns[inverse]


def _is_sorted(classes: LabelArray) -> bool:
    return np.array_equal(classes, np.sort(classes))


def _decode_one_hot(y: ArrayInput | None, classes: LabelArray, name: str) -> LabelArray | None:
    """Return the labels of a one-hot matrix, and any other ``y`` as an array."""
    values = None if y is None else as_array(y, name)
    if values is None or values.ndim != 2 or values.shape[1] < 2:
        return values
    is_one = values == 1
    if not ((is_one | (values == 0)).all() and (is_one.sum(axis=1) == 1).all()):
        raise ValueError(
            f"{name} must contain one value per sample, or be one-hot, got a matrix of shape "
            f"{values.shape}. Multilabel targets and soft labels are not supported: treat each "
            f"label as a binary task, or pass {name}.argmax(axis=1)."
        )
    label_by_name = {str(label): label for label in classes.tolist()}
    column_names = [str(column) for column in getattr(y, "columns", ())]
    if column_names and set(column_names) <= set(label_by_name):
        return np.array([label_by_name[column] for column in column_names])[is_one.argmax(axis=1)]
    # Encoders sort their columns, so with unsorted classes the column order is ambiguous.
    if column_names or values.shape[1] != len(classes) or not _is_sorted(classes):
        raise ValueError(
            f"{name} is one-hot with {values.shape[1]} columns, which cannot be matched to the "
            f"classes {_format_labels(classes)}. Pass one label per sample."
        )
    return classes[is_one.argmax(axis=1)]


def check_class_order(predicted: IndexArray, targets: IndexArray, classes: LabelArray) -> None:
    """Raise if the labels follow a permutation of the columns, and warn at chance accuracy."""
    class_count = len(classes)
    # Estimate each column's label on the even rows, and confirm it by a sign test on the odd rows.
    pairs, counts = np.unique(predicted[::2] * class_count + targets[::2], return_counts=True)
    mapping = np.arange(class_count)
    columns, labels = np.divmod(pairs[counts.argsort(kind="stable")], class_count)
    mapping[columns] = labels
    # A column that maps to a correctly ordered class is a confusion, not a permutation.
    mapping = np.where(mapping[mapping] == mapping, np.arange(class_count), mapping)
    odd_predicted, odd_targets = predicted[1::2], targets[1::2]
    is_correct = odd_predicted == odd_targets
    is_remapped = mapping[odd_predicted] == odd_targets
    gained, lost = is_remapped & ~is_correct, is_correct & ~is_remapped
    is_gain_large = 2 * gained.sum() > np.count_nonzero(mapping[odd_predicted] != odd_predicted)
    if is_gain_large and bdtr(lost.sum(), lost.sum() + gained.sum(), 0.5) < _PERMUTATION_P_VALUE:
        column = np.bincount(odd_predicted[gained]).argmax()
        expected_label, actual_label = classes[[column, mapping[column]]].tolist()
        raise ValueError(
            f"The classifier's columns are not in the order of classes: column {column} is read as "
            f"{expected_label!r}, but rows with that argmax are labeled {actual_label!r}. Pass "
            "classes=[...] with the label of each column, in the classifier's order."
        )
    accuracy = np.mean(predicted == targets)
    chance = np.bincount(predicted, minlength=class_count)[targets].mean() / len(targets)
    chance_limit = chance + 3 * np.sqrt(chance * (1 - chance) / len(targets))
    if len(targets) >= _MIN_ROWS_FOR_CHANCE and accuracy <= min(chance_limit, _MAX_CHANCE_ACCURACY):
        warn_caller(
            f"The classifier's accuracy on y is {accuracy:.1%}, and chance is {chance:.1%}. Check "
            "that y follows the order of the rows, that classes follows the order of the columns, "
            "and that the classifier's input comes from the model that it was trained on."
        )


def sum_by_class(
    rows: Float32Array, columns: IndexArray, weights: Float32Array, class_count: int
) -> Float32Array:
    """Return each class's weighted sum of rows. ``columns`` and ``weights`` are (n_rows, m)."""
    row_indices = np.arange(len(columns)).repeat(columns.shape[1])
    entries = weights.ravel(), (columns.ravel(), row_indices)
    return to_numpy(csr_array(entries, (class_count, len(columns))) @ rows)


def _format_labels(labels: ArrayLike, limit: int = 10) -> str:
    values = np.asarray(labels, object).tolist()
    return f"{values[:limit]}" + (f" and {len(values) - limit} more" if values[limit:] else "")
