"""Every sample type and every container gives the same result as a plain list."""

import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from rashomon_rep.encoders import (
    TorchEncoder,
    UnreadableInputError,
    get_encoder,
    list_images,
    load_image,
)
from tests.encoders.samples import TEXTS, assert_close, save_images


def encode_pixels(X, **options):
    """Encode with an identity model, which returns the flattened pixels."""
    encoder = TorchEncoder(torch.nn.Flatten(), np.array, output="embedding", **options)
    return encoder.transform(X)["features"]


def flatten_images(images):
    return np.stack([np.asarray(image).ravel() for image in images])


@pytest.mark.parametrize(
    ("orientation", "transpose_name"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation_is_applied(images, tmp_path, orientation, transpose_name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "turned.jpg"
    images[0].transpose(Image.Transpose[transpose_name]).save(
        path, exif=exif, quality=100, subsampling=0
    )
    with Image.open(path) as opened:
        size = opened.size
        actual = encode_pixels([path, opened, opened.convert("RGB")])
        assert (opened.size, opened.getexif()[0x0112]) == (size, orientation)
    assert np.abs(actual - flatten_images(images[:1])).max() <= 4


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("1", "png"), ("P", "png"), ("P", "gif"), ("RGBA", "png"),
     ("CMYK", "tif"), ("CMYK", "jpg"), ("RGB", "webp")],
)  # fmt: skip
def test_color_modes_convert_to_rgb(images, tmp_path, mode, suffix):
    stored, path = images[0].convert(mode), tmp_path / f"image.{suffix}"
    stored.save(path, quality=100, lossless=True)
    difference = encode_pixels([path, stored]) - flatten_images([stored.convert("RGB")])
    assert np.abs(difference).max() <= (2 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grayscale_is_scaled_and_not_clipped(images, tmp_path, suffix):
    gray = images[0].convert("L")
    uint16_pixels = np.asarray(gray).astype(np.uint16) * 257
    Image.fromarray(uint16_pixels).save(tmp_path / f"deep.{suffix}")
    actual = encode_pixels(
        [
            tmp_path / f"deep.{suffix}",
            Image.fromarray(uint16_pixels),
            uint16_pixels,
            uint16_pixels.astype(">u2"),
        ]
    )
    assert (actual == flatten_images([gray.convert("RGB")])).all()
    assert (flatten_images([load_image(tmp_path / f"deep.{suffix}")]) == actual[0]).all()


def test_transparency_is_composited_on_white():
    drawing = Image.new("RGBA", (2, 1))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert encode_pixels([drawing]).tolist() == [[0, 0, 0, 255, 255, 255]]


def stack_images(images):
    return np.stack([np.asarray(image) for image in images])


def to_channels_first(images):
    return torch.from_numpy(stack_images(images)).permute(0, 3, 1, 2)


def make_stored_dataset(paths):
    table = {"label": range(len(paths)), "photo": list(map(str, paths))}
    return datasets.Dataset.from_dict(table).cast_column("photo", datasets.Image())


IMAGE_CONTAINERS = {
    "strings": lambda images, paths: np.array(list(map(str, paths))),
    "column of strings": lambda images, paths: np.array(list(map(str, paths)))[:, None],
    "generator": lambda images, paths: iter(paths),
    "bytes": lambda images, paths: [path.read_bytes() for path in paths],
    "series": lambda images, paths: pd.Series(paths, index=range(len(paths), 0, -1)),
    "table": lambda images, paths: pd.DataFrame({"label": 0, "image": paths}),
    "uint8": lambda images, paths: stack_images(images),
    "int64": lambda images, paths: stack_images(images).astype(np.int64),
    "float64": lambda images, paths: stack_images(images) / 255,
    "float16": lambda images, paths: (stack_images(images) / 255).astype(np.float16),
    "negative strides": lambda images, paths: stack_images(images)[..., ::-1].copy()[..., ::-1],
    "channels first": lambda images, paths: to_channels_first(images).numpy(),
    "tensor": lambda images, paths: (to_channels_first(images) / 255).requires_grad_(),
    "torch dataset": lambda images, paths: TensorDataset(*[to_channels_first(images)] * 2),
    "dicts": lambda images, paths: [{"image": image, "label": 0} for image in images],
    "dataset": lambda images, paths: make_stored_dataset(paths),
    "dataset in memory": lambda images, paths: datasets.Dataset.from_dict({"photo": images}),
    "formatted dataset": lambda images, paths: make_stored_dataset(paths).with_format("torch"),
    "dataset column": lambda images, paths: make_stored_dataset(paths)["photo"],
    "stream": lambda images, paths: (
        make_stored_dataset(paths).rename_column("photo", "image").to_iterable_dataset()
    ),
}


@pytest.mark.parametrize("name", IMAGE_CONTAINERS)
def test_image_containers_give_equal_pixels(images, paths, name):
    assert (encode_pixels(IMAGE_CONTAINERS[name](images, paths)) == flatten_images(images)).all()


def test_shuffled_dataset_keeps_its_order(images, paths):
    shuffled = make_stored_dataset(paths).shuffle(seed=0)
    assert (encode_pixels(shuffled) == flatten_images(images)[list(shuffled["label"])]).all()


def test_torchvision_image_folder_matches_list_images(images, tmp_path):
    (tmp_path / "cat").mkdir()
    save_images(images, tmp_path / "cat")
    expected = encode_pixels(list_images(tmp_path)[0])
    assert (encode_pixels(ImageFolder(tmp_path)) == expected).all()
    assert (encode_pixels(Subset(ImageFolder(tmp_path), [4, 1])) == expected[[4, 1]]).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("photos", "list_images"),
        ((["a.jpg"], ["cat"]), "pass the paths"),
        ({"a.jpg", "b.jpg"}, "one list"),
        (DataLoader([1]), r"\.dataset"),
        (np.zeros((8, 8, 3), np.uint8), "may be one image"),
        (torch.zeros(3, 8, 8), "may be one image"),
        ([], "empty"),
        ([None], "row 0: expected a path"),
        ([np.full((8, 8, 3), 200.0)], r"must lie in \[0, 1\]"),
        ([np.full((8, 8, 3), -1.2)], "not normalized"),
        ([np.full((8, 8, 3), np.nan)], "nan"),
        ([np.zeros((8, 8, 5))], r"\(8, 8, 5\)"),
        ([np.zeros((2, 5000))], "aspect ratio"),
    ],
)
def test_invalid_images_raise(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encode_pixels(X)


@pytest.mark.parametrize("row", [0, 4, 6])
@pytest.mark.parametrize("failure", ["truncated", "empty", "missing", "oversized", "huge"])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_error_names_the_file_and_holds_earlier_rows(images, paths, monkeypatch, failure, row):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 8000)
    invalid_path = paths[row] = paths[row].with_name("bad photo.jpg")
    side = {"oversized": 100, "huge": 200}.get(failure, 80)
    images[0].resize((side, side)).save(invalid_path)
    if failure == "missing":
        invalid_path.unlink()
    elif failure in ("truncated", "empty"):
        invalid_path.write_bytes(invalid_path.read_bytes()[: -200 if failure == "truncated" else 0])
    with pytest.raises(UnreadableInputError, match=rf"bad photo\.jpg \(row {row}\)") as error_info:
        encode_pixels(paths)
    error = pickle.loads(pickle.dumps(error_info.value))
    assert error.row == row
    if row:
        assert (error.finished["features"] == flatten_images(images[:row])).all()
    else:
        assert error.finished is None


