"""A text gets the output that the model gives it alone, whatever its batch, form or length."""

import datasets
import pandas as pd
import polars as pl
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import Subset

from rashomon_rep.encoders import TorchEncoder, UnreadableInputError, get_encoder, inputs
from tests.encoders.conftest import TINY_CONFIG
from tests.encoders.samples import TEXTS, WORDS, assert_close

SENTENCES = [" ".join(WORDS[start:stop]) for start in (0, 3) for stop in range(4, 12)]
FIRST_TEXTS = ["the cat", "the cat", "a dog ran"]
SECOND_TEXTS = ["sat on a mat", "ran quickly", "under the tree"]
T5_CONFIG = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}


def make_tokenizer(**options):
    """Return a tokenizer that adds no special tokens and states no limit."""
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<pad>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", **options
    )


def make_classifier(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=32, **TINY_CONFIG, **options)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def save_checkpoint(model, directory):
    model.eval().save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return model


@torch.no_grad()
def compute_logits(model, tokenizer, *columns):
    rows = zip(*columns, strict=True)
    return torch.cat([model(**tokenizer(*row, return_tensors="pt")).logits for row in rows])


class UnmaskedMeanClassifier(nn.Module):
    """Ignores padding, takes no token types, and hides its backbone's limit of 16 tokens."""

    def __init__(self):
        super().__init__()
        self.backbone = make_classifier("bert", max_position_embeddings=16).bert
        self.fc = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        return self.fc(self.backbone(input_ids).last_hidden_state.mean(dim=1))


def test_last_position_pooling_matches_unbatched_logits():
    config = transformers.XLNetConfig(
        vocab_size=32, d_model=16, d_inner=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    model = transformers.XLNetForSequenceClassification(config).eval()
    tokenizer = make_tokenizer(padding_side="left")
    expected = compute_logits(model, tokenizer, SENTENCES)
    assert_close(TorchEncoder(model, tokenizer).transform(SENTENCES)["logits"], expected)


@pytest.mark.parametrize("head", [None, "score"])
def test_single_label_decoder_matches_unbatched_logits(head):
    model, tokenizer = make_classifier("gpt2", num_labels=1, pad_token_id=1), make_tokenizer()
    views = TorchEncoder(model, tokenizer, head=head).transform(SENTENCES)
    assert_close(views["logits"], compute_logits(model, tokenizer, SENTENCES))
    assert_close(model.score(torch.tensor(views["features"])).detach(), views["logits"])


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_convolutional_backbone_is_independent_of_its_batch(provider, tmp_path):
    save_checkpoint(make_classifier("convbert", embedding_size=16), tmp_path)
    encoder = get_encoder(f"{provider}:{tmp_path}")
    assert_close(encoder.transform(SENTENCES)[:1], encoder.transform(SENTENCES[:1]))


def test_unmasked_classifier_matches_unbatched_logits(bert_directory):
    model = UnmaskedMeanClassifier().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory)
    texts = [*SENTENCES, *TEXTS]
    token_ids = tokenizer(texts, truncation=True, max_length=16)["input_ids"]
    expected = torch.cat([model(torch.tensor([ids]), None) for ids in token_ids]).detach()
    assert_close(TorchEncoder(model, tokenizer).transform(texts)["logits"], expected)


@pytest.mark.parametrize("adds_batch_axis", [False, True])
def test_single_parameter_forward_receives_the_token_ids(adds_batch_axis):
    model, tokenizer = nn.Sequential(nn.EmbeddingBag(32, 8), nn.Linear(8, 3)), make_tokenizer()

    def tokenize(text):
        return tokenizer(text, return_tensors="pt")["input_ids"]

    encoder = TorchEncoder(model, tokenize if adds_batch_axis else tokenizer, modality="text")
    expected = torch.cat([model(tokenize(text)) for text in SENTENCES]).detach()
    assert_close(encoder.transform(SENTENCES)["logits"], expected)


def test_empty_text_without_special_tokens_is_one_placeholder_token():
    model, tokenizer = make_classifier("gpt2"), make_tokenizer(eos_token="<pad>")
    expected = compute_logits(model, tokenizer, ["the cat", "<pad>"])
    assert_close(TorchEncoder(model, tokenizer).transform(["the cat", ""])["logits"], expected)


def make_records(first_name, second_name):
    pairs = zip(FIRST_TEXTS, SECOND_TEXTS, strict=True)
    return [{first_name: first, second_name: second} for first, second in pairs]


