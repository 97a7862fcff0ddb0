"""The callbacks that write a run's metrics and status, and show its progress."""

import importlib.util
import statistics
import time
from contextlib import suppress
from typing import Any

from ...configs import Config
from ...configs.files import PRESETS
from ...memory import Batch, ReplayMemory, Sequences
from .. import diagnostics, files, schedules
from ..display import Display
from ..envs.factory import ATARI_SETTINGS
from ..envs.player import Episode
from ..errors import RunError
from ..evaluation import info_value
from ..files import MetricsFile
from ..migrations import FIRST_PRESETS
from ..preloading import preload
from ..protocols import nearest_preset
from ..run import Run
from ..schedules import times_due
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
            **diagnostics.measure(run),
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
            losses = [run.agent.losses_on(batch)[0].mean().item() for batch in self._batches]
            sizes = list(map(len, self._batches))
            run.record({"held_out_loss": statistics.fmean(losses, sizes)})


def _batches_of(memory: ReplayMemory, config: Config) -> list[Batch]:
    size = min(len(memory), MOST_BATCHES * config.batch_size)
    if config.recurrent:
        rows = Sequences(memory, config.sequence_length, config.burn_in).sample(size)
    else:
        rows = memory.sample(size, replace=False)
    return [rows[at : at + config.batch_size] for at in range(0, size, config.batch_size)]


SECONDS_BETWEEN_WRITES = 3.0


class Status(Callback):
    """Keeps the run's step in the file, beside two facts that are settled as the run starts."""

    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._next_time = 0.0

    def on_start(self, run: Run) -> None:
        recorded = files.read_status(run.folder).get("preset")
        presets = FIRST_PRESETS if run.step else PRESETS  # Release 1 kept no status.
        self._facts = {
            "preset": recorded or nearest_preset(run.config, presets),
            "is_atari": run.player.is_atari,
        }
        self._write(run)

    def on_step(self, run: Run) -> None:
        if time.monotonic() >= self._next_time:
            self._write(run)

    def on_end(self, run: Run) -> None:
        self._write(run)

    def _write(self, run: Run) -> None:
        with suppress(PermissionError):  # On Windows, a reader can keep it from being replaced.
            files.write_json(run.own_folder() / files.STATUS, {"step": run.step} | self._facts)
        self._next_time = time.monotonic() + SECONDS_BETWEEN_WRITES


class TensorBoard(Callback):
    """Writes to tensorboard/ in the run's folder."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise RunError("tensorboard needs a package: pip install 'relive-rl[tensorboard]'")
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the events that a killed run wrote after its last checkpoint.
        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.step + 1)

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        """Write the last events."""
        if self._writer:
            self._writer.close()


class Progress(Callback):
    """An introduction, a bar or lines, and a word whenever the agent changes its path."""

    def __init__(self) -> None:
        self._display: Any = None
        self._path = ""
        self._has_stepped = False

    def on_start(self, run: Run) -> None:
        print("\n".join(_introduction(run)), flush=True)
        self._display = Display(run.config.steps, run.step)
        self._report_path(run)

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        self._display.note(line)
        if "updates" in line:
            self._report_path(run)

    def on_step(self, run: Run) -> None:
        if not self._has_stepped:  # Starting the actors or compiling says nothing of the speed.
            self._has_stepped = True
            self._display.restart_clock(run.step)
        if self._display.is_due or run.is_over:
            self._display.show_training(run.step, run.loop.epsilon(run.step))

    def while_playing(self, step: int, finished: int) -> None:
        """Show that an evaluation is under way."""
        if self._display.is_due:
            self._display.show(step, f"evaluating: {finished} episodes done")

    def on_end(self, run: Run) -> None:
        self._report_path(run)
        self._display.finish(run.step)

    def _report_path(self, run: Run) -> None:
        path = run.agent.learning_path
        if path != self._path:
            start = f"By step {run.step:,}, learning has moved to" if self._path else "Learning by"
            print(f"{start} {path}.", flush=True)
            self._path = path

    def close(self) -> None:
        """Take the bar down."""
        if self._display:
            self._display.close()


def _introduction(run: Run) -> list[str]:
    config = run.config
    weights = sum(parameter.numel() for parameter in run.agent.online.parameters())
    start = f"Resuming at step {run.step:,}" if run.step else "Training"
    source = f"offline from {len(run.memory):,} transitions" if config.offline else config.env
    lines = [
        f"{start} in {run.folder}: {source}, seed {config.seed}, {weights:,} weights, "
        f"envs {config.num_envs}, device {run.agent.device}, threads {config.threads}"
    ]
    if config.actors:
        lines.append(
            f"{config.actors} actors on Ray each play that many envs. Timing decides the order of "
            "their steps, so the seed does not repeat this run."
        )
    if run.player.is_atari:
        named = (f"{name} {getattr(config, name)}".lower() for name in ATARI_SETTINGS)
        lines.append(f"Atari: {', '.join(named)}")
    elif wrappers := run.player.env.unwrapped.get_attr("reward_wrappers")[0]:
        lines.append(
            f"The agent learns from the rewards of {', '.join(wrappers)}. "
            "Returns and scores are the env's own, without them."
        )
    return lines


SECONDS_MEASURED = 5.0
SHORTEST = 90.0  # Seconds. For a shorter run, the progress bar says enough.


class TimeForecast(Callback):
    """Times the first steps that learn. Those before them are faster, or include compiling."""

    def __init__(self) -> None:
        self._earlier_updates = 0
        self._start: tuple[float, int] | None = None  # A time and a step.
        self._is_done = False

    def on_start(self, run: Run) -> None:
        self._earlier_updates = run.counters.updates

    def on_step(self, run: Run) -> None:
        if self._is_done or run.counters.updates == self._earlier_updates:
            return
        self._start = self._start or (time.monotonic(), run.step)
        seconds = time.monotonic() - self._start[0]
        steps = run.step - self._start[1]
        if seconds < SECONDS_MEASURED or not steps:
            return
        self._is_done = True
        left = (run.config.steps - run.step) * seconds / steps
        if left >= SHORTEST:
            bound = "at most about" if run.config.stop_early else "about"
            length = f"{bound} {_in_words(left)}"
            print(f"Training will take {length}, not counting evaluations.", flush=True)


def _in_words(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 120:
        return f"{minutes:.0f} minutes"
    hours = minutes / 60
    return f"{hours:.0f} hours" if hours < 48 else f"{hours / 24:,.0f} days"
