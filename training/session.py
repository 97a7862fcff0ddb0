"""Driving a trainer to its end in a folder: logs, checkpoints, stops and the final score."""

import json
import shlex
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch

from ..agents.schedules import epsilon, times_due
from . import checkpoint, folder
from .errors import RunError, Stopped, describe
from .evaluation import evaluate
from .importing import NAMELESS
from .process import StopRequests
from .progress import Display
from .summary import summarize
from .trainer import EVALUATION, Trainer, generator

SHORTEST_CHECKPOINT_GAP = 60.0  # Seconds.
CHECKPOINT_SHARE = 0.01


class Session:
    def __init__(self, trainer: Trainer, path: Path, started: float, quiet: bool) -> None:
        self._trainer, self._path, self._quiet = trainer, path, quiet
        self._clock_zero = started - trainer.counters.seconds
        self._saved_step = self._first_step = trainer.counters.step
        self._next_save = time.monotonic() + SHORTEST_CHECKPOINT_GAP
        self._stops = StopRequests()
        self._board: Any = None

    def run(self, metrics_bytes: int, resumed: bool) -> dict[str, Any]:
        trainer = self._trainer
        with self._stops, ExitStack() as stack:
            self._open(stack, metrics_bytes)
            try:
                try:
                    self._train()
                except Stopped:
                    self._save()
                    raise
                self._save()
                return self._finish(resumed)
            except Stopped as stop:
                message = f"Stopped and saved at step {self._saved_step:,}. {self._how_to_resume()}"
                raise Stopped(stop.signal_number, message) from None
            except Exception as error:
                kept = (
                    f"The checkpoint of step {self._saved_step:,} is kept"
                    if self._saved_step
                    else "There is no checkpoint yet"
                )
                raise RunError(
                    f"the run stopped at step {trainer.counters.step:,}: {describe(error)}\n"
                    f"{kept}. {self._how_to_resume()}"
                ) from error

    def _open(self, stack: ExitStack, metrics_bytes: int) -> None:
        config = self._trainer.config
        self._metrics = folder.Metrics(self._path, metrics_bytes)
        stack.callback(self._metrics.close)
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self._path / "tensorboard", purge_step=self._first_step + 1)
            stack.callback(self._board.close)
        self._display = Display(config.steps, self._first_step, self._quiet)
        stack.callback(self._display.close)
        self._trainer.log = self._log

    def _train(self) -> None:
        trainer, config, counters = self._trainer, self._trainer.config, self._trainer.counters
        while True:
            if trainer.validation_is_due:
                self._log(
                    {"step": counters.step, "validation_return": trainer.validate(self._evaluating)}
                )
            if counters.step >= config.steps or trainer.is_solved:
                break
            self._stops.check()
            if self._checkpoint_is_due():
                self._save()
            if self._display.is_due:
                self._display.show_training(counters.step, epsilon(config, counters.step))
            trainer.step()
        self._display.show_training(counters.step, epsilon(config, counters.step))

    def _evaluating(self, finished: int) -> None:
        self._stops.check()
        if self._display.is_due:
            self._display.show(self._trainer.counters.step, f"evaluating: {finished} episodes done")

    def _log(self, line: dict[str, Any]) -> None:
        if "updates" in line:
            line["seconds"] = round(time.monotonic() - self._clock_zero, 3)
        self._metrics.write(line)
        self._display.note(line)
        for name, value in line.items() if self._board else ():
            if name != "step" and value is not None:
                self._board.add_scalar(name, value, line["step"])

    def _checkpoint_is_due(self) -> bool:
        if period := self._trainer.config.checkpoint_every:
            return times_due(period, self._saved_step, self._trainer.counters.step) > 0
        return time.monotonic() >= self._next_save

    def _save(self) -> None:
        began, counters = time.monotonic(), self._trainer.counters
        counters.seconds = began - self._clock_zero
        checkpoint.save(self._trainer, self._path / folder.CHECKPOINT, self._metrics.sync())
        self._saved_step, took = counters.step, time.monotonic() - began
        self._next_save = time.monotonic() + max(SHORTEST_CHECKPOINT_GAP, took / CHECKPOINT_SHARE)

    def _finish(self, resumed: bool) -> dict[str, Any]:
        """None of this is in the checkpoint, so a run that is taken further never sees it."""
        from .plots import plot_runs

        trainer, config = self._trainer, self._trainer.config
        if trainer.best_weights:
            if trainer.counters.validated_at < trainer.counters.step:
                trainer.validate(self._evaluating)
            for network in (trainer.agent.online, trainer.agent.target):
                network.load_state_dict(safetensors.torch.load(trainer.best_weights))
        trainer.agent.save(self._path / folder.MODEL)
        plot_runs([self._path], self._path / folder.CURVES)
        returns = evaluate(
            trainer.agent, config, trainer.factory, generator(config, EVALUATION),
            config.eval_episodes, on_step=self._evaluating,
        )  # fmt: skip
        self._display.finish(trainer.counters.step)
        summary = summarize(trainer, folder.read_metrics(self._path), returns)
        summary |= {"resumed_from_step": self._first_step} if resumed else {}
        folder.write_text(self._path / folder.SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary

    def _how_to_resume(self) -> str:
        config = self._trainer.config
        if NAMELESS in (config.env, config.network):
            return f"To go on, call train again with out={str(self._path)!r} and resume=True."
        from_checkout = Path(sys.argv[0]).resolve() == Path(__file__).parents[1] / "train.py"
        command = ["python", sys.argv[0]] if from_checkout else ["relive", "train"]
        return f"To go on: {shlex.join([*command, '--resume', str(self._path)])}"
