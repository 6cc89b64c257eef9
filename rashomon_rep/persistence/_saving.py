"""Serialization of an estimator to a manifest and arrays."""

import itertools
import json
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
lazy import torch

from rashomon_rep._utils import (
    FilePath,
    get_working_bytes,
    is_fitted,
    is_tensor,
    make_row_slices,
    to_numpy,
    track_progress,
)
from rashomon_rep.encoders import EncoderSpec, MultiViewEncoder, TorchEncoder
from rashomon_rep.encoders.base import SingleEncoder
from rashomon_rep.neighbors import Backend, CosineIndex, DaskBackend
from rashomon_rep.persistence import _schema as schema
from rashomon_rep.persistence._archive import ArchiveWriter, write_archive
from rashomon_rep.persistence._external import get_external_kind
from rashomon_rep.persistence._third_party import dump_third_party
from rashomon_rep.regression import DisagreementRegressor
from rashomon_rep.selective import SelectiveClassifier
from rashomon_rep.selective.reader import ESTIMATOR_VIEW


def save(estimator: BaseEstimator, path: FilePath) -> None:
    """Write a fitted estimator to one file, which :func:`load` opens in any later release.

    The file replaces an earlier one only when it is complete. It holds a pool only if prediction
    needs one, and then once. It holds no raw input, unless ``store_inputs=True``.

    Parameters
    ----------
    estimator : fitted estimator
        Any of this package's, or a ``Pipeline``, ``FeatureUnion`` or ``FrozenEstimator`` of them.
        Third-party estimators inside it are stored by skops.
    path : str or path

    Examples
    --------
    >>> import numpy as np
    >>> from rashomon_rep import NeighborhoodAgreement, load
    >>> A = np.random.default_rng(0).normal(size=(200, 8))
    >>> save(NeighborhoodAgreement(10).fit({"a": A, "b": 3 * A}), "scorer.rashomon")
    >>> load("scorer.rashomon").score_samples({"a": A[:2], "b": 3 * A[:2]})
    array([1., 1.])
    """
    check_is_fitted(estimator)
    with write_archive(path) as archive:
        writer = _Writer(archive)
        root = writer.encode(estimator)
        manifest = {
            "format": schema.FORMAT_NAME,
            "version": schema.FORMAT_VERSION,
            "root": root,
            "objects": writer.objects,
        }
        content = json.dumps(manifest, allow_nan=False).encode()
        if len(content) > schema.MAX_MANIFEST_BYTES:
            raise ValueError(
                f"The estimator's lists, labels and names take {len(content):,} bytes, above the "
                f"limit of {schema.MAX_MANIFEST_BYTES:,}. Pass long lists as numeric NumPy arrays."
            )
        archive.add_bytes(schema.MANIFEST, content)


