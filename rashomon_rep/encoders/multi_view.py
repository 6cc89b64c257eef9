"""The encoder that runs several models over the same samples."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, cast

from rashomon_rep.encoders.base import BaseEncoder, SingleEncoder, ViewsOutputMixin
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.inputs import is_instance_of
from rashomon_rep.encoders.pretrained import PretrainedEncoder
from rashomon_rep.encoders.registry import find_spec, list_encoders
from rashomon_rep.encoders.torch_encoder import TorchEncoder
from rashomon_rep.encoders.types import DaskClient, SamplesLike, SentenceModel
from rashomon_rep.views import CLASSIFIER_OUTPUTS, Views
lazy from rashomon_rep.encoders.prompts import PromptedEncoder

type Member = str | EncoderSpec | SingleEncoder | SentenceModel


@dataclass(eq=False, repr=False)
class MultiViewEncoder(ViewsOutputMixin, BaseEncoder):
    """Embeds the same images or texts with several models, and returns them as ``Views``.

    Each image is decoded once, and each model gets its own preprocessing.

    Parameters
    ----------
    encoders : dict or list
        Maps each view's name to a model: a name that :func:`get_encoder` knows, its result, a
        :class:`TorchEncoder` or a ``SentenceTransformer``. In a list of names, each view is named
        as its model.
    batch_size : int, optional
        The maximum number of samples per forward pass. The default depends on the device and the
        text lengths. It is halved after each GPU out-of-memory error.
    device : str, default="auto"
        ``"auto"``, ``"cpu"`` or a torch device name.
    precision : {"float32", "float16", "bfloat16"}, default="float32"
        The dtype of the forward pass. Half precision is for GPUs. Results are float32.
    cache_dir : path, optional
        Stores each finished row, so that no sample is embedded twice and a stopped job resumes.
        Results are then read-only memory maps of files in this directory.
    cache_version : str or int, optional
        Part of the cache key, as is each encoder's own. Change it to invalidate earlier rows.
    column : str or (str, str), optional
        The column that holds the samples, in a dataset or table with several candidates, or the
        two columns that hold text pairs.
    prompt : str or dict, optional
        A prefix for every text, such as ``"passage: "``, in place of each model's default prompt.
        A dict maps view names to prompts, and the other views keep theirs. ``""`` means no prefix.
    client : dask.distributed.Client, optional
        Distributes the batches over this cluster, on each worker's ``device``. Clones share the
        client. Pickles omit it, so a loaded encoder runs locally.

    Examples
    --------
    >>> encoder = MultiViewEncoder({"dino": "dinov2-small", "resnet": "resnet18"})
    >>> encoder.transform(["cat.jpg", "dog.jpg"])  # doctest: +SKIP
    Views(2 rows; dino: 384, resnet: 512)
    """

    encoders: Mapping[str, Member] | Sequence[str]
    prompt: str | Mapping[str, str] | None = field(default=None, kw_only=True)
    client: DaskClient | None = field(default=None, kw_only=True)

    def fit(self, X: SamplesLike | None = None, y: object = None) -> Self:
        """Validate ``encoders`` and ``prompt``. No model is trained or loaded."""
        _to_prompt_dict(self.prompt, list(self._resolve_members()))
        return self

    def transform(self, X: SamplesLike) -> Views:
        """Embed the samples with every model.

        Parameters
        ----------
        X : sequence or dataset of n_samples images or texts
            An image is a path, a file's bytes, a PIL image, or an array or tensor of integers in
            0..255 or floats in [0, 1]. Of a dataset's ``(sample, label)``, the sample is read.

        Returns
        -------
        Views
            A float32 array of shape (n_samples, width) for each encoder. With a
            :class:`TorchEncoder`, its view comes first and ``logits`` last.

        Raises
        ------
        UnreadableInputError
            Names the sample, and holds the rows that were finished.
        """
        members = self._resolve_members()
        for view, prompt in _to_prompt_dict(self.prompt, list(members)).items():
            members[view] = PromptedEncoder(members[view], prompt)
        return self._encode_samples(members, X, self.client)

    def _resolve_members(self) -> dict[str, SingleEncoder]:
        named_members = _to_member_dict(self.encoders).items()
        members = {view: self._to_encoder(member) for view, member in named_members}
        for view, member in members.items():
            if member.column not in (None, self.column):
                raise ValueError(
                    f"The encoder {view!r} has column={member.column!r}, but all views embed the "
                    "same samples. Pass the column to MultiViewEncoder instead."
                )
        classifiers = {
            view: member
            for view, member in members.items()
            if isinstance(member, TorchEncoder) and member.output == "both"
        }
        if len(classifiers) > 1:
            raise ValueError(
                f"At most one encoder may return logits, got {list(classifiers)}. Pass "
                "output='features' to the other TorchEncoders."
            )
        return {**classifiers, **members}

    def _to_encoder(self, member: Member) -> SingleEncoder:
        if isinstance(member, SingleEncoder):
            return member
        if is_instance_of(member, "sentence_transformers", "SentenceTransformer"):
            return TorchEncoder(member, None, output="embedding")
        return self._get_pretrained(cast("str | EncoderSpec", member))

    def _get_pretrained(self, name: str | EncoderSpec) -> PretrainedEncoder:
        """Memoize the encoder while ``name`` resolves to the same spec, so that it loads once."""
        encoders = self._pretrained_encoders
        # An unpickled encoder may hold names that are not registered in this process.
        if isinstance(name, str) and name in encoders and name not in list_encoders():
            return encoders[name]
        spec = find_spec(name)
        if name not in encoders or encoders[name].spec != spec:
            encoders[name] = PretrainedEncoder(spec)
        return encoders[name]

    @property
    def _pretrained_encoders(self) -> dict[str | EncoderSpec, PretrainedEncoder]:
        return self.__dict__.setdefault("_resolved", {})

    def __sklearn_clone__(self) -> Self:
        # copy.copy uses __getstate__, which drops the client. A client cannot be deep-copied.
        clone = super(MultiViewEncoder, copy.copy(self)).__sklearn_clone__()
        clone.__dict__.update(_resolved=self._pretrained_encoders, client=self.client)
        return clone

    def __getstate__(self) -> dict[str, object]:
        # Resolve the registered names now, since the unpickling process may not have them.
        members = self.encoders.values() if isinstance(self.encoders, Mapping) else self.encoders
        for member in members if isinstance(members, Collection) else ():
            if isinstance(member, str) and member in list_encoders():
                self._get_pretrained(member)
        return super().__getstate__() | {"client": None}


def _to_member_dict(encoders: object) -> Mapping[str, Member]:
    if isinstance(encoders, list | tuple) and all(isinstance(name, str) for name in encoders):
        if len(set(encoders)) < len(encoders):
            raise ValueError(f"encoders must not name a model twice, got {list(encoders)}.")
        encoders = {name: name for name in encoders}
    if not isinstance(encoders, Mapping) or not encoders:
        raise ValueError(
            "encoders must be a dict such as {'net': TorchEncoder(...), 'dino': 'dinov2-small'}, "
            f"or a list of names, and not empty, got {encoders!r}."
        )
    for view in encoders:
        if not isinstance(view, str) or view in CLASSIFIER_OUTPUTS:
            raise ValueError(
                f"A view's name must be a string other than 'logits' and 'proba', got {view!r}."
            )
    return encoders


def _to_prompt_dict(prompt: object, views: list[str]) -> Mapping[str, str]:
    if prompt is None:
        return {}
    prompts = prompt if isinstance(prompt, Mapping) else dict.fromkeys(views, prompt)
    if not all(isinstance(text, str) for text in prompts.values()):
        raise TypeError(
            f"prompt must be a str, a dict of view names and strings, or None, got {prompt!r}."
        )
    if unknown := [view for view in prompts if view not in views]:
        raise ValueError(f"The keys of prompt must be among the views {views}, got {unknown}.")
    return cast("Mapping[str, str]", prompts)
