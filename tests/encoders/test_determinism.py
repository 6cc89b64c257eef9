"""Random models and transforms are rejected by their behavior."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import transforms

from rashomon_rep.encoders import TorchEncoder
from tests.encoders.samples import Net, assert_same_views, record_batch_sizes, to_tensor

BLANK_IMAGES = np.zeros((2, 16, 16, 3), np.uint8)


class DropoutNet(Net):
    probability = 0.5

    def forward(self, images):
        return self.fc(nn.functional.dropout(self.body(images), self.probability))


def get_generator_states():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return (
        random.getstate(),
        numpy_state[1].tolist(),
        numpy_state[2],
        torch.get_rng_state().tolist(),
    )


def make_conditional_flip(draw):
    return lambda image: to_tensor(image).flip(2) if draw() else to_tensor(image)


PRIVATE_GENERATOR = np.random.default_rng(0)
RANDOM_TRANSFORMS = {
    "in a lambda": lambda image: to_tensor(transforms.RandomHorizontalFlip()(image)),
    "unnamed": transforms.Compose([transforms.GaussianBlur(3, (0.1, 2)), to_tensor]),
    "python": make_conditional_flip(lambda: random.random() < 0.5),
    "numpy": make_conditional_flip(lambda: np.random.rand() < 0.5),  # noqa: NPY002
    "rare": make_conditional_flip(lambda: torch.rand(1) < 0.03),
    "private generator": make_conditional_flip(lambda: PRIVATE_GENERATOR.random() < 0.5),
}


@pytest.mark.parametrize("name", RANDOM_TRANSFORMS)
def test_random_transform_raises_and_the_generators_keep_their_state(name):
    encoder = TorchEncoder(Net(), RANDOM_TRANSFORMS[name])
    states = get_generator_states()
    with pytest.raises(ValueError, match=r"preprocess .* not deterministic"):
        encoder.transform(BLANK_IMAGES)
    assert get_generator_states() == states


@pytest.mark.parametrize("is_cached", [False, True])
def test_dropout_that_ignores_eval_mode_raises(is_cached, images, cache_directory):
    encoder = TorchEncoder(
        DropoutNet(), to_tensor, cache_dir=cache_directory if is_cached else None
    )
    states = get_generator_states()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"model .* not deterministic.*dropout"):
            encoder.transform(images)
    assert get_generator_states() == states
    assert not cache_directory.exists()


def test_model_is_rechecked_only_after_a_generator_state_change(images):
    model = DropoutNet()
    model.probability = 0
    batch_sizes = record_batch_sizes(model)
    encoder = TorchEncoder(model, to_tensor)
    states = get_generator_states()
    for _ in range(3):
        encoder.transform(images)
    assert sum(batch_sizes) == 2 + 3 * len(images)
    model.probability = 0.5
    with pytest.raises(ValueError, match="not deterministic"):
        encoder.transform(images)
    assert get_generator_states() == states


def test_random_draw_that_does_not_affect_the_output_is_accepted(images):
    views = TorchEncoder(Net(), make_conditional_flip(lambda: torch.rand(1) < 0)).transform(images)
    assert_same_views(views, TorchEncoder(Net(), to_tensor).transform(images))


def test_random_text_function_raises():
    def drop_words(text):
        return torch.tensor([0, *(len(word) for word in text.split() if random.random() < 0.8)])

    encoder = TorchEncoder(nn.EmbeddingBag(20, 4), drop_words, modality="text", output="embedding")
    with pytest.raises(ValueError, match="not deterministic"):
        encoder.transform([""])
