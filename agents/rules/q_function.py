"""A network as a rule sees it."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from ...memory.nest import Nest
from ..networks import QNetwork

# Takes some work to another thread, and returns a function that waits for its result.
HandOut = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class QFunction:
    """Call it on observations for their Q-values, of shape (rows, actions).

    It takes care of noisy layers and of training mode, so that a rule need not.

    Attributes:
        network: The torch module itself.
        levels: Those at which an implicit head gives its quantiles, of shape (rows, atoms).
    """

    def __init__(
        self,
        network: QNetwork,
        noise: Tensor | None = None,
        learning_noise: Tensor | None = None,
        levels: Tensor | None = None,
        learns: bool = False,
    ) -> None:
        self.network = network
        self.levels = levels
        self._noise = noise
        self._learning_noise = learning_noise
        self._learns = learns
        self._ahead: tuple[Nest, Callable[[], Tensor]] | None = None

    def __call__(self, obs: Nest) -> Tensor:
        return self.values(self.outputs(obs))

    def outputs(self, obs: Nest) -> Tensor:
        """The last layer: Q-values, or logits or quantiles of shape (rows, actions, atoms)."""
        if self._ahead and self._ahead[0] is obs:
            return self._ahead[1]()
        if self._learns and torch.is_grad_enabled():
            with self.network.training_mode():
                return self._forward(obs, self._learning_noise)
        with torch.no_grad():
            return self._forward(obs, self._noise)

    def _forward(self, obs: Nest, noise: Tensor | None) -> Tensor:
        if self.levels is None:  # A network of the user's may take no levels.
            return self.network(obs, noise)
        return self.network(obs, noise, self.levels)

    def keep(self, obs: Nest) -> Tensor:
        """`outputs(obs)`, which later calls with the same `obs` get without another pass."""
        outputs = self.outputs(obs)
        self.answer(obs, outputs)
        return outputs

    def answer(self, obs: Nest, outputs: Tensor) -> None:
        """Let later calls with the same `obs` get these outputs."""
        self._ahead = obs, lambda: outputs

    def look_ahead(self, obs: Nest, hand_out: HandOut) -> None:
        """Let another thread start on `outputs(obs)`."""
        plain = copy.copy(self)
        self._ahead = obs, hand_out(lambda: plain.outputs(obs))

    def values(self, outputs: Tensor) -> Tensor:
        """The Q-values that `outputs` stand for."""
        return self.network.values(outputs)

    @property
    def atoms(self) -> Tensor:
        """The returns to which a categorical head gives probabilities, of shape (atoms,)."""
        if self.network.atoms is None:
            raise ValueError('this rule needs a head with atoms. Set distribution = "categorical".')
        return self.network.atoms
