"""Converts any form of an image to an EXIF-oriented 8-bit RGB image.

The error messages give only the cause. The caller adds the row and the path.
"""

import hashlib
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
lazy from PIL.Image import Image as PILImage

from rashomon_rep._utils import (
    import_optional,
    is_tensor,
    make_row_slices,
    reset_after_fork,
    to_numpy,
)

Image: Any = import_optional("PIL.Image", "vision")

_CHANNEL_COUNTS = (1, 3, 4)
_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Phones take photos of 200 megapixels, and Pillow's default limit is 89.
_MAX_PIXELS = 2**28
_PILLOW_DEFAULT_MAX_PIXELS = 2**30 // 12
# _MAX_PIXELS uncompressed pixels of four 16-bit channels.
_MAX_FILE_BYTES = 2**31
# The header of a larger file is validated before the file is read into memory.
_MAX_UNCHECKED_FILE_BYTES = 2**25
_MAX_12_BIT_VALUE = 4095
# Models scale the short side to a fixed length, so memory use grows with the aspect ratio.
_MAX_ASPECT_RATIO = 1000
_STRIP_PIXELS = 2**18

# A PIL image reads its file on first use, and one object may appear in several rows.
_load_locks = [reset_after_fork(threading.Lock()) for _ in range(61)]
_pixel_limit_lock = reset_after_fork(threading.Lock())
_active_decoder_count = 0
_is_limit_overridden = False


class DecodedImage:
    """An RGB image, with the resized copies that several models can share."""

    def __init__(self, image: PILImage) -> None:
        self.image = image
        self._resized: dict[tuple[int, int, str], PILImage] = {}
        self._resized_pixels: dict[tuple[int, int, str], torch.Tensor] = {}
        self._pixels: torch.Tensor | None = None

    def __len__(self) -> int:
        """Return the size in bytes, as ``len`` does for an encoded image."""
        return 3 * self.image.width * self.image.height

    def __reduce__(self) -> tuple[object, ...]:
        # A copy is a plain Image, whereas each ImageFile subclass has its own pickling rules.
        return DecodedImage, (self.image.copy(),)

    def get_resized(
        self, height: int, width: int, interpolation: str, uses_torch: bool
    ) -> PILImage:
        if uses_torch:
            pixels = self.get_resized_pixels(height, width, interpolation)
            return Image.fromarray(pixels.permute(1, 2, 0).numpy())
        if (key := (height, width, interpolation)) not in self._resized:
            resample = Image.Resampling[interpolation.upper()]
            self._resized[key] = self.image.resize((width, height), resample)
        return self._resized[key]

    def get_resized_pixels(self, height: int, width: int, interpolation: str) -> torch.Tensor:
        """Return uint8 (3, height, width). torch's SIMD kernels match Pillow within rounding."""
        if (key := (height, width, interpolation)) not in self._resized_pixels:
            if self._pixels is None:
                self._pixels = _to_padded_pixels(self.image)
            self._resized_pixels[key] = torch.nn.functional.interpolate(
                self._pixels, (height, width), mode=interpolation, antialias=True
            )[0, :3]
        return self._resized_pixels[key]


def _to_padded_pixels(image: PILImage) -> torch.Tensor:
    """Return uint8 (1, 4, height, width) in channels-last layout, which torch resizes directly."""
    pixels = np.empty((1, image.height, image.width, 4), np.uint8)
    # Each strip stays in the CPU cache across the three copies.
    for rows in make_row_slices(image.height, _STRIP_PIXELS // image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop))
        values = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint8)
        pixels[0, rows] = values.reshape(-1, image.width, 4)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def read_image(source: object) -> bytes | DecodedImage:
    """Return the encoded bytes of a file, or the RGB conversion of an in-memory image."""
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, bytes):
        return source
    if isinstance(source, Image.Image):
        with _load_locks[id(source) % len(_load_locks)]:
            is_closed_before_load = getattr(source, "tile", None) and source.fp is None
            if not is_closed_before_load:
                with _override_pixel_limit():
                    return _to_decoded_image(source)
        if not source.filename or source.tell():
            raise ValueError("its file was closed before its pixels were loaded")
        return read_image(source.filename)
    if isinstance(source, np.ndarray | list) or is_tensor(source):
        with _override_pixel_limit():
            return _to_decoded_image(
                _from_array(to_numpy(source), is_channels_first=is_tensor(source))
            )
    raise TypeError(f"expected a path, a PIL image or an array, got {source!r:.60}")


def hash_image(content: bytes | DecodedImage) -> bytes:
    if isinstance(content, bytes):
        digest = hashlib.sha256(b"file")
        digest.update(content)
    else:
        digest = hashlib.sha256(f"pixels{content.image.size}".encode())
        digest.update(content.image.tobytes())
    return digest.digest()


def decode_image(content: bytes | DecodedImage) -> DecodedImage:
    if isinstance(content, DecodedImage):
        return content
    with _override_pixel_limit():
        return _to_decoded_image(_open_image(io.BytesIO(content)))


