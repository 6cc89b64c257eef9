"""Small images, texts and models for the encoders' tests."""

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import transforms

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "quickly",
    "and",
    "query",
    ":",
]
TEXTS = [
    "the cat sat",
    "a dog ran quickly under the tree and sat on a mat " * 3,
    "cat",
    "",
    "a mat",
]

to_tensor = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


def make_photos(image_count, size=(72, 56)):
    """Return different crops of two real photographs."""
    rng = np.random.default_rng(0)
    sources = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    corners = rng.integers(0, 200, size=(image_count, 2)).tolist()
    return [
        sources[row % 2].resize(size, box=(left, top, left + 400, top + 220))
        for row, (left, top) in enumerate(corners)
    ]


def make_large_photo():
    """Return a 1.6-megapixel image with high-frequency detail."""
    return Image.fromarray(np.tile(np.hstack(load_sample_images().images), (3, 1, 1))[:, :1279])


def save_images(images, directory):
    paths = [directory / f"{row}.png" for row in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


class Net(nn.Module):
    """A classifier of 16 x 16 images, with layers that depend on train mode."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.body = nn.Sequential(
                nn.Conv2d(3, 4, 3, stride=2),
                nn.BatchNorm2d(4),
                nn.Flatten(),
                nn.Dropout(),
                nn.Linear(196, 12),
                nn.Tanh(),
            )
            self.fc = nn.Linear(12, 3)
        self.scale = 1.0

    def forward(self, images):
        return self.fc(self.scale * self.body(images))


def record_batch_sizes(module):
    """Return a list that receives the size of each batch passed to ``module``."""
    sizes = []
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def compute_cosines(first, second):
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.vecdot(first, second) / norms


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-4, atol=2e-5)


def assert_same_views(actual, expected):
    assert actual.names == expected.names
    for name, values in expected.items():
        assert_close(actual[name], values)


def assert_cache_matches_uncached(encoder, X, cache_directory):
    """Assert that a cached job and an uncached job return the same views."""
    cached = encoder.set_params(cache_dir=cache_directory).transform(X)
    assert_same_views(cached, encoder.set_params(cache_dir=None).transform(X))


def read_files(directory):
    return {path: path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}
