"""The interface of a callback."""

from collections.abc import Callable
from typing import Any

from ..envs.player import Episode
from ..run import Run


class Callback:
    """Watches or steers a run. Subclass it, override any hooks, and give an instance to `train`.

    Hooks are called between steps, so the agent and the memory are never half changed. What they
    draw at random from the agent, the memory or torch leaves the run's own draws as they were. If a
    hook raises, the run saves a checkpoint and `train` raises the same exception.

    Examples:
        >>> class Lengths(Callback):
        ...     def on_episode(self, run, episode):
        ...         run.log({"thousands_of_steps": episode.length / 1000})
    """

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again on each resume, after `load_state_dict`."""

    def on_episode(self, run: Run, episode: Episode) -> None:
        """Called for each training episode that ended in this step, before `on_step`."""

    def on_step(self, run: Run) -> None:
        """Called once every copy of the env has stepped, and the updates that were due are made.

        With `overlap`, those of this step are still to be made.
        """

    def on_validation(self, run: Run, score: float) -> None:
        """Called after each validation, with its mean return."""

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        """Called for each line of metrics.jsonl. It has `step`, and some values may be None."""

    def on_end(self, run: Run) -> None:
        """Called when the run has finished and is scored. `run.summary` then has its figures."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: numbers, text, arrays, tensors, and lists or dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on a resume."""


def hooks_of(callbacks: list[Callback]) -> dict[str, list[Callable[..., None]]]:
    """For each hook, the methods that override it. Calling the empty ones would slow each step."""
    hooks = {}
    for name, empty in vars(Callback).items():
        if name.startswith("on_"):
            methods = [getattr(callback, name) for callback in callbacks]
            hooks[name] = [m for m in methods if getattr(m, "__func__", None) is not empty]
    return hooks
