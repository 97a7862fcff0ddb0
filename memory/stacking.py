"""Frame stacks: a new leading axis, oldest frame first."""

from collections.abc import Hashable

import numpy as np

from . import checks
from .store import Steps

PADDINGS = ("reset", "zero")


def check_stacking(frame_stack: int | None, padding: str) -> int | None:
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
    return np.stack([np.broadcast_to(pad, frame.shape)] * (depth - 1) + [frame], axis)


def next_stack(stack: np.ndarray, frame: np.ndarray, axis: int = 0) -> np.ndarray:
    if axis == 0:
        return np.concatenate([stack[1:], frame[None]])
    return np.concatenate([stack[:, 1:], frame[:, None]], axis=1)


class History:
    """The newest stack of each open stream, for a memory that is given single frames."""

    def __init__(self, depth: int, padding: str) -> None:
        self._depth, self._padding = depth, padding
        self.stacks: dict[Hashable, list[np.ndarray]] = {}

    def stack(self, steps: Steps) -> Steps:
        """The same steps with stacks in place of frames."""
        obs, next_obs = [], []
        for i, stream in enumerate(steps.streams):
            now = self._stack_ending_in([leaf[i, ...] for leaf in steps.obs], stream)
            then = [
                next_stack(s, leaf[i, ...]) for s, leaf in zip(now, steps.next_obs, strict=True)
            ]
            if not (steps.terminated[i] or steps.truncated[i]):
                self.stacks[stream] = then
            obs.append(now)
            next_obs.append(then)
        return steps._replace(obs=_by_leaf(obs), next_obs=_by_leaf(next_obs))

    def _stack_ending_in(self, frames: list[np.ndarray], stream: Hashable) -> list[np.ndarray]:
        held = self.stacks.pop(stream, None)
        if held and all(s[-1].tobytes() == f.tobytes() for s, f in zip(held, frames, strict=True)):
            return held
        pads = frames if self._padding == "reset" else [np.zeros_like(f) for f in frames]
        return [first_stack(f, self._depth, pad) for f, pad in zip(frames, pads, strict=True)]


def _by_leaf(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(leaf) for leaf in zip(*rows, strict=True)]
