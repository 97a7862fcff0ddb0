"""What goes into a memory's file or checkpoint, and the checks on what comes out of one."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from . import checks, compact, file
from .atomic import replacing
from .compact import CompactStore
from .directory import CHECKPOINT, Blob, DamagedDirectory, Directory, File, FileBlob, MissingFrames
from .file import FileReader, MemoryFileError
from .guard import changes, reads
from .layout import Layout
from .priorities import LARGEST_ERROR, Prioritized
from .rows import NONE
from .segments import Dictionary, Segment, Segments
from .store import Store

if TYPE_CHECKING:
    from .replay import ReplayMemory

SETTINGS = ("capacity", "n_step", "gamma", "frame_stack", "padding", "compress")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
# A row of the index is a segment: its two keys, then the numbers of its head, its body and each
# leaf's dictionary among the blobs. A blob is its file, offset, size and checksum.
KEYS_AND_BLOBS = 4


@reads
def save(memory: "ReplayMemory", target: IO[bytes], folder: str | None) -> None:
    """Write a memory, with its `SETTINGS`.

    With `folder`, the rows and frames stay in the memory's directory, and the file names them.
    `folder` is where a reader of this file finds that directory.
    """
    store = memory.store
    priorities = memory.priorities
    settings = {name: getattr(memory, name) for name in SETTINGS}
    header: dict[str, Any] = {
        "settings": settings,
        "prioritized": priorities and asdict(priorities.settings),
        "largest_priority": priorities and priorities.largest,
        "generator": memory.randomness.generator().bit_generator.state,
        "seeded": memory.randomness.is_seeded,
        "next_key": memory.rows.next_key,
        "rows": len(memory.rows),
        "layout": store and store.layout.to_json(),
        "heap_bytes": store.frames.heap_bytes if store and not memory.compact else 0,
        "held_out": len(memory.held_out[0]) if memory.held_out else 0,
    }
    if memory.compact:
        settings["compact"] = True
    if memory.disk and folder:
        header |= {"directory": folder} | memory.disk.to_header()
    spans = memory.rows.spans()
    shares = [priorities.values()[span] for span in spans] if priorities else []
    held_out = [np.ascontiguousarray(leaf) for leaf in memory.held_out]
    arrays: Iterable[np.ndarray] = []
    if isinstance(store, CompactStore):
        header["sizes"], packed = compact_arrays(store, is_whole=not folder)
        arrays = itertools.chain(packed, shares, held_out)
    elif store:
        tables = [table[span] for table in _tables(store) for span in spans]
        arrays = [*tables, *shares, store.frames.data[: store.frames.heap_bytes], *held_out]
    file.write(target, header, arrays)


def _tables(store: Store) -> list[np.ndarray]:
    return [store.rows.table, store.ids, store.payload]


def read(
    cls: type["ReplayMemory"], source: IO[bytes], name: str, whole: bool, folder: Path | None
) -> "ReplayMemory":
    """Read a memory from `source`, and turn any fault found in it into a `MemoryFileError`."""
    if isinstance(source.read(0), str):
        raise TypeError(f"open {name} in binary mode, 'rb'")
    reader = FileReader(source, name)
    try:
        header = reader.header()
        settings = {key: header["settings"][key] for key in SETTINGS}
        prioritized = header["prioritized"] is not None and Prioritized(**header["prioritized"])
        memory = cls(**settings, compact="compact" in header["settings"], prioritized=prioritized)
        if memory.compact and "directory" in header:
            folder = folder or Path(name).parent / header["directory"]
            memory.disk = Directory(folder, header["checkpoint"])
        _fill(memory, header, reader)
    except MemoryFileError:
        raise
    except MemoryError as error:
        raise MemoryFileError(f"{name} is too large to load here: {error}") from None
    except MALFORMED as error:
        raise reader.altered(str(error)) from None
    if whole and source.read(1):
        raise reader.altered("more bytes follow its end")
    return memory


def _fill(memory: "ReplayMemory", header: dict[str, Any], reader: FileReader) -> None:
    """Read all that follows the header into the empty `memory`."""
    # The files of release 0.1 do not say whether their memory had a seed.
    memory.randomness.restore(header["generator"], is_seeded=header.get("seeded") is True)
    rows = memory.rows
    size = checks.count("rows", header["rows"], 0, rows.capacity if header["layout"] else 0)
    rows.counters[:] = checks.count("next_key", header["next_key"], size, 2**62), size
    if not header["layout"]:
        checks.count("next_key", header["next_key"], 0, 0)
        reader.finish()
        return

    store = memory.store_for(Layout.from_json(header["layout"]))
    memory.store = store
    packed = None
    if isinstance(store, CompactStore):
        packed = SavedSegments(store, header["sizes"], reader)
    else:
        for table, span in itertools.product(_tables(store), rows.spans()):
            reader.fill(table[span])
    priorities = reader.new_bytes(8 * len(rows) if memory.priorities else 0).view(np.float64)
    heap = reader.new_bytes(checks.count("heap_bytes", header["heap_bytes"], 0))
    held_out = checks.count("held_out", header["held_out"], 0)
    for leaf in store.layout.obs.leaves if held_out else ():
        data = reader.new_bytes(held_out * leaf.nbytes)
        memory.held_out.append(data.view(leaf.dtype).reshape(held_out, *leaf.shape))
    reader.finish()

    if packed:
        packed.restore()
    rows.check()
    slots = rows.all_slots()
    if not packed:
        store.frames.adopt(heap, store.ids, rows.keys[slots])
    if memory.priorities:
        largest = float(header["largest_priority"])
        in_range = np.all((priorities > 0) & (priorities <= largest))
        if not (1 <= largest <= LARGEST_ERROR and in_range):
            raise ValueError("a priority is out of range")
        memory.priorities.largest = largest
        memory.priorities.assign(slots, priorities)


def compact_arrays(
    store: CompactStore, is_whole: bool
) -> tuple[dict[str, int], Iterator[np.ndarray]]:
    """Return the header's sizes, and the arrays. Unless `is_whole`, every row must be packed."""
    packed, newest = store.levels
    oldest_key = store.rows.oldest_key
    segments = packed.from_key(oldest_key).list
    if len(newest):
        segments = [*segments, store.newest_as_segment(Blob)]
    if is_whole:
        segments = [each._replace(head=Blob(compact.write_head(store, each))) for each in segments]
    blobs = list(dict.fromkeys(blob for segment in segments for blob in segment.blobs))
    numbers: dict[Blob | None, int] = {None: NONE} | {blob: i for i, blob in enumerate(blobs)}
    index = [
        [max(each.first_key, oldest_key), each.end_key, numbers[each.head], numbers[each.body]]
        + [numbers[part.dictionary.blob if part.dictionary else None] for part in each.groups]
        for each in segments
    ]
    links = np.zeros((0, 2), np.int64) if is_whole else _links_between(store, index)

    def arrays() -> Iterator[np.ndarray]:
        yield np.array(index, np.int64)
        yield np.array([_place(blob, is_whole) for blob in blobs], np.int64)
        yield links
        for blob in blobs if is_whole else ():
            yield np.frombuffer(blob.read_all(), np.uint8)

    sizes = {"segments": len(index), "pieces": len(blobs), "links": len(links)}
    return sizes | {"bytes": sum(blob.size for blob in blobs)}, arrays()


