"""Frame stacks: a new leading axis, oldest frame first."""

from collections.abc import Hashable

import numpy as np

from . import checks
from .rows import NONE
from .store import Steps, Store

PADDINGS = ("reset", "zero")
Stacks = dict[Hashable, list[np.ndarray]]  # For each stream, a stack of each leaf.


def check_stacking(frame_stack: int | None, padding: str) -> int | None:
    """`frame_stack` as an int or None, if it and `padding` are valid."""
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
    """The stack that starts an episode: `pad`, repeated, and then `frame`."""
    return np.stack([np.broadcast_to(pad, frame.shape)] * (depth - 1) + [frame], axis)


def next_stack(stack: np.ndarray, frame: np.ndarray, axis: int = 0) -> np.ndarray:
    """`stack` without its oldest frame, and with `frame` as its newest."""
    if axis == 0:
        return np.concatenate([stack[1:], frame[None]])
    return np.concatenate([stack[:, 1:], frame[:, None]], axis=1)


class History:
    """The newest stack of each open stream, for a memory that is given single frames."""

    def __init__(self, depth: int, padding: str) -> None:
        self.depth = depth
        self._padding = padding
        self.stacks: Stacks = {}

    def stack(self, steps: Steps) -> tuple[Steps, Stacks]:
        """The same steps with stacks in place of frames, and what to `keep` once they are in."""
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
        """Streams that are abandoned and never ended would otherwise pile up."""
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
