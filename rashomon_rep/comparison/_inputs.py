"""Validation of the views and labels that are compared."""

import numpy as np

from rashomon_rep._classifier import LabelArray, read_labels
from rashomon_rep._utils import ArrayInput, IndexArray
from rashomon_rep.detection.diagnosis import get_pandas_index
from rashomon_rep.views import Views, check_same_order


def read_row_labels(labels: ArrayInput, name: str, X: Views, views_name: str) -> LabelArray:
    """Return one label per row of X. A pandas column must have the index of X's DataFrames."""
    values = read_labels(labels, name, len(X))
    if hasattr(labels, "iloc") and (index := get_pandas_index(X)) is not None:
        check_same_order({views_name: index, name: labels.index})  # type: ignore[union-attr]
    return values


def factorize_labels(*columns: LabelArray) -> list[IndexArray]:
    """Number the labels of all columns by first appearance. Their types need not be ordered."""
    codes: dict[object, int] = {}
    return [
        np.array([codes.setdefault(label, len(codes)) for label in column.tolist()], np.intp)
        for column in columns
    ]
