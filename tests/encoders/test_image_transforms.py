"""The split transforms, against the providers' own."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

from rashomon_rep.encoders.image_transforms import from_image_processor, from_torchvision
from rashomon_rep.encoders.images import DecodedImage

SHAPES = [(32, 32), (20, 31), (75, 100), (101, 37), (36, 41)]


@pytest.fixture
def images(rng):
    return [Image.fromarray(rng.integers(256, size=(*one, 3), dtype=np.uint8)) for one in SHAPES]


def apply_preprocessing(preprocessing, images):
    prepared = [preprocessing.prepare_sample(DecodedImage(image)) for image in images]
    return preprocessing.finish_batch(preprocessing.collate_batch(prepared))


@pytest.mark.parametrize(
    "transform",
    [
        timm.data.create_transform(32, crop_pct=0.875, interpolation="bicubic"),
        timm.data.create_transform((3, 32, 24), crop_mode="squash", interpolation="bilinear"),
        timm.data.create_transform(32, crop_mode="border"),
        timm.data.create_transform(32, interpolation="lanczos"),
        transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]),
    ],
)
def test_torchvision_transform_is_reproduced_exactly(transform, images):
    expected = torch.stack([transform(image) for image in images])
    assert torch.equal(apply_preprocessing(from_torchvision(transform), images), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": 32}),
        ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": 32}),
        ("Siglip", {"size": {"height": 32, "width": 24}}),
        ("ViT", {"size": {"height": 32, "width": 32}, "do_normalize": False}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
    ],
)
def test_image_processor_is_reproduced_exactly(name, options, images):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    expected = [processor(image, return_tensors="pt")["pixel_values"] for image in images]
    actual = apply_preprocessing(from_image_processor(processor), images)
    assert torch.equal(actual["pixel_values"], torch.cat(expected))
