"""Listing the images in a directory, and loading one."""

import os
import unicodedata
from collections.abc import Iterator, Set
from pathlib import Path

from rashomon_rep._utils import FilePath
lazy from rashomon_rep.encoders import images

# HEIC and JPEG XL need a Pillow plugin. They are listed so that they raise, and are not skipped.
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
}
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def list_images(root: FilePath) -> tuple[list[str], list[str]]:
    """Return the path and the class name of every image under a directory.

    Hidden files and directories, and files of other types, are skipped. The paths are in
    lexicographic order on every file system.

    Parameters
    ----------
    root : path
        Holds one directory for each class, or unlabeled images.

    Returns
    -------
    paths : list of n_images strings
    classes : list of n_images strings
        The name of the subdirectory of ``root`` that contains each image, or ``""`` for an image
        in ``root`` itself. Names, unlike indices, remain correct when a split lacks a class.
    """
    directory = Path(root).expanduser()
    labeled_paths = list(_find_images(os.fspath(directory), "", frozenset()))
    if not labeled_paths:
        raise ValueError(
            f"root={str(directory)!r} contains no images at any depth. The supported suffixes are "
            f"{' '.join(sorted(_IMAGE_SUFFIXES))}."
        )
    return [path for path, _ in labeled_paths], [label for _, label in labeled_paths]


def load_image(image: object) -> images.PILImage:
    """Return the EXIF-oriented 8-bit RGB image that every encoder receives, as a new PIL image.

    Parameters
    ----------
    image : path, bytes, PIL image, array or tensor
        Any form of an image that :meth:`MultiViewEncoder.transform` takes.
    """
    return images.decode_image(images.read_image(image)).image.copy()


def _find_images(directory: str, label: str, ancestors: Set[str]) -> Iterator[tuple[str, str]]:
    real_directory = os.path.realpath(directory)
    if real_directory in ancestors:
        return
    # macOS may store names in decomposed form (NFD).
    entries = {
        (unicodedata.normalize("NFC", entry.name), entry.name): entry
        for entry in os.scandir(directory)
    }
    for (name, _), entry in sorted(entries.items()):
        if name.startswith(".") or name in _SYSTEM_DIRECTORIES:
            continue
        if entry.is_dir():
            yield from _find_images(entry.path, label or name, ancestors | {real_directory})
        elif os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES:
            yield entry.path, label
