"""Rows, frames and payload together: checked steps go in, and batches come out."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from . import checks, codec
from .batch import Batch
from .frames import Frames
from .layout import Layout
from .rows import NONE, ROW, STEP, Rows, append, windows

STAGING_BYTES = 2**19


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
        """`views` and the columns of `steps`, cut to `count` rows, which rarely changes."""
        if not self._first_rows or len(self._first_rows[0]) != count:
            columns = [
                self.steps[name] for name in ("previous", "reward", "terminated", "truncated")
            ]
            self._first_rows = [view[:count] for view in self.views + columns]
        return self._first_rows


class Store:
    def __init__(self, layout: Layout, rows: Rows, compress: bool) -> None:
        self.layout, self.rows = layout, rows
        self.row_bytes = ROW.itemsize + 8 * layout.frames + layout.payload_bytes
        needed = rows.capacity * self.row_bytes + 16 * layout.obs_bytes
        checks.require_ram(needed, f"the rows of {rows.capacity:,} such transitions")
        self.ids = np.zeros((rows.capacity, 2, layout.frames), np.uint32)
        self.payload = np.zeros((rows.capacity, layout.payload_bytes), np.uint8)
        self.frames = Frames(layout, rows.capacity, compress)
        self.last_keys: dict[Hashable, int] = {}
        self.rows_at_once = max(1, STAGING_BYTES // (2 * layout.obs_bytes + self.row_bytes))
        self._staging = Staging(layout, 1)
        columns = iter(layout.payload_views(self.payload))
        fields = layout.action, layout.extras, layout.next_extras
        self._columns = [[next(columns) for _ in field.leaves] for field in fields]
        self._next_ram_check = 2**24

    @property
    def nbytes(self) -> int:
        return self.rows.written_slots * self.row_bytes + self.frames.nbytes + self._staging.nbytes

    def last_key(self, stream: Hashable) -> int:
        key = self.last_keys.get(stream, NONE)
        return key if self.rows.holds(key) else NONE

    def write_one(
        self, arrays: list[np.ndarray], outcome: tuple[float, bool, bool], stream: Hashable
    ) -> None:
        """`arrays` are the leaves of obs, next_obs and the payload."""
        staging = self._staging
        for view, array in zip(staging.first_row, arrays, strict=True):
            view[...] = array
        staging.steps[0] = (self.last_key(stream), *outcome)
        self.last_keys[stream] = self._commit(1)

    def write(self, steps: Steps) -> None:
        """Write up to `rows_at_once` steps."""
        count, first_key = len(steps.streams), self.rows.next_key
        if count > self._staging.rows:
            self._staging = Staging(self.layout, count)
        previous, newest = [], {}  # type: list[int], dict[Hashable, int]
        for key, stream in enumerate(steps.streams, first_key):
            previous.append(newest[stream] if stream in newest else self.last_key(stream))
            newest[stream] = key
        columns = (*steps.obs, *steps.next_obs, *steps.payload, previous, *steps[3:6])
        for view, column in zip(self._staging.first_rows(count), columns, strict=True):
            view[...] = column
        self._commit(count)
        self.last_keys.update(newest)

    def _commit(self, count: int) -> int:
        """Frames first, then rows: an interrupt between the two leaves only unused bytes."""
        rows, staging = self.rows, self._staging
        if not self.frames.has_room(count):
            self.frames.make_room(count, rows.oldest_key)
            self._warn_if_ram_will_run_out()
        if len(self.last_keys) > 2 * rows.capacity:
            self.last_keys = {s: key for s, key in self.last_keys.items() if rows.holds(key)}
        first_key = rows.next_key
        self.frames.write(self.ids, first_key, count, staging.steps, staging.pairs, staging.ids)
        staged = staging.steps, staging.ids, staging.payload
        append(rows.table, rows.counters, self.ids, self.payload, count, *staged)
        return first_key

    def bytes_per_row(self) -> float:
        return self.row_bytes + self.frames.used_bytes / max(1, len(self.rows))

    def _warn_if_ram_will_run_out(self) -> None:
        if self.frames.used_bytes < self._next_ram_check or len(self.rows) < 32:
            return
        self._next_ram_check = 2 * self.frames.used_bytes
        to_come = self.bytes_per_row() * (self.rows.capacity - len(self.rows))
        if to_come > checks.free_ram():
            self._next_ram_check = 2**62
            warnings.warn(
                f"At {checks.in_units(self.bytes_per_row())} a transition, this memory needs "
                f"{checks.in_units(to_come)} more to fill up, and only "
                f"{checks.in_units(checks.free_ram())} of RAM is free. Lower its capacity.",
                RuntimeWarning,
                stacklevel=5,
            )

    def read(self, slots: np.ndarray, weight: np.ndarray, n_step: int, gamma: float) -> Batch:
        layout, (actions, extras, next_extras) = self.layout, self._columns
        last, key, reward, discount, *flags = windows(self.rows.table, slots, n_step, gamma)
        obs, next_obs = self.frames.read(self.ids, slots, last)
        return Batch(
            layout.obs.build(obs),
            layout.action.build([column[slots] for column in actions]),
            reward,
            layout.obs.build(next_obs),
            discount,
            weight,
            key,
            flags[0],
            flags[1],
            layout.extras.build([column[slots] for column in extras]),
            layout.next_extras.build([column[last] for column in next_extras]),
        )
