"""A segment's head: its rows, and where its groups lie. docs/file-formats.md has the bytes."""

import io

import numpy as np

from . import packing
from .packing import Dictionary, Groups
from .rows import ROW
from .segments import Segment
from .store import Store


def write(store: Store, segment: Segment) -> bytes:
    """The head of those of the segment's rows that the memory still holds."""
    slots = np.arange(max(segment.first_key, store.rows.oldest_key), segment.end_key)
    slots %= store.rows.capacity
    sizes = np.array([len(slots), *(len(groups.checksums) for groups in segment.groups)], np.int64)
    # Rows are copied as bytes, since a copy of a record leaves its unused ones to chance.
    rows = store.rows.table.view(np.uint8).reshape(-1, ROW.itemsize)
    parts: list[np.ndarray] = [sizes, rows[slots], store.ids[slots], store.payload[slots]]
    for groups in segment.groups:
        parts += [groups.edges.astype(np.int64), groups.checksums]
    return b"".join(part.tobytes() for part in parts)


def read(
    data: bytes, store: Store, wanted: range, body_size: int, dictionaries: list[Dictionary | None]
) -> tuple[int, list[Groups]]:
    """Put the rows whose keys are `wanted` in the store. Returns their number, and the groups."""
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
        frames = groups * packing.frames_in_a_group(cut.frame_bytes)
        is_inside = (np.diff(edges, prepend=0, append=body_size) >= 0).all()
        if not (is_inside and (ids[:, :, column : column + cut.frames] < np.int64(frames)).all()):
            raise ValueError("a frame points outside the stored frames")
        all_groups.append(
            Groups(packing.narrowed(edges), take(np.uint32, groups).copy(), dictionary)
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
