"""What a recurrent agent is given: its state as it acts, and sequences as it learns."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from ..configs import AgentConfig
from ..memory import Batch
from ..memory.nest import map_leaves, take
from ..memory.rows import NONE
from ..memory.sequences import STATE, WINDOW
from .actions import Actions
from .inputs import History, Inputs, Transitions


class SequenceInputs(Inputs):
    """Lays the learned steps of some sequences out as ordinary rows, with their history beside."""

    def __init__(self, space: Space, actions: Actions, config: AgentConfig) -> None:
        super().__init__(space, actions, config.mask_key)
        self.state_size = config.recurrent_units

    def state_rows(self, state: Any, rows: int) -> np.ndarray:
        """A view of the caller's state, with a row for each observation."""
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
        """A batch of sequences as arrays that a rule can be given."""
        if batch.mask is None or updates != 1:
            raise ValueError(
                "a recurrent agent makes one update at a time, from sequences. Draw them with "
                "relive.memory.Sequences(memory, length, burn_in).sample(n)."
            )
        batch = self._as_arrays(batch)
        steps = batch[batch.key != NONE]
        steps.mask = None
        return super().transitions(steps)._replace(history=self._history(batch))

    def _history(self, batch: Batch) -> History:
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

        return History(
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
        """Without any, each sequence starts from zeros and relies on its burn-in."""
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
        """The errors in the shape of `batch.key`, with zeros for the steps that are not learned."""
        is_learned = torch.as_tensor(batch.key != NONE, device=errors.device)
        return errors.new_zeros(is_learned.shape).masked_scatter(is_learned, errors)


def inputs_for(space: Space, actions: Actions, config: AgentConfig) -> Inputs:
    """The kind that suits the agent."""
    if config.recurrent:
        return SequenceInputs(space, actions, config)
    return Inputs(space, actions, config.mask_key)
