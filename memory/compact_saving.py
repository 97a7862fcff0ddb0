"""The rows and frames of a compact memory in its file: all their bytes, or where those lie."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import checks, heads
from .compact import CompactStore
from .file import Reader
from .packing import Dictionary
from .rows import NONE
from .segments import Segment, Segments
from .shelf import DamagedDirectory, File, FilePiece, MissingFrames, Piece

# A row of the index is a segment: its two keys, then the numbers of its head, its body and each
# leaf's dictionary among the pieces. A piece is its file, offset, size and checksum.
KEYS_AND_PIECES = 4


def to_write(store: CompactStore, is_whole: bool) -> tuple[dict[str, int], Iterator[np.ndarray]]:
    """The sizes for the header, and the arrays. Unless `is_whole`, every row must be packed."""
    packed, newest = store.levels
    oldest_key = store.rows.oldest_key
    segments = packed.from_key(oldest_key).list
    if len(newest):
        segments = [*segments, store.newest_as_segment(Piece)]
    if is_whole:
        segments = [each._replace(head=Piece(heads.write(store, each))) for each in segments]
    pieces = list(dict.fromkeys(piece for segment in segments for piece in segment.pieces))
    numbers: dict[Any, int] = {None: NONE} | {piece: i for i, piece in enumerate(pieces)}
    index = [
        [max(each.first_key, oldest_key), each.end_key, numbers[each.head], numbers[each.body]]
        + [numbers[groups.dictionary and groups.dictionary.piece] for groups in each.groups]
        for each in segments
    ]
    links = np.zeros((0, 2), np.int64) if is_whole else _links_between(store, index)

    def arrays() -> Iterator[np.ndarray]:
        yield np.array(index, np.int64)
        yield np.array([_place(piece, is_whole) for piece in pieces], np.int64)
        yield links
        for piece in pieces if is_whole else ():
            yield np.frombuffer(piece.read_all(), np.uint8)

    sizes = {"segments": len(index), "pieces": len(pieces), "links": len(links)}
    return sizes | {"bytes": sum(piece.size for piece in pieces)}, arrays()


def _place(piece: Any, is_whole: bool) -> list[int]:
    if is_whole:
        return [0, 0, piece.size, 0]
    return [piece.file.number, piece.offset, piece.size, piece.checksum]


def _links_between(store: CompactStore, index: list[list[int]]) -> np.ndarray:
    """The key and link of each row that got its link after its head was written."""
    links = [np.zeros((0, 2), np.int64)]
    for first_key, end_key, *_ in index:
        keys = np.arange(first_key, end_key)
        following = store.rows.table["next"][keys % store.rows.capacity]
        links.append(np.column_stack([keys, following])[following >= end_key])
    return np.concatenate(links)


class Saved:
    """Reads what `to_write` gave. Nothing is used until `restore`, which follows the checksum."""

    def __init__(self, store: CompactStore, sizes: dict[str, Any], reader: Reader) -> None:
        def table(name: str, columns: int) -> np.ndarray:
            count = checks.count(name, sizes[name], 0)
            return reader.new_bytes(8 * count * columns).view(np.int64).reshape(count, columns)

        self._store = store
        self._index = table("segments", KEYS_AND_PIECES + len(store.layout.cuts)).tolist()
        self._places = table("pieces", 4).tolist()
        self._links = table("links", 2)
        if sum(abs(place[2]) for place in self._places) != sizes["bytes"]:
            raise ValueError("the sizes of its pieces do not add up")
        self._pieces: list[Any] = []
        if not store.directory:
            self._pieces = [Piece(reader.new_bytes(place[2]).tobytes()) for place in self._places]

    def restore(self) -> None:
        """Fill the store's rows, and give it the segments."""
        store = self._store
        if store.directory:
            self._pieces = _in_files(store.directory.path, self._places)
        dictionaries: dict[int, Dictionary | None] = {NONE: None}
        segments = []
        rows = end_key = 0
        for entry in self._index:
            if not end_key <= entry[0] < entry[1] <= store.rows.next_key:
                raise ValueError("its segments are out of order")
            first_key, end_key, head, body, *own = entry
            for number in set(own) - dictionaries.keys():
                dictionaries[number] = Dictionary(self._pieces[number])
            head, body = self._pieces[head], self._pieces[body]
            wanted = range(first_key, end_key)
            found, groups = heads.read(
                head.read_all(), store, wanted, body.size, [dictionaries[n] for n in own]
            )
            segments.append(Segment(first_key, end_key, body, groups, head if head.file else None))
            rows += found
        if rows != len(store.rows) or (rows and self._index[0][0] != store.rows.oldest_key):
            raise ValueError("its segments do not hold its rows")
        store.rows.table["next"][self._links[:, 0] % store.rows.capacity] = self._links[:, 1]
        store.set_packed(Segments(segments))


def _in_files(folder: Path, places: list[list[int]]) -> list[FilePiece]:
    try:
        files = {number: File(folder, number) for number in {place[0] for place in places}}
    except FileNotFoundError as error:
        raise MissingFrames(
            f"{error.filename} is missing. If the memory's writer has since dropped these rows, "
            "load its directory again. Otherwise restore the file from a copy."
        ) from None
    for number, offset, size, _ in places:
        if not 0 <= offset <= offset + size <= files[number].size:
            raise DamagedDirectory(f"{files[number].path} is truncated. Copy it again.")
    return [FilePiece(files[number], *rest) for number, *rest in places]
