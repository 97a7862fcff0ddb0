"""The older rows of a compact memory, whose frames are packed in segments that never change."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from . import packing
from .compiled import copy, kernel
from .packing import Dictionary, Groups
from .shelf import Piece

PART_BYTES = 2**22  # Of groups that are unpacked at once.


class Segment(NamedTuple):
    """The frames of the rows from `first_key` up to `end_key`, which name them by number."""

    first_key: int
    end_key: int
    body: Piece
    groups: list[Groups]  # For each leaf.
    head: Piece | None  # In a directory: its rows as they were when it was packed.

    @property
    def pieces(self) -> list[Piece]:
        """All that must be kept for it to be read again."""
        dictionaries = [part.dictionary.piece for part in self.groups if part.dictionary]
        return [self.body, *dictionaries, *([self.head] if self.head else [])]


class Segments:
    """A list of them, oldest first. A change makes a new list, and so takes one assignment."""

    def __init__(self, segments: list[Segment], first_keys: np.ndarray | None = None) -> None:
        self.list = segments
        if first_keys is None:
            first_keys = np.array([segment.first_key for segment in segments], np.int64)
        self._first_keys = first_keys

    def with_newest(self, segment: Segment) -> "Segments":
        """These, and one more."""
        return Segments([*self.list, segment], np.append(self._first_keys, segment.first_key))

    def from_key(self, key: int) -> "Segments":
        """Without those whose rows are all older than `key`."""
        gone = len(list(itertools.takewhile(lambda segment: segment.end_key <= key, self.list)))
        return Segments(self.list[gone:], self._first_keys[gone:]) if gone else self

    def before_key(self, key: int) -> "Segments":
        """Without the rows from `key` on."""
        count = int(np.searchsorted(self._first_keys, key))
        kept = self.list[:count]
        if kept and kept[-1].end_key > key:
            kept[-1] = kept[-1]._replace(end_key=key)
        return Segments(kept, self._first_keys[:count])

    @property
    def oldest_file(self) -> Any:
        """When this changes, an older file may have become free."""
        return self.list[0].body.file if self.list else None

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        groups = [part for segment in self.list for part in segment.groups]
        dictionaries = {part.dictionary for part in groups if part.dictionary}
        return (
            sum(segment.body.nbytes for segment in self.list)
            + sum(part.edges.nbytes + part.checksums.nbytes for part in groups)
            + sum(each.piece.size + each.piece.nbytes for each in dictionaries)
        )

    def read(
        self, leaf: int, keys: np.ndarray, ids: np.ndarray, rows: np.ndarray, out: np.ndarray
    ) -> None:
        """Fill `out[rows]` with the frames `ids` of the rows `keys`.

        `ids` has shape (rows, frames), and `out` has (all rows, frames, bytes of a frame).
        """
        size = packing.frames_in_a_group(out.shape[2])
        owners = np.searchsorted(self._first_keys, keys, "right") - 1
        codes = ((owners[:, None] << 16) + ids // size).ravel()
        order = codes.argsort()
        wanted = np.empty((3, len(codes) + 1), np.int64)
        count = _list_groups(codes, order, wanted)
        at_once = min(count, max(1, PART_BYTES // (size * out.shape[2])))
        room = np.empty((at_once, size, out.shape[2]), np.uint8)
        done = 0
        for dictionary, packed in self._packed(leaf, *wanted[:2, :count].tolist()):
            for unpacked in packing.unpack(packed, dictionary, room):
                _gather(room, wanted[2, done : done + unpacked + 1], order, ids, rows, out)
                done += unpacked

    def _packed(
        self, leaf: int, owners: list[int], numbers: list[int]
    ) -> list[tuple[Dictionary | None, list[bytes]]]:
        """The groups' bytes, in runs that have the same dictionary."""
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
