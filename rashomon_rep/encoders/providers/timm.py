"""``timm:architecture.tag``, ``timm:owner/repository`` and ``timm:directory``."""

import os

from rashomon_rep._utils import import_optional
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.image_transforms import from_torchvision
from rashomon_rep.encoders.model import Model, call_module
from rashomon_rep.encoders.providers.convolutions import optimize_convolutions


def load_model(spec: EncoderSpec) -> Model:
    timm = import_optional("timm", "vision")
    name = spec.model
    if os.path.isfile(os.path.join(name, "config.json")):
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    # With num_classes=0, timm would not raise for a weight that is missing from the file.
    network = timm.create_model(name, pretrained=True)
    network.reset_classifier(0)
    config = timm.data.resolve_model_data_config(network)
    if config["input_size"][0] != 3:
        raise ValueError(f"{spec.source!r} must have 3 input channels. Wrap it in a TorchEncoder.")
    transform = timm.data.create_transform(**config, is_training=False)
    return optimize_convolutions(Model(network, from_torchvision(transform), call_module))
