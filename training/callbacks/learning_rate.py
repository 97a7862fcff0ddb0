"""The learning rate's schedule."""

import warnings

from .. import schedules
from ..run import Run
from .base import Callback


class LearningRate(Callback):
    """Sets the rate for the updates of the next step."""

    def on_start(self, run: Run) -> None:
        start, end = run.config.learning_rate, run.config.learning_rate_end
        if start < end:  # It is easy to lower a preset's rate, and to overlook its schedule.
            warnings.warn(
                f"The learning rate will rise from {start:g} to {end:g}. "
                "Unless you want that, lower learning_rate_end too.",
                stacklevel=1,
            )
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.loop.may_learn_next:  # Otherwise this could wait for an update, to no purpose.
            run.agent.learning_rate = schedules.learning_rate(run.config, run.step)
