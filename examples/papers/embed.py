"""Make the directory of embeddings that the two papers' scripts read.

    python examples/papers/embed.py imagenet/train imagenet/val data/imagenet \\
        --models clip-vit-b32 dinov2-base vit-b16-21k --classifier timm:resnet50.tv_in1k \\
        --noise 0.08 0.12 0.18 0.26 0.38 --shifted sketch=imagenet-sketch --cache-dir cache
    python examples/papers/embed.py train.csv test.csv data/intents --models minilm mpnet

A split is a directory with a subdirectory of images per class, or a UTF-8 CSV of texts and labels.
The output holds row-aligned files, training rows first: VIEW.npy for each model, labels.npy,
is_train.npy and, with a classifier, classifier.npy and logits.npy. Each shifted test set has the
same files in shifts/NAME. A corrupted one also has rows.npy, the row indices of its originals.
A later run can add models to the same directory. Needs the vision or the text extra.
"""

import argparse
import csv
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
lazy import timm
lazy import transformers
lazy from PIL import Image
lazy from torchvision.transforms.functional import center_crop, resize

from rashomon_rep.encoders import (
    MultiViewEncoder,
    TorchEncoder,
    get_encoder,
    list_images,
    load_image,
)

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class Split(NamedTuple):
    samples: list[str]
    classes: list[str]


def read_split(path: Path, options: argparse.Namespace) -> Split:
    if path.is_dir():
        rows = sorted(zip(*list_images(path), strict=True), key=lambda row: Path(row[0]).name)
        if unlabeled_paths := [file for file, label in rows if not label]:
            raise SystemExit(f"{unlabeled_paths[0]} has no class. Move it to a class subdirectory.")
    else:
        rows = read_csv(path, options.text_column, options.label_column, options.encoding)
    # The papers' scripts split the rows by index.
    if not options.keep_order:
        rows = [rows[row] for row in np.random.default_rng(options.seed).permutation(len(rows))]
    return Split([sample for sample, _ in rows], [label for _, label in rows])


def read_csv(
    path: Path, text_column: str = "text", label_column: str = "label", encoding: str = "utf-8-sig"
) -> list[tuple[str, str]]:
    """Return each row's text and label. The header is the first line that names both columns."""
    try:
        lines = path.read_text(encoding).split("\n")
    except UnicodeError as error:
        raise SystemExit(f"{path}: {error}. Save it as UTF-8, or pass --encoding.") from error
    # The default limit is 131,072 characters for each field.
    csv.field_size_limit(2**31 - 1)
    required_columns = [text_column.casefold(), label_column.casefold()]
    for header_line_number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [normalize_cell(cell).casefold() for cell in cells]
            if all(header.count(name) == 1 for name in required_columns):
                if rows := list(
                    parse_rows(path, lines, header_line_number, delimiter, header, required_columns)
                ):
                    return rows
                raise SystemExit(f"{path} has no rows under its header.")
    raise SystemExit(
        f"{path} has no header that names {text_column!r} and {label_column!r} once each: it "
        f"starts with {lines[0]!r:.80}. Add one, or pass --text-column and --label-column."
    )


def parse_rows(
    path: Path,
    lines: list[str],
    header_line_number: int,
    delimiter: str,
    header: list[str],
    required_columns: list[str],
) -> Iterator[tuple[str, str]]:
    body = [f"{line}\n" for line in lines[header_line_number:]]
    is_unquoted = delimiter == "\t" and has_literal_quotes(body)
    quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        body, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    width = max(column for column, name in enumerate(header, 1) if name)
    try:
        for row in reader:
            cells = [normalize_cell(cell) for cell in row]
            # Concatenated files repeat their header.
            if not any(cells) or [cell.casefold() for cell in cells] == header:
                continue
            if any(cells[width:]):
                raise csv.Error("more cells than the header has. Put the text in quotes")
            cells_by_name = dict(zip(header, cells, strict=False))
            text, label = (cells_by_name.get(name, "") for name in required_columns)
            if not (text and label):
                raise csv.Error(f"{row!r:.80} lacks a text or a label. Fill or remove the row")
            yield text, label
    except csv.Error as error:
        raise SystemExit(
            f"{path}, line {header_line_number + reader.line_num}: {error}."
        ) from error


def has_literal_quotes(lines: list[str]) -> bool:
    """Whether TSV lines are unquoted: parsing their quotes fails, or merges rows into one field."""
    rows = csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True)
    try:
        return any("\t" in field and "\n" in field for row in rows for field in row)
    except csv.Error:
        return True


