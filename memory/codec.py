"""Compiled code that turns frames into records on the heap, and back.

A record is a 12-byte header (size, base, debt) and then either a whole frame, called a key, or a
patch that turns its base into it. A patch holds runs of 1 to 16 changed bytes. The bytes are read
from its front, and from its back each run's place: 12 bits of distance from the last run's start
and 4 bits of length. Kept apart, no read has to wait for the one before.

Each frame is a patch on the last, so every `MAX_CHAIN` frames the chain starts again from its key,
which bounds the cost of decoding. Frames too small to gain are stored bare, with no header.
docs/file-formats.md has the bytes.

Frames and records are named by address here. `heap` is the pair (address, shift), and the record
with id i lies at `address + (i << shift)`.
"""

import numpy as np

from .compiled import (
    changed16,
    copy,
    copy_up_to16,
    differ,
    helper,
    kernel,
    load32,
    long_kernel,
    lowest_bit,
    prefetch,
    store32,
)
from .rows import NONE

SIZE, BASE, DEBT, HEADER = 0, 4, 8, 12
MAX_CHAIN = 8
MAX_DISTANCE = 4095
SLACK = 32  # Bytes past the end of every buffer, for operations that touch 16 at a time.
Heap = tuple[int, int]


@helper
def _make_patch(patch: int, new: int, old: int, size: int) -> int:
    """Write the patch from `old` to `new`. Return its size, or NONE if it saves too little."""
    at = start = written = places = 0
    far_end = patch + 2 * size  # Where the places are collected, backwards.
    while at < size:
        changed = changed16(new + at, old + at)
        if changed == 0:
            at += 16
            continue
        at = min(at + lowest_bit(changed), start + MAX_DISTANCE)
        if at >= size:
            break
        same = ~(changed16(new + at, old + at) | 1)
        # A run ends at three unchanged bytes: fewer cost less than the next run's two.
        length = min(lowest_bit(same & same >> 1 & same >> 2), size - at)
        copy(patch + written, new + at, 16)
        written, places = written + length, places + 2
        store32(far_end - places - 2, ((at - start) << 4 | length - 1) << 16)
        start, at = at, at + length
        if written + places > size - size // 4:
            return NONE
    copy(patch + written, far_end - places, places)
    return written + places


@helper
def _apply_patch(frame: int, record: int) -> None:
    at = record + HEADER
    place = at + load32(record + SIZE)
    while at < place:
        place -= 2
        run = load32(place) & 0xFFFF
        frame += run >> 4
        length = (run & 15) + 1
        copy_up_to16(frame, at, length)
        at += length


@helper
def _address(heap: Heap, frame_id: int) -> int:
    return heap[0] + (frame_id << heap[1])


@helper
def _base(heap: Heap, frame_id: int, size: int) -> int:
    """Return the id of the frame that this one patches, or NONE for a key."""
    record = _address(heap, frame_id)
    return NONE if load32(record + SIZE) == size else load32(record + BASE)


@helper
def _encode(heap: Heap, record: int, frame: int, size: int, old: int, old_id: int) -> int:
    """Write the record for `frame`, which follows the frame `old`. Return the record's size."""
    written, base, debt = NONE, old_id, 0
    if old_id != NONE:
        key, chain, debt = old_id, 0, load32(_address(heap, old_id) + DEBT)
        while _base(heap, key, size) != NONE:
            key, chain = _base(heap, key, size), chain + 1
        if chain == MAX_CHAIN:
            base, old = key, _address(heap, key) + HEADER
        written = _make_patch(record + HEADER, frame, old, size)
        if chain == MAX_CHAIN:
            debt += written
    # Going back to an ageing key costs ever more. Once that has cost a whole frame, buy a new one.
    if written == NONE or debt > size:
        written, base, debt = size, 0, 0
        copy(record + HEADER, frame, size)
    store32(record + SIZE, written)
    store32(record + BASE, base)
    store32(record + DEBT, debt)
    return HEADER + written


@helper
def _decode(
    heap: Heap, leaf: np.record, ids: np.ndarray, targets: np.ndarray, chain: np.ndarray
) -> None:
    """Write each frame of `ids` to its target, starting from one already written if that helps."""
    for j in range(len(ids)):
        frame_id, source, patches = ids[j], NONE, 0
        if not leaf.packed:
            source = _address(heap, frame_id)
        while source == NONE:
            for earlier in range(max(0, j - leaf.frames), j):
                if ids[earlier] == frame_id:
                    source = targets[earlier]
            if source == NONE and _base(heap, frame_id, leaf.nbytes) == NONE:
                source = _address(heap, frame_id) + HEADER
            elif source == NONE:
                chain[patches] = _address(heap, frame_id)
                frame_id, patches = _base(heap, frame_id, leaf.nbytes), patches + 1
        copy(targets[j], source, leaf.nbytes)
        for patch in range(patches - 1, -1, -1):
            _apply_patch(targets[j], chain[patch])


