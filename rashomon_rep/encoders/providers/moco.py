"""MoCo v3, from a checkpoint file in the official repository's format."""

import os

import torch

from rashomon_rep._utils import import_optional
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.image_transforms import from_torchvision
from rashomon_rep.encoders.model import Model, call_module
from rashomon_rep.encoders.providers.convolutions import optimize_convolutions

_BACKBONE_PREFIX = "module.base_encoder."
_PROJECTOR_PREFIXES = (f"{_BACKBONE_PREFIX}fc.", f"{_BACKBONE_PREFIX}head.")
# From MoCo's names to timm's.
_ARCHITECTURES = frozendict(vit_small="vit_small_patch16_224", vit_base="vit_base_patch16_224")


def load_model(spec: EncoderSpec) -> Model:
    if spec.checkpoint is None:
        raise ValueError(
            "checkpoint is required for MoCo v3, got None. Download the pre-trained file from "
            "facebookresearch/moco-v3, and pass get_encoder(name, checkpoint=path)."
        )
    timm = import_optional("timm", "vision")
    path = os.path.expanduser(spec.checkpoint)
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    weights = {
        key.removeprefix(_BACKBONE_PREFIX): tensor
        for key, tensor in checkpoint.get("state_dict", checkpoint).items()
        if key.startswith(_BACKBONE_PREFIX) and not key.startswith(_PROJECTOR_PREFIXES)
    }
    architecture = _ARCHITECTURES.get(spec.model, spec.model)
    # timm's ViT-S has 6 heads. The weights have the same shapes, so loading would not raise.
    options = {"num_heads": 12} if architecture.startswith("vit_small") else {}
    network = timm.create_model(architecture, pretrained=False, num_classes=0, **options)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"checkpoint {spec.checkpoint} does not hold a {spec.model} under keys that start with "
            f"{_BACKBONE_PREFIX!r}. Pass its pre-trained file, not the linear-probe file."
        ) from error
    # The standard ImageNet evaluation: resize the short side to 256, then center-crop to 224.
    transform = timm.data.create_transform(224, crop_pct=0.875, interpolation="bilinear")
    return optimize_convolutions(Model(network, from_torchvision(transform), call_module))
