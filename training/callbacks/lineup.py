"""Which callbacks a run has, and in which order."""

from contextlib import ExitStack, closing
from typing import Any

import torch

from ..evaluation import Evaluator
from ..loop import Loop
from ..system import StopRequests
from .base import Callback, UsersCallbacks, hooks_of
from .control import Checkpoints, Crowding, FreshStatistics, Horizon, LearningRate, Resets, Signals
from .reporting import HeldOut, Metrics, Progress, Status, TensorBoard, TimeForecast
from .validation import Validation


class Callbacks:
    """The built-in callbacks of a run, with the user's among them.

    Attributes:
        hooks: The methods to call for each hook, in order.
        saved: Those that have state, by their keys in a checkpoint.
    """

    def __init__(
        self,
        loop: Loop,
        evaluators: tuple[Evaluator, Evaluator],
        users: list[Callback],
        matches: Callback | None,
        stops: StopRequests,
        quiet: bool,
    ) -> None:
        config = loop.config
        self.validation = Validation(evaluators[0])
        self.checkpoints = Checkpoints()
        metrics, resets, theirs = Metrics(), Resets(), UsersCallbacks(users, config)
        progress = None if quiet else Progress()
        has_threads = torch.get_num_threads() > 1 and loop.agent.device.type == "cpu"
        # In each step, the lines are written first and the checkpoint is saved last.
        wanted: list[Any] = [
            config.learning_rate_steps and LearningRate(),
            loop.player.statistics and FreshStatistics(),
            metrics,
            config.automatic and Horizon(),
            config.tensorboard and TensorBoard(),
            progress,
            progress and TimeForecast(),
            not config.has_an_env and HeldOut(),
            Status(),
            matches,
            users and theirs,
            self.validation,
            config.reset_every and resets,
            self.checkpoints,
            Signals(stops),
            has_threads and Crowding(loop.player),
        ]
        callbacks = list(filter(None, wanted))
        self.hooks = hooks_of(callbacks)
        self.saved = {
            "metrics": metrics,
            "validation": self.validation,
            "resets": resets,
            "callbacks": theirs,
        }
        self.saved |= {"matches": matches} if matches else {}
        self.matches: Any = matches
        self._to_close = [callback for callback in callbacks if hasattr(callback, "close")]

        def while_playing(finished: int) -> None:
            stops.check()
            if progress:
                progress.while_playing(loop.counters.step, finished)

        for evaluator in evaluators:
            evaluator.while_playing = while_playing

    def close(self) -> None:
        """Close those that hold a file, a screen or threads."""
        with ExitStack() as stack:
            for callback in self._to_close:
                stack.enter_context(closing(callback))
