"""Packing the frames of many rows with zstd, in small groups that can be read one by one.

A group is a few frames that follow each other in an episode. Small groups are quick to unpack, and
a dictionary, which is trained on earlier frames, wins back what they lose in size.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import zstandard

from .file import MemoryFileError
from .shelf import Piece

GROUP_BYTES = 2**15
MOST_IN_A_GROUP = 16
LEVEL = 5
DICTIONARY_BYTES = 2**18
SMALLEST_DICTIONARY = 2**12
FEWEST_SAMPLES = 32
PERIOD_ROWS = 2**15
TOLERATED_GROWTH = 1.25  # Of a packed row, as when a game has moved on to other scenes.


class Dictionary:
    """What the frames of one leaf have in common, as zstd found it."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.zstd = zstandard.ZstdCompressionDict(piece.read_all())


class Retraining:
    """Decides when frames need a new dictionary. Each takes RAM, so there should be few."""

    def __init__(self) -> None:
        self.is_due = True
        self._sizes: list[float] = []  # Bytes a row, in each period since the last training.
        self._rows = 0
        self._bytes = 0

    def note(self, rows: int, nbytes: int, was_trained: bool, all_rows: int) -> None:
        """Count a new segment, in a memory that holds `all_rows`."""
        if was_trained:
            self.is_due = False
            self._sizes = []
        self._rows += rows
        self._bytes += nbytes
        if self._rows >= PERIOD_ROWS:
            self._sizes.append(self._bytes / self._rows)
            self._rows = self._bytes = 0
            is_old = 2 * len(self._sizes) * PERIOD_ROWS >= all_rows
            self.is_due = is_old or self._sizes[-1] > TOLERATED_GROWTH * self._sizes[0]


class Groups(NamedTuple):
    """Where the packed groups of one leaf lie in a segment's body."""

    edges: np.ndarray  # Group i runs from edges[i] to edges[i + 1].
    checksums: np.ndarray
    dictionary: Dictionary | None


def frames_in_a_group(frame_bytes: int) -> int:
    """Four for Atari, and one for a large picture."""
    return max(1, min(MOST_IN_A_GROUP, GROUP_BYTES // max(1, frame_bytes)))


def train_dictionary(groups: np.ndarray) -> bytes | None:
    """From a row of bytes for each group. None if they are too few for one to pay."""
    size = min(DICTIONARY_BYTES, groups.nbytes // 16)
    if size < SMALLEST_DICTIONARY or len(groups) < FEWEST_SAMPLES:
        return None
    samples: Any = [group.tobytes() for group in groups]
    # With every parameter given, zstd makes one pass and does not search for them.
    fixed: Any = {"k": 4000, "d": 8, "f": 18, "accel": 4, "steps": 1, "split_point": 1.0}
    try:
        return zstandard.train_dictionary(size, samples, level=LEVEL, **fixed).as_bytes()
    except zstandard.ZstdError:  # It has found nothing that they share.
        return None


def pack(groups: np.ndarray, dictionary: Dictionary | None, start: int) -> tuple[bytes, Groups]:
    """The packed groups, and where they lie if they are put at byte `start` of a body."""
    compressor = zstandard.ZstdCompressor(
        LEVEL, dictionary.zstd if dictionary else None, write_dict_id=False
    )
    packed = [compressor.compress(group) for group in groups]
    edges = np.cumsum([start, *map(len, packed)])
    checksums = np.array(list(map(zlib.crc32, packed)), np.uint32)
    return b"".join(packed), Groups(narrowed(edges), checksums, dictionary)


def narrowed(edges: np.ndarray) -> np.ndarray:
    """In half the RAM, unless a segment of huge pictures needs the room."""
    return edges.astype(np.uint32) if edges[-1] < 2**32 else edges


def unpack(packed: list[bytes], dictionary: Dictionary | None, room: np.ndarray) -> Iterator[int]:
    """Fill `room` with the next groups, again and again. Yields their number each time."""
    decompressor = zstandard.ZstdDecompressor(dictionary.zstd if dictionary else None)
    reader = decompressor.stream_reader(b"".join(packed), read_across_frames=True)
    for done in range(0, len(packed), len(room)):
        part = room[: len(packed) - done]
        try:
            is_whole = reader.readinto(part) == part.nbytes
        except zstandard.ZstdError:
            is_whole = False
        if not is_whole:
            raise MemoryFileError(
                "this memory's file was altered or damaged: some frames cannot be unpacked. "
                "Restore it from another copy."
            )
        yield len(part)
