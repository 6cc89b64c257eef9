"""``sentence-transformers:owner/repository`` and ``sentence-transformers:directory``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rashomon_rep._utils import import_optional
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.inputs import as_segments, is_instance_of
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.preprocessing import Preprocessing, Tokenization, tokenizer_lock
from rashomon_rep.encoders.providers.hf import (
    check_missing_weights,
    check_vocabulary,
    suppress_logging,
)
from rashomon_rep.encoders.types import ModelInputs, SentenceModel, Text

# These mix neighboring positions outside attention, so the attention mask does not hide padding.
_PADDING_SENSITIVE_TYPES = {"canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer"}


class _SentenceTokenization(Preprocessing[Text]):
    """Delegates tokenization to the model, whose pooling may need the prompt's token count."""

    modality = "text"

    def __init__(self, network: Any, prompt: str | None, tokenization: Tokenization | None) -> None:
        self.network = network
        self.prompt = prompt
        self.tokenization = tokenization
        config = getattr(network.transformers_model, "config", None)
        if getattr(config, "model_type", None) in _PADDING_SENSITIVE_TYPES:
            self.max_rows = 1

    def prepare_sample(self, sample: Text) -> str:
        text = " ".join(as_segments(sample))
        return self.tokenization.shorten_text(text) if self.tokenization else text

    def collate_batch(self, prepared: Sequence[str]) -> ModelInputs:
        options = {}
        if self.tokenization is not None:
            # Left padding would shift a text to positions that depend on its batch.
            text_options: dict[str, str | int] = {"padding_side": "right"}
            # The library's own limit ignores RoBERTa's position offset.
            max_length = self.tokenization.max_length
            if max_length is not None and max_length < self.network.max_seq_length:
                text_options["max_length"] = max_length
            options["processing_kwargs"] = {"text": text_options}
        with tokenizer_lock:
            return self.network.preprocess(list(prepared), prompt=self.prompt, **options)

    def count_tokens(self, texts: Sequence[Text]) -> list[int]:
        if self.tokenization is None:
            return super().count_tokens(texts)
        return self.tokenization.count_tokens(texts)


def load_model(spec: EncoderSpec) -> Model:
    library = import_optional("sentence_transformers", "text")
    transformers = import_optional("transformers", "text")
    with suppress_logging(transformers):
        network = library.SentenceTransformer(
            spec.model,
            device="cpu",
            revision=spec.revision,
            trust_remote_code=spec.trust_remote_code,
            model_kwargs={"dtype": "float32"},
        )
    if (backbone := network.transformers_model) is not None:
        # The library discards transformers' loading report, but loaded weights carry this flag.
        weights = backbone.named_parameters()
        missing = [name for name, weight in weights if not hasattr(weight, "_is_hf_initialized")]
        check_missing_weights(spec, missing)
        if missing:
            backbone.pooler = None
    if isinstance(network.tokenizer, transformers.PreTrainedTokenizerBase):
        check_vocabulary(spec, network.tokenizer)
    return wrap_sentence_transformer(network, spec.prompt, is_reentrant=True)


def wrap_sentence_transformer(network: Any, prompt: str | None, is_reentrant: bool) -> Model:
    """Return a model that computes what ``network.encode`` does, without modifying ``network``."""
    if prompt is None:
        prompt = network.prompts.get(network.default_prompt_name)
    tokenizer = network.tokenizer
    tokenization = None
    if is_instance_of(tokenizer, "transformers", "PreTrainedTokenizerBase"):
        tokenization = Tokenization(tokenizer, network, prompt)
    preprocessing = _SentenceTokenization(network, prompt, tokenization)
    return Model(network, preprocessing, _embed_texts, options=tokenizer, is_reentrant=is_reentrant)


def _embed_texts(network: SentenceModel, inputs: ModelInputs) -> Tensor:
    return network(inputs)["sentence_embedding"][:, : network.truncate_dim]
