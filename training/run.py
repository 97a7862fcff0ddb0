"""A run: a loop, the callbacks that watch it, and its folder."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..agents import DQN, habits
from ..memory.atomic import FolderLock
from . import env_setup
from .errors import RunError
from .files import as_metric, require_free_names, still_owned
from .loop import Loop


class Run:
    """What a callback is given. `agent`, `step`, `log` and `stop` are public, as are these.

    Attributes:
        memory: The `ReplayMemory`.
        config: All the settings.
        folder: The run's folder.
        envs: The training envs, with `call`, `get_attr` and `set_attr` as in a vector env.
        summary: The figures of the finished run, in `on_end`. Until then it is None.

    Examples:
        >>> from relive.training import Callback, train
        >>> class StopEarly(Callback):
        ...     def on_step(self, run):
        ...         if run.step >= 2_000:
        ...             run.stop()
        >>> train(callbacks=[StopEarly()], quiet=True).summary["steps"]
        2000
    """

    def __init__(
        self,
        loop: Loop,
        hooks: dict[str, list[Callable[..., None]]],
        callbacks: dict[str, Any],
        folder: Path,
        lock: FolderLock,
        began: float,
    ) -> None:
        self.loop = loop
        self.config = loop.config
        self.memory = loop.memory
        self.player = loop.player
        self.envs = loop.player.envs
        self.counters = loop.counters
        self.folder = folder
        self.summary: dict[str, Any] | None = None
        self.stopped_by: str | None = None
        self.callback_error: BaseException | None = None
        self.clock_zero = began
        self._hooks = hooks
        self._lock = lock
        # All that has a `state_dict`, under its key in a checkpoint, in the order of restoring.
        # The envs come after the callbacks, which may own something that they use.
        self.pieces: dict[str, Any] = {
            "agent": loop.agent,
            "sampler": loop.sampler,
            "explorer": loop.explorer,
            "loop": loop,
            **callbacks,
            "player": loop.player,
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "config":
            habits.refuse_setting("run", name)
        super().__setattr__(name, value)

    @property
    def agent(self) -> DQN:
        """The `DQN` that is being trained. With `overlap`, this waits for any update under way."""
        self.loop.wait()
        return self.loop.agent

    @property
    def step(self) -> int:
        """The env steps so far, summed over all copies of the env."""
        return self.counters.step

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a line of numbers to metrics.jsonl, and to TensorBoard if that is on."""
        require_free_names(values, "run.log")
        if self.loop.is_in_an_update:
            raise RunError(
                "with overlap, an update belongs to no one step, so it cannot call run.log. Keep "
                "the values and log them in on_step, or turn overlap off."
            )
        self.record({name: as_metric(name, value) for name, value in values.items()})

    def stop(self) -> None:
        """End the run after this step. It is saved and scored like any finished run."""
        self.stopped_by = self.stopped_by or "callback"

    # The rest is for `train` and the built-in callbacks.

    def train(self) -> None:
        """Take steps until the run has had all of them, or something stops it."""
        self.record_env_setup()
        with self.loop.running():
            self.notify("on_start")
            while not self.is_over:
                for episode in self.loop.take_step():
                    self.notify("on_episode", episode)
                self.notify("on_step")
            self.loop.finish(may_learn=self.callback_error is None)

    @property
    def is_over(self) -> bool:
        """Whether the loop should end."""
        if self.stopped_by or self.callback_error is not None or self.loop.error is not None:
            return True
        return self.counters.step >= self.config.steps

    def record_env_setup(self) -> None:
        """Tell the agent how its env is prepared now, so that it can be saved or scored."""
        self.loop.wait()
        env_setup.record(self.loop)

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with that before any resume."""
        return time.monotonic() - self.clock_zero

    def own_folder(self) -> Path:
        """Return the folder to write in, unless another has taken its place."""
        return still_owned(self._lock)

    def notify(self, hook: str, *arguments: Any) -> None:
        """Call a hook of every callback, in order."""
        for method in self._hooks[hook]:
            method(self, *arguments)

    def record(self, values: dict[str, Any]) -> None:
        """Log a line that needs no checking."""
        self.notify("on_log", {"step": self.step, **values})

    def mean_max_q(self) -> float | None:
        """Return the mean of the best values on the held-out states.

        On states that never change, it is a smoother sign of progress than the return.
        """
        count = self.config.held_out_states
        if not (self.counters.updates and 0 < count <= len(self.memory)):
            return None
        # A recurrent agent judges each as if an episode began with it.
        states = self.memory.held_out_states(count)
        values = self.agent.values(states, state=self.agent.new_state(count))
        return float(values.max(axis=-1).mean())

    def require_finite(self) -> None:
        """Stop a run that has diverged, before it can replace a good checkpoint."""
        weights_are_finite = all(torch.isfinite(p.sum()) for p in self.agent.online.parameters())
        if not (math.isfinite(self.counters.loss_sum) and weights_are_finite):
            raise RunError(
                "the loss is NaN or infinite. Lower the learning rate, or look for huge values in "
                "the env with `relive check`."
            )
