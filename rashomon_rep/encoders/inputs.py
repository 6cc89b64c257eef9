"""Row-indexed access to the samples in lists, arrays, tables and datasets."""

import os
import sys
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rashomon_rep._utils import is_tensor
from rashomon_rep.encoders.types import Column, SamplesLike, Text
from rashomon_rep.views import Views

_DEFAULT_COLUMNS = frozendict(image=("image", "img"), text=("text", "sentence"))
_PAIR_COLUMNS = ("text", "text_pair")
# In characters. A long novel has about 3 million.
_MAX_TEXT_CHARACTERS = 100_000_000


def as_segments(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


class UnreadableInputError(OSError, ValueError):
    """One sample could not be read.

    Attributes
    ----------
    row : int
        Its index in X.
    finished : Views or None
        The embeddings of all the images before it, if there are any. Texts are validated before
        any is embedded.
    """

    row: int
    finished: Views | None = None


def make_read_error(
    row: int, modality: str, cause: Exception, path: str | None = None
) -> UnreadableInputError:
    location = f"{path} (row {row})" if path else f"in row {row}"
    reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
    message = f"Cannot read the {modality} {location}: {reason}."
    if modality == "image":
        message += " Replace or drop it."
        if row:
            message += " Earlier rows are in this error's .finished, and in cache_dir if it is set."
    error = UnreadableInputError(message)
    error.row = row
    return error


class Samples:
    """Thread-safe access by row index to the images or texts of any container."""

    def __init__(self, X: SamplesLike, modality: str, column: Column) -> None:
        self.modality = modality
        self._column = column
        self._items = _to_indexable(X, modality, column)
        # A dataset may read through one shared file handle.
        self._lock = threading.Lock()
        if len(self._items) == 0:
            raise ValueError(f"X must contain at least one {modality}, got an empty container.")

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: int) -> Any:
        return self._extract_sample(self._read_item(row))

    def read_texts(self) -> list[Text]:
        """Return every sample, validated as a string or a pair of strings."""
        texts = []
        # Whether these are text pairs, or texts with labels, depends on all rows.
        tuples = {}
        try:
            for row in range(len(self)):
                item = self._read_item(row)
                head = item[:2] if isinstance(item, tuple) else ()
                if len(head) == 2 and all(isinstance(value, str) for value in head):
                    tuples[row] = item
                texts.append(_validate_text(self._extract_sample(item)))
            is_dataset = is_instance_of(self._items, "torch.utils.data", "Dataset")
            has_sentences = _is_sentence_column([item[1] for item in tuples.values()])
            for row, item in tuples.items():
                if has_sentences and len(item) > 2 and not isinstance(item[2], str):
                    texts[row] = _validate_text(item[:2])
                elif has_sentences or not is_dataset:
                    raise ValueError(
                        f"{item!r:.60} has several strings, so it may be a text pair or a text and "
                        "its label. Pass {'text': first, 'text_pair': second}, or the text alone"
                    )
        except ValueError as error:
            raise make_read_error(row, "text", error) from error
        return texts

    def _read_item(self, row: int) -> Any:
        with self._lock:
            return self._items[row]

    def _extract_sample(self, item: Any) -> object:
        if isinstance(item, tuple) and item:
            item = item[0]
        if isinstance(item, Mapping) and not _is_stored_image(item):
            names = _choose_columns(list(item), self.modality, self._column)
            item = item[names[0]] if len(names) == 1 else tuple(item[name] for name in names)
        return item["bytes"] or item["path"] if _is_stored_image(item) else item


def _validate_text(text: object) -> Text:
    if isinstance(text, tuple) and len(text) == 2:
        return _validate_string(text[0]), _validate_string(text[1])
    return _validate_string(text)


