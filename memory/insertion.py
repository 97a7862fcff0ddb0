"""Writing a batch of steps in a way that can be taken up again after an interruption."""

from collections.abc import Hashable

from .stacking import History, Stacks
from .store import Steps, Store


class Insertion:
    """Steps on their way into a store. With a `history`, they hold single frames to be stacked.

    The steps go in parts that fit the processor's cache. One compiled call adds the rows of a
    part, so the store's next key always tells how many steps are in.
    """

    def __init__(self, steps: Steps, store: Store, history: History | None) -> None:
        self._steps = steps
        self._store = store
        self._history = history
        self._first_key = store.rows.next_key
        # The key after the newest part, and where that part leaves each of its streams.
        self._newest: tuple[int, dict[Hashable, int], Stacks] | None = None

    def run(self) -> None:
        """Write the steps that are not yet written."""
        store = self._store
        count = len(self._steps.streams)
        size = store.rows_at_once
        written = 0
        if self._newest:
            written = store.rows.next_key - self._first_key
            end_key, last_keys, stacks = self._newest
            if store.rows.next_key == end_key:
                self._move_streams_on(last_keys, stacks)
        for start in range(written, count, size):
            part = self._steps if count <= size else self._steps.part(slice(start, start + size))
            self._write(part, self._first_key + start)

    def _write(self, part: Steps, first_key: int) -> None:
        stacks: Stacks = {}
        if self._history:
            part, stacks = self._history.stack(part)
        last_keys = self._store.stage(part, first_key)
        self._newest = (first_key + len(part.streams), last_keys, stacks)
        self._store.commit(first_key, len(part.streams))
        self._move_streams_on(last_keys, stacks)

    def _move_streams_on(self, last_keys: dict[Hashable, int], stacks: Stacks) -> None:
        self._store.last_keys.update(last_keys)
        if self._history:
            self._history.keep(stacks)
