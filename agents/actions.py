"""The map between an env's actions and masks, and the choices that the network numbers from 0."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..configs import AgentConfig
from ..memory.nest import Nest, leaves, map_leaves, rebuild
from .explorers import random_legal

MOST_OUTPUTS = 2**16
MOST_SMOOTHED = 512  # Combinations in a joint head.
# Neighbouring levels share what they learn: each value is a blend of bell curves over the outputs.
# These are their widths, as shares of the range, and their weights.
BELLS = {0.25: 0.5, 0.1: 0.35, 1e-9: 0.15}


class Actions:
    """Splits an action into parts, each with a few choices. A Box's choices are even levels.

    If there are few combinations, each has a number, and an index is one such number. Otherwise
    `has_parts` is true, and an index is a row with a choice for each part.

    Attributes:
        shape: That of one observation's values: (actions,) or (parts, choices).
        head_sizes: The number of choices in each head.
        exists: Marks the entries of `shape` that are no padding.
        columns: For each entry, its place among the choices of all heads.
        smoothing: The matrix that blends the outputs of each head that `is_smoothed`.
    """

    def __init__(self, space: Space, config: AgentConfig | None = None) -> None:
        config = config or AgentConfig(max_joint_actions=MOST_OUTPUTS, action_bins=3)
        self.space: Any = space
        self._spaces = _leaf_spaces(space)
        self.is_nested = not isinstance(self._spaces, Space)
        by_leaf = [_levels(leaf, config.action_bins) for leaf in leaves(self._spaces)]
        self._ends = list(itertools.accumulate(map(len, by_leaf)))
        self._levels = [part for leaf in by_leaf for part in leaf]
        self._is_box = np.repeat(
            [isinstance(leaf, spaces.Box) for leaf in leaves(self._spaces)], list(map(len, by_leaf))
        )
        self._sizes = sizes = tuple(map(len, self._levels))
        self.count = math.prod(sizes)
        self.has_parts = len(sizes) > 1 and self.count > config.max_joint_actions
        self.head_sizes = sizes if self.has_parts else (self.count,)
        if sum(self.head_sizes) > MOST_OUTPUTS:
            raise ValueError(
                f"{space} has {sum(self.head_sizes):,} choices in all, and DQN needs an output for "
                f"each. Reduce them to {MOST_OUTPUTS:,} at most."
            )
        self.shape = (len(sizes), max(sizes)) if self.has_parts else (self.count,)
        self._starts = np.cumsum((0, *sizes[:-1]))
        self._flat_levels = np.concatenate(self._levels)
        self._is_own_number = isinstance(space, spaces.Discrete) and space.start == 0
        last = np.array(sizes)[:, None] - 1
        self.exists = np.arange(max(sizes)) <= last
        self.columns = self._starts[:, None] + np.minimum(np.arange(max(sizes)), last)
        self._padding = self.exists if self.has_parts and not self.exists.all() else None
        self.is_smoothed, self.smoothing = self._smoothing(config.action_bins)

    def _smoothing(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        is_ordered = self._is_box & (np.array(self._sizes) == bins)
        if not is_ordered.any() or not (self.has_parts or self.count <= MOST_SMOOTHED):
            return np.zeros(len(self.head_sizes), bool), np.zeros((0, 0), np.float32)
        distances = np.subtract.outer(*[np.linspace(0, 1, bins)] * 2)
        bells = {width: np.exp(-0.5 * (distances / width) ** 2) for width in BELLS}
        blend = sum(BELLS[w] * bell / bell.sum(axis=1, keepdims=True) for w, bell in bells.items())
        if self.has_parts:
            return is_ordered, np.asarray(blend, np.float32)
        pairs = zip(is_ordered, self._sizes, strict=True)
        each: Any = [blend if ordered else np.eye(size) for ordered, size in pairs]
        return np.ones(1, bool), np.asarray(functools.reduce(np.kron, each), np.float32)

    def _choices(self, indices: np.ndarray) -> np.ndarray:
        """Return each part's choice, with the shape (rows, parts)."""
        if self.has_parts or len(self._sizes) == 1:
            return indices.reshape(len(indices), -1)
        return np.stack(np.unravel_index(indices, self._sizes), axis=1)

    def for_env(self, indices: np.ndarray) -> Nest:
        """Return a batch of the env's own actions."""
        if self._is_own_number:
            return indices.astype(self.space.dtype)
        numbers = self._flat_levels[self._choices(indices) + self._starts]
        places = zip(leaves(self._spaces), [0, *self._ends], self._ends, strict=False)
        arrays = [
            numbers[:, start:end].reshape(len(indices), *leaf.shape).astype(leaf.dtype)
            for leaf, start, end in places
        ]
        return rebuild(self._spaces, arrays)

    def one_for_env(self, index: Any) -> Nest:
        """Return one of the env's own actions. A Discrete one is a plain int."""
        batch = self.for_env(np.asarray(index)[None])
        return map_leaves(
            lambda leaf, own: own.item() if isinstance(leaf, spaces.Discrete) else own[0, ...],
            self._spaces,
            batch,
        )

    def indices(self, actions: Nest) -> np.ndarray:
        """Undo `for_env`. A continuous value goes to its nearest level."""
        try:
            if self._is_own_number:
                return np.ravel_multi_index((actions.reshape(len(actions)),), self._sizes)
            parts = leaves(map_leaves(lambda _, part: part, self._spaces, actions))
            numbers = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
            last = np.array(self._sizes) - 1
            low, high = self._flat_levels[self._starts], self._flat_levels[self._starts + last]
            places = (numbers - low) * last / np.where(high > low, high - low, 1)
            choices = np.rint(places).clip(0, last)
            is_known = np.where(self._is_box, np.isfinite(numbers), low + choices == numbers)
            if numbers.shape[1] != len(last) or not is_known.all():
                raise ValueError
        except (ValueError, TypeError, LookupError, AttributeError):
            raise ValueError(f"the batch holds actions that are not in {self.space}") from None
        choices = choices.astype(np.int64)
        return choices if self.has_parts else np.ravel_multi_index(tuple(choices.T), self._sizes)

    def legal(self, mask: Any, rows: int) -> np.ndarray | None:
        """Return bools of the values' shape, or None if there is no mask and no padding.

        A mask has an entry for each choice of each discrete part, joined or not, or else one for
        each combination.
        """
        if mask is None:
            return None if self._padding is None else np.tile(self._padding, (rows, 1, 1))
        if isinstance(mask, dict) and isinstance(self._spaces, dict):
            mask = tuple(
                mask[k] for k in self._spaces if not isinstance(self._spaces[k], spaces.Box)
            )
        if isinstance(mask, tuple) and any(np.ndim(part) for part in leaves(mask)):
            mask = np.concatenate([np.reshape(part, (rows, -1)) for part in leaves(mask)], axis=1)
        given = np.asarray(mask).reshape(rows, -1) != 0
        is_masked = np.repeat(~self._is_box, self._sizes)
        if given.shape[1] == self.count and not self.has_parts and self.count != is_masked.sum():
            return given
        if given.shape[1] != is_masked.sum():
            joint = " One for each combination needs a larger max_joint_actions."
            raise ValueError(
                f"an action mask for {self.space} needs {is_masked.sum()} entries, "
                f"not {given.shape[1]}.{joint * (given.shape[1] == self.count)}"
            )
        if len(self._sizes) == 1:
            return given
        legal = np.ones((rows, len(is_masked)), bool)
        legal[:, is_masked] = given
        if self.has_parts:
            return legal[:, self.columns] & self.exists
        return legal[:, self._choices(np.arange(self.count)) + self._starts].all(axis=2)

    def random(self, rng: np.random.Generator, rows: int, legal: np.ndarray | None) -> np.ndarray:
        """Return the index of a random legal action for each row."""
        return random_legal((rows, *self.shape), legal, rng)


