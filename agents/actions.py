"""The map between an env's actions and masks, and the choices that the network numbers from 0."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from ..configs import AgentConfig
from ..memory.nest import Nest, leaves, map_leaves, rebuild
from .explorers import random_legal

MOST_OUTPUTS = 2**16
MOST_SMOOTHED = 512  # Combinations in a joint head.
# Neighbouring levels share what they learn: each value is a blend of bell curves over the outputs.
# These are their widths, as shares of the range, and their weights.
BELLS = {0.25: 0.4, 0.1: 0.35, 1e-9: 0.25}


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
        self.leaf_spaces = _leaf_spaces(space)
        self.is_nested = not isinstance(self.leaf_spaces, Space)
        by_leaf = [_levels(leaf, config.action_bins) for leaf in leaves(self.leaf_spaces)]
        self._ends = list(itertools.accumulate(map(len, by_leaf)))
        self._levels = [part for leaf in by_leaf for part in leaf]
        self._is_box = np.repeat(
            [isinstance(leaf, spaces.Box) for leaf in leaves(self.leaf_spaces)],
            list(map(len, by_leaf)),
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
        with np.errstate(invalid="ignore"):  # Each leaf reads only its own levels.
            self._tables = [self._flat_levels.astype(s.dtype) for s in leaves(self.leaf_spaces)]
        self._is_masked = np.repeat(~self._is_box, sizes)
        self.mask_size = int(self._is_masked.sum())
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
            return indices.reshape(-1, len(self._sizes))
        return _like(indices, self._digits)[indices]

    @functools.cached_property
    def _digits(self) -> np.ndarray:
        return np.stack(np.unravel_index(np.arange(self.count), self._sizes), axis=1)

    def for_env(self, indices: Any) -> Nest:
        """Return a batch of the env's own actions. An export also calls this, with a tensor."""
        if self._is_own_number and type(indices) is np.ndarray:
            return indices.astype(self.space.dtype, copy=False)
        places = self._choices(indices) + _like(indices, self._starts)
        spans = zip(leaves(self.leaf_spaces), [0, *self._ends], self._ends, strict=False)
        arrays = [
            _like(indices, table)[places[:, start:end]].reshape(-1, *leaf.shape)
            for (leaf, start, end), table in zip(spans, self._tables, strict=True)
        ]
        return rebuild(self.leaf_spaces, arrays)

    def names(self, parts: list[str]) -> dict[tuple[int, ...], str]:
        """Return a name for each place in the values, given a name for each part."""
        levels = list(map(_distinct_texts, self._levels))
        if not self.has_parts:
            return {(i,): " ".join(each) for i, each in enumerate(itertools.product(*levels))}
        pairs = enumerate(zip(parts, levels, strict=True))
        return {(i, j): f"{part} {text}" for i, (part, own) in pairs for j, text in enumerate(own)}

    def one_for_env(self, index: Any) -> Nest:
        """Return one of the env's own actions. A Discrete one is a plain int."""
        batch = self.for_env(np.asarray(index)[None])
        return map_leaves(
            lambda leaf, own: own.item() if isinstance(leaf, spaces.Discrete) else own[0, ...],
            self.leaf_spaces,
            batch,
        )

    def indices(self, actions: Nest) -> np.ndarray:
        """Undo `for_env`. A continuous value goes to its nearest level."""
        try:
            if self._is_own_number:
                return np.ravel_multi_index((actions.reshape(len(actions)),), self._sizes)
            parts = leaves(map_leaves(lambda _, part: part, self.leaf_spaces, actions))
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
        if isinstance(mask, dict) and isinstance(self.leaf_spaces, dict):
            mask = tuple(
                mask[k] for k in self.leaf_spaces if not isinstance(self.leaf_spaces[k], spaces.Box)
            )
        if isinstance(mask, tuple) and any(np.ndim(part) for part in leaves(mask)):
            mask = np.concatenate([np.reshape(part, (rows, -1)) for part in leaves(mask)], axis=1)
        given = np.asarray(mask).reshape(rows, -1) != 0
        if len(self._sizes) == 1 and given.shape[1] == self.count:
            return given
        entries = np.hstack([given, np.tile([False, True], (rows, 1))])
        return np.asarray(entries[:, self.mask_entries(given.shape[1])].all(axis=-1))

    def mask_entries(self, size: int) -> np.ndarray:
        """Return, for each place in the values, the entries of a mask that must all allow it.

        Entry `size` stands for one that never does, and `size + 1` for one that always does.
        """
        if size == self.count != self.mask_size and not self.has_parts:
            return np.arange(size)[:, None]
        if size != self.mask_size:
            joint = " One for each combination needs a larger max_joint_actions."
            raise ValueError(
                f"an action mask for {self.space} needs {self.mask_size} entries, "
                f"not {size}.{joint * (size == self.count)}"
            )
        entries = np.where(self._is_masked, self._is_masked.cumsum() - 1, size + 1)
        if self.has_parts:
            return np.where(self.exists, entries[self.columns], size)[..., None]
        return entries[self._digits + self._starts]

    def random(self, rng: np.random.Generator, rows: int, legal: np.ndarray | None) -> np.ndarray:
        """Return the index of a random legal action for each row."""
        return random_legal((rows, *self.shape), legal, rng)


def value_of(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the Q-value of each row's action, which is the mean over any parts."""
    return np.take_along_axis(values, indices[..., None], -1).reshape(len(values), -1).mean(axis=1)


def _like(indices: Any, table: np.ndarray) -> Any:
    return table if isinstance(indices, np.ndarray) else torch.tensor(table)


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


def _distinct_texts(levels: Any) -> list[str]:
    """Write numbers with as few digits as tell them apart, but with at least four."""
    choices = ([f"{level:.{digits}g}" for level in levels] for digits in range(4, 18))
    return next((own for own in choices if len(set(own)) == len(own)), list(map(str, levels)))
