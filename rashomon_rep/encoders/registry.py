"""The registry of named encoders."""

import dataclasses
import difflib
from fnmatch import fnmatchcase
from typing import Any

from rashomon_rep.encoders.catalog import BUILT_IN_SPECS, EncoderSpec, check_modality
from rashomon_rep.encoders.pretrained import PretrainedEncoder

_specs = dict(BUILT_IN_SPECS)


def register_encoder(
    name: str, source: str | EncoderSpec, *, overwrite: bool = False, **fields: Any
) -> EncoderSpec:
    """Register a short name for a model, for the lifetime of the process. Loads no weights.

    Parameters
    ----------
    name : str
        The new name, without a colon.
    source : str or EncoderSpec
        ``"provider:model"``, a spec, or a registered name to start from.
    overwrite : bool, default=False
        Whether the name may replace another model of that name.
    **fields
        Fields of :class:`EncoderSpec`, such as ``prompt`` or ``revision``.
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise ValueError(f"name must be a non-empty string without a colon, got {name!r}.")
    spec = dataclasses.replace(find_spec(source), **fields)
    if not overwrite and _specs.get(name, spec) != spec:
        raise ValueError(
            f"name={name!r} is already registered for {_specs[name].source!r}. Choose another "
            "name, or pass overwrite=True."
        )
    _specs[name] = spec
    return spec


def list_encoders(pattern: str = "*", *, modality: str | None = None) -> list[str]:
    """Return the registered names that match a pattern such as ``"dinov2*"``, sorted.

    ``modality`` selects the ``"image"`` or the ``"text"`` models. No provider is imported.
    """
    check_modality(modality)
    return sorted(
        name
        for name, spec in _specs.items()
        if fnmatchcase(name, pattern) and modality in (None, spec.modality)
    )


def get_encoder(name: str | EncoderSpec, **options: Any) -> PretrainedEncoder:
    """Return a scikit-learn transformer for a pretrained model. It loads on first use.

    Parameters
    ----------
    name : str or EncoderSpec
        One of :func:`list_encoders`, or a hub name or local directory after one of the prefixes
        ``timm:``, ``open_clip:``, ``hf:`` and ``sentence-transformers:``.
    **options
        Fields of :class:`EncoderSpec` and parameters of :class:`PretrainedEncoder`.

    Examples
    --------
    >>> get_encoder("dinov2-small").spec.width
    384
    """
    field_names = {field.name for field in dataclasses.fields(EncoderSpec)}
    fields = {key: options.pop(key) for key in field_names & options.keys()}
    return PretrainedEncoder(dataclasses.replace(find_spec(name), **fields), **options)


def find_spec(name: str | EncoderSpec) -> EncoderSpec:
    if isinstance(name, EncoderSpec):
        return name
    if not isinstance(name, str):
        raise TypeError(
            f"An encoder name must be a str or an EncoderSpec, got {type(name).__name__}. Wrap a "
            "torch model in TorchEncoder(model, preprocess)."
        )
    if name in _specs:
        return _specs[name]
    if ":" in name:
        return EncoderSpec(name)
    query = name.lower().rpartition("/")[2]
    matches = difflib.get_close_matches(query, _specs) + [key for key in _specs if query in key]
    suggestion = f" Did you mean {' or '.join(map(repr, list(dict.fromkeys(matches))[:4]))}?"
    raise ValueError(
        f"No encoder is named {name!r}.{suggestion if matches else ''} See list_encoders(), or put "
        "'timm:', 'open_clip:', 'hf:' or 'sentence-transformers:' before a hub name or a directory."
    )
