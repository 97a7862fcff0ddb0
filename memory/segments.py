"""Packing the frames of many rows with zstd, in small groups that can be read one by one.

A group is a few frames that follow each other in an episode. Small groups are quick to unpack, and
a dictionary, which is trained on earlier frames, wins back what they lose in size.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import zstandard

from .compiled import copy, kernel
from .directory import Blob, File
from .file import MemoryFileError

GROUP_BYTES = 2**15
MOST_IN_A_GROUP = 16
LEVEL = 5
DICTIONARY_BYTES = 2**18
SMALLEST_DICTIONARY = 2**12
FEWEST_SAMPLES = 32
PERIOD_ROWS = 2**15
TOLERATED_GROWTH = 1.25  # Of a packed row, as when a game has moved on to other scenes.
PART_BYTES = 2**22  # Of groups that are unpacked at once.


class Dictionary:
    """What the frames of one leaf have in common, as zstd found it."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.zstd = zstandard.ZstdCompressionDict(blob.read_all())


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
    """Return how many frames are packed together: four for Atari, and one for a large picture."""
    return max(1, min(MOST_IN_A_GROUP, GROUP_BYTES // max(1, frame_bytes)))


def train_dictionary(groups: np.ndarray) -> bytes | None:
    """Train on a row of bytes for each group. Return None if they are too few for that to pay."""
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
    """Compress the groups. Return their bytes, and where they lie from byte `start` of a body."""
    compressor = zstandard.ZstdCompressor(
        LEVEL, dictionary.zstd if dictionary else None, write_dict_id=False
    )
    packed = [compressor.compress(group) for group in groups]
    edges = np.cumsum([start, *map(len, packed)])
    checksums = np.array(list(map(zlib.crc32, packed)), np.uint32)
    return b"".join(packed), Groups(narrowed(edges), checksums, dictionary)


def narrowed(edges: np.ndarray) -> np.ndarray:
    """Return the edges in half the RAM, unless a segment of huge pictures needs the room."""
    return edges.astype(np.uint32) if edges[-1] < 2**32 else edges


def unpack(packed: list[bytes], dictionary: Dictionary | None, room: np.ndarray) -> Iterator[int]:
    """Fill `room` with the next groups, again and again. Yield their number each time."""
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


class Segment(NamedTuple):
    """The frames of the rows from `first_key` up to `end_key`, which name them by number."""

    first_key: int
    end_key: int
    body: Blob
    groups: list[Groups]  # For each leaf.
    head: Blob | None  # In a directory: its rows as they were when it was packed.

    @property
    def blobs(self) -> list[Blob]:
        """All that must be kept for it to be read again."""
        dictionaries = [part.dictionary.blob for part in self.groups if part.dictionary]
        return [self.body, *dictionaries, *([self.head] if self.head else [])]


class Segments:
    """The segments of a store, oldest first. A change makes a new list, in one assignment."""

    def __init__(self, segments: list[Segment], first_keys: np.ndarray | None = None) -> None:
        self.list = segments
        if first_keys is None:
            first_keys = np.array([segment.first_key for segment in segments], np.int64)
        self._first_keys = first_keys

    def with_newest(self, segment: Segment) -> "Segments":
        """Return these segments and one more."""
        return Segments([*self.list, segment], np.append(self._first_keys, segment.first_key))

    def from_key(self, key: int) -> "Segments":
        """Return the segments without those whose rows are all older than `key`."""
        gone = len(list(itertools.takewhile(lambda segment: segment.end_key <= key, self.list)))
        return Segments(self.list[gone:], self._first_keys[gone:]) if gone else self

    def before_key(self, key: int) -> "Segments":
        """Return the segments without the rows from `key` on."""
        count = int(np.searchsorted(self._first_keys, key))
        kept = self.list[:count]
        if kept and kept[-1].end_key > key:
            kept[-1] = kept[-1]._replace(end_key=key)
        return Segments(kept, self._first_keys[:count])

    @property
    def oldest_file(self) -> File | None:
        """The oldest segment's file. When it changes, an older file may have become free."""
        return self.list[0].body.file if self.list else None

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        groups = [part for segment in self.list for part in segment.groups]
        dictionaries = {part.dictionary for part in groups if part.dictionary}
        return (
            sum(segment.body.nbytes for segment in self.list)
            + sum(part.edges.nbytes + part.checksums.nbytes for part in groups)
            + sum(each.blob.size + each.blob.nbytes for each in dictionaries)
        )

    def read(
        self, leaf: int, keys: np.ndarray, ids: np.ndarray, rows: np.ndarray, out: np.ndarray
    ) -> None:
        """Fill `out[rows]` with the frames `ids` of the rows `keys`.

        `ids` has shape (rows, frames), and `out` has (all rows, frames, bytes of a frame).
        """
        size = frames_in_a_group(out.shape[2])
        owners = np.searchsorted(self._first_keys, keys, "right") - 1
        codes = ((owners[:, None] << 16) + ids // size).ravel()
        order = codes.argsort()
        wanted = np.empty((3, len(codes) + 1), np.int64)
        count = _list_groups(codes, order, wanted)
        at_once = min(count, max(1, PART_BYTES // (size * out.shape[2])))
        room = np.empty((at_once, size, out.shape[2]), np.uint8)
        done = 0
        for dictionary, packed in self._packed(leaf, *wanted[:2, :count].tolist()):
            for unpacked in unpack(packed, dictionary, room):
                _gather(room, wanted[2, done : done + unpacked + 1], order, ids, rows, out)
                done += unpacked

    def _packed(
        self, leaf: int, owners: list[int], numbers: list[int]
    ) -> list[tuple[Dictionary | None, list[bytes]]]:
        """Return the groups' bytes, in runs that have the same dictionary."""
        runs: list[tuple[Dictionary | None, list[bytes]]] = []
        for owner, number in zip(owners, numbers, strict=True):
            segment = self.list[owner]
            groups = segment.groups[leaf]
            if not runs or groups.dictionary is not runs[-1][0]:
                runs.append((groups.dictionary, []))
            runs[-1][1].append(segment.body.read_group(groups, number))
        return runs


@kernel
def _list_groups(codes: np.ndarray, order: np.ndarray, wanted: np.ndarray) -> int:
    """List each group once: its segment, its number, and where its frames start in `order`."""
    count = 0
    for i in range(len(order)):
        code = codes[order[i]]
        if i == 0 or code != codes[order[i - 1]]:
            wanted[0, count], wanted[1, count], wanted[2, count] = code >> 16, code & 0xFFFF, i
            count += 1
    wanted[2, count] = len(order)
    return count


@kernel
def _gather(
    groups: np.ndarray, starts: np.ndarray, order: np.ndarray, ids: np.ndarray, rows: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Copy each frame of these unpacked groups to the places that want it."""
    _, size, nbytes = groups.shape
    frames = ids.shape[1]
    for group in range(len(starts) - 1):
        for place in order[starts[group] : starts[group + 1]]:
            i, j = place // frames, place % frames
            source = np.int64(groups.ctypes.data) + (group * size + ids[i, j] % size) * nbytes
            copy(np.int64(out.ctypes.data) + (rows[i] * frames + j) * nbytes, source, nbytes)