def _place(blob: Blob, is_whole: bool) -> list[int]:
    if is_whole:
        return [0, 0, blob.size, 0]
    assert isinstance(blob, FileBlob)
    return [blob.file.number, blob.offset, blob.size, blob.checksum]


def _links_between(store: CompactStore, index: list[list[int]]) -> np.ndarray:
    """Return the key and link of each row that got its link after its head was written."""
    links = [np.zeros((0, 2), np.int64)]
    for first_key, end_key, *_ in index:
        keys = np.arange(first_key, end_key)
        following = store.rows.table["next"][keys % store.rows.capacity]
        links.append(np.column_stack([keys, following])[following >= end_key])
    return np.concatenate(links)


class SavedSegments:
    """Reads what `compact_arrays` gave. Nothing is used until `restore`, after the checksum."""

    def __init__(self, store: CompactStore, sizes: dict[str, Any], reader: FileReader) -> None:
        def table(name: str, columns: int) -> np.ndarray:
            count = checks.count(name, sizes[name], 0)
            return reader.new_bytes(8 * count * columns).view(np.int64).reshape(count, columns)

        self._store = store
        self._index = table("segments", KEYS_AND_BLOBS + len(store.layout.cuts)).tolist()
        self._places = table("pieces", 4).tolist()
        self._links = table("links", 2)
        if sum(abs(place[2]) for place in self._places) != sizes["bytes"]:
            raise ValueError("the sizes of its pieces do not add up")
        self._blobs: Sequence[Blob] = []
        if not store.directory:
            self._blobs = [Blob(reader.new_bytes(place[2]).tobytes()) for place in self._places]

    def restore(self) -> None:
        """Fill the store's rows, and give it the segments."""
        store = self._store
        if store.directory:
            self._blobs = _in_files(store.directory.path, self._places)
        dictionaries: dict[int, Dictionary | None] = {NONE: None}
        segments = []
        rows = end_key = 0
        for entry in self._index:
            if not end_key <= entry[0] < entry[1] <= store.rows.next_key:
                raise ValueError("its segments are out of order")
            first_key, end_key, head, body, *own = entry
            for number in set(own) - dictionaries.keys():
                dictionaries[number] = Dictionary(self._blobs[number])
            head, body = self._blobs[head], self._blobs[body]
            wanted = range(first_key, end_key)
            found, groups = compact.read_head(
                head.read_all(), store, wanted, body.size, [dictionaries[n] for n in own]
            )
            segments.append(Segment(first_key, end_key, body, groups, head if head.file else None))
            rows += found
        if rows != len(store.rows) or (rows and self._index[0][0] != store.rows.oldest_key):
            raise ValueError("its segments do not hold its rows")
        store.rows.table["next"][self._links[:, 0] % store.rows.capacity] = self._links[:, 1]
        store.set_packed(Segments(segments))


