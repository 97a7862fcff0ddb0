"""Taking a run to its end: its callbacks, what happens when it is stopped, and its final score."""

import shlex
import sys
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from . import env_setup, figures
from .baseline import random_returns
from .callbacks.base import Callback, hooks_of
from .callbacks.checkpoints import Checkpoints
from .callbacks.crowding import AllThreads, Crowding
from .callbacks.forecast import Forecast
from .callbacks.fresh_statistics import FreshStatistics
from .callbacks.held_out import HeldOut
from .callbacks.learning_rate import LearningRate
from .callbacks.metrics import Metrics
from .callbacks.progress import Progress
from .callbacks.resets import Resets
from .callbacks.signals import Signals
from .callbacks.status import Status
from .callbacks.tensorboard import TensorBoard
from .callbacks.users import UsersCallbacks
from .callbacks.validation import Validation
from .diagnoses import diagnose
from .errors import Aborted, FolderLost, RunError, Stopped, describe
from .evaluation import Examiner
from .importing import NAMELESS
from .process import StopRequests
from .randomness import EVALUATION, generator
from .run import Run
from .runs import folder


class Session:
    """One call of `train`, from a new or restored run to a finished or saved one."""

    def __init__(self, run: Run, examiner: Examiner, users: list[Callback], quiet: bool) -> None:
        self._run = run
        self._examiner = examiner
        self._stops = StopRequests()
        run.check_for_stop = self._stops.check
        self._progress = None if quiet else Progress()
        self._validation = Validation(examiner)
        self._checkpoints = Checkpoints()
        writers: list[Any] = [Metrics()]
        writers += [TensorBoard()] if run.config.tensorboard else []
        writers += [self._progress] if self._progress else []
        examiner.while_playing = self._while_playing
        theirs = UsersCallbacks(users, run.config)
        # In each step, the lines are written first and the checkpoint is saved last.
        run.callbacks = [
            *([LearningRate()] if run.config.learning_rate_steps else []),
            *([FreshStatistics()] if run.player.statistics else []),
            *writers,
            *([] if quiet else [Forecast()]),
            *([] if run.config.has_an_env else [HeldOut()]),
            Status(),
            theirs,
            self._validation,
            *([Resets()] if run.config.reset_every else []),
            self._checkpoints,
            Signals(self._stops),
        ]
        self._to_close = writers[1:]
        if torch.get_num_threads() > 1 and run.agent.device.type == "cpu":
            crowding = Crowding(run)
            run.callbacks = [AllThreads(crowding), *run.callbacks, crowding]
            self._to_close.append(crowding)
        # With no callbacks of the user's, `theirs` only keeps the state of any earlier ones.
        run.hooks = hooks_of([each for each in run.callbacks if users or each is not theirs])

    def finish(self, resumed: bool) -> dict[str, Any]:
        """Train, save and score the run, and return its summary."""
        run = self._run
        self._checkpoints.saved_step = run.step
        extra = {"resumed_from_step": run.step} if resumed else {}
        with self._stops, ExitStack() as stack:
            for callback in self._to_close:
                stack.enter_context(closing(callback))
            try:
                self._train()
                if run.callback_error is None:
                    run.summary = self._score() | extra
                    folder.write_json(run.own_folder() / folder.SUMMARY, run.summary)
                    self._draw_curves()
                    run.notify("on_end")
            except (Aborted, FolderLost):
                raise
            except Stopped as stop:
                saved = f"Stopped and saved at step {self._checkpoints.saved_step:,}."
                raise Stopped(stop.signal_number, f"{saved} {self._how_to_resume()}") from None
            except Exception as error:
                if run.callback_error is None:
                    raise RunError(self._explain(error)) from error
                warnings.warn(self._explain(error), stacklevel=1)
        if run.callback_error is not None:
            raise run.callback_error
        assert run.summary
        return run.summary

    def _train(self) -> None:
        env_setup.record(self._run)
        try:
            self._run.loop.train()
        except BaseException as error:
            if type(error) is Stopped or self._run.loop.has_failed_cleanly:
                self._checkpoints.save(self._run)
            raise
        self._checkpoints.save(self._run)

    def _while_playing(self, finished: int) -> None:
        self._stops.check()
        if self._progress:
            self._progress.while_playing(self._run, finished)

    def _score(self) -> dict[str, Any]:
        """None of this is in the checkpoint, so a run that is taken further never sees it."""
        run = self._run
        seconds = run.seconds
        self._validation.go_back_to_best(run)
        run.agent.save(run.own_folder() / folder.MODEL)
        rng = generator(run.config, EVALUATION)
        episodes = self._examiner.score(run.agent, rng, run.config.eval_episodes)
        metrics = folder.read_metrics(run.own_folder())
        table = figures.summarize(run, metrics, self._validation.best_step, episodes, seconds)
        table["random_returns"] = random_returns(run, metrics, self._examiner, episodes)
        table["diagnoses"] = diagnose(run, metrics, table)
        figures.warn_of_gaps(run, table, episodes)
        return table

    def _draw_curves(self) -> None:
        from .runs import plots  # Matplotlib is slow to import.

        path = self._run.own_folder()
        plots.plot_runs([path], path / folder.CURVES)

    def _explain(self, error: Exception) -> str:
        saved_step = self._checkpoints.saved_step
        kept = f"The checkpoint of step {saved_step:,} is kept"
        return (
            f"the run stopped at step {self._run.step:,}: {describe(error)}\n"
            f"{kept if saved_step else 'There is no checkpoint yet'}. {self._how_to_resume()}"
        )

    def _how_to_resume(self) -> str:
        config = self._run.config
        path = str(self._run.folder)
        names = config.env, config.eval_env, config.network, config.rule, config.callbacks
        if NAMELESS in str(names):
            return f"To go on, call train again with out={path!r} and resume=True."
        from_checkout = Path(sys.argv[0]).resolve() == Path(__file__).parents[1] / "train.py"
        command = ["python", sys.argv[0]] if from_checkout else ["relive", "train"]
        return f"To go on: {shlex.join([*command, '--resume', path])}"