class _Writer:
    def __init__(self, archive: ArchiveWriter) -> None:
        self.archive = archive
        # In topological order: a record refers only to earlier ones.
        self.objects: list[schema.Record] = []
        self._member_ids = itertools.count()
        # By id. Each value is kept alive, so that its id is not reused.
        self._references: dict[tuple[int, bool], tuple[object, schema.Record]] = {}
        self._pool_views: dict[str, tuple[CosineIndex, tuple[int, int]]] = {}
        # The encoder of a transformers pipeline, whose weights come with load's `estimator`.
        self._external_encoder: SingleEncoder | None = None

    def encode(self, value: Any, with_pool: bool = True) -> Any:
        """Return the value as JSON, after writing the members that it refers to."""
        if isinstance(value, np.generic) and not isinstance(value, str):
            return {"scalar": self._add_array(np.asarray(value))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return {"path": os.fsdecode(value)}
        if isinstance(value, Mapping):
            return {"dict": [self.encode(list(item), with_pool) for item in value.items()]}
        if type(value) is tuple:
            return {"tuple": self.encode(list(value), with_pool)}
        if isinstance(value, DaskBackend):
            return self.encode(value.backend)
        if type(value).__module__ == "torch" and type(value).__name__ == "device":
            return str(value)
        if isinstance(value, csr_array):
            arrays = [value.data, value.indices, value.indptr]
            return {"sparse": self.encode(arrays), "shape": list(map(int, value.shape))}
        if _is_plain_collection(value):
            return [self.encode(item, with_pool) for item in value]
        key = id(value), with_pool
        if key not in self._references:
            if type(value) in schema.TYPE_NAMES:
                reference = self._encode_object(value, with_pool)
            elif _is_array(value):
                reference = self._encode_array(value)
            else:
                reference = self._encode_third_party(value)
            self._references[key] = value, reference
        return self._references[key][1]

    def _encode_object(self, value: object, with_pool: bool) -> schema.Record:
        name = schema.TYPE_NAMES[type(value)]
        layout = schema.LAYOUTS[name]
        record: schema.Record = {"type": name, "parameters": {}}
        parameters = _get_parameters(value)
        if isinstance(value, SelectiveClassifier) and (kind := get_external_kind(value.estimator)):
            record["external"] = kind
            parameters["estimator"] = None
            self._external_encoder = value.reader_.encoders.get(ESTIMATOR_VIEW)
        for key, parameter in parameters.items():
            is_training_only = isinstance(value, DisagreementRegressor) and key == "agreement"
            stored = None if key in layout.dropped else parameter
            record["parameters"][key] = self.encode(stored, with_pool and not is_training_only)
        # A component with no fit method exists only once its owner is fitted.
        if layout.fields and (not hasattr(value, "fit") or is_fitted(value)):
            # Another thread's add_reference replaces several attributes at once.
            attributes = vars(value).copy()
            record["fitted"] = {
                field: self._encode_field(field, attributes[attribute], with_pool)
                for field, attribute in layout.fields.items()
                if field not in schema.OPTIONAL_FIELDS or hasattr(value, attribute)
            }
        if isinstance(value, TorchEncoder):
            is_external = value is self._external_encoder
            record["model"] = None if is_external else self._encode_torch_model(value.model)
        if isinstance(value, SingleEncoder) and (probes := value._compute_saved_probes()):
            record["probes"] = self.encode(probes._asdict())
        # scikit-learn has no public getter for set_output.
        if output := vars(value).get("_sklearn_output_config", {}).get("transform"):
            record["output"] = output
        return self._add_object(record)

    def _encode_field(self, field: str, value: Any, with_pool: bool) -> Any:
        if field != "pool":
            return self.encode(value, with_pool)
        if not with_pool or isinstance(value, schema.OmittedPool):
            return None
        return {
            view: {
                "rows": self._encode_pool_rows(
                    value.indexes[view], (int(value.n_rows), int(width))
                ),
                "match_distance": float(value.match_distances[view]),
                "columns": self.encode(value.column_names.get(view)),
            }
            for view, width in value.widths.items()
        }

    def _encode_pool_rows(self, index: CosineIndex, shape: tuple[int, int]) -> str | schema.Record:
        if issparse(index.take(slice(1))):
            return self.encode(index.rows if issparse(index.rows) else index.rows[:])
        blocks = make_row_slices(shape[0], get_working_bytes() // (64 * shape[1]))
        # Estimators that were fitted on one pool each hold a copy of it.
        for member, (other, other_shape) in self._pool_views.items():
            pairs = ((index.take(rows), other.take(rows)) for rows in blocks)
            if other_shape == shape and all(np.array_equal(*pair) for pair in pairs):
                return member
        member = f"pools/{next(self._member_ids)}.npy"
        self._pool_views[member] = index, shape
        with (
            self.archive.add_rows(member, shape) as append,
            track_progress(shape[0], "Saving the pool") as advance,
        ):
            for rows in blocks:
                append(index.take(rows))
                advance(rows.stop - rows.start)
        return member

    def _encode_torch_model(self, model: torch.nn.Module) -> schema.Record:
        weights = {}
        for name, tensor in model.state_dict().items():
            if not is_tensor(tensor) or tensor.is_quantized:
                raise TypeError(
                    f"Cannot save {name!r} of the TorchEncoder's model, which is not a plain "
                    "tensor. Save the steps after the encoder, and build the encoder in code."
                )
            weights[name] = self._add_array(to_numpy(tensor))
        return {"class": type(model).__name__, "weights": weights}

    def _encode_array(self, value: object) -> schema.Record:
        array = to_numpy(value)
        if array.dtype.hasobject:
            return {"items": self.encode(array.tolist())}
        return {"array": self._add_array(array)}

    def _encode_third_party(self, value: object) -> schema.Record:
        if base := next((cls for cls in type(value).__mro__ if _has_private_state(cls)), None):
            raise TypeError(
                f"Cannot save {type(value).__name__}, a subclass of {base.__name__}, because the "
                "format does not know its state. Use pickle or joblib."
            )
        member = f"skops/{next(self._member_ids)}.skops"
        self.archive.add_bytes(member, dump_third_party(value))
        return self._add_object({"type": "Skops", "member": member})

    def _add_array(self, array: np.ndarray) -> str:
        member = f"arrays/{next(self._member_ids)}.npy"
        self.archive.add_array(member, array)
        return member

    def _add_object(self, record: schema.Record) -> schema.Record:
        self.objects.append(record)
        return {"object": len(self.objects) - 1}


def _get_parameters(value: BaseEstimator) -> dict[str, object]:
    if isinstance(value, EncoderSpec):
        return vars(value)
    parameters = value.get_params(deep=False)
    if isinstance(value, MultiViewEncoder):
        # A name may mean another model, or none, in the process that loads the file.
        parameters["encoders"] = value._resolve_members()
    if isinstance(value, SelectiveClassifier):
        # The order of the records is that of load's torch_models.
        parameters = {"estimator": value.estimator} | parameters
        parameters["encoders"] = dict(value.reader_.encoders)
        parameters["encoders"].pop(ESTIMATOR_VIEW, None)
    return parameters


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__")


def _is_plain_collection(value: object) -> bool:
    """Whether ``value`` has no state but its items, unlike a Pipeline or a named tuple."""
    has_other_state = _is_array(value) or isinstance(value, tuple) or hasattr(value, "fit")
    return isinstance(value, Collection) and not has_other_state


def _has_private_state(cls: type) -> bool:
    is_in_package = cls in schema.TYPE_NAMES and cls.__module__.startswith("rashomon_rep.")
    return is_in_package and not issubclass(cls, Backend)