def _in_files(folder: Path, places: list[list[int]]) -> list[FileBlob]:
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
    return [FileBlob(files[number], *rest) for number, *rest in places]


def new_directory(path: str | os.PathLike[str]) -> Directory:
    """Lock a directory for an empty memory, unless it holds another's files."""
    if Path(path, CHECKPOINT).exists():
        raise FileExistsError(
            f"{path} already holds a memory. Open it with ReplayMemory.load, or name another."
        )
    directory = Directory(path)
    directory.lock()
    if directory.paths():
        directory.unlock()
        raise FileExistsError(
            f"{path} holds .frames files of another memory, which a run may still need. Name "
            "another directory."
        )
    return directory


def discard_frames(folder: Path) -> None:
    """Delete the frames that no checkpoint of a directory needs."""
    directory = Directory(folder)
    directory.lock()
    directory.tidy([])
    directory.unlock()


@changes
def write_references(memory: "ReplayMemory", target: IO[bytes]) -> None:
    """Write a memory file that only says where in the directory its rows and frames are."""
    directory = memory.disk
    assert directory
    store = memory.store
    if isinstance(store, CompactStore) and len(store.levels.newest):
        memory.become_writer()
        store.pack()
    if directory.is_ours:
        directory.require_whole(store.blobs if isinstance(store, CompactStore) else [])
        directory.sync()
    save(memory, target, str(directory.path))


@changes
def checkpoint(memory: "ReplayMemory", also_for: str) -> None:
    """Replace the directory's own file. With `also_for`, that owner's state is the same one."""
    directory = memory.disk
    if directory is None:
        raise ValueError("only a memory with a directory has checkpoints. Call save(path) instead.")
    memory.become_writer()
    store = memory.store
    if isinstance(store, CompactStore):
        store.pack()
    blobs = store.blobs if isinstance(store, CompactStore) else []
    directory.require_whole(blobs)
    files = {blob.file.number for blob in blobs}
    # Until the new file is in place, either it or the old one may be what a reader finds.
    directory.kept["replaced"] = set().union(*directory.kept.values())
    directory.kept |= dict.fromkeys(["checkpoint", also_for or "checkpoint"], files)
    directory.checkpoint = uuid.uuid4().hex
    directory.sync()
    with replacing(directory.path / CHECKPOINT) as target:
        save(memory, target, ".")
    directory.sync()
    del directory.kept["replaced"]
    directory.tidy(blobs)
