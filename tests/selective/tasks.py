"""Small classification tasks on raw inputs, with an estimator of every kind. All are seeded."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from rashomon_rep import SelectiveClassifier
from rashomon_rep.encoders import TorchEncoder

CLASSES = np.array(["billing", "login", "refund", "shipping"])
WORDS_PER_TOPIC = 30
# The last topic belongs to no class.
WORDS = [f"{topic}{index}" for topic in [*CLASSES, "weather"] for index in range(WORDS_PER_TOPIC)]
WORD_IDS = {word: index for index, word in enumerate(WORDS)}
WORDS_PER_TEXT = 8


class Split(NamedTuple):
    X: object
    y: np.ndarray


class Task(NamedTuple):
    pool: Split
    calibration: Split
    new: Split


def split_task(X, y):
    rows = getattr(X, "iloc", X)
    return Task(*(Split(rows[a:b], y[a:b]) for a, b in [(0, 200), (200, 440), (440, 500)]))


def make_texts(count, seed, topic_fraction=0.45):
    rng = np.random.default_rng(seed)
    targets = rng.integers(len(CLASSES), size=count)
    shape = count, WORDS_PER_TEXT
    is_on_topic = rng.random(shape) < topic_fraction
    topics = np.where(is_on_topic, targets[:, None], rng.integers(len(CLASSES), size=shape))
    word_ids = topics * WORDS_PER_TOPIC + rng.integers(WORDS_PER_TOPIC, size=shape)
    return Split([" ".join(WORDS[index] for index in row) for row in word_ids], CLASSES[targets])


def make_ood_texts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS[-WORDS_PER_TOPIC:], WORDS_PER_TEXT)) for _ in range(count)]


def to_word_ids(text):
    return torch.tensor([WORD_IDS.get(word, len(WORDS)) for word in text.split()] or [len(WORDS)])


def make_word_vectors():
    vectors = np.random.default_rng(0).normal(0, 0.15, (len(WORDS) + 1, 24))
    vectors[np.arange(len(vectors)), np.arange(len(vectors)) // WORDS_PER_TOPIC] += 1
    return torch.tensor(vectors, dtype=torch.float32)


def make_word_encoder():
    """Return a foundation model that knows the topic of every word."""
    model = nn.EmbeddingBag.from_pretrained(make_word_vectors())
    return TorchEncoder(model, to_word_ids, modality="text", output="embedding")


TEXT_TASK = split_task(*make_texts(500, seed=0))


def make_vectorizer():
    """Return a vectorizer that knows half of the words, so that its classifier makes errors."""
    return TfidfVectorizer(vocabulary=WORDS[::2])


@functools.cache
def fit_text_pipeline():
    return make_pipeline(make_vectorizer(), LogisticRegression(alpha=0.1)).fit(*TEXT_TASK.pool)


def predict_labels(texts):
    return fit_text_pipeline().predict(texts).tolist()


def make_text_model(estimator=None, **parameters):
    estimator = FrozenEstimator(fit_text_pipeline()) if estimator is None else estimator
    parameters = {"reference": TEXT_TASK.pool.X} | parameters
    return SelectiveClassifier(estimator, {"words": make_word_encoder()}, **parameters)


def make_table_task():
    rng = np.random.default_rng(1)
    texts, y = make_texts(500, seed=1)
    amounts = 1000 * (np.searchsorted(CLASSES, y) + rng.normal(0, 2, len(y)))
    columns = {"text": texts, "amount": amounts, "channel": rng.choice(["mail", "chat"], len(y))}
    return split_task(pd.DataFrame(columns, index=[f"T-{row}" for row in range(len(y))]), y)


def fit_table_pipeline(pool, text_column="text"):
    columns = make_column_transformer(
        (make_vectorizer(), text_column),
        (StandardScaler(), ["amount"]),
        (OneHotEncoder(), ["channel"]),
    )
    return make_pipeline(columns, LogisticRegression()).fit(*pool)


def make_templates():
    return np.random.default_rng(0).normal(size=(len(CLASSES), 4 * 4 * 3))


def make_image_task(directory):
    rng = np.random.default_rng(2)
    targets = rng.integers(len(CLASSES), size=500)
    pixels = 128 + 12 * make_templates()[targets] + rng.normal(0, 25, (500, 48))
    paths = [directory / f"photo-{row}.png" for row in range(500)]
    for image, path in zip(pixels.clip(0, 255).astype(np.uint8), paths, strict=True):
        Image.fromarray(image.reshape(4, 4, 3)).save(path)
    return split_task(paths, targets)


def to_centered_pixels(image):
    return torch.from_numpy(np.array(image)).flatten() / 64 - 2


def make_linear_layer(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
    return layer


def make_image_classifier():
    """Return a model that reads only 12 of an image's 48 values."""
    layers = map(make_linear_layer, [np.eye(12, 48), make_templates()[:, :12]])
    return TorchEncoder(nn.Sequential(*layers), to_centered_pixels)


def make_pixel_encoder():
    return TorchEncoder(make_linear_layer(np.eye(48)), to_centered_pixels, output="embedding")


def train_bert(directory):
    """Save a one-layer BERT with its tokenizer, before and after a few steps on the pool."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=32,
        # In another order than the sorted classes.
        id2label=dict(enumerate(CLASSES[::-1].tolist())),
    )
    inputs = tokenizer(TEXT_TASK.pool.X, return_tensors="pt")
    targets = torch.tensor(len(CLASSES) - 1 - np.searchsorted(CLASSES, TEXT_TASK.pool.y))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(config).eval()
    model.bert.embeddings.word_embeddings.weight.data[5:] = make_word_vectors()[:-1]
    model.bert.save_pretrained(directory / "untrained")
    tokenizer.save_pretrained(directory / "untrained")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        optimizer.zero_grad()
        model(**inputs, labels=targets).loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def load_bert_pipeline(directory, **options):
    import transformers

    return transformers.pipeline("text-classification", str(directory), device="cpu", **options)
