"""Observations and batches as callers give them, checked and put in the form the network reads."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from torch import Tensor

from ..memory import Batch, checks
from ..memory.nest import Nest, leaves, map_leaves, take
from .actions import Actions
from .networks.encoders import leaf_spaces


class History(NamedTuple):
    """The sequences that a recurrent agent's rows lie in. Each is a burn-in, and then the rest."""

    state: Any  # (sequences, units): the stored state, from before the burn-in.
    burn_in: Nest  # Observations of shape (sequences, steps, ...).
    burn_in_mask: Any
    obs: Nest
    mask: Any
    sequence: Any  # For each row: its sequence, and the steps of its obs and of its next_obs.
    step: Any
    next_step: Any


class Transitions(NamedTuple):
    """The batch that a rule is given. Each field has a row for each transition.

    The fields are those of a memory's `Batch`, with two differences. `action` is the action's
    number, counted from 0. `legal` and `next_legal` are None or, for an env with action masks,
    bools of shape (rows, actions) that mark the legal actions in `obs` and `next_obs`.
    """

    obs: Nest
    action: Any
    reward: Any
    next_obs: Nest
    discount: Any
    weight: Any
    next_legal: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Nest]
    next_extras: dict[str, Nest]
    legal: Any = None
    history: History | None = None

    def split(self, parts: int) -> list["Transitions"]:
        """That many batches of equal size, in order."""
        if parts == 1:
            return [self]
        size = len(self.action) // parts
        return [take(self, slice(i * size, (i + 1) * size)) for i in range(parts)]


class Inputs:
    """Checks what an agent is given against its spaces."""

    state_size = 0

    def __init__(self, space: Space, actions: Actions, mask_key: str) -> None:
        self._space = space
        self._actions = actions
        self._mask_key = mask_key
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
        """The legal actions, from `mask` or else from the observation. None if all are legal."""
        if mask is None and self._mask_in_obs:
            mask = obs[self._mask_key]
            parts = leaves(mask)
            is_board = len(parts) == 1 and parts[0][0].size == self._actions.count
            if not (is_board and self._actions.space.shape == ()):  # Then an extra axis is a stack.
                mask = map_leaves(lambda part: part[:, -1] if part.ndim > 2 else part, mask)
        return None if mask is None else self._actions.legal(mask, rows)

    def legal_now(self, obs: Nest, mask: Any, rows: int) -> np.ndarray | None:
        """As `legal`, for states in which the agent has to act."""
        legal = self.legal(obs, mask, rows)
        if legal is not None and not legal.any(axis=1).all():
            raise ValueError("the action mask allows no action. End the episode in such a state.")
        return legal

    def state_rows(self, state: Any, rows: int) -> np.ndarray | None:
        """Only a recurrent agent has a use for a state."""
        return None

    def errors_of(self, batch: Batch, errors: Tensor) -> Tensor:
        """A rule's errors, in the shape of `batch.key`."""
        return errors

    def _as_arrays(self, batch: Batch) -> Batch:
        has_tensors = hasattr(batch.reward, "detach")
        return batch.map(lambda tensor: tensor.numpy(force=True)) if has_tensors else batch

    def transitions(self, batch: Batch, updates: int = 1) -> Transitions:
        """A memory's batch as arrays that a rule can be given, in that many equal parts."""
        if len(batch) % updates or not len(batch):
            raise ValueError(f"a batch of {len(batch)} cannot be split into {updates} equal parts")
        batch = self._as_arrays(batch)
        if batch.mask is not None or batch.action is None:
            raise ValueError(
                "DQN learns from memory.sample(n), of transitions with actions. "
                "Only with recurrent=True does it learn from sequences."
            )
        obs, rows, _ = self.batch_of(batch.obs)
        next_obs, next_rows, _ = self.batch_of(batch.next_obs)
        action = self._actions.indices(batch.action)
        reward = np.ascontiguousarray(batch.reward, np.float32)
        discount = np.ascontiguousarray(batch.discount, np.float32)
        weight = np.ascontiguousarray(batch.weight, np.float32)
        if {(next_rows,), action.shape, reward.shape, discount.shape, weight.shape} != {(rows,)}:
            raise ValueError(
                f"every column of the batch must have one entry for each of {rows} rows"
            )
        legal = self.legal(next_obs, batch.next_extras.get(self._mask_key), rows)
        if legal is not None:
            # A state that allows no action is worth nothing. Opening its mask spares every rule
            # a maximum over no actions.
            is_stuck = ~legal.any(axis=1, keepdims=True)
            discount = discount * ~is_stuck.ravel()
            legal = legal | is_stuck
        return Transitions(
            obs, action, reward, next_obs, discount, weight, legal,
            batch.terminated, batch.truncated, batch.extras, batch.next_extras,
            legal=self.legal(obs, batch.extras.get(self._mask_key), rows),
        )  # fmt: skip
