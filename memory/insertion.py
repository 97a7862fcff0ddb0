"""Writing a batch of steps, with their frame stacks, so that an interruption loses none."""

from collections.abc import Hashable

import numpy as np

from . import checks
from .rows import NONE
from .store import Steps, Store

PADDINGS = ("reset", "zero")
Stacks = dict[Hashable, list[np.ndarray]]  # For each stream, a stack of each leaf.


def check_stacking(frame_stack: int | None, padding: str) -> int | None:
    """Check `frame_stack` and `padding`, and return the first as an int or None."""
    if padding not in PADDINGS:
        raise ValueError(f"padding must be 'reset' or 'zero', not {padding!r}")
    if frame_stack is None:
        return None
    depth = checks.count("frame_stack", frame_stack)
    if depth > checks.MAX_STACK:
        raise ValueError(
            f"frame_stack must be at most {checks.MAX_STACK}, not {depth:,}: every row would need "
            f"{checks.in_units(8 * depth)} just to name its frames. Sample sequences instead."
        )
    return depth


def first_stack(frame: np.ndarray, depth: int, pad: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the stack that starts an episode: `pad`, repeated, and then `frame`."""
    return np.stack([np.broadcast_to(pad, frame.shape)] * (depth - 1) + [frame], axis)


def next_stack(stack: np.ndarray, frame: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return `stack` without its oldest frame, and with `frame` as its newest."""
    if axis == 0:
        return np.concatenate([stack[1:], frame[None]])
    return np.concatenate([stack[:, 1:], frame[:, None]], axis=1)


class OpenStacks:
    """The newest stack of each open stream, for a memory that is given single frames."""

    def __init__(self, depth: int, padding: str) -> None:
        self.depth = depth
        self._padding = padding
        self.stacks: Stacks = {}

    def stack(self, steps: Steps) -> tuple[Steps, Stacks]:
        """Return the steps with stacks in place of frames, and what to `keep` once they are in."""
        obs = []
        next_obs = []
        newest: Stacks = {}
        for i, stream in enumerate(steps.streams):
            held = newest[stream] if stream in newest else self.stacks.get(stream, [])
            now = self._stack_ending_in([leaf[i, ...] for leaf in steps.obs], held)
            then = [
                next_stack(s, leaf[i, ...]) for s, leaf in zip(now, steps.next_obs, strict=True)
            ]
            newest[stream] = [] if steps.terminated[i] or steps.truncated[i] else then
            obs.append(now)
            next_obs.append(then)
        return steps._replace(obs=_by_leaf(obs), next_obs=_by_leaf(next_obs)), newest

    def keep(self, newest: Stacks) -> None:
        """Note the newest stack of some streams. An empty one ends its stream."""
        for stream, stack in newest.items():
            if stack:
                self.stacks[stream] = stack
            else:
                self.stacks.pop(stream, None)

    def drop_streams_without_rows(self, store: Store) -> None:
        """Forget the streams that have no row left, since abandoned ones would pile up."""
        self.stacks = {s: stack for s, stack in self.stacks.items() if store.last_key(s) != NONE}

    def _stack_ending_in(
        self, frames: list[np.ndarray], held: list[np.ndarray]
    ) -> list[np.ndarray]:
        if held and all(s[-1].tobytes() == f.tobytes() for s, f in zip(held, frames, strict=True)):
            return held
        pads = frames if self._padding == "reset" else [np.zeros_like(f) for f in frames]
        return [first_stack(f, self.depth, pad) for f, pad in zip(frames, pads, strict=True)]


def _by_leaf(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(leaf) for leaf in zip(*rows, strict=True)]


class Insertion:
    """Steps on their way into a store. With a `history`, they hold single frames to be stacked.

    The steps go in parts that fit the processor's cache. One compiled call adds the rows of a
    part, so the store's next key always tells how many steps are in.
    """

    def __init__(self, steps: Steps, store: Store, history: OpenStacks | None) -> None:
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
