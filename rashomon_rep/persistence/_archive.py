"""The container: an uncompressed zip of aligned arrays, which ends with its own checksum."""

import hashlib
import io
import math
import mmap
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rashomon_rep._utils import FilePath, Float32Array, get_working_bytes, write_atomically

_CHECKSUM_PREFIX = b"rashomon_rep sha256:"
_DIGEST_LENGTH = 64
_ALIGNMENT = 64
# A member's header in a zip: 26 bytes, then the lengths of the name and extra field that follow.
_MEMBER_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_LENGTH = 20
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935
_BLOCK_BYTES = 2**18


class SavedFileError(ValueError):
    """A file is corrupted, has an unsupported format version, or uses untrusted types."""


class ArchiveWriter:
    def __init__(self, file: io.BufferedRandom, members: zipfile.ZipFile) -> None:
        self._file = file
        self._members = members

    def add_bytes(self, name: str, content: bytes) -> None:
        self._members.writestr(zipfile.ZipInfo(name), content)

    def add_array(self, name: str, array: NDArray[np.generic]) -> None:
        with self._open_aligned(name) as member:
            npy.write_array(member, array, allow_pickle=False)

    @contextmanager
    def add_rows(
        self, name: str, shape: tuple[int, int]
    ) -> Iterator[Callable[[Float32Array], int]]:
        """Yield ``append(block)``, for a float32 matrix that is written block by block."""
        with self._open_aligned(name) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(member, header)
            yield lambda block: member.write(np.ascontiguousarray(block, "<f4").data)

    def _open_aligned(self, name: str) -> IO[bytes]:
        headers = _MEMBER_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_LENGTH
        padding = -(self._file.tell() + headers) % _ALIGNMENT
        info = zipfile.ZipInfo(name)
        info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
        return self._members.open(info, "w", force_zip64=True)


@contextmanager
def write_archive(path: FilePath) -> Iterator[ArchiveWriter]:
    """Write an archive that replaces ``path`` only when it is complete and synced to disk."""
    with write_atomically(Path(path).resolve()) as file:
        with zipfile.ZipFile(file, "w") as members:
            members.comment = _CHECKSUM_PREFIX + bytes(_DIGEST_LENGTH)
            yield ArchiveWriter(file, members)
        digest = _compute_digest(file)
        file.seek(-_DIGEST_LENGTH, os.SEEK_END)
        file.write(digest)
        file.flush()
        os.fsync(file.fileno())


class ArchiveReader:
    """Copies members out of the file, so that a later write to the file cannot affect them.

    ``zipfile`` checks each member's CRC, which also detects a write during the copy.
    """

    def __init__(self, members: zipfile.ZipFile, directory: Path) -> None:
        self._members = members
        self._directory = directory
        # A member is read once, however many values refer to it.
        self._arrays: dict[str, NDArray[np.generic]] = {}
        self._pools: dict[str, Float32Array] = {}

    def get_size(self, name: str) -> int:
        return self._members.getinfo(name).file_size

    def read_bytes(self, name: str) -> bytes:
        return self._members.read(name)

    def read_array(self, name: str) -> NDArray[np.generic]:
        if name not in self._arrays:
            with self._members.open(name) as member:
                self._read_header(name, member)
                member.seek(0)
                self._arrays[name] = npy.read_array(member, allow_pickle=False)
        return self._arrays[name]

    def read_rows(self, name: str) -> Float32Array:
        """Return a read-only matrix of :meth:`ArchiveWriter.add_rows`. A large one is on disk."""
        if name not in self._pools:
            with self._members.open(name) as member:
                shape, fortran_order, dtype = self._read_header(name, member)
                if len(shape) != 2 or min(shape) < 1 or fortran_order or dtype != "<f4":
                    raise ValueError(f"{name} must be a float32 matrix, got {dtype} {shape}")
                buffer = self._copy_to_private_map(member, 4 * math.prod(shape))
            self._pools[name] = np.frombuffer(buffer, dtype).reshape(shape)
            self._pools[name].setflags(write=False)
        return self._pools[name]

    def _read_header(
        self, name: str, member: IO[bytes]
    ) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        """Return the shape, order and dtype, after checking that the member has that size."""
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(member)
        byte_count = self.get_size(name) - member.tell()
        # ``npy.read_array`` rejects an object array before it allocates.
        if not dtype.hasobject and math.prod(shape) * max(1, dtype.itemsize) != byte_count:
            raise ValueError(f"{name} declares {dtype} {shape}, but has {byte_count} bytes")
        return shape, fortran_order, dtype

    def _copy_to_private_map(self, member: IO[bytes], byte_count: int) -> mmap.mmap:
        if byte_count <= get_working_bytes() // 8:
            buffer = mmap.mmap(-1, byte_count)
            shutil.copyfileobj(member, buffer, _BLOCK_BYTES)
            return buffer
        # The system's temporary directory is often a small tmpfs.
        directories = [Path(tempfile.gettempdir()), self._directory]
        writable = [directory for directory in directories if os.access(directory, os.W_OK)]
        directory = max(writable, key=lambda candidate: shutil.disk_usage(candidate).free)
        if (free_bytes := shutil.disk_usage(directory).free) < byte_count:
            raise SavedFileError(
                f"Loading needs {byte_count:,} bytes for a private copy of a pool view, but "
                f"{directory} has {free_bytes:,} free. Set TMPDIR to a directory with more space."
            )
        with tempfile.TemporaryFile(dir=directory) as file:
            shutil.copyfileobj(member, file, _BLOCK_BYTES)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def read_archive(path: FilePath, verify: bool) -> Iterator[ArchiveReader]:
    """Open the file once, so that a save to the same path cannot mix two files."""
    with open(path, "rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, file_size - len(_CHECKSUM_PREFIX) - _DIGEST_LENGTH))
        trailer = file.read()
        if not trailer.startswith(_CHECKSUM_PREFIX):
            raise SavedFileError(
                f"{path} lacks the checksum trailer of rashomon_rep.save: it is truncated or "
                "altered, or another program wrote it. Copy or save it again. Open a pickle with "
                "pickle or joblib."
            )
        with zipfile.ZipFile(file) as members:
            check_uncompressed(members, file_size)
            if verify and trailer[-_DIGEST_LENGTH:] != _compute_digest(file):
                raise SavedFileError(
                    f"{path} was altered after it was saved: its checksum does not match. Copy or "
                    "save it again."
                )
            yield ArchiveReader(members, Path(path).resolve().parent)


def check_uncompressed(members: zipfile.ZipFile, file_size: int) -> None:
    """Raise ``ValueError`` if extracting every member could yield more than ``file_size`` bytes."""
    infos = members.infolist()
    if compressed := [info.filename for info in infos if info.compress_type != zipfile.ZIP_STORED]:
        raise ValueError(f"members must be uncompressed, but {compressed[0]} is compressed")
    if len({info.header_offset for info in infos}) < len(infos):
        raise ValueError("members must not overlap")
    if (total := sum(info.file_size for info in infos)) > file_size:
        raise ValueError(f"the members declare {total:,} bytes in a file of {file_size:,}")


def _compute_digest(file: IO[bytes]) -> bytes:
    """Hash all but the trailing digest. A memory map would cause SIGBUS if the file shrank."""
    digest = hashlib.sha256()
    byte_count = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH
    file.seek(0)
    for start in range(0, byte_count, _BLOCK_BYTES):
        digest.update(file.read(min(_BLOCK_BYTES, byte_count - start)))
    return digest.hexdigest().encode()
