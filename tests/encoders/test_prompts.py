"""MultiViewEncoder's prompt, against models that receive the prefixed texts."""

import pickle

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sklearn.base import clone

from rashomon_rep import load, save
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder, get_encoder, providers
from tests.encoders.samples import TEXTS, assert_close

PROMPT = "the cat "
PREFIXED_TEXTS = [PROMPT + text for text in TEXTS]


def count_letters(*segments):
    return torch.tensor([float(segment.count(letter)) for segment in segments for letter in "at"])


@pytest.fixture(params=["hf", "sentence-transformers", "instance", "tokenizer", "function"])
def member(request, bert_directory):
    match request.param:
        case "instance":
            return SentenceTransformer(str(bert_directory), device="cpu")
        case "tokenizer":
            model = transformers.BertForSequenceClassification.from_pretrained(bert_directory)
            return TorchEncoder(model, transformers.AutoTokenizer.from_pretrained(bert_directory))
        case "function":
            layer = torch.nn.Linear(2, 3)
            return TorchEncoder(layer, count_letters, modality="text", output="embedding")
    return get_encoder(f"{request.param}:{bert_directory}")


def test_each_prompt_has_its_own_embeddings_and_cache_rows(member, cache_directory, embedded_rows):
    encoder = MultiViewEncoder({"a": member})
    expected = {None: encoder.transform(TEXTS)["a"], PROMPT: encoder.transform(PREFIXED_TEXTS)["a"]}
    embedded_rows.clear()
    for prompt in [None, PROMPT, None, PROMPT]:
        encoder.set_params(prompt=prompt, cache_dir=cache_directory)
        assert_close(encoder.transform(TEXTS)["a"], expected[prompt])
    assert len(embedded_rows) == 2 * len(TEXTS)
    assert len(list(cache_directory.glob("v*/*/0"))) == 2


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_prompt_replaces_the_default_of_the_named_views_and_loads_no_weights(
    provider, bert_directory, monkeypatch
):
    plain = get_encoder(f"{provider}:{bert_directory}")
    with_default = get_encoder(plain.spec, prompt="a dog ")
    expected = {
        "a": plain.transform(PREFIXED_TEXTS),
        "b": plain.transform(TEXTS),
        "c": with_default.transform(TEXTS),
    }
    monkeypatch.delattr(providers, "load_model")
    encoder = MultiViewEncoder(dict.fromkeys("abc", with_default), prompt={"a": PROMPT, "b": ""})
    for view, actual in encoder.transform(TEXTS).items():
        assert_close(actual, expected[view])


def test_prompt_precedes_only_the_first_text_of_a_pair():
    member = TorchEncoder(torch.nn.Identity(), count_letters, modality="text", output="embedding")
    encoder = MultiViewEncoder({"a": member}, prompt="aaa")
    assert encoder.transform([{"text": "t", "text_pair": "a"}])["a"].tolist() == [[3, 1, 1, 0]]


@pytest.mark.parametrize("prompt", [PROMPT, {"a": PROMPT}])
def test_prompt_survives_save_pickle_and_clone(prompt, bert_directory, tmp_path):
    encoder = MultiViewEncoder({"a": f"hf:{bert_directory}"})
    expected = encoder.transform(PREFIXED_TEXTS)["a"]
    encoder.set_params(prompt=prompt).transform(TEXTS)
    save(encoder, path := tmp_path / "encoder.rashomon")
    for restored in [load(path), pickle.loads(pickle.dumps(encoder)), clone(encoder)]:
        assert restored.prompt == prompt
        assert_close(restored.transform(TEXTS)["a"], expected)
    assert_close(load(path).set_params(prompt=None).transform(PREFIXED_TEXTS)["a"], expected)


def test_invalid_prompts_raise(timm_directory, images):
    with pytest.raises(ValueError, match=r"among the views \['minilm'\], got \['e5'\]"):
        MultiViewEncoder(["minilm"], prompt={"e5": "query: "}).fit()
    with pytest.raises(TypeError, match="prompt must be a str"):
        MultiViewEncoder(["minilm"], prompt=["query: "]).fit()
    with pytest.raises(ValueError, match="view 'a' embeds images"):
        MultiViewEncoder({"a": f"timm:{timm_directory}"}, prompt="query: ").transform(images)
