"""The labels, ids and row indices that ``add_reference`` and ``estimate_performance`` take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rashomon_rep._classifier import LabelArray, as_array, as_column
from rashomon_rep._utils import ArrayInput, IndexArray
from rashomon_rep.detection.ood_labels import OodLabel, encode_ood_labels

type IdArray = NDArray[Any]


def read_reviewed_labels(
    labels: ArrayInput, classes: LabelArray, row_count: int, ood_label: OodLabel
) -> tuple[IndexArray, LabelArray]:
    """Return each label's column, or -1 if it is outside ``classes``, and the labels as objects."""
    columns = encode_ood_labels(labels, classes, row_count, ood_label, "labels", allow_unknown=True)
    names = classes.astype(object)[columns]
    if (columns >= 0).all():
        return columns, names
    values = labels if isinstance(labels, list | tuple) else as_array(labels, "labels")
    values = np.array(values, object).ravel()
    class_by_key = {_normalize_label(label): label for label in classes.tolist()}
    for row in np.flatnonzero(columns < 0):
        label = values[row].item() if isinstance(values[row], np.generic) else values[row]
        if label == ood_label:
            label = ood_label
        elif (similar := class_by_key.get(_normalize_label(label))) is not None:
            raise ValueError(
                f"Row {row} of labels is {label!r}, which differs from the class {similar!r} only "
                "in case or whitespace. Correct it, or give a new class a distinct name."
            )
        elif not _normalize_label(label) or (isinstance(label, float) and label % 1):
            raise ValueError(
                f"Row {row} of labels must be a class, a new class or ood_label, got {label!r}. "
                "Label that sample, or drop it from every input."
            )
        names[row] = (
            int(label) if isinstance(label, float) and classes.dtype.kind in "iu" else label
        )
    return columns, names


def _normalize_label(label: object) -> str:
    return str(label).strip().casefold()


def concatenate_labels(classes: LabelArray, others: LabelArray) -> LabelArray:
    """Return both in one array, whose dtype is object only if it mixes kinds of labels."""
    labels = [*classes.tolist(), *others.tolist()]
    is_mixed = len({(isinstance(label, str), isinstance(label, bool)) for label in labels}) > 1
    return np.array(labels, object if is_mixed or classes.dtype == object else None)


def extend_ids(pool_ids: IdArray | None, ids: IdArray | None, row_count: int) -> IdArray | None:
    """Append ``ids``, or else unused numbers. A pool without ids has positions for all rows."""
    if pool_ids is None:
        return None
    if ids is None:
        start = len(pool_ids)
        if pool_ids.dtype.kind in "if":
            start = max(start, int(np.nanmax(pool_ids)) + 1)
        ids = start + np.arange(row_count)
    kinds = {pool_ids.dtype.kind, ids.dtype.kind}
    if len(kinds) > 1 and not kinds <= {"i", "f"}:
        pool_ids, ids = pool_ids.astype(str), ids.astype(str)
    return np.concatenate([pool_ids, ids])


def read_labeled_indices(labeled_indices: ArrayInput, row_count: int) -> IndexArray:
    """Return positions from 0 to ``row_count - 1``, given such positions or a mask."""
    indices = as_column(labeled_indices, "labeled_indices")
    if indices.dtype == bool and len(indices) == row_count:
        return np.flatnonzero(indices)
    if len(indices) and indices.dtype.kind not in "iu":
        raise ValueError(
            f"labeled_indices must be integer positions in X, or a mask of {row_count} booleans, "
            f"got {len(indices)} values of dtype {indices.dtype}. For a pandas index, pass "
            "index.get_indexer(ids)."
        )
    indices = indices.astype(np.intp)
    if len(indices) and not 0 <= indices.min() <= indices.max() < row_count:
        raise ValueError(
            f"labeled_indices must be positions from 0 to {row_count - 1}, got {indices.min()} to "
            f"{indices.max()}."
        )
    return indices