@pytest.fixture(scope="module")
def bert(bert_directory):
    return get_encoder(f"hf:{bert_directory}")


@pytest.mark.parametrize(
    "X",
    [
        np.array(TEXTS),
        pd.Series(TEXTS, index=[4, 3, 2, 1, 0]),
        pl.Series(TEXTS),
        pl.DataFrame({"id": range(5), "text": TEXTS}),
        datasets.Dataset.from_dict({"review": TEXTS, "label": range(5)}),
        Subset([(text, "label") for text in TEXTS], range(5)),
    ],
    ids=lambda X: type(X).__name__,
)
def test_text_containers_give_equal_embeddings(bert, X):
    assert_close(bert.transform(X), bert.transform(TEXTS))


def test_ambiguous_column_must_be_named(bert, bert_directory):
    table = datasets.Dataset.from_dict({"title": TEXTS[::-1], "body": TEXTS})
    with pytest.raises(ValueError, match=r"which of \['title', 'body'\]"):
        bert.transform(table)
    chosen = get_encoder(f"hf:{bert_directory}", column="body").transform(table)
    assert_close(chosen, bert.transform(TEXTS))


@pytest.mark.parametrize("text", [None, float("nan"), b"cat", "\ud800", ("a cat", "a dog")])
def test_invalid_text_error_names_the_row(bert, text):
    with pytest.raises(UnreadableInputError, match="row 1"):
        bert.transform(["cat", text])
