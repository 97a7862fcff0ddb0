"""The lines of metrics.jsonl: one for each episode, and one on learning at regular steps."""

from typing import Any

from .. import probe, schedules
from ..envs.player import Episode
from ..evaluation import info_value
from ..run import Run
from ..runs.metrics import MetricsFile
from .base import Callback


class Metrics(Callback):
    """Makes the run's own lines, and writes everyone's to the file."""

    def __init__(self) -> None:
        self._saved_bytes = 0
        self._file: MetricsFile | None = None

    def on_start(self, run: Run) -> None:
        self._file = MetricsFile(run.own_folder, run.step, self._saved_bytes)

    def on_episode(self, run: Run, episode: Episode) -> None:
        run.counters.longest_episode = max(run.counters.longest_episode, episode.length)
        line = {"episode_return": episode.total_reward, "episode_length": episode.length}
        run.record(line | {key: info_value(episode, key) for key in run.config.log_info})

    def on_step(self, run: Run) -> None:
        before = run.step - run.config.num_envs
        if schedules.times_due(run.config.log_every, before, run.step):
            self._log_learning(run, run.loop.epsilon(before))

    def _log_learning(self, run: Run, epsilon: float | None) -> None:
        run.require_finite()
        counters = run.counters
        loss = float(counters.loss_sum) / counters.loss_count if counters.loss_count else None
        counters.loss_sum = 0.0
        counters.loss_count = 0
        line = {
            "updates": counters.updates,
            "epsilon": epsilon,
            "loss": loss,
            "mean_max_q": run.mean_max_q(),
            **probe.measure(run),
            "seconds": round(run.seconds, 3),
        }
        if run.config.learning_rate_steps:
            line["learning_rate"] = run.agent.learning_rate
        run.record(line)

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        assert self._file
        self._file.write(line)

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": self._file.sync() if self._file else self._saved_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_bytes = state["bytes"]
