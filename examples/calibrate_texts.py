"""Calibrate a torch classifier of texts.

    python examples/calibrate_texts.py

The first half creates the inputs: labeled texts, here the first paragraphs of SciPy's docstrings,
and a network that predicts their subpackage. Copy ``calibrate_classifier``.
For a transformers classifier, pass its tokenizer in place of ``count_words``.
Needs the text extra.
"""

import importlib
import inspect

import numpy as np
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import make_pipeline
from torch import nn

from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder
from rashomon_rep.metrics import compare_scores, max_softmax

CLASS_NAMES = ["integrate", "interpolate", "linalg", "ndimage", "optimize", "signal", "stats"]
VECTORIZER = HashingVectorizer(n_features=2048, alternate_sign=False)

type Split = tuple[np.ndarray, np.ndarray]


def load_splits() -> list[Split]:
    labels = {}
    for name in CLASS_NAMES:
        package = importlib.import_module(f"scipy.{name}")
        for _, member in inspect.getmembers(package, callable):
            if summary := (inspect.getdoc(member) or "").split("\n\n")[0]:
                labels[" ".join(summary.split())] = name
    texts, y = np.random.default_rng(0).permutation(list(labels.items())).T
    boundaries = [int(fraction * len(y)) for fraction in (0.4, 0.65)]
    return list(zip(np.split(texts, boundaries), np.split(y, boundaries), strict=True))


def count_words(text: str) -> torch.Tensor:
    return torch.tensor(VECTORIZER.transform([text]).toarray()[0], dtype=torch.float32)


def train_classifier(texts: np.ndarray, y: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    counts = torch.stack([count_words(text) for text in texts])
    labels = torch.tensor([CLASS_NAMES.index(name) for name in y])
    model = nn.Sequential(nn.Linear(2048, 64), nn.Tanh(), nn.Linear(64, len(CLASS_NAMES)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(counts), labels).backward()
        optimizer.step()
    return model


def calibrate_classifier(model: nn.Module, train: Split, val: Split, new: Split) -> None:
    classifier_encoder = TorchEncoder(model, count_words, modality="text")
    encoder = MultiViewEncoder({"classifier": classifier_encoder, "minilm": "minilm"})
    scaler = AgreementTemperatureScaler(reference=encoder.transform(train[0]), classes=CLASS_NAMES)
    pipeline = make_pipeline(encoder, scaler).fit(*val)

    texts, y = new
    correct = pipeline.predict(texts) == y
    confidence = {
        "before": max_softmax(classifier_encoder.transform(texts)["logits"]),
        "after": pipeline.predict_proba(texts).max(axis=1),
    }
    print(f"Accuracy on {len(y)} new texts: {correct.mean():.1%}, before and after.")
    print(compare_scores(correct, confidence, metrics=["auroc", "ece"]))


def main() -> None:
    train, val, new = load_splits()
    calibrate_classifier(train_classifier(*train), train, val, new)


if __name__ == "__main__":
    main()
