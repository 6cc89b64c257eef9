"""The encoder of one pretrained model."""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.exceptions import NotFittedError

from rashomon_rep._utils import Device, Float32Array, reset_after_fork, resolve_device
from rashomon_rep.encoders.base import SingleEncoder
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.types import SamplesLike
lazy from rashomon_rep.encoders import providers
lazy from rashomon_rep.encoders.model import Model
lazy from rashomon_rep.encoders.probes import embed_samples, make_probe_image

# Loading temporarily changes global state: torch's random generator and the providers' logging.
_load_lock = reset_after_fork(threading.Lock())


@dataclass(eq=False, repr=False)
class PretrainedEncoder(SingleEncoder):
    """Embeds images or texts with one pretrained model. :func:`get_encoder` creates these.

    The weights load on first use. Clones share them, and pickles omit them.

    Parameters
    ----------
    spec : EncoderSpec
        The model.
    batch_size, device, precision, cache_dir, cache_version, column
        As in :class:`MultiViewEncoder`, whose own settings apply when this is one of its encoders.
    """

    spec: EncoderSpec

    def transform(self, X: SamplesLike) -> Float32Array:
        """Return the embeddings of images or texts, of shape (n_samples, width)."""
        return self._encode_samples({"features": self}, X)["features"]

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return ``embedding0``, ``embedding1`` and so on."""
        width = self.spec.width or self._measure_width()
        return np.array([f"embedding{index}" for index in range(width)], object)

    def _measure_width(self) -> int:
        # scikit-learn's HTML repr requests the feature names, also of a Pipeline's steps.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(name.startswith("sklearn.utils._repr_html") for name in modules):
            raise NotFittedError("spec.width is None, and a repr must not load the model.")
        with self._open_model(self.device) as model:
            sample = "text" if model.modality == "text" else make_probe_image(0, (32, 32))
            return len(embed_samples(model, "float32", [sample])[0]["features"])

    def _get_probe_device(self) -> str | None:
        """``save`` loads local weights, but downloads none."""
        for spec, device in self._models:
            if spec == self.spec:
                return str(device)
        is_local = os.path.exists(os.path.expanduser(self.spec.checkpoint or self.spec.model))
        return "cpu" if is_local else None

    @contextmanager
    def _open_model(self, device: str) -> Iterator[Model]:
        if not isinstance(self.spec, EncoderSpec):
            raise TypeError(f"spec must be an EncoderSpec, got {self.spec!r}. Use get_encoder.")
        key = (self.spec, resolve_device(device))
        if key not in self._models:
            with _load_lock:
                if key not in self._models:
                    self._models[key] = providers.load_model(*key)
        yield self._models[key]

    @property
    def _models(self) -> dict[tuple[EncoderSpec, Device], Model]:
        return self.__dict__.setdefault("_loaded", {})

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone.__dict__["_loaded"] = self._models
        clone._saved_probes = self._saved_probes
        return clone

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in super().__getstate__().items() if key != "_loaded"}
