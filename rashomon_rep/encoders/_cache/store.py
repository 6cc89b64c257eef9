"""One variant's files: ``cache_dir/v3/KEY/VARIANT/``."""

import hashlib
import io
import json
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from rashomon_rep._utils import IndexArray, write_atomically
from rashomon_rep.encoders.types import Outputs, RowOutputs

LOCK_TIMEOUT = 600  # Seconds.

_COMMIT_INTERVAL_SECONDS = 1.0
_KEY_BYTES = hashlib.sha256().digest_size
_CHECKSUM_BYTES = 4
_STORED_DTYPE = np.dtype("<f4")


def add_checksum(location: str, key: bytes, body: bytes) -> bytes:
    """Return a record. It is invalid under another ``key``, or in another ``location``."""
    checksum = zlib.crc32(location.encode() + key + body)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little") + body


def verify_record(location: str, key: bytes, record: bytes | None) -> bytes | None:
    """Return the body of a record, or None if it is corrupted."""
    body = (record or b"")[_CHECKSUM_BYTES:]
    return body if record == add_checksum(location, key, body) else None


def parse_row(body: bytes) -> RowOutputs:
    header, values = body.split(b"\n", 1)
    widths = json.loads(header)
    arrays = np.split(np.frombuffer(values, _STORED_DTYPE), np.cumsum([*widths.values()])[:-1])
    return dict(zip(widths, arrays, strict=True))


class DiskStore:
    """The cached rows of one model, and the key and status of each row of one job.

    ``rows.sqlite`` maps the hash of an input to its outputs. SQLite makes the writes atomic, and
    safe between processes. ``results/`` holds them again as one ``.npy`` for each list of inputs
    that was requested, which callers get memory-mapped. A row is verified against its checksum,
    and a result against the rows.
    """

    def __init__(self, directory: Path, row_count: int) -> None:
        self.directory = directory
        (directory / "results").mkdir(parents=True, exist_ok=True)
        self._location = "/".join(directory.parts[-3:])
        self._keys = np.zeros((row_count, _KEY_BYTES), np.uint8)
        self._is_hit = np.zeros(row_count, bool)
        self._is_written = np.zeros(row_count, bool)
        self._pending_records: list[tuple[bytes, bytes]] = []
        self._commit_time = -_COMMIT_INTERVAL_SECONDS
        self._lock = threading.Lock()
        self._path = directory / "rows.sqlite"
        self._database = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT, check_same_thread=False)
        try:
            for table in ("rows", "metadata"):
                self._execute(
                    f"CREATE TABLE IF NOT EXISTS {table} (key BLOB PRIMARY KEY, record BLOB)"
                )
        except OSError:
            self._database.close()
            raise

    def look_up_row(self, row: int, key: bytes) -> bool:
        """Record the key of a job's row, and return whether it is cached. This is thread-safe."""
        self._keys[row] = np.frombuffer(key, np.uint8)
        self._is_hit[row] = is_hit = self.read_body(key) is not None
        return is_hit

    def write_rows(self, rows: list[int], outputs: Outputs) -> None:
        widths = json.dumps({name: values.shape[1] for name, values in outputs.items()}).encode()
        concatenated = np.hstack(list(outputs.values()), dtype=_STORED_DTYPE)
        self._is_written[rows] = True
        self.add_bodies(
            (self._keys[row].tobytes(), widths + b"\n" + values.tobytes())
            for row, values in zip(rows, concatenated, strict=True)
        )

    def read_outputs(self, row_count: int) -> Outputs:
        self.commit()
        stem = hashlib.sha256(self._keys[:row_count].data).hexdigest()[:32]
        outputs = {}
        start = 0
        for name, width in json.loads(self._read_finished_row(0)[0]).items():
            path = self.directory / "results" / f"{stem}-{name}.npy"
            _ensure_content(path, partial(self._generate_npy, row_count, start, width))
            outputs[name] = np.load(path, mmap_mode="r")
            start += width
        return outputs

    def add_bodies(self, bodies: Iterable[tuple[bytes, bytes]]) -> None:
        """Add rows by key. They are committed about once a second."""
        for key, body in bodies:
            self._pending_records.append((key, add_checksum(self._location, key, body)))
        if time.monotonic() - self._commit_time >= _COMMIT_INTERVAL_SECONDS:
            self.commit()

    def add_metadata(self, key: bytes, body: bytes) -> None:
        record = add_checksum(self._location, key, body)
        self._execute("INSERT OR IGNORE INTO metadata VALUES (?, ?)", key, record)

    def read_body(self, key: bytes, table: str = "rows") -> bytes | None:
        """Return a record without its checksum. A corrupted one is deleted, to be recomputed."""
        records = self._execute(f"SELECT CAST(record AS BLOB) FROM {table} WHERE key = ?", key)
        body = verify_record(self._location, key, records[0][0]) if records else None
        if records and body is None:
            self._execute(f"DELETE FROM {table} WHERE key = ?", key)
        return body

    def is_empty(self) -> bool:
        return not self._execute("SELECT key FROM rows LIMIT 1")

    def list_hits(self) -> IndexArray:
        """Return the job's rows that were in the cache, except duplicates of its new rows."""
        keys = self._keys.view(f"S{_KEY_BYTES}")[:, 0]
        hits = np.flatnonzero(self._is_hit)
        return hits[~np.isin(keys[hits], keys[self._is_written])]

    def delete_written_rows(self) -> None:
        self.commit()
        keys = ((key.tobytes(),) for key in self._keys[self._is_written])
        with self._open_transaction():
            self._database.executemany("DELETE FROM rows WHERE key = ?", keys)

    def commit(self) -> None:
        records, self._pending_records = self._pending_records, []
        if records:
            with self._open_transaction():
                self._database.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?)", records)
        self._commit_time = time.monotonic()

    def close(self) -> None:
        try:
            self.commit()
        finally:
            self._database.close()

    def _read_finished_row(self, row: int) -> list[bytes]:
        """Return the widths and the values of a row that this job has found or saved."""
        if (body := self.read_body(self._keys[row].tobytes())) is None:
            raise self._make_error(f"the record of row {row} is missing")
        return body.split(b"\n", 1)

    def _generate_npy(self, row_count: int, start: int, width: int) -> Iterator[bytes]:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header,
            {"descr": _STORED_DTYPE.str, "fortran_order": False, "shape": (row_count, width)},
        )
        yield header.getvalue()
        columns = slice(start * _STORED_DTYPE.itemsize, (start + width) * _STORED_DTYPE.itemsize)
        yield from (self._read_finished_row(row)[1][columns] for row in range(row_count))

    def _execute(self, statement: str, *values: bytes) -> list[tuple[bytes | None]]:
        with self._open_transaction():
            return self._database.execute(statement, values).fetchall()

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                yield
        # SQLite's message can quote corrupted bytes.
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise self._make_error(str(error)) from error

    def _make_error(self, reason: str) -> OSError:
        return OSError(
            f"Cannot use the cache {self._path}: {reason}. Delete it if it is corrupted, or choose "
            "another cache_dir."
        )


def _ensure_content(path: Path, generate_content: Callable[[], Iterator[bytes]]) -> None:
    if _has_content(path, generate_content()):
        return
    try:
        with write_atomically(path) as file:
            file.writelines(generate_content())
    except PermissionError:
        # Windows cannot replace a file that another process has just written and mapped.
        if not _has_content(path, generate_content()):
            raise


def _has_content(path: Path, content: Iterator[bytes]) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in content)
    return False
