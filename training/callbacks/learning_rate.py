"""The learning rate's schedule."""

from .. import schedules
from ..run import Run
from .base import Callback


class LearningRate(Callback):
    """Sets the rate for the updates of the next step."""

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.loop.may_learn_next:  # Otherwise this could wait for an update, to no purpose.
            run.agent.learning_rate = schedules.learning_rate(run.config, run.step)
