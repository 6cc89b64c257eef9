"""One module for each source of weights. Each has ``load_model(spec)``, which loads on the CPU."""

import importlib

import torch

from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.model import Model


def load_model(spec: EncoderSpec, device: torch.device) -> Model:
    provider = importlib.import_module(f"{__name__}.{spec.provider.replace('-', '_')}")
    # Weight initialization advances the global generator, although loading replaces the weights.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        model = provider.load_model(spec)
        model.module.eval().requires_grad_(False).to(device, torch.float32)
    if spec.modality not in (None, model.modality):
        raise ValueError(
            f"modality must be {model.modality!r} for {spec.source!r}, got {spec.modality!r}."
        )
    return model
