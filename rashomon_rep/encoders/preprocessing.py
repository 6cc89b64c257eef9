"""Converts samples to the tensors that a model takes as input."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rashomon_rep._utils import reset_after_fork
from rashomon_rep.encoders.inputs import as_segments
from rashomon_rep.encoders.types import Preprocess, Text, Tokenizer
lazy from rashomon_rep.encoders.images import DecodedImage

# Attention memory is quadratic in the token count: 3 GB for each layer of 12 heads at this count.
_MAX_UNTRUNCATED_TOKENS = 8192
# Truncating a text inside a word changes at most about this many tokens at the boundary.
_BOUNDARY_TOKENS = 128
_MAX_CHARACTERS_PER_TOKEN = 16

# A tokenizer stores each call's options as mutable state.
tokenizer_lock = reset_after_fork(threading.Lock())


class Preprocessing[Sample]:
    """Prepares samples one at a time, and collates those of one shape into a batch."""

    modality: str
    max_rows: int | None = None

    def prepare_sample(self, sample: Sample) -> object:
        raise NotImplementedError

    def collate_batch(self, prepared: Sequence[Any]) -> Any:
        if isinstance(prepared[0], Mapping):
            return {key: self.collate_batch([row[key] for row in prepared]) for key in prepared[0]}
        return torch.stack(list(map(torch.as_tensor, prepared)))

    def finish_batch(self, inputs: Any) -> Any:
        """Return the model's input, from a collated batch that is on its device."""
        return inputs

    def count_tokens(self, texts: Sequence[Text]) -> list[int]:
        """Return the approximate token count of each text."""
        return [sum(map(len, as_segments(text))) // 4 + 1 for text in texts]


class ImageFunction(Preprocessing["DecodedImage"]):
    """A function of one PIL image."""

    modality = "image"

    def __init__(self, function: Preprocess) -> None:
        self.function = function

    def prepare_sample(self, sample: DecodedImage) -> object:
        # The function may modify the image in place, and the other models share it.
        return _to_single_sample(self.function(sample.image.copy()))


class TextFunction(Preprocessing[Text]):
    """A function of one string, or of a text pair. Only results of one shape share a batch."""

    modality = "text"

    def __init__(self, function: Preprocess) -> None:
        self.function = function

    def prepare_sample(self, sample: Text) -> object:
        with tokenizer_lock:
            return _drop_token_batch_axis(_to_single_sample(self.function(*as_segments(sample))))


class Tokenization(Preprocessing[Text]):
    """A transformers tokenizer for ``network``.

    Only texts with equal token counts share a batch. Padding would change the output of any model
    that pools the last position or ignores the attention mask.
    """

    modality = "text"

    def __init__(self, tokenizer: Tokenizer, network: nn.Module, prompt: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.prompt = prompt
        configs = [getattr(module, "config", None) for module in network.modules()]
        self.max_length = _get_token_limit(tokenizer, network, configs)
        self.has_attention = any(hasattr(config, "num_attention_heads") for config in configs)
        # A decoder's classification head rejects batches unless it has a pad_token_id.
        if any(
            type(module).__name__.endswith("ForSequenceClassification")
            and getattr(getattr(module, "config", None), "pad_token_id", 0) is None
            for module in network.modules()
        ):
            self.max_rows = 1

    def prepare_sample(self, sample: Text) -> dict[str, list[int]]:
        tokens = self._tokenize_texts([sample])
        if not tokens["input_ids"][0]:
            # No model accepts zero tokens, which GPT-2's tokenizer returns for "".
            tokenizer = self.tokenizer
            placeholder = tokenizer.bos_token or tokenizer.eos_token or tokenizer.unk_token
            tokens = self._tokenize_texts([placeholder or tokenizer.pad_token])
        return {name: rows[0] for name, rows in tokens.items()}

    def collate_batch(self, prepared: Sequence[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        return {
            name: torch.from_numpy(np.array([tokens[name] for tokens in prepared], np.int64))
            for name in prepared[0]
        }

    def count_tokens(self, texts: Sequence[Text]) -> list[int]:
        token_counts = [len(ids) for ids in self._tokenize_texts(texts)["input_ids"]]
        is_unbounded = self.has_attention and self.max_length is None
        if is_unbounded and max(token_counts) > _MAX_UNTRUNCATED_TOKENS:
            raise ValueError(
                f"The text {texts[int(np.argmax(token_counts))]!r:.60} has more than "
                f"{_MAX_UNTRUNCATED_TOKENS} tokens, and the model states no limit at which to "
                "truncate it. Set the tokenizer's model_max_length, or split the text."
            )
        return token_counts

    def shorten_text(self, text: str) -> str:
        """Drop characters that truncation would discard, since each costs memory to tokenize."""
        if self.max_length is None and not self.has_attention:
            return text
        token_count = (self.max_length or _MAX_UNTRUNCATED_TOKENS) + _BOUNDARY_TOKENS
        length = token_count * _MAX_CHARACTERS_PER_TOKEN
        while length < len(text):
            window = text[-length:] if self.tokenizer.truncation_side == "left" else text[:length]
            if len(self._call_tokenizer([window], token_count)["input_ids"][0]) == token_count:
                return window
            length *= 4
        return text

    def _tokenize_texts(self, texts: Sequence[Text]) -> Mapping[str, list[list[int]]]:
        inputs: list[str | tuple[str, ...]] = []
        for text in texts:
            first, *second = map(self.shorten_text, as_segments(text))
            first = (self.prompt or "") + first
            inputs.append((first, *second) if second else first)
        return self._call_tokenizer(inputs, self.max_length)

    def _call_tokenizer(
        self, texts: Sequence[str | tuple[str, ...]], max_length: int | None
    ) -> Mapping[str, list[list[int]]]:
        with tokenizer_lock:
            return self.tokenizer(texts, truncation=max_length is not None, max_length=max_length)


def _get_token_limit(
    tokenizer: Tokenizer, network: nn.Module, configs: Sequence[object]
) -> int | None:
    """Return the maximum token count of the tokenizer and of every backbone in ``network``."""
    limits = [getattr(config, "max_position_embeddings", None) for config in configs]
    for module in network.modules():
        positions = getattr(module, "position_embeddings", None)
        # RoBERTa and its derivatives start their position indices at padding_idx + 1.
        if isinstance(positions, nn.Embedding) and hasattr(module, "padding_idx"):
            limits.append(positions.num_embeddings - (positions.padding_idx or -1) - 1)
    # A tokenizer with no limit reports 1e30, and XLNet reports -1.
    limits.append(tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < 1e9), default=None)


def get_shape_key(prepared: object) -> Hashable:
    """Return a key that is equal for samples that can be collated into one batch."""
    if isinstance(prepared, Mapping):
        return tuple(get_shape_key(value) for value in prepared.values())
    return len(prepared) if isinstance(prepared, list) else getattr(prepared, "shape", None)


def _drop_token_batch_axis(prepared: object) -> object:
    """Turn token ids of shape (1, n_tokens), as CLIP's tokenizers return, into (n_tokens,)."""
    if isinstance(prepared, Mapping):
        return {name: _drop_token_batch_axis(value) for name, value in prepared.items()}
    tensor = torch.as_tensor(prepared)
    is_batch = tensor.ndim == 2 and len(tensor) == 1 and not tensor.is_floating_point()
    return tensor[0] if is_batch else tensor


def _to_single_sample(prepared: Any) -> object:
    """Validate the result of ``preprocess``, and drop the batch axis that transformers adds."""
    if not isinstance(prepared, Mapping) and not hasattr(prepared, "shape"):
        raise TypeError(
            f"preprocess must return a tensor or a dict of tensors, got {type(prepared).__name__}. "
            "End a torchvision pipeline with ToTensor() or Normalize()."
        )
    type_name = type(prepared).__name__
    is_token_batch = type_name == "BatchEncoding" and np.ndim(prepared["input_ids"]) == 2
    if is_token_batch or type_name == "BatchFeature":
        return {key: values[0] for key, values in prepared.items()}
    is_one_image = getattr(prepared, "ndim", 0) == 4 and len(prepared) == 1
    return prepared[0] if is_one_image else prepared
