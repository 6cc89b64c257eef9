"""The catalog's real architectures, loaded through the providers onto the meta device."""

import open_clip
import pytest
import timm
import torch
import transformers
from torchvision import transforms

from rashomon_rep.encoders import get_encoder, list_encoders
from rashomon_rep.encoders.images import DecodedImage
from rashomon_rep.encoders.providers import load_model
from tests.encoders.samples import make_large_photo

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
OPENAI = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
HALF_STATISTICS = ((0.5,) * 3, (0.5,) * 3)

# The resize, crop, filter and normalization of each model's published evaluation.
EVALUATION_TRANSFORMS = {
    "open-clip-rn50x4": (288, 288, "bicubic", OPENAI),
    "open-clip-rn50x64": (448, 448, "bicubic", OPENAI),
    "open-clip": (224, 224, "bicubic", OPENAI),
    "clip": (224, 224, "bicubic", OPENAI),
    "augreg-vit-b16-384": (384, 384, "bicubic", HALF_STATISTICS),
    "augreg": (248, 224, "bicubic", HALF_STATISTICS),
    "bit": (256, 224, "bilinear", HALF_STATISTICS),
    "convnext": (256, 224, "bicubic", IMAGENET),
    "swin": ((224, 224), 224, "bicubic", IMAGENET),
    "mocov3": (256, 224, "bilinear", IMAGENET),
    "resnet": (256, 224, "bilinear", IMAGENET),
}

# These keep their configuration on the hub, so it is repeated here.
HUB_MODELS = {
    "clip-vit-b32": lambda: (transformers.CLIPConfig(), transformers.CLIPImageProcessor()),
    "swin-b-22k": lambda: (
        transformers.SwinConfig(embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32]),
        transformers.ViTImageProcessor(resample=3, image_mean=IMAGENET[0], image_std=IMAGENET[1]),
    ),
}

CHECKED_WITH_WEIGHTS = ("dinov2-small", "dinov2-base", "vit-b16-21k", "siglip2-b16")
NAMES = sorted({*list_encoders(modality="image")} - {*CHECKED_WITH_WEIGHTS, "resnet18", "resnet50"})


@pytest.fixture
def meta_device_weights(name, monkeypatch):
    """Build on the meta device wherever a provider would download."""
    create_timm, create_clip = timm.create_model, open_clip.create_model

    def create_timm_model(model_name, pretrained, **options):
        with torch.device("meta"):
            model = create_timm(model_name, **options)
        assert not pretrained or model.pretrained_cfg["tag"] == model_name.partition(".")[2]
        return model

    def create_clip_model(model_name, pretrained=None, *_, require_pretrained, **options):
        assert require_pretrained
        with torch.device("meta"):
            options |= {"device": "meta", "load_weights": False}
            return create_clip(model_name, pretrained, **options)

    def load_hub_model(*_, **options):
        with torch.device("meta"):
            return transformers.AutoModel.from_config(HUB_MODELS[name]()[0]), {"missing_keys": []}

    def load_moco_checkpoint(*_, **options):
        architecture = get_encoder(name).spec.model
        if architecture in ("vit_small", "vit_base"):
            architecture += "_patch16_224"
        weights = create_timm_model(architecture, False).state_dict()
        return {f"module.base_encoder.{key}": value for key, value in weights.items()}

    monkeypatch.setattr(timm, "create_model", create_timm_model)
    monkeypatch.setattr(open_clip.factory, "create_model", create_clip_model)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **options: "unread")
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load_hub_model)
    monkeypatch.setattr(
        transformers.AutoImageProcessor, "from_pretrained", lambda *_, **__: HUB_MODELS[name]()[1]
    )
    monkeypatch.setattr(torch, "load", load_moco_checkpoint)


@pytest.fixture(scope="module")
def photo():
    return make_large_photo()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("meta_device_weights")
def test_width_and_preprocessing_match_the_published_model(name, images, photo):
    spec = get_encoder(name, checkpoint="unread" if name.startswith("moco") else None).spec
    model = load_model(spec, torch.device("meta"))
    resize, crop, interpolation, statistics = next(
        EVALUATION_TRANSFORMS[key] for key in EVALUATION_TRANSFORMS if name.startswith(key)
    )
    transform = transforms.Compose(
        [
            transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(crop),
            transforms.ToTensor(),
            transforms.Normalize(*statistics),
        ]
    )
    for image in (images[0].resize((300, 200)), photo):
        batch = model.preprocessing.collate_batch(
            [model.preprocessing.prepare_sample(DecodedImage(image))]
        )
        batch = model.preprocessing.finish_batch(batch)
        pixels = batch["pixel_values"] if isinstance(batch, dict) else batch
        pixel_errors = (pixels[0] - transform(image)).abs() * 255 * min(statistics[1])
        assert pixel_errors.max() < 2.5
        assert pixel_errors.mean() < 0.1
    batch = {"pixel_values": pixels.to("meta")} if isinstance(batch, dict) else pixels.to("meta")
    assert model.forward(model.module, batch).shape == (1, spec.width)


@pytest.mark.parametrize("name", ["moco:vit_small", "moco:vit_small_patch16_224", "moco:vit_base"])
@pytest.mark.usefixtures("meta_device_weights")
def test_moco_vision_transformers_have_12_heads(name):
    model = load_model(get_encoder(name, checkpoint="unread").spec, torch.device("meta"))
    assert {block.attn.num_heads for block in model.module.blocks} == {12}
