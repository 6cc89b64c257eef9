"""``open_clip:architecture/tag``, ``open_clip:owner/repository`` and ``open_clip:directory``."""

import os
from types import ModuleType
from typing import Any

from torch import Tensor

from rashomon_rep._utils import import_optional
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.image_transforms import from_torchvision
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.providers.convolutions import optimize_convolutions

_TEXT_MODULE_NAMES = {"text", "text_decoder", "token_embedding", "transformer"}


def load_model(spec: EncoderSpec) -> Model:
    open_clip = import_optional("open_clip", "vision")
    options = _get_load_options(open_clip, spec.model)
    # Unlike open_clip's other factories, this one raises when it finds no weights.
    network, transform = open_clip.create_model_from_pretrained(**options)
    for name in _TEXT_MODULE_NAMES & dict(network.named_children()).keys():
        delattr(network, name)
    model = Model(network, from_torchvision(transform), _embed_images)
    return optimize_convolutions(model, network.visual)


def _get_load_options(open_clip: ModuleType, name: str) -> dict[str, object]:
    if os.path.isfile(os.path.join(name, "open_clip_config.json")):
        return {"model_name": f"local-dir:{name}"}
    architecture, _, tag = name.partition("/")
    if architecture not in open_clip.list_models():
        return {"model_name": name if ":" in name else f"hf-hub:{name}"}
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tag not in tags:
        raise ValueError(
            f"'open_clip:{name}' names no weights. Write 'open_clip:{architecture}/TAG', with one "
            f"of the tags {tags}."
        )
    # open_clip only warns if the activation differs from the one used in training.
    quick_gelu = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
    return {"model_name": architecture, "pretrained": tag, "force_quick_gelu": quick_gelu}


def _embed_images(network: Any, images: Tensor) -> Tensor:
    # Some models pool outside their image tower, so ``network.visual`` is not sufficient.
    return network.encode_image(images, normalize=False)
