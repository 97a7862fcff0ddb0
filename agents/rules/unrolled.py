"""A recurrent network as a rule sees it, so that every rule can learn from sequences."""

from typing import Any

import torch
from torch import Tensor

from ...memory.nest import Nest, take
from ..inputs import History, Transitions
from ..networks import QNetwork
from .q_function import QFunction


class Unrolled(QFunction):
    """Answers for `batch.obs` and `batch.next_obs`, whose histories it knows.

    The batch has a row for each learned step of each sequence. One pass over the sequences gives
    the state at all of them, so each later call runs only the layers after the GRU.
    """

    def __init__(self, batch: Transitions, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._batch = batch
        self._states: Tensor | None = None
        self._wants_gradient = self._learns and torch.is_grad_enabled()

    def _forward(self, obs: Nest, noise: Tensor | None) -> Tensor:
        history: Any = self._batch.history
        if obs is not self._batch.obs and obs is not self._batch.next_obs:
            raise ValueError(
                "a recurrent agent's values depend on all that it saw before, so a rule can ask "
                "only for those of batch.obs and batch.next_obs, unchanged"
            )
        if self._states is None:
            with torch.set_grad_enabled(self._wants_gradient):
                self._states = unroll(self.network, history)
        steps = history.step if obs is self._batch.obs else history.next_step
        states = self._states[history.sequence, steps]
        return self.network.head(states, self.network.split_noise(noise), self.levels)


def unroll(network: QNetwork, history: History) -> Tensor:
    """The state after each step that follows the burn-in, of shape (sequences, steps, units)."""
    with torch.no_grad():
        warming = _states(network, history.burn_in, history.burn_in_mask, history.state)
        # Place 0 is the stored state, for a sequence that starts its episode.
        states = torch.cat([history.state[:, None], warming], dim=1)
        state = states[torch.arange(len(states)), history.burn_in_mask.sum(dim=1)]
    return _states(network, history.obs, history.mask, state)


def _states(network: Any, obs: Nest, mask: Tensor, state: Tensor) -> Tensor:
    if not mask.shape[1]:
        return state[:, None][:, :0]
    features = network.features(take(obs, mask))
    padded = features.new_zeros(*mask.shape, features.shape[1])
    padded[mask] = features
    return network.core.unroll(padded, state)


def q_function_for(batch: Transitions, *arguments: Any, **options: Any) -> QFunction:
    """The kind of `QFunction` that suits the batch."""
    if batch.history is None:
        return QFunction(*arguments, **options)
    return Unrolled(batch, *arguments, **options)
