"""Frame stacking for nested observations, of one env or of a vector of them."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from ..memory.nest import Nest, map_leaves
from ..memory.stacking import first_stack, next_stack
from .spaces import bounds, map_space


class Stacker:
    """With no `depth`, an observation is its own stack. `axis` is 1 for a vector env."""

    def __init__(self, space: Space, depth: int | None, padding: str, axis: int) -> None:
        self.depth = depth
        self._axis = axis
        self.frame_space = space
        self.space = batch_space(space, depth) if depth else space
        self.zeros = map_space(_nearest_zero, space, "obs") if padding == "zero" else None

    def start(self, frame: Nest) -> Nest:
        """The stack that begins an episode with `frame`."""
        if not (depth := self.depth):
            return frame
        pads = frame if self.zeros is None else self.zeros
        return map_leaves(lambda new, pad: first_stack(new, depth, pad, self._axis), frame, pads)

    def push(self, stack: Nest, frame: Nest) -> Nest:
        """A new stack, with `frame` as its newest frame."""
        if not self.depth:
            return frame
        return map_leaves(lambda old, new: next_stack(old, new, self._axis), stack, frame)


def _nearest_zero(space: Any, name: str) -> np.ndarray:
    return np.clip(np.zeros(space.shape, space.dtype), *bounds(space)).astype(space.dtype)


def where(rows: np.ndarray, chosen: Nest, others: Nest) -> Nest:
    """A batch with the `rows` of `chosen`, and the rest of `others`."""

    def pick(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        mixed = old.copy()
        mixed[rows] = new[rows]
        return mixed

    return map_leaves(pick, chosen, others)


def for_caller(obs: Nest) -> Nest:
    """A copy that the caller may change without changing what we store."""
    return map_leaves(lambda leaf: leaf.copy() if leaf.ndim else leaf[()], obs)
