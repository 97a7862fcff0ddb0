"""The network numbers its actions from 0. This maps them to an env's actions and masks."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

MOST_ACTIONS = 2**16


class Actions:
    """Of a MultiDiscrete space, each combination is one action."""

    def __init__(self, space: Space) -> None:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            kind = "continuous" if isinstance(space, spaces.Box) else "not of these kinds"
            raise ValueError(
                f"DQN needs Discrete or MultiDiscrete actions, and {space} is {kind}. "
                "Wrap the env, for example in gymnasium.wrappers:DiscretizeAction."
            )
        self.space: Any = space
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self._sizes = tuple(np.ravel(sizes).tolist())
        self.count = math.prod(self._sizes)
        if self.count > MOST_ACTIONS:
            raise ValueError(
                f"{space} has {self.count:,} actions in all, and DQN needs an output for each. "
                f"Reduce them to {MOST_ACTIONS:,} at most."
            )
        self._digits = np.stack(np.unravel_index(np.arange(self.count), self._sizes), axis=1)
        table = self._digits.reshape(self.count, *np.shape(sizes)) + self.space.start
        self._table = table.astype(space.dtype)
        self._mask_columns = self._digits + np.cumsum((0, *self._sizes[:-1]))

    def for_env(self, indices: np.ndarray) -> np.ndarray:
        return self._table[indices]

    def indices(self, actions: np.ndarray) -> np.ndarray:
        try:
            digits = (actions - self.space.start).reshape(len(actions), -1).T
            return np.ravel_multi_index(tuple(digits), self._sizes)
        except (ValueError, TypeError):
            raise ValueError(f"the batch holds actions that are not in {self.space}") from None

    def legal(self, mask: Any, rows: int) -> np.ndarray:
        """One bool per action. A MultiDiscrete mask has a part per dimension, joined or not."""
        if isinstance(mask, tuple) and len(mask) == len(self._sizes):
            mask = np.concatenate([np.reshape(part, (rows, -1)) for part in mask], axis=1)
        legal = np.asarray(mask).reshape(rows, -1) != 0
        if legal.shape[1] == sum(self._sizes):
            return legal[:, self._mask_columns].all(axis=2)
        if legal.shape[1] != self.count:
            raise ValueError(
                f"an action mask for {self.space} needs {sum(self._sizes)} entries, "
                f"not {legal.shape[1]}"
            )
        return legal

    def random(self, rng: np.random.Generator, rows: int, legal: np.ndarray | None) -> np.ndarray:
        if legal is None:
            return (rng.random(rows) * self.count).astype(np.int64)
        return ((1 + rng.random(legal.shape)) * legal).argmax(axis=1)