def normalize_cell(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ").strip()


def get_class_order(
    train: Split, classifier: TorchEncoder | None, classes_path: Path | None
) -> list[str]:
    """Return the names of the labels 0, 1, ..., which are also the columns of the logits."""
    if classes_path:
        return [
            name
            for name in map(normalize_cell, classes_path.read_text("utf-8-sig").splitlines())
            if name
        ]
    names = sorted(set(train.classes))
    spellings = {}
    for name in names:
        canonical = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(canonical, name)) != name:
            raise SystemExit(
                f"The classes {other!r} and {name!r} differ only in case, spacing or punctuation. "
                "Use one spelling, or list both in --classes."
            )
    if classifier is None:
        return names
    model_classes = getattr(getattr(classifier.model, "config", None), "id2label", {})
    if set(names) <= set(model_classes.values()):
        return [model_classes[column] for column in range(len(model_classes))]
    if all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        raise SystemExit(
            "Numeric class names sort differently as text, so the logits' column order is "
            "ambiguous: pass --classes."
        )
    return names


def to_labels(names: list[str], classes: list[str]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(names) - indices.keys()):
        raise SystemExit(f"Unknown classes {unknown[:5]}: rename them, or list all in --classes.")
    return np.array([indices[name] for name in names])


def load_classifier(source: str, is_image_data: bool) -> TorchEncoder:
    spec = get_encoder(source).spec
    if spec.provider == "timm":
        name = f"local-dir:{spec.model}" if Path(spec.model).is_dir() else spec.model
        model = timm.create_model(name, pretrained=True)
        config = timm.data.resolve_model_data_config(model)
        return TorchEncoder(model, timm.data.create_transform(**config))
    model_class, processor_class = (
        (transformers.AutoModelForImageClassification, transformers.AutoImageProcessor)
        if is_image_data
        else (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
    )
    options = {"trust_remote_code": False}
    model, loading_info = model_class.from_pretrained(
        spec.model, output_loading_info=True, **options
    )
    if loading_info["missing_keys"]:
        raise SystemExit(
            f"--classifier must be a trained classifier, got {source}, which lacks the weights "
            f"{sorted(loading_info['missing_keys'])[:5]}."
        )
    return TorchEncoder(model, processor_class.from_pretrained(spec.model, **options))


def preprocess_uncropped(image: Image.Image) -> torch.Tensor:
    pixels = (torch.tensor(np.asarray(image)) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return torch.nn.functional.interpolate(pixels.permute(2, 0, 1)[None], 224, mode="bicubic")[0]


def make_uncropped_encoder(name: str) -> TorchEncoder:
    spec = get_encoder(name).spec
    if spec.provider == "timm":
        model = timm.create_model(spec.model, pretrained=True, num_classes=0)
    else:
        model = transformers.AutoModel.from_pretrained(spec.model, trust_remote_code=False)
    return TorchEncoder(model, preprocess_uncropped, output="embedding")


def add_noise(pixels: np.ndarray, seed: Sequence[int], sigma: float) -> np.ndarray:
    return pixels + np.random.default_rng(seed).normal(0, sigma, pixels.shape)


def apply_blur(pixels: np.ndarray, seed: Sequence[int], sigma: float) -> np.ndarray:
    return gaussian_filter(pixels, (sigma, sigma, 0), mode="nearest")


class CorruptedImages:
    """A dataset that corrupts each image deterministically when it is read."""

    def __init__(
        self,
        paths: list[str],
        rows: range,
        corrupt: Callable[[np.ndarray, Sequence[int]], np.ndarray],
        seed: int,
    ) -> None:
        self.paths = paths
        self.rows = rows
        self.corrupt = corrupt
        self.seed = seed

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> np.ndarray:
        row = self.rows[index]
        image = load_image(self.paths[row])
        # Resize first: downscaling afterward would average out the corruption.
        if min(image.size) >= 224:
            image = center_crop(resize(image, 256), 224)
        return self.corrupt(np.asarray(image) / 255, (self.seed, row)).clip(0, 1)


def write_embeddings(
    directory: Path,
    encoder: MultiViewEncoder,
    X: list[str] | CorruptedImages,
    source: object,
    **columns: np.ndarray,
) -> None:
    """Embed and save X. ``source`` identifies the samples, so two runs cannot misalign rows."""
    digest_path = directory / "source.txt"
    digest = hashlib.sha256(repr(source).encode()).hexdigest()
    labels_path = directory / "labels.npy"
    if (digest_path.exists() and digest_path.read_text() != digest) or (
        labels_path.exists() and not np.array_equal(np.load(labels_path), columns["labels"])
    ):
        raise SystemExit(
            f"{directory} holds other rows. Use the options that wrote it, or another directory."
        )
    views = encoder.transform(X)
    directory.mkdir(parents=True, exist_ok=True)
    digest_path.write_text(digest)
    for name, values in [*views.items(), *columns.items()]:
        np.save(directory / f"{name}.npy", values)
    print(f"{directory}: {views}", flush=True)
    if "logits" in views.names:
        correct = views["logits"].argmax(axis=1) == columns["labels"]
        print(f"  The classifier's accuracy is {correct.mean():.1%}.")


def make_encoder(options: argparse.Namespace, classifier: TorchEncoder | None) -> MultiViewEncoder:
    members = {} if classifier is None else {"classifier": classifier}
    for model in options.models:
        view = re.split(r"[:/\\]", model.rstrip("/\\"))[-1]
        if view in {*members, "classifier", "labels", "is_train", "rows"}:
            raise SystemExit(f"{model} would be saved as {view}.npy, which is already in use.")
        members[view] = make_uncropped_encoder(model) if options.uncropped else model
    return MultiViewEncoder(members, precision=options.precision, cache_dir=options.cache_dir)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name in ("train", "test", "output"):
        add(name, type=Path)
    add("--models", nargs="+", required=True, help="names that get_encoder knows")
    add("--classifier", help="timm:NAME or hf:NAME, from the hub or a directory")
    add("--classes", type=Path, help="one name per line, in the logits' order; by default sorted")
    add("--shifted", nargs="+", default=[], metavar="NAME=SPLIT", help="more test sets")
    sigmas = {"nargs": "+", "type": float, "default": [], "metavar": "SIGMA"}
    add("--noise", **sigmas, help="Gaussian noise, where white is 1")
    add("--blur", **sigmas, help="Gaussian blur, in pixels")
    add("--corrupted-rows", nargs=2, type=int, default=[0, None], help="start and stop test row")
    add("--shifts-only", action="store_true", help="skip the clean rows")
    add("--uncropped", action="store_true", help="whole images at 224 px, normalized for ImageNet")
    add("--keep-order", action="store_true", help="by file name or line, instead of shuffled")
    add("--seed", type=int, default=0)
    add("--precision", default="float32", choices=["float32", "float16", "bfloat16"])
    add("--cache-dir", help="lets a stopped run resume, and keeps the embeddings out of memory")
    add("--text-column", default="text")
    add("--label-column", default="label")
    add("--encoding", default="utf-8-sig", help="of the CSV files")
    options = parser.parse_args(arguments)
    if (options.noise or options.blur or options.uncropped) and not options.test.is_dir():
        parser.error("--noise, --blur and --uncropped require image directories")
    if not all(re.fullmatch(r"\w[\w.-]*=.+", shift) for shift in options.shifted):
        parser.error("--shifted takes NAME=SPLIT, such as sketch=data/imagenet-sketch")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    train, test = read_split(options.train, options), read_split(options.test, options)
    shifted = {
        name: read_split(Path(path), options)
        for name, path in (shift.split("=", 1) for shift in options.shifted)
    }
    is_image_data = options.train.is_dir()
    classifier = load_classifier(options.classifier, is_image_data) if options.classifier else None
    classes = get_class_order(train, classifier, options.classes)
    samples = train.samples + test.samples
    labels = to_labels(train.classes + test.classes, classes)
    shifted_labels = {name: to_labels(split.classes, classes) for name, split in shifted.items()}
    encoder = make_encoder(options, classifier)
    if classifier is not None:
        column_count = classifier.transform(samples[:1])["logits"].shape[1]
        if column_count != len(classes):
            raise SystemExit(
                f"The classifier has {column_count} classes and the data {len(classes)}. List the "
                "classifier's in --classes."
            )

    def identify_samples(samples: list[str]) -> list[str]:
        return [Path(sample).name for sample in samples] if is_image_data else samples

    if not options.shifts_only:
        is_train = np.arange(len(samples)) < len(train.samples)
        write_embeddings(
            options.output,
            encoder,
            samples,
            identify_samples(samples),
            labels=labels,
            is_train=is_train,
        )
    shifts = options.output / "shifts"
    for name, (X, _) in shifted.items():
        write_embeddings(
            shifts / name, encoder, X, identify_samples(X), labels=shifted_labels[name]
        )
    rows = range(len(train.samples), len(samples))[slice(*options.corrupted_rows)]
    columns = {"labels": labels[rows], "rows": np.array(rows)}
    for corruption, corrupt, sigmas in (
        ("noise", add_noise, options.noise),
        ("blur", apply_blur, options.blur),
    ):
        for sigma in sigmas:
            X = CorruptedImages(samples, rows, partial(corrupt, sigma=sigma), options.seed)
            directory = shifts / (corruption if len(sigmas) == 1 else f"{corruption}-{sigma:g}")
            write_embeddings(
                directory,
                encoder,
                X,
                (identify_samples(samples), rows, sigma, options.seed),
                **columns,
            )


if __name__ == "__main__":
    main()
