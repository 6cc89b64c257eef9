"""The encoder of a user-supplied torch model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

from rashomon_rep._utils import check_choice
from rashomon_rep.encoders.base import SingleEncoder, ViewsOutputMixin
from rashomon_rep.encoders.catalog import check_modality
from rashomon_rep.encoders.types import ImageSize, Preprocess, SamplesLike, TorchModule
from rashomon_rep.views import Views
lazy from rashomon_rep.encoders.model import Model
lazy from rashomon_rep.encoders.providers.user_model import wrap_user_model


@dataclass(eq=False, repr=False)
class TorchEncoder(ViewsOutputMixin, SingleEncoder):
    """Extracts a torch classifier's penultimate features and its logits, in one pass.

    The model runs in eval mode without gradients, and is not modified. Clones share it.

    Parameters
    ----------
    model : torch.nn.Module
        For example a timm, torchvision or transformers classifier.
    preprocess : callable, or a transformers image processor or tokenizer
        A callable turns one RGB PIL image, or one string, into a tensor or a dict of tensors. Pass
        the evaluation transform, not the random one used in training. Several threads call an
        image transform at once. For a text pair, a callable receives two strings.
    head : str, optional
        The name of the submodule whose input is the features, such as ``"fc"``. By default, the
        linear layer that computes the logits. Required if the model returns the outputs of several
        heads.
    modality : {"image", "text"}, optional
        By default text if ``preprocess`` is a tokenizer, and otherwise image.
    output : {"both", "features", "embedding"}, default="both"
        ``"features"`` omits the logits. ``"embedding"`` is for a model with no head, whose
        own output is the features.
    batch_size, device, precision, cache_dir, cache_version, column
        As in :class:`MultiViewEncoder`, whose own settings apply when this is one of its encoders.
    """

    model: TorchModule
    preprocess: Preprocess | None
    _: KW_ONLY
    head: str | None = None
    modality: str | None = None
    output: str = "both"
    # The model and preprocess that last passed the determinism check, and their Model.sample_size.
    _last_checked: tuple[object, object, ImageSize] = field(default=(None, None, None), init=False)

    def transform(self, X: SamplesLike) -> Views:
        """Return ``features`` of shape (n_samples, width) and ``logits`` (n_samples, n_classes)."""
        return self._encode_samples({"features": self}, X)

    @contextmanager
    def _open_model(self, device: str) -> Iterator[Model]:
        check_choice("output", self.output, ("both", "features", "embedding"))
        check_modality(self.modality)
        settings = (self.head, self.modality, self.output, device)
        with wrap_user_model(self.model, self.preprocess, *settings) as model:
            if self._last_checked[0] is self.model and self._last_checked[1] is self.preprocess:
                model.is_deterministic = True
                model.sample_size = self._last_checked[2]
            yield model
        if model.is_deterministic:
            self._last_checked = (self.model, self.preprocess, model.sample_size)

    @contextmanager
    def _open_verified_model(self, view: str, device: str) -> Iterator[Model]:
        with super()._open_verified_model(view, device) as model:
            # The weights are in memory, and the user may train them after this first check.
            self._saved_probes = None
            yield model

    def _get_probe_device(self) -> str | None:
        if self.preprocess is None and not hasattr(self.model, "tokenizer"):
            return None
        devices = {str(weight.device) for weight in self.model.parameters()}
        return devices.pop() if len(devices) == 1 else "auto"

    def __sklearn_clone__(self) -> Self:
        return copy.copy(self)
