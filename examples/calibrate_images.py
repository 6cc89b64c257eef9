"""Calibrate a torch classifier from directories of images.

    python examples/calibrate_images.py

The first half creates the inputs: directories of images, here scikit-learn's
handwritten digits, and a network trained on one of them. Copy ``calibrate_classifier``.
Needs the vision extra.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder, list_images
from rashomon_rep.metrics import compare_scores, max_softmax

preprocess = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])


def write_image_directories(root: Path) -> None:
    digits = load_digits()
    splits = np.random.default_rng(0).choice(["train", "val", "new"], 1200, p=[0.25, 0.3, 0.45])
    for row, split in enumerate(splits):
        directory = root / split / str(digits.target[row])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[row] * 255 / 16)).save(directory / f"{row}.png")


def train_classifier(directory: Path) -> tuple[nn.Module, list[str]]:
    torch.manual_seed(0)
    dataset = ImageFolder(directory, preprocess)
    images, labels = torch.utils.data.default_collate(list(dataset))
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU()),
        nn.Linear(64, len(dataset.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model, dataset.classes


def calibrate_classifier(model: nn.Module, class_names: list[str], root: Path) -> None:
    """``class_names`` are in the order of the model's outputs."""
    encoder = MultiViewEncoder(
        {"classifier": TorchEncoder(model, preprocess), "resnet": "resnet18"},
        cache_dir=root / "cache",
    )
    (train, _), (val, y_val), (new, y_new) = (
        list_images(root / split) for split in ("train", "val", "new")
    )
    scaler = AgreementTemperatureScaler(reference=encoder.transform(train), classes=class_names)
    pipeline = make_pipeline(encoder, scaler).fit(val, y_val)

    # With the cache, these three calls embed each new image once.
    correct = pipeline.predict(new) == np.array(y_new)
    confidence = {
        "before": max_softmax(encoder.transform(new)["logits"]),
        "after": pipeline.predict_proba(new).max(axis=1),
    }
    print(f"Accuracy on {len(new)} new images: {correct.mean():.1%}, before and after.")
    print(compare_scores(correct, confidence, metrics=["auroc", "ece"]))


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        root = Path(name)
        write_image_directories(root)
        calibrate_classifier(*train_classifier(root / "train"), root)


if __name__ == "__main__":
    main()
