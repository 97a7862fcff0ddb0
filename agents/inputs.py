"""Observations and batches as callers give them, checked and put in the form the network reads."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from ..configs import AgentConfig
from ..memory import Batch, checks
from ..memory.nest import Nest, leaves, map_leaves, take
from ..memory.rows import NONE
from ..memory.sequences import STATE, WINDOW
from .actions import Actions
from .networks.encoders import leaf_spaces


class SequenceHistory(NamedTuple):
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
    history: SequenceHistory | None = None

    def split(self, parts: int) -> list["Transitions"]:
        """Return that many batches of equal size, in order."""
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
        """Return `obs` with a batch axis, the length of that axis, and whether it came with one."""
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
        """Return the legal actions, from `mask` or else from the observation.

        None if all are legal.
        """
        return self._actions.legal(self.mask_in(obs) if mask is None else mask, rows)

    def mask_in(self, obs: Nest) -> Nest:
        """Return the newest mask in a batch of observations, or None if they hold none."""
        if not self._mask_in_obs:
            return None
        mask = obs[self._mask_key]
        parts = leaves(mask)
        is_board = len(parts) == 1 and math.prod(parts[0].shape[1:]) == self._actions.count
        if is_board and self._actions.space.shape == ():  # Otherwise an extra axis is a stack.
            return mask
        return map_leaves(lambda part: part[:, -1] if part.ndim > 2 else part, mask)

    def legal_now(self, obs: Nest, mask: Any, rows: int) -> np.ndarray | None:
        """Return the legal actions of states in which the agent has to act."""
        if mask is None and not (self._mask_in_obs or self._actions.has_parts):
            return None
        legal = self.legal(obs, mask, rows)
        if legal is not None and not legal.any(axis=-1).all():
            raise ValueError("the action mask allows no action. End the episode in such a state.")
        return legal

    def state_rows(self, state: Any, rows: int) -> np.ndarray | None:
        """Return None, as only a recurrent agent has a use for a state."""
        return None

    def errors_of(self, batch: Batch, errors: Tensor) -> Tensor:
        """Return a rule's errors, in the shape of `batch.key`."""
        return errors

    def _as_arrays(self, batch: Batch) -> Batch:
        has_tensors = hasattr(batch.reward, "detach")
        return batch.map(lambda tensor: tensor.numpy(force=True)) if has_tensors else batch

    def transitions(self, batch: Batch, updates: int = 1) -> Transitions:
        """Return a memory's batch as arrays that a rule can be given, in that many equal parts."""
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
        if {(next_rows,), action.shape[:1], reward.shape, discount.shape, weight.shape} != {
            (rows,)
        }:
            raise ValueError(
                f"every column of the batch must have one entry for each of {rows} rows"
            )
        legal = self.legal(next_obs, batch.next_extras.get(self._mask_key), rows)
        if legal is not None:
            # A state that allows no action is worth nothing. Opening its mask spares every rule
            # a maximum over no actions.
            is_stuck = ~legal.any(axis=-1, keepdims=True)
            discount = discount * ~is_stuck.reshape(rows, -1).any(axis=1)
            legal = legal | is_stuck
        return Transitions(
            obs, action, reward, next_obs, discount, weight, legal,
            batch.terminated, batch.truncated, batch.extras, batch.next_extras,
            legal=self.legal(obs, batch.extras.get(self._mask_key), rows),
        )  # fmt: skip


class SequenceInputs(Inputs):
    """Lays the learned steps of some sequences out as ordinary rows, with their history beside."""

    def __init__(self, space: Space, actions: Actions, config: AgentConfig) -> None:
        super().__init__(space, actions, config.mask_key)
        self.state_size = config.recurrent_units

    def state_rows(self, state: Any, rows: int) -> np.ndarray:
        """Return a view of the caller's state, with a row for each observation."""
        if state is None:
            raise ValueError(
                "a recurrent agent needs its state. Start each episode with state = "
                "agent.new_state(), and pass it to every call, as in agent.act(obs, state=state)."
            )
        shapes = [(rows, self.state_size)] + [(self.state_size,)] * (rows == 1)
        if not (isinstance(state, np.ndarray) and state.dtype == np.float32):
            raise TypeError(f"state must be an array from agent.new_state, not {state!r:.80}")
        if state.shape not in shapes:
            raise ValueError(
                f"state has shape {state.shape}, but there are {rows} observations. "
                f"Make it with agent.new_state({rows})."
            )
        return np.atleast_2d(state)

    def transitions(self, batch: Batch, updates: int = 1) -> Transitions:
        """Return a batch of sequences as arrays that a rule can be given."""
        if batch.mask is None or updates != 1:
            raise ValueError(
                "a recurrent agent makes one update at a time, from sequences. Draw them with "
                "relive.memory.Sequences(memory, length, burn_in).sample(n)."
            )
        batch = self._as_arrays(batch)
        steps = batch[batch.key != NONE]
        steps.mask = None
        return super().transitions(steps)._replace(history=self._history(batch))

    def _history(self, batch: Batch) -> SequenceHistory:
        is_learned = batch.key != NONE
        sequences = np.arange(len(batch))
        sequence, column = is_learned.nonzero()
        burn_in = is_learned.argmax(axis=1)
        step = column - burn_in[sequence]
        windows = batch.next_extras.get(WINDOW, np.ones_like(batch.key))
        next_step = step + windows[is_learned]

        # After the burn-in come the observation of each step, and what the last of them led to.
        count = batch.mask.sum(axis=1) - burn_in
        places = np.arange(count.max() + 1)
        columns = burn_in[:, None] + np.minimum(places, count[:, None] - 1)
        last_learned = burn_in + is_learned.sum(axis=1) - 1

        def in_order(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
            seen = obs[sequences[:, None], columns]
            seen[sequences, count] = next_obs[sequences, last_learned]
            return seen

        return SequenceHistory(
            state=self._stored_states(batch),
            burn_in=take(batch.obs, np.s_[:, : burn_in.max()]),
            burn_in_mask=np.arange(burn_in.max()) < burn_in[:, None],
            obs=map_leaves(in_order, batch.obs, batch.next_obs),
            mask=places <= count[:, None],
            sequence=sequence,
            step=step,
            next_step=next_step,
        )

    def _stored_states(self, batch: Batch) -> np.ndarray:
        """Return the state from which each sequence starts.

        Without any, each sequence starts from zeros and relies on its burn-in.
        """
        if STATE not in batch.extras:
            return np.zeros((len(batch), self.state_size), np.float32)
        states = batch.extras[STATE]
        if states.shape[2:] != (self.state_size,):
            raise ValueError(
                f"extras[{STATE!r}] holds states of shape {states.shape[2:]}, but this agent's "
                f"have {self.state_size} units"
            )
        return states[:, 0].astype(np.float32)

    def errors_of(self, batch: Batch, errors: Tensor) -> Tensor:
        """Return the errors in the shape of `batch.key`, with 0 for steps not learned."""
        is_learned = torch.as_tensor(batch.key != NONE, device=errors.device)
        return errors.new_zeros(is_learned.shape).masked_scatter(is_learned, errors)


def inputs_for(space: Space, actions: Actions, config: AgentConfig) -> Inputs:
    """Return the kind that suits the agent."""
    if config.recurrent:
        return SequenceInputs(space, actions, config)
    return Inputs(space, actions, config.mask_key)
