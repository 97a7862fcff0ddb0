"""Observations and batches as callers give them, checked and put in the form the network reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from ..memory import Batch, checks
from ..memory.nest import Nest, leaves, map_leaves
from .actions import Actions
from .encoders import leaf_spaces


class Transitions(NamedTuple):
    obs: Nest
    action: Any
    reward: Any
    next_obs: Nest
    discount: Any
    weight: Any
    next_legal: Any

    def split(self, parts: int) -> list["Transitions"]:
        if parts == 1:
            return [self]
        chunks = map_leaves(lambda tensor: list(tensor.chunk(parts)), self)
        return [map_leaves(lambda pieces: pieces[i], chunks) for i in range(parts)]  # noqa: B023


class Inputs:
    def __init__(self, space: Space, actions: Actions, mask_key: str) -> None:
        self._space, self._actions, self._mask_key = space, actions, mask_key
        self._spaces = leaf_spaces(space)
        self._shapes = [leaf.shape for leaf in leaves(self._spaces)]
        self._is_nested = not isinstance(self._spaces, Space)
        self._mask_in_obs = isinstance(self._spaces, dict) and mask_key in self._spaces

    def batch_of(self, obs: Nest) -> tuple[Nest, int, bool]:
        """`obs` with a batch axis, the length of that axis, and whether it came with one."""
        is_plain = type(obs) is np.ndarray and obs.ndim and not self._is_nested
        if is_plain and [obs.shape[1:]] == self._shapes:
            return obs, len(obs), True
        try:
            arrays = map_leaves(lambda _, leaf: checks.as_array(leaf, "obs"), self._spaces, obs)
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"obs does not have the parts of {self._space}: {obs!r:.200}"
            ) from None
        shapes = [leaf.shape for leaf in leaves(arrays)]
        if shapes == self._shapes:
            return map_leaves(lambda leaf: leaf[None], arrays), 1, False
        if shapes[0] and shapes == [shapes[0][:1] + shape for shape in self._shapes]:
            return arrays, shapes[0][0], True
        raise ValueError(
            f"obs has shape {', '.join(map(str, shapes))}, but the agent was built for "
            f"{', '.join(map(str, self._shapes))}. Wrap and stack the env as in training."
        )

    def legal(self, obs: Nest, mask: Any, rows: int) -> np.ndarray | None:
        if mask is None and self._mask_in_obs:
            mask = obs[self._mask_key]
            parts = leaves(mask)
            is_board = len(parts) == 1 and parts[0][0].size == self._actions.count
            if not (is_board and self._actions.space.shape == ()):  # Then an extra axis is a stack.
                mask = map_leaves(lambda part: part[:, -1] if part.ndim > 2 else part, mask)
        return None if mask is None else self._actions.legal(mask, rows)

    def legal_now(self, obs: Nest, mask: Any, rows: int) -> np.ndarray | None:
        legal = self.legal(obs, mask, rows)
        if legal is not None and not legal.any(axis=1).all():
            raise ValueError("the action mask allows no action. End the episode in such a state.")
        return legal

    def transitions(self, batch: Batch) -> Transitions:
        if hasattr(batch.reward, "detach"):
            batch = batch.map(lambda tensor: tensor.numpy(force=True))
        if batch.mask is not None or batch.action is None or isinstance(batch.action, Mapping):
            raise ValueError("DQN learns from memory.sample(n), of transitions with actions")
        (obs, rows, _), (next_obs, next_rows, _) = map(self.batch_of, (batch.obs, batch.next_obs))
        action = self._actions.indices(batch.action)
        columns = batch.reward, batch.discount, batch.weight
        reward, discount, weight = (np.ascontiguousarray(x, np.float32) for x in columns)
        if {(next_rows,), action.shape, reward.shape, discount.shape, weight.shape} != {(rows,)}:
            raise ValueError(
                f"every column of the batch must have one entry for each of {rows} rows"
            )
        legal = self.legal(next_obs, batch.next_extras.get(self._mask_key), rows)
        if legal is not None:  # A state that allows no action is worth nothing.
            discount = discount * legal.any(axis=1)
        return Transitions(obs, action, reward, next_obs, discount, weight, legal)
