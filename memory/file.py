"""The container of a saved memory: a JSON header and raw arrays, each under a checksum.

docs/file-formats.md describes the bytes.
"""

import json
import struct
import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

MAGIC = b"\x89RELIVE\n"
VERSION = 2  # Only a compact memory needs it. Any other is still written as version 1.
PREFIX = struct.Struct("<8sII")  # Magic, version, length of the header.
CHECKSUM = struct.Struct("<I")
LARGEST_HEADER = 2**24
CHUNK = 2**22


class MemoryFileError(ValueError):
    """A file is not a saved memory, or is truncated, altered or from a newer release.

    Examples:
        >>> import io
        >>> from relive.memory import ReplayMemory
        >>> ReplayMemory.load(io.BytesIO(b"some text"))
        Traceback (most recent call last):
        relive.memory.file.MemoryFileError: the file is not a Relive memory. ...
    """


def _bytes_of(array: np.ndarray) -> memoryview:
    return memoryview(array.reshape(-1).view(np.uint8))  # type: ignore[arg-type]


def write(file: IO[bytes], header: dict[str, Any], arrays: Iterable[np.ndarray]) -> None:
    """Write the header, and then the bytes of each array."""
    text = json.dumps(header).encode()
    start = (
        PREFIX.pack(MAGIC, VERSION if header["settings"].get("compact") else 1, len(text)) + text
    )
    _write_all(file, memoryview(start + CHECKSUM.pack(zlib.crc32(start))))
    checksum = 0
    for array in arrays:
        data = _bytes_of(array)
        for at in range(0, len(data), CHUNK):
            checksum = zlib.crc32(data[at : at + CHUNK], checksum)
            _write_all(file, data[at : at + CHUNK])
    _write_all(file, memoryview(CHECKSUM.pack(checksum)))


def _write_all(file: IO[bytes], data: memoryview) -> None:
    while len(data):  # An unbuffered file may take only a part.
        data = data[file.write(data) or len(data) :]


class FileReader:
    """Reads what `write` wrote. Nothing in the arrays may be trusted before `finish`."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name, self._checksum = file, name, 0

    def header(self) -> dict[str, Any]:
        """Read and check all that comes before the arrays."""
        magic = self._read_up_to(len(MAGIC))
        if not MAGIC.startswith(magic):
            raise MemoryFileError(
                f"{self._name} is not a Relive memory. Give a file written by ReplayMemory.save."
            )
        prefix = magic + self._read(PREFIX.size - len(magic))
        _, version, length = PREFIX.unpack(prefix)
        if version > VERSION:
            raise MemoryFileError(
                f"{self._name} has format version {version}, which is newer than this release "
                f"reads ({VERSION}). Upgrade relive-rl."
            )
        if version < 1 or length > LARGEST_HEADER:
            raise self.altered("its header is not valid")
        text = self._read(length)
        if self._read(CHECKSUM.size) != CHECKSUM.pack(zlib.crc32(prefix + text)):
            raise self.altered("the checksum of its header is wrong")
        return json.loads(text)

    def fill(self, array: np.ndarray) -> None:
        """Read the next bytes into an array."""
        data = _bytes_of(array)
        for at in range(0, len(data), CHUNK):
            chunk = self._read(min(CHUNK, len(data) - at))
            self._checksum = zlib.crc32(chunk, self._checksum)
            data[at : at + CHUNK] = chunk

    def new_bytes(self, size: int) -> np.ndarray:
        """Read an array that grows as data arrives, so a false size costs no memory."""
        data = np.empty(0, np.uint8)
        while (start := len(data)) < size:
            data.resize(min(size, start + max(CHUNK, start // 4)), refcheck=False)
            self.fill(data[start:])
        return data

    def finish(self) -> None:
        """Check the checksum of all that was read."""
        if self._read(CHECKSUM.size) != CHECKSUM.pack(self._checksum):
            raise self.altered("the checksum of its data is wrong")

    def altered(self, sign: str) -> MemoryFileError:
        """Return the error for a file that shows this sign of damage."""
        return MemoryFileError(
            f"{self._name} was altered or damaged: {sign}. Restore it from another copy."
        )

    def _read_up_to(self, size: int) -> bytes:
        data = self._file.read(size)
        while len(data) < size and (more := self._file.read(size - len(data))):
            data += more
        return data

    def _read(self, size: int) -> bytes:
        data = self._read_up_to(size)
        if len(data) < size:
            raise MemoryFileError(
                f"{self._name} is truncated: it ends before its data does. Copy it again."
            )
        return data
