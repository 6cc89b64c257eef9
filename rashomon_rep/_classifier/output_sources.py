"""The sources of a classifier's output: ``X["logits"]``, ``X["proba"]`` and ``estimator``."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from rashomon_rep._classifier.columns import as_array
from rashomon_rep._classifier.labels import encode_labels, read_labels
from rashomon_rep._classifier.logits import Logits, as_logits, check_logits, to_log_probabilities
from rashomon_rep._utils import ArrayInput, IndexArray, to_numpy, to_real_numbers
from rashomon_rep.views import CLASSIFIER_OUTPUTS, Views, get_embedding_widths, resolve_anchor


def has_output(X: Views) -> bool:
    return any(name in X for name in CLASSIFIER_OUTPUTS)


def read_output(
    X: Views,
    estimator: BaseEstimator | None,
    anchor: str | None,
    classes: ArrayInput | None,
    name: str = "X",
    first_row: int = 0,
    *,
    is_fitting: bool = False,
) -> tuple[Logits, bool]:
    """Return the unsmoothed logits of X, and whether they come from probabilities with zeros."""
    sources = [f"{name}[{entry!r}]" for entry in CLASSIFIER_OUTPUTS if entry in X]
    sources += ["estimator"] if estimator is not None else []
    if len(sources) != 1:
        raise ValueError(
            f"Exactly one of {name}['logits'], {name}['proba'] and estimator must provide the "
            f"classifier's output, got {' and '.join(sources) or 'none'}. {name} has "
            f"{list(X.names)}: change that with its .assign(logits=...) or .select([...])."
        )
    if "logits" in X:
        logits = _decode_records(X["logits"], classes, sources[0])
        return check_logits(logits, sources[0], first_row, is_fitting=is_fitting), False
    if estimator is None:
        source = sources[0]
        proba = _decode_records(X["proba"], classes, source)
    else:
        source = "the estimator's output"
        inputs = _read_estimator_input(X, anchor)
        if not len(X):
            return np.empty((0, len(estimator.classes_))), False
        if hasattr(estimator, "decision_function"):
            return as_logits(estimator.decision_function(inputs), source, first_row), False
        proba = estimator.predict_proba(inputs)
    proba = to_real_numbers(as_array(proba, source), source)
    logits = to_log_probabilities(proba, source, first_row)
    is_binary = proba.size == len(proba)
    return logits, bool((proba <= 0).any() or (is_binary and (proba >= 1).any()))


def predict_columns(X: Views, estimator: BaseEstimator, anchor: str | None) -> IndexArray:
    """Return the column of each label of ``estimator.predict``, which need not be the argmax."""
    labels = estimator.predict(_read_estimator_input(X, anchor))
    return encode_labels(labels, np.asarray(estimator.classes_), len(X), "estimator.predict(X)")


def _read_estimator_input(X: Views, anchor: str | None) -> ArrayInput:
    assert anchor is not None
    inputs = X[anchor]
    if is_raw_input(X, anchor):
        return inputs
    get_embedding_widths(X, [anchor])
    is_table_or_sparse = hasattr(inputs, "columns") or issparse(inputs)
    return inputs if is_table_or_sparse else to_real_numbers(inputs, anchor)


def is_raw_input(X: Views, name: str | int | None) -> bool:
    """Whether ``X[name]`` is a pipeline's input, such as texts or categories, not an embedding."""
    if not isinstance(name, str) or name not in X or issparse(first_row := X[:1][name]):
        return False
    values = to_numpy(first_row)
    return values.dtype.kind in "OUT" and any(isinstance(value, str) for value in values.flat)


def drop_raw_input(X: Views, anchor: str | None) -> Views:
    """Return X without ``anchor``, if that is a pipeline's input, which cannot be searched."""
    return X.select([name for name in X.names if name != anchor]) if is_raw_input(X, anchor) else X


def _decode_records(output: ArrayInput, classes: ArrayInput | None, name: str) -> ArrayInput:
    """Return a text pipeline's ``{"label", "score"}`` records as a matrix in class order."""
    if not (isinstance(output, np.ndarray) and output.dtype == object and output.size):
        return output
    if not (isinstance(first := output.flat[0], Mapping) and {"label", "score"} <= first.keys()):
        return output
    records = output.reshape(len(output), -1)
    labels = [f"LABEL_{column}" for column in range(records.shape[1])]
    if classes is not None and first["label"] not in labels:
        labels = read_labels(classes, "classes").tolist()
    rows = [{record["label"]: record["score"] for record in row} for row in records]
    if len(labels) < 2 or any(row.keys() != set(labels) for row in rows):
        raise ValueError(
            f"{name} contains a pipeline's records, with the labels {list(rows[0])[:10]} in row 0. "
            "Each row needs a score for each class: call the pipeline with top_k=None, and pass "
            "its labels as classes=[...]."
        )
    return np.array([[row[label] for label in labels] for row in rows])


def find_anchor(
    anchor: str | int | None, estimator: BaseEstimator | None, X: Views, reference: Views | None
) -> str | None:
    """Return the name of the classifier's embedding, or None if no argument determines it."""
    if estimator is not None:
        check_classifier(estimator)
        if is_raw_input(X, anchor):
            return str(anchor)
    if anchor is not None:
        # An integer indexes the pool's views, because X may list its views in any order.
        views = X if reference is None or isinstance(anchor, str) else reference
        anchor = resolve_anchor(anchor, views.embedding_names)
    if estimator is None:
        return anchor
    widths = get_embedding_widths(X, None if anchor is None else [anchor])
    expected_width = getattr(estimator, "n_features_in_", None)
    matching_names = [name for name, width in widths.items() if expected_width in (None, width)]
    if not matching_names:
        raise ValueError(
            f"The estimator takes {expected_width} features, but the views' widths are {widths}. "
            "Add the embedding that it was trained on, and name it with anchor=..."
        )
    if len(matching_names) > 1:
        raise ValueError(
            f"The estimator could take any of the views {matching_names}. Name the one that it "
            f"was trained on, as in anchor={matching_names[0]!r}."
        )
    return matching_names[0]


def check_classifier(estimator: BaseEstimator) -> None:
    if not any(hasattr(estimator, method) for method in ("decision_function", "predict_proba")):
        raise ValueError(
            "estimator must be a fitted classifier with decision_function or predict_proba, got "
            f"{type(estimator).__name__}. For any other model, put its logits in X['logits']."
        )
    if not hasattr(estimator, "classes_"):
        raise NotFittedError(
            "estimator must be a fitted classifier, and this one has no classes_. Fit it, and pass "
            "FrozenEstimator(estimator) so that it stays fitted under clone and cross-validation."
        )
    if len(estimator.classes_) > 2 and _has_pairwise_margins(estimator):
        raise ValueError(
            "The estimator returns one-vs-one margins, one per pair of classes, which are not "
            "logits. Set decision_function_shape='ovr'."
        )


def _has_pairwise_margins(estimator: BaseEstimator) -> bool:
    if isinstance(estimator, FrozenEstimator):
        return _has_pairwise_margins(estimator.estimator)
    if isinstance(estimator, Pipeline):
        return _has_pairwise_margins(estimator[-1])
    if not hasattr(estimator, "decision_function"):
        return False
    for attribute in ("best_estimator_", "final_estimator_", "estimator_"):
        if hasattr(estimator, attribute):
            return _has_pairwise_margins(getattr(estimator, attribute))
    return getattr(estimator, "decision_function_shape", None) == "ovo"
