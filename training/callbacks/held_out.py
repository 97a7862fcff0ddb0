"""The loss on episodes that an offline run does not learn from."""

import statistics

from ...agents import inside
from ...memory import ReplayMemory
from ..preloading import preload
from ..run import Run
from ..schedules import times_due
from .base import Callback

MOST_BATCHES = 32


class HeldOut(Callback):
    """With no env to validate on, this is the only sign that the agent has begun to overfit."""

    def on_start(self, run: Run) -> None:
        config = run.config
        memory = ReplayMemory(config.capacity, n_step=config.n_step, gamma=config.gamma, seed=0)
        preload(memory, run.player.env, config, held_out=True)
        size = min(len(memory), MOST_BATCHES * config.batch_size)
        self._rows = memory.sample(size, replace=False) if size else None

    def on_step(self, run: Run) -> None:
        if self._rows and times_due(run.config.log_every, run.step - 1, run.step):
            size = run.config.batch_size
            batches = [self._rows[at : at + size] for at in range(0, len(self._rows), size)]
            losses = [inside.loss_on(run.agent, batch) for batch in batches]
            run.record({"held_out_loss": statistics.fmean(losses, list(map(len, batches)))})
