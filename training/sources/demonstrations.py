"""Demonstrations that stay."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ...configs import Config
from ...memory import Batch, ReplayMemory
from .plain import Source


class WithDemonstrations(Source):
    """Fills a fixed share of each batch from a second memory, to which the env adds nothing.

    Args:
        make: Gives the source for that memory.
    """

    def __init__(
        self,
        own: Source,
        demonstrations: ReplayMemory,
        config: Config,
        make: Callable[[ReplayMemory], Source],
    ) -> None:
        super().__init__(own, config)
        self._make = make
        self._shown = make(demonstrations)

    @property
    def memories(self) -> list[ReplayMemory]:
        return self._inner.memories + self._shown.memories

    def draw(self, rows: int, step: int) -> Batch:
        """Each update's part of the rows has its own share."""
        updates = rows // self._config.batch_size
        shown = self._shown.draw(updates * self._config.demonstrations_in_a_batch, step)
        shown.key = _swapped(shown.key)
        joined = Batch.join([shown, self._inner.draw(rows - len(shown), step)])
        places = [part.reshape(updates, -1) for part in np.split(np.arange(rows), [len(shown)])]
        return joined[np.hstack(places).ravel()]

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        self._inner.report(keys, errors)
        self._shown.report(_swapped(keys), errors)

    def state_dict(self) -> dict[str, Any]:
        file = io.BytesIO()
        self.memories[-1].save(file)
        return {
            "demonstrations": np.frombuffer(file.getbuffer(), np.uint8),
            "own": self._inner.state_dict(),
            "shown": self._shown.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shown = self._make(ReplayMemory.load(io.BytesIO(state["demonstrations"])))
        self._inner.load_state_dict(state["own"])
        self._shown.load_state_dict(state["shown"])


def _swapped(keys: np.ndarray) -> np.ndarray:
    """A memory skips negative keys, so each finds only its own. -1, which is no row, stays -1."""
    return -2 - keys
