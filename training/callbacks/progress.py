"""What a run prints while it trains."""

from typing import Any

from ...agents.inside import describe_path
from ..display import Display
from ..envs.building import ATARI_SETTINGS
from ..run import Run
from .base import Callback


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

    def while_playing(self, run: Run, finished: int) -> None:
        """Show that an evaluation is under way."""
        if self._display.is_due:
            self._display.show(run.step, f"evaluating: {finished} episodes done")

    def on_end(self, run: Run) -> None:
        self._report_path(run)
        self._display.finish(run.step)

    def _report_path(self, run: Run) -> None:
        path = describe_path(run.agent)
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
