"""Warns, while there is still time, that a memory's frames will outgrow the RAM."""

import warnings

from . import checks
from .frames import Frames
from .rows import Rows

FIRST_CHECK_BYTES = 2**24
FEWEST_RECENT_BYTES = 2**23
FEWEST_ROWS = 32


class Forecast:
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
        """Call this once the frames have given their RAM back."""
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
