"""The specification of a pretrained model, and the built-in model names."""

import os
import re
from dataclasses import dataclass

from rashomon_rep._utils import FilePath, check_choice

# The optional fields of a spec that each provider supports.
_PROVIDER_OPTIONS = frozendict(
    timm=(),
    open_clip=(),
    hf=("prompt", "revision", "trust_remote_code"),
    moco=("checkpoint",),
) | {"sentence-transformers": ("prompt", "revision", "trust_remote_code")}

_E5_MODELS = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?")


def check_modality(modality: str | None) -> None:
    if modality is not None:
        check_choice("modality", modality, ("image", "text"))


@dataclass(frozen=True)
class EncoderSpec:
    """An immutable description of a pretrained model. Creating one loads no weights.

    Parameters
    ----------
    source : str
        ``"provider:model"``, where the model is a hub name or a local directory.
    modality : {"image", "text"}, optional
        The input type. By default it is inferred from the model's files.
    width : int, optional
        The embedding dimension, if it is known without loading the model.
    prompt : str, optional
        A prefix for every text. By default ``"query: "`` for E5, else the model's default prompt.
    revision : str, optional
        A branch, tag or commit on the hub.
    checkpoint : path, optional
        The weights file, for MoCo v3.
    trust_remote_code : bool, default=False
        Whether Python code in the model's repository may run.
    """

    source: str
    modality: str | None = None
    width: int | None = None
    prompt: str | None = None
    revision: str | None = None
    checkpoint: FilePath | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.provider not in _PROVIDER_OPTIONS or not self.model:
            raise ValueError(
                "source must be 'provider:model' with a provider among "
                f"{list(_PROVIDER_OPTIONS)}, as in 'hf:facebook/dinov2-small', got {self.source!r}."
            )
        check_modality(self.modality)
        if not isinstance(self.trust_remote_code, bool):
            raise ValueError(
                f"trust_remote_code must be True or False, got {self.trust_remote_code!r}."
            )
        for option in ("prompt", "revision", "checkpoint", "trust_remote_code"):
            if getattr(self, option) and option not in _PROVIDER_OPTIONS[self.provider]:
                raise ValueError(f"{option} does not apply to {self.source!r}. Omit it.")
        if self.modality is None and self.provider != "hf":
            is_text_model = self.provider == "sentence-transformers"
            object.__setattr__(self, "modality", "text" if is_text_model else "image")
        # E5 was trained with this prefix on every input, but its configuration does not declare it.
        if self.prompt is None and _E5_MODELS.fullmatch(self.model):
            object.__setattr__(self, "prompt", "query: ")

    @property
    def provider(self) -> str:
        """The part of ``source`` before the colon."""
        return self.source.partition(":")[0]

    @property
    def model(self) -> str:
        """The part of ``source`` after the colon."""
        return os.path.expanduser(self.source.partition(":")[2])


# Each name's source and width.
_IMAGE_MODELS = {
    # Small enough for a laptop.
    "dinov2-small": ("hf:facebook/dinov2-small", 384),
    "resnet18": ("timm:resnet18.a1_in1k", 512),
    "resnet50": ("timm:resnet50.a1_in1k", 2048),
    # The neighborhood-agreement paper's six models.
    "clip-vit-b32": ("hf:openai/clip-vit-base-patch32", 512),
    "dinov2-base": ("hf:facebook/dinov2-base", 768),
    "vit-b16-21k": ("hf:google/vit-base-patch16-224-in21k", 768),
    "swin-b-22k": ("hf:microsoft/swin-base-patch4-window7-224-in22k", 1024),
    "siglip2-b16": ("hf:google/siglip2-base-patch16-224", 768),
    "convnext-b-22k": ("timm:convnext_base.fb_in22k", 1024),
    # The latent-agreement paper's 23 models.
    "open-clip-rn50": ("open_clip:RN50-quickgelu/openai", 1024),
    "open-clip-rn101": ("open_clip:RN101-quickgelu/openai", 512),
    "open-clip-rn50x4": ("open_clip:RN50x4-quickgelu/openai", 640),
    "open-clip-rn50x64": ("open_clip:RN50x64-quickgelu/openai", 1024),
    "open-clip-vit-b32": ("open_clip:ViT-B-32-quickgelu/openai", 512),
    "open-clip-vit-b16": ("open_clip:ViT-B-16-quickgelu/openai", 512),
    "open-clip-vit-l14": ("open_clip:ViT-L-14-quickgelu/openai", 768),
    "augreg-vit-s16-1k": ("timm:vit_small_patch16_224.augreg_in1k", 384),
    "augreg-vit-b16-1k": ("timm:vit_base_patch16_224.augreg_in1k", 768),
    "augreg-vit-b16-384-1k": ("timm:vit_base_patch16_384.augreg_in1k", 768),
    "augreg-vit-t16-21k": ("timm:vit_tiny_patch16_224.augreg_in21k", 192),
    "augreg-vit-s16-21k": ("timm:vit_small_patch16_224.augreg_in21k", 384),
    "augreg-vit-b16-21k": ("timm:vit_base_patch16_224.augreg_in21k", 768),
    "augreg-vit-l16-21k": ("timm:vit_large_patch16_224.augreg_in21k", 1024),
    "bit-m-r50x1": ("timm:resnetv2_50x1_bit.goog_in21k", 2048),
    "bit-m-r50x3": ("timm:resnetv2_50x3_bit.goog_in21k", 6144),
    "bit-m-r101x1": ("timm:resnetv2_101x1_bit.goog_in21k", 2048),
    "bit-m-r152x4": ("timm:resnetv2_152x4_bit.goog_in21k", 8192),
    "resnet50-tv": ("timm:resnet50.tv_in1k", 2048),
    "resnet101-tv": ("timm:resnet101.tv_in1k", 2048),
    "resnet152-tv": ("timm:resnet152.tv_in1k", 2048),
    "mocov3-resnet50": ("moco:resnet50", 2048),
    "mocov3-vit-b16": ("moco:vit_base_patch16_224", 768),
}

_TEXT_MODELS = {
    "minilm": ("sentence-transformers:sentence-transformers/all-MiniLM-L6-v2", 384),
    "mpnet": ("sentence-transformers:sentence-transformers/all-mpnet-base-v2", 768),
    "e5-small": ("sentence-transformers:intfloat/e5-small-v2", 384),
    "multilingual-minilm": (
        "sentence-transformers:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        384,
    ),
}


BUILT_IN_SPECS = frozendict(
    (name, EncoderSpec(source, modality, width))
    for modality, models in (("image", _IMAGE_MODELS), ("text", _TEXT_MODELS))
    for name, (source, width) in models.items()
)
