"""Atomic file replacement."""

import io
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[io.BufferedRandom]:
    """Yield a temporary file beside ``path``, and rename it to ``path`` if the block succeeds."""
    # The name does not contain ``path.name``, which may already have the maximum length.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with open(temporary_path, "xb+") as file:
            if path.is_file():
                shutil.copymode(path, temporary_path)
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
