"""Copies rows from a format 2 cache, which is only ever read.

A ``v2`` directory does not record its model, and its name cannot be recomputed after an upgrade.
Its row keys are still valid, so embedding some of its inputs again shows whether it matches.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from rashomon_rep.encoders._cache.store import LOCK_TIMEOUT, DiskStore, parse_row, verify_record
from rashomon_rep.encoders.probes import get_widths
from rashomon_rep.encoders.tasks import SampleReader

_MAX_VERIFIED_ROWS = 32
_READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)


def migrate_rows(
    cache_dir: Path,
    store: DiskStore,
    reader: SampleReader,
    measure_error: Callable[[list[int], Callable[[bytes], bytes | None]], float],
    widths: dict[str, int],
) -> None:
    """Copy into ``store`` the ``v2`` directory that best matches the job's missing rows.

    ``widths`` are those of the model's outputs, or empty if unknown. Computing the row keys reads
    every sample, so it is deferred until some directory might match.
    """
    matches: list[tuple[float, Path, str]] = []
    missing: dict[bytes, int] | None = None
    for path in sorted(cache_dir.glob("v2/*/rows.sqlite")):
        location = f"v2/{path.parent.name}"
        if store.read_body(location.encode(), "metadata") is not None:
            continue
        with suppress(*_READ_ERRORS), _connect_read_only(path) as database:
            first = next(_read_bodies(database, location), None)
            if first is None or (widths and get_widths(parse_row(first[1])) != widths):
                continue
            if missing is None:
                keys = enumerate(reader.keys)
                missing = {key: row for row, key in keys if store.read_body(key) is None}
            if not (rows := _choose_rows(database, location, missing, reader)):
                continue
            error = measure_error(rows, partial(_read_body, database, location))
            if error <= 1:
                matches.append((error, path, location))
            else:
                store.add_metadata(location.encode(), b"mismatch")
    if matches:
        _, path, location = min(matches)
        _copy_rows(path, location, store)


def _choose_rows(
    database: sqlite3.Connection, location: str, missing: dict[bytes, int], reader: SampleReader
) -> list[int]:
    """Return the database's longest input, and others spaced evenly by insertion order."""
    inserted_rows = sorted(
        (row_id, row)
        for key, row in missing.items()
        for (row_id,) in database.execute("SELECT rowid FROM rows WHERE key = ?", (key,))
        if _read_body(database, location, key)
    )
    rows = [row for _, row in inserted_rows]
    if len(rows) <= _MAX_VERIFIED_ROWS:
        return rows
    indices = np.linspace(0, len(rows) - 1, _MAX_VERIFIED_ROWS - 1, dtype=np.intp)
    longest = rows[reader.sizes[rows].argmax()]
    return list(dict.fromkeys([longest, *(rows[index] for index in indices)]))


def _copy_rows(path: Path, location: str, store: DiskStore) -> None:
    # The rows after a corrupted page are embedded again.
    with suppress(*_READ_ERRORS), _connect_read_only(path) as database:
        for key_and_body in _read_bodies(database, location):
            store.add_bodies([key_and_body])
    store.commit()
    store.add_metadata(location.encode(), b"copied")


@contextmanager
def _connect_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    with ExitStack() as stack:
        uri = f"{path.as_uri()}?mode=ro"
        if (journal := path.with_name(f"{path.name}-journal")).exists():
            # A killed writer's journal must be rolled back, which writes. Do that to a copy.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            with suppress(FileNotFoundError):
                shutil.copyfile(journal, directory / journal.name)
            uri = shutil.copyfile(path, directory / path.name).as_uri()
        database = sqlite3.connect(uri, timeout=LOCK_TIMEOUT, uri=True)
        yield stack.enter_context(closing(database))


def _read_body(database: sqlite3.Connection, location: str, key: bytes) -> bytes | None:
    query = "SELECT CAST(record AS BLOB) FROM rows WHERE key = ?"
    record = database.execute(query, (key,)).fetchone()
    return record and verify_record(location, key, record[0])


def _read_bodies(database: sqlite3.Connection, location: str) -> Iterator[tuple[bytes, bytes]]:
    for key, record in database.execute("SELECT CAST(key AS BLOB), CAST(record AS BLOB) FROM rows"):
        if key and (body := verify_record(location, key, record)) is not None:
            yield key, body
