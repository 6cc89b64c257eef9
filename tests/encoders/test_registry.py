import dataclasses
import pickle
import subprocess
import sys

import pytest

from rashomon_rep.encoders import (
    MultiViewEncoder,
    get_encoder,
    list_encoders,
    register_encoder,
    registry,
)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_specs", dict(registry._specs))


def test_list_encoders_and_get_encoder_import_no_provider():
    program = """
import sys
from rashomon_rep.encoders import MultiViewEncoder, get_encoder, list_encoders
[get_encoder(name) for name in list_encoders()]
MultiViewEncoder(["dinov2-small", "hf:a/b"]).fit(["a.jpg"])
heavy = "torch timm open_clip transformers sentence_transformers PIL huggingface_hub".split()
print([name for name in heavy if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_list_encoders_filters_by_pattern_and_modality():
    assert list_encoders("dinov2*") == ["dinov2-base", "dinov2-small"]
    assert list_encoders(modality="text") == ["e5-small", "minilm", "mpnet", "multilingual-minilm"]
    assert len(list_encoders(modality="image")) == 6 + 23 + 3


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [("dinov2_small", "dinov2-small"), ("facebook/dinov2-base", "dinov2-base"), ("CLIP", "clip-")],
)
def test_unknown_name_error_suggests_close_matches(name, suggestion):
    with pytest.raises(ValueError, match=f"Did you mean '{suggestion}"):
        get_encoder(name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("keras:resnet", {}, "provider among"),
        ("hf:", {}, "provider:model"),
        ("resnet18", {"revision": "main"}, "revision does not apply"),
        ("minilm", {"trust_remote_code": "no"}, "True or False"),
    ],
)
def test_invalid_spec_raises(name, options, message):
    with pytest.raises(ValueError, match=message):
        get_encoder(name, **options)


def test_specs_are_immutable_and_options_do_not_modify_the_registry():
    encoder = get_encoder("minilm", prompt="topic: ", batch_size=3)
    assert (encoder.spec.prompt, encoder.batch_size) == ("topic: ", 3)
    assert get_encoder("minilm").spec.prompt is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        encoder.spec.width = 1


def test_e5_prompt_is_the_default_for_every_provider():
    for name in ("e5-small", "hf:intfloat/e5-base-v2", "sentence-transformers:intfloat/e5-large"):
        assert get_encoder(name).spec.prompt == "query: "
    assert get_encoder("e5-small", prompt="").spec.prompt == ""


def test_replacing_a_name_requires_overwrite():
    register_encoder("mine", "hf:a/b")
    register_encoder("mine", "hf:a/b")
    with pytest.raises(ValueError, match="overwrite=True"):
        register_encoder("mine", "hf:a/c")
    register_encoder("mine", "hf:a/c", overwrite=True)
    assert get_encoder("mine").spec.source == "hf:a/c"


def test_pickle_works_where_its_name_is_not_registered(timm_directory, images):
    register_encoder("mine", f"timm:{timm_directory}")
    saved = pickle.dumps(MultiViewEncoder(["mine"]))
    del registry._specs["mine"]
    assert pickle.loads(saved).transform(images[:1]).names == ("mine",)


def test_overwritten_name_loads_the_new_model(timm_directory, vit_directory, images):
    register_encoder("mine", f"timm:{timm_directory}")
    encoder = MultiViewEncoder(["mine"])
    assert encoder.transform(images[:1]).shape_of("mine") == (1, 96)
    register_encoder("mine", f"hf:{vit_directory}", overwrite=True)
    assert encoder.transform(images[:1]).shape_of("mine") == (1, 16)
