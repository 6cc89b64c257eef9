"""Serialization of third-party objects with skops."""

import io
import pkgutil
import sys
import zipfile
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

from sklearn.base import BaseEstimator

from rashomon_rep.persistence._archive import SavedFileError, check_uncompressed


def dump_third_party(value: object) -> bytes:
    """Return the skops serialization of ``value``, after checking that it loads."""
    if isinstance(value, BaseEstimator):
        _check_no_nested_estimator(value, map(_get_type_name, value.get_params().values()))
    try:
        content = _import_skops().dumps(value)
        types = find_untrusted_types(content)
        load_third_party(content, types)
    except Exception as error:
        raise TypeError(
            f"skops cannot store this {_get_type_name(value)}: {error}. A function or class in it "
            "must be importable by name, so not a lambda. Otherwise use pickle or joblib."
        ) from error
    _check_no_nested_estimator(value, types)
    return content


def find_untrusted_types(content: bytes) -> list[str]:
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        check_uncompressed(members, len(content))
    return _import_skops().get_untrusted_types(data=content)


def load_third_party(content: bytes, trusted: Collection[str]) -> Any:
    try:
        return _import_skops().loads(content, trusted=list(trusted))
    except ImportError, AttributeError:
        for name in find_untrusted_types(content):
            _check_importable(name)
        raise


def _check_importable(name: str) -> None:
    try:
        pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError) as error:
        raise SavedFileError(
            f"The trusted function or class {name} cannot be imported ({error}). A saved file "
            "holds only its name: install its module, or define it under that name, before load."
        ) from error


def _check_no_nested_estimator(value: object, types: Iterable[str]) -> None:
    """skops would store our estimators' private state, which no later release could read."""
    if nested := [name.rpartition(".")[2] for name in types if name.startswith("rashomon_rep.")]:
        raise TypeError(
            f"Cannot save a {nested[0]} inside a {type(value).__name__}, only inside a Pipeline, a "
            "FeatureUnion, a FrozenEstimator or another rashomon_rep estimator. For a search, save "
            "best_estimator_. Otherwise use pickle or joblib."
        )


def _get_type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _import_skops() -> ModuleType:
    # Importing skops imports every scikit-learn submodule, and the array adapters import these
    # libraries. It skips a module whose entry in sys.modules is None.
    hidden = [
        f"sklearn.externals.array_api_compat.{library}"
        for library in ("torch", "dask", "cupy")
        if library not in sys.modules and "skops.io" not in sys.modules
    ]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import skops.io
    finally:
        for name in hidden:
            sys.modules.pop(name, None)
    return skops.io
