"""Keeping the agent's normalising statistics fresh, for callbacks that evaluate or save it."""

from .. import env_setup
from ..run import Run
from .base import Callback


class FreshStatistics(Callback):
    """Copies them to the agent whenever the env's copies have pooled theirs."""

    def on_step(self, run: Run) -> None:
        if run.player.statistics.pooled_at == run.player.clock:
            env_setup.record(run)
