import importlib.util
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from rashomon_rep.encoders import get_encoder
from tests.encoders.conftest import bert_directory, timm_directory, vit_directory  # noqa: F401
from tests.encoders.samples import assert_close, make_photos, save_images

# ruff: noqa: F811

_spec = importlib.util.spec_from_file_location(
    "embed", Path(__file__).parents[2] / "examples/papers/embed.py"
)
embed = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(embed)

CLASSES = ["bird", "cat", "dog"]


@pytest.fixture
def image_paths(tmp_path):
    """Nine training images, then six test images, with alternating classes."""
    paths = []
    for row, image in enumerate(make_photos(15)):
        directory = tmp_path / ("train" if row < 9 else "test") / CLASSES[row % 3]
        directory.mkdir(parents=True, exist_ok=True)
        paths.append(directory / f"{row:02}.png")
        image.save(paths[-1])
    return paths


@pytest.fixture
def run_embed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: embed.main(list(map(str, arguments)))


def load_arrays(directory):
    return {path.stem: np.load(path) for path in Path(directory).glob("*.npy")}


def test_image_directories_produce_aligned_views_logits_and_shifts(
    run_embed, image_paths, timm_directory, vit_directory
):
    model, view = f"timm:{timm_directory}", timm_directory.name
    run_embed(
        *("train", "test", "out", "--models", model, "--classifier", f"hf:{vit_directory}"),
        *("--noise", 0, 0.2, "--blur", 2, "--corrupted-rows", 1, 5, "--shifted", "again=test"),
    )
    clean = load_arrays("out")
    assert clean.keys() == {view, "classifier", "logits", "labels", "is_train"}
    expected = get_encoder(model).transform(image_paths)
    order = np.linalg.norm(clean[view][:, None] - expected, axis=2).argmin(axis=1)
    assert sorted(order) == list(range(15)) != list(order)
    assert_close(clean[view], expected[order])
    np.testing.assert_array_equal(clean["labels"], order % 3)
    np.testing.assert_array_equal(clean["is_train"], order < 9)
    classifier = transformers.AutoModelForImageClassification.from_pretrained(vit_directory)
    processor = transformers.AutoImageProcessor.from_pretrained(vit_directory)
    with torch.no_grad():
        logits = classifier(**processor(make_photos(15), return_tensors="pt")).logits
    assert_close(clean["logits"], logits[order])

    for name, is_changed in {"noise-0": False, "noise-0.2": True, "blur": True}.items():
        shifted = load_arrays(f"out/shifts/{name}")
        assert shifted["rows"].tolist() == [10, 11, 12, 13]
        np.testing.assert_array_equal(shifted["labels"], clean["labels"][10:14])
        assert np.allclose(shifted["logits"], clean["logits"][10:14], atol=1e-4) != is_changed
    assert_close(load_arrays("out/shifts/again")[view], clean[view][9:])


def test_second_run_adds_views_and_rejects_different_rows(
    run_embed, image_paths, timm_directory, vit_directory
):
    first_arguments = ("train", "test", "out", "--models", f"timm:{timm_directory}", "--keep-order")
    run_embed(*first_arguments, "--noise", 0.1)
    run_embed(*first_arguments[:4], f"hf:{vit_directory}", "--keep-order")
    for directory, provider in ((timm_directory, "timm"), (vit_directory, "hf")):
        assert_close(
            load_arrays("out")[directory.name],
            get_encoder(f"{provider}:{directory}").transform(image_paths),
        )
    for other_arguments in (first_arguments[:-1], (*first_arguments, "--noise", 0.2)):
        with pytest.raises(SystemExit, match="holds other rows"):
            run_embed(*other_arguments)