@pytest.mark.parametrize(
    ("X", "column"),
    [
        (make_records("text", "text_pair"), None),
        (pd.DataFrame(make_records("text", "text_pair"), index=[2, 1, 0]), None),
        (datasets.Dataset.from_list(make_records("text", "text_pair")), None),
        (pl.DataFrame(make_records("premise", "hypothesis")), ("premise", "hypothesis")),
        (datasets.Dataset.from_list(make_records("b", "a")), ("b", "a")),
        (Subset(list(zip(FIRST_TEXTS, SECOND_TEXTS, range(3), strict=True)), range(3)), None),
    ],
)
def test_text_pair_containers_match_the_tokenizer(bert_directory, X, column):
    model, tokenizer = (
        make_classifier("bert"),
        transformers.BertTokenizer.from_pretrained(bert_directory),
    )
    expected = compute_logits(model, tokenizer, FIRST_TEXTS, SECOND_TEXTS)
    for preprocess in (tokenizer, lambda first, second: tokenizer(first, second)):
        encoder = TorchEncoder(model, preprocess, modality="text", column=column)
        assert_close(encoder.transform(X)["logits"], expected)


def test_sentence_transformer_joins_a_text_pair(bert_directory):
    encoder = get_encoder(f"sentence-transformers:{bert_directory}")
    expected = encoder.transform(list(map(" ".join, zip(FIRST_TEXTS, SECOND_TEXTS, strict=True))))
    assert_close(encoder.transform(make_records("text", "text_pair")), expected)


@pytest.mark.parametrize(
    "second_texts", [SECOND_TEXTS, ["猫坐在垫子上", "狗跑得非常快", "它在大树下面"]]
)
def test_dataset_of_two_sentences_is_not_read_as_texts_and_labels(second_texts):
    dataset = Subset(list(zip(FIRST_TEXTS, second_texts, strict=True)), range(3))
    with pytest.raises(UnreadableInputError, match="text_pair"):
        TorchEncoder(make_classifier("bert"), make_tokenizer()).transform(dataset)


def test_roberta_truncates_before_its_position_offset(tmp_path):
    model = save_checkpoint(make_classifier("roberta", max_position_embeddings=18), tmp_path)
    texts = [" ".join((WORDS * 5)[:word_count]) for word_count in (15, 16, 70)]
    for features in (
        TorchEncoder(model, make_tokenizer()).transform(texts)["features"],
        get_encoder(f"hf:{tmp_path}").transform(texts),
        get_encoder(f"sentence-transformers:{tmp_path}").transform(texts),
    ):
        assert_close(features[2], features[1])
        assert abs(features[0] - features[1]).max() > 1e-3


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("separator", [" ", " " * 300])
def test_long_text_is_truncated_without_tokenizing_all_of_it(side, separator, monkeypatch):
    model = make_classifier("bert", max_position_embeddings=16)
    tokenizer, words = make_tokenizer(truncation_side=side), WORDS * 2000
    retained_words = words[:16] if side == "right" else words[-16:]
    expected = compute_logits(model, tokenizer, [" ".join(retained_words)])
    tokenize, lengths = type(tokenizer).__call__, []

    def record_lengths(self, texts, **options):
        lengths.extend(map(len, texts))
        return tokenize(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record_lengths)
    text = separator.join(words)
    assert_close(TorchEncoder(model, tokenizer).transform([text])["logits"], expected)
    assert max(lengths) < len(text) / 10


def test_text_beyond_the_character_limit_raises(bert_directory, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_TEXT_CHARACTERS", 20_000)
    with pytest.raises(UnreadableInputError, match=r"row 1: .*limit of 20,000"):
        get_encoder(f"hf:{bert_directory}").transform(["cat", "cat " * 5001])


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_t5_encoder_without_a_token_limit_embeds_and_rejects_long_texts(provider, tmp_path):
    config = transformers.T5Config(**T5_CONFIG)
    model = save_checkpoint(transformers.T5EncoderModel(config), tmp_path)
    token_ids = make_tokenizer()(SENTENCES)["input_ids"]
    states = [model(torch.tensor([ids])).last_hidden_state.mean(dim=1) for ids in token_ids]
    encoder = get_encoder(f"{provider}:{tmp_path}")
    assert_close(encoder.transform(SENTENCES), torch.cat(states).detach())
    with pytest.raises(ValueError, match=r"8192 tokens.*model_max_length"):
        encoder.transform(["cat " * 8193])


@pytest.mark.parametrize("class_name", ["DPRQuestionEncoder", "DPRContextEncoder"])
def test_retriever_checkpoint_gives_its_pooled_output(class_name, tmp_path):
    config = transformers.DPRConfig(vocab_size=32, **TINY_CONFIG)
    model = save_checkpoint(getattr(transformers, class_name)(config), tmp_path)
    expected = model(**make_tokenizer()(["the cat"], return_tensors="pt")).pooler_output
    assert_close(get_encoder(f"hf:{tmp_path}").transform(["the cat"]), expected.detach())


def test_in_memory_sentence_transformer_is_not_modified(bert_directory):
    model = SentenceTransformer(str(bert_directory), device="cpu")
    expected = model.encode(TEXTS)
    model.train().tokenizer.padding_side = "left"
    assert_close(
        TorchEncoder(model, None, output="embedding").transform(TEXTS)["features"], expected
    )
    assert model.training
    assert model.tokenizer.padding_side == "left"
