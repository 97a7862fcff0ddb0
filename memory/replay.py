"""The replay memory as its users see it."""

import io
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from . import checkpoints, checks, randomness, saving
from .atomic import replacing
from .batch import Batch, as_sequences
from .contents import Contents
from .nest import Nest, leaves
from .priorities import LARGEST_ERROR, Prioritized
from .rows import ROW
from .shelf import Directory, MissingFrames
from .stacking import History, check_stacking
from .store import Store

Extras = Mapping[str, Nest] | None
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
        self._contents = Contents(
            checks.count("capacity", capacity, 1, checks.MAX_CAPACITY),
            Prioritized() if prioritized is True else prioritized or None,
            History(self.frame_stack, padding) if self.frame_stack else None,
            None if seed is None else checks.count("seed", seed, 0),
            self.compress,
            bool(compact) or directory is not None,
        )
        if directory is not None:
            self._contents.directory = checkpoints.new_directory(directory)

    @property
    def capacity(self) -> int:
        """The most transitions that the memory holds."""
        return self._contents.rows.capacity

    @property
    def prioritized(self) -> Prioritized | None:
        """The settings of prioritized replay, or None in a uniform memory."""
        priorities = self._contents.priorities
        return priorities.settings if priorities else None

    @property
    def compact(self) -> bool:
        """Whether all but its newest frames are packed with zstd."""
        return self._contents.compact

    @property
    def directory(self) -> Path | None:
        """Where its frames are, if they are not in the RAM."""
        return self._contents.directory.path if self._contents.directory else None

    @property
    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in saving.SETTINGS}

    @property
    def nbytes(self) -> int:
        """The bytes of RAM that the memory really holds."""
        return self._contents.nbytes

    @property
    def _store(self) -> Store | None:
        """The rows and frames, or None before the first transition."""
        return self._contents.store

    def __len__(self) -> int:
        return len(self._contents.rows)

    def __repr__(self) -> str:
        return (
            f"ReplayMemory({len(self):,} of {self.capacity:,} transitions, "
            f"{len(self) / self.capacity:.0%} full, {checks.in_units(self.nbytes)}, "
            f"{self.n_step}-step, {'prioritized' if self.prioritized else 'uniform'})"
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
        self._contents.add(parts, next_obs, outcome, stream, stacked, errors)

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
        batch = (obs if type(obs) is np.ndarray else _first_leaf(obs)).shape[:1]
        if not batch:
            raise ValueError("obs needs a leading axis with a row per step. For one step, use add.")
        streams = _streams(rows, stream, batch[0])
        outcome = (
            checks.rewards(reward, batch),
            checks.flags("terminated", terminated, batch),
            checks.flags("truncated", truncated, batch),
        )
        errors = None if priority is None else _errors(priority, batch)
        if streams:
            parts = (obs, action, extras, next_extras)
            self._contents.add_batch(parts, next_obs, outcome, streams, stacked, errors)

    def end_episode(self, stream: Hashable = 0) -> None:
        """Cut the episode of `stream`: its next step starts a new one. No flag is changed."""
        self._contents.end_episodes([stream])

    def forget_last(self, n: int) -> None:
        """Undo the newest `n` transitions. Those that they replaced do not come back."""
        self._contents.forget_last(n)

    def clear(self) -> None:
        """Forget every transition and give the frames' RAM back. Held-out states are kept."""
        self._contents.clear()

    # Reading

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
        return self._contents.sample(n, replace, beta, skip_newest, self.n_step, self.gamma)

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
        steps, mask = self._contents.sample_sequences(n, length, replace, beta, self.gamma)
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
        return self._contents.transitions(slice(start, stop), n_step, self.gamma)

    def held_out_states(self, n: int) -> Nest:
        """Return the same `n` states on every call, even after the buffer has overwritten them.

        The first call draws them, with the shape (n, ...). Asking for more later keeps the first
        ones. Their rows can still be sampled.
        """
        return self._contents.held_out_states(checks.count("n", n))

    # Priorities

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
        if not self._contents.priorities:
            return
        if type(keys) is not np.ndarray or keys.dtype != np.int64:
            keys = checks.as_array(keys, "keys")
            if keys.dtype.kind not in "iu" and keys.size:
                raise TypeError(f"keys must be the integers of batch.key, not {keys.dtype}")
            keys = keys.astype(np.int64)
        if type(errors) is not np.ndarray or errors.shape != keys.shape or errors.dtype.kind != "f":
            errors = checks.per_step("errors", errors, keys.shape)
        self._contents.update_priorities(keys.flatten(), errors.astype(float).ravel())

    def probabilities(self) -> np.ndarray:
        """Return the chance of each row in one draw, oldest first, with the shape (rows,)."""
        shares = self._contents.shares()
        return shares / shares.sum()

    # Files and copies

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the whole memory as one file, with no pickle. A path is replaced atomically."""
        if isinstance(path, str | os.PathLike):
            with replacing(path) as file:
                return self.save(file)
        saving.save(self._contents, self._settings, path, None)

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
        checkpoints.checkpoint(self._contents, self._settings, "")

    def close(self) -> None:
        """If it writes to a `directory`, make a last checkpoint and let others write there."""
        if self._contents.directory and self._contents.directory.is_ours:
            self.checkpoint()
            self._contents.directory.unlock()

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> "ReplayMemory":
        """Read what `save` wrote, or open a memory's directory at its last checkpoint.

        New steps never continue a saved episode. Any number of processes may open a directory.
        The first that changes its rows or calls `checkpoint` becomes its one writer.
        """
        if not isinstance(path, str | os.PathLike):
            return cls._read(path, str(getattr(path, "name", "the file")), whole=False)
        path = Path(path)
        if path.is_dir():
            path = checkpoints.file_in(path)
        while True:
            with path.open("rb") as file:
                try:
                    return cls._read(file, str(path), whole=True, folder=path.parent)
                except MissingFrames:
                    # A writer that has replaced the checkpoint meanwhile deletes the old files.
                    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        raise

    @classmethod
    def _read(
        cls, source: IO[bytes], name: str, whole: bool, folder: Path | None = None
    ) -> "ReplayMemory":
        """If the file only names its frames, they are in `folder`, or else where they were."""
        with saving.reading(source, name, whole) as reader:
            header = reader.header()
            memory = cls(**saving.arguments(header))
            if memory.compact and "directory" in header:
                folder = folder or Path(name).parent / header["directory"]
                memory._contents.directory = Directory(folder, header["checkpoint"])
            saving.fill(memory._contents, header, reader)
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a memory sent to another process, is a saved and loaded one.

        If there is a directory, the copy reads the same files.
        """
        saved = io.BytesIO()
        if self.directory:
            checkpoints.write_references(self._contents, self._settings, saved)
        else:
            self.save(saved)
        return _from_bytes, (type(self), saved.getvalue()), randomness.this_process()

    def __setstate__(self, sender: str) -> None:
        """Note which process sent this copy, so that it does not repeat that one's batches."""
        self._contents.randomness.home = sender


def _from_bytes(cls: type[ReplayMemory], saved: bytes) -> ReplayMemory:
    return cls.load(io.BytesIO(saved))


def _errors(priority: Any, batch: tuple[int, ...]) -> np.ndarray:
    errors = checks.per_step("priority", priority, batch).astype(float)
    if not (abs(errors) <= LARGEST_ERROR).all():
        raise ValueError(f"priority must be finite, not {priority!r}. Nothing was stored.")
    return errors


def _first_leaf(obs: Nest) -> np.ndarray:
    return checks.as_array((leaves(obs) or [0])[0], "obs")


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
