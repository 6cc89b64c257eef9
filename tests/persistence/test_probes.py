"""A loaded encoder raises at first use if its model has changed since the save."""

import pickle

import numpy as np
import pytest
import timm
import torch
from sklearn.base import clone

from rashomon_rep import load, save
from rashomon_rep.encoders import MultiViewEncoder, get_encoder
from tests.encoders.cache_samples import IMAGES, make_image_encoder, to_pixels
from tests.persistence.files import read_manifest
from tests.persistence.samples import SAMPLE_DIRECTORY


def write_model(directory, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        timm.models.save_for_hf(timm.create_model("test_resnet"), directory)


@pytest.mark.parametrize("is_used", [False, True])
def test_changed_pretrained_weights_raise(is_used, tmp_path, path):
    write_model(tmp_path / "model", 0)
    name = f"timm:{tmp_path / 'model'}"
    expected = get_encoder(name).transform(IMAGES[:2])
    encoder = MultiViewEncoder({"view": name})
    if is_used:
        encoder.transform(IMAGES[:2])
    save(encoder, path)
    np.testing.assert_array_equal(load(path).transform(IMAGES[:2])["view"], expected)

    write_model(tmp_path / "model", 1)
    loaded = load(path)
    save(loaded, path)
    for copy in (loaded, loaded, clone(loaded), pickle.loads(pickle.dumps(loaded)), load(path)):
        with pytest.raises(ValueError, match=r"'view' gives other outputs.*weights"):
            copy.transform(IMAGES[:2])
    loaded.encoders["view"].set_params(spec=get_encoder(name).spec)
    assert not np.allclose(loaded.transform(IMAGES[:2])["view"], expected)


def test_another_preprocess_in_torch_models_raises(path):
    # This model accepts only the size of the images that it has seen.
    encoder = make_image_encoder()
    expected = encoder.transform(IMAGES)["logits"]
    save(encoder, path)
    loaded = load(path, torch_models=[(encoder.model, lambda image: 1 - to_pixels(image))])
    with pytest.raises(ValueError, match="preprocessing have changed"):
        loaded.transform(IMAGES)

    loaded = load(path, torch_models=[(encoder.model, to_pixels)])
    np.testing.assert_array_equal(loaded.transform(IMAGES)["logits"], expected)
    loaded.model[3].bias.data += 1
    np.testing.assert_allclose(loaded.transform(IMAGES)["logits"], expected + 1, atol=1e-6)


def test_sample_file_probes_match():
    path = SAMPLE_DIRECTORY / "format_2" / "probed_encoder.rashomon"
    assert "probes" in read_manifest(path)["objects"][-1]
    encoder = make_image_encoder()
    loaded = load(path, torch_models=[(encoder.model, to_pixels)])
    np.testing.assert_array_equal(
        loaded.transform(IMAGES)["logits"], encoder.transform(IMAGES)["logits"]
    )


def test_save_downloads_no_model(path, monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    save(get_encoder("resnet18"), path)
    assert "probes" not in read_manifest(path)["objects"][-1]
