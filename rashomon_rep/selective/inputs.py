"""Raw inputs in the user's containers, and the texts or paths that a pool stores."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from rashomon_rep._utils import IndexArray
from rashomon_rep.encoders.inputs import Samples, check_container
from rashomon_rep.encoders.types import Column

# Texts, images or paths in a sequence or a dataset, or the rows of a table or a matrix.
type RawInputs = Any


def check_inputs(X: RawInputs, name: str, *, allow_empty: bool = False) -> RawInputs:
    """Return X as a container that has a length, and that several models can read."""
    check_container(X, "input", name)
    if isinstance(X, Iterator) or not (hasattr(X, "shape") or hasattr(X, "__len__")):
        X = list(X)
    if not (allow_empty or count_rows(X)):
        raise ValueError(f"{name} must contain at least one input, got an empty container.")
    return X


def count_rows(X: RawInputs) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def is_table(X: RawInputs) -> bool:
    return len(getattr(X, "shape", ())) == 2


def to_input_list(X: RawInputs) -> list[object]:
    """Return one item per row. A row of a table with several named columns is a dict."""
    if hasattr(X, "columns"):
        if X.shape[1] == 1:
            return [value for (value,) in np.asarray(X, object).tolist()]
        if hasattr(X, "iloc"):
            return X.to_dict("records")
        return X.to_dicts() if hasattr(X, "to_dicts") else X.to_pylist()
    if isinstance(X, np.ndarray) and X.dtype.kind in "OUT" and X.shape[1:] in ((), (1,)):
        return X.ravel().tolist()
    return X.to_pylist() if hasattr(X, "to_pylist") else list(X)


def read_strings(X: RawInputs, column: Column, name: str) -> list[str]:
    """Return the text or the image path of each row."""
    try:
        samples = Samples(X, "text", column)
    except ValueError:  # A table with no column of texts.
        samples = Samples(X, "image", column)
    strings = []
    for row in range(len(samples)):
        if not isinstance(sample := samples[row], str | os.PathLike):
            raise ValueError(
                f"store_inputs=True needs a text or a path in each row of {name}, got "
                f"{type(sample).__name__} in row {row}. Use neighbor_id to look up other inputs."
            )
        strings.append(os.fsdecode(sample))
    return strings


@dataclass(eq=False, repr=False)
class StoredInputs(BaseEstimator):
    """Strings in one buffer, since a saved file's manifest is too small for a pool's texts."""

    def fit(self, strings: list[str]) -> Self:
        encoded = [string.encode(errors="surrogatepass") for string in strings]
        self.content_ = np.frombuffer(b"".join(encoded), np.uint8)
        self.offsets_ = np.cumsum([0, *map(len, encoded)])
        return self

    def concatenate(self, strings: list[str]) -> StoredInputs:
        """Return a new instance, with ``strings`` after this one's."""
        result = StoredInputs().fit(strings)
        result.content_ = np.append(self.content_, result.content_)
        result.offsets_ = np.append(self.offsets_[:-1], self.offsets_[-1] + result.offsets_)
        return result

    def take(self, rows: IndexArray) -> NDArray[np.object_]:
        """Return the strings of these rows, with None for row -1."""
        return np.array([self._decode_row(row) if row >= 0 else None for row in rows], object)

    def _decode_row(self, row: int) -> str:
        content = self.content_[self.offsets_[row] : self.offsets_[row + 1]]
        return content.tobytes().decode(errors="surrogatepass")
