"""Labels among which one value marks the out-of-distribution (OOD) rows."""

from functools import partial

import numpy as np

from rashomon_rep._classifier import LabelArray, as_array, encode_labels
from rashomon_rep._utils import ArrayInput, IndexArray

type OodLabel = str | float | None


def check_ood_label(ood_label: OodLabel, classes: LabelArray) -> None:
    is_scalar = isinstance(ood_label, str | int | float | np.number | np.bool_)
    if ood_label is not None and not (is_scalar and ood_label == ood_label):
        raise ValueError(
            f"ood_label must be None, a string or a number other than NaN, got {ood_label!r}."
        )
    if ood_label in classes.tolist():
        raise ValueError(
            f"ood_label must not be one of the classifier's classes, got {ood_label!r}. Mark the "
            "rows that belong to no class with another value, or omit ood_label."
        )


def encode_ood_labels(
    y: ArrayInput,
    classes: LabelArray,
    row_count: int,
    ood_label: OodLabel,
    name: str = "y",
    allow_unknown: bool = False,
) -> IndexArray:
    """As ``encode_labels``, but ``ood_label`` gives -1."""
    encode = partial(
        encode_labels, classes=classes, row_count=row_count, name=name, allow_unknown=allow_unknown
    )
    labels = None if y is None or ood_label is None else as_array(y, name)
    if labels is None or labels.shape not in ((row_count,), (row_count, 1)):
        return encode(y)
    # NumPy converts a list of numbers and strings to strings.
    labels = np.array(y if isinstance(y, list | tuple) else labels, object).ravel()
    # Unlike ==, a set lookup accepts pandas's NA, for which encode_labels names the row.
    is_ood = np.array([label in {ood_label} for label in labels.tolist()], bool)
    if not is_ood.any():
        return encode(y)
    labels[is_ood] = classes[0]
    return np.where(is_ood, -1, encode(labels))