def test_corruptions_have_the_requested_sigma(tmp_path):
    impulse = np.zeros((41, 41, 3))
    impulse[20, 20] = 1
    blur_profile = embed.apply_blur(impulse, (0, 0), sigma=3)[:, :, 0].sum(axis=0)
    assert np.sqrt(blur_profile @ np.arange(-20, 21) ** 2) == pytest.approx(3, rel=0.01)
    paths = save_images([Image.new("RGB", (640, 480), "gray")] * 2, tmp_path)
    noisy = embed.CorruptedImages(paths, range(2), partial(embed.add_noise, sigma=0.08), 0)
    assert noisy[0].shape == (224, 224, 3)
    assert noisy[0].std() == pytest.approx(0.08, rel=0.02)
    assert np.array_equal(noisy[0], noisy[0])
    assert not np.array_equal(noisy[0], noisy[1])


def test_text_labels_follow_the_classifier_column_order(run_embed, bert_directory):
    Path("train.csv").write_text("text,label\nthe cat,LABEL_2\na dog ran,LABEL_0\n")
    Path("test.csv").write_text("label,text\nLABEL_2,a mat\n")
    model = f"hf:{bert_directory}"
    run_embed(
        "train.csv", "test.csv", "out", "--models", model, "--classifier", model, "--keep-order"
    )
    arrays = load_arrays("out")
    assert arrays["labels"].tolist() == [2, 0, 2]
    assert arrays["logits"].shape == (3, 3)
    expected = get_encoder(model).transform(["the cat", "a dog ran", "a mat"])
    assert_close(arrays[bert_directory.name], expected)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (["a", "b"], ["a"], "has 3 classes and the data 2"),
        (["1", "2", "10"], ["1"], "pass --classes"),
        (["a", "b", "c"], ["d"], r"Unknown classes \['d'\]"),
        (["a", "A", "b"], ["a"], "'A' and 'a' differ only in case"),
    ],
)
def test_ambiguous_class_order_raises(run_embed, bert_directory, train, test, message):
    for name, labels in {"train.csv": train, "test.csv": test}.items():
        Path(name).write_text("text,label\n" + "".join(f"cat,{label}\n" for label in labels))
    model = f"hf:{bert_directory}"
    with pytest.raises(SystemExit, match=message):
        run_embed("train.csv", "test.csv", "out", "--models", model, "--classifier", model)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"one, ""two""\nthree",café\nNA,01\n',
        'text,label\n"one,\xa0""two""\nthree",café\nNA,01\n',
        '\ufeffLabel;id;Text \r\ncafe\u0301 ;1;"one, ""two""\r\nthree"\r\n;;\r\n01;2;NA',
        'Export\n\ntext\tlabel\t\n"one, ""two""\nthree"\tcafé\t\ntext\tlabel\t\nNA\t01\t\n',
    ],
)
def test_spreadsheet_csv_dialects_parse_to_the_same_rows(tmp_path, content):
    (tmp_path / "texts.csv").write_bytes(content.encode())
    assert embed.read_csv(tmp_path / "texts.csv") == [('one, "two"\nthree', "café"), ("NA", "01")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,category\na,b\n", "--label-column"),
        (b"text,label\n", "no rows"),
        (b"text,label\na,b\nwell, no,c\n", "line 3: more cells"),
        (b"text,label\na,b\nc\n", "line 3: .*lacks a text or a label"),
        (b'text,label\n"a,b\nc,d\n', "unexpected end"),
        (b"text,label\ncaf\xe9,b\n", "--encoding"),
    ],
)
def test_malformed_csv_raises(tmp_path, content, message):
    (tmp_path / "texts.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        embed.read_csv(tmp_path / "texts.csv")


@pytest.mark.parametrize(
    "texts",
    [['"the cat sat', "a dog", 'a mat of 5"'], ['"the cat" sat', "a dog"], ["a dog", '"the cat']],
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, texts):
    (tmp_path / "texts.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert embed.read_csv(tmp_path / "texts.tsv") == [(text, "x") for text in texts]


def test_text_may_exceed_the_default_field_size_limit(tmp_path):
    text = "cat," * 50_000
    (tmp_path / "texts.csv").write_text(f'text,label\n"{text}",x\n')
    assert embed.read_csv(tmp_path / "texts.csv") == [(text, "x")]
