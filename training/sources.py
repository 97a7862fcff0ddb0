"""Where the next batch comes from. A source of another kind wraps or extends the first one here."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..configs import Config
from ..memory import Batch, Hindsight, ReplayMemory, inside
from . import schedules

BURST_BYTES = 2**20  # Of observations sampled at once: more would fall out of the cache.


class MemorySource:
    """Samples the replay memory, and hands the errors back to it as priorities."""

    def __init__(self, memory: ReplayMemory, config: Config) -> None:
        self.memory = memory
        self._config = config

    def most_updates(self) -> int:
        """How many updates' batches may be drawn at once. Priorities change with each update."""
        if self._config.prioritized:
            return 1
        batch_bytes = self._config.batch_size * inside.observation_bytes(self.memory)
        return max(1, BURST_BYTES // max(1, batch_bytes))

    def sample(self, updates: int, step: int) -> Batch:
        """The batches of that many updates, joined."""
        return self.draw(updates * self._config.batch_size, schedules.beta(self._config, step))

    def draw(self, rows: int, beta: float) -> Batch:
        """That many transitions."""
        return self.memory.sample(rows, beta=beta)

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        """Take note of how wrong the agent was about each transition."""
        self.memory.update_priorities(keys, errors)

    def state_dict(self) -> dict[str, Any]:
        """All but the run's memory, which a checkpoint holds anyway."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""


class HindsightSource(MemorySource):
    """Gives most rows a goal that their episode went on to achieve."""

    def __init__(self, memory: ReplayMemory, config: Config, functions: Any) -> None:
        super().__init__(memory, config)
        self._hindsight = Hindsight(memory, *functions, share=config.hindsight_share)

    def draw(self, rows: int, beta: float) -> Batch:
        return self._hindsight.sample(rows, beta=beta)

    def state_dict(self) -> dict[str, Any]:
        return self._hindsight.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._hindsight.load_state_dict(state)


class WithDemonstrations(MemorySource):
    """Fills a fixed share of each batch from a second memory, to which the env adds nothing.

    Args:
        make: Gives the source for either memory.
    """

    def __init__(
        self,
        memory: ReplayMemory,
        demonstrations: ReplayMemory,
        config: Config,
        make: Callable[[ReplayMemory], MemorySource],
    ) -> None:
        super().__init__(memory, config)
        self._make = make
        self._own = make(memory)
        self.shown = make(demonstrations)

    def draw(self, rows: int, beta: float) -> Batch:
        """Each update's part of the rows has its own share."""
        updates = rows // self._config.batch_size
        count = self._config.demonstrations_in_a_batch
        shown = self.shown.draw(updates * count, beta)
        shown.key = ~shown.key  # A memory skips negative keys, so each finds only its own.
        joined = Batch.join([shown, self._own.draw(rows - len(shown), beta)])
        places = [part.reshape(updates, -1) for part in np.split(np.arange(rows), [len(shown)])]
        return joined[np.hstack(places).ravel()]

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        self._own.report(keys, errors)
        self.shown.report(~keys, errors)

    def state_dict(self) -> dict[str, Any]:
        file = io.BytesIO()
        self.shown.memory.save(file)
        return {
            "demonstrations": np.frombuffer(file.getbuffer(), np.uint8),
            "own": self._own.state_dict(),
            "shown": self.shown.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shown = self._make(ReplayMemory.load(io.BytesIO(state["demonstrations"])))
        self._own.load_state_dict(state["own"])
        self.shown.load_state_dict(state["shown"])
