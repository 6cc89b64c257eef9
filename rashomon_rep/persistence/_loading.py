"""Deserialization of a manifest. A file can instantiate only the types in the schema."""

import copy
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
lazy import torch

from rashomon_rep._utils import FilePath
from rashomon_rep.neighbors.pool import Pool
from rashomon_rep.persistence import _format_1, _format_2
from rashomon_rep.persistence import _schema as schema
from rashomon_rep.persistence._archive import ArchiveReader, SavedFileError, read_archive
from rashomon_rep.persistence._external import check_external_estimator
from rashomon_rep.persistence._schema import Record
from rashomon_rep.persistence._shapes import check_shapes
from rashomon_rep.persistence._third_party import find_untrusted_types, load_third_party
from rashomon_rep.selective.estimators import to_torch_encoder
lazy from rashomon_rep.encoders.probes import SavedProbes

type TorchModel = tuple[torch.nn.Module, Callable[..., object] | None]


def load(
    path: FilePath,
    *,
    trusted: Collection[str] = (),
    torch_models: Sequence[TorchModel] = (),
    estimator: object = None,
    verify: bool = True,
) -> Any:
    """Open a file that :func:`save` wrote. No code from the file runs.

    The result does not depend on the file afterwards. A large pool is copied to a temporary file.

    Parameters
    ----------
    path : str or path
    trusted : list of str, optional
        What the file may use beyond the defaults: third-party types that skops does not trust
        by default, and the sources of encoders with ``trust_remote_code``. The error lists them.
        An encoder keeps its ``cache_dir`` only if that path is in this list.
    torch_models : list of (torch.nn.Module, preprocess), optional
        The code of each ``TorchEncoder`` in the file, in order. The saved weights go into a copy
        of the module, which is not modified.
    estimator : callable or transformers pipeline, optional
        The ``estimator`` of a saved ``SelectiveClassifier``, if it is one of these.
    verify : bool, default=True
        Whether to check the SHA-256 of the whole file, which reads it one more time. Each
        member's CRC-32 is always checked.

    Returns
    -------
    estimator

    Raises
    ------
    SavedFileError
        If the file is truncated, altered or from a newer release, or needs more in ``trusted``,
        ``torch_models`` or ``estimator``.
    """
    if isinstance(trusted, str) or not isinstance(trusted, Collection):
        raise TypeError(f"trusted must be a list of names, got {trusted!r}.")
    if not isinstance(torch_models, Sequence) or not all(map(_is_model_pair, torch_models)):
        raise TypeError("torch_models must be a list of (torch.nn.Module, preprocess) pairs.")
    os.stat(path)  # A missing file raises FileNotFoundError, not SavedFileError.
    try:
        with read_archive(path, verify) as archive:
            manifest = _read_manifest(archive, path)
            _check_trust(manifest["objects"], archive, trusted, path)
            _check_torch_models(manifest["objects"], torch_models, path)
            check_external_estimator(manifest["objects"], estimator, path)
            reader = _Reader(archive, trusted, iter(torch_models), estimator, objects=[])
            for record in manifest["objects"]:
                reader.objects.append(reader.build_object(record))
            return reader.decode(manifest["root"])
    except SavedFileError, ImportError, MemoryError, PermissionError, IsADirectoryError, Warning:
        raise
    except Exception as error:
        raise SavedFileError(
            f"{path} is altered, or holds an estimator that the installed libraries cannot "
            f"rebuild ({type(error).__name__}: {error}). Copy or save it again."
        ) from error


