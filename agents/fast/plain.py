"""The plain path, which every other one extends and falls back on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ...memory.nest import Nest
from ..devices import on_device
from ..inputs import Transitions


class TorchPath:
    """Runs the agent's own torch code. `agent` is always the DQN that holds the path."""

    def __init__(self, reason: str = "") -> None:
        self._reason = reason

    def learn(self, agent: Any, batch: Transitions, noises: tuple) -> tuple[Tensor, Tensor]:
        """Make an update for each of `noises`. Returns the mean loss, and each row's error."""
        return self.call(agent, agent._burst, batch, noises)

    def values(self, agent: Any, obs: Nest, noise: np.ndarray | None) -> np.ndarray:
        """Return the Q-values of a batch of observations."""
        return self.call(agent, agent._predict, obs, noise).numpy(force=True)

    def call(self, agent: Any, method: Callable[..., Nest], *arrays: Nest) -> Nest:
        """Call a method of the agent with the arrays as tensors on its device."""
        return method(*on_device(arrays, agent.device))

    def describe(self, agent: Any) -> str:
        """Return which code the next update will run on, and why."""
        return f"plain torch, because {self._reason}"
