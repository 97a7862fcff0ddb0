"""Resetting part of the network at regular steps."""

from ...agents.resets import shrink_and_perturb
from .. import schedules
from ..randomness import RESETS, seed_of
from ..run import Run
from .base import Callback


class Resets(Callback):
    """Shrinks and perturbs the network, as `schedules.last_reset` says."""

    def on_step(self, run: Run) -> None:
        config = run.config
        due = schedules.last_reset(config, run.step)
        if due > schedules.last_reset(config, run.step - config.num_envs):
            shrink_and_perturb(run.agent, config.reset_keep, seed_of(config, RESETS, due))
