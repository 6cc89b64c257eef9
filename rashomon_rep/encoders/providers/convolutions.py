"""Optimizations of a convolutional network that preserve its output."""

import itertools

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from rashomon_rep.encoders._cache.key import hash_weights
from rashomon_rep.encoders.model import Model

# In these, a batch norm that is declared directly after a convolution is applied to its output.
_FOLDABLE_CLASSES = {
    "timm.models.resnet.ResNet",
    "timm.models.resnet.BasicBlock",
    "timm.models.resnet.Bottleneck",
    "open_clip.modified_resnet.ModifiedResNet",
    "open_clip.modified_resnet.Bottleneck",
    "torch.nn.modules.container.Sequential",
}


def optimize_convolutions(model: Model, network: nn.Module | None = None) -> Model:
    """Fold a ResNet's batch norms into its convolutions, and use the channels-last layout.

    ``network`` is the part of ``model.module`` to rewrite, by default all of it.
    """
    network = model.module if network is None else network
    if _is_foldable(network.eval()):
        # Folded weights depend on the rounding of this processor and this release of torch.
        model.weights_digest = hash_weights(model.module)
        for block in list(filter(_is_foldable, network.modules())):
            children = list(block.named_children())
            for (name, layer), (next_name, norm) in itertools.pairwise(children):
                if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(block, name, fuse_conv_bn_eval(layer, norm))
                    setattr(block, next_name, nn.Identity())
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return model


def _is_foldable(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _FOLDABLE_CLASSES