@helper
def _touch_headers(heap: Heap, size: int, ids: np.ndarray) -> None:
    """Walk many chains a link at a time, so that their cache misses overlap. Uses up `ids`."""
    for _ in range(MAX_CHAIN + 1):
        for i in range(len(ids)):
            if ids[i] != NONE:
                ids[i] = _base(heap, ids[i], size)
            if ids[i] != NONE:
                prefetch(_address(heap, ids[i]))


@helper
def _allocate(space: np.record, blocks: np.ndarray, size: int) -> int:
    """Take `size` fresh bytes and return their id. The caller sees that enough blocks are free."""
    units = max(1, (size + (1 << space.shift) - 1) >> space.shift)
    if space.cursor + units > space.end:
        space.free -= 1
        space.cursor = blocks[space.free].free_list * space.block_units
        space.end = space.cursor + space.block_units
    space.cursor += units
    return space.cursor - units


@helper
def _stamp(
    heap: Heap, space: np.record, blocks: np.ndarray, leaf: np.record, frame_id: int, key: int
) -> None:
    """Note that the row `key` needs this frame, and so every frame that it is a patch on."""
    while frame_id != NONE:
        block = blocks[np.uint32(frame_id) // np.uint32(space.block_units)]
        block.first_key, block.last_key = min(block.first_key, key), max(block.last_key, key)
        frame_id = _base(heap, frame_id, leaf.nbytes) if leaf.packed else NONE


@helper
def _store_stack(
    heap: Heap, space: np.record, blocks: np.ndarray, leaf: np.record, scratch: int,
    new: int, new_ids: np.ndarray, old: int, old_ids: np.ndarray, moved: int,
) -> None:  # fmt: skip
    """Give ids to the frames at `new`, which probably are those at `old` moved on by `moved`.

    A frame is shared only if its bytes are equal. Any other is stored as a change to the frame
    that had its place in the old stack.
    """
    size, frames = leaf.nbytes, leaf.frames
    for j in range(frames):
        frame, frame_id = new + j * size, NONE
        for guess in range(frames):
            other = (j + moved + guess) % frames
            if old_ids[other] != NONE and not differ(frame, old + other * size, size):
                frame_id = old_ids[other]
                break
        if frame_id == NONE and j > 0 and not differ(frame, frame - size, size):
            frame_id = new_ids[j - 1]
        if frame_id == NONE:
            record, length = frame, size
            if leaf.packed:
                record = scratch
                length = _encode(heap, record, frame, size, old + j * size, old_ids[j])
            frame_id = _allocate(space, blocks, length)
            copy(_address(heap, frame_id), record, length)
        new_ids[j] = frame_id


@kernel
def write_frames(
    data: np.ndarray, spaces: np.ndarray, blocks: np.ndarray, leaves: np.ndarray,
    scratch: np.ndarray, ids: np.ndarray, first_key: int,
    count: int, steps: np.ndarray, pairs: np.ndarray, new_ids: np.ndarray,
) -> None:  # fmt: skip
    """Store `count` pairs of obs and next_obs, and put their frames' ids in `new_ids`.

    A step's `previous` is cleared unless its obs equals the next_obs of that row.
    """
    space = spaces[0]
    heap = (np.int64(data.ctypes.data), space.shift)
    work = np.empty((4, max(new_ids.shape[2], MAX_CHAIN)), np.int64)
    before = np.int64(scratch.ctypes.data)
    record = before + pairs.shape[2]
    for i in range(count):
        previous = steps[i].previous
        for leaf in leaves:
            before_ids, obs_ids = work[0, : leaf.frames], work[1, : leaf.frames]
            next_ids = work[2, : leaf.frames]
            for j in range(leaf.frames):
                before_ids[j], obs_ids[j] = NONE, before + j * leaf.nbytes
                if previous >= first_key:
                    before_ids[j] = new_ids[previous - first_key, 1, leaf.column + j]
                elif previous != NONE:
                    before_ids[j] = ids[previous % len(ids), 1, leaf.column + j]
            if previous != NONE:
                _decode(heap, leaf, before_ids, obs_ids, work[3])
            obs = np.int64(pairs.ctypes.data) + i * pairs.strides[0] + leaf.offset
            next_obs = obs + pairs.strides[1]
            _store_stack(
                heap, space, blocks, leaf, record, obs, obs_ids, before, before_ids, np.int64(0)
            )
            _store_stack(
                heap, space, blocks, leaf, record, next_obs, next_ids, obs, obs_ids, np.int64(1)
            )
            for j in range(leaf.frames):
                if obs_ids[j] != before_ids[j]:
                    steps[i].previous = NONE
                new_ids[i, 0, leaf.column + j] = obs_ids[j]
                new_ids[i, 1, leaf.column + j] = next_ids[j]
                _stamp(heap, space, blocks, leaf, obs_ids[j], first_key + i)
                _stamp(heap, space, blocks, leaf, next_ids[j], first_key + i)


@helper
def _copy_bare(
    heap: Heap, leaf: np.record, ids: np.ndarray, side: int, slots: np.ndarray, target: int
) -> None:
    """Copy one side's frames of the rows at `slots` to `target`, for a leaf that is not packed."""
    for slot in slots:
        for j in range(leaf.frames):
            source = _address(heap, np.int64(ids[slot, side, leaf.column + j]))
            if leaf.nbytes <= 16:  # A call would cost more than such a copy.
                copy_up_to16(target, source, leaf.nbytes)
            else:
                copy(target, source, leaf.nbytes)
            target += leaf.nbytes


@long_kernel
def read_frames(
    data: np.ndarray, shift: int, leaves: np.ndarray, which: int,
    ids: np.ndarray, first: np.ndarray, last: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Decode one leaf into `out`: the obs of the slots `first`, then the next_obs of `last`."""
    heap, leaf = (np.int64(data.ctypes.data), shift), leaves[which]
    if not leaf.packed:
        middle = np.int64(out.ctypes.data) + len(first) * leaf.frames * leaf.nbytes
        _copy_bare(heap, leaf, ids, 0, first, np.int64(out.ctypes.data))
        _copy_bare(heap, leaf, ids, 1, last, middle)
        return
    wanted = np.empty((len(first), 2 * leaf.frames), np.int64)
    targets, chain = np.empty(2 * leaf.frames, np.int64), np.empty(MAX_CHAIN, np.int64)
    for i in range(len(first)):  # A loop of its own, so that the cache misses overlap.
        for j in range(leaf.frames):
            wanted[i, j] = ids[first[i], 0, leaf.column + j]
            wanted[i, leaf.frames + j] = ids[last[i], 1, leaf.column + j]
    _touch_headers(heap, leaf.nbytes, wanted.ravel().copy())
    for i in range(len(first)):
        for j in range(leaf.frames):
            targets[j] = np.int64(out.ctypes.data) + (i * leaf.frames + j) * leaf.nbytes
            targets[leaf.frames + j] = targets[j] + len(first) * leaf.frames * leaf.nbytes
        _decode(heap, leaf, wanted[i], targets, chain)


@helper
def _patch_is_sound(record: int, size: int) -> bool:
    at, start = record + HEADER, 0
    place = at + load32(record + SIZE)
    while at < place:
        place -= 2
        run = load32(place) & 0xFFFF
        start, length = start + (run >> 4), (run & 15) + 1
        if start + length > size:
            return False
        at += length
    return at == place


@helper
def _chain_is_sound(
    heap: Heap, space: np.record, blocks: int, leaf: np.record, frame_id: int, seen: np.ndarray
) -> bool:
    """Return whether decoding this frame stays inside the heap, its blocks and the frame."""
    for _ in range(MAX_CHAIN + 1):
        room = (space.block_units - frame_id % space.block_units) << space.shift
        if frame_id >= blocks * space.block_units:
            return False
        if not leaf.packed:
            return leaf.nbytes <= room
        record = _address(heap, frame_id)
        if room < HEADER or load32(record + SIZE) > min(leaf.nbytes, room - HEADER):
            return False
        if load32(record + SIZE) == leaf.nbytes:
            return True
        if seen[frame_id % len(seen)] != frame_id and not _patch_is_sound(record, leaf.nbytes):
            return False
        seen[frame_id % len(seen)] = frame_id
        frame_id = load32(record + BASE)
    return False


@kernel
def adopt_frames(
    data: np.ndarray, spaces: np.ndarray, blocks: np.ndarray, leaves: np.ndarray,
    ids: np.ndarray, keys: np.ndarray,
) -> bool:  # fmt: skip
    """Check the frames of the rows `keys` in a heap read from a file, and stamp their blocks."""
    space = spaces[0]
    heap = (np.int64(data.ctypes.data), space.shift)
    for leaf in leaves:
        seen = np.full(4093, NONE)
        for key in keys:
            for j in range(2 * leaf.frames):
                frame_id = np.int64(ids[key % len(ids), j % 2, leaf.column + j // 2])
                if not _chain_is_sound(heap, space, len(blocks), leaf, frame_id, seen):
                    return False
                _stamp(heap, space, blocks, leaf, frame_id, key)
    return True
