"""Real weights, against each provider's documented pipeline."""

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from rashomon_rep.encoders import TorchEncoder, get_encoder
from tests.encoders.samples import compute_cosines, make_large_photo, make_photos

pytestmark = pytest.mark.download

TEXTS = ["I lost my card.", "Où est ma carte ? 💳", "", "Why was I charged twice for this? " * 90]


def embed_with_timm(name, images):
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config, is_training=False)
    return model(torch.stack([transform(image) for image in images]))


def embed_with_transformers(name, images):
    model = transformers.AutoModel.from_pretrained(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    return getattr(model, "get_image_features", model)(**inputs).pooler_output


def embed_with_open_clip(name, images):
    model, _, transform = open_clip.create_model_and_transforms(name, pretrained="openai")
    return model.eval().encode_image(torch.stack([transform(image) for image in images]))


@pytest.mark.parametrize(
    ("name", "provider", "source"),
    [
        ("resnet18", embed_with_timm, "resnet18.a1_in1k"),
        ("resnet50", embed_with_timm, "resnet50.a1_in1k"),
        ("resnet50-tv", embed_with_timm, "resnet50.tv_in1k"),
        ("dinov2-small", embed_with_transformers, "facebook/dinov2-small"),
        ("dinov2-base", embed_with_transformers, "facebook/dinov2-base"),
        ("vit-b16-21k", embed_with_transformers, "google/vit-base-patch16-224-in21k"),
        ("siglip2-b16", embed_with_transformers, "google/siglip2-base-patch16-224"),
        ("open-clip-vit-b32", embed_with_open_clip, "ViT-B-32-quickgelu"),
    ],
)
def test_image_embeddings_match_the_provider(name, provider, source, tmp_path):
    paths = [tmp_path / f"{row}.jpg" for row in range(3)]
    for image, path in zip(
        [*make_photos(1, (32, 32)), *make_photos(2, (375, 500))[1:], make_large_photo()],
        paths,
        strict=True,
    ):
        image.save(path)
    with torch.no_grad():
        expected = provider(source, [Image.open(path).convert("RGB") for path in paths])
    encoder = get_encoder(name, device="cpu")
    actual = encoder.transform(paths)
    assert actual.shape == (3, encoder.spec.width)
    assert compute_cosines(actual, expected).min() > 0.9999
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), expected.norm(dim=1), rtol=5e-3)


@pytest.mark.parametrize(
    ("name", "source", "prefix"),
    [
        ("minilm", "sentence-transformers/all-MiniLM-L6-v2", ""),
        ("mpnet", "sentence-transformers/all-mpnet-base-v2", ""),
        ("e5-small", "intfloat/e5-small-v2", "query: "),
        ("hf:intfloat/e5-small-v2", "intfloat/e5-small-v2", "query: "),
        ("multilingual-minilm", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", ""),
    ],
)
def test_text_embeddings_match_sentence_transformers(name, source, prefix):
    expected = SentenceTransformer(source, device="cpu").encode([prefix + text for text in TEXTS])
    encoder = get_encoder(name, device="cpu")
    actual = encoder.transform(TEXTS)
    assert encoder.spec.width in (None, actual.shape[1])
    assert compute_cosines(actual, expected).min() > 0.9999


def test_text_classifier_matches_the_transformers_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = transformers.pipeline("text-classification", name, device="cpu")
    views = TorchEncoder(pipeline.model, pipeline.tokenizer).transform(TEXTS)
    expected = [answer["score"] for answer in pipeline(TEXTS, truncation=True)]
    actual = torch.tensor(views["logits"]).softmax(dim=1).max(dim=1).values
    np.testing.assert_allclose(actual, expected, atol=1e-4)
