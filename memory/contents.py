"""All that a memory holds, and the operations on it. `ReplayMemory` checks their arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from . import checks
from .batch import Batch
from .compact import CompactStore
from .fields import Shape
from .guard import Guard, changes, reads
from .insertion import Insertion
from .layout import Layout
from .nest import Nest, leaves
from .priorities import Priorities, Prioritized
from .randomness import Randomness
from .rows import NONE, Rows
from .shelf import Directory
from .stacking import History
from .store import Steps, Store

Leaves = list[np.ndarray]
# The obs, action, extras and next_extras of a step, as the caller gave them.
Parts = tuple[Nest, Nest, Any, Any]
# The reward, terminated and truncated.
Outcome = tuple[Any, Any, Any]


class Contents:
    """The rows, frames, priorities and generator of one memory, behind its lock."""

    def __init__(
        self,
        capacity: int,
        prioritized: Prioritized | None,
        history: History | None,
        seed: int | None,
        compress: bool,
        compact: bool,
    ) -> None:
        self.guard = Guard()
        self.rows = Rows(capacity)
        self.priorities = Priorities(prioritized, self.rows) if prioritized else None
        self.history = history
        self.randomness = Randomness(seed)
        self.compress = compress
        self.compact = compact
        self.directory: Directory | None = None
        self.store: Store | None = None  # Made by the first transition, which fixes its layout.
        self.known_stack = history.depth if history else None  # A wrapper that stacks sets this.
        self.held_out: Leaves = []

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        parts = [self.store, self.priorities, *self.held_out]
        if self.history:
            parts += leaves(tuple(map(tuple, self.history.stacks.values())))
        return sum(part.nbytes for part in parts if part is not None)

    # Writing

    @changes
    def add(
        self,
        parts: Parts,
        next_obs: Nest,
        outcome: Outcome,
        stream: Hashable,
        stacked: bool,
        errors: np.ndarray | None,
    ) -> None:
        """Store one step."""
        self.become_writer()
        history = None if stacked else self.history
        store = self.store or self._new_store(parts, next_obs, (), history)
        obs, following, payload = _checked(store, parts, next_obs, (), history)
        if self.store and not history and errors is None:
            store.write_one(obs + following + payload, outcome, stream)
            return
        columns: list[Any] = [[leaf[None] for leaf in part] for part in (obs, following, payload)]
        columns += [[value] for value in (*outcome, stream)]
        self._insert(Steps(*columns), store, history, errors)

    @changes
    def add_batch(
        self,
        parts: Parts,
        next_obs: Nest,
        outcome: Outcome,
        streams: Sequence[Hashable],
        stacked: bool,
        errors: np.ndarray | None,
    ) -> None:
        """Store a step for each of `streams`."""
        self.become_writer()
        batch = (len(streams),)
        history = None if stacked else self.history
        store = self.store or self._new_store(parts, next_obs, batch, history)
        arrays = _checked(store, parts, next_obs, batch, history)
        if isinstance(store, CompactStore):
            store.pack_ahead_of(len(streams))
        first_key = self.rows.next_key
        try:
            self._insert(Steps(*arrays, *outcome, streams), store, history, errors)
        except OSError as error:
            self.guard.unfinished = None  # The disk will be as full at a second try.
            if stored := self.rows.next_key - first_key:
                error.add_note(f"The first {stored:,} steps were stored. Add only the rest.")
            raise

    def _new_store(
        self, parts: Parts, next_obs: Nest, batch: Shape, history: History | None
    ) -> Store:
        obs, action, extras, next_extras = parts
        named = (obs, action, _named(extras), _named(next_extras))
        layout = Layout.infer(named, next_obs, batch, history.depth if history else 0)
        if self.known_stack:
            layout = layout.with_stacks_of(self.known_stack)
        return self.store_for(layout)

    def store_for(self, layout: Layout) -> Store:
        """An empty store of this memory's kind."""
        if self.compact:
            return CompactStore(layout, self.rows, self.compress, self.directory)
        return Store(layout, self.rows, self.compress)

    def become_writer(self) -> None:
        """A memory that was loaded from a directory only reads it, until its rows change."""
        if self.directory and not self.directory.is_ours:
            self.directory.lock(unless_outdated=True)

    def _insert(
        self, steps: Steps, store: Store, history: History | None, errors: np.ndarray | None
    ) -> None:
        hash(steps.streams[0])  # A stream that cannot be a key must fail before anything changes.
        if history and len(history.stacks) > 2 * self.rows.capacity + 1024:
            history.drop_streams_without_rows(store)
        insertion = Insertion(steps, store, history)
        first_key = self.rows.next_key

        def insert() -> None:
            self.store = store
            insertion.run()
            if errors is not None and self.priorities:
                self.priorities.update(first_key + np.arange(len(errors)), errors)

        self.guard.complete(insert, errors is None and len(steps.streams) <= store.rows_at_once)

    @changes
    def end_episodes(self, streams: Sequence[Hashable]) -> None:
        """Let the next step of each of `streams` start a new episode."""
        ending = set(streams)

        def end() -> None:
            for stream in ending:
                if self.store:
                    self.store.last_keys.pop(stream, None)
                if self.history:
                    self.history.stacks.pop(stream, None)

        self.guard.complete(end, is_readable=True)

    @changes
    def reopen_episode(self, stream: Hashable, key: int) -> None:
        """Let `stream` continue from the row `key`, if that row is still here."""
        if self.store and self.rows.holds(key):
            self.store.last_keys[stream] = key

    @changes
    def forget_last(self, n: int) -> None:
        """Drop the newest `n` rows."""
        n = checks.count("n, the transitions to forget,", n, 0, len(self.rows))
        self.become_writer()
        slots, first_key = self._newest(n)
        remaining = len(self.rows) - n
        self.guard.complete(lambda: self._forget(slots, first_key, remaining))

    @changes
    def clear(self) -> None:
        """Drop every row, and give the frames' RAM back."""
        self.become_writer()
        slots, first_key = self._newest(len(self.rows))

        def clear() -> None:
            self._forget(slots, first_key, 0)
            if self.store:
                self.store.clear_frames()
            if self.history:
                self.history.stacks.clear()
            if self.priorities:
                self.priorities.largest = 1.0

        self.guard.complete(clear)

    def _newest(self, n: int) -> tuple[np.ndarray, int]:
        """The slots of the newest `n` rows, and the first of their keys."""
        slots = self.rows.slots(np.arange(len(self.rows) - n, len(self.rows)))
        return slots, int(self.rows.keys[slots[0]]) if n else NONE

    def _forget(self, slots: np.ndarray, first_key: int, remaining: int) -> None:
        if not (len(slots) and self.store):
            return
        for stream, key in self.store.last_keys.items():
            if self.history and key >= first_key:
                self.history.stacks.pop(stream, None)
        if self.priorities and len(self.rows) > remaining:
            self.priorities.catch_up()  # This must come before the keys jump ahead.
        self.rows.forget(slots, remaining)
        if self.priorities:
            self.priorities.assign(slots, np.zeros(len(slots)))
        self.store.forget_frames_from(first_key)

    @changes
    def update_priorities(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of the rows `keys`."""
        if self.priorities:
            self.priorities.update(keys, errors)

    @changes
    def held_out_states(self, n: int) -> Nest:
        """The first `n` held-out states, of which more are drawn if there are too few."""
        held = len(self.held_out[0]) if self.held_out else 0
        if n > held:
            self._hold_out(n, held)
        assert self.store
        return self.store.layout.obs.build([leaf[:n].copy() for leaf in self.held_out])

    def _hold_out(self, n: int, held: int) -> None:
        store = self.filled_store()
        size = len(self.rows)
        if n > size:
            raise ValueError(f"cannot hold out {n:,} of {size:,} states. Add more first.")
        # A generator of its own, so that looking at the states changes no later batch.
        bits: Any = self.randomness.generator().bit_generator
        rng = np.random.Generator(bits.jumped(1 + held))
        slots = self.rows.slots(rng.choice(size, n - held, replace=False))
        drawn = [store.read_leaf(leaf, slots, slots)[0] for leaf in range(len(store.layout.cuts))]
        earlier = self.held_out or [leaf[:0] for leaf in drawn]
        self.held_out = [np.concatenate(pair) for pair in zip(earlier, drawn, strict=True)]

    # Reading

    @reads
    def sample(
        self, n: int, replace: bool, beta: float | None, skipped: int, n_step: int, gamma: float
    ) -> Batch:
        """Draw `n` windows of up to `n_step` steps."""
        store = self.filled_store()
        slots, weight = self.draw(store, n, replace, beta, 1, skipped)
        return store.read(slots, weight, n_step, gamma)

    @reads
    def sample_sequences(
        self, n: int, length: int, replace: bool, beta: float | None, gamma: float
    ) -> tuple[Batch, np.ndarray]:
        """The real steps of `n` sequences, one after another, and the mask that places them."""
        store = self.filled_store()
        starts, weight = self.draw(store, n, replace, beta, length)
        slots = self.rows.sequences(starts, length)
        mask = slots != NONE
        return store.read(slots[mask], weight.repeat(mask.sum(axis=1)), 1, gamma), mask

    def draw(
        self, store: Store, n: int, replace: bool, beta: float | None, length: int, skipped: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their weights, if there is room to read `length` rows for each."""
        n = checks.count("the batch size", n)
        size = len(self.rows)
        _require_room(store, n * length)
        if not replace and n > size:
            raise ValueError(f"cannot draw {n:,} distinct rows from {size:,}. Add more first.")
        if beta is not None:
            beta = checks.fraction("beta", beta)
        if skipped:
            skipped = min(checks.count("skip_newest", skipped, 0), size - 1)
        rng = self.randomness.generator()
        if priorities := self.priorities:
            beta = priorities.settings.beta if beta is None else beta
            if not replace:
                return priorities.draw_distinct(n, beta, rng)
            return priorities.draw(n, beta, rng, skipped)
        if replace:  # Several times faster than `integers`, with a bias below one in a million.
            positions = (rng.random(n) * (size - skipped)).astype(np.int64)
        else:
            positions = rng.choice(size, n, replace=False)
        return self.rows.slots(positions), np.ones(n, np.float32)

    @reads
    def transitions(self, wanted: slice | np.ndarray, n_step: int, gamma: float) -> Batch:
        """A slice of the rows, or those at some positions, counted from the oldest."""
        store = self.store or self.filled_store()
        size = len(self.rows)
        positions = np.arange(*wanted.indices(size)) if isinstance(wanted, slice) else wanted
        _require_room(store, len(positions))
        weight = np.ones(len(positions), np.float32)
        return store.read(self.rows.slots(positions), weight, n_step, gamma)

    @reads
    def shares(self) -> np.ndarray:
        """Each row's priority, oldest first, or ones in a uniform memory."""
        slots = self.rows.all_slots()
        return self.priorities.values()[slots] if self.priorities else np.ones(len(slots))

    def filled_store(self) -> Store:
        """The store, or an error if it has no row."""
        if self.store is None or not len(self.rows):
            raise ValueError("the memory is empty. Step a captured env, or call add, first.")
        return self.store


def _checked(
    store: Store, parts: Parts, next_obs: Nest, batch: Shape, history: History | None
) -> tuple[Leaves, Leaves, Leaves]:
    """The leaves of obs, next_obs and the payload, if they fit the store's layout."""
    obs, action, extras, next_extras = parts
    extras = {} if extras is None else _named(extras)
    next_extras = {} if next_extras is None else _named(next_extras)
    field = store.layout.frame if history else store.layout.obs
    payload = store.layout.payload_arrays(action, extras, next_extras, batch)
    return field.arrays(obs, batch), field.arrays(next_obs, batch), payload


def _named(extras: Any) -> Mapping[str, Nest]:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of columns, not a {type(extras).__name__}")
    return extras


def _require_room(store: Store, rows: int) -> None:
    nbytes = rows * (2 * store.layout.obs_bytes + 64)
    if nbytes > 2**28:
        checks.require_ram(nbytes, f"a batch of {rows:,} transitions")
