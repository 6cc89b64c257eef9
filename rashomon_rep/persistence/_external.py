"""The estimator of a ``SelectiveClassifier`` that a file cannot hold, and ``load`` receives."""

from rashomon_rep._utils import FilePath
from rashomon_rep.persistence._archive import SavedFileError
from rashomon_rep.persistence._schema import Record
from rashomon_rep.selective.estimators import is_function, is_transformers_pipeline


def get_external_kind(estimator: object) -> str | None:
    """Return "function" or a transformers pipeline's class name, and None for a stored kind."""
    if is_transformers_pipeline(estimator):
        return type(estimator).__name__
    return "function" if is_function(estimator) else None


def check_external_estimator(records: list[Record], estimator: object, path: FilePath) -> None:
    expected_kind = next((record["external"] for record in records if "external" in record), None)
    if expected_kind is None and estimator is not None:
        raise SavedFileError(
            f"{path} needs no estimator argument, got {type(estimator).__name__}. For a "
            "TorchEncoder, pass torch_models=[(model, preprocess)]."
        )
    if expected_kind != get_external_kind(estimator):
        raise SavedFileError(
            f"{path} holds a SelectiveClassifier whose estimator is a {expected_kind}, which a "
            "file cannot hold. Pass the same one as estimator=..., got "
            f"{type(estimator).__name__}."
        )
