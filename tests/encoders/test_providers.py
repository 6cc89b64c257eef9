"""Each provider, loaded from a local directory, against its library."""

import json
import shutil
import sys

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from torchvision import models, transforms

from rashomon_rep.encoders import get_encoder
from tests.encoders.samples import TEXTS, assert_close, compute_cosines, make_large_photo


@pytest.fixture(autouse=True)
def disabled_gradients():
    with torch.no_grad():
        yield


def test_timm_embeddings_match_the_library(timm_directory, images):
    model = timm.create_model(f"local-dir:{timm_directory}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image) for image in [*images, make_large_photo()]]))
    actual = get_encoder(f"timm:{timm_directory}").transform([*images, make_large_photo()])
    assert_close(actual[:-1], expected[:-1])
    assert compute_cosines(actual, expected).min() > 0.99999


def test_vit_without_a_pooler_gives_its_class_token(vit_directory, images):
    images = [*images, make_large_photo()]
    inputs = transformers.AutoImageProcessor.from_pretrained(vit_directory)(
        images, return_tensors="pt"
    )
    model = transformers.ViTForImageClassification.from_pretrained(vit_directory)
    expected = model.vit(**inputs).last_hidden_state[:, 0]
    assert_close(get_encoder(f"hf:{vit_directory}").transform(images), expected)


def test_half_precision_checkpoint_runs_in_float32(vit_directory, images, tmp_path):
    shutil.copytree(vit_directory, tmp_path, dirs_exist_ok=True)
    model = transformers.ViTModel.from_pretrained(vit_directory).bfloat16()
    model.save_pretrained(tmp_path)
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt")
    expected = model.float()(**inputs).pooler_output
    assert_close(get_encoder(f"hf:{tmp_path}").transform(images), expected)


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
@pytest.mark.parametrize("prompt", [None, "query: "])
def test_text_embeddings_match_sentence_transformers(bert_directory, provider, prompt):
    texts = [*TEXTS, "cat " * 500]
    expected = SentenceTransformer(str(bert_directory), device="cpu").encode(texts, prompt=prompt)
    assert_close(
        get_encoder(f"{provider}:{bert_directory}", prompt=prompt).transform(texts), expected
    )


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_text_embedding_is_independent_of_longer_texts_in_the_batch(
    bert_directory, provider, tmp_path
):
    shutil.copytree(bert_directory, tmp_path, dirs_exist_ok=True)
    transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left").save_pretrained(
        tmp_path
    )
    encoder = get_encoder(f"{provider}:{tmp_path}")
    assert_close(encoder.transform(["the cat", "a dog " * 20])[:1], encoder.transform(["the cat"]))


def test_open_clip_embeddings_match_the_library(tmp_path, images):
    text = {"context_length": 4, "vocab_size": 8, "width": 16, "heads": 2, "layers": 1}
    vision = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "head_width": 8}
    config = {"embed_dim": 10, "vision_cfg": vision, "text_cfg": text}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(RuntimeError, match="could not be loaded"):
        get_encoder(f"open_clip:{tmp_path}").transform(images)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    batch = torch.stack([transform(image) for image in images])
    model.visual(batch)
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    expected = model.eval().encode_image(batch)
    assert_close(get_encoder(f"open_clip:{tmp_path}").transform(images), expected)


def test_open_clip_requires_a_tag_and_uses_its_activation(images, monkeypatch):
    with pytest.raises(ValueError, match=r"names no weights.*'openai'"):
        get_encoder("open_clip:ViT-B-32").transform(images)

    def raise_with_activation(**arguments):
        raise LookupError(arguments["force_quick_gelu"])

    monkeypatch.setattr(open_clip, "create_model_from_pretrained", raise_with_activation)
    with pytest.raises(LookupError, match="True"):
        get_encoder("open_clip:ViT-B-32/openai").transform(images)


def test_moco_loads_the_backbone_from_an_official_checkpoint(tmp_path, images):
    model = models.resnet18().eval()
    weights = {f"module.base_encoder.{key}": value for key, value in model.state_dict().items()}
    weights["module.predictor.0.weight"] = torch.zeros(1)
    path = tmp_path / "r-18.pth.tar"
    torch.save({"epoch": 1, "state_dict": weights}, path)
    model.fc = torch.nn.Identity()
    transform = models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    assert transform.interpolation is transforms.InterpolationMode.BILINEAR
    expected = model(torch.stack([transform(image) for image in images[:2]]))
    assert_close(get_encoder("moco:resnet18", checkpoint=path).transform(images[:2]), expected)
    with pytest.raises(ValueError, match="does not hold a resnet10t"):
        get_encoder("moco:resnet10t", checkpoint=path).transform(images)
    with pytest.raises(ValueError, match="checkpoint=path"):
        get_encoder("mocov3-resnet50").transform(images)


@pytest.mark.parametrize(
    ("provider", "directory"),
    [("timm", "timm"), ("hf", "vit"), ("hf", "bert"), ("sentence-transformers", "bert")],
)
def test_missing_weight_raises(provider, directory, request, tmp_path):
    shutil.copytree(request.getfixturevalue(f"{directory}_directory"), tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    weights = load_file(file)
    del weights[next(name for name in weights if "layer" in name and name.endswith("weight"))]
    save_file(weights, tmp_path / "fewer", metadata={"format": "pt"})
    (tmp_path / "fewer").replace(file)
    with pytest.raises((ValueError, RuntimeError), match=r"would be random|Missing key"):
        get_encoder(f"{provider}:{file.parent}").transform(["cat"])


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_directory_without_tokenizer_files_raises(bert_directory, provider, tmp_path):
    shutil.copytree(
        bert_directory, tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "voc*")
    )
    with pytest.raises(ValueError, match="no tokenizer files"):
        get_encoder(f"{provider}:{tmp_path / 'model'}").transform(TEXTS)


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_remote_code_requires_trust_remote_code(bert_directory, provider, tmp_path):
    directory = shutil.copytree(bert_directory, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.M"}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="trust_remote_code"):
        get_encoder(f"{provider}:{directory}").transform(TEXTS)
    assert not (tmp_path / "ran").exists()


def test_loading_is_silent_and_draws_no_random_numbers(
    timm_directory, vit_directory, images, capfd
):
    state, verbosity = torch.get_rng_state(), transformers.logging.get_verbosity()
    for name in (f"timm:{timm_directory}", f"hf:{vit_directory}"):
        assert get_encoder(name).transform(images).dtype == np.float32
    assert torch.equal(torch.get_rng_state(), state)
    assert transformers.logging.get_verbosity() == verbosity
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("resnet18", "timm", "vision"), ("minilm", "sentence_transformers", "text")],
)
def test_missing_extra_gives_the_install_command(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        get_encoder(name).transform(["cat"])
