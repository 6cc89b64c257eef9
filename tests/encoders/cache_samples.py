"""The models and inputs of the sample caches in ``cache_formats``.

``python -m tests.encoders.cache_samples DIRECTORY`` writes the sample of the installed release.
The sample of a released format never changes. ``v2`` was written by commit 78e0157 on Python 3.11.
The source of ``to_pixels`` and ``to_codes`` is part of the ``v3`` keys, so do not edit them.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rashomon_rep.encoders import TorchEncoder

CACHE_DIRECTORY = Path(__file__).parent / "cache_formats"
IMAGES = (np.arange(50 * 48) ** 2 % 251).astype(np.uint8).reshape(50, 4, 4, 3)
TEXTS = [f"text {number}" + " and more" * 5 * (number == 22) for number in range(50)]


def set_weights(model):
    """Use exact values, which depend on no random generator."""
    for weight in model.parameters():
        weight.data = ((torch.arange(weight.numel()) ** 2 % 23 - 11) / 32).reshape(weight.shape)
    return model


def to_pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def make_image_encoder(preprocess=to_pixels, **options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 6), nn.Tanh(), nn.Linear(6, 3))
    return TorchEncoder(set_weights(model), preprocess, device="cpu", **options)


def make_text_encoder(max_length=100, **options):
    def to_codes(text):
        return torch.tensor(list(text.encode()[:max_length]))

    model = nn.Sequential(nn.EmbeddingBag(256, 6), nn.Linear(6, 3))
    return TorchEncoder(set_weights(model), to_codes, modality="text", device="cpu", **options)


def write_sample_cache(directory):
    make_image_encoder(cache_dir=directory).transform(IMAGES)
    make_text_encoder(cache_dir=directory).transform(TEXTS)
    for results in list(Path(directory).rglob("results")):
        shutil.rmtree(results)


if __name__ == "__main__":
    write_sample_cache(sys.argv[1])
