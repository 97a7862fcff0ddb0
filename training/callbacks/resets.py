"""Resetting part of the network at regular steps."""

from typing import Any

from ...agents.resets import shrink_and_perturb
from .. import schedules
from ..randomness import RESETS, seed_of
from ..run import Run
from .base import Callback


class Resets(Callback):
    """Shrinks and perturbs the network, as `schedules.last_reset` says."""

    def __init__(self) -> None:
        self._made_at: int | None = None  # The step at which the last reset that was made fell due.

    def on_start(self, run: Run) -> None:
        if self._made_at is None:
            self._made_at = schedules.last_reset(run.config, run.step)
        self.on_step(run)  # The run may have been stopped in the validation before a reset.

    def on_step(self, run: Run) -> None:
        config = run.config
        due = schedules.last_reset(config, run.step)
        if due != self._made_at and run.callback_error is None:
            shrink_and_perturb(run.agent, config.reset_keep, seed_of(config, RESETS, due))
            self._made_at = due

    def state_dict(self) -> dict[str, Any]:
        return {"made_at": self._made_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._made_at = state["made_at"]
