"""The store of a compact memory, which packs all but its newest rows into zstd segments.

Packing changes nothing that a reader sees, and takes effect in one assignment. So it can be
interrupted or fail anywhere, as it does on a full disk.
"""

import io
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from . import codec, segments
from .compiled import kernel
from .directory import Blob, Directory, FileBlob
from .frames import Frames
from .layout import Layout
from .rows import NONE, ROW, Rows, append
from .segments import Dictionary, Groups, Segment, Segments
from .store import Store, drop_lost_links

SEGMENT_ROWS = 1024
SEGMENT_BYTES = 2**26  # Of new frames, which are all unpacked at once to be packed.


class Newest:
    """The rows that are not yet packed, whose frames are still patches in a heap.

    They have consecutive keys from `first_key`. A row's place is its distance from that.
    """

    def __init__(self, layout: Layout, size: int, compress: bool, first_key: int) -> None:
        self.first_key = first_key
        self.frames = Frames(layout, size, compress)
        self.ids = np.zeros((size, 2, layout.frames), np.uint32)
        self.episodes = np.zeros(size, np.int32)  # The place of each row's first step in here.
        self.counter = np.zeros(1, np.int64)  # An array, so that compiled code can add to it.

    def __len__(self) -> int:
        return self.counter.item()

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        return self.frames.nbytes + self.ids.nbytes + self.episodes.nbytes

    def groups(self, leaf: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a leaf's distinct frames, episode by episode, as a row of bytes for each group.

        Also returns the frames' numbers in that order, in the shape of the leaf's `ids`.
        """
        frames, nbytes, _, column, _ = self.frames.leaves[leaf].tolist()
        order = self.episodes[: len(self)].argsort(kind="stable")
        ids = self.ids[order, :, column : column + frames]
        distinct, first_uses, inverse = np.unique(ids.ravel(), True, True)
        by_use = first_uses.argsort()
        numbers = np.empty(ids.shape, np.uint16)
        numbers[order] = by_use.argsort()[inverse].reshape(ids.shape)
        size = segments.frames_in_a_group(nbytes)
        padded = np.pad(distinct[by_use], (0, -len(distinct) % size), "edge")
        return self._decoded(leaf, padded).reshape(len(padded) // size, size * nbytes), numbers

    def _decoded(self, leaf: int, ids: np.ndarray) -> np.ndarray:
        """Return the bytes of the frames `ids` of one leaf."""
        single = self.frames.leaves[leaf : leaf + 1].copy()
        single["frames"] = 1
        single["column"] = 0
        nbytes = single["nbytes"].item()
        # The codec reads pairs, so the first half stand for obs and the rest for next_obs.
        pairs = np.ascontiguousarray(
            np.pad(ids, (0, len(ids) % 2), "edge").reshape(2, -1, 1).swapaxes(0, 1)
        )
        places = np.arange(len(pairs))
        out = np.empty(pairs.size * nbytes + codec.SLACK, np.uint8)
        codec.read_frames(
            self.frames.data, self.frames.shift, single, 0, pairs, places, places, out
        )
        return out[: len(ids) * nbytes]


class Levels(NamedTuple):
    """The two places that a compact store has for frames. Every row is in one of them."""

    packed: Segments
    newest: Newest


class CompactStore(Store):
    """A store that packs its frames into segments, in the RAM or in a directory.

    A packed row's `ids` are the numbers of its frames in its segment.
    """

    ID = np.uint16

    def __init__(
        self, layout: Layout, rows: Rows, compress: bool, directory: Directory | None
    ) -> None:
        self.directory = directory
        self._compress = compress
        step_bytes = sum(cut.frame_bytes for cut in layout.cuts)
        most_ids = 2**16 // (2 * max(cut.frames for cut in layout.cuts))
        self._size = max(
            1, min(SEGMENT_ROWS, rows.capacity, most_ids, SEGMENT_BYTES // max(1, step_bytes))
        )
        super().__init__(layout, rows, compress)
        self.rows_at_once = min(self.rows_at_once, self._size)
        self._dictionaries: list[Dictionary | None] = [None] * len(layout.cuts)
        self._retraining = segments.Retraining()

    def _new_frames(self, compress: bool) -> "CompactStore":  # type: ignore[override]
        """Start with no frames. The store itself answers for them, as they are in two places."""
        self.set_packed(Segments([]))
        return self

    def set_packed(self, packed: Segments) -> None:
        """Let these segments hold every row."""
        newest = Newest(self.layout, self._size, self._compress, self.rows.next_key)
        self.levels = Levels(packed, newest)

    # What the forecast and `nbytes` ask of the frames

    @property
    def frame_bytes(self) -> int:
        """The RAM that the frames take."""
        return self.levels.packed.nbytes + self.levels.newest.nbytes

    @property
    def used_bytes(self) -> int:
        """The RAM of the packed frames, as the newest segment foretells it."""
        return int(self.recent_bytes_per_row(0, 0) * len(self.rows))

    def recent_bytes_per_row(self, nbytes: int, next_key: int) -> float:
        """Return the RAM that a row's frames took in the newest segments."""
        recent = self.levels.packed.list[-8:]
        rows = sum(segment.end_key - segment.first_key for segment in recent)
        return sum(segment.body.nbytes for segment in recent) / max(1, rows)

    # Writing

    def commit(self, first_key: int, count: int) -> None:
        """Add the staged steps in one compiled call, after packing the newest rows if need be."""
        newest = self.levels.newest
        # Keys jump ahead when rows are forgotten, and the newest rows must have no gap.
        if len(newest) + count > self._size or newest.first_key + len(newest) != first_key:
            self.pack()
            self._forecast.check()
            newest = self.levels.newest
        self._forget_old_streams()
        self._check_links_to_packed_rows(count)
        frames = newest.frames
        staging = self._staging
        if not frames.has_room(count):
            frames.make_room(count, 0)
        _write(
            frames.data, frames.space, frames.blocks, frames.leaves, frames.scratch,
            newest.ids, newest.episodes, newest.counter, newest.first_key,
            self.rows.table, self.rows.counters, self.payload,
            count, staging.steps, staging.pairs, staging.ids, staging.payload,
        )  # fmt: skip

    def pack_ahead_of(self, count: int) -> None:
        """Pack now if `count` more rows would force it, so a full disk refuses the whole batch."""
        if self.directory and count <= self._size < len(self.levels.newest) + count:
            self.pack()

    def _check_links_to_packed_rows(self, count: int) -> None:
        """Unlink each staged step whose obs is not its packed row's next_obs, byte for byte."""
        previous = self._staging.steps["previous"]
        boundary = self.levels.newest.first_key
        for i, key in enumerate(previous[:count].tolist()):
            if NONE < key < boundary and self.rows.holds(key):
                slot = np.array([key % self.rows.capacity])
                stored = [
                    self._read_bytes(leaf, slot, slot)[1] for leaf in range(len(self.layout.cuts))
                ]
                if not np.array_equal(np.concatenate(stored), self._staging.pairs[i, 0]):
                    previous[i] = NONE

    def pack(self) -> None:
        """Move all the newest rows to a segment, and drop the segments that no row needs."""
        before = self.levels.packed
        packed = before.from_key(self.rows.oldest_key)
        if len(self.levels.newest):
            packed = packed.with_newest(self._store_newest())
        self.set_packed(packed)
        if self.directory and packed.oldest_file is not before.oldest_file:
            self.directory.tidy(self.blobs)

    def _store_newest(self) -> Segment:
        """Pack the newest rows into the RAM or the directory, training dictionaries if due."""
        may_train = self._retraining.is_due and self.rows.capacity >= 4 * self._size
        trains = may_train and 2 * len(self.levels.newest) > self._size
        segment = self.newest_as_segment(self.directory.put if self.directory else Blob, trains)
        if self.directory:
            segment = segment._replace(head=self.directory.put(write_head(self, segment)))
        self._dictionaries = [groups.dictionary for groups in segment.groups]
        self._retraining.note(len(self.levels.newest), segment.body.size, trains, len(self.rows))
        return segment

    def newest_as_segment(self, put: Callable[[bytes], Blob], trains: bool = False) -> Segment:
        """Pack the newest rows. This fills their `ids`, which nothing reads until they move."""
        newest = self.levels.newest
        end_key = newest.first_key + len(newest)
        slots = np.arange(newest.first_key, end_key) % self.rows.capacity
        body = b""
        all_groups = []
        all_numbers = []
        for leaf, dictionary in enumerate(self._dictionaries):
            groups, numbers = newest.groups(leaf)
            if trains and (trained := segments.train_dictionary(groups)):
                dictionary = Dictionary(put(trained))
            packed, where = segments.pack(groups, dictionary, len(body))
            body += packed
            all_groups.append(where)
            all_numbers.append(numbers)
        self.ids[slots] = np.concatenate(all_numbers, axis=2)
        return Segment(newest.first_key, end_key, put(body), all_groups, None)

    @property
    def blobs(self) -> list[FileBlob]:
        """What a directory must keep: all that the rows need, and the dictionaries in use."""
        in_use = [blob for segment in self.levels.packed.list for blob in segment.blobs]
        return cast(list[FileBlob], in_use + [each.blob for each in self._dictionaries if each])

    def forget_frames_from(self, key: int) -> None:
        """Drop what only the rows from `key` on have needed."""
        packed, newest = self.levels
        newest.counter[0] = min(len(newest), max(0, key - newest.first_key))
        self.levels = Levels(packed.before_key(key), newest)
        if not len(newest):
            self.set_packed(self.levels.packed)

    def clear_frames(self) -> None:
        """Give the frames' RAM back, once no row needs them."""
        self.set_packed(Segments([]))
        self._forecast.start_over()

    # Reading

    def _read_bytes(self, leaf: int, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        packed, newest = self.levels
        heap = newest.frames
        frames, nbytes, _, column, _ = heap.leaves[leaf].tolist()
        slots = np.concatenate([first, last])
        keys = self.rows.keys[slots]
        out = np.empty((len(slots), frames, nbytes), np.uint8)
        is_new = keys >= newest.first_key
        rows = np.flatnonzero(~is_new)
        if len(rows) and nbytes:
            ids = self.ids[slots[rows], rows // len(first), column : column + frames]
            packed.read(leaf, keys[rows], np.ascontiguousarray(ids), rows, out)
        if len(rows) < len(slots):
            rows = np.flatnonzero(is_new)
            places = keys[rows] - newest.first_key
            pairs = heap.read_bytes(leaf, newest.ids, places, places).reshape(
                2, len(rows), frames, nbytes
            )
            out[rows] = pairs[rows // len(first), np.arange(len(rows))]
        return out.reshape(len(slots), frames * nbytes)


@kernel
def _write(
    data: np.ndarray, spaces: np.ndarray, blocks: np.ndarray, leaves: np.ndarray,
    scratch: np.ndarray, ids: np.ndarray, episodes: np.ndarray, counter: np.ndarray, first_key: int,
    table: np.ndarray, counters: np.ndarray, payload: np.ndarray,
    count: int, steps: np.ndarray, pairs: np.ndarray, new_ids: np.ndarray, new_payload: np.ndarray,
) -> None:  # fmt: skip
    first_place = counter[0]
    drop_lost_links(table, first_key + first_place, count, steps)
    by_place = steps[:count].copy()
    for i in range(count):
        by_place[i].previous = max(NONE, steps[i].previous - first_key)
    codec.write_frames(
        data, spaces, blocks, leaves, scratch, ids, first_place, count, by_place, pairs, new_ids
    )
    for i in range(count):
        place, previous = first_place + i, by_place[i].previous
        if previous == NONE and steps[i].previous >= first_key:
            steps[i].previous = NONE  # The codec has found that its obs is another.
        episodes[place] = place if previous == NONE else episodes[previous]
        for j in range(ids.shape[2]):
            ids[place, 0, j], ids[place, 1, j] = new_ids[i, 0, j], new_ids[i, 1, j]
    append(table, counters, payload, count, steps, new_payload)
    counter[0] += count


def write_head(store: Store, segment: Segment) -> bytes:
    """Return a segment's head: the rows of it that the memory still holds, and its groups."""
    slots = np.arange(max(segment.first_key, store.rows.oldest_key), segment.end_key)
    slots %= store.rows.capacity
    sizes = np.array([len(slots), *(len(groups.checksums) for groups in segment.groups)], np.int64)
    # Rows are copied as bytes, since a copy of a record leaves its unused ones to chance.
    rows = store.rows.table.view(np.uint8).reshape(-1, ROW.itemsize)
    parts: list[np.ndarray] = [sizes, rows[slots], store.ids[slots], store.payload[slots]]
    for groups in segment.groups:
        parts += [groups.edges.astype(np.int64), groups.checksums]
    return b"".join(part.tobytes() for part in parts)


def read_head(
    data: bytes, store: Store, wanted: range, body_size: int, dictionaries: list[Dictionary | None]
) -> tuple[int, list[Groups]]:
    """Put the rows whose keys are `wanted` in the store. Return their number, and the groups."""
    source = io.BytesIO(data)

    def take(dtype: np.typing.DTypeLike, *shape: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize * int(np.prod(shape, dtype=object))
        return np.frombuffer(source.read(min(size, len(data))), dtype).reshape(shape)

    count, *group_counts = take(np.int64, 1 + len(dictionaries)).tolist()
    if min(count, *group_counts) < 0:
        raise ValueError("a segment's size is negative")
    rows = take(ROW, count)
    ids = take(np.uint16, count, *store.ids.shape[1:])
    payload = take(np.uint8, count, store.payload.shape[1])
    all_groups = []
    column = 0
    for cut, groups, dictionary in zip(store.layout.cuts, group_counts, dictionaries, strict=True):
        edges = take(np.int64, groups + 1)
        frames = groups * segments.frames_in_a_group(cut.frame_bytes)
        is_inside = (np.diff(edges, prepend=0, append=body_size) >= 0).all()
        if not (is_inside and (ids[:, :, column : column + cut.frames] < np.int64(frames)).all()):
            raise ValueError("a frame points outside the stored frames")
        all_groups.append(
            Groups(segments.narrowed(edges), take(np.uint32, groups).copy(), dictionary)
        )
        column += cut.frames

    is_wanted = (wanted.start <= rows["key"]) & (rows["key"] < wanted.stop)
    if not np.array_equal(
        rows["key"][is_wanted], np.arange(wanted.start, wanted.start + min(count + 1, len(wanted)))
    ):
        raise ValueError("a segment lacks some of its rows")
    slots = rows["key"][is_wanted] % store.rows.capacity
    store.rows.table[slots] = rows[is_wanted]
    store.ids[slots] = ids[is_wanted]
    store.payload[slots] = payload[is_wanted]
    return len(slots), all_groups
