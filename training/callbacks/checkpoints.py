"""Saving the run as it goes."""

import time

from .. import env_setup
from ..errors import RunError
from ..run import Run
from ..runs import checkpoint, folder
from ..schedules import times_due
from ..state import state_of
from .base import Callback

SHORTEST_GAP = 60.0  # Seconds.
SHARE_OF_THE_TIME = 0.01


class Checkpoints(Callback):
    """Saves every `checkpoint_every` steps, or else as often as a hundredth of the time allows."""

    def __init__(self, saved_step: int = 0) -> None:
        self.saved_step = saved_step
        self._next_time = time.monotonic() + SHORTEST_GAP

    def on_step(self, run: Run) -> None:
        if period := run.config.checkpoint_every:
            is_due = times_due(period, self.saved_step, run.step) > 0
        else:
            is_due = time.monotonic() >= self._next_time
        if is_due and not run.is_over:  # The last step is saved in any case.
            self.save(run)

    def save(self, run: Run) -> None:
        """Write the checkpoint, and beside it the agent as a model file."""
        began = time.monotonic()
        run.require_finite()
        path = run.own_folder() / folder.CHECKPOINT
        lost = checkpoint.write(path, run.config, state_of(run), run.memory)
        has_trained = run.step > self.saved_step
        self.saved_step = run.step
        env_setup.record(run)
        if has_trained:  # Otherwise the folder may hold a finished run's best agent.
            run.agent.save(run.own_folder() / folder.MODEL)
        if lost:
            raise RunError(f"{lost[0]} The model and all else were saved.")
        took = time.monotonic() - began
        self._next_time = time.monotonic() + max(SHORTEST_GAP, took / SHARE_OF_THE_TIME)
