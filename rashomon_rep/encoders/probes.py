"""Identifies a model by behavior: its outputs for four fixed inputs.

Caches and saved files store these outputs, so a change to the inputs needs new format versions.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rashomon_rep.encoders.model import BatchRunner, Model, map_tensors
from rashomon_rep.encoders.precision import get_reduced_formats, get_tolerance
from rashomon_rep.encoders.types import ImageSize, RowOutputs
lazy from rashomon_rep.encoders import images

# Larger than the input of most models, so that their resizing runs, and cheap to generate.
_MAX_IMAGE_SIZE = (320, 272)
_OVERLONG_TEXT = " ".join(f"{number} cats sat," for number in range(500))
# ASCII only: on a GPU, an index beyond a character table would abort the process's CUDA context.
_TEXTS = (
    "the cat sat on a mat",
    "Why was I charged 25.90 twice?  Call ME!",
    "4096",
    _OVERLONG_TEXT,
)
# A saved encoder may run on other hardware, and with another release of Pillow.
_MIN_SAVED_TOLERANCE = 1e-3


class SavedProbes(NamedTuple):
    image_size: ImageSize
    # None where the model rejects the input.
    rows: list[RowOutputs | None]
    tolerance: float


def embed_samples(model: Model, precision: str, samples: Iterable[object]) -> list[RowOutputs]:
    """Return the outputs of a few decoded samples, batched together in the calling thread."""
    runner = BatchRunner(model, precision)
    prepared = map(model.preprocessing.prepare_sample, samples)
    rows: dict[int, RowOutputs] = {}
    for batch in runner.make_batches(dict(enumerate(prepared))):
        outputs = runner.run_batch(batch)
        for index, row in enumerate(batch.rows):
            rows[row] = {name: values[index].copy() for name, values in outputs.items()}
    return [rows[row] for row in sorted(rows)]


def compute_error(
    actual: Sequence[RowOutputs | None], expected: Sequence[RowOutputs | None]
) -> float:
    """Return the maximum relative error of any output, or infinity if the widths differ."""
    if list(map(get_widths, actual)) != list(map(get_widths, expected)):
        return math.inf
    errors = [0.0]
    for actual_row, expected_row in zip(actual, expected, strict=True):
        if actual_row and expected_row:
            for name, values in expected_row.items():
                # Logits can cancel to zero, and their rounding error does not.
                min_norm = 1.0 if name == "logits" else 1e-30
                norm = max(float(np.linalg.norm(values.astype(np.float64))), min_norm)
                difference = np.subtract(actual_row[name], values, dtype=np.float64)
                errors.append(float(np.linalg.norm(np.nan_to_num(difference))) / norm)
    return max(errors)


def get_widths(row: RowOutputs | None) -> dict[str, int]:
    return {name: len(values) for name, values in (row or {}).items()}


def make_probe_samples(image_size: ImageSize) -> Sequence[object]:
    if image_size is None:
        return _TEXTS
    return [make_probe_image(seed, image_size) for seed in range(4)]


def make_probe_image(seed: int, size: tuple[int, int]) -> images.DecodedImage:
    """Return an 8 x 8 grid with noise, gray for an odd ``seed``. SHAKE is version-stable."""
    width, height = size
    channel_count = 1 if seed % 2 else 3
    byte_count = (64 + height * width) * channel_count
    noise = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(byte_count), np.uint8)
    grid, detail = np.split(noise.reshape(-1, channel_count), [64])
    grid_indices = 8 * (np.arange(height) * 8 // height)[:, None] + np.arange(width) * 8 // width
    pixels = grid[grid_indices] // 4 * 3 + detail.reshape(height, width, channel_count) // 4
    return images.DecodedImage(images.Image.fromarray(pixels.repeat(3 // channel_count, axis=2)))


def limit_image_size(size: tuple[int, int]) -> tuple[int, int]:
    return min(size[0], _MAX_IMAGE_SIZE[0]), min(size[1], _MAX_IMAGE_SIZE[1])


def run_probes(model: Model, precision: str, image_size: ImageSize) -> list[RowOutputs | None]:
    key = (image_size, precision, frozenset(get_reduced_formats(model, precision)))
    if key not in model.probe_rows:
        samples = make_probe_samples(image_size)
        model.probe_rows[key] = [_run_probe(model, precision, sample) for sample in samples]
    return model.probe_rows[key]


def choose_probe_size(model: Model, precision: str, sample_size: ImageSize) -> ImageSize:
    """Return a small image size, or ``sample_size`` if the model rejects the small one."""
    small_size = sample_size and limit_image_size(sample_size)
    return small_size if any(run_probes(model, precision, small_size)) else sample_size


def create_saved_probes(model: Model) -> SavedProbes | None:
    size = (model.sample_size or _MAX_IMAGE_SIZE) if model.modality == "image" else None
    size = choose_probe_size(model, "float32", size)
    rows = run_probes(model, "float32", size)
    tolerance = max(_MIN_SAVED_TOLERANCE, get_tolerance(get_reduced_formats(model, "float32")))
    return SavedProbes(size, rows, tolerance) if any(rows) else None


def has_saved_outputs(model: Model, saved: SavedProbes) -> bool:
    if (saved.image_size is None) != (model.modality == "text"):
        return False
    tolerance = max(saved.tolerance, get_tolerance(get_reduced_formats(model, "float32")))
    return compute_error(run_probes(model, "float32", saved.image_size), saved.rows) <= tolerance


def preprocess_sample(model: Model, sample: object) -> list[torch.Tensor]:
    """Return the collated tensors of a batch of this one sample."""
    tensors: list[torch.Tensor] = []
    inputs = model.preprocessing.collate_batch([model.preprocessing.prepare_sample(sample)])
    map_tensors(tensors.append, inputs)
    return tensors


def _run_probe(model: Model, precision: str, sample: object) -> RowOutputs | None:
    try:
        if sample is _OVERLONG_TEXT:
            # Without truncation, this text is slow, and may index beyond the model's positions.
            shapes, doubled_shapes = (
                [tensor.shape for tensor in preprocess_sample(model, _OVERLONG_TEXT * count)]
                for count in (1, 2)
            )
            if shapes != doubled_shapes:
                return None
        return embed_samples(model, precision, [sample])[0]
    except Exception:  # User code may reject the input in any way, which is part of its behavior.
        return None
