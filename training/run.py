"""A run: the pieces that the loop moves and that callbacks watch."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..agents import DQN, habits
from ..configs import Config
from ..memory import ReplayMemory
from .envs.replaying import ReplayablePlayer
from .errors import RunError
from .runs.folder import still_owned
from .runs.metrics import as_metric, require_free_names


@dataclasses.dataclass
class Counters:
    """How far a run has come."""

    step: int = 0
    updates: int = 0
    target_updates: int = 0
    loss_sum: Any = 0.0  # Since the last log line. On a GPU it stays there until it is read.
    loss_count: int = 0
    longest_episode: int = 0

    def count_updates(self, updates: int, mean_loss: torch.Tensor) -> None:
        """Add a burst of updates."""
        self.updates += updates
        loss = mean_loss.item() if mean_loss.is_cpu else mean_loss
        self.loss_sum = self.loss_sum + loss * updates
        self.loss_count += updates


class Run:
    """What a callback is given. `agent`, `step`, `log` and `stop` are public, as are these.

    Attributes:
        memory: The `ReplayMemory`.
        config: All the settings.
        folder: The run's folder.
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
        self, config: Config, agent: DQN, memory: ReplayMemory, player: ReplayablePlayer
    ) -> None:
        self.config = config
        self._agent = agent
        self.memory = memory
        self.folder = Path(config.out)
        self.summary: dict[str, Any] | None = None
        self.player = player
        self.counters = Counters()
        self.source: Any = None  # These two need the run, so they are made next.
        self.loop: Any = None
        self.callbacks: list[Any] = []
        self.hooks: dict[str, list[Callable[..., None]]] = {}  # The methods that listen to each.
        self.stopped_by: str | None = None
        self.callback_error: BaseException | None = None
        self.check_for_stop: Callable[[], None] = lambda: None  # For a loop that has to wait.
        self.clock_zero = time.monotonic()
        self.lock: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("config", "callbacks"):
            habits.refuse_setting("run", name)
        super().__setattr__(name, value)

    @property
    def agent(self) -> DQN:
        """The `DQN` that is being trained. With `overlap`, this waits for any update under way."""
        if self.loop:
            self.loop.wait()
        return self._agent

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

    # The rest is for the loop and the built-in callbacks.

    @property
    def is_over(self) -> bool:
        """Whether the loop should end."""
        is_stopped = self.stopped_by is not None or self.callback_error is not None
        return is_stopped or self.counters.step >= self.config.steps

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with that before any resume."""
        return time.monotonic() - self.clock_zero

    def own_folder(self) -> Path:
        """Return the folder to write in, unless another has taken its place."""
        return still_owned(self.lock)

    def notify(self, hook: str, *arguments: Any) -> None:
        """Call a hook of every callback, in order."""
        for method in self.hooks[hook]:
            method(self, *arguments)

    def record(self, values: dict[str, Any]) -> None:
        """Log a line that needs no checking."""
        self.notify("on_log", {"step": self.step, **values})

    def mean_max_q(self) -> float | None:
        """On states that never change, it is a smoother sign of progress than the return."""
        count = self.config.held_out_states
        if not (self.counters.updates and 0 < count <= len(self.memory)):
            return None
        # A recurrent agent judges each as if an episode began with it.
        states = self.memory.held_out_states(count)
        values = self.agent.values(states, state=self.agent.new_state(count))
        return float(values.max(axis=1).mean())

    def require_finite(self) -> None:
        """Stop a run that has diverged, before it can replace a good checkpoint."""
        weights_are_finite = all(torch.isfinite(p.sum()) for p in self.agent.online.parameters())
        if not (math.isfinite(self.counters.loss_sum) and weights_are_finite):
            raise RunError(
                "the loss is NaN or infinite. Lower the learning rate, or look for huge values in "
                "the env with `relive check`."
            )
