"""Data loading and table output that the papers' scripts share.

A data directory holds row-aligned files: one ``<view>.npy`` for each model, ``labels.npy``,
``is_train.npy`` and, optionally, ``logits.npy``. Each shifted test set is a subdirectory
``shifts/<name>/`` with some of the views, ``labels.npy`` and, optionally, ``logits.npy`` and
``rows.npy``, the row indices of its clean originals.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rashomon_rep import Views

sys.path.append(str(Path(__file__).resolve().parents[1]))
from benchmarks.common import Split, load_splits

__all__ = ["Shift", "Split", "load_shifts", "load_splits", "write_table"]

# Underscores inside a word are not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


class Shift(NamedTuple):
    X: Views
    y: np.ndarray
    original_indices: np.ndarray | None  # The clean samples' indices among the test rows.


def load_shifts(directory: str | Path) -> dict[str, Shift]:
    """Return the shifted test sets of a data directory, by name."""
    is_train = np.load(Path(directory, "is_train.npy")).astype(bool)
    shifts = {}
    for subdirectory in sorted(Path(directory).glob("shifts/*/")):
        arrays = {path.stem: np.load(path) for path in sorted(subdirectory.glob("*.npy"))}
        if "labels" not in arrays:
            raise SystemExit(f"{subdirectory} must contain labels.npy.")
        labels = arrays.pop("labels")
        rows = arrays.pop("rows", None)
        if rows is not None and is_train[rows].any():
            raise SystemExit(
                f"{subdirectory / 'rows.npy'} must index test rows, got training rows."
            )
        original_indices = None if rows is None else np.cumsum(~is_train)[rows] - 1
        shifts[subdirectory.name] = Shift(Views(arrays), labels, original_indices)
    return shifts


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 3) -> str:
    """Return a table in which floats have ``digits`` decimals, and all else is plain text."""

    def format_cell(value: object) -> str:
        if isinstance(value, float | np.floating):
            return "n/a" if np.isnan(value) else f"{value:.{digits}f}"
        return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))

    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(format_cell, line))} |\n" for line in lines)


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 3
) -> None:
    """Write a Markdown table to a file, and print it under the file's name."""
    table = format_table(header, rows, digits)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(table, encoding="utf-8")
    print(f"{path.name}\n\n{table}", flush=True)
