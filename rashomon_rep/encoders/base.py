"""The scikit-learn transformer interface that all encoders share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from rashomon_rep.encoders.types import DaskClient, JobSettings, SamplesLike
from rashomon_rep.views import Views
lazy from rashomon_rep.encoders.encoding import encode_samples
lazy from rashomon_rep.encoders.model import Model
lazy from rashomon_rep.encoders.probes import SavedProbes, create_saved_probes, has_saved_outputs


class BaseEncoder(JobSettings, TransformerMixin, BaseEstimator):
    """A stateless transformer of raw samples."""

    def fit(self, X: SamplesLike | None = None, y: object = None) -> Self:
        """Do nothing: the models are already trained."""
        return self

    def _encode_samples(
        self, encoders: dict[str, SingleEncoder], X: SamplesLike, client: DaskClient | None = None
    ) -> Views:
        for encoder in (self, *encoders.values()):
            if not isinstance(encoder.cache_version, str | int | None):
                raise TypeError(
                    f"cache_version must be a str, an int or None, got {encoder.cache_version!r}."
                )
        cache_versions = {
            view: sorted(map(repr, {self.cache_version, encoder.cache_version} - {None}))
            for view, encoder in encoders.items()
        }
        # With a cluster, ``device`` refers to the workers and may not exist in this process.
        device = self.device if client is None else "cpu"
        models = {view: encoders[view]._open_verified_model(view, device) for view in encoders}
        return encode_samples(models, X, self, cache_versions, client)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags


class SingleEncoder(BaseEncoder):
    """An encoder of one model, which a MultiViewEncoder can run beside others."""

    # The probe outputs of the saved file that this encoder was loaded from.
    _saved_probes: SavedProbes | None = None

    def set_params(self, **params: object) -> Self:
        """Set parameters, as in scikit-learn. Changing the model discards the saved probes."""
        if params.keys() - JobSettings.__annotations__.keys():
            self._saved_probes = None
        return super().set_params(**params)

    def _open_model(self, device: str) -> AbstractContextManager[Model]:
        """Return a context manager that yields the model, ready to run on ``device``."""
        raise NotImplementedError

    def _get_probe_device(self) -> str | None:
        """Return the device on which ``save`` runs the probes, or None if it cannot run them."""
        raise NotImplementedError

    def _compute_saved_probes(self) -> SavedProbes | None:
        if self._saved_probes is not None or (device := self._get_probe_device()) is None:
            return self._saved_probes
        with self._open_model(device) as model:
            return create_saved_probes(model)

    @contextmanager
    def _open_verified_model(self, view: str, device: str) -> Iterator[Model]:
        with self._open_model(device) as model:
            if self._saved_probes is not None and not has_saved_outputs(model, self._saved_probes):
                raise ValueError(
                    f"The model of view {view!r} gives other outputs than when it was saved: its "
                    "weights, code or preprocessing have changed. Restore them (for a hub model, "
                    "its revision), or create a new encoder and fit the later steps again."
                )
            yield model


class ViewsOutputMixin:
    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing: ``Views`` are not tabular. This lets ``Pipeline.set_output`` succeed."""
        return self
