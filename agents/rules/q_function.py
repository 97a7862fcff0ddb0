"""A network as a rule sees it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...memory.nest import Nest, take
from ..inputs import SequenceHistory, Transitions
from ..networks import QNetwork

# Takes some work to another thread, and returns a function that waits for its result.
HandOut = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class QFunction:
    """Call it on observations for their Q-values, of shape (rows, actions).

    It takes care of noisy layers and of training mode, so that a rule need not.

    Attributes:
        network: The torch module itself.
        head: It has `value_of(outputs, action)` and `greedy(values, legal)`.
        levels: Those at which an implicit head gives its quantiles, of shape (rows, atoms).
    """

    def __init__(
        self,
        network: QNetwork,
        noise: Tensor | None = None,
        learning_noise: Tensor | None = None,
        levels: Tensor | None = None,
        learns: bool = False,
        is_standardized: bool = False,
    ) -> None:
        self.network = network
        self.head = network.head
        self.has_atoms = network.atoms is not None
        self.levels = levels
        self._is_standardized = is_standardized  # A built-in rule works on values in no unit.
        self._noise = noise
        self._learning_noise = learning_noise
        self._learns = learns
        self._ahead: tuple[Nest, Callable[[], Tensor]] | None = None

    def __call__(self, obs: Nest) -> Tensor:
        return self.values(self.outputs(obs))

    def outputs(self, obs: Nest) -> Tensor:
        """Return Q-values, or logits or quantiles of shape (rows, actions, atoms)."""
        if self._ahead and self._ahead[0] is obs:
            return self._ahead[1]()
        if self._learns and torch.is_grad_enabled():
            with self.network.training_mode():
                return self._forward(obs, self._learning_noise)
        with torch.no_grad():
            return self._forward(obs, self._noise)

    def _forward(self, obs: Nest, noise: Tensor | None) -> Tensor:
        return self._in_the_rules_units(self.network(obs, noise, self.levels))

    def _in_the_rules_units(self, outputs: Tensor) -> Tensor:
        scaling = self.network.scaling
        return scaling.standardized(outputs) if scaling and self._is_standardized else outputs

    def look_ahead(self, obs: Nest, hand_out: HandOut) -> None:
        """Let another thread start on `outputs(obs)`."""
        plain = copy.copy(self)
        self._ahead = obs, hand_out(lambda: plain.outputs(obs))

    def values(self, outputs: Tensor) -> Tensor:
        """Return the Q-values that `outputs` stand for."""
        return self.network.values(outputs)

    @property
    def atoms(self) -> Tensor:
        """The returns to which a categorical head gives probabilities, of shape (atoms,)."""
        if self.network.atoms is None:
            raise ValueError('this rule needs a head with atoms. Set distribution = "categorical".')
        return self.network.atoms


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
        outputs = self.network.outputs_from(states, self.network.split_noise(noise), self.levels)
        return self._in_the_rules_units(outputs)


def unroll(network: QNetwork, history: SequenceHistory) -> Tensor:
    """Return the states after the burn-in, of shape (sequences, steps, units)."""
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
    """Return the kind of `QFunction` that suits the batch."""
    if batch.history is None:
        return QFunction(*arguments, **options)
    return Unrolled(batch, *arguments, **options)
