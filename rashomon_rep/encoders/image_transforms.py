"""The providers' image transforms, split so that worker threads handle only 8-bit pixels.

The float steps run once for each batch, on the model's device. That cuts the copy to a GPU by four,
and the time for which a worker holds the GIL.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rashomon_rep.encoders.preprocessing import ImageFunction, Preprocessing
lazy from rashomon_rep.encoders.images import DecodedImage

# Below this pixel count, Pillow resizes, so the result is exactly the provider's.
_MIN_FAST_RESIZE_PIXELS = 1_000_000
_FILTERS = frozendict({2: "bilinear", 3: "bicubic"})
# These resize to their ``size`` first. Others, such as ConvNeXt's, have model-specific rules.
_RESIZE_FIRST_PROCESSORS = {f"{name}ImageProcessor" for name in ("Bit", "CLIP", "Siglip", "ViT")}


class Resize(NamedTuple):
    """A transform's first step. ``size`` is (height, width), or the short side's length."""

    size: int | tuple[int, int]
    interpolation: str

    def compute_shape(self, decoded: DecodedImage) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        width, height = decoded.image.size
        return self.size * height // min(width, height), self.size * width // min(width, height)


class _SplitTransform(Preprocessing["DecodedImage"]):
    """Prepares each sample as uint8 of shape (height, width, 3)."""

    modality = "image"

    def __init__(self, transform: Any, resize: Resize) -> None:
        self.transform = transform
        self.resize = resize

    def collate_batch(self, prepared: Sequence[NDArray[np.uint8]]) -> Tensor:
        return torch.from_numpy(np.stack(prepared))


class _TorchvisionTransform(_SplitTransform):
    """A ``Compose`` of a resize, other steps on a PIL image, ``ToTensor`` and ``Normalize``."""

    def prepare_sample(self, sample: DecodedImage) -> NDArray[np.uint8]:
        is_large = sample.image.width * sample.image.height >= _MIN_FAST_RESIZE_PIXELS
        shape = self.resize.compute_shape(sample)
        image = sample.get_resized(*shape, self.resize.interpolation, uses_torch=is_large)
        for step in self.transform.transforms[1:-2]:
            image = step(image)
        return np.asarray(image)

    def finish_batch(self, inputs: Tensor) -> Tensor:
        return self.transform.transforms[-1](inputs.permute(0, 3, 1, 2).float().div_(255))


class _ProcessorTransform(_SplitTransform):
    """A transformers processor that resizes, crops and normalizes."""

    def prepare_sample(self, sample: DecodedImage) -> NDArray[np.uint8]:
        shape = self.resize.compute_shape(sample)
        pixels = sample.get_resized_pixels(*shape, self.resize.interpolation)
        if self.transform.do_center_crop:
            pixels = self.transform.center_crop(pixels, self.transform.crop_size)
        return pixels.numpy().transpose(1, 2, 0)

    def finish_batch(self, inputs: Tensor) -> dict[str, Tensor]:
        names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        options = {name: getattr(self.transform, name) for name in names}
        pixels = inputs.permute(0, 3, 1, 2).contiguous()
        return {"pixel_values": self.transform.rescale_and_normalize(pixels, **options)}


def from_torchvision(transform: Any) -> Preprocessing[DecodedImage]:
    """Return the preprocessing for a provider's torchvision ``Compose``."""
    steps = getattr(transform, "transforms", [])
    match [type(step).__name__ for step in steps]:
        case ["Resize", *_, "ToTensor" | "MaybeToTensor", "Normalize"] if (
            not steps[0].max_size and steps[0].interpolation.value in _FILTERS.values()
        ):
            size = np.ravel(steps[0].size).tolist()
            size = size[0] if len(size) == 1 else tuple(size)
            return _TorchvisionTransform(transform, Resize(size, steps[0].interpolation.value))
    return ImageFunction(transform)


def from_image_processor(processor: Any) -> Preprocessing[DecodedImage]:
    """Return the preprocessing for a transformers image processor."""
    if (
        type(processor).__name__ in _RESIZE_FIRST_PROCESSORS
        and processor.do_resize
        and not processor.do_pad
        and (interpolation := _FILTERS.get(processor.resample))
    ):
        size = {key: value for key, value in dict(processor.size).items() if value}
        if size.keys() == {"shortest_edge"}:
            return _ProcessorTransform(processor, Resize(size["shortest_edge"], interpolation))
        if size.keys() == {"height", "width"}:
            shape = size["height"], size["width"]
            return _ProcessorTransform(processor, Resize(shape, interpolation))
    return ImageFunction(partial(processor, return_tensors="pt"))
