"""The kinds of estimator that a ``SelectiveClassifier`` takes, and their classes."""

import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from rashomon_rep._classifier import LabelArray, check_classifier, read_labels
from rashomon_rep._utils import ArrayInput, to_numpy
from rashomon_rep.encoders import TorchEncoder
from rashomon_rep.encoders.inputs import Samples, is_instance_of
from rashomon_rep.encoders.types import Column
from rashomon_rep.selective.inputs import RawInputs
from rashomon_rep.selective.outputs import EstimatorOutput

_SCORE_METHODS = frozendict(decision_function="logits", predict_proba="proba")
_TOKENIZER_OPTIONS = ("max_length", "padding", "truncation")
_PIPELINE_CLASS_NAMES = ("TextClassificationPipeline", "ImageClassificationPipeline")


def is_transformers_pipeline(estimator: object) -> bool:
    return is_instance_of(estimator, "transformers.pipelines.base", "Pipeline")


def is_torch_estimator(estimator: object) -> bool:
    return isinstance(estimator, TorchEncoder) or is_transformers_pipeline(estimator)


def is_function(estimator: object) -> bool:
    """Whether ``estimator`` is only a callable. A hosted model's client may be an object."""
    is_model = is_torch_estimator(estimator) or hasattr(estimator, "classes_")
    return callable(estimator) and not is_model


def check_estimator(estimator: object) -> None:
    if is_instance_of(estimator, "torch.nn", "Module"):
        raise TypeError(
            f"estimator is a torch module, {type(estimator).__name__}, which cannot read raw "
            "inputs. Pass TorchEncoder(model, preprocess)."
        )
    if isinstance(estimator, TorchEncoder) and estimator.output != "both":
        raise ValueError(
            f"estimator must return logits, with output='both', got output={estimator.output!r}."
        )
    if is_torch_estimator(estimator) or is_function(estimator):
        return
    if not hasattr(estimator, "predict"):
        raise TypeError(
            "estimator must be a fitted scikit-learn classifier, a TorchEncoder, a transformers "
            f"classification pipeline or a function, got {type(estimator).__name__}."
        )
    if not hasattr(estimator, "classes_"):
        raise NotFittedError(
            f"estimator must be a fitted classifier, got a {type(estimator).__name__} with no "
            "classes_. Fit it on its training rows first: SelectiveClassifier never trains it."
        )
    if any(hasattr(estimator, method) for method in _SCORE_METHODS):
        check_classifier(estimator)


def to_torch_encoder(estimator: Any) -> TorchEncoder:
    """Return a ``TorchEncoder`` itself, or one that runs a transformers pipeline's model."""
    if isinstance(estimator, TorchEncoder):
        return estimator
    problem_type = getattr(estimator.model.config, "problem_type", None)
    is_multiclass = problem_type in (None, "single_label_classification")
    if type(estimator).__name__ not in _PIPELINE_CLASS_NAMES or not is_multiclass:
        raise ValueError(
            "A transformers pipeline must be for single-label text or image classification, got "
            f"{type(estimator).__name__} with problem_type={problem_type!r}. Wrap it in a function "
            "that returns a label or the class probabilities of each input."
        )
    if type(estimator).__name__ == "ImageClassificationPipeline":
        return TorchEncoder(estimator.model, estimator.image_processor)
    tokenizer = estimator.tokenizer
    # transformers has no public getter for the arguments of pipeline().
    options = getattr(estimator, "_preprocess_params", {})
    if unsupported := sorted(options.keys() - _TOKENIZER_OPTIONS):
        raise ValueError(
            f"The pipeline's tokenizer options must be among {list(_TOKENIZER_OPTIONS)}, "
            f"got {unsupported}. Wrap it in a function that returns labels or probabilities."
        )
    if max_length := options.get("max_length"):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.model_max_length = max_length
    return TorchEncoder(estimator.model, tokenizer)


def resolve_classes(
    estimator: object, classes: ArrayInput | None, known_labels: list[object]
) -> LabelArray | None:
    """Return each column's label, or None if neither the estimator nor ``classes`` names them."""
    has_text_labels = all(isinstance(label, str) for label in known_labels)
    defaults = _get_estimator_classes(estimator, has_text_labels)
    if classes is None:
        return defaults
    names = read_labels(classes, "classes")
    # Results follow the sorted classes, so another order of the same labels changes nothing.
    is_reordering = defaults is not None and set(names.tolist()) == set(defaults.tolist())
    return defaults if is_reordering else names


def _get_estimator_classes(estimator: Any, has_text_labels: bool) -> LabelArray | None:
    if not is_transformers_pipeline(estimator):
        return np.asarray(estimator.classes_) if hasattr(estimator, "classes_") else None
    names = [name for _, name in sorted(estimator.model.config.id2label.items())]
    if len(names) > 1 and has_text_labels:
        return np.array(names)
    # Numeric labels are the names if those are numbers, such as ratings, and else the class ids.
    is_numeric = len(names) > 1 and all(str(name).removeprefix("-").isdecimal() for name in names)
    return np.array(list(map(int, names))) if is_numeric else None


def split_pipeline(estimator: Any) -> tuple[list[BaseEstimator], BaseEstimator]:
    """Return the transformers and the final classifier, so that the transformers run once."""
    if isinstance(estimator, FrozenEstimator):
        return split_pipeline(estimator.estimator)
    if hasattr(estimator, "best_estimator_"):
        return split_pipeline(estimator.best_estimator_)
    # A subclass may run its steps differently, as imbalanced-learn's skips the samplers.
    if type(estimator) is not Pipeline:
        return [], estimator
    *steps, last_step = (step for _, step in estimator.steps)
    transformers, classifier = split_pipeline(last_step)
    return [step for step in steps if step not in (None, "passthrough")] + transformers, classifier


def has_text_input(estimator: Any) -> bool:
    """Whether the first step is a vectorizer, which would read a table as its column names."""
    if isinstance(estimator, Pipeline | FeatureUnion):
        steps = estimator.steps if isinstance(estimator, Pipeline) else estimator.transformer_list
        return has_text_input(steps[0][1])
    # Searches, calibrators and other meta-estimators pass their input on.
    if (inner := getattr(estimator, "estimator", None)) is not None:
        return has_text_input(inner)
    return isinstance(estimator, CountVectorizer | HashingVectorizer)


def compute_features(estimator: BaseEstimator, X: RawInputs, column: Column) -> ArrayInput:
    """Return the input of a scikit-learn estimator's final classifier."""
    if has_text_input(estimator):
        X = Samples(X, "text", column).read_texts()
    for transformer in split_pipeline(estimator)[0]:
        X = transformer.transform(X)
    return X


def classify_features(estimator: BaseEstimator, features: ArrayInput) -> EstimatorOutput:
    """Return the scores, if any, and the labels, which need not be the argmax."""
    classifier = split_pipeline(estimator)[1]
    labels = to_numpy(classifier.predict(features)).ravel().astype(object)
    for method, kind in _SCORE_METHODS.items():
        if hasattr(classifier, method):
            return EstimatorOutput(kind, to_numpy(getattr(classifier, method)(features)), labels)
    return EstimatorOutput("labels", labels=labels)
