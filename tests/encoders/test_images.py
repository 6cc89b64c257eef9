"""Invalid metadata, ambiguous bit depths, and the limits on image size."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, features

from rashomon_rep.encoders import load_image
from rashomon_rep.encoders.images import _MAX_FILE_BYTES


def encode_image(image, file_format, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def make_truncated_png(width, height):
    """Return a PNG header that declares this size, followed by too little pixel data."""
    content = bytearray(encode_image(Image.new("1", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content[:-22])


@pytest.mark.parametrize("file_format", ["PNG", "WEBP"])
def test_invalid_exif_is_ignored(images, file_format):
    content = encode_image(images[0], file_format, exif=b"Exif\0\0not a TIFF", lossless=True)
    np.testing.assert_array_equal(load_image(content), images[0])


def test_orientation_applies_once_despite_a_mistyped_tag(images):
    # Orientation 6, then XResolution with type ASCII instead of RATIONAL.
    entries = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\6", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    upright = load_image(encode_image(images[0], "PNG", exif=exif))
    np.testing.assert_array_equal(upright, np.rot90(images[0], -1))
    np.testing.assert_array_equal(load_image(upright), upright)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_every_orientation_matches_pillow(images, orientation, file_format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(images[0], file_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(load_image(content), expected)


def test_image_closed_before_loading_is_read_from_its_file(images, paths):
    with Image.open(paths[0]) as from_path, Image.open(io.BytesIO(paths[0].read_bytes())) as other:
        pass
    np.testing.assert_array_equal(load_image(from_path), images[0])
    other.close()
    with pytest.raises(ValueError, match="closed"):
        load_image(other)


@pytest.mark.parametrize("bit_depth", [8, 10, 12])
def test_low_bit_depth_in_16_bits_raises(bit_depth):
    values = np.arange(2**bit_depth, dtype=np.uint16).reshape(16, -1)
    for image in (values, encode_image(Image.fromarray(values), "PNG")):
        with pytest.raises(ValueError, match=rf"reach only {2**bit_depth - 1}.*floats"):
            load_image(image)
    assert not np.asarray(load_image(0 * values)).any()


def test_heic_error_names_the_plugin():
    with pytest.raises(ValueError, match="pillow-heif"):
        load_image(struct.pack(">I4s4sI8s", 24, b"ftyp", b"heic", 0, b"mif1heic"))


def test_default_pixel_limit_accepts_200_megapixels():
    default_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(OSError, match="truncated"):
        load_image(make_truncated_png(16320, 12240))
    for side in (16385, 50_000):
        with pytest.raises(ValueError, match="limit of 268,435,456 pixels"):
            load_image(make_truncated_png(side, side))
    assert default_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.skipif(not features.check("avif"), reason="requires AVIF support")
def test_avif_above_half_of_the_pixel_limit_names_the_limit(monkeypatch):
    content = encode_image(Image.new("RGB", (80, 80)), "AVIF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    with pytest.raises(ValueError, match=r"AVIF.*MAX_IMAGE_PIXELS"):
        load_image(content)


@pytest.mark.parametrize(
    ("size", "message"), [(2**28, "corrupted"), (_MAX_FILE_BYTES + 1, "bytes exceed the limit")]
)
def test_large_non_image_file_is_not_read_into_memory(tmp_path, size, message):
    with (path := tmp_path / "video.jpg").open("wb") as file:
        file.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load_image(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
