"""The network numbers its actions from 0. This maps them to an env's actions and masks."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..memory.nest import Nest, leaves, map_leaves, rebuild, take
from .explorers import random_legal

MOST_ACTIONS = 2**16


class Actions:
    """A space of several discrete choices has one action for each combination of them."""

    def __init__(self, space: Space) -> None:
        self.space: Any = space
        self._parts = _discrete_parts(space)
        parts = leaves(self._parts)
        self.is_nested = not isinstance(self._parts, Space)
        self._sizes = tuple(size for part in parts for size in _sizes(part))
        self._starts = np.concatenate([_starts(part) for part in parts])
        self._is_own_number = self._starts.tolist() == [0]
        self.count = math.prod(self._sizes)
        if self.count > MOST_ACTIONS:
            raise ValueError(
                f"{space} has {self.count:,} actions in all, and DQN needs an output for each. "
                f"Reduce them to {MOST_ACTIONS:,} at most."
            )
        # An action's number, written in these digits, gives each choice.
        digits = np.stack(np.unravel_index(np.arange(self.count), self._sizes), axis=1)
        ends = np.cumsum([math.prod(part.shape) for part in parts])
        columns = np.split(digits + self._starts, ends[:-1], axis=1)
        tables = [
            column.reshape(self.count, *part.shape).astype(part.dtype)
            for column, part in zip(columns, parts, strict=True)
        ]
        self._tables = rebuild(self._parts, tables)
        self._mask_columns = digits + np.cumsum((0, *self._sizes[:-1]))

    def for_env(self, indices: np.ndarray) -> Nest:
        """A batch of the env's own actions."""
        return take(self._tables, indices) if self.is_nested else self._tables[indices]

    def one_for_env(self, index: int) -> Nest:
        """One of the env's own actions. A Discrete one is a plain int."""
        return map_leaves(
            lambda table: table.item(index) if table.ndim == 1 else table[index].copy(),
            self._tables,
        )

    def indices(self, actions: Nest) -> np.ndarray:
        """The inverse of `for_env`."""
        try:
            if self.is_nested:
                parts = leaves(map_leaves(lambda _, part: part, self._parts, actions))
                actions = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
            if self._is_own_number:
                return np.ravel_multi_index((actions.reshape(len(actions)),), self._sizes)
            digits = actions.reshape(len(actions), -1) - self._starts
            return np.ravel_multi_index(tuple(digits.T), self._sizes)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise ValueError(f"the batch holds actions that are not in {self.space}") from None

    def legal(self, mask: Any, rows: int) -> np.ndarray:
        """One bool per action. A mask for several choices has a part for each, joined or not."""
        if isinstance(mask, dict) and isinstance(self._parts, dict):
            mask = tuple(mask[key] for key in self._parts)
        if isinstance(mask, tuple) and any(np.ndim(part) for part in leaves(mask)):
            mask = np.concatenate([np.reshape(part, (rows, -1)) for part in leaves(mask)], axis=1)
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
        """The number of a random legal action for each row."""
        return random_legal((rows, self.count), legal, rng)


def _discrete_parts(space: Space) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _discrete_parts(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_discrete_parts, space))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    if isinstance(space, spaces.Box):
        raise ValueError(
            f"DQN needs discrete actions, and {space} is continuous. If that is the whole action "
            "space, set wrappers to [{name = 'gymnasium.wrappers:DiscretizeAction', bins = 7}]. "
            "Otherwise give the env Discrete actions with TransformAction."
        )
    raise ValueError(
        f"DQN needs Discrete, MultiDiscrete or MultiBinary actions, or a Tuple or Dict of them, "
        f"not {space}. Give the env Discrete actions with gymnasium.wrappers.TransformAction."
    )


def _sizes(space: Any) -> list[int]:
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _starts(space: Any) -> np.ndarray:
    return np.broadcast_to(getattr(space, "start", 0), space.shape).astype(np.int64).ravel()