def get_path(source: object) -> str | None:
    """Return the path of the file that an image comes from, if it is known."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "filename", None) if isinstance(source, Image.Image) else None


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Replace Pillow's default limit with ``_MAX_PIXELS`` while any thread decodes.

    Pillow's decoders read the limit from a global. A value that the caller has set there applies.
    """
    global _active_decoder_count, _is_limit_overridden
    with _pixel_limit_lock:
        _active_decoder_count += 1
        if Image.MAX_IMAGE_PIXELS == _PILLOW_DEFAULT_MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = _MAX_PIXELS
            _is_limit_overridden = True
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{_describe_pixel_limit()}: {error}") from error
    finally:
        with _pixel_limit_lock:
            _active_decoder_count -= 1
            if _is_limit_overridden and not _active_decoder_count:
                Image.MAX_IMAGE_PIXELS = _PILLOW_DEFAULT_MAX_PIXELS
                _is_limit_overridden = False


def _describe_pixel_limit() -> str:
    return (
        f"it exceeds the limit of {Image.MAX_IMAGE_PIXELS:,} pixels (half as many for AVIF), which "
        "PIL.Image.MAX_IMAGE_PIXELS can change"
    )


def _read_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file. For a directory, pass list_images(path)[0]")
    if status.st_size > _MAX_FILE_BYTES:
        raise ValueError(f"its {status.st_size:,} bytes exceed the limit of {_MAX_FILE_BYTES:,}")
    if status.st_size > _MAX_UNCHECKED_FILE_BYTES:
        with path.open("rb") as file, _override_pixel_limit():
            _check_size(_open_image(file))
    return path.read_bytes()


def _open_image(file: BinaryIO) -> PILImage:
    Image.preinit()
    Image.init()
    try:
        # Pillow decodes EPS by executing it in Ghostscript.
        return Image.open(file, formats=[name for name in Image.ID if name != "EPS"])
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            "it is corrupted, or in a format that Pillow does not read. HEIC and JPEG XL need a "
            "registered Pillow plugin, such as pillow-heif or pillow-jxl-plugin"
        ) from error


def _to_decoded_image(image: PILImage) -> DecodedImage:
    _check_size(image)
    image.load()
    image = _apply_orientation(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these modes instead of scaling them.
        values = np.asarray(image)
        if image.mode != "F":
            _check_range(values, 65535)
            values = values.astype(np.uint16)
        image = Image.fromarray(_to_uint8(values))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return DecodedImage(image if image.mode == "RGB" else image.convert("RGB"))


def _apply_orientation(image: PILImage) -> PILImage:
    """Unlike ``exif_transpose``, this does not serialize the other tags, which may be invalid."""
    try:
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Pillow's EXIF parser raises many types. Viewers ignore invalid EXIF too.
        transpose = None
    if transpose is None:
        return image
    oriented = image.transpose(transpose)
    # Without its metadata, the result is not rotated again when it is passed back in.
    oriented.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return oriented


def _check_size(image: PILImage) -> None:
    width, height = image.size
    limit = Image.MAX_IMAGE_PIXELS
    # Pillow's AVIF decoder stops at half of the limit, with no explanation.
    if limit is not None and width * height > (limit // 2 if image.format == "AVIF" else limit):
        raise ValueError(f"its size is {width} x {height}, so {_describe_pixel_limit()}")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"its aspect ratio must be at most {_MAX_ASPECT_RATIO}, got {image.size}")


def _from_array(values: NDArray[np.generic], is_channels_first: bool) -> PILImage:
    """``is_channels_first`` selects the layout if the shape is valid for both."""
    if values.ndim == 2:
        values = values[:, :, None]
    elif values.ndim == 3 and values.shape[0] in _CHANNEL_COUNTS:
        is_channels_last = values.shape[2] in _CHANNEL_COUNTS and not is_channels_first
        values = values if is_channels_last else values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] not in _CHANNEL_COUNTS or values.size == 0:
        raise ValueError(
            "its shape must be (height, width), with an optional first or last axis of 1, 3 or 4 "
            f"channels, got {values.shape}"
        )
    values = _to_uint8(values)
    return Image.fromarray(values[:, :, 0] if values.shape[2] == 1 else values)


def _to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its dtype must be bool, integer or float, got {values.dtype}")
    is_16_bit = values.dtype.kind == "u" and values.itemsize == 2
    max_value = 1 if values.dtype.kind in "bf" else 65535 if is_16_bit else 255
    _check_range(values, max_value)
    # Multiples of 257 are 8-bit values scaled to 16 bits.
    if is_16_bit and values.max() <= _MAX_12_BIT_VALUE and (values % 257).any():
        raise ValueError(
            f"its 16-bit values reach only {values.max()}, so it is either nearly black or holds "
            "8-, 10- or 12-bit data. Divide it by the sensor's maximum, and pass floats in [0, 1]"
        )
    return np.rint(values.astype(np.float32) * (255 / max_value)).astype(np.uint8)


def _check_range(values: NDArray[Any], max_value: int) -> None:
    # Resizing and color arithmetic overshoot slightly. Rounding to uint8 removes this much.
    tolerance = 1e-3
    if not (-tolerance <= float(values.min()) and float(values.max()) <= max_value + tolerance):
        raise ValueError(
            f"its {values.dtype} values must lie in [0, {max_value}], got {values.min():g} to "
            f"{values.max():g}. Pass floats in [0, 1] or integers in 0..255, not normalized: each "
            "model applies its own preprocessing"
        )
