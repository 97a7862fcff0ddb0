"""Rows, frames and payload together: checked steps go in, and batches come out."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from . import checks, codec
from .batch import Batch
from .compiled import helper, kernel
from .frames import Frames
from .layout import Layout
from .nest import Nest
from .rows import NONE, ROW, STEP, Rows, append, windows

STAGING_BYTES = 2**19
# When `RamForecast` first looks, and the least that it judges by.
FIRST_CHECK_BYTES = 2**24
FEWEST_RECENT_BYTES = 2**23
FEWEST_ROWS = 32


class Steps(NamedTuple):
    """Checked steps. Each list has an array per leaf, with a row per step."""

    obs: list[np.ndarray]
    next_obs: list[np.ndarray]
    payload: list[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    streams: Sequence[Hashable]

    def part(self, rows: slice) -> "Steps":
        """Return a slice of the steps."""
        nests = ([array[rows] for array in arrays] for arrays in self[:3])
        return Steps(*nests, *(column[rows] for column in self[3:]))  # type: ignore[arg-type]


class Staging:
    """Where steps are laid out as bytes for the compiled code."""

    def __init__(self, layout: Layout, rows: int) -> None:
        self.rows = rows
        padded = np.zeros(rows * 2 * layout.obs_bytes + codec.SLACK, np.uint8)
        self.pairs = padded[: -codec.SLACK].reshape(rows, 2, layout.obs_bytes)
        self.payload = np.zeros((rows, layout.payload_bytes), np.uint8)
        self.ids = np.zeros((rows, 2, layout.frames), np.uint32)
        self.steps = np.zeros(rows, STEP)
        self.views = layout.obs_views(self.pairs[:, 0]) + layout.obs_views(self.pairs[:, 1])
        self.views += layout.payload_views(self.payload)
        self.nbytes = padded.nbytes + self.payload.nbytes + self.ids.nbytes + self.steps.nbytes
        self.first_row = [view[0, ...] for view in self.views]
        self._first_rows: list[np.ndarray] = []

    def first_rows(self, count: int) -> list[np.ndarray]:
        """Return `views` and the columns of `steps`, cut to `count` rows, which rarely changes."""
        if not self._first_rows or len(self._first_rows[0]) != count:
            columns = [
                self.steps[name] for name in ("previous", "reward", "terminated", "truncated")
            ]
            self._first_rows = [view[:count] for view in self.views + columns]
        return self._first_rows


class Store:
    """The arrays that hold the transitions of one layout, and each stream's newest row."""

    ID: type[np.unsignedinteger] = np.uint32

    def __init__(self, layout: Layout, rows: Rows, compress: bool) -> None:
        self.layout = layout
        self.rows = rows
        self.row_bytes = (
            ROW.itemsize + 2 * self.ID().itemsize * layout.frames + layout.payload_bytes
        )
        needed = rows.capacity * self.row_bytes + 16 * layout.obs_bytes
        checks.require_ram(needed, f"the rows of {rows.capacity:,} such transitions")
        self.ids = np.zeros((rows.capacity, 2, layout.frames), self.ID)
        self.payload = np.zeros((rows.capacity, layout.payload_bytes), np.uint8)
        self.frames = self._new_frames(compress)
        self.last_keys: dict[Hashable, int] = {}
        self.rows_at_once = max(1, STAGING_BYTES // (2 * layout.obs_bytes + self.row_bytes))
        self._staging = Staging(layout, 1)
        columns = iter(layout.payload_views(self.payload))
        fields = layout.action, layout.extras, layout.next_extras
        self._columns = [[next(columns) for _ in field.leaves] for field in fields]
        self._forecast = RamForecast(rows, self.frames, self.row_bytes)

    def _new_frames(self, compress: bool) -> Frames:
        return Frames(self.layout, self.rows.capacity, compress)

    @property
    def frame_bytes(self) -> int:
        """The RAM that the frames take."""
        return self.frames.nbytes

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        return self.rows.written_slots * self.row_bytes + self.frame_bytes + self._staging.nbytes

    def last_key(self, stream: Hashable) -> int:
        """Return the key of the newest row in the open episode of `stream`, or NONE."""
        key = self.last_keys.get(stream, NONE)
        return key if self.rows.holds(key) else NONE

    def write_one(
        self, arrays: list[np.ndarray], outcome: tuple[float, bool, bool], stream: Hashable
    ) -> None:
        """Add one step. `arrays` are the leaves of obs, next_obs and the payload."""
        staging = self._staging
        for view, array in zip(staging.first_row, arrays, strict=True):
            view[...] = array
        staging.steps[0] = (self.last_keys.get(stream, NONE), *outcome)
        key = self.rows.next_key
        try:
            self.commit(key, 1)
            self.last_keys[stream] = key
        except BaseException:
            if self.rows.holds(key):  # The interruption came just after the row went in.
                self.last_keys[stream] = key
            raise

    def stage(self, steps: Steps, first_key: int) -> dict[Hashable, int]:
        """Lay out up to `rows_at_once` steps for `commit`. Return each stream's last key."""
        count = len(steps.streams)
        if count > self._staging.rows:
            self._staging = Staging(self.layout, count)
        previous = []
        newest: dict[Hashable, int] = {}
        for key, stream in enumerate(steps.streams, first_key):
            previous.append(
                newest[stream] if stream in newest else self.last_keys.get(stream, NONE)
            )
            newest[stream] = key
        columns = (*steps.obs, *steps.next_obs, *steps.payload, previous, *steps[3:6])
        for view, column in zip(self._staging.first_rows(count), columns, strict=True):
            view[...] = column
        return newest

    def commit(self, first_key: int, count: int) -> None:
        """Add the staged steps, frames and rows together, in one compiled call."""
        rows = self.rows
        frames = self.frames
        staging = self._staging
        if not frames.has_room(count):
            frames.make_room(count, rows.oldest_key)
            self._forecast.check()
        self._forget_old_streams()
        _write(
            frames.data, frames.space, frames.blocks, frames.leaves, frames.scratch,
            rows.table, rows.counters, self.ids, self.payload,
            first_key, count, staging.steps, staging.pairs, staging.ids, staging.payload,
        )  # fmt: skip

    def _forget_old_streams(self) -> None:
        if len(self.last_keys) > 2 * self.rows.capacity:
            self.last_keys = {s: key for s, key in self.last_keys.items() if self.rows.holds(key)}

    def forget_frames_from(self, key: int) -> None:
        """Drop what only the rows from `key` on have needed."""
        self.frames.forget_from(key)

    def clear_frames(self) -> None:
        """Give the frames' RAM back, once no row needs them."""
        self.frames.clear()
        self._forecast.start_over()

    def bytes_per_row(self) -> float:
        """Return the mean size of a row with its frames."""
        return self.row_bytes + self.frames.used_bytes / max(1, len(self.rows))

    def read_leaf(
        self, leaf: int, first: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one leaf of the obs at the slots `first`, and of the next_obs at `last`."""
        both = self.layout.cuts[leaf].view(self._read_bytes(leaf, first, last))
        return both[: len(first)], both[len(first) :]

    def _read_bytes(self, leaf: int, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return self.frames.read_bytes(leaf, self.ids, first, last)

    def all_extras(self, slots: np.ndarray) -> dict[str, Nest]:
        """Return the extras of single steps, and over those their next_extras."""
        extras = [column[slots] for column in self._columns[1]]
        next_extras = [column[slots] for column in self._columns[2]]
        return self.layout.extras.build(extras) | self.layout.next_extras.build(next_extras)

    def read(self, slots: np.ndarray, weight: np.ndarray, n_step: int, gamma: float) -> Batch:
        """Return the windows of up to `n_step` steps that start at `slots`."""
        layout = self.layout
        actions, extras, next_extras = self._columns
        n = len(slots)
        last = np.empty(n, np.int64)
        key = np.empty(n, np.int64)
        reward = np.empty(n, np.float32)
        discount = np.empty(n, np.float32)
        terminated = np.empty(n, np.bool_)
        truncated = np.empty(n, np.bool_)
        table = self.rows.table
        windows(table, slots, n_step, gamma, last, key, reward, discount, terminated, truncated)
        pairs = [self.read_leaf(leaf, slots, last) for leaf in range(len(layout.cuts))]
        return Batch(
            layout.obs.build([obs for obs, _ in pairs]),
            layout.action.build([column[slots] for column in actions]),
            reward,
            layout.obs.build([next_obs for _, next_obs in pairs]),
            discount,
            weight,
            key,
            terminated,
            truncated,
            layout.extras.build([column[slots] for column in extras]),
            layout.next_extras.build([column[last] for column in next_extras]),
        )


@kernel
def _write(
    data: np.ndarray, spaces: np.ndarray, blocks: np.ndarray, leaves: np.ndarray,
    scratch: np.ndarray, table: np.ndarray, counters: np.ndarray, ids: np.ndarray,
    payload: np.ndarray, first_key: int, count: int, steps: np.ndarray, pairs: np.ndarray,
    new_ids: np.ndarray, new_payload: np.ndarray,
) -> None:  # fmt: skip
    drop_lost_links(table, first_key, count, steps)
    codec.write_frames(
        data, spaces, blocks, leaves, scratch, ids, first_key, count, steps, pairs, new_ids
    )
    for i in range(count):
        slot = (first_key + i) % len(table)
        for j in range(ids.shape[2]):
            ids[slot, 0, j], ids[slot, 1, j] = new_ids[i, 0, j], new_ids[i, 1, j]
    append(table, counters, payload, count, steps, new_payload)


@helper
def drop_lost_links(table: np.ndarray, first_key: int, count: int, steps: np.ndarray) -> None:
    """Clear each step's `previous` if that row has been overwritten or forgotten."""
    for i in range(count):
        previous = steps[i].previous
        if NONE < previous < first_key and table[previous % len(table)].key != previous:
            steps[i].previous = NONE


class RamForecast:
    """Projects the size of the newest frames over the whole capacity.

    A full memory still grows if its new frames compress worse than those that they replace.
    """

    def __init__(self, rows: Rows, frames: Frames, row_bytes: int) -> None:
        self._rows = rows
        self._frames = frames
        self._row_bytes = row_bytes
        self._next_check = FIRST_CHECK_BYTES
        self._has_warned = False

    def start_over(self) -> None:
        """Check from the first threshold again, once the frames have given their RAM back."""
        self._next_check = FIRST_CHECK_BYTES

    def check(self) -> None:
        """Warn, at most once, if the growth to come exceeds the free RAM."""
        used = self._frames.used_bytes
        if self._has_warned or used < self._next_check or len(self._rows) < FEWEST_ROWS:
            return
        recent = max(FEWEST_RECENT_BYTES, used // 32)
        self._next_check = used + recent
        frame_bytes = self._frames.recent_bytes_per_row(recent, self._rows.next_key)
        empty_rows = self._rows.capacity - len(self._rows)
        until_full = frame_bytes * empty_rows
        until_all_are_replaced = frame_bytes * self._rows.capacity - used
        to_come = self._row_bytes * empty_rows + max(until_full, until_all_are_replaced)
        free = checks.free_ram()
        if to_come > free:
            self._has_warned = True
            warnings.warn(
                f"At {checks.in_units(self._row_bytes + frame_bytes)} a transition, this memory "
                f"needs {checks.in_units(to_come)} more to fill up, and only "
                f"{checks.in_units(free)} of RAM is free. Lower its capacity.",
                RuntimeWarning,
                stacklevel=1,
            )