def _validate_string(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(
            f"expected a string, or a pair as {{'text': first, 'text_pair': second}}, got "
            f"{text!r:.60}. Drop or fill that row"
        )
    if len(text) > _MAX_TEXT_CHARACTERS:
        raise ValueError(
            f"its {len(text):,} characters exceed the limit of {_MAX_TEXT_CHARACTERS:,}. Split it"
        )
    text.encode()  # Raises for a lone surrogate.
    return str(text)


def _is_sentence_column(values: list[str]) -> bool:
    """Whether most values are distinct and have several words, unlike labels or identifiers.

    Chinese, Japanese and Thai have no spaces, and their characters take three bytes in UTF-8.
    """
    sentences = {
        value
        for value in values
        if " " in value.strip() or len(value.encode()) >= 2.5 * max(len(value), 6)
    }
    return 2 * len(sentences) > len(values)


def _is_stored_image(item: object) -> bool:
    """Whether ``item`` is the undecoded value of a Hugging Face ``datasets.Image`` column."""
    return isinstance(item, Mapping) and item.keys() == {"bytes", "path"}


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Check for a class of an optional library without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _to_indexable(X: Any, modality: str, column: Column) -> Any:
    check_container(X, modality)
    if is_instance_of(X, "datasets", "Dataset"):
        return _select_dataset_column(X, modality, column)
    if _is_plain_image_folder(X):
        return [path for path, _ in X.samples]
    if hasattr(X, "columns"):
        names = _choose_columns(list(X.columns), modality, column)
        if len(names) == 2:
            pairs = zip(*(_to_indexable(X[name], modality, None) for name in names), strict=True)
            return [dict(zip(names, pair, strict=True)) for pair in pairs]
        X = X[names[0]]
    if hasattr(X, "to_list"):
        return X.to_list()
    if hasattr(X, "to_pylist"):
        return X.to_pylist()
    if isinstance(X, np.ndarray) and X.shape[1:] == (1,) and X.dtype.kind in "OUT":
        return X[:, 0]
    is_stream = is_instance_of(X, "torch.utils.data", "IterableDataset")
    return X if hasattr(X, "__getitem__") and hasattr(X, "__len__") and not is_stream else list(X)


def check_container(X: Any, modality: str, name: str = "X") -> None:
    """Raise ``TypeError`` for one sample, or for a container whose rows have no fixed order."""
    if isinstance(X, str | bytes | os.PathLike) or is_instance_of(X, "PIL.Image", "Image"):
        remedy = "Put one sample in a list. For a directory, pass list_images(path)[0]."
    elif isinstance(X, tuple) and len(X) == 2 and all(isinstance(part, list) for part in X):
        remedy = "Of the (paths, classes) from list_images, pass the paths."
    elif is_instance_of(X, "torch.utils.data", "DataLoader"):
        remedy = "A DataLoader batches and may shuffle: pass its .dataset."
    elif isinstance(X, Mapping | set | frozenset | Views):
        remedy = "Pass one list of raw samples, or one split of a dataset."
    elif not isinstance(X, Iterable) and not hasattr(X, "__getitem__"):
        remedy = "Pass a list, an array or a dataset."
    elif modality == "image" and _is_ambiguous_image_shape(X):
        remedy = (
            f"Shape {tuple(X.shape)} may be one image: put it in a list. Grayscale images have "
            "shape (n, height, width, 1)."
        )
    else:
        return
    raise TypeError(f"{name} must be a sequence of {modality}s, got {type(X).__name__}. {remedy}")


def _is_ambiguous_image_shape(X: Any) -> bool:
    if is_tensor(X):
        return X.ndim == 2 or (X.ndim == 3 and 3 in (X.shape[0], X.shape[2]))
    if not isinstance(X, np.ndarray) or X.dtype.kind not in "biuf":
        return False
    return X.ndim == 2 or (X.ndim == 3 and X.shape[2] in (1, 3, 4))


def _is_plain_image_folder(X: Any) -> bool:
    """Whether X is torchvision's ImageFolder with the default loader and no transform."""
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or type(X) is not module.ImageFolder:
        return False
    return X.transform is None and X.loader is module.default_loader


def _select_dataset_column(dataset: Any, modality: str, column: Column) -> Any:
    if dataset.format["type"] == "custom":
        return dataset
    datasets = sys.modules["datasets"]
    features = dataset.features
    images = [name for name in features if isinstance(features[name], datasets.Image)]
    strings = [name for name in features if "string" in getattr(features[name], "dtype", "")]
    candidates = (images if modality == "image" else []) or strings or list(features)
    names = _choose_columns(list(features) if column else candidates, modality, column)
    dataset = dataset.with_format(None).select_columns(names)
    if len(names) == 2:
        return dataset.to_list()
    name = names[0]
    if name in images:
        # The stored bytes are decoded in the worker threads, and only on a cache miss.
        return dataset.cast_column(name, datasets.Image(decode=False))
    return dataset[:][name] if name in strings else dataset


def _choose_columns(names: Sequence[Hashable], modality: str, column: Column) -> list[Hashable]:
    """Return the name of the column that holds the samples, or the two names of a text pair."""
    pair = _PAIR_COLUMNS if column is None else column
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if modality == "text" and is_pair and all(name in names for name in pair):
        return list(pair)
    if column in names:
        return [column]
    defaults = [name for name in names if len(names) == 1 or name in _DEFAULT_COLUMNS[modality]]
    if column is None and len(defaults) == 1:
        return defaults
    pair_hint = ". For text pairs, pass a tuple of two names" if modality == "text" else ""
    raise ValueError(
        f"column must name which of {list(names)} holds the {modality}s, got {column!r}{pair_hint}"
    )
