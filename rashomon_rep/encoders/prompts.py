"""Runs a loaded text model with another prompt, without loading its weights again."""

import copy
import dataclasses
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rashomon_rep.encoders.base import SingleEncoder
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.preprocessing import Preprocessing, TextFunction
from rashomon_rep.encoders.types import Preprocess

# A Model memoizes its cache key and probes, which are slow to compute and depend on the prompt.
_prompted_models: weakref.WeakKeyDictionary[Model, dict[str, Model]] = weakref.WeakKeyDictionary()


class PromptedEncoder(SingleEncoder):
    """``encoder`` with its prompt replaced, for one job.

    The saved probes are verified first, with the prompt that they were computed with.
    """

    def __init__(self, encoder: SingleEncoder, prompt: str) -> None:
        super().__init__(cache_version=encoder.cache_version)
        self.encoder = encoder
        self.prompt = prompt

    @contextmanager
    def _open_verified_model(self, view: str, device: str) -> Iterator[Model]:
        with self.encoder._open_verified_model(view, device) as model:
            if model.modality != "text":
                raise ValueError(
                    f"prompt applies only to text models, but view {view!r} embeds images. Omit it."
                )
            by_prompt = _prompted_models.setdefault(model, {})
            if self.prompt not in by_prompt:
                by_prompt[self.prompt] = dataclasses.replace(
                    model,
                    preprocessing=_replace_prompt(model.preprocessing, self.prompt),
                    settings_digest=None,
                    probe_rows={},
                )
            yield by_prompt[self.prompt]


def _replace_prompt(preprocessing: Preprocessing, prompt: str) -> Preprocessing:
    """Return a copy that holds ``prompt``, and so has another cache key."""
    if isinstance(preprocessing, TextFunction):
        return TextFunction(partial(_call_with_prompt, preprocessing.function, prompt))
    result = copy.copy(preprocessing)
    attributes = vars(result)
    attributes["prompt"] = prompt
    # A SentenceTransformer's preprocessing counts tokens with a nested one.
    if (tokenization := attributes.get("tokenization")) is not None:
        attributes["tokenization"] = _replace_prompt(tokenization, prompt)
    return result


def _call_with_prompt(function: Preprocess, prompt: str, text: str, *text_pair: str) -> object:
    return function(prompt + text, *text_pair)
