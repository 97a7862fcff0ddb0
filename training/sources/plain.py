"""The interface of a source, and the three that sample one memory."""

from typing import Any

import numpy as np
from torch import Tensor

from ...configs import Config
from ...memory import Batch, Hindsight, ReplayMemory, Sequences, inside
from .. import schedules

BURST_BYTES = 2**20  # Of observations sampled at once: more would fall out of the cache.


class Source:
    """Passes every call on to the source that it wraps. A subclass changes some of them."""

    def __init__(self, inner: Any, config: Config) -> None:
        self._inner = inner
        self._config = config

    @property
    def memories(self) -> list[ReplayMemory]:
        """Those that it samples. The last is the one that `preload` fills."""
        return self._inner.memories

    def most_updates(self) -> int:
        """How many updates' batches may be drawn at once."""
        return self._inner.most_updates()

    def sample(self, updates: int, step: int) -> Batch:
        """The batches of that many updates, joined."""
        return self.draw(updates * self._config.batch_size, step)

    def draw(self, rows: int, step: int) -> Batch:
        """That many transitions or sequences."""
        return self._inner.draw(rows, step)

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        """Take note of how wrong the agent was about each transition."""
        self._inner.report(keys, errors)

    def state_dict(self) -> dict[str, Any]:
        """All but the run's memory, which a checkpoint holds anyway."""
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._inner.load_state_dict(state)


class MemorySource(Source):
    """Samples the replay memory, and hands the errors back to it as priorities."""

    def __init__(self, memory: ReplayMemory, config: Config) -> None:
        super().__init__(None, config)
        self._memory = memory
        self._sampler: Any = memory
        self._options = {"skip_newest": config.skip_newest} if config.skip_newest else {}

    @property
    def memories(self) -> list[ReplayMemory]:
        return [self._memory]

    def most_updates(self) -> int:
        if self._config.prioritized:  # Priorities change with each update.
            return 1
        batch_bytes = self._config.batch_size * inside.observation_bytes(self._memory)
        return max(1, BURST_BYTES // max(1, batch_bytes))

    def draw(self, rows: int, step: int) -> Batch:
        return self._sampler.sample(rows, beta=schedules.beta(self._config, step), **self._options)

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        self._memory.update_priorities(keys, errors)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SequenceSource(MemorySource):
    """Draws sequences for a recurrent agent, and gives each one priority."""

    def __init__(self, memory: ReplayMemory, config: Config) -> None:
        super().__init__(memory, config)
        self._sampler = Sequences(memory, config.sequence_length, config.burn_in)

    def most_updates(self) -> int:
        return 1

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        self._sampler.update_priorities(keys, errors)


class HindsightSource(MemorySource):
    """Gives most rows a goal that their episode went on to achieve."""

    def __init__(self, memory: ReplayMemory, config: Config, functions: Any) -> None:
        super().__init__(memory, config)
        self._sampler = Hindsight(memory, *functions, share=config.hindsight_share)

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state)
