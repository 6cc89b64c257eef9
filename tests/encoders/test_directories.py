import os
import unicodedata

import pytest

from rashomon_rep.encoders import list_images


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_relative_paths(root):
    paths, classes = list_images(root)
    return [os.path.relpath(path, root).replace(os.sep, "/") for path in paths], classes


def test_only_images_are_listed_in_lexicographic_order(tmp_path, monkeypatch):
    images = ["a cat/B.JPG", "a cat/deep/c.png", "a cat/é 1.webp", "dog/x.jpeg"]
    others = [".DS_Store", "dog/._x.jpg", "dog/Thumbs.db", "dog/.ipynb_checkpoints/x.jpg"]
    create_files(tmp_path, [*images, *others, "__MACOSX/dog/y.jpg", "notes.txt"])
    expected = (images, ["a cat"] * 3 + ["dog"])
    assert list_relative_paths(tmp_path) == expected
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda directory: list(scandir(directory))[::-1])
    assert list_relative_paths(tmp_path) == expected


def test_labels_are_directory_names_when_a_split_lacks_classes(tmp_path):
    create_files(tmp_path / "train", [f"{label}/x.png" for label in (0, 1, 2, 10)])
    create_files(tmp_path / "val", ["10/x.png", "2/x.png"])
    assert list_images(tmp_path / "train")[1] == ["0", "1", "10", "2"]
    assert list_relative_paths(tmp_path / "val") == (["10/x.png", "2/x.png"], ["10", "2"])


def test_labels_are_normalized_to_nfc(tmp_path):
    create_files(tmp_path, [unicodedata.normalize("NFD", "café/x.png")])
    paths, classes = list_images(tmp_path)
    assert classes == ["caf\u00e9"]
    assert os.path.exists(paths[0])


def test_images_in_the_root_have_empty_labels(tmp_path):
    create_files(tmp_path, ["b.png", "a.png"])
    assert list_relative_paths(tmp_path) == (["a.png", "b.png"], ["", ""])


def test_symlinks_are_followed_without_cycles(tmp_path):
    create_files(tmp_path, ["elsewhere/x.png", "root/dog/y.png"])
    (tmp_path / "root/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/dog/again").symlink_to(tmp_path / "root")
    assert list_relative_paths(tmp_path / "root") == (["cat/x.png", "dog/y.png"], ["cat", "dog"])


def test_missing_or_empty_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        list_images(tmp_path / "absent")
    with pytest.raises(ValueError, match="no images"):
        list_images(tmp_path)
