"""The loss on episodes that an offline run does not learn from."""

import statistics

from ...agents import inside
from ...configs import Config
from ...memory import Batch, ReplayMemory, Sequences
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
        self._batches = _batches_of(memory, config) if len(memory) else []

    def on_step(self, run: Run) -> None:
        if self._batches and times_due(run.config.log_every, run.step - 1, run.step):
            losses = [inside.loss_on(run.agent, batch) for batch in self._batches]
            sizes = list(map(len, self._batches))
            run.record({"held_out_loss": statistics.fmean(losses, sizes)})


def _batches_of(memory: ReplayMemory, config: Config) -> list[Batch]:
    size = min(len(memory), MOST_BATCHES * config.batch_size)
    if config.recurrent:
        rows = Sequences(memory, config.sequence_length, config.burn_in).sample(size)
    else:
        rows = memory.sample(size, replace=False)
    return [rows[at : at + config.batch_size] for at in range(0, size, config.batch_size)]
