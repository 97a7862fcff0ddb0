"""The replay memory: its rows, frames, priorities and generator, behind one lock."""

import io
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from . import checks, saving
from .atomic import replacing
from .batch import Batch, as_sequences
from .compact import CompactStore
from .directory import CHECKPOINT, MissingFrames
from .guard import Guard, changes, reads
from .insertion import Insertion, OpenStacks, check_stacking
from .layout import Layout, Shape
from .nest import Nest, leaves
from .priorities import LARGEST_ERROR, Priorities, Prioritized
from .randomness import Randomness, this_process
from .rows import NONE, ROW, Rows
from .store import Steps, Store

Leaves = list[np.ndarray]
Extras = Mapping[str, Nest] | None
Parts = tuple[Nest, Nest, Extras, Extras]  # The obs, action, extras and next_extras of a step.
PRIORITY_BYTES = 9  # Of one priority, with its share of the sum tree.
PLAIN_NUMBERS = (float, int, np.float64, np.float32)
PLAIN_FLAGS = (bool, np.bool_)


class ReplayMemory:
    """A replay buffer that holds the last `capacity` transitions, and returns them byte for byte.

    Fill it with `relive.wrappers.capture` or with `add`, and read it with `sample`.

    Args:
        capacity: How many transitions to hold. The oldest make way for new ones.
        n_step: How many steps a sampled transition spans, if its episode has that many.
        gamma: The discount factor.
        prioritized: True or a `Prioritized` turns on prioritized experience replay.
        seed: Seeds the memory's own random generator. With None, a copy in another process draws
            other batches.
        frame_stack: If given, `add` takes single frames and stores stacks of this many.
        padding: What fills an episode's first stacks: "reset" repeats its first frame, and "zero"
            uses zeros.
        compress: Store a frame as its changes from an earlier one where that saves room. It is
            always lossless.
        compact: Also pack all but the newest frames with zstd. That takes less RAM, and makes
            sampling slower.
        directory: Keep the packed frames in files there, so that the memory can outgrow the RAM.
            It implies `compact`. See `checkpoint`.

    Examples:
        >>> memory = ReplayMemory(100, n_step=2, gamma=0.5)
        >>> memory.add(obs=0, action=None, reward=1.0, next_obs=1)
        >>> memory.add(obs=1, action=None, reward=4.0, next_obs=2, terminated=True)
        >>> rows = memory.transitions()
        >>> rows.reward.tolist(), rows.next_obs.tolist(), rows.discount.tolist()
        ([3.0, 4.0], [2, 2], [0.0, 0.0])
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
        compact: bool = False,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(prioritized, bool | Prioritized):
            raise TypeError(f"prioritized must be a bool or a Prioritized, not {prioritized!r}")
        capacity = checks.count("capacity", capacity)
        checks.require_ram(capacity * (ROW.itemsize + 8), f"a capacity of {capacity:,}")
        self.n_step = checks.count("n_step", n_step, 1, checks.MAX_WINDOW)
        self.gamma = checks.fraction("gamma", gamma)
        self.frame_stack = check_stacking(frame_stack, padding)
        self.padding = padding
        self.compress = bool(compress)
        self.compact = bool(compact) or directory is not None
        self.guard = Guard()
        self.rows = Rows(checks.count("capacity", capacity, 1, checks.MAX_CAPACITY))
        settings = Prioritized() if prioritized is True else prioritized
        self.priorities = Priorities(settings, self.rows) if settings else None
        self.history = OpenStacks(self.frame_stack, padding) if self.frame_stack else None
        self.randomness = Randomness(None if seed is None else checks.count("seed", seed, 0))
        self.store: Store | None = None  # Made by the first transition, which fixes its layout.
        self.known_stack = self.frame_stack  # A wrapper that stacks sets this.
        self.held_out: Leaves = []
        self.disk = None if directory is None else saving.new_directory(directory)

    @property
    def capacity(self) -> int:
        """The most transitions that the memory holds."""
        return self.rows.capacity

    @property
    def prioritized(self) -> Prioritized | None:
        """The settings of prioritized replay, or None in a uniform memory."""
        return self.priorities.settings if self.priorities else None

    @property
    def directory(self) -> Path | None:
        """Where its frames are, if they are not in the RAM."""
        return self.disk.path if self.disk else None

    @property
    def nbytes(self) -> int:
        """The bytes of RAM that the memory really holds."""
        parts = [self.store, self.priorities, *self.held_out]
        if self.history:
            parts += leaves(tuple(map(tuple, self.history.stacks.values())))
        return sum(part.nbytes for part in parts if part is not None)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return (
            f"ReplayMemory({len(self):,} of {self.capacity:,} transitions, "
            f"{len(self) / self.capacity:.0%} full, {checks.in_units(self.nbytes)}, "
            f"{self.n_step}-step, {'prioritized' if self.prioritized else 'uniform'})"
        )

    # Writing

    @changes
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
        priority: Any = None,
    ) -> None:
        """Store one step. Its arrays are copied, and a step that is refused changes nothing.

        The first step fixes the shape and dtype of every array.

        Args:
            obs: An array, a number or a tensor, or a dict or tuple of them.
            action: Any such value, or None.
            reward: A number.
            next_obs: The observation that followed, in the same form as `obs`.
            terminated: Whether the episode ended by the env's rules.
            truncated: Whether it was cut off, as by a time limit.
            stream: Names the env that took the step. The step continues that stream's episode,
                unless the episode has ended or `obs` is not its last `next_obs`.
            extras: Further columns by name, such as a log-probability.
            next_extras: Further columns that describe `next_obs`, such as its action mask.
            stacked: Whether a memory that has a `frame_stack` is given whole stacks.
            priority: The step's error, as `update_priorities` takes it. By default the step gets
                the largest priority so far.
        """
        if type(reward) not in PLAIN_NUMBERS or not abs(reward) <= checks.MAX_REWARD:
            reward = checks.rewards(reward, ())
        if type(terminated) not in PLAIN_FLAGS or type(truncated) not in PLAIN_FLAGS:
            terminated = checks.flags("terminated", terminated, ())
            truncated = checks.flags("truncated", truncated, ())
        parts = (obs, action, extras, next_extras)
        outcome = (reward, terminated, truncated)
        errors = None if priority is None else _errors(priority, ())[None]
        self.become_writer()
        history = None if stacked else self.history
        store = self.store or self._new_store(parts, next_obs, (), history)
        now, following, payload = _checked(store, parts, next_obs, (), history)
        if self.store and not history and errors is None:
            store.write_one(now + following + payload, outcome, stream)
            return
        columns: list[Any] = [[leaf[None] for leaf in part] for part in (now, following, payload)]
        columns += [[value] for value in (*outcome, stream)]
        self._insert(Steps(*columns), store, history, errors)

    @changes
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
        priority: Any = None,
    ) -> None:
        """Store several steps. If any is refused, all are.

        The arguments are those of `add`, each with a leading axis of shape (steps,). One reward,
        flag or priority may stand for all the steps.

        Args:
            rows: "consecutive" if the steps follow one another in one env, or "parallel" if each
                comes from another env.
            stream: For consecutive rows, their stream, by default 0. For parallel rows, a list with
                the stream of each, by default 0, 1, 2 and so on.

        Examples:
            >>> memory = ReplayMemory(100)
            >>> frames = np.zeros((11, 84, 84), np.uint8)
            >>> memory.add_batch(frames[:-1], np.ones(10), 0.0, frames[1:], rows="consecutive")
            >>> len(memory)
            10
        """
        leaf = obs if type(obs) is np.ndarray else checks.as_array((leaves(obs) or [0])[0], "obs")
        batch = leaf.shape[:1]
        if not batch:
            raise ValueError("obs needs a leading axis with a row per step. For one step, use add.")
        streams = _streams(rows, stream, batch[0])
        outcome = (
            checks.rewards(reward, batch),
            checks.flags("terminated", terminated, batch),
            checks.flags("truncated", truncated, batch),
        )
        errors = None if priority is None else _errors(priority, batch)
        if not streams:
            return
        self.become_writer()
        parts = (obs, action, extras, next_extras)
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

    def end_episode(self, stream: Hashable = 0) -> None:
        """Cut the episode of `stream`: its next step starts a new one. No flag is changed."""
        self.end_episodes([stream])

    @changes
    def forget_last(self, n: int) -> None:
        """Undo the newest `n` transitions. Those that they replaced do not come back."""
        n = checks.count("n, the transitions to forget,", n, 0, len(self))
        self.become_writer()
        slots, first_key = self._newest(n)
        remaining = len(self) - n
        self.guard.complete(lambda: self._forget(slots, first_key, remaining))

    @changes
    def clear(self) -> None:
        """Forget every transition and give the frames' RAM back. Held-out states are kept."""
        self.become_writer()
        slots, first_key = self._newest(len(self))

        def clear() -> None:
            self._forget(slots, first_key, 0)
            if self.store:
                self.store.clear_frames()
            if self.history:
                self.history.stacks.clear()
            if self.priorities:
                self.priorities.largest = 1.0

        self.guard.complete(clear)

    def _new_store(
        self, parts: Parts, next_obs: Nest, batch: Shape, history: OpenStacks | None
    ) -> Store:
        obs, action, extras, next_extras = parts
        named = (obs, action, _named(extras), _named(next_extras))
        layout = Layout.infer(named, next_obs, batch, history.depth if history else 0)
        if self.known_stack:
            layout = layout.with_stacks_of(self.known_stack)
        return self.store_for(layout)

    def _insert(
        self, steps: Steps, store: Store, history: OpenStacks | None, errors: np.ndarray | None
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

    def _newest(self, n: int) -> tuple[np.ndarray, int]:
        """Return the slots of the newest `n` rows, and the first of their keys."""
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

    # Reading

    @reads
    def sample(
        self, n: int, *, replace: bool = True, beta: float | None = None, skip_newest: int = 0
    ) -> Batch:
        """Draw a batch of transitions, uniformly or by priority.

        Args:
            n: The batch size.
            replace: With False, no row comes twice. A prioritized memory's weights then undo each
                row's chance to be in the batch, so a batch of the whole memory has weights of 1.
            beta: Overrides the `beta` of `Prioritized`, so that you can anneal it.
            skip_newest: Leave out this many of the newest rows, as long as any other is left.

        Returns:
            A `Batch` whose arrays have the shape (n, ...).

        Examples:
            >>> memory = ReplayMemory(100)
            >>> memory.add(np.zeros(4), 1, 0.5, np.ones(4))
            >>> batch = memory.sample(32)
            >>> batch.obs.shape, batch.reward.shape
            ((32, 4), (32,))
        """
        if skip_newest and not replace:
            raise ValueError("skip_newest needs replace=True")
        store = self.filled_store()
        slots, weight = self.draw(store, n, replace, beta, 1, skip_newest)
        return store.read(slots, weight, self.n_step, self.gamma)

    @reads
    def sample_sequences(
        self, n: int, length: int, *, replace: bool = True, beta: float | None = None
    ) -> Batch:
        """Draw sequences of single steps, each starting at a row that `sample` would draw.

        Args:
            n: The number of sequences.
            length: The most steps in each. A sequence stops with its episode.
            replace: As for `sample`.
            beta: As for `sample`.

        Returns:
            A `Batch` whose arrays have the shape (n, length, ...). After a sequence's end, `mask`
                is False, `key` is -1 and everything else is zero.
        """
        length = checks.count("length", length, 1, checks.MAX_WINDOW)
        store = self.filled_store()
        starts, weight = self.draw(store, n, replace, beta, length)
        slots = self.rows.sequences(starts, length)
        mask = slots != NONE
        steps = store.read(slots[mask], weight.repeat(mask.sum(axis=1)), 1, self.gamma)
        return as_sequences(steps, mask)

    def transitions(
        self, start: int | None = None, stop: int | None = None, *, n_step: int | None = None
    ) -> Batch:
        """Return the stored transitions in order, oldest first.

        Args:
            start: The first row, as in a slice.
            stop: The row after the last, as in a slice.
            n_step: Overrides the memory's own. With 1, each row is a step as it was added.
        """
        n_step = self.n_step if n_step is None else n_step
        n_step = checks.count("n_step", n_step, 1, checks.MAX_WINDOW)
        return self.windows(slice(start, stop), n_step)

    @changes
    def held_out_states(self, n: int) -> Nest:
        """Return the same `n` states on every call, even after the buffer has overwritten them.

        The first call draws them, with the shape (n, ...). Asking for more later keeps the first
        ones. Their rows can still be sampled.
        """
        n = checks.count("n", n)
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

    # Priorities

    @changes
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Set the priorities of sampled rows. A uniform memory does nothing.

        Args:
            keys: The `key` of a batch, of shape (rows,). Rows that have since been overwritten are
                skipped.
            errors: Their TD errors, as an array or a tensor of the same shape, or one for all.

        Examples:
            >>> memory = ReplayMemory(100, prioritized=Prioritized(alpha=1))
            >>> memory.add_batch(np.arange(2), None, 0.0, np.arange(1, 3), rows="consecutive")
            >>> memory.update_priorities(memory.transitions().key, [1.0, -3.0])
            >>> memory.probabilities().round(2).tolist()
            [0.25, 0.75]
        """
        if not self.priorities:
            return
        if type(keys) is not np.ndarray or keys.dtype != np.int64:
            keys = checks.as_array(keys, "keys")
            if keys.dtype.kind not in "iu" and keys.size:
                raise TypeError(f"keys must be the integers of batch.key, not {keys.dtype}")
            keys = keys.astype(np.int64)
        if type(errors) is not np.ndarray or errors.shape != keys.shape or errors.dtype.kind != "f":
            errors = checks.per_step("errors", errors, keys.shape)
        self.priorities.update(keys.flatten(), errors.astype(float).ravel())

    def probabilities(self) -> np.ndarray:
        """Return the chance of each row in one draw, oldest first, with the shape (rows,)."""
        shares = self.shares()
        return shares / shares.sum()

    # Files and copies

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the whole memory as one file, with no pickle. A path is replaced atomically."""
        if isinstance(path, str | os.PathLike):
            with replacing(path) as file:
                return self.save(file)
        saving.save(self, path, None)

    def checkpoint(self) -> None:
        """Bring the memory's `directory` up to date, so that `load` opens it as it is now.

        Only the rows and frames that are new are written, and the priorities. A kill at any moment
        leaves the directory at its last checkpoint.

        Examples:
            >>> memory = ReplayMemory(100, directory="frames")
            >>> memory.add(0, None, 1.0, 1)
            >>> memory.checkpoint()
            >>> len(ReplayMemory.load("frames"))
            1
        """
        saving.checkpoint(self, "")

    def close(self) -> None:
        """Make a last checkpoint and let others write there, if it writes to a `directory`."""
        if self.disk and self.disk.is_ours:
            self.checkpoint()
            self.disk.unlock()

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> "ReplayMemory":
        """Read what `save` wrote, or open a memory's directory at its last checkpoint.

        New steps never continue a saved episode. Any number of processes may open a directory.
        The first that changes its rows or calls `checkpoint` becomes its one writer.
        """
        if not isinstance(path, str | os.PathLike):
            return cls.read(path, str(getattr(path, "name", "the file")), whole=False)
        path = Path(path)
        if path.is_dir():
            path = path / CHECKPOINT
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path.parent} is a folder with no {CHECKPOINT}. Give a saved memory's file, "
                    "or the directory of one that has called checkpoint()."
                )
        while True:
            with path.open("rb") as file:
                try:
                    return cls.read(file, str(path), whole=True, folder=path.parent)
                except MissingFrames:
                    # A writer that has replaced the checkpoint meanwhile deletes the old files.
                    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        raise

    @classmethod
    def read(
        cls, source: IO[bytes], name: str, whole: bool, folder: Path | None = None
    ) -> "ReplayMemory":
        """Read a memory from an open file. With `whole`, the file may hold nothing after it.

        If the file only names its frames, they are in `folder`, or else where they were.
        """
        return saving.read(cls, source, name, whole, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle the memory by saving it and loading it again.

        If there is a directory, the copy reads the same files.
        """
        saved = io.BytesIO()
        if self.directory:
            saving.write_references(self, saved)
        else:
            self.save(saved)
        return _from_bytes, (type(self), saved.getvalue()), this_process()

    def __setstate__(self, sender: str) -> None:
        """Note which process sent this copy, so that it does not repeat that one's batches."""
        self.randomness.home = sender

    # For Relive's own samplers, wrappers and runs. The manual does not promise these.

    def draw(
        self, store: Store, n: int, replace: bool, beta: float | None, length: int, skipped: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw slots and their weights, if there is room to read `length` rows for each."""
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

    def filled_store(self) -> Store:
        """Return the store, or raise if it has no row."""
        if self.store is None or not len(self.rows):
            raise ValueError("the memory is empty. Step a captured env, or call add, first.")
        return self.store

    def store_for(self, layout: Layout) -> Store:
        """Make an empty store of this memory's kind."""
        if self.compact:
            return CompactStore(layout, self.rows, self.compress, self.disk)
        return Store(layout, self.rows, self.compress)

    def become_writer(self) -> None:
        """Lock the memory's directory, if it has one. A loaded memory only reads it until then."""
        if self.disk and not self.disk.is_ours:
            self.disk.lock(unless_outdated=True)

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

    @reads
    def shares(self) -> np.ndarray:
        """Return each row's priority, oldest first, or ones in a uniform memory."""
        slots = self.rows.all_slots()
        return self.priorities.values()[slots] if self.priorities else np.ones(len(slots))

    def last_key(self, stream: Hashable) -> int:
        """Return the key of the newest transition in the open episode of `stream`, or -1."""
        return self.store.last_key(stream) if self.store else NONE

    @reads
    def windows(self, wanted: slice | np.ndarray, n_step: int) -> Batch:
        """Return a slice of the rows, or those at some positions, counted from the oldest."""
        store = self.store or self.filled_store()
        positions = np.arange(*wanted.indices(len(self))) if isinstance(wanted, slice) else wanted
        _require_room(store, len(positions))
        weight = np.ones(len(positions), np.float32)
        return store.read(self.rows.slots(positions), weight, n_step, self.gamma)

    @property
    def observation_bytes(self) -> int:
        """The size of one sampled observation, or 0 before the first transition."""
        return self.store.layout.obs_bytes if self.store else 0

    @property
    def bytes_per_transition(self) -> float:
        """The RAM that a transition takes, judged by those so far."""
        rows = self.store.bytes_per_row() if self.store else 0
        return rows + (PRIORITY_BYTES if self.priorities else 0)


def _checked(
    store: Store, parts: Parts, next_obs: Nest, batch: Shape, history: OpenStacks | None
) -> tuple[Leaves, Leaves, Leaves]:
    """Return the leaves of obs, next_obs and the payload, if they fit the store's layout."""
    obs, action, extras, next_extras = parts
    extras = {} if extras is None else _named(extras)
    next_extras = {} if next_extras is None else _named(next_extras)
    field = store.layout.frame if history else store.layout.obs
    payload = store.layout.payload_arrays(action, extras, next_extras, batch)
    return field.arrays(obs, batch), field.arrays(next_obs, batch), payload


def _named(extras: Extras) -> Mapping[str, Nest]:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of columns, not a {type(extras).__name__}")
    return extras


def _require_room(store: Store, rows: int) -> None:
    nbytes = rows * (2 * store.layout.obs_bytes + 64)
    if nbytes > 2**28:
        checks.require_ram(nbytes, f"a batch of {rows:,} transitions")


def _from_bytes(cls: type[ReplayMemory], saved: bytes) -> ReplayMemory:
    return cls.load(io.BytesIO(saved))


def _errors(priority: Any, batch: Shape) -> np.ndarray:
    errors = checks.per_step("priority", priority, batch).astype(float)
    if not (abs(errors) <= LARGEST_ERROR).all():
        raise ValueError(f"priority must be finite, not {priority!r}. Nothing was stored.")
    return errors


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