def value_of(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the Q-value of each row's action, which is the mean over any parts."""
    return np.take_along_axis(values, indices[..., None], -1).reshape(len(values), -1).mean(axis=1)


def _leaf_spaces(space: Space) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _leaf_spaces(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_leaf_spaces, space))
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(
            f"the actions {space} have no bounds, so they cannot be split into levels. Give the "
            "Box the lowest and the highest value that make sense."
        )
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    raise ValueError(
        f"DQN needs Box, Discrete, MultiDiscrete or MultiBinary actions, or a Tuple or Dict of "
        f"them, not {space}. Give the env such actions with gymnasium.wrappers.TransformAction."
    )


def _levels(space: Any, bins: int) -> list[np.ndarray]:
    """Return the values that each part of an array space can take."""
    if isinstance(space, spaces.MultiBinary):
        return [np.arange(2)] * math.prod(space.shape)
    if not isinstance(space, spaces.Box):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if max(sizes) > MOST_OUTPUTS:
            raise ValueError(f"{space} has too many actions. Reduce them to {MOST_OUTPUTS:,}.")
        starts = np.ravel(space.start).tolist()
        return [start + np.arange(size) for start, size in zip(starts, sizes, strict=True)]
    bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
    if space.dtype.kind == "f":
        return [np.linspace(low, high, bins if high > low else 1) for low, high in bounds]
    return [np.rint(np.linspace(low, high, min(bins, high - low + 1))) for low, high in bounds]
