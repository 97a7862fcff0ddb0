"""Where the next batch comes from. A source of another kind wraps this one."""

import numpy as np
from torch import Tensor

from ..configs import Config
from ..memory import Batch, ReplayMemory, inside
from . import schedules

BURST_BYTES = 2**20  # Of observations sampled at once: more would fall out of the cache.


class MemorySource:
    """Samples the replay memory, and hands the errors back to it as priorities."""

    def __init__(self, memory: ReplayMemory, config: Config) -> None:
        self._memory = memory
        self._config = config

    def most_updates(self) -> int:
        """How many updates' batches may be drawn at once. Priorities change with each update."""
        if self._config.prioritized:
            return 1
        batch_bytes = self._config.batch_size * inside.observation_bytes(self._memory)
        return max(1, BURST_BYTES // max(1, batch_bytes))

    def sample(self, updates: int, step: int) -> Batch:
        """The batches of that many updates, joined."""
        beta = schedules.beta(self._config, step)
        return self._memory.sample(updates * self._config.batch_size, beta=beta)

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        """Take note of how wrong the agent was about each transition."""
        self._memory.update_priorities(keys, errors)
