"""The replay memory as its users see it."""

import io
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from . import checks, saving
from .atomic import replacing
from .batch import Batch
from .fields import Shape
from .layout import Layout
from .nest import Nest, leaves
from .priorities import Priorities, Prioritized
from .rows import NONE, ROW, Rows, sequences
from .stacking import History, check_stacking
from .store import Steps, Store

Extras = Mapping[str, Nest] | None
PLAIN_NUMBERS = (float, int, np.float64, np.float32)
PLAIN_FLAGS = (bool, np.bool_)


class ReplayMemory:
    """The last `capacity` transitions, given back byte for byte.

    >>> memory = ReplayMemory(100, n_step=2, gamma=0.5)
    >>> memory.add(0, None, 1.0, 1)
    >>> memory.add(1, None, 4.0, 2, terminated=True)
    >>> rows = memory.transitions()
    >>> rows.reward.tolist(), rows.next_obs.tolist(), rows.discount.tolist()
    ([3.0, 4.0], [2, 2], [0.0, 0.0])

    Args:
        capacity: How many transitions to hold. The oldest make way for new ones.
        n_step: How many steps a sampled transition spans, where its episode has that many.
        gamma: The discount of a step.
        prioritized: True or a `Prioritized` to draw rows by their error.
        seed: Seeds the memory's own generator.
        frame_stack: If given, `add` takes single frames and stores stacks of this many.
        padding: What fills an episode's first stacks: "reset" repeats its first frame, or "zero".
        compress: Store frames as changes to earlier ones where that pays. Always lossless.
    """

    def __init__(
        self,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        prioritized: bool | Prioritized = False,
        seed: int | None = None,
        frame_stack: int | None = None,
        padding: str = "reset",
        compress: bool = True,
    ) -> None:
        if not isinstance(prioritized, bool | Prioritized):
            raise TypeError(f"prioritized must be a bool or a Prioritized, not {prioritized!r}")
        capacity = checks.count("capacity", capacity)
        checks.require_ram(capacity * (ROW.itemsize + 8), f"a capacity of {capacity:,}")
        self.n_step = checks.count("n_step", n_step, 1, checks.MAX_WINDOW)
        self.gamma = checks.fraction("gamma", gamma)
        self.frame_stack, self.padding = check_stacking(frame_stack, padding), padding
        self.compress = bool(compress)
        self._rows = Rows(checks.count("capacity", capacity, 1, checks.MAX_CAPACITY))
        settings = Prioritized() if prioritized is True else prioritized
        self._priorities = Priorities(settings, self._rows) if settings else None
        self._history = History(self.frame_stack, padding) if self.frame_stack else None
        self._rng = np.random.default_rng(None if seed is None else checks.count("seed", seed, 0))
        self._store: Store | None = None  # Made by the first transition, which fixes its layout.
        self._known_stack = self.frame_stack  # A wrapper that stacks says so, which saves a guess.
        self._held_out: list[np.ndarray] = []
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int:
        return self._rows.capacity

    @property
    def prioritized(self) -> Prioritized | None:
        return self._priorities.settings if self._priorities else None

    @property
    def nbytes(self) -> int:
        """The bytes of RAM that the memory really holds."""
        parts = [self._store, self._priorities, *self._held_out]
        parts += leaves(tuple(map(tuple, self._history.stacks.values()))) if self._history else []
        return sum(part.nbytes for part in parts if part is not None)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return (
            f"ReplayMemory({len(self):,} of {self.capacity:,} transitions, "
            f"{len(self) / self.capacity:.0%} full, {checks.in_units(self.nbytes)}, "
            f"{self.n_step}-step, {'prioritized' if self._priorities else 'uniform'})"
        )

    # Writing

    def add(
        self,
        obs: Nest,
        action: Nest,
        reward: Any,
        next_obs: Nest,
        terminated: Any = False,
        truncated: Any = False,
        *,
        stream: Hashable = 0,
        extras: Extras = None,
        next_extras: Extras = None,
        stacked: bool = False,
    ) -> None:
        """Remember one step. Its arrays are copied, and a step that is refused changes nothing.

        It continues the episode of `stream`, unless that has ended or `obs` is not its last
        `next_obs`. `extras` are further columns, and `next_extras` those that describe
        `next_obs`. With `stacked`, a memory that has a `frame_stack` is given whole stacks.
        """
        if type(reward) not in PLAIN_NUMBERS or not abs(reward) <= checks.MAX_REWARD:
            reward = checks.rewards(reward, ())
        if type(terminated) not in PLAIN_FLAGS or type(truncated) not in PLAIN_FLAGS:
            terminated = checks.flags("terminated", terminated, ())
            truncated = checks.flags("truncated", truncated, ())
        parts, history = (obs, action, extras, next_extras), None if stacked else self._history
        with self._lock:
            store, arrays = self._checked(parts, next_obs, (), history)
            if history:
                columns: list[Any] = [[leaf[None] for leaf in part] for part in arrays]
                columns += [*map(np.atleast_1d, (reward, terminated, truncated)), [stream]]
                store.write(history.stack(Steps(*columns)))
            else:
                flat = arrays[0] + arrays[1] + arrays[2]
                store.write_one(flat, (reward, terminated, truncated), stream)
            self._store = store

    def add_batch(
        self,
        obs: Nest,
        action: Nest,
        reward: Any,
        next_obs: Nest,
        terminated: Any = False,
        truncated: Any = False,
        *,
        rows: str,
        stream: Any = None,
        extras: Extras = None,
        next_extras: Extras = None,
        stacked: bool = False,
    ) -> None:
        """Remember several steps, one per row of every array. If any is refused, all are.

        With `rows="consecutive"` they follow one another in `stream` (0 by default). With
        `rows="parallel"` each belongs to another env: `stream` is a list, by default 0, 1, 2...
        """
        batch = (obs if type(obs) is np.ndarray else _first_leaf(obs)).shape[:1]
        if not batch:
            raise ValueError("obs needs a leading axis with a row per step. For one step, use add.")
        streams = _streams(rows, stream, batch[0])
        outcome = (
            checks.rewards(reward, batch),
            checks.flags("terminated", terminated, batch),
            checks.flags("truncated", truncated, batch),
        )
        if not streams:
            return
        parts, history = (obs, action, extras, next_extras), None if stacked else self._history
        with self._lock:
            store, arrays = self._checked(parts, next_obs, batch, history)
            steps, size = Steps(*arrays, *outcome, streams), store.rows_at_once
            self._store = store
            for start in range(0, len(streams), size):
                part = steps if len(streams) <= size else steps.part(slice(start, start + size))
                store.write(history.stack(part) if history else part)

    def _checked(
        self, parts: tuple[Nest, ...], next_obs: Nest, batch: Shape, history: History | None
    ) -> tuple[Store, tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]]:
        """The store to write to, and the leaves of obs, next_obs and the payload."""
        obs, action, extras, next_extras = parts
        extras = {} if extras is None else _named(extras)
        next_extras = {} if next_extras is None else _named(next_extras)
        store = self._store
        if store is None:
            depth = self.frame_stack if history and self.frame_stack else 0
            layout = Layout.infer((obs, action, extras, next_extras), next_obs, batch, depth)
            if self._known_stack:
                layout = layout.with_stacks_of(self._known_stack)
            store = Store(layout, self._rows, self.compress)
        if history and len(history.stacks) > 2 * self.capacity + 1024:  # Streams that never end.
            history.stacks = {s: v for s, v in history.stacks.items() if store.last_key(s) != NONE}
        field = store.layout.frame if history else store.layout.obs
        payload = store.layout.payload_arrays(action, extras, next_extras, batch)
        return store, (field.arrays(obs, batch), field.arrays(next_obs, batch), payload)

    def end_episode(self, stream: Hashable = 0) -> None:
        """Cut the episode of `stream`: its next step starts a new one. No flag is changed."""
        with self._lock:
            if self._store:
                self._store.last_keys.pop(stream, None)
            if self._history:
                self._history.stacks.pop(stream, None)

    def forget_last(self, n: int) -> None:
        """Undo the newest `n` transitions. Those that they replaced do not come back."""
        with self._lock:
            self._forget(checks.count("n, the transitions to forget,", n, 0, len(self)))

    def clear(self) -> None:
        """Forget every transition and give the frames' RAM back. Held-out states are kept."""
        with self._lock:
            self._forget(len(self))
            if self._store:
                self._store.frames.clear()
            if self._history:
                self._history.stacks.clear()
            if self._priorities:
                self._priorities.largest = 1.0

    def _forget(self, n: int) -> None:
        if not (n and self._store):
            return
        slots = self._rows.slots(np.arange(len(self) - n, len(self)))
        first_key = int(self._rows.keys[slots[0]])
        for stream, key in self._store.last_keys.items():
            if self._history and key >= first_key:
                self._history.stacks.pop(stream, None)
        if self._priorities:
            self._priorities.values()
        self._rows.forget(slots)
        if self._priorities:
            self._priorities.assign(slots, np.zeros(n))
        self._store.frames.forget_from(first_key)

    # Reading

    def sample(self, n: int, *, replace: bool = True, beta: float | None = None) -> Batch:
        """Draw `n` transitions. `beta` overrides that of `Prioritized`, to anneal it.

        With `replace=False` no row comes twice, and a prioritized memory's weights undo each
        row's chance to be in the batch at all: a batch of the whole memory has weights of 1.
        """
        with self._lock:
            store = self._filled_store()
            slots, weight = self._draw(n, replace, beta)
            return store.read(slots, weight, self.n_step, self.gamma)

    def sample_sequences(
        self, n: int, length: int, *, replace: bool = True, beta: float | None = None
    ) -> Batch:
        """Draw `n` runs of `length` single steps, as arrays of shape (n, length, ...).

        A run starts where `sample` would, and stops with its episode. After that `mask` is
        False, `key` is -1 and all else is zero.
        """
        length = checks.count("length", length, 1, checks.MAX_WINDOW)
        with self._lock:
            store = self._filled_store()
            starts, weight = self._draw(n, replace, beta, length)
            slots = sequences(self._rows.table, starts, length)
            mask = slots != NONE
            steps = store.read(slots[mask], weight.repeat(mask.sum(axis=1)), 1, self.gamma)

        def padded(real: np.ndarray) -> np.ndarray:
            array = np.zeros(mask.shape + real.shape[1:], real.dtype)
            array[mask] = real
            return array

        batch = steps.map(padded)
        batch.key[~mask], batch.mask = NONE, mask
        return batch

    def _draw(
        self, n: int, replace: bool, beta: float | None, length: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        n, size = checks.count("the batch size", n), len(self._rows)
        self._require_room(n * length)
        if not replace and n > size:
            raise ValueError(f"cannot draw {n:,} distinct rows from {size:,}. Add more first.")
        if beta is not None:
            beta = checks.fraction("beta", beta)
        if priorities := self._priorities:
            draw = priorities.draw if replace else priorities.draw_distinct
            return draw(n, priorities.settings.beta if beta is None else beta, self._rng)
        if replace:  # Several times faster than `integers`, with a bias below one in a million.
            positions = (self._rng.random(n) * size).astype(np.int64)
        else:
            positions = self._rng.choice(size, n, replace=False)
        return self._rows.slots(positions), np.ones(n, np.float32)

    def _require_room(self, rows: int) -> None:
        nbytes = rows * (2 * self._filled_store().layout.obs_bytes + 64)
        if nbytes > 2**28:
            checks.require_ram(nbytes, f"a batch of {rows:,} transitions")

    def _filled_store(self) -> Store:
        if self._store is None or not len(self._rows):
            raise ValueError("the memory is empty. Step a captured env, or call add, first.")
        return self._store

    def transitions(
        self, start: int | None = None, stop: int | None = None, *, n_step: int | None = None
    ) -> Batch:
        """The stored transitions, oldest first. `start` and `stop` work as in a slice."""
        n_step = self.n_step if n_step is None else n_step
        n_step = checks.count("n_step", n_step, 1, checks.MAX_WINDOW)
        with self._lock:
            store = self._store or self._filled_store()
            positions = np.arange(*slice(start, stop).indices(len(self)))
            if len(positions):
                self._require_room(len(positions))
            weight = np.ones(len(positions), np.float32)
            return store.read(self._rows.slots(positions), weight, n_step, self.gamma)

    def held_out_states(self, n: int) -> Nest:
        """`n` observations, drawn on the first call and the same ever after, even once evicted.

        Asking for more later keeps the first ones. Their rows can still be sampled.
        """
        n = checks.count("n", n)
        with self._lock:
            held = len(self._held_out[0]) if self._held_out else 0
            if n > held:
                self._hold_out(n, held)
            assert self._store
            return self._store.layout.obs.build([leaf[:n].copy() for leaf in self._held_out])

    def _hold_out(self, n: int, held: int) -> None:
        store = self._filled_store()
        if n > len(self):
            raise ValueError(f"cannot hold out {n:,} of {len(self):,} states. Add more first.")
        # A generator of its own, so that looking at the states changes no later batch.
        rng = np.random.Generator(self._rng.bit_generator.jumped(1 + held))  # type: ignore[attr-defined]
        slots = self._rows.slots(rng.choice(len(self), n - held, replace=False))
        drawn, _ = store.frames.read(store.ids, slots, slots)
        earlier = self._held_out or [leaf[:0] for leaf in drawn]
        self._held_out = [np.concatenate(pair) for pair in zip(earlier, drawn, strict=True)]

    # Priorities

    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Set the priorities of `batch.key` from their errors, or from one error for all.

        Keys of rows that have since been replaced are skipped. A uniform memory does nothing.
        """
        if not self._priorities:
            return
        if type(keys) is not np.ndarray or keys.dtype != np.int64:
            keys = checks.as_array(keys, "keys")
            if keys.dtype.kind not in "iu" and keys.size:
                raise TypeError(f"keys must be the integers of batch.key, not {keys.dtype}")
        if type(errors) is not np.ndarray or errors.shape != keys.shape or errors.dtype.kind != "f":
            errors = checks.per_step("errors", errors, keys.shape)
        with self._lock:
            self._priorities.update(keys.astype(np.int64).ravel(), errors.astype(float).ravel())

    def probabilities(self) -> np.ndarray:
        """The chance of each row in one draw, oldest first."""
        with self._lock:
            slots = self._rows.all_slots()
            shares = self._priorities.values()[slots] if self._priorities else np.ones(len(slots))
        return shares / shares.sum()

    # Files and copies

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write one file, with no pickle. A path is replaced atomically."""
        if isinstance(path, str | os.PathLike):
            with replacing(path) as file:
                return self.save(file)
        with self._lock:
            saving.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> "ReplayMemory":
        """Read what `save` wrote. New steps never continue a saved episode."""
        if isinstance(path, str | os.PathLike):
            with open(path, "rb") as file:
                return saving.load(cls, file, os.fspath(path), whole=True)
        return saving.load(cls, path, str(getattr(path, "name", "the file")), whole=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a memory sent to another process, is a saved and loaded one."""
        saved = io.BytesIO()
        self.save(saved)
        return _from_bytes, (type(self), saved.getvalue())


def _from_bytes(cls: type[ReplayMemory], saved: bytes) -> ReplayMemory:
    return cls.load(io.BytesIO(saved))


def _first_leaf(obs: Nest) -> np.ndarray:
    return checks.as_array((leaves(obs) or [0])[0], "obs")


def _named(extras: Any) -> Mapping[str, Nest]:
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of columns, not a {type(extras).__name__}")
    return extras


def _streams(rows: str, stream: Any, count: int) -> Sequence[Hashable]:
    if rows == "consecutive":
        return [0 if stream is None else stream] * count
    if rows != "parallel":
        raise ValueError(f"rows must be 'parallel' or 'consecutive', not {rows!r}")
    if stream is None:
        return range(count)
    streams = stream.tolist() if hasattr(stream, "tolist") else stream
    if (
        not isinstance(streams, list | tuple | range)
        or not len(streams) == len({*streams}) == count
    ):
        raise ValueError(f"parallel rows need a list of {count} different streams, not {stream!r}")
    return streams