def _is_model_pair(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and hasattr(pair[0], "state_dict")


def _read_manifest(archive: ArchiveReader, path: FilePath) -> Record:
    """Return the manifest, upgraded to the current format."""
    if (size := archive.get_size(schema.MANIFEST)) > schema.MAX_MANIFEST_BYTES:
        raise ValueError(
            f"its manifest has {size:,} bytes, above the limit of {schema.MAX_MANIFEST_BYTES:,}"
        )
    manifest = json.loads(archive.read_bytes(schema.MANIFEST))
    if manifest["format"] != schema.FORMAT_NAME or manifest["version"] < 1:
        raise ValueError(f"unknown format {manifest['format']!r}, version {manifest['version']}")
    if manifest["version"] > schema.FORMAT_VERSION:
        raise SavedFileError(
            f"{path} comes from a newer rashomon_rep: it has format version {manifest['version']}, "
            f"and this release reads up to {schema.FORMAT_VERSION}. Upgrade rashomon_rep."
        )
    members = [record["member"] for record in manifest["objects"] if record["type"] == "Skops"]
    if len(set(members)) < len(members):
        raise ValueError("several records refer to one skops member")
    version = manifest["version"]
    manifest["objects"] = [upgrade_record(record, version) for record in manifest["objects"]]
    return manifest


def upgrade_record(record: Record, version: int) -> Record:
    """Return a record of format ``version`` in the current format."""
    for old_format in (_format_1, _format_2)[version - 1 :]:
        record = old_format.upgrade_record(record)
    return record


def _check_trust(
    records: list[Record], archive: ArchiveReader, trusted: Collection[str], path: FilePath
) -> None:
    required = set()
    for record in records:
        if record["type"] == "Skops":
            required.update(find_untrusted_types(archive.read_bytes(record["member"])))
        elif record["type"] == "EncoderSpec" and record["parameters"]["trust_remote_code"]:
            required.add(record["parameters"]["source"])
    if not required <= set(trusted):
        raise SavedFileError(
            f"{path} uses types or models that are not trusted by default, because a malicious "
            "file could run code or crash Python through them. If you trust its author, pass "
            f"trusted={sorted(required)}."
        )


def _check_torch_models(
    records: list[Record], models: Sequence[TorchModel], path: FilePath
) -> None:
    required = [record["model"]["class"] for record in records if record.get("model")]
    if len(required) != len(models):
        raise SavedFileError(
            f"{path} holds the weights of {len(required)} torch model(s), {required}, but not "
            f"their code, and torch_models has {len(models)}. Pass torch_models=[(model, "
            "preprocess), ...], with a model of the same architecture for each."
        )


def _get_list_depth(value: object) -> int:
    return 1 + max(map(_get_list_depth, value), default=0) if isinstance(value, list) else 0


@dataclass
class _Reader:
    archive: ArchiveReader
    trusted: Collection[str]
    torch_models: Iterator[TorchModel]
    external_estimator: object
    objects: list[Any]

    def decode(self, value: object) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"object": index}:
                return self.objects[index]
            case {"array": member}:
                return self.archive.read_array(member)
            case {"scalar": member}:
                return self.archive.read_array(member)[()]
            case {"items": items}:
                # Without ndmax, NumPy would unpack the tuples and arrays among the items.
                return np.array(self.decode(items), object, ndmax=_get_list_depth(items))
            case {"sparse": arrays, "shape": shape}:
                matrix = csr_array(tuple(self.decode(arrays)), shape=tuple(shape))
                matrix.check_format(full_check=True)
                return matrix
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": items}:
                return dict(self.decode(items))
            case {"float": text}:
                return float(text)
            case {"path": text}:
                return Path(text)
            case dict():
                raise ValueError(f"a value has the unknown keys {list(value)}")
        return value

    def build_object(self, record: Record) -> Any:
        if record["type"] == "Skops":
            return load_third_party(self.archive.read_bytes(record["member"]), self.trusted)
        layout = schema.LAYOUTS[record["type"]]
        parameters = {
            name: None if name in layout.dropped else self.decode(value)
            for name, value in record["parameters"].items()
        }
        # Otherwise the file's author would choose where we write, and which rows we read.
        cache_dir = parameters.get("cache_dir")
        if cache_dir is not None and Path(cache_dir) not in map(Path, self.trusted):
            parameters["cache_dir"] = None
        if "external" in record:
            parameters["estimator"] = self.external_estimator
        if record["type"] == "TorchEncoder" and record["model"] is None:
            encoder = to_torch_encoder(self.external_estimator)
            parameters |= {"model": encoder.model, "preprocess": encoder.preprocess}
        elif record["type"] == "TorchEncoder":
            model, parameters["preprocess"] = next(self.torch_models)
            parameters["model"] = self._load_weights(model, record["model"])
        instance = layout.cls(**parameters)
        if "fitted" in record:
            stored = record["fitted"]
            fields = {
                field: self._restore_pool(stored[field], instance)
                if field == "pool"
                else self.decode(stored[field])
                for field in layout.fields
                if field in stored or field not in schema.OPTIONAL_FIELDS
            }
            check_shapes(record["type"], fields)
            for field, value in fields.items():
                setattr(instance, layout.fields[field], value)
        if "probes" in record:
            instance._saved_probes = SavedProbes(**self.decode(record["probes"]))
        if "output" in record:
            instance.set_output(transform=record["output"])
        return instance

    def _restore_pool(
        self, views: Record | None, owner: BaseEstimator
    ) -> Pool | schema.OmittedPool:
        if views is None:
            return schema.OmittedPool()
        rows = {name: self._read_pool_rows(view["rows"]) for name, view in views.items()}
        match_distances = {name: float(view["match_distance"]) for name, view in views.items()}
        columns = {n: self.decode(view["columns"]) for n, view in views.items() if view["columns"]}
        return Pool.restore(rows, match_distances, owner.backend, owner.device, columns)

    def _read_pool_rows(self, value: str | Record) -> Any:
        if isinstance(value, str):
            return self.archive.read_rows(value)
        if not isinstance(matrix := self.decode(value), csr_array):
            raise ValueError(f"pool rows must be a member or a sparse matrix, got {list(value)}")
        return matrix

    def _load_weights(self, model: torch.nn.Module, saved: Record) -> torch.nn.Module:
        model = copy.deepcopy(model)
        weights = {
            name: torch.from_numpy(self.archive.read_array(member))
            for name, member in saved["weights"].items()
        }
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise SavedFileError(
                f"The saved weights of a {saved['class']} do not fit the {type(model).__name__} in "
                f"torch_models. Pass a model of the same architecture. {error}"
            ) from error
        return model
