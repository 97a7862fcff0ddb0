"""The heap that holds the frames: one array of bytes, handed out and taken back in blocks.

Every block is stamped with the first and the last key of the rows that need it. Rows leave oldest
first, or newest first when forgotten, so those two keys say when a block is free.
"""

import numpy as np

from . import codec
from .layout import Layout

SMALLEST_PACKED = 64  # Bytes. In a smaller frame the header would eat the gain.
LARGEST_FRAME = 2**30
BLOCK_BYTES = 2**17
SMALL_HEAP, MAPPED_HEAP = 2**20, 2**25  # Bytes. From 32 MiB on, malloc always maps fresh pages.
FEWEST_RECENT_BLOCKS = 8  # The newest block is only partly filled, so a few would overstate.
UNUSED = np.iinfo(np.int64).max

LEAF = np.dtype([(name, "i8") for name in ("frames", "nbytes", "packed", "column", "offset")])
BLOCK = np.dtype([("first_key", "i8"), ("last_key", "i8"), ("free_list", "i8")])
SPACE = np.dtype([(name, "i8") for name in ("cursor", "end", "free", "block_units", "shift")])


class Frames:
    """The heap, and the blocks that it is handed out in."""

    def __init__(self, layout: Layout, capacity: int, compress: bool) -> None:
        self.cuts = layout.cuts
        if max(cut.frame_bytes for cut in self.cuts) > LARGEST_FRAME:
            raise ValueError("one array of an observation may take 1 GiB at most. Split it.")
        self.leaves = _leaf_table(layout, compress)
        records = np.maximum(self.leaves["nbytes"] + codec.HEADER * self.leaves["packed"], 1)

        # Ids have 32 bits, so they count units large enough for a memory of nothing but noise.
        worst_case = 4 * (capacity + 64) * int(records @ self.leaves["frames"])
        self.shift = max(0, worst_case.bit_length() - 32)
        units = -(-records >> self.shift)
        step_bytes = int(units.sum()) << self.shift  # A new frame of every leaf, at its largest.
        self._block_units = int(units.sum()) * max(
            4, min(capacity // 16, BLOCK_BYTES // step_bytes)
        )
        self.block_bytes = self._block_units << self.shift
        self._units_a_row = 2 * int(units @ self.leaves["frames"])
        # So much of a block is sure to be filled before the next is begun.
        self._sure_units = self._block_units - int(units.max()) + 1
        self.scratch = np.zeros(layout.obs_bytes + 2 * int(records.max()) + codec.SLACK, np.uint8)
        self.clear()

    def clear(self) -> None:
        """Start again with an empty heap."""
        # The space goes first, so that after an interruption it names no block that is gone.
        self.space = np.array([(0, 0, 0, self._block_units, self.shift)], SPACE)
        self._free = self.space["free"]
        self.blocks = np.zeros(0, BLOCK)
        self.data = np.zeros(codec.SLACK, np.uint8)

    @property
    def heap_bytes(self) -> int:
        """The size of all blocks."""
        return len(self.blocks) * self.block_bytes

    @property
    def used_bytes(self) -> int:
        """The size of the blocks that are not free."""
        return (len(self.blocks) - int(self._free[0])) * self.block_bytes

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        return self.heap_bytes + codec.SLACK + self.blocks.nbytes + self.scratch.nbytes

    def recent_bytes_per_row(self, nbytes: int, next_key: int) -> float:
        """Return what a row's frames have taken on average, over about the newest `nbytes`."""
        first_keys = self.blocks["first_key"]
        wanted = max(FEWEST_RECENT_BLOCKS, nbytes // self.block_bytes)
        newest = np.sort(first_keys[first_keys != UNUSED])[-wanted:]
        return len(newest) * self.block_bytes / (next_key - int(newest[0]))

    def has_room(self, rows: int) -> bool:
        """Return whether `rows` more rows are sure to fit, even if they are noise."""
        return self._free.item() * self._sure_units >= rows * self._units_a_row

    def make_room(self, rows: int, oldest_key: int) -> None:
        """Free what no row needs any more, and grow if `rows` rows of noise might not fit."""
        self._release(self.blocks["last_key"] < oldest_key)
        needed = -(-rows * self._units_a_row // self._sure_units)
        # Keeping 1% spare means that the scan above is rare, however large the heap is.
        missing = needed + len(self.blocks) // 100 - int(self._free[0])
        if missing > 0:
            self._grow(len(self.blocks) + missing)

    def forget_from(self, key: int) -> None:
        """Free the blocks that only the rows from `key` on have needed."""
        self._release(self.blocks["first_key"] >= key)

    def _release(self, unneeded: np.ndarray) -> None:
        if self.space["end"][0] and unneeded[self.space["end"][0] // self._block_units - 1]:
            self.space["end"] = 0  # This alone closes the block, so it must come first.
            self.space["cursor"] = 0
        free = np.flatnonzero(unneeded)[::-1]
        self._free[0] = 0  # An interrupt in the next lines then leaves no stale list behind.
        self.blocks["first_key"][free] = UNUSED
        self.blocks["last_key"][free] = -1
        self.blocks["free_list"][: len(free)] = free
        self._free[0] = len(free)

    def _grow(self, blocks: int) -> None:
        if blocks * self._block_units > 2**32:
            raise MemoryError("the frames have outgrown their ids. Use a larger capacity.")
        self._resize(blocks * self.block_bytes + codec.SLACK)
        added = np.full(blocks - len(self.blocks), np.array((UNUSED, -1, 0), BLOCK))
        self.blocks = np.concatenate([self.blocks, added])
        self._release(self.blocks["last_key"] < 0)

    def _resize(self, size: int) -> None:
        if size > SMALL_HEAP and len(self.data) < MAPPED_HEAP:
            # Grown step by step, it would leave old copies resident. Untouched pages cost nothing.
            data = np.zeros(max(size, MAPPED_HEAP), np.uint8)
            data[: len(self.data)] = self.data
            self.data = data
        if size > len(self.data):
            # This remaps the pages of a large array instead of copying them. No view of the heap
            # is used after its call, but NumPy's own check would count those in a traceback.
            self.data.resize(size, refcheck=False)

    def read_bytes(
        self, leaf: int, ids: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> np.ndarray:
        """Decode one leaf as rows of bytes: each obs at `first`, then each next_obs at `last`."""
        size = self.cuts[leaf].leaf.nbytes
        rows = 2 * len(first)
        out = np.empty(rows * size + codec.SLACK, np.uint8)
        codec.read_frames(self.data, self.shift, self.leaves, leaf, ids, first, last, out)
        return out[: rows * size].reshape(rows, size)

    def adopt(self, data: np.ndarray, ids: np.ndarray, keys: np.ndarray) -> None:
        """Take over a heap read from a file, after checking every frame that a row names."""
        blocks, rest = divmod(len(data), self.block_bytes)
        self.data = data
        self._grow(blocks)
        heap = self.data, self.space, self.blocks, self.leaves
        if rest or not codec.adopt_frames(*heap, ids, keys):
            raise ValueError("a frame points outside the stored frames")
        self._release(self.blocks["last_key"] < 0)


def _leaf_table(layout: Layout, compress: bool) -> np.ndarray:
    table, column, offset = [], 0, 0
    for cut in layout.cuts:
        packed = compress and cut.frame_bytes >= SMALLEST_PACKED
        table.append((cut.frames, cut.frame_bytes, packed, column, offset))
        column, offset = column + cut.frames, offset + cut.leaf.nbytes
    return np.array(table, LEAF)
